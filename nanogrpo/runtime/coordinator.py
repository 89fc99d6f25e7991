"""A child process of rank 0. It owns the data, the scheduler, the reward pool and the run's folder, and uses no GPU."""

import signal
import sys
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.chat import end_of_turn
from nanogrpo.errors import STOP_SIGNALS, UserError
from nanogrpo.layout import Plan
from nanogrpo.output.monitor import Monitor, SamplingMonitor
from nanogrpo.output.outdir import START_OVER
from nanogrpo.output.terminal import say
from nanogrpo.planning.hardware import Hardware
from nanogrpo.policy import pretrained
from nanogrpo.queues import (
    Abandoned,
    Exit,
    Learning,
    Note,
    Phase,
    Post,
    Progress,
    Saved,
    Signalled,
    Start,
    Train,
    Trained,
)
from nanogrpo.runtime.remote import hold_back
from nanogrpo.runtime.startup import Run, Startup
from nanogrpo.runtime.supervisor import Supervisor
from nanogrpo.sample import Group, Sample, Score
from nanogrpo.scheduler import Scheduler


def main(config: Config, plan: Plan, architecture: Any, hardware: Hardware, host: str | None, pipe: Connection) -> None:
    for number in STOP_SIGNALS:  # the ranks get these too, and ask for an orderly stop
        signal.signal(number, signal.SIG_IGN)
    if config.debug:  # for a breakpoint in loss.select; multiprocessing has closed it
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    post = Post(plan.gpus)
    pipe.send(post.serve(host))
    supervisor = Supervisor(post, config.stall_timeout)
    try:
        kind = TrainingCoordinator if plan.trainers else SamplingCoordinator
        status = kind(config, plan, architecture, hardware, supervisor).run()
    except UserError as error:
        supervisor.abort(str(error))
    except OSError as error:
        supervisor.abort(f"{error}. Put that right, and run the same command again.")
    except Exception as error:
        supervisor.abort(f"the coordinator failed: {error!r}", traceback.format_exc())
    supervisor.exit(Exit(status))


class Coordinator:
    """Carries events to the scheduler, and its decisions to the engines. Rewards are scored as generation goes on."""

    scheduler: Scheduler
    monitor: Monitor | SamplingMonitor
    gave_up: UserError | None = None

    def __init__(self, config: Config, supervisor: Supervisor) -> None:
        self.config = config
        self.supervisor = supervisor
        self.tokenizer = pretrained.load_tokenizer(config)
        self.eos_ids = pretrained.eos_ids(config.model, self.tokenizer)
        if config.chat_template or config.tools:
            self.eos_ids = sorted({*self.eos_ids, end_of_turn(self.tokenizer)} - {None})
        self.status = 0

    def post(self, key: int, event: Any) -> None:
        """From any thread of this process."""
        self.supervisor.post.inbox.put((key, time.time(), event))

    def adopt(self, run: Run) -> None:
        self.scheduler = run.scheduler
        self.environment = run.environment

    def start_ranks(self, run: Run) -> None:
        self.supervisor.send_all(Start(str(run.out.path), run.out.step, self.eos_ids))

    def run(self) -> int:
        try:
            while not self.supervisor.all_done:
                for key, at, event in self.supervisor.receive():
                    self.handle(key, at, event)
                for rank, command in self.scheduler.decide():
                    if isinstance(command, Train) and command.batch:
                        command.batch, self.supervisor.post.responses = hold_back(command.batch)
                    self.supervisor.send(rank, command)
                self.watch()
            self.close()
        finally:
            if self.environment:
                self.environment.close()
        return self.status

    def handle(self, key: int, at: float, event: Any) -> None:
        """`key` is the rank that sent the event, or the sample that a score or a tool's result is for."""
        match event:
            case Progress(finished):
                self.scheduler.progress(key, event)
                self.monitor.status.tokens += event.tokens
                for sample in finished:
                    if self.environment.take_turn(sample, self.scheduler.unscored[sample.id]):
                        self.scheduler.pause(sample.id, key)
                    else:
                        self.score(sample)
            case Sample() as longer:
                self.scheduler.resume(longer)
                if not longer.tokens_left:
                    self.score(longer)
            case Score():
                self.take_score(key, event)
            case Signalled(number) if not self.scheduler.stopping:
                say(f"{signal.Signals(number).name}: stopping")
                self.status = 128 + number
                self.stop()
            case Note(text):
                say(text)
            case Exception():
                raise event

    def score(self, sample: Sample) -> None:
        """Its Score comes back as an event."""
        scheduler = self.scheduler
        group = scheduler.unscored[sample.id]
        self.environment.score(sample, group, scheduler.version, scheduler.expected_last_step, scheduler.cursor)

    def take_score(self, id: int, score: Score) -> None:
        group = self.scheduler.unscored[id]
        drawn = len(group.samples)
        is_complete = self.scheduler.scored(id, score)
        if len(group.samples) > drawn and self.environment.compares_samples(group.prompt.source):
            for sample in self.scheduler.unscore(group):  # it was a pilot
                self.score(sample)
        try:
            if is_complete:
                self.scored(group)
            self.monitor.guards.check_score(group, id, score)
        except UserError as error:  # nothing more can be learned, but what has been is worth saving
            if not self.scheduler.stopping:
                self.gave_up = error
                self.stop()

    def stop(self) -> None:
        """Have the ranks give up what they are doing, save and leave."""
        self.scheduler.stop()
        self.supervisor.stop()

    def scored(self, group: Group) -> None:
        self.monitor.scored(group)

    def watch(self) -> None:
        """Called after each round of events and decisions."""

    def close(self) -> None:
        raise NotImplementedError


class TrainingCoordinator(Coordinator):
    monitor: Monitor
    micro_batches = 0, 0  # done and in all, of the step under way

    def __init__(
        self, config: Config, plan: Plan, architecture: Any, hardware: Hardware, supervisor: Supervisor
    ) -> None:
        super().__init__(config, supervisor)
        run = Startup(config, plan, architecture, self.tokenizer, self.eos_ids, self.post).training()
        self.adopt(run)
        out = run.out
        is_finished = out.is_finished(self.scheduler.last_step)
        out.record_start(run.reward_files, trains=not is_finished)
        if is_finished:
            say(
                f"{out.path} is finished, at step {out.ending['step']}. "
                f"Raise --steps or --epochs to go on. {START_OVER}"
            )
            supervisor.exit(Exit(0))
        out.begin(plan, pretrained.COMMITS.get(config.model))
        self.monitor = Monitor(
            config, plan, hardware, out, self.scheduler.last_step, partial(self.post, 0), architecture
        )
        if out.resumed and not self.monitor.pending:
            self.scheduler.skip_evaluation()
        self.start_ranks(run)

    def handle(self, key: int, at: float, event: Any) -> None:
        super().handle(key, at, event)
        scheduler = self.scheduler
        monitor = self.monitor
        match event:
            case Progress():
                monitor.generated(event, scheduler.engines[key].kv_tokens)
            case Trained(stats):
                scheduler.trained()
                self.micro_batches = 0, 0
                monitor.trained(scheduler.version, scheduler.cursor, scheduler.batch, stats, at)
            case Signalled():
                monitor.writer.hurry.set()
            case Learning(done, total):
                self.micro_batches = done, total
            case Abandoned():
                scheduler.abandoned()
            case Saved(step, checksums):
                monitor.saved(step, checksums)
            case Phase(name):
                monitor.timeline.enter(key, name, at)

    def watch(self) -> None:
        if "waiting" in self.supervisor.phases:
            self.monitor.timeline.blame(self.scheduler.bottleneck(), time.time())
        if self.monitor.pending and self.scheduler.settled:
            self.monitor.write_pending()
        self.monitor.status.update(self.describe_work)

    def describe_work(self) -> str:
        done, total = self.micro_batches
        work = self.scheduler.describe_work()
        return f"{work}, {done}/{total} micro-batches" if work.endswith("training") else work

    def close(self) -> None:
        self.monitor.close(finished=not (self.status or self.gave_up))
        if self.gave_up:
            raise self.gave_up


class SamplingCoordinator(Coordinator):
    """For rollout.py."""

    monitor: SamplingMonitor

    def __init__(
        self, config: Config, plan: Plan, architecture: Any, hardware: Hardware, supervisor: Supervisor
    ) -> None:
        super().__init__(config, supervisor)
        run = Startup(config, plan, architecture, self.tokenizer, self.eos_ids, self.post).sampling()
        self.adopt(run)
        run.out.record_start(run.reward_files, trains=True)
        run.out.begin(plan, pretrained.COMMITS.get(config.model))
        self.monitor = SamplingMonitor(run.config, run.out, len(self.scheduler.evaluation))
        self.start_ranks(run)

    def watch(self) -> None:
        self.monitor.status.update(lambda: f"sampling, {self.monitor.done}/{self.monitor.prompts} prompts")

    def close(self) -> None:
        if self.gave_up:
            self.monitor.display.close()
            raise self.gave_up
        self.monitor.close()
