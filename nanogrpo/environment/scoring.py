"""Scores responses in worker processes, so that a reward that hangs or crashes costs one sample and not the run.

Each worker has a thread in the owner, which feeds it and replaces it when need be. Most functions get a response as
soon as it ends. Those of TRL's kind get a group once all of it has.
"""

import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from nanogrpo.data.folders import listing
from nanogrpo.data.readers import fold
from nanogrpo.environment.reward_calls import Attempt, Part, TrainerState, add_up, correctness_of, timed_out
from nanogrpo.environment.reward_specs import OURS
from nanogrpo.environment.worker import LINK_ERRORS, Loaded, Request, Signature, Worker
from nanogrpo.errors import UserError
from nanogrpo.sample import Prompt, Score, TokenIds, Transcript

if TYPE_CHECKING:
    from nanogrpo.config import Config
    from nanogrpo.data.stream import Data

LOOK_FOR_WORK_SECONDS = 0.01  # while a worker's calls are all waiting for something
LONGEST_SECONDS = 1e9  # that a socket's time-out can be


@dataclass(eq=False)
class Job:
    request: Request
    keys: Sequence[int]
    is_async: bool
    is_retry: bool = False  # then it runs alone, so that a second failure is its own
    was_overtaken: bool = False  # another async call ended well while this one waited


class RewardPool:
    """Calls `on_score(key, score)` once for each `submit`, from a background thread, and never two at a time."""

    def __init__(
        self, config: "Config", rewards: dict[str, tuple[str, ...]], on_score: Callable[[int, Score], None]
    ) -> None:
        self._config = config
        self._rewards = rewards
        self._on_score = on_score
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._started: queue.SimpleQueue[Loaded | UserError] = queue.SimpleQueue()
        self._ids = count()
        self._gathering: dict[int, dict[int, Attempt]] = defaultdict(dict)  # groups so far, by their first key
        self._parts: dict[int, dict[str, Part]] = defaultdict(dict)  # by key and function
        self._reporting = threading.Lock()
        self._closed = False
        self._workers = [Worker(has_terminal=config.debug) for _ in range(config.reward_workers)]
        self._threads = [threading.Thread(target=self._serve, args=[worker], daemon=True) for worker in self._workers]
        for thread in self._threads:
            thread.start()
        first = self._started.get()
        if isinstance(first, UserError):
            self.close()
            raise first
        self.loaded = first

    def check(self, data: "Data") -> None:
        """Refuse a function with a required parameter that its source cannot supply."""
        for source, functions in self.loaded.functions.items():
            columns = data.columns[source]
            for function in functions:
                if missing := sorted(name for name in function.columns_needed if fold(name) not in map(fold, columns)):
                    self.close()
                    raise UserError(
                        f"the reward {function.name} needs {missing[0]!r}, which {source} cannot supply (it has: "
                        f"{listing(sorted({*OURS, *columns}), most=40)}). Rename the parameter, give it a default, "
                        f"or add ,{missing[0]}=VALUE after the function's name."
                    )

    def takes_groups(self, source: str) -> bool:
        return any(function.takes_group for function in self.loaded.functions[source])

    def correctness(self, source: str) -> str | None:
        return correctness_of([function.name for function in self.loaded.functions[source]])

    def submit(
        self,
        key: int,
        prompt: Prompt,
        response: str,
        response_tokens: TokenIds,
        finished: bool,
        limit: int | None = None,
        group: Sequence[int] = (),
        trainer_state: TrainerState | None = None,
        transcript: Transcript | None = None,
    ) -> None:
        """`limit` is the most tokens that the response could have had, if not --max-new-tokens.

        `group` has the keys of all responses to this prompt, if there are others. Call it from one thread only.
        """
        limit = limit or self._config.max_new_tokens
        state = trainer_state or TrainerState()
        attempt = Attempt(prompt, response, response_tokens, finished, limit, state, self._config.prefill, transcript)
        functions = self.loaded.functions[prompt.source]
        if single := [function for function in functions if not function.takes_group]:
            self._queue(single, {key: attempt})
        if together := [function for function in functions if function.takes_group]:
            keys = group or [key]
            gathered = self._gathering[keys[0]]
            gathered[key] = attempt
            if len(gathered) == len(keys):
                del self._gathering[keys[0]]
                self._queue(together, {one: gathered[one] for one in keys})

    def close(self) -> None:
        """End the workers now. Responses that are not yet scored get no call."""
        self._closed = True
        for worker in self._workers:
            self._waiting.put(None)
            worker.retire()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout=5)

    def _queue(self, functions: list[Signature], attempts: dict[int, Attempt]) -> None:
        seconds = min(self._config.reward_timeout * len(attempts), LONGEST_SECONDS)
        for is_async in True, False:
            if names := [function.name for function in functions if function.is_async == is_async]:
                request = Request(next(self._ids), names, list(attempts.values()), seconds)
                self._waiting.put(Job(request, list(attempts), is_async))

    def _serve(self, worker: Worker) -> None:
        try:
            worker.start(self._rewards)
            self._started.put(worker.loaded)
        except UserError as error:
            self._started.put(error)
        retries: deque[Job] = deque()  # a worker may die or hang through no fault of a response
        while (job := retries.popleft() if retries else self._waiting.get()) and not self._closed:
            held = {job.request.id: job}
            problem = self._run(worker, held, retries)
            for job in held.values():
                hung_alone = problem is None and len(held) == 1
                if job.is_retry or hung_alone:
                    error_text = problem or timed_out(job.request.seconds, len(job.keys))
                    self._report(
                        job, {name: [Part(error=error_text)] * len(job.keys) for name in job.request.functions}
                    )
                else:
                    job.is_retry = True
                    retries.append(job)
        worker.stop()

    def _run(self, worker: Worker, held: dict[int, Job], retries: deque[Job]) -> str | None:
        """Jobs that stay in `held` were not answered. Returns why, unless it is that the worker fell silent."""
        try:
            if worker.process is None:
                worker.start(self._rewards, self.loaded.sources)
            self._exchange(worker, held, retries)
        except UserError as error:
            return str(error)
        except TimeoutError:
            worker.stop()
        except LINK_ERRORS:
            return f"the reward's worker died twice on this response (exit status {worker.stop()})"
        return None

    def _exchange(self, worker: Worker, held: dict[int, Job], retries: deque[Job]) -> None:
        [job] = held.values()
        worker.send(job.request, job.request.seconds)
        heard_at = time.monotonic()
        while held:
            all_wait = all(job.is_async and not job.is_retry for job in held.values())
            has_room = all_wait and not retries and len(held) < self._config.reward_concurrency
            if has_room and (new := self._next_job()):
                held[new.request.id] = new
                worker.send(new.request, new.request.seconds)
                continue
            # A worker keeps the time of an async call itself, and then gets a moment to say so.
            seconds_left = (
                heard_at + max(job.request.seconds + job.is_async for job in held.values()) - time.monotonic()
            )
            if reply := worker.reply_within(LOOK_FOR_WORK_SECONDS if has_room else min(max(seconds_left, 0), 60)):
                heard_at = time.monotonic()
                id, parts = reply
                self._take_reply(held.pop(id), parts, held, retries)
            elif seconds_left <= 0:
                raise TimeoutError

    def _take_reply(self, job: Job, parts: dict[str, list[Part]], held: dict[int, Job], retries: deque[Job]) -> None:
        """A judge that answers one call at a time can time out only because it was given many."""
        time_out = timed_out(job.request.seconds, len(job.keys))
        has_timed_out = any(by_attempt[0].error == time_out for by_attempt in parts.values())
        if has_timed_out and job.was_overtaken:
            retries.append(Job(job.request, job.keys, job.is_async, is_retry=True))
            return
        for other in held.values():
            other.was_overtaken |= job.is_async and not has_timed_out
        self._report(job, parts)

    def _next_job(self) -> Job | None:
        with contextlib.suppress(queue.Empty):
            if job := self._waiting.get_nowait():
                return job
            self._waiting.put(None)  # it tells some thread to end
        return None

    def _report(self, job: Job, parts: dict[str, list[Part]]) -> None:
        functions = self.loaded.functions[job.request.attempts[0].prompt.source]
        with self._reporting:
            for index, key in enumerate(job.keys):
                self._parts[key] |= {name: by_attempt[index] for name, by_attempt in parts.items()}
                if len(self._parts[key]) == len(functions) and not self._closed:
                    self._on_score(key, add_up(functions, self._parts.pop(key)))
