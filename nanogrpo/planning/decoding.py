"""Cheaper decoding: an fp8 cache and fp8 weights, and where each would do harm or cannot work."""

import importlib.util
import json
import os
import shutil
from typing import Any

import torch

from nanogrpo.config import Config, as_flag
from nanogrpo.errors import UserError
from nanogrpo.families import Shape
from nanogrpo.planning.hardware import Hardware

FAST = {"kv_dtype": "fp8", "engine_weights": "fp8"}  # what --fast tries
SAME_IN_ENGINE_ARGS = {"kv_dtype": "kv_cache_dtype", "engine_weights": "quantization"}
HOPPER = 9.0
BLACKWELL = 10
UNNORMALIZED_KEYS = "this model does not normalize its keys, and an fp8 cache is reported to destroy such models"
NO_FLASHINFER = (
    "on this GPU vLLM takes FlashInfer's attention, which has neither built kernels nor nvcc and ninja to build them. "
    "Run `vllm download-kernels`, or put CUDA 13's nvcc and ninja on PATH"
)


def _lacks_flashinfer(config: Config) -> bool:
    """On this machine. One that --gpu only names is taken to have it."""
    if config.gpu or "attention_backend" in json.loads(config.engine_args):
        return False
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    compilers = [f"{toolkit}/bin/nvcc"] if toolkit else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    can_build = any(map(shutil.which, compilers)) and shutil.which("ninja")
    return not (can_build or importlib.util.find_spec("flashinfer_jit_cache"))


def obstacle(name: str, config: Config, hardware: Hardware, engine: str | None) -> str | None:
    """Why the flag of that name cannot work."""
    if engine != "vllm":
        return "it needs vLLM"
    if SAME_IN_ENGINE_ARGS[name] in json.loads(config.engine_args):
        return f"--engine-args sets {SAME_IN_ENGINE_ARGS[name]} too"
    if hardware.is_gpu:
        needs_flashinfer = name == "kv_dtype" and hardware.capability != HOPPER
        return NO_FLASHINFER if needs_flashinfer and _lacks_flashinfer(config) else None
    if "AVX512" not in torch.backends.cpu.get_cpu_capability():
        return "on a CPU, vLLM's fp8 kernels need AVX-512"
    return None


def requested(config: Config, shape: Shape, hardware: Hardware, engine: str | None) -> dict[str, Any]:
    """Those that flags ask for, as fields of a plan."""
    if engine == "vllm" and int(hardware.capability or 0) == BLACKWELL and _lacks_flashinfer(config):
        raise UserError(f"{NO_FLASHINFER}.")
    chosen = {name: getattr(config, name) for name in SAME_IN_ENGINE_ARGS if getattr(config, name)} if engine else {}
    for name, value in chosen.items():
        if cause := obstacle(name, config, hardware, engine):
            raise UserError(f"{as_flag(name, value)} cannot work here: {cause}. Otherwise leave it out.")
    if "kv_dtype" in chosen and not shape.qk_norm and "fp8-cache" not in config.allow:
        raise UserError(f"--kv-dtype fp8 does harm here: {UNNORMALIZED_KEYS}. To try anyway, pass --allow fp8-cache.")
    return chosen


def reasons_against(config: Config, shape: Shape, hardware: Hardware, engine: str | None) -> dict[str, str | None]:
    """For --fast: each that no flag has set, with what speaks against trying it."""
    unset = [name for name in FAST if getattr(config, name) is None]

    def reason(name: str) -> str | None:
        if not hardware.is_gpu:
            return "a CPU gains nothing from it"
        if name == "engine_weights" and shape.experts:
            return "quantizing the experts would take the host many seconds at every sync"
        if name == "kv_dtype" and not shape.qk_norm:
            return UNNORMALIZED_KEYS
        return obstacle(name, config, hardware, engine)

    return {name: reason(name) for name in unset}
