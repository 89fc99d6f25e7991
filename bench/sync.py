"""A weight sync, against a bare gather and broadcast of the same bytes plus the engine's own loading.

torchrun --standalone --nproc_per_node 3 -m bench.sync [--model NAME]
"""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch
import torch.distributed as dist

from bench.jobs import MODEL
from nanogrpo.config import Config, parse
from nanogrpo.engine import VllmEngine
from nanogrpo.errors import leave, quiet_libraries
from nanogrpo.layout import build_ranks
from nanogrpo.planning.hardware import find_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.runtime.engine_transformers import TransformersEngine
from nanogrpo.runtime.world import join_world
from nanogrpo.sync import WeightSync
from nanogrpo.train import build_trainer


def main() -> None:
    quiet_libraries()
    config = parse(__doc__)
    config = replace(
        config, model=MODEL if config.model == Config.model else config.model, rollout_gpus=1, max_new_tokens=64
    )
    model = read_architecture(config)
    plan = make_plan(config, model, find_hardware(config))
    device = join_world()
    ranks = build_ranks(plan, device)
    engine = (VllmEngine if plan.engine == "vllm" else TransformersEngine)(config, plan, model, ranks, [0])
    if ranks.trains:
        engine.sleep()
    sync = WeightSync(build_trainer(config, plan, model, ranks).policy if ranks.trains else None, model, plan, ranks)
    ready = {name: torch.zeros(shape, dtype=sync.dtype, device=device) for name, shape in sync.shapes.items()}
    shard = torch.zeros(sum(x.numel() for x in ready.values()) // plan.trainers, dtype=sync.dtype, device=device)
    whole = shard.repeat(plan.trainers)

    def bare() -> None:
        if ranks.trains:
            dist.all_gather(list(whole.chunk(plan.trainers)), shard, group=ranks.trainers.get_group())
        if ranks.rank == 0 or not ranks.trains:
            dist.broadcast(whole, 0, ranks.receivers)

    def timed(work: Callable[[], None]) -> float:
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        work()
        whole[0].item()  # waits for the device
        dist.all_reduce(torch.zeros(1))
        return time.perf_counter() - start

    works = [
        lambda: sync.broadcast() if ranks.trains else engine.load(sync.current()),
        bare,
        lambda: None if ranks.trains else engine.load(ready.items()),
    ]
    ours, moving, loading = map(median, zip(*([timed(work) for work in works] for _ in range(5))))
    if ranks.rank == 0:
        print(
            f"{whole.nbytes / 2**20:.0f} MiB into {plan.engine}, median of 5: sync {ours:.2f} s; bare gather and "
            f"broadcast {moving:.2f} s; loading {loading:.2f} s; ratio {ours / (moving + loading):.2f}"
        )
    leave(0)


if __name__ == "__main__":
    main()
