"""Starts test jobs by forking, since a rank's imports take longer than most of these jobs. See launch.run.

It reads a job as JSON from each line of its input, and answers with a line: the exit status, or what went wrong.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import tempfile
import time
import traceback
import uuid

import psutil
from matplotlib.figure import Figure

from nanogrpo.errors import quiet_libraries

PR_SET_CHILD_SUBREAPER = 36
MODULES = ["nanogrpo.train", "nanogrpo.runtime.startup", "nanogrpo.output.tracking", "nanogrpo.output.report"]
MODULES += [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "qwen3", "qwen3_moe")]
VLLM_MODULES = ["vllm.v1.engine.llm_engine", "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker"]
VLLM_MODULES += [f"vllm.model_executor.models.{name}" for name in ("llama", "qwen2", "qwen3", "qwen3_moe")]


def torchruns_variables(rank, ranks, port, folder):
    os.makedirs(f"{folder}/attempt_0/{rank}")
    variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, GROUP_RANK=0)
    variables |= dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID=uuid.uuid3(uuid.NAMESPACE_URL, folder)
    )
    variables |= dict(TORCHELASTIC_ERROR_FILE=f"{folder}/attempt_0/{rank}/error.json")
    return {name: str(value) for name, value in variables.items()}


def fork_rank(command, log, variables):
    if child := os.fork():
        return child
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.update(variables)
        is_module = command[0] == "-m"
        sys.argv = command[is_module:]
        if is_module:
            sys.modules.pop(sys.argv[0], None)
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
        status = 0
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def living():
    """This process adopts orphans, so these are all that a job has left."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def run(command, ranks, log, timeout):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        variables = [torchruns_variables(rank, ranks, port, folder) for rank in range(ranks)] if ranks else [{}]
        running = [psutil.Process(fork_rank(command, log, one)) for one in variables]
        deadline, status = time.monotonic() + timeout, 0
        while running and time.monotonic() < deadline:
            ended, running = psutil.wait_procs(running, timeout=0.05)
            if not status and (status := next((int(one.returncode) for one in ended if one.returncode), 0)):
                for peer in running:  # as torchrun does
                    peer.terminate()
    deadline = time.monotonic() + 10 * (not running)
    while (left := living()) and time.monotonic() < deadline:
        time.sleep(0.05)
    answer = f"still running after {timeout} s" if running else f"left behind: {left}" if left else status
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(psutil.Process().children(), timeout=5)
    return answer


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", OMP_WAIT_POLICY="passive")
    quiet_libraries()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    for name in MODULES + VLLM_MODULES * ("vllm" in sys.argv):
        importlib.import_module(name)
    Figure.savefig = lambda *_, **__: None  # it takes a second a job. Jobs that start as a user's do draw their reports
    gc.freeze()
    gc.unfreeze = lambda: None  # vLLM would, and then search all libraries for garbage several times
    for line in sys.stdin:
        print(json.dumps(run(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
