"""Gradient checkpointing that can save the results which are costly to recompute, such as attention's output."""

from collections.abc import Callable, Collection
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


class Activation(Enum):
    """The results that a recomputed layer may save."""

    ATTENTION = auto()
    DISPATCHED_TOKENS = auto()
    # These take a few bytes a token, and are always saved.
    ROUTES = auto()
    EXPERT_ENDS = auto()
    REMOTE_ROUTES = auto()
    DISPATCHED_WEIGHTS = auto()


class SavedActivations:
    """What one layer's forward leaves for its recomputation. Outside `recomputed` it saves nothing.

    torch's selective checkpointing does the same through a dispatch mode, which slows down every operation's launch.
    """

    def __init__(self, names: Collection[Activation] = ()) -> None:
        self.names = names
        self.results: dict[Activation, Any] | None = None

    def compute(self, name: Activation, function: Callable[[], Result]) -> Result:
        """`function` must save no tensor for a backward, since a recomputation may skip it."""
        if self.results is None or name not in self.names:
            return function()
        if name in self.results:
            return self.results.pop(name)
        result = function()
        self.results[name] = tree_map_only(Tensor, _without_history, result)
        return result


def recomputed(forward: Callable[..., Tensor], saved: SavedActivations) -> Callable[..., Tensor]:
    """A layer's forward that saves only its input and what `saved` names, and runs again in the backward."""

    def run(results: dict[Activation, Any], *args: Any, **kwargs: Any) -> Tensor:
        saved.results = results
        try:
            return forward(*args, **kwargs)
        finally:
            saved.results = None

    def checkpointed(*args: Any, **kwargs: Any) -> Tensor:
        results: dict[Activation, Any] = {}  # the forward fills it, and the recomputation empties it
        return checkpoint(partial(run, results), *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return checkpointed


def _without_history(tensor: Tensor) -> Tensor:
    """It still asks for a gradient, so that what follows it saves the same tensors as in the forward."""
    return tensor.detach().requires_grad_(tensor.requires_grad)
