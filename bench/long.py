"""Real memory on long answers, with a process for each CP rank on a CPU: `python -m bench.long [job] [length] [cp]`.

Every step trains on two answers, and a figure is the highest resident size of any rank, as the kernel reports it.
`job` runs train.py itself, with Qwen's vocabulary. The head takes the same memory at any length, so the two sweeps run
the trainer alone with a small vocabulary. Their "growth" takes off what a rank held after a step on short answers.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import PreTrainedConfig, logging

from bench.jobs import train
from nanogrpo.config import Config
from nanogrpo.layout import Plan, build_ranks
from nanogrpo.packing import split
from nanogrpo.planning.hardware import GIB, find_hardware
from nanogrpo.planning.memory import Memory
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.sample import Batch, Decoding, Sample
from nanogrpo.train import build_trainer
from testbed.replays import save_model, save_rollouts
from testbed.shapes import architecture

SMALL = dict(hidden_size=64, intermediate_size=256, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
QWEN_VOCAB = 151936
PROMPT_TOKENS = 64
TIME_OUT_SECONDS = 1800
SWEEPS = {"length": [(tokens, 2) for tokens in (3000, 8000, 16000)], "cp": [(32000, cp) for cp in (1, 2, 4)]}


def small_model(vocab: int) -> PreTrainedConfig:
    return architecture("Qwen/Qwen3-0.6B", num_hidden_layers=2, vocab_size=vocab, **SMALL)


def two_answers(tokens: int, vocab: int) -> Batch:
    random = np.random.default_rng(0)
    prompt, *responses = (random.integers(vocab, size=n, dtype=np.int32) for n in (PROMPT_TOKENS, tokens, tokens))
    logprobs = np.full(tokens, -np.log(vocab), np.float32)
    return Batch(1, 1, [[Sample(i, prompt, Decoding(tokens), x, logprobs, reward=i) for i, x in enumerate(responses)]])


def run_rank(rank: int, config: Config, plan: Plan, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{config.model}/store", rank=rank, world_size=plan.gpus)
    model = read_architecture(config)
    trainer = build_trainer(config, plan, model, build_ranks(plan, torch.device("cpu")))
    trainer.step(*split(two_answers(8, model.vocab_size), config, plan, model))
    before = psutil.Process().memory_info().rss
    metrics = trainer.step(*split(two_answers(config.max_new_tokens, model.vocab_size), config, plan, model))
    assert metrics and 0 < metrics["grad_norm"] < np.inf
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    results.put((peak, peak - before))
    dist.destroy_process_group()


def measure(tokens: int, cp: int) -> tuple[int, int, float]:
    """Bytes of the highest peak, of the highest growth, and of the planner's estimate for tensors."""
    with tempfile.TemporaryDirectory() as folder:
        model = small_model(512)
        save_model(model, Path(folder))
        config = Config(
            model=folder,
            max_prompt_tokens=PROMPT_TOKENS,
            max_new_tokens=tokens,
            cp=cp,
            tokens_per_gpu=1024,
            replay=str(Path(folder) / "unread"),
            save_every=0,
            plan=True,
            gpus=cp,
        )
        hardware = find_hardware(config)
        plan = make_plan(config, model, hardware)
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        ranks = torch.multiprocessing.spawn(run_rank, (config, plan, results), cp, join=False, daemon=True)
        deadline = time.monotonic() + TIME_OUT_SECONDS
        while not ranks.join(5):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{tokens} tokens at cp {cp}")
    peaks, growths = zip(*(results.get() for _ in range(cp)))
    return max(peaks), max(growths), sum(Memory(config, model, hardware).trainer(plan).values())


def whole_job(tokens: int) -> list[float]:
    """Peak GiB in each of two steps at cp 2."""
    with tempfile.TemporaryDirectory() as folder:
        save_model(small_model(QWEN_VOCAB), Path(folder))
        replay = save_rollouts(Path(folder), QWEN_VOCAB, PROMPT_TOKENS, [tokens] * 2, steps=2)
        return [line["peak_memory_gib"] for line in train(*replay, "--cp", 2, ranks=2)]


def main() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # or page faults take most of the head's time
    logging.disable_progress_bar()
    chosen = sys.argv[1:] or ["job", *SWEEPS]
    if "job" in chosen:
        print("| answer tokens | peak GiB, by step | one answer's logits GiB |\n|---|---|---|")
        for tokens in 3000, 32000:
            peaks = ", ".join(f"{peak:.2f}" for peak in whole_job(tokens))
            print(f"| {tokens:,} | {peaks} | {4 * tokens * QWEN_VOCAB / GIB:.1f} |", flush=True)
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "131072")  # or glibc keeps freed tensors, which blurs the growth
    if cases := [case for name in chosen if name != "job" for case in SWEEPS[name]]:
        print("\n| answer tokens | cp | peak GiB | growth GiB | estimate GiB |\n|---|---|---|---|---|")
    for tokens, cp in cases:
        print(f"| {tokens:,} | {cp} | {' | '.join(f'{size / GIB:.3f}' for size in measure(tokens, cp))} |", flush=True)


if __name__ == "__main__":
    main()
