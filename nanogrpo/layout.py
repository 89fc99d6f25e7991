"""The layout of a job: its Plan, which planning/ chooses, and the meshes and process groups that follow from it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

HEAD_CHUNK_TOKENS = 512  # rows of logits that exist at a time
FUSED_HEAD_CHUNK_TOKENS = 2048  # the same on a GPU, where a row needs no temporaries
PREFILL_TOKENS = 8192  # in one forward of an engine
SYNC_BUCKET_BYTES = 2**27
ADA = 8.9  # the first compute capability with fp8 arithmetic


@dataclass(frozen=True)
class Plan:
    """Who does what. Trainers are the first ranks and rollout ranks the last; TP and engine TP join neighbours."""

    gpus: int = 1
    rollout_gpus: int = 0
    engine: str | None = "transformers"  # or "vllm"; None where nothing is generated
    engine_tp: int = 1
    tp: int = 1
    cp: int = 1
    ep: int = 1
    dtype: str = "float32"
    tokens_per_gpu: int = 4096  # a micro-batch holds this many for each CP rank, or one longer sample
    recompute_layers: int = 0  # with gradient checkpointing
    reduce_once: bool = False  # keep whole weights and gradients through a step, and reduce after its last micro-batch
    offload: bool = False
    rollout_kv_tokens: int = 2**15  # of one engine on rollout ranks
    lender_kv_tokens: int = 2**15  # of one engine on train ranks
    engine_max_samples: int = 128  # decoded together by one engine
    kv_bytes: int = 0  # of a token in an engine's cache, on each of its GPUs; 0 is that of plain attention
    keep_attention: bool = False  # a recomputed layer keeps attention's output
    keep_dispatch: bool = False  # under EP, a recomputed layer keeps the tokens that its experts were sent
    kv_dtype: str | None = None  # "fp8", or None for `dtype`
    engine_weights: str | None = None  # likewise
    replays_routes: bool = False  # the trainer follows the engine's choice of experts, where that is reported
    window: int = 0  # the engine frees what lies further back than this
    windowed_share: float = 0.0  # in that share of its layers
    state_tokens: int = 0  # a sample's states in linear attention take as much of the cache as this many tokens
    plain_kernels: tuple[str, ...] = ()  # the fields of Kernels whose fast ones all fell back; they take more memory

    def cached(self, tokens: float) -> float:
        """How much of a cache a sample of this length takes, in tokens of all layers."""
        return tokens - self.windowed_share * max(0, tokens - self.window) + self.state_tokens

    @property
    def trainers(self) -> int:
        return self.gpus - self.rollout_gpus

    @property
    def dp(self) -> int:
        return self.trainers // (self.cp * self.tp)


# Stalls are the coordinator's to find. A rank may rightly wait on a host group for as long as an answer takes.
FOREVER = timedelta(days=30)


def share(value: Any, group: dist.ProcessGroup | None = None) -> Any:
    """The value that the group's first rank passed, sent through the host."""
    if dist.get_world_size(group) == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, group=group, group_src=0, device=torch.device("cpu"))
    return box[0]


@dataclass(frozen=True)
class Ranks:
    rank: int
    device: torch.device
    trains: bool
    trainers: DeviceMesh  # all of them, flat
    rows: DeviceMesh  # (dp, cp, tp): who holds which tokens
    replicas: DeviceMesh  # (dp, row): the ranks that share one micro-batch
    dense: DeviceMesh  # (fsdp, tp): how a layer's weights are cut
    experts: DeviceMesh  # (fsdp, ep): how its experts are cut
    receivers: dist.ProcessGroup  # rank 0 and the rollout ranks, for weight sync
    trainers_host: dist.ProcessGroup
    engine_host: dist.ProcessGroup  # the ranks of this rank's engine
    # Second groups of the ranks of dense["fsdp"] and of `trainers`, in which FSDP can move vectors apart from matrices.
    layer_vectors: dist.ProcessGroup
    root_vectors: dist.ProcessGroup


def build_ranks(plan: Plan, device: torch.device) -> Ranks:
    """Every rank must call this, since every rank takes part in making every group."""
    trainers = list(range(plan.trainers or plan.gpus))  # rollout.py has none, but a mesh cannot be empty

    def mesh(**sizes: int) -> DeviceMesh:
        return DeviceMesh(device.type, torch.tensor(trainers).view(*sizes.values()), mesh_dim_names=tuple(sizes))

    def host_group(members: list[int]) -> Any:
        return dist.new_group(members, timeout=FOREVER, backend="gloo")

    engines = [host_group(members) for members in torch.arange(plan.gpus).view(-1, plan.engine_tp).tolist()]
    # NCCL gives a group memory only at its first collective.
    vectors = [dist.new_group(trainers[tp_rank :: plan.tp]) for tp_rank in range(plan.tp)]
    return Ranks(
        rank=dist.get_rank(),
        device=device,
        trains=dist.get_rank() < plan.trainers,
        trainers=mesh(trainers=-1),
        rows=mesh(dp=-1, cp=plan.cp, tp=plan.tp),
        replicas=mesh(dp=-1, row=plan.cp * plan.tp),
        dense=mesh(fsdp=-1, tp=plan.tp),
        experts=mesh(fsdp=-1, ep=plan.ep),
        receivers=dist.new_group([0, *range(len(trainers), plan.gpus)]),
        trainers_host=host_group(trainers),
        engine_host=engines[dist.get_rank() // plan.engine_tp],
        layer_vectors=vectors[dist.get_rank() % plan.tp],
        root_vectors=dist.new_group(trainers) if plan.tp > 1 else vectors[0],
    )
