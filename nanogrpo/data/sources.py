"""The prompts of a run: each source of --data and --eval-data is read, checked and put through the chat template."""

import codecs
import os
import re
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from nanogrpo.config import Config
from nanogrpo.data.chat import Template
from nanogrpo.data.columns import ANSWER_KEYS, PROMPT_KEYS
from nanogrpo.data.folders import DATA_FILE, SPLIT_IN_PATH
from nanogrpo.data.loading import Loader, Source
from nanogrpo.data.readers import Rows, fold, read
from nanogrpo.data.stream import Data
from nanogrpo.data.tasks import TASKS
from nanogrpo.environment.reward_specs import split_options
from nanogrpo.errors import UserError

OPTIONS = (
    *("weight", "reward", "reward_weight", "name"),  # a built-in task takes only these
    *("split", "subset", "prompt_key", "answer_key", "encoding", "decimal"),
)


def load_data(config: Config, tokenizer: Any, tools: list[Any] | None = None) -> Data:
    """Read every source of the run. Whatever is wrong with one raises a UserError."""
    train = [_parse_source(text, config, evaluation=False) for text in config.data]
    evaluations = [_parse_source(text, config, evaluation=True) for text in config.eval_data]
    if not evaluations:
        tasks = {source.location: source for source in train if source.location in TASKS}
        evaluations = [replace(source, options={}, evaluation=True) for source in tasks.values()]
    sources = train + (evaluations if config.eval_every > 0 else [])
    generate = cache(lambda task: TASKS[task]())

    template = Template(tokenizer, config, tools)
    names = _names(sources)
    sets = {}
    held_out: dict[int, str] = {}
    for source, name in sorted(zip(sources, names), key=lambda named: not named[0].evaluation):
        loader = Loader(source, name, template, config, held_out)
        rows: Rows
        if source.location in TASKS:
            rows = ((name, row) for row in generate(source.location)[source.evaluation])
        else:
            known = [fold(key) for key in (source.prompt_key, source.answer_key, *PROMPT_KEYS, *ANSWER_KEYS) if key]
            rows = read(source.location, source.options, source.evaluation, known, loader.notes)
        try:
            sets[name] = loader.load(rows)
        except OSError as error:
            raise UserError(f"cannot load {source.location}: {error}. Check it, and that TMPDIR has room.") from error
    training = [sets[name] for name in names[: len(train)]]
    if training and not any(training):
        fix = "Evaluate on other rows, or on a few with --eval-prompts. To train on them all the same, pass --force."
        raise UserError(f"every training question is in an evaluation set, so nothing is left to train on. {fix}")
    weighted = any("weight" in source.options for source in train)
    weights = [Fraction(source.options.get("weight", 1)) for source in train] if weighted else []
    return Data(training, [sets[name] for name in names[len(train) :]], weights, config.seed)


def _parse_source(text: str, config: Config, evaluation: bool) -> Source:
    location, pairs = (text, []) if os.path.exists(text) else split_options(text)
    if not location:
        raise UserError("a source names no file, folder, hub data set or task. Give one.")
    rewards: list[str] = []
    for key, value in pairs:
        allowed = OPTIONS[:4] if location in TASKS else OPTIONS
        if key not in allowed or not value:
            raise UserError(
                f"{location}: cannot use ,{key}= here. The options, each with a value: {', '.join(allowed)}."
            )
        if key == "weight" and evaluation:
            raise UserError(f"{location}: an evaluation set is used whole, so it takes no weight. Leave that out.")
        if key == "weight" and not (re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d\d?)?", value) and float(value) > 0):
            raise UserError(f"{location}: the weight must be a number above 0, not {value}.")
        if key == "decimal" and value not in ("comma", "point"):
            raise UserError(f"{location}: decimal is comma or point, not {value}.")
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
    return Source(
        location, options, tuple(rewards) or config.reward, evaluation, keys.get("prompt_key"), keys.get("answer_key")
    )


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
        spellings = chain([stem], (f"{stem}-{number}" for number in range(2, len(sources) + 2)))
        names.append(source.options.get("name") or next(name for name in spellings if name not in names + chosen))
    return names
