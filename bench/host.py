"""What a real-size batch costs the host: python -m bench.host

It times the way from a ready batch to each trainer's first packed row, through the real queues to a second process,
and then the writing and reading of rollouts.jsonl. Each figure is for 128 x 32 samples of 8,000 tokens on average, and
for a tenth as many.
"""

import gc
import json
import multiprocessing
import pickle
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bench.models import architecture
from nanogrpo.config import Config
from nanogrpo.output import rollouts
from nanogrpo.packing import split
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.queues import Address, Link, Post, Train
from nanogrpo.recipes import RECIPES
from nanogrpo.runtime.remote import RemoteSample, hold_back
from nanogrpo.sample import Batch, Decoding, Group, Prompt, Sample, Score

CONFIG = Config(**RECIPES["qwen3-1.7b-16k"], gpu="H800", rollout_gpus=2)
MODEL = architecture(CONFIG.model)
REPEATS = 5


def make_groups(count: int) -> list[Group]:
    random = np.random.default_rng(0)
    groups = []
    for position in range(count):
        prompt = Prompt(str(position), random.integers(MODEL.vocab_size, size=200, dtype=np.int32), "Q?", "1", "bench")
        group = Group(position, prompt, {})
        for id in range(32 * position, 32 * position + 32):
            length = min(int(random.lognormal(np.log(7300), 0.55)), CONFIG.max_new_tokens)
            tokens = random.integers(MODEL.vocab_size, size=length, dtype=np.int32)
            logprobs = -random.exponential(size=length).astype(np.float32)
            group.samples[id] = Sample(id, prompt.tokens.copy(), Decoding(length), tokens, logprobs, reward=id % 2)
            group.scores[id] = Score(id % 2)
            group.responses[id] = "so " * length
        groups.append(group)
    return groups


def trainer(address: Address) -> None:
    """Rank 0 of six. Where it would share the batch with the others, it pickles and unpickles it."""
    plan = make_plan(CONFIG, MODEL, named_hardware("H800", 8))
    ranks: Any = SimpleNamespace(rows=SimpleNamespace(get_local_rank=lambda _: 0), device=torch.device("cpu"))
    link = Link(address, 0, stall_timeout=1e6)
    RemoteSample.fetch = link.fetch
    gc.freeze()  # as a rank does
    link.send("ready")
    while True:
        batch = pickle.loads(pickle.dumps(link.receive_one().batch))
        [minibatch] = split(batch, CONFIG, plan, MODEL, ranks)
        assert len(minibatch.micro_batches[0].row.tokens)
        link.send("ready")


def until_ready(post: Post) -> None:
    while post.inbox.get(timeout=120)[2] != "ready":
        pass


def measure(groups: list[Group], post: Post) -> dict[str, float]:
    starts = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        batch, post.responses = hold_back(Batch(1, 1, [list(group.samples.values()) for group in groups]))
        post.outboxes[0].put(Train(batch))
        until_ready(post)
        starts.append(time.perf_counter() - start)
    seconds = {"from a ready batch to the first row": float(np.median(starts))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rollouts.jsonl")
        start = time.perf_counter()
        for group in groups:
            rollouts.append(path, 1, group)
        seconds["writing rollouts"] = time.perf_counter() - start
        start = time.perf_counter()
        file = rollouts.RolloutFile(str(path), MODEL.vocab_size, 2**15)
        seconds["checking them for a replay"] = time.perf_counter() - start
        start = time.perf_counter()
        file.batch(0)
        seconds["reading them as a batch"] = time.perf_counter() - start
        print(f"{len(groups)} groups: {path.stat().st_size / 1e9:.2f} GB", flush=True)
    start = time.perf_counter()
    for record in rollouts.to_records(1, groups[0]):
        json.dumps(record)
    seconds["json.dumps of the same records, from one group"] = (time.perf_counter() - start) * len(groups)
    return seconds


def main() -> None:
    post = Post(1)
    process = multiprocessing.get_context("spawn").Process(target=trainer, args=[post.serve(None)], daemon=True)
    process.start()
    groups = make_groups(128)
    until_ready(post)
    gc.freeze()
    print(f"mean answer: {np.mean([len(s.response_tokens) for group in groups for s in group.samples.values()]):,.0f}")
    small, large = measure(groups[:13], post), measure(groups, post)
    print("| seconds | 13 groups | 128 groups | for ten times the samples |\n|---|---|---|---|")
    for name in large:
        print(f"| {name} | {small[name]:.3f} | {large[name]:.2f} | {large[name] / small[name] * 130 / 128:.1f} |")
    process.kill()


if __name__ == "__main__":
    main()
