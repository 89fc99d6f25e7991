"""What the coordinator does before the first sample: read the data, start the rewards, and open the run's folder."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.config import MOST_SAMPLES, Config
from nanogrpo.data.sources import load_data
from nanogrpo.data.stream import Data
from nanogrpo.environment.environment import Environment
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.output.identity import LORA
from nanogrpo.output.outdir import OutDir, default_out
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.output.terminal import say
from nanogrpo.policy import pretrained
from nanogrpo.recipes import RECIPES
from nanogrpo.runtime.replay import ReplayScheduler
from nanogrpo.sample import Prompt
from nanogrpo.scheduler import Scheduler


@dataclass
class Run:
    config: Config
    out: OutDir
    scheduler: Scheduler
    environment: Any = None  # None in a replay

    @property
    def reward_files(self) -> list[Path]:
        """And the other files of the user's that shape what is learned."""
        template = [Path(self.config.chat_template).expanduser().resolve()] if self.config.chat_template else []
        return [*(self.environment.files if self.environment else []), *template]


@dataclass
class Startup:
    config: Config
    plan: Plan
    architecture: PreTrainedConfig
    tokenizer: Any
    eos_ids: list[int]
    post: Callable[[int, Any], None]

    def training(self) -> Run:
        config = self.config
        if config.replay:
            longest = config.max_prompt_tokens + config.max_new_tokens
            file = RolloutFile(config.replay, self.architecture.vocab_size, longest)
            out = self.open_folder({"data set": file.fingerprint})
            return Run(config, out, ReplayScheduler(config, self.plan, file, out.step))
        data, environment = self.load_data(config)
        evaluation = _within_limit(list(data.evaluations.values()), config.eval_samples, most=None)
        out = self.open_folder(data.identity)
        cursor = out.resumed.cursor if out.resumed else 0
        end = None
        last_step = 100
        if config.epochs:  # a short batch at an earlier end, or another batch size, can make it take more steps
            end = config.epochs * data.epoch_size
            size = config.prompts_per_step
            last_step = max(math.ceil(end / size), out.step + math.ceil((end - cursor) / size))
        scheduler = Scheduler(
            config,
            self.plan,
            prompt_at=data.prompt_at,
            last_step=config.steps or last_step,
            end=end,
            evaluation=evaluation,
            step=out.step,
            cursor=cursor,
        )
        return Run(config, out, scheduler, environment)

    def sampling(self) -> Run:
        """rollout.py's run is one evaluation, under the training settings."""
        config = self.config
        data_is_given = config.data != RECIPES.get(config.recipe or "", {}).get("data", Config.data)
        if config.eval_data and not data_is_given:
            data, environment = self.load_data(replace(config, data=(), eval_every=1))
        else:
            data, environment = self.load_data(replace(config, eval_every=0))
            if config.eval_data:
                say("warning: with --data given, --eval-data is not sampled. Give one of the two.")
        sets = list((data.train or data.evaluations).values())
        prompts = _within_limit(sets, config.group_size, most=config.eval_prompts)
        config = replace(
            config,
            eval_samples=config.group_size,
            eval_temperature=config.temperature,
            eval_top_p=config.top_p,
            eval_top_k=config.top_k,
            eval_max_new_tokens=None,
            out=config.out or f"{default_out(config)}-samples-{time.strftime('%Y%m%d-%H%M%S')}",
        )
        pretrained.check_weights(config.model, self.architecture)
        scheduler = Scheduler(config, self.plan, data.prompt_at, last_step=0, evaluation=prompts)
        return Run(config, OutDir(config, None), scheduler, environment)

    def load_data(self, config: Config) -> tuple[Data, Environment]:
        environment = Environment(config, self.tokenizer, self.eos_ids, self.post)
        if getattr(self.tokenizer, "was_mislabelled", False):
            say("tokenizer: the class that its config names would garble text, so tokenizer.json is used as it is")
        data = load_data(config, self.tokenizer, environment.schemas)
        environment.start(data)
        say(data.describe())
        for source in data.evaluations or ([] if self.plan.trainers else data.train):
            if config.given_pass_reward is None and (function := environment.correctness(source)):
                say(f"{source}: for pass@k, a sample passes if {function} gives it 1. See --pass-reward.")
        return data, environment

    def open_folder(self, data: dict[str, Any]) -> OutDir:
        # The seed orders the data, so under another one the cursor would skip some prompts and repeat others.
        identity = {"model": pretrained.fingerprint(self.config.model), "--seed": self.config.seed, **data}
        if self.config.lora_rank:
            identity[LORA] = [self.config.lora_rank, self.config.lora_alpha]
        out = OutDir(self.config, identity)
        if not out.resumed:
            pretrained.check_weights(self.config.model, self.architecture)
        return out


def _within_limit(sets: list[Any], samples: int, most: int | None) -> list[Prompt]:
    """The prompts of one evaluation, whose samples all exist at once."""
    count = samples * sum(min(len(prompts), most or len(prompts)) for prompts in sets)
    if count > MOST_SAMPLES:
        raise UserError(f"{count:,} samples to evaluate are over the limit of {MOST_SAMPLES:,}. Set --eval-prompts.")
    return list(chain.from_iterable(islice(prompts, most) for prompts in sets))
