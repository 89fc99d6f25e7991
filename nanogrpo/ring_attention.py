"""Causal attention over a packed row whose samples are spread round a ring of CP ranks.

Each rank holds an early and a late chunk of every sample (see packing.pack). Keys and values travel round the ring,
and each visit is one call of the block kernel. Without CP the ring has one rank, and there is one call. Where samples
share a prompt, each visit has a second call, in which they see it. Calls are merged by their log-sum-exp.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AttentionInterface

from nanogrpo.policy.flash import ALL, Block, BlockKernel, Merge, Selection, Spans, take
from nanogrpo.policy.recompute import Activation, SavedActivations
from nanogrpo.policy.window import Window
from nanogrpo.sample import PrefixGroup

Arrival = Callable[[], list[Tensor]]  # waits for tensors that are on their way, and returns them


class Call(NamedTuple):
    """Which of this rank's queries see which of the keys, and how."""

    queries: Selection
    keys: Selection
    block: Block


class Ring:
    """What attention needs to know of one row. It is built once, and serves every layer."""

    def __init__(
        self,
        prefix_groups: list[PrefixGroup],
        kernel: BlockKernel,
        group: dist.ProcessGroup,
        device: torch.device,
        merge: Merge,
    ) -> None:
        def places(mask: np.ndarray) -> Tensor:
            return torch.from_numpy(np.flatnonzero(mask)).to(device)

        self.kernel = kernel
        self.merge = merge
        self.group = group
        self.rank = group.rank()
        self.size = group.size()
        self.prefix_groups = prefix_groups
        self.longest_sample = self.size * max(prompt + max(rest) for prompt, rest in prefix_groups)
        self.shared: dict[Any, Any] = {}  # what a kind of layer builds at its first use, such as a Window by its size
        lengths = [length for prefix_group in prefix_groups for length in prefix_group.lengths if length]
        self.whole = Spans.of(lengths, device)
        if self.size > 1:
            self.half = Spans.of([length // 2 for length in lengths], device)
            is_late = np.concatenate([np.arange(length) >= length // 2 for length in lengths])
            self.early = places(~is_late)
            self.late = places(is_late)
        self.sharing = [(prompt, sum(rest)) for prompt, rest in prefix_groups if prompt]
        if self.sharing:
            is_prompt = [np.repeat([True, False], [prompt, sum(rest)]) for prompt, rest in prefix_groups]
            follows_prompt = [np.repeat([False, prompt > 0], [prompt, sum(rest)]) for prompt, rest in prefix_groups]
            self.in_prompts = places(np.concatenate(is_prompt))
            self.in_followers = places(np.concatenate(follows_prompt))
            self.prompts = Spans.of([prompt for prompt, _ in self.sharing], device)
            self.followers = Spans.of([followers for _, followers in self.sharing], device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, saved: SavedActivations
    ) -> Tensor:
        if not window or window >= self.longest_sample:
            return Attention.apply(q, k, v, self, scale, saved)
        if window not in self.shared:
            self.shared[window] = Window(window, self.prefix_groups, self.kernel, self.group, q.device)
        return Attention.apply(q, k, v, self.shared[window], scale, saved)

    def forward(self, q: Tensor, own_k: Tensor, own_v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        for hop, k, v in self.circulate(own_k, own_v):
            for queries, keys, block in self.visit(hop, scale):
                part, part_lse = self.kernel.forward(take(q, queries), take(k, keys), take(v, keys), block)
                if block.causal:  # only the first call is
                    out = self.accumulator(part)
                    lse = part_lse.contiguous()
                else:
                    self.merge.outputs(out, lse, part, part_lse, queries)
                del part
        return out.to(q.dtype), lse

    def backward(
        self, grad: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> list[Tensor]:
        """The gradient of a block of keys and values follows it round the ring, and ends at home."""
        arrival: Arrival | None = None
        for hop, k, v in self.circulate(own_k, own_v):
            for queries, keys, block in self.visit(hop, scale):
                parts = self.kernel.backward(
                    take(grad, queries),
                    take(q, queries),
                    take(k, keys),
                    take(v, keys),
                    take(out, queries),
                    lse[:, queries],
                    block,
                )
                if block.causal:
                    dq, dk, dv = (self.accumulator(part) for part in parts)
                else:
                    if arrival:  # waited for only now, so that it travelled during the call above
                        dk, dv = arrival()
                        arrival = None
                    self.merge.gradients(dq, parts[0], queries)
                    self.merge.gradients(dk, parts[1], keys)
                    self.merge.gradients(dv, parts[2], keys)
                del parts
            arrival = self.pass_on([dk, dv])
        assert arrival
        return [gradient.to(q.dtype) for gradient in (dq, *arrival())]

    def visit(self, hop: int, scale: float) -> list[Call]:
        """The calls for the keys that have come `hop` ranks round the ring."""
        if hop == 0:
            calls = [Call(ALL, ALL, Block(self.whole, self.whole, True, scale))]
        elif hop <= self.rank:  # from a lower rank: its early chunk is before both of mine, and its late one after
            calls = [Call(ALL, self.early, Block(self.whole, self.half, False, scale))]
        else:  # both of its chunks lie between mine
            calls = [Call(self.late, ALL, Block(self.half, self.whole, False, scale))]
        if self.sharing:  # every chunk of a prompt is before all that follows it
            calls.append(Call(self.in_followers, self.in_prompts, Block(self.followers, self.prompts, False, scale)))
        return calls

    def accumulator(self, first: Tensor) -> Tensor:
        """A sum of more than two calls is kept in fp32, so that it is rounded only once."""
        calls = self.size * (2 if self.sharing else 1)
        return (first.float() if calls > 2 else first).contiguous()

    def pass_on(self, tensors: list[Tensor]) -> Arrival:
        """Start sending to the next rank. The function returned waits for what the previous one sent."""
        if self.size == 1:
            return lambda: tensors
        arriving = [torch.empty_like(tensor) for tensor in tensors]
        after = (self.rank + 1) % self.size
        before = (self.rank - 1) % self.size
        sends = [dist.P2POp(dist.isend, tensor, group=self.group, group_peer=after) for tensor in tensors]
        receives = [dist.P2POp(dist.irecv, tensor, group=self.group, group_peer=before) for tensor in arriving]
        transfers = dist.batch_isend_irecv(sends + receives)

        def wait() -> list[Tensor]:
            while transfers:
                transfers.pop().wait()
            return arriving

        return wait

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each hop, with its keys and values. The next ones travel while the caller works on these."""
        for hop in range(self.size - 1):
            arrival = self.pass_on([k, v])
            yield hop, k, v
            k, v = arrival()
        yield self.size - 1, k, v


class Attention(torch.autograd.Function):
    """q is [tokens, heads, dim], and k and v are [tokens, kv heads, dim]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, method: Ring | Window, scale: float, saved: SavedActivations
    ) -> Tensor:
        out, lse = saved.compute(Activation.ATTENTION, lambda: method.forward(q, k, v, scale))
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.method = method
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.method.backward(grad.contiguous(), *ctx.saved_tensors, ctx.scale), None, None, None


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, ring: Ring, scaling: float, **_: Any) -> Any:
    # transformers passes [1, heads, tokens, dim], and takes back [1, tokens, heads, dim].
    q, k, v = (x.squeeze(0).transpose(0, 1).contiguous() for x in (q, k, v))
    return ring.attend(q, k, v, scaling, module.window, module.saved)[None], None


def register() -> str:
    """The `attn_implementation` under which transformers' attention calls the ring, where it is not replaced."""
    AttentionInterface.register("nanogrpo_ring", _attend)
    return "nanogrpo_ring"
