"""What a real-size batch costs the host: python -m bench.host

It times the way from a ready batch to each trainer's first packed row and to its last micro-batch, through the real
queues to six processes, and then the writing and reading of rollouts.jsonl. Each figure is for 128 x 32 samples of
8,000 tokens on average, and for a tenth as many.
"""

import gc
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from nanogrpo.config import Config
from nanogrpo.output import rollouts
from nanogrpo.packing import pack, split
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.queues import Address, QueueClient, QueueServer, in_pieces
from nanogrpo.sample import Batch, Decoding, Group, Prompt, Sample, Score
from testbed.shapes import architecture

CONFIG = Config(recipe="qwen3-1.7b-16k", gpu="H800", rollout_gpus=2)
MODEL = architecture(CONFIG.model)
PLAN = make_plan(CONFIG, MODEL, named_hardware("H800", 8))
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


def trainer(address: Address, rank: int) -> None:
    link = QueueClient(address, rank, stall_timeout=1e6, owns_process=True)
    gc.freeze()  # as a rank does
    link.send("ready")
    while True:
        micro_batches = iter(link.receive_batch().micro_batches)
        micro = next(micro_batches)
        assert len(pack(micro.samples, micro.shared_lengths, 1, 0, 1, 0, torch.device("cpu")).tokens)
        link.send("started")
        rest = list(micro_batches)
        link.send("ready")
        del rest


def until_ready(post: QueueServer) -> float:
    """Returns when the last trainer said that it had started."""
    started = 0.0
    ready = 0
    while ready < len(post.outboxes):
        message = post.inbox.get(timeout=120)[2]
        ready += message == "ready"
        if message == "started":
            started = time.perf_counter()
    return started


def measure(groups: list[Group], post: QueueServer) -> dict[str, float]:
    starts = []
    ends = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        batch = Batch(1, 1, [list(group.samples.values()) for group in groups])
        for outbox, replica in zip(post.outboxes, split(batch, CONFIG, PLAN, MODEL)):
            for piece in in_pieces(replica):
                outbox.put(piece)
        starts.append(until_ready(post) - start)
        ends.append(time.perf_counter() - start)
    seconds = {"from a ready batch to every trainer's first row": float(np.median(starts))}
    seconds["until all have every sample"] = float(np.median(ends))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rollouts.jsonl")
        start = time.perf_counter()
        for group in groups:
            rollouts.append(path, 1, group)
        seconds["writing rollouts"] = time.perf_counter() - start
        start = time.perf_counter()
        file = rollouts.RolloutFile(str(path), MODEL, 2**15)
        seconds["checking them for a replay"] = time.perf_counter() - start
        start = time.perf_counter()
        file.batch(0)
        seconds["reading them as a batch"] = time.perf_counter() - start
        print(f"{len(groups)} groups: {path.stat().st_size / 1e9:.2f} GB", flush=True)
    return seconds


def main() -> None:
    post = QueueServer(PLAN.trainers)
    address = post.serve(None)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=trainer, args=[address, rank]) for rank in range(PLAN.trainers)]
    for process in processes:
        process.start()
    groups = make_groups(128)
    until_ready(post)
    gc.freeze()
    print(f"mean answer: {np.mean([len(s.response_tokens) for group in groups for s in group.samples.values()]):,.0f}")
    small, large = measure(groups[:13], post), measure(groups, post)
    print("| seconds | 13 groups | 128 groups | for ten times the samples |\n|---|---|---|---|")
    for name in large:
        print(f"| {name} | {small[name]:.3f} | {large[name]:.2f} | {large[name] / small[name] * 130 / 128:.1f} |")
    for process in processes:
        process.kill()
    gc.unfreeze()  # or Triton reports leaks at exit


if __name__ == "__main__":
    main()
