"""The output head in chunks, so that the tokens x vocabulary matrix of logits never exists whole.

Logits leave the matrix product in fp32, and all arithmetic on them stays in fp32. The forward goes through the tokens
and keeps each one's log-sum-exp. With that, the backward can go through the vocabulary instead, and writes each part
of the weight's gradient once.
"""

from math import ceil
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nanogrpo.layout import HEAD_CHUNK_TOKENS

COLUMN_MULTIPLE = 128  # keeps the rows of a chunk aligned for the matrix products


class Upstream(NamedTuple):
    """What the logits' gradient depends on. Each is [tokens]."""

    targets: Tensor
    lse: Tensor
    entropy: Tensor
    grad_logprobs: Tensor
    grad_entropy: Tensor


class Softmax(Protocol):
    """The arithmetic on one chunk of fp32 logits, which it may overwrite."""

    chunk_tokens: int

    def forward(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """[tokens, vocabulary] to [3, tokens]: the target's log-prob, the entropy and the log-sum-exp."""

    def backward(
        self, logits: Tensor, first_column: int, upstream: Upstream, temperature: float, dtype: torch.dtype
    ) -> Tensor:
        """The gradient of [tokens, columns] logits, which are those of the vocabulary from `first_column` on."""


class TorchSoftmax:
    chunk_tokens = HEAD_CHUNK_TOKENS

    def forward(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        largest = logits.div_(temperature).amax(-1)
        shifted = logits.sub_(largest[:, None])
        weights = shifted.exp()
        total = weights.sum(-1)
        logprobs = shifted.gather(1, targets[:, None])[:, 0] - total.log()
        entropy = total.log() - weights.mul_(shifted).sum(-1) / total
        return torch.stack([logprobs, entropy, largest + total.log()])

    def backward(
        self, logits: Tensor, first_column: int, upstream: Upstream, temperature: float, dtype: torch.dtype
    ) -> Tensor:
        targets, lse, entropy, grad_logprobs, grad_entropy = (x[:, None] for x in upstream)
        logprobs = logits.div_(temperature).sub_(lse)
        probabilities = logprobs.exp()
        factor = logprobs.mul_(-grad_entropy / temperature).sub_((grad_logprobs + grad_entropy * entropy) / temperature)
        grad = probabilities.mul_(factor)
        columns = targets - first_column
        clamped = columns.clamp(0, grad.shape[1] - 1)
        return grad.scatter_add_(1, clamped, (columns == clamped) * grad_logprobs / temperature).to(dtype)


class ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        # hidden: [tokens, hidden]; weight: [vocabulary, hidden]; targets: [tokens]
        chunks = zip(hidden.split(softmax.chunk_tokens), targets.split(softmax.chunk_tokens))
        results = [softmax.forward(fp32_product(rows, weight.t()), ids, temperature) for rows, ids in chunks]
        logprobs, entropy, lse = (x.clone() for x in torch.cat(results, dim=1))
        ctx.save_for_backward(hidden, weight, targets, lse, entropy)
        ctx.temperature = temperature
        ctx.softmax = softmax
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, lse, entropy = ctx.saved_tensors
        upstream = Upstream(targets, lse, entropy, grad_logprobs, grad_entropy)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        chunks = ceil(len(hidden) / ctx.softmax.chunk_tokens)  # as many as in the forward, and so of the same size
        width = ceil(len(weight) / chunks / COLUMN_MULTIPLE) * COLUMN_MULTIPLE
        for first in range(0, len(weight), width):
            columns = slice(first, first + width)
            logits = fp32_product(hidden, weight[columns].t())
            grad_logits = ctx.softmax.backward(logits, first, upstream, ctx.temperature, hidden.dtype)
            del logits
            grad_hidden += fp32_product(grad_logits, weight[columns])
            if grad_weight is not None:
                torch.mm(grad_logits.t(), hidden, out=grad_weight[columns])
            del grad_logits  # or two chunks would exist at once
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None


def fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """A GPU sums a bf16 product in fp32 anyway, and can hand that over unrounded. A CPU cannot."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()
