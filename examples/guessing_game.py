"""A game for --env: the model guesses a number, and is told "Higher." or "Lower."

    python examples/guessing_game.py > games.jsonl
    python train.py --data games.jsonl --env examples/guessing_game.py:host --max-turns 6 \\
        --reward examples/guessing_game.py:won --chat-template-kwargs '{"enable_thinking": false}'
"""

import json
import random
import re
from typing import Any


def guess_in(turn: str) -> int | None:
    numbers = re.findall(r"\b[0-9]{1,9}\b", turn.rpartition("</think>")[2])
    return int(numbers[-1]) if numbers else None


def host(last_turn: str, finished: bool, answer: str, state: dict[str, Any]) -> str | None:
    guess = guess_in(last_turn)
    if guess is None or not finished:
        return "Say a number."
    if guess == int(answer):
        state["won"] = True
        return None
    return "Higher." if guess < int(answer) else "Lower."


def won(state: dict[str, Any]) -> float:
    return float(state.get("won", False))


def progress(messages: list[dict[str, str]], answer: str) -> list[float]:
    """A number for each turn: a guess loses if the replies so far had ruled it out. See loss_edits/turn_credit.py."""
    low, high = -1, 10**9
    credits = []
    for guess in (guess_in(message["content"]) for message in messages if message["role"] == "assistant"):
        if guess is None or not low < guess < high:
            credits.append(-1.0)
            continue
        credits.append(0.0)
        low, high = (guess, high) if guess < int(answer) else (low, guess)
    return credits


if __name__ == "__main__":
    for game in range(1, 2001):
        prompt = f"Game {game}. Guess my number from 1 to 100. I will say if it is higher or lower. Give only a number."
        print(json.dumps({"prompt": prompt, "answer": str(random.randint(1, 100))}))
