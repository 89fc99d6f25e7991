"""A rank's life between training steps: it follows the coordinator's commands, and steps its engine."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from nanogrpo.families import Weights
from nanogrpo.layout import Ranks, share
from nanogrpo.policy.thinking import ThinkingMeter, ThinkingTokens
from nanogrpo.queues import Check, Checked, Command, Generate, Load, Progress, QueueClient, Stop, Train, Wake
from nanogrpo.sample import ReplicaBatch, Sample


class Output(NamedTuple):
    request: int
    tokens: Sequence[int]  # new since the request's last output
    logprobs: Sequence[float]
    done: bool
    per_token: dict[str, NDArray] | None = None  # further named arrays, each with a row for every new token


class Engine(Protocol):
    """What the sampler asks of vLLM (vllm_engine.py), or of transformers where there is no vLLM."""

    def submit(self, request: int, sample: Sample, seed: int) -> None:
        """Continue the sample from the tokens that it has."""

    def extend(self, old: int, request: int, sample: Sample, seed: int) -> None:
        """Like `submit`, for a running request's sample with tokens added. It takes over that request's cache."""

    def step(self) -> list[Output]:
        """One decode step. An engine may answer a step late, also for requests that it has since dropped."""

    def abort(self, request: int) -> None:
        """Drop a request, if it has not ended."""

    def load(self, weights: Weights) -> None:
        """Take new weights, waking first if asleep. Running requests go on with the KV cache that they have."""

    def sleep(self) -> None:
        """Drop every request, and give up the memory of weights and KV cache."""

    def close(self) -> None:
        """Free what would outlive the job, for a process that goes on to another."""


SPARE_TOKENS = 4  # a character has up to four bytes, and the tokens looked at may begin inside one


class StopStrings:
    """--stop: a turn ends with the token that completes one of these strings, whatever engine samples it."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self.strings = strings
        self.decode = partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        self.reach = max(len(string.encode()) for string in strings) + SPARE_TOKENS  # a token has at least one byte
        self.may_complete = cache(self._may_complete)

    def _may_complete(self, token: int) -> bool:
        """Few may, so most steps decode no text. Alone, a token can lose its space or be half a letter."""
        text = self.decode([token])
        return "\ufffd" in text or any(string[-1] in text or string[-1] == " " for string in self.strings)

    def end(self, sample: Sample, tokens: list[int], new: int) -> int | None:
        """`tokens` follow the sample's. If one of the last `new` completes a string, how many are left up to it."""
        for length in range(len(tokens) - new + 1, len(tokens) + 1):
            if self.may_complete(tokens[length - 1]):
                earlier = sample.response_tokens[-self.reach :].tolist()
                text = self.decode((earlier + tokens[max(0, length - self.reach) : length])[-self.reach :])
                if any(string in text for string in self.strings):
                    return length
        return None


@dataclass
class Running:
    sample: Sample  # as it was submitted
    thinking: ThinkingMeter | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    per_token: dict[str, list[NDArray]] = field(default_factory=dict)  # the rows of each step


class Sampler:
    def __init__(
        self,
        engine: Engine | None,
        weights: Callable[[], Weights],
        link: QueueClient,
        ranks: Ranks,
        seed: int,
        eos_ids: list[int],
        stops: StopStrings | None,
        trainers_logprobs: Callable[[list[Sample]], NDArray] | None = None,
        thinking: ThinkingTokens | None = None,
    ) -> None:
        self.thinking = thinking
        self.engine = engine
        self.weights = weights
        self.link = link
        self.ranks = ranks
        self.seed = seed
        self.eos_ids = eos_ids
        self.stops = stops
        self.trainers_logprobs = trainers_logprobs
        self.leads = ranks.engine_host.rank() == 0
        self.commands: deque[Command] = deque()
        self.running: dict[int, Running] = {}
        self.request_ids = count()  # never reused, so that a late output cannot reach a sample's next attempt
        self.progress = Progress()
        self.reported_at = time.monotonic()
        self.awake = False
        self.finished = False  # the run reached its end, and was not interrupted

    def generate_until_batch(self) -> ReplicaBatch | None:
        """Returns None when the run stops. No batch ever comes to a rollout rank."""
        while True:
            if not self.commands:
                self.commands.extend(self.receive())
            match self.commands.popleft() if self.commands else None:
                case None:
                    self.decode()
                case Generate(samples):
                    self.submit(samples)
                case Load() | Wake() as command:
                    assert self.engine
                    self.link.enter("waking" if isinstance(command, Wake) else "syncing")
                    self.engine.load(self.weights())
                    self.awake = True
                case Train():
                    self.return_partial_rollouts()
                    self.link.enter("training")
                    return self.link.receive_batch()
                case Check(samples):
                    assert self.trainers_logprobs
                    self.return_partial_rollouts()
                    self.link.enter("checking")
                    checked = Checked(self.trainers_logprobs(samples))
                    if self.ranks.rank == 0:
                        self.link.send(checked)
                case Stop(finished):
                    self.finished = finished
                    self.return_partial_rollouts()
                    return None

    def receive(self) -> list[Command]:
        """An engine's ranks must act at the same decode step, so the first one listens for all."""
        if not self.running:
            self.link.enter("waiting")
        commands = self.link.receive(wait=not self.running) if self.leads else []
        if self.ranks.engine_host.size() > 1:
            any_commands = torch.tensor(len(commands))
            dist.broadcast(any_commands, group=self.ranks.engine_host, group_src=0)
            commands = share(commands, self.ranks.engine_host) if any_commands else []
        return commands

    def submit(self, samples: list[Sample]) -> None:
        assert self.engine
        self.link.enter("generating")
        for sample in samples:
            self.start(sample, self.engine.submit)

    def start(self, sample: Sample, submit: Callable[..., None]) -> None:
        # The same on each of the engine's ranks, and fresh for a sample that is continued.
        seeds = np.random.SeedSequence((self.seed, sample.id % 2**64, len(sample.response_tokens)))
        request = next(self.request_ids)
        submit(request, sample, seed=int(seeds.generate_state(1, np.uint64)[0] >> 1))
        meter = self.thinking.meter(sample) if self.thinking and sample.decoding.thinking_budget else None
        self.running[request] = Running(sample, meter)

    def decode(self) -> None:
        assert self.engine
        self.link.enter("generating")
        outputs = self.engine.step()
        for request, tokens, logprobs, done, per_token in outputs:
            if running := self.running.get(request):
                running.tokens += tokens
                running.logprobs += logprobs
                for name, rows in per_token.items() if per_token else ():
                    running.per_token.setdefault(name, []).append(rows)
                self.progress.tokens += len(tokens)
                if self.stops and (end := self.stops.end(running.sample, running.tokens, new=len(tokens))):
                    del running.tokens[end:], running.logprobs[end:]
                    self.engine.abort(request)
                    self.progress.finished.append(replace(self.collect(request), finished=True))
                elif done:
                    self.progress.finished.append(self.collect(request))
                elif running.thinking and running.thinking.is_spent_after(list(tokens)):
                    self.close_thinking(request)
        self.progress.decode_steps += bool(outputs)
        if time.monotonic() - self.reported_at > 1:
            self.reported_at = time.monotonic()
            self.progress.contexts = {r.sample.id: len(r.sample) + len(r.tokens) for r in self.running.values()}
        if self.progress.finished or self.progress.contexts is not None:
            self.report()

    def close_thinking(self, request: int) -> None:
        assert self.engine and self.thinking
        running = self.running[request]
        if running.sample.tokens_left - len(running.tokens) > len(self.thinking.closing):
            self.start(self.thinking.closed(self.collect(request)), partial(self.engine.extend, request))

    def return_partial_rollouts(self) -> None:
        """Return unfinished samples with the tokens that they have, and free the GPU for training."""
        if self.engine and self.awake and self.ranks.trains:
            self.link.enter("sleeping")
            self.progress.partial_rollouts = [self.collect(request) for request in list(self.running)]
            self.report()
            self.engine.sleep()
            self.awake = False

    def collect(self, request: int) -> Sample:
        running = self.running.pop(request)
        per_token = dict(running.sample.per_token)
        for name, rows in running.per_token.items():
            new = np.concatenate(rows)[: len(running.tokens)]  # a stop string may have cut the tokens short
            per_token[name] = np.concatenate([per_token.get(name, new[:0]), new])
        return replace(
            running.sample,
            response_tokens=np.append(running.sample.response_tokens, np.array(running.tokens, np.int32)),
            logprobs=np.append(running.sample.logprobs, np.array(running.logprobs, np.float32)),
            per_token=per_token,
            finished=bool(running.tokens) and running.tokens[-1] in self.eos_ids,
        )

    def report(self) -> None:
        if self.leads:
            self.link.send(self.progress)
        self.progress = Progress()
