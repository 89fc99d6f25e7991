"""Signs of life within a step."""

from types import SimpleNamespace

import numpy as np
import pytest

import tiny
from nanogrpo.config import Config
from nanogrpo.output import terminal
from nanogrpo.output.lines import describe_work
from nanogrpo.queues import Generate, Progress
from nanogrpo.sample import Prompt, Score
from nanogrpo.scheduler import Scheduler


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_terminal_is_told_every_second_and_a_log_after_each_silent_minute(monkeypatch, capsys, on_terminal):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = terminal.Display("step", 0, 5, live=False)
    display.live = on_terminal
    status = terminal.Status(display)
    for clock.now in range(1, 151):
        status.tokens += 1500
        status.update(lambda: f"at {clock.now}")
        if clock.now == 70:
            status.say("a step's line")
    said = capsys.readouterr().out.splitlines()
    if on_terminal:
        assert said == ["a step's line"] and display.bar.tasks[0].description == "at 150, 1,500 tokens/s"
    else:
        assert said == ["  ... at 60, 1,500 tokens/s", "a step's line", "  ... at 130, 1,500 tokens/s"]


def test_the_status_follows_a_step_through_its_phases():
    prompt = Prompt("a", np.ones(2, np.int32), "", None, "source")
    config = Config(prompts_per_step=1, group_size=2, max_staleness=0, eval_every=0)
    scheduler = Scheduler(config, tiny.make_plan(engine="vllm"), lambda position: prompt, last_step=3)
    seen = []

    def look():
        seen.append(describe_work(scheduler, micro_batches=(3, 8)))

    look()
    scheduler.trained()
    [samples] = (command.samples for _, command in scheduler.decide() if isinstance(command, Generate))
    for sample in samples:
        sample.finished = True
        scheduler.progress(0, Progress(finished=[sample]))
        look()
    for sample in samples:
        scheduler.scored(sample.id, Score(sample.id))
    scheduler.decide()
    look()
    assert seen == [
        "starting",
        "step 1: generating, 1/2 samples",
        "step 1: scoring, 2/2 samples",
        "step 1: training, 3/8 micro-batches",
    ]
