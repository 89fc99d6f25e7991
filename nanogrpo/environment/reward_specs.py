"""From the words after --reward to functions, each with its weight, its options and its calling convention."""

import ast
import contextlib
import inspect
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, EnumType
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple, get_args

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from nanogrpo.data.readers import fold
from nanogrpo.environment.imports import explain, find_function, outgoing
from nanogrpo.errors import UserError
from nanogrpo.redaction import FROM_ENVIRONMENT, NEXT_OPTION, hide, hide_options
from nanogrpo.rewards import BUILT_IN, math_reward

# What each convention passes whatever the row holds.
OURS = {"response", "last_turn", "prompt", "finished", "response_tokens", "max_new_tokens"}
LIVE = {"state", "environment", "environments", "episode_reward"}  # these exist only in an episode's own worker
TRL = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
VERL = {"data_source", "solution_str", "ground_truth", "extra_info"}


@dataclass(frozen=True)
class Reward:
    """One function, with what its flag and its signature say."""

    name: str
    function: Callable[..., Any]
    weight: float
    options: dict[str, Any]  # further keyword arguments, from the flag
    is_correctness: bool  # the flag says so
    has_taken: set[str] = field(default_factory=set)  # on plain-text rows: "text" or "messages"

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        every = inspect.signature(self.function).parameters.values()
        return {one.name: one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}

    @cached_property
    def takes_any(self) -> bool:
        return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(self.function).parameters.values())

    @property
    def convention(self) -> set[str]:
        if {"prompts", "completions", "completion_ids"}.intersection(self.parameters):
            return TRL
        return VERL if "solution_str" in self.parameters else OURS

    @property
    def columns_needed(self) -> set[str]:
        required = {name for name, one in self.parameters.items() if one.default is one.empty}
        return required - self.convention - OURS - self.options.keys()


class Signature(NamedTuple):
    """What the workers' owner, which imports no reward, needs to know of one."""

    name: str
    weight: float
    columns_needed: set[str]
    takes_group: bool
    is_async: bool
    is_correctness: bool
    live: set[str]  # those of LIVE that it names
    takes_any: bool


def split_options(text: str) -> tuple[str, list[tuple[str, str]]]:
    """Split a source's "thing,key=value,key=value", in whose keys the letter case does not matter."""
    thing, *rest = re.split(NEXT_OPTION, text)
    return thing, [(fold(key), value) for key, value in zip(rest[::2], rest[1::2])]


def load_rewards(specs: dict[str, tuple[str, ...]]) -> dict[str, list[Reward]]:
    """The functions of each source, each under a name of its own."""
    rewards: dict[str, list[Reward]] = {source: [] for source in specs}
    for source, some in specs.items():
        hide_options({"reward": some})
        for spec in some:
            rewards[source].append(_load(spec, [other.name for other in rewards[source]]))
        if sum(reward.is_correctness for reward in rewards[source]) > 1:
            raise UserError(f"several rewards of {source} have correctness=true. Leave it on one.")
    return rewards


def signature_of(reward: Reward) -> Signature:
    return Signature(
        reward.name,
        reward.weight,
        reward.columns_needed,
        takes_group=reward.convention is TRL,
        is_async=any(map(inspect.iscoroutinefunction, [reward.function, type(reward.function).__call__])),
        is_correctness=reward.is_correctness,
        live=LIVE.intersection(reward.parameters),
        takes_any=reward.takes_any,
    )


def _load(spec: str, taken: list[str]) -> Reward:
    target, *rest = re.split(NEXT_OPTION, spec)
    name = target.removesuffix("()").rpartition(":")[2]
    if twins := sum(re.fullmatch(rf"{re.escape(name)}(-\d+)?", other) is not None for other in taken):
        name += f"-{twins + 1}"
    function = _find(target.removesuffix("()"))
    options = dict(_option(target, function, key, text) for key, text in zip(rest[::2], rest[1::2]))
    weight = options.pop("weight", 1.0)
    if not isinstance(weight, int | float) or not abs(weight) < math.inf:
        raise UserError(f"the reward {target} needs a finite number for its weight.")
    is_correctness = options.pop("correctness", False)
    if not isinstance(is_correctness, bool):
        raise UserError(f"the reward {target} takes true or false for correctness.")
    reward = Reward(name, function, weight, options, is_correctness)
    if not reward.takes_any and (unknown := options.keys() - set(reward.parameters)):
        raise UserError(f"the reward {target} has no parameter {min(unknown)}. Leave that option out.")
    if target.endswith("()") or _may_be_factory(reward):
        return _product_of(reward, is_certain=target.endswith("()"))
    return reward


def _may_be_factory(reward: Reward) -> bool:
    """A class, or a function that takes nothing of a response and that has settings or defines a function."""
    if inspect.isclass(reward.function):
        return True
    if (
        reward.takes_any
        or (OURS | LIVE | TRL | VERL | {"messages"}).intersection(reward.parameters)
        or reward.columns_needed
    ):
        return False
    constants = getattr(getattr(reward.function, "__code__", None), "co_consts", ())
    return bool(reward.parameters) or any(map(inspect.iscode, constants))


def _product_of(factory: Reward, is_certain: bool) -> Reward:
    is_certain = is_certain or inspect.isclass(factory.function)
    try:
        product = factory.function(**factory.options)
    except (Exception, SystemExit) as error:
        raise UserError(f"the reward {factory.name} fails with its options: {explain(error)}") from error
    if is_certain and not callable(product):
        shown = outgoing(repr(product))[:80]
        raise UserError(f"{factory.name}() returns {shown}, which cannot be called. Name a reward function.")
    return replace(factory, function=product, options={}) if callable(product) else factory


def _option(target: str, function: Callable[..., Any], key: str, text: str) -> tuple[str, Any]:
    """The parameter that a key means, and the value as the type of its annotation, or else of its default."""
    if fold(key) in ("weight", "correctness"):
        return fold(key), _untyped(text)
    if text.startswith(FROM_ENVIRONMENT):
        text = _from_environment(target, text)
    parameters = inspect.signature(function).parameters
    if key not in parameters:
        key = next((name for name in parameters if fold(name) == fold(key)), key.replace("-", "_"))
    if key not in parameters:
        return key, _untyped(text)
    hint, default = parameters[key].annotation, parameters[key].default
    if isinstance(hint, str):  # by itself, since another parameter's may name what only a type checker imports
        with contextlib.suppress(Exception):
            hint = eval(hint, vars(inspect.getmodule(function)))
    if hint is inspect.Parameter.empty or isinstance(hint, str):  # `scale=1` does not rule out 0.5
        hint = type(default) if isinstance(default, bool | str | PurePath | Enum) else Any
    if hint is Any or (default is None and text in ("None", "null")):
        return key, _untyped(text)
    try:
        return key, _typed(text, hint)
    except ValueError:
        kind = inspect.formatannotation(hint)
        raise UserError(f"the reward {target} takes {key} as {kind}, and not {text}. Change that option.") from None


def _from_environment(target: str, text: str) -> str:
    name = text.removeprefix(FROM_ENVIRONMENT)
    if name not in os.environ:
        raise UserError(f"the reward {target} has an option {text}, but that variable is not set. Export it.")
    hide(os.environ[name], text)
    return os.environ[name]


def _typed(text: str, hint: Any) -> Any:
    """The first reading that the type takes. It stays text only if no other reading fits."""
    try:
        validator = TypeAdapter(hint)
    except PydanticUserError:  # a class of the user's own
        return _untyped(text)
    enums = [kind for kind in (hint, *get_args(hint)) if isinstance(kind, EnumType)]
    readings: list[Any] = [kind[text] for kind in enums if text in kind.__members__] + [text]
    for parse in json.loads, ast.literal_eval:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            readings.append(parse(text))
    values = []
    for reading in readings:
        with contextlib.suppress(ValidationError, ArithmeticError):
            values.append(validator.validate_python(reading, strict=isinstance(reading, bool)))  # true is no number
    if not values:
        raise ValueError(text)
    return next((value for value in values if not isinstance(value, str)), values[0])


def _untyped(text: str) -> Any:
    """As JSON or Python would read it. Digits that neither takes for a number, such as 007, stay text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError):
        if not re.match(r"0\d|.*_", text):
            return float(text)
    return {"true": True, "false": False}.get(text.lower(), None if text == "None" else text)


def _math_verify_works() -> bool:
    """It hides its own failures, and would score every answer 0. This also imports it before any clock runs."""
    try:
        return bool(math_reward("\\boxed{\\frac{1}{2}}", "0.5"))
    except ImportError:
        return False


def _find(target: str) -> Callable[..., Any]:
    if target == "math" and not _math_verify_works():
        raise UserError("math-verify does not find 1/2 equal to 0.5. Reinstall it and antlr4-python3-runtime.")
    if target in BUILT_IN:
        return BUILT_IN[target]
    place, _, name = target.rpartition(":")
    if not place:
        raise UserError(
            f"there is no reward {target!r}. Use file.py:function, module:function or one of: {', '.join(BUILT_IN)}."
        )
    return find_function(place, name)
