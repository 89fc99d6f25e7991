"""One source's rows become its prompts. A row is kept, or dropped and counted, and what it loses on the way is said."""

import pickle
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from nanogrpo.config import Config
from nanogrpo.data.cells import Unusable, get, is_filled, question_of
from nanogrpo.data.chat import Chat, Template, within_limit
from nanogrpo.data.columns import Columns, Example, choose_columns, read_example
from nanogrpo.data.folders import listing
from nanogrpo.data.format1 import old_target
from nanogrpo.data.readers import MAX_ROW_CHARS, Row, Rows, ambiguous_comma, fold
from nanogrpo.data.stream import PromptSet
from nanogrpo.data.targets import may_have_decimal_comma
from nanogrpo.data.tasks import TASKS
from nanogrpo.environment.reward_specs import split_options
from nanogrpo.errors import UserError
from nanogrpo.rewards import CORRECTNESS, choice_letter

MAX_CHARS_PER_TOKEN = 64  # a prompt with more than this for each token allowed is dropped without tokenizing it
MAX_COLUMNS = 10_000
MAX_DEPTH = 100  # of lists and objects inside a row
MAX_ROWS = 10**8
COMMA_AS_LIST = "kept: an answer such as 0,5 is read as a list of numbers"


@dataclass(frozen=True)
class Source:
    """One entry of --data or --eval-data."""

    location: str
    options: dict[str, str]
    rewards: tuple[str, ...]  # empty: the default for this source
    evaluation: bool
    prompt_key: str | None
    answer_key: str | None


class Usable(NamedTuple):
    number: int
    row: Row
    example: Example
    chat: Chat


class Loader:
    columns: Columns

    def __init__(self, source: Source, name: str, template: Template, config: Config) -> None:
        self.source = source
        self.template = template
        self.config = config
        self.prompts = PromptSet(name, template.tokenizer)
        self.is_task = source.location in TASKS
        self.rewards = source.rewards or ((source.location,) if self.is_task else ("math",))
        self.in_use = {split_options(spec)[0] for spec in self.rewards}
        self.needs_answer = bool(self.in_use.intersection(CORRECTNESS))
        self.too_long = f"longer than --max-prompt-tokens {config.max_prompt_tokens}"
        self.notes: list[str] = []  # about whole files
        self.counts: Counter[str] = Counter()  # of remarks about rows
        self.first: dict[str, tuple[int, str]] = {}  # the number and place of each remark's first row
        self.all_choices = True
        self.comma_answer = ""  # the first such as 0,5
        self.writes_points = False  # some answer has a decimal point or LaTeX, so a comma is no decimal sign
        self.file = ""
        self.in_this_file: set[int] = set()  # hashes of prompts, in a folder
        self.in_earlier_files: set[int] = set()

    def load(self, rows: Rows) -> PromptSet:
        source = self.source
        rows = map(_within_depth, rows)
        head = list(islice(rows, 100))
        if not head:
            raise UserError(f"{source.location} has no rows. Check the file.")
        first_rows = [row for _, row in head]
        columns = choose_columns(source.location, first_rows, source.prompt_key, source.answer_key, self.needs_answer)
        self.columns = replace(columns, decimal_comma=source.options.get("decimal") == "comma")

        limit = self.config.eval_prompts if source.evaluation and self.config.eval_prompts else MAX_ROWS
        usable = self.usable(chain(head, rows))
        while chunk := list(islice(usable, min(256, limit - len(self.prompts)))):
            texts = self.template.render([one.chat for one in chunk])
            for one, text, fits in zip(chunk, texts, within_limit(self.template.tokenizer, texts, self.config)):
                if fits:
                    self.keep(one, text)
                else:
                    self.count(f"dropped: {self.too_long}", one.number, one.chat.place)
        if self.comma_answer and not self.writes_points:
            raise ambiguous_comma(self.first[COMMA_AS_LIST][1], "answer", self.comma_answer)
        self.prompts.rewards = ("choice",) if self.all_choices and not source.rewards else self.rewards
        self.prompts.summary = self.summarize()
        return self.prompts

    def usable(self, rows: Iterator[tuple[str, Row]]) -> Iterator[Usable]:
        for number, (place, row) in enumerate(rows):
            if number + 1 >= MAX_ROWS:
                raise UserError(f"{self.source.location} reaches the limit of {MAX_ROWS:,} rows. Use a part of it.")
            try:
                example = read_example(row, self.columns, self.needs_answer)
                if "choice" in self.in_use and not choice_letter(example.answer or ""):
                    raise Unusable("the answer is not the letter of an option")
                if isinstance(get(row, self.columns.prompt), str) or example.tools:  # unpacked only now
                    _within_depth((place, {"prompt": example.prompt, "tools": example.tools}))
                chat = self.template.chat(place, example, self.in_use)
                said = "".join(turn["content"] for turn in chat.messages) + (str(chat.tools) if chat.tools else "")
                if len(said) > MAX_CHARS_PER_TOKEN * self.config.max_prompt_tokens:
                    raise Unusable(self.too_long)
                if not said.isascii() and re.search("[\ud800-\udfff]", said):
                    raise Unusable("half of a Unicode character in the prompt")
                yield Usable(number, row, example, chat)
            except Unusable as cause:
                self.count(f"dropped: {cause}", number, place)

    def keep(self, usable: Usable, text: str) -> None:
        number, row, example, chat = usable
        record = pickle.dumps((number, text, example.answer, {**row, "prompt": example.prompt}, chat.messages))
        if len(record) > 4 * MAX_ROW_CHARS:
            raise UserError(f"{chat.place}: over the limit of {4 * MAX_ROW_CHARS:,} bytes. Shorten or remove it.")
        self.prompts.add(record)
        self.prompts.columns.update(row, () if example.answer is None else ["answer"])
        if len(self.prompts.columns) > MAX_COLUMNS:
            raise UserError(f"{chat.place}: the source is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        self.all_choices &= example.is_choice
        for remark in filter(None, [example.doubt, *example.remarks, *self.template.remarks(chat, text)]):
            self.count(f"kept: {remark}", number, chat.place)
        if self.repeats_another_file(chat.place, text):
            self.count("kept: an earlier file of the folder has the same prompt", number, chat.place)
        if self.needs_answer and "decimal" not in self.source.options:
            self.watch_commas(example.answer or "", number, chat.place)
        if not self.source.evaluation:
            self.add_to_digests(usable)

    def count(self, remark: str, number: int, place: str) -> None:
        self.counts[remark] += 1
        self.first[remark] = min(self.first.get(remark, (number, place)), (number, place))

    def repeats_another_file(self, place: str, text: str) -> bool:
        file = place.rpartition(", ")[0]
        if file == self.source.location:
            return False
        if file != self.file:
            self.file = file
            self.in_earlier_files |= self.in_this_file
            self.in_this_file = set()
        self.in_this_file.add(hash(text))
        return hash(text) in self.in_earlier_files

    def watch_commas(self, answer: str, number: int, place: str) -> None:
        if may_have_decimal_comma(answer):
            self.comma_answer = self.comma_answer or answer
            self.count(COMMA_AS_LIST, number, place)
        elif "\\" in answer or re.search(r"\d\.\d", answer):
            self.writes_points = True

    def add_to_digests(self, usable: Usable) -> None:
        """Not of the rendered text: some chat templates put today's date in it."""
        _, row, example, chat = usable
        prompts = self.prompts
        prompts.questions.update(ascii(question_of(example.prompt)).encode())
        for column, value in row.items():
            if is_filled(value):
                prompts.contents[column].update(f"{len(prompts)} {value}\n".encode(errors="replace"))
        turns = [(turn["role"], turn["content"]) for turn in chat.messages]
        prompts.digest.update(ascii([turns, old_target(row, self.columns, question_of(example.prompt))]).encode())
        if chat.rendered or chat.tools or getattr(self.template.tokenizer, "was_mislabelled", False):
            prompts.digest.update(b"version 0.1 made other tokens of this")

    def summarize(self) -> str:
        source = self.source
        prompts = self.prompts
        causes = [f"{times:,} {remark} (first: {self.first[remark][1]})" for remark, times in self.counts.most_common()]
        if not prompts:
            raise UserError(f"{source.location} has no usable row, with {self.columns}. {'; '.join(causes)}.")
        facts = [f"{len(prompts):,} {'evaluation' if source.evaluation else 'training'} prompts"]
        facts += ["generated" if self.is_task else str(self.columns), "reward " + " + ".join(prompts.rewards)]
        facts += [f"weight {source.options['weight']}"] if "weight" in source.options else []
        used = {"answer", *(fold(key[0]) for keys in self.columns.keys().values() for key in keys)}
        unused = sorted(column for column in prompts.columns if fold(column) not in used)
        if unused and not self.is_task:
            causes.append(f"columns that the model does not see, and only a reward can: {listing(unused)}")
        return "\n  ".join([f"{prompts.name}: {'; '.join(facts)}", *causes, *self.notes[:20]])


def _within_depth(placed: tuple[str, Row]) -> tuple[str, Row]:
    level: list[Any] = [placed[1]]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(value.values() if isinstance(value, dict) else value for value in level)
        level = [value for value in inside if isinstance(value, dict | list)]
        if not level:
            return placed
    raise UserError(f"{placed[0]}: nested more than the limit of {MAX_DEPTH} deep. Remove it.")
