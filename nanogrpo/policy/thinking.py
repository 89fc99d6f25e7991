"""--thinking-budget: once the model has thought for that many tokens of a turn, its thinking is closed for it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nanogrpo.errors import UserError
from nanogrpo.sample import Sample

CLOSING = "\n</think>\n\n"  # as Qwen3's template writes it


class ThinkingTokens:
    def __init__(self, tokenizer: Any, eos_ids: list[int]) -> None:
        marks = [tokenizer.encode(mark, add_special_tokens=False) for mark in ("<think>", "</think>")]
        if list(map(len, marks)) != [1, 1]:
            raise UserError("--thinking-budget needs a model that has the tokens <think> and </think>. Leave it out.")
        [self.opens], [self.closes] = marks
        self.eos_ids = eos_ids
        self.closing = np.array(tokenizer.encode(CLOSING, add_special_tokens=False), np.int32)

    def meter(self, sample: Sample) -> "ThinkingMeter":
        """For a sample that is about to be submitted. Its prompt may have opened the thinking."""
        marks = sample.prompt_tokens[np.isin(sample.prompt_tokens, [self.opens, self.closes, *self.eos_ids])]
        meter = ThinkingMeter(self, sample.decoding.thinking_budget or 0, is_open=marks[-1:].tolist() == [self.opens])
        meter.is_spent_after(sample.response_tokens.tolist())
        return meter

    def closed(self, sample: Sample) -> Sample:
        """The added tokens are not the model's, so they have no log-prob and no gradient."""
        return replace(
            sample,
            response_tokens=np.append(sample.response_tokens, self.closing),
            logprobs=np.append(sample.logprobs, np.zeros(len(self.closing), np.float32)),
            inserted=(*sample.inserted, (sample.response_length, sample.response_length + len(self.closing))),
            budget_reached=True,
        )


@dataclass
class ThinkingMeter:
    marks: ThinkingTokens
    tokens_left: int
    is_open: bool

    def is_spent_after(self, tokens: list[int]) -> bool:
        for token in tokens:
            self.tokens_left -= self.is_open
            if token in (self.marks.opens, self.marks.closes):
                self.is_open = token == self.marks.opens
        return self.is_open and self.tokens_left <= 0
