"""The Triton kernels that Liger lacks. Each does what a few lines of torch do elsewhere, in one pass."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanogrpo.head import Upstream
from nanogrpo.layout import FUSED_HEAD_CHUNK_TOKENS
from nanogrpo.policy.flash import Selection
from nanogrpo.policy.lora import GOLDEN_STEP

# Inside a kernel both are tl.tensor. The compiler would take `int` or `float` as a request for a type of its own.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
SOFTMAX_BLOCK = 4096  # logits that a program holds at a time


class TritonSoftmax:
    """head.TorchSoftmax, reading each logit once."""

    chunk_tokens = FUSED_HEAD_CHUNK_TOKENS

    def forward(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        tokens, vocabulary = logits.shape
        results = logits.new_empty(tokens, 3)
        _softmax_forward[(tokens,)](
            logits, targets.contiguous(), results, 1 / temperature, vocabulary, SOFTMAX_BLOCK, num_warps=8
        )
        return results.t()

    def backward(
        self, logits: Tensor, first_column: int, upstream: Upstream, temperature: float, dtype: torch.dtype
    ) -> Tensor:
        tokens, columns = logits.shape
        grad = torch.empty_like(logits, dtype=dtype)
        per_token = [x.contiguous() for x in upstream]
        _softmax_backward[(tokens, triton.cdiv(columns, SOFTMAX_BLOCK))](
            logits, grad, *per_token, 1 / temperature, first_column, columns, SOFTMAX_BLOCK, num_warps=8
        )
        return grad


@triton.jit
def _softmax_forward(
    logits: Pointer, targets: Pointer, results: Pointer, scale: Scalar, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * VOCABULARY
    largest = tl.load(logits) * scale
    total = tl.zeros_like(largest)  # of exp(x - largest)
    weighted = tl.zeros_like(largest)  # of exp(x - largest) * (x - largest)
    for first in range(0, VOCABULARY, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        x = tl.load(logits + columns, mask=inside, other=-float("inf")) * scale
        rise = tl.maximum(tl.max(x) - largest, 0.0)
        largest += rise
        weights = tl.exp(x - largest)
        weighted = (weighted - rise * total) * tl.exp(-rise) + tl.sum(weights * tl.where(inside, x - largest, 0.0))
        total = total * tl.exp(-rise) + tl.sum(weights)
    target = tl.load(logits + tl.load(targets + token)) * scale
    tl.store(results + 3 * token, target - largest - tl.log(total))
    tl.store(results + 3 * token + 1, tl.log(total) - weighted / total)
    tl.store(results + 3 * token + 2, largest + tl.log(total))


@triton.jit
def _softmax_backward(
    logits: Pointer,
    grad: Pointer,
    targets: Pointer,
    lse: Pointer,
    entropy: Pointer,
    grad_logprobs: Pointer,
    grad_entropy: Pointer,
    scale: Scalar,
    first_column: Scalar,
    width: Scalar,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    places = token * width + columns
    logprobs = tl.load(logits + places, mask=inside, other=0.0) * scale - tl.load(lse + token)
    probabilities = tl.exp(logprobs)
    is_target = first_column + columns == tl.load(targets + token)
    from_logprob = tl.load(grad_logprobs + token) * (is_target.to(tl.float32) - probabilities)
    from_entropy = -tl.load(grad_entropy + token) * probabilities * (logprobs + tl.load(entropy + token))
    tl.store(grad + places, (from_logprob + from_entropy) * scale, mask=inside)


def merge_outputs(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: Selection) -> None:
    """flash.PlainMerge.outputs, with a program for each query."""
    assert out.is_contiguous() and lse.is_contiguous()
    queries, heads, dim = part.shape
    _merge[(queries,)](
        out,
        lse,
        part.contiguous(),
        part_lse.contiguous(),
        rows if isinstance(rows, Tensor) else None,
        tokens=len(out),
        queries=queries,
        HEADS=heads,
        DIM=dim,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_DIM=triton.next_power_of_2(dim),
    )


@triton.jit(do_not_specialize=["tokens", "queries"])  # or some lengths would compile a kernel of their own, in mid-run
def _merge(
    out: Pointer,
    lse: Pointer,
    part: Pointer,
    part_lse: Pointer,
    rows: Pointer,
    tokens: Scalar,
    queries: Scalar,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    token = query if rows is None else tl.load(rows + query)
    heads = tl.arange(0, PADDED_HEADS)
    old_lse = tl.load(lse + heads * tokens + token, mask=heads < HEADS, other=0.0)
    new_lse = tl.load(part_lse + heads * queries + query, mask=heads < HEADS, other=0.0)
    share = tl.sigmoid(new_lse - old_lse)[:, None]

    dims = tl.arange(0, PADDED_DIM)[None, :]
    inside = (heads[:, None] < HEADS) & (dims < DIM)
    places = heads[:, None] * DIM + dims
    old = tl.load(out + token * HEADS * DIM + places, mask=inside).to(tl.float32)
    new = tl.load(part + query * HEADS * DIM + places, mask=inside).to(tl.float32)
    tl.store(out + token * HEADS * DIM + places, old + share * (new - old), mask=inside)

    merged = tl.maximum(old_lse, new_lse) + tl.log(1 + tl.exp(-tl.abs(new_lse - old_lse)))
    tl.debug_barrier()  # several warps read each lse, and one of them overwrites it
    tl.store(lse + heads * tokens + token, merged, mask=heads < HEADS)


def add_rows(total: Tensor, part: Tensor, rows: Selection) -> None:
    """flash.PlainMerge.gradients, with a program for each row."""
    assert total.is_contiguous()
    width = part.numel() // len(part)
    _add_rows[(len(part),)](
        total,
        part.contiguous(),
        rows if isinstance(rows, Tensor) else None,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
    )


@triton.jit
def _add_rows(total: Pointer, part: Pointer, rows: Pointer, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = row if rows is None else tl.load(rows + row)
    columns = tl.arange(0, PADDED_WIDTH)
    old = tl.load(total + token * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    new = tl.load(part + row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(total + token * WIDTH + columns, old + new, mask=columns < WIDTH)


def merge_adapter(weight: Tensor, a: Tensor, b: Tensor, scale: float, offset: int) -> Tensor:
    """lora.merge in bf16. It reads each weight once and writes it once, with a program for each tile."""
    rows, columns = weight.shape
    merged = weight.new_empty(rows, columns)
    _merge_adapter[(triton.cdiv(columns, 128), triton.cdiv(rows, 64))](
        merged,
        weight.contiguous(),
        a.contiguous(),
        b.contiguous(),
        scale,
        offset,
        rows,
        columns,
        RANK=len(a),
        STEP=GOLDEN_STEP,
        TILE_ROWS=64,
        TILE_COLUMNS=128,
        TILE_RANKS=32,
    )
    return merged


@triton.jit(do_not_specialize=["offset", "height"])
def _merge_adapter(
    merged: Pointer,
    weight: Pointer,
    a: Pointer,
    b: Pointer,
    scale: Scalar,
    offset: Scalar,
    height: Scalar,
    width: Scalar,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_RANKS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    update = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in range(0, RANK, TILE_RANKS):
        ranks = first + tl.arange(0, TILE_RANKS)
        b_tile = tl.load(b + rows * RANK + ranks[None, :], mask=(rows < height) & (ranks[None, :] < RANK), other=0.0)
        a_tile = tl.load(
            a + ranks[:, None] * width + columns, mask=(ranks[:, None] < RANK) & (columns < width), other=0.0
        )
        update = tl.dot(b_tile, a_tile, update)
    places = rows.to(tl.int64) * width + columns
    inside = (rows < height) & (columns < width)
    exact = tl.load(weight + places, mask=inside).to(tl.float32) + scale * update
    dither = (offset + rows + columns) * STEP & 0xFFFF
    upper_half = (exact.to(tl.int32, bitcast=True) + dither) >> 16 << 16
    tl.store(merged + places, upper_half.to(tl.float32, bitcast=True), mask=inside)
