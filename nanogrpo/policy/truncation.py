"""--top-p and --top-k in the trainer: a softmax over only the tokens that the sampler kept."""

import torch
from torch import Tensor

from nanogrpo.head import ChunkedHead, Upstream
from nanogrpo.layout import FUSED_HEAD_CHUNK_TOKENS, HEAD_CHUNK_TOKENS


def truncated_head(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, top_k: Tensor
) -> tuple[Tensor, Tensor]:
    """As Kernels.head. `top_k` is [tokens, top k], filled up with -1. After a tie it may lack the target."""
    others = top_k.long().masked_fill(top_k == targets[:, None], -1)
    softmax = TruncatedSoftmax(FUSED_HEAD_CHUNK_TOKENS if hidden.is_cuda else HEAD_CHUNK_TOKENS)
    return ChunkedHead.apply(hidden, weight, torch.cat([targets[:, None], others], dim=1), temperature, softmax)


class TruncatedSoftmax:
    """A head.Softmax whose targets are [tokens, 1 + top k]: the token sampled, and then the others that were kept."""

    def __init__(self, chunk_tokens: int) -> None:
        self.chunk_tokens = chunk_tokens

    def forward(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        top_k = (logits.gather(1, targets.clamp(min=0)) / temperature).masked_fill_(targets < 0, -torch.inf)
        lse = top_k.logsumexp(-1)
        logprobs = top_k - lse[:, None]
        entropy = -(logprobs.exp() * logprobs.masked_fill(targets < 0, 0)).sum(-1)
        return torch.stack([logprobs[:, 0], entropy, lse])

    def backward(
        self, logits: Tensor, first_column: int, upstream: Upstream, temperature: float, dtype: torch.dtype
    ) -> Tensor:
        lse, entropy, grad_logprobs, grad_entropy = (x[:, None] for x in upstream[1:])
        columns = upstream.targets - first_column
        clamped = columns.clamp(0, logits.shape[1] - 1)
        logprobs = logits.gather(1, clamped) / temperature - lse
        grad = -logprobs.exp() * (grad_logprobs + grad_entropy * (logprobs + entropy))
        grad[:, :1] += grad_logprobs
        in_this_chunk = torch.where(columns == clamped, grad / temperature, 0)
        return torch.zeros_like(logits, dtype=dtype).scatter_add_(1, clamped, in_this_chunk.to(dtype))
