"""The numbers in metrics.jsonl, from groups and spans. docs/metrics.md says what each means."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, stdev

from nanogrpo.layout import Plan
from nanogrpo.output.timeline import Span
from nanogrpo.queues import Progress
from nanogrpo.sample import Group, Score


class Means:
    """Running means, by name. None is a score that failed. It counts as the lowest value seen, and at most as 0."""

    def __init__(self, functions: dict[str, list[str]]) -> None:
        """`functions` has the names of each source's rewards."""
        self.functions = functions
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self.failed: Counter[str] = Counter()
        self.lowest: dict[str, float] = defaultdict(float)

    def add(self, name: str, values: Iterable[float | None]) -> None:
        for value in values:
            self.sums[name] += value or 0
            self.counts[name] += 1
            self.failed[name] += value is None
            self.lowest[name] = min(self.lowest[name], value or 0)

    def add_parts(self, prefix: str, group: Group) -> None:
        """Each function's value, and the numbers that it logged."""
        for score in group.scores.values():
            for function in score.parts if score.reward is not None else self.functions[group.prompt.source]:
                self.add(f"{prefix}reward/{function}", [score.parts.get(function)])
            for name, value in score.metrics.items():
                self.add(f"{prefix}reward_logs/{name}", [value])

    def add_calls(self, prefix: str, group: Group) -> None:
        for transcript in group.transcripts.values():
            self.add(f"{prefix}turns", [sum(message["role"] == "assistant" for message in transcript.messages)])
            self.add(f"{prefix}tool_calls", [len(transcript.calls)])
            for call in transcript.calls:
                for outcome in "malformed", "error", "time-out":
                    self.add(f"{prefix}tool_{outcome.replace('-', '_')}_share", [call.outcome == outcome])
                self.add(f"{prefix}tool_seconds/{call.name}", [call.seconds] if call.name else [])

    def result(self) -> dict[str, float]:
        totals = {name: total + self.failed[name] * self.lowest[name] for name, total in self.sums.items()}
        return {name: total / self.counts[name] for name, total in totals.items()}


class Sampled(Means):
    """All that the engines and the rewards did since the last step, for dropped groups too."""

    def __init__(self, functions: dict[str, list[str]]) -> None:
        super().__init__(functions)
        self.tokens = self.decode_steps = self.recomputed = self.errors = 0

    def add_progress(self, report: Progress, kv_tokens: int, cached: Callable[[int], float]) -> None:
        self.tokens += report.tokens
        self.decode_steps += report.decode_steps
        self.recomputed += sum(len(sample) for sample in report.handed_back if len(sample.response_tokens))
        if report.contexts:
            self.add("kv_cache_use", [min(1, sum(map(cached, report.contexts.values())) / kv_tokens)])

    def add_group(self, group: Group) -> None:
        self.errors += len(group.samples) - len(group.rewards)
        is_flat = group.outcome == "flat" or (group.outcome != "failed" and len(set(group.rewards)) == 1)
        self.add("flat_group_share", [is_flat])
        self.add("dropped_group_share", [group.outcome != "kept"])
        self.add_calls("", group)
        rewards = [score.reward for score in group.scores.values()]
        self.add("sampled_reward", rewards)
        self.add(f"source/{group.prompt.source}/reward", rewards)
        self.add("sampled_response_length", (group.samples[id].drawn_length for id in group.scores))
        self.add("sampled_cut_off_share", (not group.samples[id].finished for id in group.scores))
        self.add_parts("", group)

    def result(self) -> dict[str, float]:
        engines = {"generated_tokens": self.tokens, "engine_batch_size": self.tokens / max(self.decode_steps, 1)}
        return {**super().result(), **engines, "recomputed_tokens": self.recomputed, "reward_errors": self.errors}


class Evaluated(Means):
    """Mean reward and pass@k of each set. A sample that could not be scored or drawn counts, and does not pass."""

    def __init__(self, functions: dict[str, list[str]], pass_reward: float | None, unsampled: dict[str, int]) -> None:
        """With no `pass_reward`, a sample passes by its correctness, so that a format reward alone cannot."""
        super().__init__(functions)
        self.pass_reward = pass_reward
        self.unsampled = unsampled  # by set, the prompts that were left out, such as for their length
        self.sets: dict[str, dict[object, list[float | None]]] = {}  # the rewards of each distinct prompt

    def add_group(self, group: Group) -> None:
        source = group.prompt.source
        count = len(group.samples)
        if source not in self.sets:
            self.sets[source] = {}
            for index in range(self.unsampled.get(source, 0)):
                self.add_prompt(source, index, [Score(None)] * count)
                for function in self.functions[source]:
                    self.add(f"eval/{source}/reward/{function}", [None] * count)
        self.add_prompt(source, hash(group.prompt.text), list(group.scores.values()))
        name = f"eval/{source}"
        self.add(f"{name}/response_length", (sample.drawn_length for sample in group.samples.values()))
        self.add(f"{name}/cut_off_share", (not sample.finished for sample in group.samples.values()))
        self.add(f"{name}/error_share", (score.reward is None for score in group.scores.values()))
        self.add_parts(f"{name}/", group)
        self.add_calls(f"{name}/", group)

    def add_prompt(self, source: str, key: object, scores: list[Score]) -> None:
        rewards = [score.reward for score in scores]
        self.sets[source].setdefault(key, []).extend(rewards)
        self.add(f"eval/{source}/reward", rewards)
        count = len(scores)
        misses = sum(not passes(score, self.pass_reward) for score in scores)
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            # The chance that k of the samples, drawn without replacement, are not all misses.
            self.add(f"eval/{source}/pass@{k}", [1 - math.comb(misses, k) / math.comb(count, k)])

    def result(self) -> dict[str, float]:
        result = super().result()
        for source, prompts in self.sets.items():
            lowest = self.lowest[f"eval/{source}/reward"]
            means = [fmean(lowest if one is None else one for one in rewards) for rewards in prompts.values()]
            result[f"eval/{source}/reward_stderr"] = stdev(means) / len(means) ** 0.5 if len(means) > 1 else math.nan
        return {"eval_reward": fmean(result[f"eval/{name}/reward"] for name in self.sets), **result} if result else {}


def passes(score: Score, pass_reward: float | None) -> bool:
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
