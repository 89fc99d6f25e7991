"""What becomes of a turn that an engine has finished: tools or --env reply to it, or its sample is scored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.chat import text_of
from nanogrpo.data.stream import Data
from nanogrpo.environment.scoring import Attempt, Scorer, TrainerState, correctness_of
from nanogrpo.environment.turns import Turns
from nanogrpo.errors import UserError
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Sample


class Environment:
    scorer: Scorer  # once it has started

    def __init__(self, config: Config, tokenizer: Any, eos_ids: list[int], post: Callable[[int, Any], None]) -> None:
        """`post(sample id, event)` takes a Score, a longer Sample, or an Exception that ends the job.

        It is called from any thread, even within `take_turn`, so it should only queue the event.
        """
        self.config = config
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.post = post
        self.turns = Turns(config, tokenizer, eos_ids, post) if config.has_turns else None
        self.schemas = self.turns.schemas if self.turns and config.tools else None  # the prompts are rendered with them
        self.pools = [self.turns.pool] if self.turns else []

    def start(self, data: Data) -> None:
        """Load each source's rewards, and refuse functions that ask for what its rows lack."""
        self.epoch_size = data.epoch_size
        try:
            if self.turns:
                self.turns.check(data.columns)
                say(self.turns.describe())
            self.scorer = Scorer(self.config, data.rewards, self.post, beside=self.files)
            self.pools.append(self.scorer.pool)
            self.scorer.check(data.columns)
        except UserError:
            self.close()
            raise

    @property
    def files(self) -> list[Path]:
        """The user's own, which rewards and tools have imported."""
        return sorted({file for pool in self.pools for file in pool.imported.users_files})

    def take_turn(self, sample: Sample, group: Group) -> bool:
        """Whether tools or --env are asked about the turn. If so, the sample is posted once they have answered."""
        return self.turns is not None and self.turns.take(sample, group)

    def score(self, sample: Sample, group: Group, step: int, last_step: int, cursor: int) -> None:
        """Its Score is posted."""
        tokens = sample.response_tokens
        group.responses[sample.id] = text_of(self.tokenizer, tokens, sample.finished, self.eos_ids, self.config.stop)
        attempt = Attempt(
            prompt=group.prompt,
            response=group.responses[sample.id],
            tokens=tokens,
            loss_mask=sample.loss_mask,
            finished=sample.finished,
            max_new_tokens=sample.decoding.max_new_tokens,
            trainer_state=TrainerState(step, last_step, cursor / (self.epoch_size or 1), self.config.epochs or 0),
            prefill=self.config.prefill,
            transcript=group.transcripts.get(sample.id),
        )
        self.scorer.submit(sample.id, attempt, list(group.samples))

    @property
    def deciding_columns(self) -> set[str]:
        """Those that a reward, a tool or the environment asks for by name."""
        of_rewards = (function.columns_needed for functions in self.scorer.functions.values() for function in functions)
        return set().union(*of_rewards, *(tool.ours for tool in (self.turns.tools.values() if self.turns else ())))

    def reward_names(self, source: str) -> list[str]:
        return [function.name for function in self.scorer.functions[source]]

    def correctness(self, source: str) -> str | None:
        """The reward that says right or wrong."""
        return correctness_of(self.scorer.functions[source])

    def close(self) -> None:
        for pool in self.pools:
            pool.close()
