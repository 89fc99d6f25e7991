"""Events in, commands out. The coordinator runs in a child process of rank 0, and uses no GPU.

It holds no logic of its own: it carries the ranks' news to the scheduler, and the scheduler's decisions to the ranks.
runtime/startup.py hands it its parts.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from transformers import PreTrainedConfig

from nanogrpo.checkpoint import Commits
from nanogrpo.engine_check import EngineCheck
from nanogrpo.errors import UserError
from nanogrpo.packing import split
from nanogrpo.queues import (
    Abandoned,
    Checked,
    Note,
    Phase,
    Progress,
    Saved,
    Signalled,
    Train,
    Trained,
    Training,
    in_pieces,
)
from nanogrpo.sample import Group, Sample, Score
from nanogrpo.scheduler import Scheduler


class EnvironmentPart(Protocol):
    """Users' code (environment/). It answers later, by an event."""

    def take_turn(self, sample: Sample, group: Group) -> bool:
        """Whether it replies to the turn that has ended. The event is then the Sample, with that reply."""

    def score(self, sample: Sample, group: Group, step: int, last_step: int, cursor: int) -> None:
        """The event is a Score."""


class MonitorPart(Protocol):
    """Logs and guards (output/)."""

    gave_up: UserError | None
    nothing_is_left: bool
    micro_batches: tuple[int, int]

    def say(self, text: str) -> None: ...
    def entered(self, rank: int, phase: str, at: float) -> None: ...
    def generated(self, report: Progress, kv_tokens: int) -> None: ...
    def scored(self, group: Group, score: Score) -> None: ...
    def trained(self, stats: dict[str, float] | None, at: float) -> dict[str, Any]: ...
    def checked(self, gaps: dict[int, float]) -> None: ...
    def after_logs(self, commit: Callable[[], None]) -> None: ...
    def watch(self, any_rank_waits: bool) -> None: ...


class SupervisorPart(Protocol):
    """The queues, and a watch for ranks that die or stall (runtime/supervisor.py)."""

    phases: list[str]

    def all_done(self) -> bool: ...
    def receive(self) -> list[tuple[int, float, Any]]: ...
    def send(self, rank: int, message: Any) -> None: ...
    def stop(self) -> None: ...


@dataclass
class Coordinator:
    scheduler: Scheduler
    engine_check: EngineCheck
    environment: EnvironmentPart
    monitor: MonitorPart
    supervisor: SupervisorPart
    commits: Commits
    architecture: PreTrainedConfig
    signal_number: int = 0  # of the signal that stopped the job

    def run(self) -> None:
        while not self.supervisor.all_done():
            for key, at, event in self.supervisor.receive():
                self.handle(key, at, event)
            if self.monitor.nothing_is_left:
                self.scheduler.finish()
            if (self.signal_number or self.monitor.gave_up) and not self.scheduler.stopping:
                self.scheduler.stop()
                self.supervisor.stop()  # the trainers give up their step, save and leave
            commands = self.engine_check.take_commands() if self.engine_check.is_open else self.scheduler.decide()
            for rank, command in commands:
                self.supervisor.send(rank, command)
            if any(isinstance(command, Train) for _, command in commands):
                self.send_batch()
            self.monitor.watch(any_rank_waits="waiting" in self.supervisor.phases)

    def send_batch(self) -> None:
        """Each trainer gets the samples of its own replica."""
        plan = self.scheduler.plan
        replicas = split(self.scheduler.batch, self.scheduler.config, plan, self.architecture)
        for rank in range(plan.trainers):
            for piece in in_pieces(replicas[rank // (plan.cp * plan.tp)]):
                self.supervisor.send(rank, piece)

    def handle(self, key: int, at: float, event: Any) -> None:
        """`key` is the rank that sent the event, or the sample that the environment's event is for."""
        scheduler = self.scheduler
        match event:
            case Progress():
                self.engine_check.take_own_samples(key, event)
                scheduler.progress(key, event)
                self.monitor.generated(event, scheduler.engines[key].kv_tokens)
                for sample in event.finished:
                    if self.environment.take_turn(sample, scheduler.unscored[sample.id]):
                        scheduler.pause(sample.id, key)
                    else:
                        self.score(sample)
            case Sample():
                scheduler.resume(event)
                if not event.tokens_left:
                    self.score(event)
            case Score():
                self.take_score(key, event)
            case Training(done, total):
                self.monitor.micro_batches = done, total
            case Trained(stats):
                scheduler.trained()
                self.commits.trained(scheduler.version, scheduler.cursor, self.monitor.trained(stats, at))
                self.engine_check.start_if_due()
            case Checked(logprobs):
                self.monitor.checked(self.engine_check.finish(logprobs))
            case Abandoned():
                scheduler.abandoned()
            case Saved(step, checksums):
                if manifest := self.commits.saved(step, checksums):
                    self.monitor.after_logs(partial(self.commits.commit, manifest))
            case Phase(name):
                self.monitor.entered(key, name, at)
            case Signalled(number) if not (scheduler.stopping or self.signal_number):
                self.monitor.say(f"{signal.Signals(number).name}: stopping")
                self.signal_number = number
            case Note(text):
                self.monitor.say(text)
            case Exception():
                raise event

    def score(self, sample: Sample) -> None:
        scheduler = self.scheduler
        group = scheduler.unscored[sample.id]
        self.environment.score(sample, group, scheduler.version, scheduler.expected_last_step, scheduler.cursor)

    def take_score(self, id: int, score: Score) -> None:
        group = self.scheduler.unscored[id]
        group.samples[id].per_token = group.samples[id].per_token | score.per_token
        self.scheduler.scored(id, score)
        self.monitor.scored(group, score)
