"""From a batch to packed rows.

The coordinator calls `split`, which decides which replica gets which samples, and when. A trainer calls `pack` for each
of its micro-batches, which lays their samples end to end and keeps this rank's own tokens.
"""

import bisect
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.families import backward_flops, forward_flops, linear_layers
from nanogrpo.layout import Plan
from nanogrpo.sample import Batch, MicroBatch, Minibatch, PrefixGroup, ReplicaBatch, Sample
from nanogrpo.selection import have_gradient

Bins = list[list[int]]  # the indices of each row's samples
GUARD_EVERY = 16  # one in so many samples with no gradient still gets a forward pass, for the log-prob gap
SHARING_OVERHEAD = 1.25  # an allowance for the second attention call of a shared prompt, and for merging it


def split(batch: Batch, config: Config, plan: Plan, model: PreTrainedConfig) -> list[ReplicaBatch]:
    """For each data-parallel replica."""
    episodes = [sample.sequences for sample in chain(*batch.groups)]
    samples = _with_the_same_names(list(chain(*episodes)))
    lengths = np.array([sample.drawn_length for sample in samples])
    advantages = np.repeat(loss.advantages(batch.groups, config), list(map(len, episodes)))
    counted = np.array([loss.counts(sample, config) for sample in samples])
    # Samples that probably have no gradient are packed apart, so that their backward can be left out.
    learns = counted & (
        (advantages != 0) | bool(config.kl_coef or config.entropy_coef or config.teacher or config.is_sft)
    )
    is_fed = np.ones(len(samples), bool)
    if config.negative_weight == 0 and len(idle := np.flatnonzero(~learns)):
        is_fed[idle] = counted[idle] & have_gradient([samples[index] for index in idle], config)
        is_fed[idle[::GUARD_EVERY]] = True
    # A token meets about 12 * hidden^2 weights in a layer, and half of its sample's tokens at 2 * hidden each.
    attention_share = 1 / (12 * model.hidden_size)
    frozen = bool(config.lora_rank)
    by_replica: list[list[MicroBatch]] = [[] for _ in range(plan.dp)]

    def add_micro_batches(indices: NDArray, learning: bool) -> int:
        """Returns how many each replica got."""
        chosen = [samples[index] for index in indices]
        rounds, shared_lengths = balance(
            chosen, plan.tokens_per_gpu * plan.cp, plan.cp, plan.dp, attention_share, any(linear_layers(model))
        )
        fed = np.array([len(sample) - 1 for sample in chosen])
        forward = forward_flops(model, fed, lengths[indices]) - forward_flops(model, shared_lengths, 0)
        backward = backward_flops(model, fed, lengths[indices], frozen) - backward_flops(
            model, shared_lengths, 0, frozen
        )
        for rows in rounds:
            everyones = list(chain(*rows))
            for micro_batches, own in zip(by_replica, rows):
                micro = MicroBatch(
                    samples=[chosen[index] for index in own],
                    shared_lengths=shared_lengths[own].tolist(),
                    advantages=advantages[indices[own]].tolist(),
                    counted=counted[indices[own]].tolist(),
                    learns=learning,
                    forward_flops=float(forward[everyones].sum()),
                    backward_flops=float(backward[everyones].sum()),
                )
                micro_batches.append(micro)
        return len(rounds)

    minibatches = []
    for part in np.array_split(np.arange(len(samples)), min(config.minibatches, len(samples))):
        size = add_micro_batches(part[is_fed[part] & ~learns[part]], learning=False)
        size += add_micro_batches(part[learns[part]], learning=True)
        counting = part[counted[part]]
        minibatches.append(Minibatch(size, tokens=int(lengths[counting].sum()), samples=len(counting)))
    return [ReplicaBatch(batch.step, batch.last_step, minibatches, micro_batches) for micro_batches in by_replica]


def _with_the_same_names(samples: list[Sample]) -> list[Sample]:
    """Sources may differ in their rewards and arrays, but what a loss finds must not depend on the packing."""
    no_parts = {name: math.nan for sample in samples for name in sample.reward_parts}
    no_columns = {name: math.nan for sample in samples for name in sample.columns}
    arrays = {name: array for sample in samples for name, array in sample.per_token.items()}

    sizes = len(no_parts), len(no_columns), len(arrays)

    def filled(sample: Sample) -> Sample:
        if (len(sample.reward_parts), len(sample.columns), len(sample.per_token)) == sizes:
            return sample
        zeros = {name: np.zeros((sample.drawn_length, *one.shape[1:]), one.dtype) for name, one in arrays.items()}
        parts, columns = no_parts | sample.reward_parts, no_columns | sample.columns
        return replace(sample, reward_parts=parts, columns=columns, per_token=zeros | sample.per_token)

    return [filled(sample) for sample in samples]


def balance(
    samples: Sequence[Sample], capacity: int, cp: int, replicas: int, attention_share: float, is_recurrent: bool = False
) -> tuple[list[Bins], np.ndarray]:
    """Sample indices as [micro-batch][replica], and how many tokens each sample shares with its row's previous one.

    A sample of n tokens costs n * (1 + attention_share * n). One longer than `capacity` gets a row to itself.
    Every replica gets the same number of rows, some perhaps empty, because FSDP's collectives need them all.
    """
    lengths = np.array([packed_length(sample, cp) for sample in samples], int)
    shared_lengths = np.array(shareable_lengths(samples, cp), int)

    def cost(tokens: np.ndarray) -> np.ndarray:
        return tokens * (1 + attention_share * tokens)

    def side_by_side(rows: Bins, costs: np.ndarray) -> tuple[float, list[Bins]]:
        """Replicas meet at every layer, so rows of like cost run together, and each waits for the slowest."""
        cost_of = costs.tolist().__getitem__
        rows = sorted(rows, key=lambda row: -sum(map(cost_of, row)))
        rounds = [rows[start : start + replicas] for start in range(0, len(rows), replicas)]
        return sum(sum(map(cost_of, row)) for row in rows[::replicas]), rounds

    plain_time, plain = side_by_side(spread(lengths, cost(lengths), capacity, replicas), cost(lengths))
    # Linear attention computes a shared prompt again for each sample, so sharing frees no room there.
    freed = np.zeros_like(shared_lengths) if is_recurrent else shared_lengths
    rows = cut(lengths.tolist(), freed.tolist(), capacity, replicas)
    shared_lengths[[row[0] for row in rows if row]] = 0
    sharing_time, sharing = side_by_side(rows, cost(lengths) - cost(shared_lengths))
    return (
        (sharing, shared_lengths)
        if SHARING_OVERHEAD * sharing_time < plain_time
        else (plain, np.zeros_like(shared_lengths))
    )


def shareable_lengths(samples: Sequence[Sample], cp: int) -> list[int]:
    """How much of its prompt each sample could share with the one before. The last token predicts, so it stays."""
    return [
        (len(sample.prompt_tokens) - 1) // chunks(cp) * chunks(cp)
        if index and sample.prompt_tokens.tobytes() == samples[index - 1].prompt_tokens.tobytes()
        else 0
        for index, sample in enumerate(samples)
    ]


def spread(lengths: np.ndarray, costs: np.ndarray, capacity: int, replicas: int) -> Bins:
    """The fewest rows found, as equal in cost as may be: each sample, longest first, joins the cheapest that fits."""
    order = np.argsort(-lengths, kind="stable")
    samples = list(zip(order.tolist(), lengths[order].tolist(), costs[order].tolist()))
    # Samples over half the capacity need a row each.
    low = math.ceil(max(lengths.clip(max=capacity).sum() / capacity, (2 * lengths > capacity).sum()) / replicas)
    high = low
    while (rows := _fill(samples, high * replicas, capacity)) is None:
        low = high + 1
        high += 1 + high // 8
    while high - low > high // 50:  # to within 2%
        middle = (low + high) // 2
        if (fewer := _fill(samples, middle * replicas, capacity)) is None:
            low = middle + 1
        else:
            high = middle
            rows = fewer
    return rows


def _fill(samples: list[tuple[int, int, float]], count: int, capacity: int) -> Bins | None:
    """`samples` are index, length and cost, longest first. None if that many rows are too few."""
    rows: Bins = [[] for _ in range(count)]
    with_room = [(0.0, row, 0) for row in range(count)]  # a heap of cost, row and tokens
    too_full: list[tuple[int, float, int]] = []  # a heap of tokens, cost and row; a shorter sample may fit again
    for index, length, cost in samples:
        while too_full and too_full[0][0] + length <= capacity:
            tokens, total, row = heapq.heappop(too_full)
            heapq.heappush(with_room, (total, row, tokens))
        if not with_room:
            return None
        total, row, tokens = heapq.heappop(with_room)
        rows[row].append(index)
        heapq.heappush(too_full, (tokens + length, total + cost, row))
    return rows


def cut(lengths: list[int], shared_lengths: list[int], capacity: int, replicas: int) -> Bins:
    """The samples in their order, so that a group stays together, in the fewest rows and then the shortest."""

    def fill(limit: int) -> Bins:
        rows: Bins = []
        tokens = 0
        for index, (length, repeat) in enumerate(zip(lengths, shared_lengths)):
            tokens += length - repeat
            if tokens > limit or not rows:
                rows.append([])
                tokens = length
            rows[-1].append(index)
        return rows

    count = math.ceil(len(fill(capacity)) / replicas) * replicas
    rows = fill(bisect.bisect_left(range(capacity), True, key=lambda limit: len(fill(limit)) <= count))
    return rows + [[] for _ in range(count - len(rows))]


def chunks(cp: int) -> int:
    """The ring cuts whatever it holds into this many equal chunks."""
    return 2 * cp if cp > 1 else 1


def packed_length(sample: Sample, cp: int) -> int:
    """The last token is only a target, so it is not fed."""
    return math.ceil((len(sample) - 1) / chunks(cp)) * chunks(cp)


@dataclass(frozen=True)
class PackedRow:
    """One rank's part of a micro-batch. T is the CP rank's token count; R the sampled tokens in its TP slice."""

    prefix_groups: list[PrefixGroup]  # their lengths add up to T
    positions: Tensor  # [T]
    tokens: Tensor  # [T / tp]
    real: Tensor  # [T / tp], False on padding
    loss_positions: Tensor  # [R], the places in `tokens` that predict a response token
    targets: Tensor  # [R]
    response_index: Tensor  # [R], each one's index among all sampled tokens of the micro-batch
    per_token: dict[str, Tensor]  # the samples' named arrays, each [R, ...]


class Piece(NamedTuple):
    """A shared prompt, or the rest of a sample: tokens `start` to `end` of it, perhaps with padding."""

    owner: int
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def pack(
    samples: Sequence[Sample],
    shared_lengths: list[int],
    cp: int,
    cp_rank: int,
    tp: int,
    tp_rank: int,
    device: torch.device,
) -> PackedRow:
    """Lay samples end to end. Each leaves out the prefix that it shares with the sample before.

    With no samples the row is a little padding, which predicts nothing.
    """
    prefix_groups = _prefix_groups(samples, shared_lengths, cp, tp)
    pieces = [piece for prefix_group in prefix_groups for piece in prefix_group]
    # CP rank r holds chunks r and 2 * cp - 1 - r of each piece: an early and a late one, so that causal work is even.
    held = sorted({cp_rank, chunks(cp) - 1 - cp_rank})
    parts = [np.arange(piece.start, piece.end).reshape(chunks(cp), -1)[held].ravel() for piece in pieces]
    positions = np.concatenate(parts)

    response_lengths = np.array([sample.drawn_length for sample in samples], np.int64)
    response_starts = response_lengths.cumsum() - response_lengths
    tokens, targets, response_index = np.zeros((3, len(positions)), np.int64)
    real, predicts = np.zeros((2, len(positions)), bool)
    start = 0
    for piece, part in zip(pieces, parts if samples else []):
        sample = samples[piece.owner]
        fed = part[part < len(sample) - 1]
        here = slice(start, start + len(fed))
        in_response = fed + 1 - len(sample.prompt_tokens)  # the place of each one's target
        tokens[here] = sample.tokens[fed]
        targets[here] = sample.tokens[fed + 1]
        mask = sample.loss_mask
        response_index[here] = response_starts[piece.owner] + mask.cumsum()[in_response.clip(0)] - 1
        real[here] = True
        predicts[here] = (in_response >= 0) & mask[in_response.clip(0)]
        start += len(part)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)  # the last micro-batch may still be running

    tp_slice = slice(tp_rank * len(positions) // tp, (tp_rank + 1) * len(positions) // tp)
    loss_positions = np.flatnonzero(predicts[tp_slice])
    own_index = response_index[tp_slice][loss_positions]
    return PackedRow(
        prefix_groups=[
            PrefixGroup(prefix.length // cp, [one.length // cp for one in rest]) for prefix, *rest in prefix_groups
        ],
        positions=on_device(positions),
        tokens=on_device(tokens[tp_slice]),
        real=on_device(real[tp_slice]),
        loss_positions=on_device(loss_positions),
        targets=on_device(targets[tp_slice][loss_positions]),
        response_index=on_device(own_index),
        per_token={name: on_device(array[own_index]) for name, array in named_arrays(samples).items()},
    )


def named_arrays(samples: Sequence[Sample]) -> dict[str, NDArray]:
    """Those of a micro-batch's samples, end to end."""
    names = samples[0].per_token if samples else {}
    return {name: np.concatenate([sample.per_token[name] for sample in samples]) for name in names}


def _prefix_groups(samples: Sequence[Sample], shared_lengths: list[int], cp: int, tp: int) -> list[list[Piece]]:
    """Each is a shared prompt, which may be empty, and the samples that follow it."""
    lengths = [packed_length(sample, cp) for sample in samples] or [chunks(cp)]
    shared_lengths = [*shared_lengths, 0, 0]
    prefix_groups: list[list[Piece]] = []
    for owner, length in enumerate(lengths):
        if not shared_lengths[owner]:
            prefix_groups.append([Piece(owner, start=0, end=shared_lengths[owner + 1])])
        prompt = prefix_groups[-1][0]
        prefix_groups[-1].append(Piece(owner, start=prompt.end, end=length))
    # Pad the last sample until the TP ranks can share a CP rank's tokens evenly.
    while sum(piece.end - piece.start for prefix_group in prefix_groups for piece in prefix_group) // cp % tp:
        last = prefix_groups[-1][-1]
        prefix_groups[-1][-1] = last._replace(end=last.end + chunks(cp))
    return prefix_groups
