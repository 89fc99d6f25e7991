"""The scheduler, when samples are not generated: they come from a file of rollouts, or from written answers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nanogrpo.config import Config
from nanogrpo.layout import Plan
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.sample import Decoding, Group, Prompt, Sample, Score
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


class SupervisedScheduler(Scheduler):
    """--loss sft. Each group is one sample, which is ready at once. Evaluations are generated as ever."""

    def __init__(self, sample_of: Callable[[Prompt], Sample], *args: Any) -> None:
        super().__init__(*args)
        self.sample_of = sample_of

    def open_group(self, position: int | None, prompt: Prompt, ids: range, decoding: Decoding) -> Group:
        if position is None:
            return super().open_group(position, prompt, ids, decoding)
        sample = replace(
            self.sample_of(prompt), id=position, version=self.version, per_token={}, columns=prompt.numbers
        )
        return Group(position, prompt, {position: sample}, scores={position: Score(sample.reward)}, outcome="kept")
