"""Runs under torchrun for test_parallel.py: every layout in one launch. The ranks left over receive weights."""

import json
import queue
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

import compare
import edits
import tiny
from nanogrpo import checkpoint, loss
from nanogrpo.checkpoint import Manifest, checkpoint_folder
from nanogrpo.errors import fail, quiet_libraries
from nanogrpo.export import export_policy
from nanogrpo.layout import share
from nanogrpo.policy.experts import MixtureOfExperts
from nanogrpo.policy.pretrained import config_files_to_save, read_config_files
from nanogrpo.policy.weights import gather
from nanogrpo.weight_sync import WeightSync
from nanogrpo.world import join_world

# name: (trainers, models, changes to the plan)
LAYOUTS = {
    "1 rank": (1, ["qwen3-tied", "moe"], {}),
    "fsdp 2": (2, ["llama-tied", "qwen2"], {}),
    "fsdp 3": (3, ["qwen3-tied", "qwen2", "moe"], dict(reduce_once=True)),
    "cp 2": (2, ["qwen3-tied", "qwen2"], dict(cp=2)),
    "cp 3": (3, ["llama-tied", "qwen3"], dict(cp=3, recompute_layers=2, keep_attention=True)),
    "tp 2": (2, ["qwen3-tied", "qwen2"], dict(tp=2, recompute_layers=0)),
    "tp 2 x fsdp 2": (4, ["llama-tied", "qwen3"], dict(tp=2, reduce_once=True)),
    "tp 2 x cp 2": (4, ["qwen3-tied", "qwen2"], dict(tp=2, cp=2, offload=True, keep_attention=True)),
    "ep 2": (2, ["moe"], dict(ep=2)),
    "ep 4 x cp 2": (4, ["moe"], dict(ep=4, cp=2, recompute_layers=2, keep_attention=True, keep_dispatch=True)),
    "ep 2 x tp 2": (4, ["moe"], dict(ep=2, tp=2, reduce_once=True)),
    "uneven: tp 2 x ep 2 x fsdp 3": (6, ["moe"], dict(tp=2, ep=2)),
}
FAMILY_LAYOUTS = {
    "1 rank": (1, {}),
    "cp 2": (2, dict(cp=2, keep_attention=True)),
    "cp 3": (3, dict(cp=3)),
    "ep 2 x cp 2": (2, dict(cp=2, ep=2)),
    "fsdp 2": (2, dict(recompute_layers=3)),
    "cp 2 x fsdp 3": (6, dict(cp=2)),
    "tp 2 x cp 2": (4, dict(tp=2, cp=2)),
}
FAMILY_CASES = [
    *((layout, kind) for layout in ("1 rank", "cp 2") for kind in tiny.FAMILY_KINDS),
    ("cp 3", "olmo3"),
    *((layout, "qwen3.5-moe") for layout in ("1 rank", "ep 2 x cp 2")),
    *((layout, "qwen3.5") for layout in ("1 rank", "fsdp 2", "cp 2", "cp 2 x fsdp 3")),
    *(("tp 2 x cp 2", kind) for kind in tiny.FAMILY_KINDS if kind != "olmo3"),
]
LORA_LAYOUTS = {
    "1 rank": (1, "qwen2", {}),
    "fsdp 2": (2, "qwen2", {}),
    "cp 2": (2, "gemma3", dict(cp=2, keep_attention=True)),
    "tp 2": (2, "qwen2", dict(tp=2)),
    "tp 2 x fsdp 3": (6, "qwen2", dict(tp=2, reduce_once=True)),  # a rank of 4 leaves some shards empty
    "ep 2 x cp 2": (4, "moe", dict(ep=2, cp=2, offload=True)),
    "linear attention, cp 2": (2, "qwen3.5", dict(cp=2)),
    "linear attention, ep 2": (2, "qwen3.5-moe", dict(ep=2)),
}
LORA = dict(lora_rank=4, lora_alpha=6.0)
BUCKET_BYTES = 40_000  # less than a layer


def starve_experts(trainer, model):
    """Only experts 0 to 2 get tokens, so the other EP ranks get none at all."""
    for module in trainer.policy.modules():
        if isinstance(module, MixtureOfExperts):
            route = module.route
            module.route = lambda x, route=route: (lambda chosen, weights: (chosen % 3, weights))(*route(x))
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda module, args, out: (*out[:2], out[2] % 3))


def save(trainer, out, step):
    sent = queue.SimpleQueue()
    saver = checkpoint.Saver(trainer, out, 0, SimpleNamespace(send=sent.put, enter=lambda _: None, fail=fail), {})
    saver.save(step)
    saver.wait()
    parts = [None] * trainer.plan.trainers
    dist.all_gather_object(parts, sent.get().checksums, trainer.ranks.trainers_host)
    if trainer.ranks.rank == 0:
        manifest = Manifest(step, 0, {}, {name: value for part in parts for name, value in part.items()})
        folder = checkpoint_folder(out, step, partial=True).rename(checkpoint_folder(out, step))
        (folder / "checkpoint.json").write_text(manifest.to_json().decode())
    dist.barrier(trainer.ranks.trainers_host)


def state(trainer):
    tensors = checkpoint.state_of(trainer)
    return {name: x.cpu() if name == "adam.step" else compare.whole(x, trainer).clone() for name, x in tensors.items()}


def check_trainer(models, kind, plan, ranks, out, saved):
    def errors(batch, **settings):
        return compare.against_reference(compare.trainer_for(models / kind, plan, ranks, **settings), batch)[0]

    trainer, result = compare.trainer_for(models / kind, plan, ranks), {}
    result["default"], stats = compare.against_reference(trainer, tiny.make_batch())
    result["stats"] = stats
    batch, sharing = tiny.make_batch(tiny.LONG_PROMPTS), compare.trainer_for(models / kind, plan, ranks)
    result["shares"] = any(
        prefix_group.prefix for _, row in compare.rows(sharing, batch) for prefix_group in row.prefix_groups
    )
    result["shared prompts"] = compare.against_reference(sharing, batch)[0]
    masked = tiny.with_sequences(tiny.with_tool_turns(tiny.make_batch()))
    result["tool turns"] = errors(masked, loss_mean="sample" if kind.endswith("tied") else "token", entropy_coef=0.1)
    teacher = models / {"qwen2": "gemma3", "llama-tied": "moe"}.get(kind, "qwen2")  # of another family and width
    settings = dict(teacher=str(teacher), teacher_coef=0.7, kl_coef=0.3, entropy_coef=0.1)
    following = compare.trainer_for(models / kind, plan, ranks, **settings)
    batch = tiny.with_tool_turns(tiny.make_batch((tiny.LONG_PROMPTS[0], (4, (30, 2)))))
    batch = tiny.with_engines_arrays(batch, following.policy.model.config)
    result["kept tokens, routes and a teacher"], result["their stats"] = compare.against_reference(following, batch)
    result["passes"] = errors(tiny.make_batch(), negative_weight=0.0, passes=2, lr=1e-4)  # not all is clipped
    if kind.endswith("tied"):
        supervised = compare.trainer_for(models / kind, plan, ranks, loss="sft", temperature=1.0)
        result["sft"] = compare.sft_against_transformers(supervised)
        result["few samples"] = errors(tiny.make_batch([(1, (1, 2))]))
        result["gspo"] = errors(tiny.make_batch(), **compare.GSPO)
    if kind.endswith("tied") or plan.ep == 2:
        result["everything"] = errors(tiny.make_batch(), **compare.EVERYTHING)
    if plan.trainers == 4 or ranks.device.type == "cuda":  # on a GPU only bfloat16 takes the fast kernels
        half = compare.trainer_for(models / kind, replace(plan, dtype="bfloat16"), ranks)
        found, stats = compare.against_reference(half, tiny.make_batch([(1, (1, 90))]))
        result["bfloat16"] = found["norm"] / stats["grad_norm"]
    if kind == "qwen3-tied" and plan.cp > 1 and plan.tp == 1:
        result["edits"] = {name: edits.check(name, models / kind, plan, ranks) for name in edits.EDITS}
    if plan.ep > 1:
        starved, model = compare.trainer_for(models / kind, plan, ranks), tiny.load_model(models / kind)
        starve_experts(starved, model)
        result["starved"], stats = compare.against_reference(starved, tiny.make_batch(), model)
        assert stats["experts_unused_share"] == 5 / 8

    compare.step(trainer, tiny.make_batch(seed=1))
    export_policy(trainer, out / "model", 2, read_config_files(trainer.config.model))
    dist.barrier(ranks.trainers_host)
    exported = tiny.load_model(out / "model")
    save(trainer, out, 2)
    before, saved[kind] = saved.get(kind), (out, state(trainer))
    result["export_gap"] = compare.step(trainer, tiny.on_policy(tiny.make_batch(seed=2), exported, 0.8))["logprob_gap"]
    checkpoint.restore(trainer, (before or saved[kind])[0], 2)  # what the layout before this one wrote
    now = state(trainer)
    result["restored"] = all(torch.equal(now[name], x) for name, x in (before or saved[kind])[1].items())
    checkpoint.restore(trainer, out, 2)
    return trainer, result


def check_family(folder, plan, ranks):
    if folder.name.startswith("qwen3.5"):  # a row must have room to repeat a shared prompt
        plan = replace(plan, tokens_per_gpu=200 // plan.cp)
    batch, trainer = tiny.make_batch((*tiny.LONG_PROMPTS, (4, (30, 2)))), compare.trainer_for(folder, plan, ranks)
    shares = any(prefix_group.prefix for _, row in compare.rows(trainer, batch) for prefix_group in row.prefix_groups)
    errors, stats = compare.against_reference(trainer, tiny.on_policy(batch, tiny.load_model(folder), 0.8))
    return {"errors": errors | {"log-probs": stats["logprob_gap"]}, "shares": shares}


def check_lora(folder, plan, ranks, out, saved):
    from peft import PeftModel

    trainer = compare.trainer_for(folder, plan, ranks, **LORA, **compare.EVERYTHING)
    start = sum(tensor.double().square().sum().item() for tensor in state(trainer).values())
    compare.step(trainer, tiny.make_batch(seed=1))  # B is no longer 0
    export_policy(trainer, out / "model", 1, config_files_to_save(trainer.config, []))
    dist.barrier(ranks.trainers_host)
    save(trainer, out, 1)
    before, saved[folder] = saved.get(folder), (out, state(trainer))
    checkpoint.restore(trainer, (before or saved[folder])[0], 1)  # what the layout before this one wrote
    now = state(trainer)
    restored = all(torch.equal(now[name], x) for name, x in (before or saved[folder])[1].items())

    fresh = compare.trainer_for(
        folder, plan, ranks, **LORA, **compare.EVERYTHING, teacher=str(folder.parent / "granite")
    )
    checkpoint.restore(trainer, out, 1)
    for ours, trained in zip(fresh.policy.parameters(), trainer.policy.parameters()):
        ours.detach().copy_(trained.detach())
    adapted = PeftModel.from_pretrained(tiny.load_model(folder), out / "adapter", is_trainable=True).eval()
    prompt, response = range(5), range(5, 40)
    models = adapted, tiny.load_model(out / "model"), tiny.load_model(folder)
    by_peft, merged, base = (tiny.logprobs_of(model, prompt, response) for model in models)
    errors, _ = compare.against_reference(fresh, tiny.make_batch(tiny.LONG_PROMPTS), adapted, base=models[2])
    half = compare.trainer_for(folder, replace(plan, dtype="bfloat16"), ranks, **LORA)
    checkpoint.restore(half, out, 1)
    return trainer, {
        "merged alike": merges_as_the_engines_get_it(half),
        "errors": errors | {"adapter against model": (by_peft - merged).abs().max().item()},
        "moved": (merged - base).abs().max().item(),
        "start": start,
        "restored": restored,
        "stored": sorted({name.rpartition(".")[2] for name in now}),
        "adapted": sorted({name.split(".")[-2] for name in now} - {"adam"}),
    }


def merges_as_the_engines_get_it(trainer):
    """In bf16, each matrix that a forward multiplies by is, bit for bit, this rank's block of one that a sync sends."""
    sent = [tensor for _, tensor in gather(trainer.policy, trainer.ranks.device, torch.bfloat16) if tensor.ndim == 2]
    blocks = [
        tensor.chunk(trainer.plan.tp, dim)[trainer.ranks.rows.get_local_rank("tp")] for tensor in sent for dim in (0, 1)
    ]
    lora = trainer.policy.lora
    used, merge = [], lora.merge
    with patch.object(lora, "merge", lambda *args: used.append(merge(*args)) or used[-1]), torch.no_grad():
        trainer.policy(compare.rows(trainer, tiny.make_batch())[0][1], 1.0)
    found = [None] * trainer.plan.trainers
    alike = used and all(any(torch.equal(one, block) for block in blocks) for one in used)
    dist.all_gather_object(found, alike, trainer.ranks.trainers_host)
    return all(found)


def check_sync(trainer, plan, ranks, out):
    """Returns the most memory that a sync added on this rank, and whether what arrived is what was exported."""
    model = tiny.load_model(out / "model")
    sync = WeightSync(trainer.policy if trainer else None, model.config, plan, ranks, BUCKET_BYTES)
    expected = dict(model.named_parameters())
    with tiny.peak_bytes(ranks.device) as base:  # a view of each shard, so that they count as already there
        for parameter in trainer.policy.parameters() if trainer else [torch.zeros(1)]:
            (parameter.detach().to_local() if trainer else parameter).flatten()
    with tiny.peak_bytes(ranks.device) as peak:
        if trainer:
            sync.broadcast()
        for _ in sync.current() if not trainer else ():
            del _
    added = peak.value - base.value
    if trainer:
        sync.broadcast()
    received = dict(sync.current())  # all are held at once, so a bucket's memory used twice would show
    same = list(received) == list(expected) and all(
        torch.equal(received[name].cpu(), expected[name]) for name in expected
    )
    allowed = BUCKET_BYTES + 2 * max(tensor.nbytes for tensor in expected.values())
    return {"same": same, "added": added, "allowed": allowed}


@patch("nanogrpo.trainer.SAMPLED_WEIGHTS", 2**30)  # so that update_norm is exact, and alike under every layout
def main(models, folder):
    quiet_libraries()
    token_losses = loss.token_losses

    def never_empty(tokens, config):
        assert len(tokens.logprobs), "a loss must never be handed empty tensors"
        return token_losses(tokens, config)

    loss.token_losses = never_empty
    device, results, saved = join_world(), {}, {}
    for index, (name, (trainers, kinds, changes)) in enumerate(LAYOUTS.items()):
        if trainers > dist.get_world_size():
            continue
        plan = tiny.make_plan(dist.get_world_size(), rollout_gpus=dist.get_world_size() - trainers, **changes)
        ranks = compare.ranks_for(plan, device)
        for kind in kinds:
            out = folder / f"{index}-{kind}"
            trainer, result = check_trainer(models, kind, plan, ranks, out, saved) if ranks.trains else (None, {})
            saved = share(saved)
            result["sync"] = [None] * plan.gpus
            dist.all_gather_object(result["sync"], check_sync(trainer, plan, ranks, out))
            results[f"{name}, {kind}"] = result

    def layout(trainers, changes):
        plan = tiny.make_plan(dist.get_world_size(), rollout_gpus=dist.get_world_size() - trainers, **changes)
        return plan, compare.ranks_for(plan, device)

    for name, kind in FAMILY_CASES:
        if FAMILY_LAYOUTS[name][0] <= dist.get_world_size():
            plan, ranks = layout(*FAMILY_LAYOUTS[name])
            results[f"family: {name}, {kind}"] = ranks.trains and check_family(models / kind, plan, ranks)
    for index, (name, (trainers, kind, changes)) in enumerate(LORA_LAYOUTS.items()):
        if trainers <= dist.get_world_size():
            (plan, ranks), out = layout(trainers, changes), folder / f"lora-{index}"
            trainer, result = check_lora(models / kind, plan, ranks, out, saved) if ranks.trains else (None, {})
            saved = share(saved)
            result["sync"] = [None] * plan.gpus
            dist.all_gather_object(result["sync"], check_sync(trainer, plan, ranks, out))
            results[f"lora: {name}"] = result
    if dist.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
