"""From a row to a prompt and its target, in the layouts of verl, slime, ROLL, TRL, GSM8K and NuminaMath."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nanogrpo.data import cells, targets
from nanogrpo.data.cells import Key, Messages, Unusable, as_text, get, question_of, unpacked
from nanogrpo.data.readers import Row, fold, listing
from nanogrpo.data.targets import LETTERS
from nanogrpo.environment.grader import LETTERED
from nanogrpo.errors import UserError

# In order of preference.
PROMPT_KEYS = ("prompt", "messages", "question", "problem", "query", "conversations", "input")
ANSWER_KEYS = (
    *("reward_model.ground_truth", "ground_truth", "answer", "final_answer", "gold_answer", "expected_answer"),
    *("label", "target", "solution", "answerkey"),
)
CHOICE_KEYS = ("choices", "options")
SYSTEM_KEYS = ("system", "system_prompt")
MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}


@dataclass(frozen=True)
class Columns:
    """Where a source keeps things, and how it writes them. That is decided once, from its first rows."""

    prompt: Key
    answer: Key | None  # None: in the assistant's last turn, if anywhere
    choices: Key | None  # a column with all the options
    option_columns: tuple[Key, ...] = ()  # or one for each
    context: tuple[Key, ...] = ()  # these go before the prompt
    system: Key | None = None
    tools: Key | None = None
    answers: str | None = None  # how they name an option: one of targets.ANSWER_KINDS
    lists: str | None = None  # "any" if each text of a list is a right answer, or "whole" if the list is the answer
    is_flattened: bool = False  # prompts are lines that start with "user: " and "assistant: "
    decimal_comma: bool = False

    def keys(self) -> dict[str, list[Key]]:
        every: dict[str, Sequence[Key | None]] = {
            "prompt": [*self.context, self.prompt],
            "answer": [self.answer],
            "choices": self.option_columns or [self.choices],
            "system turn": [self.system],
            "tools": [self.tools],
        }
        return {what: list(filter(None, keys)) for what, keys in every.items() if any(keys)}

    def __str__(self) -> str:
        facts = [f"{what} from {' + '.join(repr('.'.join(key)) for key in keys)}" for what, keys in self.keys().items()]
        return ", ".join(facts) + (f", answers by {self.answers}" if self.answers else "")


@dataclass(frozen=True)
class Example:
    """What one row asks and expects."""

    prompt: str | Messages  # never with the solution
    answer: str | None
    is_choice: bool = False
    flaw: str | None = None  # a part is lost, or the target is in doubt. The row is dropped, but keeps its slot.
    system: str | None = None
    tools: list[Any] | None = None


def has_prompts(rows: list[Row]) -> bool:
    return bool(_present(rows, PROMPT_KEYS))


def choose_columns(
    location: str,
    rows: list[Row],
    prompt_key: str | None,
    answer_key: str | None,
    needs_answer: bool,
    answer_keys: Sequence[str] = ANSWER_KEYS,
) -> Columns:
    """Decide from a source's first rows. A named key that this source lacks is an error."""
    names = list(dict.fromkeys(column for row in rows for column in row))
    filled = {column for row in rows for column in row if row[column] not in (None, "")}
    has = listing([name if name in filled else f"an empty {name}" for name in names], most=30)

    def prompts_in(name: str | None) -> list[Key]:
        found = _present(rows, [name] if name else PROMPT_KEYS)
        if not name and _present(rows, ["instruction"]):  # beside an instruction, "input" is only half a prompt
            found = [key for key in found if fold(key[0]) != "input"]
        if not found:
            raise UserError(f"{location} has no {name or 'prompt'} column (it has: {has}). Name it with --prompt-key.")
        return found

    parts = prompt_key.split("+") if prompt_key and not _present(rows, [prompt_key]) else [prompt_key]
    prompts = prompts_in(parts[-1])
    # Messages win over bare text: in ROLL's files only they have the system turn.
    chats = [key for key in prompts if any(cells.turns(get(row, key)) for row in rows)]
    prompt = (chats or prompts)[0]
    answers = _present(rows, [answer_key] if answer_key else answer_keys)
    if not answers and (answer_key or (needs_answer and not any(cells.solution_turn(get(r, prompt)) for r in rows))):
        fix = "Name it with --answer-key" + ("." if answer_key else ", or give a --reward that needs none.")
        raise UserError(f"{location} has no {answer_key or 'answer'} column (it has: {has}). {fix}")
    columns = Columns(
        prompt=prompt,
        answer=answers[0] if answers else None,
        choices=None,
        context=tuple(prompts_in(part)[0] for part in parts[:-1]),
        system=next(iter(_present(rows, SYSTEM_KEYS)), None),
        tools=_tools_column(rows, names, prompt),
    )
    return _with_options(columns, rows, names)


def with_conventions(
    columns: Columns, location: str, rows: list[Row], options: dict[str, str], needs_answer: bool
) -> Columns:
    """Decide what a source's answers are. Where a built-in reward would depend on a guess, ask for an option."""
    answered = []
    for row in rows:
        with contextlib.suppress(Unusable):
            choices = targets.read_options(row, columns.choices, columns.option_columns)
            if choices and as_text(answer := get(row, columns.answer)):
                answered.append((answer, choices))
    kinds = [options["answers"]] if "answers" in options else targets.likely_kinds(answered)
    if len(kinds) > 1 and needs_answer:
        raise UserError(
            f"in {location}, an answer such as {as_text(answered[0][0])!r} can name its option in several ways. "
            f"After the source, add {' or '.join(f',answers={kind}' for kind in kinds)}."
        )

    answers = [get(row, columns.answer) for row in rows if not answered]
    lists = [listed for listed in map(_texts_in, answers) if listed and not targets.several_letters(str(listed), "")]
    # Only lists of alternatives would often have a single item.
    meaning = options.get("lists") or ("any" if any(len(listed) == 1 for listed in lists) else None)
    if lists and not meaning and needs_answer:
        raise UserError(
            f"in {location}, the answer {as_text(lists[0])} is a list. After the source, add ,lists=any if each of "
            "its texts is a right answer, or ,lists=whole if the whole list is the answer."
        )
    prompts = [prompt for row in rows if (prompt := get(row, columns.prompt))]
    return replace(
        columns,
        answers=kinds[0] if len(kinds) == 1 else None,
        lists=meaning,
        is_flattened=all(isinstance(prompt, str) and cells.ROLE_LABEL.match(prompt) for prompt in prompts),
        decimal_comma=options.get("decimal") == "comma",
    )


def _texts_in(value: Any) -> list[str] | None:
    listed = unpacked(value)
    return listed if isinstance(listed, list) and all(isinstance(one, str) for one in listed) else None


def _tools_column(rows: list[Row], names: list[str], prompt: Key) -> Key | None:
    """Beside the prompt, or at the top. One that holds no schemas is a column like any other."""
    for key in _present(rows, [".".join([*prompt[:-1], "tools"]), "tools"]):
        filled = [cell for row in rows if cells.is_filled(cell := get(row, key))]
        return key if any(map(_schemas, filled)) or not filled else None
    return ("tools",) if "tools" in names else None


def _with_options(columns: Columns, rows: list[Row], names: list[str]) -> Columns:
    listed = [key for key in _present(rows, CHOICE_KEYS) if any(_is_packed(get(row, key)) for row in rows)]
    spread = () if listed else targets.option_columns(names)
    if spread and len(spread[0][0]) == 1 and not all(_may_name_one_of(spread, row, columns) for row in rows):
        spread = ()  # a and b are a sum's terms as often as options
    return replace(columns, choices=listed[0] if listed else None, option_columns=spread)


def _may_name_one_of(spread: tuple[Key, ...], row: Row, columns: Columns) -> bool:
    answer = as_text(get(row, columns.answer)) or "A"
    by_letter = list(LETTERS[: len(spread)])
    otherwise = [*map(str, range(len(spread) + 1)), *(as_text(get(row, key)) for key in spread)]
    is_usual = len(spread) > 2 and spread[0] == ("A",)
    return bool(columns.answer) and (answer.upper() in by_letter or (is_usual and answer in otherwise))


def _is_packed(value: Any) -> bool:
    return isinstance(unpacked(value), list | dict)


def _present(rows: list[Row], names: Sequence[str]) -> list[Key]:
    """Those of `names` that some row fills, spelled as the rows spell them."""
    found = (next(filter(None, (_spelling(row, name) for row in rows)), None) for name in names)
    return [key for key in found if key]


def _spelling(row: Any, name: str) -> Key | None:
    row = unpacked(row)
    for column in sorted(row, key=lambda column: column != name) if isinstance(row, dict) else []:
        if fold(column) == fold(name) and row[column] not in (None, ""):
            return (column,)
        if fold(name).startswith(fold(column) + ".") and (rest := _spelling(row[column], name.split(".", 1)[1])):
            return (column, *rest)
    return None


def read_example(row: Row, columns: Columns, needs_answer: bool, is_arrow: bool) -> Example:
    """`needs_answer` says that a built-in reward will compare with the target, so a row without one is unusable."""
    if any(column.lower() in MEDIA_COLUMNS and cells.is_filled(value) for column, value in row.items()):
        raise Unusable("it has an image, a video or a sound")
    cell = get(row, columns.prompt)
    if isinstance(cell, bytes) or isinstance(get(row, columns.answer), bytes):
        raise Unusable(cells.NOT_TEXT)
    if columns.is_flattened and isinstance(cell, str):
        cell = cells.unflattened(cell)
    prompt = _prompt(cells.without_nulls(cell) if is_arrow else cell)
    value = get(row, columns.answer) if columns.answer else cells.solution_turn(cell)
    flaws = []

    question = "\n\n".join([*filter(None, (as_text(get(row, key)) for key in columns.context)), question_of(prompt)])
    if options := targets.read_options(row, columns.choices, columns.option_columns):
        if any(isinstance(option, dict) for option in options.values()):
            flaws.append("its options are objects of an unknown form")
        if not targets.are_in(question, options, is_chat=not isinstance(prompt, str), answer=value):
            question += targets.lettered(options)
        if targets.options_in(question) and as_text(value):
            if letters := columns.answers and targets.letters_of(value, options, columns.answers):
                value = letters
            elif targets.index_in(value, options) is not None and (needs_answer or columns.answers):
                raise Unusable("the answer's number is that of no option")
            elif needs_answer:
                flaws.append("the answer names no option in the way that the source's others do")
    prompt = question if isinstance(prompt, str) else cells.with_question(prompt, question)

    system = as_text(get(row, columns.system))
    if system and not isinstance(prompt, str) and any(turn["role"] == "system" for turn in prompt):
        if not any(turn["content"].strip() == system for turn in prompt):
            flaws.append("its system column differs from the system turn of its messages")
        system = None
    tools = get(row, columns.tools)
    schemas = _schemas(cells.without_nulls(tools) if is_arrow else tools)
    if cells.is_filled(tools) and not schemas:
        flaws.append("its tools are not JSON schemas")
    example = _with_answer(Example(prompt, None, system=system, tools=schemas), value, columns, needs_answer)
    return replace(example, flaw=flaws[0]) if flaws else example


def _prompt(cell: Any) -> str | Messages:
    prompt: str | Messages
    if turns := cells.turns(cell):
        if cells.role_of(turns[-1]) == "assistant":  # what follows the user's last turn is the solution
            while turns and cells.role_of(turns[-1]) != "user":
                turns = turns[:-1]
        prompt = [cells.message(turn) for turn in turns]
        if not any(turn["role"] == "user" for turn in prompt):
            raise Unusable(cells.NO_PROMPT)
    elif cell and isinstance(cell, dict | list):
        raise Unusable("the prompt is neither text nor messages")
    elif isinstance(cell, str) and cells.PACKED_MESSAGES.match(cell):
        raise Unusable("its messages are neither JSON nor a Python list")
    else:
        prompt = cell if isinstance(cell, str) else as_text(cell) or ""
    if not question_of(prompt).strip():
        raise Unusable(cells.NO_PROMPT)
    return prompt


def _schemas(cell: Any) -> list[Any] | None:
    tools = unpacked(cell)
    tools = list(map(unpacked, tools)) if isinstance(tools, list) else [tools]
    return tools if cells.is_filled(cell) and all(isinstance(tool, dict) for tool in tools) else None


def _with_answer(example: Example, value: Any, columns: Columns, needs_answer: bool) -> Example:
    text = as_text(value)
    is_whole_number = text and text.isdecimal() and not isinstance(value, list)
    if is_whole_number:  # most answers are, and none of what follows applies to them
        return replace(example, answer=text)
    question = question_of(example.prompt)
    if needs_answer and (listed := _texts_in(value)) and columns.lists == "whole":
        return replace(example, answer=str(listed))
    if needs_answer and (listed := _texts_in(text)) and len(listed) == 1:
        text = listed[0].strip()
    if not text or (needs_answer and text in targets.MISSING):
        if needs_answer:
            raise Unusable("no answer")
        return example

    def with_target(answer: str, flaw: str | None = None, is_choice: bool = False) -> Example:
        """A reward of the user's own may read the row in its own way."""
        return replace(example, answer=answer, flaw=flaw if needs_answer else None, is_choice=is_choice)

    if needs_answer and (letters := targets.several_letters(text, question)):
        return with_target(letters)
    if (lettered := LETTERED.match(text)) and (options := targets.options_in(question)):
        letter = lettered["letter"]
        wording = text[lettered.end() :].strip()
        disagrees = wording and wording != options.get(letter) and wording in options.values()
        return with_target(letter, "the answer has one option's letter and another's text" if disagrees else None, True)
    if text in ("A", "B", "C", "D") and not ("A" in question and "B" in question):
        return with_target(text, "the answer looks like an option's letter, but the prompt has no options")
    if text[0] in "[{" and _is_packed(value if isinstance(value, list) and len(value) > 1 else text):
        if not needs_answer:
            return with_target(text)
        if not (listed := _texts_in(text)):
            raise Unusable("the answer is a list or an object, which needs a --reward of your own")
        return with_target(
            str(as_text(listed)), None if columns.lists else "the answer is a list: add ,lists=any or whole"
        )

    target = targets.marked_target(text)
    is_solution = columns.answer is None or fold(columns.answer[-1]) == "solution"
    if target is None and needs_answer and is_solution and ("\n" in text or len(text) > 200):
        raise Unusable("the solution marks no final answer")
    answer = targets.without_float_noise(target or text)
    if columns.decimal_comma:
        answer = targets.with_decimal_point(answer)
    if needs_answer:
        answer = targets.with_unit_as_text(answer)
    is_partial = target and targets.has_other_boxes(text, target)
    return with_target(answer, "the solution boxes several answers in different places" if is_partial else None)
