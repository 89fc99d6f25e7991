"""The generated tasks: held-out prompts are held out, and the puzzles can be solved."""

import re
from collections import Counter
from fractions import Fraction
from itertools import permutations

from test_sources import load

from nanogrpo.data.tasks import addition, countdown
from nanogrpo.rewards import countdown_reward


def solve(terms, target):
    """Brute force over (value, expression) pairs."""
    if len(terms) == 1:
        return terms[0][1] if terms[0][0] == target else None
    for i, j in permutations(range(len(terms)), 2):
        (a, left), (b, right) = terms[i], terms[j]
        rest = [term for k, term in enumerate(terms) if k not in (i, j)]
        for sign, value in {"+": a + b, "-": a - b, "*": a * b, **({"/": Fraction(a, b)} if b else {})}.items():
            if found := solve([*rest, (value, f"({left} {sign} {right})")], target):
                return found
    return None


def test_addition_holds_out_pairs_in_both_orders():
    pairs = []
    for rows in addition():
        terms = [tuple(map(int, re.fullmatch(r"What is (\d\d) \+ (\d\d)\?", row["prompt"]).groups())) for row in rows]
        assert [row["answer"] for row in rows] == [str(a + b) for a, b in terms]
        assert len(set(terms)) == len(rows)
        pairs.append({tuple(sorted(pair)) for pair in terms})
    train, held_out = pairs
    assert len(held_out) == 200 and not train & held_out
    assert train | held_out == {(a, b) for a in range(10, 50) for b in range(a, 50)}


def test_countdown_puzzles_are_distinct_graded_and_solvable():
    train, held_out = countdown()
    assert len({(row["answer"], *sorted(row["numbers"])) for row in train + held_out}) == 10_200
    assert Counter(len(row["numbers"]) for row in held_out[:60]) == {2: 10, 3: 20, 4: 10, 5: 10, 6: 10}
    for row in [row for row in held_out if len(row["numbers"]) < 5] + [held_out[4]]:
        assert list(map(int, re.findall(r"\d+", row["prompt"]))) == [*row["numbers"], int(row["answer"])]
        expression = solve([(n, str(n)) for n in row["numbers"]], int(row["answer"]))
        assert countdown_reward(f"<answer>{expression}</answer>", row["answer"], row["numbers"]) == 1


def test_a_task_gets_no_instruction_and_ignores_the_seed():
    one, other = load("addition"), load("countdown", seed=5, eval_data=("addition",))
    held_out = [prompt.text for prompt in one.evaluations["addition-test"]]
    assert held_out == [f"<s>[user]{row['prompt']}[assistant]" for row in addition()[1]]
    assert held_out == [prompt.text for prompt in other.evaluations["addition-test"]]
    assert other.rewards == {"countdown": ("countdown",), "addition-test": ("addition",)}
