"""Workarounds for vLLM, away from vllm_engine.py. The first three are for its CPU build alone."""

import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from transformers import MODEL_MAPPING, PreTrainedConfig

from nanogrpo.families import Shape, Weights, windows_of


def repack_weights(model: Any) -> None:
    """The CPU back end computes from packed copies. A reload leaves those of a tied head and of experts stale."""
    if model.config.tie_word_embeddings:
        model.lm_head.quant_method.process_weights_after_loading(model.lm_head)
    for module in model.modules():
        if type(module).__name__ == "RoutedExperts":
            module.quant_method.moe_kernel.fused_experts.process_weights_after_loading(module)


def never_rewind_generators(worker: Any) -> None:
    """After a chunk of a prefill, the V1 runner rewinds the request's random generator, and a CPU's raises.

    Left as it is, the generator only skips some numbers.
    """
    runner = worker.model_runner
    if worker.use_v2_model_runner:
        return
    bookkeeping = runner._bookkeeping_sync

    def without_generators(*args: Any, **kwargs: Any) -> Any:
        with patch.object(runner.input_batch, "generators", {}):
            return bookkeeping(*args, **kwargs)

    runner._bookkeeping_sync = without_generators


def use_gloo_for_tp() -> None:
    """vLLM's own all-reduce spins, and names its shared memory alike in every job: a killed job would stop the next."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def users_allocator_settings() -> str:
    return os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")


def cache_blocks_for(architecture: PreTrainedConfig, kv_tokens: int, longest_sample: int, block_tokens: int) -> int:
    """Where only some layers have a window, vLLM puts like layers into equal groups, and a block serves one group."""
    kinds = Counter(windows_of(architecture)).values()
    group = _group_size(kinds)
    one_sample = sum(ceil(layers / group) for layers in kinds) * (ceil(longest_sample / block_tokens) + 1)
    return max(kv_tokens * sum(kinds) // group // block_tokens, one_sample) + 2  # vLLM keeps one block to itself


def adapt_to_linear_attention(
    fixed: dict[str, Any], tunable: dict[str, Any], extra: dict[str, Any], architecture: PreTrainedConfig, on_gpu: bool
) -> None:
    """Change the engine's options: ours that are fixed, ours that the user may change, and the user's."""
    shape = Shape.of(architecture)
    small_block = fixed["block_size"]
    item = 2 if fixed["dtype"] == "bfloat16" else 4
    kv_item = 1 if "fp8" in (fixed | extra).get("kv_cache_dtype", "") else item
    block = shape.state_block(kv_item, item, small_block)
    linear = sum(shape.linear)
    full = shape.layers - linear
    group = _group_size([linear, full])
    kv_tokens = tunable["num_gpu_blocks_override"] * small_block
    one_sample = ceil(full / group) * (ceil(fixed["max_model_len"] / block) + 1) + 2 * ceil(linear / group)
    blocks = max(kv_tokens * full // group // block, one_sample) + 2

    fixed["block_size"] = block
    extra["hf_overrides"]["architectures"] = [
        f"Qwen3_5{'Moe' if shape.experts else ''}ForCausalLM"
    ]  # without the vision tower
    tunable["num_gpu_blocks_override"] = blocks
    tunable["max_num_seqs"] = min(tunable["max_num_seqs"], blocks - 1)  # a CUDA graph needs a block for each
    tunable["max_num_batched_tokens"] = max(tunable["max_num_batched_tokens"], block)
    tunable["prefix_match_unit"] = 16  # or siblings would share nothing of a prompt that is shorter than a block
    if not on_gpu:
        if not importlib.util.find_spec("torchvision"):
            _import_qwen3_5_without_torchvision()
        _allow_prefills_of_one_token()


def _allow_prefills_of_one_token() -> None:
    """The convolution for CPUs with bf16 refuses a lone token's stride, which `contiguous` leaves as it is."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    convolve = gdn_attention._causal_conv1d_fwd_cpu

    def with_plain_strides(x: torch.Tensor, **others: Any) -> torch.Tensor:
        return convolve(x=x.T.clone(memory_format=torch.contiguous_format).T, **others)

    gdn_attention._causal_conv1d_fwd_cpu = with_plain_strides


def _import_qwen3_5_without_torchvision() -> None:
    from vllm import ModelRegistry

    for name in "qwen2_vl.image_processing_qwen2_vl", "qwen3_vl.video_processing_qwen3_vl":
        sys.modules.setdefault(f"transformers.models.{name}", MagicMock())
    from vllm.model_executor.models import qwen3_5

    for name in "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM":
        ModelRegistry.register_model(name, getattr(qwen3_5, name))  # or a subprocess would import it again


def _group_size(layers_of_each_kind: Collection[int]) -> int:
    most, least = max(layers_of_each_kind), min(layers_of_each_kind)
    return most if most < 1.5 * least else least


@contextmanager
def keeping_transformers_usable(architecture: PreTrainedConfig) -> Iterator[None]:
    """For a family that it has no code for, vLLM alters transformers' own class, which the trainer builds too."""
    decoder = MODEL_MAPPING[type(architecture)]
    original = decoder.__init__
    try:
        yield
    finally:
        if decoder.__init__ is not original:
            decoder.__init__ = original
            decoder.do_not_compile = True  # vLLM's instance has a value of its own


def cache_only_at_block_ends(prefix_cache: Any, block_tokens: int) -> None:
    """vLLM looks for newly filled blocks twice for each decoded token. A later look finds all that it missed."""
    cache_blocks = prefix_cache.cache_blocks

    def when_due(request: Any, tokens: int) -> None:
        if tokens % block_tokens == 0 or tokens <= request.num_prompt_tokens:
            cache_blocks(request, tokens)

    prefix_cache.cache_blocks = when_due


def load_experts_whole(weights: Weights, experts: dict[str, Any]) -> Weights:
    """Pass on all weights but the experts'. vLLM would load those an expert at a time, which takes seconds."""
    for name, tensor in weights:
        module_name, _, kind = name.rpartition(".")
        if module := experts.get(module_name):
            parameter_name = "w13_weight" if kind == "gate_up_proj" else "w2_weight"
            shard_ids = ["w1", "w3"] if kind == "gate_up_proj" else ["w2"]
            for shard_id, shard in zip(shard_ids, tensor.chunk(len(shard_ids), dim=1)):
                parameter = getattr(module, parameter_name)  # during a reload, a placeholder that collects its parts
                parameter.weight_loader(parameter, shard, parameter_name, shard_id=shard_id, expert_id=0)
            del shard
        else:
            yield name, tensor
        del tensor


def unsplit_experts(model: Any) -> dict[str, Any]:
    """By transformers' name, the modules that hold all of a layer's experts. Under vLLM's own EP none does."""
    modules = (module for module in model.modules() if type(module).__name__ == "RoutedExperts")
    return {module.layer_name: module for module in modules if not module.moe_config.moe_parallel_config.use_ep}


def quiet_graph_capture() -> None:
    """The V2 runner draws progress bars whatever it is told, which a log gets as hundreds of lines."""
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.tqdm = lambda items, **_: items
