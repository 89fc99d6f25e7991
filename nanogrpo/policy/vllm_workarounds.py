"""Workarounds for vLLM's CPU build. A GPU needs none of them."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist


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


def unlink_shared_memory(engine_group: dist.ProcessGroup) -> None:
    """Engine TP names its shared memory alike in every job, so a killed job's files would stop the next."""
    dist.barrier(engine_group)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/shm/" in line and "cpushm" in line:
            Path(line[line.index("/dev/shm/") :]).unlink(missing_ok=True)
