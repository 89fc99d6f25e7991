"""Held-out reward against tokens generated, over several seeds: python -m bench.learning

Every run starts from one tiny model, and passes over the same prompts of bench/sorting.py as often, at one learning
rate. Generation runs as far ahead as --max-staleness allows, as it does when the trainers set the pace.
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import sorting
from bench.teaching import save_rows
from nanogrpo.config import Config
from nanogrpo.errors import quiet_libraries
from nanogrpo.policy.pretrained import StoredWeights, weight_files
from nanogrpo.scheduler import Scheduler
from nanogrpo.train import train

Curve = list[tuple[float, float]]  # tokens generated, and held-out reward

RUNS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "`--max-staleness 0`": dict(max_staleness=0),
    "`--trust-region 1`": dict(trust_region=1),
    "`--skip-flat`": dict(skip_flat=True),
    "`--max-staleness 8`": dict(max_staleness=8),
    "`--max-staleness 8 --trust-region 1`": dict(max_staleness=8, trust_region=1),
}
ROWS = sorting.distinct_rows(628)
HELD_OUT, TRAINING = ROWS[:500], ROWS[500:]
TEACHING = dict(steps=800, slips=0.2)
PROMPTS, GROUP, NEW_TOKENS = 4, 8, sorting.LONGEST + 2
EVALUATE_EVERY = 10  # steps


def ours(model: Path, lr: float, epochs: int, seed: int, flags: dict[str, Any]) -> tuple[Curve, list[dict[str, Any]]]:
    """With the run's metrics."""
    all_are_scored = property(lambda self: bool(self.live) and all(group.outcome for group in self.live.values()))
    with tempfile.TemporaryDirectory() as out, patch.object(Scheduler, "batch_is_ready", all_are_scored):
        task: dict[str, Any] = dict(model=model, data=model / "train.jsonl", reward=f"{sorting.__file__}:is_right")
        task |= dict(prompts_per_step=PROMPTS, group_size=GROUP, max_prompt_tokens=32, max_new_tokens=NEW_TOKENS)
        task |= dict(engine="transformers", reward_workers=1, save_every=EVALUATE_EVERY, keep_checkpoints=1000)
        with contextlib.redirect_stdout(io.StringIO()):
            train(Config(**task, **flags, lr=lr, epochs=epochs, seed=seed, out=out))
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        policy, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
        curve = [(0.0, sorting.expected_reward(policy, tokenizer, HELD_OUT))]
        for checkpoint in sorted(Path(out, "checkpoints").iterdir()):
            policy.load_state_dict(dict(StoredWeights(weight_files(str(checkpoint))).whole(policy.config)))
            tokens = sum(line["generated_tokens"] for line in lines if line["step"] <= int(checkpoint.name[5:]))
            curve.append((tokens, sorting.expected_reward(policy, tokenizer, HELD_OUT)))
    return curve, lines


def trls(model: Path, lr: float, epochs: int, seed: int) -> Curve:
    """GRPOTrainer with its own defaults for the loss. It is on-policy, and keeps flat groups."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    policy, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    curve = [(0.0, sorting.expected_reward(policy, tokenizer, HELD_OUT))]
    lengths: list[int] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [sorting.is_right(turns[0]["content"], one) for turns, one in zip(completions, answer)]

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % (2 * EVALUATE_EVERY) == 0 or state.global_step == state.max_steps:
                curve.append((sum(lengths), sorting.expected_reward(policy, tokenizer, HELD_OUT)))

    rows = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in TRAINING])
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        settings = dict(per_device_train_batch_size=PROMPTS * GROUP, num_generations=GROUP, seed=seed, bf16=False)
        settings |= dict(max_completion_length=NEW_TOKENS, num_train_epochs=epochs, gradient_checkpointing=False)
        quiet = dict(save_strategy="no", report_to="none", disable_tqdm=True)
        config = GRPOConfig(out, learning_rate=lr, lr_scheduler_type="constant", use_cpu=True, **settings, **quiet)
        GRPOTrainer(policy, reward, config, rows, processing_class=tokenizer, callbacks=[Evaluate()]).train()
    return curve


def with_error(values: list[float], form: str = ".3f") -> str:
    return f"{fmean(values):{form}} ± {stdev(values) / len(values) ** 0.5:{form}}"


def tokens_to_reach(curve: Curve, reward: float) -> float:
    """NaN if it never does."""
    tokens, rewards = np.array(curve).T
    return float(np.interp(reward, np.maximum.accumulate(rewards), tokens, right=np.nan))


def report(curves: dict[str, list[Curve]]) -> None:
    start = curves["defaults"][0][0][1]
    budget = min(curve[-1][0] for name in curves for curve in curves[name])
    target = min(max(reward for _, reward in curve) for name in ("defaults", "`--skip-flat`") for curve in curves[name])
    budgets = budget / 2, budget
    print(f"\nThe model starts at {start:.3f}. Tokens are in thousands.\n")
    columns = [*(f"reward at {tokens / 1000:.0f}" for tokens in budgets), "at the end", "tokens by then"]
    print(f"| | {' | '.join(columns)} | tokens to reach {target:.3f} |\n{'|---' * 6}|")
    for name, some in curves.items():
        cells = [with_error([float(np.interp(tokens, *zip(*curve))) for curve in some]) for tokens in budgets]
        cells += [
            with_error([curve[-1][1] for curve in some]),
            with_error([curve[-1][0] / 1000 for curve in some], ".0f"),
        ]
        needed = [tokens_to_reach(curve, target) / 1000 for curve in some]
        missed = int(np.isnan(needed).sum())
        cells.append(f"{missed} seeds never" if missed else with_error(needed, ".0f"))
        print(f"| {name} | {' | '.join(cells)} |")


def main(seeds: int = 5, epochs: int = 6, lr: float = 3e-4) -> None:
    quiet_libraries()
    torch.set_num_threads(1)
    curves: dict[str, list[Curve]] = {name: [] for name in [*RUNS, "TRL"]}
    with tempfile.TemporaryDirectory() as folder:
        model = sorting.save_model(Path(folder), **TEACHING)
        save_rows(model / "train.jsonl", TRAINING)
        for name, flags in RUNS.items():
            for seed in range(seeds):
                curve, lines = ours(model, lr, epochs, seed, flags)
                curves[name].append(curve)
                shown = ("flat_group_share", "max_staleness", "masked_share", "logprob_gap")
                means = ", ".join(f"{key} {fmean(line[key] for line in lines if key in line):.3g}" for key in shown)
                print(f"{name}, seed {seed}: {curve[-1][1]:.3f} after {len(lines)} steps; {means}", flush=True)
        curves["TRL"] = [trls(model, lr, epochs, seed) for seed in range(seeds)]
    report(curves)


if __name__ == "__main__":
    tyro.cli(main)
