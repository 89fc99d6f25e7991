"""Long answers make a batch hundreds of megabytes, so it travels without them. A trainer fetches what it packs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from nanogrpo.sample import Batch, Sample

LONGEST_SENT_AT_ONCE = 512  # response tokens; a shorter answer costs less than asking for it
PER_TOKEN = ("response_tokens", "logprobs")
Responses = dict[int, dict[str, Any]]  # by sample id, those fields


class RemoteSample(Sample):
    """It behaves as a Sample. Its length is known without a fetch."""

    fetch: ClassVar[Callable[[int], dict[str, Any]]]  # set when the rank starts

    def __init__(self, sample: Sample) -> None:
        vars(self).update({name: value for name, value in vars(sample).items() if name not in PER_TOKEN})
        self.length = len(sample)

    def __len__(self) -> int:
        return self.length

    @cached_property
    def fetched(self) -> dict[str, Any]:
        return RemoteSample.fetch(self.id)

    def __getattr__(self, name: str) -> Any:
        if name not in PER_TOKEN:
            raise AttributeError(name)
        return self.fetched[name]


def hold_back(batch: Batch) -> tuple[Batch, Responses]:
    """The batch to send, and what the coordinator keeps for the trainers to fetch."""
    responses: Responses = {}

    def light(sample: Sample, first: Sample) -> Sample:
        if len(sample.response_tokens) <= LONGEST_SENT_AT_ONCE:
            return sample
        responses[sample.id] = {name: getattr(sample, name) for name in PER_TOKEN}
        remote = RemoteSample(sample)
        if sample.prompt_tokens.tobytes() == first.prompt_tokens.tobytes():  # so that it is pickled once
            remote.prompt_tokens = first.prompt_tokens
        return remote

    return replace(batch, groups=[[light(sample, group[0]) for sample in group] for group in batch.groups]), responses
