"""LoRA as a user meets it. test_parallel.py compares its gradients with peft's."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import tiny
from launch import ROOT, lines, run, run_many, task
from nanogrpo.config import Config, parse
from nanogrpo.errors import UserError
from nanogrpo.export import export
from nanogrpo.planning.explain import summarize
from nanogrpo.planning.hardware import GIB, named_hardware
from nanogrpo.planning.memory import Memory, total
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy import lora
from testbed.shapes import architecture
from testbed.trace import trace

FORMAT_1 = ROOT / "tests/fixtures/format-1"
FORMAT_2 = ROOT / "tests/fixtures/format-2"


def test_the_learning_rate_is_ten_times_the_default_unless_it_is_given():
    def rate(flags):
        return parse(args=flags.split()).peak_lr

    assert [rate(""), rate("--lora-rank 8"), rate("--lora-rank 8 --lr 1e-6")] == [1e-6, 1e-5, 1e-6]
    assert [rate("--recipe demo"), rate("--recipe demo --lora-rank 8"), rate("--recipe qwen3-8b-lora")] == [
        1e-5,
        1e-4,
        1e-5,
    ]
    assert replace(replace(Config(), lora_rank=8), seed=1).peak_lr == 1e-5
    assert (
        replace(Config(lora_rank=8), lora_rank=None).peak_lr == replace(Config(), lora_rank=8, lr=1e-6).peak_lr == 1e-6
    )


@pytest.mark.parametrize(
    ("name", "tokens", "gpu"), [("Qwen/Qwen3-8B", 16384, "H100"), ("Qwen/Qwen3-1.7B", 8192, "RTX 4090")]
)
def test_it_fits_one_gpu_with_no_offload_as_a_trace_confirms(name, tokens, gpu):
    config = Config(model=name, max_new_tokens=tokens, gpu=gpu, lora_rank=32, kl_coef=0.01)
    model, hardware = architecture(name), named_hardware(gpu, 1)
    plan = make_plan(config, model, hardware)
    assert not plan.offload and "learning rate 1e-05" in summarize(config, model, hardware, plan)
    estimate = total(Memory(config, model, hardware).trainer(plan))
    assert estimate == pytest.approx(trace(config, model, hardware, plan), rel=0.1)


def test_a_job_that_does_not_fit_is_offered_lora():
    hardware = replace(named_hardware("H100", 1), host_bytes=128 * GIB)
    with pytest.raises(UserError, match="It fits with --lora-rank 32"):
        make_plan(Config(gpu="H100"), architecture("Qwen/Qwen3-8B"), hardware)


@pytest.mark.vllm
def test_vllm_and_a_lender_get_the_weights_that_the_trainer_computes_with(models, tmp_path):
    flags = "--lora-rank", 8, "--lr", 0.01, "--kl-coef", 0.1, "--max-staleness", 0, "--steps", 3, "--rollout-gpus", 1
    output = run("train.py", *task(models, engine="vllm"), *flags, "--out", tmp_path, ranks=2)
    metrics = lines(tmp_path / "metrics.jsonl")
    assert max(line["logprob_gap"] for line in metrics) < 1e-4 and "LoRA: rank 8, alpha 32" in output
    assert metrics[0]["kl"] < 1e-9 and metrics[-1]["kl"] > 1e-3


def test_a_stored_checkpoint_resumes_on_another_layout_and_exports(tmp_path):
    replay = "train.py", "--model", FORMAT_1 / "base", "--replay", FORMAT_1 / "rollouts.jsonl"
    flags = *replay, "--max-prompt-tokens", 16, "--max-new-tokens", 32, "--lr", 0.01, "--adam-eps", 0.01
    out = shutil.copytree(FORMAT_2, tmp_path / "resumed")
    checkpoint = out / "checkpoints/step-000003"
    outputs = run_many(
        {
            "other rank": (*flags, "--lora-rank", 4, "--out", out),
            "no rank": (*flags, "--out", out),
            "resumed": (*flags, "--lora-rank", 2, "--out", out),
            "unbroken": (*flags, "--lora-rank", 2, "--out", tmp_path / "unbroken"),
            "half": (*flags, "--lora-rank", 2, "--steps", 2, "--out", tmp_path / "halves"),
            "other half": (*flags, "--lora-rank", 2, "--out", tmp_path / "halves"),
            "as a model": (*flags, "--model", checkpoint, "--out", tmp_path / "unused"),
        }
    )
    assert "another --lora-rank" in outputs["other rank"] and "another --lora-rank" in outputs["no rank"]
    assert "resuming from step 2" in outputs["resumed"] and "nanogrpo.export" in outputs["as a model"]
    assert json.loads((checkpoint / "checkpoint.json").read_text())["format_version"] == 2

    export(checkpoint, tmp_path / "exported/model", "float32")
    export(checkpoint, tmp_path / "exported/adapter", "float32", adapter=True)
    for file in "model/model.safetensors", "adapter/adapter_model.safetensors":
        resumed, unbroken, halves, exported = (
            load_file(tmp_path / name / file) for name in ("resumed", "unbroken", "halves", "exported")
        )
        torch.testing.assert_close(resumed, unbroken, atol=1e-6, rtol=0)
        torch.testing.assert_close(halves, unbroken, atol=0, rtol=0)
        torch.testing.assert_close(exported, resumed, atol=0, rtol=0)
    other = tiny.save_model(tiny.make_model("qwen3"), tmp_path / "other")
    with pytest.raises(UserError, match="not the model that these adapters were trained on"):
        export(checkpoint, tmp_path / "wrong", model=str(other))


@pytest.mark.parametrize("size", [1e-7, 1e-5, 1e-3])
def test_a_merge_in_bfloat16_keeps_an_update_far_below_its_rounding(size):
    random = torch.Generator().manual_seed(0)
    weight, a, b = (torch.randn(shape, generator=random) for shape in ((1024, 1536), (8, 1536), (1024, 8)))
    weight, a, b = (0.02 * weight).bfloat16(), a.bfloat16(), (size * b).bfloat16()
    update = 0.5 * b.double() @ a.double()
    merged = lora.merge(weight, a, b, 0.5)
    assert ((merged.double() - weight.double()) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.1)
    assert torch.equal(lora.merge(weight, a, 0 * b, 0.5), weight)
    assert torch.equal(lora.merge(weight[512:, 256:], a[:, 256:], b[512:], 0.5, offset=768), merged[512:, 256:])
