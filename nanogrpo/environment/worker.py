"""The life of a process that runs users' code. pool.py has the owner's end of it.

It imports a program, such as the rewards or the tools, and then applies to it each function that its owner sends.
Plain functions run one at a time, on its main thread. Calls of `async` ones go on together between them.
"""

import asyncio
import contextlib
import fcntl
import importlib
import importlib.util
import inspect
import os
import pickle
import queue
import re
import signal
import stat
import sys
import threading
import time
import traceback
import zlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from nanogrpo.environment import frozen_source
from nanogrpo.errors import STOP_SIGNALS, UserError, is_library
from nanogrpo.redaction import hide_environment, redact

LINK_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


class Imported(NamedTuple):
    """A fresh worker's first message."""

    sources: dict[str, bytes]  # the Python files that are no library's, by path
    users_files: list[Path]  # those of them that the program imported, but for nanogrpo's own
    can_fork: bool  # forks that shared a connection or a pipe would read each other's answers


class Fork(NamedTuple):
    """Asks for a copy of the worker. The copy's link and lifeline follow."""

    replaces: int | None  # a killed one; it is reaped only now, so that no stranger has its id while the owner uses it


class UserCall(ABC):
    """One of the user's functions at work. It begins when it is made."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.begin()

    @abstractmethod
    def invoke(self) -> Any: ...

    @abstractmethod
    def fail(self, error: BaseException) -> None: ...

    @abstractmethod
    def outcome(self) -> Any:
        """For the owner, which cannot import the user's classes."""

    def begin(self) -> None:
        try:
            self.value = self.invoke()
        except BaseException as error:
            self.raised(error)
        self.end_forked_child()

    async def finish(self) -> None:
        while inspect.isawaitable(self.value):
            try:
                self.value = await self.value
            except BaseException as error:
                if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                    raise  # its time is up
                self.raised(error)
            self.end_forked_child()

    def raised(self, error: BaseException) -> None:
        self.end_forked_child()
        self.value = None
        self.fail(error)

    def end_forked_child(self) -> None:
        """A child that the function forked, and that came back here, would go on as a second worker."""
        if os.getpid() != self.process:
            os._exit(1)


def outcomes(calls: Sequence[UserCall]) -> list[Any] | Awaitable[list[Any]]:
    async def when_finished() -> list[Any]:
        await asyncio.gather(*(call.finish() for call in calls))
        return [call.outcome() for call in calls]

    if any(inspect.isawaitable(call.value) for call in calls):
        return when_finished()
    return [call.outcome() for call in calls]


def work(descriptor: int, lifeline: int) -> None:
    """A worker's whole life."""
    link = _join_owner(descriptor, lifeline)
    with contextlib.suppress(*LINK_ERRORS):
        load = link.recv()
        ours = set(_open_descriptors())
        try:
            program = load()
        except UserError as error:
            return link.send(UserError(redact(str(error))))
        can_fork = not any(stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) for mode in _open_descriptors(ours).values())
        link.send(Imported(*_freeze_imports(), can_fork))
        while isinstance(message := link.recv(), Fork):
            link = _fork(link, message, ours)
        _serve(link, program, message)


def _join_owner(descriptor: int, lifeline: int) -> Connection:
    """The lifeline is a pipe that closes however the owner ends. That kills this process and all that it started."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if sys.platform == "linux":  # the kernel itself sends the signal, so it reaches a process that is stuck in C code
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would be handed down to the programs that this one runs
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    link = Connection(descriptor)
    os.register_at_fork(after_in_child=link.close)  # a child must neither answer, nor hide this process's death
    return link


def _open_descriptors(but: Collection[int] = ()) -> dict[int, int]:
    """Each with its file's mode."""
    modes = {}
    for number in set(map(int, os.listdir("/dev/fd"))).difference(but):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            modes[number] = os.fstat(number).st_mode
    return modes


def _freeze_imports() -> tuple[dict[str, bytes], list[Path]]:
    """The files beside the user's own count too, since a function may import one only when it is called."""
    names = {vars(module).get("__file__") for module in list(sys.modules.values()) if inspect.ismodule(module)}
    files = sorted(Path(name) for name in names if name and name.endswith(".py") and not is_library(name))
    files = [file for file in files if file.is_file()]
    users_files = [file for file in files if not file.is_relative_to(Path(__file__).parents[1])]
    beside = (file for folder in {file.parent for file in users_files} for file in folder.glob("*.py"))
    sources = {}
    for file in {*files, *beside}:
        with contextlib.suppress(OSError):
            sources[str(file)] = SourceFileLoader("", "").get_data(str(file))
    frozen_source.freeze(sources)
    return sources, users_files


def _fork(link: Connection, message: Fork, ours: set[int]) -> Connection:
    """Returns in both processes, each with its own link."""
    descriptor, lifeline = recv_handle(link), recv_handle(link)
    os.set_blocking(link.fileno(), True)  # recv_handle applies any socket.setdefaulttimeout of the user's to it
    if message.replaces:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(message.replaces, 0)
    if os.fork():
        os.close(descriptor)
        os.close(lifeline)
        return link
    os.setsid()
    link = _join_owner(descriptor, lifeline)
    np.random.seed()  # or all workers would draw the same numbers
    for number, mode in _open_descriptors(ours).items():
        if stat.S_ISREG(mode):
            _own_position(number)
    link.send(os.getpid())
    return link


def _own_position(descriptor: int) -> None:
    """Forks share their position in a file. That suits a log, but a reader would get the lines that another sought."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    if not flags & os.O_WRONLY:
        anew = os.open(f"/dev/fd/{descriptor}", flags)
        os.lseek(anew, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(anew, descriptor, inheritable=False)
        os.close(anew)


def _serve(link: Connection, program: Any, message: Any) -> None:
    loop = asyncio.new_event_loop()
    clocks: dict[asyncio.Task[Any] | None, asyncio.Timeout] = {}
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send_replies() -> None:  # from a thread, or both ends could be stuck in sending
        with contextlib.suppress(*LINK_ERRORS):
            while True:
                link.send(replies.get())

    async def reply_in_time(id: int, reply: Awaitable[Any], seconds: float | None) -> None:
        try:
            async with asyncio.timeout(seconds) as clocks[asyncio.current_task()]:
                replies.put((id, await reply))
        except TimeoutError:
            replies.put((id, TimeoutError()))
        del clocks[asyncio.current_task()]

    def allow(seconds: float) -> None:
        """For time in which a plain function kept the waiting calls from going on."""
        for clock in clocks.values():
            if not clock.expired() and (deadline := clock.when()):
                clock.reschedule(deadline + seconds)

    threading.Thread(target=send_replies, daemon=True).start()
    while True:
        paused_at = time.monotonic()
        id, function, seconds = message or link.recv()
        message = None
        reply = function(program)
        if clocks:  # this runs before any time-out that fell due meanwhile
            loop.call_soon(allow, time.monotonic() - paused_at)
        if is_pending := inspect.isawaitable(reply):
            loop.create_task(reply_in_time(id, reply, seconds))
        else:
            replies.put((id, reply))
        if clocks or is_pending:
            loop.run_until_complete(_readable(link))


async def _readable(link: Connection) -> None:
    loop = asyncio.get_running_loop()
    arrived = asyncio.Event()
    loop.add_reader(link, arrived.set)
    await arrived.wait()
    loop.remove_reader(link)


# Finding the function that file.py:name or package.module:name means.


def find_function(place: str, name: str) -> Callable[..., Any]:
    if not name.isidentifier():
        raise UserError(f"{place}:{name} names no function. Write file.py:function, and a comma before each option.")
    is_module = all(part.isidentifier() for part in place.split(".")) and not place.endswith(".py")
    try:
        module = _import_module(place) if is_module else _import_file(Path(os.path.abspath(os.path.expanduser(place))))
        function = getattr(module, name, None)  # a lazy module imports more here
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {place}: {explain(error)}") from error
    if not callable(function):
        has = [key for key, value in vars(module).items() if inspect.isfunction(value) and key[0] != "_"]
        raise UserError(
            f"{place} has no function {name!r} (it has: {', '.join(has) or 'none'}). Name one after the colon."
        )
    return function


def _import_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    return importlib.import_module(name)


@cache
def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that a process which it spawns can import it too."""
    try:
        source = SourceFileLoader("", "").get_data(str(path))
    except OSError as error:
        raise UserError(f"there is no Python file {path}. Give it as file.py:function.") from error
    top = path  # the file, or the outermost package that its relative imports need
    if dots := re.findall(rb"^[ \t]*from[ \t]+(\.+)[\w.]*[ \t]+import\b", source, re.MULTILINE):
        top = path.parents[min(max(map(len, dots)), len(path.parents)) - 1]
        while (top.parent / "__init__.py").exists() and top != top.parent:
            top = top.parent
    sys.path += [str(path.parent), str(top.parent)]  # the first, for the modules beside it
    inside = [] if top == path else [part for part in path.with_suffix("").relative_to(top).parts if part != "__init__"]
    return importlib.import_module(".".join([_importable_name(top), *inside]))


def _importable_name(top: Path) -> str:
    name = top.name.removesuffix(".py")
    found = None if "." in name or name == "__main__" else importlib.util.find_spec(name)
    if found and str(top) in [found.origin, *(found.submodule_search_locations or [])]:
        return name
    name = f"users_file_{zlib.crc32(os.fsencode(top))}"  # the same in every worker, so that a pickle can name it
    file = top / "__init__.py" if top.is_dir() else top
    spec: Any = ModuleSpec(name, None, is_package=True)
    if top.is_dir() and not file.exists():
        spec.submodule_search_locations = [str(top)]
    else:
        spec = importlib.util.spec_from_file_location(name, file, loader=SourceFileLoader(name, str(file)))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return name


def explain(error: BaseException) -> str:
    """On one line, with the place where it was raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(os.path.dirname(__file__))]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(outgoing(error).split())[:300]}{place}"


def outgoing(value: object) -> str:
    """The text of anything that users' code has made, without keys."""
    hide_environment()  # anew, since that code may have added to it
    return redact(str(value))
