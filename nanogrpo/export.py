"""Folders that transformers, peft and vLLM load. From a checkpoint: python -m nanogrpo.export CHECKPOINT FOLDER"""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import tyro
from safetensors import SafetensorError
from safetensors.torch import load, save, save_file
from torch import Tensor

from nanogrpo.checkpoint import describe_lora, flush, read_manifest, verify, weight_checksums
from nanogrpo.config import Config
from nanogrpo.errors import UserError, fail, quiet_libraries
from nanogrpo.families import Weights
from nanogrpo.layout import share
from nanogrpo.output.terminal import say
from nanogrpo.policy import pretrained
from nanogrpo.policy.lora import Lora, is_adapter
from nanogrpo.policy.weights import as_stored, gather, whole
from nanogrpo.trainer import Trainer

FILE_BYTES = 2**31  # all that the host holds at a time


def ending(config: Config, step: int) -> dict[str, Any]:
    """model/nanogrpo.json: where the run ended, and how long it was asked to be."""
    return {"step": step, "steps": config.steps, "epochs": config.epochs}


def export_policy(trainer: Trainer, target: Path, step: int, config_files: dict[str, bytes]) -> None:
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
            write_adapter(
                adapters, describe_lora(trainer.config, target.parent), config_files, target.with_name("adapter")
            )
    else:
        names = share(list(_float32_vectors(config_files)), trainer.ranks.trainers_host)
        shards = ((name, trainer.policy.get_parameter(name)) for name in names)
        config_files = _with_float32_vectors(config_files, whole(shards, device, torch.float32))
    weights = paced()
    if trainer.ranks.rank == 0:
        write_model(weights, config_files, target, trainer.plan.dtype, ending(trainer.config, step))
    for _ in weights:
        pass


def _float32_vectors(config_files: dict[str, bytes]) -> dict[str, Tensor]:
    return load(config_files[pretrained.FLOAT32_FILE]) if pretrained.FLOAT32_FILE in config_files else {}


def _with_float32_vectors(config_files: dict[str, bytes], trained: Weights) -> dict[str, bytes]:
    return config_files | {pretrained.FLOAT32_FILE: save({name: tensor.cpu() for name, tensor in trained})}


def write_model(
    weights: Iterable[tuple[str, Tensor]],
    config_files: dict[str, bytes],
    target: Path,
    dtype: str,
    note: dict[str, Any],
) -> None:
    exact = _float32_vectors(config_files)
    weights = ((name, exact.get(name, tensor)) for name, tensor in weights)
    config_files = {name: content for name, content in config_files.items() if name != pretrained.FLOAT32_FILE}
    if pretrained.has_vision(config_files):  # under the names that it came with, and with the parts that did not learn
        untrained = load(config_files.pop(pretrained.UNTRAINED_FILE))
        weights = chain(((_beside_vision(name), tensor) for name, tensor in weights), untrained.items())
    with _replacing(target) as partial:
        _write_weights(weights, partial)
        for name, content in config_files.items():
            (partial / name).write_bytes(content)
        config = json.loads((partial / "config.json").read_bytes())
        for part in config, config.get("text_config", {}):
            part |= dict.fromkeys({"dtype", "torch_dtype"} & set(part) or {"dtype"}, dtype)
        config.pop("transformers_weights", None)  # it names the source's file
        (partial / "config.json").write_text(json.dumps(config, indent=2))
        (partial / "nanogrpo.json").write_text(json.dumps(note))


def _beside_vision(name: str) -> str:
    return re.sub(r"^model\.", pretrained.BESIDE_VISION, name)


def write_adapter(
    adapters: dict[str, Tensor], described: dict[str, Any], config_files: dict[str, bytes], target: Path
) -> None:
    """In peft's format, with the tokenizer and the generation config. `described` is as in a checkpoint's manifest."""
    config = Lora(described["rank"], described["alpha"]).peft_config(described["base"], described["commit"], adapters)
    if pretrained.has_vision(config_files):  # vLLM needs the whole model's names, and peft takes either
        adapters = adapters | {_beside_vision(name): tensor.clone() for name, tensor in adapters.items()}
    named = {f"base_model.model.{name}.weight": tensor.contiguous() for name, tensor in adapters.items()}
    with _replacing(target) as partial:
        save_file(named, partial / "adapter_model.safetensors", {"format": "pt"})
        for name in config_files.keys() - {"config.json", pretrained.UNTRAINED_FILE, pretrained.FLOAT32_FILE}:
            (partial / name).write_bytes(config_files[name])
        (partial / "adapter_config.json").write_text(json.dumps(config, indent=2))


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A folder to fill. An older `target` moves aside: it may hold the user's files, or be a LoRA run's base."""
    partial = target.with_name(f"{target.name}.partial")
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
        names = (target.with_name(f"{target.name}.old-{number}") for number in count(1))
        aside = target.rename(next(name for name in names if not name.exists()))
        say(f"the earlier {target.name}/ is now {aside}")
    partial.rename(target)


def _write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    number = size = total = 0
    for name, tensor in weights:
        if held and size + tensor.nbytes > FILE_BYTES:
            save_file(held, folder / f"model-{number:05d}.safetensors", {"format": "pt"})
            held = {}
            number += 1
            size = 0
        size += tensor.nbytes
        total += tensor.nbytes
        for part, matrix in as_stored(name, tensor):
            held[part] = matrix.to("cpu", copy=True)
            files[part] = f"model-{number:05d}.safetensors"
    save_file(held, folder / (f"model-{number:05d}.safetensors" if number else "model.safetensors"), {"format": "pt"})
    if number:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def export(
    checkpoint: Path,
    folder: Path,
    /,
    dtype: Literal["bfloat16", "float32"] = "bfloat16",
    model: str | None = None,
    adapter: bool = False,
) -> None:
    """Turn a checkpoint into a model folder, in one process and with no GPU.

    Args:
        checkpoint: A step's folder under checkpoints/.
        folder: A new folder for the model.
        dtype: Of the weights written.
        model: The base of a LoRA checkpoint, if it has moved.
        adapter: Write a LoRA checkpoint's adapters for peft, and no merged model.
    """
    if not (checkpoint / "checkpoint.json").exists():
        raise UserError(f"{checkpoint} is not a checkpoint. Name a step's folder under checkpoints/.")
    if folder.exists():
        raise UserError(f"{folder} exists. Name a new folder.")
    manifest = read_manifest(checkpoint)
    verify(checkpoint, manifest)
    config_files = pretrained.read_config_files(str(checkpoint))
    stored = pretrained.StoredWeights(pretrained.weight_files(str(checkpoint)))
    names = [name for name in stored.pieces if not name.startswith("adam.")]
    weights = ((name, stored.tensor(name).to(getattr(torch, dtype))) for name in names)
    if not manifest.lora and (model or adapter):
        raise UserError(f"{checkpoint} is no LoRA checkpoint, so it has no base and no adapters. Leave that flag out.")
    if not manifest.lora:
        exact = ((name, stored.tensor(name)) for name in _float32_vectors(config_files))
        config_files = _with_float32_vectors(config_files, exact)
        write_model(weights, config_files, folder, dtype, {"step": manifest.step})
    elif adapter:
        described = manifest.lora | ({"base": model, "commit": None} if model else {})
        write_adapter(dict(weights), described, config_files, folder)
    else:
        merged = _merged(dict(weights), manifest.lora, model, dtype)
        write_model(merged, config_files, folder, dtype, {"step": manifest.step})


def _merged(adapters: dict[str, Tensor], described: dict[str, Any], moved_to: str | None, dtype: str) -> Weights:
    base = moved_to or described["base"]
    if described["commit"] and not moved_to:
        pretrained.COMMITS[base] = described["commit"]
    is_same = pretrained.fingerprint(base) == described["fingerprint"]
    if not is_same or ("checksums" in described and weight_checksums(base) != described["checksums"]):
        raise UserError(f"{base} is not the model that these adapters were trained on. Name that one with --model.")
    architecture = pretrained.read_architecture(Config(model=base, max_prompt_tokens=1, max_new_tokens=1))
    stored = pretrained.StoredWeights(pretrained.weight_files(base))

    def with_adapters() -> Weights:
        for name, tensor in stored.whole(architecture, dtype=getattr(torch, dtype)):
            yield name, tensor
            own = (f"{name.removesuffix('.weight')}.lora_{letter}" for letter in "AB")
            yield from ((one, adapters[one]) for one in own if one in adapters)

    return Lora(described["rank"], described["alpha"]).merged(with_adapters())


if __name__ == "__main__":
    quiet_libraries()
    try:
        tyro.cli(export)
    except UserError as error:
        fail(str(error))
