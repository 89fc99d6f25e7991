"""The real scheduler and planner, driven by events whose times come from the planner's costs. See simulate.py."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from nanogrpo.config import Config
from nanogrpo.planning import timing
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.queues import Generate, Load, Progress, Train, Wake
from nanogrpo.sample import Prompt, Sample, Score
from nanogrpo.scheduler import Scheduler
from testbed.shapes import architecture

REWARD_SECONDS = 0.1
WARM_UP_STEPS = 6  # left out, while the pipeline fills
ZEROS = np.zeros(2**16, np.int32)


@dataclass(frozen=True)
class Job:
    recipe: str | None  # None is the README's job
    gpus: int
    gpu: str
    mean: int  # of the answers' log-normal lengths, before the limit cuts them
    sigma: float
    flat: float = 0.4  # of whole groups
    prompts_share: float = 0.5  # of the variance of a length's logarithm
    fails_by_length: bool = False  # an answer is right unless it is truncated


def countdown(gpu: str) -> Job:
    """The README's job, with the lengths and the share of flat groups that recipes.py expects of it."""
    return Job(None, 8, gpu, mean=2760, sigma=1.3, flat=0.65, prompts_share=0.75, fails_by_length=True)


@dataclass(frozen=True)
class Result:
    speed: float  # response tokens trained for each second and GPU
    step_seconds: float
    idle_share: float
    mean_length: float


def pass_rate_shape(size: int, flat: float) -> float:
    """Prompts' pass rates follow Beta(a, a). This is the a that leaves that share of groups flat."""
    shapes = np.geomspace(1e-3, 1e3, 10_000)[:, None]
    flat_shares = 2 * ((shapes + np.arange(size)) / (2 * shapes + np.arange(size))).prod(1)
    return shapes[np.argmax(flat_shares <= flat), 0]


class Engine:
    def __init__(self, kv_tokens: int) -> None:
        self.kv_tokens = kv_tokens
        self.busy = False
        self.inbox: deque[Any] = deque()
        self.clear()

    def clear(self) -> None:
        self.samples: list[Sample] = []
        self.state = np.zeros((0, 3), int)  # context, tokens still to draw, whether its KV is cached


class Simulation:
    def __init__(self, job: Job, config: Config, full_cache: bool = False) -> None:
        """`full_cache` gives lenders all of a GPU, as if the trainer's state moved to the host at no cost."""
        model = architecture(config.model)
        hardware = named_hardware(job.gpu, job.gpus)
        self.config = config
        self.plan = make_plan(config, model, hardware)
        if full_cache:
            alone = make_plan(config, model, hardware, training=False)
            self.plan = replace(self.plan, lender_kv_tokens=alone.rollout_kv_tokens)
        self.costs = timing.Costs(config, model, hardware, self.plan)
        self.steps = WARM_UP_STEPS + max(12, 10_000 // (config.prompts_per_step * config.group_size))
        self.decode_steps_at_once = max(64, job.mean // 32)

        random = np.random.default_rng(0)
        shape = (
            round(2.4 / (1 - job.flat)) * (self.steps + config.max_staleness + 2) * config.prompts_per_step,
            config.group_size,
        )
        noise = job.prompts_share**0.5 * random.normal(size=(shape[0], 1))
        noise = noise + (1 - job.prompts_share) ** 0.5 * random.normal(size=shape)
        lengths = np.exp(job.sigma * noise.ravel() - job.sigma**2 / 2) * job.mean
        self.lengths = lengths.astype(int).clip(1, config.max_new_tokens)
        spread = pass_rate_shape(config.group_size, job.flat)
        self.rewards = (random.random(shape) < random.beta(spread, spread, (shape[0], 1))).ravel().tolist()
        if job.fails_by_length:
            self.rewards = (self.lengths < config.max_new_tokens).tolist()

        prompt = Prompt("", ZEROS[: timing.PROMPT_TOKENS], "", None, "simulated")
        self.scheduler = Scheduler(config, self.plan, lambda _: prompt, last_step=10**9)
        self.engines = {rank: Engine(state.kv_tokens) for rank, state in self.scheduler.engines.items()}
        self.events: list[tuple[float, int, Callable[[], Any]]] = []
        self.order = count()
        self.now = 0.0
        self.busy_seconds = 0.0
        self.tokens = 0
        self.arrived: list[int] = []
        self.marks: list[np.ndarray] = []  # after each step: time, busy engine-seconds, tokens trained

    def after(self, seconds: float, event: Callable[[], Any]) -> None:
        heapq.heappush(self.events, (self.now + seconds, next(self.order), event))

    def occupy(self, rank: int, seconds: float, then: Callable[[], Any] = lambda: None) -> None:
        def free() -> None:
            self.engines[rank].busy = False
            then()

        self.engines[rank].busy = True
        self.after(seconds, free)

    def run(self) -> Result:
        self.trained(0)
        while len(self.marks) <= self.steps:
            for rank, command in self.scheduler.decide():
                self.engines[rank].inbox.append(command)
            for rank, engine in self.engines.items():
                while not engine.busy and (engine.inbox or engine.samples):
                    self.obey(rank, engine.inbox.popleft()) if engine.inbox else self.decode(rank)
            then, _, event = heapq.heappop(self.events)
            self.busy_seconds += (then - self.now) * sum(engine.busy for engine in self.engines.values())
            self.now = then
            event()
        # Steps come in bursts, so a line is fitted to their times.
        marks = np.array(self.marks[WARM_UP_STEPS:])
        seconds, busy, tokens = np.polyfit(np.arange(len(marks)), marks, 1)[0]
        idle_share = 1 - busy / seconds / len(self.engines)
        return Result(tokens / seconds / self.plan.gpus, seconds, idle_share, self.lengths.mean())

    def obey(self, rank: int, command: Any) -> None:
        engine = self.engines[rank]
        match command:
            case Generate(samples):
                engine.samples += samples
                state = [(len(sample), self.lengths[sample.id] - len(sample.response_tokens), 0) for sample in samples]
                engine.state = np.concatenate([engine.state, state])
            case Load():
                self.occupy(rank, self.costs.sync)
            case Wake():
                self.occupy(rank, self.costs.sync + timing.WAKE_SECONDS)
            case Train():
                held = [self.grown(sample, context) for sample, context in zip(engine.samples, engine.state[:, 0])]
                self.scheduler.progress(rank, Progress(partial_rollouts=held))
                engine.clear()
                self.arrived.append(rank)
                if len(self.arrived) * self.plan.engine_tp == self.plan.trainers:
                    self.train()

    def grown(self, sample: Sample, context: int) -> Sample:
        sample.response_tokens = ZEROS[: context - timing.PROMPT_TOKENS]
        return sample

    def train(self) -> None:
        batch = self.scheduler.batch
        groups = [group for group in batch.groups if len({sample.reward for sample in group}) > 1]
        lengths = np.array([len(sample.response_tokens) for group in groups for sample in group])
        seconds = self.costs.training(timing.PROMPT_TOKENS, lengths)
        seconds += self.costs.sync * bool(self.plan.rollout_gpus) + timing.SLEEP_SECONDS * self.config.lend
        for rank in self.arrived:
            self.occupy(rank, seconds)
        self.arrived = []
        self.after(seconds, lambda: self.trained(lengths.sum()))

    def trained(self, tokens: int) -> None:
        self.tokens += tokens
        self.marks.append(np.array([self.now, self.busy_seconds, self.tokens]))
        self.scheduler.trained()

    def decode(self, rank: int) -> None:
        engine = self.engines[rank]
        context, left, cached = engine.state.T
        fits = context.cumsum() <= engine.kv_tokens  # as in vLLM, the newest fall back, and are computed again later
        fits[self.plan.engine_max_samples :] = False
        drawn = np.minimum(left, self.decode_steps_at_once) * fits
        missing = context[fits & (cached == 0)]
        sharers = np.where(missing == timing.PROMPT_TOKENS, self.config.group_size, 1)
        seconds = (self.costs.prefill(missing) / sharers).sum() if len(missing) else 0
        longest = drawn.max()
        samples = drawn.sum() / longest
        step = self.costs.decode_step(samples, ((context + drawn / 2) * drawn).sum() / longest)
        engine.state = np.stack([context + drawn, left - drawn, fits], axis=1)
        self.occupy(rank, seconds + step * longest, lambda: self.report(rank))

    def report(self, rank: int) -> None:
        engine = self.engines[rank]
        going = engine.state[:, 1] > 0
        contexts = engine.state[:, 0].tolist()
        finished = [self.grown(engine.samples[index], contexts[index]) for index in np.flatnonzero(~going)]
        for sample in finished:
            sample.finished = True
        engine.samples = [sample for sample in engine.samples if not sample.finished]
        engine.state = engine.state[going]
        lengths = dict(zip((sample.id for sample in engine.samples), engine.state[:, 0].tolist()))
        self.scheduler.progress(rank, Progress(finished, contexts=lengths))

        def score() -> None:
            for sample in finished:
                self.scheduler.scored(sample.id, Score(float(self.rewards[sample.id])))

        if finished:
            self.after(REWARD_SECONDS, score)
