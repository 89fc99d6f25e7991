"""Weights from the sharded trainer to running engines: gathered, bucketed and broadcast, never through disk or host."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nanogrpo.families import Weights, parameter_shapes
from nanogrpo.layout import SYNC_BUCKET_BYTES, Plan, Ranks
from nanogrpo.policy.weights import gather


class WeightSync:
    def __init__(
        self,
        policy: nn.Module | None,
        architecture: PreTrainedConfig,
        plan: Plan,
        ranks: Ranks,
        bucket_bytes: int = SYNC_BUCKET_BYTES,
    ) -> None:
        """`policy` is None on rollout ranks."""
        self.policy = policy
        self.plan = plan
        self.ranks = ranks
        self.dtype = getattr(torch, plan.dtype)
        self.shapes = parameter_shapes(architecture)
        self.buckets: list[dict[str, int]] = []  # name: elements. A tensor larger than a bucket travels alone.
        for name, shape in self.shapes.items():
            if not self.buckets or sum(self.buckets[-1].values()) + shape.numel() > bucket_bytes / self.dtype.itemsize:
                self.buckets.append({})
            self.buckets[-1][name] = shape.numel()

    def current(self) -> Weights:
        """The newest weights, a tensor at a time: on trainers by a gather, on rollout ranks from `broadcast`."""
        return self._receive() if self.policy is None else gather(self.policy, self.ranks.device, self.dtype)

    def broadcast(self) -> None:
        """All trainers call this together, while the rollout ranks read `current`."""
        if not self.plan.rollout_gpus:
            return
        weights = iter(self.current())
        for bucket in self.buckets:
            if self.ranks.rank == 0:
                dist.broadcast(self._fill(bucket, weights), src=0, group=self.ranks.receivers)
            else:
                for _ in bucket:
                    next(weights)

    def _fill(self, bucket: dict[str, int], weights: Iterator[tuple[str, Tensor]]) -> Tensor:
        def take(expected: str) -> Tensor:
            name, tensor = next(weights, ("nothing", None))
            if name != expected or tensor is None:
                raise RuntimeError(f"the trainer has {name} where the engines expect {expected}")
            return tensor.flatten()

        if len(bucket) == 1:
            return take(*bucket)
        flat = self._allocate(bucket)
        for name, part in zip(bucket, flat.split(list(bucket.values()))):
            part.copy_(take(name))
        return flat

    def _receive(self) -> Iterator[tuple[str, Tensor]]:
        for bucket in self.buckets:
            flat = self._allocate(bucket)  # new memory each time: vLLM holds on to tensors until a layer is complete
            dist.broadcast(flat, src=0, group=self.ranks.receivers)
            for name, part in zip(bucket, flat.split(list(bucket.values()))):
                yield name, part.view(self.shapes[name])
            del flat, part

    def _allocate(self, bucket: dict[str, int]) -> Tensor:
        return torch.empty(sum(bucket.values()), dtype=self.dtype, device=self.ranks.device)


def complete(weights: Weights, expected: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pass weights on, and raise if one never comes. vLLM would only warn, and sample from what was there."""
    missing = set(expected)
    for name, tensor in weights:
        missing.discard(name)
        yield name, tensor
        del tensor
    if missing:
        raise RuntimeError(f"the weight sync left out {', '.join(sorted(missing))}")
