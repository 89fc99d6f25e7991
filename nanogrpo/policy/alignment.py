"""A workaround for FSDP: with 3 or 6 trainers, the shards of norms and biases have odd sizes.

FSDP packs a module's shards into one buffer for each rank. Such a shard leaves the other ranks' buffers off the
boundary that NCCL needs to move 16 bytes at a time.
"""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

NCCL_ALIGNMENT_BYTES = 16


def misaligns(module: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> bool:
    vectors = [x.to_local() if isinstance(x, DTensor) else x for x in module.parameters() if x.ndim == 1]
    shard_bytes = [ceil(len(vector) / mesh.size()) * dtype.itemsize for vector in vectors]
    return mesh.size() > 1 and any(size % NCCL_ALIGNMENT_BYTES for size in shard_bytes)


def vectors_apart(mesh: DeviceMesh, group: dist.ProcessGroup) -> Callable[[nn.Parameter], Any]:
    """FSDP runs one collective for each process group, so vectors that are given their own travel by themselves."""
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    info = FSDPMeshInfo(mesh, shard_mesh_dim=0)
    info.shard_process_group = group  # the mesh stays, so checkpoints and the optimizer see no difference
    return lambda parameter: ShardPlacementResult(None, info) if parameter.ndim == 1 else None
