"""From an answer's cell to the target that a response is compared with, and the options of multiple choice."""

import re
from decimal import Decimal
from typing import Any

import numpy as np

from nanogrpo.data.cells import Key, Unusable, as_text, get, unpacked
from nanogrpo.data.readers import Row, fold
from nanogrpo.environment.answers import boxes, contents, final_answer, last_boxes
from nanogrpo.environment.grader import LETTERED, NUMBER

# What R, pandas, databases and spreadsheets write where there is no value.
MISSING = {"NA", "N/A", "<NA>", "NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#VALUE!", "#NAME?", "#REF!", "#NUM!"}
COMMA_NUMBER = re.compile(r"-?\d{1,3}(?:\.\d{3})+(?:,\d+)?|-?\d+,\d+")
UNIT_IN_BRACKETS = re.compile(r"([-\d.,/: ]*\d) \(([A-Za-z][A-Za-z ./]+(?:\^?[23²³])?|[mgsL%$])\)")
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
OPTION_LINE = re.compile(r"^[ \t]*\(?([A-Z])[:.)][ \t]*(.*)$", re.MULTILINE)
OPTION_COLUMN = re.compile(r"(?:(?:option|choice|op|answer)_?)?([a-j])|(?:option|choice)_?(\d)")
ANSWER_KINDS = ("label", "text", "index-from-0", "index-from-1")  # how a source names the right option
Options = dict[str, Any]  # by the label that the row gives each, in order


def marked_target(solution: str) -> str | None:
    """The final answer of a worked solution."""
    last_line = solution.rpartition("\n")[2]
    if "####" in last_line or (last_line.startswith(("A:", "Answer:")) and last_line != solution):
        target = final_answer(last_line)
        return target.replace(",", "") if target and NUMBER.fullmatch(target) else target
    if solution.endswith("</answer>") and (tagged := final_answer(solution[solution.rfind("<answer>") :])):
        return tagged
    return contents(last_boxes(solution)) or None


def has_other_boxes(solution: str, target: str) -> bool:
    """Then the target may be only the last part of the answer."""
    if solution.count("box") < 2:
        return False
    last = {box.content for box in last_boxes(solution)}
    return target == contents(last_boxes(solution)) and any(box.content not in {"", *last} for box in boxes(solution))


def without_float_noise(text: str) -> str:
    """A float32's 0.1 is printed as 0.10000000149011612, and the sum of 0.1 and 0.2 as 0.30000000000000004."""
    if not re.fullmatch(r"-?\d*\.\d{9,30}(?:e-\d\d)?", text) or Decimal(repr(float(text))) != Decimal(text):
        return text
    number = float(text)
    is_float32 = abs(number) < 2**23 and float(np.float32(number)) == number
    shortest = Decimal(str(np.float32(number)) if is_float32 else f"{number:.15g}").normalize()
    is_noise = len(Decimal(text).as_tuple().digits) >= 15 and len(shortest.as_tuple().digits) <= 8
    return format(shortest, "f") if is_noise else text


def with_unit_as_text(text: str) -> str:
    """ASDiv writes 14 (jars), which as maths is a product."""
    found = UNIT_IN_BRACKETS.fullmatch(text)
    if found is None:
        return text
    return {"$": f"\\${found[1]}", "%": f"{found[1]}\\%"}.get(found[2], f"{found[1]} \\text{{ {found[2]}}}")


def with_decimal_point(text: str) -> str:
    """For a file that writes 1234.5 as 1.234,5."""
    return text.replace(".", "").replace(",", ".") if COMMA_NUMBER.fullmatch(text) else text


def may_have_decimal_comma(target: str) -> bool:
    """0,5 is a half in much of the world, and a list of two numbers in MATH. 1,200 is taken for thousands."""
    return "," in target and bool(COMMA_NUMBER.fullmatch(target)) and not NUMBER.fullmatch(target)


# Multiple choice: a row's options in their several layouts, and the letter that its answer means.


def option_columns(names: list[str]) -> tuple[Key, ...]:
    """A column for each option, as in A, B, C, D or option_1, option_2."""
    by_label = {match[1] or match[2]: name for name in names if (match := OPTION_COLUMN.fullmatch(fold(name)))}
    labels = "".join(sorted(by_label))
    in_order = len(labels) > 1 and any(run.startswith(labels) for run in ("abcdefghij", "0123456789", "123456789"))
    return tuple((by_label[label],) for label in labels) if in_order else ()


def read_options(row: Row, listed: Key | None, spread: tuple[Key, ...]) -> Options:
    cell = unpacked(get(row, listed))
    if spread:
        return {letter: text for letter, key in zip(LETTERS, spread) if (text := as_text(get(row, key)))}
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):  # ARC and CommonsenseQA
        labels = cell["label"] if isinstance(cell.get("label"), list) else LETTERS
        options = dict(zip(map(str, labels), cell["text"]))
    elif isinstance(cell, dict) and all(len(label) <= 2 for label in cell):
        options = {label: text for label, text in cell.items() if text is not None}
    elif isinstance(cell, list) and len(cell) > len(LETTERS):
        raise Unusable(f"more than {len(LETTERS)} options")
    elif isinstance(cell, list) and all(isinstance(one, dict) and set(one) <= set(LETTERS) for one in cell):
        options = {label: text for one in cell for label, text in one.items() if text is not None}
    elif isinstance(cell, list) and all(isinstance(option, dict) and "text" in option for option in cell):
        options = {str(option.get("label", letter)): option["text"] for letter, option in zip(LETTERS, cell)}
    else:
        options = dict(zip(LETTERS, cell if isinstance(cell, list) else []))
    if len(options) > len(LETTERS):
        raise Unusable(f"more than {len(LETTERS)} options")
    return options


def options_in(question: str) -> dict[str, str]:
    """Those that the question's own text letters."""
    options = {letter: text.strip() for letter, text in OPTION_LINE.findall(question)}
    return options if {"A", "B"} <= options.keys() else {}


def lettered(options: Options) -> str:
    return "\n" + "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, options.values()))


def index_in(answer: Any, options: Options) -> int | None:
    """The whole number that an answer is, unless it is an option's label."""
    text = (as_text(answer) or "").removesuffix(".0")
    return int(text) if re.fullmatch("-?[0-9]{1,8}", text) and text not in options else None


def likely_kinds(rows: list[tuple[Any, Options]]) -> list[str]:
    """The ANSWER_KINDS that explain most of these answers. Of those that read them all alike, only one is given."""
    readings = {kind: [letters_of(answer, options, kind) for answer, options in rows] for kind in ANSWER_KINDS}
    explained = {kind: sum(map(bool, letters)) for kind, letters in readings.items()}
    best = [kind for kind in ANSWER_KINDS if explained[kind] == max(explained.values()) > 0]
    return list({repr(readings[kind]): kind for kind in reversed(best)}.values())[::-1]


def letters_of(answer: Any, options: Options, kind: str) -> Any:
    """The letter, or the list of them, that an answer of this kind means. None if it names no option."""
    if isinstance(listed := unpacked(answer), list) and len(listed) > 1:
        letters = [letters_of(one, options, kind) for one in listed]
        return letters if all(letters) else None
    text = as_text(listed) or ""
    if kind.startswith("index"):
        index = index_in(answer, options)
        places = [] if index is None else [index - int(kind[-1])]
    elif kind == "text":
        places = [place for place, option in enumerate(options.values()) if as_text(option) == text]
    else:
        places = [place for place, label in enumerate(options) if label.upper() == text.upper()]
        if not places and (LETTERED.match(text) or several_letters(text, lettered(options))):
            return text  # "B. some text", or "AD"
    return LETTERS[places[0]] if len(places) == 1 and 0 <= places[0] < len(options) else None


def several_letters(answer: str, question: str) -> str | None:
    """The right options, all of which must be given. A file may write A, D as ["A", "D"], AD or A;D."""
    listed = unpacked(answer)
    if isinstance(listed, list):
        letters = listed if all(one in list(LETTERS[:10]) for one in listed) else []
    elif len(answer) > 60:
        return None
    else:
        options = options_in(question)
        letters = list(re.sub(r"[,;|、 ]|\band\b", "", answer))
        if letters != sorted(letters) or not set(letters) <= options.keys() or answer in options.values():
            return None  # a ranking, or an option's own text, such as the side AB
    return ", ".join(sorted(letters)) if len(set(letters)) == len(letters) > 1 else None


def are_in(question: str, options: Options, is_chat: bool, answer: Any) -> bool:
    """Whether the question shows the options already, in a way that lets the model give this answer."""
    spelled_out = all(str(text) in question for text in options.values())
    if shown := options_in(question):
        return spelled_out or len(shown) == len(options)
    return is_chat and spelled_out and index_in(answer, options) is None
