"""From the words after --reward to functions, each with its weight, its options and its calling convention."""

import inspect
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nanogrpo.data.readers import fold
from nanogrpo.environment.functions import explain, find_function
from nanogrpo.errors import UserError
from nanogrpo.rewards import BUILT_IN, math_reward

# What each convention passes whatever the row holds.
OURS = {"response", "last_turn", "prompt", "finished", "response_tokens", "max_new_tokens"}
TRL = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
VERL = {"data_source", "solution_str", "ground_truth", "extra_info"}


@dataclass(frozen=True)
class Reward:
    """One function, with what its flag and its signature say."""

    name: str
    function: Callable[..., Any]
    weight: float
    options: dict[str, Any]  # further keyword arguments, from the flag
    parameters: list[str]
    required: set[str]
    takes_any: bool  # it has **kwargs
    has_taken: set[str] = field(default_factory=set)  # on plain-text rows: "text" or "messages"

    @property
    def convention(self) -> set[str]:
        if {"prompts", "completions", "completion_ids"}.intersection(self.parameters):
            return TRL
        return VERL if "solution_str" in self.parameters else OURS

    @property
    def columns_needed(self) -> set[str]:
        return self.required - self.convention - OURS - self.options.keys()


def split_options(text: str) -> tuple[str, list[tuple[str, str]]]:
    """Split "thing,key=value,key=value". Any other comma belongs to the thing or to a value."""
    thing, *rest = re.split(r",\s*([\w-]+)=", text)
    return thing, [(fold(key), value) for key, value in zip(rest[::2], rest[1::2])]


def load_rewards(specs: tuple[str, ...]) -> list[Reward]:
    """The functions of one source, each under a name of its own."""
    rewards: list[Reward] = []
    for spec in specs:
        target, pairs = split_options(spec)
        options = {key: _json_or_text(value) for key, value in pairs}
        weight = options.pop("weight", 1.0)
        if not isinstance(weight, int | float) or not abs(weight) < math.inf:
            raise UserError(f"the reward {spec} needs a finite number for its weight.")
        name = target.removesuffix("()").rpartition(":")[2]
        if twins := sum(re.fullmatch(rf"{re.escape(name)}(-\d+)?", other.name) is not None for other in rewards):
            name += f"-{twins + 1}"
        reward = _describe(name, _find(target.removesuffix("()")), weight, options)
        if not reward.takes_any and (unknown := options.keys() - set(reward.parameters)):
            raise UserError(f"the reward {target} has no parameter {min(unknown)}. Leave that option out.")
        if target.endswith("()") or _may_be_factory(reward):
            reward = _product_of(reward, is_certain=target.endswith("()"))
        rewards.append(reward)
    return rewards


def _describe(name: str, function: Callable[..., Any], weight: float, options: dict[str, Any]) -> Reward:
    every = inspect.signature(function).parameters.values()
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Reward(
        name=name,
        function=function,
        weight=weight,
        options=options,
        parameters=[p.name for p in named],
        required={p.name for p in named if p.default is p.empty},
        takes_any=any(p.kind is p.VAR_KEYWORD for p in every),
    )


def _may_be_factory(reward: Reward) -> bool:
    """A class, or a function that takes nothing of a response and that has settings or defines a function."""
    if inspect.isclass(reward.function):
        return True
    if reward.takes_any or (OURS | TRL | VERL).intersection(reward.parameters) or reward.columns_needed:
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
        raise UserError(f"{factory.name}() returns {product!r:.80}, which cannot be called. Name a reward function.")
    return _describe(factory.name, product, factory.weight, {}) if callable(product) else factory


def _json_or_text(value: str) -> Any:
    for convert in (json.loads, float):
        try:
            return convert(value)
        except (ValueError, RecursionError):
            continue
    return value


def _find(target: str) -> Callable[..., Any]:
    # math-verify hides its own failures, and would score every answer 0. This also imports it before any clock runs.
    if target == "math" and not math_reward("\\boxed{\\frac{1}{2}}", "0.5"):
        raise UserError("math-verify does not find 1/2 equal to 0.5. Reinstall it and antlr4-python3-runtime.")
    if target in BUILT_IN:
        return BUILT_IN[target]
    place, _, name = target.rpartition(":")
    if not place:
        raise UserError(
            f"there is no reward {target!r}. Use file.py:function, module:function or one of: {', '.join(BUILT_IN)}."
        )
    return find_function(place, name)
