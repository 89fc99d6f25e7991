"""The prompts of a run once they are read, and the order in which they come."""

import hashlib
import math
import os
import pickle
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from nanogrpo.data.cells import Messages
from nanogrpo.data.chat import decode, tokenize
from nanogrpo.errors import printable
from nanogrpo.sample import Prompt, Setup


class Problem(NamedTuple):
    """A row as its file has it, without what flags add."""

    prompt: str | Messages
    system: str | None
    answer: str | None
    row: dict[str, Any]


class PromptSet(Sequence[Prompt]):
    """One source's prompts. They wait in a temporary file and are tokenized when asked for, so millions fit.

    A prompt that is withheld from training is no item of the set, but keeps its slot in the order and its part in the
    digests. So a run's cursor and identity mean the same whatever is withheld.
    """

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.rewards: tuple[str, ...] = ()
        self.setup = Setup()
        self.columns: set[str] = set()  # what a reward function may ask for
        self.summary = ""
        self.slots = array("q")  # the number of the record in each, or -1
        self.records = array("q")  # those of the set's items
        self.whole: list[Problem] = []  # of an evaluation set: every row, whether or not it is sampled
        self.unsampled = 0  # the prompts that were dropped, as far as --eval-prompts reaches
        self.questions = hashlib.sha256()  # of the rows kept, whatever flags add to them
        self.contents: dict[str, Any] = defaultdict(hashlib.sha256)  # of their cells, by column
        self.digest = hashlib.sha256()  # as version 0.1 made it, of whole prompts and their targets
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def withhold(self) -> None:
        self.slots.append(-1)

    def in_slot(self, slot: int) -> Prompt | None:
        return None if self.slots[slot] < 0 else self._prompt(self.slots[slot])

    def add(self, record: bytes) -> None:
        self.slots.append(len(self._offsets) - 1)
        self.records.append(self.slots[-1])
        self._offsets.append(self._offsets[-1] + self._file.write(record))

    def problems(self) -> Iterator[tuple[int, Problem]]:
        """Each with the number of its record."""
        for record in self.records:
            _, _, answer, row, _, system = self._read(record)
            yield record, Problem(row["prompt"], system, answer, row)

    def hold_out(self, records: set[int]) -> None:
        self.slots = array("q", (-1 if record in records else record for record in self.slots))
        self.records = array("q", (record for record in self.slots if record >= 0))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        records = self.records[index]
        return list(map(self._prompt, records)) if isinstance(index, slice) else self._prompt(records)

    def _read(self, record: int) -> Any:
        self._file.flush()
        start, end = self._offsets[record : record + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _prompt(self, record: int) -> Prompt:
        number, text, answer, row, messages, _ = self._read(record)
        tokens = np.array(tokenize(self.tokenizer, [text])[0], np.int32)
        return Prompt(f"{self.name}:{number}", tokens, text, answer, self.name, row, messages)


class Data:
    """Every source of a run, and the order in which the training prompts come."""

    def __init__(
        self, train: list[PromptSet], held_out: list[PromptSet], weights: list[Fraction], seed: int, evaluates: bool
    ) -> None:
        evaluations = held_out if evaluates else []
        self.held_out = held_out
        self._sets = train
        self._weights = weights
        self._everything = train + evaluations
        self.train = {prompts.name: prompts for prompts in train}
        self.evaluations: dict[str, Sequence[Prompt]] = {prompts.name: prompts for prompts in evaluations}
        self.rewards = {prompts.name: prompts.rewards for prompts in self._everything}
        self.setups = {prompts.name: prompts.setup for prompts in self._everything if any(prompts.setup)}
        self.columns = {prompts.name: prompts.columns for prompts in self._everything}
        self.unsampled = {prompts.name: prompts.unsampled for prompts in self._everything}
        self.evaluation_digests = {prompts.name: _digest_of_rows(prompts) for prompts in evaluations}
        self.epoch_size = sum(len(prompts.slots) for prompts in train)  # in positions, with those withheld
        shares = [str(weight / sum(weights)) for weight in weights]
        # What a resume must find unchanged. See output/outdir.py.
        self.identity = {
            "prompts": _digest([prompts.questions.hexdigest() for prompts in train] + shares),
            "columns": [{name: one.hexdigest()[:16] for name, one in prompts.contents.items()} for prompts in train],
            "data set": _digest([prompts.digest.hexdigest() for prompts in train] + shares),
        }
        self._order = lru_cache(maxsize=4 * len(train))(partial(shuffled, seed))

    def prompt_at(self, position: int) -> Prompt | None:
        """The training stream. It depends on nothing but the seed and `position`, so a resume needs one integer.

        None is a position to pass over: its prompt is withheld.
        """
        return self._weighted(position) if self._weights else self._pooled(position)

    def _pooled(self, position: int) -> Prompt | None:
        """All sources are shuffled as one."""
        index = self._walk(0, self.epoch_size, position)
        for prompts in self._sets:
            if index < len(prompts.slots):
                return prompts.in_slot(index)
            index -= len(prompts.slots)
        raise AssertionError("the sources add up to an epoch")

    def _weighted(self, position: int) -> Prompt | None:
        """Each source takes its share of the positions, evenly spaced, and leaves the rest to those after it."""
        for number, prompts in enumerate(self._sets):
            share = self._weights[number] / sum(self._weights[number:])
            taken = math.floor(position * share)
            if math.floor((position + 1) * share) > taken:
                prompt = prompts.in_slot(self._walk(number, len(prompts.slots), taken))
                if prompt is None and prompts:  # another stands in, so that the source keeps its share
                    return prompts[self._walk(number, len(prompts), taken)]
                return prompt
            position -= taken
        raise AssertionError("the last source takes all that is left")

    def _walk(self, stream: int, size: int, position: int) -> int:
        return int(self._order(stream, size, position // size)[position % size])

    def describe(self) -> str:
        """What was read and what was dropped, and one prompt as the model sees it."""
        shown = next(filter(None, self._everything))
        first = shown[0]
        lines = [prompts.summary for prompts in self._everything]
        if not any(turn["role"] == "user" for turn in first.messages):  # an episode will give the first message
            return printable("\n".join(lines))
        lines += [f"The model sees ({first.id}, {len(first.tokens)} tokens):"]
        lines += ["  | " + line for line in _shorten(decode(shown.tokenizer, first.tokens), 700).splitlines()]
        lines += [f"  answer: {'none' if first.answer is None else _shorten(first.answer, 200)}"]
        return printable("\n".join(lines))


def shuffled(seed: int, stream: int, size: int, epoch: int) -> np.ndarray:
    # Unlike NumPy's newer generators, this one gives the same order in every version.
    entropy = np.random.SeedSequence([seed, stream, epoch]).generate_state(4)
    return np.random.RandomState(entropy).permutation(size)


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _digest_of_rows(prompts: PromptSet) -> str:
    return _digest([one.hexdigest() for _, one in sorted(prompts.contents.items())])


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
