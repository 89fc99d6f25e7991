"""Replacements for transformers' norm, attention and MLP, with its parameter names and the chosen kernels."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from nanogrpo.families import REPLACED_ATTENTION
from nanogrpo.kernels import Kernels, plain_rms_norm, plain_swiglu
from nanogrpo.policy.recompute import SavedActivations
from nanogrpo.ring_attention import Ring


def local(weight: Tensor) -> Tensor:
    """A weight that every TP rank holds whole and applies to tokens or heads of its own: their gradients add up."""
    return weight.to_local(grad_placements=[Partial()]) if isinstance(weight, DTensor) else weight


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, kernel: Callable[[Tensor, Tensor, float], Tensor]) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps
        self.kernel = kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, local(self.weight), self.eps)


class OwnNorm(nn.Module):
    """A family's own formula, on a weight that TP may have made a DTensor."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight = original.weight
        self.formula = lambda x, weight: torch.func.functional_call(original, {"weight": weight}, x)

    def forward(self, x: Tensor) -> Tensor:
        return self.formula(x, local(self.weight))


def fast_norm(original: Any, kernels: Kernels) -> nn.Module:
    """One of ours, if it gives the same numbers."""
    own = OwnNorm(original)
    eps = getattr(original, "variance_epsilon", getattr(original, "eps", 0.0))
    x = torch.linspace(-1, 2, original.weight.numel()).view(original.weight.shape)
    weight = x.cos()
    for kernel, factor in (kernels.rms_norm, weight), (kernels.offset_norm, 1 + weight):
        if kernel and torch.allclose(own.formula(x, weight), plain_rms_norm(x, factor, eps), atol=1e-5):
            return RMSNorm(original.weight, eps, kernel)
    return own


class Attention(nn.Module):
    """For families.REPLACED_ATTENTION. transformers' own has no place to put a fused RoPE."""

    saved: SavedActivations
    window: int | None

    def __init__(self, original: Any, kernels: Kernels) -> None:
        super().__init__()
        self.q_proj = original.q_proj
        self.k_proj = original.k_proj
        self.v_proj = original.v_proj
        self.o_proj = original.o_proj
        self.q_norm = getattr(original, "q_norm", nn.Identity())
        self.k_norm = getattr(original, "k_norm", nn.Identity())
        self.head_dim = original.head_dim
        self.scale = original.scaling
        self.kernels = kernels

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], ring: Ring, **_: Any
    ) -> tuple[Tensor, None]:
        by_head = (1, hidden_states.shape[1], -1, self.head_dim)  # [1, tokens, heads, dim]
        q = self.q_norm(self.q_proj(hidden_states).view(by_head))
        k = self.k_norm(self.k_proj(hidden_states).view(by_head))
        v = self.v_proj(hidden_states).view(by_head)
        q, k = self.kernels.rope(q, k, *position_embeddings)
        out = ring.attend(q.squeeze(0), k.squeeze(0), v.squeeze(0), self.scale, self.window, self.saved)
        return self.o_proj(out.flatten(1)[None]), None


def fast_attention(original: Any, kernels: Kernels, saved: SavedActivations, window: int | None) -> nn.Module:
    """Ours, or else the family's own, which calls the ring through ring_attention.register."""
    module = Attention(original, kernels) if type(original).__name__ in REPLACED_ATTENTION else original
    module.saved = saved
    module.window = window
    return module


class MLP(nn.Module):
    def __init__(self, gate_proj: nn.Linear, up_proj: nn.Linear, down_proj: nn.Linear, kernels: Kernels) -> None:
        super().__init__()
        self.gate_proj = gate_proj
        self.up_proj = up_proj
        self.down_proj = down_proj
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.swiglu(self.gate_proj(x), self.up_proj(x)))


def fast_mlp(original: Any, kernels: Kernels) -> nn.Module:
    """Ours, if the family's is SwiGLU once its three matrices are taken out."""
    bare = copy.deepcopy(original).eval()
    bare.gate_proj = bare.up_proj = bare.down_proj = nn.Identity()
    x = torch.linspace(-16, 16, 65)
    is_alike = torch.allclose(bare(x), plain_swiglu(x, x))
    return MLP(original.gate_proj, original.up_proj, original.down_proj, kernels) if is_alike else original
