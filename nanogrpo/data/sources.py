"""Each source of a run becomes prompts. A row is kept, or dropped and counted, and any loss is said."""

import codecs
import contextlib
import os
import pickle
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from nanogrpo.config import Config
from nanogrpo.data.cells import NO_PROMPT, Unusable, get, is_filled, is_nested, question_of, text_in, with_text
from nanogrpo.data.chat import MAX_CHARS_PER_TOKEN, NAMES_A_FORMAT, Chat, Template, within_limit
from nanogrpo.data.columns import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    Columns,
    Example,
    choose_columns,
    has_prompts,
    read_example,
    with_conventions,
)
from nanogrpo.data.format1 import old_target, old_turns
from nanogrpo.data.readers import (
    DATA_FILE,
    MAX_ROW_CHARS,
    SPLIT_IN_PATH,
    PlacedRows,
    Row,
    ambiguous_comma,
    fold,
    is_arrow,
    listing,
    read_source,
)
from nanogrpo.data.stream import Data, Problem, PromptSet
from nanogrpo.data.targets import ANSWER_KINDS, may_have_decimal_comma
from nanogrpo.data.tasks import TASKS
from nanogrpo.environment.reward_specs import split_options
from nanogrpo.errors import UserError, printable
from nanogrpo.grader import NUMBER, accepted, choice_letters
from nanogrpo.redaction import SOURCE_OPTIONS, digest, public_spec
from nanogrpo.rewards import CORRECTNESS, math_reward
from nanogrpo.sample import Program, Setup

FIRST_ROWS = 100  # a source's conventions are read from these
MAX_COLUMNS = 10_000
MAX_DEPTH = 100  # of lists and objects inside a row
MAX_ROWS = 10**8
CHOICES = {"decimal": ("comma", "point"), "answers": ANSWER_KINDS, "lists": ("any", "whole")}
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
    setup: Setup


def load_data(config: Config, tokenizer: Any, describe: Callable[[Setup], Program] | None = None) -> Data:
    """Read every source of the run. Whatever is wrong with one raises a UserError. `describe` imports a setup."""
    train = [_parse_source(text, config, evaluation=False) for text in config.data]
    evaluations = [_parse_source(text, config, evaluation=True) for text in config.eval_data]
    if not evaluations:
        tasks = {source.location: source for source in train if source.location in TASKS}
        evaluations = [replace(source, options={}, evaluation=True) for source in tasks.values()]
    if config.reward == ("none",) and train:  # held-out prompts still get their own kind's reward
        evaluations = [one if "reward" in one.options else replace(one, rewards=()) for one in evaluations]
    sources = train + (evaluations if config.eval_every or config.eval_data else [])
    generate = cache(lambda task: TASKS[task]())

    names = _names(sources)
    sets = {}
    for source, name in zip(sources, names):
        program = describe(source.setup) if describe and any(source.setup) else Program([], {})
        if program.may_open and not source.evaluation and "data" not in config.given and not config.recipe:
            raise UserError("episodes need rows. Name them with --data, or pass --data seeds for a column of seeds.")
        loader = Loader(source, name, Template(tokenizer, config, program.schemas or None), config, program)
        rows: PlacedRows
        if source.location in TASKS:
            rows = ((name, row) for row in generate(source.location)[source.evaluation])
        else:
            known = [fold(key) for key in (source.prompt_key, source.answer_key, *PROMPT_KEYS, *ANSWER_KEYS) if key]
            rows = read_source(source.location, source.options, source.evaluation, known, loader.notes)
        try:
            sets[name] = loader.load(rows)
        except OSError as error:
            raise UserError(f"cannot load {source.location}: {error}. Check it, and that TMPDIR has room.") from error
    training = [sets[name] for name in names[: len(train)]]
    weighted = any("weight" in source.options for source in train)
    weights = [Fraction(source.options.get("weight", 1)) for source in train] if weighted else []
    held_out = [sets[name] for name in names[len(train) :]]
    return Data(training, held_out, weights, config.seed, evaluates=config.eval_every > 0)


def _parse_source(text: str, config: Config, evaluation: bool) -> Source:
    location, pairs = (text, []) if os.path.exists(text) else split_options(text)
    if not location:
        raise UserError("a source names no file, folder, hub data set or task. Give one.")
    rewards: list[str] = []
    for key, value in pairs:
        allowed = SOURCE_OPTIONS[:7] if location in TASKS else SOURCE_OPTIONS
        if key not in allowed or not value:
            raise UserError(
                f"{location}: cannot use ,{key}= here. The options, each with a value: {', '.join(allowed)}."
            )
        if key == "weight" and evaluation:
            raise UserError(f"{location}: an evaluation set is used whole, so it takes no weight. Leave that out.")
        if key == "weight" and not (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d\d?)?", value) and float(value) > 0):
            raise UserError(f"{location}: the weight must be a number above 0, not {value}.")
        if value not in CHOICES.get(key, [value]):
            raise UserError(f"{location}: {key} is {' or '.join(CHOICES[key])}, not {value}.")
        if key == "encoding" and not _is_encoding(value):
            raise UserError(f"{location}: there is no encoding {value}. Give Python's name for it, such as cp932.")
        if key == "reward":
            rewards.append(value)
        elif key == "reward_weight":
            if not rewards:
                raise UserError(f"{location}: reward_weight must follow the ,reward=NAME that it weighs.")
            rewards[-1] += f",weight={value}"
    options = dict(pairs)
    keys = {} if location in TASKS else vars(config) | options
    setup = Setup(tuple(value for key, value in pairs if key == "tools"), options.get("env"), options.get("episode"))
    setup = setup if any(setup) else Setup(config.tools, config.env, config.episode)
    if setup.episode and (setup.env or setup.tools):
        raise UserError("an --episode brings its own tools and environment. Leave out --tools and --env.")
    named_keys = keys.get("prompt_key"), keys.get("answer_key")
    return Source(location, options, tuple(rewards) or config.reward, evaluation, *named_keys, setup)


def _is_encoding(name: str) -> bool:
    try:
        return codecs.lookup(name)._is_text_encoding
    except LookupError:
        return False


def _names(sources: list[Source]) -> list[str]:
    chosen = [source.options["name"] for source in sources if "name" in source.options]
    if len(set(chosen)) < len(chosen):
        raise UserError(f"two sources are named {Counter(chosen).most_common(1)[0][0]}. Give each its own ,name=.")
    names: list[str] = []
    for source in sources:
        path = Path(os.path.abspath(source.location))
        stem = DATA_FILE.sub("", path.name)
        if SPLIT_IN_PATH.fullmatch(stem):
            stem = f"{path.parent.name}-{stem}"
        elif source.evaluation and not DATA_FILE.search(path.name):
            stem += "-" + source.options.get("split", "test")
        stem = printable(stem)  # a file's name may be in another encoding
        spellings = chain([stem], (f"{stem}-{number}" for number in range(2, len(sources) + 2)))
        names.append(source.options.get("name") or next(name for name in spellings if name not in names + chosen))
    return names


class Usable(NamedTuple):
    number: int
    stored: Row  # as the file has it
    row: Row
    example: Example
    chat: Chat


class Loader:
    columns: Columns

    def __init__(self, source: Source, name: str, template: Template, config: Config, program: Program) -> None:
        self.program = program
        self.has_prompts = True
        self.names_format = False  # all of its first prompts do
        self.dropped = array("q")  # the numbers of rows that have a prompt
        self.last_sampled = MAX_ROWS  # the number of the last row within --eval-prompts
        self.times_asked: Counter[int] = Counter()  # of each prompt of an evaluation set
        self.source = source
        self.template = template
        self.config = config
        self.prompts = PromptSet(name, template.tokenizer)
        self.is_task = source.location in TASKS
        self.prompts.setup = source.setup
        usual = source.location if self.is_task and source.location in CORRECTNESS else "math"
        self.rewards = source.rewards or ("episode" if program.has_reward else usual,)
        self.in_use = {split_options(spec)[0] for spec in self.rewards}
        self.needs_answer = bool(self.in_use.intersection(CORRECTNESS))
        self.too_long = f"longer than --max-prompt-tokens {config.max_prompt_tokens}"
        self.notes: list[str] = []  # about whole files
        self.counts: Counter[str] = Counter()  # of remarks about rows
        self.first: dict[str, tuple[int, str]] = {}  # the number and place of each remark's first row
        self.all_choices = True
        self.comma_answer = ""  # the first such as 0,5
        self.writes_points = False  # some answer has a decimal point or LaTeX, so a comma is no decimal sign
        self.files: dict[int, int] = {}  # in a folder, the first file of each prompt, both as hashes

    def load(self, rows: PlacedRows) -> PromptSet:
        source = self.source
        rows = map(_within_depth, rows)
        head = list(islice(rows, FIRST_ROWS))
        if not head:
            raise UserError(f"{source.location} has no rows. Check the file.")
        if self.program.may_open and not source.prompt_key and not has_prompts([row for _, row in head]):
            self.has_prompts = False
            head = list(map(self.with_stand_in, head))
            rows = map(self.with_stand_in, rows)
        first_rows = [with_text(row) for _, row in head]
        columns = choose_columns(source.location, first_rows, source.prompt_key, source.answer_key, self.needs_answer)
        self.columns = with_conventions(columns, source.location, first_rows, source.options, self.needs_answer)
        self.names_format = all(NAMES_A_FORMAT.search(text) for text in self.texts_of(first_rows))

        usable = self.usable(chain(head, rows))
        while chunk := list(islice(usable, 256)):
            texts = self.template.render([one.chat for one in chunk])
            for one, text, fits in zip(chunk, texts, within_limit(self.template.tokenizer, texts, self.config)):
                if fits:
                    self.keep(one, text)
                else:
                    self.drop(self.too_long, one.number, one.chat.place)
        if self.comma_answer and not self.writes_points:
            raise ambiguous_comma(self.first[COMMA_AS_LIST][1], "answer", self.comma_answer)
        is_choice = self.all_choices and not source.rewards and not self.program.has_reward
        self.prompts.rewards = ("choice",) if is_choice else self.rewards
        self.prompts.unsampled = sum(number < self.last_sampled for number in self.dropped)
        self.prompts.summary = self.summarize()
        return self.prompts

    def with_stand_in(self, placed: tuple[str, Row]) -> tuple[str, Row]:
        """The episode will give the first message. Until then, the columns that it reads tell the rows apart."""
        place, row = placed
        asked = {fold(name) for parameters in self.program.parameters.values() for name in parameters}
        read = {fold(name): str(value) for name, value in row.items() if fold(name) in asked} or row
        return place, row | {"prompt": digest(ascii(sorted(read.items())), length=16)}

    def texts_of(self, rows: list[Row]) -> Iterator[str]:
        for row in rows:
            with contextlib.suppress(Unusable):
                example = read_example(row, self.columns, self.needs_answer, is_arrow=False)
                yield text_in(self.template.with_system_turn(example))

    def usable(self, rows: Iterator[tuple[str, Row]]) -> Iterator[Usable]:
        wanted = self.config.eval_prompts if self.source.evaluation else None
        blank = 0
        for number, (place, stored) in enumerate(rows):
            if number + 1 >= MAX_ROWS:
                raise UserError(f"{self.source.location} reaches the limit of {MAX_ROWS:,} rows. Use a part of it.")
            from_arrow = is_arrow(place.rpartition(", ")[0])
            row = with_text(stored) if from_arrow else stored
            if self.source.evaluation:  # all of it is held out, also what cannot be scored or is not sampled
                with contextlib.suppress(Unusable):
                    self.prompts.whole.append(self.problem(row, from_arrow))
                if wanted is not None and number - blank >= wanted:
                    continue
            try:
                example = read_example(row, self.columns, self.needs_answer, from_arrow)
                if "choice" in self.in_use and not choice_letters(example.answer or "", example.answer or ""):
                    raise Unusable("the answer is not the letter of an option")
                if isinstance(get(row, self.columns.prompt), str) or example.tools:  # unpacked only now
                    _within_depth((place, {"prompt": example.prompt, "tools": example.tools}))
                chat = self.template.chat(place, example, self.in_use, self.names_format)
                said = "".join(turn["content"] for turn in chat.messages) + (str(chat.tools) if chat.tools else "")
                if len(said) > MAX_CHARS_PER_TOKEN * self.config.max_prompt_tokens:
                    raise Unusable(self.too_long)
                if not said.isascii() and re.search("[\ud800-\udfff]", said):
                    raise Unusable("half of a Unicode character in the prompt")
                yield Usable(number, stored, row, example, chat)
            except Unusable as cause:
                self.drop(str(cause), number, place)
                blank += str(cause) == NO_PROMPT

    def problem(self, row: Row, from_arrow: bool) -> Problem:
        try:
            example = read_example(row, self.columns, self.needs_answer, from_arrow)
        except Unusable:  # it may only lack an answer
            example = replace(read_example(row, self.columns, False, from_arrow), answer=None)
        return Problem(example.prompt, example.system, None if example.flaw else example.answer, row)

    def drop(self, cause: str, number: int, place: str) -> None:
        self.count(f"dropped: {cause}", number, place)
        if cause != NO_PROMPT:
            self.dropped.append(number)

    def why_withheld(self, usable: Usable, text: str) -> str | None:
        """Such a row keeps its slot, since the runs of earlier versions have one for it."""
        flaw = usable.example.flaw or self.template.flaw(usable.chat, text)
        answer = usable.example.answer or ""
        is_graded_as_maths = not flaw and "math" in self.in_use and not NUMBER.fullmatch(answer)
        if is_graded_as_maths and not math_reward(f"\\boxed{{{accepted(answer)[0]}}}", answer):
            return "the answer does not score even as its own response"
        return flaw

    def keep(self, usable: Usable, text: str) -> None:
        number, _, row, example, chat = usable
        self.add_to_digests(usable)
        self.prompts.columns.update(row, () if example.answer is None else ["answer"])
        if len(self.prompts.columns) > MAX_COLUMNS:
            raise UserError(f"{chat.place}: the source is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        self.all_choices &= example.is_choice
        if cause := self.why_withheld(usable, text):
            self.drop(cause, number, chat.place)
            self.prompts.withhold()
            return
        messages = [turn for turn in chat.messages if self.has_prompts or turn["role"] == "system"]
        record = pickle.dumps(
            (number, text, example.answer, {**row, "prompt": example.prompt}, messages, example.system)
        )
        if len(record) > 4 * MAX_ROW_CHARS:
            raise UserError(f"{chat.place}: over the limit of {4 * MAX_ROW_CHARS:,} bytes. Shorten or remove it.")
        self.prompts.add(record)
        if len(self.prompts) == self.config.eval_prompts:
            self.last_sampled = number
        if chat.rendered:
            self.count("kept: it has been through the chat template, and is used as it is", number, chat.place)
        if self.repeats_another_file(chat.place, text):
            self.count("kept: an earlier file of the folder has the same prompt", number, chat.place)
        if self.needs_answer and "decimal" not in self.source.options:
            self.watch_commas(example.answer or "", number, chat.place)
        if self.source.evaluation:
            self.times_asked[hash(text)] += 1

    def count(self, remark: str, number: int, place: str) -> None:
        self.counts[remark] += 1
        self.first[remark] = min(self.first.get(remark, (number, place)), (number, place))

    def repeats_another_file(self, place: str, text: str) -> bool:
        file = place.rpartition(", ")[0]
        return file != self.source.location and self.files.setdefault(hash(text), hash(file)) != hash(file)

    def watch_commas(self, answer: str, number: int, place: str) -> None:
        if may_have_decimal_comma(answer):
            self.comma_answer = self.comma_answer or answer
            self.count(COMMA_AS_LIST, number, place)
        elif "\\" in answer or re.search(r"\d\.\d", answer):
            self.writes_points = True

    def add_to_digests(self, usable: Usable) -> None:
        """Not of the rendered text: some chat templates put today's date in it."""
        _, row, _, example, chat = usable
        prompts = self.prompts
        question = get(row, self.columns.prompt) if self.columns.is_flattened else question_of(example.prompt)
        prompts.questions.update(ascii(question).encode())
        for column, value in row.items():
            if is_filled(value):
                prompts.contents[column].update(f"{len(prompts.slots) + 1} {value}\n".encode(errors="replace"))
        turns = old_turns(chat.messages, self.template.with_system_turn(example))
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
        facts += ["generated"] if self.is_task else [str(self.columns)] if self.has_prompts else []
        facts += ["reward " + " + ".join(public_spec("reward", spec) for spec in prompts.rewards)]
        facts += [f"weight {source.options['weight']}"] if "weight" in source.options else []
        if len(self.times_asked) < len(prompts) and source.evaluation:
            repeats = f"only {len(self.times_asked):,} prompts differ, and one comes {max(self.times_asked.values())}"
            causes.append(f"{repeats} times. Each row counts as a prompt. To sample one again, use --eval-samples.")
        used = {"answer", *(fold(key[0]) for keys in self.columns.keys().values() for key in keys)}
        unused = sorted(column for column in prompts.columns if fold(column) not in used)
        if unused and not self.is_task:
            causes.append(f"columns that the model does not see, and only a reward can: {listing(unused)}")
        return "\n  ".join([f"{prompts.name}: {'; '.join(facts)}", *causes, *self.notes[:20]])


def _within_depth(placed: tuple[str, Row]) -> tuple[str, Row]:
    if is_nested(placed[1], MAX_DEPTH):
        raise UserError(f"{placed[0]}: nested more than the limit of {MAX_DEPTH} deep. Remove it.")
    return placed
