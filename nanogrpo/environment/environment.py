"""What becomes of a turn that an engine has finished: its tools are called, or its sample is scored."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.chat import text_of
from nanogrpo.data.stream import Data
from nanogrpo.environment.reward_calls import TrainerState
from nanogrpo.environment.scoring import RewardPool
from nanogrpo.environment.tools import Tools
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Sample, Score


class Environment:
    def __init__(
        self, config: Config, tokenizer: Any, eos_ids: list[int], post: Callable[[int, Score | Sample], None]
    ) -> None:
        """`post(sample id, event)` is called from other threads."""
        self.config = config
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.post = post
        self.tools = Tools(config, tokenizer, self.returned) if config.tools else None
        self.schemas = self.tools.schemas if self.tools else None  # the prompts are rendered with them
        self.lock = threading.RLock()

    def start(self, data: Data) -> None:
        """Load each source's rewards, and refuse functions that ask for what its rows lack."""
        if self.tools:
            self.tools.check(data.columns)
            say(self.tools.describe())
        self.pool = RewardPool(self.config, data.rewards, self.post)
        self.pool.check(data)
        self.epoch_size = data.epoch_size

    @property
    def files(self) -> list[Path]:
        """The user's own, from which rewards and tools come."""
        return [*self.pool.loaded.users_files, *(self.tools.files if self.tools else [])]

    def take_turn(self, sample: Sample, group: Group) -> bool:
        """Whether the turn has calls. If so, the sample is posted once it has their results."""
        with self.lock:
            return bool(self.tools and self.tools.take_turn(sample, group, self.eos_ids))

    def returned(self, id: int, event: Any) -> None:
        assert self.tools
        with self.lock:
            longer = event if isinstance(event, Exception) else self.tools.returned(id, event)
        if longer is not None:
            self.post(id, longer)  # type: ignore[arg-type]

    def score(self, sample: Sample, group: Group, step: int, last_step: int, cursor: int) -> None:
        """Its Score is posted."""
        tokens = sample.response_tokens
        group.responses[sample.id] = text_of(self.tokenizer, tokens, sample.finished, self.eos_ids, self.config.stop)
        state = TrainerState(step, last_step, cursor / (self.epoch_size or 1), self.config.epochs or 0)
        self.pool.submit(
            key=sample.id,
            prompt=group.prompt,
            response=group.responses[sample.id],
            response_tokens=tokens[sample.loss_mask],
            finished=sample.finished,
            limit=sample.decoding.max_new_tokens,
            group=list(group.samples),
            trainer_state=state,
            transcript=group.transcripts.get(sample.id),
        )

    def compares_samples(self, source: str) -> bool:
        """Whether one of its rewards scores a whole group at once."""
        return self.pool.takes_groups(source)

    def correctness(self, source: str) -> str | None:
        """Of several rewards, the one that says right or wrong."""
        return self.pool.correctness(source)

    def close(self) -> None:
        if hasattr(self, "pool"):
            self.pool.close()
        if self.tools:
            self.tools.close()
