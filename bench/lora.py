"""A LoRA step against a full one, through --replay: python -m bench.lora

On a GPU the model is Qwen3-0.6B with random weights. On a CPU it has that model's widths, two layers and few words.
"""

import tempfile
from pathlib import Path
from statistics import median

import torch

from bench.jobs import train
from testbed.replays import save_model, save_rollouts
from testbed.shapes import architecture

GPU = torch.cuda.is_available()
ANSWERS = [8000, 4000, 2000, 2000] if GPU else [800, 400]
ROUNDS = 2


def main() -> None:
    config = architecture("Qwen/Qwen3-0.6B", **{} if GPU else dict(num_hidden_layers=2, vocab_size=4096))
    seconds: dict[str, list[float]] = {"full": [], "LoRA": []}
    with tempfile.TemporaryDirectory() as folder:
        save_model(config, Path(folder))
        replay = save_rollouts(Path(folder), config.vocab_size, prompt_tokens=200, answers=ANSWERS, steps=5)
        for _ in range(ROUNDS):
            for name, flags in ("full", []), ("LoRA", ["--lora-rank", 32]):
                seconds[name] += [line["step_seconds"] for line in train(*replay, *flags)[1:]]
    full, lora = map(median, seconds.values())
    print(f"median step: full {full:.2f} s, LoRA of rank 32 {lora:.2f} s, ratio {lora / full:.2f}")


if __name__ == "__main__":
    main()
