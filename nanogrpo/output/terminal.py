"""All that a run prints: safe text, the progress bar and the status line."""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from nanogrpo.errors import printable
from nanogrpo.redaction import redact

LOG_STATUS_EVERY_SECONDS = 60


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `| tee`, and the run must still save
        print(printable(redact(text)).encode(encoding, "backslashreplace").decode(encoding) + "\n", end="", flush=True)


class Display:
    """A bar under the printed lines, on a terminal. A log file gets the lines alone."""

    def __init__(self, unit: str, done: int, total: int, live: bool = True) -> None:
        columns = (
            TextColumn(unit),
            MofNCompleteColumn(),
            BarColumn(bar_width=10),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = Progress(*columns, transient=True, refresh_per_second=1)
        self.live = live and self.bar.console.is_terminal
        self.task = self.bar.add_task("starting", completed=done, total=total)
        self.first = done
        self.total = total
        self.started_at = time.monotonic()
        if self.live:
            self.bar.start()
            self.bar.console.show_cursor(True)  # this process may be killed before it could bring the cursor back

    def start_clock(self) -> None:
        """Start-up says nothing about the time left."""
        self.started_at = time.monotonic()

    def advance(self, done: int) -> str:
        """Returns the time left, in words."""
        seconds = (time.monotonic() - self.started_at) / max(done - self.first, 1) * (self.total - done)
        left = f"{timedelta(seconds=round(min(seconds, 1e13)))} left"
        self.bar.update(self.task, completed=done)
        return left

    def close(self) -> None:
        if self.live:
            self.bar.stop()


class Status:
    """Signs of life within a step: on a terminal in the bar, every second, and in a log after a minute's silence."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.tokens = 0  # generated so far
        self.recent = deque([(time.monotonic(), 0)], maxlen=10)  # times, and the tokens by then
        self.spoke_at = time.monotonic()

    def update(self, describe: Callable[[], str]) -> None:
        now = time.monotonic()
        if now - self.recent[-1][0] < 1:
            return
        since, tokens_then = self.recent[0]
        self.recent.append((now, self.tokens))
        text = f"{describe()}, {(self.tokens - tokens_then) / (now - since):,.0f} tokens/s"
        if self.display.live:
            self.display.bar.update(self.display.task, description=text)
        elif now - self.spoke_at >= LOG_STATUS_EVERY_SECONDS:
            self.say(f"  ... {text}")

    def say(self, text: str) -> None:
        self.spoke_at = time.monotonic()
        say(text)
