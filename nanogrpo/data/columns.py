"""From a row to a prompt and its target, in the layouts of verl, slime, ROLL, TRL, GSM8K and NuminaMath."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nanogrpo.answers import LETTERED, accepted
from nanogrpo.data import cells, targets
from nanogrpo.data.cells import Key, Messages, Unusable, as_text, get, question_of, unpacked
from nanogrpo.data.readers import Row, fold, listing
from nanogrpo.data.targets import LETTERS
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
    """Where a source keeps things."""

    prompt: Key
    answer: Key | None  # None: in the assistant's last turn, if anywhere
    choices: Key | None  # a column with all the options
    option_columns: tuple[Key, ...] = ()  # or one for each
    context: tuple[Key, ...] = ()  # these go before the prompt
    system: Key | None = None
    tools: Key | None = None
    first_index: int = 0  # of the options, where the answer is a number
    by_index: bool = False  # every answer is such a number, also where an option reads the same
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
        return ", ".join(facts) + (", counted from 1" if self.first_index else "")


@dataclass(frozen=True)
class Example:
    """What one row asks and expects."""

    prompt: str | Messages  # never with the solution
    answer: str | None
    is_choice: bool = False
    doubt: str | None = None  # something odd about the answer of a row that is kept
    remarks: tuple[str, ...] = ()  # what else of the row was left out or read in one of several ways
    system: str | None = None
    tools: list[Any] | None = None


def choose_columns(
    location: str, rows: list[Row], prompt_key: str | None, answer_key: str | None, needs_answer: bool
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
    answers = _present(rows, [answer_key] if answer_key else ANSWER_KEYS)
    if not answers and (answer_key or (needs_answer and not any(cells.solution_turn(get(r, prompt)) for r in rows))):
        fix = "Name it with --answer-key" + ("." if answer_key else ", or give a --reward that needs none.")
        raise UserError(f"{location} has no {answer_key or 'answer'} column (it has: {has}). {fix}")
    columns = Columns(
        prompt=prompt,
        answer=answers[0] if answers else None,
        choices=None,
        context=tuple(prompts_in(part)[0] for part in parts[:-1]),
        system=next(iter(_present(rows, SYSTEM_KEYS)), None),
        tools=next(iter(_present(rows, ["tools"])), ("tools",) if "tools" in names else None),
    )
    return _with_options(columns, rows, names)


def _with_options(columns: Columns, rows: list[Row], names: list[str]) -> Columns:
    listed = [key for key in _present(rows, CHOICE_KEYS) if any(_is_packed(get(row, key)) for row in rows)]
    spread = () if listed else targets.option_columns(names)
    if spread and len(spread[0][0]) == 1 and not all(_may_name_one_of(spread, row, columns) for row in rows):
        spread = ()  # a and b are a sum's terms as often as options
    columns = replace(columns, choices=listed[0] if listed else None, option_columns=spread)
    answered = []
    for row in rows:
        with contextlib.suppress(Unusable):
            options = targets.read_options(row, columns.choices, spread)
            if options and as_text(answer := get(row, columns.answer)):
                answered.append((answer, options))
    first_index, by_index = targets.how_counted(answered)
    return replace(columns, first_index=first_index, by_index=by_index)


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
    remarks: list[str] = []
    cell = get(row, columns.prompt)
    if isinstance(cell, bytes) or isinstance(get(row, columns.answer), bytes):
        raise Unusable(cells.NOT_TEXT)
    prompt = _prompt(cells.without_nulls(cell) if is_arrow else cell, remarks)
    value = get(row, columns.answer) if columns.answer else cells.solution_turn(cell)

    question = "\n\n".join([*filter(None, (as_text(get(row, key)) for key in columns.context)), question_of(prompt)])
    if options := targets.read_options(row, columns.choices, columns.option_columns):
        if not targets.are_in(question, options, is_chat=not isinstance(prompt, str), answer=value):
            question += targets.lettered(options)
        if targets.options_in(question):
            value = targets.letter_of(value, options, columns.first_index, columns.by_index)
    prompt = question if isinstance(prompt, str) else cells.with_question(prompt, question)

    example = _with_answer(Example(prompt, None), value, columns, needs_answer, remarks)
    system = as_text(get(row, columns.system))
    if system and not isinstance(prompt, str) and any(turn["role"] == "system" for turn in prompt):
        if not any(turn["content"].strip() == system for turn in prompt):
            remarks.append("the messages have a system turn, so the system column is not used")
        system = None
    tools = get(row, columns.tools)
    tools = _tools(cells.without_nulls(tools) if is_arrow else tools, remarks)
    return replace(example, remarks=tuple(remarks), system=system, tools=tools)


def _prompt(cell: Any, remarks: list[str]) -> str | Messages:
    prompt: str | Messages
    if turns := cells.turns(cell):
        if cells.role_of(turns[-1]) == "assistant":
            remarks.append("what follows the user's last turn is taken for the solution, and is not in the prompt")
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


def _tools(cell: Any, remarks: list[str]) -> list[Any] | None:
    if not cells.is_filled(cell):
        return None
    tools = unpacked(cell)
    tools = list(map(unpacked, tools)) if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        remarks.append("its tools are not JSON schemas, and are not in the prompt")
        return None
    return tools


def _with_answer(example: Example, value: Any, columns: Columns, needs_answer: bool, remarks: list[str]) -> Example:
    question = question_of(example.prompt)
    text = as_text(value)
    if text and needs_answer and len(listed := accepted(text)) == 1:
        text = listed[0].strip()
    if not text or (needs_answer and text in targets.MISSING):
        if needs_answer:
            raise Unusable("no answer")
        return example
    if needs_answer and (letters := targets.several_letters(text, question)):
        return replace(example, answer=letters, doubt="several options are right, and all of them must be given")
    if (lettered := LETTERED.match(text)) and (options := targets.options_in(question)):
        # The letter decides. Where CrossThink's targets disagree with themselves, their text is always option B's.
        letter = lettered["letter"]
        wording = text[lettered.end() :].strip()
        disagrees = wording and wording != options.get(letter) and wording in options.values()
        doubt = "the answer's letter is used, but its text is another option's" if disagrees else None
        return replace(example, answer=letter, is_choice=True, doubt=doubt)
    if text in ("A", "B", "C", "D") and not ("A" in question and "B" in question):
        remarks.append("the answer looks like an option's letter, but the prompt has no options")
    if text[0] in "[{" and _is_packed(value if isinstance(value, list) and len(value) > 1 else text):
        return _with_packed_answer(example, text, needs_answer)

    target = targets.marked_target(text, remarks)
    is_solution = columns.answer is None or fold(columns.answer[-1]) == "solution"
    if target is None and needs_answer and is_solution and ("\n" in text or len(text) > 200):
        raise Unusable("the solution marks no final answer")
    answer = targets.without_float_noise(target or text)
    if columns.decimal_comma:
        answer = targets.with_decimal_point(answer)
    if needs_answer:
        answer = targets.with_unit_as_text(answer)
    given_away = f"\\boxed{{{answer}}}" in question
    return replace(example, answer=answer, doubt="the prompt shows its own answer in a box" if given_away else None)


def _with_packed_answer(example: Example, text: str, needs_answer: bool) -> Example:
    if not needs_answer:
        return replace(example, answer=text)
    listed = unpacked(text)
    if not (isinstance(listed, list) and all(isinstance(one, str) for one in listed)):
        raise Unusable("the answer is a list or an object, which needs a --reward of your own")
    doubt = "the answer is a list of texts, of which any is taken for right" if len(listed) > 1 else None
    return replace(example, answer=as_text(listed), doubt=doubt)
