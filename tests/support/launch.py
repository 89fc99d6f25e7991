"""Start real jobs as a user would, always with a time-out, and see that they leave nothing behind."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from itertools import takewhile
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
REWARDS = ROOT / "tests" / "support" / "rewards_for_tests.py"
WITH_VLLM = {f"tests/support/{name}.py" for name in ("on_hybrid_engine", "in_plain_vllm", "vllm_sizes")}
# These need nothing done before torch loads, so they can be forked from a process that has loaded it.
FORKED = {"train.py", "rollout.py", "-m", *WITH_VLLM}
FORKED |= {f"tests/support/{name}.py" for name in ("many_jobs", "with_fault", "sweep")}
FORKED |= {f"tests/support/on_{name}.py" for name in ("ranks", "cuda_ranks", "engine")}
# These prepare a process and then run the script that follows them, which may be the one that forks.
WRAPPERS = {"tests/support/on_stand_in.py", "--triton", "tests/support/on_v2_runner.py"}


def task(models, kind="qwen3-tied", reward="varied", engine="transformers"):
    return [
        *("--model", models / kind, "--data", models / "prompts.jsonl", "--reward", f"{REWARDS}:{reward}"),
        *("--prompts-per-step", 4, "--group-size", 4, "--max-prompt-tokens", 64, "--max-new-tokens", 40),
        *("--reward-workers", 1, "--engine", engine),
    ]


def environment_for(gpu):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})


def error_lines(output):
    return [line for line in output.splitlines() if line.startswith("error:")]


class Job:
    def __init__(
        self,
        script,
        *args,
        ranks=None,
        gpu=False,
        launcher=("--standalone",),
        prefix=(),
        env=None,
        stdin=subprocess.DEVNULL,
    ):
        torchrun = ["-m", "torch.distributed.run", *launcher, "--nproc_per_node", ranks] if ranks else []
        self.mark = uuid.uuid4().hex  # every process that the job starts inherits it
        environment = environment_for(gpu) | {"TEST_JOB": self.mark} | (env or {})
        self.log = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        command = [str(part) for part in (*prefix, sys.executable, *torchrun, script, *args)]
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=stdin, stdout=self.log, stderr=subprocess.STDOUT
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    @property
    def errors(self):
        return error_lines(self.output)

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        alive = (process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE)
        return [process for process in alive if (process.info["environ"] or {}).get("TEST_JOB") == self.mark]

    def rank(self, rank):
        return next(p for p in psutil.Process(self.process.pid).children() if p.environ().get("RANK") == str(rank))

    def coordinator(self):
        return next(child for child in self.rank(0).children() if child.cmdline() == self.rank(0).cmdline())

    def until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not (condition() if callable(condition) else condition in self.output):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.005)

    def wait(self, timeout=600):
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        left = self.processes()
        deadline = time.monotonic() + 10
        while left and time.monotonic() < deadline:
            time.sleep(0.1)
            left = self.processes()
        assert not left, f"left behind: {[process.cmdline() for process in left]}"
        return status


@functools.cache
def preloaded(wrappers, with_vllm):
    """It ends with its input, and so with this process."""
    command = [sys.executable, "-u", *wrappers, "tests/support/preloaded.py", *["vllm"] * with_vllm]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen(command, cwd=ROOT, env=environment_for(gpu=False), **pipes)


def to_the_end(script, *args, timeout, ranks=None, **options):
    """A job's exit status and output. Any option of Job's, such as `env={}`, has it start as a user's does."""
    command = [str(part) for part in (script, *args)]
    wrappers = tuple(takewhile(WRAPPERS.__contains__, command))
    command = command[len(wrappers) :]
    if sys.platform != "linux" or command[0] not in FORKED or options not in ({}, {"gpu": False}):
        with Job(script, *args, ranks=ranks, **options) as job:
            return job.wait(timeout), job.output
    server = preloaded(wrappers, with_vllm="vllm" in command or command[0] in WITH_VLLM)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        print(
            json.dumps(dict(command=command, ranks=ranks, log=log.name, timeout=timeout)), file=server.stdin, flush=True
        )
        status, output = json.loads(server.stdout.readline()), log.read()
    assert isinstance(status, int), f"{status}:\n{output}"
    return status, output


def run(script, *args, timeout=900, **options):
    status, output = to_the_end(script, *args, timeout=timeout, **options)
    assert status == 0, output
    return output


def run_many(jobs, **options):
    """`jobs` are commands by name, run in turn in one process. Returns what each printed, its error line too."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({name: list(map(str, command)) for name, command in jobs.items()}, file)
        file.flush()
        engine = ["vllm"] * any("vllm" in command for command in jobs.values())  # so that it is preloaded
        output = run("tests/support/many_jobs.py", file.name, *engine, **options)
    return dict(part.split("\n", 1) for part in output.split("\n=== ")[1:])


def refused(script, *args, **options):
    """The one error line of a job that must fail."""
    status, output = to_the_end(script, *args, timeout=300, **options)
    assert status != 0 and len(error_lines(output)) == 1, output
    return error_lines(output)[0]


def found_in(output):
    """What a script of tests/support printed as JSON, after "found:"."""
    return json.loads(output.partition("found:")[2].splitlines()[0])


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
