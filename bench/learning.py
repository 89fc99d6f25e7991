"""What it costs to reach a fixed held-out reward, beside TRL: python -m bench.learning

An arm has one or more settings. Each is tried at every rate of one grid on one seed, and the five best on three more.
The winner is then run on eight other seeds. Cost is counted in tokens generated, and in modelled time, which adds every
forward and backward pass. Generation runs as far ahead as the scheduler lets it, as when the trainers set the pace.
"""

import contextlib
import json
import math
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.learning_tasks import TASKS
from nanogrpo.config import Config
from nanogrpo.errors import UserError, quiet_libraries
from nanogrpo.model import Policy
from nanogrpo.policy.weights import gather
from nanogrpo.scheduler import Scheduler
from nanogrpo.train import train
from nanogrpo.trainer import Trainer
from nanogrpo.transformers_engine import TransformersEngine
from testbed.rows import save_rows

FORWARD_COST = 1.3 / 3  # of a token, in generated tokens. A backward pass costs twice that. See docs/benchmarks.md.
RATES = 3e-4, 1e-3, 1e-4
TUNING_SEEDS, SEEDS = range(100, 104), range(8)
FINALISTS = 5
GROUP = 8
ROWS = {"sorting": ("sorting", 4), "search": ("search", 4), "large": ("sorting", 64)}  # a task, and prompts a step
FAST = dict(negative_weight=0, minibatches=4, loss_mean="sample", trust_region=0.1)
ARMS: dict[str, list[dict[str, Any]]] = {
    "TRL, defaults": [{}],
    "defaults": [{}],
    "best": [FAST | dict(passes=2), FAST | dict(passes=2, trust_region=0.05), FAST, FAST | dict(minibatches=1)],
    "TRL, best": [
        dict(num_iterations=iterations, steps_per_generation=steps, loss_type=loss)
        for steps, iterations, loss in product((4, 1), (2, 1), ("grpo", "dapo"))
    ],
    "0.2's defaults": [dict(skip_flat=False, lead=4)],
    "`--trust-region 0.1`": [dict(trust_region=0.1)],
    "no reward, lower entropy": [dict(keep_flat_groups=True, sharpen=True)],
}


class Ended(Exception):
    pass


@dataclass
class Run:
    """It counts costs, and evaluates whenever they have grown by a fifth. It ends at the target or at `most_cost`."""

    folder: Path
    row: str
    most_cost: float
    tokens: int = 0
    cost: float = 0.0
    curve: list[tuple[float, float, float]] = field(default_factory=list)  # tokens, cost and held-out reward

    def __post_init__(self) -> None:
        self.task = TASKS[ROWS[self.row][0]]
        self.model = AutoModelForCausalLM.from_pretrained(self.folder)
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.prompts = [row["prompt"] for row in self.task.rows()[1]]
        self.curve.append((0, 0, json.loads((self.folder / "start.json").read_text())["1"]))

    def generated(self, tokens: int) -> None:
        self.tokens += tokens
        self.cost += tokens

    def fed(self, tokens: int, logprobs: torch.Tensor) -> None:
        def backward(_: torch.Tensor) -> None:
            self.cost += 2 * FORWARD_COST * tokens

        self.cost += FORWARD_COST * tokens
        if logprobs.requires_grad:
            logprobs.register_hook(backward)

    def stepped(self, weights: Any) -> None:
        if self.cost >= max(1.2 * self.curve[-1][1], self.task.most_cost / 40):
            self.model.load_state_dict(dict(weights()))
            reward = self.task.rewards(self.model, self.tokenizer, self.prompts).mean().item()
            self.curve.append((self.tokens, self.cost, reward))
            if reward >= self.task.target or self.cost >= self.most_cost or reward < self.curve[0][2] / 4:
                raise Ended

    def result(self) -> dict[str, Any]:
        """A run that misses the target is charged the task's whole limit."""
        tokens, costs, rewards = np.array(self.curve[-2:]).T
        if rewards[-1] < self.task.target:
            charged = self.task.most_cost * tokens[-1] / max(costs[-1], 1)
            return dict(
                tokens=charged,
                cost=self.task.most_cost,
                missed=True,
                collapsed=bool(rewards[-1] < self.curve[0][2] / 2),
            )
        passed = self.task.rewards(self.model, self.tokenizer, self.prompts[:128] * 8).view(8, -1).amax(0).mean().item()
        at_target = [float(np.interp(self.task.target, rewards, values)) for values in (tokens, costs)]
        return dict(tokens=at_target[0], cost=at_target[1], missed=False, collapsed=False, pass_at_8=passed)


def ours(run: Run, lr: float, seed: int, lead: int = 0, sharpen: bool = False, **flags: Any) -> None:
    def decode(engine: TransformersEngine, step: Any = TransformersEngine.step) -> Any:
        run.generated(len(outputs := step(engine)))
        return outputs

    def forward(policy: Policy, row: Any, *args: Any, call: Any = Policy.forward, **kwargs: Any) -> Any:
        result = call(policy, row, *args, **kwargs)
        run.fed(len(row.targets), result[0])
        return result

    def step(trainer: Trainer, *args: Any, call: Any = Trainer.step) -> Any:
        metrics = call(trainer, *args)
        run.stepped(lambda: gather(trainer.policy, torch.device("cpu"), torch.float32))
        return metrics

    all_are_scored = property(lambda self: bool(self.live) and all(group.outcome for group in self.live.values()))
    patches: list[Any] = [patch.object(TransformersEngine, "step", decode), patch.object(Policy, "forward", forward)]
    patches += [patch.object(Trainer, "step", step), patch.object(Scheduler, "batch_is_ready", all_are_scored)]
    patches += [
        patch("nanogrpo.runtime.engine_check.CHECKED_VERSIONS", 0),
        patch("nanogrpo.output.training.TrainingMonitor.view"),
    ]
    if lead:
        patches.append(patch.object(Scheduler, "adjust_lead", lambda self: setattr(self, "lead", lead)))
    if sharpen:
        patches.append(patch("nanogrpo.loss.token_losses", lambda tokens, _: (tokens.entropy, tokens.entropy < 0)))
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as out:
        list(map(stack.enter_context, patches))
        flags |= dict(model=run.folder, data=run.folder / "train.jsonl", prompts_per_step=ROWS[run.row][1])
        flags |= dict(reward="search" if run.row == "search" else "testbed/sorting.py:is_right")
        flags |= dict(max_prompt_tokens=32, max_new_tokens=run.task.new_tokens, engine="transformers", reward_workers=1)
        with contextlib.suppress(UserError):  # a guard has stopped it
            train(Config(**flags, lr=lr, seed=seed, steps=10**5, save_every=0, out=out))


def trls(run: Run, lr: float, seed: int, steps_per_generation: int = 1, **settings: Any) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Counting(GRPOTrainer):
        def _get_per_token_logps_and_entropies(
            self, model: Any, ids: Any, mask: Any, kept: int, *a: Any, **k: Any
        ) -> Any:
            result = super()._get_per_token_logps_and_entropies(model, ids, mask, kept, *a, **k)
            run.fed(int(mask[:, -kept:].sum()), result[0])
            return result

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step % (steps_per_generation * args.num_iterations) == 0:
                run.stepped(policy.state_dict)

    def reward(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        run.generated(sum(map(len, completion_ids)))
        responses = [text.removesuffix(tokenizer.eos_token) for text in tokenizer.decode(completion_ids)]
        return [run.task.reward(response, turns[0]["content"]) for response, turns in zip(responses, prompts)]

    policy, tokenizer = AutoModelForCausalLM.from_pretrained(run.folder), AutoTokenizer.from_pretrained(run.folder)
    tokenizer.pad_token = tokenizer.eos_token
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in run.task.rows()[0]])
    settings |= dict(
        per_device_train_batch_size=ROWS[run.row][1] * GROUP // steps_per_generation, num_generations=GROUP
    )
    settings |= dict(
        steps_per_generation=steps_per_generation, max_completion_length=run.task.new_tokens, max_steps=10**6
    )
    settings |= dict(learning_rate=lr, lr_scheduler_type="constant", seed=seed, bf16=False, use_cpu=True)
    settings |= dict(gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True)
    with tempfile.TemporaryDirectory() as out:
        Counting(
            policy, reward, GRPOConfig(out, **settings), rows, processing_class=tokenizer, callbacks=[Evaluate()]
        ).train()


def run_arm(folder: Path, row: str, arm: str, rates: tuple[float, ...]) -> dict[str, Any]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    most_cost = TASKS[ROWS[row][0]].most_cost

    def once(settings: dict[str, Any], lr: float, seed: int, limit: float = math.inf) -> dict[str, Any]:
        run = Run(folder / ROWS[row][0], row, min(limit, most_cost))
        with contextlib.suppress(Ended):
            (trls if arm.startswith("TRL") else ours)(run, lr, seed, **settings)
        return run.result() | {"best_reward": max(reward for *_, reward in run.curve)}

    candidates = list(product(ARMS[arm], rates))
    first: list[dict[str, Any]] = []
    for candidate in candidates:  # one that costs twice as much as the best so far is given up
        first.append(once(*candidate, TUNING_SEEDS[0], limit=2 * min((one["cost"] for one in first), default=math.inf)))
    if all(one["missed"] for one in first):
        return dict(row=row, arm=arm, best_reward=max(one["best_reward"] for one in first))

    least, best = math.inf, candidates[0]
    for index in sorted(range(len(first)), key=lambda index: first[index]["cost"])[:FINALISTS]:
        total = first[index]["cost"]
        for seed in TUNING_SEEDS[1:]:
            total += once(*candidates[index], seed, limit=least - total)["cost"] if total < least else 0
        if total < least:
            least, best = total, candidates[index]
    return dict(row=row, arm=arm, settings=best[0], lr=best[1], runs=[once(*best, seed) for seed in SEEDS])


def with_error(values: list[float], form: str) -> str:
    return f"{fmean(values):{form}} ± {stdev(values) / len(values) ** 0.5:{form}}" if len(values) > 1 else ""


def line_of(result: dict[str, Any]) -> str:
    if not (runs := result.get("runs")):
        return f"| {result['row']} | {result['arm']} | | never: at most {result['best_reward']:.2f} | | | | | |"
    cells = [result["row"], result["arm"], f"{result['lr']:g}"]
    cells += [with_error([run[name] / 1000 for run in runs], ".1f") for name in ("tokens", "cost")]
    cells += [with_error([run["pass_at_8"] for run in runs if not run["missed"]], ".3f")]
    cells += [sum(run["missed"] for run in runs), sum(run["collapsed"] for run in runs), result["settings"] or ""]
    return f"| {' | '.join(map(str, cells))} |"


def prepare(folder: Path, name: str) -> None:
    task = TASKS[name]
    if not (folder / "start.json").exists():
        task.save_model(folder)
        training, held_out = task.rows()
        save_rows(folder / "train.jsonl", training)
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        prompts = [row["prompt"] for row in held_out]
        start = {one: task.rewards(model, tokenizer, prompts, one).mean().item() for one in (0, 0.2, 0.4, 0.7, 1, 1.3)}
        (folder / "start.json").write_text(json.dumps(start))
    start = json.loads((folder / "start.json").read_text())
    print(
        f"{name}: the target is {task.target}. Untrained, by temperature:", {one: round(start[one], 3) for one in start}
    )
    assert max(start.values()) < task.target


def main(
    rows: tuple[str, ...] = tuple(ROWS),
    arms: tuple[str, ...] = tuple(ARMS),
    rates: tuple[float, ...] = RATES,
    processes: int = 2,
) -> None:
    quiet_libraries()
    torch.set_num_threads(1)
    folder = Path("runs/learning-models").resolve()
    for name in dict.fromkeys(ROWS[row][0] for row in rows):
        prepare(folder / name, name)
    print("| row | arm | rate | k tokens | modelled time | pass@8 | missed | collapsed | settings |", flush=True)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for future in [pool.submit(run_arm, folder, row, arm, rates) for row in rows for arm in arms]:
            print(line_of(future.result()), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
