"""Calls a reward function in our convention, TRL's or verl's, and adds up what the functions return."""

import asyncio
import inspect
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Protocol

import numpy as np

from nanogrpo.data.cells import question_of, unpacked
from nanogrpo.data.chat import opened_thinking
from nanogrpo.data.readers import fold
from nanogrpo.environment.functions import explain
from nanogrpo.environment.reward_specs import OURS, TRL, VERL, Reward
from nanogrpo.rewards import BUILT_IN, CORRECTNESS
from nanogrpo.sample import Prompt, Score, TokenIds, Transcript

TOOK_TEXT_FOR_MESSAGES = re.compile(r"string indices|'str' object")  # as Python words those errors


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that mean something here."""

    global_step: int = 0  # steps trained when the group is scored
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True)
class Attempt:
    """A response to score."""

    prompt: Prompt
    response: str
    response_tokens: TokenIds  # those that the model drew
    finished: bool
    max_new_tokens: int
    trainer_state: TrainerState = TrainerState()
    prefill: str = ""
    transcript: Transcript | None = None

    @property
    def whole_response(self) -> str:
        """With what the prompt has of it: the opening of its thinking, and --prefill."""
        return opened_thinking(self.prompt.text.removesuffix(self.prefill)) + self.prefill + self.response

    @property
    def last_turn(self) -> str:
        return self.transcript.last_turn if self.transcript else self.whole_response


@dataclass
class Part:
    """What one function made of one response. With neither a value nor an error, it does not apply."""

    value: float | None = None
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)


class Call:
    """One function at work on one response or, if it is TRL's kind, on a whole group."""

    def __init__(self, reward: Reward, attempts: list[Attempt]) -> None:
        self.reward = reward
        self.attempts = attempts
        self.process = os.getpid()
        self.errors: list[str] = []
        self.clock: asyncio.Timeout | None = None  # while it is awaited
        self.on_text_rows = reward.convention is TRL and isinstance(attempts[0].prompt.row.get("prompt", ""), str)
        self.form = next(iter(reward.has_taken), None) or _annotated_form(reward)
        self.begin()

    def begin(self) -> None:
        self.parts = [Part() for _ in self.attempts]
        self.result: Any = None
        self.failed = False
        try:
            self.result = self.reward.function(**self.arguments())
        except (Exception, SystemExit) as error:
            self.fail(error)
        self.end_forked_child()

    async def finish(self, seconds: float | None) -> None:
        while inspect.isawaitable(self.result):
            try:
                async with asyncio.timeout(seconds) as clock:
                    self.clock = clock
                    self.result = await self.result
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                self.fail(error)
                if clock.expired():
                    self.parts = [Part(error=timed_out(seconds or 0, len(self.parts))) for _ in self.parts]
            self.clock = None
            self.end_forked_child()

    def allow(self, seconds: float) -> None:
        """For time in which another function kept it from going on."""
        if self.clock and not self.clock.expired() and (deadline := self.clock.when()):
            self.clock.reschedule(deadline + seconds)

    def end_forked_child(self) -> None:
        """A child that the function forked, and that came back here, would go on as a second worker."""
        if os.getpid() != self.process:
            os._exit(1)

    def fail(self, error: BaseException) -> None:
        self.end_forked_child()
        self.errors.append(explain(error))
        wrong_form = self.form == "messages" or TOOK_TEXT_FOR_MESSAGES.search(str(error))
        if self.on_text_rows and wrong_form and not self.reward.has_taken and len(self.errors) == 1:
            self.form = "text" if self.form == "messages" else "messages"
            return self.begin()
        self.result = None
        self.failed = True
        said = f", and given {self.form}, ".join(self.errors)
        self.parts = [Part(error=f"{self.reward.name} raised {said}") for _ in self.attempts]

    def read_result(self) -> list[Part]:
        if self.failed:
            return self.parts
        is_trl = self.reward.convention is TRL
        try:
            values = list(self.result) if is_trl and hasattr(self.result, "__len__") else [self.result]
            if is_trl and (len(values) != len(self.parts) or values[0] is self.result):
                raise TypeError(f"expected a list with a reward for each completion, got {self.result!r:.80}")
            for part, value in zip(self.parts, values):
                self.read_value(part, value)
        except Exception as error:
            return [Part(error=f"{self.reward.name} raised {explain(error)}") for _ in self.attempts]
        if self.on_text_rows and any(part.value is not None for part in self.parts):
            self.reward.has_taken.add(self.form)
        return self.parts

    def read_value(self, part: Part, value: Any) -> None:
        if isinstance(value, dict) and "score" in value:
            for key in value.keys() - {"score"}:
                _log(part, key, value[key])
            value = value["score"]
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        if self.reward.convention is TRL and (value is None or (is_number and math.isnan(value))):
            return
        if is_number and math.isfinite(value):
            part.value = float(value)
        else:
            advice = ". If it is a factory, put () after its name" if callable(value) else ""
            part.error = f"{self.reward.name} returned {value!r:.80}, which is not a finite number{advice}"

    def arguments(self) -> dict[str, Any]:
        reward = self.reward
        if reward.convention is TRL:
            given = self.trl_arguments()
        elif reward.convention is VERL:
            given = _verl_arguments(reward, self.attempts[0])
        else:
            given = _row(reward, self.attempts[0].prompt) | _our_arguments(self.attempts[0])
        if reward.function in BUILT_IN.values():  # a tool's output must not earn a score
            given["response"] = given["last_turn"]
        wanted = {name: value for name, value in given.items() if reward.takes_any or name in reward.parameters}
        return wanted | reward.options

    def trl_arguments(self) -> dict[str, Any]:
        prompt = self.attempts[0].prompt
        row = _row(self.reward, prompt)
        row["answer"] = next((value for name, value in prompt.row.items() if fold(name) == "answer"), prompt.answer)
        row["prompts"] = prompt.row.get("prompt", prompt.text)
        if self.on_text_rows and self.form == "messages":
            row["prompts"] = [{"role": "user", "content": row["prompts"]}]
        examples = []
        for attempt in self.attempts:
            ours = _our_arguments(attempt)
            text = attempt.whole_response
            messages = attempt.transcript.messages if attempt.transcript else [{"role": "assistant", "content": text}]
            completion = text if isinstance(row["prompts"], str) else messages
            example = {name: ours[name] for name in OURS.intersection(self.reward.parameters)} | row
            examples.append(example | {"completions": completion, "completion_ids": attempt.response_tokens.tolist()})
        batch: dict[str, Any] = {name: [example[name] for example in examples] for name in examples[0]}
        hooks = {"log_metric": self.log_metric, "log_extra": self.log_extra}
        return batch | hooks | {"trainer_state": self.attempts[-1].trainer_state}

    def log_metric(self, name: str, value: float) -> None:
        for part in self.parts:
            _log(part, name, value.item() if hasattr(value, "item") else value)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for part, value in zip(self.parts, values):
            part.extra[str(column)] = _storable(value)


def _annotated_form(reward: Reward) -> str:
    """A function that catches its own errors would score text 0, so its annotation is heeded."""
    parameter = inspect.signature(reward.function).parameters.get("completions") if reward.convention is TRL else None
    annotation = str(parameter.annotation).lower() if parameter else ""
    return "messages" if "dict" in annotation and "|" not in annotation and "union" not in annotation else "text"


def _row(reward: Reward, prompt: Prompt) -> dict[str, Any]:
    """A column that this row lacks is None, and a header's letter case does not matter."""
    row = {name: value for name, value in prompt.row.items() if name != "prompt"}
    folded = {fold(name): value for name, value in row.items()}
    row |= {name: folded.get(fold(name)) for name in reward.columns_needed - row.keys()}
    return row | {name: folded[name] for name in reward.parameters if name in folded and name not in row}


def _our_arguments(attempt: Attempt) -> dict[str, Any]:
    return {
        "response": attempt.whole_response,
        "last_turn": attempt.last_turn,
        "prompt": question_of(attempt.prompt.row.get("prompt", attempt.prompt.text)),
        "answer": attempt.prompt.answer,
        "response_tokens": attempt.response_tokens,
        "finished": attempt.finished,
        "max_new_tokens": attempt.max_new_tokens,
    }


def _verl_arguments(reward: Reward, attempt: Attempt) -> dict[str, Any]:
    prompt = attempt.prompt
    row = _row(reward, prompt)
    model = unpacked(row.get("reward_model"))
    extra_info = unpacked(row.get("extra_info")) or {}
    if isinstance(extra_info, dict):  # verl counts the prompt as a turn
        answers = sum(turn["role"] == "assistant" for turn in attempt.transcript.messages) if attempt.transcript else 1
        extra_info = extra_info | {"num_turns": 2 * answers, "rollout_reward_scores": {}}
    return {name: value for name, value in (row | _our_arguments(attempt)).items() if name in reward.parameters} | {
        "data_source": row.get("data_source", prompt.source),
        "solution_str": attempt.whole_response,
        "ground_truth": model.get("ground_truth", prompt.answer) if isinstance(model, dict) else prompt.answer,
        "extra_info": extra_info,
    }


def _log(part: Part, name: Any, value: Any) -> None:
    if isinstance(value, Real | np.bool_) and math.isfinite(value):
        part.metrics[str(name)] = float(value)
    else:
        part.extra[str(name)] = _storable(value)


def _storable(value: Any) -> Any:
    is_plain = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
    return value if is_plain else str(value)[:2000]


def timed_out(seconds: float, responses: int) -> str:
    each = " for each response" if responses > 1 else ""
    return f"scoring took longer than --reward-timeout {seconds / responses:g}{each}"


class Weighted(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...


def add_up(rewards: Sequence[Weighted], parts: dict[str, Part]) -> Score:
    """The weighted sum of the functions that apply. If one fails, so does the sum: a part is never guessed."""
    values = {name: part.value for name, part in parts.items() if part.value is not None}
    total = sum(reward.weight * values.get(reward.name, 0.0) for reward in rewards)
    error = next(filter(None, (parts[reward.name].error for reward in rewards)), None)
    if not error and not values:
        error = "every reward function returned None, so none applies to this prompt"
    if not error and not math.isfinite(total):
        error = "the weighted rewards overflow"
    judge = correctness_of([reward.name for reward in rewards])
    return Score(
        reward=None if error else total,
        parts={reward.name: values[reward.name] for reward in rewards if reward.name in values},
        error=error,
        correctness=values.get(judge, 0.0) if judge and not error else None,
        metrics={f"{name}/{key}": value for name, part in parts.items() for key, value in part.metrics.items()},
        extra={f"{name}/{key}": value for name, part in parts.items() for key, value in part.extra.items()},
    )


def correctness_of(names: list[str]) -> str | None:
    """Of several functions, the one that says whether a response is right."""

    def rank(name: str) -> tuple[bool, bool, bool]:
        sounds_like_style = re.search(r"(?<![a-z])(format|tags?\b|xml|len\b|length|overlong|penal|repet)", words(name))
        return name not in CORRECTNESS, bool(sounds_like_style), not re.search("accura|correct", words(name))

    def words(name: str) -> str:
        return name.lower().replace("_", " ")

    return min(names, key=rank) if len(names) > 1 else None


def score(rewards: list[Reward], attempt: Attempt, runner: asyncio.Runner) -> Score:
    """Score one response in this process, as a group of its own."""
    calls = [Call(reward, [attempt]) for reward in rewards]
    for call in calls:
        runner.run(call.finish(None))
    return add_up(rewards, {call.reward.name: call.read_result()[0] for call in calls})
