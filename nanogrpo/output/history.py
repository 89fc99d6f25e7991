"""history.jsonl: the flags and the code that each start of a run had, so that no change goes unnoticed."""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from nanogrpo.checkpoint import write_atomically
from nanogrpo.config import DEFAULTS, Config
from nanogrpo.errors import UserError
from nanogrpo.redaction import public, was_stored_as

HISTORY = "history.jsonl"
SOURCE_ROOT = Path(__file__).parents[2]
NO_CHANGE = ("out", "fresh", "plan", "debug")  # these choose the run or how to watch it, and do not change it
SET_BY_DEBUG = ("reward_workers", "reward_timeout", "stall_timeout")

MOST_SOURCE_FILES_NAMED = 5

Entry = dict[str, Any]  # one start
KEYS = {"step", "time", "launch", "flags", "files", "trains"}


@cache
def source_digests() -> dict[str, str]:
    """Read once, since a process goes on running the code that it imported."""
    paths = [*SOURCE_ROOT.glob("nanogrpo/**/*.py"), *SOURCE_ROOT.glob("train.py"), *SOURCE_ROOT.glob("rollout.py")]
    names = sorted(str(path.relative_to(SOURCE_ROOT)) for path in paths)
    return {name: _digest(SOURCE_ROOT / name) for name in names if "/." not in name}  # not an editor's hidden files


DEFAULTS_UNTIL_0_2: dict[str, Any] = {"skip_flat": False}
FIRST_DEFAULTS = DEFAULTS | DEFAULTS_UNTIL_0_2


def is_as_stored(name: str, config: Config, stored_flags: dict[str, Any]) -> bool:
    """A flag that the stored run's version did not have counts as its first default."""
    value, stored = config.flags[name], stored_flags.get(name, FIRST_DEFAULTS[name])
    if name in ("data", "eval_data", "reward"):
        return len(value) == len(stored) and all(map(was_stored_as, value, stored))
    return json.loads(json.dumps(stored)) in json.loads(json.dumps([value, public({name: value})[name]]))


def describe_start(config: Config, step: int, users_files: Iterable[Path], inputs: dict[str, str]) -> Entry:
    """`inputs` are digests of other things that the run reads, by name."""
    return {
        "step": step,
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "commit": _commit(),
        "launch": _launch(),
        "flags": json.loads(json.dumps(public(config.flags))),
        "files": source_digests() | {str(path): _digest(path) for path in users_files},
        "inputs": inputs,
    }


def read(folder: Path) -> list[Entry]:
    """Version 0.1 kept no history. Its config.json then stands for the first start."""
    path = folder / HISTORY
    if not path.exists():
        if not (folder / "config.json").exists():
            return []
        flags = json.loads((folder / "config.json").read_bytes())
        return [{"step": 0, "time": "", "launch": {}, "flags": public(flags), "files": None, "trains": True}]
    try:
        starts = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        if not all(set(start) >= KEYS for start in starts):
            raise ValueError(f"each line needs {', '.join(sorted(KEYS))}")
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Mend it, or move it away: a resume does not need it.") from error
    return [start | {"flags": public(start["flags"])} for start in starts]


def write(folder: Path, starts: list[Entry]) -> None:
    write_atomically(folder / HISTORY, "".join(json.dumps(start) + "\n" for start in starts).encode())


def maker_of(starts: list[Entry], step: int) -> Entry | None:
    """The start that trained up to this step. A later one may have ended before it saved anything."""
    training = [start for start in starts if start["trains"]]
    earlier = [start for start in training if start["step"] < step]
    return next(reversed(earlier or training), None)


def changes(before: Entry, now: Entry, config: Config) -> dict[str, str]:
    """Each in words, by the name of the flag or the file."""
    debugged = before["flags"].get("debug") or now["flags"]["debug"]
    ignored = NO_CHANGE + SET_BY_DEBUG if debugged else NO_CHANGE
    found = {}
    for name, value in now["flags"].items():
        if not is_as_stored(name, config, before["flags"]) and name not in ignored:
            old = before["flags"].get(name, FIRST_DEFAULTS[name])
            found[name] = f"--{name.replace('_', '-')} from {json.dumps(old)} to {json.dumps(value)}"
    if before["files"] is not None:
        names = now["files"] | before["files"]
        changed = [name for name in names if before["files"].get(name) != now["files"].get(name)]
        ours = [name for name in changed if not os.path.isabs(name)]
        if len(ours) > MOST_SOURCE_FILES_NAMED:  # as after an upgrade
            changed = [f"{len(ours)} of nanogrpo's source files", *(name for name in changed if name not in ours)]
        found |= {name: name for name in changed}
    inputs = before.get("inputs", {})
    found |= {name: name for name, digest in now["inputs"].items() if inputs.get(name, digest) != digest}
    return found


def is_restart(folder: Path) -> bool:
    """Whether torchrun or Slurm is repeating the command that began this run by itself, after a failure."""
    if not (starts := read(folder)):
        return False
    then = starts[0]["launch"]
    now = _launch()
    if now["torchrun"] and now["torchrun"] == then.get("torchrun"):
        return True
    repeated = any(int(os.environ.get(name, 0)) for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return repeated and now["job"] == then.get("job")


def _launch() -> dict[str, str | None]:
    # Each torchrun has a folder of its own, with one inside it for each attempt.
    torchrun = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")[0]
    return {"torchrun": torchrun, "job": os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _commit() -> str | None:
    """None for an installed wheel, which may lie inside someone else's repository."""
    if not (SOURCE_ROOT / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        result = subprocess.run(command, cwd=SOURCE_ROOT, capture_output=True, text=True, timeout=30)
        return result.stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None
