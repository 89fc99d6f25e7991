"""A process that runs users' code: rewards, or episodes. pool.py has its owner's end.

It runs an asyncio loop, on which its owner calls functions. Imports and plain rewards run on the main thread with the
loop paused, so they may use signals, or a loop of their own.
"""

import asyncio
import contextlib
import gc
import inspect
import itertools
import os
import pickle
import resource
import signal
import socket
import subprocess
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from nanogrpo.environment.imports import freeze_imports
from nanogrpo.errors import STOP_SIGNALS, UserError
from nanogrpo.redaction import redact

TICK_SECONDS = 0.05
HEARTBEAT_TICKS = 5
PROCESS = os.getpid()


class Channel:
    """One end of the socket between a worker and its owner. Each end can call async functions in the other."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, context: Any) -> None:
        """A function that the other end calls gets `context` as its first argument."""
        self.reader = reader
        self.writer = writer
        self.context = context
        self.keys = itertools.count()
        self.replies: dict[int, asyncio.Future[Any]] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        self.received = 0

    async def call(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        key = next(self.keys)
        self.replies[key] = asyncio.Future()
        try:
            self.send(key, function, args)
            return await self.replies[key]
        finally:
            del self.replies[key]

    def send(self, *message: Any) -> None:
        if not self.writer.is_closing():
            data = pickle.dumps(message)
            self.writer.write(len(data).to_bytes(8) + data)

    async def listen(self) -> None:
        """Returns when the other end has gone."""
        with contextlib.suppress(EOFError, OSError):
            while size := int.from_bytes(await self.reader.readexactly(8)):
                key, function, value = pickle.loads(await self.reader.readexactly(size))
                self.received += 1
                if function:
                    task = asyncio.create_task(self._answer(key, function, value))
                    self.tasks.add(task)
                    task.add_done_callback(self.tasks.discard)
                elif (reply := self.replies.get(key)) and not reply.done():
                    (reply.set_exception if isinstance(value, Exception) else reply.set_result)(value)

    async def _answer(self, key: int, function: Callable[..., Awaitable[Any]], args: Any) -> None:
        try:
            self.send(key, None, await function(self.context, *args))
        except (UserError, TimeoutError) as error:
            self.send(key, None, type(error)(redact(str(error))))
        except Exception:
            self.send(key, None, RuntimeError(redact(traceback.format_exc())))


class Result(NamedTuple):
    """Of a user's function. Some errors, such as SystemExit, must not reach asyncio as exceptions."""

    value: Any = None
    error: BaseException | None = None


def caught(function: Callable[[], Any]) -> Result:
    try:
        return Result(function())
    except BaseException as error:
        return Result(error=error)
    finally:
        _end_forked_child()


async def awaited(result: Result) -> Result:
    while inspect.isawaitable(result.value):
        try:
            result = Result(await result.value)
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            result = Result(error=error)
        _end_forked_child()
    return result


def _end_forked_child() -> None:
    """A child that the user's function forked, and that returned to us, would go on as a second worker."""
    if os.getpid() != PROCESS:
        os._exit(1)


class Runtime:
    """What a worker holds. Each function that its owner calls is given this."""

    owner: Channel

    def __init__(self) -> None:
        self.loaded: dict[Any, Any] = {}  # by the owner's `Pool.load`
        self.clock = 0.0  # seconds in which the loop has been running, and not blocked
        self.plain_calls: asyncio.Queue[tuple[Callable[[], Any], asyncio.Future[Result]]] = asyncio.Queue()

    async def on_main_thread(self, function: Callable[[], Any]) -> Result:
        result: asyncio.Future[Result] = asyncio.Future()
        self.plain_calls.put_nowait((function, result))
        return await awaited(await asyncio.shield(result))

    async def within(self, seconds: float, work: Awaitable[Any], is_excused: Callable[[], bool] = bool) -> Any:
        """Raises TimeoutError. Time in which other code blocks the loop does not count.

        If `is_excused()` when the time is up, the work gets as much again.
        """
        task = asyncio.ensure_future(work)
        deadline = self.clock + seconds
        try:
            while self.clock < deadline and not task.done():
                await asyncio.wait([task], timeout=max(deadline - self.clock, TICK_SECONDS))
                if self.clock >= deadline and is_excused():
                    deadline = self.clock + seconds
            if task.done():
                return task.result()
            raise TimeoutError
        finally:
            task.cancel()

    async def serve(self, link: socket.socket) -> None:
        """When the owner has gone, episodes get to close their environments. Then all that was started here ends."""
        try:
            self.owner = Channel(*await asyncio.open_connection(sock=link), self)
            listening = asyncio.create_task(self.owner.listen())
            for tick in itertools.count():
                if (await asyncio.wait([listening], timeout=TICK_SECONDS))[0]:
                    break
                self.clock += TICK_SECONDS
                if tick % HEARTBEAT_TICKS == 0:
                    self.owner.send(None, None, None)
            for task in self.owner.tasks:
                task.cancel()
            await asyncio.gather(listening, *self.owner.tasks, return_exceptions=True)
        finally:
            os.killpg(0, signal.SIGKILL)


async def run_setup(runtime: Runtime, setup: Callable[[Runtime], Any]) -> tuple[Any, ...]:
    """Its value, the sources of the Python files that are no library's, and those that are the user's own."""
    value, error = await runtime.on_main_thread(partial(setup, runtime))
    if error:
        raise error
    gc.freeze()  # or every full collection would search all that has been imported
    return value, *freeze_imports()


def work(descriptor: int, lifeline: int, grace_seconds: int) -> None:
    """A worker's whole life. The lifeline is a pipe that closes however the owner ends."""
    os.set_inheritable(descriptor, False)
    link = socket.socket(fileno=descriptor)
    os.register_at_fork(after_in_child=link.close)  # a child must neither answer, nor hide this process's death
    # Another process does the killing, since this one may be stuck in C code.
    watch = f"trap '' INT TERM HUP; read _; sleep {grace_seconds}; kill -9 0"
    subprocess.Popen(watch, shell=True, stdin=lifeline, env={"PATH": os.defpath})
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would be handed down to the programs that this one runs
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    with contextlib.suppress(ValueError, OSError):  # each episode may hold sockets
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    runtime = Runtime()
    loop = asyncio.new_event_loop()
    serving = loop.create_task(runtime.serve(link))
    while not serving.done():
        function, result = loop.run_until_complete(runtime.plain_calls.get())
        result.set_result(caught(function))
