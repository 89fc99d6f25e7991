"""From responses to scores. Most rewards get a response as soon as it ends, and those of TRL's kind a whole group."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from nanogrpo.data.readers import fold, listing
from nanogrpo.environment.pool import Pool, Worker
from nanogrpo.environment.reward_calls import Attempt, RewardCall, RewardPart
from nanogrpo.environment.reward_specs import LIVE, OURS, Signature, load_rewards, signature_of
from nanogrpo.environment.worker import Runtime
from nanogrpo.errors import UserError
from nanogrpo.rewards import CORRECTNESS
from nanogrpo.sample import Score

if TYPE_CHECKING:  # workers import this file, and need no flags
    from nanogrpo.config import Config


@dataclass(frozen=True)
class ScoringTask:
    names: list[str]  # of functions that are all async, or all plain
    attempts: dict[int, Attempt]  # by sample id
    is_async: bool
    is_retry: bool = False  # it then has a worker to itself, so that a second failure is its own


class Scorer:
    """Calls `post(sample id, score)` once for each `submit`, from a background thread."""

    def __init__(self, config: "Config", specs: dict[str, tuple[str, ...]], post: Callable[[int, Any], None]) -> None:
        """`specs` are the rewards of each source."""
        self.config = config
        self.post = post
        self.tasks: asyncio.Queue[ScoringTask] = asyncio.Queue()
        self.gathering: dict[int, dict[int, Attempt]] = defaultdict(dict)  # groups so far, by their first sample
        self.parts: dict[int, dict[str, RewardPart]] = {}  # by sample and function
        self.pool = Pool("the rewards", self, partial(post, 0), config.debug, grace=0)
        try:
            self.functions: dict[str, list[Signature]] = self.pool.load(partial(_load, specs))  # by source
        except UserError:
            self.pool.close()
            raise
        for worker in self.pool.workers[0], *[None] * (config.reward_workers - 1):
            self.pool.loop.call_soon_threadsafe(self.pool.start, self._feed(worker))

    def check(self, source: str, columns: set[str], live: Collection[str] = ()) -> None:
        """Refuse a function with a required parameter that its source cannot supply."""
        offered = {*columns, *live, "messages"}
        for function in self.functions[source]:
            if missing := sorted(name for name in function.columns_needed if fold(name) not in map(fold, offered)):
                fix = f"Rename the parameter, give it a default, or add ,{missing[0]}=VALUE after the function's name"
                if missing[0] in LIVE:
                    fix = "Only --tools, --env and --episode keep a state, and only a class is an environment"
                raise UserError(
                    f"the reward {function.name} needs {missing[0]!r}, which {source} cannot supply (it has: "
                    f"{listing(sorted({*OURS, *offered}), most=40)}). {fix}."
                )

    def submit(
        self, id: int, attempt: Attempt, group: Sequence[int], parts: dict[str, RewardPart] | None = None
    ) -> None:
        """`group` has the ids of all samples of this prompt. An episode's own worker may have found some `parts`."""
        self.pool.loop.call_soon_threadsafe(self._submit, id, attempt, group, parts or {})

    def _submit(self, id: int, attempt: Attempt, group: Sequence[int], parts: dict[str, RewardPart]) -> None:
        functions = [function for function in self.functions[attempt.prompt.source] if function.name not in parts]
        if attempt.transcript and attempt.transcript.score:
            self.post(id, attempt.transcript.score)
        else:
            self.parts[id] = {}
            self._add_parts(id, attempt, parts)
            self._queue([function for function in functions if not function.takes_group], {id: attempt})
        if together := [function for function in functions if function.takes_group]:
            gathered = self.gathering[group[0]]
            gathered[id] = attempt
            if len(gathered) == len(group):
                del self.gathering[group[0]]
                self._queue(together, {one: gathered[one] for one in group if one in self.parts})

    def _queue(self, functions: list[Signature], attempts: dict[int, Attempt]) -> None:
        for is_async in True, False:
            if attempts and (names := [function.name for function in functions if function.is_async == is_async]):
                self.tasks.put_nowait(ScoringTask(names, attempts, is_async))

    async def _feed(self, worker: Worker | None) -> None:
        """A worker has up to --reward-concurrency async calls under way, and one plain call."""
        under_way: set[asyncio.Task[None]] = set()
        worker = worker or Worker(self.pool)
        while True:
            await asyncio.shield(worker.started)
            task = await self.tasks.get()
            if task.is_retry and under_way:
                await asyncio.wait(under_way)
            if worker.failure:
                worker = Worker(self.pool)
            call = self.pool.start(self._run(worker, task))
            under_way.add(call)
            call.add_done_callback(under_way.discard)
            if task.is_retry or not task.is_async:
                await asyncio.wait([call])
            elif len(under_way) >= self.config.reward_concurrency:
                await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED)

    async def _run(self, worker: Worker, task: ScoringTask) -> None:
        seconds = self.config.reward_timeout * len(task.attempts)
        answered = worker.answered
        try:
            reply = await worker.call(seconds, _call_rewards, task.names, list(task.attempts.values()), seconds)
        except (TimeoutError, ChildProcessError, UserError) as failure:
            # A judge that answers one call at a time can time out only because it was given many.
            was_alone = worker.answered == answered and worker.calls_lost <= 1
            if not task.is_retry and not (isinstance(failure, TimeoutError) and was_alone):
                return self.tasks.put_nowait(replace(task, is_retry=True))
            reply = [[RewardPart(error=self._explain(failure, len(task.attempts)))] * len(task.attempts)] * len(
                task.names
            )
        for index, (id, attempt) in enumerate(task.attempts.items()):
            self._add_parts(id, attempt, {name: parts[index] for name, parts in zip(task.names, reply)})

    def _add_parts(self, id: int, attempt: Attempt, parts: dict[str, RewardPart]) -> None:
        functions = self.functions[attempt.prompt.source]
        self.parts[id] |= parts
        if len(self.parts[id]) == len(functions):
            self.post(id, add_up(functions, self.parts.pop(id)))

    def _explain(self, failure: Exception, responses: int) -> str:
        if isinstance(failure, TimeoutError):
            each = " for each response" if responses > 1 else ""
            return f"scoring took longer than --reward-timeout {self.config.reward_timeout:g}{each}"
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


def _load(specs: dict[str, tuple[str, ...]], runtime: Runtime) -> dict[str, list[Signature]]:
    runtime.loaded |= load_rewards(specs)
    return {source: list(map(signature_of, runtime.loaded[source])) for source in specs}


async def _call_rewards(runtime: Runtime, names: list[str], attempts: list[Attempt], seconds: float) -> Any:
    """In a worker. Gives, for each of these functions, a part for each attempt."""
    chosen = [reward for reward in runtime.loaded[attempts[0].prompt.source] if reward.name in names]
    calls = [RewardCall(reward, attempts).run(runtime.on_main_thread) for reward in chosen]
    return await runtime.within(seconds, asyncio.gather(*calls))
