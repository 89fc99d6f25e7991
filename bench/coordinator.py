"""How many samples a second the real coordinator can serve: real queues, tokenizer, reward pool and logs.

    python -m bench.coordinator

Eight stand-in ranks answer at once, with 1,000 tokens for each sample. They share the machine with it, so its
capacity is also given by its own CPU time.
"""

import tempfile
import threading
import time
from dataclasses import replace

import numpy as np
import psutil

from bench import jobs
from nanogrpo.config import Config
from nanogrpo.errors import leave, quiet_libraries
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.queues import Done, Generate, Link, Progress, Start, Stop, Train, Trained
from nanogrpo.runtime.job import start_coordinator

STEPS = 5
TOKENS = 1000
REPORT_SAMPLES = 4


def main() -> None:
    quiet_libraries()
    out = tempfile.TemporaryDirectory()
    config = Config(
        model=jobs.MODEL,
        reward=(f"{jobs.__file__}:never_flat",),
        reward_workers=2,
        prompts_per_step=128,
        group_size=32,
        max_new_tokens=TOKENS,
        max_staleness=1,
        steps=STEPS,
        eval_every=0,
        gpu="H100",
        out=out.name,
    )
    model = read_architecture(config)
    hardware = named_hardware("H100", 8)
    address = start_coordinator(config, make_plan(config, model, hardware), model, hardware)
    (coordinator,) = psutil.Process().children()
    marks = []

    def rank(number: int) -> None:
        link = Link(address, number, 600)
        random = np.random.default_rng(number)
        while True:
            for command in link.receive(wait=True):
                match command:
                    case Start() | Train() if number == 0:
                        marks.append((time.perf_counter(), sum(coordinator.cpu_times()[:2])))
                        stats = dict.fromkeys(("logprob_gap", "grad_norm", "skipped_updates", "flops"), 0.0)
                        link.send(Trained(stats if isinstance(command, Train) else None))
                    case Generate(samples):
                        tokens = random.integers(20, model.vocab_size, (len(samples), TOKENS), dtype=np.int32)
                        done = [
                            replace(s, response_tokens=t, logprobs=np.zeros(TOKENS, np.float32))
                            for s, t in zip(samples, tokens)
                        ]
                        for start in range(0, len(done), REPORT_SAMPLES):
                            link.send(Progress(done[start : start + REPORT_SAMPLES]))
                    case Stop():
                        link.send(Done())
                        return

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(600)
    coordinator.wait(60)
    seconds, cpu_seconds = np.subtract(marks[-1], marks[0])
    samples = STEPS * config.prompts_per_step * config.group_size
    print(
        f"{samples / seconds:,.0f} samples a second by the clock, "
        f"{samples / cpu_seconds:,.0f} by the coordinator's CPU time"
    )
    out.cleanup()
    leave(0)


if __name__ == "__main__":
    main()
