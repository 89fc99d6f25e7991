"""Changes of flags that would make a job faster. Each is planned before it is offered."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.config import Config, as_flag, check, check_for_training
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.planning.hardware import Hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.planning.timing import flat_share, step_time

LEAST_GAIN = 1.03
Change = dict[str, Any]


@dataclass(frozen=True)
class Advisor:
    config: Config
    architecture: PreTrainedConfig
    hardware: Hardware
    plan: Plan

    def speed_ups(self) -> list[tuple[str, float]]:
        """For --plan: flags, each with its ratio of trained tokens a second, best first."""
        config = self.config
        changes: list[Change] = [{"kl_coef": 0}, {"fast": True}, {"lend": True}, {"minibatches": 1}]
        changes += [{"pilot_samples": config.pilot_samples or 4}, {"max_staleness": 2 * config.max_staleness or 4}]
        changes += [{"rollout_gpus": None}, {"ep": None}]
        return self.accepted(changes)

    def against(self, loss: str, share: float) -> str:
        """For the verdict: what helps against a loss that took this share of all ranks' time."""
        changes, is_modelled = self.remedies(loss)
        found = self.accepted(changes, is_modelled and self.hardware.is_gpu)[:2]
        if not found:
            return "No flag was found that would help."
        if is_modelled and self.hardware.is_gpu:
            return f"Try {', or '.join(f'{flags} (an estimated {gain:.2f} times as fast)' for flags, gain in found)}."
        bound = f", to be up to {1 / (1 - share):.2f} times as fast" if 0 < share < 1 else ""
        return f"Try {' or '.join(flags for flags, _ in found)}{bound}."

    def remedies(self, loss: str) -> tuple[list[Change], bool]:
        """By a key of timeline.ADVICE, and whether the time model knows their effect."""
        config = self.config
        plan = self.plan
        staler = {"max_staleness": 2 * config.max_staleness or 4}
        larger = {"prompts_per_step": 2 * config.prompts_per_step}
        more_rollout, less_rollout = ({"rollout_gpus": plan.rollout_gpus + sign * plan.engine_tp} for sign in (1, -1))
        modelled: dict[str, list[Change]] = {
            "on-policy": [staler, {"rollout_gpus": 0}],
            "trainers": [less_rollout, {**less_rollout, "lend": True}],
            "long answers": [staler, larger, more_rollout],
            "empty engines": [staler, larger],
            "generation": [{"lend": True}, more_rollout],
            "syncing": [larger],
            "waking": [larger, more_rollout],
            "sleeping": [larger, more_rollout],
        }
        others: dict[str, list[Change]] = {
            "rewards": [{"reward_workers": 2 * config.reward_workers}],
            "tools": [{"tool_workers": 2 * config.tool_workers}, staler],
            "evaluation": [{"eval_every": 2 * config.eval_every}],
            "saving": [{"save_every": 2 * config.save_every}],
            "the end": [{"epochs": 2 * config.epochs} if config.epochs else {"steps": 2 * (config.steps or 100)}],
        }
        return modelled.get(loss) or others[loss], loss in modelled

    def accepted(self, changes: list[Change], must_gain: bool = True) -> list[tuple[str, float]]:
        """Those that change something and that the planner takes."""
        found: dict[Plan | str, tuple[str, float]] = {}
        for change in changes:
            change = {name: value for name, value in change.items() if getattr(self.config, name) != value}
            other = replace(self.config, **change)
            try:
                check(other)
                check_for_training(other)
                plan = make_plan(replace(other, force=False), self.architecture, self.hardware) if change else None
            except UserError:
                continue
            if plan:
                gain = self.speed(other, plan) / self.speed(self.config, self.plan) if must_gain else LEAST_GAIN
                flags = " ".join(
                    as_flag(n, getattr(plan, n) if value is None else value) for n, value in change.items()
                )
                found[flags] = flags, gain
        return sorted((pair for pair in found.values() if pair[1] >= LEAST_GAIN), key=lambda pair: -pair[1])

    def speed(self, config: Config, plan: Plan) -> float:
        time = step_time(config, self.architecture, self.hardware, plan)
        return time.trained_tokens / time.seconds


def with_measurements(config: Config, lines: list[dict[str, Any]], drawn_first: int) -> Config:
    """Fill in --expect-tokens and --expect-flat from a run's last metrics. Its groups began with `drawn_first`."""

    def mean(name: str) -> float | None:
        values = [line[name] for line in lines[-10:] if line.get(name) is not None]
        return sum(values) / len(values) if values else None

    if config.expect_tokens is None and (length := mean("response_length")):
        config = replace(config, expect_tokens=max(1, round(length)))
    if config.expect_flat is None and (flat := mean("flat_group_share")) is not None:
        config = replace(config, expect_flat=round(min(flat_share(config.group_size, drawn_first, flat), 0.99), 2))
    return config
