"""Writing folders that transformers, peft and vLLM load."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from nanogrpo.errors import UserError
from nanogrpo.output.outdir import describe_lora, ending, flush
from nanogrpo.policy.lora import Lora, is_adapter
from nanogrpo.policy.pretrained import copy_small_files
from nanogrpo.policy.weights import as_stored, gather, whole
from nanogrpo.trainer import Trainer

FILE_BYTES = 2**31  # all that the host holds at a time


def export_policy(trainer: Trainer, target: Path, step: int, changed_files: dict[str, str] | None = None) -> None:
    """All trainers gather, and rank 0 writes. Under LoRA, adapter/ is written beside it."""
    device = trainer.ranks.device
    dtype = getattr(torch, trainer.plan.dtype)

    def paced() -> Iterator[tuple[str, Tensor]]:
        dist.barrier(trainer.ranks.trainers_host)
        for item in gather(trainer.policy, device, dtype):
            yield item
            dist.barrier(trainer.ranks.trainers_host)  # the others wait for the disk here, and not inside NCCL

    if trainer.policy.lora:  # first, since the model's folder marks a run as finished
        shards = (pair for pair in trainer.policy.named_parameters() if is_adapter(pair[0]))
        adapters = {name: tensor.cpu() for name, tensor in whole(shards, device, dtype)}
        if trainer.ranks.rank == 0:
            write_adapter(adapters, describe_lora(trainer.config), target.with_name("adapter"))
    weights = paced()
    if trainer.ranks.rank == 0:
        write_model(
            weights, trainer.config.model, target, trainer.plan.dtype, ending(trainer.config, step), changed_files
        )
    for _ in weights:
        pass


def write_model(
    weights: Iterable[tuple[str, Tensor]],
    source: str,
    target: Path,
    dtype: str,
    note: dict[str, Any],
    changed_files: dict[str, str] | None = None,
) -> None:
    """`source` gives config and tokenizer."""
    with _replacing(target) as partial:
        _write_weights(weights, partial)
        copy_small_files(source, partial, changed_files)
        config = json.loads((partial / "config.json").read_bytes())
        config |= dict.fromkeys({"dtype", "torch_dtype"} & set(config) or {"dtype"}, dtype)
        config.pop("transformers_weights", None)  # it names the source's file
        (partial / "config.json").write_text(json.dumps(config, indent=2))
        (partial / "nanogrpo.json").write_text(json.dumps(note))


def write_adapter(adapters: dict[str, Tensor], described: dict[str, Any], target: Path) -> None:
    """In peft's format. `described` is as in a checkpoint's manifest."""
    config = Lora(described["rank"], described["alpha"]).peft_config(described["base"], described["commit"], adapters)
    named = {f"base_model.model.{name}.weight": tensor.contiguous() for name, tensor in adapters.items()}
    with _replacing(target) as partial:
        save_file(named, partial / "adapter_model.safetensors", {"format": "pt"})
        (partial / "adapter_config.json").write_text(json.dumps(config, indent=2))


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A folder to fill. An older `target` is replaced only once the new one is whole."""
    partial, replaced = (target.with_name(f"{target.name}.{suffix}") for suffix in ("partial", "replaced"))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.iterdir():
            flush(path)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(f"cannot write {target}: {error}. Make room, and run the same command.") from error
    if target.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        target.rename(replaced)
    partial.rename(target)
    shutil.rmtree(replaced, ignore_errors=True)


def _write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    count = size = total = 0
    for name, tensor in weights:
        if held and size + tensor.nbytes > FILE_BYTES:
            save_file(held, folder / f"model-{count:05d}.safetensors", {"format": "pt"})
            held = {}
            count += 1
            size = 0
        size += tensor.nbytes
        total += tensor.nbytes
        for part, matrix in as_stored(name, tensor):
            held[part] = matrix.to("cpu", copy=True)
            files[part] = f"model-{count:05d}.safetensors"
    save_file(held, folder / (f"model-{count:05d}.safetensors" if count else "model.safetensors"), {"format": "pt"})
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
