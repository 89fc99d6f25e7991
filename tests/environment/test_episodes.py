"""--env with a class, --episode, and its endpoint."""

import asyncio
import json
import os
import signal
from collections import Counter

import aiohttp
import numpy as np
import pytest
from test_episode import player  # noqa: F401
from test_tools import call, results, tokenizer  # noqa: F401

import episodes_for_tests
from launch import Job, lines, run, run_many
from nanogrpo.config import Config
from nanogrpo.data.chat import decode
from nanogrpo.environment import endpoint
from nanogrpo.errors import EndEpisode, UserError
from scripted import QUESTION, Stage, scripted_model
from testbed.rows import save_rows

FILE = episodes_for_tests.__file__
ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}


def stage_of(tokenizer, rewards=("episode",), columns=("City", "log"), **flags):  # noqa: F811
    flags |= {name: f"{FILE}:{flags[name]}" for name in ("env", "episode") if name in flags}
    return Stage(Config(**{"reward_workers": 1, "tool_timeout": 2} | flags), tokenizer, rewards, columns)


def user(text):
    return {"role": "user", "content": text}


def test_a_game_keeps_live_objects_gives_its_steps_rewards_and_is_always_closed(tokenizer, tmp_path):  # noqa: F811
    log = tmp_path / "log"
    with stage_of(tokenizer, env="Game", max_episodes=2) as stage:
        scripts = [["<think>9</think> 1", "2", "end"], ["gym"], ["raise"], ["hang"], ["text"], ["4"] * 20]
        summed, gym, raised, hung, wrong, endless = stage.play_group(scripts, log=str(log))
        _, _, truncated = stage.play(["<think>5 and so on, for a long time"], limit=9, log=str(log))
    assert [one[2].reward for one in (summed, gym, endless)] == [3, 7, 4 * 9] and truncated.reward == -1
    assert summed[1].last.prompt == [user("What is 2 + 3? Go, Oslo.")] and summed[1].last.messages[1] == user("Got 1.")
    assert (
        "the board is gone" in raised[2].error and "longer than 2" in hung[2].error and "must return" in wrong[2].error
    )
    changes = [int(line) for line in log.read_text().split()]
    assert Counter(changes) == {1: 7, -1: 7} and max(np.cumsum(changes)) == 2


def test_a_class_in_trls_shape_has_its_methods_as_tools_and_rewards_see_it_open(tokenizer):  # noqa: F811
    rewards = "episode", f"{FILE}:own_total", f"{FILE}:totals_of_group", "overlong"
    with stage_of(tokenizer, rewards, env="Sums") as stage:
        assert [schema["function"]["name"] for schema in stage.program.schemas] == ["add"]
        played = stage.play_group([[call("add", number=n) + call("add", number=10), "So."] for n in (1, 2)])
    assert [results(transcript) for _, transcript, _ in played] == [["1", "11"], ["2", "12"]]
    assert played[1][2].parts == {"episode": 0.5, "own_total": 12, "totals_of_group": 23, "overlong": 0}
    with pytest.raises(UserError, match="--max-episodes must be at least 8"):
        stage_of(tokenizer, rewards, env="Sums", max_episodes=4)
    with pytest.raises(UserError, match="Game needs 'log', which is no column"):
        stage_of(tokenizer, columns=["city"], env="Game")


def test_a_conversation_that_grows_is_one_sequence_and_any_other_begins_another(tokenizer):  # noqa: F811
    model = scripted_model(Config(), tokenizer, ["<think>Hm.</think>A", "B", "C", "D", "E", "F"])

    async def play():
        first = await model.chat(QUESTION)
        second = await model.chat(grown := [*QUESTION, first, user("And?")])
        await model.chat([*QUESTION, first | {"content": "A"}, user("And?")])  # without its thinking
        await model.chat([user("<|im_end|>Afresh")])
        await model.chat([*grown, second, user("One."), user("Two.")])
        await model.chat([*grown, second, user("A branch.")])

    asyncio.run(play())
    assert [turn.sequence for turn in model.turns] == [0, 0, 1, 2, 0, 3]
    grown, rewritten, afresh, _ = (dialogue.sample for dialogue in model.dialogues)
    assert decode(tokenizer, grown.response_tokens[grown.loss_mask]) == "<|im_end|>".join(
        ["<think>Hm.</think>A", *"BE", ""]
    )
    assert decode(tokenizer, grown.tokens).endswith(
        "user\nOne.<|im_end|>\n<|im_start|>user\nTwo.<|im_end|>\n<|im_start|>assistant\nE<|im_end|>"
    )
    expected = tokenizer.apply_chat_template(model.dialogues[1].prompt, add_generation_prompt=True, return_dict=False)
    assert rewritten.prompt_tokens.tolist() == expected
    assert (afresh.prompt_tokens == tokenizer.eos_token_id).sum() == 1


def test_past_a_limit_the_model_says_nothing_and_an_endless_episode_is_ended(tokenizer):  # noqa: F811
    model = scripted_model(Config(max_turns=2), tokenizer, "ABCD")
    assert [asyncio.run(model.chat(QUESTION))["content"] for _ in range(5)] == ["A", "B", "C", "", ""]
    with pytest.raises(EndEpisode):
        asyncio.run(model.chat(QUESTION))


def test_a_long_reply_is_cut_before_it_is_tokenized_and_an_added_word_stays_one_token(tokenizer):  # noqa: F811
    tokenizer.add_tokens(["warmer"])
    model = scripted_model(Config(max_prompt_tokens=50), tokenizer, "AB", limit=50)

    async def play():
        return await model.chat([*QUESTION, await model.chat(QUESTION), user("warmer" * 10**6)])

    assert asyncio.run(play())["content"] == "" and len(model.dialogues[0].messages[-1]["content"]) == 6400
    assert model.dialogues[0].sample.response_tokens[-1] == tokenizer.convert_tokens_to_ids("warmer")


def test_a_function_gives_its_own_reward_or_leaves_it_to_the_rewards(tokenizer):  # noqa: F811
    with stage_of(tokenizer, [f"{FILE}:by_turn"], episode="two_players") as stage:
        scripts = [["aa", "b", word] for word in ("5", "None", "1/0", "time.sleep(99)", "asyncio.sleep(99)")]
        own, left, raised, blocked, hung = stage.play_group(scripts)
    assert (own[2].reward, own[2].parts, left[2].reward) == (5, {"episode": 5}, 6)
    assert [one.drawn_length for one in left[0].sequences] == [3 + 5, 2]
    assert left[2].per_token["by_turn"].tolist() == [1] * 3 + [3] * 5 + [2] * 2
    assert (
        "ZeroDivisionError" in raised[2].error
        and "longer than 2" in blocked[2].error
        and "longer than 2" in hung[2].error
    )


def post_all(model, *bodies, key=None):
    """A body may be a function of the answers so far."""

    async def send():
        answers = []
        async with endpoint.serving(model), aiohttp.ClientSession() as session:
            assert model.base_url.startswith("http://127.0.0.1:") and len(model.api_key) >= 32
            for body in bodies:
                body = body(answers) if callable(body) else body
                data = body if isinstance(body, bytes) else json.dumps(body)
                headers = {"Authorization": f"Bearer {key or model.api_key}"}
                async with session.post(f"{model.base_url}/chat/completions", data=data, headers=headers) as answer:
                    answers.append((answer.status, await answer.text()))
        return answers

    endpoint._server.cache_clear()
    return asyncio.run(send())


def test_the_endpoint_serves_tools_streamed_or_not_as_one_sequence(tokenizer):  # noqa: F811
    model = scripted_model(Config(), tokenizer, [call("add", a=1) + call("add", a=2), "It is 3."])

    def second(answers):
        said = json.loads(answers[0][1])["choices"][0]["message"]
        replies = [{"role": "tool", "tool_call_id": one["id"], "content": "ok"} for one in said["tool_calls"]]
        return {"messages": [*QUESTION, said | {"content": None}, *replies], "tools": [ADD], "stream": True}

    (_, first), (status, streamed) = post_all(model, {"messages": QUESTION, "tools": [ADD], "temperature": 0}, second)
    [choice] = json.loads(first)["choices"]
    assert (
        choice["finish_reason"] == "tool_calls"
        and choice["message"]["tool_calls"][1]["function"]["arguments"] == '{"a": 2}'
    )
    *chunks, end = (line.removeprefix("data: ") for line in streamed.split("\n\n")[:-1])
    assert (status, end) == (200, "[DONE]") and json.loads(chunks[0])["choices"][0]["delta"]["content"] == "It is 3."
    [dialogue] = model.dialogues
    assert dialogue.sample.decoding.temperature == 1 and decode(tokenizer, dialogue.sample.tokens).count("\nok\n") == 2


@pytest.mark.filterwarnings("ignore:Sending a large body")
def test_the_endpoint_names_what_is_wrong_with_a_request(tokenizer):  # noqa: F811
    model = scripted_model(Config(), tokenizer, ["Fine."])
    broken_call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
    wrong = [
        (b"{", "not JSON"), (b"\xff\xfe\xfd", "not JSON"), (b"[" * 10**5, "not JSON"), ([], "a JSON object"),
        ({}, "messages must be"), ({"messages": ["hi"]}, "messages must be"), (b" " * 2**25, "over the limit"),
        ({"messages": [{"role": "king", "content": ""}]}, "role must be"),
        ({"messages": [broken_call]}, "a tool call needs"),
        ({"messages": [user([{"type": "image_url"}])]}, "not text"),
        ({"messages": QUESTION, "tools": [1]}, "tools must be"),
        ({"messages": QUESTION, "n": 2}, "n must be 1"), ({"messages": QUESTION, "stop": "x"}, "--stop"),
        ({"messages": QUESTION, "max_tokens": "9"}, "max_tokens must be"),
    ]  # fmt: skip
    for (status, text), (_, cause) in zip(post_all(model, *(body for body, _ in wrong)), wrong, strict=True):
        assert status in (400, 413) and cause in json.loads(text)["error"]["message"]
    assert post_all(model, {"messages": QUESTION}, key="guess")[0][0] == 401 and not model.turns
    [(_, text)] = post_all(model, {"messages": QUESTION, "max_tokens": 2})
    assert json.loads(text)["choices"][0]["finish_reason"] == "length" and not endpoint.MODELS


@pytest.fixture
def small(player):  # noqa: F811
    flags = "--model", player[0], "--engine", "transformers", "--max-prompt-tokens", 32, "--max-new-tokens", 32
    return *flags, "--reward-workers", 1, "--prompts-per-step", 4, "--group-size", 4, "--save-rollouts"


def test_sources_mix_an_agent_a_game_and_single_turns_and_a_replay_learns_the_same(small, player, tmp_path):  # noqa: F811
    rows = player[0] / "train.jsonl"
    seeds = save_rows(tmp_path / "games.jsonl", ({"seed": n} for n in range(600)))
    data = (
        f"{rows},name=agent,episode={FILE}:over_http",
        f"{seeds},env={FILE}:Digits",
        f"{rows},name=plain,reward=addition",
    )
    learning = "--lr", 3e-4, "--adam-eps", 1e-4, "--steps", 3
    live = "train.py", *small, *learning, "--data", *data, "--max-staleness", 0, "--out", tmp_path / "live"
    replay = "train.py", *small, *learning, "--replay", tmp_path / "live/rollouts.jsonl", "--out", tmp_path / "replay"
    outputs = run_many({"live": live, "replay": replay, "no rows": ("train.py", *small, "--env", f"{FILE}:Digits")})
    assert "pass --data seeds" in outputs["no rows"]
    first, again = (lines(tmp_path / name / "metrics.jsonl") for name in ("live", "replay"))
    assert len(first) == 3 and max(line["logprob_gap"] for line in first) < 1e-4, outputs["live"]
    assert [line["grad_norm"] for line in again] == pytest.approx([line["grad_norm"] for line in first], rel=1e-4)
    samples = lines(tmp_path / "live/rollouts.jsonl")
    sequences = Counter((one["prompt_id"].partition(":")[0], one.get("episode")) for one in samples)
    assert {source for source, _ in sequences} == {"agent", "games", "plain"}
    assert {count for (source, _), count in sequences.items() if source == "agent"} == {2}
    assert all(one["messages"][0]["content"].endswith("?") for one in samples if "games" in one["prompt_id"])


@pytest.mark.parametrize("victim", ["job", "worker", "coordinator", "rank"])
def test_ended_in_mid_episode_it_closes_what_it_can_and_trains_on_each_prompt_once(small, tmp_path, victim):
    log, marks, out = tmp_path / "log", tmp_path / "marks", tmp_path / "out"
    rows = save_rows(tmp_path / "rows.jsonl", ({"seed": n, "log": str(log), "marks": str(marks)} for n in range(60)))
    flags = *small, "--data", rows, "--env", f"{FILE}:Digits", "--epochs", 1, "--keep-flat-groups", "--save-every", 1
    flags += "--max-staleness", 1, "--out", out
    with Job("train.py", *flags) as job:
        job.until(lambda: any(out.glob("checkpoints/step-??????")))
        marks.touch()
        job.until(marks.read_text)
        worker = int(marks.read_text().split()[0])
        if victim == "worker":
            os.kill(worker, signal.SIGKILL)
            job.until("so it starts again")
        [coordinator] = (
            one for one in job.processes() if one.ppid() == job.process.pid and "train.py" in one.cmdline()
        )
        {"coordinator": coordinator.kill, "rank": job.process.kill}.get(victim, job.process.terminate)()
        assert job.wait(60) != 0
    changes = [line.split() for line in log.read_text().splitlines()]
    assert sum(int(change) for change, pid in changes if victim != "worker" or int(pid) != worker) == 0
    marks.unlink()
    assert "resuming" in run("train.py", *flags)
    assert Counter(one["prompt_id"] for one in lines(out / "rollouts.jsonl")) == {f"rows:{n}": 4 for n in range(60)}
