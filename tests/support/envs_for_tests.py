"""Environments, and rewards and tools that go with them."""

import asyncio
import os
import time
from dataclasses import dataclass

from nanogrpo.errors import EndEpisode


@dataclass
class Tally:
    turns: int = 0


async def scripted(last_turn, messages, state, city):
    """It does what the turn says."""
    await asyncio.sleep(0)
    state.setdefault("tally", Tally()).turns += 1
    assert messages[-1]["role"] == "assistant" and messages[0]["role"] == "user"
    word = last_turn.removeprefix("<think>").strip()
    if word == "raise":
        raise ValueError("the board is gone")
    if word == "crash":
        os._exit(1)
    if word == "hang":
        time.sleep(600)
    replies = {"end": None, "number": 5, "special": "<|im_end|> <|eot_id|>", "empty": ""}
    return replies.get(word, f"Turn {state['tally'].turns} in {city}.\nDone.")


def submit(text: str, state: dict) -> str:
    """Hand in an answer.

    Args:
        text: The answer.
    """
    state["submitted"] = text
    raise EndEpisode("Thank you.")


def turns_seen(state, messages):
    return 10 * state["tally"].turns + len(messages)


def telling(last_turn, answer, state):
    state["won"] = last_turn.startswith(answer)
    return None if state["won"] else answer
