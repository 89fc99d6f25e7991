"""The rollout side: a rank that generates, and takes new weights. Alone, it samples and scores a model:

    python rollout.py --model Qwen/Qwen3-0.6B --data questions.jsonl

That draws --group-size samples for every prompt of --data or of --eval-data, and prints mean reward and pass@k. Under
torchrun every rank generates. The flags are train.py's; those about learning have no effect.
"""

from nanogrpo.runtime.script import read_flags, run_script

if __name__ == "__main__":  # before torch loads, so that --help is quick
    flags = read_flags("Sample and score a model on --data or --eval-data, and print mean reward and pass@k.")

from dataclasses import replace
from typing import Any

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.policy.pretrained import load_tokenizer
from nanogrpo.policy.thinking import ThinkingTokens
from nanogrpo.runtime.job import Job, run_job
from nanogrpo.sampler import Engine, Sampler, StopStrings
from nanogrpo.trainer import Trainer
from nanogrpo.transformers_engine import TransformersEngine
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.weight_sync import WeightSync


def build_engine(job: Job) -> Engine | None:
    """Every rank builds one, at the same time. A replay has none."""
    if not job.plan.engine:
        return None
    kind = VllmEngine if job.plan.engine == "vllm" else TransformersEngine
    engine: Engine = kind(job.config, job.plan, job.architecture, job.ranks, job.eos_ids)
    job.cleanup.callback(engine.close)
    return engine


def build_sampler(job: Job, engine: Engine | None, sync: WeightSync, trainer: Trainer | None = None) -> Sampler:
    config = job.config
    tokenizer = load_tokenizer(replace(config, chat_template=None)) if config.stop or config.thinking_budget else None
    stops = StopStrings(config.stop, tokenizer) if config.stop else None
    thinking = ThinkingTokens(tokenizer, job.eos_ids) if config.thinking_budget else None
    logprobs = trainer.logprobs if trainer else None
    return Sampler(engine, sync.current, job.link, job.ranks, config.seed, job.eos_ids, stops, logprobs, thinking)


def generate(job: Job) -> None:
    """A rollout rank's life. It decodes what the coordinator sends, and loads each broadcast between two tokens."""
    engine = build_engine(job)
    sync = WeightSync(None, job.architecture, job.plan, job.ranks)
    sampler = build_sampler(job, engine, sync)
    job.begin()
    sampler.generate_until_batch()  # none ever comes


def rollout(config: Config, owns_process: bool = False) -> None:
    """In a single process it returns or raises, and can be called again. Under torchrun it ends the process."""
    if config.replay or config.wandb:
        raise UserError(f"{'--replay' if config.replay else '--wandb'} is for train.py. Remove it.")
    if config.eval_data and "data" in config.given:
        raise UserError("rollout.py samples either --data or --eval-data. Leave one out.")
    # Its run is one evaluation. An evaluation's flag that is not given follows that of training.
    as_in_training: dict[str, Any] = {
        "eval_samples": config.group_size,
        "eval_temperature": config.temperature,
        "eval_top_p": config.top_p,
        "eval_top_k": config.training_top_k,
        "eval_max_new_tokens": config.max_new_tokens,
    }
    config = Config(**as_in_training | {name: value for name, value in config.given.items() if name != "loss"})
    run_job(config, generate, training=False, owns_process=owns_process)


if __name__ == "__main__":
    run_script(rollout, flags)
