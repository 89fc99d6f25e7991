"""Whole jobs on other frameworks' rewards, on checkpoints, and on changed flags. One process runs them all."""

import json
from collections import defaultdict

import pyarrow.parquet
import pytest
import torch

import tiny
from launch import REWARDS, ROOT, lines, run_many, task

NUMINA = ROOT.parent / "shared/data/numina/numinamath_tir_test.parquet"
MINE = """
from trl.rewards import accuracy_reward

def shorter(completions, solution, **_):
    "Like the length reward of open-r1, it takes messages and compares the group."
    lengths = [len(completion[0]["content"]) for completion in completions]
    return [(max(lengths) - length) / (1 + max(lengths) - min(lengths)) for length in lengths]

def always_in_format(response):
    return 1

def reward(completions, trainer_state, log_metric, **_):
    log_metric("step", trainer_state.global_step)
    return [0] * len(completions)

def flat_for_most(answer, response_tokens):
    return sum(map(int, response_tokens)) * (int(answer) % 3 == 0)

def hangs(response):
    import time; time.sleep(99)
"""


@pytest.fixture(scope="module")
def jobs(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    mine, prompts = folder / "mine.py", models / "prompts.jsonl"
    mine.write_text(MINE)
    small = (*task(models), "--max-new-tokens", 6, "--lr", 0.01)
    first = ("train.py", *small, "--save-rollouts", "--out", folder / "first")
    first += ("--eval-data", prompts, "--eval-prompts", 3, "--max-prompt-tokens", 128, "--allow", "evaluation-overlap")
    first += ("--reward", f"{mine}:always_in_format", "math", f"{mine}:reward", f"{REWARDS}:varied,weight=0.1")
    checkpoint = folder / "first/checkpoints/step-000003"
    commands = {
        "first": (*first, "--steps", 2),
        "system prompt": (*first, "--steps", 3, "--system-prompt", "", "--pass-reward", 1),
        "other data": (*first, "--data", "addition"),
        "next": ("train.py", *small, "--model", checkpoint, "--lr", 0, "--steps", 1, "--out", folder / "next"),
        "sample a checkpoint": ("rollout.py", *small, "--model", checkpoint, "--out", folder / "samples"),
        "eval data": ("rollout.py", "--model", models / "qwen2", "--engine", "transformers", "--max-new-tokens", 2,
                      "--max-prompt-tokens", 128, "--eval-data", prompts, "--out", folder / "eval"),
        "epochs": ("train.py", *small, "--reward", f"{mine}:flat_for_most", "--epochs", 1, "--prompts-per-step", 2,
                   "--lr-decay", "linear", "--out", folder / "epochs"),
        "long": ("train.py", *small, "--max-new-tokens", 700, "--temperature", 0.05, "--steps", 1, "--save-rollouts",
                 "--prompts-per-step", 1, "--keep-flat-groups", "--out", folder / "long"),
        "hangs": ("rollout.py", *small, "--reward", f"{mine}:hangs", "--reward-timeout", 0.5,
                  "--out", folder / "hangs"),
    }  # fmt: skip
    if NUMINA.exists():
        commands["trl"] = (
            "train.py", *small, "--data", NUMINA, "--max-prompt-tokens", 600, "--max-new-tokens", 12, "--steps", 2,
            "--save-rollouts", "--out", folder / "trl", "--reward", f"{mine}:accuracy_reward", f"{mine}:shorter",
            "trl.rewards:think_format_reward", "trl.rewards:get_cosine_scaled_reward,max_len=20,weight=2",
            "trl.rewards:get_repetition_penalty_reward,ngram_size=1",
        )  # fmt: skip
    return folder, run_many(commands)


def test_evaluation_logs_each_function_and_passes_by_correctness(jobs):
    folder, said = jobs
    metrics, answers = lines(folder / "first/metrics.jsonl"), lines(folder / "first/eval_rollouts.jsonl")
    name = "eval/prompts-2"
    assert metrics[0][f"{name}/reward/always_in_format"] == 1 and metrics[0][f"{name}/reward/math"] == 0
    assert metrics[0]["eval_reward"] == metrics[0][f"{name}/reward"] > 1
    assert [line[f"{name}/pass@1"] for line in metrics if "eval_reward" in line] == [0, 0, 1]  # then --pass-reward
    assert "a sample passes if math" in said["first"] and metrics[2][f"{name}/reward_logs/reward/step"] == 2
    assert [answer["step"] for answer in answers] == [0] * 3 + [2] * 3 + [3] * 3
    assert answers[0]["reward_parts"]["always_in_format"] == 1


def test_a_system_prompt_is_a_change_and_other_data_is_refused_with_the_way_on(jobs):
    folder, said = jobs
    assert "resuming from step 2" in said["system prompt"] and "--system-prompt from null" in said["system prompt"]
    assert f"pass --model {folder / 'first/checkpoints/step-000003'}" in said["other data"]


def test_a_checkpoint_is_a_model(jobs):
    folder, said = jobs
    model, again = (tiny.load_model(folder / name / "model") for name in ("first", "next"))
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), again.parameters())), said
    sample = lines(folder / "samples/rollouts.jsonl")[0]
    logprobs = tiny.logprobs_of(model, sample["prompt_tokens"], sample["response_tokens"])
    assert (logprobs - torch.tensor(sample["logprobs"])).abs().max() < 1e-4


def test_rollout_samples_the_evaluation_data_and_stops_for_a_reward_that_always_hangs(jobs):
    folder, said = jobs
    assert {sample["prompt_id"].split(":")[0] for sample in lines(folder / "eval/rollouts.jsonl")} == {"prompts"}
    assert "error: no response to prompts could be scored" in said["hangs"] and "Traceback" not in said["hangs"]


def test_the_learning_rate_decays_to_its_end_though_groups_are_dropped(jobs):
    rates = [line["lr"] for line in lines(jobs[0] / "epochs/metrics.jsonl")]
    assert len(rates) == 7 and rates == sorted(rates, reverse=True) and rates[-1] <= 0.01 * 2 / 8


def test_long_answers_reach_the_trainer_whole(jobs):
    [line] = lines(jobs[0] / "long/metrics.jsonl")
    assert line["response_length_max"] > 512 and line["logprob_gap"] < 1e-3


@pytest.mark.outside_data
def test_trls_functions_give_the_values_that_they_give_on_messages(jobs):
    from trl import rewards

    folder, said = jobs
    mine = {}
    exec(MINE, mine)
    functions = {
        "accuracy_reward": mine["accuracy_reward"],
        "shorter": mine["shorter"],
        "think_format_reward": rewards.think_format_reward,
        "get_cosine_scaled_reward": rewards.get_cosine_scaled_reward(max_len=20),
        "get_repetition_penalty_reward": rewards.get_repetition_penalty_reward(ngram_size=1),
    }
    rows, groups = pyarrow.parquet.read_table(NUMINA).to_pylist(), defaultdict(list)
    for sample in lines(folder / "trl/rollouts.jsonl"):
        groups[sample["prompt_id"]].append(sample)
    assert len(groups) == 8, said["trl"]
    for prompt_id, samples in groups.items():
        batch = dict(
            completions=[[{"role": "assistant", "content": sample["response"]}] for sample in samples],
            completion_ids=[sample["response_tokens"] for sample in samples],
            solution=[rows[int(prompt_id.split(":")[1])]["solution"]] * len(samples),
        )
        values = {name: function(**batch) for name, function in functions.items()}
        for index, sample in enumerate(samples):
            parts = {name: by_sample[index] for name, by_sample in values.items() if by_sample[index] is not None}
            assert sample["reward_parts"] == parts
            assert sample["reward"] == pytest.approx(sum(parts.values()) + parts.get("get_cosine_scaled_reward", 0))
    assert str(folder / "mine.py") in json.dumps(lines(folder / "trl/history.jsonl"))
