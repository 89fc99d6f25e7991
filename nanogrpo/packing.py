"""From a batch to packed rows: minibatches, the balance between replicas, and each rank's tokens of a row."""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.families import backward_flops, forward_flops
from nanogrpo.layout import Plan, Ranks
from nanogrpo.sample import Batch, Sample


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


Rows = list[list[int]]  # sample indices
SHARING_OVERHEAD = 1.25  # an allowance for the second attention call of a shared prompt, and for merging it


def balance(
    samples: Sequence[Sample], capacity: int, cp: int, replicas: int, attention_share: float
) -> tuple[list[Rows], np.ndarray]:
    """Sample indices as [micro-batch][replica], and how many tokens each sample shares with its row's previous one.

    A sample of n tokens costs n * (1 + attention_share * n). One longer than `capacity` gets a row to itself.
    Every replica gets the same number of rows, some perhaps empty, because FSDP's collectives need them all.
    """
    lengths = np.array([packed_length(sample, cp) for sample in samples], int)
    repeats = np.array(repeated_tokens(samples, cp), int)

    def cost(tokens: np.ndarray) -> np.ndarray:
        return tokens * (1 + attention_share * tokens)

    def side_by_side(rows: Rows, costs: np.ndarray) -> tuple[float, list[Rows]]:
        """Replicas meet at every layer, so rows of like cost run together, and each waits for the slowest."""
        cost_of = costs.tolist().__getitem__
        rows = sorted(rows, key=lambda row: -sum(map(cost_of, row)))
        rounds = [rows[start : start + replicas] for start in range(0, len(rows), replicas)]
        return sum(sum(map(cost_of, row)) for row in rows[::replicas]), rounds

    plain_time, plain = side_by_side(spread(lengths, cost(lengths), capacity, replicas), cost(lengths))
    rows = cut(lengths.tolist(), repeats.tolist(), capacity, replicas)
    repeats[[row[0] for row in rows if row]] = 0
    sharing_time, sharing = side_by_side(rows, cost(lengths) - cost(repeats))
    return (sharing, repeats) if SHARING_OVERHEAD * sharing_time < plain_time else (plain, np.zeros_like(repeats))


def repeated_tokens(samples: Sequence[Sample], cp: int) -> list[int]:
    """How much of its prompt each sample could share with the one before. The last token predicts, so it stays."""
    return [
        (len(sample.prompt_tokens) - 1) // chunks(cp) * chunks(cp)
        if index and sample.prompt_tokens.tobytes() == samples[index - 1].prompt_tokens.tobytes()
        else 0
        for index, sample in enumerate(samples)
    ]


def spread(lengths: np.ndarray, costs: np.ndarray, capacity: int, replicas: int) -> Rows:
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


def _fill(samples: list[tuple[int, int, float]], count: int, capacity: int) -> Rows | None:
    """`samples` are index, length and cost, longest first. None if that many rows are too few."""
    rows: Rows = [[] for _ in range(count)]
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


def cut(lengths: list[int], repeats: list[int], capacity: int, replicas: int) -> Rows:
    """The samples in their order, so that a group stays together, in the fewest rows and then the shortest."""

    def fill(limit: int) -> Rows:
        rows: Rows = []
        tokens = 0
        for index, (length, repeat) in enumerate(zip(lengths, repeats)):
            tokens += length - repeat
            if tokens > limit or not rows:
                rows.append([])
                tokens = length
            rows[-1].append(index)
        return rows

    count = math.ceil(len(fill(capacity)) / replicas) * replicas
    rows = fill(bisect.bisect_left(range(capacity), True, key=lambda limit: len(fill(limit)) <= count))
    return rows + [[] for _ in range(count - len(rows))]


@dataclass
class MicroBatch:
    row: PackedRow
    learns: bool  # False if its samples are not expected to have a gradient. The backward then runs only if they do.
    flops: float  # of all replicas' rows: the forward, and the backward if it `learns`
    advantages: Tensor  # [samples]
    lengths: Tensor  # [samples], of whole responses, less what tools added
    counted: Tensor  # [samples], 1 or 0, from loss.counts
    old_logprobs: Tensor | None = None  # None while the weights are still those of the step's start
    rewards: Tensor | None = None  # [samples]
    backward_flops: float = 0.0


@dataclass
class Minibatch:
    """What one optimizer step learns from."""

    micro_batches: list[MicroBatch]
    tokens: int  # response tokens that count, on all ranks together
    samples: int


class LazyRow:
    """A row that is packed when it is first read, so that a step starts without waiting for all the others."""

    def __init__(self, pack_row: Callable[[], PackedRow]) -> None:
        self.pack_row = pack_row

    @cached_property
    def packed(self) -> PackedRow:
        return self.pack_row()

    def __getattr__(self, name: str) -> Any:
        if name not in PackedRow.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.packed, name)


def split(batch: Batch, config: Config, plan: Plan, model: PreTrainedConfig, ranks: Ranks) -> list[Minibatch]:
    """This rank's part of each minibatch."""
    rewards_by_group = [[sample.reward for sample in group] for group in batch.groups]
    lengths_by_group = [[sample.drawn_length for sample in group] for group in batch.groups]
    samples = list(chain(*batch.groups))
    rewards = np.concatenate(rewards_by_group)
    lengths = np.concatenate(lengths_by_group)
    advantages = loss.advantages(rewards_by_group, config, lengths_by_group)
    counted = np.array([loss.counts(sample, config) for sample in samples])
    # Samples that probably have no gradient are packed apart, so that their backward can be left out.
    learns = counted & ((advantages != 0) | bool(config.kl_coef or config.entropy_coef))
    # A token meets about 12 * hidden^2 weights in a layer, and half of its sample's tokens at 2 * hidden each.
    attention_share = 1 / (12 * model.hidden_size)

    def micro_batches(indices: np.ndarray, learning: bool) -> Iterator[MicroBatch]:
        chosen = [samples[index] for index in indices]
        rounds, repeats = balance(
            chosen,
            capacity=plan.tokens_per_gpu * plan.cp,
            cp=plan.cp,
            replicas=plan.dp,
            attention_share=attention_share,
        )
        fed = np.array([len(sample) - 1 for sample in chosen])
        flops = forward_flops(model, fed, lengths[indices]) - forward_flops(model, repeats, 0)
        frozen = bool(config.lora_rank)
        backward = backward_flops(model, fed, lengths[indices], frozen) - backward_flops(model, repeats, 0, frozen)
        for rows in rounds:
            everyones = list(chain(*rows))
            own = rows[ranks.rows.get_local_rank("dp")]
            pack_row = partial(
                pack,
                samples=[chosen[index] for index in own],
                repeats=repeats[own].tolist(),
                cp=plan.cp,
                cp_rank=ranks.rows.get_local_rank("cp"),
                tp=plan.tp,
                tp_rank=ranks.rows.get_local_rank("tp"),
                device=ranks.device,
            )
            yield MicroBatch(
                row=cast(PackedRow, LazyRow(pack_row)),
                learns=learning,
                flops=flops[everyones].sum() + learning * backward[everyones].sum(),
                backward_flops=backward[everyones].sum(),
                advantages=on_device(advantages[indices[own]]),
                lengths=on_device(lengths[indices[own]]),
                counted=on_device(counted[indices[own]]),
                rewards=on_device(rewards[indices[own]]),
            )

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).float().to(ranks.device)

    minibatches = []
    for part in np.array_split(np.arange(len(samples)), min(config.minibatches, len(samples))):
        idle = micro_batches(part[~learns[part]], learning=False)
        learning = micro_batches(part[learns[part]], learning=True)
        counting = part[counted[part]]
        minibatches.append(Minibatch([*idle, *learning], tokens=int(lengths[counting].sum()), samples=len(counting)))
    return minibatches


class WholeSamples:
    """Under CP and TP a rank holds only some of a sample's tokens. Each gets them all, and computes the same loss."""

    def __init__(self, row: PackedRow, group: dist.ProcessGroup) -> None:
        self.group = group
        self.places = row.places if group.size() > 1 else None
        self.owners = row.owners if row.all_owners is None else row.all_owners  # [tokens], each one's sample

    def gather(self, values: list[Tensor]) -> list[Tensor]:
        """From a value for each of this rank's tokens to one for each token of the row's samples, with no history."""
        own = torch.stack([value.detach() for value in values])
        if self.places is None:
            return [value.clone() for value in own]
        everyones = own.new_zeros(len(values), len(self.owners)).index_copy_(1, self.places, own)
        dist.all_reduce(everyones, group=self.group)
        return [value.clone() for value in everyones]

    def own_part(self, values: Tensor) -> Tensor:
        return values if self.places is None else values[self.places]
