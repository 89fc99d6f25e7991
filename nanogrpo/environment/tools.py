"""--tools and --env, in a worker: the user's functions are described, and called for a turn of the model's."""

import inspect
import json
import pickle
import re
from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from nanogrpo.environment.worker import UserCall, explain, find_function, outcomes
from nanogrpo.errors import EndEpisode, UserError

Tools = dict[str, Callable[..., Any]]  # by name
ENV = "--env"  # the environment's name among them


class Described(NamedTuple):
    """The model gives the parameters that a tool's docstring describes, and we give the others."""

    schema: dict[str, Any]  # the environment's is empty
    ours: dict[str, bool]  # by name, whether it is required
    takes_any: bool = False  # the environment has **kwargs


class ToolResult(NamedTuple):
    text: str  # for the model, unless it ends the episode
    outcome: str = "ok"  # or "malformed", "error" or "time-out"
    state: bytes | None = None  # pickled, since only the workers know the classes in it
    ends_episode: bool = False


def load_tools(specs: tuple[str, ...], env: str | None = None) -> Tools:
    tools: Tools = {}
    flagged = [("--tools", spec) for spec in specs] + ([(ENV, env)] if env else [])
    for flag, spec in flagged:
        place, _, function = spec.rpartition(":")
        name = ENV if flag == ENV else function
        if not place or not function.isidentifier() or name in tools:
            raise UserError(f"{flag} takes file.py:function or module:function, each name once, and not {spec}.")
        tools[name] = find_function(place, function)
    return tools


def describe_tools(tools: Tools) -> dict[str, Described] | UserError:
    described = {}
    for name, function in tools.items():
        try:
            described[name] = _describe_env(function) if name == ENV else _describe(name, function)
        except Exception as error:
            return UserError(f"the tool {name} needs type hints and a docstring with an Args: section. {error}")
    return described


def _describe_env(function: Callable[..., Any]) -> Described:
    every = inspect.signature(function).parameters.values()
    named = {
        one.name: one.default is one.empty for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    return Described({}, named, takes_any=any(one.kind is one.VAR_KEYWORD for one in every))


def _describe(name: str, function: Callable[..., Any]) -> Described:
    # Here, so that the process from which workers are forked stays small.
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
    return Described(get_json_schema(shown), ours)


def call_tool(name: str, arguments: dict[str, Any], most_chars: int, tools: Tools) -> Any:
    """Gives a list of one ToolResult."""
    kind = CallOfEnv if name == ENV else CallOfTool
    return outcomes([kind(tools[name], arguments, most_chars)])


class CallOfTool(UserCall):
    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], most_chars: int) -> None:
        self.function = function
        self.arguments = arguments
        self.most_chars = most_chars
        self.keeps_state = isinstance(arguments.get("state"), bytes)  # the model's own arguments are never bytes
        self.error: BaseException | None = None
        super().__init__()

    def invoke(self) -> Any:
        if self.keeps_state:
            self.arguments["state"] = pickle.loads(self.arguments["state"]) if self.arguments["state"] else {}
        return self.function(**self.arguments)

    def fail(self, error: BaseException) -> None:
        self.error = error

    def result(self) -> ToolResult:
        return ToolResult(cut_to(_as_text(self.value), self.most_chars))

    def outcome(self) -> ToolResult:
        if self.error is None or isinstance(self.error, EndEpisode):
            try:
                result = ToolResult(str(self.error), ends_episode=True) if self.error else self.result()
                return result._replace(state=pickle.dumps(self.arguments["state"]) if self.keeps_state else None)
            except Exception as error:
                self.error = error
        outcome = "time-out" if isinstance(self.error, TimeoutError) else "error"
        return ToolResult(cut_to(f"Error: {explain(self.error)}", self.most_chars), outcome)


class CallOfEnv(CallOfTool):
    def result(self) -> ToolResult:
        if not isinstance(self.value, str | None):
            raise TypeError(f"it returned the type {type(self.value).__name__}, and not the user's message or None")
        return ToolResult(str(self.value or "").encode(errors="replace").decode(), ends_episode=self.value is None)


def _as_text(value: Any) -> str:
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
