"""From responses to scores. Most rewards get a response as soon as it ends, and those of TRL's kind a whole group."""

import math
import pickle
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nanogrpo.data.cells import question_of, unpacked
from nanogrpo.data.chat import opened_thinking
from nanogrpo.data.readers import fold, listing
from nanogrpo.environment.pool import Errand, Pool
from nanogrpo.environment.reward_specs import OF_EPISODE, OURS, TRL, VERL, Reward, Signature, load_rewards, signatures
from nanogrpo.environment.worker import UserCall, explain, outcomes, outgoing
from nanogrpo.errors import UserError
from nanogrpo.rewards import BUILT_IN, CORRECTNESS
from nanogrpo.sample import Prompt, Score, TokenIds, Transcript

if TYPE_CHECKING:  # workers import this file, and need no flags
    from nanogrpo.config import Config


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

    @property
    def turns(self) -> list[dict[str, Any]]:
        """The response as messages."""
        return self.transcript.messages if self.transcript else [{"role": "assistant", "content": self.whole_response}]

    @property
    def turn_lengths(self) -> NDArray:
        """In drawn tokens."""
        edges = np.flatnonzero(np.diff(self.loss_mask, prepend=False, append=False))
        return edges[1::2] - edges[::2]


@dataclass
class RewardPart:
    """What one function made of one response. With neither a value nor an error, it does not apply."""

    value: float | None = None
    error: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    per_token: NDArray[np.float32] | None = None  # of a dense reward, whose value is the sum of what it returned


class Scorer:
    """Calls `post(sample id, score)` once for each `submit`, from a background thread."""

    def __init__(
        self,
        config: "Config",
        specs: dict[str, tuple[str, ...]],
        post: Callable[[int, Any], None],
        beside: Sequence[Path] = (),
    ) -> None:
        """`specs` are the rewards of each source. The classes in a sample's state may come from the files `beside`."""
        self._has_turns = config.has_turns
        self._timeout = config.reward_timeout
        self._post = post
        self._gathering: dict[int, dict[int, Attempt]] = defaultdict(dict)  # groups so far, by their first sample
        self._parts: dict[int, dict[str, RewardPart]] = defaultdict(dict)  # by sample and function
        self._adding = threading.Lock()
        # Each worker imports them itself, since a reward may set up a GPU or threads, which no fork survives.
        self.pool = Pool(
            partial(load_rewards, specs, {str(file.parent) for file in beside}),
            "the rewards",
            config.reward_workers,
            on_error=partial(post, 0),
            concurrency=config.reward_concurrency,
            has_terminal=config.debug,
        )
        self.functions: dict[str, list[Signature]] = self.pool.ask(signatures)  # by source

    def check(self, columns_by_source: dict[str, set[str]]) -> None:
        """Refuse a function with a required parameter that its source cannot supply."""
        for source, functions in self.functions.items():
            columns = columns_by_source[source] | {"messages"} | ({"state"} if self._has_turns else set())
            for function in functions:
                if missing := sorted(name for name in function.columns_needed if fold(name) not in map(fold, columns)):
                    fix = (
                        f"Rename the parameter, give it a default, or add ,{missing[0]}=VALUE after the function's name"
                    )
                    raise UserError(
                        f"the reward {function.name} needs {missing[0]!r}, which {source} cannot supply (it has: "
                        f"{listing(sorted({*OURS, *columns}), most=40)}). "
                        f"{'Only --tools and --env keep a state' if missing[0] == 'state' else fix}."
                    )

    def submit(self, id: int, attempt: Attempt, group: Sequence[int]) -> None:
        """`group` has the ids of all samples of this prompt. Call it from one thread only."""
        functions = self.functions[attempt.prompt.source]
        self._call([function for function in functions if not function.takes_group], {id: attempt})
        if together := [function for function in functions if function.takes_group]:
            gathered = self._gathering[group[0]]
            gathered[id] = attempt
            if len(gathered) == len(group):
                del self._gathering[group[0]]
                self._call(together, {one: gathered[one] for one in group})

    def _call(self, functions: list[Signature], attempts: dict[int, Attempt]) -> None:
        for is_async in True, False:
            if names := [function.name for function in functions if function.is_async == is_async]:
                call = partial(call_rewards, names, list(attempts.values()))
                on_reply = partial(self._take_parts, names, attempts)
                seconds = self._timeout * len(attempts)
                self.pool.submit(Errand(call, seconds, on_reply, shares_worker=is_async, may_repeat=True))

    def _take_parts(self, names: list[str], attempts: dict[int, Attempt], reply: Any, seconds: float) -> None:
        """The reply has, for each function, a RewardPart for each attempt."""
        if isinstance(reply, Exception):
            reply = [[RewardPart(error=self._explain(reply, len(attempts)))] * len(attempts)] * len(names)
        with self._adding:
            for index, (id, attempt) in enumerate(attempts.items()):
                functions = self.functions[attempt.prompt.source]
                self._parts[id] |= {name: parts[index] for name, parts in zip(names, reply)}
                if len(self._parts[id]) == len(functions):
                    score = add_up(functions, self._parts.pop(id))
                    failure = attempt.transcript and attempt.transcript.error
                    self._post(id, Score(None, error=failure) if failure else score)

    def _explain(self, failure: Exception, responses: int) -> str:
        if isinstance(failure, TimeoutError):
            each = " for each response" if responses > 1 else ""
            return f"scoring took longer than --reward-timeout {self._timeout:g}{each}"
        if isinstance(failure, ChildProcessError):
            return f"the reward's worker died twice on this response (exit status {failure})"
        return str(failure)


def add_up(rewards: list[Signature], parts: dict[str, RewardPart]) -> Score:
    """The weighted sum of the functions that apply. If one fails, so does the sum: a part is never guessed."""
    values = {name: part.value for name, part in parts.items() if part.value is not None}
    total = sum(reward.weight * values.get(reward.name, 0.0) for reward in rewards)
    error = next(filter(None, (parts[reward.name].error for reward in rewards)), None)
    if not error and not values:
        error = "every reward function returned None, so none applies to this prompt"
    if not error and not math.isfinite(total):
        error = "the weighted rewards overflow"
    judge = correctness_of(rewards)
    return Score(
        reward=None if error else total,
        parts={reward.name: values[reward.name] for reward in rewards if reward.name in values},
        error=error,
        correctness=values.get(judge, 0.0) if judge and not error else None,
        metrics={f"{name}/{key}": value for name, part in parts.items() for key, value in part.metrics.items()},
        extra={f"{name}/{key}": value for name, part in parts.items() for key, value in part.extra.items()},
        per_token={name: part.per_token for name, part in parts.items() if part.per_token is not None},
    )


def correctness_of(rewards: list[Signature]) -> str | None:
    """The function that says whether a response is right: the one marked so, the built-in one, or the only one."""
    marked = [reward for reward in rewards if reward.is_correctness]
    candidates = marked or [reward for reward in rewards if reward.name in CORRECTNESS] or rewards
    return candidates[0].name if len(candidates) == 1 else None


# In a worker: calling a function in our convention, TRL's or verl's, and reading what it returns.

TOOK_TEXT_FOR_MESSAGES = re.compile(r"string indices|'str' object")  # as Python words those errors


def call_rewards(names: list[str], attempts: list[Attempt], rewards: dict[str, list[Reward]]) -> Any:
    """Gives, for each of these functions, a RewardPart for each attempt."""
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
        self.parts = [RewardPart() for _ in self.attempts]
        self.failed = False
        return self.reward.function(**self.arguments())

    def fail(self, error: BaseException) -> None:
        self.errors.append(explain(error))
        wrong_form = self.form == "messages" or TOOK_TEXT_FOR_MESSAGES.search(str(error))
        if self.on_text_rows and wrong_form and not self.reward.has_taken and len(self.errors) == 1:
            self.form = "text" if self.form == "messages" else "messages"
            return self.begin()
        self.failed = True
        self.parts = self.failures(f", and given {self.form}, ".join(self.errors))

    def failures(self, cause: str) -> list[RewardPart]:
        return [RewardPart(error=f"{self.reward.name} raised {cause}") for _ in self.attempts]

    def outcome(self) -> list[RewardPart]:
        if self.failed:
            return self.parts
        is_trl = self.reward.convention is TRL
        try:
            values = list(self.value) if is_trl and hasattr(self.value, "__len__") else [self.value]
            if is_trl and (len(values) != len(self.parts) or values[0] is self.value):
                raise TypeError(f"expected a list with a reward for each completion, got {self.shown(self.value)}")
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
        lengths = attempt.turn_lengths
        numbers = [float(one) if hasattr(one, "__float__") and not isinstance(one, str) else math.nan for one in values]
        if len(numbers) not in (len(lengths), lengths.sum()):
            wanted = f"one for each of {len(lengths)} turns, or for each of {lengths.sum()} drawn tokens"
            part.error = f"{self.reward.name} returned {len(numbers)} numbers, and not {wanted}"
        elif not all(abs(number) <= np.finfo(np.float32).max for number in numbers):
            part.error = f"{self.reward.name} returned {self.shown(values)}, which are not all finite numbers"
        else:
            part.value = math.fsum(numbers)
            part.per_token = np.array(numbers, np.float32).repeat(lengths if len(numbers) == len(lengths) else 1)

    def arguments(self) -> dict[str, Any]:
        reward = self.reward
        if reward.convention is TRL:
            given = self.trl_arguments()
        elif reward.convention is VERL:
            given = _verl_arguments(reward, self.attempts[0])
        else:
            given = _row(reward, self.attempts[0].prompt) | _our_arguments(reward, self.attempts[0])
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
            ours = _our_arguments(self.reward, attempt)
            completion = attempt.whole_response if isinstance(row["prompts"], str) else attempt.turns
            example = {name: ours[name] for name in OURS.intersection(self.reward.parameters)} | row
            example |= {name: ours[name] for name in OF_EPISODE.intersection(ours)}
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
    given: dict[str, Any] = {}
    if "messages" in reward.parameters and (transcript or "messages" not in map(fold, attempt.prompt.row)):
        given["messages"] = attempt.prompt.messages + attempt.turns
    if "state" in reward.parameters and transcript:
        given["state"] = pickle.loads(transcript.state) if transcript.state else {}
    return given


def _our_arguments(reward: Reward, attempt: Attempt) -> dict[str, Any]:
    return _of_episode(reward, attempt) | {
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
        answers = sum(turn["role"] == "assistant" for turn in attempt.turns)
        extra_info = extra_info | {"num_turns": 2 * answers, "rollout_reward_scores": {}}
    return {
        name: value for name, value in (row | _our_arguments(reward, attempt)).items() if name in reward.parameters
    } | {
        "data_source": row.get("data_source", prompt.source),
        "solution_str": attempt.whole_response,
        "ground_truth": model.get("ground_truth", prompt.answer) if isinstance(model, dict) else prompt.answer,
        "extra_info": extra_info,
    }
