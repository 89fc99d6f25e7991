"""The coordinator's watch over the ranks: it hears their heartbeats, and ends the job when one dies or stalls."""

import time
from typing import Any, NoReturn

from nanogrpo.errors import leave, say_error
from nanogrpo.queues import BEAT_SECONDS, CoordinatorHeartbeat, Done, Exit, Failed, Heartbeat, Phase, QueueServer, drain
from nanogrpo.redaction import redact

# These phases report no progress while they compile or write, so they get longer.
SLOW_PHASES = ("starting", "saving")
SLOW_SECONDS = 3600


class Supervisor:
    def __init__(self, post: QueueServer, stall_timeout: float) -> None:
        self.post = post
        self.stall_timeout = stall_timeout
        ranks = len(post.outboxes)
        self.phases = ["starting"] * ranks
        self.beats = [(time.monotonic(), Heartbeat(0, ""))] * ranks
        self.done: set[int] = set()
        self.heartbeat_sent_at = 0.0
        self.stopping = False

    def all_done(self) -> bool:
        return len(self.done) == len(self.phases)

    def send(self, rank: int, message: Any) -> None:
        self.post.outboxes[rank].put(message)

    def send_all(self, message: Any) -> None:
        for outbox in self.post.outboxes:
            outbox.put(message)

    def stop(self) -> None:
        self.stopping = True
        self.send_heartbeat()

    def send_heartbeat(self) -> None:
        self.heartbeat_sent_at = time.monotonic()
        self.send_all(CoordinatorHeartbeat(self.stopping))

    def receive(self) -> list[tuple[int, float, Any]]:
        """What has arrived, as (rank, time, message). Waits a moment if nothing has."""
        arrived = drain(self.post.inbox, BEAT_SECONDS)
        for rank, _, message in arrived:
            match message:
                case Heartbeat():
                    self.beats[rank] = time.monotonic(), message
                case Phase(name):
                    self.phases[rank] = name
                    self.beats[rank] = time.monotonic(), Heartbeat(0, self.beats[rank][1].stack)
                case Done():
                    self.done.add(rank)
                case Failed(error) if rank == 0:  # it has said why on this machine
                    self.exit(Exit(1, error))
                case Failed(error):
                    self.abort(error)
        if time.monotonic() - self.heartbeat_sent_at >= BEAT_SECONDS:
            self.send_heartbeat()
            self.find_stall()
        return arrived

    def find_stall(self) -> None:
        """Every decode step and micro-batch is progress, so a long answer or step is never taken for a stall."""
        stalled = {}  # rank: when it was last heard, and for how long it has made no progress
        for rank, (phase, (at, beat)) in enumerate(zip(self.phases, self.beats)):
            seconds = time.monotonic() - at + (0 if phase == "waiting" else beat.quiet_seconds)
            if seconds > (max(SLOW_SECONDS, self.stall_timeout) if phase in SLOW_PHASES else self.stall_timeout):
                stalled[rank] = at, seconds
        if stalled:
            # Its peers stall with it, inside a collective. A frozen rank shows by its old heartbeat.
            rank = min(stalled, key=lambda rank: stalled[rank])
            stacks = "".join(
                f"rank {rank} is {phase}, last heard {time.monotonic() - at:.0f} s ago:\n{beat.stack}"
                for rank, (phase, (at, beat)) in enumerate(zip(self.phases, self.beats))
            )
            self.abort(
                f"rank {rank} has stalled while {self.phases[rank]}: no progress for {stalled[rank][1]:.0f} s. "
                "Every rank's stack is above, on rank 0's machine. If it is just slow, raise --stall-timeout.",
                stacks,
            )

    def abort(self, error: str, details: str = "") -> NoReturn:
        say_error(error, details)
        self.exit(Exit(1, redact(error)))

    def exit(self, message: Exit) -> NoReturn:
        self.send_all(message)
        deadline = time.monotonic() + SLOW_SECONDS
        while len(self.post.listening) < len(self.phases) and time.monotonic() < deadline:
            time.sleep(0.05)  # a rank that is still starting must hear it too
        time.sleep(0.3)  # for the queues' threads to deliver it
        leave(message.status)
