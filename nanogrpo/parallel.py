"""FSDP2, tensor parallel and expert parallel, applied to a policy from outside. Context parallel is attention.py."""

from collections.abc import Callable
from math import ceil
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module

from nanogrpo.layout import Plan, Ranks
from nanogrpo.policy.experts import MixtureOfExperts
from nanogrpo.policy.layers import OwnNorm, RMSNorm

NCCL_ALIGNMENT_BYTES = 16


def split_layers(policy: Any, plan: Plan, ranks: Ranks) -> None:
    """TP and EP."""
    for layer in policy.model.layers:
        if plan.tp > 1:
            _split_layer(layer, ranks.dense["tp"])
        if plan.ep > 1 and isinstance(layer.mlp, MixtureOfExperts):
            _distribute(layer.mlp.experts, ranks.experts["ep"], Shard(0))


def shard_policy(policy: Any, plan: Plan, ranks: Ranks, frozen: bool) -> None:
    """FSDP, which comes last."""
    layers = policy.model.layers
    dtype = getattr(torch, plan.dtype)
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=ranks.device.type == "cuda") if plan.offload else OffloadPolicy()
    # Layers and root decide together: FSDP prefetches all of a module only from one with as many groups.
    misaligned = _misaligns(layers, ranks.dense["fsdp"], dtype) or _misaligns(policy.model.norm, ranks.trainers, dtype)

    def shard(module: Any, mesh: DeviceMesh, vectors: dist.ProcessGroup | None, keep_gathered: bool) -> None:
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            offload_policy=offload,
            reshard_after_forward=frozen or not keep_gathered,
            shard_placement_fn=_vectors_apart(mesh, vectors) if misaligned and vectors else None,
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


def _misaligns(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> bool:
    """Whether a norm's or a bias's shard has an odd size, as with 3 or 6 trainers.

    FSDP packs a module's shards into one buffer for each rank. Such a shard leaves the other ranks' buffers off the
    boundary that NCCL needs to move 16 bytes at a time.
    """
    vectors = [x.to_local() if isinstance(x, DTensor) else x for x in module.parameters() if x.ndim == 1]
    shard_bytes = [ceil(len(vector) / mesh.size()) * dtype.itemsize for vector in vectors]
    return mesh.size() > 1 and any(size % NCCL_ALIGNMENT_BYTES for size in shard_bytes)


def _vectors_apart(mesh: DeviceMesh, group: dist.ProcessGroup) -> Callable[[nn.Parameter], Any]:
    """FSDP runs one collective for each process group, so vectors that are given their own travel by themselves."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    info = FSDPMeshInfo(mesh, shard_mesh_dim=0)
    info.shard_process_group = group  # the mesh stays, so checkpoints and the optimizer see no difference
    return lambda parameter: ShardPlacementResult(None, info) if parameter.ndim == 1 else None


def _split_layer(layer: Any, mesh: DeviceMesh) -> None:
    """Tensor parallel with sequence parallel: between attention and MLP each rank holds a slice of the tokens."""
    by_token = Shard(1)
    styles = {
        "self_attn": PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": by_token}, desired_input_kwarg_layouts={"hidden_states": Replicate()}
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


def _distribute(module: nn.Module, mesh: DeviceMesh, placement: Placement) -> None:
    for name, weight in list(module.named_parameters()):
        shards = distribute_tensor(weight.detach(), mesh, [placement], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(shards, weight.requires_grad))
