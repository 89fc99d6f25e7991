"""Qwen3.5. test_parallel.py has its gradients under FSDP, CP and LoRA."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import compare
import tiny
from launch import ROOT, found_in, lines, run, run_many, task
from nanogrpo import kernels
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.export import export
from nanogrpo.families import Shape, count_parameters, parameter_shapes
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import Planner, make_plan
from nanogrpo.policy.linear_attention import Sequences, plain_delta_rule
from nanogrpo.policy.pretrained import read_architecture
from testbed.shapes import architecture

NINE = "Qwen/Qwen3.5-9B"


def test_changing_one_sample_changes_no_other(models, world):
    plan = tiny.make_plan(tokens_per_gpu=1000)
    trainer = compare.trainer_for(models / "qwen3.5", plan, compare.ranks_for(plan, torch.device("cpu")))
    batch = tiny.make_batch(tiny.LONG_PROMPTS)

    @torch.no_grad()
    def logprobs():
        [(micro, row)] = compare.rows(trainer, batch)
        assert any(micro.shared_lengths)
        return trainer.policy(row, 1.0)[0]

    before = logprobs()
    batch.groups[0][1].response_tokens[0] += 1
    assert (logprobs() != before).nonzero()[:, 0].tolist() == list(range(1, 10))


def test_a_row_holds_no_more_than_its_capacity_once_its_prompts_are_repeated(models, world):
    plan = tiny.make_plan(tokens_per_gpu=200)
    trainer = compare.trainer_for(models / "qwen3.5", plan, compare.ranks_for(plan, torch.device("cpu")))
    micro_batches = [micro for micro, _ in compare.rows(trainer, tiny.make_batch(tiny.LONG_PROMPTS))]
    assert max(sum(len(sample) - 1 for sample in micro.samples) for micro in micro_batches) <= 200


def test_flas_kernels_give_transformers_gradients(tmp_path):
    pytest.importorskip("triton")
    folder = tiny.save_hybrid(
        tmp_path, linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=1, linear_num_value_heads=2
    )
    found = found_in(run("tests/support/on_fla.py", folder))
    assert max(found["errors"].values()) < 1e-5 and found["shares"], found


def test_a_kernel_that_leaks_between_samples_falls_back(models, monkeypatch):
    def leaking(qkv, conv, decay, beta, heads, samples):
        return plain_delta_rule(qkv, conv, decay, beta, heads, Sequences.of([len(qkv)], qkv.device))

    monkeypatch.setattr(
        kernels,
        "candidates",
        lambda *args, offers=kernels.candidates: offers(*args) | {"delta_rule": [leaking, plain_delta_rule]},
    )
    model = read_architecture(Config(model=str(models / "qwen3.5"), max_new_tokens=100))
    chosen = kernels.choose_kernels(model, torch.device("cpu"), torch.float32)
    assert chosen.delta_rule is plain_delta_rule and "leaking failed, so the run falls back" in chosen.describe()


@pytest.mark.gpu
def test_a_gpu_takes_flas_kernels():
    chosen = kernels.choose_kernels(architecture(NINE), torch.device("cuda", 0), torch.bfloat16)
    assert "fla_delta_rule" in chosen.describe() and not chosen.notes


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("kind", ["qwen3.5", "qwen3.5-moe"])
def test_a_run_with_a_lender_stays_in_sync_and_its_export_is_the_hubs_kind(models, tmp_path, engine, kind):
    """vLLM's kernels for it need bf16. Weights that were not synced would be over a nat off after one such step."""
    dtype, tolerance = ("bfloat16", 0.05) if engine == "vllm" else ("float32", 1e-4)
    flags = *task(models, kind, engine=engine), "--dtype", dtype, "--max-new-tokens", 16, "--prompts-per-step", 2
    learning = "--steps", 3, "--max-staleness", 0, "--lr", 0.01, "--out", tmp_path / "out"
    run("train.py", *flags, *learning, "--rollout-gpus", 1, ranks=2)
    assert max(line["logprob_gap"] for line in lines(tmp_path / "out/metrics.jsonl")) < tolerance

    original, exported = (load_file(folder / "model.safetensors") for folder in (models / kind, tmp_path / "out/model"))
    assert original.keys() == exported.keys() and (tmp_path / "out/model/preprocessor_config.json").exists()
    for name, tensor in original.items():
        assert torch.equal(tensor, exported[name]) == name.startswith(("mtp.", "model.visual.")), name
    whole, found = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out/model", dtype=torch.float32, output_loading_info=True
    )
    assert not found["missing_keys"] and whole.config.model_type == kind.replace(".", "_").replace("-", "_")
    text = tiny.load_model(tmp_path / "out/model")
    torch.testing.assert_close(*(tiny.logprobs_of(model, range(5), range(5, 30)) for model in (whole, text)))

    run("rollout.py", *flags, "--model", tmp_path / "out/model", "--eval-prompts", 2, "--out", tmp_path / "samples")
    for one in lines(tmp_path / "samples/rollouts.jsonl"):
        gaps = tiny.logprobs_of(text, one["prompt_tokens"], one["response_tokens"]) - torch.tensor(one["logprobs"])
        assert gaps.abs().mean() < 2 * tolerance
    if engine == "vllm":
        [line] = re.findall("drawn: (.*)", run("tests/support/in_plain_vllm.py", tmp_path / "out/model"))
        tokens, logprobs = json.loads(line)
        assert (tiny.logprobs_of(text, range(5), tokens) - torch.tensor(logprobs)).abs().mean() < 2 * tolerance


def test_it_resumes_exactly_and_a_checkpoint_alone_gives_the_whole_model(models, tmp_path):
    folder = shutil.copytree(models / "qwen3.5", tmp_path / "model")
    flags = *task(models), "--model", folder, "--max-new-tokens", 8, "--lr", 0.01, "--max-staleness", 0
    jobs = {"straight": 2, "resumed": 1}
    run_many({name: ("train.py", *flags, "--steps", steps, "--out", tmp_path / name) for name, steps in jobs.items()})
    shutil.rmtree(folder)
    assert "resuming from step 1" in run("train.py", *flags, "--steps", 2, "--out", tmp_path / "resumed")
    export(tmp_path / "straight/checkpoints/step-000002", tmp_path / "exported", dtype="float32")
    first, *others = (
        load_file(tmp_path / name / "model.safetensors") for name in ("straight/model", "resumed/model", "exported")
    )
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@pytest.mark.vllm
def test_vllm_computes_a_groups_prompt_once_and_goes_on_after_a_hand_back(models, tmp_path):
    found = found_in(run("tests/support/on_hybrid_engine.py", models / "qwen3.5"))
    assert max(found["gaps"].values()) < 0.05 < 0.5 < found["to other weights"], found
    assert found["cached"] == [0, 96, 96, 96] and found["block"] == found["planned block"]


@pytest.mark.outside_data
@pytest.mark.parametrize(
    ("size", "kib", "block"), [("0.8B", 12, 544), ("9B", 32, 528), ("27B", 64, 784), ("35B-A3B", 20, 1056)]
)
def test_the_hubs_configs(size, kib, block):
    config = Config(model=str(ROOT.parent / f"shared/data/configs/Qwen3.5-{size}"), gpu="H200")
    model = read_architecture(config)
    assert count_parameters(model)[0] == sum(shape.numel() for shape in parameter_shapes(model).values())
    assert Shape.of(model).state_block(2, 2, 16) == block
    plan = make_plan(replace(config, engine_tp=1), model, named_hardware("H200", 8))
    assert plan.kv_bytes == kib * 1024 and plan.cached(0) == 7 * block
    assert size not in ("9B", "35B-A3B") or Shape.of(model) == Shape.of(architecture(f"Qwen/Qwen3.5-{size}"))


def test_what_it_cannot_take_is_never_planned():
    model, hardware = architecture(NINE), named_hardware("H100", 8)
    layouts = Planner(Config(gpu="H100"), model, hardware, True).layouts()
    assert {(layout["tp"], layout["cp"]) for layout in layouts} == {(1, 1), (1, 2), (1, 4), (1, 8)}
    for flags, cause in (dict(tp=2), "by --cp alone"), (dict(cp=3), "key heads"):
        with pytest.raises(UserError, match=cause):
            make_plan(Config(gpu="H100", **flags), model, hardware)
