"""FSDP2, tensor parallel and expert parallel, applied to a policy from outside.

Context parallel is in ring_attention.py.
"""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from nanogrpo.layout import Plan, Ranks
from nanogrpo.policy.alignment import misaligns, vectors_apart
from nanogrpo.policy.experts import MixtureOfExperts
from nanogrpo.policy.layers import OwnNorm, RMSNorm


def apply_tp(policy: Any, mesh: DeviceMesh) -> None:
    """Tensor parallel with sequence parallel: between attention and MLP each rank holds a slice of the tokens."""
    by_token = Shard(1)
    for layer in policy.model.layers:
        styles = {
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": by_token},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
            "self_attn.o_proj": RowwiseParallel(output_layouts=by_token),
        }
        if not isinstance(layer.mlp, MixtureOfExperts):
            styles["mlp"] = PrepareModuleInput(input_layouts=by_token, desired_input_layouts=Replicate())
            styles["mlp.gate_proj"] = styles["mlp.up_proj"] = ColwiseParallel()
            styles["mlp.down_proj"] = RowwiseParallel(output_layouts=by_token)
        else:
            _distribute(layer.mlp.gate, mesh, Replicate())
        parallelize_module(layer, mesh, styles, src_data_rank=None)
        for module in layer.modules():
            if isinstance(module, RMSNorm | OwnNorm):
                _distribute(module, mesh, Replicate())


def apply_ep(policy: Any, mesh: DeviceMesh) -> None:
    """Expert parallel: each rank holds some of a layer's experts, and tokens travel to them (policy/experts.py)."""
    for layer in policy.model.layers:
        if isinstance(layer.mlp, MixtureOfExperts):
            _distribute(layer.mlp.experts, mesh, Shard(0))


def apply_fsdp(policy: Any, plan: Plan, ranks: Ranks, frozen: bool) -> None:
    """FSDP2 shards what TP and EP have left, a layer at a time."""
    layers = policy.model.layers
    dtype = getattr(torch, plan.dtype)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if plan.offload else OffloadPolicy()
    # Layers and root decide together: FSDP prefetches all of a module only from one with as many groups.
    misaligned = misaligns(layers, ranks.dense["fsdp"], dtype) or misaligns(policy.model.norm, ranks.trainers, dtype)

    def shard(module: Any, mesh: DeviceMesh, vectors: dist.ProcessGroup | None, keep_gathered: bool) -> None:
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offload,
            reshard_after_forward=frozen or not keep_gathered,
            shard_placement_fn=vectors_apart(mesh, vectors) if misaligned and vectors else None,
        )
        if mesh.size() > 1:  # the loss is already divided by the step's tokens: add, don't average
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    for index, layer in enumerate(layers):
        experts = layer.mlp.experts if isinstance(layer.mlp, MixtureOfExperts) else None
        if experts:
            shard(experts, ranks.experts["fsdp"], vectors=None, keep_gathered=plan.reduce_once)
        shard(layer, ranks.dense["fsdp"], ranks.layer_vectors, keep_gathered=plan.reduce_once)
        if experts:
            # Routing makes the host wait for the GPU, so FSDP would start to gather the experts too late.
            layer.set_modules_to_forward_prefetch([experts])
            if index > 0:  # left to itself, FSDP would prefetch only that layer's vectors
                cast(FSDPModule, experts).set_modules_to_backward_prefetch([layers[index - 1]])
    # Embedding and head see each rank's own tokens, so FSDP alone shards them, over every trainer. The tie stays.
    shard(policy, ranks.trainers, ranks.root_vectors, keep_gathered=True)


def _distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement) -> None:
    for name, weight in list(module.named_parameters()):
        shards = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(shards, weight.requires_grad))
