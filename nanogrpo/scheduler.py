"""Decides what is generated where, and what is trained on when. No I/O, threads or clock. It promises:

1. No token more than --max-staleness weight versions old is trained on.
2. Nothing is dropped for being slow, which would bias training against long answers.
3. Each prompt is trained on, or dropped for its rewards, exactly once per epoch.
4. A sample that a lender hands back keeps its tokens, and continues on any engine.
5. An evaluation sees a single weight version.

An episode is a sample that asks for its turns one by one. It holds its place in its group until it has ended.

Tell it what happened (`progress`, `scored`, `trained`), then ask what to do (`decide`).
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from nanogrpo.config import Config
from nanogrpo.queues import Command, Generate, Load, Progress, Stop, Train, Wake
from nanogrpo.sample import Batch, Decoding, Group, Prompt, Sample, Score, age_order

if TYPE_CHECKING:  # it imports torch
    from nanogrpo.layout import Plan

KV_FILL = 0.9  # no more of a cache than this is spoken for
STEPS_BEFORE_LESS_LEAD = 8  # batches come in bursts, so one step with slack says little


@dataclass(eq=False)
class EngineState:
    rank: int  # its first
    lender: bool
    kv_tokens: int
    awake: bool
    held: dict[int, int] = field(default_factory=dict)  # sample id: the KV tokens that it counts for
    load: int = 0  # their sum


class Scheduler:
    def __init__(
        self,
        config: Config,
        plan: "Plan",
        prompt_at: Callable[[int], Prompt | None],
        last_step: int,
        end: int | None = None,
        evaluation: Iterable[Prompt] = (),
        step: int = 0,
        cursor: int = 0,
        episodic: Collection[str] = (),
    ) -> None:
        """The stream of prompts stops at position `end`, and has None where one is held out.

        A resumed run passes its `step` and `cursor`. The prompts of the `episodic` sources start episodes.
        """
        self.config = config
        self.plan = plan
        self.prompt_at = prompt_at
        self.last_step = last_step
        self.end = end
        self.episodic = episodic
        self.evaluation = list(evaluation)
        self.batch_size = config.prompts_per_step
        self.engines: dict[int, EngineState] = {}  # by their first rank
        for rank in range(0, plan.gpus, plan.engine_tp):
            is_lender = rank < plan.trainers
            kv_tokens = plan.lender_kv_tokens if is_lender else plan.rollout_kv_tokens
            self.engines[rank] = EngineState(rank, lender=is_lender, kv_tokens=kv_tokens, awake=not plan.trainers)
        self.version = step  # of the weights that the next request will meet, on any engine
        self.taken = step  # batches handed to the trainers
        self.cursor = cursor  # just after the last group handed to them
        self.next_position = cursor
        self.lead = min(1, config.max_staleness)  # the batches by which generation may run ahead of training
        self.steps_with_slack = 0  # in a row, after which two batches were ready
        self.evaluated = -1  # the last version whose evaluation was opened
        self.live: dict[int, Group] = {}  # admitted, and neither dropped nor taken; oldest first
        self.batch = Batch(step, last_step, [])  # the last one taken
        self.groups: list[Group] = []  # its prompts and scores too
        self.unscored: dict[int, Group] = {}  # by sample id
        self.requests: dict[int, Sample] = {}  # that wait for an engine or are at one, by id
        self.open_turns: Counter[int | None] = Counter()  # how many of those each episode has
        self.to_play: list[Group] = []  # whose episodes the coordinator has yet to start
        self.episodes: dict[int, int | None] = {}  # under way, each with the engine that may have its prefix cached
        self.open_evaluation = 0  # groups still to be scored
        self.queue: list[tuple[tuple[bool, int], int, list[Sample]]] = []  # a heap; each entry starts on one engine
        self.waiting = 0  # samples in it
        self.mean_length = config.max_new_tokens / 2  # of recent responses
        self.training = plan.trainers > 0  # the trainers are busy; at first, with starting
        self.starting = self.training
        self.stopping = self.stopped = False
        self.outbox: list[tuple[int, Command]] = []

    def progress(self, rank: int, report: Progress) -> None:
        engine = self.engines[rank]
        for sample in report.finished + report.partial_rollouts:
            engine.load -= engine.held.pop(sample.id)
            del self.requests[sample.id]
            self.open_turns[sample.episode] -= 1
            if not self.open_turns[sample.episode]:
                del self.open_turns[sample.episode]
            if sample.episode is None:
                self.unscored[sample.id].samples[sample.id] = sample
        for sample in report.finished:
            self.mean_length += (len(sample.response_tokens) - self.mean_length) / 64
        for sample in report.partial_rollouts:
            self.request([sample])
        if report.contexts is not None:
            for id, context in report.contexts.items():
                engine.held[id] = max(int(self.plan.cached(context)), self.kv_cost(self.requests[id]))
            engine.load = sum(engine.held.values())

    def request(self, samples: list[Sample]) -> None:
        """Queue a new group, a sample that was handed back, or a turn that an episode asks for."""
        first = samples[0]
        heapq.heappush(self.queue, (age_order(first.id if first.episode is None else first.episode), first.id, samples))
        self.requests |= {sample.id: sample for sample in samples}
        self.open_turns[first.episode] += len(samples)
        self.waiting += len(samples)

    def ended(self, sample: Sample) -> None:
        """An episode has all of its turns, and waits for its score."""
        del self.episodes[sample.id]
        self.unscored[sample.id].samples[sample.id] = sample

    def scored(self, id: int, score: Score) -> Group | None:
        """Returns the sample's group if that is now complete."""
        group = self.unscored.pop(id)
        group.scores[id] = score
        group.samples[id].reward = score.reward or 0.0
        group.samples[id].reward_parts = score.parts
        group.samples[id].columns = group.prompt.numbers
        if len(group.scores) < len(group.samples):
            return None
        group.outcome = self.judge(group)
        if group.position is None:
            self.open_evaluation -= 1
        elif group.outcome != "kept":
            del self.live[group.position]
        return group

    def judge(self, group: Group) -> str:
        from nanogrpo.selection import outcome_of  # only now, since it imports torch

        return outcome_of(group, self.config)

    def trained(self) -> None:
        """The trainers are broadcasting. Load goes ahead of any later request, so the new version counts at once."""
        if not self.starting:
            self.adjust_lead()
        self.training = self.starting = False
        self.version = self.taken
        for engine in self.engines.values():
            if not engine.lender:
                engine.awake = True
                self.outbox.append((engine.rank, Load()))
        if self.config.eval_every and self.version % self.config.eval_every == 0:
            self.evaluate()

    def adjust_lead(self) -> None:
        """Run further ahead if the trainers' next batch is late, and less far once they have long had two ready."""
        ready = sum(1 for _ in takewhile(lambda group: group.outcome, self.live.values())) // self.batch_size
        self.steps_with_slack = self.steps_with_slack + 1 if ready >= 2 else 0
        if ready == 0:
            self.lead = min(self.lead + 1, self.config.max_staleness)
        elif self.steps_with_slack >= STEPS_BEFORE_LESS_LEAD:
            self.steps_with_slack = 0
            self.lead = max(self.lead - 1, 1)

    def abandoned(self) -> None:
        """The trainers gave up their batch after `stop`."""
        self.training = False

    def stop(self) -> None:
        """Start nothing more, and send Stop as soon as the trainers are free."""
        self.stopping = True

    def finish(self) -> None:
        """Take no further batch, and end as after the last step."""
        self.last_step = self.taken

    def skip_evaluation(self) -> None:
        """A resumed run may have evaluated its first version already."""
        self.evaluated = self.version

    def decide(self) -> list[tuple[int, Command]]:
        """Commands to send, each with its engine's first rank."""
        if not self.stopping:
            self.admit()
            if not self.training and self.exhausted:
                self.evaluate()
            if not self.training and not self.open_evaluation and not self.exhausted and self.batch_is_ready:
                self.take_batch()
            self.serve()
        finished = self.exhausted and not self.open_evaluation and not self.stopping
        if not self.training and not self.stopped and (finished or self.stopping):
            self.stopping = self.stopped = True
            self.outbox += [(rank, Stop(finished)) for rank in self.engines]
        return self.take_commands()

    def take_commands(self) -> list[tuple[int, Command]]:
        commands, self.outbox = self.outbox, []
        return commands

    @property
    def exhausted(self) -> bool:
        """No further batch will come."""
        return self.taken >= self.last_step or (not self.live and self.next_position >= (self.end or math.inf))

    @property
    def expected_last_step(self) -> int:
        """With --epochs, dropped groups use up prompts, so the learning rate's decay must end sooner."""
        if self.end is None or not self.cursor:
            return self.last_step
        return min(self.last_step, self.taken if self.exhausted else math.ceil(self.taken * self.end / self.cursor))

    @property
    def settled(self) -> bool:
        """This version's evaluation is over, or it is certain that it gets none."""
        if self.starting:
            return False
        accepted = any(group.outcome for group in self.live.values())
        more_to_train = self.training or (not self.exhausted and (self.end is None or accepted))
        return not self.open_evaluation and (more_to_train or self.evaluated == self.version)

    @property
    def first_unscored(self) -> int:
        """The position in the stream before which every group is scored."""
        return next((position for position, group in self.live.items() if not group.outcome), self.next_position)

    @property
    def next_batch(self) -> list[Group]:
        # The oldest, not the first to finish: that is what bounds their staleness.
        return list(islice(self.live.values(), self.batch_size))

    @property
    def batch_is_ready(self) -> bool:
        return bool(self.live) and all(group.outcome for group in self.next_batch)

    def admit(self) -> None:
        """A group starts only if the batch that it will fall into is at most `lead` steps ahead."""
        config = self.config
        batches = min(self.version + self.lead + 1, self.last_step) - self.taken
        sampling = config.temperature, config.top_p, config.training_top_k
        decoding = Decoding(config.max_new_tokens, *sampling, for_training=True, thinking_budget=config.thinking_budget)
        while len(self.live) < batches * self.batch_size and self.next_position < (self.end or math.inf):
            position = self.next_position
            ids = range(position * config.group_size, (position + 1) * config.group_size)
            if prompt := self.prompt_at(position):
                self.live[position] = self.open_group(position, prompt, ids, decoding)
            self.next_position += 1

    def evaluate(self) -> None:
        """No batch is taken while this is open, so the weights stand still."""
        if self.evaluated == self.version:
            return
        config = self.config
        count = self.config.eval_samples
        self.evaluated = self.version
        self.open_evaluation = len(self.evaluation)
        length = config.eval_max_new_tokens or config.max_new_tokens
        for_replay = not self.plan.trainers  # as rollout.py's samples may be
        sampling = config.eval_temperature, config.eval_top_p, config.eval_top_k
        decoding = Decoding(length, *sampling, for_training=for_replay, thinking_budget=config.thinking_budget)
        for index, prompt in enumerate(self.evaluation):
            self.open_group(None, prompt, range(-(index + 1) * count, -index * count), decoding)

    def open_group(self, position: int | None, prompt: Prompt, ids: range, decoding: Decoding) -> Group:
        group = Group(position, prompt, {id: Sample(id, prompt.tokens, decoding) for id in ids})
        self.unscored |= dict.fromkeys(ids, group)
        if prompt.source in self.episodic:
            self.episodes |= dict.fromkeys(ids)
            self.to_play.append(group)
        else:
            self.request(list(group.samples.values()))
        return group

    def take_batch(self) -> None:
        self.groups = self.next_batch
        for position in list(islice(self.live, len(self.groups))):
            del self.live[position]
            self.cursor = position + 1
        self.taken += 1
        self.training = True
        self.batch = Batch(self.taken, self.expected_last_step, [list(group.samples.values()) for group in self.groups])
        for engine in self.engines.values():
            if engine.lender:
                engine.awake = False
                self.outbox.append((engine.rank, Train()))

    def serve(self) -> None:
        """Hand waiting work to the engines, the least busy first."""
        if not self.waiting:
            return
        if self.config.lend and not self.training:
            for engine in self.engines.values():
                if engine.lender and not engine.awake:
                    engine.awake = True
                    self.outbox.append((engine.rank, Wake()))
        engines = [engine for engine in self.engines.values() if engine.awake]
        outstanding = self.waiting + sum(len(engine.held) for engine in engines)
        # No share is kept for lenders that train, or the oldest answers would stand still until they are back.
        share = min(outstanding / max(len(engines), 1), self.plan.engine_max_samples)
        given: dict[int, list[Sample]] = {}
        while self.queue and engines:
            samples = self.queue[0][-1]
            preferred = self.engine_with_prefix(samples[0])
            engine = preferred or min(engines, key=lambda engine: len(engine.held))
            if not preferred and not self.has_room(engine, samples, share):
                engines.remove(engine)
                continue
            heapq.heappop(self.queue)
            self.waiting -= len(samples)
            self.give(engine, samples)
            given.setdefault(engine.rank, []).extend(samples)
        self.outbox += [(rank, Generate(samples)) for rank, samples in given.items()]

    def engine_with_prefix(self, sample: Sample) -> EngineState | None:
        """An episode's turn goes where its last one was drawn, or where its group began, if there is room."""
        if sample.episode is None or (rank := self.episodes.get(sample.episode)) is None:
            return None
        engine = self.engines[rank]
        return engine if engine.awake and self.has_room(engine, [sample], self.plan.engine_max_samples) else None

    def has_room(self, engine: EngineState, samples: list[Sample], most_samples: float) -> bool:
        fits = engine.load + sum(map(self.kv_cost, samples)) <= KV_FILL * engine.kv_tokens
        return not engine.held or (fits and len(engine.held) < most_samples)

    def give(self, engine: EngineState, samples: list[Sample]) -> None:
        for sample in samples:
            engine.held[sample.id] = self.kv_cost(sample)
            engine.load += engine.held[sample.id]
            if not len(sample.response_tokens):
                sample.version = self.version
            if sample.episode in self.episodes:
                for id in self.unscored[sample.episode].samples:
                    has_no_engine_yet = id in self.episodes and self.episodes[id] is None
                    if id == sample.episode or has_no_engine_yet:
                        self.episodes[id] = engine.rank

    def kv_cost(self, sample: Sample) -> int:
        """Running samples are half-way on average."""
        return int(self.plan.cached(max(len(sample), len(sample.prompt_tokens) + self.mean_length / 2)))
