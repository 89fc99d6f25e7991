"""SFT's tokens a second on long rows, against TRL's SFTTrainer in one process each: python -m bench.sft

Both take the same conversations and compute the loss on the answers alone. The first step is left out.
"""

import random
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from bench.jobs import MODEL, TRL_ON_CPU, train
from testbed.rows import save_rows

ROWS_PER_STEP = 2
WORDS = "the sum of two numbers is even when both are odd so we check each case".split()


def trl_seconds(rows: list[dict[str, Any]], out: str) -> float:
    """A row at a time, so that it computes no padding."""
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    settings = SFTConfig(
        out,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ROWS_PER_STEP,
        num_train_epochs=1,
        max_length=None,
        **TRL_ON_CPU,
    )
    pairs = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]
    SFTTrainer(MODEL, settings, train_dataset=Dataset.from_list(pairs), callbacks=[Clock()]).train()
    return ends[-1] - ends[0]


def main(tokens: int = 2048, steps: int = 2) -> None:
    answers = [" ".join(random.Random(seed).choices(WORDS, k=tokens)) for seed in range(ROWS_PER_STEP * steps)]
    rows = [
        {"messages": [{"role": "user", "content": f"Write text {number}."}, {"role": "assistant", "content": answer}]}
        for number, answer in enumerate(answers)
    ]
    timed_tokens = len(AutoTokenizer.from_pretrained(MODEL).encode(answers[0])) * ROWS_PER_STEP * (steps - 1)
    with tempfile.TemporaryDirectory() as folder:
        save_rows(data := Path(folder, "rows.jsonl"), rows)
        flags = "--model", MODEL, "--loss", "sft", "--data", data, "--prompts-per-step", ROWS_PER_STEP, "--steps", steps
        ours = sum(line["step_seconds"] for line in train(*flags, "--max-new-tokens", tokens + 64)[1:])
        theirs = trl_seconds(rows, folder)
    print(f"TRL {timed_tokens / theirs:.0f}, nanogrpo {timed_tokens / ours:.0f}, a ratio of {theirs / ours:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
