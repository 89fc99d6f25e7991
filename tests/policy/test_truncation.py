"""The trainer learns from the policy that sampled. test_parallel.py has the gradients at every layout."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import compare
import tiny
from launch import lines, run, run_many, task
from nanogrpo.errors import UserError
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.policy import truncation
from testbed.rows import save_rows


def test_the_truncated_head_in_several_chunks_of_the_vocabulary(monkeypatch, device):
    monkeypatch.setattr(truncation, "HEAD_CHUNK_TOKENS", 8)
    monkeypatch.setattr(truncation, "FUSED_HEAD_CHUNK_TOKENS", 8)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (30, 500))
    targets, kept = torch.rand(30, 500, device=device).argsort()[:, :9].split([1, 8], dim=1)
    kept = kept.masked_fill(torch.rand(30, 8, device=device) < 0.4, -1)
    kept[::2, :1] = targets[::2]
    allowed = torch.zeros(30, 501, dtype=torch.bool, device=device).scatter_(
        1, torch.cat([targets, kept], 1) % 501, True
    )
    theirs = torch.distributions.Categorical(logits=(hidden @ weight.T / 0.7).masked_fill(~allowed[:, :500], -1e9))
    expected = theirs.log_prob(targets[:, 0]), theirs.entropy()
    got = truncation.truncated_head(hidden, weight, targets[:, 0], 0.7, kept.int())
    upstream = torch.randn(2, 30, device=device).unbind()
    gradients = (torch.autograd.grad(outputs, (hidden, weight), upstream) for outputs in (got, expected))
    torch.testing.assert_close((got, next(gradients)), (expected, next(gradients)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_with_top_p_and_top_k_there_is_no_gap_and_a_replay_learns_the_same(models, tmp_path, engine):
    learning = "--lr", 1e-3, "--adam-eps", 1e-4, "--steps", 2, "--temperature", 0.8, "--max-new-tokens", 40
    flags = *task(models, "moe", engine=engine), *learning, "--top-p", 0.9, "--max-staleness", 0, "--save-rollouts"
    replay = "--model", models / "moe", "--replay", tmp_path / "live/rollouts.jsonl", *learning
    evaluation = "--eval-data", models / "prompts.jsonl", "--eval-prompts", 2, "--allow", "evaluation-overlap"
    jobs = {"live": (*flags, "--top-k", 50, *evaluation), "replay": replay, "alone": (*flags, "--steps", 1)}
    outputs = run_many({name: ("train.py", *own, "--out", tmp_path / name) for name, own in jobs.items()})
    for name, output in outputs.items():
        steps = [line for line in lines(tmp_path / name / "metrics.jsonl") if line["step"]]
        assert steps and max(line["logprob_gap"] for line in steps) < 1e-4 and "warning" not in output, output
        assert engine == "vllm" or max(line["route_mismatch_share"] for line in steps) < 0.01
    assert "sampling with --top-k 128" in outputs["alone"]
    weights = [load_file(tmp_path / name / "model/model.safetensors") for name in ("live", "replay")]
    torch.testing.assert_close(*weights, atol=1e-6, rtol=0)

    first = lines(tmp_path / "live/rollouts.jsonl")[0]
    rows = tiny.distributions(tiny.load_model(models / "moe"), first["prompt_tokens"], first["response_tokens"], 0.8)
    for row, kept in zip(rows.detach(), first["per_token"]["kept tokens"], strict=True):
        logprobs, ids = row.topk(50)
        count = int((logprobs.softmax(0).cumsum(0) < 0.9).sum()) + 1
        assert kept == ids[:count].tolist() + [-1] * (50 - count)
    assert not any("per_token" in sample for sample in lines(tmp_path / "live/eval_rollouts.jsonl"))


def test_a_run_that_uses_neither_carries_no_arrays(models, tmp_path):
    run("train.py", *task(models, "moe"), "--no-router-replay", "--steps", 1, "--save-rollouts", "--out", tmp_path)
    assert not any("per_token" in sample for sample in lines(tmp_path / "rollouts.jsonl"))
    assert "route_mismatch_share" not in lines(tmp_path / "metrics.jsonl")[0]


def test_given_routes_are_counted_where_they_differ_and_can_be_ignored(models, world):
    ranks = compare.ranks_for(tiny.make_plan(), torch.device("cpu"))
    model = tiny.load_model(models / "moe")
    batch = tiny.with_engines_arrays(tiny.make_batch(), model.config)
    trainer = compare.trainer_for(models / "moe", tiny.make_plan(), ranks)
    assert compare.step(trainer, batch)["route_mismatch_share"] == pytest.approx(27 / 28, abs=0.04)  # 28 pairs of 8
    trainer = compare.trainer_for(models / "moe", tiny.make_plan(), ranks, router_replay=False)
    assert max(compare.against_reference(trainer, batch)[0].values()) < 1e-5


@pytest.mark.vllm
def test_on_the_v2_runner_replay_halves_the_gap_through_hand_backs_at_engine_tp_2(models, tmp_path):
    """The replay of the same samples without their routes gives the gap to compare with."""
    model = tiny.make_model("moe", num_hidden_layers=4, num_experts=64)
    folder = tiny.save_model(model.bfloat16(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(200, 216))}))  # lengths vary
    data = save_rows(tmp_path / "data.jsonl", ({"prompt": str(number)} for number in range(50)))
    both = "--model", folder, "--dtype", "bfloat16", "--lr", 0, "--max-new-tokens", 24
    flags = *task(models, engine="vllm"), *both, "--data", data, "--prompts-per-step", 3, "--steps", 2
    flags += (
        "--engine-args",
        '{"max_num_seqs": 16}',
        "--engine-tp",
        2,
        "--rollout-gpus",
        0,
        "--ep",
        2,
        "--save-rollouts",
    )
    run("tests/support/on_v2_runner.py", "train.py", *flags, "--out", tmp_path / "on", ranks=2)
    run("train.py", *both, "--replay", tmp_path / "on/rollouts.jsonl", "--no-router-replay", "--out", tmp_path / "off")
    on, off = (lines(tmp_path / name / "metrics.jsonl") for name in ("on", "off"))
    gaps = [np.mean([line["logprob_gap"] for line in metrics]) for metrics in (on, off)]
    print(f"gap with and without router replay: {gaps}; mismatches {[line['route_mismatch_share'] for line in on]}")
    assert gaps[0] <= gaps[1] / 2 and sum(line["recomputed_tokens"] for line in on) > 0


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([{"kept tokens": [[5, 320]]}], "ids from -1 to 319"),
        ([{"expert routes": [[[0, 8], [1, 2]]]}], "2 of 8 experts for each of 2 layers"),
        ([{"expert routes": [[[0, 1]]]}], "2 of 8 experts for each of 2 layers"),
        ([{"kept tokens": [[5]]}, {}], "line 2.*differs in shape"),
        ([{}, {"kept tokens": [[5]]}], "line 2.*differs in shape"),
    ],
)
def test_a_replay_refuses_arrays_that_are_not_this_models(models, tmp_path, arrays, cause):
    sample = dict(step=1, prompt_id=0, prompt_tokens=[1], response_tokens=[5], logprobs=[-1], reward=0)
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(sample | {"per_token": one}) + "\n" for one in arrays))
    with pytest.raises(UserError, match=cause):
        RolloutFile(str(tmp_path / "r.jsonl"), tiny.load_model(models / "moe").config, 50)
