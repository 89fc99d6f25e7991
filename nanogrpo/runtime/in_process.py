"""A job of one rank inside its caller's process, as in a sweep or a notebook. It cleans up instead of exiting."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.distributed as dist

from nanogrpo.config import Config
from nanogrpo.errors import STOP_SIGNALS, UserError
from nanogrpo.queues import Failed
from nanogrpo.runtime.job import COORDINATOR, Job, connect, finish, start


def run_and_return(config: Config, work: Callable[[Job], None], training: bool) -> None:
    """A mistake of the user's raises UserError, and a fault in this process raises whatever it is."""
    if dist.is_initialized():
        raise UserError("a job starts torch.distributed itself. Call destroy_process_group() first.")
    with ExitStack() as cleanup:
        cleanup.enter_context(patch.dict(os.environ))
        for number in STOP_SIGNALS:
            cleanup.callback(signal.signal, number, signal.getsignal(number))
        cleanup.callback(_release_device)
        cleanup.callback(_end_coordinator, grace_seconds=0)  # if connecting fails
        connection = connect(config, training, owns_process=False)
        if not connection:
            return
        cleanup.callback(connection.link.close)
        cleanup.callback(_end_coordinator, grace_seconds=10)
        try:
            outcome = start(config, connection)
            if isinstance(outcome, Job):
                cleanup.callback(getattr(outcome.engine, "close", lambda: None))
                work(outcome)
                outcome = finish(connection.link)
        except BaseException as error:
            connection.link.send(Failed(repr(error)))
            raise
    if outcome.status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.status:
        sys.exit(outcome.status)


def _end_coordinator(grace_seconds: float) -> None:
    for child in multiprocessing.active_children():
        if child.name == COORDINATOR:
            child.join(grace_seconds)
            child.kill()
            child.join()


def _release_device() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
    torch.cuda.empty_cache()
