"""--skip-flat: a prompt whose group was flat sits out its next turn in the stream, then 2, 4 and at most 8 in a row."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from nanogrpo.checkpoint import write_atomically
from nanogrpo.sample import Group, Prompt

FLAT_LOG = "flat_prompts.jsonl"
LONGEST_PAUSE = 8  # epochs

Event = dict[str, Any]  # a position of the stream, its prompt's id, and "flat", "skipped" or "varied"
Rewards = tuple[float, dict[str, float]]  # a flat group's, and the mean of each part


class FlatPrompts:
    def __init__(self, stream: Callable[[int], Prompt | None], folder: Path, cursor: int) -> None:
        """A resumed run draws everything from `cursor` on again, so it forgets what it knew of that."""
        self.stream = stream
        self.path = folder / FLAT_LOG
        self.streaks: Counter[str] = Counter()  # by prompt, its flat groups in a row
        self.pauses: Counter[str] = Counter()  # the turns that it has yet to sit out
        self.rewards: dict[str, Rewards] = {}  # of its last flat group
        self.skipped: list[tuple[int, Prompt]] = []  # with their positions, for the metrics
        self.events: list[Event] = []  # not yet in the file
        if self.path.exists():
            for event in map(json.loads, self.path.read_text().split("\n")[:-1]):
                if event["position"] < cursor:
                    self.note(**event)
            write_atomically(self.path, _as_lines(self.take_events()).encode())

    def prompt_at(self, position: int) -> Prompt | None:
        prompt = self.stream(position)
        if prompt and self.pauses[prompt.id] and prompt.id in self.rewards:  # version 0.2 stored none
            self.skipped.append((position, prompt))
            self.note(position, prompt.id, "skipped")
            return None
        return prompt

    def scored(self, group: Group) -> None:
        assert group.position is not None
        if group.outcome == "flat":
            scores = list(group.scores.values())
            parts = {name: fmean(score.parts.get(name, 0) for score in scores) for name in scores[0].parts}
            self.note(group.position, group.prompt.id, "flat", (fmean(group.rewards), parts))
        elif group.outcome != "failed" and group.prompt.id in self.streaks:
            self.note(group.position, group.prompt.id, "varied")

    def note(self, position: int, prompt: str, outcome: str, rewards: Rewards | None = None) -> None:
        self.events.append({"position": position, "prompt": prompt, "outcome": outcome})
        if rewards:
            self.events[-1]["rewards"] = self.rewards[prompt] = rewards
        if outcome == "flat":
            self.pauses[prompt] = min(2 ** self.streaks[prompt], LONGEST_PAUSE)
            self.streaks[prompt] += 1
        elif outcome == "skipped":
            self.pauses[prompt] = max(0, self.pauses[prompt] - 1)
        else:
            del self.streaks[prompt], self.pauses[prompt]

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def store(self, events: list[Event]) -> None:
        with self.path.open("a") as file:
            file.write(_as_lines(events))


def _as_lines(events: list[Event]) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)
