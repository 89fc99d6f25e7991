"""Changes that each make a refused job fit. Every one is planned before it is offered."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from nanogrpo.config import Config, as_flag
from nanogrpo.layout import Plan
from nanogrpo.planning.hardware import GPUS, NODE, Hardware, named_hardware


def find_fixes(
    config: Config, hardware: Hardware, training: bool, attempt: Callable[..., Plan | None]
) -> Iterator[str]:
    """`attempt(hardware, **flags)` gives the plan with these changes, if that fits."""
    choices = ("engine_tp", "tp", "cp", "ep", "rollout_gpus", "tokens_per_gpu", "recompute_layers", "offload", "dtype")
    pinned = [name for name in choices if getattr(config, name) is not None]
    for names in [*([name] for name in pinned), pinned]:
        if names and (plan := attempt(hardware, **dict.fromkeys(names))):
            yield " ".join(as_flag(n, getattr(plan, n)) for n in names if getattr(plan, n) != getattr(config, n))
            return
    lora = [] if config.lora_rank or not training else [("lora_rank", 32)]
    for name, value in ("lend", True), ("save_every", 0), ("kl_coef", 0), *lora:
        if getattr(config, name) != value and attempt(hardware, **{name: value}):
            yield as_flag(name, value)
    lengths = ["max_new_tokens", *(["eval_max_new_tokens"] if config.eval_max_new_tokens else [])]
    for eighths in 7, 6, 5, 4, 3, 2, 1:
        shorter = {name: min(getattr(config, name), config.longest_response * eighths // 8 or 1) for name in lengths}
        if attempt(hardware, **shorter):
            yield " ".join(as_flag(name, value) for name, value in shorter.items())
            break
    if hardware.is_gpu:
        counts = [n for n in (*range(2, NODE), 8, 16, 32, 64) if n > hardware.gpus]
        machines = [replace(hardware, gpus=n, gpus_per_node=max(hardware.gpus_per_node, min(n, NODE))) for n in counts]
    else:  # fewer processes each get more of the host
        host = hardware.memory_bytes * hardware.gpus_per_node
        counts = list(range(hardware.gpus_per_node - 1, 0, -1))
        machines = [replace(hardware, gpus=n, gpus_per_node=n, memory_bytes=host // n) for n in counts]
    larger = [(name, hardware.gpus) for name in GPUS] + [("H200", n) for n in (8, 16, 32, 64, 128)]
    others = [(name, named_hardware(name, n)) for name, n in larger]
    for gpu, machine in [(config.gpu, machine) for machine in machines] + others:
        if attempt(machine, gpu=gpu):
            flags = f"--gpus {machine.gpus}"
            if gpu != config.gpu:
                flags += f" --gpu {machine.name.replace(' ', '')}"
            yield flags if config.plan else f"{machine.gpus} x {machine.name}"
            return
