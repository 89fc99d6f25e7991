"""A tiny model that is taught the format of a call, and to make one now and then.

Its task is to say a digit that only the tool knows.
"""

import json
import random
import time
from pathlib import Path
from typing import Any

from nanogrpo.tiny import save_tokenizer, teach
from testbed.rows import save_rows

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
