"""How idle the ranks are while a tool takes a second, and what a turn costs the coordinator: python -m bench.tools"""

import json
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

from bench.jobs import python, train
from testbed.rows import save_rows
from testbed.tool_task import make_task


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
