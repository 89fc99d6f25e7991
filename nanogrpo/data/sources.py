"""Each source of a run becomes prompts. A row is kept, or dropped and counted, and any loss is said."""

import codecs
import contextlib
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.cells import NO_PROMPT, Unusable, text_in, with_text
from nanogrpo.data.chat import NAMES_A_FORMAT, Template
from nanogrpo.data.columns import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    Columns,
    choose_columns,
    has_prompts,
    read_example,
    with_conventions,
)
from nanogrpo.data.demonstrations import COMPLETION_KEYS, AssistantTurns
from nanogrpo.data.readers import (
    DATA_FILE,
    SPLIT_IN_PATH,
    PlacedRows,
    Row,
    ambiguous_comma,
    fold,
    is_arrow,
    listing,
    read_source,
)
from nanogrpo.data.rows import Dropped, NumberedRow, RowReader, Slotted, check_depth
from nanogrpo.data.stream import Data, Problem, PromptSet
from nanogrpo.data.targets import ANSWER_KINDS, may_have_decimal_comma
from nanogrpo.data.tasks import TASKS
from nanogrpo.environment.reward_specs import split_options
from nanogrpo.errors import UserError, printable
from nanogrpo.redaction import SOURCE_OPTIONS, digest, public_spec
from nanogrpo.rewards import CORRECTNESS
from nanogrpo.sample import Program, Setup

FIRST_ROWS = 100  # a source's conventions are read from these
MAX_COLUMNS = 10_000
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
    if not evaluations and not config.is_sft:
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
        is_whole = config.is_sft and not source.evaluation
        loader = Loader(source, name, Template(tokenizer, config, program.schemas or None, is_whole), config, program)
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


class Loader:
    columns: Columns

    def __init__(self, source: Source, name: str, template: Template, config: Config, program: Program) -> None:
        self.program = program
        self.has_prompts = True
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
        self.limit = config.max_prompt_tokens
        self.too_long = f"longer than --max-prompt-tokens {self.limit}"
        self.turns = AssistantTurns(template) if config.is_sft and not source.evaluation else None
        if self.turns:  # the row's own answer is trained on, and nothing is scored
            self.rewards = ("none",)
            self.limit += config.max_new_tokens
            self.too_long = f"longer than --max-prompt-tokens plus --max-new-tokens, {self.limit}"
        self.in_use = {split_options(spec)[0] for spec in self.rewards}
        self.needs_answer = bool(self.in_use.intersection(CORRECTNESS))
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
        named = source.prompt_key, source.answer_key
        answer_keys = COMPLETION_KEYS if self.turns else ANSWER_KEYS
        columns = choose_columns(source.location, first_rows, *named, self.needs_answer, answer_keys)
        self.columns = with_conventions(columns, source.location, first_rows, source.options, self.needs_answer)
        names_format = all(NAMES_A_FORMAT.search(text) for text in self.texts_of(first_rows))

        rules = self.in_use, self.needs_answer, names_format, self.has_prompts, self.turns, self.limit, self.too_long
        reader = RowReader(self.columns, self.template, *rules)
        numbered = enumerate(chain(head, rows))
        for result in self.read_evaluation(reader, numbered) if source.evaluation else reader.read_all(numbered):
            if result.number + 1 >= MAX_ROWS:
                raise UserError(f"{source.location} reaches the limit of {MAX_ROWS:,} rows. Use a part of it.")
            if isinstance(result, Dropped):
                self.drop(result.cause, result.number, result.place)
            else:
                self.keep(result)
        if self.comma_answer and not self.writes_points:
            raise ambiguous_comma(self.first[COMMA_AS_LIST][1], "answer", self.comma_answer)
        is_choice = self.all_choices and not source.rewards and self.rewards == ("math",)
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

    def read_evaluation(self, reader: RowReader, rows: Iterator[NumberedRow]) -> Iterator[Dropped | Slotted]:
        """All of it is held out, also what cannot be scored or is not sampled."""
        for number, (place, row) in rows:
            from_arrow = is_arrow(place.rpartition(", ")[0])
            with contextlib.suppress(Unusable):
                self.prompts.whole.append(self.problem(with_text(row) if from_arrow else row, from_arrow))
            if number - self.counts[f"dropped: {NO_PROMPT}"] < (self.config.eval_prompts or MAX_ROWS):
                yield from reader.read([(number, (place, row))])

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

    def keep(self, row: Slotted) -> None:
        prompts = self.prompts
        prompts.questions.update(row.question)
        prompts.digest.update(row.as_in_version_1)
        for column, cell in row.cells.items():
            if cell is not None:
                prompts.contents[column].update(b"%d %b\n" % (len(prompts.slots) + 1, cell))
        prompts.columns.update(row.cells, () if row.answer is None else ["answer"])
        if len(prompts.columns) > MAX_COLUMNS:
            raise UserError(f"{row.place}: the source is over the limit of {MAX_COLUMNS:,} columns. Remove some.")
        self.all_choices &= row.is_choice
        if row.flaw:
            self.drop(row.flaw, row.number, row.place)
            prompts.withhold()
            return
        prompts.add(row.record)
        if len(prompts) == self.config.eval_prompts:
            self.last_sampled = row.number
        if row.is_rendered:
            self.count("kept: it has been through the chat template, and is used as it is", row.number, row.place)
        if self.repeats_another_file(row.place, row.text_hash):
            self.count("kept: an earlier file of the folder has the same prompt", row.number, row.place)
        if self.needs_answer and "decimal" not in self.source.options:
            self.watch_commas(row.answer or "", row.number, row.place)
        if self.source.evaluation:
            self.times_asked[row.text_hash] += 1

    def count(self, remark: str, number: int, place: str) -> None:
        self.counts[remark] += 1
        self.first[remark] = min(self.first.get(remark, (number, place)), (number, place))

    def repeats_another_file(self, place: str, text_hash: int) -> bool:
        file = place.rpartition(", ")[0]
        return file != self.source.location and self.files.setdefault(text_hash, hash(file)) != hash(file)

    def watch_commas(self, answer: str, number: int, place: str) -> None:
        if may_have_decimal_comma(answer):
            self.comma_answer = self.comma_answer or answer
            self.count(COMMA_AS_LIST, number, place)
        elif "\\" in answer or re.search(r"\d\.\d", answer):
            self.writes_points = True

    def summarize(self) -> str:
        source = self.source
        prompts = self.prompts
        causes = [f"{times:,} {remark} (first: {self.first[remark][1]})" for remark, times in self.counts.most_common()]
        if not prompts:
            raise UserError(f"{source.location} has no usable row, with {self.columns}. {'; '.join(causes)}.")
        facts = [f"{len(prompts):,} {'evaluation' if source.evaluation else 'training'} prompts"]
        facts += ["generated"] if self.is_task else [str(self.columns)] if self.has_prompts else []
        facts += [] if self.turns else ["reward " + " + ".join(public_spec("reward", one) for one in prompts.rewards)]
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
    check_depth(*placed)
    return placed
