"""Metrics to TensorBoard, and to Weights & Biases on request."""

import hashlib
import os
import textwrap
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from nanogrpo.config import Config
from nanogrpo.errors import UserError, printable
from nanogrpo.output import history
from nanogrpo.redaction import public
from nanogrpo.sample import Group

FINISH_SECONDS = 60  # for the last upload. `wandb sync` sends whatever is left.


class Trackers:
    def __init__(self, config: Config, out: Path, first_step: int) -> None:
        """What an earlier attempt logged from `first_step` on is dropped."""
        self.tensorboard = SummaryWriter(str(out / "tensorboard"), purge_step=first_step)
        self.wandb: Any = None
        if config.wandb:
            os.environ.setdefault("WANDB_SILENT", "true")
            try:
                import wandb

                # A resume must find its run, and a start with --fresh must not.
                began = history.read(out)[0]["time"] if (out / history.HISTORY).exists() else ""
                id = hashlib.sha256(f"{out.resolve()}{began}".encode()).hexdigest()[:16]
                # Its metadata would hold the command line, with any key in it.
                settings = wandb.Settings(console="off", x_disable_meta=True, finish_timeout=FINISH_SECONDS)
                self.wandb = wandb.init(
                    project=config.wandb,
                    name=config.wandb_name or os.environ.get("WANDB_NAME") or out.name,
                    id=os.environ.get("WANDB_RUN_ID") or id,
                    resume="allow",
                    dir=out,
                    config=public(config.flags),
                    settings=settings,
                )
            except Exception as error:
                raise UserError(
                    f"--wandb needs `pip install wandb`, and `wandb login` or WANDB_MODE=offline: {error}"
                ) from error
            self.wandb.define_metric("*", step_metric="step")  # its own step could not go back at a resume

    def log(self, line: dict[str, Any], groups: list[Group]) -> None:
        for name, value in line.items():
            if name != "step" and value is not None:
                self.tensorboard.add_scalar(name, value, line["step"])
        for index, group in enumerate(groups):
            id = next(iter(group.samples))
            text = f"{group.prompt.text}\n--- reward {group.scores[id].reward} for:\n{group.responses.get(id, '')}"
            # TensorBoard renders Markdown. Indented, every line is shown as it is.
            self.tensorboard.add_text(
                f"samples/{index}", textwrap.indent(printable(text), "    ", lambda _: True), line["step"]
            )
        self.tensorboard.flush()
        if self.wandb:
            self.wandb.log(line)

    def close(self) -> None:
        self.tensorboard.close()
        if self.wandb:
            self.wandb.finish()
