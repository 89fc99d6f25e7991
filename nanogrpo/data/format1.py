"""How version 0.1 made a row's turns and target, faults included. Nothing is scored with it.

The runs that it started name their data by a digest of prompts and these targets. With this they still resume.
"""

import json
import re

from nanogrpo.data.cells import Messages, as_text, get, solution_turn, text_in
from nanogrpo.data.chat import ASK_FOR_TAGS
from nanogrpo.data.columns import Columns
from nanogrpo.data.readers import Row
from nanogrpo.data.targets import LETTERS, options_in
from nanogrpo.environment.answers import boxes, final_answer
from nanogrpo.environment.grader import LETTERED, NUMBER

NAMED_A_FORMAT = re.compile(r"""\\boxed(?!\{[^{}]{0,40}[\d\\])|<answer>|####|["'`]A(?:nswer)?:|Answer:[ \t]*\S""")


def old_turns(now: Messages, without_request: Messages) -> list[tuple[str, str]]:
    """It asked for a box only where the row itself seemed to name no format."""
    asked_for_nothing = NAMED_A_FORMAT.search(text_in(without_request)) and ASK_FOR_TAGS not in text_in(now)
    return [(turn["role"], turn["content"]) for turn in (without_request if asked_for_nothing else now)]


def old_target(row: Row, columns: Columns, question: str) -> str | None:
    value = get(row, columns.answer) if columns.answer else solution_turn(get(row, columns.prompt))
    choices = get(row, columns.choices)
    if isinstance(choices, list) and isinstance(get(row, columns.prompt), str):
        if type(value) is int and 0 <= value < len(choices):
            value = LETTERS[value]
        elif value in choices and value not in list(LETTERS[: len(choices)]):
            value = LETTERS[choices.index(value)]
    text = as_text(value)
    if text is None:
        return None
    if (lettered := LETTERED.match(text)) and options_in(question):
        return lettered["letter"]
    if text[0] in "[{" and (isinstance(value, dict | list) or _is_json_of_objects(text)):
        return text
    last_line = text.rpartition("\n")[2]
    if "####" in last_line or (last_line.startswith(("A:", "Answer:")) and last_line != text):
        target = final_answer(last_line) or text
        return target.replace(",", "") if NUMBER.fullmatch(target) else target
    in_braces = [content.strip() for _, end, content in boxes(text) if text[end - 1] == "}"]
    return (in_braces[-1] if in_braces else None) or text


def _is_json_of_objects(text: str) -> bool:
    try:
        return bool(re.match(r'(\[\s*)?\{\s*"', text) and json.loads(text))
    except (ValueError, RecursionError):
        return False
