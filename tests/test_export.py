"""What a run exports works in the programs that the manual names."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from launch import run, run_many
from nanogrpo.config import Config
from nanogrpo.export import export
from nanogrpo.output.outdir import default_out
from nanogrpo.tiny import TEMPLATE
from testbed.replays import save_rollouts

KINDS = ["llama-tied", "qwen2", "qwen3", "moe", *tiny.FAMILY_KINDS, "qwen3.5", "qwen3.5-moe"]


def replay(folder, model):
    return "train.py", *save_rollouts(folder, 256, 5, [9, 20], steps=2), "--model", model, "--lr", 0.03


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    run_many({kind: (*replay(folder, models / kind), "--lora-rank", 8, "--out", folder / kind) for kind in KINDS})
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_in_transformers_the_adapter_gives_the_models_logprobs(models, trained, kind):
    from peft import PeftModel

    def logprobs(model):
        return tiny.logprobs_of(model, range(5), range(5, 40))

    merged = logprobs(tiny.load_model(trained / kind / "model"))
    bases = [tiny.load_model(models / kind)]
    if "3.5" in kind:
        bases.append(transformers.AutoModelForImageTextToText.from_pretrained(models / kind, dtype=torch.float32))
    for base in bases:
        assert (logprobs(base) - merged).abs().mean() > 0.2
        assert (logprobs(PeftModel.from_pretrained(base, trained / kind / "adapter")) - merged).abs().max() < 1e-3


@pytest.mark.vllm
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "moe" not in kind])  # its mixtures' LoRA needs a GPU
def test_in_vllm_the_adapter_gives_the_models_logprobs(models, trained, kind):
    output = run("tests/support/in_plain_vllm.py", models / kind, trained / kind / "adapter")
    tokens, served = json.loads(re.findall("drawn: (.*)", output)[0])
    gaps = [
        (tiny.logprobs_of(tiny.load_model(folder), range(5), tokens) - torch.tensor(served)).abs().mean()
        for folder in (trained / kind / "model", models / kind)
    ]
    assert gaps[0] < 0.1 and gaps[0] < gaps[1] / 4, gaps


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 4)], ids=["all weights", "lora"])
def test_end_tokens_the_template_and_fp32_vectors_are_kept(models, tmp_path, lora):
    base = shutil.copytree(models / "qwen3.5", tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    exact = [name for name in weights if name.endswith("A_log")]
    save_file(
        {name: one if name in exact else one.bfloat16() for name, one in weights.items()}, base / "model.safetensors"
    )
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    flags = *replay(tmp_path, base), *lora, "--dtype", "bfloat16", "--chat-template", tmp_path / "own.jinja"
    run_many({"run": (*flags, "--out", tmp_path / "out")})
    export(tmp_path / "out/checkpoints/step-000002", tmp_path / "exported")
    for folder in tmp_path / "out/model", tmp_path / "exported", *[tmp_path / "out/adapter"] * bool(lora):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, tiny.OTHER_EOS]
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("out/model", "exported"))
    for name in exact:
        assert torch.equal(first[name], second[name]) and not torch.equal(first[name], first[name].bfloat16().float())
        assert torch.equal(first[name], weights[name]) == bool(lora)


def test_a_second_stage_is_named_after_the_first_and_its_adapter_outlives_that_models_replacement(models, tmp_path):
    first = *replay(tmp_path, models / "qwen3"), "--out", tmp_path / "first"
    second = *replay(tmp_path, tmp_path / "first/model"), "--lora-rank", 4, "--out", tmp_path / "second"
    run_many({"first": (*first, "--steps", 1), "second": second, "extended": (*first, "--steps", 2)})
    named = Path(json.loads((tmp_path / "second/adapter/adapter_config.json").read_text())["base_model_name_or_path"])
    assert (named / "model.safetensors").samefile(tmp_path / "first/model.old-1/model.safetensors")
    for stage in "runs/cold-start/model", "runs/cold-start/checkpoints/step-000020":
        assert re.fullmatch(r"runs/cold-start-\w{8}", default_out(Config(model=stage)))
