"""In a worker: calls a reward function in our convention, TRL's or verl's, and reads what it returns."""

import math
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanogrpo.data.cells import Messages, question_of, unpacked
from nanogrpo.data.readers import fold
from nanogrpo.environment.imports import explain, outgoing
from nanogrpo.environment.reward_specs import OURS, TRL, VERL, Reward
from nanogrpo.environment.worker import Result
from nanogrpo.rewards import BUILT_IN
from nanogrpo.sample import Prompt, Sample, TokenIds, Transcript, Turn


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
    response: str  # all that the model wrote, with --prefill and the opening of its thinking
    tokens: TokenIds  # that the model sampled
    length: int  # of its longest sequence's response, with replies
    finished: bool
    max_new_tokens: int
    trainer_state: TrainerState = TrainerState()
    transcript: Transcript | None = None
    live: dict[str, Any] = field(default_factory=dict)  # in an episode's own worker, its state and its environment

    @property
    def turns(self) -> list[Turn]:
        return self.transcript.turns if self.transcript else [Turn(0, len(self.tokens), self.response)]

    @property
    def messages(self) -> Messages:
        """Those that follow the prompt."""
        return self.transcript.last.messages if self.transcript else [{"role": "assistant", "content": self.response}]


def attempt_of(prompt: Prompt, sample: Sample, response: str, **more: Any) -> Attempt:
    sequences = sample.sequences
    tokens = np.concatenate([one.response_tokens[one.loss_mask] for one in sequences])
    longest = max(sequences, key=lambda one: one.response_length)
    finished = all(one.finished for one in sequences)
    return Attempt(prompt, response, tokens, longest.response_length, finished, longest.decoding.max_new_tokens, **more)


@dataclass
class RewardPart:
    """What one function made of one response. With neither a value nor an error, it does not apply."""

    value: float | None = None
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    per_token: NDArray[np.float32] | None = None  # of a dense reward, whose value is the sum of what it returned


TOOK_TEXT_FOR_MESSAGES = re.compile(r"string indices|'str' object")  # as Python words those errors


class RewardCall:
    """One function at work on one response or, if it is TRL's kind, on a whole group."""

    def __init__(self, reward: Reward, attempts: list[Attempt]) -> None:
        self.reward = reward
        self.attempts = attempts
        self.on_text_rows = reward.convention is TRL and isinstance(attempts[0].prompt.row.get("prompt", ""), str)
        self.form = next(iter(reward.has_taken), None) or _annotated_form(reward)

    async def run(self, call: Callable[[Callable[[], Any]], Awaitable[Result]]) -> list[RewardPart]:
        """`call` runs a function where it belongs. Returns a part for each attempt."""
        errors = []
        while True:
            self.parts = [RewardPart() for _ in self.attempts]
            value, error = await call(partial(self.reward.function, **self.arguments()))
            if error is None:
                return self.read(value)
            errors.append(explain(error))
            wrong_form = self.form == "messages" or TOOK_TEXT_FOR_MESSAGES.search(str(error))
            if not (self.on_text_rows and wrong_form and not self.reward.has_taken and len(errors) == 1):
                return self.failures(f", and given {self.form}, ".join(errors))
            self.form = "text" if self.form == "messages" else "messages"

    def failures(self, cause: str) -> list[RewardPart]:
        return [RewardPart(error=f"{self.reward.name} raised {cause}") for _ in self.attempts]

    def read(self, returned: Any) -> list[RewardPart]:
        is_trl = self.reward.convention is TRL
        try:
            values = list(returned) if is_trl and hasattr(returned, "__len__") else [returned]
            if is_trl and (len(values) != len(self.parts) or values[0] is returned):
                raise TypeError(f"expected a list with a reward for each completion, got {self.shown(returned)}")
            for part, value, attempt in zip(self.parts, values, self.attempts):
                self.read_value(part, value, attempt)
        except Exception as error:
            return self.failures(explain(error))
        if self.on_text_rows and any(part.value is not None for part in self.parts):
            self.reward.has_taken.add(self.form)
        return self.parts

    def read_value(self, part: RewardPart, value: Any, attempt: Attempt) -> None:
        if isinstance(value, dict) and "score" in value:
            for key in value.keys() - {"score"}:
                self.log(part, key, value[key])
            value = value["score"]
        if isinstance(value, list | tuple) or (
            getattr(value, "ndim", 0) == 1 and (len(value) > 1 or attempt.transcript)
        ):
            return self.read_dense(part, value, attempt)
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        if self.reward.convention is TRL and (value is None or (is_number and math.isnan(value))):
            return
        if is_number and math.isfinite(value):
            part.value = float(value)
        else:
            advice = ". If it is a factory, put () after its name" if callable(value) else ""
            part.error = f"{self.reward.name} returned {self.shown(value)}, which is not a finite number{advice}"

    def read_dense(self, part: RewardPart, values: Any, attempt: Attempt) -> None:
        """Each token of a turn gets the turn's number."""
        lengths = np.array([turn.length for turn in attempt.turns])
        numbers = [float(one) if hasattr(one, "__float__") and not isinstance(one, str) else math.nan for one in values]
        if len(numbers) not in (len(lengths), lengths.sum()):
            wanted = f"one for each of {len(lengths)} turns, or for each of {lengths.sum()} sampled tokens"
            part.error = f"{self.reward.name} returned {len(numbers)} numbers, and not {wanted}"
        elif not all(abs(number) <= np.finfo(np.float32).max for number in numbers):
            part.error = f"{self.reward.name} returned {self.shown(values)}, which are not all finite numbers"
        else:
            part.value = math.fsum(numbers)
            part.per_token = np.array(numbers, np.float32)
            if len(numbers) == len(lengths):  # tokens go by sequence, and turns by time
                order = np.argsort([turn.sequence for turn in attempt.turns], kind="stable")
                part.per_token = part.per_token[order].repeat(lengths[order])

    def arguments(self) -> dict[str, Any]:
        reward = self.reward
        if reward.convention is TRL:
            given = self.trl_arguments()
        elif reward.convention is VERL:
            given = _verl_arguments(reward, self.attempts[0])
        else:
            given = _row(reward, self.attempts[0].prompt) | _our_arguments(reward, self.attempts[0])
        if reward.function in BUILT_IN.values():  # a tool's output earns no score, but it does fill the answer
            given |= {"response": given["last_turn"], "response_tokens": range(self.attempts[0].length)}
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
            ours = _our_arguments(self.reward, attempt)
            completion = attempt.response if isinstance(row["prompts"], str) else attempt.messages
            example = {name: ours[name] for name in OURS.intersection(self.reward.parameters)} | row
            example |= _of_episode(self.reward, attempt)
            example |= {"environments": attempt.live["environment"]} if "environment" in attempt.live else {}
            examples.append(example | {"completions": completion, "completion_ids": ours["response_tokens"].tolist()})
        batch: dict[str, Any] = {name: [example[name] for example in examples] for name in examples[0]}
        hooks = {"log_metric": self.log_metric, "log_extra": self.log_extra}
        return batch | hooks | {"trainer_state": self.attempts[-1].trainer_state}

    def log_metric(self, name: str, value: float) -> None:
        for part in self.parts:
            self.log(part, name, value.item() if hasattr(value, "item") else value)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for part, value in zip(self.parts, values):
            part.extra[outgoing(column)] = self.storable(value)

    def log(self, part: RewardPart, name: Any, value: Any) -> None:
        if isinstance(value, Real | np.bool_) and math.isfinite(value):
            part.metrics[outgoing(name)] = float(value)
        else:
            part.extra[outgoing(name)] = self.storable(value)

    def storable(self, value: Any) -> Any:
        is_plain = value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        return value if is_plain else outgoing(value)[:2000]

    def shown(self, value: Any) -> str:
        return outgoing(repr(value))[:80]


def _annotated_form(reward: Reward) -> str:
    """A function that catches its own errors would score text 0, so its annotation is heeded."""
    parameter = reward.parameters.get("completions")
    annotation = str(parameter.annotation).lower() if parameter else ""
    return "messages" if "dict" in annotation and "|" not in annotation and "union" not in annotation else "text"


def _row(reward: Reward, prompt: Prompt) -> dict[str, Any]:
    """A column that this row lacks is None, and a header's letter case does not matter."""
    row = {name: value for name, value in prompt.row.items() if name != "prompt"}
    folded = {fold(name): value for name, value in row.items()}
    row |= {name: folded.get(fold(name)) for name in reward.columns_needed - row.keys()}
    return row | {name: folded[name] for name in reward.parameters if name in folded and name not in row}


def _of_episode(reward: Reward, attempt: Attempt) -> dict[str, Any]:
    """Only for a function that names them. In a run of single turns, a column of such a name goes first."""
    transcript = attempt.transcript
    given = dict(attempt.live)
    if "messages" in reward.parameters and (transcript or "messages" not in map(fold, attempt.prompt.row)):
        given["messages"] = (transcript.last.prompt if transcript else attempt.prompt.messages) + attempt.messages
    return {name: value for name, value in given.items() if name in reward.parameters}


def _our_arguments(reward: Reward, attempt: Attempt) -> dict[str, Any]:
    return _of_episode(reward, attempt) | {
        "response": attempt.response,
        "last_turn": attempt.turns[-1].text,
        "prompt": question_of(attempt.prompt.row.get("prompt", attempt.prompt.text)),
        "answer": attempt.prompt.answer,
        "response_tokens": attempt.tokens,
        "finished": attempt.finished,
        "max_new_tokens": attempt.max_new_tokens,
    }


def _verl_arguments(reward: Reward, attempt: Attempt) -> dict[str, Any]:
    prompt = attempt.prompt
    row = _row(reward, prompt)
    model = unpacked(row.get("reward_model"))
    extra_info = unpacked(row.get("extra_info")) or {}
    if isinstance(extra_info, dict):  # verl counts the prompt as a turn
        extra_info = extra_info | {"num_turns": 2 * len(attempt.turns), "rollout_reward_scores": {}}
    return {
        name: value for name, value in (row | _our_arguments(reward, attempt)).items() if name in reward.parameters
    } | {
        "data_source": row.get("data_source", prompt.source),
        "solution_str": attempt.transcript.last.text if attempt.transcript else attempt.response,
        "ground_truth": model.get("ground_truth", prompt.answer) if isinstance(model, dict) else prompt.answer,
        "extra_info": extra_info,
    }
