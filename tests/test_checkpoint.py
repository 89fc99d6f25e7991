"""Runs that are killed, stopped, damaged and started again."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from launch import Job, lines, refused, run, task
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.planning.disk import check_disk
from testbed.shapes import architecture

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


def digest(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_killed_at_random_moments_it_trains_on_each_prompt_once(models, tmp_path):
    """NANOGRPO_KILLS=20 makes it the long form."""
    kills, chance = int(os.environ.get("NANOGRPO_KILLS", 3)), random.Random(0)
    prompts, out = 16 * kills + 2, tmp_path / "out"  # the last batch is short
    (tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "question {n}"}}\n' for n in range(prompts)))
    flags = (
        *task(models), "--data", tmp_path / "data.jsonl", "--epochs", 1, "--keep-flat-groups", "--max-staleness", 2,
        "--lr", 1e-4, "--save-every", 1, "--save-rollouts", "--out", out,
        "--eval-data", models / "prompts.jsonl", "--eval-prompts", 2, "--eval-every", 2,
        "--allow", "evaluation-overlap",
    )  # fmt: skip
    during_a_save = 0
    for kill in range(kills):
        with Job("train.py", *flags, "--rollout-gpus", kill % 2, ranks=2) as job:
            job.until(lambda job=job: "\nstep " in job.output)
            victim = chance.choice([job.process, job.rank(0), job.rank(1), job.coordinator()])
            if kill % 3 == 0:
                job.until(lambda: any(out.glob("checkpoints/*.partial")))
            else:
                steps, deadline = job.output.count("\nstep ") + 2, time.monotonic() + chance.uniform(0, 1.5)
                job.until(lambda j=job, s=steps, d=deadline: time.monotonic() > d or j.output.count("\nstep ") >= s)
            victim.kill()
            assert job.wait(60) != 0
            during_a_save += any(out.glob("checkpoints/*.partial"))
    print(f"{during_a_save} of {kills} kills left a checkpoint half written")
    run("train.py", *flags)

    metrics, last = lines(out / "metrics.jsonl"), 4 * kills + 1
    assert [line["step"] for line in metrics] == list(range(last + 1))
    assert [line["step"] for line in metrics if "eval_reward" in line] == [*range(0, last, 2), last]
    assert Counter(sample["prompt_id"] for sample in lines(out / "rollouts.jsonl")) == {
        f"data:{n}": 4 for n in range(prompts)
    }
    assert json.loads((out / "timeline.json").read_text()) and not any(out.glob("checkpoints/*.partial"))


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    """A run of one epoch in six steps, whose checkpoint so falls on the epoch's end."""
    out = tmp_path_factory.mktemp("finished")
    flags = (
        *task(models),
        "--prompts-per-step",
        7,
        "--lr",
        0.01,
        "--max-staleness",
        0,
        "--save-rollouts",
        "--save-every",
        3,
    )
    run("train.py", *flags, "--epochs", 1, "--out", out)
    return out, flags


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "out"), (*finished[1], "--out", tmp_path / "out")


def test_more_epochs_extend_a_run_from_its_own_weights_with_a_new_epoch(copy, finished):
    out, flags = copy
    before, restored = digest(out), tiny.load_model(finished[0] / "model")
    output = run("train.py", *flags, "--epochs", 1)
    assert "is finished" in output and "changed" not in output and digest(out) == before
    run("train.py", *flags, "--epochs", 2, "--prompts-per-step", 10, "--rollout-gpus", 1, ranks=2)
    rollouts = lines(out / "rollouts.jsonl")
    epochs = [[sample["prompt_id"] for sample in rollouts[start : start + 168 : 4]] for start in (0, 168)]
    assert len(rollouts) == 336 and len(set(epochs[0])) == len(set(epochs[1])) == 42 and epochs[0] != epochs[1]
    first = rollouts[168]
    logprobs = tiny.logprobs_of(restored, first["prompt_tokens"], first["response_tokens"])
    assert (logprobs - torch.tensor(first["logprobs"])).abs().max() < 1e-4


def test_another_model_or_data_or_a_damaged_checkpoint_is_refused_and_nothing_changes(copy, models):
    out, flags = copy
    shard = next(out.glob("checkpoints/step-000006/shard-*"))
    content = bytearray(shard.read_bytes())
    content[-5] ^= 1
    shard.write_bytes(content)
    before = digest(out)
    assert "another model" in refused("train.py", *flags, "--model", models / "qwen3")
    assert "another data set" in refused("train.py", *flags, "--data", "addition")
    assert digest(out) == before
    assert f"{shard} is damaged" in refused("train.py", *flags, "--steps", 7)
    assert all(
        digest(out)[path] == before[path] for path in before if path.name not in ("config.json", "history.jsonl")
    )
    shutil.rmtree(shard.parent)  # as the error advises
    assert "resuming from step 3" in run("train.py", *flags, "--steps", 7)
    assert [line["step"] for line in lines(out / "metrics.jsonl")] == list(range(1, 8))


def test_a_replay_stopped_by_a_signal_ends_with_the_weights_of_an_unbroken_one(finished, models, tmp_path):
    replay = ("--model", models / "qwen3-tied", "--replay", finished[0] / "rollouts.jsonl", "--max-new-tokens", 40)
    flags = (
        *replay,
        "--lr",
        0.01,
        "--adam-eps",
        0.01,
        "--lr-decay",
        "cosine",
        "--tokens-per-gpu",
        64,
        "--save-every",
        100,
    )
    run("train.py", *flags, "--out", tmp_path / "unbroken", ranks=2)
    with Job("train.py", *flags, "--out", tmp_path / "same", ranks=2) as job:
        job.until("step 2/6")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait(30) != 0 and not job.errors and "the same command goes on from step" in job.output
    (checkpoint,) = (tmp_path / "same/checkpoints").iterdir()
    assert checkpoint.name < "step-000006" and not (tmp_path / "same/model").exists()
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    assert "resuming" in run("train.py", *flags, "--out", tmp_path / "same", ranks=2)
    assert "resuming" in run("train.py", *flags, "--out", tmp_path / "other", "--tp", 2, ranks=2)
    unbroken, same, other = (
        load_file(tmp_path / name / "model/model.safetensors") for name in ("unbroken", "same", "other")
    )
    assert all(torch.equal(same[name], unbroken[name]) for name in unbroken)
    assert max((other[name] - unbroken[name]).abs().max() for name in unbroken) < 1e-5


def test_the_disk_must_hold_the_checkpoints_that_stay_and_one_being_written(tmp_path, monkeypatch):
    def check(free_gb, steps=100, **flags):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**13, 0, free_gb * 1e9))
        check_disk(Config(**flags), architecture("Qwen/Qwen3-8B"), "bfloat16", steps, tmp_path)

    # A checkpoint has 98.3 GB, and the model 16.4.
    with pytest.raises(UserError, match="need 393 GB.*295 GB with --keep-checkpoints 1.*16.4 GB with --save-every 0"):
        check(390)
    check(394)
    check(115, steps=1)
    check(17, save_every=0)
    for step in 20, 40, 60:
        (tmp_path / f"checkpoints/step-{step:06d}").mkdir(parents=True)
    check(99)
    with pytest.raises(UserError, match="need 98.3 GB"):
        check(98)


@pytest.mark.privileged
def test_a_small_disk_is_refused_and_one_that_fills_later_is_named(finished, tmp_path):
    size = sum(len(content) for content in digest(finished[0]).values())
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size + 700_000}", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        flags = (*finished[1], "--steps", 7, "--out", shutil.copytree(finished[0], tmp_path / "out"))
        before = digest(tmp_path / "out")
        assert "with --save-every 0" in refused("train.py", *flags) and digest(tmp_path / "out") == before
        error = refused("tests/support/with_fault.py", "disk looks empty", *flags)
        assert "cannot write the checkpoint" in error and "No space left" in error
        subprocess.run(["mount", "-o", "remount,size=100m", tmp_path], check=True)
        assert "resuming from step 6" in run("train.py", *flags)
        assert [line["step"] for line in lines(tmp_path / "out/metrics.jsonl")] == list(range(1, 8))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_run_of_format_version_1_still_resumes(tmp_path):
    """fixtures/README.md says how it was made. Never make it again: it stands for what users have on disk."""
    out = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    flags = ("--model", FIXTURE / "base", "--replay", FIXTURE / "rollouts.jsonl", "--max-new-tokens", 40)
    assert "resuming from step 2" in run("train.py", *flags, "--lr", 0.01, "--adam-eps", 0.01, "--out", out)
    assert [(start["step"], start["trains"]) for start in lines(out / "history.jsonl")] == [(0, True), (2, True)]
    assert lines(out / "metrics.jsonl")[:2] == lines(FIXTURE / "run/metrics.jsonl")
    got, wanted = load_file(out / "model/model.safetensors"), load_file(FIXTURE / "after-step-3.safetensors")
    assert max((got[name] - wanted[name]).abs().max() for name in wanted) < 1e-5


def test_the_clock_saves_between_the_steps_that_are_due(models, tmp_path):
    flags = *task(models), "--max-new-tokens", 4, "--steps", 3, "--keep-checkpoints", 9, "--rollout-gpus", 0
    for minutes, steps in (1e-9, [1, 2, 3]), (30, [3]), (0, [3]):
        out = tmp_path / str(minutes)
        run("train.py", *flags, "--save-minutes", minutes, "--out", out, ranks=2)
        manifests = [json.loads(path.read_text()) for path in sorted(out.glob("checkpoints/*/checkpoint.json"))]
        assert [(one["step"], one["cursor"], one["metrics"]["step"]) for one in manifests] == [
            (step, 4 * step, step) for step in steps
        ]
