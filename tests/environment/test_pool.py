"""The pool as tools use it, with real worker processes. test_scoring.py has it as rewards do."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from test_scoring import ends

from nanogrpo.environment.pool import Errand, Pool
from nanogrpo.environment.tools import call_tool, load_tools

TOOL = """
import asyncio, os, signal, socket, subprocess, sys, tempfile, time
import numpy as np
HERE = os.path.dirname(__file__)
IMPORTED_BY = os.getpid()
{}
def run(code):
    return eval(code)
"""


@contextlib.contextmanager
def tool(folder, at_import="", workers=4, seconds=60):
    """Yields a function from expressions, which run together, to their results' texts or their failures."""
    (folder / "mine.py").write_text(TOOL.format(at_import))
    replies = queue.SimpleQueue()
    pool = Pool(partial(load_tools, (f"{folder}/mine.py:run",)), "the tools", workers, print, imports_once=True)

    def run(*codes):
        for index, code in enumerate(codes):
            call = partial(call_tool, "run", {"code": code}, 4000)
            pool.submit(Errand(call, seconds, lambda reply, _, index=index: replies.put((index, reply))))
        got = dict(replies.get(timeout=60) for _ in codes)
        return [reply if isinstance(reply, Exception) else reply[0].text for _, reply in sorted(got.items())]

    with contextlib.closing(pool):
        yield run
    assert replies.empty()


def together(count, code):
    """Calls that wait for each other, so that each has a worker of its own."""
    arrive = "open(f'{HERE}/{os.getpid()}.pid', 'w').close()"
    wait = f"all(time.sleep(0.01) or 1 for _ in iter(lambda: str(os.listdir(HERE)).count('.pid') >= {count}, True))"
    return [f"{arrive} or {wait} and ({code})"] * count


def test_a_file_is_imported_once_and_workers_are_forked_as_calls_need_them(tmp_path):
    files = psutil.Process().num_fds()
    with tool(tmp_path, "socket.setdefaulttimeout(5)", workers=8) as run:
        assert len({run("os.getpid()")[0] for _ in range(20)}) == 1
        seen = run(*together(8, "IMPORTED_BY, os.getpid(), np.random.rand()"))
        importers, pids, numbers = map(set, zip(*map(eval, seen)))
        assert (len(importers), len(pids), len(numbers)) == (1, 8, 8)
        assert {int(pid) for pid in run(*["time.sleep(0.01) or os.getpid()"] * 40)} <= pids
    assert all(map(ends, importers | pids)) and psutil.Process().num_fds() <= files


@pytest.mark.parametrize(
    "opening",
    [
        "FILE = open(f'{HERE}/lines', 'rb')",
        "FILE = open(f'{HERE}/lines', 'r+b', buffering=0)",
        "FILE = tempfile.TemporaryFile(); FILE.write(open(f'{HERE}/lines', 'rb').read()); FILE.flush()",
    ],
)
def test_each_worker_has_its_own_position_in_a_file_that_was_opened_at_import(tmp_path, opening):
    (tmp_path / "lines").write_text("".join(f"{n:<9999}\n" for n in range(100)))
    with tool(tmp_path, f"{opening}\nLOG = open(f'{{HERE}}/log', 'w', buffering=1)") as run:
        read = "[FILE.seek({0} * 10000), time.sleep(0.005), LOG.write('{0}\\n'), int(FILE.read(9))][-1]"
        assert run(*map(read.format, range(100))) == list(map(str, range(100)))
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(100))


def test_workers_share_no_pipe_that_was_opened_at_import(tmp_path):
    with tool(tmp_path, "CAT = subprocess.Popen('cat', stdin=-1, stdout=-1, bufsize=0)", workers=3) as run:
        ask = "[CAT.stdin.write(b'{:3}'), time.sleep({} / 500), int(CAT.stdout.read(3))][-1]"
        assert len(set(run(*together(3, "CAT.pid")))) == 3
        assert run(*(ask.format(n, n % 5) for n in range(60))) == list(map(str, range(60)))


def test_a_death_while_idle_costs_no_call_and_a_crash_is_not_repeated(tmp_path):
    with tool(tmp_path, "VALUE = 1", workers=1) as run:
        for victims in "[os.getpid()]", "[IMPORTED_BY, os.getpid()]":
            for pid in eval(run(victims)[0]):
                os.kill(pid, signal.SIGKILL)
            (tmp_path / "mine.py").write_text("def run(code): return 'edited'")
            assert run("VALUE") == ["1"]
        [crash] = run("print('once', file=open(f'{HERE}/log', 'a'), flush=True) or os._exit(3)")
        assert isinstance(crash, ChildProcessError) and (tmp_path / "log").read_text() == "once\n"
        assert run("1") == ["1"] and len(psutil.Process(int(run("IMPORTED_BY")[0])).children()) == 1


def test_a_call_that_takes_too_long_is_killed_with_its_children_even_if_it_is_async(tmp_path):
    child = "open(f'{HERE}/pid', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)) and asyncio.sleep(99)"
    with tool(tmp_path, seconds=1) as run:
        hung = run(child, "sum(range(10**15))", "os.kill(os.getpid(), signal.SIGSTOP)")
        assert list(map(type, hung)) == [TimeoutError] * 3 and ends(int((tmp_path / "pid").read_text()))


def test_a_frozen_worker_cannot_hold_up_a_long_message(tmp_path):
    with tool(tmp_path, workers=1, seconds=1) as run:
        os.kill(int(run("os.getpid()")[0]), signal.SIGSTOP)
        assert isinstance(run("1" + " " * 10**7)[0], TimeoutError) and run("2") == ["2"]


def test_a_child_that_a_tool_forks_gives_no_result(tmp_path):
    with tool(tmp_path, workers=1) as run:
        forks = "os.wait() and {} if os.fork() else 1 / {}"
        assert run(*(forks.format(n, n % 2) for n in range(10))) == list(map(str, range(10)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a worker that is stuck in C code")
@pytest.mark.parametrize("imports_once", [True, False])
def test_all_that_was_started_ends_with_a_killed_owner(tmp_path, imports_once):
    (tmp_path / "mine.py").write_text(TOOL.format(""))
    stuck = "subprocess.Popen(['sleep', '99']) and print('stuck') or sum(range(10**15))"
    script = f"""if True:
        import functools, time
        from nanogrpo.environment.pool import Errand, Pool
        from nanogrpo.environment.tools import call_tool, load_tools
        load = functools.partial(load_tools, ["{tmp_path}/mine.py:run"])
        pool = Pool(load, "", 1, print, imports_once={imports_once})
        pool.submit(Errand(functools.partial(call_tool, "run", dict(code="{stuck}"), 9), 60, print))
        time.sleep(60)"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2], stdout=-1) as owner:
        assert owner.stdout.readline() == b"stuck\n"
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert [ends(process.pid) for process in started] == [True] * (2 + imports_once)


def test_numpys_numbers_in_a_result_stay_numbers(tmp_path):
    expected = {
        "{'n': np.int64(3), 'p': np.float32(0.1), 'ok': np.bool_(1)}": '{"n": 3, "p": 0.1, "ok": true}',
        "[np.arange(4).reshape(2, 2), np.array(7), (np.uint8(1),)]": "[[[0, 1], [2, 3]], 7, [1]]",
        "{np.int64(1): np.array(['a'])}": '{"1": ["a"]}',
        "(np.int64(1), np.float64(2.5))": "(1, 2.5)",
        "np.float32(0.1)": "0.1",
    }
    with tool(tmp_path) as run:
        assert run(*expected) == list(expected.values())
