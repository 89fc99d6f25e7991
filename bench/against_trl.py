"""Response tokens trained per second, against TRL's GRPOTrainer on two cores, taking turns.

    pip install trl && python -m bench.against_trl GSM8K.jsonl

Both train on the same prompts, from the start of the first step to the end of the last, with start-up left out.
"""

import json
import re
import tempfile
import time
from typing import Any

import tyro

from bench.jobs import MODEL, TRL_ON_CPU, gsm8k_job, python, tokens_per_second, torchrun, train
from testbed.rewards import never_flat

RANKS = 2


def trl_speed(data: str, steps: int, options: dict[str, Any]) -> float:
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from nanogrpo.config import Config
    from nanogrpo.data.sources import load_data

    ours = load_data(
        Config(data=(data,), reward=("testbed/rewards.py:never_flat",), eval_every=0),
        AutoTokenizer.from_pretrained(MODEL),
    )
    prompts = Dataset.from_list([{"prompt": ours.prompt_at(position).text} for position in range(4 * steps)])
    times = []
    lengths = []

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [never_flat(text) for text in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    with tempfile.TemporaryDirectory() as out:
        # A process for each core, as on our side.
        settings = dict(
            per_device_train_batch_size=8,
            gradient_accumulation_steps=4 // RANKS,
            num_generations=8,
            max_completion_length=192,
            max_steps=steps,
            learning_rate=1e-6,
            beta=0.0,
            **TRL_ON_CPU,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
        )
        GRPOTrainer(MODEL, reward, GRPOConfig(out, **settings | options), prompts, callbacks=[Clock()]).train()
    tokens = torch.tensor(sum(lengths))
    torch.distributed.all_reduce(tokens)
    return tokens.item() / (times[-1] - times[0])


def main(data: str, /, rounds: int = 2, steps: int = 3, trl_options: str = "{}", trl_alone: bool = False) -> None:
    """`trl_options` is JSON for GRPOConfig."""
    if trl_alone:
        print(f"speed {trl_speed(data, steps, json.loads(trl_options)):.2f}")
        return
    print("| round | TRL | nanogrpo | ratio | nanogrpo's idle share, by step |\n|---|---|---|---|---|")
    for number in range(1, rounds + 1):
        alone = ("--steps", steps, "--trl-options", trl_options, "--trl-alone")
        theirs = float(
            re.findall(r"speed (\d+\.\d\d)", python(*torchrun(RANKS), "-m", "bench.against_trl", data, *alone))[0]
        )
        metrics = train(*gsm8k_job(data, steps), ranks=RANKS)
        ours = tokens_per_second(metrics)
        idle = ", ".join(f"{line['idle_share']:.1%}" for line in metrics)
        print(f"| {number} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} | {idle} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
