"""A task for a tiny model: sort up to 12 digits.

It is taught on up to 7, from answers with slips in them. So a reward can mend the short ones, and the longest stay out
of its reach, as some of any real data set's prompts do.
"""

import random
from pathlib import Path
from typing import Any

from nanogrpo.tiny import save_tokenizer, teach

LONGEST = 12
LONGEST_TAUGHT = 7


def is_right(response: str, answer: str) -> float:
    return float(response == answer)


def draw_row(chance: random.Random, longest: int) -> dict[str, str]:
    digits = chance.choices("0123456789", k=chance.randint(3, longest))
    return {"prompt": "".join(digits), "answer": "".join(sorted(digits))}


def distinct_rows(count: int, longest: int = LONGEST) -> list[dict[str, str]]:
    chance = random.Random(1)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < count:
        row = draw_row(chance, longest)
        rows[row["prompt"]] = row
    return list(rows.values())


def tokens_of(tokenizer: Any, row: dict[str, str]) -> list[int]:
    return tokenizer.encode(f"<|im_start|>u{row['prompt']}<|im_end|><|im_start|>a{row['answer']}<|im_end|>")


def save_model(folder: Path, steps: int, slips: float, **shape: Any) -> Path:
    """That share of the digits in its teacher's answers are one too high."""
    tokenizer = save_tokenizer(folder)
    chance = random.Random(0)

    def example(step: int) -> list[int]:
        row = draw_row(chance, LONGEST_TAUGHT)
        answer = "".join(str((int(digit) + (chance.random() < slips)) % 10) for digit in row["answer"])
        return tokens_of(tokenizer, row | {"answer": answer})

    teach(folder, example, steps, **shape)
    return folder


def expected_reward(model: Any, tokenizer: Any, rows: list[dict[str, str]]) -> float:
    """At temperature 1. It is the probability of the one right response, so it needs no sampling."""
    import torch

    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokens_of(tokenizer, row)) for row in rows], True)
    with torch.no_grad():
        logprobs = model(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    lengths = [len(row["prompt"]) for row in rows]
    return sum(one[length + 4 : 2 * length + 5].sum().exp().item() for one, length in zip(logprobs, lengths)) / len(
        rows
    )
