"""From one row to its prompt's record, or to why it is dropped. No row depends on another, so cores share them."""

import multiprocessing
import os
import pickle
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from nanogrpo.data.cells import Unusable, get, is_filled, is_nested, question_of, with_text
from nanogrpo.data.chat import MAX_CHARS_PER_TOKEN, Chat, Template, within_limit
from nanogrpo.data.columns import Columns, Example, read_example
from nanogrpo.data.demonstrations import AssistantTurns, written_answer
from nanogrpo.data.format1 import old_target, old_turns
from nanogrpo.data.readers import MAX_ROW_CHARS, Row, is_arrow
from nanogrpo.environment.grader import NUMBER, accepted, choice_letters
from nanogrpo.errors import UserError, die_with
from nanogrpo.rewards import math_reward

MAX_DEPTH = 100  # of lists and objects inside a row
CHUNK_ROWS = 256
SERIAL_CHUNKS = 16  # a source of no more than this starts no process
MOST_PROCESSES = 8

NumberedRow = tuple[int, tuple[str, Row]]  # with its place


class Dropped(NamedTuple):
    number: int
    place: str
    cause: str


class Slotted(NamedTuple):
    """A row that has a slot in the order of prompts. One with a flaw keeps its slot, but is not trained on."""

    number: int
    place: str
    flaw: str | None
    record: bytes  # for a PromptSet
    answer: str | None
    is_choice: bool
    is_rendered: bool
    text_hash: int
    # For the digests. They are not of the rendered text, since some chat templates put today's date in it.
    question: bytes
    cells: dict[str, bytes | None]
    as_in_version_1: bytes


@dataclass(frozen=True)
class RowReader:
    columns: Columns
    template: Template
    rewards: set[str]  # their names
    needs_answer: bool
    names_format: bool  # all of the source's first prompts do
    has_prompts: bool  # if not, an episode gives the first message
    turns: AssistantTurns | None  # under --loss sft
    limit: int  # in tokens
    too_long: str

    def read_all(self, rows: Iterator[NumberedRow]) -> Iterator[Dropped | Slotted]:
        """In their order."""
        chunks = iter(lambda: list(islice(rows, CHUNK_ROWS)), [])
        for chunk in islice(chunks, SERIAL_CHUNKS):
            yield from self.read(chunk)
        processes = min(os.cpu_count() or 1, MOST_PROCESSES)
        under_way: deque[Future[list[Dropped | Slotted]]] = deque()
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _adopt, (self, os.getpid())) as pool:
            for chunk in chunks:
                under_way.append(pool.submit(_read_in_worker, chunk))
                if len(under_way) > 2 * processes:
                    yield from under_way.popleft().result()
            for future in under_way:
                yield from future.result()

    def read(self, rows: Iterable[NumberedRow]) -> list[Dropped | Slotted]:
        results: list[Dropped | Slotted] = []
        usable = []
        for number, (place, row) in rows:
            try:
                usable.append((number, row, *self._conversation(place, row)))
            except Unusable as cause:
                results.append(Dropped(number, place, str(cause)))
        texts = self.template.render([chat for *_, chat in usable]) if usable else []
        all_fit = within_limit(self.template.tokenizer, texts, self.limit)
        for (number, stored, row, example, chat), text, fits in zip(usable, texts, all_fit):
            if fits:
                results.append(self._slotted(number, stored, row, example, chat, text))
            else:
                results.append(Dropped(number, chat.place, self.too_long))
        return sorted(results)

    def _conversation(self, place: str, row: Row) -> tuple[Row, Example, Chat]:
        from_arrow = is_arrow(place.rpartition(", ")[0])
        row = with_text(row) if from_arrow else row
        example = read_example(row, self.columns, self.needs_answer, from_arrow)
        if "choice" in self.rewards and not choice_letters(example.answer or "", example.answer or ""):
            raise Unusable("the answer is not the letter of an option")
        if isinstance(get(row, self.columns.prompt), str) or example.tools:  # unpacked only now
            check_depth(place, {"prompt": example.prompt, "tools": example.tools})
        chat = self.template.chat(place, example, self.rewards, self.names_format)
        if self.turns:
            chat = replace(chat, messages=chat.messages + written_answer(row, self.columns, from_arrow))
        said = "".join(turn["content"] for turn in chat.messages) + (str(chat.tools) if chat.tools else "")
        if len(said) > MAX_CHARS_PER_TOKEN * self.limit:
            raise Unusable(self.too_long)
        if not said.isascii() and re.search("[\ud800-\udfff]", said):
            raise Unusable("half of a Unicode character in the prompt")
        return row, example, chat

    def _slotted(self, number: int, stored: Row, row: Row, example: Example, chat: Chat, text: str) -> Slotted:
        """The digests are of the row as it is `stored`, before its bytes became text."""
        messages = [turn for turn in chat.messages if self.has_prompts or turn["role"] == "system"]
        record = pickle.dumps(
            (number, text, example.answer, {**row, "prompt": example.prompt}, messages, example.system)
        )
        if len(record) > 4 * MAX_ROW_CHARS:
            raise UserError(f"{chat.place}: over the limit of {4 * MAX_ROW_CHARS:,} bytes. Shorten or remove it.")
        question = question_of(example.prompt)
        turns = old_turns(chat.messages, self.template.with_system_turn(example))
        as_in_version_1 = ascii([turns, old_target(stored, self.columns, question)]).encode()
        if chat.rendered or chat.tools or self.template.was_mislabelled:
            as_in_version_1 += b"version 0.1 made other tokens of this"
        return Slotted(
            number,
            chat.place,
            self._flaw(example, chat, text),
            record,
            example.answer,
            example.is_choice,
            is_rendered=bool(chat.rendered),
            text_hash=hash(text),
            question=ascii(get(stored, self.columns.prompt) if self.columns.is_flattened else question).encode(),
            cells={name: f"{one}".encode(errors="replace") if is_filled(one) else None for name, one in stored.items()},
            as_in_version_1=as_in_version_1,
        )

    def _flaw(self, example: Example, chat: Chat, text: str) -> str | None:
        if flaw := example.flaw or self.template.flaw(chat, text):
            return flaw
        if self.turns:
            try:
                self.turns.spans(text, chat.messages)
            except Unusable as cause:
                return str(cause)
        answer = example.answer or ""
        is_graded_as_maths = "math" in self.rewards and not NUMBER.fullmatch(answer)
        if is_graded_as_maths and not math_reward(f"\\boxed{{{accepted(answer)[0]}}}", answer):
            return "the answer does not score even as its own response"
        return None


def check_depth(place: str, row: Row) -> None:
    if is_nested(row, MAX_DEPTH):
        raise UserError(f"{place}: nested more than the limit of {MAX_DEPTH} deep. Remove it.")


_reader: RowReader  # in a worker


def _adopt(reader: RowReader, parent: int) -> None:
    global _reader
    _reader = reader
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    die_with(parent)


def _read_in_worker(rows: list[NumberedRow]) -> list[Dropped | Slotted]:
    return _reader.read(rows)
