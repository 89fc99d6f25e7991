"""SIMULATED throughput at the recipes' sizes: the real scheduler and planner, on a model of the GPUs' costs.

    python -m bench.simulate [--recipes NAME ...]    the README's job is named readme

The costs are the assumptions at the top of nanogrpo/planning/timing.py. None has been checked on a GPU.
"""

from dataclasses import replace
from typing import Any

import tyro

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.planning.timing import step_time
from testbed.simulation import Job, Result, Simulation, countdown

README_MODEL = "Qwen/Qwen3-8B"
JOBS = [
    countdown("H100"),
    countdown("A100-80G"),
    Job("one-gpu", 1, "RTX 4090", mean=1500, sigma=0.8),
    Job("qwen3-8b-lora", 1, "H100", mean=4000, sigma=0.8),
    Job("qwen3-8b", 8, "A100-80G", mean=3000, sigma=0.7),
    Job("qwen3-1.7b-16k", 8, "H800", mean=1000, sigma=1.1),
    Job("qwen2.5-7b-12k", 8, "H100", mean=3000, sigma=0.8),
    Job("qwen3-30b-32k", 32, "A100-80G", mean=8000, sigma=0.8),
]


def compare(job: Job, max_staleness: int) -> tuple[str, str]:
    """A row of each table."""
    task: Any = {"recipe": job.recipe} if job.recipe else {"model": README_MODEL}
    config = Config(**task, gpu=job.gpu, eval_every=0, max_staleness=max_staleness)
    name = f"`{job.recipe}`" if job.recipe else "the README's job"

    def speed(full_cache: bool = False, **changes: Any) -> float:
        try:
            return Simulation(job, replace(config, **changes), full_cache).run().speed
        except UserError:
            return 0  # it does not divide or fit

    default = Simulation(job, config)  # the planner is not told how long the answers are
    plan = default.plan
    result: Result = default.run()
    told = replace(config, expect_tokens=round(result.mean_length), expect_flat=job.flat) if job.recipe else config
    estimate = step_time(told, default.costs.architecture, default.costs.hardware, plan).seconds

    splits = [(count, lend) for count in range(0, job.gpus, max(1, job.gpus // 8)) for lend in (True, False)]
    best, rollout, lend = max((speed(rollout_gpus=count, lend=lend), count, lend) for count, lend in splits)
    first = (
        f"| {name}, {job.gpus} x {job.gpu} | {job.mean if job.recipe else config.expected_tokens:,} "
        f"| {result.speed:,.0f} ({plan.trainers} + {plan.rollout_gpus}) | {result.idle_share:.1%} "
        f"| {best:,.0f} ({job.gpus - rollout} + {rollout}{'' if lend else ', no lending'}) | {result.speed / best:.2f} "
        f"| {result.step_seconds:,.0f} | {estimate:,.0f} |"
    )

    def colocated(**changes: Any) -> float:
        sizes = [size for size in (1, 2, 4, 8) if size <= job.gpus]
        return max(speed(True, rollout_gpus=0, max_staleness=0, engine_tp=size, **changes) for size in sizes)

    replacing = colocated()
    oversampling = colocated(keep_flat_groups=True, prompts_per_step=round(config.prompts_per_step / (1 - job.flat)))
    ours = result.speed, speed(fast=True)
    ratios = (f"{one:,.0f}: {one / replacing:.2f}, {one / oversampling:.2f}" for one in ours)
    return first, f"| {name}, {job.gpu} | {replacing:,.0f} | {oversampling:,.0f} | {' | '.join(ratios)} |"


def main(recipes: tuple[str, ...] = (), max_staleness: int = Config.max_staleness) -> None:
    print("All figures are SIMULATED: response tokens trained for each second and GPU.\n", flush=True)
    splits, baselines = zip(
        *(compare(job, max_staleness) for job in JOBS if (job.recipe or "readme") in recipes or not recipes)
    )
    print("| recipe | mean answer | default | idle | best split | ratio | step, s | planner's estimate, s |")
    print("|---" * 8 + "|", *splits, sep="\n")
    print("\n| recipe | colocated, replacing | colocated, oversampling | default | `--fast` |")
    print("|---" * 5 + "|", *baselines, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
