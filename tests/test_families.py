"""Which models are taken and which refused, their sizes, and runs with each. test_parallel.py has their gradients."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import tiny
from launch import lines, run, run_many, task, to_the_end
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.families import attention_flops, count_parameters
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.planner import Planner, make_plan
from nanogrpo.planning.timing import step_time
from nanogrpo.policy import pretrained
from testbed.shapes import SHAPES, architecture


def read(folder, family, **changes):
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(folder)
    return pretrained.read_architecture(Config(model=str(folder), max_prompt_tokens=512, max_new_tokens=1024))


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma2", "gemma3", "mixtral", "mamba", "t5", "ernie4_5"])
def test_a_family_that_is_not_listed_is_refused_and_sent_to_the_comparison(tmp_path, family):
    with pytest.raises(UserError, match=f"architecture '{family}'.*add it to FAMILIES.* nanogrpo.runtime.compare"):
        read(tmp_path, family)


@pytest.mark.parametrize(
    ("changes", "cause"), [(dict(hidden_act="gelu"), "gelu"), (dict(is_causal=False), "bidirectional")]
)
def test_a_known_family_is_refused_for_an_option(tmp_path, changes, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, "llama", **changes)


def test_a_tekken_file_does_not_take_mistrals_chat_template_away(models, tmp_path):
    folder = shutil.copytree(models / "mistral", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "tekken.json").write_text("{}")
    assert pretrained.load_tokenizer(Config(model=str(folder))).chat_template == "{{ messages }}"


def test_the_comparison_checks_cp_and_tp_on_two_ranks(models):
    output = run("-m", "nanogrpo.runtime.compare", models / "gemma3", ranks=2)
    assert output.count("gemma3_text agrees with transformers") == 2


def test_the_comparison_takes_qwen3_5_as_the_hub_has_it(models):
    assert "qwen3_5_text agrees with transformers" in run("-m", "nanogrpo.runtime.compare", models / "qwen3.5")


@pytest.mark.parametrize(("kind", "found"), [("granite", "computed wrongly"), ("qwen3", "parameters at this size")])
def test_the_comparison_finds_a_quirk_that_is_left_out(models, kind, found):
    script = "from nanogrpo import families; from nanogrpo.runtime.compare import compare; families.QUIRKS.clear()"
    status, output = to_the_end("-c", f"{script}; compare({str(models / kind)!r})", timeout=300)
    assert status and found in output


@pytest.mark.parametrize("kind", tiny.FAMILY_KINDS)
def test_parameters_are_counted_as_transformers_builds_them(models, kind):
    architecture = pretrained.read_architecture(Config(model=str(models / kind), max_new_tokens=100))
    assert count_parameters(architecture)[0] == tiny.load_model(models / kind).num_parameters()


def test_attentions_flops_follow_the_pairs_that_a_window_leaves():
    config = tiny.make_model("gemma3", sliding_window=300).config
    causal = torch.ones(2000, 2000).tril()
    pairs = causal.sum() + 2 * (causal - causal.tril(-300)).sum()
    expected = 4 * pairs.item() * config.num_attention_heads * config.head_dim
    assert attention_flops(config, np.array([2000]))[0] == pytest.approx(expected, rel=0.002)


def test_a_window_holds_more_samples_and_shortens_the_step(tmp_path):
    config, hardware = Config(gpu="H100", max_new_tokens=16384), named_hardware("H100", 8)
    plain, windowed = (read(tmp_path, "mistral", sliding_window=window) for window in (None, 1024))
    plans = [make_plan(config, model, hardware) for model in (plain, windowed)]
    assert [plan.cached(16384) for plan in plans] == [16384, 1024 + 128]
    assert (
        step_time(config, windowed, hardware, plans[1]).seconds < step_time(config, plain, hardware, plans[0]).seconds
    )


def test_tp_is_never_planned_where_a_norm_spans_all_heads(tmp_path):
    model, hardware = read(tmp_path, "olmo3"), named_hardware("H100", 8)
    assert {layout["tp"] for layout in Planner(Config(gpu="H100"), model, hardware, True).layouts()} == {1}
    with pytest.raises(UserError, match="its norms span all heads"):
        make_plan(Config(gpu="H100", tp=2), model, hardware)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_run_with_each_family_stays_in_sync_and_transformers_loads_its_export(models, tmp_path, engine):
    flags = "--steps", 2, "--max-staleness", 0, "--lr", 0.01, "--prompts-per-step", 2, "--save-every", 0
    outputs = run_many(
        {
            kind: ("train.py", *task(models, kind, engine=engine), *flags, "--out", tmp_path / kind)
            for kind in tiny.FAMILY_KINDS
        }
    )
    for kind, output in outputs.items():
        metrics = lines(tmp_path / kind / "metrics.jsonl")
        assert len(metrics) == 2 and all(line["logprob_gap"] < 1e-4 for line in metrics), output
        assert all(line["response_length"] > 2 * tiny.WINDOW for line in metrics)
        before, after = (tiny.load_model(folder) for folder in (models / kind, tmp_path / kind / "model"))
        assert 0.001 < max((old - new).abs().max() for old, new in zip(before.parameters(), after.parameters())) < 0.03


@pytest.mark.parametrize(
    "name, changes",
    [
        *((name, {}) for name in SHAPES),
        ("Qwen/Qwen3-30B-A3B", dict(mlp_only_layers=[1, 2], decoder_sparse_step=2)),
        ("Qwen/Qwen3-0.6B", dict(attention_bias=True)),
    ],
)
def test_all_and_active_parameters_are_counted_at_real_sizes(name, changes):
    config = architecture(name, **changes)
    with torch.device("meta"):
        sizes = {key: p.numel() for key, p in transformers.AutoModelForCausalLM.from_config(config).named_parameters()}
    experts = 256 if "Qwen3.5" in name else 128
    idle = sum(size * (experts - 8) // experts for key, size in sizes.items() if ".experts." in key)
    assert count_parameters(config) == (sum(sizes.values()), sum(sizes.values()) - idle)
