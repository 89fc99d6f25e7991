"""vLLM inside this rank's own process, stepped by hand. Every rank of the world must build one at the same time."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any

import torch
from transformers import MODEL_MAPPING, PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.families import Weights, parameter_shapes, windows_of
from nanogrpo.layout import ALL_DRAFTS_UP_TO, ONE_DRAFT_UP_TO, PREFILL_TOKENS, Plan, Ranks
from nanogrpo.planning.decoding import ADA
from nanogrpo.planning.memory import kv_bytes_of
from nanogrpo.policy import vllm_workarounds
from nanogrpo.policy.pretrained import SMALL_FILES, StoredWeights, model_folder, weight_files
from nanogrpo.runtime.device import users_allocator_settings
from nanogrpo.sample import Sample
from nanogrpo.sampler import Output
from nanogrpo.sync import complete

WINDOW_OPTIONS = ("disable_hybrid_kv_cache_manager", "disable_sliding_window")


class VllmEngine:
    def __init__(
        self, config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks, eos_ids: list[int]
    ) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        for name, value in {**quiet, "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}.items():
            os.environ.setdefault(name, value)
        from vllm import EngineArgs, LLMEngine

        self.gpu = ranks.device.type == "cuda"
        self.eos_ids = eos_ids
        self.names = list(parameter_shapes(architecture))
        self.requests: set[str] = set()
        self.loads = 0
        self.asleep = False

        extra = json.loads(config.engine_args)
        block_tokens = extra.pop("block_size", 16 if self.gpu else 128)
        # vLLM takes the least KV budget of the whole world, so all ask for the most, and each then keeps its own part.
        kv_tokens = plan.lender_kv_tokens if ranks.trains else plan.rollout_kv_tokens
        most_kv_tokens = max(plan.lender_kv_tokens, plan.rollout_kv_tokens) + 2 * block_tokens
        longest_sample = config.max_prompt_tokens + config.longest_response
        most_samples = extra.get("max_num_seqs") or plan.engine_max_samples
        # With more, vLLM's warm-up would make samples that are too long, and read past its block table.
        batch_tokens = min(extra.pop("max_num_batched_tokens", None) or PREFILL_TOKENS, most_samples * longest_sample)
        fixed = {
            "model": str(model_folder(config.model, SMALL_FILES)),
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": plan.engine_tp,
            "dtype": plan.dtype,
            "load_format": "dummy",  # weights come through `load` alone
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # or the model's own top-k and penalties would fill unset fields
            "logprobs_mode": "processed_logprobs",  # the default ignores temperature
            "max_model_len": longest_sample,
            "block_size": block_tokens,
            "enable_sleep_mode": self.gpu and plan.trainers > 0,
            **_cheaper_decoding(plan, ranks.device),
        }
        tunable = {
            "kv_cache_memory_bytes": most_kv_tokens * kv_bytes_of(architecture, plan, config),
            "num_gpu_blocks_override": _blocks(architecture, kv_tokens, longest_sample, block_tokens),
            "gpu_memory_utilization": 0.5,  # with the KV size given, this is only the free memory that it insists on
            "max_num_seqs": plan.engine_max_samples,
            "max_num_batched_tokens": batch_tokens,
            "enforce_eager": not self.gpu,  # CUDA graphs on a GPU
            "enable_prefix_caching": True,
            "seed": config.seed % 2**32,
            "disable_log_stats": True,
            "use_tqdm_on_load": False,
            "disable_custom_all_reduce": "expandable_segments:True" in users_allocator_settings(),  # it would crash
            # FlashInfer's all-reduce is reported to hang when several TP engines share a machine.
            "compilation_config": {"pass_config": {"fuse_allreduce_rms": False}},
        }
        for name in extra:
            is_fixed = name in fixed or (name in WINDOW_OPTIONS and any(windows_of(architecture)))
            if is_fixed or name not in EngineArgs.__dataclass_fields__:
                why = "nanogrpo depends on its own value" if is_fixed else "vLLM has no such option"
                raise UserError(f"--engine-args cannot set {name}: {why}. Remove it.")
        with _keeping_transformers_usable(architecture):
            self.engine: Any = LLMEngine.from_engine_args(EngineArgs(**fixed, **tunable | extra))
        # Requests go straight to the scheduler: vLLM's output processor would take half of a decode step's host time.
        self.core = self.engine.engine_core
        _cache_only_at_block_ends(self.core.engine_core.scheduler.kv_cache_manager.coordinator, block_tokens)
        [self.experts] = self.engine.apply_model(_unsplit_experts)
        if plan.engine_weights:  # vLLM quantizes a layer once it has counted all of its pieces in
            self.experts = {}
        if not self.gpu:
            self.engine.collective_rpc(vllm_workarounds.never_rewind_generators)
            if plan.engine_tp > 1:
                vllm_workarounds.unlink_shared_memory(ranks.engine_host)
        if not plan.trainers:
            stored = StoredWeights(weight_files(config.model))
            self.load(stored.whole(architecture, device=ranks.device, dtype=getattr(torch, plan.dtype)))

    def submit(self, request: int, sample: Sample, seed: int) -> None:
        from vllm.sampling_params import SamplingParams

        decoding = sample.decoding
        params = SamplingParams(
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k,
            seed=seed,
            max_tokens=sample.tokens_left,
            stop_token_ids=self.eos_ids,
            logprobs=0,  # of the token drawn, and of no other
            detokenize=False,
        )
        # The prefix cache cannot be cleared while requests run. The salt keeps new ones off older weights' prefixes.
        prompt = {"type": "token", "prompt_token_ids": sample.tokens.tolist(), "cache_salt": str(self.loads)}
        self.core.add_request(self.engine.input_processor.process_inputs(str(request), prompt, params, ("generate",)))
        self.requests.add(str(request))

    def step(self) -> list[Output]:
        outputs = []
        for output in self.core.get_output().outputs:
            done = output.finish_reason is not None
            if done:
                if output.request_id not in self.requests:
                    continue  # dropped by `abort` or `sleep`
                self.requests.remove(output.request_id)
                if (reason := str(output.finish_reason)) not in ("stop", "length"):
                    raise RuntimeError(f"vLLM ended a request with the reason {reason!r}")
            if output.new_token_ids:
                logprobs = output.new_logprobs.logprobs.ravel().tolist()
                outputs.append(Output(int(output.request_id), output.new_token_ids, logprobs, done))
        return outputs

    def abort(self, request: int) -> None:
        self.core.abort_requests([str(request)])
        self.requests.discard(str(request))

    def load(self, weights: Weights) -> None:
        if self.asleep:
            torch.cuda.empty_cache()  # vLLM maps its memory itself, and cannot use what torch has cached
            self.engine.wake_up(["weights"])
        weights = _load_experts_whole(complete(weights, self.names), self.experts)
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self.gpu:
            self.engine.apply_model(vllm_workarounds.repack_weights)
        if self.asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up(["kv_cache"])
        self.asleep = False
        self.loads += 1

    def sleep(self) -> None:
        self.core.abort_requests(sorted(self.requests))
        self.requests.clear()
        self.engine.sleep(level=2)
        self.asleep = True

    def close(self) -> None:
        """Free the engine and vLLM's process groups, for a process that goes on to another job."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self.core.shutdown()
        del self.engine, self.core, self.experts
        cleanup_dist_env_and_memory()


def _blocks(architecture: PreTrainedConfig, kv_tokens: int, longest_sample: int, block_tokens: int) -> int:
    """Where only some layers have a window, vLLM puts like layers into equal groups, and a block serves one group."""
    kinds = Counter(windows_of(architecture)).values()
    group = max(kinds) if max(kinds) < 1.5 * min(kinds) else min(kinds)
    one_sample = sum(ceil(layers / group) for layers in kinds) * (ceil(longest_sample / block_tokens) + 1)
    return max(kv_tokens * sum(kinds) // group // block_tokens, one_sample) + 2  # vLLM keeps one block to itself


@contextmanager
def _keeping_transformers_usable(architecture: PreTrainedConfig) -> Iterator[None]:
    """For a family that it has no code for, vLLM alters transformers' own class, which the trainer builds too."""
    decoder = MODEL_MAPPING[type(architecture)]
    original = decoder.__init__
    try:
        yield
    finally:
        if decoder.__init__ is not original:
            decoder.__init__ = original
            decoder.do_not_compile = True  # vLLM's instance has a value of its own


def _cheaper_decoding(plan: Plan, device: torch.device) -> dict[str, Any]:
    """vLLM's options for them. Its log-probs stay those of the distribution that it draws from."""
    options: dict[str, Any] = {}
    if plan.kv_dtype:
        options["kv_cache_dtype"] = plan.kv_dtype
    if plan.engine_weights:
        major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (ADA, 0)
        # An A100 has no fp8 arithmetic, and can only store weights with one scale each.
        options["quantization"] = "fp8_per_channel" if major + minor / 10 >= ADA else "fp8_per_tensor"
        options["quantization_config"] = {"ignore": ["*.mlp.gate"]}  # a rounded router would choose other experts
        if device.type == "cuda" and options["quantization"] == "fp8_per_channel":
            # At each reload its default frees tensors that the CUDA graphs hold (vLLM issue 41670).
            options["moe_backend"] = "triton"
    if plan.draft_tokens:
        options["speculative_config"] = {
            "method": "ngram_gpu",
            "num_speculative_tokens": plan.draft_tokens,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": 6,
            "num_speculative_tokens_per_batch_size": [
                (1, ALL_DRAFTS_UP_TO, plan.draft_tokens),
                (ALL_DRAFTS_UP_TO + 1, ONE_DRAFT_UP_TO, 1),
                (ONE_DRAFT_UP_TO + 1, 2**16, 0),
            ],
        }
    return options


def _cache_only_at_block_ends(prefix_cache: Any, block_tokens: int) -> None:
    """vLLM looks for newly filled blocks twice for each decoded token. A later look finds all that it missed."""
    cache_blocks = prefix_cache.cache_blocks

    def when_due(request: Any, tokens: int) -> None:
        if tokens % block_tokens == 0 or tokens <= request.num_prompt_tokens:
            cache_blocks(request, tokens)

    prefix_cache.cache_blocks = when_due


def _load_experts_whole(weights: Weights, experts: dict[str, Any]) -> Weights:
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


def _unsplit_experts(model: Any) -> dict[str, Any]:
    """By transformers' name, the modules that hold all of a layer's experts. Under vLLM's own EP none does."""
    modules = (module for module in model.modules() if type(module).__name__ == "RoutedExperts")
    return {module.layer_name: module for module in modules if not module.moe_config.moe_parallel_config.use_ep}
