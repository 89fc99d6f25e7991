"""Where each rank's time goes, and what to do about it.

Ranks only say when they change phase, which takes no GPU synchronization. The coordinator knows why one is waiting.
"""

import json
import os
from collections import defaultdict, deque
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from nanogrpo.layout import Plan
from nanogrpo.scheduler import Scheduler

# What lost time is called in the verdict, and what tends to help.
ADVICE = {
    "rewards": ("waited for rewards", "Raise --reward-workers, or make the reward function faster."),
    "tools": ("waited for tools", "Raise --tool-workers or --max-staleness, or make the tools faster."),
    "on-policy": (
        "waited for the trainers, as --max-staleness 0 demands",
        "Raise --max-staleness, or set --rollout-gpus 0.",
    ),
    "trainers": (
        "waited for the trainers, with the next batch ready",
        "There are too few trainers: lower --rollout-gpus.",
    ),
    "long answers": (
        "waited on the staleness limit behind unfinished answers",
        "Raise --max-staleness, or lower --max-new-tokens.",
    ),
    "generation": ("waited for samples to be generated", "Drop --no-lend, or raise --rollout-gpus."),
    "evaluation": ("waited for evaluations to end", "Raise --eval-every, or lower --eval-max-new-tokens."),
    "the end": ("waited for the last steps", "That shrinks with more --steps."),
    "syncing": ("spent on weight sync", "Raise --prompts-per-step, so that it comes less often."),
    "waking": ("spent on waking engines", "Raise --prompts-per-step or --rollout-gpus."),
    "sleeping": ("spent on putting engines to sleep", "Raise --prompts-per-step or --rollout-gpus."),
    "saving": ("spent on saving", "Raise --save-every, or put --out on a faster disk."),
}
NOTABLE_LOSS = 0.1  # of all ranks' time
NEARLY_EMPTY = 0.25  # of an engine's cache, and of the samples that it can decode together


class Span(NamedTuple):
    rank: int
    phase: str
    cause: str | None  # what a waiting rank waited for
    start: float
    end: float


class Timeline:
    def __init__(self, plan: Plan, now: float) -> None:
        self.plan = plan
        self.open = [("starting", now)] * plan.gpus
        self.cause = "long answers"
        self.unread: list[Span] = []
        self.recent: deque[Span] = deque(maxlen=400 * plan.gpus)  # for the chart
        self.seconds: dict[tuple[bool, str], float] = defaultdict(float)  # by (is a trainer, phase or cause)

    def enter(self, rank: int, phase: str, at: float) -> None:
        before, since = self.open[rank]
        if at > since:
            self.unread.append(Span(rank, before, self.cause if before == "waiting" else None, since, at))
        self.open[rank] = phase, max(at, since)

    def blame(self, cause: str, at: float) -> None:
        """From now on, this is what waiting ranks wait for."""
        if cause != self.cause:
            for rank, (phase, _) in enumerate(self.open):
                if phase == "waiting":
                    self.enter(rank, phase, at)
            self.cause = cause

    def cut(self, at: float, counts: bool = True) -> list[Span]:
        """All ranks' spans since the last cut."""
        for rank, (phase, _) in enumerate(self.open):
            self.enter(rank, phase, at)
        spans = self.unread
        self.unread = []
        if counts:
            self.recent += spans
            for span in spans:
                self.seconds[span.rank < self.plan.trainers, span.cause or span.phase] += span.end - span.start
        return spans

    def largest_loss(self) -> tuple[bool, str] | None:
        """Whether it is the trainers', and its key in ADVICE. A small loss is not worth a change of flags."""
        losses = {key: seconds for key, seconds in self.seconds.items() if key[1] in ADVICE}
        largest = max(losses, key=losses.__getitem__, default=None)
        return largest if largest and losses[largest] >= NOTABLE_LOSS * sum(self.seconds.values()) else None

    def findings(self, lines: list[dict[str, Any]]) -> list[str]:
        """`lines` are recent metrics."""
        waits_for_tools = (loss := self.largest_loss()) and loss[1] == "tools"
        found = self.verdict(), self.empty_engines(lines), _slowest_tool(lines) if waits_for_tools else None
        return list(filter(None, found))

    def verdict(self) -> str:
        lost = sum(seconds for (_, name), seconds in self.seconds.items() if name in ADVICE)
        headline = f"Ranks were generating or training {1 - lost / (sum(self.seconds.values()) or 1):.0%} of the time."
        if not (largest := self.largest_loss()):
            return f"{headline} No single loss reaches {NOTABLE_LOSS:.0%}."
        trains, name = largest
        seconds = self.seconds[largest]
        share = seconds / sum(value for key, value in self.seconds.items() if key[0] == trains)
        what, advice = ADVICE[name]
        who = "trainers" if trains else "rollout ranks"
        return f"{headline} The largest loss: {who} {what.replace(' ', f' {share:.0%} of their time ', 1)}. {advice}"

    def empty_engines(self, lines: list[dict[str, Any]]) -> str | None:
        """No rank looks idle then, yet a decode step reads all weights for a few tokens."""
        decoding = [line for line in lines if line["generated_tokens"] and "kv_cache_use" in line]
        generating = sum(seconds for (_, name), seconds in self.seconds.items() if name == "generating")
        if not decoding or generating < 0.25 * sum(self.seconds.values()):
            return None
        samples = fmean(line["engine_batch_size"] for line in decoding)
        cache = fmean(line["kv_cache_use"] for line in decoding)
        if max(cache, samples / self.plan.engine_max_samples) >= NEARLY_EMPTY:
            return None
        found = f"Engines were busy but nearly empty: {samples:.0f} samples at a time, in {cache:.0%} of their cache."
        return f"{found} Raise --max-staleness or --prompts-per-step."


def bottleneck(scheduler: Scheduler) -> str:
    """What a rank with nothing to do is waiting for. The names are keys of ADVICE."""
    if scheduler.open_evaluation:
        return "evaluation"
    if scheduler.exhausted or scheduler.stopping:
        return "the end"
    if scheduler.training and scheduler.config.max_staleness == 0:
        return "on-policy"
    if scheduler.batch_is_ready:
        return "trainers"
    unscored = [
        id for group in scheduler.next_batch if not group.outcome for id in group.samples if id in scheduler.unscored
    ]
    if 2 * sum(id in scheduler.episodes and id not in scheduler.open_turns for id in unscored) >= len(unscored) > 0:
        return "tools"
    if not any(id in scheduler.requests or id in scheduler.episodes for id in unscored):
        return "rewards"
    return "generation" if not scheduler.config.lend and not scheduler.training else "long answers"


def _slowest_tool(lines: list[dict[str, Any]]) -> str:
    seconds = {key: value for line in lines for key, value in line.items() if key.startswith("tool_seconds/")}
    slowest = max(seconds, key=seconds.__getitem__, default="")
    return slowest and f"The slowest is {slowest.partition('/')[2]}, at {seconds[slowest]:.1f} s a call."


def append_to_trace(path: Path, spans: list[Span], plan: Plan) -> None:
    """Add spans to a Chrome trace, which Perfetto opens. It is whole JSON after every call, and never read back."""
    events = [
        {
            "ph": "X",
            "pid": 0,
            "tid": span.rank,
            "name": f"waiting: {span.cause}" if span.cause else span.phase,
            "ts": round(span.start * 1e6),
            "dur": round(span.end * 1e6) - round(span.start * 1e6),
        }
        for span in spans
    ]
    if not path.exists() or not path.stat().st_size:
        names = [
            {"ph": "M", "pid": 0, "tid": rank, "name": "thread_name", "args": {"name": rank_name(rank, plan)}}
            for rank in range(plan.gpus)
        ]
        path.write_text(json.dumps(names))
    with path.open("r+b", buffering=0) as file:
        end = file.seek(-1, os.SEEK_END)
        text = "".join(f",\n{json.dumps(event)}" for event in events).encode() + b"]"
        if file.write(text) < len(text):  # the disk is full
            file.truncate(end + 1)
            os.pwrite(file.fileno(), b"]", end)


def rank_name(rank: int, plan: Plan) -> str:
    return f"{'train' if rank < plan.trainers else 'rollout'} {rank}"
