"""Between two of the model's turns its tools are called, or else --env is, and the replies are added as tokens.

What the model drew is decoded only to be read. Its tokens stay as they are.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from nanogrpo.config import Config
from nanogrpo.data.cells import Messages, question_of
from nanogrpo.data.chat import decode, opened_thinking, text_of
from nanogrpo.data.readers import fold
from nanogrpo.environment.dialect import Dialect, result_of
from nanogrpo.environment.pool import Errand, Pool
from nanogrpo.environment.tools import ENV, Described, ToolResult, call_tool, cut_to, describe_tools, load_tools
from nanogrpo.errors import UserError
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Prompt, Sample, ToolCall, Transcript

# Beside a row's columns.
OFFERED = ("state", "prompt")
OFFERED_TO_ENV = ("messages", "last_turn")


@dataclass(eq=False)
class Turn:
    """A sample that waits for its calls."""

    sample: Sample
    prompt: Prompt
    transcript: Transcript
    calls: list[dict[str, Any]]
    may_go_on: bool  # it is within --max-turns and --max-new-tokens
    results: dict[int, tuple[ToolResult, float]] = field(default_factory=dict)  # by call, with the seconds it took
    queued: deque[int] = field(default_factory=deque)  # calls that share the state, and so run in their order


class Turns:
    """Calls `post(sample id, longer sample)` once for each turn that it takes."""

    def __init__(self, config: Config, tokenizer: Any, eos_ids: list[int], post: Callable[[int, Any], None]) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.post = post
        self.failures = 0
        self.lock = threading.RLock()
        load = partial(load_tools, config.tools, config.env)
        self.pool = Pool(
            load,
            "the tools" if config.tools else ENV,
            config.tool_workers,
            on_error=partial(post, 0),
            imports_once=True,
        )
        self.tools: dict[str, Described] = self.pool.ask(describe_tools)
        self.schemas = [tool.schema for tool in self.tools.values() if tool.schema]
        try:
            self.dialect = Dialect(tokenizer, config, self.schemas, eos_ids)
        except UserError:
            self.pool.close()
            raise

    def check(self, columns_by_source: dict[str, set[str]]) -> None:
        for source, columns in columns_by_source.items():
            for name, tool in self.tools.items():
                needed = {fold(one) for one, is_required in tool.ours.items() if is_required}
                if missing := needed - {*OFFERED, *(OFFERED_TO_ENV if name == ENV else ()), *map(fold, columns)}:
                    who = f"{ENV} {self.config.env}" if name == ENV else f"the tool {name}"
                    fix = "If the model is to give it, describe it under Args: in the docstring"
                    if name == ENV:
                        fix = f"It may also ask for {', '.join(OFFERED + OFFERED_TO_ENV)}"
                    raise UserError(f"{who} needs {min(missing)!r}, which is no column of {source}. {fix}.")

    def describe(self) -> str:
        lines = []
        for name, tool in self.tools.items():
            if name == ENV:
                lines.append(f"environment {self.config.env}: it replies to up to {self.config.max_turns} turns")
                continue
            theirs = ", ".join(tool.schema["function"]["parameters"]["properties"]) or "nothing"
            ours = f"; hidden from it, and taken from the row or the run: {', '.join(tool.ours)}" if tool.ours else ""
            lines.append(f"tool {name}: the model gives {theirs}{ours}")
        if not self.pool.forks:
            lines.append("each worker imports the tools itself, since that leaves a connection or a pipe open")
        return "\n".join(lines)

    def take(self, sample: Sample, group: Group) -> bool:
        """Start the calls of the turn that has just ended. False if there are none, and so the sample is complete."""
        transcript = group.transcripts.setdefault(sample.id, Transcript())
        calls, faults = self._read(sample, group.prompt, transcript)
        has_room = sample.response_length < sample.decoding.max_new_tokens
        turn = Turn(sample, group.prompt, transcript, calls, has_room and len(sample.inserted) < self.config.max_turns)
        if sample.finished and not calls and self.config.env:  # also after the last turn, so that `state` has it
            self._submit(ENV, {}, turn, partial(self._take_reply, turn))
            return True
        if not (sample.finished and calls and turn.may_go_on):
            return False
        with self.lock:
            for index, (call, fault) in enumerate(zip(calls, faults)):
                if fault:
                    text = cut_to(f"Error: {fault}", self.config.tool_output_chars)
                    self._take_result(turn, index, [ToolResult(text, "malformed")], 0.0)
                elif "state" in self.tools[call["function"]["name"]].ours:
                    turn.queued.append(index)
                else:
                    self._call(turn, index)
            if turn.queued:
                self._call(turn, turn.queued[0])
        return True

    def _read(self, sample: Sample, prompt: Prompt, transcript: Transcript) -> tuple[list[Any], list[str | None]]:
        """Add the last turn to the transcript. Returns its calls, and what is wrong with each."""
        start, end = sample.inserted[-1] if sample.inserted else (0, 0)
        text = text_of(self.tokenizer, sample.response_tokens[end:], sample.finished, self.eos_ids, self.config.stop)
        if sample.inserted:
            before = decode(self.tokenizer, sample.response_tokens[start:end])
        else:
            before = prompt.text.removesuffix(self.config.prefill)
            text = self.config.prefill + text
        transcript.last_turn = opened_thinking(before) + text
        try:
            transcript.messages.append(self.dialect.read(text, before))
        except Exception as error:  # the model may write anything
            transcript.messages.append({"role": "assistant", "content": transcript.last_turn})
            return [{}], ["the tool call cannot be read: " + str(error).partition("\n")[0]]
        calls = transcript.messages[-1].get("tool_calls", [])
        return calls, [self.dialect.fault_in(call) for call in calls]

    def _call(self, turn: Turn, index: int) -> None:
        function = turn.calls[index]["function"]
        self._submit(function["name"], function.get("arguments", {}), turn, partial(self._take_result, turn, index))

    def _submit(self, name: str, given: dict[str, Any], turn: Turn, on_reply: Callable[[Any, float], None]) -> None:
        """`given` are the model's arguments."""
        prompt = turn.prompt
        offered = {fold(column): value for column, value in prompt.row.items()}
        offered |= {"prompt": question_of(prompt.row.get("prompt", prompt.text)), "state": turn.transcript.state}
        offered |= {} if prompt.answer is None else {"answer": prompt.answer}
        if name == ENV:
            offered |= {"messages": prompt.messages + turn.transcript.messages, "last_turn": turn.transcript.last_turn}
        tool = self.tools[name]
        ours = {
            one: offered.get(fold(one)) for one, is_required in tool.ours.items() if is_required or fold(one) in offered
        }
        arguments = (offered if tool.takes_any else given) | ours
        call = partial(call_tool, name, arguments, self.config.tool_output_chars)
        self.pool.submit(Errand(call, self.config.tool_timeout, on_reply))

    def _as_result(self, reply: Any) -> ToolResult:
        if isinstance(reply, TimeoutError):
            return ToolResult(f"Error: the call took longer than {self.config.tool_timeout:g} seconds.", "time-out")
        return ToolResult("Error: the tool crashed.", "error") if isinstance(reply, Exception) else reply[0]

    def _take_reply(self, turn: Turn, reply: Any, seconds: float) -> None:
        """The environment's. If it has failed, so has the sample's score, and the model is not told."""
        result = self._as_result(reply)
        turn.transcript.state = turn.transcript.state if result.state is None else result.state
        if result.outcome != "ok":
            cause = "its worker died" if isinstance(reply, ChildProcessError) else result.text.removeprefix("Error: ")
            turn.transcript.error = f"{ENV} {self.config.env} failed: {cause}"
        if turn.transcript.error or result.ends_episode or not turn.may_go_on:
            self.post(turn.sample.id, turn.sample)
        else:
            self._reply(turn, [{"role": "user", "content": result.text}])

    def _take_result(self, turn: Turn, index: int, reply: Any, seconds: float) -> None:
        result = self._as_result(reply)
        with self.lock:
            turn.results[index] = result, seconds
            if result.outcome in ("error", "time-out"):
                self._warn(turn.calls[index]["function"]["name"], result)
            if turn.queued and turn.queued[0] == index:
                turn.queued.popleft()
                turn.transcript.state = turn.transcript.state if result.state is None else result.state
                while result.ends_episode and turn.queued:  # these must not change the state that it ended with
                    turn.results[turn.queued.popleft()] = ToolResult("Not run: the episode had ended."), 0.0
                if turn.queued:
                    self._call(turn, turn.queued[0])
            if len(turn.results) < len(turn.calls):
                return
            if any(one.ends_episode for one, _ in turn.results.values()):
                turn.transcript.messages += self._record_results(turn)
                self.post(turn.sample.id, turn.sample)
            else:
                self._reply(turn, self._record_results(turn))

    def _warn(self, name: str, result: ToolResult) -> None:
        self.failures += 1
        if self.failures.bit_count() == 1:  # the 1st, 2nd, 4th and so on
            say(f"warning: tool failure number {self.failures}, in {name}: {result.text[:300]}")

    def _record_results(self, turn: Turn) -> Messages:
        messages = []
        for index, call in enumerate(turn.calls):
            result, seconds = turn.results[index]
            messages.append(result_of(call, result.outcome != "malformed", result.text))
            turn.transcript.calls.append(ToolCall(messages[-1]["name"], result.outcome, seconds))
        return messages

    def _reply(self, turn: Turn, messages: Messages) -> None:
        """Post the sample with these messages after its turn. It may have no room left to go on."""
        sample = turn.sample
        turn.transcript.messages += messages
        is_closed = sample.response_tokens[-1] in self.eos_ids  # by the model itself, and not by a stop string
        try:
            tokens = self.dialect.between_turns(turn.prompt.messages, turn.transcript.messages, is_closed)
        except Exception as error:  # a template is a program, and may raise anything
            fault = f"{turn.prompt.id}: the chat template fails on this prompt's turns ({error})."
            return self.post(sample.id, UserError(f"{fault} Check the row's roles, or pass another --chat-template."))
        added = np.array(tokens[: sample.decoding.max_new_tokens - sample.response_length], np.int32)
        longer = replace(
            sample,
            response_tokens=np.append(sample.response_tokens, added),
            logprobs=np.append(sample.logprobs, np.zeros(len(added), np.float32)),
            inserted=(*sample.inserted, (sample.response_length, sample.response_length + len(added))),
            finished=False,
        )
        self.post(sample.id, longer)
