"""Finding an evaluation's question in another source's wrapping, so that it is never trained on."""

import contextlib
import re
import unicodedata
from collections import defaultdict
from itertools import accumulate

from nanogrpo.data.cells import Messages, Unusable
from nanogrpo.data.columns import Columns, read_example
from nanogrpo.data.readers import Row

LONG_QUESTION = 40  # characters; a shorter one may be a part of another question by chance
# Maths often hides a full stop, so a capital also starts a sentence. Tags and labels are no part of any.
BETWEEN_SENTENCES = re.compile(
    r"(?<=[.?!])\s|\s(?=[A-Z][a-z])|(?<=[。？！])|\n|<[^\s<>]{3,}>|\b(?:Problem|Question|Q):"
)
UNHEEDED = re.compile(r"""[\s$"“”'‘’]""")


class HeldOut:
    def __init__(self) -> None:
        self.names: dict[int, str] = {}  # of the evaluation set, by the hash of each question
        self.lengths: dict[str, set[int]] = defaultdict(set)  # of the long questions, by how they begin

    def add(self, prompt: str | Messages, boilerplate: set[str], name: str) -> None:
        for question in _unwrapped(_sentences(prompt), boilerplate):
            self.names[hash(question)] = name
            if len(question) >= LONG_QUESTION:
                self.lengths[question[:LONG_QUESTION]].add(len(question))

    def find(self, prompt: str | Messages, boilerplate: set[str]) -> str | None:
        """The set with a question that is this prompt's, or a long one that stands anywhere in it."""
        if not self.names:
            return None
        sentences = _sentences(prompt)
        questions = _unwrapped(sentences, boilerplate)
        text = "".join(sentences)
        ends = set(accumulate(map(len, sentences)))
        for start in 0, *ends, *(colon.end() for colon in re.finditer(":", text)):
            lengths = self.lengths.get(text[start : start + LONG_QUESTION], ())
            questions += [text[start : start + length] for length in lengths if start + length in ends]
        return next(filter(None, map(self.names.get, map(hash, questions))), None)


def _unwrapped(sentences: list[str], boilerplate: set[str]) -> list[str]:
    """The question as it stands, and with less or none of the instructions that its source puts around each."""
    own = [at for at, sentence in enumerate(sentences) if sentence not in boilerplate] or [0, len(sentences)]
    starts = {0, *range(own[0] + 1)[-3:]}
    ends = {len(sentences), *range(own[-1] + 1, len(sentences))[:3]}
    return ["".join(sentences[start:end]) for start in starts for end in ends]


def _sentences(prompt: str | Messages) -> list[str]:
    """Of the conversation without its system turn, whatever their spacing, capitals, quotes and dollar signs."""
    if not isinstance(prompt, str):
        prompt = "\n".join(turn["content"] for turn in prompt if turn["role"] != "system")
    pieces = (unicodedata.normalize("NFKC", piece).casefold() for piece in BETWEEN_SENTENCES.split(prompt))
    return [sentence for piece in pieces if (sentence := UNHEEDED.sub("", piece))]


def common_sentences(rows: list[Row], columns: Columns) -> set[str]:
    questions = set()
    for row in rows:
        with contextlib.suppress(Unusable):
            questions.add(frozenset(_sentences(read_example(row, columns, needs_answer=False, is_arrow=False).prompt)))
    return set(frozenset.intersection(*questions)) if len(questions) > 1 else set()
