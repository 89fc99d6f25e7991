"""Attention within a sliding window. It needs no ring: the CP ranks gather their keys, and each works alone.

To the kernel each run of queries is a sample of its own, whose keys are those that it can see. The backward gathers
them again, so a layer saves no more than with the ring.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nanogrpo.policy.flash import Block, BlockKernel, Gradients, Spans
from nanogrpo.sample import PrefixGroup

CPU_QUERIES = 2048  # in a run; the CPU's kernel takes its window as a matrix of queries x keys


class WindowCall(NamedTuple):
    rows: slice  # of this rank's queries
    places: Tensor  # of each run's keys, among those of all ranks
    queries: Spans
    keys: Spans


def runs(
    prefix_groups: list[PrefixGroup], window: int, rank: int, ranks: int, most: int
) -> Iterator[tuple[int, np.ndarray]]:
    """This rank's queries in their order, at most `most` at a time, with the places of the keys that they see."""
    everyones = np.arange(ranks * sum(sum(one.lengths) for one in prefix_groups)).reshape(ranks, -1)
    start = 0
    for prefix_group in prefix_groups:
        prompt = everyones[0, :0]
        for index, length in enumerate(prefix_group.lengths):
            piece = everyones[:, start : start + length]
            start += length
            # In the sample's order: every rank's early chunk, and then the late ones back again.
            chunks = [*piece[:, : length // 2], *piece[::-1, length // 2 :]] if ranks > 1 else [piece[0]]
            in_order = np.concatenate([prompt, *chunks])
            if index == 0:
                prompt = in_order
            for mine in sorted({rank, len(chunks) - 1 - rank}):
                end = len(in_order) - (len(chunks) - 1 - mine) * len(chunks[0])
                for first in range(end - len(chunks[0]), end, most):
                    last = min(first + most, end)
                    yield last - first, in_order[max(0, first - window + 1) : last]


class Window:
    """What attention with one size of window needs to know of a row."""

    def __init__(
        self,
        size: int,
        prefix_groups: list[PrefixGroup],
        kernel: BlockKernel,
        group: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        self.size = size
        self.kernel = kernel
        self.group = group
        tokens = sum(sum(one.lengths) for one in prefix_groups)
        # Each run has its own copy of the keys before it, so many short ones are spread over several calls.
        by_call: list[list[tuple[int, np.ndarray]]] = [[]]
        copied = 0
        for count, keys in runs(
            prefix_groups, size, group.rank(), group.size(), CPU_QUERIES if device.type == "cpu" else tokens
        ):
            if copied + len(keys) > tokens + 2 * size:
                by_call.append([])
                copied = 0
            by_call[-1].append((count, keys))
            copied += len(keys)
        self.calls = []
        start = 0
        for some in by_call:
            counts, keys_by_run = zip(*some)
            places = torch.from_numpy(np.concatenate(keys_by_run)).to(device)
            spans = Spans.of(list(counts), device), Spans.of(list(map(len, keys_by_run)), device)
            self.calls.append(WindowCall(slice(start, start + sum(counts)), places, *spans))
            start += sum(counts)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        k, v = self.gather(k), self.gather(v)
        out = torch.empty_like(q)
        lse = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        for rows, places, queries, keys in self.calls:
            block = Block(queries, keys, True, scale, self.size)
            out[rows], lse[:, rows] = self.kernel.forward(q[rows], k[places], v[places], block)
        return out, lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        k, v = self.gather(k), self.gather(v)
        dq = torch.empty_like(q)
        dk, dv = torch.zeros(2, *k.shape, dtype=torch.float32, device=q.device)
        for rows, places, queries, keys in self.calls:
            block = Block(queries, keys, True, scale, self.size)
            own_lse = lse[:, rows].contiguous()
            dq[rows], *parts = self.kernel.backward(
                grad[rows], q[rows], k[places], v[places], out[rows], own_lse, block
            )
            for total, part in zip((dk, dv), parts):
                total.index_add_(0, places, part.float())
            del parts, part
        return dq, self.scatter(dk).to(q.dtype), self.scatter(dv).to(q.dtype)

    def gather(self, own: Tensor) -> Tensor:
        if self.group.size() == 1:
            return own
        everyones = own.new_empty(self.group.size() * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(everyones, own.contiguous(), self.group)
        return everyones

    def scatter(self, everyones: Tensor) -> Tensor:
        if self.group.size() == 1:
            return everyones
        own = everyones.new_empty(len(everyones) // self.group.size(), *everyones.shape[1:])
        dist.reduce_scatter_tensor(own, everyones, group=self.group)
        return own
