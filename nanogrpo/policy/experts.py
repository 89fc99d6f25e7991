"""A mixture of experts, with the experts spread over the EP ranks. Tokens travel to them and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.tensor import DTensor

from nanogrpo.kernels import Kernels
from nanogrpo.policy.layers import fast_mlp, local
from nanogrpo.policy.recompute import Activation, SavedActivations


class Permutation:
    """Made from [rows, copies] keys. Each row is copied once for each of its keys, and the copies are sorted by key.

    Forward and backward are both gathers. Autograd's own backward of `x[indices]` is a scatter that adds, which on a
    GPU sorts the indices again or uses atomics.
    """

    def __init__(self, keys: Tensor) -> None:
        self.copies = keys.shape[1]
        self.order = keys.flatten().argsort(stable=True)
        places = torch.arange(len(self.order), device=keys.device)
        self.inverse = torch.empty_like(self.order).scatter_(0, self.order, places)

    def sort(self, rows: Tensor) -> Tensor:
        """[rows, width] to [rows * copies, width]."""
        return _Linear.apply(rows, self._spread, self._collect)

    def unsort(self, copies: Tensor) -> Tensor:
        """[rows * copies, width] to [rows, width], adding up each row's copies."""
        return _Linear.apply(copies, self._collect, self._spread)

    def sort_values(self, values: Tensor) -> Tensor:
        """A value for each copy, from [rows, copies] to [rows * copies, 1]."""
        return _Linear.apply(values.reshape(-1, 1), lambda x: x[self.order], lambda x: x[self.inverse])

    def _spread(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.order // self.copies if self.copies > 1 else self.order)

    def _collect(self, copies: Tensor) -> Tensor:
        by_row = copies.index_select(0, self.inverse)
        return by_row.unflatten(0, (-1, self.copies)).sum(1) if self.copies > 1 else by_row


class _Linear(torch.autograd.Function):
    """A linear map, whose backward is its transpose."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, apply: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.transpose = transpose
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(grad), None, None


class Experts(nn.Module):
    """This rank's experts. It is a module of its own because FSDP shards it over other ranks than the layer."""

    def __init__(self, gate_up_proj: nn.Parameter, down_proj: nn.Parameter, kernels: Kernels) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj  # [experts, 2 * width, hidden]
        self.down_proj = down_proj  # [experts, hidden, width]
        self.kernels = kernels

    def forward(self, x: Tensor, ends: Tensor, weights: Tensor) -> Tensor:
        # x: [rows, hidden], ordered by expert; ends: of each local expert's rows; weights: the router's, [rows, 1]
        gate_up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.gate_up_proj, self.down_proj))
        is_empty = len(x) == 0
        if is_empty:  # FSDP needs a gradient from every rank, and the GPU kernels need a row
            x = F.pad(x, (0, 0, 0, 1))
            weights = F.pad(weights, (0, 0, 0, 1))
            ends = ends + 1
        inner = self.kernels.gate_up(self.kernels.grouped(x, gate_up, ends))
        # Weighted here, the output is of no use to the backward. So it is neither saved nor recomputed.
        inner = inner * weights
        out = self.kernels.grouped(inner, down, ends)
        return out[:0] if is_empty else out


class Routes(NamedTuple):
    """Where the copies of this rank's tokens go, and what comes here."""

    sent: list[int]  # rows, for each EP rank
    received: list[int]
    by_local_expert: Permutation  # rows arrive by sender first, and the grouped product wants them by expert
    ends: Tensor  # of each local expert's rows


class RouterReplay:
    """Sends a row's sampled tokens to the experts that the engine chose. Its other tokens follow the router."""

    def __init__(self, loss_positions: Tensor, routes: Tensor) -> None:
        self.loss_positions = loss_positions
        self.routes = routes.long().unbind(1)  # for each layer, [sampled tokens, top k]
        self.own: dict[int, Tensor] = {}  # likewise, the router's

    def overrule(self, layer: int, chosen: Tensor) -> Tensor:
        self.own[layer] = chosen[self.loss_positions]
        return chosen.index_copy(0, self.loss_positions, self.routes[layer])

    def mismatches(self) -> Tensor:
        """For each sparse layer and sampled token, whether the router would have chosen another set of experts."""
        own = torch.stack(list(self.own.values()))
        given = torch.stack([self.routes[layer] for layer in self.own])
        return (own.sort().values != given.sort().values).any(-1)


class MixtureOfExperts(nn.Module):
    gate: Any
    shared_expert_gate: nn.Linear

    def __init__(
        self, block: Any, kernels: Kernels, group: dist.ProcessGroup, saved: SavedActivations, layer: int
    ) -> None:
        super().__init__()
        self.layer = layer
        self.replay: RouterReplay | None = None  # of the last forward, and so of its recomputation
        for name, child in block.named_children():  # in the block's own order, which the weight sync goes by
            self.add_module(name, child)
        self.experts = Experts(block.experts.gate_up_proj, block.experts.down_proj, kernels)
        self.shared_expert = fast_mlp(block.shared_expert, kernels) if hasattr(block, "shared_expert") else None
        self.group = group
        self.saved = saved
        self.kernels = kernels
        self.chosen = torch.empty(0)  # [tokens, top k] of the last forward, for the load metric

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [tokens, top k]."""
        shares = F.linear(x, local(self.gate.weight)).softmax(-1, torch.float32)
        weights, chosen = shares.topk(self.gate.top_k)
        if self.replay:
            chosen = self.replay.overrule(self.layer, chosen)
            weights = shares.gather(1, chosen)
        if getattr(self.gate, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        return chosen, weights.to(x.dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.squeeze(0)  # [tokens, hidden]; under TP and CP these tokens are this rank's alone
        self.chosen, weights = self.route(x)
        shared = self.shared_expert(x) * self.shared_expert_gate(x).sigmoid() if self.shared_expert else None
        by_expert = self.saved.compute(Activation.ROUTES, lambda: Permutation(self.chosen))
        weights = by_expert.sort_values(weights)
        counts = self.count(torch.ones_like(x[:, 0], dtype=torch.bool))
        if self.group.size() == 1:
            ends = self.saved.compute(Activation.EXPERT_ENDS, lambda: self.kernels.ends_of(counts))
            out = self.experts(by_expert.sort(x), ends, weights)
        else:
            out = self.apply_remotely(by_expert.sort(x), counts, weights)
        out = by_expert.unsort(out)
        return (out if shared is None else out + shared).view_as(hidden)

    def count(self, tokens: Tensor) -> Tensor:
        """How many of the marked tokens went to each expert. torch.bincount would wait for the GPU."""
        marks = tokens[:, None].expand_as(self.chosen).flatten().long()
        return marks.new_zeros(self.gate.num_experts).index_add_(0, self.chosen.flatten(), marks)

    def apply_remotely(self, x: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """What `experts` does, for rows that are ordered by expert over all EP ranks."""
        routes = self.saved.compute(Activation.REMOTE_ROUTES, lambda: self.find_routes(counts))

        def dispatch(rows: Tensor) -> Tensor:
            arrived = all_to_all_single_autograd(rows, routes.received, routes.sent, self.group)
            return routes.by_local_expert.sort(arrived)

        weights = self.saved.compute(Activation.DISPATCHED_WEIGHTS, partial(dispatch, weights))
        x = self.saved.compute(Activation.DISPATCHED_TOKENS, partial(dispatch, x))
        x = routes.by_local_expert.unsort(self.experts(x, routes.ends, weights))
        return all_to_all_single_autograd(x, routes.sent, routes.received, self.group)

    def find_routes(self, counts: Tensor) -> Routes:
        arriving, sent, received = self.exchange_counts(counts)
        senders, local_experts = arriving.shape
        experts = torch.arange(local_experts, device=counts.device).repeat(senders)
        expert_of_row = experts.repeat_interleave(arriving.flatten(), output_size=sum(received))
        return Routes(sent, received, Permutation(expert_of_row[:, None]), self.kernels.ends_of(arriving.sum(0)))

    def exchange_counts(self, counts: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The rows on their way here, as [sender, local expert], and the totals sent to and due from each rank."""
        leaving = counts.view(self.group.size(), -1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        sent, received = torch.stack([leaving.sum(1), arriving.sum(1)]).tolist()
        return arriving, sent, received
