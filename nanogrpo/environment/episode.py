"""An episode is a coroutine that talks to the model, and lives in one worker from start to end.

--episode names such a coroutine. For --tools and --env it is `Episode.converse`.
"""

import asyncio
import copy
import inspect
import math
import time
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

from nanogrpo.data.cells import Messages, question_of, with_question
from nanogrpo.data.readers import fold
from nanogrpo.environment.calls import Caller
from nanogrpo.environment.chat_model import Model, Reply
from nanogrpo.environment.imports import explain, find_function
from nanogrpo.environment.tools import cut_to, describe_tool, parameters_of, result_text
from nanogrpo.environment.worker import Runtime, caught
from nanogrpo.errors import EndEpisode, UserError
from nanogrpo.sample import Program, Setup, ToolCall

NO_TOOLS = ("reset", "get_reward", "close")  # among a class's public methods
OFFERED = ("state", "prompt")  # beside a row's columns
OFFERED_TO_ENV = (*OFFERED, "messages", "last_turn", "finished")


class UsersCode:
    """A setup, imported."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.label = f"--episode {setup.episode}" if setup.episode else f"--env {setup.env}"
        self.function = _find("--episode", setup.episode) if setup.episode else None
        self.env = _find("--env", setup.env) if setup.env else None
        self.functions = {spec.rpartition(":")[2]: _find("--tools", spec) for spec in setup.tools}
        # Bound to a stand-in, so that their signatures have no `self`.
        members = inspect.getmembers_static(self.env, inspect.isfunction) if inspect.isclass(self.env) else []
        self.methods = {name: MethodType(method, self) for name, method in members if not name.startswith("_")}
        as_tools = {name: one for name, one in self.methods.items() if name not in NO_TOOLS and not self.is_game}
        self.tools = {name: describe_tool(name, one) for name, one in (self.functions | as_tools).items()}
        if len(self.tools) < len(setup.tools) + len(as_tools):
            raise UserError("two tools have the same name. Rename one.")
        self.schemas = [tool.schema for tool in self.tools.values()]
        self.parameters: dict[str, bool] = {}  # of the function, or of `reset`
        if self.function:
            self.parameters = dict(list(parameters_of(self.function).items())[1:])
        elif self.env and (not inspect.isclass(self.env) or "reset" in self.methods):
            self.parameters = parameters_of(self.methods.get("reset", self.env))
        if inspect.isclass(self.env) and any(parameters_of(self.env).values()):
            raise UserError(f"{self.label} is made with no arguments. Ask for a row's columns in its reset method.")

    @property
    def is_game(self) -> bool:
        return "step" in self.methods

    @property
    def replies(self) -> bool:
        return self.is_game or bool(self.env and not inspect.isclass(self.env))

    def describe(self) -> Program:
        lines = [f"environment {self.setup.env}: it replies to the model's turns"] if self.replies else []
        for name, tool in self.tools.items():
            theirs = ", ".join(tool.schema["function"]["parameters"]["properties"]) or "nothing"
            ours = f"; hidden from it, and taken from the row or the run: {', '.join(tool.ours)}" if tool.ours else ""
            lines.append(f"tool {name}: the model gives {theirs}{ours}")
        columns = {f"the tool {name}": _without(tool.ours, OFFERED) for name, tool in self.tools.items()}
        return Program(
            self.schemas,
            columns | {self.label: _without(self.parameters, OFFERED_TO_ENV)},
            has_instance=inspect.isclass(self.env),
            may_open=bool(self.function) or "reset" in self.methods,
            has_reward=bool(self.function) or self.is_game or "get_reward" in self.methods,
            description="\n".join(lines),
        )


def _find(flag: str, spec: str) -> Callable[..., Any]:
    place, _, name = spec.rpartition(":")
    if not place:
        raise UserError(f"{flag} takes file.py:name or module:name, and not {spec}.")
    return find_function(place, name)


def _without(parameters: dict[str, bool], offered: tuple[str, ...]) -> dict[str, bool]:
    return {name: is_required for name, is_required in parameters.items() if name not in offered}


class EpisodeFailed(Exception):
    """The episode gets no score, and the model is not told."""


class ToolResult(NamedTuple):
    text: str
    outcome: str = "ok"  # or "malformed", "error" or "time-out"
    seconds: float = 0.0


class Episode:
    def __init__(self, runtime: Runtime, code: UsersCode, model: Model, call_slots: asyncio.Semaphore) -> None:
        self.code = code
        self.model = model
        self.config = model.config
        self.call_slots = call_slots
        self.caller = Caller(runtime)
        self.in_order = asyncio.Lock()  # for calls that share the state or the instance
        self.state: dict[str, Any] = {}
        self.instance: Any = None
        self.calls: list[ToolCall] = []
        self.warnings: list[Warning] = []
        self.reward: float | None = None
        self.has_ended = False

    async def run(self) -> str | None:
        """Returns why it failed, if it did."""
        try:
            await (self.run_function() if self.code.function else self.converse())
            if not self.model.turns:
                raise EpisodeFailed("the model got no turn. If its prompt is too long, raise --max-prompt-tokens")
        except EpisodeFailed as cause:
            return f"{self.code.label} failed: {cause}"
        return None

    async def converse(self) -> None:
        """The model takes turns with its tools and its environment, until one of them is done or a limit is reached."""
        messages = await self.reset()
        while not self.has_ended and (reply := await self.model.turn(messages, self.code.schemas)):
            messages = [*messages, reply.message]
            sample = self.model.dialogues[-1].sample
            has_room = sample.response_length < sample.decoding.max_new_tokens
            may_go_on = reply.finished and has_room and len(self.model.turns) <= self.config.max_turns
            if reply.finished and (reply.fault or reply.message.get("tool_calls")):
                replies = await self.call_tools(reply) if may_go_on else []
                if self.has_ended:
                    self.model.dialogues[-1].messages += replies
            else:
                replies = await self.ask_environment(messages, reply)
            self.has_ended |= not (replies and may_go_on)
            messages += replies
        if "get_reward" in self.code.methods:
            self.reward = self.as_reward(await self.call_environment(self.instance.get_reward))

    async def run_function(self) -> None:
        """It fails if it goes through a whole --tool-timeout without a chat."""
        from nanogrpo.environment.endpoint import serving

        assert self.code.function
        arguments = self.arguments(self.code.parameters, messages=copy.deepcopy(self.model.prompt.messages))
        async with serving(self.model):
            call = partial(self.code.function, self.model, **arguments)
            value, error = await self.caller.call(call, self.config.tool_timeout, self.model.was_used)
        if self.model.chats_past_limit:
            self.warnings.append(Warning("episode past its limits", "raise --max-turns or --max-new-tokens"))
        if error and not isinstance(error, EndEpisode):
            raise EpisodeFailed(explain(error))
        self.reward = None if value is None else self.as_reward(value)

    async def reset(self) -> Messages:
        messages = self.model.prompt.messages
        if inspect.isclass(self.code.env):
            self.instance = await self.call_environment(self.code.env)
        if "reset" not in self.code.methods:
            return messages
        text = await self.call_environment(self.instance.reset, **self.arguments(self.code.parameters))
        text = self.as_message(text[0] if isinstance(text, tuple) else text) or ""  # gymnasium's also has a dict
        if any(one["role"] == "user" for one in messages):
            return with_question(messages, question_of(messages) + text)
        if not text:
            raise EpisodeFailed("its reset gave no text, and the row has no prompt. Name one with --prompt-key")
        return [*messages, {"role": "user", "content": text}]

    async def ask_environment(self, messages: Messages, reply: Reply) -> Messages:
        """It also sees a last turn, and a truncated one, to which nothing more is added."""
        text = None
        if self.code.is_game:
            thinking, _, action = reply.text.rpartition("</think>")
            action = action.strip() if thinking or "<think>" not in action else ""
            if (step := await self.call_environment(self.instance.step, action)) is not None or not self.has_ended:
                if not (isinstance(step, tuple) and len(step) in (3, 5)):
                    raise EpisodeFailed("its step must return (text, reward, done), or gymnasium's five values")
                self.reward = (self.reward or 0) + self.as_reward(step[1] or 0)
                text = None if any(step[2:4]) else step[0] or ""
        elif self.code.env and self.code.replies:
            offered = {"messages": messages, "last_turn": reply.text, "finished": reply.finished}
            text = await self.call_environment(self.code.env, **self.arguments(self.code.parameters, **offered))
        return [] if text is None else [{"role": "user", "content": self.as_message(text)}]

    async def call_environment(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        async with self.call_slots:
            value, error = await self.caller.call(partial(function, *args, **kwargs), self.config.tool_timeout)
        if error and not isinstance(error, EndEpisode):
            raise EpisodeFailed(explain(error))
        self.has_ended |= bool(error)
        return value

    async def call_tools(self, reply: Reply) -> Messages:
        calls = [{}] if reply.fault else [call["function"] for call in reply.message["tool_calls"]]
        results = await asyncio.gather(*(self.call_tool(call, reply.fault) for call in calls))
        messages = []
        for call, result in zip(calls, results):
            name = None if result.outcome == "malformed" else call["name"]
            messages.append(
                {"role": "tool", "name": name, "content": cut_to(result.text, self.config.tool_output_chars)}
            )
            self.calls.append(ToolCall(name, result.outcome, result.seconds))
            if result.outcome in ("error", "time-out"):
                self.warnings.append(Warning("tool failure", f"in {name}: {result.text[:300]}"))
        return messages

    async def call_tool(self, call: dict[str, Any], fault: str | None) -> ToolResult:
        if fault := fault or self.fault_in(call):
            return ToolResult(f"Error: {fault}", "malformed")
        name = call["name"]
        ours = self.code.tools[name].ours
        function = self.code.functions.get(name) or getattr(self.instance, name)
        is_in_order = "state" in ours or name not in self.code.functions
        async with self.in_order if is_in_order else asyncio.Lock(), self.call_slots:
            if is_in_order and self.has_ended:
                return ToolResult("Not run: the episode had ended.")
            caller = self.caller if is_in_order else Caller(self.caller.runtime)
            started = time.monotonic()
            arguments = copy.deepcopy(call["arguments"]) | self.arguments(ours)
            value, error = await caller.call(partial(function, **arguments), self.config.tool_timeout)
            seconds = time.monotonic() - started
            self.has_ended |= isinstance(error, EndEpisode)
        if error is None:
            value, error = caught(partial(result_text, value))
        if error is None or isinstance(error, EndEpisode):
            return ToolResult(str(error) if error else value, "ok", seconds)
        return ToolResult(
            f"Error: {explain(error)}", "time-out" if isinstance(error, TimeoutError) else "error", seconds
        )

    def fault_in(self, call: dict[str, Any]) -> str | None:
        """Why a call cannot be run."""
        if call["name"] not in self.code.tools:
            return f"there is no tool {call['name']}. The tools are: {', '.join(self.code.tools)}."
        parameters = self.code.tools[call["name"]].schema["function"]["parameters"]
        if not set(parameters.get("required", [])) <= set(call["arguments"]) <= set(parameters["properties"]):
            return f"the arguments of {call['name']} are: {', '.join(parameters['properties']) or 'none'}."
        return None

    def arguments(self, parameters: dict[str, bool], **more: Any) -> dict[str, Any]:
        """A column that this row lacks is None, and a header's letter case does not matter."""
        prompt = self.model.prompt
        offered = (
            prompt.row | {"prompt": question_of(prompt.row.get("prompt", prompt.text)), "state": self.state} | more
        )
        offered |= {} if prompt.answer is None else {"answer": prompt.answer}
        folded = {fold(name): value for name, value in offered.items()}
        named = {name: folded.get(fold(name)) for name, needed in parameters.items() if needed or fold(name) in folded}
        if "**" not in parameters:
            return named
        return (folded if self.instance is None else prompt.row) | named  # TRL gives a class the row as it is

    def as_message(self, text: Any) -> str | None:
        if not isinstance(text, str | None):
            raise EpisodeFailed(f"it returned the type {type(text).__name__}, and not the user's message or None")
        return text and text.encode(errors="replace").decode()

    def as_reward(self, value: Any) -> float:
        if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
            raise EpisodeFailed(f"its reward has the type {type(value).__name__}, and is not a finite number")
        return float(value)

    async def close(self) -> None:
        if "close" in self.code.methods and self.instance is not None:
            _, error = await self.caller.call(self.instance.close, self.config.tool_timeout)
            self.warnings += [Warning("failure to close", explain(error))] if error else []
