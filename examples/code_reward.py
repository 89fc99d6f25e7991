"""A reward for code: 1 if the model's Python passes the row's unit tests, in a bubblewrap sandbox.

    apt-get install bubblewrap
    python train.py --data HumanEval.jsonl --reward examples/code_reward.py:passes_tests \\
        --system-prompt "Complete the function. Reply with the whole function in one Python code block."

Rows have HumanEval's columns: `prompt` is a function's head, `entry_point` its name, and `test` defines
check(candidate). The code sees Python and the system's libraries, read-only, and an empty /tmp. It has no network.
The tests run in a second sandbox, and only plain values pass between the two. So the code can neither read the tests
nor return an object that claims to equal anything.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

MEMORY_BYTES = 2**30
SCRATCH_BYTES = 2**26

# Both sides start so. A message is a pickle that may name no class: None, numbers, text, bytes and containers of them.
PRELUDE = f"""
import builtins, json, os, pickle, resource, sys

for name, limit in dict(AS={MEMORY_BYTES}, FSIZE={SCRATCH_BYTES}, NPROC=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
inbox, outbox = open(int(sys.argv[1]), "rb"), open(int(sys.argv[2]), "wb")
names = dict(__name__="solution")

class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if (module, name) != ("builtins", "complex"):
            os._exit(1)
        return complex

def plain(value):  # a Counter goes as a dict, and a named tuple as a tuple
    if isinstance(value, dict):
        return dict(map(plain, value.items()))
    for kind in list, tuple, set, frozenset:
        if isinstance(value, kind):
            return kind(map(plain, value))
    return value

def send(message):
    try:
        pickle.dump(plain(message), outbox, protocol=5)
        outbox.flush()
    except Exception:
        os._exit(1)

def receive():
    try:
        return PlainUnpickler(inbox).load()
    except Exception:  # the other side has ended, which no test may take for an error that it expects
        os._exit(1)
"""
SOLUTION = """
programs, entry_point = receive()
for program in programs:
    exec(program, names)
send("ready")
while True:
    args, kwargs = receive()
    try:
        send((None, names[entry_point](*args, **kwargs)))
    except Exception as error:
        send((next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error)))
"""
TESTS = """
def candidate(*args, **kwargs):
    send((args, kwargs))
    error, value = receive()
    if error is None:
        return value
    kind = getattr(builtins, error)
    # SystemExit would end the tests as passed, and StopIteration would end a loop over them.
    raise kind(value) if issubclass(kind, Exception) and kind is not StopIteration else RuntimeError(value)

programs, head, test, entry_point = json.load(sys.stdin)
send((programs, entry_point))
receive()
exec(head, names)  # for the helpers that it defines
names[entry_point] = candidate
exec(test, names)
names["check"](candidate)
os._exit(0)
"""


def passes_tests(response: str, prompt: str, test: str, entry_point: str, seconds: float = 10) -> float:
    """The response's last code block, or all of it, may be the whole function or only its body."""
    answer = response.rpartition("</think>")[2]
    if "<think>" in answer:
        return 0.0
    blocks = re.findall(r"^```[\w ]*\n(.*?)^```", answer, re.DOTALL | re.MULTILINE)
    whole = [block for block in blocks if re.search(rf"^def {re.escape(entry_point)}\b", block, re.MULTILINE)]
    code = (whole or blocks or [answer])[-1]  # a block that only shows a use of the function may come last
    programs = [prompt, code] if whole else [f"{prompt}\n{code}"]
    head = f"{prompt.rstrip()} pass" if prompt.rstrip().endswith(":") else prompt
    return float(run_tests(programs, head, test, entry_point, seconds))


def run_tests(programs: list[str], head: str, test: str, entry_point: str, seconds: float) -> bool:
    """The verdict is the exit status of the tests' process, in which none of the model's code runs."""
    calls, replies = os.pipe(), os.pipe()
    with (
        start(SOLUTION, inbox=calls[0], outbox=replies[1], stdin=subprocess.DEVNULL) as solution,
        start(TESTS, inbox=replies[0], outbox=calls[1], stdin=subprocess.PIPE) as tests,
    ):
        try:
            tests.communicate(json.dumps([programs, head, test, entry_point]).encode(), timeout=seconds)
            return tests.returncode == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            tests.kill()
            solution.kill()


def start(side: str, inbox: int, outbox: int, stdin: int) -> subprocess.Popen[bytes]:
    """The two ends of pipes become the new process's alone, so that the other side notices when it ends."""
    python = [str(Path(sys.executable).resolve()), "-I", "-c", PRELUDE + side, str(inbox), str(outbox)]
    try:
        return subprocess.Popen(
            [*sandbox(), *python],
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=(inbox, outbox),
        )
    finally:
        os.close(inbox)
        os.close(outbox)


def sandbox() -> list[str]:
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"]
    command += ["--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp", "--dev", "/dev"]
    for path in ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix, str(Path(sys.executable).resolve())]:
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]


# On import, so that the run stops before it loads a model, and no answer scores 0 for want of a sandbox.
if shutil.which("bwrap") is None:
    raise RuntimeError("this reward runs a model's code only in a sandbox. Install bubblewrap.")
if not passes_tests("    return 1", "def f():", "def check(f): assert f() == 1", "f", seconds=60):
    raise RuntimeError("bubblewrap cannot run Python here. It needs version 0.7 or later, and user namespaces allowed.")
