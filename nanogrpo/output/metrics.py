"""The numbers in metrics.jsonl, from groups and spans. docs/running.md says what each means."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, stdev

from nanogrpo.config import Config
from nanogrpo.layout import Plan
from nanogrpo.output.timeline import Span
from nanogrpo.queues import Progress
from nanogrpo.sample import Group, Score


class Means:
    """Running means, by name. A reward of None is a score that failed."""

    def __init__(self, functions: dict[str, list[str]], lowest: dict[str, float]) -> None:
        """`functions` has the names of each source's rewards.

        `lowest` is shared by a whole run: the lowest value so far of each function, and under "" of their sum. A failed
        score counts as that, and at most as 0. Until there is one, a mean with a failed score is not given.
        """
        self.functions = functions
        self.lowest = lowest
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()
        self.failed: Counter[tuple[str, str]] = Counter()  # by name and function

    def add(self, name: str, values: Iterable[float]) -> None:
        for value in values:
            self.sums[name] += value
            self.counts[name] += 1

    def add_rewards(self, name: str, rewards: Iterable[float | None], function: str = "") -> None:
        for reward in rewards:
            self.add(name, [reward or 0])
            if reward is None:
                self.failed[name, function] += 1
            else:
                self.lowest[function] = min(self.lowest.get(function, 0), reward)

    def add_parts(self, prefix: str, group: Group) -> None:
        """Each function's value, and the numbers that it logged."""
        for score in group.scores.values():
            for function in score.parts if score.reward is not None else self.functions[group.prompt.source]:
                self.add_rewards(f"{prefix}reward/{function}", [score.parts.get(function)], function)
            for name, value in score.metrics.items():
                self.add(f"{prefix}reward_logs/{name}", [value])

    def add_calls(self, prefix: str, group: Group) -> None:
        for transcript in group.transcripts.values():
            self.add(f"{prefix}turns", [len(transcript.turns)])
            self.add(f"{prefix}sequences", [len(transcript.conversations)])
            self.add(f"{prefix}tool_calls", [len(transcript.calls)])
            for call in transcript.calls:
                for outcome in "malformed", "error", "time-out":
                    self.add(f"{prefix}tool_{outcome.replace('-', '_')}_share", [call.outcome == outcome])
                self.add(f"{prefix}tool_seconds/{call.name}", [call.seconds] if call.name else [])

    def result(self) -> dict[str, float]:
        result = {name: total / self.counts[name] for name, total in self.sums.items()}
        for (name, function), count in self.failed.items():
            if function in self.lowest:
                result[name] += count * self.lowest[function] / self.counts[name]
            else:
                del result[name]
        return result


class Sampled(Means):
    """All that the engines and the rewards did since the last step, for dropped groups too."""

    def __init__(self, config: Config, functions: dict[str, list[str]], lowest: dict[str, float]) -> None:
        super().__init__(functions, lowest)
        self.config = config
        self.tokens = self.decode_steps = self.recomputed = self.errors = 0

    def add_progress(self, report: Progress, kv_tokens: int, cached: Callable[[int], float]) -> None:
        self.tokens += report.tokens
        self.decode_steps += report.decode_steps
        self.recomputed += sum(len(sample) for sample in report.partial_rollouts if len(sample.response_tokens))
        if report.contexts:
            self.add("kv_cache_use", [min(1, sum(map(cached, report.contexts.values())) / kv_tokens)])

    def add_group(self, group: Group) -> None:
        self.errors += len(group.samples) - len(group.rewards)
        kind = kind_of(group, self.config)
        self.add("flat_group_share", [kind in ("flat", "all right", "all wrong")])
        self.add("flat_all_right_share", [kind == "all right"])
        self.add("flat_all_wrong_share", [kind == "all wrong"])
        self.add("dropped_group_share", [group.outcome != "kept"])
        self.add_calls("", group)
        for name in "sampled_reward", f"source/{group.prompt.source}/reward":
            self.add_rewards(name, (score.reward for score in group.scores.values()))
        sequences = group.sequences
        self.add("sampled_response_length", (sample.drawn_length for sample in sequences))
        self.add("sampled_length_with_replies", (sample.response_length for sample in sequences if group.transcripts))
        self.add("budget_reached_share", (one.budget_reached for one in sequences if one.decoding.thinking_budget))
        self.add("sampled_cut_off_share", (not sample.finished for sample in sequences))
        self.add_parts("", group)

    def add_skipped(self, source: str, reward: float, parts: dict[str, float]) -> None:
        """A prompt that --skip-flat passes over counts with the rewards that it last had."""
        figures = {"sampled_reward": reward, f"source/{source}/reward": reward}
        for name, value in (figures | {f"reward/{function}": value for function, value in parts.items()}).items():
            self.add(name, [value] * self.config.group_size)

    def result(self) -> dict[str, float]:
        engines = {"generated_tokens": self.tokens, "engine_batch_size": self.tokens / max(self.decode_steps, 1)}
        return {**super().result(), **engines, "recomputed_tokens": self.recomputed, "reward_errors": self.errors}


class Evaluated(Means):
    """Mean reward and pass@k of each set. A sample that could not be scored or drawn counts, and does not pass."""

    def __init__(
        self,
        functions: dict[str, list[str]],
        lowest: dict[str, float],
        pass_reward: float | None,
        unsampled: dict[str, int],
    ) -> None:
        """With no `pass_reward`, a sample passes by its correctness, so that a format reward alone cannot."""
        super().__init__(functions, lowest)
        self.pass_reward = pass_reward
        self.has_pass_mark: set[str] = set()  # the sets in which a sample can be said to pass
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
                    self.add_rewards(f"eval/{source}/reward/{function}", [None] * count, function)
        self.add_prompt(source, hash(group.prompt.text), list(group.scores.values()))
        name = f"eval/{source}"
        self.add(f"{name}/response_length", (sample.drawn_length for sample in group.sequences))
        self.add(f"{name}/cut_off_share", (not sample.finished for sample in group.sequences))
        with_budget = [one for one in group.sequences if one.decoding.thinking_budget]
        self.add(f"{name}/budget_reached_share", (one.budget_reached for one in with_budget))
        self.add(f"{name}/error_share", (score.reward is None for score in group.scores.values()))
        self.add_parts(f"{name}/", group)
        self.add_calls(f"{name}/", group)

    def add_prompt(self, source: str, key: object, scores: list[Score]) -> None:
        rewards = [score.reward for score in scores]
        self.sets[source].setdefault(key, []).extend(rewards)
        self.add_rewards(f"eval/{source}/reward", rewards)
        if self.pass_reward is not None or any(score.correctness is not None for score in scores):
            self.has_pass_mark.add(source)
        count = len(scores)
        misses = sum(not passes(score, self.pass_reward) for score in scores)
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            # The chance that k of the samples, drawn without replacement, are not all misses.
            self.add(f"eval/{source}/pass@{k}", [1 - math.comb(misses, k) / math.comb(count, k)])

    def result(self) -> dict[str, float]:
        result = super().result()
        for source in self.sets.keys() - self.has_pass_mark:
            result = {name: value for name, value in result.items() if not name.startswith(f"eval/{source}/pass@")}
        if not self.sets or "" not in self.lowest:
            return result
        for source, prompts in self.sets.items():
            means = [fmean(self.lowest[""] if one is None else one for one in rewards) for rewards in prompts.values()]
            result[f"eval/{source}/reward_stderr"] = stdev(means) / len(means) ** 0.5 if len(means) > 1 else math.nan
        return {"eval_reward": fmean(result[f"eval/{name}/reward"] for name in self.sets), **result}


def passes(score: Score, pass_reward: float | None) -> bool:
    value, mark = (score.correctness, 1) if pass_reward is None else (score.reward, pass_reward)
    return value is not None and value >= mark


def kind_of(group: Group, config: Config) -> str:
    """Its outcome, but a group of equal rewards is "all right", "all wrong", or else just "flat"."""
    if group.outcome != "flat" and (group.outcome == "failed" or len(set(group.rewards)) > 1):
        return str(group.outcome).replace("out_of_band", "outside --pass-rate")
    scores = group.scores.values()
    if all(passes(score, config.given_pass_reward) for score in scores):
        return "all right"
    if config.given_pass_reward is None:
        return (
            "all wrong" if all(score.correctness is not None and score.correctness <= 0 for score in scores) else "flat"
        )
    return "flat" if any(passes(score, config.pass_reward) for score in scores) else "all wrong"


def of_batch(step: int, groups: list[Group]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.sequences]
    lengths = [sample.drawn_length for sample in samples]
    return {
        "reward": fmean(sample.reward for group in groups for sample in group.samples.values()),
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
