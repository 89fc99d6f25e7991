"""What the trainer asks of an A100 at Qwen3-8B's widths.

It is counted from traces on fake tensors, as in testbed/trace.py, and so needs no GPU. A launch is an operation that
reads or writes memory, and it is taken to move each of its tensors once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanogrpo.config import Config
from nanogrpo.layout import Plan
from nanogrpo.model import Policy
from nanogrpo.packing import pack, split
from nanogrpo.train import build_policy
from nanogrpo.trainer import Trainer
from testbed import trace
from testbed.shapes import architecture

MODEL = "Qwen/Qwen3-8B"
TOKENS = 9216  # a row of the qwen3-8b recipe
LARGE_BYTES = 2**20
PLAN = Plan(
    gpus=1,
    rollout_gpus=0,
    engine=None,
    engine_tp=1,
    tp=1,
    cp=1,
    ep=1,
    dtype="bfloat16",
    tokens_per_gpu=TOKENS,
    recompute_layers=0,
    reduce_once=False,
    offload=False,
    rollout_kv_tokens=0,
    lender_kv_tokens=0,
    engine_max_samples=0,
    kv_bytes=0,
)
CONFIG = Config(max_prompt_tokens=1, max_new_tokens=TOKENS)


class Launch(NamedTuple):
    name: str
    tensors: list[tuple[torch.Size, int]]  # the shape and bytes of each that it reads or writes


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on local tensors
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name in ("_unsafe_view", "device", "wait_tensor")):
            reads_nothing = name in ("zeros_like", "ones_like", "new_zeros")
            self.record(name, (None if reads_nothing else args, result))
        return result

    def record(self, name: str, values: Any) -> None:
        tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        self.launches.append(Launch(name, [(x.shape, x.numel() * x.element_size()) for x in tensors]))


@contextmanager
def recording() -> Iterator[list[Launch]]:
    def triton_launch(*args: Any, **kwargs: Any) -> None:
        recorder.record("triton", (args, kwargs))

    with patch.object(trace.NoLaunch, "__getitem__", lambda self, grid: triton_launch), Recorder() as recorder:
        yield recorder.launches


def layer_launches() -> int:
    """Forward and backward: what a second layer adds to a model of one, without FSDP."""
    counts = []
    with trace.fake_world(PLAN) as ranks, trace.traceable_kernels(True, "bfloat16", 1) as kernels:
        for layers in 1, 2:
            policy = Policy(architecture(MODEL, num_hidden_layers=layers), kernels, ranks, torch.bfloat16)
            with FakeTensorMode(allow_non_fake_inputs=True):
                policy.materialize(offload=False)
                row = pack(trace.fullest_batch(CONFIG, PLAN, 1).groups[0], [0], 1, 0, 1, 0, ranks.device)
                with recording() as launches:
                    policy(row, 1.0)[0].sum().backward()
            counts.append(len(launches))
    return counts[1] - counts[0]


def head_megabytes() -> tuple[float, float]:
    """A token's share of what forward and backward move: of logits and their like, and of all tensors."""
    model = architecture(MODEL)
    with trace.traceable_kernels(True, "bfloat16", 1) as kernels, FakeTensorMode():
        hidden = torch.empty(TOKENS, model.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(model.vocab_size, model.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        with recording() as launches:
            kernels.head(hidden, weight, torch.empty(TOKENS, dtype=torch.long), 0.7)[0].sum().backward()
    moved = [tensor for launch in launches for tensor in launch.tensors]
    logits = sum(size for shape, size in moved if model.hidden_size not in shape)
    return logits / TOKENS / 1e6, sum(size for _, size in moved) / TOKENS / 1e6


def micro_batch(name: str, **layout: Any) -> list[Launch]:
    """Rank 0's launches for one micro-batch of a two-layer model."""
    plan = replace(PLAN, **layout)
    with trace.fake_world(plan) as ranks, trace.traceable_kernels(True, "bfloat16", 1) as kernels:
        policy = build_policy(architecture(name, num_hidden_layers=2), plan, kernels, ranks, False, None)
        with FakeTensorMode(allow_non_fake_inputs=True):
            policy.materialize(offload=False)
            trainer = Trainer(CONFIG, plan, policy, {})
            batch = split(trace.fullest_batch(CONFIG, plan, 2), CONFIG, plan, policy.model.config)[0]
            with recording() as launches:
                trainer.forward_backward(batch.micro_batches[-1], batch.minibatches[0], None, is_last=True)
    return launches


def misaligned_collectives(launches: list[Launch]) -> tuple[int, int]:
    """Of the large all-gathers and reduce-scatters, how many give a rank no multiple of 16 bytes, and all of them."""
    collectives = [
        x for x in launches if any(kind in x.name for kind in ("allgather", "gather_into", "reduce_scatter"))
    ]
    parts = [min(size for _, size in launch.tensors) for launch in collectives]
    large = [size for size in parts if size >= LARGE_BYTES]
    return sum(size % 16 != 0 for size in large), len(large)
