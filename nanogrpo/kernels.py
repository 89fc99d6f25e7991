"""The choice of kernels: the only place where the trainer's arithmetic depends on the device.

Each candidate is compared with a plain reference, forward and backward, on the inputs in trial.py. One that is missing
or wrong is passed over, and the run falls back to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from nanogrpo.families import linear_layers, quirks_of
from nanogrpo.head import ChunkedHead, TorchSoftmax
from nanogrpo.policy import flash, lora
from nanogrpo.policy.flash import Merge, PlainMerge, Selection
from nanogrpo.policy.linear_attention import fla_delta_rule, plain_delta_rule
from nanogrpo.policy.trial import Results, Trial


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def liger_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", False)  # False: leave the incoming gradient alone


def plain_offset_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """It scales by 1 + weight, a sum that bf16 would round too coarsely."""
    return F.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)


def liger_offset_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(x, weight, eps, 1.0, "gemma", False)


def plain_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k are [1, tokens, heads, dim]. cos and sin are [1, tokens, dim], with two equal halves."""

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, :, None] + torch.cat([-second, first], dim=-1) * sin[:, :, None]

    return rotate(q), rotate(k)


def liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    return LigerStridedRopeFunction.apply(q, k, cos[0], sin[0], q.shape[-1], 1)  # 1: the tokens' dimension


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def plain_gate_up(gate_up: Tensor) -> Tensor:
    """SwiGLU of [rows, 2 * width], with the gate in the first half."""
    return plain_swiglu(*gate_up.chunk(2, dim=-1))


def liger_gate_up(gate_up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

    return LigerFusedGateUpSiLUMulFunction.apply(gate_up, True)  # True: its gradient overwrites it


def plain_head(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[tokens, hidden] to each target's log-prob and each position's entropy, a few rows of logits at a time."""

    def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        logprobs = (F.linear(hidden, weight).float() / temperature).log_softmax(-1)
        return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)])

    chunks = zip(hidden.split(512), targets.split(512))
    logprobs, entropy = torch.cat([checkpoint(chunk, *rows, use_reentrant=False) for rows in chunks], dim=1)
    return logprobs, entropy


def chunked_head(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    return ChunkedHead.apply(hidden, weight, targets, temperature, TorchSoftmax())


def triton_head(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    from nanogrpo.policy.triton_kernels import TritonSoftmax

    return ChunkedHead.apply(hidden, weight, targets, temperature, TritonSoftmax())


def liger_head(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Liger's fused kernel, in which the logits never leave the chip."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as liger

    if liger._resolve_implementation(hidden.device, hidden.dtype) is liger._FusedLinearPPOFallbackFunction:
        # What Liger runs where it has no kernel divides by the temperature in bf16.
        return (triton_head if hidden.is_cuda else chunked_head)(hidden, weight, targets, temperature)
    nll, entropy = liger.LigerFusedLinearScaledCrossEntropyFunction.apply(
        hidden, weight, targets, temperature, return_entropy=True, accum_dtype=torch.float32
    )
    return -nll, entropy


def plain_grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows up to ends[0] times weights[0], those from there up to ends[1] times weights[1], and so on."""
    return torch.cat([F.linear(rows, weight) for rows, weight in zip(x.tensor_split(ends[:-1].tolist()), weights)])


def torch_grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return F.grouped_mm(x, weights.mT, offs=ends)


def looped_grouped(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return LoopedProduct.apply(x, weights, [slice(*pair) for pair in pairwise([0, *ends.tolist()])])


class LoopedProduct(torch.autograd.Function):
    """What grouped_mm does where it has no kernel, as on an A100. There it waits for the GPU at each call."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, groups: list[slice]) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.groups = groups
        out = x.new_empty(len(x), weights.shape[1])
        for rows, weight in zip(groups, weights.mT):
            torch.mm(x[rows], weight, out=out[rows])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weights = ctx.saved_tensors
        grad_x = LoopedProduct.apply(grad, weights.mT, ctx.groups)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        grad_weights = torch.empty_like(weights)
        for rows, grad_weight in zip(ctx.groups, grad_weights):
            torch.mm(grad[rows].t(), x[rows], out=grad_weight)
        return grad_x, grad_weights, None


def triton_lora_merge(weight: Tensor, a: Tensor, b: Tensor, scale: float, offset: int = 0) -> Tensor:
    from nanogrpo.policy.triton_kernels import merge_adapter

    return merge_adapter(weight, a, b, scale, offset)


class TritonMerge:
    def outputs(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor, rows: Selection) -> None:
        from nanogrpo.policy.triton_kernels import merge_outputs

        merge_outputs(out, lse, part, part_lse, rows)

    def gradients(self, total: Tensor, part: Tensor, rows: Selection) -> None:
        from nanogrpo.policy.triton_kernels import add_rows

        add_rows(total, part, rows)


@dataclass(frozen=True)
class Kernels:
    attention: flash.BlockKernel
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor], Tensor]
    head: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    grouped: Callable[[Tensor, Tensor, Tensor], Tensor] = torch_grouped
    notes: tuple[str, ...] = ()  # a line for each candidate that fell back
    rope: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = plain_rope
    gate_up: Callable[[Tensor], Tensor] = plain_gate_up
    merge: Merge = PlainMerge()
    offset_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None  # these two only for a family that has them
    delta_rule: Callable[..., Tensor] | None = None
    lora_merge: Callable[..., Tensor] = lora.merge
    plain: tuple[str, ...] = ()  # the fields whose fast candidates all fell back

    def ends_of(self, counts: Tensor) -> Tensor:
        """For `grouped`. A loop needs them on the host, and so waits for the GPU here alone."""
        ends = counts.cumsum(0, dtype=torch.int32)
        return ends if self.grouped is torch_grouped else ends.cpu()

    def describe(self) -> str:
        chosen = self.attention, self.merge, self.rope, self.rms_norm, self.swiglu, self.head
        names = map(_name, filter(None, [*chosen, self.offset_norm, self.delta_rule]))
        return "\n".join([*self.notes, f"kernels: {', '.join(names)}"])


def candidates(
    model: PreTrainedConfig, device: torch.device, dtype: torch.dtype, frozen: bool = False
) -> dict[str, list[Any]]:
    """For each field of Kernels, the fastest first. The last is the reference, which the others must agree with."""
    on_gpu = device.type == "cuda"
    generation = torch.cuda.get_device_capability(device)[0] if on_gpu else 0  # an A100 is 8, and an H100 9
    has_experts = hasattr(model, "num_experts")
    offers: dict[str, list[tuple[Any, bool]]] = {
        "attention": [
            (flash.FlashAttention4(), generation >= 9),
            (flash.FlashAttention2(), on_gpu),
            (flash.FlashAttentionCpu(), not on_gpu),
            (flash.PlainAttention(), True),
        ],
        "merge": [(TritonMerge(), on_gpu), (PlainMerge(), True)],
        "lora_merge": [(triton_lora_merge, on_gpu and frozen and dtype == torch.bfloat16), (lora.merge, True)],
        "rope": [(liger_rope, on_gpu), (plain_rope, True)],
        "rms_norm": [(liger_rms_norm, on_gpu), (plain_rms_norm, True)],
        "swiglu": [(liger_swiglu, on_gpu), (plain_swiglu, True)],
        "gate_up": [(liger_gate_up, on_gpu and has_experts), (plain_gate_up, True)],
        "grouped": [
            (torch_grouped, has_experts and (not on_gpu or (generation in (9, 10) and dtype == torch.bfloat16))),
            (looped_grouped, has_experts),
            (plain_grouped, True),
        ],
        "head": [
            # On an H100 it is slower than the next, and rounds logits to fp16.
            (liger_head, generation == 10 and dtype == torch.bfloat16),
            (triton_head, on_gpu),
            (chunked_head, True),
            (plain_head, True),
        ],
    }
    if quirks_of(model).offset_norm:
        offers["offset_norm"] = [(liger_offset_norm, on_gpu), (plain_offset_norm, True)]
    if any(linear_layers(model)):
        offers["delta_rule"] = [(fla_delta_rule, on_gpu), (plain_delta_rule, True)]
    return {kind: [kernel for kernel, applies in kernels if applies] for kind, kernels in offers.items()}


def choose_kernels(
    model: PreTrainedConfig, device: torch.device, dtype: torch.dtype, frozen: bool = False, cp: int = 1
) -> Kernels:
    """`frozen` weights, as under LoRA, take other branches of some kernels."""
    trial = Trial(model, device, dtype, frozen, cp)
    notes: list[str] = []

    def first_right(run: Callable[[Any], Results], kernels: list[Any]) -> Any:
        *faster, reference = kernels
        for candidate in faster:
            try:
                trial.compare(run(candidate), expected=run(reference))
                return candidate
            except torch.OutOfMemoryError:
                raise  # that is no fault of the kernel's, and the next one needs more
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                notes.append(
                    f"{_name(candidate)} failed, so the run falls back to the next: {type(error).__name__}: {cause}"
                )
        return reference

    offered = candidates(model, device, dtype, frozen)
    chosen = {kind: first_right(getattr(trial, kind), kernels) for kind, kernels in offered.items()}
    plain = tuple(kind for kind, (*faster, reference) in offered.items() if faster and chosen[kind] is reference)
    return Kernels(**chosen, notes=tuple(notes), plain=plain)


def _name(kernel: Any) -> str:
    return getattr(kernel, "__name__", type(kernel).__name__)
