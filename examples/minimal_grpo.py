"""Synchronous GRPO, top to bottom, on nanogrpo's components alone. Read this first.

    python examples/minimal_grpo.py
    torchrun --standalone --nproc_per_node 4 examples/minimal_grpo.py --tp 2 --cp 2

With no flags, a tiny model learns on a CPU to find two digits that add up to a target. Every rank generates, and then
every rank trains. train.py is this loop made asynchronous, with real data, checkpoints and logs around it.
"""

import importlib.util
import random
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import tyro

from nanogrpo import tiny
from nanogrpo.config import Config
from nanogrpo.errors import quiet_libraries
from nanogrpo.kernels import choose_kernels
from nanogrpo.layout import Plan, Ranks, build_ranks
from nanogrpo.model import Policy
from nanogrpo.packing import split
from nanogrpo.parallel import apply_fsdp, apply_tp
from nanogrpo.policy.pretrained import eos_ids, load_tokenizer, read_architecture, weight_files
from nanogrpo.policy.weights import load_shards
from nanogrpo.recipes import TINY_MODEL
from nanogrpo.sample import Batch, Decoding, Sample
from nanogrpo.sampler import Engine
from nanogrpo.trainer import Trainer
from nanogrpo.transformers_engine import TransformersEngine
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.weight_sync import WeightSync
from nanogrpo.world import join_world


def shard_model(config: Config, plan: Plan, ranks: Ranks) -> Policy:
    """TP cuts each layer's matrices, and FSDP2 shards what is left. Attention is a ring over the CP ranks."""
    architecture = read_architecture(config)
    kernels = choose_kernels(architecture, ranks.device, getattr(torch, plan.dtype))
    policy = Policy(architecture, kernels, ranks, torch.float32).eval()  # fp32 master weights, with no memory yet
    if plan.tp > 1:
        apply_tp(policy, ranks.dense["tp"])
    apply_fsdp(policy, plan, ranks, frozen=False)
    policy.materialize(offload=False)
    load_shards(policy, weight_files(config.model))  # each rank reads only its own slices
    return policy


def generate(engine: Engine, samples: list[Sample], ends: list[int]) -> None:
    """Fills in each sample's response, and the log-prob that the engine gave each of its tokens."""
    running = {sample.id: sample for sample in samples}
    for sample in samples:
        engine.submit(sample.id, sample, seed=sample.id)
    while running:
        for output in engine.step():  # one token for each running sample
            sample = running.pop(output.request) if output.done else running[output.request]
            sample.response_tokens = np.append(sample.response_tokens, np.array(output.tokens, np.int32))
            sample.logprobs = np.append(sample.logprobs, np.array(output.logprobs, np.float32))
            sample.finished = output.tokens[-1] in ends


def sample_group(first_id: int, question: str, tokenizer: Any, config: Config) -> list[Sample]:
    """Several samples of one prompt, not yet generated."""
    messages = [{"role": "user", "content": question}]
    prompt = np.array(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False), np.int32)
    decoding = Decoding(config.max_new_tokens, config.temperature)
    return [Sample(first_id + index, prompt, decoding) for index in range(config.group_size)]


def from_all_ranks(own: list[Any]) -> list[Any]:
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    return list(chain(*by_rank))


def main(
    model: str = TINY_MODEL,
    steps: int = 50,
    lr: float = 5e-4,
    tp: int = 1,
    cp: int = 1,
    engine: Literal["vllm", "transformers"] = "vllm" if importlib.util.find_spec("vllm") else "transformers",
) -> None:
    quiet_libraries()
    device = join_world()  # NCCL on GPUs, and gloo without them
    if model == TINY_MODEL:
        tiny.ensure_search_model(Path(model))
    config = Config(model=model, lr=lr, prompts_per_step=16, max_prompt_tokens=64, max_new_tokens=48, minibatches=4)
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    plan = Plan(gpus=dist.get_world_size(), engine=engine, tp=tp, cp=cp, dtype=dtype)
    ranks = build_ranks(plan, device)  # the device meshes and process groups

    # Each rank has an engine with the whole model, and a shard of the policy that learns.
    architecture, tokenizer = read_architecture(config), load_tokenizer(config)
    ends = eos_ids(model, tokenizer)
    generator: Engine = (VllmEngine if engine == "vllm" else TransformersEngine)(
        config, plan, architecture, ranks, ends
    )
    generator.sleep()  # it gives up its memory while the trainer works
    trainer = Trainer(config, plan, shard_model(config, plan, ranks), frozen={})
    weights = WeightSync(trainer.policy, architecture, plan, ranks)

    chance = random.Random(0)  # every rank draws the same questions
    for step in range(1, steps + 1):
        # 1. Sync: gather the newest weights, a tensor at a time, straight into the engine.
        generator.load(weights.current())

        # 2. Generate a group of responses for each of this rank's questions.
        questions = [tiny.search_row(chance)["prompt"] for _ in range(config.prompts_per_step)]
        own = list(enumerate(questions, start=step * len(questions)))[ranks.rank :: plan.gpus]
        groups = [sample_group(number * config.group_size, question, tokenizer, config) for number, question in own]
        generate(generator, list(chain(*groups)), ends)
        generator.sleep()

        # 3. Score each response.
        for (_, question), group in zip(own, groups):
            for sample in group:
                response = tokenizer.decode(sample.response_tokens, skip_special_tokens=True)
                sample.reward = tiny.search_reward(response, question)

        # 4. Compare each response with its group (loss.advantages), and pack the samples into micro-batches.
        batch = Batch(step, steps, from_all_ranks(groups))
        replicas = split(batch, config, plan, architecture)

        # 5. Step down the gradient of the clipped loss (loss.token_losses).
        metrics = trainer.step(replicas[ranks.rows.get_local_rank("dp")])
        if metrics and ranks.rank == 0:
            reward = np.mean([sample.reward for group in batch.groups for sample in group])
            print(f"step {step}  reward {reward:.3f}  log-prob gap {metrics['logprob_gap']:.1e}", flush=True)

    generator.close()
    if dist.is_initialized():  # vLLM destroys every process group as it closes
        dist.destroy_process_group()


if __name__ == "__main__":
    tyro.cli(main)
