"""Start train.py as a user would, and read what it measured."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For TRL's trainers: fp32, as on our side, and nothing is recomputed, logged or saved.
TRL_ON_CPU: dict[str, Any] = dict(
    gradient_checkpointing=False,
    bf16=False,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    model_init_kwargs={"dtype": "float32"},
)


def python(*args: Any, timeout: float = 3600) -> str:
    result = subprocess.run(
        [sys.executable, *map(str, args)], cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def torchrun(ranks: int) -> list[Any]:
    return ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", ranks] if ranks > 1 else []


def train(*flags: Any, ranks: int = 1) -> list[dict[str, Any]]:
    """The run's metrics, a line for each step."""
    with tempfile.TemporaryDirectory() as out:
        python(*torchrun(ranks), "train.py", "--save-every", 0, "--eval-every", 0, *flags, "--out", out)
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def gsm8k_job(data: str, steps: int) -> list[Any]:
    return [
        *("--model", MODEL, "--data", data, "--reward", "testbed/rewards.py:never_flat", "--reward-workers", 1),
        *("--prompts-per-step", 4, "--group-size", 8, "--max-new-tokens", 192, "--max-prompt-tokens", 320),
        *("--dtype", "float32", "--engine", "vllm", "--steps", steps),
    ]


def tokens_per_second(metrics: list[dict[str, Any]]) -> float:
    return sum(line["response_tokens"] for line in metrics) / sum(line["step_seconds"] for line in metrics)
