"""What any run shows and stores. It lives in the coordinator, and writes from threads, so no GPU waits for a disk.

rollout.py's run is a single evaluation, whose groups are all saved. training.py has what train.py adds.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nanogrpo.errors import UserError
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.guards import Guards
from nanogrpo.output.lines import describe_evaluation, describe_work
from nanogrpo.output.outdir import OutDir
from nanogrpo.output.terminal import Display, Status, say
from nanogrpo.queues import Progress
from nanogrpo.sample import Group, Score
from nanogrpo.scheduler import Scheduler


@dataclass
class Sources:
    """What the metrics need to know of each source, by its name."""

    functions: dict[str, list[str]] = field(default_factory=dict)  # the names of its rewards
    unsampled: dict[str, int] = field(default_factory=dict)  # its prompts that were left out


class Monitor:
    display: Display
    status: Status

    def __init__(
        self, scheduler: Scheduler, out: OutDir, sources: Sources, on_error: Callable[[Exception], None]
    ) -> None:
        self.config = config = scheduler.config
        self.scheduler = scheduler
        self.out = out
        self.on_error = on_error
        self.records = ThreadPoolExecutor(1)  # in order, all that a resume goes by
        self.write_error: Exception | None = None
        self.guards = Guards(config)
        self.gave_up: UserError | None = None  # nothing more can be learned, but what has been is worth saving
        self.nothing_is_left = False  # to learn from; the run then ends as after its last step
        self.lowest_rewards: dict[str, float] = {}
        self.new_evaluation = partial(
            metrics.Evaluated, sources.functions, self.lowest_rewards, config.given_pass_reward, sources.unsampled
        )
        self.evaluated = self.new_evaluation()
        self.micro_batches = 0, 0  # done and in all, of the step under way

    def show(self, unit: str, done: int, total: int) -> None:
        self.display = Display(unit, done, total, live=not self.config.debug)
        self.status = Status(self.display)

    def record(self, write: Callable[..., Any], *args: Any) -> None:
        """After an error nothing more is recorded, or a checkpoint could count whose logs have a gap."""
        self.records.submit(lambda: None if self.write_error else self._write(write, *args))

    def _write(self, write: Callable[..., Any], *args: Any) -> None:
        try:
            write(*args)
        except Exception as error:
            self.write_error = error
            self.on_error(error)

    def guard(self, check: Callable[..., Any], *args: Any) -> Any:
        try:
            return check(*args)
        except UserError as error:
            if not self.scheduler.stopping and not self.nothing_is_left:
                self.gave_up = self.gave_up or error

    def entered(self, rank: int, phase: str, at: float) -> None:
        """Only a training run keeps a timeline."""

    def generated(self, report: Progress, kv_tokens: int) -> None:
        self.status.tokens += report.tokens

    def scored(self, group: Group, score: Score) -> None:
        if group.outcome:
            self.guards.check_scores(group)
            self.add_group(group)
        self.guard(self.guards.check_score, group, score)

    def add_group(self, group: Group) -> None:
        raise NotImplementedError

    def watch(self, any_rank_waits: bool) -> None:
        """Called after each round of events and decisions."""
        self.status.update(partial(describe_work, self.scheduler, self.micro_batches))

    def close(self, was_signalled: bool) -> None:
        self.records.shutdown()
        self.display.close()
        if self.write_error:
            raise self.write_error


class RolloutMonitor(Monitor):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.path = self.out.path / "rollouts.jsonl"
        self.show("prompt", 0, len(self.scheduler.evaluation))

    def add_group(self, group: Group) -> None:
        self.evaluated.add_group(group)
        total = self.display.total
        done = total - self.scheduler.open_evaluation
        # Every --prompts-per-step groups get a step's number, so that --replay can take the file.
        self.record(rollouts.append, self.path, 1 + (done - 1) // self.config.prompts_per_step, group)
        left = self.display.advance(done)
        if done % max(total // 10, 20) == 0 and done < total:
            self.status.say(f"{done}/{total} prompts  {left}")

    def close(self, was_signalled: bool) -> None:
        super().close(was_signalled)
        if self.gave_up:
            raise self.gave_up
        if was_signalled:
            return say(f"stopped early, so no figures are given. The samples so far are in {self.path}")
        if self.evaluated.sets and not self.guards.has_scored:
            raise UserError(f"no sample could be scored. Fix this failure: {self.guards.last_error}")
        self.out.add_line({"step": 0, **self.evaluated.result()})
        say(f"{self.display.total} prompts x {self.config.eval_samples} samples: {describe_evaluation(self.evaluated)}")
        say(f"the samples are in {self.path}")
