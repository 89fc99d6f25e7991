"""From a row to the text that the model sees: the system turn, instructions, the chat template, and tokens."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nanogrpo.data.cells import BROKEN_CALL, Messages, Unusable, as_messages, question_of, text_in, with_question
from nanogrpo.data.columns import Example
from nanogrpo.errors import UserError
from nanogrpo.sample import TokenIds

if TYPE_CHECKING:  # reward workers import this file, and need no flags
    from nanogrpo.config import Config

MAX_CHARS_PER_TOKEN = 64  # a text with more than this for each token allowed is too long, without tokenizing it
ASK_FOR_BOX = "Please reason step by step, and put your final answer within \\boxed{}."
ASK_FOR_LETTER = "Please reason step by step, and put the letter of the correct option within \\boxed{}."
ASK_FOR_TAGS = "Reason between <think> and </think>, then give only your final answer between <answer> and </answer>."
# A box with digits or LaTeX in it is a part of the problem. "Answer:" is a request in quotes, or before a placeholder.
NAMES_A_FORMAT = re.compile(
    r"""\\boxed(?!\{[^{}]{0,40}[\d\\])|<answer>|####|["'`]A(?:nswer)?:|Answer: ?[$<\[][A-Za-z]{2}"""
)
OPENS_SOME_TEMPLATE = re.compile(r"<[|｜][\w▁]+[|｜]>|(<s>)?\s*\[INST\]|(<bos>)?<start_of_turn>")


@dataclass(frozen=True)
class Chat:
    """A row's conversation, ready for the template."""

    place: str
    messages: Messages
    tools: list[Any] | None = None
    rendered: str | None = None  # if the row's text has been through the template already


class Template:
    def __init__(self, tokenizer: Any, config: "Config", tools: list[Any] | None, is_whole: bool = False) -> None:
        """`tools` are the schemas of --tools, which stand in for a row's own. A whole chat ends with its answer."""
        self.tools = tools
        self.tokenizer = tokenizer
        self.was_mislabelled = getattr(tokenizer, "was_mislabelled", False)
        self.config = config
        self.arguments = {"add_generation_prompt": True, **json.loads(config.chat_template_kwargs), "tokenize": False}
        self.arguments |= {"tools": tools} if tools else {}
        self.arguments |= {"add_generation_prompt": False} if is_whole else {}
        self.prefill = "" if is_whole else config.prefill
        self.markers = self.find_markers() if tokenizer.chat_template else ()
        self.structural_tokens = {*self.markers, tokenizer.eos_token} - {None} if self.markers else set()

    def find_markers(self) -> tuple[str, ...]:
        """The special tokens with which the template marks turns."""
        try:
            [text] = self.apply([Chat("", [{"role": "user", "content": "?"}])])
        except UserError:  # it may insist on a system turn
            text = str(self.tokenizer.chat_template)
        added = self.tokenizer.get_added_vocab()
        return tuple(token for token in added if token in text and len(token.strip()) > 2 and "think" not in token)

    def chat(self, place: str, example: Example, rewards: set[str], source_names_format: bool) -> Chat:
        messages = as_messages(example.prompt)
        if len(messages) == 1 and self.is_rendered(messages[0]["content"]):
            if self.config.system_prompt is not None or self.tools:
                flag = "--tools" if self.tools else "--system-prompt"
                raise Unusable(f"it has been through the chat template, so {flag} cannot apply")
            return Chat(place, messages, rendered=messages[0]["content"])
        messages = self.with_system_turn(example)
        if request := request_for_format(messages, rewards, example.is_choice, source_names_format):
            messages = with_question(messages, f"{question_of(messages).rstrip()}\n\n{request}")
        return Chat(place, messages, None if self.tools else example.tools)

    def with_system_turn(self, example: Example) -> Messages:
        messages = as_messages(example.prompt)
        system_prompt = example.system if self.config.system_prompt is None else self.config.system_prompt
        if system_prompt is None:
            return messages
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return system + [turn for turn in messages if turn["role"] != "system"]

    def is_rendered(self, text: str) -> bool:
        text = text.strip()
        if not text.startswith(self.markers):
            if self.markers and OPENS_SOME_TEMPLATE.match(text):
                raise Unusable("it has been through another model's chat template")
            return False
        if self.tokenizer.eos_token and text.endswith(self.tokenizer.eos_token):
            raise Unusable("it has been through the chat template, and ends with a closed turn")
        return True

    def render(self, chats: list[Chat]) -> list[str]:
        return [text + self.prefill for text in self.apply(chats)]

    def apply(self, chats: list[Chat]) -> list[str]:
        if len(chats) > 1 and any(chat.tools or chat.rendered for chat in chats):
            return [text for chat in chats for text in self.apply([chat])]
        if chats[0].rendered:
            return [chats[0].rendered]
        if not self.tokenizer.chat_template:
            return ["\n\n".join(turn["content"] for turn in chat.messages) for chat in chats]
        arguments = self.arguments | ({"tools": chats[0].tools} if chats[0].tools else {})
        try:
            return list(self.tokenizer.apply_chat_template([chat.messages for chat in chats], **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            if len(chats) > 1:  # find the row
                return [text for chat in chats for text in self.apply([chat])]
            fix = "Check the row's roles, --system-prompt and --chat-template-kwargs."
            raise UserError(
                f"{chats[0].place}: the model's chat template fails on this row ({error}). {fix}"
            ) from error

    def loses_calls(self, chat: Chat, text: str) -> bool:
        """Whether the text would be the same if one of the row's earlier tool calls had another name."""
        for at, turn in enumerate(chat.messages):
            calls = turn.get("tool_calls", [])
            for index, call in enumerate(calls):
                renamed = {**call, "name": "another", "function": {**call.get("function", call), "name": "another"}}
                changed = {**turn, "tool_calls": [*calls[:index], renamed, *calls[index + 1 :]]}
                messages = [*chat.messages[:at], changed, *chat.messages[at + 1 :]]
                if self.render([replace(chat, messages=messages)]) == [text]:
                    return True
        return any(turn.get("function_call") for turn in chat.messages)  # OpenAI's older form, which none renders

    def flaw(self, chat: Chat, text: str) -> str | None:
        """What of a row its text lacks, or holds in another sense."""
        if chat.rendered:
            return None
        if any(BROKEN_CALL in turn.get("tool_calls", []) for turn in chat.messages):
            return "a tool call's arguments are not a JSON object"
        if self.loses_calls(chat, text):
            return "the chat template leaves out an earlier tool call"
        for at, turn in enumerate(chat.messages):
            if turn["content"].strip() not in text:  # the template may only have escaped it, or taken its thinking out
                changed = [*chat.messages[:at], {**turn, "content": turn["content"] + "?"}, *chat.messages[at + 1 :]]
                if self.render([replace(chat, messages=changed)]) == [text]:
                    return f"the chat template leaves out a turn of the role {turn['role'][:40]!r}"
        if chat.tools and [text] == self.render([Chat(chat.place, chat.messages)]):
            return "the chat template leaves out its tools"
        if any(marker in turn["content"] for turn in chat.messages for marker in self.structural_tokens):
            return "its text holds a special token, which would open or end a turn"
        return None


def request_for_format(messages: Messages, rewards: set[str], is_choice: bool, source_names_format: bool) -> str | None:
    """What the built-in rewards need, unless both this prompt and its source name a format."""
    said = text_in(messages)
    if "format" in rewards and not ("<think>" in said and "<answer>" in said):
        return ASK_FOR_TAGS
    if rewards & {"math", "choice"} and not (source_names_format and NAMES_A_FORMAT.search(said)):
        return ASK_FOR_LETTER if is_choice or "choice" in rewards else ASK_FOR_BOX
    return None


def opened_thinking(before: str) -> str:
    """Some chat templates open the model's thinking for it. `before` is the text up to its turn."""
    _, opened, rest = before.rpartition("<think>")
    return "" if rest.strip() else opened + rest


def end_of_turn(tokenizer: Any) -> int:
    """The token with which the template closes an answer. A base model's EOS is often another."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "The answer."}]
    try:
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("The answer.")[2]
    except Exception:  # a template is a program, and may raise anything
        ending = ""
    special = {id for token, id in tokenizer.get_added_vocab().items() if token.strip()}
    return next(
        (id for id in tokenizer.encode(ending, add_special_tokens=False) if id in special), tokenizer.eos_token_id
    )


def within_limit(tokenizer: Any, texts: list[str], limit: int) -> list[bool]:
    """Which texts are within the limit. Tokenizing is most of the cost of loading, so only long ones are counted."""
    # A token covers at least one byte. Unicode normalization may triple the bytes, and a tokenizer may add two tokens.
    most = [2 + (len(text) if text.isascii() else 3 * len(text.encode())) for text in texts]
    doubtful = [index for index, bound in enumerate(most) if bound > limit]
    long = [texts[index] for index in doubtful]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and not backend.truncation and not backend.padding:  # a third quicker, for it tracks no offsets
        encoded = backend.encode_batch_fast(long, add_special_tokens=not tokenizer.chat_template)
    else:
        encoded = tokenize(tokenizer, long)
    for index, tokens in zip(doubtful, encoded):
        most[index] = len(tokens)
    return [bound <= limit for bound in most]


def tokenize(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # A chat template writes its own BOS token.
    options = {"add_special_tokens": not tokenizer.chat_template, "return_attention_mask": False, "verbose": False}
    return list(tokenizer(texts, **options)["input_ids"]) if texts else []


def decode(tokenizer: Any, tokens: Any) -> str:
    """All that the tokens spell, special ones too."""
    ids = np.asarray(tokens).tolist()  # transformers is slow to convert an array itself
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def text_of(tokenizer: Any, tokens: TokenIds, finished: bool, eos_ids: list[int], strings: Sequence[str]) -> str:
    """As rewards and tools read it: without its EOS, and no further than the stop string that ended it."""
    if not finished:
        return decode(tokenizer, tokens)
    if tokens[-1] in eos_ids:
        return decode(tokenizer, tokens[:-1])
    return without_overhang(decode(tokenizer, tokens), strings)


def without_overhang(text: str, strings: Sequence[str]) -> str:
    """The token that completes a string may go on beyond it. `text` is that of a turn which a string ended."""
    ends = [text.rindex(string) + len(string) for string in strings if string in text]
    return text[: max(ends, default=len(text))]
