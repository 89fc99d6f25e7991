"""vLLM inside this rank's own process, stepped by hand. Every rank of the world must build one at the same time."""

import json
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from nanogrpo.config import MAX_TOP_K, Config
from nanogrpo.errors import UserError
from nanogrpo.families import Weights, linear_layers, parameter_shapes, windows_of
from nanogrpo.layout import ADA, PREFILL_TOKENS, Plan, Ranks
from nanogrpo.policy import vllm_workarounds as workarounds
from nanogrpo.policy.pretrained import CONFIG_FILES, StoredWeights, model_folder, weight_files
from nanogrpo.sample import ROUTES, TOP_K_IDS, Decoding, Sample
from nanogrpo.sampler import Output
from nanogrpo.weight_sync import complete

WINDOW_OPTIONS = ("disable_hybrid_kv_cache_manager", "disable_sliding_window")


def vllm_options(config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks) -> dict[str, Any]:
    """For vLLM's EngineArgs. --engine-args may change those that are `tunable`, and add others."""
    from vllm import EngineArgs

    gpu = ranks.device.type == "cuda"
    extra = json.loads(config.engine_args)
    fp32_head = {"head_dtype": "float32"} if gpu else {}  # as the trainer's. A CPU would cast it at each step.
    unfused = {"pass_config": {"fuse_allreduce_rms": False}}  # the fused one is FlashInfer's too
    extra = with_defaults(extra, {"hf_overrides": fp32_head, "compilation_config": unfused})
    has_v2_runner = os.environ.get("VLLM_USE_V2_MODEL_RUNNER", str(int(gpu))) == "1"
    can_report_routes = has_v2_runner and extra.get("enable_prefix_caching", True)
    reports_routes = plan.replays_routes and can_report_routes
    block_tokens = _block_tokens(config, gpu)
    extra.pop("block_size", None)
    # vLLM takes the least KV budget of the whole world, so all ask for the most, and each then keeps its own part.
    kv_tokens = plan.lender_kv_tokens if ranks.trains else plan.rollout_kv_tokens
    most_kv_tokens = max(plan.lender_kv_tokens, plan.rollout_kv_tokens) + 2 * block_tokens
    longest_sample = config.max_prompt_tokens + config.longest_response
    most_samples = extra.get("max_num_seqs") or plan.engine_max_samples
    # With more, vLLM's warm-up would make samples that are too long, and read past its block table.
    batch_tokens = min(extra.pop("max_num_batched_tokens", None) or PREFILL_TOKENS, most_samples * longest_sample)
    kv_width = 2 * architecture.num_key_value_heads * architecture.head_dim
    plain_kv_bytes = architecture.num_hidden_layers * kv_width * getattr(torch, plan.dtype).itemsize
    fixed = {
        "model": str(model_folder(config.model, CONFIG_FILES)),
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": plan.engine_tp,
        "dtype": plan.dtype,
        "load_format": "dummy",  # weights come through `load` alone
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # or the model's own top-k and penalties would fill unset fields
        "logprobs_mode": "processed_logprobs",  # the default ignores temperature
        "max_logprobs": MAX_TOP_K,
        "enable_return_routed_experts": reports_routes,
        "max_model_len": longest_sample,
        "block_size": block_tokens,
        "speculative_config": None,  # some runners then draw at a wrong temperature
        "enable_sleep_mode": gpu and plan.trainers > 0,
        **_cheaper_decoding(plan, ranks.device),
    }
    tunable = {
        "kv_cache_memory_bytes": most_kv_tokens * (plan.kv_bytes or plain_kv_bytes),
        "num_gpu_blocks_override": workarounds.cache_blocks_for(architecture, kv_tokens, longest_sample, block_tokens),
        "gpu_memory_utilization": 0.5,  # with the KV size given, this is only the free memory that it insists on
        "max_num_seqs": plan.engine_max_samples,
        "max_num_batched_tokens": batch_tokens,
        "enforce_eager": not gpu,  # CUDA graphs on a GPU
        "enable_prefix_caching": True,
        "seed": config.seed % 2**32,
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        # vLLM's custom all-reduce crashes when torch's allocator uses expandable segments.
        "disable_custom_all_reduce": "expandable_segments:True" in workarounds.users_allocator_settings(),
    }
    if any(linear_layers(architecture)):
        workarounds.adapt_to_linear_attention(fixed, tunable, extra, architecture, gpu)
    for name in extra:
        is_fixed = name in fixed or (name in WINDOW_OPTIONS and any(windows_of(architecture)))
        if is_fixed or name not in EngineArgs.__dataclass_fields__:
            why = "nanogrpo depends on its own value" if is_fixed else "vLLM has no such option"
            raise UserError(f"--engine-args cannot set {name}: {why}. Remove it.")
    return fixed | tunable | extra


class VllmEngine:
    def __init__(
        self, config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks, eos_ids: list[int]
    ) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        # Others have seen these two all-reduces hang or crash when several TP engines share a machine.
        plain_all_reduce = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
        for name, value in (quiet | plain_all_reduce).items():
            os.environ.setdefault(name, value)
        from vllm import EngineArgs, LLMEngine

        self.gpu = ranks.device.type == "cuda"
        self.eos_ids = eos_ids
        self.names = list(parameter_shapes(architecture))
        self.vocab = architecture.vocab_size
        self.requests: dict[str, Decoding] = {}
        self.salts: dict[str, int] = {}  # of each request: the number of loads before it began
        self.loads = 0
        self.asleep = False

        options = vllm_options(config, plan, architecture, ranks)
        self.reports_routes = options["enable_return_routed_experts"]
        if self.gpu:
            workarounds.quiet_graph_capture()
        else:
            workarounds.use_gloo_for_tp()
            if options["enforce_eager"]:
                torch.compiler.set_stance("force_eager")  # or vLLM would still take seconds to compile its sampler
        with workarounds.keeping_transformers_usable(architecture):
            self.engine: Any = LLMEngine.from_engine_args(EngineArgs(**options))
        # Requests go straight to the scheduler: vLLM's output processor would take half of a decode step's host time.
        self.core = self.engine.engine_core
        prefix_cache = self.core.engine_core.scheduler.kv_cache_manager.coordinator
        workarounds.cache_only_at_block_ends(prefix_cache, _block_tokens(config, self.gpu))
        if ranks.engine_host.rank() > 0:  # only an engine's first rank is given routes, and the others would insist
            self.core.engine_core.scheduler.aux_output_connector = None
        [self.experts] = self.engine.apply_model(workarounds.unsplit_experts)
        if plan.engine_weights:  # vLLM quantizes a layer once it has counted all of its pieces in
            self.experts = {}
        if not self.gpu:
            self.engine.collective_rpc(workarounds.never_rewind_generators)
        if not plan.trainers:
            stored = StoredWeights(weight_files(config.model))
            self.load(stored.whole(architecture, device=ranks.device, dtype=getattr(torch, plan.dtype)))

    def extend(self, old: int, request: int, sample: Sample, seed: int) -> None:
        """The old request's blocks stay in the prefix cache, where the same salt finds them."""
        salt = self.salts[str(old)]
        self.abort(old)
        self.submit(request, sample, seed, salt)

    def submit(self, request: int, sample: Sample, seed: int, salt: int | None = None) -> None:
        from vllm.sampling_params import SamplingParams

        decoding = sample.decoding
        params = SamplingParams(
            temperature=decoding.temperature,
            top_p=decoding.top_p,
            top_k=decoding.top_k,
            seed=seed,
            max_tokens=sample.tokens_left,
            stop_token_ids=self.eos_ids,
            logprobs=self.top_k_count(decoding),  # beside that of the token sampled
            routed_experts_prompt_start=len(sample) - 1,  # so there is a row for each token sampled
            detokenize=False,
        )
        # The prefix cache cannot be cleared while requests run. The salt keeps new ones off older weights' prefixes.
        salt = self.salts[str(request)] = self.loads if salt is None else salt
        prompt = {"type": "token", "prompt_token_ids": sample.tokens.tolist(), "cache_salt": str(salt)}
        self.core.add_request(self.engine.input_processor.process_inputs(str(request), prompt, params, ("generate",)))
        self.requests[str(request)] = decoding

    def top_k_count(self, decoding: Decoding) -> int:
        return min(decoding.top_k, self.vocab) if decoding.for_training and decoding.top_k <= MAX_TOP_K else 0

    def step(self) -> list[Output]:
        outputs = []
        for output in self.core.get_output().outputs:
            decoding = self.requests.get(output.request_id)
            if decoding is None:
                continue  # dropped by `abort` or `sleep`
            done = output.finish_reason is not None
            if done:
                del self.requests[output.request_id], self.salts[output.request_id]
                if (reason := str(output.finish_reason)) not in ("stop", "length"):
                    raise RuntimeError(f"vLLM ended a request with the reason {reason!r}")
            if output.new_token_ids:
                logprobs = output.new_logprobs.logprobs[:, 0].tolist()
                arrays = self.named_arrays(output, decoding) if decoding.top_k or self.reports_routes else None
                outputs.append(Output(int(output.request_id), output.new_token_ids, logprobs, done, arrays))
        return outputs

    def named_arrays(self, output: Any, decoding: Decoding) -> dict[str, NDArray]:
        """Copies, since vLLM's are views of the whole batch's."""
        arrays = {}
        if count := self.top_k_count(decoding):
            likeliest = np.s_[:, 1 : 1 + count]
            was_kept = output.new_logprobs.logprobs[likeliest] > -np.inf
            arrays[TOP_K_IDS] = np.where(was_kept, output.new_logprobs.logprob_token_ids[likeliest], -1).astype(
                np.int32
            )
        if decoding.for_training and output.routed_experts is not None:
            arrays[ROUTES] = output.routed_experts.copy()
        return arrays

    def abort(self, request: int) -> None:
        self.core.abort_requests([str(request)])
        self.requests.pop(str(request), None)
        self.salts.pop(str(request), None)

    def load(self, weights: Weights) -> None:
        if self.asleep:
            self.release_cached_memory()
            self.engine.wake_up(["weights"])
        weights = workarounds.load_experts_whole(complete(weights, self.names), self.experts)
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if not self.gpu:
            self.engine.apply_model(workarounds.repack_weights)
        if self.asleep:
            self.release_cached_memory()
            self.engine.wake_up(["kv_cache"])
        self.asleep = False
        self.loads += 1

    def release_cached_memory(self) -> None:
        """vLLM maps its memory itself, and cannot use what torch has cached."""
        if self.gpu:
            torch.cuda.synchronize()  # the optimizer may still be reading gradients that torch has marked as free
            torch.cuda.empty_cache()

    def sleep(self) -> None:
        self.core.abort_requests(sorted(self.requests))
        self.requests.clear()
        self.salts.clear()
        while self.reports_routes and self.core.engine_core.batch_queue:  # a step in flight would lose its routes
            self.core.get_output()
        self.engine.sleep(level=2)
        self.asleep = True

    def close(self) -> None:
        """Free the engine and vLLM's process groups, for a process that goes on to another job."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self.core.shutdown()
        del self.engine, self.core, self.experts
        cleanup_dist_env_and_memory()
        torch.compiler.set_stance("default")


def _block_tokens(config: Config, gpu: bool) -> int:
    return json.loads(config.engine_args).get("block_size", 16 if gpu else 128)


def with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """At every depth, so that one option of the user's does not take away its neighbours."""
    merged = defaults | given
    for name in given.keys() & defaults.keys():
        if isinstance(defaults[name], dict):
            if not isinstance(given[name], dict):
                raise UserError(f"in --engine-args, {name} must be a JSON object, not {given[name]!r}.")
            merged[name] = with_defaults(given[name], defaults[name])
    return merged


def _cheaper_decoding(plan: Plan, device: torch.device) -> dict[str, Any]:
    """vLLM's options for them. Its log-probs stay those of the distribution that it draws from."""
    options: dict[str, Any] = {}
    if plan.kv_dtype:
        options["kv_cache_dtype"] = plan.kv_dtype
    if plan.engine_weights:
        major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (ADA, 0)
        # An A100 has no fp8 arithmetic, and can only store weights with one scale each.
        options["quantization"] = "fp8_per_channel" if major + minor / 10 >= ADA else "fp8_per_tensor"
        options["quantization_config"] = {"ignore": ["*.mlp.gate", "*.in_proj_ba"]}  # routers and gates stay exact
        if device.type == "cuda" and options["quantization"] == "fp8_per_channel":
            # At each reload its default frees tensors that the CUDA graphs hold (vLLM issue 41670).
            options["moe_backend"] = "triton"
    return options
