"""What a row's cell holds: text, a list or an object, or messages, however the file spells them."""

import ast
import json
import re
import warnings
from decimal import Decimal
from itertools import chain
from typing import Any

from nanogrpo.data.readers import fold

Messages = list[dict[str, Any]]
Key = tuple[str, ...]  # a column, and the fields to follow inside it

NO_PROMPT = "no prompt"
NOT_TEXT = "its prompt or answer is bytes that are not UTF-8"
# A stand-in that a template can render, until its row is withheld. Mistral's asks for an id of nine characters.
BROKEN_CALL = {"id": "000000000", "type": "function", "function": {"name": "(broken)", "arguments": {}}}
ROLES = {"human": "user", "gpt": "assistant"}
ROLE_LABEL = re.compile(r"^(system|user|assistant):(?: |$)", re.MULTILINE)
PACKED = re.compile(r"""\s*(\[\s*[{"']|\{\s*["'])""")
PACKED_MESSAGES = re.compile(r"""\s*(\[\s*\{\s*["'](role|content|from)|\{\s*["']role)["']\s*:""")
# NumPy prints a list with no commas, and Python would join its texts into one.
ITEM_OF_A_LIST = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?""")


class Unusable(Exception):
    """This row cannot be trained on. It is dropped, and counted under the message."""


def get(value: Any, key: Key | None) -> Any:
    for name in key or ():
        value = unpacked(value)
        if not isinstance(value, dict):
            return None
        value = value[name] if name in value else next((value[k] for k in value if fold(k) == fold(name)), None)
    return value if key else None


def unpacked(value: Any) -> Any:
    """ROLL's files keep lists and objects as JSON text, and pandas writes them to CSV as Python prints them."""
    if not (isinstance(value, str) and PACKED.match(value)):
        return value
    for parse in json.loads, _python_literal:
        try:
            result = parse(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        if isinstance(result, list) or (isinstance(result, dict) and all(isinstance(key, str) for key in result)):
            return result
    return value


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(ITEM_OF_A_LIST.sub(lambda item: item[1] + ("," if item[2] else ""), text.strip()))


def as_text(value: Any) -> str | None:
    """Text stays as it is, so that 073 and 1/2 survive."""
    if isinstance(value, list) and len(value) <= 1:
        return as_text(value[0]) if value else None
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float):  # a column with one gap or one fraction turns 18 into 18.0, and the gap into NaN
        return None if value != value else format(Decimal(repr(value)).normalize(), "f")
    return None if value is None else str(value).strip() or None


def is_filled(value: Any) -> bool:
    return value == value and value not in (None, "", [], {}, "[]", "null")


def turns(value: Any) -> Messages | None:
    value = unpacked(value)
    found = [value] if isinstance(value, dict) else value
    is_chat = isinstance(found, list) and all(isinstance(t, dict) and ("role" in t or "from" in t) for t in found)
    return found if is_chat else None


def unflattened(text: str) -> Messages | str:
    before, *pieces = ROLE_LABEL.split(text)
    labelled = [{"role": role, "content": content.strip()} for role, content in zip(pieces[::2], pieces[1::2])]
    return text if before else labelled


def role_of(turn: dict[str, Any]) -> str:
    role = str(turn.get("role", turn.get("from"))).strip().lower()
    return ROLES.get(role, role)


def message(turn: dict[str, Any]) -> dict[str, Any]:
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):  # many chat templates render a list of parts as nothing
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise Unusable("a message has a part that is not text")
        content = "\n".join(parts)
    if isinstance(content, bytes):
        raise Unusable(NOT_TEXT)
    more = {key: value for key, value in turn.items() if key not in ("from", "value") and value is not None}
    if calls := unpacked(more.pop("tool_calls", None)):
        more["tool_calls"] = [_call(unpacked(call)) for call in (calls if isinstance(calls, list) else [calls])]
    return {**more, "role": role_of(turn), "content": "" if content is None else str(content)}


def _call(call: Any) -> dict[str, Any]:
    """OpenAI's format has a call's arguments as JSON text, which a server decodes for the chat template."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return BROKEN_CALL
    arguments = function.get("arguments")
    arguments = unpacked(arguments) if is_filled(arguments) and arguments != "{}" else {}
    if not isinstance(arguments, dict):
        return BROKEN_CALL
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def with_text(value: Any) -> Any:
    """Older writers of Parquet store text as bytes. Those that are not UTF-8 stay bytes."""
    if isinstance(value, dict):
        return {key: with_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(with_text, value))
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeError:
        return value


def is_nested(value: dict[str, Any], depth: int) -> bool:
    """Whether it holds lists or objects more than `depth` deep."""
    level: list[Any] = [value]
    for _ in range(depth):
        inside = chain.from_iterable(one.values() if isinstance(one, dict) else one for one in level)
        level = [one for one in inside if isinstance(one, (dict, list))]
        if not level:
            return False
    return True


def without_nulls(value: Any) -> Any:
    """Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def solution_turn(value: Any) -> str | None:
    last = (turns(value) or [{}])[-1]
    return message(last)["content"] if last.get("role", last.get("from")) in ("assistant", "gpt") else None


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def text_in(messages: Messages) -> str:
    return "\n".join(turn["content"] for turn in messages)


def question_of(prompt: str | Messages) -> str:
    """The user's last turn."""
    return prompt if isinstance(prompt, str) else prompt[_last_user_turn(prompt)]["content"]


def with_question(prompt: Messages, question: str) -> Messages:
    index = _last_user_turn(prompt)
    return [*prompt[:index], {**prompt[index], "content": question}, *prompt[index + 1 :]]


def _last_user_turn(prompt: Messages) -> int:
    return max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=len(prompt) - 1)
