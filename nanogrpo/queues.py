"""The messages between the coordinator and the ranks, and their queues. Each queue keeps its order.

A multiprocessing manager serves the queues, so that they cross machines. Only a client that holds the job's random key
gets to send anything. Messages hold lists and arrays, never tensors, which would travel as shared memory.
"""

import contextlib
import queue
import secrets
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field, replace
from multiprocessing.managers import BaseManager
from typing import Any, NoReturn

from numpy.typing import NDArray

from nanogrpo.errors import UserError, leave, say_error
from nanogrpo.sample import MicroBatch, ReplicaBatch, Sample

# From the coordinator to an engine's first rank, which relays them to its TP peers.


@dataclass
class Generate:
    samples: list[Sample]


@dataclass
class Load:
    """To rollout ranks: the trainers are broadcasting. Whatever follows in the queue meets the new weights."""


@dataclass
class Wake:
    """To trainers: load the current weights into your engines, and generate."""


@dataclass
class Train:
    """To trainers: hand back what you hold. While the engine goes to sleep, each is sent its batch `in_pieces`."""


@dataclass
class Check:
    """To trainers: put your engines to sleep, and answer with `Checked`. See engine_check.py."""

    samples: list[Sample]


@dataclass
class Stop:
    finished: bool  # False after a signal


Command = Generate | Load | Wake | Train | Check | Stop

# From the coordinator to every rank.


@dataclass
class Start:
    out: str
    step: int  # of the checkpoint to resume from, or 0
    eos_ids: list[int]


@dataclass
class CoordinatorHeartbeat:
    """The coordinator is alive."""

    stopping: bool  # give up the step under way


@dataclass
class Exit:
    status: int
    error: str | None = None


# From ranks to the coordinator.


@dataclass
class Progress:
    """An engine's progress since its last report."""

    finished: list[Sample] = field(default_factory=list)
    partial_rollouts: list[Sample] = field(default_factory=list)
    contexts: dict[int, int] | None = None  # now and then: each running sample's length
    tokens: int = 0
    decode_steps: int = 0


@dataclass
class Training:
    """How far the trainers are with their batch, in micro-batches."""

    done: int
    total: int


@dataclass
class Trained:
    """The trainers are about to broadcast new weights."""

    stats: dict[str, float] | None  # None for the weights that the run starts from


@dataclass
class Checked:
    logprobs: NDArray  # the trainers' own, for the tokens of a Check's samples end to end


@dataclass
class Abandoned:
    """The trainers gave up a step, as told, and their weights are unchanged."""


@dataclass
class Saved:
    step: int
    checksums: dict[str, int]  # of the files that this rank wrote


@dataclass
class Phase:
    name: str


@dataclass
class Heartbeat:
    quiet_seconds: float  # since the rank last made progress
    stack: str


@dataclass
class Signalled:
    number: int


@dataclass
class Failed:
    error: str


@dataclass
class Note:
    text: str


@dataclass
class Done:
    """The rank has nothing left to do."""


BEAT_SECONDS = 1.0
KILLED = "If it printed nothing it was killed, often for lack of host memory: see `dmesg`."


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes


def drain(source: queue.SimpleQueue[Any], timeout: float | None) -> list[Any]:
    """All that is in a queue, after waiting up to `timeout` for the first item."""
    items = []
    try:
        items.append(source.get(timeout=timeout))
        while True:
            items.append(source.get_nowait())
    except queue.Empty:
        return items


def in_pieces(batch: ReplicaBatch) -> list[ReplicaBatch | MicroBatch]:
    """A batch has hundreds of megabytes. Sent so, a trainer starts on its first micro-batch while the rest follow."""
    return [replace(batch, micro_batches=()), *batch.micro_batches]


class QueueServer:
    """The coordinator's end: one queue in, and one out for each rank. Ranks call `put` and `get` through a proxy."""

    def __init__(self, ranks: int) -> None:
        self.inbox: queue.SimpleQueue[tuple[int, float, Any]] = queue.SimpleQueue()  # rank, time, message
        self.outboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(ranks)]
        self.listening: set[int] = set()
        self.client = threading.local()  # the manager serves each connection from a thread of its own

    def put(self, rank: int, messages: list[tuple[float, Any]]) -> None:
        """Messages come with their age, not their time, because machines' clocks differ."""
        self.client.rank = rank
        for age, message in messages:
            self.inbox.put((rank, time.time() - age, message))

    def get(self, rank: int) -> list[Any]:
        """What waits for a rank, up to the next micro-batch."""
        self.listening.add(rank)
        outbox = self.outboxes[rank]
        messages = [outbox.get()]
        while not (outbox.empty() or isinstance(messages[-1], MicroBatch)):
            messages.append(outbox.get())
        return messages

    def serve(self, host: str | None) -> Address:
        """Listen on loopback, or on every interface if other machines reach this one as `host`."""

        class Manager(BaseManager): ...

        Manager.register("post", lambda: self, exposed=("put", "get"))
        key = secrets.token_bytes(32)
        server: Any = Manager(("" if host else "127.0.0.1", 0), key).get_server()
        serve_client = server.serve_client

        def serve_until_gone(connection: Any) -> None:
            try:
                serve_client(connection)
            finally:
                if (rank := getattr(self.client, "rank", None)) is not None:
                    self.inbox.put((rank, time.time(), Failed(f"rank {rank} died. {KILLED}")))

        server.serve_client = serve_until_gone
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return Address(host or "127.0.0.1", server.address[1], key)


class QueueClient:
    """A rank's end. Threads do the sending and receiving, so a decode step never waits for a socket."""

    def __init__(self, address: Address, rank: int, stall_timeout: float, owns_process: bool) -> None:
        """When the job fails it ends this process, or if it does not own that, raises at the rank's next call."""

        class Manager(BaseManager): ...

        Manager.register("post")
        manager: Any = Manager((address.host, address.port), address.key)
        manager.connect()
        self.post = manager.post()
        self.rank = rank
        self.stall_timeout = stall_timeout
        self.owns_process = owns_process
        self.error: str | None = None
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.batches: queue.SimpleQueue[Any] = queue.SimpleQueue()  # apart, since no engine's peer is to be told them
        self.outbox: queue.SimpleQueue[tuple[float, Any]] = queue.SimpleQueue()
        self.current_phase = "starting"
        self.progressed_at: float | None = None  # until the first phase, since a download may take any time
        self.heartbeat_at: float | None = None
        self.stopping = self.closed = False
        for loop in (self._send, self._receive, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def send(self, message: Any) -> None:
        self.outbox.put((time.monotonic(), message))

    def receive(self, wait: bool) -> list[Any]:
        messages = drain(self.inbox, None if wait else 0)
        self.raise_if_failed()
        return messages

    def receive_one(self) -> Any:
        return self._take(self.inbox)

    def receive_batch(self) -> ReplicaBatch:
        batch = self._take(self.batches)
        return replace(batch, micro_batches=(self._take(self.batches) for _ in range(batch.size)))

    def raise_if_failed(self) -> None:
        if self.error:
            raise UserError(self.error)

    def enter(self, phase: str) -> None:
        """Say what this rank is doing. Saying it again counts as progress."""
        self.raise_if_failed()
        self.progressed_at = time.monotonic()
        if phase != self.current_phase:
            self.current_phase = phase
            self.send(Phase(phase))

    def fail(self, error: str, details: str = "") -> NoReturn:
        """End the whole job. The coordinator passes the cause on to the other machines."""
        say_error(error, details)
        self.send(Failed(error))
        time.sleep(0.3)
        self._give_up(error)

    def close(self) -> None:
        """Let the threads end, once the coordinator has."""
        self.closed = True
        self.send(None)

    def _take(self, source: queue.SimpleQueue[Any]) -> Any:
        message = source.get()
        self.raise_if_failed()
        return message

    def _give_up(self, error: str, say: bool = False) -> NoReturn:
        if self.owns_process:
            if say:
                say_error(error)
            leave(1)
        self.error = self.error or error
        for waited_on in self.inbox, self.batches:
            waited_on.put(Exit(1, error))
        raise SystemExit  # ends only the thread that found the fault

    def _send(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # `_receive` learns why
            while True:
                messages = drain(self.outbox, None)
                if any(message is None for _, message in messages):
                    return
                self.post.put(self.rank, [(time.monotonic() - sent_at, message) for sent_at, message in messages])

    def _receive(self) -> None:
        while not self.closed:
            try:
                messages = self.post.get(self.rank)
            except (EOFError, OSError):
                who = "the coordinator died, or rank 0 with it" if self.rank else "the coordinator died"
                self._give_up(f"{who}. {KILLED}", say=True)
            for message in messages:
                if isinstance(message, CoordinatorHeartbeat):
                    self.heartbeat_at = time.monotonic()
                    self.stopping = message.stopping
                elif isinstance(message, ReplicaBatch | MicroBatch):
                    self.batches.put(message)
                elif isinstance(message, Exit) and message.error:
                    self._give_up(message.error, say=self.rank > 0)  # on rank 0's machine it has been said
                else:
                    self.closed = isinstance(message, Exit)
                    self.inbox.put(message)

    def _beat(self) -> None:
        while not self.closed:
            frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
            lines = [f"    {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}\n" for frame, line in frames]
            del frames
            quiet_seconds = time.monotonic() - self.progressed_at if self.progressed_at else 0
            self.send(Heartbeat(quiet_seconds, "".join(reversed(lines))))
            if self.heartbeat_at and time.monotonic() - self.heartbeat_at > self.stall_timeout:
                self._give_up(
                    f"the coordinator has been silent for {self.stall_timeout:g} s, with rank {self.rank} "
                    f"{self.current_phase}. If its disk is just slow, raise --stall-timeout.",
                    say=True,
                )
            time.sleep(BEAT_SECONDS)
