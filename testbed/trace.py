"""The planner's estimate against the real trainer: `python -m testbed.trace [RECIPE ...]`.

One rank trains on full-length samples at full size, on fake tensors and a fake process group, while every live tensor
is counted. The kernels are the GPU's own Python (Liger's functions, torch's flash attention) with the launches left
out, so they allocate and save what they would on a GPU. The head is the one that an A100 runs.

A trace cannot see what a kernel allocates inside itself, NCCL's buffers, the CUDA context, fragmentation, memory that
another stream has yet to release, or an engine. The planner's headroom is for those.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from nanogrpo import head, kernels
from nanogrpo.config import Config
from nanogrpo.families import linear_layers
from nanogrpo.layout import Plan, Ranks, build_ranks
from nanogrpo.packing import chunks, split
from nanogrpo.planning.hardware import GIB, Hardware, named_hardware
from nanogrpo.planning.memory import EXPERT_IMBALANCE, Memory
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy import flash
from nanogrpo.policy.experts import MixtureOfExperts
from nanogrpo.policy.lora import Lora
from nanogrpo.policy.teacher import teacher_of
from nanogrpo.sample import TOP_K_IDS, Batch, Decoding, Sample
from nanogrpo.train import build_policy
from nanogrpo.trainer import Trainer
from testbed.shapes import RECIPE_HARDWARE, architecture


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operation that returns it until it is freed, and keeps the highest sum."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.on_host: set[int] = set()
        self.now = self.peak = 0
        self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on local tensors
        if func is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # as the real one does; the fake one copies
        result = func(*args, **(kwargs or {}))
        if not self.paused:
            self.add(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.device.type != "meta")
        return result

    def add(self, tensors: Iterable[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = 0
                weakref.finalize(storage, self.forget, id(storage))
            self.update(storage)

    def update(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) in self.sizes:
            size = 0 if key in self.on_host else storage.nbytes()
            self.now += size - self.sizes[key]
            self.sizes[key] = size
            self.peak = max(self.peak, self.now)

    def forget(self, key: int) -> None:
        self.now -= self.sizes.pop(key)
        self.on_host.discard(key)

    def leave_out(self, shards: Iterable[Any]) -> None:
        """Fake tensors all lie on one device, so offloaded ones must be named."""
        for storage in (shard._local_tensor.untyped_storage() for shard in shards if isinstance(shard, DTensor)):
            self.on_host.add(id(storage))
            self.update(storage)


@contextmanager
def counting() -> Iterator[LiveBytes]:
    live = LiveBytes()
    resize = torch.UntypedStorage.resize_
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP frees and regains its weights
        resize(storage, size)
        live.update(storage)

    def uncounted(*args: Any) -> Any:  # DTensor learns a result's shape from whole tensors, which no rank ever holds
        with patch.object(live, "paused", True):
            return propagate(*args)

    with (
        live,
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", uncounted),
    ):
        yield live


@contextmanager
def fake_world(plan: Plan) -> Iterator[Ranks]:
    """Rank 0 of a world whose collectives do nothing."""
    new_group = dist.new_group
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.gpus)
    try:
        with patch.object(dist, "new_group", lambda members, **_: new_group(members)):  # gloo would wait for its peers
            ranks = build_ranks(plan, torch.device("cpu"))
        yield ranks
    finally:
        dist.destroy_process_group()


class NoLaunch:
    """In place of a Triton kernel. A mock would keep its arguments alive."""

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **kwargs: None


@contextmanager
def traceable_kernels(on_gpu: bool, dtype: str, imbalance: float) -> Iterator[kernels.Kernels]:
    """The kernels of that device, less whatever reads a tensor's values."""
    from liger_kernel.ops import rms_norm, rope, swiglu
    from triton.runtime import KernelInterface

    from nanogrpo.policy import triton_kernels

    def route_evenly(self: MixtureOfExperts, counts: Tensor) -> tuple[Tensor, list[int], list[int]]:
        size = self.group.size()
        sent = self.chosen.numel() // size
        leaving = [self.chosen.numel() - sent * (size - 1), *[sent] * (size - 1)]
        return torch.empty_like(counts.view(size, -1)), leaving, [int(sent * imbalance)] * size

    with ExitStack() as stack:
        stack.enter_context(patch.object(MixtureOfExperts, "exchange_counts", route_evenly))
        if not on_gpu:
            cpu = flash.FlashAttentionCpu()
            yield kernels.Kernels(cpu, kernels.plain_rms_norm, kernels.plain_swiglu, kernels.chunked_head)
            return
        stack.enter_context(patch.object(head, "fp32_product", partial(torch.mm, out_dtype=torch.float32)))
        for module in rms_norm, swiglu:
            stack.enter_context(patch.object(module, "device_context", MagicMock()))
        for module in rms_norm, rope, swiglu, triton_kernels:
            for name in [name for name, value in vars(module).items() if isinstance(value, KernelInterface)]:
                stack.enter_context(patch.object(module, name, NoLaunch()))
        yield kernels.Kernels(
            attention=flash.FlashAttention2() if dtype == "bfloat16" else flash.PlainAttention(),
            rms_norm=kernels.liger_rms_norm,
            swiglu=kernels.liger_swiglu,
            head=kernels.triton_head,
            rope=kernels.liger_rope,
            gate_up=kernels.liger_gate_up,
            merge=kernels.TritonMerge(),
        )


def fullest_batch(config: Config, plan: Plan, micro_batches: int) -> Batch:
    """Full-length samples, and shorter ones that fill each row to its capacity."""
    longest = config.max_prompt_tokens + config.max_new_tokens - 1
    capacity = plan.tokens_per_gpu * plan.cp
    multiple = chunks(plan.cp)
    whole, rest = divmod(capacity, -(-longest // multiple) * multiple)
    row = [longest] * max(whole, 1) + [rest // multiple * multiple] * (whole > 0 and rest >= multiple)
    samples = []
    for index, fed in enumerate(row * plan.dp * micro_batches):
        prompt = np.zeros(min(config.max_prompt_tokens, fed), np.int32)
        response = np.zeros(fed + 1 - len(prompt), np.int32)
        sample = Sample(index, prompt, Decoding(len(response)), response, response.astype(np.float32))
        sample.reward = 2.0**-index
        if config.training_top_k:
            sample.per_token[TOP_K_IDS] = np.zeros((len(response), config.training_top_k), np.int32)
        samples.append(sample)
    return Batch(1, 1, [samples])


def trace(config: Config, model: PreTrainedConfig, hardware: Hardware, plan: Plan, imbalance: float = 1.0) -> int:
    """Rank 0's peak bytes in an optimizer step, while it is sent `imbalance` times its share of the experts' tokens."""
    with fake_world(plan) as ranks, traceable_kernels(hardware.is_gpu, plan.dtype, imbalance) as chosen:
        lora = Lora.of(config)
        policy = build_policy(model, plan, chosen, ranks, frozen=False, lora=lora)
        others = {"reference": model if config.kl_coef and not lora else None, "teacher": teacher_of(config)}
        frozen = {name: build_policy(one, plan, chosen, ranks, frozen=True) for name, one in others.items() if one}
        policies = [policy, *frozen.values()]
        with FakeTensorMode(allow_non_fake_inputs=True), counting() as live:
            for one in policies:
                one.materialize(plan.offload)
            base = {"reference": lora.base_of(policy)} if lora and config.kl_coef else {}
            trainer = Trainer(config, plan, policy, base | frozen)
            # Gradients accumulate from the second micro-batch on, and with reduce_once the last one differs again.
            batch = fullest_batch(config, plan, 3 if plan.reduce_once else 2)
            own = split(batch, config, plan, model)[0]
            [minibatch] = own.minibatches
            for index, micro in enumerate(own.micro_batches):
                trainer.forward_backward(micro, minibatch, None, is_last=index == own.size - 1)
                if index == 0 and plan.offload and hardware.is_gpu:
                    shards = [fsdp.sharded_param for policy in policies for fsdp in fsdp_parameters(policy)]
                    live.leave_out([*shards, *(shard.grad for shard in shards)])
                    live.leave_out(value for state in trainer.optimizers[0].state.values() for value in state.values())
                    live.peak = 0
            trainer.policy.drop_gathered_weights()
            trainer.optimizers[0].step()
            return live.peak


def fsdp_parameters(policy: Any) -> list[Any]:
    groups = [group for module in policy.sharded_modules() for group in module._get_fsdp_state()._fsdp_param_groups]
    return [parameter for group in groups for parameter in group.fsdp_params]


def main() -> None:
    print("| recipe | hardware | expert load | estimate GiB | traced GiB | error | with headroom GiB |")
    print("|---|---|---|---|---|---|---|")
    for recipe, gpus, gpu in RECIPE_HARDWARE:
        if sys.argv[1:] and recipe not in sys.argv[1:]:
            continue
        config = Config(recipe=recipe, plan=True, gpus=gpus, gpu=gpu)
        model = architecture(config.model)
        if any(linear_layers(model)):
            continue  # fla's kernels need real tensors, so only the rehearsal measures it
        hardware = named_hardware(gpu, gpus)
        plan = make_plan(config, model, hardware)
        memory = Memory(config, model, hardware)
        for imbalance in [1.0, EXPERT_IMBALANCE] if plan.ep > 1 else [1.0]:
            estimate = sum(memory.trainer(plan, imbalance).values())
            traced = trace(config, model, hardware, plan, imbalance)
            load = f"{imbalance:g}x" if plan.ep > 1 else ""
            print(
                f"| `{recipe}` | {gpus} x {gpu} | {load} | {estimate / GIB:.1f} | {traced / GIB:.1f} "
                f"| {estimate / traced - 1:+.1%} | {(estimate + memory.headroom) / GIB:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
