"""A trainer's tensors to and from a checkpoint, at any layout. outdir.py publishes the folder.

torch.distributed.checkpoint writes them as safetensors: its own format has a pickle, which a resume would run.
"""

import shutil
import threading
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from nanogrpo.output.outdir import Manifest, checkpoint_folder, checksum, damaged, flush, read_manifest
from nanogrpo.policy.pretrained import copy_small_files
from nanogrpo.queues import Link, Saved
from nanogrpo.trainer import Trainer

FILE_BYTES = 2**30  # of a rank's share; the writer holds a file in memory


def state_of(trainer: Trainer) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, parameter in trainer.policy.named_parameters():
        if parameter.requires_grad:
            adam = trainer.optimizer.state[parameter]
            state[name] = parameter.detach()
            state |= {f"adam.{moment}.{name}": adam[moment] for moment in ("exp_avg", "exp_avg_sq")}
    state["adam.step"] = adam["step"].clone().view(1)
    return state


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
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), process_group=group)
    for adam in trainer.optimizer.state.values():
        adam["step"].copy_(state["adam.step"][0])


class Saver:
    """Copies the state to the host, and writes it while training goes on."""

    def __init__(
        self, trainer: Trainer, out: Path, step: int, link: Link, changed_files: dict[str, str] | None = None
    ) -> None:
        self.changed_files = changed_files
        self.trainer = trainer
        self.out = out
        self.saved_step = step
        self.link = link
        self.writing: threading.Thread | None = None

    def save(self, step: int) -> None:
        if step != self.saved_step:
            self.wait()
            dist.barrier(self.trainer.ranks.trainers_host)  # so that no rank waits out a slow disk inside NCCL
            self.saved_step = step
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in state_of(self.trainer).items()}
            self.writing = threading.Thread(target=self._write, args=(step, copies), daemon=True)
            self.writing.start()

    def wait(self) -> None:
        self.link.enter("saving")
        if self.writing:
            self.writing.join()

    def _write(self, step: int, state: dict[str, Tensor]) -> None:
        folder = checkpoint_folder(self.out, step, partial=True)
        group = self.trainer.ranks.saving_host
        files = {}
        total = 0
        for name, tensor in state.items():
            files[name] = 1 + total // FILE_BYTES
            total += tensor.numel() * tensor.element_size() // group.size()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
            writer.per_thread_copy_ahead = 0  # or it takes a stream on this thread's device, which is GPU 0
            dcp.save(state, storage_writer=writer, process_group=group)
            mine = list(folder.glob(f"shard-{group.rank() + 1:05d}-*"))
            if group.rank() == 0:  # with these, a model can be exported from the checkpoint alone
                mine += copy_small_files(self.trainer.config.model, folder, self.changed_files)
            for path in mine:
                flush(path)
            self.link.send(Saved(step, {path.name: checksum(path) for path in mine}))
        except (Exception, dcp.CheckpointException) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            shutil.rmtree(folder, ignore_errors=True)
            self.link.fail(
                f"cannot write the checkpoint {folder}: {cause}. "
                "Earlier ones are whole: make room, and run the same command."
            )
