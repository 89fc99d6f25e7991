"""--tools: between two of the model's turns its calls are run, and their results are added to the sample as tokens.

    Dialect    reads calls and writes results as the model's chat template does
    Tools      in the coordinator: takes a sample whose turn has ended, and gives it back with the results
    serve      a process that imports the tools once, and forks workers as calls need them

What the model drew is decoded only to be read. Its tokens stay as they are.
"""

import asyncio
import contextlib
import inspect
import json
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from nanogrpo.config import Config
from nanogrpo.data.cells import question_of
from nanogrpo.data.chat import decode, end_of_turn, opened_thinking, text_of
from nanogrpo.data.readers import fold
from nanogrpo.environment.functions import explain, find_function
from nanogrpo.environment.worker import START_SECONDS, at_parents_death, kill_group, outlive_stop_signals
from nanogrpo.errors import STOP_SIGNALS, UserError
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Prompt, Sample, ToolCall, Transcript

# Qwen's way to call, for a tokenizer with no `response_template`. Thinking is a field, so a call inside it is none.
JSON_IN_TAGS = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    },
}
MARK = "nanogrpo-mark"  # to find a place in what the template writes
CUT = "\U0010fffd"  # a private-use character; text is tokenized separately on each side of it
MOST_NESTING = 50  # of lists and objects in a call
Message = dict[str, Any]


class Described(NamedTuple):
    """A tool. The model gives the parameters that its docstring describes, and we give the others."""

    schema: dict[str, Any]
    ours: dict[str, bool]  # by name, whether it is required
    file: str | None


class Result(NamedTuple):
    text: str  # for the model
    outcome: str = "ok"  # or "malformed", "error" or "time-out"
    seconds: float = 0.0
    state: bytes | None = None  # pickled, since only the workers know the classes in it


class Dialect:
    def __init__(self, tokenizer: Any, config: Config, schemas: list[dict[str, Any]]) -> None:
        self.tokenizer = tokenizer
        self.schemas = schemas
        self.arguments = {**json.loads(config.chat_template_kwargs), "tools": schemas, "tokenize": False}
        self.response_template = getattr(tokenizer, "response_template", None) or JSON_IN_TAGS
        special = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self.special = re.compile(f"(?=(?:{'|'.join(map(re.escape, special)) or '(?!)'})).", re.DOTALL)
        self.closing = decode(tokenizer, [end_of_turn(tokenizer)])
        # Does the template write out `tool_calls`? Assume so, which leaves MARK only in the call, and look for it.
        self.writes_calls = True
        with contextlib.suppress(Exception):  # `check` will refuse it
            self.writes_calls = MARK in self.render(self.exchange(["a"], [""]))
        self.check(config.model)
        try:
            self.takes_several = bool(self.between_turns(["a", "b"], ["", ""]))
        except Exception:  # Llama's template raises
            self.takes_several = False

    def check(self, model: str) -> None:
        """A template that drops tools or results would do so silently."""
        name = self.schemas[0]["function"]["name"]
        try:
            opening = self.render([])
            before, _, after = self.render(self.exchange([name], ["a result"])).partition(MARK)
            shows_tools = name in opening and "a result" in after
            tokens = [self.tokenizer.encode(text, add_special_tokens=False) for text in (opening, before)]
            own = tokens[1][len(os.path.commonprefix(tokens)) :]
            turn = decode(self.tokenizer, own) + MARK + after.partition(self.closing)[0]
        except Exception:  # a template is a program, and may raise anything
            shows_tools = False
        if not (shows_tools and self.closing in after):
            raise UserError(
                f"the chat template of {model} does not show tools and results. Pass a --chat-template that does."
            )
        if self.writes_calls:
            with contextlib.suppress(Exception):
                if self.read(turn + self.closing, "")["tool_calls"][0]["function"]["name"] == name:
                    return
        elif "<tool_call>" in opening or self.response_template is not JSON_IN_TAGS:  # there is no call to try
            return
        example = f"such as {turn[-200:]!r}" if self.writes_calls else "which are not asked for in <tool_call> tags"
        raise UserError(
            f"the tool calls of {model}, {example}, cannot be read. Add a response_template to its "
            "tokenizer_config.json, or pass a --chat-template that writes JSON in <tool_call> tags."
        )

    def render(self, messages: list[Message]) -> str:
        arguments = self.arguments | {"add_generation_prompt": True}
        return self.tokenizer.apply_chat_template([{"role": "user", "content": "?"}, *messages], **arguments)

    def exchange(self, names: list[str], results: list[str]) -> list[Message]:
        ids = [f"call{index:05d}" for index in range(len(names))]
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": {"text": MARK}}}
            for id, name in zip(ids, names)
        ]
        replies = [
            {"role": "tool", "tool_call_id": id, "name": name, "content": result}
            for id, name, result in zip(ids, names, results)
        ]
        # SmolLM3's and Granite 3's templates ignore `tool_calls`, and expect the calls in the turn's text.
        return [{"role": "assistant", "content": "" if self.writes_calls else MARK, "tool_calls": calls}, *replies]

    def read(self, turn: str, before: str) -> Message:
        """A turn of the model's as a message. Raises if a call in it is malformed."""
        turn = opened_thinking(before) + turn
        message = self.tokenizer.parse_response(turn, self.response_template, prefix="", tools=self.schemas)
        if _is_nested(message, MOST_NESTING):
            raise ValueError("it is nested too deep")
        if len(message.get("tool_calls", ())) > 1 and not self.takes_several:
            raise ValueError("make one call at a time")
        content = message.get("content", "").removesuffix(self.closing).strip()
        return {"role": "assistant", **message, "content": content}

    def between_turns(self, names: list[str], results: list[str]) -> list[int]:
        """The template's tokens from the end of a turn with these calls to the start of the next."""
        escaped = [self.special.sub(rf"\g<0>{CUT}", result.replace(CUT, "")) for result in results]
        after_call = self.render(self.exchange(names, escaped)).partition(MARK)[2]
        parts = after_call[after_call.index(self.closing) :].split(CUT)
        return [token for part in parts for token in self.tokenizer.encode(part, add_special_tokens=False)]


@dataclass(eq=False)
class Turn:
    """A sample that waits for its calls."""

    sample: Sample
    prompt: Prompt
    transcript: Transcript
    calls: list[Message]
    has_eos: bool  # or else a stop string ended it, and the template's own ending is added
    results: dict[int, Result] = field(default_factory=dict)
    queued: deque[int] = field(default_factory=deque)  # calls that share the state, and so run in their order


class Returned(NamedTuple):
    """An event for the coordinator."""

    call: int
    result: Result


class Tools:
    def __init__(self, config: Config, tokenizer: Any, post: Callable[[int, Any], None]) -> None:
        """`post(sample id, event)` is called from another thread. Pass each Returned on to `returned`."""
        self.config = config
        self.tokenizer = tokenizer
        self.post = post
        self.turns: dict[int, Turn] = {}
        self.failures = 0
        self.link, theirs = multiprocessing.Pipe()
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self.server = subprocess.Popen(
                [sys.executable, "-uc", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
        try:
            self.link.send(config)
            reply = self.link.recv() if self.link.poll(START_SECONDS) else UserError("importing --tools hangs.")
        except (OSError, EOFError):
            reply = UserError("the process that imports --tools died. Run the tools' file by itself.")
        if isinstance(reply, UserError):
            self._kill()
            raise reply
        self.described: dict[str, Described] = reply
        self.schemas = [tool.schema for tool in self.described.values()]
        self.files = [Path(tool.file) for tool in self.described.values() if tool.file]
        self.is_closed = False
        try:
            self.dialect = Dialect(tokenizer, config, self.schemas)
        except UserError:
            self.close()
            raise
        threading.Thread(target=self._listen, daemon=True).start()

    def check(self, columns_by_source: dict[str, set[str]]) -> None:
        for source, columns in columns_by_source.items():
            for name, tool in self.described.items():
                needed = {fold(one) for one, is_required in tool.ours.items() if is_required}
                if missing := needed - {"state", "prompt", *map(fold, columns)}:
                    raise UserError(
                        f"the tool {name} needs {min(missing)!r}, which is no column of {source}. "
                        "If the model is to give it, describe it under Args: in the docstring."
                    )

    def describe(self) -> str:
        lines = []
        for name, tool in self.described.items():
            theirs = ", ".join(tool.schema["function"]["parameters"]["properties"]) or "nothing"
            ours = f"; hidden from it, and taken from the row or the run: {', '.join(tool.ours)}" if tool.ours else ""
            lines.append(f"tool {name}: the model gives {theirs}{ours}")
        return "\n".join(lines)

    def take_turn(self, sample: Sample, group: Group, eos_ids: list[int]) -> bool:
        """Start the calls of the turn that has just ended. False if there are none, and so the sample is complete."""
        transcript = group.transcripts.setdefault(sample.id, Transcript())
        start, end = sample.inserted[-1] if sample.inserted else (0, 0)
        drawn = sample.response_tokens[end:]
        has_eos = drawn[-1] in eos_ids
        text = text_of(self.tokenizer, drawn, sample.finished, eos_ids, self.config.stop)
        if sample.inserted:
            before = decode(self.tokenizer, sample.response_tokens[start:end])
        else:
            before = group.prompt.text.removesuffix(self.config.prefill)
            text = self.config.prefill + text
        transcript.last_turn = opened_thinking(before) + text
        try:
            transcript.messages.append(self.dialect.read(text + self.dialect.closing, before))
            calls = [call["function"] for call in transcript.messages[-1].get("tool_calls", [])]
        except Exception as error:  # the model may write anything
            transcript.messages.append({"role": "assistant", "content": transcript.last_turn})
            calls = [{"malformed": str(error).partition("\n")[0]}]
        has_room = sample.response_length < sample.decoding.max_new_tokens
        if not (calls and sample.finished and has_room and len(sample.inserted) < self.config.max_turns):
            return False
        turn = self.turns[sample.id] = Turn(sample, group.prompt, transcript, calls, has_eos)
        for index, call in enumerate(calls):
            if fault := self._fault_in(call):
                message = _cut(f"Error: {fault}", self.config.tool_output_chars)
                self.post(sample.id, Returned(index, Result(message, "malformed")))
            elif "state" in self.described[call["name"]].ours:
                turn.queued.append(index)
            else:
                self._start(turn, index)
        if turn.queued:
            self._start(turn, turn.queued[0])
        return True

    def returned(self, id: int, event: Returned) -> Sample | None:
        """Once all of its calls are back, the sample with their results. It may have no room left to go on."""
        turn = self.turns[id]
        index, result = event
        turn.results[index] = result
        if result.outcome in ("error", "time-out"):
            self.failures += 1
            if self.failures.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                say(
                    f"warning: tool failure number {self.failures}, in {turn.calls[index]['name']}: {result.text[:300]}"
                )
        if turn.queued and turn.queued[0] == index:
            turn.queued.popleft()
            turn.transcript.state = turn.transcript.state if result.state is None else result.state
            if turn.queued:
                self._start(turn, turn.queued[0])
        return self._with_results(self.turns.pop(id)) if len(turn.results) == len(turn.calls) else None

    def close(self) -> None:
        self.is_closed = True
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self.link.send(None)
            self.server.wait(5)
        self._kill()

    def _kill(self) -> None:
        kill_group(self.server.pid)
        self.server.wait()

    def _fault_in(self, call: Any) -> str | None:
        if isinstance(call, dict) and set(call) == {"malformed"}:
            return f"the tool call cannot be read: {call['malformed']}"
        if not (
            isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments", {}), dict)
        ):
            return 'a tool call needs a "name" and an object of "arguments".'
        if call["name"] not in self.described:
            return f"there is no tool {call['name']}. The tools are: {', '.join(self.described)}."
        parameters = self.described[call["name"]].schema["function"]["parameters"]
        if not set(parameters.get("required", [])) <= set(call.get("arguments", {})) <= set(parameters["properties"]):
            return f"the arguments of {call['name']} are: {', '.join(parameters['properties']) or 'none'}."
        return None

    def _start(self, turn: Turn, index: int) -> None:
        name = turn.calls[index]["name"]
        prompt = turn.prompt
        offered = {fold(column): value for column, value in prompt.row.items()}
        offered |= {"prompt": question_of(prompt.row.get("prompt", prompt.text)), "state": turn.transcript.state}
        offered |= {} if prompt.answer is None else {"answer": prompt.answer}
        wanted = self.described[name].ours
        ours = {
            one: offered.get(fold(one)) for one, is_required in wanted.items() if is_required or fold(one) in offered
        }
        self.link.send(((turn.sample.id, index), name, turn.calls[index].get("arguments", {}) | ours))

    def _with_results(self, turn: Turn) -> Sample:
        sample = turn.sample
        results = [turn.results[index] for index in range(len(turn.calls))]
        # The name in a malformed call is the model's own text, which must not go through the template.
        names = [None if one.outcome == "malformed" else call["name"] for call, one in zip(turn.calls, results)]
        turn.transcript.calls += [ToolCall(name, one.outcome, one.seconds) for name, one in zip(names, results)]
        turn.transcript.messages += [
            {"role": "tool", "name": name, "content": one.text} for name, one in zip(names, results)
        ]
        tokens = self.dialect.between_turns([name or "unknown" for name in names], [one.text for one in results])
        room = sample.decoding.max_new_tokens - sample.response_length
        if turn.has_eos:  # the model has closed its turn itself
            tokens = tokens[1:]
        added = np.array(tokens[:room], np.int32)
        return replace(
            sample,
            response_tokens=np.append(sample.response_tokens, added),
            logprobs=np.append(sample.logprobs, np.zeros(len(added), np.float32)),
            inserted=(*sample.inserted, (sample.response_length, sample.response_length + len(added))),
            finished=False,
        )

    def _listen(self) -> None:
        try:
            while True:
                (id, index), result = self.link.recv()
                self.post(id, Returned(index, result))
        except Exception as error:
            if not self.is_closed:
                self.post(0, UserError(f"the process that runs --tools failed ({error!r}). Run the same command."))


def serve(descriptor: int) -> None:
    """The server's whole life. However the coordinator ends, the link closes, and all workers are killed."""
    outlive_stop_signals()
    os.set_inheritable(descriptor, False)
    at_parents_death(signal.SIGKILL)  # an import may hang
    link = Connection(descriptor)
    os.register_at_fork(after_in_child=link.close)
    config = link.recv()
    try:
        functions = _import_tools(config.tools)
    except UserError as error:
        return link.send(error)
    describing = Worker(partial(_describe, functions))  # transformers would slow down every later fork
    describing.begin(None, (), START_SECONDS)
    link.send(describing.link.recv())
    describing.end()
    at_parents_death(0)

    call = partial(_call, functions, asyncio.Runner(), config.tool_output_chars)
    waiting: deque[tuple[Any, ...]] = deque()
    busy: list[Worker] = []
    idle: list[Worker] = []
    try:
        while True:
            while waiting and len(busy) < config.tool_workers:
                key, *request = waiting.popleft()
                busy.append(idle.pop() if idle else Worker(call))
                busy[-1].begin(key, request, config.tool_timeout)
            soonest = min((worker.deadline - time.monotonic() for worker in busy), default=60)
            ready = set(wait([link, *(worker.link for worker in busy)], max(0, min(soonest, 60))))
            for worker in [one for one in busy if one.link in ready or one.deadline < time.monotonic()]:
                busy.remove(worker)
                result = worker.result()
                if not worker.link.closed:
                    idle.append(worker)
                link.send((worker.key, result))
            while link.poll():
                if (message := link.recv()) is None:
                    return
                waiting.append(message)
    except (OSError, EOFError):
        return
    finally:
        for worker in busy + idle:
            worker.kill()
        os.killpg(0, signal.SIGKILL)  # with the threads and programs that the tools' files started


class Worker:
    """A forked process that runs one call at a time. It leads a group, so that what it starts is killed with it."""

    def __init__(self, call: Callable[..., Any]) -> None:
        def work() -> None:
            os.setpgid(0, 0)
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            at_parents_death(signal.SIGKILL)
            os.register_at_fork(after_in_child=theirs.close)
            np.random.seed()  # or all workers would draw the same numbers
            while True:
                theirs.send(call(*theirs.recv()))

        self.link, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=work)
        with theirs:
            self.process.start()

    def begin(self, key: Any, request: Sequence[Any], seconds: float) -> None:
        self.key = key
        self.seconds = seconds
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        with contextlib.suppress(OSError):  # `result` will find that it has died
            self.link.send(request)

    def result(self) -> Result:
        """A worker that gives none is ended."""
        seconds = time.monotonic() - self.started
        failure = Result(f"Error: the call took longer than {self.seconds:g} seconds.", "time-out", seconds)
        try:
            if self.link.poll():
                return self.link.recv()._replace(seconds=seconds)
        except (OSError, EOFError):
            failure = Result("Error: the tool crashed.", "error", seconds)
        self.end()
        return failure

    def kill(self) -> None:
        self.process.kill()
        assert self.process.pid
        kill_group(self.process.pid)

    def end(self) -> None:
        self.kill()
        self.process.join()
        self.link.close()


def _import_tools(specs: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    functions: dict[str, Callable[..., Any]] = {}
    for spec in specs:
        place, _, name = spec.rpartition(":")
        if not place or name in functions:
            raise UserError(f"--tools takes file.py:function or module:function, each name once, and not {spec}.")
        functions[name] = find_function(place, name)
    return functions


def _describe(functions: dict[str, Callable[..., Any]]) -> dict[str, Described] | UserError:
    from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

    described = {}
    for name, function in functions.items():
        try:
            documented = parse_google_format_docstring(inspect.getdoc(function) or "")[1] or {}
            signature = inspect.signature(function)
            named = [
                one for one in signature.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            ]
            shown: Any = lambda: None  # noqa: E731  # the function as the model is to know it
            shown.__name__ = name
            shown.__doc__ = inspect.getdoc(function)
            shown.__signature__ = signature.replace(parameters=[one for one in named if one.name in documented])
            hints = get_type_hints(function)
            shown.__annotations__ = {one: hint for one, hint in hints.items() if one in (*documented, "return")}
            ours = {one.name: one.default is one.empty for one in named if one.name not in documented}
            for one in ours:  # or a column, such as the answer, would be handed to it unasked
                if re.search(rf"(?m)^\W*(param (\w+ )?)?{one}\W* ?[:(-]", shown.__doc__ or ""):
                    raise ValueError(f"It describes {one} in another way.")
            file = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", "")
            described[name] = Described(get_json_schema(shown), ours, file if os.path.isfile(file) else None)
        except Exception as error:
            return UserError(f"the tool {name} needs type hints and a docstring with an Args: section. {error}")
    return described


def _call(
    functions: dict[str, Any], runner: asyncio.Runner, most_chars: int, name: str, arguments: dict[str, Any]
) -> Result:
    try:
        keeps_state = isinstance(arguments.get("state"), bytes)  # the model's own arguments are never bytes
        if keeps_state:
            arguments["state"] = pickle.loads(arguments["state"]) if arguments["state"] else {}
        value = functions[name](**arguments)
        value = runner.run(value) if inspect.iscoroutine(value) else value
        text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else str(value)
        return Result(_cut(text, most_chars), state=pickle.dumps(arguments["state"]) if keeps_state else None)
    except (Exception, SystemExit) as error:
        return Result(
            _cut(f"Error: {explain(error)}", most_chars), "time-out" if isinstance(error, TimeoutError) else "error"
        )


def _is_nested(value: Any, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_is_nested(one, levels - 1) for one in inside)


def _cut(text: str, most_chars: int) -> str:
    if len(text) > most_chars:
        text = f"{text[: most_chars // 2]}\n[cut to {most_chars:,} characters]\n{text[-most_chars // 2 :]}"
    return text.encode(errors="replace").decode()  # half a Unicode character cannot be tokenized
