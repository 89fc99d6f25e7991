"""The numbers in metrics.jsonl, from groups and spans. docs/metrics.md says what each means."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from nanogrpo.layout import Plan
from nanogrpo.output.timeline import Span
from nanogrpo.queues import Progress
from nanogrpo.sample import Group, Score


class Means:
    """Running means, by name."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, name: str, values: Iterable[float]) -> None:
        for value in values:
            self.sums[name] += value
            self.counts[name] += 1

    def add_parts(self, prefix: str, group: Group) -> None:
        """Each function's value, and the numbers that it logged."""
        for score in group.scores.values():
            for function, value in score.parts.items():
                self.add(f"{prefix}reward/{function}", [value])
            for name, value in score.metrics.items():
                self.add(f"{prefix}reward_logs/{name}", [value])

    def add_calls(self, prefix: str, group: Group) -> None:
        for transcript in group.transcripts.values():
            self.add(f"{prefix}tool_calls", [len(transcript.calls)])
            for call in transcript.calls:
                for outcome in "malformed", "error", "time-out":
                    self.add(f"{prefix}tool_{outcome.replace('-', '_')}_share", [call.outcome == outcome])
                self.add(f"{prefix}tool_seconds/{call.name}", [call.seconds] if call.name else [])

    def result(self) -> dict[str, float]:
        return {name: total / self.counts[name] for name, total in self.sums.items()}


class Sampled(Means):
    """All that the engines and the rewards did since the last step, for dropped groups too."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = self.decode_steps = self.recomputed = self.errors = 0

    def add_progress(self, report: Progress, kv_tokens: int, cached: Callable[[int], float] = float) -> None:
        self.tokens += report.tokens
        self.decode_steps += report.decode_steps
        self.recomputed += sum(len(sample) for sample in report.handed_back if len(sample.response_tokens))
        if report.contexts:
            self.add("kv_cache_use", [min(1, sum(map(cached, report.contexts.values())) / kv_tokens)])

    def add_group(self, group: Group, pilot_samples: int | None = None) -> None:
        self.errors += len(group.samples) - len(group.rewards)
        self.add("flat_group_share", [len(set(group.rewards)) == 1])
        self.add("dropped_group_share", [group.outcome != "kept"])
        self.add_calls("", group)
        if pilot_samples:  # each prompt must weigh the same, whether or not the rest was drawn
            group = replace(group, scores={id: group.scores[id] for id in sorted(group.scores)[:pilot_samples]})
        self.add("sampled_reward", group.rewards)
        self.add(f"source/{group.prompt.source}/reward", group.rewards)
        self.add_parts("", group)

    def result(self) -> dict[str, float]:
        engines = {"generated_tokens": self.tokens, "engine_batch_size": self.tokens / max(self.decode_steps, 1)}
        return {**super().result(), **engines, "recomputed_tokens": self.recomputed, "reward_errors": self.errors}


class Evaluated(Means):
    """Mean reward and pass@k of each set. A sample that could not be scored is counted apart, and does not pass."""

    def __init__(self) -> None:
        super().__init__()
        self.sets: dict[str, None] = {}  # their names, in order

    def add_group(self, group: Group, pass_reward: float | None) -> None:
        """With no `pass_reward`, a sample passes by its correctness, so that a format reward alone cannot."""
        self.sets[group.prompt.source] = None
        name = f"eval/{group.prompt.source}"
        count = len(group.samples)
        self.add(f"{name}/reward", group.rewards)
        self.add(f"{name}/response_length", (sample.drawn_length for sample in group.samples.values()))
        self.add(f"{name}/error_share", (score.reward is None for score in group.scores.values()))
        self.add_parts(f"{name}/", group)
        self.add_calls(f"{name}/", group)
        misses = sum(not _passes(score, pass_reward) for score in group.scores.values())
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            # The chance that k of the samples, drawn without replacement, are not all misses.
            self.add(f"{name}/pass@{k}", [1 - math.comb(misses, k) / math.comb(count, k)])

    def result(self) -> dict[str, float]:
        sets = super().result()
        rewards = [sets[key] for name in self.sets if (key := f"eval/{name}/reward") in sets]
        return {"eval_reward": fmean(rewards) if rewards else math.nan, **sets} if sets else {}


def _passes(score: Score, pass_reward: float | None) -> bool:
    if pass_reward is None and score.correctness is not None:
        return score.correctness >= 1
    return score.reward is not None and score.reward >= (1 if pass_reward is None else pass_reward)


def of_batch(step: int, groups: list[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples.values()]
    lengths = [sample.drawn_length for sample in samples]
    return {
        "reward": fmean(sample.reward for sample in samples),
        "response_tokens": sum(lengths),
        "response_length": fmean(lengths),
        "response_length_max": max(lengths),
        "cut_off_share": fmean(not sample.finished for sample in samples),
        "max_staleness": step - 1 - min(sample.version for sample in samples),
    }


def of_time(
    spans: list[Span], seconds: float, line: dict[str, float], flops: float, plan: Plan, peak: float | None
) -> dict[str, float]:
    by_phase: dict[str, float] = defaultdict(float)
    for span in spans:
        by_phase[span.phase] += span.end - span.start
    training = [(span.start, span.end) for span in spans if span.phase == "training" and span.rank == 0]
    generating = [span for span in spans if span.phase == "generating"]
    overlap = sum(max(0, min(span.end, end) - max(span.start, start)) for span in generating for start, end in training)
    flops_per_second = flops / max(by_phase["training"], 1e-9)
    return {
        "step_seconds": seconds,
        "idle_share": by_phase["waiting"] / sum(by_phase.values()),
        "train_seconds": by_phase["training"] / plan.trainers,
        "sync_seconds": by_phase["syncing"] / plan.gpus,
        "overlap_seconds": overlap,
        "generated_tokens_per_gpu_second": line["generated_tokens"] / seconds / plan.gpus,
        "trained_tokens_per_gpu_second": line["response_tokens"] / seconds / plan.gpus,
        "train_tflops_per_gpu": flops_per_second / 1e12,
        **({"mfu": flops_per_second / peak} if peak else {}),
    }
