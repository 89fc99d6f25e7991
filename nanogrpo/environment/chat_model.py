"""The model as an episode sees it: messages in, a message out. Underneath, it keeps the exact tokens.

A conversation that only grows is one sequence. What the model sampled stays as it is, and only the text between two
turns is tokenized. Any other conversation begins another sequence.
"""

import copy
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nanogrpo.config import Config
from nanogrpo.data.cells import BROKEN_CALL, Messages, Unusable, message
from nanogrpo.data.chat import MAX_CHARS_PER_TOKEN, decode, opened_thinking, text_of
from nanogrpo.environment.dialect import Dialect
from nanogrpo.errors import EndEpisode, UserError
from nanogrpo.sample import Conversation, Decoding, Prompt, Sample, Turn

ROLES = ("system", "user", "assistant", "tool")


class Vocabulary:
    """What all episodes of a worker share."""

    def __init__(self, config: Config, tokenizer: Any, eos_ids: list[int]) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.eos_ids = eos_ids
        self._dialect = lru_cache(256)(lambda tools: Dialect(tokenizer, config, json.loads(tools), eos_ids))

    def dialect(self, tools: list[Any]) -> Dialect:
        return self._dialect(json.dumps(tools))


@dataclass(eq=False)
class Dialogue:
    """One sequence, while it can grow."""

    sample: Sample
    tools: list[Any]
    prompt: Messages
    messages: Messages = field(default_factory=list)
    is_busy: bool = False

    def is_continued_by(self, messages: Messages, tools: list[Any]) -> bool:
        own = self.prompt + self.messages
        replies = messages[len(own) :]
        if self.is_busy or tools != self.tools or not replies or own[-1]["role"] != "assistant":
            return False
        if not all(ours is theirs or _said(ours) == _said(theirs) for ours, theirs in zip(own, messages)):
            return False
        # Either each call gets its result, in their order, or none does. Only the user may speak after that.
        calls = messages[len(own) - 1].get("tool_calls") or [{}]
        results = replies[: len(calls)] if replies[0]["role"] == "tool" and tools else []
        in_order = all(one.get("tool_call_id") in (None, call.get("id")) for call, one in zip(calls, results))
        expected = ["tool"] * len(calls if results else []) + ["user"] * (len(replies) - len(results))
        return in_order and [one["role"] for one in replies] == expected


def _said(one: dict[str, Any]) -> tuple[Any, ...]:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in one.get("tool_calls", [])]
    return one["role"], one["content"], one.get("reasoning_content") or "", calls


class Reply(NamedTuple):
    message: dict[str, Any]
    text: str  # as the model wrote it
    finished: bool
    fault: str | None = None  # why its tool calls cannot be read
    prompt_tokens: int = 0
    new_tokens: int = 0


class Model:
    base_url: str  # these two are for an OpenAI client; see endpoint.py
    api_key: str

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Prompt,
        tools: list[Any],
        decoding: Decoding,
        generate: Callable[[Sample], Awaitable[Sample]],
    ) -> None:
        """The prompt's tokens were made with `tools`."""
        self.vocabulary = vocabulary
        self.config = vocabulary.config
        self.prompt = prompt
        self.tools = tools
        self.decoding = decoding
        self.generate = generate
        self.context = self.config.max_prompt_tokens + decoding.max_new_tokens
        self.dialogues: list[Dialogue] = []
        self.turns: list[Turn] = []
        self.requests = self.open_requests = 0
        self.has_answered = False
        self.chats_past_limit = 0

    async def chat(self, messages: Messages, tools: list[Any] | None = None) -> dict[str, Any]:
        """The assistant's next message. Past --max-turns or --max-new-tokens it is empty."""
        return copy.deepcopy((await self.checked_turn(messages, tools)).message)

    async def checked_turn(self, messages: Any, tools: Any, max_tokens: int | None = None) -> Reply:
        """For what users' code or a client sends. An empty message lets them come to their own end and reward."""
        if reply := await self.turn(_checked_messages(messages), _checked_tools(tools or []), max_tokens):
            return reply
        self.chats_past_limit += 1
        if self.chats_past_limit > self.config.max_turns:
            raise EndEpisode("the episode went on chatting past --max-turns or --max-new-tokens")
        return Reply({"role": "assistant", "content": ""}, "", finished=False)

    async def turn(self, messages: Messages, tools: list[Any], max_tokens: int | None = None) -> Reply | None:
        """None if there is no room for it."""
        if self.requests > self.config.max_turns:
            return None
        dialect = self.vocabulary.dialect(tools)
        dialogue = next((one for one in reversed(self.dialogues) if one.is_continued_by(messages, tools)), None)
        try:
            if dialogue:
                self._add_replies(dialogue, messages[len(dialogue.prompt) + len(dialogue.messages) :], dialect)
            else:
                dialogue = self._begin(messages, tools, dialect)
        except UserError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            fault = f"{self.prompt.id}: the chat template fails on this prompt's turns ({error})."
            raise UserError(f"{fault} Check their roles, or pass another --chat-template.") from error
        if (room := dialogue.sample.tokens_left) <= 0:
            return None

        self.requests += 1
        self.open_requests += 1
        dialogue.is_busy = True
        try:
            decoding = replace(self.decoding, max_new_tokens=min(room, max_tokens or room))
            drawn = await self.generate(Sample(self.requests, dialogue.sample.tokens, decoding))
        finally:
            self.open_requests -= 1
            self.has_answered = True
            dialogue.is_busy = False
        return self._add_turn(dialogue, drawn, dialect)

    def was_used(self) -> bool:
        """Since this was last asked."""
        has_answered, self.has_answered = self.has_answered, False
        return has_answered or self.open_requests > 0

    def _begin(self, messages: Messages, tools: list[Any], dialect: Dialect) -> Dialogue:
        """A prompt that is longer than --max-prompt-tokens takes the excess from its response."""
        tokens = self.prompt.tokens
        if (messages, tools) != (self.prompt.messages, self.tools):
            messages = list(map(self._within_reach, messages))
            tokens = np.array(dialect.opening(messages, self.config.prefill), np.int32)
        room = min(self.decoding.max_new_tokens, self.context - len(tokens))
        return Dialogue(Sample(0, tokens, replace(self.decoding, max_new_tokens=room)), tools, list(messages))

    def _within_reach(self, one: dict[str, Any]) -> dict[str, Any]:
        most = MAX_CHARS_PER_TOKEN * self.context
        return one if len(one["content"]) <= most else one | {"content": one["content"][:most]}

    def _add_replies(self, dialogue: Dialogue, replies: Messages, dialect: Dialect) -> None:
        sample = dialogue.sample
        messages = dialogue.messages + list(map(self._within_reach, replies))
        is_closed = int(sample.response_tokens[-1]) in self.vocabulary.eos_ids  # and not ended by a stop string
        tokens = dialect.between_turns(dialogue.prompt, messages, is_closed)
        added = np.array(tokens[: sample.decoding.max_new_tokens - sample.response_length], np.int32)
        dialogue.messages = messages
        if len(added):
            sample.inserted += ((sample.response_length, sample.response_length + len(added)),)
        sample.response_tokens = np.append(sample.response_tokens, added)
        sample.logprobs = np.append(sample.logprobs, np.zeros(len(added), np.float32))
        sample.finished = False

    def _add_turn(self, dialogue: Dialogue, drawn: Sample, dialect: Dialect) -> Reply:
        sample, tokenizer = dialogue.sample, self.vocabulary.tokenizer
        before = decode(tokenizer, sample.tokens[-256:])  # it may have opened the model's thinking
        text = text_of(tokenizer, drawn.response_tokens, drawn.finished, self.vocabulary.eos_ids, self.config.stop)
        if not dialogue.messages:
            self.dialogues.append(dialogue)
            sample.version = drawn.version
            before = before.removesuffix(self.config.prefill)
            text = self.config.prefill + text
        prompt_tokens = len(sample)
        offset = sample.response_length
        sample.inserted += tuple((offset + start, offset + end) for start, end in drawn.inserted)
        sample.response_tokens = np.append(sample.response_tokens, drawn.response_tokens)
        sample.logprobs = np.append(sample.logprobs, drawn.logprobs)
        sample.finished = drawn.finished
        sample.budget_reached |= drawn.budget_reached
        for name, rows in drawn.per_token.items():
            sample.per_token[name] = np.concatenate([sample.per_token.get(name, rows[:0]), rows])

        whole = opened_thinking(before) + text
        self.turns.append(Turn(self.dialogues.index(dialogue), drawn.drawn_length, whole))
        said, fault = {"role": "assistant", "content": whole}, None
        try:
            said = dialect.read(text, before)
        except Exception as error:  # the model may write anything
            fault = "the tool call cannot be read: " + str(error).partition("\n")[0]
        dialogue.messages.append(said)
        return Reply(said, whole, drawn.finished, fault, prompt_tokens, drawn.response_length)

    def conversations(self) -> list[Conversation]:
        tokenizer = self.vocabulary.tokenizer
        return [
            Conversation(
                one.prompt,
                one.messages,
                prompt_text=decode(tokenizer, one.sample.prompt_tokens),
                text=tokenizer.decode(one.sample.response_tokens.tolist(), skip_special_tokens=True),
            )
            for one in self.dialogues
        ]


def _checked_messages(messages: Any) -> Messages:
    if not (isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)):
        raise ValueError("messages must be a list of objects, each with a role and a content")
    try:
        checked = [message(one | {"role": "system"} if one.get("role") == "developer" else one) for one in messages]
    except Unusable as cause:
        raise ValueError(str(cause)) from None
    for one in checked:
        if one["role"] not in ROLES:
            raise ValueError(f"a message's role must be one of {', '.join(ROLES)}")
        if any(call == BROKEN_CALL or "name" not in call.get("function", {}) for call in one.get("tool_calls", [])):
            raise ValueError("a tool call needs a function with a name, and a JSON object as its arguments")
    return json.loads(json.dumps(checked))  # a copy, of plain values


def _checked_tools(tools: Any) -> list[Any]:
    try:
        if isinstance(tools, list) and all(isinstance(tool["function"]["name"], str) for tool in tools):
            return json.loads(json.dumps(tools))
    except (TypeError, KeyError):
        pass
    raise ValueError('tools must be a list of JSON schemas, each as {"type": "function", "function": {"name": ...}}')
