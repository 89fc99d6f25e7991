"""--env, what rewards see of an episode, and dense rewards."""

import asyncio
import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from test_tools import call, template, tokenizer  # noqa: F401

import envs_for_tests
import tiny
import tools_for_tests
from launch import ROOT, lines, run, run_many
from nanogrpo.config import Config
from nanogrpo.data.chat import decode
from nanogrpo.environment.dialect import Dialect
from nanogrpo.environment.reward_calls import Attempt, RewardCall
from nanogrpo.environment.reward_specs import load_rewards
from nanogrpo.environment.worker import caught
from nanogrpo.errors import UserError
from nanogrpo.sample import Prompt, Transcript, Turn
from nanogrpo.tiny import save_tokenizer, teach
from scripted import QUESTION, Stage, letter_by_letter, play_here
from testbed.rows import save_rows

FILE = envs_for_tests.__file__
GAME = ROOT / "examples/guessing_game.py"
CONFIG = Config(env=f"{FILE}:scripted", tool_timeout=2, max_turns=3, reward_workers=1)
SMOLLM2 = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n' }}"
    "{% endif %}{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:{{ ' ' }}"
LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def start(config, tokenizer, rewards=(f"{FILE}:turns_seen",)):  # noqa: F811
    return Stage(config, tokenizer, rewards)


@pytest.fixture(scope="module")
def environment(tokenizer):  # noqa: F811
    tokenizer.add_special_tokens({"additional_special_tokens": LLAMA_TOKENS, "bos_token": LLAMA_TOKENS[0]})
    with start(CONFIG, tokenizer) as running:
        yield running


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "llama3", "llama3_1", "smollm2", "plain"])
def test_the_tokens_between_three_turns_are_the_templates(environment, monkeypatch, name):
    tokenizer = environment.tokenizer  # noqa: F811
    monkeypatch.setattr(tokenizer, "chat_template", {"smollm2": SMOLLM2, "plain": PLAIN}.get(name) or template(name))
    closing_token = "<|eot_id|>" if "llama" in name else "<|im_end|>"
    eos = tokenizer.encode(closing_token)
    turns = ["First", "Second", "end"]
    sample, transcript = play_here(CONFIG, tokenizer, turns, eos_ids=eos, ending=closing_token)

    messages = list(QUESTION)
    for number, (turn, (start, end)) in enumerate(zip(turns, sample.inserted), 1):
        messages += [dict(role="assistant", content=turn), dict(role="user", content=f"Turn {number} in Oslo.\nDone.")]
        after = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).rpartition(turn)[2]
        assert sample.response_tokens[start - (name != "plain") : end].tolist() == tokenizer.encode(after)
    drawn = [token for turn in turns for token in letter_by_letter(tokenizer, turn) + eos]
    assert sample.response_tokens[sample.loss_mask].tolist() == drawn and len(sample.inserted) == 2 and sample.finished
    assert [one["role"] for one in transcript.last.messages][-2:] == ["user", "assistant"]
    assert environment.play(turns)[2].reward == 10 * 3 + 6


def test_a_reply_stays_text_and_may_be_empty(environment):
    sample, _, _ = environment.play(["special", "empty", "end"])
    special, empty = (sample.response_tokens[start:end].tolist() for start, end in sample.inserted)
    assert "<|im_end|> <|eot_id|>" in decode(environment.tokenizer, special)
    assert special.count(environment.tokenizer.eos_token_id) == empty.count(environment.tokenizer.eos_token_id) == 1


def test_it_sees_the_turn_after_the_last_reply_but_adds_nothing_to_it(environment):
    sample, _, score = environment.play(["on"] * 9)
    assert len(sample.inserted) == 3 and sample.finished and score.reward == 10 * 4 + 8
    sample, _, _ = environment.play(["on"] * 9, limit=10)
    assert sample.response_length == 10 and not sample.finished


@pytest.mark.parametrize(
    ("turn", "cause"),
    [("raise", "the board is gone"), ("hang", "longer than 2"), ("number", "type int")],
)
def test_an_environment_that_fails_fails_the_score_and_the_model_is_not_told(environment, turn, cause):
    sample, transcript, score = environment.play(["on", turn, "on"])
    assert score.reward is None and score.error.startswith("--env") and cause in score.error
    assert len(sample.inserted) == 1 and transcript.last.messages[-1]["content"] == turn


def test_with_tools_it_gets_the_other_turns_and_a_tool_can_end_the_episode(tokenizer, tmp_path):  # noqa: F811
    """The reward lies in another folder than the class in the state."""
    (tmp_path / "own.py").write_text("def judge(state): return state['tally'].turns + float(state['submitted'])")
    config = replace(CONFIG, tools=(f"{tools_for_tests.__file__}:add", f"{FILE}:submit"))
    with start(config, tokenizer, (f"{tmp_path}/own.py:judge",)) as environment:
        turns = [call("add", a=2, b=3), "on", call("submit", text="0.5") + call("submit", text="9"), "on"]
        sample, transcript, score = environment.play(turns)
    assert [one["role"][0] for one in transcript.last.messages] == list("atauatt") and score.reward == 1.5
    assert [decode(tokenizer, sample.response_tokens[start:end]) for start, end in sample.inserted] == [
        "\n<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
        "\n<|im_start|>user\nTurn 1 in Oslo.\nDone.<|im_end|>\n<|im_start|>assistant\n",
    ]
    assert sample.finished and transcript.last.messages[-2]["content"] == "Thank you."


def test_what_nothing_can_supply_is_refused(environment, tokenizer, monkeypatch):  # noqa: F811
    with pytest.raises(UserError, match="--env .*:telling needs 'answer', which is no column of set"):
        start(replace(CONFIG, env=f"{FILE}:telling"), tokenizer)
    with pytest.raises(UserError, match="needs 'state'.* Only --tools, --env and --episode keep a state"):
        environment.scorer.check("set", {"City"})
    monkeypatch.setattr(tokenizer, "chat_template", None)
    with pytest.raises(UserError, match="chat template of .* is missing"):
        _ = Dialect(tokenizer, CONFIG, [], []).closing_before_user


RETURNS = None


def returning(response):
    return RETURNS


def last_said(messages):
    return len(messages[-1]["content"])


def part_of(name, transcript=None, row=None):
    async def call(function):
        return caught(function)

    prompt = Prompt("0", None, "?", None, "a", row or {}, QUESTION)
    attempt = Attempt(prompt, "four", np.arange(6), 9, True, 99, transcript=transcript)
    [reward] = load_rewards({"a": (f"{__name__}:{name}",)})["a"]
    return asyncio.run(RewardCall(reward, [attempt]).run(call))[0]


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ([1, 0.5, -2], [1, 1, 0.5, -2, -2, -2]),
        (torch.arange(6.0), [0, 1, 2, 3, 4, 5]),
        ({"score": np.array([True, False, True])}, [1, 1, 0, 1, 1, 1]),
        ([1, 2], "2 numbers, and not one for each of 3 turns, or for each of 6 sampled tokens"),
        ([1, float("nan"), 2], "not all finite"),
        ([1, "2", None], "not all finite"),
    ],
)
def test_a_dense_reward(returned, expected):
    globals()["RETURNS"] = returned
    part = part_of("returning", Transcript(turns=[Turn(0, length, "") for length in (2, 1, 3)]))
    if isinstance(expected, str):
        assert expected in part.error
    else:
        numbers = returned["score"] if isinstance(returned, dict) else returned
        assert part.per_token.tolist() == expected and part.value == float(sum(numbers))


def test_in_a_run_of_single_turns_a_column_of_messages_keeps_its_name():
    assert part_of("last_said").value == len("four")
    assert part_of("last_said", row={"messages": [{"content": "its own"}]}).value == len("its own")


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    """It was taught to guess a digit, be told the right one, and guess again, by players who seldom listen."""
    folder = tmp_path_factory.mktemp("player")
    own, chance = save_tokenizer(folder), random.Random(0)

    def game(step):
        guess, secret, other = chance.choices("0123456789", k=3)
        texts = f"{chance.randrange(100, 900)}?", guess, secret, secret if chance.random() < 0.25 else other
        turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts)]
        return own.encode(own.apply_chat_template(turns, tokenize=False))

    teach(folder, game, steps=400)
    for name, numbers in ("train", range(100, 700)), ("test", range(700, 1000)):
        save_rows(folder / f"{name}.jsonl", ({"prompt": f"{n}?", "answer": str(chance.randrange(10))} for n in numbers))
    flags = "--model", folder, "--data", folder / "train.jsonl", "--env", f"{GAME}:host", "--max-turns", 2
    flags += "--reward-workers", 1, "--tool-workers", 2, "--max-prompt-tokens", 16, "--max-new-tokens", 32
    return folder, (*flags, "--engine", "transformers", "--save-rollouts")


def test_it_learns_a_game_that_needs_the_replies(player, tmp_path):
    """Two guesses that ignore the reply win at most 2 games of 10."""
    folder, flags = player
    flags += "--env", f"{FILE}:telling", "--max-turns", 1, "--reward", f"{GAME}:won", "--lr", 5e-4, "--steps", 40
    flags += "--eval-data", folder / "test.jsonl", "--eval-temperature", 1, "--prompts-per-step", 16
    flags += "--max-staleness", 0
    output = run_many({"run": ("train.py", *flags, "--out", tmp_path)})["run"]
    first, *steps, last = lines(tmp_path / "metrics.jsonl")
    print(first["eval_reward"], last["eval_reward"])
    assert last["eval_reward"] > max(first["eval_reward"], 0.2) + 0.2, output
    assert max(line["logprob_gap"] for line in steps) < 1e-4 and 1 < last["turns"] <= 2


def test_the_guessing_game_with_its_dense_reward(player, tmp_path):
    rewards = f"{GAME}:won", f"{GAME}:progress,weight=0"
    run("train.py", *player[1], "--reward", *rewards, "--steps", 1, "--out", tmp_path)
    for one in lines(tmp_path / "rollouts.jsonl"):
        assert (
            one["reward"] == (one["messages"][-1]["content"] == one["answer"])
            or not one["messages"][-1]["content"].isdigit()
        )
        assert len(one["per_token"]["progress"]) == sum(one.get("loss_mask", [1] * len(one["logprobs"])))


def test_the_reward_model_example_gives_the_models_own_scores(player, tmp_path):
    folder = tmp_path / "judge"
    config = transformers.AutoConfig.for_model("qwen3", **tiny.SHAPE, num_labels=1)
    judge = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    judge.save_pretrained(folder)
    own = save_tokenizer(folder)
    example = ROOT / "examples/reward_model.py"
    with subprocess.Popen([sys.executable, example, folder, "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            reward = f"{example}:preference,port={server.stdout.readline().split()[-1]}"
            flags = "--reward", reward, "--reward-workers", 3, "--steps", 1, "--out", tmp_path / "out"
            run("train.py", *player[1], *flags)
        finally:
            server.kill()
    for one in lines(tmp_path / "out/rollouts.jsonl")[::16]:
        expected = judge(**own.apply_chat_template(one["messages"], return_tensors="pt")).logits.item()
        assert one["reward"] == pytest.approx(expected, abs=1e-5)


def test_the_games_own_data_has_answers():
    rows = subprocess.run([sys.executable, GAME], capture_output=True, text=True, timeout=60).stdout.splitlines()
    assert len({json.loads(row)["answer"] for row in rows}) > 90
