"""What the sampler asks of an engine. engine_vllm.py and engine_transformers.py provide it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from nanogrpo.sample import Sample

Weights = Iterable[tuple[str, Tensor]]


class Output(NamedTuple):
    request: int
    tokens: Sequence[int]  # new since the request's last output
    logprobs: Sequence[float]
    done: bool


class Engine(Protocol):
    def submit(self, request: int, sample: Sample, seed: int) -> None:
        """Continue the sample from the tokens that it has."""

    def step(self) -> list[Output]:
        """One decode step. An engine may answer a step late, also for requests that it has since dropped."""

    def abort(self, request: int) -> None:
        """Drop a request, if it has not ended."""

    def load(self, weights: Weights) -> None:
        """Take new weights, waking first if asleep. Running requests go on with the KV cache that they have."""

    def sleep(self) -> None:
        """Drop every request, and give up the memory of weights and KV cache."""


def complete(weights: Weights, expected: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Pass weights on, and raise if one never comes. vLLM would only warn, and sample from what was there."""
    missing = set(expected)
    for name, tensor in weights:
        missing.discard(name)
        yield name, tensor
        del tensor
    if missing:
        raise RuntimeError(f"the weight sync left out {', '.join(sorted(missing))}")
