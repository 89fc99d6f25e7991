"""Tools in real worker processes. test_scoring.py has the pool as rewards use it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from test_scoring import ends
from test_tools import call, results, tokenizer  # noqa: F401

from launch import ROOT, environment_for
from nanogrpo.config import Config
from scripted import Stage

TOOL = """
import asyncio, os, random, signal, socket, subprocess, sys, threading, time
import numpy as np
HERE = os.path.dirname(__file__)
{}
def run(code: str):
    '''Run it.

    Args:
        code: An expression.
    '''
    return eval(code)
"""


@pytest.fixture
def tool(tmp_path, tokenizer):  # noqa: F811
    """Gives a function from expressions, which run in episodes side by side, to their results or failed scores."""

    def start(at_import="", **flags):
        (tmp_path / "mine.py").write_text(TOOL.format(at_import))
        config = Config(**dict(tools=f"{tmp_path}/mine.py:run", episode_workers=1, reward_workers=1) | flags)
        stage = stages.enter_context(Stage(config, tokenizer))

        def run(*codes):
            played = stage.play_group([[call("run", code=code), "Oh."] for code in codes])
            return [score.error or results(transcript)[0] for _, transcript, score in played]

        run.stage = stage
        return run

    with contextlib.ExitStack() as stages:
        yield start


def test_each_worker_imports_the_file_itself_and_holds_many_episodes(tool):
    files = psutil.Process().num_fds()
    run = tool("CHANCE = random.Random(); MEETING = threading.Barrier(8)", episode_workers=2)
    seen = run(*["MEETING.wait(30) * 0 or os.getpid(), CHANCE.random(), np.random.rand()"] * 16)
    pids, *numbers = map(set, zip(*map(eval, seen)))
    assert list(map(len, [pids, *numbers])) == [2, 16, 16]
    run.stage.cleanup.close()
    assert all(map(ends, pids)) and psutil.Process().num_fds() <= files


def test_no_more_calls_run_at_once_than_tool_workers(tool):
    run = tool("BUSY = []", tool_workers=3)
    assert max(map(int, run(*["BUSY.append(1) or time.sleep(0.1) or len(BUSY) * BUSY.pop()"] * 12))) == 3


def test_a_death_while_idle_costs_no_call_and_the_new_worker_runs_the_code_of_the_start(tool, tmp_path):
    run = tool("VALUE = 1")
    os.kill(int(run("os.getpid()")[0]), signal.SIGKILL)
    (tmp_path / "mine.py").write_text("def run(code): return 'edited'")
    assert run("VALUE") == ["1"]


def test_after_a_crash_its_episodes_start_again_and_one_that_always_crashes_fails(tool):
    run = tool()
    once = "os.path.exists(HERE + '/died') or open(HERE + '/died', 'w').close() or os._exit(3)"
    assert run(once, "time.sleep(0.2) or 2") == ["True", "2"]
    assert "died (exit status 3), 3 times" in run("os._exit(3)")[0] and run("1") == ["1"]
    assert "so it starts again" in str(run.stage.warnings[0])


def test_a_late_call_is_killed_with_its_children_and_takes_no_other_episode_down(tool, tmp_path):
    run = tool(tool_timeout=1)
    child = "open(HERE + '/{}', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)) and {}"
    late = child.format("a", "asyncio.sleep(99)"), "subprocess.run(['sleep', '99'])", "any(0 for _ in iter(int, 1))"
    [first] = run("os.getpid()")
    *stopped, in_time = run(*late, "time.sleep(0.5) or 7")
    assert stopped == ["Error: TimeoutError: the call took longer than 1 seconds."] * 3 and in_time == "7"
    time.sleep(1.5)
    assert ends(int((tmp_path / "a").read_text())) and run("os.getpid()") == [first]

    assert "longer than 1" in run(child.format("b", "time.sleep(99)"))[0]  # this thread cannot be interrupted
    assert ends(int((tmp_path / "b").read_text()))
    time.sleep(1.5)
    assert run("os.getpid()") != [first] and ends(int(first))
    assert not [warning for warning in run.stage.warnings if "starts again" in str(warning)]


def test_a_frozen_worker_is_replaced_and_cannot_hold_up_a_long_message(tool, monkeypatch):
    monkeypatch.setattr("nanogrpo.environment.episodes.BUSY_SECONDS", 1)
    run = tool(tool_timeout=1, reward_timeout=1)
    frozen = int(run("os.getpid()")[0])
    os.kill(frozen, signal.SIGSTOP)
    _, transcript, _ = run.stage.play([call("run", code="2"), "Oh."], padding="x" * 10**7)
    assert results(transcript) == ["2"] and ends(frozen)


def test_a_child_that_a_tool_forks_gives_no_result(tool):
    run = tool(tool_workers=1)
    forks = "os.wait() and {} if os.fork() else 1 / {}"
    assert run(*(forks.format(n, n % 2) for n in range(10))) == list(map(str, range(10)))


def test_all_that_was_started_ends_with_a_killed_owner(tmp_path, tokenizer):  # noqa: F811
    (tmp_path / "mine.py").write_text(TOOL.format(""))
    tokenizer.save_pretrained(tmp_path)
    stuck = call("run", code="subprocess.Popen(['sleep', '99']) and print('stuck') or sum(range(10**15))")
    script = f"""if True:
        import sys, transformers
        sys.path.append("tests/support")
        from nanogrpo.config import Config
        from nanogrpo.environment import episodes
        from scripted import Stage
        episodes.CLOSE_SECONDS = 1
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("{tmp_path}")
        Stage(Config(tools="{tmp_path}/mine.py:run", reward_workers=1), tokenizer).play([{stuck!r}])"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env=environment_for(False), stdout=-1) as owner:
        assert owner.stdout.readline().startswith(b"stuck")
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert [ends(process.pid) for process in started] == [True] * 5


def test_numpys_numbers_in_a_result_stay_numbers(tool):
    expected = {
        "{'n': np.int64(3), 'p': np.float32(0.1), 'ok': np.bool_(1)}": '{"n": 3, "p": 0.1, "ok": true}',
        "[np.arange(4).reshape(2, 2), np.array(7), (np.uint8(1),)]": "[[[0, 1], [2, 3]], 7, [1]]",
        "{np.int64(1): np.array(['a'])}": '{"1": ["a"]}',
        "(np.int64(1), np.float64(2.5))": "(1, 2.5)",
        "np.float32(0.1)": "0.1",
    }
    assert tool()(*expected) == list(expected.values())
