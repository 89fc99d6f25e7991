"""Checkpoints, at any layout. Each trainer writes its tensors, and the coordinator commits the folder.

The files are safetensors that torch.distributed.checkpoint reads. Its own format has a pickle, which a resume runs.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
import zlib
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.layout import share
from nanogrpo.policy.pretrained import COMMITS, weight_files
from nanogrpo.queues import QueueClient, Saved
from nanogrpo.trainer import Trainer

FORMAT_VERSION = 1
LORA_FORMAT_VERSION = 2  # such a checkpoint lacks the base, so a release that knows no LoRA must refuse it
PINNED_BASE = "adapter_base"
SHARD_FILE_BYTES = 2**30  # about the size of each of a rank's files


@dataclass(frozen=True)
class Manifest:
    """checkpoint.json: all that a resume needs besides tensors."""

    step: int
    cursor: int  # the position of the first prompt that is still to be trained on
    metrics: dict[str, Any]  # the step's line, which may have been waiting for its evaluation
    checksums: dict[str, int]  # CRC-32 by file
    format_version: int = FORMAT_VERSION
    lora: dict[str, Any] | None = None  # rank and alpha; the base's name, hub commit, fingerprint and checksums

    def to_json(self) -> bytes:
        stored = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(stored, indent=1).encode()


def checkpoint_folder(out: Path, step: int, partial: bool = False) -> Path:
    suffix = ".partial" if partial else ""
    return out / "checkpoints" / f"step-{step:06d}{suffix}"


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return value


def damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"the checkpoint file {path} is damaged ({cause}). Move its step's folder away to use the one before."
    )


def read_manifest(folder: Path) -> Manifest:
    path = folder / "checkpoint.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > LORA_FORMAT_VERSION:
            raise UserError(f"{folder} has format version {stored['format_version']}. Upgrade nanogrpo to open it.")
        return Manifest(**stored)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise damaged(path, error) from error


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(path)


def checkpoint_steps(out: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in out.glob("checkpoints/*"))
    return sorted(int(name[1]) for name in names if name)


def pin_base(config: Config, out: Path) -> None:
    """Another run's model/ is replaced when that run is extended. Hard links keep these weights, and take no disk."""
    if Path(config.model, "nanogrpo.json").exists() and not (out / PINNED_BASE).exists():
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=out) as scratch:
            shutil.copytree(config.model, Path(scratch, PINNED_BASE), copy_function=os.link).rename(out / PINNED_BASE)


def describe_lora(config: Config, out: Path) -> dict[str, Any]:
    base = str(out / PINNED_BASE) if (out / PINNED_BASE).exists() else config.model
    base = os.path.abspath(base) if os.path.isdir(base) else base
    return {"rank": config.lora_rank, "alpha": config.lora_alpha, "base": base, "commit": COMMITS.get(config.model)}


def weight_checksums(model: str) -> list[int]:
    """Adapters fit only the very weights that they were trained on."""
    return [checksum(path) for path in weight_files(model)]


def state_of(trainer: Trainer) -> dict[str, Tensor]:
    """Whatever the optimizer is, its state is stored under "adam.", and its count of steps once."""
    state: dict[str, Tensor] = {}
    states = {parameter: own for optimizer in trainer.optimizers for parameter, own in optimizer.state.items()}
    steps = {}
    for name, parameter in trainer.policy.named_parameters():
        if parameter.requires_grad:
            state[name] = parameter.detach()
            own = {key: value for key, value in states.get(parameter, {}).items() if isinstance(value, Tensor)}
            if "step" in own:
                steps["adam.step"] = own.pop("step")
            state |= {f"adam.{key}.{name}": value for key, value in own.items()}
    return state | {name: value.clone().view(1) for name, value in steps.items()}


def verify(folder: Path, manifest: Manifest, part: int = 0, parts: int = 1) -> None:
    """Check every `parts`-th file against its checksum."""
    for name in sorted(manifest.checksums)[part::parts]:
        if not (folder / name).is_file():
            raise damaged(folder / name, "it is missing")
        if checksum(folder / name) != manifest.checksums[name]:
            raise damaged(folder / name, "its checksum is wrong")


def restore(trainer: Trainer, out: Path, step: int) -> None:
    folder = checkpoint_folder(out, step)
    group = trainer.ranks.trainers_host
    verify(folder, read_manifest(folder), group.rank(), group.size())
    dist.barrier(group)  # nothing is read until every file is known to be whole
    state = state_of(trainer)
    reader = dcp.HuggingFaceStorageReader(str(folder))
    if missing := sorted(state.keys() - reader.read_metadata().state_dict_metadata.keys()):
        raise UserError(
            f"{folder} has no {missing[0]}: another optimizer wrote it. Pass --fresh, or give it as --model."
        )
    dcp.load(state, storage_reader=reader, process_group=group)
    for optimizer in trainer.optimizers:
        for own in optimizer.state.values():
            if "step" in own:
                own["step"].copy_(state["adam.step"][0])


class Part(NamedTuple):
    """A trainer's part of a tensor, on the host."""

    values: Tensor
    offsets: tuple[int, ...]  # of its first element in the whole


def own_parts(state: dict[str, Tensor], rank: int) -> dict[str, Part]:
    """Copies of what this trainer is to write. Of the ranks that hold the same part, the first writes it."""
    parts = {}
    for name, tensor in state.items():
        offsets = (0,) * tensor.ndim
        is_first = rank == 0
        if isinstance(tensor, DTensor):
            mesh = tensor.device_mesh
            _, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
            replicated = [dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate()]
            is_first = all(mesh.get_local_rank(dim) == 0 for dim in replicated)
            tensor = tensor.to_local()
        if is_first and tensor.numel():
            parts[name] = Part(tensor.to("cpu", copy=True).contiguous(), offsets)
    return parts


def write_parts(parts: dict[str, Part], folder: Path, rank: int) -> list[Path]:
    """Torch's own writer gives the same files, but holds the GIL, and so would stop the training thread."""
    files: dict[int, list[str]] = defaultdict(list)
    total = 0
    for name, part in parts.items():
        files[total // SHARD_FILE_BYTES].append(name)
        total += part.values.nbytes
    paths = []
    for number, names in enumerate(files.values(), start=1):
        paths.append(folder / f"shard-{rank + 1:05d}-model-{number:05d}-of-{len(files):05d}.safetensors")
        sharding = json.dumps({name: {"saved_offsets": parts[name].offsets} for name in names})
        metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": sharding}
        save_file({name: parts[name].values for name in names}, paths[-1], metadata)
    return paths


class Saver:
    """Copies the state to the host, and writes it while training goes on. All trainers call its methods together."""

    def __init__(
        self, trainer: Trainer, out: Path, step: int, link: QueueClient, config_files: dict[str, bytes]
    ) -> None:
        self.config_files = config_files
        self.trainer = trainer
        self.group = trainer.ranks.trainers_host
        self.out = out
        self.saved_step = step
        self.saved_at = time.monotonic()
        self.link = link
        self.writing: threading.Thread | None = None

    def is_due(self, step: int) -> bool:
        """By the steps, or by rank 0's clock."""
        config = self.trainer.config
        if not config.save_every:
            return False
        minutes = (time.monotonic() - self.saved_at) / 60
        return step % config.save_every == 0 or share(0 < config.save_minutes <= minutes, self.group)

    def save(self, step: int) -> None:
        if step != self.saved_step:
            self.wait()
            dist.barrier(self.group)  # so that no rank waits out a slow disk inside NCCL
            self.saved_step = step
            self.saved_at = time.monotonic()
            parts = own_parts(state_of(self.trainer), self.group.rank())
            self.writing = threading.Thread(target=self._write, args=(step, parts), daemon=True)
            self.writing.start()

    def wait(self) -> None:
        self.link.enter("saving")
        if self.writing:
            self.writing.join()

    def _write(self, step: int, parts: dict[str, Part]) -> None:
        folder = checkpoint_folder(self.out, step, partial=True)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            mine = write_parts(parts, folder, self.group.rank())
            if self.group.rank() == 0:  # with these, a model can be exported from the checkpoint alone
                for name, content in self.config_files.items():
                    (folder / name).write_bytes(content)
                    mine.append(folder / name)
            for path in mine:
                flush(path)
            self.link.send(Saved(step, {path.name: checksum(path) for path in mine}))
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            self.link.fail(
                f"cannot write the checkpoint {folder}: {error}. "
                "Earlier ones are whole: make room, and run the same command."
            )


class Commits:
    """In the coordinator. A checkpoint counts once every trainer's files, and the logs up to its step, are on disk."""

    def __init__(self, config: Config, out: Path, trainers: int, identity: dict[str, Any]) -> None:
        self.config = config
        self.out = out
        self.trainers = trainers
        self.identity = identity
        self.steps: dict[int, tuple[int, dict[str, Any]]] = {}  # the data's cursor and the metrics after each
        self.parts: dict[int, list[dict[str, int]]] = defaultdict(list)  # checksums, by step and then by trainer

    def trained(self, step: int, cursor: int, metrics: dict[str, Any]) -> None:
        """Any step may be saved: by the clock, or because the run stops there."""
        if self.config.save_every:
            self.steps[step] = cursor, dict(metrics)

    def saved(self, step: int, checksums: dict[str, int]) -> Manifest | None:
        """Returns the checkpoint's manifest if this was its last part."""
        self.parts[step].append(checksums)
        if len(self.parts[step]) < self.trainers:
            return None
        cursor, metrics = self.steps[step]
        self.steps = {later: value for later, value in self.steps.items() if later > step}
        files = {name: value for part in self.parts.pop(step) for name, value in part.items()}
        if not self.config.lora_rank:
            return Manifest(step, cursor, metrics, files)
        base = {"fingerprint": self.identity["model"], "checksums": self.identity["base checksums"]}
        return Manifest(step, cursor, metrics, files, LORA_FORMAT_VERSION, describe_lora(self.config, self.out) | base)

    def commit(self, manifest: Manifest) -> None:
        """By one rename."""
        partial = checkpoint_folder(self.out, manifest.step, partial=True)
        write_atomically(partial / "checkpoint.json", manifest.to_json())
        for path in (*self.out.glob("*.jsonl"), partial):
            flush(path)
        partial.rename(checkpoint_folder(self.out, manifest.step))
        flush(partial.parent)
