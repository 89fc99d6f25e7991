"""How idle the ranks are while a tool takes a second: python -m bench.tools

A tiny model is taught the format of a call, and to make one now and then. Its task is to say a digit that only the tool
knows. tests/runtime/test_tools.py trains the same model.
"""

import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

from bench.jobs import python, train
from nanogrpo.tiny import save_rows, save_tokenizer, teach

CALL = {"function": {"name": "look", "arguments": {}}}


def look(answer: str, seconds: float = 0) -> str:
    """Look up the digit."""
    time.sleep(seconds)
    return answer


def is_right(last_turn: str, answer: str) -> float:
    return float(last_turn == answer)


def make_task(folder: Path, calling_share: float, seconds: float = 0) -> list[Any]:
    """Write the model and the data. Returns the flags that train on them."""
    _teach(folder, calling_share)
    chance = random.Random(0)
    for name, numbers in ("train", range(100, 900)), ("test", range(900, 1000)):
        rows = ({"prompt": f"{n}?", "answer": str(chance.randrange(10)), "seconds": seconds} for n in numbers)
        save_rows(folder / f"{name}.jsonl", rows)
    return [
        *("--model", folder, "--data", folder / "train.jsonl", "--tools", f"{__file__}:look"),
        *("--reward", f"{__file__}:is_right", "--reward-workers", 1, "--max-prompt-tokens", 32, "--max-new-tokens", 64),
    ]


def _teach(folder: Path, calling_share: float) -> None:
    tokenizer = save_tokenizer(folder, [json.dumps(CALL["function"])])  # one token, so that teaching takes seconds
    chance = random.Random(0)

    def example(step: int) -> list[int]:
        share = 0.9 if step < 300 else calling_share  # first it must learn to repeat a result
        digit = str(chance.randrange(10))
        call = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": digit}]
        turns = [{"role": "user", "content": f"{chance.randrange(100, 900)}?"}]
        turns += [*(call if chance.random() < share else []), {"role": "assistant", "content": digit}]
        return tokenizer.encode(tokenizer.apply_chat_template(turns, tools=[CALL], tokenize=False))

    teach(folder, example, steps=400)


def _widen(folder: Path, width: int) -> None:
    """Pad the MLPs with zeros. The model says the same, but a token costs more."""
    import torch.nn.functional as F
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    extra = width - config["intermediate_size"]
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if ".mlp." in name]:
        weights[name] = F.pad(weights[name], (0, extra) if "down_proj" in name else (0, 0, 0, extra))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": width}))


def coordinators_time(folder: Path) -> None:
    """Its CPU time for a turn, through rollout.py. The engine is a stand-in, which ends each turn at once."""
    print("| episodes | turns in each | the coordinator's CPU, ms a turn |\n|---|---|---|")
    for episodes, turns in (1280, 8), (12800, 8), (16, 800):
        save_rows(folder / "seeds.jsonl", ({"seed": seed, "turns": turns} for seed in range(episodes // 8)))
        flags = "--model", folder, "--data", folder / "seeds.jsonl", "--env", f"{__file__}:Talker", "--max-turns", turns
        script = "from bench.tools import timed_rollout; timed_rollout()"
        output = python("-c", script, *flags, "--max-new-tokens", 8000, "--out", folder / f"{episodes}-{turns}")
        seconds = float(output.partition("CPU seconds:")[2].split()[0])
        print(f"| {episodes:,} | {turns} | {1000 * seconds / episodes / turns:.2f} |", flush=True)


class Talker:
    async def reset(self, turns: int) -> str:
        self.left = turns
        return "Go."

    async def step(self, action: str) -> tuple[str, float, bool]:
        self.left -= 1
        return "On.", 0, not self.left


def timed_rollout() -> None:
    from unittest.mock import Mock, patch

    from nanogrpo.config import parse
    from nanogrpo.coordinator import Coordinator
    from nanogrpo.rollout import rollout
    from nanogrpo.sampler import Output

    requests: list[int] = []
    engine = Mock(spec=["submit", "step", "close"], submit=lambda request, *_, **__: requests.append(request))
    engine.step = lambda: [Output(requests.pop(), [257], [0.0], True) for _ in range(len(requests))]

    def timed(coordinator: Coordinator, run: Any = Coordinator.run) -> None:
        started = time.process_time()
        run(coordinator)
        print("CPU seconds:", time.process_time() - started, flush=True)

    with patch("nanogrpo.rollout.build_engine", lambda job: engine), patch.object(Coordinator, "run", timed):
        rollout(parse())


def main(widths: tuple[int, ...] = (128, 16384)) -> None:
    print("| MLP width | samples in flight | idle share | tool calls a sample | step, s |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        task = make_task(Path(folder), calling_share=0.5, seconds=1)
        for width, prompts, staleness in ((width, 32, 4) for width in widths):
            _widen(Path(folder), width)
            flags = "--prompts-per-step", prompts, "--max-staleness", staleness, "--tool-workers", 1280, "--steps", 20
            lines = train(*task, *flags, "--keep-flat-groups", "--engine", "vllm", ranks=2)[5:15]  # the steady part
            seconds = sum(line["step_seconds"] for line in lines)
            idle = sum(line["idle_share"] * line["step_seconds"] for line in lines) / seconds
            calls = fmean(line["tool_calls"] for line in lines if "tool_calls" in line)
            in_flight = 8 * prompts * (staleness + 1)
            print(f"| {width:,} | {in_flight:,} | {idle:.1%} | {calls:.2f} | {seconds / len(lines):.1f} |", flush=True)
        config = json.loads(Path(folder, "config.json").read_text())
        Path(folder, "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**14}))
        coordinators_time(Path(folder))


if __name__ == "__main__":
    tyro.cli(main)
