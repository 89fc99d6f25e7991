"""--replay: the scheduler, with its batches read from a file."""

from nanogrpo.config import Config
from nanogrpo.layout import Plan
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.scheduler import Scheduler


class ReplayScheduler(Scheduler):
    def __init__(self, config: Config, plan: Plan, file: RolloutFile, step: int) -> None:
        last_step = min(config.steps or file.steps, file.steps)
        super().__init__(config, plan, lambda position: None, last_step, step=step)
        self.file = file

    def admit(self) -> None:
        if not self.live and self.taken < self.last_step:
            self.live = dict(enumerate(self.file.batch(self.taken)))
            self.batch_size = len(self.live)
