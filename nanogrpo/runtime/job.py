"""A rank's start and end, which train.py and rollout.py share: plan, coordinator, queues, groups, engine, errors."""

import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.checkpoint import CheckpointException
from transformers import PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.engine import VllmEngine
from nanogrpo.errors import STOP_SIGNALS, UserError, exit_with_parent, fail, leave
from nanogrpo.layout import Plan, Ranks, build_ranks, share
from nanogrpo.output.outdir import stored_metrics, stored_record
from nanogrpo.output.terminal import say
from nanogrpo.planning.advice import with_measurements
from nanogrpo.planning.explain import explain, summarize
from nanogrpo.planning.hardware import Hardware, find_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import COMMITS, read_architecture, weight_files
from nanogrpo.queues import Address, Done, Exit, Link, Signalled
from nanogrpo.runtime import compilers
from nanogrpo.runtime.device import out_of_memory
from nanogrpo.runtime.engine_transformers import TransformersEngine
from nanogrpo.runtime.remote import RemoteSample
from nanogrpo.runtime.world import decline_to_join, join_world
from nanogrpo.sampler import Engine

COORDINATOR = "nanogrpo coordinator"  # its process's name
ENGINES: dict[str, Callable[..., Engine]] = {"vllm": VllmEngine, "transformers": TransformersEngine}
LEAST_JOIN_SECONDS = 120  # ranks differ in how long they take to import torch


@dataclass(frozen=True)
class Job:
    plan: Plan
    architecture: PreTrainedConfig
    ranks: Ranks
    link: Link
    engine: Engine | None  # None in a replay
    eos_ids: list[int]
    out: Path
    first_step: int  # the weights' version at the start: 0, or that of the checkpoint to resume from

    def begin(self) -> None:
        """Wait until every rank is ready. From here on, SIGTERM and Ctrl-C ask for an orderly stop."""
        dist.all_reduce(torch.zeros(1))  # through the host: NCCL would time out behind a slow start
        for number in STOP_SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # under nohup
            signal.signal(number, self._ask_to_stop)

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        self.link.raise_if_failed()  # then there is no coordinator to ask
        self.link.send(Signalled(number))

    def tell(self, message: Any) -> None:
        """To the coordinator, from rank 0 on behalf of all trainers."""
        if self.ranks.rank == 0:
            self.link.send(message)

    def keep_going(self) -> bool:
        """Trainers ask between micro-batches, and all get the same answer."""
        self.link.enter("training")
        stopping = torch.tensor(int(self.link.stopping))
        dist.all_reduce(stopping, group=self.ranks.trainers_host)
        return not stopping


class Connection(NamedTuple):
    plan: Plan
    architecture: PreTrainedConfig
    device: torch.device
    link: Link


@contextmanager
def running(config: Config, training: bool) -> Iterator[Job]:
    """Start this rank, and end its process when the block ends, for whatever reason."""
    gc.freeze()  # searching the libraries' objects for garbage would take a fifth of start-up, and pause steps
    gc.enable()
    connection = None
    try:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save yet
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _die_with(os.getppid())
        connection = connect(config, training, owns_process=True)
        if not connection:
            leave(0)
        job = start(config, connection)
        if isinstance(job, Exit):
            _leave(job)
        yield job
        _leave(finish(connection.link))
    except (Exception, CheckpointException) as error:
        _report(error, connection.link if connection else None)


def connect(config: Config, training: bool, owns_process: bool) -> Connection | None:
    """Plan the job, and join its other processes. With --plan there is none, and nothing more to do."""
    is_first = os.environ.get("RANK", "0") == "0"
    COMMITS.clear()
    stored = stored_record(config)
    if commit := stored.get("model_commit"):
        COMMITS[config.model] = commit
    architecture = read_architecture(config)
    hardware = find_hardware(config)
    drawn_first = stored.get("pilot_samples") or stored.get("group_size")
    measured = with_measurements(config, stored_metrics(config), drawn_first) if drawn_first else config
    plan = make_plan(measured, architecture, hardware, training)
    if is_first:
        describe = explain if config.plan else summarize
        say(describe(measured, architecture, hardware, plan))
    if config.plan:
        return None
    if hardware.is_gpu:
        compilers.set_up_caches()
    if hardware.is_gpu and plan.engine == "vllm":
        compilers.check_compiler()
    address = start_coordinator(config, plan, architecture, hardware) if is_first else None
    device = join_world(patience=max(config.stall_timeout, LEAST_JOIN_SECONDS))
    plan, address, commits = share((plan, address, dict(COMMITS)))
    COMMITS.update(commits)
    return Connection(plan, architecture, device, Link(address, dist.get_rank(), config.stall_timeout, owns_process))


def start(config: Config, connection: Connection) -> Job | Exit:
    """Build the process groups and the engine, unless the coordinator finds that the run is over."""
    plan, architecture, device, link = connection
    RemoteSample.fetch = link.fetch
    ranks = build_ranks(plan, device)
    orders = link.receive_one()  # the data, the rewards and the folder are in order
    if isinstance(orders, Exit):
        return orders
    link.enter("starting")
    if ranks.trains and config.save_every and not _appears(Path(orders.out, "config.json")):
        raise UserError(f"rank {ranks.rank} cannot see {orders.out}. Put --out on a disk that all trainers share.")
    weight_files(config.model)  # other machines may have to download them
    dist.all_reduce(torch.zeros(1))  # wait for those here: vLLM's groups have a short time-out
    link.enter("starting")
    engine = ENGINES[plan.engine](config, plan, architecture, ranks, orders.eos_ids) if plan.engine else None
    if engine and ranks.trains:
        engine.sleep()
    return Job(
        plan=plan,
        architecture=architecture,
        ranks=ranks,
        link=link,
        engine=engine,
        eos_ids=orders.eos_ids,
        out=Path(orders.out),
        first_step=orders.step,
    )


def finish(link: Link) -> Exit:
    """Wait until all ranks are done and the logs are written."""
    link.enter("waiting")
    link.send(Done())
    return link.receive_one()


def start_coordinator(config: Config, plan: Plan, architecture: PreTrainedConfig, hardware: Hardware) -> Address:
    """Forked, it need not import torch again. That is safe only before a process group and its threads exist."""
    context: Any = torch.multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    host = os.environ["MASTER_ADDR"] if hardware.gpus > int(os.environ.get("LOCAL_WORLD_SIZE", hardware.gpus)) else None
    reader, writer = context.Pipe(duplex=False)
    arguments = os.getpid(), config, plan, architecture, hardware, host, writer
    context.Process(target=_coordinate, args=arguments, name=COORDINATOR).start()
    writer.close()
    return reader.recv()


def _coordinate(parent: int, *args: Any) -> None:
    _die_with(parent)
    from nanogrpo.runtime import coordinator

    coordinator.main(*args)


def _die_with(parent: int) -> None:
    # On Linux this reaches even a stopped process.
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]
    exit_with_parent(parent)


def _appears(path: Path) -> bool:
    """A network disk may take a while to show what another machine wrote."""
    deadline = time.monotonic() + 90
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(1)
    return path.exists()


def _leave(message: Exit) -> NoReturn:
    for child in torch.multiprocessing.active_children():
        child.join(10)
    leave(message.status)


def _report(error: BaseException, link: Link | None) -> NoReturn:
    rank = os.environ.get("RANK", "0")
    phase = link.current_phase if link else "starting"
    message = str(error)
    details = ""
    if memory := out_of_memory(error, phase):
        message = f"rank {rank} {memory}"
    elif not isinstance(error, UserError):
        message = f"rank {rank} failed while {phase}: {error!r}"
        details = traceback.format_exc()
        if isinstance(error, dist.DistError | ConnectionError) or "by peer" in message or "gloo" in message:
            time.sleep(3)  # this is how a peer's death looks from here; let the real cause be told first
    if link:
        link.fail(message, details)
    decline_to_join(message)
    fail(message, details)
