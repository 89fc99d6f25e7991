"""--teacher as a user meets it. test_parallel.py has its gradients."""

import json
import shutil

import pytest
import torch

import compare
import tiny
from launch import lines, run_many, task
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.planning.checks import check_for_training
from nanogrpo.planning.explain import explain
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.memory import Memory, total
from nanogrpo.planning.planner import make_plan
from nanogrpo.planning.timing import step_time
from nanogrpo.policy.pretrained import load_tokenizer
from nanogrpo.policy.teacher import check_teacher
from testbed import sorting
from testbed.rows import save_rows
from testbed.shapes import architecture
from testbed.trace import trace


def test_with_no_reward_and_no_answers_a_student_learns_from_a_teacher_of_another_family(tmp_path):
    teacher = sorting.save_model(tmp_path / "teacher", steps=600, slips=0, family="llama", width=96)
    student = sorting.save_model(tmp_path / "student", steps=500, slips=0.2)
    rows = sorting.distinct_rows(2200, sorting.LONGEST_TAUGHT)
    data = save_rows(tmp_path / "prompts.jsonl", ({"prompt": row["prompt"]} for row in rows[200:]))
    held_out = f"{save_rows(tmp_path / 'test.jsonl', rows[:200])},reward={sorting.__file__}:is_right"
    flags = "--model", student, "--teacher", teacher, "--reward", "none", "--data", data, "--eval-data", held_out
    flags += "--group-size", 1, "--prompts-per-step", 128, "--max-prompt-tokens", 32, "--max-new-tokens", 16
    flags += "--steps", 30, "--eval-every", 30, "--eval-temperature", 1, "--lr", 5e-4, "--max-staleness", 0
    flags += "--engine", "transformers", "--reward-workers", 1
    output = run_many({"run": ("train.py", *flags, "--out", tmp_path / "out")})["run"]
    before, first, *_, last = metrics = lines(tmp_path / "out/metrics.jsonl")
    print(first["teacher_kl"], last["teacher_kl"], before["eval_reward"], last["eval_reward"])
    assert last["teacher_kl"] < first["teacher_kl"] / 2 and last["eval_reward"] > before["eval_reward"] + 0.1, output
    assert not any(line.get("dropped_group_share") for line in metrics) and "teacher kl" in output


def test_a_built_in_task_keeps_its_reward_for_evaluation(models, tmp_path):
    flags = *task(models), "--data", "addition", "--reward", "none", "--teacher", models / "qwen2", "--steps", 1
    output = run_many({"run": ("train.py", *flags, "--eval-prompts", 2, "--out", tmp_path)})["run"]
    assert "training prompts; generated; reward none" in output and "prompts; generated; reward addition" in output


def test_the_plan_counts_its_memory_as_a_trace_does_and_its_time(tmp_path):
    architecture("Qwen/Qwen3-8B", num_hidden_layers=4).save_pretrained(tmp_path)
    model, hardware = architecture("Qwen/Qwen3-1.7B", num_hidden_layers=2), named_hardware("A100-80G", 2)
    alone = Config(gpu="A100-80G", max_new_tokens=16384, rollout_gpus=0)
    config = Config(**alone.given, teacher=tmp_path)
    plan = make_plan(config, model, hardware)
    assert "\nteacher  " in explain(config, model, hardware, plan)
    estimate = total(Memory(config, model, hardware).trainer(plan))
    assert estimate == pytest.approx(trace(config, model, hardware, plan), rel=0.1)
    assert step_time(config, model, hardware, plan).training > 1.5 * step_time(alone, model, hardware, plan).training


@pytest.mark.parametrize("vocabulary", [300, 384])
def test_a_teacher_may_pad_the_vocabulary_otherwise(models, tmp_path, world, vocabulary):
    teacher = tiny.save_model(tiny.make_model("qwen2", vocab_size=vocabulary), tmp_path)
    ranks = compare.ranks_for(tiny.make_plan(), torch.device("cpu"))
    trainer = compare.trainer_for(models / "qwen3", tiny.make_plan(), ranks, teacher=str(teacher))
    assert max(compare.against_reference(trainer, batch := tiny.make_batch())[0].values()) < 1e-5
    batch.groups[0][1].response_tokens[3] = 319
    assert compare.step(trainer, batch)["skipped_updates"] == 0


def test_another_tokenizer_is_refused_but_further_tokens_are_not(models, tmp_path):
    config = Config(model=str(models / "qwen3"), teacher=str(tmp_path / "teacher"), max_new_tokens=100)
    folder = shutil.copytree(models / "llama-tied", config.teacher)
    longer = load_tokenizer(Config(model=folder))
    longer.add_tokens(["<think>"])
    longer.save_pretrained(folder)
    check_teacher(config, load_tokenizer(config))
    stored = json.loads((tmp_path / "teacher/tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "teacher/tokenizer.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="has another tokenizer than .*: token 64 is 'a' only to the student"):
        check_teacher(config, load_tokenizer(config))


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(UserError, match="--reward none leaves nothing"):
        check_for_training(Config(reward="none"))
    with pytest.raises(UserError, match="--teacher ./nowhere is not a folder"):
        make_plan(Config(teacher="./nowhere", gpu="H100"), architecture("Qwen/Qwen3-1.7B"), named_hardware("H100", 8))
    architecture("Qwen/Qwen2.5-7B-Instruct").save_pretrained(tmp_path)  # it has 4 KV heads, and the student 8
    with pytest.raises(UserError, match="--tp 8 does not work.*for --teacher too"):
        config = Config(teacher=tmp_path, gpu="H100", tp=8)
        make_plan(config, architecture("Qwen/Qwen3-1.7B"), named_hardware("H100", 8))
