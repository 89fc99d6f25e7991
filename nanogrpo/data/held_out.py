"""Finding an evaluation's questions in the training sources, however they are wrapped, so that none is trained on.

A source's wrapping is whatever sentences recur in its prompts. The rest of a prompt is its own. Two rows ask the same
question if the own sentences of either stand in the other. They are still different problems if their answers differ,
or their own system turns, or a column that a reward, a tool or the environment asks for.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from typing import Any, NamedTuple

from nanogrpo.config import Config
from nanogrpo.data.cells import as_messages, as_text, get, question_of, text_in, unpacked
from nanogrpo.data.columns import ANSWER_KEYS, PROMPT_KEYS
from nanogrpo.data.readers import fold
from nanogrpo.data.stream import Data, Problem
from nanogrpo.data.targets import options_in
from nanogrpo.environment.grader import accepted, is_right
from nanogrpo.errors import UserError

FIRST_PROMPTS = 100  # a source's wrapping is read from these
RECURRING_SHARE = 0.05  # of them
LONG_QUESTION = 40  # characters; a shorter one may be a part of another question by chance
PHRASE_WORDS = 5
RARE_PHRASE = 8  # a phrase that more evaluation questions share does not lead to any of them

# Maths often hides a full stop, so a capital also starts a sentence. Tags and options' labels are no part of any.
BETWEEN_SENTENCES = re.compile(r"[.?!:]\s|[。？！：\n]|\s(?=[A-Z][a-z])|</?[a-z_]{3,}>|(?<!\S)\(?[A-J][.):]\s")
LAYOUT = re.compile(r"\\(?:left|right|displaystyle|text|mathrm|quad)\b|\\[dt](?=frac)|\*\*")
WORD = re.compile(r"[0-9]+|[a-z]+|[-+*/=^<>]|[^\W\d_]")  # no spacing, quotes, brackets or delimiters of maths
NUMBERING = re.compile(r" (problem |question |exercise |q )?[0-9]+ ")
LEADING_NUMBER = re.compile(r"\A\W*[0-9]+[.)\]]\s")


class Question(NamedTuple):
    """Each text is its words, with a space before and after each."""

    text: str
    own: frozenset[str]  # sentences
    own_system: frozenset[str]  # those of them that are in a system turn
    problem: Problem


def hold_out(data: Data, config: Config, deciding_columns: Collection[str]) -> None:
    """Take every problem of an evaluation set out of the training sources."""
    if not config.eval_data:  # a built-in task's own evaluation prompts are apart already
        return
    columns = set(map(fold, deciding_columns)) - {*ANSWER_KEYS, *PROMPT_KEYS}
    index = Index()
    for prompts in data.held_out:
        wrapping = _wrapping(prompts.whole)
        for problem in prompts.whole:
            index.add(_question(problem, wrapping), prompts.name)
    is_allowed = "evaluation-overlap" in config.allow
    for prompts in data.train.values():
        wrapping = _wrapping(problem for _, problem in prompts.problems())
        found = {record: index.find(_question(problem, wrapping), columns) for record, problem in prompts.problems()}
        for name, count in Counter(filter(None, found.values())).items():
            prompts.summary += f"\n  {count:,} of them {'kept' if is_allowed else 'held out'}: they are in {name}"
        if not is_allowed:
            prompts.hold_out({record for record, name in found.items() if name})
    if data.train and not any(data.train.values()):
        raise UserError(
            "every training question is in an evaluation set, so nothing is left to train on. Evaluate on other rows. "
            "To train on them all the same, pass --allow evaluation-overlap."
        )


class Index:
    """The questions of the evaluation sets, by their texts, their own sentences and their phrases."""

    def __init__(self) -> None:
        self.by_text: dict[str, list[tuple[Question, str]]] = defaultdict(list)  # with the name of its set
        self.texts: dict[Any, set[str]] = defaultdict(set)

    def add(self, question: Question, name: str) -> None:
        self.by_text[question.text].append((question, name))
        for key in question.own, *_phrases(question):
            self.texts[key].add(question.text)

    def find(self, question: Question, columns: set[str]) -> str | None:
        """The name of a set that has this problem."""
        sharing = (self.texts[phrase] for phrase in self.texts.keys() & _phrases(question))
        rare = (texts for texts in sharing if len(texts) <= RARE_PHRASE)
        for text in {question.text}.union(self.texts.get(question.own, ()), *rare):
            others = self.by_text.get(text, [])
            if others and _asks_the_same(question, others[0][0]):
                for other, name in others:
                    if _has_the_same_outcome(question, other, columns):
                        return name
        return None


def _asks_the_same(one: Question, other: Question) -> bool:
    if one.text == other.text or one.own == other.own:
        return True
    if one.own_system and other.own_system and one.own_system != other.own_system:
        return False
    # An answer that agrees is evidence too, and then both may have some wrapping that does not recur.
    has_answers = one.problem.answer and other.problem.answer
    for first, second in (one, other), (other, one):
        size = sum(map(len, first.own))
        shared = sum(len(sentence) for sentence in first.own if sentence in second.text)
        if shared >= max(LONG_QUESTION, size / 2 if has_answers else size):
            return True
    return False


def _has_the_same_outcome(one: Question, other: Question, columns: set[str]) -> bool:
    for column in columns:
        values = [as_text(unpacked(get(question.problem.row, (column,)))) for question in (one, other)]
        if all(values) and values[0] != values[1]:
            return False
    answers, other_answers = _answers(one.problem), _answers(other.problem)
    return not (answers and other_answers) or any(
        is_right(a, b) or is_right(b, a) for a in answers for b in other_answers
    )


def _answers(problem: Problem) -> list[str]:
    """A letter stands for its option's text, since options may come in another order."""
    if not problem.answer:
        return []
    options = options_in(question_of(problem.prompt))
    letters = problem.answer.split(", ")
    return (
        [" ".join(sorted(map(options.__getitem__, letters)))]
        if options.keys() >= {*letters}
        else accepted(problem.answer)
    )


def _question(problem: Problem, wrapping: set[str]) -> Question:
    system, rest = _sentences(problem)
    own = frozenset(system + rest) - wrapping or frozenset(rest)
    return Question("".join(system + rest).replace("  ", " "), own, own & frozenset(system), problem)


def _sentences(problem: Problem) -> tuple[list[str], list[str]]:
    """Of its system turn, and of the rest without the question's number."""

    def of(text: str) -> list[str]:
        pieces = BETWEEN_SENTENCES.split(LAYOUT.sub(" ", unicodedata.normalize("NFKC", text)))
        return [f" {' '.join(words)} " for piece in pieces if (words := WORD.findall(piece.casefold()))]

    messages = as_messages(problem.prompt)
    system = problem.system or text_in([turn for turn in messages if turn["role"] == "system"])
    rest = of(LEADING_NUMBER.sub("", text_in([turn for turn in messages if turn["role"] != "system"])))
    return of(system), rest[1:] if len(rest) > 1 and NUMBERING.fullmatch(rest[0]) else rest


def _wrapping(problems: Iterable[Problem]) -> set[str]:
    distinct: set[frozenset[str]] = set()
    for problem in islice(problems, 100 * FIRST_PROMPTS):  # some files repeat each row many times
        system, rest = _sentences(problem)
        distinct.add(frozenset(system + rest))
        if len(distinct) == FIRST_PROMPTS:
            break
    counts = Counter(sentence for sentences in distinct for sentence in sentences)
    return {sentence for sentence, count in counts.items() if count >= max(2, RECURRING_SHARE * len(distinct))}


def _phrases(question: Question) -> set[tuple[str, ...]]:
    words = question.text.split()
    return set(zip(*(words[start:] for start in range(PHRASE_WORDS))))
