"""Every engine is compared with the trainer: on the weights that a start begins with, and after its first step.

The gap of a batch cannot do that. An engine with wrong weights writes nonsense, which scores 0, so its groups are
dropped before any trainer sees them. Here each engine samples a few short samples that are neither scored nor learned
from, and the trainers compute their log-probs.

The scheduler is not asked for decisions meanwhile. The check ends with the lenders asleep, as it found them.
"""

import numpy as np
from numpy.typing import NDArray

from nanogrpo.queues import Check, Command, Generate, Progress, Wake
from nanogrpo.sample import Decoding, Sample
from nanogrpo.scheduler import Scheduler

CHECKED_VERSIONS = 2
SAMPLES_PER_ENGINE = 4
PROMPT_TOKENS = 32
RESPONSE_TOKENS = 32
FIRST_ID = 2**62  # no prompt's sample has such an id


class EngineCheck:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.versions_left = CHECKED_VERSIONS if scheduler.plan.engine else 0
        self.drawn: dict[int, list[Sample]] = {}  # by the engine's first rank, while a check is open
        self.outbox: list[tuple[int, Command]] = []

    @property
    def is_open(self) -> bool:
        return bool(self.drawn)

    def start_if_due(self) -> None:
        """Call it when the trainers have new weights."""
        scheduler = self.scheduler
        if not self.versions_left or scheduler.stopping:
            return
        scheduler.admit()
        if scheduler.exhausted:
            return
        self.versions_left -= 1
        self.outbox = scheduler.take_commands()  # the rollout ranks must load those weights first
        prompt = scheduler.next_batch[0].prompt.tokens[-PROMPT_TOKENS:]
        # At a temperature of 1, since a lower one would magnify rounding.
        decoding = Decoding(min(RESPONSE_TOKENS, scheduler.config.max_new_tokens), for_training=True)
        samples = [Sample(FIRST_ID + index, prompt, decoding) for index in range(SAMPLES_PER_ENGINE)]
        for rank, engine in scheduler.engines.items():
            if engine.lender and scheduler.config.lend:
                self.outbox.append((rank, Wake()))
            if scheduler.config.lend or not engine.lender:
                self.outbox.append((rank, Generate(samples)))
                self.drawn[rank] = []

    def take_own_samples(self, rank: int, report: Progress) -> None:
        """Remove them from an engine's report. Once all are in, the trainers get them."""
        if not self.is_open:
            return
        own = [sample for sample in report.finished if sample.id >= FIRST_ID]
        report.finished = [sample for sample in report.finished if sample.id < FIRST_ID]
        if report.contexts:
            report.contexts = {id: length for id, length in report.contexts.items() if id < FIRST_ID}
        if own:
            self.drawn[rank] += own
            if all(len(samples) == SAMPLES_PER_ENGINE for samples in self.drawn.values()):
                check = Check([sample for samples in self.drawn.values() for sample in samples])
                self.outbox += [(one.rank, check) for one in self.scheduler.engines.values() if one.lender]

    def take_commands(self) -> list[tuple[int, Command]]:
        commands, self.outbox = self.outbox, []
        return commands

    def finish(self, trainers_logprobs: NDArray) -> dict[int, float]:
        """Each engine's mean gap, in nats."""
        gaps = {}
        for rank, samples in self.drawn.items():
            engines_logprobs = np.concatenate([sample.logprobs for sample in samples])
            own, trainers_logprobs = np.split(trainers_logprobs, [len(engines_logprobs)])
            gaps[rank] = float(np.abs(own - engines_logprobs).mean())
        self.drawn = {}
        return gaps
