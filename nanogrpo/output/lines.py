"""The wording of the status line, a step's line and an evaluation's line."""

from typing import Any

from nanogrpo.output.metrics import Evaluated
from nanogrpo.scheduler import Scheduler


def describe_work(scheduler: Scheduler, micro_batches: tuple[int, int]) -> str:
    """For the status line."""
    if scheduler.starting:
        return "starting"
    if scheduler.training:
        return f"step {scheduler.taken}: training, {micro_batches[0]}/{micro_batches[1]} micro-batches"
    if scheduler.open_evaluation:
        total = len(scheduler.evaluation)
        return f"step {scheduler.version}: evaluating, {total - scheduler.open_evaluation}/{total} prompts"
    if scheduler.exhausted or scheduler.stopping:
        return "saving"
    samples = [sample for group in scheduler.next_batch for sample in group.samples.values()]
    finished = sum(sample.id not in scheduler.requests and sample.id not in scheduler.episodes for sample in samples)
    phase = "generating" if finished < len(samples) else "scoring"
    return f"step {scheduler.taken + 1}: {phase}, {finished}/{len(samples)} samples"


def describe_step(line: dict[str, Any]) -> str:
    """A step's metrics on one line. The first reward, length and truncated share are of dropped groups too."""
    parts = {name.removeprefix("reward/"): value for name, value in line.items() if name.startswith("reward/")}
    if "reward" in line:
        shown = {**(parts if len(parts) > 1 else {}), "batch": line["reward"]}
        in_brackets = ", ".join(f"{name} {value:.3f}" for name, value in shown.items())
        words = [f"reward {line.get('sampled_reward', line['reward']):.3f} ({in_brackets})"]
    else:  # under --loss sft
        words = [f"loss {line['loss']:.4f}", f"length {line['response_length']:.0f}"]
    formats = {
        "sampled_response_length": "length {:.0f}",
        "sampled_length_with_replies": "with replies {:.0f}",
        "sampled_cut_off_share": "truncated {:.0%}",
        "budget_reached_share": "at budget {:.0%}",
        "dropped_group_share": "dropped {:.0%}",
        "turns": "turns {:.1f}",
        "tool_calls": "calls {:.1f}",
        "entropy": "entropy {:.2f}",
        "kl": "kl {:.1e}",
        "teacher_kl": "teacher kl {:.3f}",
        "grad_norm": "grad {:.3g}",
        "logprob_gap": "gap {:.1e}",
        "max_staleness": "stale {}",
        "idle_share": "idle {:.0%}",
        "step_seconds": "{:.1f} s",
    }
    words += [text.format(line[name]) for name, text in formats.items() if name in line]
    return "  ".join(words)


def describe_evaluation(evaluated: Evaluated) -> str:
    result = evaluated.result()
    sets = []
    for name in evaluated.sets:
        prefix = f"eval/{name}/"
        values = {key.removeprefix(prefix): value for key, value in result.items() if key.startswith(prefix)}
        parts = [f"{key.removeprefix('reward/')} {values[key]:.3f}" for key in values if key.startswith("reward/")]
        words = ["no score"]
        if "reward" in values:
            words = [f"mean reward {values['reward']:.3f} +- {values['reward_stderr']:.3f}".removesuffix(" +- nan")]
        if len(parts) > 1:
            words[0] += f" ({', '.join(parts)})"
        words.append(f"response length {values['response_length']:.0f}")
        words.append(f"truncated {values['cut_off_share']:.0%}")
        words += [f"{count} prompts left out and counted as misses"] if (count := evaluated.unsampled.get(name)) else []
        words += [f"tool calls {values['tool_calls']:.2f}"] if "tool_calls" in values else []
        words += [f"error share {values['error_share']:.3f}"] if values["error_share"] else []
        words += [f"{key} {value:.3f}" for key, value in values.items() if key.startswith("pass@")]
        sets.append(f"{name}: {', '.join(words)}")
    return "; ".join(sets)
