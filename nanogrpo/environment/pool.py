"""Runs users' code in worker processes, so that a function that hangs or crashes costs one call and not the run.

Each worker has a thread in the owner, which feeds it and replaces it when need be. A worker is a fresh interpreter,
or a fork of one. A fork of the owner is unsafe beside its threads, and multiprocessing's spawn leaves a tracker behind.
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from nanogrpo.environment import frozen_source
from nanogrpo.environment.worker import LINK_ERRORS, Fork, Imported
from nanogrpo.errors import UserError

START_SECONDS = 600  # for a worker to import the user's files
LOOK_FOR_WORK_SECONDS = 0.01  # while a worker's calls are all waiting for something
FIRST_PROGRAM = Path(frozen_source.__file__).read_text()


@dataclass(eq=False)
class Errand:
    """A worker replies with `function(program)`, which it awaits if need be, and `on_reply(reply, seconds)` follows.

    The reply may instead be a TimeoutError, a ChildProcessError with the exit status of a worker that died, or the
    UserError of one that could not start.
    """

    function: Callable[[Any], Any]
    seconds: float
    on_reply: Callable[[Any, float], None]
    shares_worker: bool = False  # with others that wait; when its time is up it is cancelled, and no worker is killed
    may_repeat: bool = False  # if its worker dies
    is_retry: bool = False  # then it runs alone, so that a second failure is its own
    was_overtaken: bool = False  # another one ended well while this one waited
    sent_at: float = 0.0


class Pool:
    """Each errand gets one reply, in a background thread. What is raised there goes to `on_error`."""

    def __init__(
        self,
        load: Callable[[], Any],
        what: str,
        size: int,
        on_error: Callable[[Exception], None],
        concurrency: int = 1,
        imports_once: bool = False,
        has_terminal: bool = False,
    ) -> None:
        """`load()` imports the program in a worker, and `what` names it in errors.

        With `imports_once`, workers are started only as errands need them, as forks of the first where that is safe.
        """
        self._new_worker = lambda: Worker(load, what, has_terminal)
        self._what = what
        self._size = size
        self._on_error = on_error
        self._concurrency = concurrency
        self._waiting: queue.SimpleQueue[Errand | None] = queue.SimpleQueue()
        self._threads: dict[Worker, threading.Thread] = {}
        self._unanswered: set[Errand] = set()
        self._growing = threading.Lock()
        self._forking = threading.Lock()
        self._closed = False
        self._first = self._new_worker()
        self.imported = self._first.start({})
        self.forks = imports_once and self.imported.can_fork  # the first worker then does nothing else
        if not self.forks:
            self._add(self._first)
        while not imports_once and len(self._threads) < size:
            self._add(self._new_worker())

    def submit(self, errand: Errand) -> None:
        with self._growing:
            self._unanswered.add(errand)
            self._waiting.put(errand)
            if len(self._threads) < min(len(self._unanswered), self._size) and not self._closed:
                self._add(self._new_worker())

    def ask(self, function: Callable[[Any], Any]) -> Any:
        """For the start: wait for `function(program)`. If that is an exception, close the pool and refuse to go on."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.submit(Errand(function, START_SECONDS, lambda reply, _: replies.put(reply)))
        if isinstance(reply := replies.get(), Exception):
            self.close()
            raise reply if isinstance(reply, UserError) else _start_failure(self._what, reply)
        return reply

    def close(self) -> None:
        """End the workers now. Errands that are under way get no reply."""
        with self._growing:
            self._closed = True
        self._first.retire()
        for worker in self._threads:
            self._waiting.put(None)
            worker.retire()
        for thread in set(self._threads.values()) - {threading.current_thread()}:
            thread.join(timeout=5)
        if self.forks:
            with self._forking:
                self._first.stop()

    def _add(self, worker: "Worker") -> None:
        self._threads[worker] = threading.Thread(target=self._feed, args=[worker], daemon=True)
        self._threads[worker].start()

    def _start(self, worker: "Worker") -> None:
        if worker.is_running:
            return
        if not self.forks:
            worker.start(self.imported.sources)
            return
        with self._forking:
            try:
                worker.fork_from(self._first)
            except UserError:  # the first has died
                self._first.stop()
                self._first.start(self.imported.sources)
                worker.fork_from(self._first)

    def _feed(self, worker: "Worker") -> None:
        retries: deque[Errand] = deque()  # a worker may die or hang through no fault of an errand
        try:
            with contextlib.suppress(UserError):  # an errand will be told
                self._start(worker)
            while (errand := retries.popleft() if retries else self._waiting.get()) and not self._closed:
                self._run(worker, errand, retries)
        except Exception as error:
            self._on_error(error)
        worker.stop()

    def _run(self, worker: "Worker", first: Errand, retries: deque[Errand]) -> None:
        held = {id(first): first}  # those that have no reply yet
        failure: Exception
        try:
            self._start(worker)
            return self._exchange(worker, held, retries)
        except UserError as error:
            failure, repeats = error, True
        except (TimeoutError, BlockingIOError):
            worker.stop()
            failure, repeats = TimeoutError(), len(held) > 1
        except LINK_ERRORS as error:
            was_unread = isinstance(error, ConnectionError)  # so the worker died while it was idle
            failure, repeats = ChildProcessError(worker.stop()), was_unread or first.may_repeat
        for errand in held.values():
            if repeats and not errand.is_retry:
                errand.is_retry = True
                retries.append(errand)
            else:
                self._reply(errand, failure)

    def _exchange(self, worker: "Worker", held: dict[int, Errand], retries: deque[Errand]) -> None:
        [errand] = held.values()
        worker.send(errand)
        heard_at = time.monotonic()
        while held:
            all_wait = all(one.shares_worker and not one.is_retry for one in held.values())
            has_room = all_wait and not retries and len(held) < self._concurrency
            if has_room and (new := self._next_errand()):
                held[id(new)] = new
                worker.send(new)
                continue
            # A worker keeps the time of an errand that shares it, and then gets a second to say that it is up.
            seconds_left = heard_at + max(one.seconds + one.shares_worker for one in held.values()) - time.monotonic()
            if worker.link.poll(LOOK_FOR_WORK_SECONDS if has_room else min(max(seconds_left, 0), 60)):
                key, reply = worker.link.recv()
                heard_at = time.monotonic()
                self._take_reply(held.pop(key), reply, held, retries)
            elif seconds_left <= 0:
                raise TimeoutError

    def _take_reply(self, errand: Errand, reply: Any, held: dict[int, Errand], retries: deque[Errand]) -> None:
        """A judge that answers one call at a time can time out only because it was given many."""
        has_timed_out = isinstance(reply, TimeoutError)
        if has_timed_out and errand.was_overtaken and not errand.is_retry:
            errand.is_retry = True
            retries.append(errand)
            return
        for other in held.values():
            other.was_overtaken |= errand.shares_worker and not has_timed_out
        self._reply(errand, reply)

    def _next_errand(self) -> Errand | None:
        with contextlib.suppress(queue.Empty):
            if errand := self._waiting.get_nowait():
                return errand
            self._waiting.put(None)  # it tells some thread to end
        return None

    def _reply(self, errand: Errand, reply: Any) -> None:
        self._unanswered.remove(errand)
        try:
            if not self._closed:
                errand.on_reply(reply, time.monotonic() - errand.sent_at if errand.sent_at else 0.0)
        except Exception as error:  # it is no failure of the worker's
            self._on_error(error)


class Worker:
    """The owner's end of one worker process. Only `retire` may be called from another thread."""

    link: Connection

    def __init__(self, load: Callable[[], Any], what: str, has_terminal: bool) -> None:
        self._load = load
        self._what = what
        self._has_terminal = has_terminal
        self._process: subprocess.Popen[bytes] | None = None  # a fork has none
        self._pid: int | None = None
        self._last_pid: int | None = None
        self._ends = contextlib.ExitStack()
        self._retired = False

    @property
    def is_running(self) -> bool:
        return self._pid is not None

    def start(self, sources: dict[str, bytes]) -> Imported:
        """As a fresh interpreter. `sources` stand in for the files at their paths."""
        with self._starting() as theirs, tempfile.TemporaryFile() as stored:
            pickle.dump(sources, stored)
            stored.seek(0)
            descriptors = [*(end.fileno() for end in theirs), stored.fileno()]
            # In a session of its own, the job's signals miss it, and whatever it starts can be killed with it.
            self._process = subprocess.Popen(
                [sys.executable, "-uc", FIRST_PROGRAM, *map(str, descriptors), *sys.path],
                stdin=None if self._has_terminal else subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
            self._pid = self._process.pid
            self.link.send(self._load)
            if isinstance(reply := self._first_message(theirs), UserError):
                raise reply
            return reply

    def fork_from(self, parent: "Worker") -> None:
        with self._starting() as theirs:
            parent.link.send(Fork(replaces=self._last_pid))
            for end in theirs:
                send_handle(parent.link, end.fileno(), os.getpid())
            self._pid = self._last_pid = self._first_message(theirs)

    def send(self, errand: Errand) -> None:
        self._be_patient_for(errand.seconds)
        errand.sent_at = time.monotonic()
        self.link.send((id(errand), errand.function, errand.seconds if errand.shares_worker else None))

    def retire(self) -> None:
        self._retired = True
        self._kill()

    def stop(self) -> int | None:
        """Kill the process and its children, and return its exit status."""
        self._kill()
        self._pid = None
        self._ends.close()
        return self._process.wait() if self._process else None

    @contextlib.contextmanager
    def _starting(self) -> Iterator[tuple[Connection, Connection]]:
        """Gives the worker's ends of a new link and a new lifeline."""
        try:
            self.link, their_link = map(self._ends.enter_context, Pipe())
            their_lifeline, _ = map(self._ends.enter_context, Pipe(duplex=False))
            self._be_patient_for(START_SECONDS)
            yield their_link, their_lifeline
        except BaseException as error:
            self.stop()
            raise _start_failure(self._what, error) if isinstance(error, LINK_ERRORS) else error from None

    def _first_message(self, theirs: tuple[Connection, Connection]) -> Any:
        for end in theirs:  # or the worker's death would go unseen
            end.close()
        if self._retired:
            raise UserError("the pool is closed.")
        return self.link.recv()

    def _be_patient_for(self, seconds: float) -> None:
        """A worker may freeze in the middle of a message. Sending or receiving then raises BlockingIOError."""
        with socket.fromfd(self.link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as same:
            same.setblocking(True)
            for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
                same.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(seconds), 0))

    def _kill(self) -> None:
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)


def _start_failure(what: str, error: BaseException) -> UserError:
    causes = {EOFError: "it ended", BlockingIOError: f"it took over {START_SECONDS} seconds"}
    cause = next((text for kind, text in causes.items() if isinstance(error, kind)), repr(error))
    return UserError(f"a worker failed while importing {what} ({cause}). Run their file by itself.")
