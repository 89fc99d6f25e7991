"""From responses to scores. Most rewards get a response as soon as it ends, and those of TRL's kind a whole group."""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.folders import listing
from nanogrpo.data.readers import fold
from nanogrpo.environment.pool import Errand, Pool
from nanogrpo.environment.reward_calls import Attempt, Part, call_rewards
from nanogrpo.environment.reward_specs import OURS, Signature, load_rewards, signatures
from nanogrpo.errors import UserError
from nanogrpo.rewards import CORRECTNESS
from nanogrpo.sample import Score


class Scorer:
    """Calls `post(sample id, score)` once for each `submit`, from a background thread."""

    def __init__(self, config: Config, specs: dict[str, tuple[str, ...]], post: Callable[[int, Any], None]) -> None:
        """`specs` are the rewards of each source."""
        self._timeout = config.reward_timeout
        self._post = post
        self._gathering: dict[int, dict[int, Attempt]] = defaultdict(dict)  # groups so far, by their first sample
        self._parts: dict[int, dict[str, Part]] = defaultdict(dict)  # by sample and function
        self._adding = threading.Lock()
        # Each worker imports them itself, since a reward may set up a GPU or threads, which no fork survives.
        self.pool = Pool(
            partial(load_rewards, specs),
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
            columns = columns_by_source[source]
            for function in functions:
                if missing := sorted(name for name in function.columns_needed if fold(name) not in map(fold, columns)):
                    raise UserError(
                        f"the reward {function.name} needs {missing[0]!r}, which {source} cannot supply (it has: "
                        f"{listing(sorted({*OURS, *columns}), most=40)}). Rename the parameter, give it a default, "
                        f"or add ,{missing[0]}=VALUE after the function's name."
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
        """The reply has, for each function, a Part for each attempt."""
        if isinstance(reply, Exception):
            reply = [[Part(error=self._explain(reply, len(attempts)))] * len(attempts)] * len(names)
        with self._adding:
            for index, (id, attempt) in enumerate(attempts.items()):
                functions = self.functions[attempt.prompt.source]
                self._parts[id] |= {name: parts[index] for name, parts in zip(names, reply)}
                if len(self._parts[id]) == len(functions):
                    self._post(id, add_up(functions, self._parts.pop(id)))

    def _explain(self, failure: Exception, responses: int) -> str:
        if isinstance(failure, TimeoutError):  # output/guards.py knows a time-out by these words
            each = " for each response" if responses > 1 else ""
            return f"scoring took longer than --reward-timeout {self._timeout:g}{each}"
        if isinstance(failure, ChildProcessError):
            return f"the reward's worker died twice on this response (exit status {failure})"
        return str(failure)


def add_up(rewards: list[Signature], parts: dict[str, Part]) -> Score:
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
