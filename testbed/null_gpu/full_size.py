"""One trainer of a full-size job, with its engine: two steps of full-length answers, with generation around each.

It is rank 0, and the only process.
"""

import nanogrpo.runtime.script  # noqa: F401  # isort: skip  # before torch, as in train.py

import gc
import time
from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import numpy as np
from on_null_gpu import note

from nanogrpo.config import parse
from nanogrpo.errors import leave, quiet_libraries
from nanogrpo.layout import build_ranks
from nanogrpo.packing import split
from nanogrpo.planning import timing
from nanogrpo.planning.explain import summarize
from nanogrpo.planning.hardware import find_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.runtime import compilers
from nanogrpo.runtime.device import tune_allocator
from nanogrpo.sample import Decoding, Sample
from nanogrpo.sampler import Sampler
from nanogrpo.train import build_trainer
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.weight_sync import WeightSync
from testbed.null_gpu.faked_world import join_faked_world
from testbed.trace import fullest_batch

MICRO_BATCHES = 3  # gradients accumulate from the second on, and with one reduction a step the last differs again
DECODE_STEPS = 48


def cpu_seconds(function, *args):
    started = time.process_time()
    function(*args)
    return time.process_time() - started


def decode_seconds(sampler, config, count, prompt_tokens):
    """Of one step, with this many samples under way."""
    decoding = Decoding(
        config.max_new_tokens, config.temperature, config.top_p, config.training_top_k, for_training=True
    )
    prompts = np.random.default_rng(0).integers(1000, size=(count, prompt_tokens), dtype=np.int32)
    sampler.submit([Sample(id, prompt, decoding) for id, prompt in enumerate(prompts)])
    while not all(running.tokens for running in sampler.running.values()):
        sampler.decode()
    seconds = cpu_seconds(lambda: [sampler.decode() for _ in range(DECODE_STEPS)]) / DECODE_STEPS
    for request in list(sampler.running):
        sampler.engine.abort(request)
    sampler.running.clear()
    return seconds


def main():
    quiet_libraries()
    config = parse()
    model = read_architecture(config)
    hardware = find_hardware(config)
    plan = make_plan(config, model, hardware)
    print(summarize(config, model, hardware, plan), flush=True)
    compilers.set_up_caches()
    ranks = build_ranks(plan, join_faked_world())
    engine = VllmEngine(config, plan, model, ranks, [2])
    engine.sleep()
    tune_allocator(ranks.device, model.vocab_size, plan.offload)
    trainer = build_trainer(config, plan, model, ranks)
    print(trainer.policy.kernels.describe(), flush=True)
    sync = WeightSync(trainer.policy, model, plan, ranks)
    link = SimpleNamespace(enter=lambda phase: None, send=lambda message: None)
    sampler = Sampler(engine, sync.current, link, ranks, config.seed, [2], None)
    gc.freeze()
    note("ready")

    costs = timing.Costs(config, model, hardware, plan)
    context = timing.mean_context(config)
    usual = int(timing.room(plan, plan.lender_kv_tokens, context))
    most = int(timing.room(plan, plan.lender_kv_tokens, 128))
    batch = split(fullest_batch(config, plan, MICRO_BATCHES), config, plan, model)[0]
    micro_batches = batch.micro_batches
    lengths = np.array([sample.response_length for sample in micro_batches[0].samples] * plan.dp)

    def lend():
        host = {"sync": cpu_seconds(sync.broadcast), "wake": cpu_seconds(engine.load, sync.current())}
        decode_seconds(sampler, config, 2, config.max_prompt_tokens + config.max_new_tokens // 2)  # two hand-backs
        decode = {count: decode_seconds(sampler, config, count, 64) for count in (8, usual, most)}
        return host | {"decode step": decode[usual], "sleep": cpu_seconds(engine.sleep)}, decode

    lend()
    for step in range(1, (config.steps or 2) + 1):
        marks = []
        trainer.step(
            replace(batch, step=step, last_step=step), lambda *_, marks=marks: not marks.append(time.process_time())
        )
        host, decode = lend()
    host["micro-batch"] = median(np.diff(marks))
    gpu = {
        "micro-batch": costs.arithmetic(config.max_prompt_tokens, lengths),
        "decode step": costs.decode_on_gpu(usual, usual * plan.cached(context)),
    }
    note("timed", host=host, gpu=gpu, decode=decode, samples=usual)
    leave(0)


main()
