"""What a run keeps on disk, and the refusal of a disk that cannot hold it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.checkpoint import checkpoint_steps
from nanogrpo.config import Config, as_flag
from nanogrpo.errors import UserError
from nanogrpo.families import Shape, count_parameters
from nanogrpo.planning.memory import ITEM_BYTES

SMALLER: dict[str, Any] = {"keep_checkpoints": 1, "lora_rank": 32, "save_every": 0}


def checkpoint_bytes(config: Config, architecture: PreTrainedConfig) -> int:
    """The weights that learn and Adam's two moments, all in fp32."""
    adapters = Shape.of(architecture).all_adapters(config.lora_rank or 0)
    return 12 * (adapters or count_parameters(architecture)[0]) if config.save_every else 0


def peak_bytes(config: Config, architecture: PreTrainedConfig, dtype: str, steps: int, stored: int = 0) -> int:
    """The most that `steps` more steps add to a folder with `stored` checkpoints. Logs are left out."""
    size = checkpoint_bytes(config, architecture)
    kept = config.keep_checkpoints + bool(config.eval_every)  # with the best evaluation's
    further = max(0, kept - stored)
    while_saving = min(further + 1, steps) * size  # the oldest goes only once the new one is whole
    at_the_end = min(further, steps) * size + ITEM_BYTES[dtype] * count_parameters(architecture)[0]
    return max(while_saving, at_the_end)


def check_disk(config: Config, architecture: PreTrainedConfig, dtype: str, steps: int, out: Path) -> None:
    def needed(config: Config) -> int:
        return peak_bytes(config, architecture, dtype, steps, len(checkpoint_steps(out)))

    size, _, free = shutil.disk_usage(out)
    if needed(config) <= free or not size:  # some network disks give no size
        return
    others = {as_flag(name, value): needed(replace(config, **{name: value})) for name, value in SMALLER.items()}
    smaller = [f"{_in_gb(size)} with {flag}" for flag, size in others.items() if size < needed(config)]
    raise UserError(
        f"{out} has {_in_gb(free)} free, and the run's checkpoints and model need {_in_gb(needed(config))}. "
        f"Make room, or put --out on another disk.{' They need ' + ', or '.join(smaller) + '.' if smaller else ''}"
    )


def _in_gb(size: int) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e11 else f"{size / 1e9:,.0f} GB"
