"""Generated tasks. Each returns its training rows and its evaluation rows: disjoint, and the same in every run."""

import random
from collections.abc import Callable
from itertools import combinations_with_replacement

from nanogrpo.data.readers import Row
from nanogrpo.tiny import search_row, search_solution

EVALUATION_PROMPTS = 200
COUNTDOWN_PROMPTS = 10_000
# How many numbers, the largest, and the operations behind the target. A weak model learns from the first levels.
COUNTDOWN_LEVELS = ((2, 99, "+-*"), (3, 20, "+-"), (3, 50, "+-*/"), (4, 50, "+-*/"), (5, 75, "+-*/"), (6, 99, "+-*/"))


def addition() -> tuple[list[Row], list[Row]]:
    """Sums of two numbers from 10 to 49. If a + b is held out, b + a is not trained on either."""
    rng = random.Random(0)
    pairs = list(combinations_with_replacement(range(10, 50), 2))
    rng.shuffle(pairs)
    held_out = [rng.choice([(a, b), (b, a)]) for a, b in pairs[:EVALUATION_PROMPTS]]
    train = sorted({pair for a, b in pairs[EVALUATION_PROMPTS:] for pair in [(a, b), (b, a)]})
    rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in held_out + train]
    return rows[EVALUATION_PROMPTS:], rows[:EVALUATION_PROMPTS]


def countdown() -> tuple[list[Row], list[Row]]:
    """Reach a target from a few numbers. The levels take turns, so any first few rows have them all."""
    rng = random.Random(0)
    puzzles: dict[tuple[int, ...], Row] = {}
    while len(puzzles) < EVALUATION_PROMPTS + COUNTDOWN_PROMPTS:
        count, largest, operations = COUNTDOWN_LEVELS[len(puzzles) % len(COUNTDOWN_LEVELS)]
        numbers = rng.choices(range(1, largest + 1), k=count)
        target = _combine(numbers, operations, rng)
        if 0 < target < 1000:
            rng.shuffle(numbers)
            prompt = (
                f"Using the numbers {', '.join(map(str, numbers))}, write an expression that equals {target}. "
                "Use each number exactly once, with + - * / and parentheses. "
                "Put the final expression between <answer> and </answer>."
            )
            puzzles.setdefault(
                (target, *sorted(numbers)), {"prompt": prompt, "answer": str(target), "numbers": numbers}
            )
    rows = list(puzzles.values())
    return rows[EVALUATION_PROMPTS:], rows[:EVALUATION_PROMPTS]


def _combine(numbers: list[int], operations: str, rng: random.Random) -> int:
    """The value of a random expression that uses every number once, so that each puzzle has a solution."""
    if len(numbers) == 1:
        return numbers[0]
    cut = rng.randrange(1, len(numbers))
    low, high = sorted([_combine(numbers[:cut], operations, rng), _combine(numbers[cut:], operations, rng)])
    quotient = high // low if low and high % low == 0 else high - low
    return {"+": high + low, "-": high - low, "*": high * low, "/": quotient}[rng.choice(operations)]


def search() -> tuple[list[Row], list[Row]]:
    """That of --recipe tiny."""
    rng = random.Random(1)
    rows = list({row["prompt"]: row for row in (search_row(rng) for _ in range(5000))}.values())
    rows = [row | {"solution": search_solution(row["prompt"], rng, patience=1)} for row in rows]  # for --loss sft
    return rows[EVALUATION_PROMPTS:], rows[:EVALUATION_PROMPTS]


def seeds() -> tuple[list[Row], list[Row]]:
    """For an environment that makes up its own problems, in reset(seed)."""
    rows = [{"seed": seed} for seed in range(EVALUATION_PROMPTS + COUNTDOWN_PROMPTS)]
    return rows[EVALUATION_PROMPTS:], rows[:EVALUATION_PROMPTS]


TASKS: dict[str, Callable[[], tuple[list[Row], list[Row]]]] = {
    "countdown": countdown,
    "addition": addition,
    "search": search,
    "seeds": seeds,
}
