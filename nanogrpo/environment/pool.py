"""Worker processes, as their owner sees them. A worker that hangs or crashes is killed, and the run goes on.

The owner's side is an asyncio loop in a thread of its own. A worker is a fresh interpreter, which imports the user's
files itself.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from nanogrpo.environment import frozen_source
from nanogrpo.environment.worker import Channel, Runtime, run_setup
from nanogrpo.errors import UserError

START_SECONDS = 600  # for a worker to import the user's files
WATCH_SECONDS = 0.25
FIRST_PROGRAM = Path(frozen_source.__file__).read_text()


class Pool:
    """`load`, `close` and `loop.call_soon_threadsafe` are for the owner's main thread, and the rest for the loop."""

    def __init__(self, what: str, owner: Any, on_error: Callable[[Exception], None], debug: bool, grace: int) -> None:
        """Workers reach `owner` by their calls. At the end, each has `grace` seconds to tidy up."""
        self.what = what
        self.owner = owner
        self.on_error = on_error
        self.debug = debug
        self.grace = grace
        self.setups: list[Callable[[Runtime], Any]] = []
        self.sources: dict[str, bytes] = {}  # of the Python files that the first worker imported, by path
        self.users_files: list[Path] = []
        self.workers: list[Worker] = []
        self.tasks: set[asyncio.Task[None]] = set()
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def load(self, setup: Callable[[Runtime], Any]) -> Any:
        """Call `setup` in the first worker, and return its value. Each later worker calls it too."""

        async def in_first_worker() -> Any:
            return await (self.workers[0] if self.workers else Worker(self)).call(START_SECONDS, run_setup, setup)

        with self.starting():
            value, sources, self.users_files = asyncio.run_coroutine_threadsafe(in_first_worker(), self.loop).result()
        self.sources |= sources
        self.setups.append(setup)
        return value

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        except (ChildProcessError, TimeoutError) as error:
            cause = "it ended" if isinstance(error, ChildProcessError) else f"it took over {START_SECONDS} seconds"
            raise UserError(f"a worker failed while importing {self.what} ({cause}). Run the file by itself.") from None
        except OSError as error:
            raise UserError(f"cannot start a worker for {self.what}: {error}. See `ulimit -a`.") from None

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """What it raises ends the job."""

        def finished(task: asyncio.Task[None]) -> None:
            self.tasks.remove(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.on_error(error)

        task = self.loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(finished)
        return task

    def close(self) -> None:
        """Calls that are under way get no reply."""

        async def end_all() -> None:
            workers = list(self.workers)
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, *(worker.close() for worker in workers), return_exceptions=True)

        if not self.loop.is_closed():
            asyncio.run_coroutine_threadsafe(end_all(), self.loop).result()
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()


class Worker:
    """One process, from its start to its end."""

    channel: Channel

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.calls: dict[object, float] = {}  # under way, each with the seconds for which it may block the worker
        self.answered = 0
        self.is_retired = False  # it gets no new work
        self.failure: Exception | None = None
        self.calls_lost = 0
        with pool.starting(), contextlib.ExitStack() as theirs:
            link, their_link = socket.socketpair()
            their_lifeline, self.lifeline = socket.socketpair()
            stored = theirs.enter_context(tempfile.TemporaryFile())
            pickle.dump(pool.sources, stored)
            stored.seek(0)
            descriptors = [
                stored.fileno(),
                *(theirs.enter_context(end).fileno() for end in (their_link, their_lifeline)),
            ]
            # In a session of its own, the job's signals miss it, and whatever it starts can be killed with it.
            self.process = subprocess.Popen(
                [sys.executable, "-uc", FIRST_PROGRAM, *map(str, descriptors), str(pool.grace), *sys.path],
                stdin=None if pool.debug else subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
        pool.workers.append(self)
        self.link = link
        self.started = asyncio.create_task(self._start(list(pool.setups)))

    async def call(self, seconds: float, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Raises ChildProcessError if the worker dies, and TimeoutError if it is silent for `seconds`."""
        self.calls[key := object()] = seconds
        try:
            await asyncio.shield(self.started)
            if self.failure:
                raise self.failure
            reply = await self.channel.call(function, *args)
            self.answered += 1
            return reply
        finally:
            del self.calls[key]

    async def close(self) -> None:
        """The worker ends itself once it finds its socket closed."""
        while not hasattr(self, "channel"):
            await asyncio.sleep(0)
        self.channel.writer.write_eof()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self.listening), self.pool.grace)
        self.kill()
        await asyncio.gather(self.listening, self.started, self.watching, return_exceptions=True)

    def kill(self, failure: Exception | None = None) -> None:
        """With all that it started."""
        if self.failure:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        self.failure = failure or ChildProcessError(status)
        self.calls_lost = len(self.calls)
        self.pool.workers.remove(self)
        self.lifeline.close()
        self.channel.writer.transport.abort()
        self.watching.cancel()
        for reply in self.channel.replies.values():
            if not reply.done():
                reply.set_exception(self.failure)

    async def _start(self, setups: list[Callable[[Runtime], Any]]) -> None:
        self.channel = Channel(*await asyncio.open_connection(sock=self.link), self)
        self.listening = asyncio.create_task(self.channel.listen())
        self.listening.add_done_callback(lambda _: self.kill())
        self.watching = asyncio.create_task(self._watch())
        try:
            with self.pool.starting():
                for setup in setups:
                    await self.channel.call(run_setup, setup)
        except UserError as error:
            self.kill(error)
            self.failure = error

    async def _watch(self) -> None:
        """A worker sends heartbeats whenever its loop runs."""
        silent_seconds = 0.0
        while True:
            received = self.channel.received
            await asyncio.sleep(WATCH_SECONDS)
            silent_seconds = silent_seconds + WATCH_SECONDS if self.channel.received == received else 0
            limit = max(self.calls.values(), default=None) if self.started.done() else START_SECONDS
            if limit is None:
                silent_seconds = 0
            elif silent_seconds > limit + WATCH_SECONDS:
                self.kill(TimeoutError())
