"""The records that the rollout side and the training side share."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]

# The per-token arrays with which the trainer follows the sampler. A reward's name has no space, so none can clash.
TOP_K_IDS = "kept tokens"  # [tokens, top k]: those that top-p and top-k left to sample from, filled up with -1
ROUTES = "expert routes"  # [tokens, layers, experts a token]: where the token before each drawn one was sent


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data set, ready for the model."""

    id: str  # unique within a run's sources, and the same in every run on them
    tokens: TokenIds
    text: str  # as the model sees it, after the chat template
    answer: str | None  # the extracted target
    source: str  # the name of the set that it came from
    row: dict[str, Any] = field(default_factory=dict)  # what reward functions may ask for by name
    messages: list[dict[str, Any]] = field(default_factory=list)  # the conversation that the chat template was given

    @property
    def numbers(self) -> dict[str, float]:
        """The columns of its row that hold a number or a truth value."""
        return {name: float(one) for name, one in self.row.items() if isinstance(one, int | float) and abs(one) < 1e38}


@dataclass(frozen=True)
class Score:
    """What the reward functions made of one response."""

    reward: float | None  # finite, or None if scoring failed
    parts: dict[str, float] = field(default_factory=dict)  # by function, before weighting
    error: str | None = None
    correctness: float | None = field(default=None, compare=False)  # the part that says right or wrong, if any
    metrics: dict[str, float] = field(default_factory=dict, compare=False)  # numbers that the functions logged
    extra: dict[str, Any] = field(default_factory=dict, compare=False)  # other things that they logged
    per_token: dict[str, NDArray] = field(default_factory=dict, compare=False)  # dense rewards, by function


class Scored(NamedTuple):
    """From the rewards to the coordinator."""

    id: int
    score: Score


@dataclass(frozen=True)
class Decoding:
    """How to sample tokens. A temperature of 0 is greedy, and a top_k of 0 keeps every token."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    for_training: bool = False  # the engine then also reports TOP_K_IDS and ROUTES, where they apply
    thinking_budget: int | None = None


@dataclass(eq=False)
class Sample:
    """One response to a prompt, at any point between its first token and the trainer."""

    id: int
    prompt_tokens: TokenIds
    decoding: Decoding
    response_tokens: TokenIds = field(default_factory=lambda: np.zeros(0, np.int32))
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))  # the sampler's own
    version: int = 0  # of the weights that sampled its first token; later tokens may be fresher
    finished: bool = False  # it ended with an EOS token or a stop string, and was not truncated
    reward: float = 0.0
    budget_reached: bool = False  # its thinking was closed for it
    inserted: tuple[tuple[int, int], ...] = ()  # the start and end of each run of tokens that the model did not sample
    reward_parts: dict[str, float] = field(default_factory=dict)  # by function, before weighting
    # Each has a row for every token that the model sampled. They reach loss.py under their names.
    per_token: dict[str, NDArray] = field(default_factory=dict)
    columns: dict[str, float] = field(default_factory=dict)  # those of its prompt's row that hold numbers
    earlier: tuple["Sample", ...] = ()  # if an episode has several sequences, this is the last and those are the others
    episode: int | None = None  # set if this is a request for one turn of that episode

    @property
    def sequences(self) -> list["Sample"]:
        """All of them share the episode's reward."""
        shared: dict[str, Any] = {"reward": self.reward, "reward_parts": self.reward_parts, "columns": self.columns}
        return [*(replace(one, **shared) for one in self.earlier), self]

    def __len__(self) -> int:
        return len(self.prompt_tokens) + len(self.response_tokens)

    @property
    def response_length(self) -> int:
        return len(self) - len(self.prompt_tokens)

    @property
    def drawn_length(self) -> int:
        return self.response_length - sum(end - start for start, end in self.inserted)

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        """For each response token, whether the model sampled it."""
        mask = np.ones(self.response_length, bool)
        for start, end in self.inserted:
            mask[start:end] = False
        return mask

    @property
    def tokens(self) -> TokenIds:
        return np.concatenate([self.prompt_tokens, self.response_tokens])

    @property
    def tokens_left(self) -> int:
        return 0 if self.finished else self.decoding.max_new_tokens - len(self.response_tokens)


class ToolCall(NamedTuple):
    name: str | None  # None if it was malformed
    outcome: str  # "ok", "malformed", "error" or "time-out"
    seconds: float


class Turn(NamedTuple):
    sequence: int  # counted from 0 within the episode
    length: int  # in sampled tokens
    text: str  # as the model wrote it


class Conversation(NamedTuple):
    """One sequence of an episode, as text."""

    prompt: list[dict[str, Any]]
    messages: list[dict[str, Any]]  # the model's, and the replies to them
    prompt_text: str
    text: str  # of the response with its replies, and with no special token


@dataclass
class Transcript:
    """What happened in an episode."""

    conversations: list[Conversation] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)  # in the order of time
    calls: list[ToolCall] = field(default_factory=list)
    score: Score | None = None  # if it has failed, or has given its own reward; the rewards are then not called

    @property
    def last(self) -> Conversation:
        return self.conversations[self.turns[-1].sequence]

    def response(self, sequence: int | None = None) -> str:
        """What the model wrote, in one sequence or in all."""
        return "\n".join(turn.text for turn in self.turns if sequence in (None, turn.sequence))


class Setup(NamedTuple):
    """--tools, --env and --episode, or a source's options of those names."""

    tools: tuple[str, ...] = ()
    env: str | None = None
    episode: str | None = None


class Program(NamedTuple):
    """What the workers' owner, which imports none of a user's code, knows of a setup."""

    schemas: list[dict[str, Any]]  # of its tools
    parameters: dict[str, dict[str, bool]]  # by function, the columns that it asks for, and whether it needs each
    has_instance: bool = False  # its environment is a class
    may_open: bool = False  # it can give the first message, so rows need no prompt
    has_reward: bool = False
    description: str = ""


@dataclass(eq=False)
class Group:
    """A prompt and its samples, by their ids."""

    position: int | None  # in the stream of training prompts; None in an evaluation
    prompt: Prompt
    samples: dict[int, Sample]
    responses: dict[int, str] = field(default_factory=dict)
    scores: dict[int, Score] = field(default_factory=dict)
    outcome: str | None = None  # once scored: "kept", "flat", "out_of_band" or "failed"
    transcripts: dict[int, Transcript] = field(default_factory=dict)

    @property
    def sequences(self) -> list[Sample]:
        return [one for sample in self.samples.values() for one in sample.sequences]

    @property
    def rewards(self) -> list[float]:
        return [score.reward for score in self.scores.values() if score.reward is not None]


@dataclass(frozen=True)
class Batch:
    """What one step trains on: a list of scored samples for each prompt."""

    step: int  # counted from 1; training on it turns weight version step - 1 into version step
    last_step: int
    groups: list[list[Sample]]


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward of a replica. It may have none."""

    samples: list[Sample]
    shared_lengths: list[int]  # for each, how many of its first tokens it shares with the one before
    advantages: list[float]
    counted: list[bool]  # from loss.counts
    learns: bool  # False if its samples are not expected to have a gradient. The backward then runs only if they do.
    forward_flops: float  # of all replicas together
    backward_flops: float


class PrefixGroup(NamedTuple):
    """Neighbours in a packed row, by their lengths: a prompt that they share, and then the rest of each sample."""

    prefix: int  # 0 if they share nothing
    samples: list[int]

    @property
    def lengths(self) -> list[int]:
        return [self.prefix, *self.samples]


@dataclass(frozen=True)
class Minibatch:
    """What one optimizer step learns from."""

    size: int  # in micro-batches, which is the same on every replica
    tokens: int  # response tokens that count, on all replicas together
    samples: int


@dataclass(frozen=True)
class ReplicaBatch:
    """One data-parallel replica's part of a Batch."""

    step: int
    last_step: int
    minibatches: list[Minibatch]
    micro_batches: Iterable[MicroBatch]  # of one minibatch after another. A trainer takes them as they arrive.

    @property
    def size(self) -> int:
        return sum(minibatch.size for minibatch in self.minibatches)


def age_order(id: int) -> tuple[bool, int]:
    """Sorts samples for service: an evaluation's, whose ids are negative, and then the oldest."""
    return id >= 0, abs(id)
