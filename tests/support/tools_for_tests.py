"""Tools that behave, and tools that do not."""

import asyncio
import os
import subprocess
import time


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, times: int = 1, seconds: float = 0.0) -> str:
    """Say it again.

    Args:
        text: What to say.
        times: How often.
        seconds: After how long.
    """
    await asyncio.sleep(seconds)
    return text * times


class Tally:
    """The coordinator cannot import it."""

    calls = 0


def count(state: dict, city: str) -> dict:
    """Count this sample's calls."""
    state.setdefault("tally", Tally()).calls += 1
    return {"city": city, "calls": state["tally"].calls}


def fail(how: str) -> str:
    """Go wrong.

    Args:
        how: In which way.
    """
    if how == "crash":
        os._exit(3)
    if how == "hang":
        subprocess.Popen(["sleep", "612.5"])
        time.sleep(600)
    raise ValueError("no such thing")


def untyped(x):
    """It has no type hint.

    Args:
        x: Anything.
    """


def submit(answer: str):
    """The row's answer must not be handed to this one.

    :param answer: The model's.
    """


def bracketed(query: str):
    """Its type is in the docstring too.

    Args:
        query (str): The word.
    """


def look(answer: str, marks: str) -> str:
    """As testbed.tool_task.look, but while the file `marks` exists it hangs, with a child of its own."""
    if os.path.exists(marks):
        subprocess.Popen(["sleep", "600"])
        with open(marks, "a") as file:
            file.write("x")
        time.sleep(600)
    return answer
