"""A plan in words: the lines with which a run starts, and the report of --plan."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.config import Config, as_flag
from nanogrpo.errors import UserError
from nanogrpo.families import Shape, count_parameters
from nanogrpo.layout import Plan
from nanogrpo.planning import decoding
from nanogrpo.planning.checks import check_for_training
from nanogrpo.planning.disk import checkpoint_bytes, peak_bytes
from nanogrpo.planning.hardware import GIB, Hardware
from nanogrpo.planning.memory import EXPERT_IMBALANCE, HEADROOM_SHARE, Memory, total
from nanogrpo.planning.planner import TIE, Planner, make_plan
from nanogrpo.planning.timing import network_gbps, step_time
from nanogrpo.scheduler import KV_FILL

LEAST_GAIN = 1.03  # of a speed-up that is offered


def summarize(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> str:
    """The few lines with which every run starts."""
    memory = Memory(config, architecture, hardware)
    roles = []
    lines = []
    if plan.trainers:
        lends = plan.engine and config.lend
        roles.append(f"{plan.trainers} train and lend" if lends else f"{plan.trainers} train")
        lines.append(_describe_trainer(plan, memory.shape.layers))
        lines += _describe_lora(config, memory.shape, plan)
    if plan.trainers and config.teacher:
        lines.append(f"teacher: {config.teacher}, frozen and sharded over the trainers")
    if plan.rollout_gpus:
        roles.append(f"{plan.rollout_gpus} only generate")
    phases = memory.phases(plan)
    if plan.engine:
        longest = config.max_prompt_tokens + config.longest_response
        caches = {"lending": plan.lender_kv_tokens, "rollout": plan.rollout_kv_tokens}
        held = [
            f"{int(KV_FILL * tokens / plan.cached(longest))} in {name}"
            for name, tokens in caches.items()
            if name in phases
        ]
        lines.append(f"engine: {plan.engine}, tp {plan.engine_tp}; full-length samples held: {', '.join(held)}")
        lines += _describe_decoding(config, memory.shape, hardware, plan)
    peaks = ", ".join(f"{name} {total(parts) / GIB:.1f}" for name, parts in phases.items())
    over = " (does not fit)" if max(map(total, phases.values())) > memory.budget else ""
    lines.append(f"memory: {peaks} GiB, of {memory.budget / GIB:.1f} after headroom{over}")
    if plan.trainers and config.save_every and hardware.is_gpu:
        size = checkpoint_bytes(config, architecture) / 1e9
        peak = peak_bytes(config, architecture, plan.dtype, config.steps or 100) / 1e9
        lines.append(f"disk: {size:,.1f} GB for each checkpoint, and {peak:,.1f} GB at the fullest")
    return "\n".join([f"plan: {plan.gpus} x {hardware.name} in {plan.dtype}: {', '.join(roles)}", *lines])


def _describe_lora(config: Config, shape: Shape, plan: Plan) -> list[str]:
    if not config.lora_rank:
        return ["--lora-rank 32 would need less memory on the GPUs, and far less on the host"] * plan.offload
    where = "attention alone, since the model has experts" if shape.experts else "every linear layer"
    parameters = shape.all_adapters(config.lora_rank)
    settings = f"rank {config.lora_rank}, alpha {config.lora_alpha:g}, learning rate {config.peak_lr:g}"
    return [f"LoRA: {settings}; {parameters:,} parameters on {where}"]


def _describe_decoding(config: Config, shape: Shape, hardware: Hardware, plan: Plan) -> list[str]:
    on = [as_flag(name, getattr(plan, name)) for name in decoding.SAME_IN_ENGINE_ARGS if getattr(plan, name)]
    lines = [f"decoding: {' '.join(on)}"] if on else []
    for name, cause in decoding.reasons_against(config, shape, hardware, plan.engine).items() if config.fast else ():
        if not getattr(plan, name):
            lines.append(f"--fast leaves out {as_flag(name, decoding.FAST[name])}: {cause or 'it would gain under 2%'}")
    if "kv_cache_dtype" in config.engine_args and "fp8" in config.engine_args and not shape.qk_norm:
        lines.append(f"warning: {decoding.UNNORMALIZED_KEYS}.")
    return lines


def _describe_trainer(plan: Plan, layers: int) -> str:
    recomputation = f"{plan.recompute_layers} of {layers} layers recomputed"
    keeps = {"attention's output": plan.keep_attention, "the experts' input": plan.keep_dispatch}
    kept = [name for name, is_kept in keeps.items() if is_kept]
    if plan.recompute_layers and kept:
        recomputation += f" but for {' and '.join(kept)}"
    facts = [f"{plan.tokens_per_gpu:,} tokens a GPU", recomputation]
    if plan.reduce_once:
        facts.append("one gradient reduction a step")
    if plan.offload:
        facts.append("offload")
    return f"trainer: dp {plan.dp} x cp {plan.cp} x tp {plan.tp}, ep {plan.ep}; {', '.join(facts)}"


def explain(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> str:
    """What --plan prints."""
    memory = Memory(config, architecture, hardware)
    (parameters, active) = count_parameters(architecture)
    phases = memory.phases(plan)
    layers = memory.shape.layers
    cache_rule = ", with a cache as large as the weights if possible" if hardware.is_gpu else ""
    reasons = {
        "rollout_gpus": _why("rollout_gpus", config, architecture, hardware, plan),
        "engine_tp": f"the smallest that fits{cache_rule}",
        "tp": "needed only where CP is not enough" if plan.tp == 1 else "CP alone does not fit",
        "cp": "the longest sample fits without it" if plan.cp == 1 else "the smallest that fits",
        "ep": _why("ep", config, architecture, hardware, plan) if memory.shape.experts else "the model is dense",
        "tokens_per_gpu": "enough to keep a GPU busy, and more only where that needs no more recomputation",
        "recompute_layers": f"the fewest of {layers} that fit",
        "offload": "nothing fits without it" if plan.offload else "the job fits without it",
    }
    lines = [
        f"{config.model}: {parameters / 1e9:.2f}B parameters, {active / 1e9:.2f}B active; "
        f"{config.max_prompt_tokens:,} + {config.longest_response:,} tokens a sample",
        summarize(config, architecture, hardware, plan),
        "",
    ]
    for name in list(reasons)[0 if plan.engine else 2 :] if plan.trainers else ["engine_tp"]:
        why = reasons[name] if getattr(config, name) is None else "as given"
        lines.append(f"{as_flag(name, getattr(plan, name)):<24}{why}")

    def row(label: str, values: Iterable[float]) -> str:
        return f"{label:<24}" + "".join(f"{value / GIB:>10.1f}" if value else f"{'-':>10}" for value in values)

    lines += ["", f"{'GiB on each GPU':<24}" + "".join(f"{name:>10}" for name in phases)]
    for part in dict.fromkeys(part for parts in phases.values() for part, size in parts.items() if size):
        lines.append(row(part, (parts.get(part, 0) for parts in phases.values())))
    lines += [row("total", map(total, phases.values())), row("headroom", [memory.headroom] * len(phases))]
    lines += [row(hardware.name, [hardware.memory_bytes] * len(phases)), ""]
    lines.append(
        f"Every answer is taken to have its full length. Headroom is {HEADROOM_SHARE:.0%} of the memory, and "
        f"{(memory.headroom - HEADROOM_SHARE * hardware.memory_bytes) / GIB:.1f} GiB for the runtime."
    )
    if plan.ep > 1:
        lines.append(f"Each rank has room for {EXPERT_IMBALANCE:g} times its even share of the experts' tokens.")
    if hardware.is_gpu:
        host = [f"{size / GIB:.1f} GiB of {name}" for name, size in memory.host(plan).items() if size]
        lines.append(f"Host memory on a node: {', '.join(host) or 'none for weights'}, beside the processes' own.")
    if hardware.is_gpu and plan.trainers:
        lines += ["", *_describe_time(config, architecture, hardware, plan)]
    return "\n".join(lines)


def _why(name: str, config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> str:
    """The split or the expert layout is as it is."""
    if not plan.trainers or getattr(config, name) is not None:
        return "as given"
    planner = Planner(config, architecture, hardware, training=True)
    planner.decoding = {field: getattr(plan, field) for field in decoding.SAME_IN_ENGINE_ARGS}
    chosen = getattr(plan, name)
    if {layout[name] for layout in planner.layouts()} == {chosen}:
        return "the only size that the GPUs and the other flags allow"
    if name == "rollout_gpus" and config.lend and not config.max_staleness:
        return "the fewest that fit, since on-policy they would wait while the others train"
    others = [rival for rival in planner.rivals(plan) if getattr(rival, name) != chosen]
    if not others:
        return "no other size fits" + ("" if plan.offload else " without offload")
    if not hardware.is_gpu:
        return (
            "the widest that fits" if name == "ep" else "of those that divide and fit, the nearest to the usual share"
        )
    rival = min(others, key=planner.seconds)
    ratio = planner.seconds(rival) / planner.seconds(plan)
    if ratio > TIE:
        return f"the fastest by the estimate; a step with {getattr(rival, name)} would take {ratio:.2f} times as long"
    tie_break = "the widest" if name == "ep" else "the nearest to a quarter of the GPUs"
    if name != "ep" and not config.max_staleness:
        tie_break = "the fewest"
    return f"{tie_break} of those that the estimate puts within 1% of the fastest"


def _describe_time(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> list[str]:
    time = step_time(config, architecture, hardware, plan)
    rest = "generate" if config.lend else "wait"
    limits = {
        "generation": "Generation sets the pace.",
        "trainers": "The trainers set the pace.",
        "long answers": "Each batch's longest answers set the pace, under --max-staleness, and engines are not full.",
    }
    lines = [
        f"Estimate, from others' published figures: a step takes about {_duration(time.seconds)}. Trainers train for "
        f"{_duration(time.training)} of that, and {rest} for {_duration(time.seconds - time.training)}.",
        limits[time.limit],
        f"It is for --expect-tokens {config.expected_tokens:.0f}, --expect-trained-tokens "
        f"{config.expected_trained_tokens:.0f} and --expect-flat {config.expected_flat:g}"
        + ("." if hardware.flops else ", at an A100's speed, since this GPU's is not known."),
    ]
    if hardware.gpus > 1:
        lines.append(f"It assumes {'NVLink' if hardware.has_nvlink else 'PCIe'} between a machine's GPUs.")
    if hardware.gpus > hardware.gpus_per_node:
        lines.append(f"It assumes --network-gbps {network_gbps(config, hardware):g} between machines.")
    if speed_ups := _speed_ups(config, architecture, hardware, plan):
        lines += ["What would shorten it most:"]
        lines += [f"  {flags:<22}{gain:.2f} times as fast" for flags, gain in speed_ups]
    if config.skips_flat and (config.epochs or 1) > 1:
        lines.append("--skip-flat is taken to spare half of the flat groups.")
    return lines


def _speed_ups(
    config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan
) -> list[tuple[str, float]]:
    """Flags, each with its ratio of trained tokens a second, best first. Each is planned before it is offered."""
    changes: dict[str, Any] = {"kl_coef": 0, "fast": True, "lend": True, "minibatches": 1, "passes": 1}
    changes |= {"max_staleness": 2 * config.max_staleness or 4, "rollout_gpus": None, "ep": None}
    before = step_time(config, architecture, hardware, plan).seconds
    found = []
    for name, value in changes.items():
        if getattr(config, name) == value:
            continue
        try:
            other = replace(config, force=False, **{name: value})
            check_for_training(other)
            other_plan = make_plan(other, architecture, hardware)
        except UserError:
            continue
        gain = before / step_time(other, architecture, hardware, other_plan).seconds
        if gain >= LEAST_GAIN:
            found.append((as_flag(name, getattr(other_plan, name) if value is None else value), gain))
    return sorted(found, key=lambda pair: -pair[1])


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"
