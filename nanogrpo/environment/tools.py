"""A user's function as a tool: its schema for the model, and its result as text."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from nanogrpo.errors import UserError


class Tool(NamedTuple):
    """The model gives the parameters that a tool's docstring describes, and we give the others."""

    schema: dict[str, Any]
    ours: dict[str, bool]


def parameters_of(function: Callable[..., Any]) -> dict[str, bool]:
    """By name, whether each is required. ** stands for any other keyword."""
    every = inspect.signature(function).parameters.values()
    named = {
        one.name: one.default is one.empty for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    return named | {"**": False} if any(one.kind is one.VAR_KEYWORD for one in every) else named


def describe_tool(name: str, function: Callable[..., Any]) -> Tool:
    if inspect.isclass(function):
        raise UserError(f"the tool {name} is a class. Give it as --env, and its public methods become tools.")
    try:
        return _describe(name, function)
    except Exception as error:
        raise UserError(f"the tool {name} needs type hints and a docstring with an Args: section. {error}") from error


def _describe(name: str, function: Callable[..., Any]) -> Tool:
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    docstring = inspect.getdoc(function) or ""
    documented = parse_google_format_docstring(docstring)[1] or {}
    signature = inspect.signature(function)
    named = [one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    ours = {one.name: one.default is one.empty for one in named if one.name not in documented}
    for one in ours:  # or a column, such as the answer, would be handed to it unasked
        if typed := re.search(rf"(?m)^\s*({one} ?\(.*?\)) ?:", docstring):
            raise ValueError(f"Write '{one}:' for '{typed[1]}:', without the type in brackets.")
        if re.search(rf"(?m)^\W*(param (\w+ )?)?{one}\W* ?[:(-]", docstring):
            raise ValueError(f"It describes {one} in another way.")
    shown: Any = lambda: None  # noqa: E731  # the function as the model is to know it
    shown.__name__ = name
    shown.__doc__ = docstring
    shown.__signature__ = signature.replace(parameters=[one for one in named if one.name in documented])
    hints = get_type_hints(function)
    shown.__annotations__ = {one: hint for one, hint in hints.items() if one in (*documented, "return")}
    return Tool(get_json_schema(shown), ours)


def result_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json.dumps(_without_numpy(value), ensure_ascii=False, default=str)
    return str(_without_numpy(value) if type(value) is tuple else value)


def _without_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_numpy(key): _without_numpy(one) for key, one in value.items()}
    if isinstance(value, np.ndarray):
        return list(map(_without_numpy, value)) if value.ndim else _without_numpy(value[()])
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_numpy, value))
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 stays 0.1
    return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else value


def cut_to(text: str, most_chars: int) -> str:
    if len(text) > most_chars:
        text = f"{text[: most_chars // 2]}\n[cut to {most_chars:,} characters]\n{text[-most_chars // 2 :]}"
    return text.encode(errors="replace").decode()  # half a Unicode character cannot be tokenized
