"""Memory on this rank's device: how it is allocated, how much a step took, and what to do when it runs out."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from nanogrpo.layout import Ranks
from nanogrpo.policy.vllm_workarounds import users_allocator_settings

PINNED_ROUNDING = "pinned_max_round_threshold_mb"
ENGINE_ADVICE = (
    """Raise --engine-tp, or lower the engine's --engine-args '{"max_num_seqs": N, "num_gpu_blocks_override": M}'."""
)
OUT_OF_MEMORY_ADVICE = {
    "training": "Lower --tokens-per-gpu, raise --recompute-layers, --cp or --tp, or pass --offload.",
    "starting": "Check that nothing else holds its memory. Then raise --engine-tp, or pass --offload.",
    "waking": "Pass --offload or --no-lend, or raise --engine-tp.",
    "saving": "Pass --offload.",
}


def out_of_memory(error: BaseException, phase: str) -> str | None:
    """The message for an error that is about memory, from torch's allocators, vLLM's or NCCL's."""
    text = str(error).lower()
    if (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "out of memory" in text
        or "can't allocate memory" in text
    ):
        cause = ". ".join(str(error).split(". ")[:2])
        return f"ran out of memory while {phase} ({cause}). {OUT_OF_MEMORY_ADVICE.get(phase, ENGINE_ADVICE)}"
    return None


def tune_allocator(device: torch.device, vocab_size: int, offload: bool) -> None:
    """For training. Call it only once the engine is built: engine TP's all-reduce crashes under expandable segments."""
    if device.type == "cuda":
        # Rows of ever different lengths would fragment a plain cache.
        settings = users_allocator_settings() or "expandable_segments:True"
        if offload and PINNED_ROUNDING not in settings and torch.__version__ >= "2.13":
            settings += f",{PINNED_ROUNDING}:1"  # or each offloaded tensor would be rounded up to a power of two
        torch._C._accelerator_setAllocatorSettings(settings)
    elif platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        mmap_max = -4
        mallopt = ctypes.CDLL(None).mallopt
        if vocab_size <= 2**16:  # keep freed memory, as torch does on a GPU: mapping it anew takes a fifth of a step
            mallopt(trim_threshold, -1)
            mallopt(mmap_max, 0)
        else:  # the holes that such logits leave in a heap would double the process's size
            mallopt(mmap_threshold, 2**20)


class StepMeter:
    """Measures training steps. Make it after the engine, and before the trainer."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.gpu = ranks.device.type == "cuda"
        # torch goes on counting what a sleeping vLLM has unmapped.
        self.engine_bytes = torch.cuda.memory_allocated() if self.gpu else 0

    def peak_gib(self) -> float:
        """The most that any trainer held since the last call. On a CPU it is the whole process."""
        if self.gpu:
            peak = torch.cuda.max_memory_allocated() - self.engine_bytes
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
        most = torch.tensor(peak / 2**30)
        dist.all_reduce(most, dist.ReduceOp.MAX, self.ranks.trainers_host)
        return most.item()


@contextlib.contextmanager
def host_threads(offload: bool) -> Iterator[None]:
    """torchrun and vLLM leave torch one thread, but under --offload the host adds gradients and runs AdamW."""
    before = torch.get_num_threads()
    if offload:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    yield
    if offload:
        torch.set_num_threads(before)  # vLLM's compiled code is guarded on it


@contextlib.contextmanager
def profiled(path: Path | None) -> Iterator[None]:
    """Record a torch profiler trace to `path`, if there is one."""
    with torch.profiler.profile(record_shapes=True) if path else contextlib.nullcontext() as profile:
        yield
    if profile:
        profile.export_chrome_trace(str(path))
