"""Reads a model's tool calls, and writes the text between its turns, as its chat template does."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from functools import cached_property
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


def _starts_of(tokens: list[str]) -> re.Pattern[str]:
    choices = "|".join(re.escape(token) for token in tokens if len(token.strip()) > 1)
    return re.compile(f"(?=(?:{choices or '(?!)'})).", re.DOTALL)


class Dialect:
    writes_calls = True  # until the template has been tried

    def __init__(self, tokenizer: Any, config: Config, schemas: list[dict[str, Any]], eos_ids: list[int]) -> None:
        """Tries the template. One that drops tools, results or replies would do so silently."""
        self.tokenizer = tokenizer
        self.schemas = schemas
        self.arguments = json.loads(config.chat_template_kwargs)
        self.arguments |= {"tools": schemas or None, "tokenize": False, "add_generation_prompt": True}
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        in_template = [token.content for token in added if token.content in str(tokenizer.chat_template)]
        self.special = _starts_of(special)
        self.structural = _starts_of(special + [text for text in in_template if not text.isalnum()])
        system = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []
        self.question: Messages = [*system, {"role": "user", "content": "?"}]
        self.model = config.model
        self.ends = [decode(tokenizer, [id]) for id in {*eos_ids, end_of_turn(tokenizer)} - {None}]
        if schemas:
            self._find_how_calls_are_written()

    @contextlib.contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template is a program, and may raise anything
            fault = error if isinstance(error, UserError) else f"fails on {what} ({error})"
            raise UserError(f"the chat template of {self.model} {fault}. Pass another --chat-template.") from error

    @cached_property
    def closing_before_user(self) -> str:
        """The token that closes a turn before the user's next. A plain-text template may have none."""
        with self._trying("a conversation of two turns"):
            if not self.tokenizer.chat_template:
                raise UserError("is missing, and a conversation needs one")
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
        if calls := message.get("tool_calls"):
            for call in calls:
                function: Any = call["function"] if isinstance(call.get("function"), dict) else {}
                if not (
                    isinstance(function.get("name"), str) and isinstance(function.setdefault("arguments", {}), dict)
                ):
                    raise ValueError('it needs a "name" and an object of "arguments".')
            results = [{"role": "tool", "content": ""}] * len(calls)
            self._render([*self.question, *self._history([message, *results])])  # Llama's takes one call at a time
        return message

    def opening(self, messages: Messages, prefill: str) -> list[int]:
        """The tokens of a new sequence's prompt."""
        patterns = {"assistant": _starts_of([]), "tool": self.structural}
        safe = [one | {"content": _cut(one["content"], patterns.get(one["role"], self.special))} for one in messages]
        return self._tokenize(self._render(safe) + prefill)

    def between_turns(self, prompt: Messages, transcript: Messages, is_closed: bool) -> list[int]:
        """The template's tokens from the transcript's last turn to the next. The model may have closed that turn."""
        history = list(self._history(transcript))
        text = self._render([*prompt, *history])
        end = 1 + max(index for index, message in enumerate(history) if message["role"] == "assistant")
        if history[end]["role"] != "tool":
            gap = text.rpartition(TURN_END)[2]
            is_closed = bool(self.closing_before_user) and is_closed
            gap = gap[gap.index(self.closing_before_user) :] if is_closed else gap
        else:  # Where results begin is where the text changes with them. No mark is safe from a call's arguments.
            others = [reply | {"content": CUT} for reply in history[end:]]
            results_at = len(os.path.commonprefix([text, self._render([*prompt, *history[:end], *others])]))
            gap = text[text.rindex(self.closing, 0, results_at) :]
        return self._tokenize(gap)[is_closed:]

    def _history(self, transcript: Messages) -> Iterator[dict[str, Any]]:
        """For the template: each call with an id, which its result names, and a stand-in for a malformed one.

        The model's prose is left out, since its tokens exist already. Gemma's template would repeat it after a result.
        """
        turns = [index for index, message in enumerate(transcript) if message["role"] == "assistant"]
        count = 0
        for start, end in zip(turns, [*turns[1:], len(transcript)]):
            replies = [one | {"content": _cut(one["content"], self.structural)} for one in transcript[start + 1 : end]]
            calls = []
            made: list[Any] = transcript[start].get("tool_calls") or [{}]
            for call, result in zip(made, replies):
                if result["role"] == "tool":
                    is_known = call and call["function"]["name"] in (one["function"]["name"] for one in self.schemas)
                    function = call["function"] if is_known else {"name": "unknown", "arguments": {}}
                    id = _cut(str(call.get("id") or f"call{count:05d}"), self.structural)
                    calls.append({"id": id, "type": "function", "function": {"arguments": {}, **function}})
                    result |= {"tool_call_id": id, "name": function["name"]}
                    count += 1
            if calls:
                yield {"role": "assistant", "content": "" if self.writes_calls else MARK, "tool_calls": calls}
            else:
                yield {"role": "assistant", "content": TURN_END}
            yield from replies

    def _tokenize(self, text: str) -> list[int]:
        return [token for part in text.split(CUT) for token in self.tokenizer.encode(part, add_special_tokens=False)]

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
        exchange: Messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "a result"}]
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


def _cut(text: str, tokens: re.Pattern[str]) -> str:
    """With a cut through each of these tokens, so that it is spelled as plain text."""
    return tokens.sub(rf"\g<0>{CUT}", text.replace(CUT, "").encode(errors="replace").decode())
