"""The prompts of a run once they are read, and the order in which they come."""

import hashlib
import math
import os
import pickle
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from nanogrpo.data.chat import decode, tokenize
from nanogrpo.errors import printable
from nanogrpo.sample import Prompt


class PromptSet(Sequence[Prompt]):
    """One source's prompts. They wait in a temporary file and are tokenized when asked for, so millions fit.

    A prompt that is withheld from training is no item of the set, but keeps its slot in the order and its part in the
    digests. So a run's cursor and identity mean the same whatever is withheld.
    """

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.rewards: tuple[str, ...] = ()
        self.columns: set[str] = set()  # what a reward function may ask for
        self.summary = ""
        self.slots = array("q")  # the index of the prompt in each, or -1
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
        return None if self.slots[slot] < 0 else self[self.slots[slot]]

    def add(self, record: bytes) -> None:
        self.slots.append(len(self))
        self._offsets.append(self._offsets[-1] + self._file.write(record))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[one] for one in index]
        self._file.flush()
        start, end = self._offsets[index : index + 2]
        number, text, answer, row, messages = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        tokens = np.array(tokenize(self.tokenizer, [text])[0], np.int32)
        return Prompt(f"{self.name}:{number}", tokens, text, answer, self.name, row, messages)


class Data:
    """Every source of a run, and the order in which the training prompts come."""

    def __init__(
        self, train: list[PromptSet], evaluations: list[PromptSet], weights: list[Fraction], seed: int
    ) -> None:
        self._sets = train
        self._weights = weights
        self._seed = seed
        self._everything = train + evaluations
        self.train: dict[str, Sequence[Prompt]] = {prompts.name: prompts for prompts in train}
        self.evaluations: dict[str, Sequence[Prompt]] = {prompts.name: prompts for prompts in evaluations}
        self.rewards = {prompts.name: prompts.rewards for prompts in self._everything}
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
        self._order = lru_cache(maxsize=4 * len(train))(self._shuffle)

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

    def _shuffle(self, stream: int, size: int, epoch: int) -> np.ndarray:
        # Unlike NumPy's newer generators, this one gives the same order in every version.
        entropy = np.random.SeedSequence([self._seed, stream, epoch]).generate_state(4)
        return np.random.RandomState(entropy).permutation(size)

    def describe(self) -> str:
        """What was read and what was dropped, and one prompt as the model sees it."""
        shown = next(filter(None, self._everything))
        first = shown[0]
        lines = [prompts.summary for prompts in self._everything]
        lines += [f"The model sees ({first.id}, {len(first.tokens)} tokens):"]
        lines += ["  | " + line for line in _shorten(decode(shown.tokenizer, first.tokens), 700).splitlines()]
        lines += [f"  answer: {'none' if first.answer is None else _shorten(first.answer, 200)}"]
        return printable("\n".join(lines))


def _digest(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


def _digest_of_rows(prompts: PromptSet) -> str:
    return _digest([one.hexdigest() for _, one in sorted(prompts.contents.items())])


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
