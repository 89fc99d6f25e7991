"""One rank's part of a micro-batch: which tokens of its samples it holds, and which of them predict a response."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanogrpo.sample import Sample


def chunks(cp: int) -> int:
    """The ring cuts whatever it holds into this many equal chunks."""
    return 2 * cp if cp > 1 else 1


def packed_length(sample: Sample, cp: int) -> int:
    """The last token is only a target, so it is not fed."""
    return math.ceil((len(sample) - 1) / chunks(cp)) * chunks(cp)


@dataclass(frozen=True)
class PackedRow:
    """One rank's part of a micro-batch. T is the CP rank's token count; R the drawn tokens in its TP slice."""

    bundles: list[list[int]]  # lengths adding up to T: a shared prompt's, or 0, then that of each sample after it
    positions: Tensor  # [T]
    tokens: Tensor  # [T / tp]
    real: Tensor  # [T / tp], False on padding
    picks: Tensor  # [R], the places in `tokens` that predict a response token
    targets: Tensor  # [R]
    sampler_logprobs: Tensor  # [R]
    owners: Tensor  # [R], each token's sample, as an index into the micro-batch
    places: Tensor | None = None  # [R], each token's place among all responses of the micro-batch, end to end
    all_owners: Tensor | None = None  # the sample of each of those


class Piece(NamedTuple):
    """A shared prompt, or the rest of a sample: tokens `start` to `end` of it, perhaps with padding."""

    owner: int
    start: int
    end: int


def pack(
    samples: Sequence[Sample], repeats: list[int], cp: int, cp_rank: int, tp: int, tp_rank: int, device: torch.device
) -> PackedRow:
    """Lay samples end to end. Each leaves out its first `repeats` tokens, which it shares with the sample before.

    With no samples the row is a little padding, which predicts nothing.
    """
    bundles = _bundles(samples, repeats, cp, tp)
    pieces = [piece for bundle in bundles for piece in bundle]
    # CP rank r holds chunks r and 2 * cp - 1 - r of each piece: an early and a late one, so that causal work is even.
    held = sorted({cp_rank, chunks(cp) - 1 - cp_rank})
    parts = [np.arange(piece.start, piece.end).reshape(chunks(cp), -1)[held].ravel() for piece in pieces]
    positions = np.concatenate(parts)

    response_lengths = np.array([sample.drawn_length for sample in samples], np.int64)
    response_starts = response_lengths.cumsum() - response_lengths
    tokens, targets, owners, places = np.zeros((4, len(positions)), np.int64)
    real, predicts = np.zeros((2, len(positions)), bool)
    logprobs = np.zeros(len(positions), np.float32)
    start = 0
    for piece, part in zip(pieces, parts if samples else []):
        sample = samples[piece.owner]
        fed = part[part < len(sample) - 1]
        here = slice(start, start + len(fed))
        in_response = fed + 1 - len(sample.prompt_tokens)  # the place of each one's target
        tokens[here] = sample.tokens[fed]
        targets[here] = sample.tokens[fed + 1]
        owners[here] = piece.owner
        mask = sample.loss_mask
        places[here] = response_starts[piece.owner] + mask.cumsum()[in_response.clip(0)] - 1
        real[here] = True
        predicts[here] = (in_response >= 0) & mask[in_response.clip(0)]
        logprobs[here] = sample.logprobs[in_response.clip(0)]
        start += len(part)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)  # the last micro-batch may still be running

    tp_slice = slice(tp_rank * len(positions) // tp, (tp_rank + 1) * len(positions) // tp)
    picks = np.flatnonzero(predicts[tp_slice])
    return PackedRow(
        bundles=[[(piece.end - piece.start) // cp for piece in bundle] for bundle in bundles],
        positions=on_device(positions),
        tokens=on_device(tokens[tp_slice]),
        real=on_device(real[tp_slice]),
        picks=on_device(picks),
        targets=on_device(targets[tp_slice][picks]),
        sampler_logprobs=on_device(logprobs[tp_slice][picks]),
        owners=on_device(owners[tp_slice][picks]),
        places=on_device(places[tp_slice][picks]),
        all_owners=on_device(np.arange(len(samples)).repeat(response_lengths)),
    )


def _bundles(samples: Sequence[Sample], repeats: list[int], cp: int, tp: int) -> list[list[Piece]]:
    """Each is a shared prompt, which may be empty, and the samples that follow it."""
    lengths = [packed_length(sample, cp) for sample in samples] or [chunks(cp)]
    repeats = [*repeats, 0, 0]
    bundles: list[list[Piece]] = []
    for owner, length in enumerate(lengths):
        if not repeats[owner]:
            bundles.append([Piece(owner, start=0, end=repeats[owner + 1])])
        prompt = bundles[-1][0]
        bundles[-1].append(Piece(owner, start=prompt.end, end=length))
    # Pad the last sample until the TP ranks can share a CP rank's tokens evenly.
    while sum(piece.end - piece.start for bundle in bundles for piece in bundle) // cp % tp:
        last = bundles[-1][-1]
        bundles[-1][-1] = last._replace(end=last.end + chunks(cp))
    return bundles
