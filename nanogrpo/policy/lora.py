"""LoRA that no engine sees: the trainer computes with the merged weight, rounded just as the engines get it."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from nanogrpo.config import Config
from nanogrpo.families import Weights
from nanogrpo.head import fp32_product

GOLDEN_STEP = 40503  # 2**16 over the golden ratio. Its multiples spread evenly over 16 bits.


@dataclass
class Lora:
    """Each adapted layer gains `lora_A` [rank, in] and `lora_B` [out, rank], and computes with W + scale * B A."""

    rank: int
    alpha: float
    is_on: bool = True
    merge: Callable[..., Tensor] = field(default_factory=lambda: merge)  # `attach` takes the policy's kernel

    @staticmethod
    def of(config: Config) -> "Lora | None":
        return Lora(config.lora_rank, config.lora_alpha) if config.lora_rank else None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def attach(self, policy: Any) -> None:
        """After TP, whose styles would cut A as they cut the weight, and before FSDP."""
        policy.lora = self
        self.merge = policy.kernels.lora_merge
        layers = policy.model.layers
        has_experts = any(hasattr(layer.mlp, "experts") for layer in layers)
        for layer in layers:
            for name, module in layer.named_modules():
                if isinstance(module, nn.Linear) and not (has_experts and name.startswith("mlp.")):
                    self._adapt(module)

    def _adapt(self, linear: Any) -> None:
        weight = linear.weight
        outputs, inputs = weight.shape
        for name, shape, shared_dim in ("lora_A", (self.rank, inputs), 1), ("lora_B", (outputs, self.rank), 0):
            matrix = torch.empty(shape, device="meta", dtype=torch.float32)
            if isinstance(weight, DTensor):
                placement = Shard(shared_dim) if weight.placements[0].is_shard(shared_dim) else Replicate()
                matrix = distribute_tensor(matrix, weight.device_mesh, [placement], src_data_rank=None)
            linear.register_parameter(name, nn.Parameter(matrix))
        linear.forward = partial(self._forward, linear)

    def _forward(self, linear: Any, x: Tensor) -> Tensor:
        if not self.is_on:
            return F.linear(x, linear.weight, linear.bias)
        tensors: list[Any] = [x, linear.weight, linear.lora_A, linear.lora_B]
        if not isinstance(x, DTensor):
            return MergedLinear.apply(*tensors, linear.bias, self, 0)
        # Under TP, what every rank holds whole gets a part of its gradient from each.
        own = (
            one.to_local(grad_placements=[Partial()] if one.placements[0].is_replicate() else None) for one in tensors
        )
        cut_dim = linear.weight.placements[0].dim
        offset = x.device_mesh.get_local_rank() * linear.weight.shape[cut_dim] // x.device_mesh.size()
        part = MergedLinear.apply(*own, None, self, offset)
        y = DTensor.from_local(part, x.device_mesh, [Partial() if cut_dim else Shard(x.ndim - 1)], run_check=False)
        return y if linear.bias is None else y + linear.bias

    @torch.no_grad()
    def initialize(self, policy: Any, seed: int) -> None:
        """As peft does: A is uniform and B is 0, so the policy starts as its base. Every layout draws the same A."""
        for name, parameter in policy.named_parameters():
            assert isinstance(parameter, DTensor)
            if name.endswith("lora_B"):
                parameter.to_local().zero_()
            elif name.endswith("lora_A"):
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                bound = parameter.shape[1] ** -0.5
                whole = torch.empty(parameter.shape).uniform_(-bound, bound, generator=generator)
                whole = whole.to(policy.ranks.device)
                own = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
                parameter.to_local().copy_(own.to_local())

    def base_of(self, policy: nn.Module) -> Callable[..., Any]:
        """The reference model, at no cost in memory."""

        def forward(*args: Any, **options: Any) -> Any:
            self.is_on = False
            try:
                return policy(*args, **options)
            finally:
                self.is_on = True

        return forward

    def merged(self, parameters: Weights) -> Iterator[tuple[str, Tensor]]:
        """Whole parameters in their order, with each adapter folded into the weight before it."""
        held: dict[str, Tensor] = {}  # the parameters of one module
        owner = None
        for name, tensor in parameters:
            if name.rpartition(".")[0] != owner:
                yield from self._folded(held, owner)
            owner = name.rpartition(".")[0]
            held[name] = tensor
        yield from self._folded(held, owner)

    def _folded(self, held: dict[str, Tensor], owner: str | None) -> Iterator[tuple[str, Tensor]]:
        if f"{owner}.lora_A" in held:
            weight = f"{owner}.weight"
            a, b = held.pop(f"{owner}.lora_A"), held.pop(f"{owner}.lora_B")
            held[weight] = self.merge(held[weight], a, b, self.scale)
        yield from ((name, held.pop(name)) for name in list(held))

    def peft_config(self, base: str, commit: str | None, names: Iterable[str]) -> dict[str, Any]:
        """adapter_config.json, for adapters of these names."""
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": commit,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": sorted({name.split(".")[-2] for name in names}),
            "inference_mode": True,
        }


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def merge(weight: Tensor, a: Tensor, b: Tensor, scale: float, offset: int = 0) -> Tensor:
    """W + scale * B A. For a block of a matrix, `offset` is its first row plus its first column.

    Rounding to the nearest bf16 would swallow an early update whole. So a dither is added to the bits that are cut off:
    the result is right on average, and still W while B is 0. It depends only on a weight's row plus its column, so
    trainers at any layout, engines and exports all round alike.
    """
    if weight.dtype == torch.float32:
        return torch.addmm(weight, b, a, alpha=scale)
    exact = fp32_product(b, a)
    torch.add(weight, exact, alpha=scale, out=exact)
    places = torch.arange(offset, offset + sum(weight.shape), device=weight.device)
    dither = (places * GOLDEN_STEP % 2**16).int().as_strided(weight.shape, (1, 1))
    exact.view(torch.int32).add_(dither)
    return exact.view(torch.bfloat16)[:, 1::2].contiguous()  # a bf16 is the upper half of an fp32


class MergedLinear(torch.autograd.Function):
    """It saves no merged weight, and forms no gradient of the whole weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, lora: Lora, offset: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight, a, b)
        ctx.scale = lora.scale
        return F.linear(x, lora.merge(weight, a, b, lora.scale, offset), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b = ctx.saved_tensors
        rows = x.flatten(0, -2)
        grad_rows = grad.flatten(0, -2)
        grad_inner = (grad_rows @ b).mul_(ctx.scale)  # [tokens, rank]
        grad_x = (grad_rows @ weight).addmm_(grad_inner, a).view_as(x) if ctx.needs_input_grad[0] else None
        grad_b = grad_rows.T @ (rows @ a.T).mul_(ctx.scale)
        return grad_x, None, grad_inner.T @ rows, grad_b, None, None, None
