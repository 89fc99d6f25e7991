"""Trains a tiny model through each file of examples/adapters: python -m bench.adapters

    pip install gem-llm textarena openenv-core openai-agents

The model is first taught each task's format, by a teacher who seldom plays well.
"""

import contextlib
import json
import random
import re
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

from bench.jobs import ROOT, python
from nanogrpo.tiny import save_tokenizer, teach
from testbed.rows import save_rows

ADAPTERS = ROOT / "examples/adapters"
CALLS = [{"name": "add", "arguments": {"number": number}} for number in range(1, 4)]


def gem_game(chance: random.Random) -> list[str]:
    """Three games in ten are played by bisection, and the others at random."""
    import gem

    env = gem.make("game:GuessTheNumber-v0-easy")
    texts, low, high, is_careful = [env.reset(seed=chance.randrange(10**6, 10**7))[0]], 1, 10, chance.random() < 0.3
    while True:
        guess = (low + high) // 2 if is_careful else chance.randint(1, 10)
        text, _, *done, _ = env.step(f"\\boxed{{{guess}}}")
        if any(done):
            return [*texts, f"\\boxed{{{guess}}}"]
        texts += [f"\\boxed{{{guess}}}", text]
        low, high = (guess + 1, high) if "higher" in text else (low, guess - 1)


def save_model(folder: Path) -> None:
    import textarena

    chance = random.Random(0)
    arena = textarena.make("GuessTheNumber-v0-raw")
    arena.reset(num_players=1)
    rules = arena.get_observation()[1][0][1]
    words = [rules, *re.split(r"\\boxed\{\d+\}", gem_game(chance)[0]), *map(json.dumps, CALLS)]
    words += ["At turn ", ", you guessed ", ", and the target number is ", " than ", "higher", "lower"]
    words += [f"\\boxed{{{number}}}" for number in range(1, 11)]
    tokenizer = save_tokenizer(folder, words)

    def example(step: int) -> list[int]:
        question, digit = f"{chance.randrange(100, 900)}?", str(chance.randint(1, 3))
        tools = [{"function": CALLS[0]}] if chance.random() < 0.1 else None
        others = [rules, f"[{chance.randint(1, 20)}]"], [question, digit], [f"{question}\nA draft says: 2", digit]
        texts = [question, digit] if tools else gem_game(chance) if chance.random() < 0.7 else chance.choice(others)
        turns: list[Any] = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 9, texts)]
        if tools:
            call = {"role": "assistant", "content": "", "tool_calls": [{"function": chance.choice(CALLS)}]}
            turns[1:1] = [call, {"role": "tool", "content": digit}]
        return tokenizer.encode(tokenizer.apply_chat_template(turns, tools=tools, tokenize=False))

    teach(folder, example, steps=600)


@contextlib.contextmanager
def openenv_server(sessions: int) -> Iterator[str]:
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class Say(Action):
        message: str

    class Said(Observation):
        message: str

    class Digit(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = property(lambda self: State())

        def reset(self, seed: int = 0, **_: Any) -> Said:
            return Said(message=f"{100 + seed}?")

        def step(self, action: Say, **_: Any) -> Said:
            return Said(message="", reward=float(action.message == "2"), done=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_fastapi_app(Digit, Say, Said, sessions), log_level="critical"))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True


def main(steps: int = 60) -> None:
    """`steps` are of the GEM game. The others take four."""
    print("| adapter | steps | reward before | after | largest log-prob gap |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, openenv_server(sessions=24) as url:
        folder = Path(name)
        save_model(folder)
        rows = ({"prompt": f"{n}?", "answer": "2"} for n in range(100, 900))
        sums = "--data", save_rows(folder / "sums.jsonl", rows)
        remote = "--data", save_rows(folder / "remote.jsonl", ({"seed": n, "url": url} for n in range(800)))
        runs = {
            "gem_game.py:Game": ("--data", "seeds", "--steps", steps, "--eval-every", steps, "--eval-temperature", 1),
            "textarena_game.py:Game": ("--data", "seeds", "--eval-every", 0),
            "openenv_client.py:Remote": (*remote, "--max-episodes", 16),
            "trl_class.py:Counter": sums,
            "openai_client.py:play": sums,
            "openai_agents.py:play": sums,
        }
        common = "--model", folder, "--engine", "transformers", "--max-prompt-tokens", 64, "--max-new-tokens", 160
        common += "--prompts-per-step", 8, "--steps", 4, "--lr", 3e-4, "--max-staleness", 0, "--reward-workers", 1
        for adapter, flags in runs.items():
            out = folder / adapter.partition(".")[0]
            kind = "--episode" if adapter.endswith(":play") else "--env"
            python("train.py", *common, kind, ADAPTERS / adapter, *flags, "--out", out)
            lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
            assert not any(line.get("reward_errors") for line in lines), adapter
            rewards = [line.get("eval_reward", line.get("sampled_reward")) for line in (lines[0], lines[-1])]
            gap = max(line.get("logprob_gap", 0) for line in lines)
            print(f"| {adapter} | {lines[-1]['step']} | {rewards[0]:.2f} | {rewards[1]:.2f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
