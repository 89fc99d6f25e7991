"""The host's time on the real GPU stack, on the null GPU. A GPU waits whenever the host is slower.

    .ci/rehearse && .venv-gpu/bin/python -m bench.gpu_host [--jobs NAME ...] [--no-start]

Times are CPU seconds, and leave out the driver's own, since the stubs return at once. The GPU's time is modelled.
"""

import shutil
import subprocess
from pathlib import Path

import tyro

from testbed.null_gpu.rehearse import ROOT, SCRATCH, Job, events_of, launch, rehearse, small_flags

RELEASE = "aa5c5a3"
START = Job("H100", 1)


def recipes(jobs: tuple[str, ...]) -> list[str]:
    rows = ["| job | samples | decode step, ms | micro-batch, ms | sync, s | sleep, s | wake, s | start, s |"]
    rows.append("|---" * 8 + "|")
    for name in jobs:
        events = {event["event"]: event for event in events_of(rehearse(name), 0)}
        host, gpu = events["timed"]["host"], events["timed"]["gpu"]
        pairs = ((1e3 * host[part], 1e3 * gpu[part]) for part in ("decode step", "micro-batch"))
        cells = [f"{ours:,.1f} of {theirs:,.1f}: {ours / theirs:.2f}" for ours, theirs in pairs]
        cells += [f"{host[part]:.2f}" for part in ("sync", "sleep", "wake")]
        rows.append(f"| `{name}` | {events['timed']['samples']} | {' | '.join(cells)} | {events['ready']['cpu']:.0f} |")
    return rows


def warm_start(tree: Path, disks: Path) -> float:
    """Of one rank with two layers of Qwen3-8B, to the end of its first step, with the caches full."""
    logs, out = SCRATCH / "logs/start", SCRATCH / "out/start"
    for _ in "cold", "warm":
        shutil.rmtree(out, ignore_errors=True)
        launch(START, [*small_flags(out), "--steps", 1], logs, tree, disks)
    shutil.rmtree(out)
    return next(event["cpu"] for event in events_of(logs, 0) if event["event"] == "step")


def main(jobs: tuple[str, ...] = ("1.7b-h800", "8b-a100", "30b-a100"), start: bool = True) -> None:
    lines = recipes(jobs)
    if start:
        released = SCRATCH / RELEASE
        (released / "tree").mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", released / "tree"], input=archive, check=True)
        now, before = warm_start(ROOT, SCRATCH), warm_start(released / "tree", released)
        lines.append(f"\na warm start: {now:.0f} s, against {before:.0f} s at {RELEASE}: {now / before:.2f}")
    print("\n".join(lines))


if __name__ == "__main__":
    tyro.cli(main)
