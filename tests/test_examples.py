"""examples/minimal_grpo.py, --recipe tiny, and the edits that go beyond the loss."""

import re
import shutil
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from launch import REWARDS, ROOT, lines, run, task
from nanogrpo.tiny import save_search_model
from testbed.rows import save_rows


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    return save_search_model(tmp_path_factory.mktemp("searcher"))


@pytest.mark.parametrize(
    "flags",
    [("--engine", "transformers", "--cp", 2), pytest.param(("--engine", "vllm", "--tp", 2), marks=pytest.mark.vllm)],
    ids=["transformers, cp 2", "vllm, tp 2"],
)
def test_the_minimal_example_learns_on_two_ranks(searcher, flags):
    output = run("examples/minimal_grpo.py", "--model", searcher, "--steps", 36, *flags, ranks=2)
    rewards, gaps = zip(*(map(float, found) for found in re.findall(r"reward (\S+)  log-prob gap (\S+)", output)))
    assert len(rewards) == 36 and fmean(rewards[-6:]) > fmean(rewards[:4]) + 0.15 and max(gaps) < 1e-4, output


def test_the_tiny_recipe_learns(searcher, tmp_path):
    run("train.py", "--recipe", "tiny", "--model", searcher, "--out", tmp_path)
    first, *_, last = lines(tmp_path / "metrics.jsonl")
    assert last["eval_reward"] > first["eval_reward"] + 0.2


def test_a_fork_with_muon_and_a_schedule_resumes_exactly_and_its_loss_sees_the_step_and_the_columns(models, tmp_path):
    fork = tmp_path / "fork"
    shutil.copytree(ROOT / "nanogrpo", fork / "nanogrpo")
    script, _ = (shutil.copy(ROOT / name, fork) for name in ("train.py", "rollout.py"))
    seen = "def token_advantages(tokens, config):\n    tokens.metrics['seen'] = tokens.columns['level'] * tokens.step\n"
    edits = {"trainer.py": (ROOT / "examples/muon.py").read_text(), "loss.py": seen + "    return tokens.advantages\n"}
    edits["loss.py"] += (ROOT / "examples/loss_edits/kl_schedule.py").read_text()
    for name, edit in edits.items():
        with (fork / "nanogrpo" / name).open("a") as file:
            file.write(edit)
    data = save_rows(tmp_path / "rows.jsonl", ({"prompt": f"Q{n}", "level": 3} for n in range(20)))
    flags = *task(models), "--data", data, "--kl-coef", 0.1, "--lr", 1e-3, "--max-staleness", 0, "--max-new-tokens", 8
    run(script, *flags, "--steps", 2, "--save-every", 1, "--out", tmp_path / "whole", ranks=2)
    resumed = shutil.copytree(
        tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("model", "step-*2")
    )
    assert "resuming from step 1" in run(script, *flags, "--steps", 2, "--out", resumed, ranks=2)
    assert [line["loss/seen"] for line in lines(resumed / "metrics.jsonl")] == [3, 6]
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    stored = load_file(next(resumed.glob("checkpoints/step-000001/shard-00001*")))
    assert any(name.startswith("adam.momentum_buffer.") for name in stored)


@pytest.mark.quick
def test_rollout_samples_and_scores(models, tmp_path):
    flags = *task(models), "--reward", f"{REWARDS}:constant", "--eval-prompts", 3, "--out", tmp_path
    assert "3 prompts x 4 samples: prompts: mean reward 0.700" in run("rollout.py", *flags)
    assert len(lines(tmp_path / "rollouts.jsonl")) == 12
