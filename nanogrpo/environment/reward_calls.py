"""In a worker: calls a reward function in our convention, TRL's or verl's, and reads what it returns."""

import inspect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanogrpo.data.cells import question_of, unpacked
from nanogrpo.data.chat import opened_thinking
from nanogrpo.data.readers import fold
from nanogrpo.environment.functions import explain
from nanogrpo.environment.reward_specs import OURS, TRL, VERL, Reward
from nanogrpo.environment.secrets import redact
from nanogrpo.environment.worker import UserCall, outcomes
from nanogrpo.rewards import BUILT_IN
from nanogrpo.sample import Prompt, TokenIds, Transcript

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
    tokens: TokenIds  # of the response, with tools' results
    loss_mask: NDArray[np.bool_]  # which of them the model drew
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


def call_rewards(names: list[str], attempts: list[Attempt], rewards: dict[str, list[Reward]]) -> Any:
    """Gives, for each of these functions, a Part for each attempt."""
    chosen = [reward for reward in rewards[attempts[0].prompt.source] if reward.name in names]
    return outcomes([RewardCall(reward, attempts) for reward in chosen])


class RewardCall(UserCall):
    """One function at work on one response or, if it is TRL's kind, on a whole group."""

    def __init__(self, reward: Reward, attempts: list[Attempt]) -> None:
        self.reward = reward
        self.attempts = attempts
        self.errors: list[str] = []
        self.on_text_rows = reward.convention is TRL and isinstance(attempts[0].prompt.row.get("prompt", ""), str)
        self.form = next(iter(reward.has_taken), None) or _annotated_form(reward)
        super().__init__()

    def invoke(self) -> Any:
        self.parts = [Part() for _ in self.attempts]
        self.failed = False
        return self.reward.function(**self.arguments())

    def fail(self, error: BaseException) -> None:
        self.errors.append(explain(error, self.reward.secrets))
        wrong_form = self.form == "messages" or TOOK_TEXT_FOR_MESSAGES.search(str(error))
        if self.on_text_rows and wrong_form and not self.reward.has_taken and len(self.errors) == 1:
            self.form = "text" if self.form == "messages" else "messages"
            return self.begin()
        self.failed = True
        said = f", and given {self.form}, ".join(self.errors)
        self.parts = [Part(error=f"{self.reward.name} raised {said}") for _ in self.attempts]

    def outcome(self) -> list[Part]:
        if self.failed:
            return self.parts
        is_trl = self.reward.convention is TRL
        try:
            values = list(self.value) if is_trl and hasattr(self.value, "__len__") else [self.value]
            if is_trl and (len(values) != len(self.parts) or values[0] is self.value):
                raise TypeError(f"expected a list with a reward for each completion, got {self.shown(self.value)}")
            for part, value in zip(self.parts, values):
                self.read_value(part, value)
        except Exception as error:
            return [
                Part(error=f"{self.reward.name} raised {explain(error, self.reward.secrets)}") for _ in self.attempts
            ]
        if self.on_text_rows and any(part.value is not None for part in self.parts):
            self.reward.has_taken.add(self.form)
        return self.parts

    def read_value(self, part: Part, value: Any) -> None:
        if isinstance(value, dict) and "score" in value:
            for key in value.keys() - {"score"}:
                self.log(part, key, value[key])
            value = value["score"]
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        if self.reward.convention is TRL and (value is None or (is_number and math.isnan(value))):
            return
        if is_number and math.isfinite(value):
            part.value = float(value)
        else:
            advice = ". If it is a factory, put () after its name" if callable(value) else ""
            part.error = f"{self.reward.name} returned {self.shown(value)}, which is not a finite number{advice}"

    def arguments(self) -> dict[str, Any]:
        reward = self.reward
        if reward.convention is TRL:
            given = self.trl_arguments()
        elif reward.convention is VERL:
            given = _verl_arguments(reward, self.attempts[0])
        else:
            given = _row(reward, self.attempts[0].prompt) | _our_arguments(self.attempts[0])
        if reward.function in BUILT_IN.values():  # a tool's output earns no score, but it does fill the answer
            given |= {"response": given["last_turn"], "response_tokens": self.attempts[0].tokens}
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
            examples.append(example | {"completions": completion, "completion_ids": ours["response_tokens"].tolist()})
        batch: dict[str, Any] = {name: [example[name] for example in examples] for name in examples[0]}
        hooks = {"log_metric": self.log_metric, "log_extra": self.log_extra}
        return batch | hooks | {"trainer_state": self.attempts[-1].trainer_state}

    def log_metric(self, name: str, value: float) -> None:
        for part in self.parts:
            self.log(part, name, value.item() if hasattr(value, "item") else value)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for part, value in zip(self.parts, values):
            part.extra[str(column)] = self.storable(value)

    def log(self, part: Part, name: Any, value: Any) -> None:
        if isinstance(value, Real | np.bool_) and math.isfinite(value):
            part.metrics[str(name)] = float(value)
        else:
            part.extra[str(name)] = self.storable(value)

    def storable(self, value: Any) -> Any:
        is_plain = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        return value if is_plain else redact(str(value), self.reward.secrets)[:2000]

    def shown(self, value: Any) -> str:
        return redact(repr(value), self.reward.secrets)[:80]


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
        "response_tokens": attempt.tokens[attempt.loss_mask],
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
