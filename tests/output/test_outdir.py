"""Whole jobs that lose no work and leak no secret, and that say what they sampled."""

import re
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from launch import REWARDS, ROOT, lines, refused, run, task
from nanogrpo.errors import UserError
from nanogrpo.export import export

MINE = """
import itertools, shutil

CALLS = itertools.count()

def judge(response_tokens, api_key, url):
    if next(CALLS) == 5:
        raise ValueError(f"401 for the key {api_key} at {url}")
    return sum(map(int, response_tokens)) % 7

def mastered(response_tokens):
    return 1 if next(CALLS) > 40 else sum(map(int, response_tokens)) % 7 / 7

def picky(response_tokens, answer):
    return sum(map(int, response_tokens)) % 7 / (int(answer) % 2)

def removing(response_tokens, folder):
    if next(CALLS) == 1:
        shutil.rmtree(folder, ignore_errors=True)
    return sum(map(int, response_tokens)) % 7
"""


@pytest.fixture
def small(models, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return *task(models), "--max-new-tokens", 4, "--max-staleness", 0, "--lr", 0.01, "--out", tmp_path / "out"


def test_a_secret_is_neither_printed_nor_stored_and_an_extended_run_keeps_the_old_model(small, models, tmp_path):
    model, out = shutil.copytree(models / "qwen3-tied", tmp_path / "base"), tmp_path / "out"
    for name in "hf_token.txt", "keys.json", "login.py":
        (model / name).write_text('"sesame-0"')
    flags = *small, "--model", model, "--reward"
    judge = f"{tmp_path}/mine.py:judge,api_key=env:KEY,url=https://me:sesame-3@host"
    logged, offline = ("--steps", 1, "--wandb", "test"), {"WANDB_MODE": "offline"}
    output = run("train.py", *flags, judge, *logged, env=offline | {"KEY": "sesame-1"})
    (out / "model/README.md").write_text("mine")
    weights = (out / "model/model.safetensors").read_bytes()
    output += run("train.py", *flags, judge, "--steps", 2, env={"KEY": "sesame-2"})
    assert "401 for the key" in output and "resuming from step 1" in output and "--reward from" not in output
    assert "sesame" not in output and not [
        path for path in out.rglob("*.*") if path.is_file() and b"sesame" in path.read_bytes()
    ]
    assert (out / "model.old-1/README.md").exists() and (out / "model.old-1/model.safetensors").read_bytes() == weights
    assert (out / "model/model.safetensors").read_bytes() != weights


def test_a_run_saves_and_resumes_after_its_model_has_gone(small, models, tmp_path):
    model = shutil.copytree(models / "qwen3-tied", tmp_path / "base")
    flags = *small, "--model", model, "--reward", f"{tmp_path}/mine.py:removing,folder={model}"
    run("train.py", *flags, "--steps", 1)
    assert not model.exists() and "resuming from step 1" in run("train.py", *flags, "--steps", 2)
    assert (tmp_path / "out/model/tokenizer.json").read_bytes() == (models / "qwen3-tied/tokenizer.json").read_bytes()


def test_the_manuals_branch_goes_on_with_adams_state_and_the_place_in_the_data(small, tmp_path):
    flags = *small, "--steps", 3, "--save-every", 1, "--keep-checkpoints", 9, "--save-rollouts", "--keep-flat-groups"
    run("train.py", *flags, "--out", tmp_path / "runs/mine")
    [block] = (one for one in (ROOT / "docs/running.md").read_text().split("```") if "runs/branch/checkpoints" in one)
    commands = [line for line in block.replace("000020", "000002").splitlines() if "train.py" not in line]
    subprocess.run(["bash", "-ec", "\n".join(commands)], cwd=tmp_path, check=True)
    assert "resuming from step 2" in run("train.py", *flags, "--out", tmp_path / "runs/branch")
    mine, branch = (load_file(tmp_path / "runs" / name / "model/model.safetensors") for name in ("mine", "branch"))
    torch.testing.assert_close(branch, mine, atol=1e-6, rtol=0)


def test_a_task_that_is_always_solved_ends_with_a_model_and_a_last_evaluation(small, models, tmp_path):
    evaluation = "--eval-data", models / "prompts.jsonl", "--eval-prompts", 2, "--allow", "evaluation-overlap"
    output = run("train.py", *small, "--reward", f"{tmp_path}/mine.py:mastered", *evaluation)
    last = lines(tmp_path / "out/metrics.jsonl")[-1]
    assert "100% all right" in output and "of the groups were generated and then dropped" in output
    assert last["eval_reward"] == 1 and last["step"] < 5 and tiny.load_model(tmp_path / "out/model")
    assert ": flat\n" in (tmp_path / "out/responses.txt").read_text()


def test_a_reward_that_keeps_failing_on_some_answers_saves_and_stops(small, tmp_path):
    error = refused("train.py", *small, "--reward", f"{tmp_path}/mine.py:picky", "--prompts-per-step", 12)
    assert "because a reward failed" in error and "ZeroDivisionError" in error
    assert list(tmp_path.glob("out/checkpoints/step-00000[5-9]"))


def test_rollout_heeds_the_flags_of_an_evaluation_and_says_how_it_sampled(models, tmp_path):
    flags = "--model", models / "qwen2", "--engine", "transformers", "--reward", f"{REWARDS}:varied"
    flags += "--max-new-tokens", 9, "--reward-workers", 1, "--eval-prompts", 5
    sampling = "--eval-samples", 3, "--eval-temperature", 0, "--eval-max-new-tokens", 2
    output = run("rollout.py", *flags, *sampling, "--eval-data", models / "prompts.jsonl", "--out", tmp_path)
    samples = lines(tmp_path / "rollouts.jsonl")
    assert "sampling 3 for each prompt, of up to 2 tokens, at temperature 0," in output
    assert len(samples) == 15 and len({(one["prompt_id"], *one["response_tokens"]) for one in samples}) == 5
    assert max(len(one["response_tokens"]) for one in samples) == 2 and re.search(r"\+- \d.*truncated \d+%", output)
    assert "either --data or --eval-data" in refused(
        "rollout.py", *flags, "--data", "addition", "--eval-data", "addition"
    )


@pytest.mark.parametrize("role", ["--model BASE --lora-rank 2", "--model BASE --kl-coef 0.1", "--teacher BASE"])
def test_a_frozen_model_is_told_apart_by_all_of_its_weights(small, tmp_path, role):
    base = tiny.save_model(tiny.make_model("qwen3", intermediate_size=4096), tmp_path / "base")
    flags = *small, *role.replace("BASE", str(base)).split()
    run("train.py", *flags, "--steps", 1)
    weights = load_file(base / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][7, 7] += 1  # in the middle of a file of 6 MiB
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert re.search("another model|other weights in --teacher", refused("train.py", *flags, "--steps", 2))
    if "lora" in role:
        with pytest.raises(UserError, match="not the model"):
            export(tmp_path / "out/checkpoints/step-000001", tmp_path / "merged")


@pytest.mark.parametrize("role", ["--model", "--teacher"])
def test_a_checkpoint_that_is_another_runs_reference_or_teacher_is_not_pruned(small, tmp_path, role):
    flags = *small, "--save-every", 1, "--keep-checkpoints", 1
    run("train.py", *flags, "--steps", 1)
    reference = tmp_path / "out/checkpoints/step-000001"
    run("train.py", *small, role, reference, "--kl-coef", 0.1, "--steps", 1, "--out", tmp_path / "other")
    run("train.py", *flags, "--steps", 3)
    assert sorted(path.name for path in reference.parent.iterdir()) == ["step-000001", "step-000003"]
