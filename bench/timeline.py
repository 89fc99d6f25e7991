"""What the timeline costs, in CPU time of the rank and the coordinator together: `python -m bench.timeline`."""

import tempfile
import time
from pathlib import Path

from bench.models import architecture
from nanogrpo.config import Config
from nanogrpo.output.timeline import Timeline, append_to_trace
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.queues import Link, Phase, Post

REPEATS = 1_000_000
CHANGES = 5_000


def main() -> None:
    config = Config(gpu="H100")
    post = Post(1)
    plan = make_plan(config, architecture(config.model), named_hardware("H100", 1))
    link = Link(post.serve(None), 0, config.stall_timeout)
    timeline = Timeline(plan, time.time())

    start = time.process_time()
    for _ in range(REPEATS):
        link.enter("starting")
    repeat = (time.process_time() - start) / REPEATS

    start = time.process_time()
    for index in range(CHANGES):  # one at a time, so that no two share a trip through the socket
        link.enter("training" if index % 2 else "generating")
        while not isinstance((arrived := post.inbox.get(timeout=10))[2], Phase):
            pass  # a heartbeat
        rank, at, phase = arrived
        timeline.enter(rank, phase.name, at)
    with tempfile.TemporaryDirectory() as folder:
        append_to_trace(Path(folder, "timeline.json"), timeline.cut(time.time()), plan)
    change = (time.process_time() - start) / CHANGES
    print(f"a decode step or micro-batch: {repeat * 1e6:.2f} microseconds; a change of phase: {change * 1e6:.0f}")


if __name__ == "__main__":
    main()
