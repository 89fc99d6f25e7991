"""Whole jobs, started as a user starts them."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from launch import lines, refused, run, task

gpu, vllm = pytest.mark.gpu, pytest.mark.vllm
ON_POLICY = ("--max-staleness", 0, "--lr", 0.01, "--steps", 3, "--temperature", 0.7, "--dtype", "float32")


@pytest.fixture(scope="module")
def async_run(models, tmp_path_factory):
    out, held_out = tmp_path_factory.mktemp("async"), tmp_path_factory.mktemp("data") / "held-out.jsonl"
    held_out.write_text("".join(f'{{"prompt": "another {number}"}}\n' for number in range(5)))
    output = run(
        "train.py", *task(models, engine="vllm"), "--out", out, "--steps", 8, "--rollout-gpus", 1, "--max-staleness", 2,
        "--max-new-tokens", 150, "--lr", 1e-4, "--save-rollouts", "--save-every", 2, "--keep-checkpoints", 3,
        "--eval-data", f"{held_out},name=a", f"{held_out},name=b", "--eval-every", 5,
        "--eval-prompts", 3, "--eval-samples", 4, "--eval-temperature", 1, "--eval-max-new-tokens", 9,
        "--pass-reward", 0.5, "--wandb", "test", "--profile-step", 2, ranks=3,
        env={"WANDB_MODE": "offline", "VLLM_LOGGING_LEVEL": "ERROR"},
    )  # fmt: skip
    return out, output


@vllm
def test_generation_overlaps_training_and_nothing_is_too_stale(async_run):
    out, _ = async_run
    metrics, rollouts = lines(out / "metrics.jsonl"), lines(out / "rollouts.jsonl")
    assert [line["step"] for line in metrics] == list(range(9))
    assert [line["step"] for line in metrics if "eval_reward" in line] == [0, 5, 8]
    assert 0 < max(line["max_staleness"] for line in metrics[1:]) <= 2
    assert sum(line["overlap_seconds"] for line in metrics[1:]) > 0
    for line in metrics[1:]:
        mine = [sample for sample in rollouts if sample["step"] == line["step"]]
        assert list(Counter(sample["prompt_id"] for sample in mine).values()) == [4] * 4
        assert line["reward"] == pytest.approx(np.mean([sample["reward"] for sample in mine]))
        assert line["response_tokens"] == sum(len(sample["response_tokens"]) for sample in mine)
        assert line["max_staleness"] == line["step"] - 1 - min(sample["version"] for sample in mine)
        assert 0 <= line["idle_share"] < 1 and line["grad_norm"] > 0 and line["peak_memory_gib"] > 0
    assert len({sample["prompt_id"] for sample in rollouts}) == 32
    for sample in rollouts:
        assert sample["finished"] == (sample["response_tokens"][-1] in (tiny.EOS, tiny.OTHER_EOS))
        assert sample["finished"] or len(sample["response_tokens"]) == 150
    assert metrics[0]["eval_reward"] == pytest.approx((metrics[0]["eval/a/reward"] + metrics[0]["eval/b/reward"]) / 2)
    assert 0 < metrics[0]["eval/a/pass@1"] < metrics[0]["eval/a/pass@4"] and metrics[0]["eval/b/response_length"] <= 9


@vllm
def test_the_run_leaves_its_files_and_speaks_with_one_voice(async_run):
    out, output = async_run
    assert len(output.splitlines()) < 30 and output.count("step 3/8") == 1 and "of the time" in output, output
    config = json.loads((out / "config.json").read_text())
    assert config["group_size"] == 4 and config["versions"]["torch"] == torch.__version__
    assert [config["plan"][name] for name in ("rollout_gpus", "engine_tp", "tp", "cp", "ep")] == [1] * 5
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == [
        "step-000004",
        "step-000006",
        "step-000008",
    ]
    assert imread(out / "report.png").std() > 0.05 and list(out.glob("wandb/offline-run-*/*.wandb"))
    assert json.loads((out / "profile-rank1.json").read_text())["traceEvents"]

    spans = [event for event in json.loads((out / "timeline.json").read_text()) if event["ph"] == "X"]
    for rank in range(3):
        mine = [span for span in spans if span["tid"] == rank]
        assert all(one["ts"] + one["dur"] == next["ts"] for one, next in zip(mine, mine[1:]))
        names = {span["name"] for span in mine}
        assert {"generating", "syncing"} <= names and ({"training", "waking", "saving"} <= names) == (rank < 2)

    board = EventAccumulator(str(out / "tensorboard")).Reload()
    rewards = [line["reward"] for line in lines(out / "metrics.jsonl")[1:]]
    assert [event.value for event in board.Scalars("reward")] == pytest.approx(rewards)
    text = board.Tensors("samples/0/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "question" in text and all(line.startswith("    ") for line in text.splitlines())


@vllm
def test_a_replay_in_one_process_reproduces_the_run_and_a_checkpoint_exports_its_model(async_run, models, tmp_path):
    out, _ = async_run
    replay = ("--replay", out / "rollouts.jsonl", "--lr", 1e-4, "--save-every", 0)
    run("train.py", "--model", models / "qwen3-tied", *replay, "--max-new-tokens", 150, "--out", tmp_path / "replay")
    for again, first in zip(lines(tmp_path / "replay/metrics.jsonl"), lines(out / "metrics.jsonl")[1:], strict=True):
        for name in "step", "reward", "response_tokens", "loss", "grad_norm", "logprob_gap":
            assert again[name] == pytest.approx(first[name], abs=1e-4)
    run("-m", "nanogrpo.export", out / "checkpoints/step-000008", tmp_path / "model", "--dtype", "float32")
    exported, final = (load_file(folder / "model/model.safetensors") for folder in (tmp_path, out))
    assert "lm_head.weight" not in final and exported.keys() == final.keys()
    assert all(torch.equal(exported[name], final[name]) for name in final)


LAYOUTS = {
    "tp 2 x cp 2, engine tp 2": ("qwen3-tied", 4, "--tp 2 --cp 2 --engine-tp 2"),
    "experts, ep 2, engine tp 2, rollout ranks": ("moe", 4, "--ep 2 --engine-tp 2 --rollout-gpus 2 --offload"),
}
ON_GPUS = {"one GPU": ("qwen3-tied", 1, ""), "a rollout rank": ("qwen2", 2, "--rollout-gpus 1"), **LAYOUTS}


@vllm
@pytest.mark.parametrize(
    ("kind", "ranks", "flags", "on_gpu"),
    [pytest.param(*case, False, id=name) for name, case in LAYOUTS.items()]
    + [pytest.param(*case, True, id=f"{name}, cuda", marks=gpu(count=case[1])) for name, case in ON_GPUS.items()],
)
def test_vllm_stays_in_sync_under_large_steps_and_loads_the_export(models, tmp_path, kind, ranks, flags, on_gpu):
    options = dict(gpu=True, env={"TRITON_F32_DEFAULT": "ieee"}) if on_gpu else {}
    run(
        "train.py",
        *task(models, kind, engine="vllm"),
        *ON_POLICY,
        *flags.split(),
        "--out",
        tmp_path,
        ranks=ranks,
        **options,
    )
    metrics = lines(tmp_path / "metrics.jsonl")
    assert len(metrics) == 3 and all(line["logprob_gap"] < 1e-3 and line["max_staleness"] == 0 for line in metrics)
    assert kind != "moe" or metrics[0]["expert_load_max"] > 1

    sampling = ("--model", tmp_path / "model", "--group-size", 3, "--dtype", "float32", "--out", tmp_path / "samples")
    engine_args = ("--engine-args", '{"max_num_seqs": 8}')
    output = run("rollout.py", *task(models, engine="vllm"), *sampling, *engine_args, "--pass-reward", 0.5, **options)
    samples, model, base = (
        lines(tmp_path / "samples/rollouts.jsonl"),
        tiny.load_model(tmp_path / "model"),
        tiny.load_model(models / kind),
    )
    assert list(Counter(sample["prompt_id"] for sample in samples).values()) == [3] * 42
    passed = {sample["prompt_id"] for sample in samples if sample["reward"] >= 0.5}
    assert (
        f"mean reward {np.mean([s['reward'] for s in samples]):.3f}" in output
        and f"pass@3 {len(passed) / 42:.3f}" in output
    )

    def gap(model):
        pairs = (
            (tiny.logprobs_of(model, s["prompt_tokens"], s["response_tokens"]), s["logprobs"]) for s in samples[:8]
        )
        return max((theirs - torch.tensor(ours)).abs().max() for theirs, ours in pairs)

    assert gap(model) < 1e-3 and gap(base) > 0.5


@pytest.mark.parametrize(
    ("engine", "where"),
    [
        ("transformers", "cpu"),
        pytest.param("transformers", "cuda", marks=gpu),
        pytest.param("vllm", "cuda", marks=[vllm, gpu]),
    ],
)
def test_the_whole_loop_in_bfloat16_without_torchrun(models, tmp_path, engine, where):
    flags = (
        "--steps",
        5,
        "--lr",
        1e-3,
        "--max-staleness",
        0,
        "--dtype",
        "bfloat16",
        "--kl-coef",
        0.1,
        "--minibatches",
        2,
    )
    run("train.py", *task(models, engine=engine), *flags, "--out", tmp_path, gpu=where == "cuda")
    metrics = lines(tmp_path / "metrics.jsonl")
    assert (
        len(metrics) == 5
        and all(line["logprob_gap"] < 0.05 for line in metrics)
        and metrics[-1]["kl"] > metrics[0]["kl"]
    )
    assert {tensor.dtype for tensor in load_file(tmp_path / "model/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((tmp_path / "model/config.json").read_text())["dtype"] == "bfloat16"


@vllm
def test_a_broken_sync_stops_the_run_at_its_first_step(models, tmp_path):
    error = refused("tests/support/with_fault.py", "sync", *task(models, engine="vllm"), *ON_POLICY, "--out", tmp_path)
    assert "the engine on rank 0" in error and "weight sync" in error and not (tmp_path / "model").exists()


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=vllm)])
@pytest.mark.parametrize(("fault", "rank", "steps"), [("wake", 1, 0), ("wake", 2, 0), ("wake after a step", 1, 1)])
def test_one_broken_engine_of_three_stops_the_run_by_name(models, tmp_path, engine, fault, rank, steps):
    """Before the first step every group is flat, so no batch would ever fill."""
    flags = *task(models, reward="varied" if steps else "zero", engine=engine), "--rollout-gpus", 1, "--out", tmp_path
    error = refused("tests/support/with_fault.py", f"{fault} on {rank}", *flags, "--max-new-tokens", 16, ranks=3)
    assert "1 of 3 engines" in error and f"the engine on rank {rank} by" in error
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000001"] * steps


@pytest.mark.parametrize(
    ("reward", "flags", "verdict"),
    [
        ("slow", "--steps 3", "waited for rewards. Raise --reward-workers"),
        ("varied", "--steps 4 --max-staleness 0 --minibatches 16", "Raise --max-staleness, or set --rollout-gpus 0"),
        (
            "varied",
            "--steps 9 --max-staleness 2 --minibatches 16 --kl-coef 0.1 --no-lend",
            "with the next batch ready. There are too few trainers: lower --rollout-gpus",
        ),
    ],
)
def test_the_verdict_names_what_was_made_slow(models, tmp_path, reward, flags, verdict):
    flags = (*flags.split(), "--rollout-gpus", 1, "--max-new-tokens", 8, "--save-every", 0, "--out", tmp_path)
    output = run("train.py", *task(models, reward=reward), *flags, ranks=2)
    words = [word for word in output.splitlines()[-2].replace(" of their time", "").split() if not word.endswith("%")]
    assert verdict in " ".join(words), output
    spans = json.loads((tmp_path / "timeline.json").read_text())
    assert any(span["name"] == "generating" and span["tid"] == 0 for span in spans) == ("--no-lend" not in flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data missing.jsonl", "missing.jsonl"),
        ("--model ./nowhere", "not a folder"),
        ("--gpus 8", "they need --plan"),
        ("--rollout-gpus 2", "Sizes that work: 0, 1"),
    ],
)
def test_a_mistake_ends_every_rank_with_one_line(models, tmp_path, flags, cause):
    assert cause in refused("train.py", *task(models), *flags.split(), "--out", tmp_path / "out", ranks=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("reward", "causes"),
    [
        ("constant", ["100 groups in a row gave nothing to train on: 100% flat", "question", "scored 0.7"]),
        ("broken", ["no response to prompts", "the grader is down"]),
    ],
)
def test_a_reward_that_teaches_nothing_stops_the_run(models, tmp_path, reward, causes):
    error = refused("train.py", *task(models, reward=reward), "--max-new-tokens", 2, "--out", tmp_path)
    assert all(cause in error for cause in causes)


def test_a_run_that_has_nothing_left_to_learn_saves_before_it_stops(models, tmp_path):
    flags = ("--max-new-tokens", 2, "--max-staleness", 0, "--out", tmp_path)
    output = run("train.py", *task(models, reward="varied_at_first"), *flags)
    assert "100% all wrong" in output and "ended early, after step 2" in output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]


def test_a_kernel_that_falls_back_on_one_rank_alone_is_named(models, tmp_path):
    flags = *task(models), "--max-new-tokens", 2, "--steps", 1, "--rollout-gpus", 0, "--out", tmp_path
    output = run("tests/support/with_fault.py", "kernel", *flags, ranks=2)
    assert "rank 1: chunked_head failed" in output and output.count("falls back") == 1


def test_gradients_that_are_never_finite_save_before_they_stop_the_run(models, tmp_path):
    error = refused("tests/support/with_fault.py", "gradient", *task(models), "--max-new-tokens", 2, "--out", tmp_path)
    assert "not finite in 3 steps" in error and list(tmp_path.glob("checkpoints/step-00000[34]"))
