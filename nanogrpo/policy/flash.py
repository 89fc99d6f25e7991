"""Attention over one block of packed samples, behind one interface.

q is [tokens, heads, dim]; k and v are [tokens, kv heads, dim]; lse, each query's log-sum-exp, is fp32 [heads, tokens].
`backward` takes the out and lse of the whole attention, of which this block may be a part.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Spans:
    """Where each sample lies in a packed tensor."""

    lengths: list[int]
    offsets: Tensor  # int32 [samples + 1], on the device

    @staticmethod
    def of(lengths: list[int], device: torch.device) -> "Spans":
        return Spans(lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device))

    def split(self, packed: Tensor) -> list[Tensor]:
        """[tokens, heads, ...] to a [1, heads, length, ...] for each sample."""
        return [part.transpose(0, 1)[None] for part in packed.split(self.lengths)]


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part[0].transpose(0, 1) for part in parts])


@dataclass(frozen=True)
class Block:
    queries: Spans
    keys: Spans
    causal: bool  # only where a sample's queries are the last of its keys, and without a window all of them
    scale: float
    window: int | None = None  # a query of a causal block sees this many keys, its own among them

    def window_options(self) -> dict[str, int]:
        """Both GPU kernels name them alike, and align a sample's last query with its last key."""
        return {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}

    def window_bias(self, q: Tensor, k: Tensor) -> Tensor | None:
        """To add to the scores of one sample's [1, heads, length, dim]."""
        if not self.window:
            return None
        places = torch.arange(k.shape[2], device=q.device)
        behind = places[-q.shape[2] :, None] - places
        return torch.where((behind >= 0) & (behind < self.window), 0, -torch.inf).to(q.dtype)


class BlockKernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor, Tensor]: ...

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block
    ) -> Gradients: ...


class FlashAttention4:
    """flash-attn-4, for H100 and newer."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        return self._library()._flash_attn_fwd(q, k, v, return_lse=True, **self._options(block))[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        return self._library()._flash_attn_bwd(q, k, v, out, grad, lse, **self._options(block))[:3]

    def _library(self) -> Any:
        from flash_attn.cute import interface

        # For more samples than this it would compile other kernels, in mid-run, which the trial has not checked.
        interface.BIN_BATCH_SEARCH_THRESH = 2**31
        return interface

    def _options(self, block: Block) -> dict[str, object]:
        return {
            "cu_seqlens_q": block.queries.offsets,
            "cu_seqlens_k": block.keys.offsets,
            "max_seqlen_q": max(block.queries.lengths),
            "max_seqlen_k": max(block.keys.lengths),
            "causal": block.causal,
            "softmax_scale": block.scale,
            **block.window_options(),
        }


class FlashAttention2:
    """The FlashAttention-2 inside torch, for A100 and newer. Its public wrapper cannot take an lse in backward."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        named = {"scale": block.scale, **block.window_options()}
        return aten._flash_attention_forward(q, k, v, *self._options(block), False, **named)[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        seed = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
        named = {"scale": block.scale, **block.window_options()}
        return aten._flash_attention_backward(grad, q, k, v, out, lse, *self._options(block), seed, seed[0], **named)

    def _options(self, block: Block) -> tuple[object, ...]:
        queries = block.queries
        keys = block.keys
        return queries.offsets, keys.offsets, max(queries.lengths), max(keys.lengths), 0.0, block.causal


class FlashAttentionCpu:
    """torch's CPU kernel, a sample at a time."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        samples = zip(block.queries.split(q), block.keys.split(k), block.keys.split(v))
        outs, lses = zip(*(self._forward(block, *sample) for sample in samples))
        return _join(outs), _join(lses).t().contiguous()

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, block: Block
    ) -> Gradients:
        by_query = block.queries.split
        by_key = block.keys.split
        samples = zip(by_query(grad), by_query(q), by_key(k), by_key(v), by_query(out), by_query(lse.t()))
        dq, dk, dv = zip(*(self._backward(block, *sample) for sample in samples))
        return _join(dq), _join(dk), _join(dv)

    def _forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        bias = block.window_bias(q, k)
        return kernel(q, k, v, 0.0, block.causal and bias is None, attn_mask=bias, scale=block.scale)

    def _backward(
        self, block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        bias = block.window_bias(q, k)
        return kernel(grad, q, k, v, out, lse, 0.0, block.causal and bias is None, attn_mask=bias, scale=block.scale)


class PlainAttention(FlashAttentionCpu):
    """The formula itself: the reference for the others, and the last resort. Memory is quadratic in a sample."""

    def _forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(q, k, block)
        return (scores.softmax(-1) @ self._per_head(v, q)).to(q.dtype), scores.logsumexp(-1)

    def _backward(
        self, block: Block, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Gradients:
        weights = (self._scores(q, k, block) - lse[..., None]).exp()
        grad = grad.float()
        dscores = weights * (grad @ self._per_head(v, q).mT - (grad * out).sum(-1, keepdim=True)) * block.scale
        dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dscores.mT @ q.float(), weights.mT @ grad))
        return (dscores @ self._per_head(k, q)).to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    def _scores(self, q: Tensor, k: Tensor, block: Block) -> Tensor:
        scores = q.float() @ self._per_head(k, q).mT * block.scale
        if (bias := block.window_bias(q, k)) is not None:
            return scores + bias
        return scores + torch.full_like(scores[0, 0], -torch.inf).triu(1) if block.causal else scores

    def _per_head(self, kv: Tensor, q: Tensor) -> Tensor:
        return kv.float().repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


ALL = slice(None)
Selection = Tensor | slice  # ALL, or the indices of some tokens, each at most once


def take(tensor: Tensor, rows: Selection) -> Tensor:
    return tensor.index_select(0, rows) if isinstance(rows, Tensor) else tensor


class Merge(Protocol):
    """Both methods work in place, and round once."""

    def outputs(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: Selection) -> None:
        """out is [tokens, heads, dim] and lse [heads, tokens]. The parts are the same for `rows` alone."""

    def gradients(self, total: Tensor, part: Tensor, rows: Selection) -> None:
        """total[rows] += part"""


class PlainMerge:
    def outputs(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: Selection) -> None:
        share = torch.sigmoid(part_lse - lse[:, rows]).t()[..., None]  # of the softmax's mass so far
        out[rows] = torch.lerp(out[rows].float(), part.float(), share).to(out.dtype)
        lse[:, rows] = torch.logaddexp(lse[:, rows], part_lse)

    def gradients(self, total: Tensor, part: Tensor, rows: Selection) -> None:
        total[rows] += part
