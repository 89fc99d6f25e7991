"""The rules that choose a job's layout from config.json, the lengths and the hardware."""

import importlib.metadata
import importlib.util
import json
from collections.abc import Iterable
from dataclasses import replace
from math import ceil
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.config import Config, as_flag
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.planning import decoding
from nanogrpo.planning.fixes import find_fixes
from nanogrpo.planning.hardware import GIB, Hardware
from nanogrpo.planning.memory import HEADROOM_SHARE, ITEM_BYTES, Memory, Parts, kv_bytes_per_token, total
from nanogrpo.planning.timing import step_time
from nanogrpo.scheduler import KV_FILL

KV_BLOCK_TOKENS = 128
NOTICEABLE_GAIN = 1.02  # --fast takes no fp8 that gains less
TIE = 1.01  # the time model cannot tell closer layouts apart
CPU_KV_BYTES = 1.5 * GIB
VLLM_CPU_HEAD_DIMS = (32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
SIZE_RULES = {
    "engine_tp": "it must divide the GPUs, a node, the heads, the MLP and the vocabulary, and be 1 without vLLM",
    "tp": "it must divide the trainers, a node, the heads, the KV heads and the MLP's width",
    "cp": "--tp times --cp must divide the trainers, and --cp the key heads of any linear attention",
    "ep": "it must divide the trainers and the experts, and be 1 for a dense model",
    "rollout_gpus": "it must be a multiple of --engine-tp, leave trainers that --tp times --cp and --ep divide, "
    "and be at least 1 with --no-lend",
}
LAYERS_SIZES = ("tp", "cp", "ep")


def make_plan(config: Config, architecture: PreTrainedConfig, hardware: Hardware, training: bool = True) -> Plan:
    """The fastest layout that fits. `training` is False for a job that only generates."""
    planner = Planner(config, architecture, hardware, training)
    plan = planner.fastest()
    phase, missing = planner.shortfall(plan)
    if missing > 0 and not config.force:
        where = "of host memory" if phase == "host" else f"on each {hardware.name} in {phase}"
        fixes = ", or with ".join(find_fixes(config, hardware, training, planner.attempt))
        advice = f"It fits with {fixes}." if fixes else "No change of flags was found that makes it fit."
        raise UserError(
            f"this job is {ceil(10 * missing / GIB) / 10} GiB short {where}. {advice} To try anyway, pass --force."
        )
    return plan


def plan_again(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> Plan:
    """For a plan with `plain_kernels`. The layout stands by now, so more layers are recomputed if that is needed."""
    memory = Memory(config, architecture, hardware)
    most = memory.shape.layers if config.recompute_layers is None else plan.recompute_layers
    for layers in range(plan.recompute_layers, most + 1):
        plan = replace(plan, recompute_layers=layers)
        if (missing := total(memory.training(plan)) - memory.budget) <= 0:
            return plan
    if config.force:
        return plan
    raise UserError(
        f"no fast kernel works here for {', '.join(plan.plain_kernels)}, and with the plain ones this job is "
        f"{ceil(10 * missing / GIB) / 10} GiB short. Run `pytest -m gpu` to see why, or lower --max-new-tokens or "
        "--tokens-per-gpu. To try anyway, pass --force."
    )


class Planner:
    def __init__(self, config: Config, architecture: PreTrainedConfig, hardware: Hardware, training: bool) -> None:
        self.config = config
        self.architecture = architecture
        self.hardware = hardware
        self.training = training
        self.memory = Memory(config, architecture, hardware)
        self.shape = shape = self.memory.shape
        self.dtype = config.dtype or ("bfloat16" if hardware.is_gpu else "float32")
        self.engine = None if training and not config.generates else self.choose_engine()
        self.decoding = decoding.requested(config, shape, hardware, self.engine)
        if training and (config.recompute_layers or 0) > shape.layers:
            raise UserError(f"--recompute-layers is above the model's {shape.layers} layers. Use 0 to {shape.layers}.")
        multiple = 16 // ITEM_BYTES[self.dtype]
        if training and shape.experts and (shape.hidden % multiple or shape.expert_width % multiple):
            raise UserError(
                f"grouped products in {self.dtype} need hidden_size and moe_intermediate_size to be multiples of "
                f"{multiple}, not {shape.hidden} and {shape.expert_width}. Use another model."
            )

    def choose_engine(self) -> str:
        config = self.config
        shape = self.shape
        on_cpu = not self.hardware.is_gpu
        obstacle = None
        if not (config.gpu or importlib.util.find_spec("vllm")):
            obstacle = "it is not installed (the gpu extra brings it)"
        elif on_cpu and not _vllm_is_for_cpu():
            obstacle = "this build of it needs a GPU"
        elif shape.head_dim not in VLLM_CPU_HEAD_DIMS if on_cpu else shape.head_dim < 32 and shape.head_dim % 8:
            obstacle = f"it has no attention kernel for heads of size {shape.head_dim}"
        elif on_cpu and shape.experts and shape.hidden % 32:
            obstacle = "on a CPU its experts need a hidden_size that is a multiple of 32"
        elif any(shape.linear) and (self.dtype != "bfloat16" or (on_cpu and shape.linear_heads[2:] != (128, 128))):
            obstacle = "its linear attention needs --dtype bfloat16, and on a CPU heads of size 128"
        if config.engine == "vllm" and obstacle:
            raise UserError(f"--engine vllm cannot run here: {obstacle}. Use --engine transformers.")
        return "transformers" if obstacle or config.engine == "transformers" else "vllm"

    def engine_tps(self) -> list[int]:
        """vLLM repeats KV heads where there are fewer of them than GPUs, and pads the vocabulary to 64s."""
        if self.engine != "vllm":
            return [1]
        shape = self.shape
        sizes = _divisors(
            self.hardware.gpus, shape.heads, ceil(shape.vocab / 64) * 64, shape.expert_width, shape.linear_heads[0]
        )
        sizes = [n for n in sizes if (shape.kv_heads % n == 0 or n % shape.kv_heads == 0) and n <= (shape.experts or n)]
        return [n for n in sizes if self.in_node(n) and (all(shape.sparse) or shape.mlp_width % n == 0)]

    def in_node(self, size: int) -> bool:
        return self.hardware.gpus <= self.hardware.gpus_per_node or self.hardware.gpus_per_node % size == 0

    def layouts(self) -> list[dict[str, int]]:
        """Every set of sizes that the trainer and the engine accept, and that keeps the user's own."""
        config = self.config
        shape = self.shape
        gpus = self.hardware.gpus
        shapes = [one for one in (shape, self.memory.teacher) if one]
        engine_tps = self.engine_tps()
        splits = range(0 if config.lend else 1, gpus) if self.engine and not config.is_sft else [0]
        if not self.training:
            layouts = [dict(rollout_gpus=gpus, engine_tp=size, tp=1, cp=1, ep=1) for size in engine_tps]
        elif not splits:
            raise UserError("--no-lend needs one GPU to train and another to generate. Leave it out, or add a GPU.")
        else:
            layouts = [
                dict(rollout_gpus=rollout, engine_tp=engine_tp, tp=tp, cp=cp, ep=ep)
                for rollout in splits
                for engine_tp in engine_tps
                if rollout % engine_tp == 0
                for tp in _divisors(gpus - rollout)
                for cp in _divisors((gpus - rollout) // tp)
                for ep in _divisors(gpus - rollout, shape.experts or 1)
                if self.in_node(tp) and all(one.takes(tp, cp, ep) for one in shapes)
            ]
        given = ""
        unused = ("engine_tp", "rollout_gpus") if not self.engine else ()
        for name in [name for name in SIZE_RULES if name not in unused] if self.training else ["engine_tp"]:
            if (size := getattr(config, name)) is not None:
                if size not in (sizes := sorted({layout[name] for layout in layouts})):
                    rule = SIZE_RULES[name] + (", for --teacher too" if config.teacher and name in LAYERS_SIZES else "")
                    if name == "tp":
                        rule = next(filter(None, (one.against_tp for one in shapes)), rule)
                    raise UserError(
                        f"{as_flag(name, size)} does not work for {config.model} on {gpus} x {self.hardware.name}"
                        f"{' with' if given else ''}{given}: {rule}. Sizes that work: {str(sizes)[1:-1]}."
                    )
                layouts = [layout for layout in layouts if layout[name] == size]
                given += f" {as_flag(name, size)}"
        return layouts

    def best(self) -> Plan:
        """The most preferred plan that fits, or else the one that comes closest."""
        config = self.config
        closest = []
        offloads = [False, True] if self.hardware.is_gpu else [False]
        layouts = self.layouts()
        for offload in (offloads if config.offload is None else [config.offload]) if self.training else [False]:
            for plan in sorted((self.leanest(layout, offload) for layout in layouts), key=self.preference):
                if (missing := self.shortfall(plan)[1]) <= 0:
                    return self.spend(plan)
                closest.append((round(missing / 2**20), plan))
        return min(closest, key=lambda pair: pair[0])[1]

    def fastest(self) -> Plan:
        """With --fast, each kind of cheaper decoding is kept if the step gets shorter by it."""
        against = decoding.reasons_against(self.config, self.shape, self.hardware, self.engine)
        plan = self.fastest_layout()
        for name in [name for name in against if self.config.fast and not against[name]]:
            self.decoding[name] = decoding.FAST[name]
            other = self.fastest_layout()
            fits, other_fits = (self.shortfall(one)[1] <= 0 for one in (plan, other))
            pays = not self.training or self.seconds(plan) > NOTICEABLE_GAIN * self.seconds(other)
            if other_fits and (pays or not fits):
                plan = other
            else:
                del self.decoding[name]
        return plan

    def fastest_layout(self) -> Plan:
        """The time model chooses the split and the expert layout. It knows no CPU, so there `best` decides."""
        plan = self.best()
        if not (self.training and self.hardware.is_gpu) or self.shortfall(plan)[1] > 0:
            return plan
        times = {rival: self.seconds(rival) for rival in self.rivals(plan)}
        as_fast = [rival for rival in times if times[rival] <= TIE * min(times.values())]
        return min(as_fast, key=self.preference)

    def rivals(self, plan: Plan) -> list[Plan]:
        """For each split and EP size, the most preferred plan that fits."""
        stride = max(1, plan.gpus // 32)
        found = {(plan.rollout_gpus, plan.ep): plan}
        layouts = [layout for layout in self.layouts() if layout["rollout_gpus"] % stride == 0]
        if self.config.lend and not self.config.max_staleness:  # a rollout rank could only wait while they train
            layouts = [layout for layout in layouts if layout["rollout_gpus"] == plan.rollout_gpus]
        for lean in sorted((self.leanest(layout, plan.offload) for layout in layouts), key=self.preference):
            if (lean.rollout_gpus, lean.ep) not in found and self.shortfall(lean)[1] <= 0:
                found[lean.rollout_gpus, lean.ep] = self.spend(lean)
        return list(found.values())

    def seconds(self, plan: Plan) -> float:
        return step_time(self.config, self.architecture, self.hardware, plan).seconds

    def preference(self, plan: Plan) -> tuple[float, ...]:
        """Lowest is best."""
        # Spare trainers generate, but spare rollout ranks wait: so a quarter, then fewer, and more only at need.
        wanted = max(plan.gpus // 4 if self.config.max_staleness else 0, not self.config.lend)
        split = (plan.rollout_gpus > wanted, abs(plan.rollout_gpus - wanted))
        # The widest EP whose all-to-all stays in a node gathers the fewest weights over the slowest links.
        experts = (not self.in_node(plan.ep), -plan.ep)
        return *split, plan.tp, plan.cp, *experts, self.cache_deficit(plan), plan.engine_tp

    def cache_deficit(self, plan: Plan) -> float:
        """A decode step reads the weights and the cache once. Below their size, a cache leaves most of that wasted."""
        if not (plan.engine and self.hardware.is_gpu):
            return 0
        parts = self.memory.lending(plan) if plan.trainers and self.config.lend else self.memory.rollout(plan)
        room = self.memory.budget - total(parts) + parts["KV cache"]
        useful = self.kv_tokens_for(plan.engine_max_samples) * self.memory.kv_bytes_per_token(plan)
        return max(0, 1 - room / min(parts["engine weights"], useful))

    def leanest(self, layout: dict[str, Any], offload: bool) -> Plan:
        """The plan for a layout that takes the least memory."""
        config = self.config
        cache = self.kv_tokens_for(1) if self.engine else 0
        at_once = config.prompts_per_step * config.group_size * (config.max_staleness + 1)
        most = 128 if not self.hardware.is_gpu else 256 if self.hardware.memory_bytes < 64 * GIB else 512
        if self.training and layout["rollout_gpus"] and not self.hardware.is_gpu:
            # A CPU is bound by arithmetic, so later batches' samples would only slow the one that trainers wait for.
            engines = (self.hardware.gpus if config.lend else layout["rollout_gpus"]) // layout["engine_tp"]
            most = min(most, max(8, ceil(config.prompts_per_step * config.group_size / engines)))
        # vLLM frees a window's blocks whole, and holds one more. The transformers engine frees nothing.
        windows = [size + KV_BLOCK_TOKENS for size in self.shape.windows if size and self.engine == "vllm"]
        return Plan(
            kv_bytes=kv_bytes_per_token(self.architecture, self.kv_dtype, layout["engine_tp"]),
            replays_routes=config.router_replay and bool(self.shape.experts),
            window=max(windows, default=0),
            state_tokens=self.state_tokens,
            windowed_share=len(windows) / self.shape.layers,
            gpus=self.hardware.gpus,
            engine=self.engine,
            dtype=self.dtype,
            offload=offload,
            reduce_once=False,
            tokens_per_gpu=config.tokens_per_gpu or 1024,
            recompute_layers=self.shape.layers if config.recompute_layers is None else config.recompute_layers,
            rollout_kv_tokens=cache,
            lender_kv_tokens=cache,
            engine_max_samples=min(most, max(64, at_once)),
            **layout,
            **self.decoding,
        )

    def spend(self, plan: Plan) -> Plan:
        """Turn spare memory into speed, most valuable use first."""

        def first_fit(name: str, values: Iterable[Any]) -> Plan:
            if getattr(self.config, name, None) is not None:
                return plan
            options = (replace(plan, **{name: value}) for value in values)
            return next((option for option in options if self.shortfall(option)[1] <= 0), plan)

        if plan.trainers:
            # Rows as long as the longest sample cost nothing, since that sample must fit. Under 4,096 a GPU idles.
            free = max(self.memory.longest_part(plan), plan.tokens_per_gpu)
            on_gpu = self.hardware.is_gpu
            plan = first_fit("tokens_per_gpu", [max(free, 4096), free] if on_gpu else [])
            plan = first_fit("keep_attention", [True])
            plan = first_fit("keep_dispatch", [plan.ep > 1])
            plan = first_fit("recompute_layers", range(self.shape.layers))
            plan = first_fit("reduce_once", [plan.trainers > 1 or plan.offload])
            plan = first_fit("tokens_per_gpu", range(16384, plan.tokens_per_gpu, -1024) if on_gpu else [])
        if plan.engine:
            phases = self.memory.phases(plan)
            rollout = self.grow_cache(plan, [phases["rollout"]]) if plan.rollout_gpus else 0
            lender = plan.lender_kv_tokens if plan.trainers else rollout  # with --no-lend it is never used
            if "lending" in phases:
                lender = self.grow_cache(plan, [phases["training"], phases["lending"]])
            plan = replace(plan, rollout_kv_tokens=rollout or lender, lender_kv_tokens=lender)
        return plan

    def grow_cache(self, plan: Plan, phases: list[Parts]) -> int:
        """The largest cache that the job can use and that fits in all these phases, from a plan with the smallest."""
        token_bytes = self.memory.kv_bytes_per_token(plan)
        spare = self.memory.budget - max(total(parts) for parts in phases if "KV cache" in parts)
        tokens = min(self.kv_tokens_for(1) + spare / token_bytes, self.kv_tokens_for(plan.engine_max_samples))
        if not self.hardware.is_gpu:
            tokens = min(tokens, CPU_KV_BYTES / token_bytes / plan.engine_tp)
        return max(self.kv_tokens_for(1), int(tokens) // KV_BLOCK_TOKENS * KV_BLOCK_TOKENS)

    @property
    def kv_dtype(self) -> str:
        in_engine_args = str(json.loads(self.config.engine_args).get("kv_cache_dtype"))
        return "fp8" if self.decoding.get("kv_dtype") or "fp8" in in_engine_args else self.dtype

    @property
    def state_tokens(self) -> int:
        """In each linear layer a sample may hold two states, each in a block. Its last block of keys is part empty."""
        shape = self.shape
        if not any(shape.linear):
            return 0
        item = ITEM_BYTES[self.dtype]
        block = shape.state_block(ITEM_BYTES.get(self.kv_dtype, 1), item, 16 if self.hardware.is_gpu else 128)
        return block * (2 * ceil(sum(shape.linear) / shape.linear.count(False)) + 1)

    def kv_tokens_for(self, samples: int) -> int:
        longest = self.config.max_prompt_tokens + self.config.longest_response
        blocks = ceil((longest + self.state_tokens) / KV_BLOCK_TOKENS)
        return (ceil(samples * blocks / KV_FILL) + 3) * KV_BLOCK_TOKENS

    def attempt(self, machine: Hardware, **changes: Any) -> Plan | None:
        """The plan for another machine and other flags, if it fits."""
        try:
            other = Planner(replace(self.config, **changes), self.architecture, machine, self.training)
            plan = other.best()
        except UserError:
            return None
        return plan if other.shortfall(plan)[1] <= 0 else None

    def shortfall(self, plan: Plan) -> tuple[str, float]:
        """The tightest phase, and the bytes that it lacks: 0 or less if the plan fits."""
        missing = {name: total(parts) - self.memory.budget for name, parts in self.memory.phases(plan).items()}
        if self.hardware.host_bytes:
            missing["host"] = total(self.memory.host(plan)) - (1 - HEADROOM_SHARE) * self.hardware.host_bytes
        return max(missing.items(), key=lambda item: item[1])


def _vllm_is_for_cpu() -> bool:
    """The vllm-cpu distribution, or vLLM built from source for a CPU. Importing it to ask would take seconds."""
    builds = (build for name in ("vllm-cpu", "vllm") for build in importlib.metadata.distributions(name=name))
    return any("cpu" in build.name + build.version for build in builds)


def _divisors(number: int, *others: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0 and all(other % n == 0 for other in others)]
