"""Runs an episode's calls beside those of other episodes: async ones on the loop, and plain ones in threads."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import psutil

from nanogrpo.environment.worker import Result, Runtime, awaited, caught

CHILDREN: contextvars.ContextVar[list[subprocess.Popen[Any]]] = contextvars.ContextVar("children")  # of one call
STUCK_SECONDS = 1  # for a thread to end after it has been interrupted


class Caller:
    """Its plain functions run in one thread, since many libraries' objects must stay in the thread that made them."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.thread = ThreadPoolExecutor(1)

    async def call(self, function: Callable[[], Any], seconds: float, is_excused: Callable[[], bool] = bool) -> Result:
        """A call that is late or cancelled is interrupted, and the programs that it started are killed."""
        children: list[subprocess.Popen[Any]] = []
        thread_ids: list[int] = []
        in_thread: Future[Result] | None = None

        def plain() -> Result:
            thread_ids.append(threading.get_ident())
            return caught(function)

        async def run() -> Result:
            nonlocal in_thread
            CHILDREN.set(children)
            if inspect.iscoroutinefunction(function):
                return await awaited(caught(function))
            in_thread = self.thread.submit(contextvars.copy_context().run, plain)
            return await awaited(await asyncio.wrap_future(in_thread))

        try:
            result = await self.runtime.within(seconds, run(), is_excused)
            if isinstance(result.error, Blocked):
                raise TimeoutError
            return result
        except (TimeoutError, asyncio.CancelledError) as error:
            for child in children:
                _kill(child)
            if in_thread and in_thread.running() and thread_ids:
                self._abandon(in_thread, thread_ids[0])
            if isinstance(error, asyncio.CancelledError):
                raise
            return Result(error=TimeoutError(f"the call took longer than {seconds:g} seconds."))

    def _abandon(self, call: Future[Result], thread_id: int) -> None:
        """The exception reaches Python code at once, but a system call only when that returns."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(Blocked))
        self.thread = ThreadPoolExecutor(1)
        asyncio.get_running_loop().call_later(STUCK_SECONDS, self._retire_if_stuck, call)

    def _retire_if_stuck(self, call: Future[Result]) -> None:
        if not call.done():
            self.runtime.owner.send(None, retire, ())


class Blocked(BaseException):
    """Raised inside a user's function whose time is up."""


async def retire(worker: Any) -> None:
    """In the owner: a worker with a stuck thread gets no new episodes, and is killed once the rest have ended."""
    worker.is_retired = True


def _kill(child: subprocess.Popen[Any]) -> None:
    if child.returncode is None:
        with contextlib.suppress(psutil.Error):
            for process in [*psutil.Process(child.pid).children(recursive=True), psutil.Process(child.pid)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def track_children() -> None:
    """From now on, each call knows the programs that it has started."""
    start = subprocess.Popen.__init__

    def start_and_note(child: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        start(child, *args, **kwargs)
        CHILDREN.get([]).append(child)

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]


@cache
def interrupt_blocking(seconds: float) -> None:
    """From now on, an async function that blocks the loop for that long is interrupted, so that the others go on."""
    loop = asyncio.get_running_loop()

    def interrupt(*_: Any) -> None:
        if asyncio.current_task(loop):
            raise Blocked

    def put_off() -> None:
        signal.setitimer(signal.ITIMER_REAL, seconds + 0.1)
        loop.call_later(0.1, put_off)

    signal.signal(signal.SIGALRM, interrupt)
    put_off()
