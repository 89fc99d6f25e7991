"""Runs under torchrun on the stand-in device for test_stand_in.py: every layout, with the kernels of an A100."""

import gc
import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import compare
import tiny
from nanogrpo import kernels
from nanogrpo.errors import quiet_libraries
from nanogrpo.policy import flash
from nanogrpo.weight_sync import WeightSync
from nanogrpo.world import join_world
from on_ranks import BUCKET_BYTES, LAYOUTS
from stand_in.interpreter import LAUNCHES
from stand_in.tensor import DeviceTensor

SHARED_PROMPT = [(13, (1, 3, 2, 1))]  # few tokens, since the interpreter runs a program for each


def fastest_kernels(architecture, device, dtype):
    chosen = compare.fastest_kernels(architecture, device, getattr(torch, dtype))
    return chosen if dtype == "bfloat16" else replace(chosen, attention=flash.PlainAttention())


def check_gradients(folder, architecture, plan, ranks):
    trainer = compare.trainer_for(folder, plan, ranks, fastest_kernels(architecture, ranks.device, plan.dtype))
    errors, stats = compare.against_reference(trainer, tiny.make_batch(SHARED_PROMPT))
    errors["norm"] /= stats["grad_norm"]  # with so few tokens it is above 20, and one fp32 step of that is 2e-6
    return trainer, errors


def check_lora_with_windows(folder, plan, ranks):
    """The norm of the first gradient, with the GPU's kernels and with the plain ones."""
    architecture = tiny.load_model(folder).config
    plain = kernels.Kernels(flash.PlainAttention(), kernels.plain_rms_norm, kernels.plain_swiglu, kernels.plain_head)
    choices = (plan, fastest_kernels(architecture, ranks.device, plan.dtype)), (replace(plan, dtype="float32"), plain)
    trainers = (compare.trainer_for(folder, one, ranks, chosen, lora_rank=4, kl_coef=0.1) for one, chosen in choices)
    return {"norms": [compare.step(trainer, tiny.make_batch(SHARED_PROMPT))["grad_norm"] for trainer in trainers]}


def check_sync(trainer, architecture, plan, ranks):
    """Where the weights arrived, a sum of them, and how many bytes went through the host."""
    sync = WeightSync(trainer.policy if trainer else None, architecture, plan, ranks, BUCKET_BYTES)
    before = DeviceTensor.bytes_to_host
    if trainer:
        sync.broadcast()
    weights = [weight for _, weight in sync.current()]
    through_host = 0 if plan.offload else DeviceTensor.bytes_to_host - before
    return {
        "devices": sorted({weight.device.type for weight in weights}),
        "through host": through_host,
        "sum": sum(weight.double().abs().sum().item() for weight in weights),
    }


def main(models, folder):
    quiet_libraries()
    device = join_world()
    world = dist.get_world_size()
    results = {}
    for name, (trainers, kinds, changes) in LAYOUTS.items():
        plan = tiny.make_plan(world, rollout_gpus=world - trainers, **changes)
        ranks = compare.ranks_for(plan, device)
        model = models / kinds[0]
        architecture = tiny.load_model(model).config
        trainer = None
        result = results[name] = {}
        if ranks.trains:
            trainer, result["errors"] = check_gradients(model, architecture, plan, ranks)
        if ranks.trains and trainers == 4 and plan.cp > 1:
            result["bfloat16"] = check_gradients(model, architecture, replace(plan, dtype="bfloat16"), ranks)[1]["norm"]
        mine = check_sync(trainer, architecture, plan, ranks)
        result["sync"] = [None] * world
        dist.all_gather_object(result["sync"], mine)
    plan = tiny.make_plan(world, rollout_gpus=world - 2, cp=2, dtype="bfloat16")
    ranks = compare.ranks_for(plan, device)
    if ranks.trains:
        results["lora and windows"] = check_lora_with_windows(models / "olmo3", plan, ranks)
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps({"layouts": results, "launches": LAUNCHES}))
    dist.barrier()


if __name__ == "__main__":
    gc.freeze()
    main(*map(Path, sys.argv[1:]))
