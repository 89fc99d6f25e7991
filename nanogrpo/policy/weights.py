"""Weights between safetensors files, shards and whole tensors. No step of it holds the whole model."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from nanogrpo.policy.lora import is_adapter
from nanogrpo.policy.pretrained import BESIDE_VISION, HEAD, StoredWeights


def as_stored(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Views of a parameter under its names on disk, where each expert has three matrices of its own.

    Beside a vision tower, as in Qwen3.5's folders, the experts stay together.
    """
    prefix, _, kind = name.rpartition(".")
    if not prefix.endswith(".experts") or name.startswith(BESIDE_VISION):
        yield name, tensor
        return
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    for expert, fused in enumerate(tensor):
        for part, matrix in zip(parts, fused.chunk(len(parts))):
            yield f"{prefix}.{expert}.{part}.weight", matrix


@torch.no_grad()
def load_shards(model: nn.Module, files: list[Path]) -> None:
    """Fill a sharded model. Each rank reads only the slices that it holds."""
    stored = StoredWeights(files)
    parameters = {name: parameter for name, parameter in model.named_parameters() if not is_adapter(name)}
    for name, parameter in parameters.items():
        assert isinstance(parameter, DTensor)
        _, start = compute_local_shape_and_global_offset(parameter.shape, parameter.device_mesh, parameter.placements)
        stored.fill(parameter.to_local(), start, stored.find(name, parameter.shape, tied=HEAD not in parameters))


def gather(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Each weight whole, in layer order, on every trainer. All trainers must run it to its end together."""
    parameters = whole(model.named_parameters(), device, dtype)
    lora = getattr(model, "lora", None)
    return lora.merged(parameters) if lora else parameters


def whole(
    shards: Iterable[tuple[str, Tensor]], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in shards:
        assert isinstance(parameter, DTensor)
        shard = parameter.to_local().detach().to(device).to(dtype)
        mesh = parameter.device_mesh
        placements = parameter.placements
        shape = parameter.shape
        if placements == (Shard(0),) and mesh.size() > 1 and shape[0] % mesh.size() == 0:
            tensor = shard.new_empty(shape)  # FSDP alone: this takes a fraction of the host's time in `full_tensor`
            dist.all_gather_into_tensor(tensor, shard, group=mesh.get_group())
        else:
            tensor = DTensor.from_local(shard, mesh, placements, shape=shape, stride=parameter.stride()).full_tensor()
        yield name, tensor
        del tensor
