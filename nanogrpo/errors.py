"""How a job fails: the first process to notice says why, once, and nothing outlives the job."""

import contextlib
import fcntl
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from nanogrpo.redaction import redact

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # torchrun passes them to each rank and its children


class EndEpisode(Exception):
    """A tool or an environment raises it to have the sample scored as it stands. Its changes to `state` are kept."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def printable(text: str) -> str:
    """Prompts, answers, column names and rewards' errors are shown too, and must not be able to steer the terminal."""
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def say_error(message: str, details: str = "") -> None:
    """Print `error: message`, unless another process of this machine was first. On return, one has been printed."""
    with contextlib.suppress(OSError), _turn_to_speak() as first:
        if first:  # straight to the descriptor: this may run on any thread, while another holds sys.stderr's lock
            os.write(2, printable(f"{redact(details)}error: {' '.join(redact(message).split())}\n").encode())


@contextlib.contextmanager
def _turn_to_speak() -> Iterator[bool]:
    """Later callers wait for the first to finish, since their exit would cut it short."""
    # torchrun gives each rank a folder inside one that belongs to this machine's current attempt.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    first = True
    with contextlib.ExitStack() as stack:
        if error_file.endswith("error.json"):
            with contextlib.suppress(OSError):  # better said twice than never
                attempt = Path(error_file).parents[1]
                fcntl.flock(stack.enter_context((attempt / "nanogrpo-lock").open("a")), fcntl.LOCK_EX)
                first = not (attempt / "nanogrpo-failed").exists()
                stack.callback((attempt / "nanogrpo-failed").touch)
        yield first


def fail(message: str, details: str = "") -> NoReturn:
    say_error(message, details)
    leave(1)


def leave(status: int) -> NoReturn:
    """End the process without the interpreter's clean-up, which would wait for peers that may be gone."""
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)


def die_with(parent: int) -> None:
    """Linux kills this process when `parent` ends, even if that was by SIGKILL and this one is stopped."""
    import torch.multiprocessing

    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    if os.getppid() != parent:  # it had ended already
        os._exit(1)


def quiet_libraries() -> None:
    """Hide libraries' warnings and progress bars. Call it before importing them. See docs/running.md."""
    settings = {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    vllm_level = os.environ.get("VLLM_LOGGING_LEVEL", "ERROR").upper()  # importing TRL sets it to ERROR
    if vllm_level in ("ERROR", "CRITICAL") and not sys.warnoptions:
        _hide_libraries_warnings()


def _hide_libraries_warnings() -> None:
    """Those that this project's code or the user's gives still show."""
    warnings.filterwarnings("ignore", module=r"(?!nanogrpo|__main__)")
    warnings.filterwarnings("ignore", category=FutureWarning)  # libraries put these down to their callers

    class Logger(logging.Logger):
        def handle(self, record: logging.LogRecord) -> None:
            if is_shown(record):
                super().handle(record)

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or not is_library(record.pathname)

    logging.setLoggerClass(Logger)
    logging.root.addFilter(is_shown)


def is_library(path: str) -> bool:
    installed = path.startswith(("<frozen", os.path.dirname(os.__file__))) or "-packages/" in path
    return installed and not path.startswith(os.path.dirname(__file__))
