"""Whether a run is learning, and if not, what the figures show.

Groups are counted in the order of the stream. Quick groups are scored long before slow ones, so the order in which
scores arrive would give the wrong picture.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable
from statistics import fmean, variance
from typing import Any, NamedTuple

from nanogrpo.config import Config
from nanogrpo.data.chat import opened_thinking
from nanogrpo.output.metrics import kind_of
from nanogrpo.sample import Group

WINDOW_GROUPS = 32  # rewards are compared over this many prompts
MOSTLY = 0.9  # of recent groups
WITHIN_REACH = 0.7  # prompts are not too hard if under this share of the first groups were all wrong
COLLAPSED_ENTROPY = 0.1  # of the first step's
# The root mean square of a step's change of the weights. Adam makes it about a quarter of the learning rate.
LEAST_UPDATE = 2e-8
MANY_TRUNCATED = 0.1
MANY_DROPPED = 0.25


class MeanReward(NamedTuple):
    reward: float
    variance: float  # of that mean
    step: int  # whose weights sampled its first group


class Diagnosis:
    def __init__(self, config: Config, checkpoint_before: Callable[[int], str]) -> None:
        """`checkpoint_before(step)` says in a sentence which checkpoint is from that step or earlier."""
        self.config = config
        self.checkpoint_before = checkpoint_before
        self.limit = max(100, 10 * config.prompts_per_step)
        self.early: list[tuple[int, Group | float]] = []  # a heap of those that were scored ahead of their turn
        self.dropped_in_a_row = 0
        self.recent: deque[tuple[str, float]] = deque(maxlen=self.limit)  # each group's kind and truncated share
        self.first_kinds: list[str] = []
        self.last_dropped: Group | None = None
        self.parts: dict[str, set[float]] = {}  # up to two values of each reward that is one of several
        self.lowest, self.highest = math.inf, -math.inf
        self.filling: list[float] = []  # the next window's rewards
        self.step = self.filling_since = 0
        self.best: MeanReward | None = None
        self.latest: MeanReward | None = None
        self.steps: list[dict[str, Any]] = []
        self.outcomes: Counter[str | None] = Counter()  # of all groups
        self.ends_in_thought: deque[bool] = deque(maxlen=1000)  # of recent samples

    @property
    def nothing_is_left(self) -> bool:
        return self.dropped_in_a_row >= self.limit

    def add(self, position: int, scored: Group | float) -> None:
        """A group, or the last reward of a prompt that --skip-flat passes over."""
        heapq.heappush(self.early, (position, scored))

    def count_up_to(self, first_unscored: int) -> None:
        while self.early and self.early[0][0] < first_unscored and not self.nothing_is_left:
            _, scored = heapq.heappop(self.early)
            if isinstance(scored, Group):
                self._count(scored)
            else:
                self._add_reward(scored)

    def _count(self, group: Group) -> None:
        samples = group.samples.values()
        self.step = min(sample.version for sample in samples)
        self.outcomes[group.outcome] += 1
        opening = opened_thinking(group.prompt.text.removesuffix(self.config.prefill)) + self.config.prefill
        for id, sample in group.samples.items():
            is_open = not sample.finished and "<think>" in (opening + group.responses[id]).rpartition("</think>")[2]
            self.ends_in_thought.append(is_open)
        if group.outcome != "failed":
            self.lowest, self.highest = min(self.lowest, *group.rewards), max(self.highest, *group.rewards)
            self._add_reward(fmean(group.rewards))
        for parts in (score.parts for score in group.scores.values() if len(score.parts) > 1):
            for name, value in parts.items():
                if len(self.parts.setdefault(name, set())) < 2:
                    self.parts[name].add(value)
        self.recent.append((kind_of(group, self.config), fmean(not sample.finished for sample in samples)))
        if len(self.first_kinds) < WINDOW_GROUPS:
            self.first_kinds.append(self.recent[-1][0])
        self.dropped_in_a_row = 0 if group.outcome == "kept" else self.dropped_in_a_row + 1
        if group.outcome != "kept":
            self.last_dropped = group

    def _add_reward(self, reward: float) -> None:
        if not self.filling:
            self.filling_since = self.step
        self.filling.append(reward)
        if len(self.filling) == WINDOW_GROUPS:
            self.latest = MeanReward(fmean(self.filling), variance(self.filling) / WINDOW_GROUPS, self.filling_since)
            self.best = max(self.best or self.latest, self.latest)
            self.filling = []

    def add_step(self, step: int, stats: dict[str, float], weights: float) -> None:
        """`weights` is the number of those that learn."""
        self.steps.append({**stats, "step": step, "update": stats["update_norm"] / math.sqrt(weights)})

    def findings(self) -> list[str]:
        found = [self._collapse(), self._too_easy_or_hard(), self._barely_moved()]
        if len(self.recent) >= WINDOW_GROUPS:
            constant = {name: min(values) for name, values in self.parts.items() if len(values) == 1}
            for name, value in constant.items():
                found.append(f"the reward {name} has been {value:g} for every answer, so it teaches nothing.")
        return [f"not learning: {text}" for text in found if text]

    def waste(self) -> list[str]:
        """Of tokens that were generated and taught little."""
        found = []
        dropped = 1 - self.outcomes["kept"] / self.outcomes.total() if self.outcomes else 0
        if dropped >= MANY_DROPPED:
            found.append(f"{dropped:.0%} of the groups were generated and then dropped: see responses.txt.")
        in_thought = fmean(self.ends_in_thought or [0])
        if in_thought >= MANY_TRUNCATED and not self.config.thinking_budget:
            advice = f"try --thinking-budget {self.config.max_new_tokens * 3 // 4}"
            found.append(f"{in_thought:.0%} of the answers were truncated in mid-thought: {advice}.")
        return found

    def _collapse(self) -> str | None:
        best, latest = self.best, self.latest
        if best and latest:
            fall = best.reward - latest.reward
            is_certain = fall > 5 * math.sqrt(best.variance + latest.variance) or self._has_become_all_wrong()
            if fall > (best.reward - self.lowest) / 2 and is_certain:
                found = f"the reward has collapsed, from {best.reward:.3g} at step {best.step} to {latest.reward:.3g}."
                return f"{found} Lower --lr. {self.checkpoint_before(best.step)}"
        entropies = [one["entropy"] for one in self.steps]
        if entropies and entropies[-1] < COLLAPSED_ENTROPY * entropies[0] and not self.config.is_sft:
            last_sound = next(one for one in reversed(self.steps) if one["entropy"] >= entropies[0] / 2)
            found = f"the entropy has collapsed, from {entropies[0]:.2g} to {entropies[-1]:.2g}."
            return f"{found} Lower --lr. {self.checkpoint_before(last_sound['step'] - 1)}"
        return None

    def _has_become_all_wrong(self) -> bool:
        now = fmean(kind == "all wrong" for kind, _ in self.recent)
        return now >= MOSTLY and fmean(kind == "all wrong" for kind in self.first_kinds) < WITHIN_REACH

    def _too_easy_or_hard(self) -> str | None:
        if len(self.recent) < WINDOW_GROUPS:
            return None
        kind, share = self.shares()[0]
        truncated = fmean(share for _, share in self.recent)
        if share < MOSTLY or kind not in ("all right", "all wrong"):
            return None
        found = f"{share:.0%} of the last {len(self.recent)} groups were {kind}"
        if kind == "all right":
            return f"{found}. Read responses.txt, and if they are, bring harder prompts."
        if truncated > 0.5:
            return f"{found}, and {truncated:.0%} of their answers were truncated. Raise --max-new-tokens."
        if self._has_become_all_wrong():
            return None  # that is a collapse
        return f"{found}. The prompts are too hard, or the reward cannot read the answers: see responses.txt."

    def _barely_moved(self) -> str | None:
        steps = [one for one in self.steps if one["step"] > self.config.warmup_steps]
        if not steps or not (update := fmean(one["update"] for one in steps)) < LEAST_UPDATE:
            return None
        advice = "Raise --lr." if any(one["grad_norm"] for one in steps) else "No step has had a gradient."
        return f"the weights have barely moved, by about {update:.0e} each in a step. {advice}"

    def shares(self) -> list[tuple[str, float]]:
        """Of recent groups, the commonest kind first. A reward that has passed 1 does not say what is right."""
        kinds = [kind for kind, _ in self.recent]
        if self.highest > 1 and self.config.given_pass_reward is None and len(self.parts) < 2:
            kinds = ["flat" if kind in ("all right", "all wrong") else kind for kind in kinds]
        return [(kind, count / len(kinds)) for kind, count in Counter(kinds).most_common()]

    def describe_dropped(self) -> str:
        """Why no batch can be filled."""
        shares = ", ".join(f"{share:.0%} {kind}" for kind, share in self.shares())
        found = f"{self.dropped_in_a_row} groups in a row gave nothing to train on: {shares}."
        if not (group := self.last_dropped):
            return found
        id, score = next(((id, one) for id, one in group.scores.items() if one.error), next(iter(group.scores.items())))
        result = f"failed: {score.error}" if score.error else f"scored {score.reward:g}"
        return (
            f"{found} For the prompt {_end(group.prompt.text)!r} with the answer {group.prompt.answer!r}, the "
            f"response {_end(group.responses[id])!r} {result}."
        )


def _end(text: str) -> str:
    return text if len(text) <= 300 else "..." + text[-300:]
