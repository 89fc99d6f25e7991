"""The scheduler's promises, checked from outside by ranks that do the commands late and in random turns."""

import random
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pytest

import tiny
from nanogrpo.config import Config
from nanogrpo.output.timeline import bottleneck
from nanogrpo.queues import Generate, Load, Progress, Stop, Train, Wake
from nanogrpo.sample import Decoding, Prompt, Sample, Score
from nanogrpo.scheduler import Scheduler


def prompt_at(position, episodes=False):
    return Prompt(
        str(position),
        np.full(1 + position % 5, position, np.int32),
        "",
        None,
        "game" if position % 3 == 2 and episodes else "set",
    )


class World:
    """Each token that an engine samples is the version of its weights, so staleness can be read off a batch."""

    def __init__(self, seed):
        self.random = r = random.Random(seed)
        engine_tp, engines = r.choice([1, 1, 2]), r.randint(1, 4)
        rollout = r.randrange(engines)
        self.plan = tiny.make_plan(
            engines * engine_tp, rollout_gpus=rollout * engine_tp, engine_tp=engine_tp,
            engine_max_samples=r.randint(2, 40), rollout_kv_tokens=r.randint(30, 600),
            lender_kv_tokens=r.randint(30, 300),
        )  # fmt: skip
        self.config = Config(
            prompts_per_step=r.randint(1, 4), group_size=r.randint(2, 4), max_new_tokens=r.randint(1, 20),
            max_staleness=r.randint(0, 4), keep_flat_groups=r.random() < 0.3, lend=not rollout or r.random() < 0.7,
            eval_every=r.choice([0, 1, 3]), eval_samples=r.randint(1, 2),
        )  # fmt: skip
        self.last_step, self.end = r.randint(1, 8), r.choice([None, r.randint(1, 30)])
        self.evaluation = [
            prompt_at(1000 + index, True) for index in range(r.randint(1, 3) if self.config.eval_every else 0)
        ]
        self.flat_share, self.fail_share = r.choice([0, 0.3, 0.7]), r.choice([0, 0.05])
        self.calling_share = r.choice([0, 0.6])
        self.trained, self.dropped, self.evaluations, self.hand_backs = [], set(), Counter(), 0

    def run(self, step=0, cursor=0, crash_after=None):
        s = self.scheduler = Scheduler(
            self.config,
            self.plan,
            partial(prompt_at, episodes=True),
            self.last_step,
            self.end,
            self.evaluation,
            step,
            cursor,
            ["game"],
        )
        self.version, self.published, self.broadcasts = step, False, {rank: deque() for rank in s.engines}
        self.inboxes, self.outboxes = ({rank: deque() for rank in s.engines} for _ in range(2))
        self.running, self.weights = {rank: [] for rank in s.engines}, dict.fromkeys(s.engines)
        self.to_score, self.drawn, self.stopped, self.training = [], Counter(), set(), {0}
        self.calling, self.episodes, self.turn_ids = [], {}, count(10**6)
        self.logged = set()  # versions whose line of metrics the coordinator may have written
        while len(self.stopped) < len(s.engines):
            for rank, command in s.decide():
                self.inboxes[rank].append(command)
            while s.to_play:
                for id, sample in s.to_play.pop().samples.items():
                    self.episodes[id] = replace(sample)
                    self.calling.append(replace(sample, episode=id))
            self.logged |= {s.version} if s.settled else set()
            for engine in s.engines.values():
                assert engine.load == sum(engine.held.values())
            moves = [(self.obey, rank) for rank, inbox in self.inboxes.items() if inbox and rank not in self.training]
            moves += [(self.decode, rank) for rank, samples in self.running.items() if samples]
            moves += [(self.deliver, rank) for rank, outbox in self.outboxes.items() if outbox]
            moves += [(self.score, 0)] * bool(self.to_score) + [(self.publish, 0)] * self.trainers_meet()
            moves += [(self.answer, 0)] * bool(self.calling)
            assert moves, "stalled"
            move, rank = self.random.choice(moves)
            move(rank)
            if move == self.deliver and not s.training and s.version == crash_after:
                return self.run(s.version, s.cursor)
        return self

    def trainers_meet(self):
        return (
            not self.published
            if self.version == self.scheduler.taken
            else len(self.training) * self.plan.engine_tp == self.plan.trainers
        )

    def publish(self, _):
        self.version += self.published
        self.published, self.training = True, set()
        for versions in self.broadcasts.values():
            versions.append(self.version)
        self.outboxes[0].append("trained")

    def obey(self, rank):
        match self.inboxes[rank].popleft():
            case Generate(samples):
                assert self.weights[rank] is not None and (self.config.lend or rank >= self.plan.trainers)
                self.running[rank] += [replace(sample) for sample in samples]
            case Load():
                self.weights[rank] = self.broadcasts[rank].popleft()
            case Wake():
                self.weights[rank] = self.version
            case Train():
                self.hand_backs += sum(len(sample.response_tokens) > 0 for sample in self.running[rank])
                self.outboxes[rank].append(Progress(partial_rollouts=self.running[rank]))
                self.running[rank], self.weights[rank] = [], None
                self.training.add(rank)
                if rank == 0:
                    self.check(self.scheduler.batch)
            case Stop(finished):
                assert finished and not self.running[rank]
                self.stopped.add(rank)

    def check(self, batch):
        assert batch.step == self.version + 1 and (len(batch.groups) == self.config.prompts_per_step or self.end)
        for group in batch.groups:
            self.trained.append(int(group[0].prompt_tokens[0]))
            assert len(group) == self.config.group_size
            assert self.config.keep_flat_groups or len({sample.reward for sample in group}) > 1
            for sample in group:
                assert self.version - self.config.max_staleness <= sample.version <= sample.response_tokens.min()
                assert len(sample.response_tokens) == len(sample.logprobs) == self.drawn[sample.id]

    def decode(self, rank):
        for sample in self.running[rank]:
            if self.random.random() < 0.7:
                sample.response_tokens = np.append(sample.response_tokens, self.weights[rank])
                sample.logprobs, sample.finished = np.append(sample.logprobs, 0), self.random.random() < 0.15
                self.drawn[sample.id if sample.episode is None else sample.episode] += 1
        finished = [sample for sample in self.running[rank] if not sample.tokens_left]
        self.running[rank] = [sample for sample in self.running[rank] if sample.tokens_left]
        self.outboxes[rank].append(
            Progress(finished, contexts={sample.id: len(sample) for sample in self.running[rank]})
        )

    def deliver(self, rank):
        while self.outboxes[rank]:
            if (report := self.outboxes[rank].popleft()) == "trained":
                return self.scheduler.trained()
            self.scheduler.progress(rank, report)
            for sample in report.finished:
                (self.to_score if sample.episode is None else self.calling).append(sample)

    def answer(self, _):
        """An episode takes its turn, and asks for another or ends. Its sample has the tokens of all turns."""
        turn = self.calling.pop(self.random.randrange(len(self.calling)))
        sample = self.episodes[turn.episode]
        sample.version = sample.version if len(sample.logprobs) else turn.version
        sample.response_tokens = np.append(sample.response_tokens, turn.response_tokens)
        sample.logprobs = np.append(sample.logprobs, turn.logprobs)
        if not len(sample.logprobs) or self.random.random() < self.calling_share:
            self.scheduler.request([Sample(next(self.turn_ids), sample.tokens, sample.decoding, episode=sample.id)])
        else:
            self.scheduler.ended(sample)
            self.to_score.append(sample)

    def score(self, _):
        sample = self.to_score.pop(self.random.randrange(len(self.to_score)))
        position = int(sample.prompt_tokens[0])
        reward = 0.5 if random.Random(position).random() < self.flat_share else self.random.random()
        group = self.scheduler.scored(sample.id, Score(None if self.random.random() < self.fail_share else reward))
        if position >= 1000:
            assert set(sample.response_tokens) == {self.version} and self.version not in self.logged
            self.evaluations[self.version] += 1
        elif group and group.outcome != "kept":
            assert len(group.rewards) < len(group.samples) or len(set(group.rewards)) == 1  # never for being slow
            self.dropped.add(position)


@pytest.mark.parametrize("block", range(4))
def test_promises_hold_and_nothing_stalls(block):
    hand_backs = 0
    for seed in range(250 * block, 250 * (block + 1)):
        crashes = seed % 3 == 0
        world = World(seed).run(crash_after=2 if crashes else None)
        config, trained, cursor = world.config, world.trained, world.scheduler.cursor
        assert trained == sorted(set(trained)), seed
        assert set(trained) | world.dropped >= set(range(cursor if world.version == world.last_step else world.end)), (
            seed
        )
        if config.eval_every and not crashes:
            due = {*range(0, world.version, config.eval_every), world.version}
            assert world.evaluations == dict.fromkeys(due, len(world.evaluation) * config.eval_samples), seed
        hand_backs += world.hand_backs
    assert hand_backs > 100


def started(plan=None, **settings):
    config = Config(**{"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 40, "eval_every": 0, **settings})
    scheduler = Scheduler(
        config, tiny.make_plan(2, rollout_gpus=1, **plan or {}), prompt_at, 10, None, [prompt_at(1000)]
    )
    scheduler.trained()
    return scheduler, {rank: command.samples for rank, command in scheduler.decide() if isinstance(command, Generate)}


def test_engines_take_even_shares_of_whole_groups_within_their_cache():
    _, given = started(max_staleness=1)
    assert [len(given[rank]) for rank in (0, 1)] == [16, 16]
    assert all(count == 4 for count in Counter(sample.id // 4 for sample in given[0]).values())
    scheduler, given = started(dict(lender_kv_tokens=130))
    assert len(given[0]) == 8 and scheduler.engines[0].load <= 0.9 * 130
    assert list(started(lend=False)[1]) == [1]


def test_an_episodes_turns_go_to_one_engine_and_between_them_the_wait_is_named():
    config = Config(prompts_per_step=4, group_size=4, max_new_tokens=40, max_staleness=0)
    scheduler = Scheduler(config, tiny.make_plan(2, rollout_gpus=1), prompt_at, 10, episodic=["set"])
    scheduler.trained()
    scheduler.decide()

    def turns(episodes):
        for episode in episodes:
            scheduler.request([Sample(100 + episode, np.zeros(3), Decoding(9), episode=episode)])
        return {rank: command.samples for rank, command in scheduler.decide() if isinstance(command, Generate)}

    given = turns(range(16))
    assert [{sample.episode // 4 for sample in given[rank]} for rank in (0, 1)] == [{0, 2}, {1, 3}]
    assert bottleneck(scheduler) != "tools"
    for rank, samples in given.items():
        scheduler.progress(rank, Progress(finished=samples))
    assert bottleneck(scheduler) == "tools" and list(turns(sample.episode for sample in given[1])) == [1]


def test_the_oldest_answers_go_on_while_their_lender_trains():
    scheduler, given = started(max_staleness=1)
    for rank, samples in given.items():
        first_batch = [replace(sample, finished=True) for sample in samples if sample.id < 16]
        scheduler.progress(rank, Progress(finished=first_batch))
    for id in range(16):
        scheduler.scored(id, Score(id))
    assert any(isinstance(command, Train) for _, command in scheduler.decide())
    scheduler.progress(0, Progress(partial_rollouts=[sample for sample in given[0] if sample.id >= 16]))
    [(rank, command)] = scheduler.decide()
    assert rank == 1 and [sample.id for sample in command.samples] == [s.id for s in given[0] if s.id >= 16]


def test_an_evaluation_goes_first_and_under_its_own_settings():
    settings = dict(eval_samples=2, eval_temperature=0.3, eval_top_p=0.9, eval_top_k=7, eval_max_new_tokens=5)
    _, given = started(eval_every=1, lend=False, temperature=0.8, top_p=0.5, top_k=3, **settings)
    evaluating, training = (5, 0.3, 0.9, 7, False, None), (40, 0.8, 0.5, 3, True, None)
    assert [tuple(vars(sample.decoding).values()) for sample in given[1][:3]] == [evaluating, evaluating, training]


@pytest.mark.parametrize(
    ("settings", "rewards", "outcome"),
    [
        ({}, [1, 0, 0, 0], "kept"),
        ({}, [1, 1, 1, 1], "flat"),
        ({"reward_clip": 2}, [5, 7, 2, 3], "flat"),
        ({"pass_rate": (0.1, 0.5)}, [1, 1, 1, 0], "out_of_band"),
        ({"keep_flat_groups": True}, [1, 1, 1, 1], "kept"),
        ({"keep_flat_groups": True}, [1, 0, None, 0], "failed"),
        ({"pass_rate": (0.3, 0.8)}, [1, 0.5, 0, 0], "out_of_band"),
        ({"pass_rate": (0.3, 0.8), "pass_reward": 0.5}, [1, 0.5, 0, 0], "kept"),
    ],
)
def test_which_groups_are_kept(settings, rewards, outcome):
    scheduler, _ = started(**settings)
    assert [scheduler.scored(id, Score(reward)) for id, reward in enumerate(rewards)][-1].outcome == outcome
