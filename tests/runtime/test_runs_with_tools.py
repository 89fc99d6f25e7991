"""Whole runs with tools, stop strings, a prefill and a template."""

import json
import os
import signal
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
import tools_for_tests
from launch import Job, lines, run, run_many, task
from nanogrpo.tiny import TEMPLATE
from testbed.tool_task import make_task


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    return folder, make_task(folder, calling_share=0.3)


def test_it_learns_to_call_a_tool_and_a_replay_learns_the_same(taught, tmp_path):
    folder, flags = taught
    learning = "--lr", 3e-4, "--adam-eps", 1e-4, "--steps", 8
    live = *flags, *learning, "--eval-data", folder / "test.jsonl", "--prompts-per-step", 8, "--max-staleness", 0
    live += "--eval-temperature", 1
    replay = "--model", folder, "--replay", tmp_path / "live/rollouts.jsonl", "--max-new-tokens", 64, *learning
    outputs = run_many(
        {
            "live": ("train.py", *live, "--engine", "transformers", "--save-rollouts", "--out", tmp_path / "live"),
            "replay": ("train.py", *replay, "--out", tmp_path / "replay"),
            "sampled": (
                "rollout.py",
                *flags,
                "--engine",
                "transformers",
                "--eval-prompts",
                8,
                "--out",
                tmp_path / "sampled",
            ),
        }
    )
    metrics = lines(tmp_path / "live/metrics.jsonl")
    assert metrics[-1]["eval_reward"] > metrics[0]["eval_reward"] + 0.2, outputs["live"]
    assert metrics[-1]["tool_calls"] > metrics[1]["tool_calls"] and "tool calls" in outputs["sampled"]
    assert max(line["logprob_gap"] for line in metrics[1:]) < 1e-4
    first = [sample for sample in lines(tmp_path / "live/rollouts.jsonl") if sample["step"] == 1]
    assert metrics[1]["response_tokens"] == sum(sum(one.get("loss_mask", [1] * len(one["logprobs"]))) for one in first)
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("live", "replay")]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)


@pytest.mark.vllm
def test_through_vllm_with_a_lender(taught, tmp_path):
    folder, flags = taught
    flags = *flags, "--engine", "vllm", "--rollout-gpus", 1, "--prompts-per-step", 4, "--lr", 1e-4, "--save-rollouts"
    run("train.py", *flags, "--max-staleness", 0, "--steps", 3, "--out", tmp_path, ranks=2)
    assert max(line["logprob_gap"] for line in lines(tmp_path / "metrics.jsonl")) < 1e-4
    model = tiny.load_model(folder)
    with_turns = [one for one in lines(tmp_path / "rollouts.jsonl") if one["step"] == 1 and "loss_mask" in one]
    for one in with_turns:
        gaps = tiny.logprobs_of(model, one["prompt_tokens"], one["response_tokens"]) - torch.tensor(one["logprobs"])
        assert (gaps * torch.tensor(one["loss_mask"])).abs().max() < 1e-3
    assert with_turns


def test_killed_during_calls_it_leaves_nothing_and_trains_on_each_prompt_once(taught, tmp_path):
    marks, out = tmp_path / "marks", tmp_path / "out"
    rows = ({"prompt": f"{n}?", "answer": str(n % 10), "marks": str(marks)} for n in range(100, 180))
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = (
        *taught[1], "--data", tmp_path / "data.jsonl", "--tools", f"{tools_for_tests.__file__}:look", "--epochs", 1,
        "--keep-flat-groups", "--prompts-per-step", 4, "--group-size", 4, "--max-staleness", 2, "--save-every", 1,
        "--engine", "transformers", "--save-rollouts", "--out", out,
    )  # fmt: skip
    with Job("train.py", *flags, "--rollout-gpus", 1, ranks=2) as job:
        job.until(lambda: any(out.glob("checkpoints/step-??????")))
        marks.touch()
        job.until(marks.read_text)
        os.kill(job.coordinator().pid, signal.SIGKILL)
        assert job.wait(60) != 0
    marks.unlink()
    assert "resuming" in run("train.py", *flags, "--rollout-gpus", 1, ranks=2)
    assert Counter(one["prompt_id"] for one in lines(out / "rollouts.jsonl")) == {f"data:{n}": 4 for n in range(80)}
    assert max(line["max_staleness"] for line in lines(out / "metrics.jsonl")) <= 2


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_stop_strings_a_prefill_and_a_template_of_ones_own(models, tmp_path, engine):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("<|im_start|>", "#") + "\r\n", encoding="utf-8-sig")
    stops = list("0123456789")
    flags = "--stop", *stops, "--prefill", "So:", "--chat-template", tmp_path / "own.jinja", "--max-staleness", 0
    run("train.py", *task(models, engine=engine), *flags, "--steps", 2, "--save-rollouts", "--out", tmp_path / "out")
    samples = lines(tmp_path / "out/rollouts.jsonl")
    stopped = [one for one in samples if one["response"][-1:] in stops]
    assert len(stopped) > 10 and all(one["finished"] for one in stopped)
    assert not any(stop in one["response"][:-1] for one in samples for stop in stops)
    assert all(one["prompt"].startswith("#uquestion") and one["prompt"].endswith("#aSo:") for one in samples)
    assert max(line["logprob_gap"] for line in lines(tmp_path / "out/metrics.jsonl")) < 1e-4
    assert "#" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model").chat_template
    assert json.loads((tmp_path / "out/model/generation_config.json").read_text())["eos_token_id"] == [256, 257]
