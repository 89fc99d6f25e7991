"""Hands episodes to workers, and carries their turns to the scheduler and back. `play` is a worker's part."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from nanogrpo.config import Config
from nanogrpo.data.readers import fold
from nanogrpo.environment import calls
from nanogrpo.environment.chat_model import Model, Vocabulary
from nanogrpo.environment.episode import Episode, UsersCode
from nanogrpo.environment.pool import Pool, Worker
from nanogrpo.environment.reward_calls import RewardCall, RewardPart, TrainerState, attempt_of
from nanogrpo.environment.reward_specs import LIVE, TRL, Reward, load_rewards
from nanogrpo.environment.scoring import Scorer
from nanogrpo.environment.worker import Runtime
from nanogrpo.errors import UserError
from nanogrpo.sample import Decoding, Group, Program, Prompt, Sample, Score, Setup, Transcript, age_order

CLOSE_SECONDS = 20  # at a stop, for environments to close
BUSY_SECONDS = 10  # a worker may be silent for this much longer than one call
MOST_STRIKES = 3


@dataclass(frozen=True)
class Assignment:
    """One episode, or a whole group if a reward needs all of its environments at once."""

    ids: list[int]
    prompt: Prompt
    decoding: Decoding
    trainer_state: TrainerState
    restarts: int = 0
    strikes: int = 0  # the times that its worker was lost while it may have been running the user's code


class Ending(NamedTuple):
    sample: Sample
    transcript: Transcript
    parts: dict[str, RewardPart]  # of the rewards that ran in its worker
    warnings: list[Warning]  # each with its kind and its text


class Episodes:
    def __init__(self, config: Config, tokenizer: Any, eos_ids: list[int], post: Callable[[int, Any], None]) -> None:
        """`post(episode id, event)` takes a Sample to generate, an Ending, or an Exception that ends the job."""
        self.config = config
        self.post = post
        self.size = config.episode_workers or min(max((os.cpu_count() or 1) // 2, 1), 8)
        self.programs: dict[Setup, Program] = {}
        self.plays_groups: dict[str, bool] = {}  # by source
        self.waiting: asyncio.PriorityQueue[tuple[Any, Assignment]] = asyncio.PriorityQueue()
        self.open = 0
        self.has_room = asyncio.Event()
        self.turns: dict[int, asyncio.Future[Sample]] = {}  # at the engines, by request
        self.asking: Counter[int] = Counter()  # how many of those each episode has
        self.pool = Pool("the tools or the environment", self, partial(post, 0), config.debug, CLOSE_SECONDS)
        self.prepare = partial(_prepare, config, tokenizer, eos_ids, math.ceil(config.tool_workers / self.size))
        self.pool.loop.call_soon_threadsafe(self.pool.start, self._dispatch())

    def describe(self, setup: Setup) -> Program:
        if not self.programs:
            self.pool.load(self.prepare)
        if setup not in self.programs:
            self.programs[setup] = self.pool.load(partial(_load_setup, setup))
        return self.programs[setup]

    def add_source(self, source: str, setup: Setup, columns: set[str], specs: tuple[str, ...], scorer: Scorer) -> None:
        """Refuses what its rows cannot supply. Rewards that need an episode's live objects will run beside them."""
        program = self.describe(setup)
        for who, parameters in program.parameters.items():
            if missing := {fold(name) for name, is_needed in parameters.items() if is_needed} - set(map(fold, columns)):
                fix = "If the model is to give it, describe it under Args: in the docstring"
                fix = fix if who.startswith("the tool") else "Add it, or give the parameter a default"
                raise UserError(f"{who} needs {min(missing)!r}, which is no column of {source}. {fix}.")
        scorer.check(source, columns, LIVE if program.has_instance else LIVE - {"environment", "environments"})
        functions = scorer.functions[source]
        live = [one for one in functions if one.live or (program.has_instance and one.takes_group and one.takes_any)]
        self.plays_groups[source] = any(one.takes_group for one in live)
        largest = max(self.config.group_size, self.config.eval_samples)
        if self.plays_groups[source] and (self.config.max_episodes or largest) < largest:
            raise UserError(
                f"a reward gets a whole group's environments, so --max-episodes must be at least {largest}."
            )
        named = {one.name: spec for one, spec in zip(functions, specs) if one in live}
        self.pool.load(partial(_load_source, source, setup, named))

    def play(self, group: Group, trainer_state: TrainerState) -> None:
        ids = list(group.samples)
        for some in [ids] if self.plays_groups[group.prompt.source] else [[id] for id in ids]:
            assignment = Assignment(some, group.prompt, group.samples[ids[0]].decoding, trainer_state)
            self.pool.loop.call_soon_threadsafe(self.waiting.put_nowait, (age_order(some[0]), assignment))

    def answer(self, turn: Sample) -> None:
        self.pool.loop.call_soon_threadsafe(self.turns[turn.id].set_result, turn)

    async def _dispatch(self) -> None:
        while True:
            _, assignment = await self.waiting.get()
            limit = self.config.max_episodes or math.inf
            while self.open + len(assignment.ids) > limit or not (worker := self._least_busy_worker()):
                self.has_room.clear()
                await self.has_room.wait()
            self.open += len(assignment.ids)
            self.pool.start(self._play(worker, assignment))
            await asyncio.sleep(0)  # so that the worker counts it

    def _least_busy_worker(self) -> Worker | None:
        for worker in [one for one in self.pool.workers if one.is_retired and not one.calls]:
            worker.kill()
        usable = [one for one in self.pool.workers if not one.is_retired]
        if len(usable) < self.size and len(self.pool.workers) < 4 * self.size and all(one.calls for one in usable):
            return Worker(self.pool)
        return min(usable, key=lambda one: len(one.calls), default=None)

    async def _play(self, worker: Worker, assignment: Assignment) -> None:
        seconds = max(self.config.tool_timeout, self.config.reward_timeout) + BUSY_SECONDS
        try:
            endings = await worker.call(seconds, play, assignment)
        except (ChildProcessError, TimeoutError) as error:
            cause = f"died (exit status {error})" if isinstance(error, ChildProcessError) else "froze"
            strikes = assignment.strikes + (not all(self.asking[id] for id in assignment.ids))
            if strikes < MOST_STRIKES:
                self.post(0, Warning("lost episode", f"its worker {cause}, so it starts again"))
                again = replace(assignment, strikes=strikes, restarts=assignment.restarts + 1)
                return self.waiting.put_nowait((age_order(again.ids[0]), again))
            score = Score(None, error=f"the episode's worker {cause}, {strikes} times. Run such code in a subprocess")
            samples = [Sample(id, assignment.prompt.tokens, assignment.decoding) for id in assignment.ids]
            endings = [Ending(sample, Transcript(score=score), {}, []) for sample in samples]
        finally:
            self.open -= len(assignment.ids)
            self.has_room.set()
        for ending in endings:
            self.post(ending.sample.id, ending)


async def _generate(worker: Worker, request: Sample) -> Sample:
    """In the owner, for a worker."""
    episodes: Episodes = worker.pool.owner
    assert request.episode is not None
    while request.id in episodes.turns:  # an episode that has ended may have left a request behind
        request.id += 1
    episodes.turns[request.id] = asyncio.Future()
    episodes.asking[request.episode] += 1
    episodes.post(request.episode, request)
    turn = await episodes.turns[request.id]
    del episodes.turns[request.id]
    episodes.asking[request.episode] -= 1
    if not episodes.asking[request.episode]:
        del episodes.asking[request.episode]
    return replace(turn, prompt_tokens=turn.prompt_tokens[:0])


# In a worker.


def _prepare(config: Config, tokenizer: Any, eos_ids: list[int], most_calls: int, runtime: Runtime) -> None:
    runtime.loaded |= {Vocabulary: Vocabulary(config, tokenizer, eos_ids), "call slots": asyncio.Semaphore(most_calls)}
    calls.track_children()


def _load_setup(setup: Setup, runtime: Runtime) -> Program:
    """The chat template is tried here, before any data is read."""
    code = runtime.loaded[setup] = UsersCode(setup)
    dialect = runtime.loaded[Vocabulary].dialect(code.schemas)
    if code.replies or code.function:
        _ = dialect.closing_before_user
    return code.describe()


def _load_source(source: str, setup: Setup, specs: dict[str, str], runtime: Runtime) -> None:
    rewards = load_rewards({source: tuple(specs.values())})[source]
    runtime.loaded["source", source] = (
        runtime.loaded[setup],
        [replace(one, name=name) for name, one in zip(specs, rewards)],
    )


async def play(runtime: Runtime, assignment: Assignment) -> list[Ending]:
    vocabulary = runtime.loaded[Vocabulary]
    code, rewards = runtime.loaded["source", assignment.prompt.source]
    calls.interrupt_blocking(vocabulary.config.tool_timeout)
    episodes = []
    for id in assignment.ids:
        generate = partial(_ask_owner, runtime, id, assignment.restarts)
        model = Model(vocabulary, assignment.prompt, code.schemas, assignment.decoding, generate)
        episodes.append(Episode(runtime, code, model, runtime.loaded["call slots"]))
    try:
        failures = await asyncio.gather(*(episode.run() for episode in episodes))
        endings = [_ending(*each, rewards) for each in zip(assignment.ids, episodes, failures)]
        await _score(rewards, episodes, endings, assignment)
    finally:
        await asyncio.gather(*(episode.close() for episode in episodes))
    return endings


async def _ask_owner(runtime: Runtime, episode: int, restarts: int, request: Sample) -> Sample:
    """The id seeds the turn. After a restart it is another, or the model would do the same again."""
    id = hash((episode % 2**60, request.id, restarts)) % 2**61
    return await runtime.owner.call(_generate, replace(request, id=id, episode=episode))


def _ending(id: int, episode: Episode, failure: str | None, rewards: list[Reward]) -> Ending:
    model = episode.model
    transcript = Transcript(model.conversations(), model.turns, episode.calls)
    if failure:
        transcript.score = Score(None, error=failure)
    elif episode.code.function and episode.reward is not None and not any(one.name == "episode" for one in rewards):
        transcript.score = Score(episode.reward, {"episode": episode.reward}, correctness=episode.reward)
    samples = [one.sample for one in model.dialogues] or [Sample(id, model.prompt.tokens, model.decoding)]
    sample = replace(samples[-1], id=id, earlier=tuple(samples[:-1]))
    sample.finished &= not model.chats_past_limit
    return Ending(sample, transcript, {}, episode.warnings)


async def _score(rewards: list[Reward], episodes: list[Episode], endings: list[Ending], assignment: Assignment) -> None:
    """Fills in the parts of those rewards that need an episode's state or environment."""
    attempts = {}
    for index, (episode, (sample, transcript, *_)) in enumerate(zip(episodes, endings)):
        if transcript.score:  # so that the scorer does not wait for these
            endings[index].parts.update({reward.name: RewardPart() for reward in rewards})
            continue
        live = {"state": episode.state, "episode_reward": episode.reward}
        live |= {} if episode.instance is None else {"environment": episode.instance}
        more = {"trainer_state": assignment.trainer_state, "transcript": transcript, "live": live}
        attempts[index] = attempt_of(assignment.prompt, sample, transcript.response(), **more)
    for reward in rewards if attempts else []:
        for some in [list(attempts)] if reward.convention is TRL else [[index] for index in attempts]:
            episode = episodes[some[0]]
            call = partial(episode.caller.call, seconds=episode.config.reward_timeout * len(some))
            for index, part in zip(some, await RewardCall(reward, [attempts[index] for index in some]).run(call)):
                endings[index].parts[reward.name] = part
