"""Finding a response's final answer. grader.py then compares it with the target.

A wrong answer that scores is worse than a right one that does not. So these rules list what counts, and all else is 0.
"""

import re
from typing import NamedTuple

BRACE = re.compile(
    r"""\\(?:boxed|fbox) (?: \ ?\{ | \ +(?P<bare>-?[0-9.]*[0-9]) (?=\ *(?:\$|\\[])]|\.?(?:\n|\Z))) )  # also \boxed 6
    | \\. | [{}]""",
    re.DOTALL | re.VERBOSE,
)
# A Markdown heading has words, perhaps after a symbol or its number, and text under them.
HEADING = r"[^\w\n\\$]{0,8}(?:[0-9]{1,2}[^\w\s]{1,2}[ *]{0,3})?(?:[^\W\d]{2}|[一-鿿]).{0,200}\n\s{0,9}\S"
LINE_MARK = re.compile(
    r"^(?:[^\w\n]|_){0,12}(?i:(?:the )?(?:final |correct )?answer|(?:最终)?答案)[* ]{0,3}[:：]"
    r"|(?<=[.!,] )\*{0,2}(?:Final [Aa]nswer|Answer)\*{0,2}:"
    rf"|(?<!#)####(?!#|{HEADING})"
    r"|^A:(?=.{0,1000}\Z)",  # anywhere but on the last line, this is the first of a list of options
    re.MULTILINE,
)
SENTENCE_END = re.compile(r"(?i)[.!?]\s|。|\n[ \t]*\n|final answer")
OFFERS_ANOTHER = re.compile(r"(?i)^\W*and\b|\b(?:or|also|alternatively|maybe|perhaps|possibly|could|might)\b")

# These only lay an expression out, and are no part of it.
LAYOUT = re.compile(
    r"\\text\w*\{([^{}]*)\}|\\(?:begin|end)\{[\w*]+\}|\\(?:boxed|fbox|mathbf)\{|\\(?:displaystyle|q?quad|[][(),;:! $])"
    r"|</?answer>|\*\*|[$&~]|^ *[-*+>] ",  # the last is a list's bullet
    re.MULTILINE,
)
# Beside a whole expression stand the ends of a line, words, punctuation or "=", but no digit, variable or operator.
BEFORE_A_WHOLE = re.compile(
    r"""( ^
    | (?<![\\\w])[^\W\d_]{2,} | [一-鿿] | [.,;!?]\  | [:：，。—=≈⇒→] | \#{2,} | [☀-➿\U0001F300-\U0001FAFF]\W?
    | \\(approx|equiv|in|implies|therefore|[Rr]ightarrow|Longrightarrow)
    )\ *\Z""",
    re.MULTILINE | re.VERBOSE,
)
AFTER_A_WHOLE = re.compile(
    r"""[\ }]*( \Z | \n | \\\\ | <\| | [.,;:?](?!\d) | [!，。！—=%°☀-➿\U0001F300-\U0001FAFF]
    | \(?[^\W\d_]{2} | [一-鿿] | (?<=\ )[^\W\d_]\b | \\% | \^\{?\\circ | \\(pmod|blacksquare|square|checkmark)
    )""",
    re.VERBOSE,
)
# Before anything else, a "!" is no end of a sentence.
FACTORIAL = re.compile(r"!(?!\s*(\Z|[A-Z]|[^\W\d_]{2}|</|\*\*|[!☀-➿\U0001F300-\U0001FAFF]))")
# The words with which a sentence takes back the value beside them.
DENIED = re.compile(r"(?i)(\b(not|but|than|except)|[\d}] *,? *or|n't( be)?) *\Z")
HEDGED = re.compile(r"(?i)[ },]*or\b")
PLAIN_WORDS = (
    "a an the there it is are was were be has have will can to of in on for at with by so total answer".split()
)
NEAR = 120  # characters on each side of a value that are looked at


class Box(NamedTuple):
    start: int
    end: int
    content: str


def final_answer(response: str, question: str = "") -> str | None:
    """The last answer marked by \\boxed{}, <answer>, ####, "Answer:" or "A:", outside the model's thinking."""
    text = response.rpartition("</think>")[2].rstrip()
    if "<think>" in text:
        return None
    marks: list[tuple[int, str | None]] = []  # where each kind of mark last starts, and what it holds
    if found := last_boxes(text):
        is_whole = all(stands_alone(text, box.start, box.end) for box in found)
        is_meant = not is_taken_back(text, found[0].start, found[-1].end)
        marks.append((found[-1].start, contents(found) if is_whole and is_meant else None))
    before, closed, _ = text.rpartition("</answer>")
    if closed and (start := before.rfind("<answer>")) >= 0:
        marks.append((start, before[start + len("<answer>") :].strip()))
    if lines := list(LINE_MARK.finditer(text)):
        rest = text[lines[-1].end() :].partition("</answer>")[0]
        filled = (line for line in rest.split("\n") if line.strip("* \t\r") not in ("", "\\[", "$$"))
        said = next(filled, "").lstrip("* \t").strip()
        if not (found and _restates(said, contents(found), question)):
            marks.append((lines[-1].start(), said))
    return max(marks, key=lambda mark: mark[0])[1] if marks else None


def boxes(text: str) -> list[Box]:
    """Each closed \\boxed{} that has no other inside it, in one pass."""
    found: list[Box] = []
    opened: list[re.Match[str]] = []
    for brace in BRACE.finditer(text):
        if brace["bare"]:
            found.append(Box(brace.start(), brace.end(), brace["bare"]))
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and not (found and found[-1].start > opening.start()):
                found.append(Box(opening.start(), brace.end(), text[opening.end() : brace.start()].strip()))
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    return found


def last_boxes(text: str) -> list[Box]:
    """The last box, and those that make one answer with it: a list, which hedging cannot turn into a right one."""
    found = [box for box in boxes(text) if box.content]
    first = len(found) - 1
    while first > 0 and _joins_boxes(text[found[first - 1].end : found[first].start]):
        first -= 1
    return found[first:]


def contents(found: list[Box]) -> str:
    return ", ".join(dict.fromkeys(box.content for box in found))


def _joins_boxes(between: str) -> bool:
    """They are in one sentence, or the second one's offers it as another possibility."""
    sentences = SENTENCE_END.split(between)
    worded = [sentence for sentence in sentences if any(map(str.isalpha, sentence))]
    is_one_sentence = len(sentences) == 1 or not any(map(str.isalpha, between))
    return is_one_sentence or bool(worded and OFFERS_ANOTHER.search(worded[-1]))


def stands_alone(text: str, start: int, end: int) -> bool:
    """Whether the value there is the whole of its expression, as it is not in -18, 18/2 or \\sqrt{18}."""
    before, after = _beside(text, start, end)
    return bool(BEFORE_A_WHOLE.search(before) and AFTER_A_WHOLE.match(after) and not FACTORIAL.match(text, end))


def is_taken_back(text: str, start: int, end: int) -> bool:
    before, after = _beside(text, start, end)
    return bool(DENIED.search(before) or HEDGED.match(after))


def _beside(text: str, start: int, end: int) -> list[str]:
    sides = text[max(0, start - NEAR) : start], text[end : end + NEAR]
    return [LAYOUT.sub(r" \1 ", side).replace("\r", "").replace("\t", " ") for side in sides]


def _restates(said: str, boxed: str, question: str) -> bool:
    """Whether a sentence holds the boxed answer, and beside it only plain words and those of the question."""

    def stems(text: str) -> set[str]:
        numbers = re.findall(r"-?\d(?:[\d,./]*\d)?", text)
        return {*numbers, *(word[:4] for word in re.findall(r"[^\W\d_]+", text.lower()))}

    is_sentence = len(stems(said) - stems(boxed)) >= 3
    return is_sentence and stems(boxed) <= stems(said) <= stems(f"{boxed} {question} {' '.join(PLAIN_WORDS)}")
