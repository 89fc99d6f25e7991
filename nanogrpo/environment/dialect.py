"""Reads a model's tool calls, and writes the text between its turns, as its chat template does."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.cells import Messages, is_nested
from nanogrpo.data.chat import decode, end_of_turn, opened_thinking
from nanogrpo.errors import UserError

MARK = "nanogrpo-mark"  # to find a place in what the template writes
CUT = "\U0010fffd"  # a private-use character; text is tokenized separately on each side of it
TURN_END = 2 * CUT  # stands for a turn that calls no tool; no two cuts in a reply lie side by side
MOST_NESTING = 50  # of lists and objects in a call


def _in_tags(**tool_calls: Any) -> dict[str, Any]:
    """A `response_template` for a tokenizer that has none. Thinking is a field, so a call inside it is none."""
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"repeats": True, **tool_calls},
        "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
    }
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


# Qwen's two ways to call.
JSON_IN_TAGS = _in_tags(
    open="<tool_call>",
    close_pattern=r'"(?:[^"\\]++|\\.)*+"?(*SKIP)(*FAIL)|</tool_call>',  # but not inside a string
    content="json",
    transform={"type": "function", "function": "{content}"},
)
XML_IN_TAGS = _in_tags(
    open_pattern=r"<tool_call>\s*(?:<function=)?(?P<name>[^<>\s]*)>?",
    close_pattern=r"</function>\s*</tool_call>",
    content="xml-inline",
    # One line break on each side of a value is layout. Whatever is no parameter becomes an unknown one, and is refused.
    content_args={
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))"
        r"|(?P<key>\S.*)"
    },
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
)


class Dialect:
    writes_calls = True  # until the template has been tried

    def __init__(self, tokenizer: Any, config: Config, schemas: list[dict[str, Any]], eos_ids: list[int]) -> None:
        """Tries the template. One that drops tools, results or replies would do so silently."""
        self.tokenizer = tokenizer
        self.schemas = schemas
        self.parameters = {schema["function"]["name"]: schema["function"]["parameters"] for schema in schemas}
        self.arguments = json.loads(config.chat_template_kwargs)
        self.arguments |= {"tools": schemas or None, "tokenize": False, "add_generation_prompt": True}
        special = [token for token in tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self.special = re.compile(f"(?=(?:{'|'.join(map(re.escape, special)) or '(?!)'})).", re.DOTALL)
        system = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
        self.question: Messages = [*system, {"role": "user", "content": "?"}]
        self.model = config.model
        self.ends = [decode(tokenizer, [id]) for id in {*eos_ids, end_of_turn(tokenizer)} - {None}]
        if config.env:
            with self._trying("a conversation of two turns"):
                self.closing_before_user = self._try_reply()
        if schemas:
            self._find_how_calls_are_written()

    @contextlib.contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template is a program, and may raise anything
            fault = error if isinstance(error, UserError) else f"fails on {what} ({error})"
            raise UserError(f"the chat template of {self.model} {fault}. Pass another --chat-template.") from error

    def _try_reply(self) -> str:
        """The token that closes a turn before the user's next. A plain-text template may have none."""
        if not self.tokenizer.chat_template:
            raise UserError("is missing, and --env needs one")
        exchange = [{"role": "assistant", "content": TURN_END}, {"role": "user", "content": MARK}]
        gap, reply, _ = self._render([*self.question, *exchange]).partition(TURN_END)[2].partition(MARK)
        if not reply:
            raise UserError("does not show a conversation of two turns")
        return min((token for token in self.ends if token in gap), key=gap.index, default="")

    def _find_how_calls_are_written(self) -> None:
        call = {"name": self.schemas[0]["function"]["name"], "arguments": {"text": MARK}}
        with self._trying("a tool call and its result"):
            opening, turn, self.closing = self._try_call(call)
        own = getattr(self.tokenizer, "response_template", None)
        if turn is None and (own or "<tool_call>" in opening):  # there is no call to try
            self.response_template = own or JSON_IN_TAGS
            return
        for self.response_template in [own] if own else [JSON_IN_TAGS, XML_IN_TAGS]:
            with contextlib.suppress(Exception):
                if call.items() <= self._parse(turn or "")["tool_calls"][0]["function"].items():
                    return
        example = f"such as {turn[-200:]!r}" if turn else "which are not asked for in <tool_call> tags"
        raise UserError(
            f"the tool calls of {self.model}, {example}, cannot be read. Add a response_template that reads them to "
            "its tokenizer_config.json, or pass a --chat-template that writes JSON in <tool_call> tags."
        )

    def read(self, turn: str, before: str) -> dict[str, Any]:
        """A turn of the model's, which follows the text `before`, as a message. Raises if it cannot be one."""
        if not self.schemas:
            return {"role": "assistant", "content": opened_thinking(before) + turn}
        message = self._parse(opened_thinking(before) + turn)
        if is_nested(message, MOST_NESTING):
            raise ValueError("it is nested too deep")
        message = {"role": "assistant", **message}
        message["content"] = message.get("content", "").removesuffix(self.closing).strip()
        if calls := message.get("tool_calls"):  # Llama's template takes one at a time, and Mistral's checks ids
            results = [result_of(call, self.fault_in(call) is None, "") for call in calls]
            self._render([*self.question, *self._history([message, *results])])
        return message

    def fault_in(self, call: dict[str, Any]) -> str | None:
        """Why one of a message's calls cannot be run."""
        function = call.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if not (isinstance(name, str) and isinstance(given := call["function"].get("arguments", {}), dict)):
            return 'a tool call needs a "name" and an object of "arguments".'
        if name not in self.parameters:
            return f"there is no tool {name}. The tools are: {', '.join(self.parameters)}."
        known = self.parameters[name]["properties"]
        if not set(self.parameters[name].get("required", [])) <= set(given) <= set(known):
            return f"the arguments of {name} are: {', '.join(known) or 'none'}."
        return None

    def between_turns(self, prompt: Messages, transcript: Messages, is_closed: bool) -> list[int]:
        """The template's tokens from the transcript's last turn to the next. The model may have closed that turn."""
        history = list(self._history(transcript))
        text = self._render([*prompt, *history])
        if history[-1]["role"] == "user":
            gap = text.rpartition(TURN_END)[2]
            is_closed = is_closed and bool(self.closing_before_user)
            gap = gap[gap.index(self.closing_before_user) :] if is_closed else gap
        else:  # Where results begin is where the text changes with them. No mark is safe from a call's arguments.
            end = 1 + max(index for index, message in enumerate(history) if message["role"] == "assistant")
            others = [reply | {"content": CUT} for reply in history[end:]]
            results_at = len(os.path.commonprefix([text, self._render([*prompt, *history[:end], *others])]))
            gap = text[text.rindex(self.closing, 0, results_at) :]
        tokens = [token for part in gap.split(CUT) for token in self.tokenizer.encode(part, add_special_tokens=False)]
        return tokens[1:] if is_closed else tokens

    def _history(self, transcript: Messages) -> Iterator[dict[str, Any]]:
        """For the template: each call with an id, which its result names, and a stand-in for a malformed one.

        The model's prose stays where it was drawn, so it is left out. Gemma's template would repeat it after a result.
        """
        turns = [index for index, message in enumerate(transcript) if message["role"] == "assistant"]
        count = 0
        for start, end in zip(turns, [*turns[1:], len(transcript)]):
            if transcript[start + 1]["role"] == "user":
                yield {"role": "assistant", "content": TURN_END}
                yield {"role": "user", "content": self._as_text(transcript[start + 1]["content"])}
                continue
            calls, results = [], []
            made: list[dict[str, Any]] = transcript[start].get("tool_calls") or [{}]
            for call, result in zip(made, transcript[start + 1 : end]):
                id = self._as_text(str(call.get("id") or f"call{count:05d}"))
                name = result["name"] or "unknown"
                arguments = call["function"].get("arguments", {}) if result["name"] else {}
                calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
                results.append(result | {"tool_call_id": id, "name": name, "content": self._as_text(result["content"])})
                count += 1
            yield {"role": "assistant", "content": "" if self.writes_calls else MARK, "tool_calls": calls}
            yield from results

    def _as_text(self, text: str) -> str:
        """With a cut through each special token."""
        return self.special.sub(rf"\g<0>{CUT}", text.replace(CUT, "").encode(errors="replace").decode())

    def _render(self, messages: Messages, **changes: Any) -> str:
        return self.tokenizer.apply_chat_template(messages, **self.arguments | changes)

    def _parse(self, turn: str) -> dict[str, Any]:
        return self.tokenizer.parse_response(turn + self.closing, self.response_template, prefix="", tools=self.schemas)

    def _try_call(self, function: dict[str, Any]) -> tuple[str, str | None, str]:
        """The prompt, the turn with which the model would make this call, and the token that closes that turn."""
        opening = self._render(self.question)
        if opening == self._render(self.question, tools=self.schemas * 2):  # some templates fail without any
            raise UserError("does not show tools")
        call = {"function": function}
        exchange = [{"role": "assistant", "tool_calls": [call]}, result_of(call, True, "a result")]
        # SmolLM3's and Granite 3's templates ignore `tool_calls`, and expect the calls in the turn's text.
        self.writes_calls = MARK in self._render([*self.question, *self._history(exchange)])
        text = self._render([*self.question, *self._history(exchange)])
        before, _, after = text.partition(MARK)
        if "a result" not in after:
            raise UserError("does not show tools' results")
        gap = after.partition("a result")[0]
        closings = [token for token in self.ends if token in gap]
        if not closings:
            raise UserError(f"has no EOS token in {gap!r}, between a call and its result, so the model would not stop")
        closing = min(closings, key=gap.index)
        if gap.count(closing) > 1:
            raise UserError(f"closes a turn twice in {gap!r}, between a call and its result")
        tokens = [self.tokenizer.encode(text, add_special_tokens=False) for text in (opening, before)]
        drawn = decode(self.tokenizer, tokens[1][len(os.path.commonprefix(tokens)) :]) + MARK + gap.split(closing)[0]
        return opening, drawn if self.writes_calls else None, closing


def result_of(call: dict[str, Any], is_well_formed: bool, text: str) -> dict[str, Any]:
    """As a message. The name in a malformed call is the model's own text, and no tool's."""
    return {"role": "tool", "name": call["function"]["name"] if is_well_formed else None, "content": text}
