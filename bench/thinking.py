"""The tokens that --thinking-budget saves on the way to a fixed held-out reward: python -m bench.thinking

The model is that of --recipe tiny, but it thinks too long: it checks a pair that it has found again and again. Each
arm picks its length on one seed, is run on four others, and is evaluated as it samples.
"""

import random
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from bench.jobs import train
from nanogrpo import tiny
from nanogrpo.data.tasks import EVALUATION_PROMPTS

TARGET = 0.35
LR = 3e-4  # better than 1e-3 for both arms
LENGTHS = {"--max-new-tokens": (24, 32, 48), "--thinking-budget": (12, 16, 24)}
CHECKS_AGAIN = 0.9  # the chance, after each check


def save_model(folder: Path) -> None:
    tokenizer = tiny.save_tokenizer(folder, ["<think>", "</think>", "\n\n"])
    chance = random.Random(0)

    def example(step: int) -> list[int]:
        prompt = tiny.search_row(chance)["prompt"]
        thinking, _, answer = tiny.search_solution(prompt, chance, patience=0.6).partition("\n")
        while thinking.endswith("y") and chance.random() < CHECKS_AGAIN and len(thinking) < 72:
            thinking += thinking[-4:]
        return tokenizer.encode(f"<|im_start|>u{prompt}<|im_end|><|im_start|>a{thinking}\n{answer}<|im_end|>")

    tiny.teach(folder, example, steps=800)


def tokens_to_target(*flags: object) -> tuple[float, float, bool]:
    """Also the reward at the start, and whether the target was missed. Such a run is charged all of its tokens."""
    lines = train("--recipe", "tiny", "--lr", LR, "--steps", 30, "--eval-every", 2, "--eval-samples", 2, *flags)
    evaluated = [2 * EVALUATION_PROMPTS * line.get("eval/search-test/response_length", 0) for line in lines]
    # An evaluation's tokens are counted with the next step's.
    tokens = np.cumsum([line.get("generated_tokens", 0) - spent for line, spent in zip(lines, [0, *evaluated])])
    reached = [spent for spent, line in zip(tokens, lines) if line.get("eval_reward", 0) >= TARGET]
    return (reached or [tokens[-1]])[0], lines[0]["eval_reward"], not reached


def main() -> None:
    print("| arm | reward at the start | k tokens | missed |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        for flag, lengths in LENGTHS.items():
            tried = {length: tokens_to_target("--model", folder, flag, length, "--seed", 100) for length in lengths}
            length = min(tried, key=lambda length: (tried[length][2], tried[length][0]))
            runs = [tokens_to_target("--model", folder, flag, length, "--seed", seed) for seed in range(4)]
            tokens, starts, missed = zip(*runs)
            spent = f"{fmean(tokens) / 1000:.0f} ± {stdev(tokens) / 2000:.0f}"
            print(f"| {flag} {length} | {fmean(starts):.2f} | {spent} | {sum(missed)} |", flush=True)


if __name__ == "__main__":
    main()
