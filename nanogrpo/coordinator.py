"""Events in, commands out. The coordinator runs in a child process of rank 0, and uses no GPU.

It carries the ranks' messages to the scheduler, finished samples to the rewards, and the scheduler's decisions back.
runtime/startup.py hands it its parts.
"""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from transformers import PreTrainedConfig

from nanogrpo.checkpoint import Commits
from nanogrpo.data.chat import opened_thinking
from nanogrpo.environment.episodes import Ending, Episodes
from nanogrpo.environment.reward_calls import TrainerState, attempt_of
from nanogrpo.environment.scoring import Scorer
from nanogrpo.output.training import TrainingMonitor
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
from nanogrpo.runtime.engine_check import EngineCheck
from nanogrpo.runtime.supervisor import Supervisor
from nanogrpo.sample import Sample, Score, Scored
from nanogrpo.scheduler import Scheduler


@dataclass
class Coordinator:
    scheduler: Scheduler
    engine_check: EngineCheck
    monitor: TrainingMonitor  # rollout.py has a RolloutMonitor, which meets no event of training
    supervisor: Supervisor
    commits: Commits
    architecture: PreTrainedConfig
    scorer: Scorer  # a replay has none of these three
    episodes: Episodes  # nor has a run of single turns this one
    text_of: Callable[[Sample], str]
    epoch_size: int
    signal_number: int = 0  # of the signal that stopped the job

    def run(self) -> None:
        while not self.supervisor.all_done():
            for rank, at, event in self.supervisor.receive():
                self.handle(rank, at, event)
            if self.monitor.nothing_is_left:
                self.scheduler.finish()
            if (self.signal_number or self.monitor.gave_up) and not self.scheduler.stopping:
                self.scheduler.stop()
                self.supervisor.stop()  # the trainers give up their step, save and leave
            commands = self.engine_check.take_commands() if self.engine_check.is_open else self.scheduler.decide()
            for rank, command in commands:
                self.supervisor.send(rank, command)
            while self.scheduler.to_play:
                self.episodes.play(self.scheduler.to_play.pop(0), self.trainer_state())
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

    def handle(self, rank: int, at: float, event: Any) -> None:
        """Events of the rewards and the episodes count as rank 0's."""
        scheduler = self.scheduler
        match event:
            case Progress():
                self.engine_check.take_own_samples(rank, event)
                scheduler.progress(rank, event)
                self.monitor.generated(event, scheduler.engines[rank].kv_tokens)
                for sample in event.finished:
                    if sample.episode is None:
                        self.score(sample)
                    else:
                        self.episodes.answer(sample)
            case Sample():
                scheduler.request([event])
            case Ending():
                self.score_episode(event)
            case Scored(id, score):
                self.take_score(id, score)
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
                self.monitor.entered(rank, name, at)
            case Signalled(number) if not (scheduler.stopping or self.signal_number):
                self.monitor.status.say(f"{signal.Signals(number).name}: stopping")
                self.signal_number = number
            case Note(text):
                self.monitor.status.say(text)
            case Warning():
                self.monitor.guards.warn(*event.args)
            case Exception():
                raise event

    def score(self, sample: Sample) -> None:
        group = self.scheduler.unscored[sample.id]
        group.responses[sample.id] = self.text_of(sample)
        prefill = self.scheduler.config.prefill
        response = opened_thinking(group.prompt.text.removesuffix(prefill)) + prefill + group.responses[sample.id]
        attempt = attempt_of(group.prompt, sample, response, trainer_state=self.trainer_state())
        self.scorer.submit(sample.id, attempt, list(group.samples))

    def score_episode(self, ending: Ending) -> None:
        sample, transcript, parts, warnings = ending
        self.scheduler.ended(sample)
        group = self.scheduler.unscored[sample.id]
        group.transcripts[sample.id] = transcript
        group.responses[sample.id] = response = transcript.response()
        attempt = attempt_of(group.prompt, sample, response, trainer_state=self.trainer_state(), transcript=transcript)
        self.scorer.submit(sample.id, attempt, list(group.samples), parts)
        for warning in warnings:
            self.monitor.guards.warn(*warning.args)

    def trainer_state(self) -> TrainerState:
        scheduler = self.scheduler
        epoch = scheduler.cursor / (self.epoch_size or 1)
        return TrainerState(scheduler.version, scheduler.expected_last_step, epoch, scheduler.config.epochs or 0)

    def take_score(self, id: int, score: Score) -> None:
        group = self.scheduler.unscored[id]
        sequences = group.samples[id].sequences
        for name, values in score.per_token.items():
            for one, own in zip(sequences, np.split(values, np.cumsum([one.drawn_length for one in sequences]))):
                one.per_token[name] = own
        self.scheduler.scored(id, score)
        self.monitor.scored(group, score)
