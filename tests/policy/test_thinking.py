"""--thinking-budget."""

import numpy as np
import pytest
import torch

import tiny
from launch import REWARDS, lines, refused, run, task
from nanogrpo.policy.thinking import CLOSING, ThinkingTokens
from nanogrpo.sample import Decoding, Sample
from nanogrpo.tiny import save_tokenizer


def test_only_thinking_counts_wherever_it_was_opened_and_across_hand_backs(tmp_path):
    tokenizer = save_tokenizer(tmp_path, ["<think>", "</think>"])
    marks = ThinkingTokens(tokenizer, [tokenizer.eos_token_id])

    def spent_after(prompt, response):
        tokens, found = tokenizer.encode(response), set()
        for cut in range(3):
            sample = Sample(
                0, np.array(tokenizer.encode(prompt)), Decoding(99, thinking_budget=4), np.array(tokens[:cut])
            )
            meter = marks.meter(sample)
            found.add(next((at + 1 for at in range(cut, len(tokens)) if meter.is_spent_after([tokens[at]])), None))
        return found

    assert spent_after("Q", "ab<think>cdefgh") == {7} and spent_after("Q<think>so", "abcdefgh") == {4}
    assert spent_after("Use <think>.<|im_end|>", "abcdefgh") == spent_after("Q", "<think>abc</think>defg") == {None}
    assert spent_after("Q", "<think>a</think>bcd<think>efgh") == {9}


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.parametrize("turns", [(), ("--env", f"{REWARDS}:go_on", "--max-turns", 1)], ids=["one turn", "episodes"])
def test_the_added_tokens_are_masked_and_what_follows_is_on_policy(models, tmp_path, engine, turns):
    folder = tmp_path / "model"
    tiny.make_model("qwen3").save_pretrained(folder)
    tokenizer = save_tokenizer(folder, ["<think>", "</think>"])
    flags = *task(models, engine=engine), "--model", folder, "--prefill", "<think>", "--thinking-budget", 6, *turns
    flags += "--steps", 2, "--max-staleness", 0, "--save-rollouts", "--eval-data", "addition", "--eval-prompts", 4
    run("train.py", *flags, "--top-k", 200, "--out", tmp_path / "out")
    before, *steps = lines(tmp_path / "out/metrics.jsonl")
    assert max(line["logprob_gap"] for line in steps) < 1e-4 and steps[0]["budget_reached_share"] > 0.7
    assert before["eval/addition-test/budget_reached_share"] > 0.5
    closing, closed = tokenizer.encode(CLOSING), 0
    for one in lines(tmp_path / "out/rollouts.jsonl"):
        if one["response_tokens"][6 : 6 + len(closing)] == closing:
            closed += 1
            assert one["loss_mask"][: 7 + len(closing)] == [1] * 6 + [0] * len(closing) + [1]
            assert len(one["response_tokens"]) <= 40 and torch.tensor(one["logprobs"])[6:9].eq(0).all()
    assert closed > 20


def test_a_model_that_cannot_think_is_refused_and_one_that_thinks_too_long_is_told_of_the_budget(models, tmp_path):
    assert "<think> and </think>" in refused("train.py", *task(models), "--thinking-budget", 6, "--out", tmp_path / "a")
    output = run("train.py", *task(models), "--prefill", "<think>", "--steps", 1, "--out", tmp_path / "b")
    assert "truncated in mid-thought: try --thinking-budget 30" in output
