"""A rank's life cycle, which train.py and rollout.py share: plan, start the coordinator, join the world, work, end."""

import gc
import os
import signal
import sys
import textwrap
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import PreTrainedConfig

from nanogrpo.checkpoint import checkpoint_folder, checkpoint_steps
from nanogrpo.config import Config
from nanogrpo.errors import STOP_SIGNALS, UserError, die_with, fail, leave
from nanogrpo.layout import Plan, Ranks, build_ranks, share
from nanogrpo.output.history import source_digests
from nanogrpo.output.outdir import default_out, stored_metrics, stored_record
from nanogrpo.output.terminal import say
from nanogrpo.planning.explain import explain, summarize
from nanogrpo.planning.hardware import Hardware, find_hardware
from nanogrpo.planning.planner import make_plan, plan_again
from nanogrpo.planning.timing import with_measurements
from nanogrpo.policy.pretrained import COMMITS, STAND_INS, read_architecture, weight_files
from nanogrpo.policy.teacher import read_teacher
from nanogrpo.queues import Address, Done, Exit, Failed, Note, QueueClient, Signalled, Training
from nanogrpo.recipes import TINY_MODEL
from nanogrpo.redaction import hide_options
from nanogrpo.runtime import compilers
from nanogrpo.runtime.device import out_of_memory
from nanogrpo.tiny import ensure_search_model
from nanogrpo.world import decline_to_join, join_world

COORDINATOR = "nanogrpo coordinator"  # its process's name
LEAST_JOIN_SECONDS = 120  # ranks differ in how long they take to import torch
DEBUG_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Job:
    config: Config
    plan: Plan
    architecture: PreTrainedConfig
    ranks: Ranks
    link: QueueClient
    eos_ids: list[int]
    out: Path
    first_step: int  # the weights' version at the start: 0, or that of the checkpoint to resume from
    cleanup: ExitStack  # for a process that goes on after the job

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

    def send(self, message: Any) -> None:
        """To the coordinator, from rank 0 on behalf of all trainers."""
        if self.ranks.rank == 0:
            self.link.send(message)

    def say(self, text: str) -> None:
        """All trainers call it. It is printed once, and again for each rank whose text differs."""
        self.send(Note(text))
        if text != share(text, self.ranks.trainers_host):
            self.link.send(Note(textwrap.indent(text, f"rank {self.ranks.rank}: ")))

    def keep_going(self, done: int, total: int) -> bool:
        """Trainers ask between micro-batches, and all get the same answer. After a signal it is no."""
        self.send(Training(done, total))
        self.link.enter("training")
        stopping = torch.tensor(int(self.link.stopping))
        dist.all_reduce(stopping, group=self.ranks.trainers_host)
        return not stopping


def run_job(config: Config, work: Callable[[Job], None], training: bool, owns_process: bool) -> None:
    """A job that owns its process ends it. Any other cleans up, and returns or raises."""
    owns_process |= int(os.environ.get("WORLD_SIZE", 1)) > 1  # only an exit gets a rank out of a broken collective
    if (config.gpus or config.gpu) and not config.plan:
        raise UserError("--gpus and --gpu describe another machine, so they need --plan.")
    if dist.is_initialized():
        raise UserError("a job starts torch.distributed itself. Call destroy_process_group() first.")
    if config.debug:
        timeout = DEBUG_TIMEOUT_SECONDS
        config = replace(config, reward_workers=1, reward_timeout=timeout, stall_timeout=timeout)
    hide_options(config.flags)
    source_digests()  # of the code that has just been imported

    link = None
    outcome = Exit(0)
    with ExitStack() as cleanup:
        _prepare_process(cleanup, owns_process)
        try:
            plan, architecture, hardware = _plan(config, training)
            if not config.plan:
                plan, device, link = _connect(config, plan, architecture, hardware, owns_process)
                cleanup.callback(link.close)
                cleanup.callback(_end_coordinator, grace_seconds=10)
                outcome = _work(work, config, plan, architecture, build_ranks(plan, device), link, cleanup)
        except BaseException as error:
            if owns_process:
                _report(error, link)
            if link:
                link.send(Failed(repr(error)))
            raise
        if owns_process:
            _end_coordinator(grace_seconds=10)
            leave(outcome.status)
    if outcome.status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if outcome.status:
        sys.exit(outcome.status)


def _prepare_process(cleanup: ExitStack, owns_process: bool) -> None:
    cleanup.enter_context(patch.dict(os.environ))
    for number in STOP_SIGNALS:
        cleanup.callback(signal.signal, number, signal.getsignal(number))
    cleanup.callback(_release_device)
    cleanup.callback(_end_coordinator, grace_seconds=0)  # if connecting fails
    if owns_process:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # there is nothing to save yet
    if owns_process and "TORCHELASTIC_RUN_ID" in os.environ:
        die_with(os.getppid())


def _plan(config: Config, training: bool) -> tuple[Plan, PreTrainedConfig, Hardware]:
    if config.model == TINY_MODEL:
        ensure_search_model(Path(TINY_MODEL))
    stored = stored_record(config)
    _pin_model(config, stored)
    architecture = read_architecture(config)
    hardware = find_hardware(config)
    measured = with_measurements(config, stored_metrics(config)) if stored else config
    plan = make_plan(measured, architecture, hardware, training)
    if os.environ.get("RANK", "0") == "0":
        describe = explain if config.plan else summarize
        say(describe(measured, architecture, hardware, plan))
    return plan, architecture, hardware


def plan_for_kernels(
    config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks, plain: tuple[str, ...]
) -> Plan:
    """The plan assumed fast kernels. Each trainer names those that fell back, and all get the same plan."""
    by_rank = [plain] * plan.trainers
    dist.all_gather_object(by_rank, plain, group=ranks.trainers_host)
    if not any(by_rank):
        return plan
    plan = replace(plan, plain_kernels=tuple(sorted(set().union(*by_rank))))
    return share(plan_again(config, architecture, find_hardware(config), plan), ranks.trainers_host)


def _pin_model(config: Config, stored: dict[str, Any]) -> None:
    """A resume reads the same hub commit. If a local model has gone, a checkpoint has all that is needed of it."""
    COMMITS.clear()
    STAND_INS.clear()
    read_teacher.cache_clear()
    if commit := stored.get("model_commit"):
        COMMITS[config.model] = commit
    elif stored and not os.path.exists(config.model) and not (config.lora_rank or config.kl_coef):
        out = Path(config.out or default_out(config))
        if steps := checkpoint_steps(out):
            STAND_INS[config.model] = checkpoint_folder(out, steps[-1])


def _connect(
    config: Config, plan: Plan, architecture: PreTrainedConfig, hardware: Hardware, owns_process: bool
) -> tuple[Plan, torch.device, QueueClient]:
    """Join the job's other processes. Rank 0's plan holds for all."""
    if hardware.is_gpu:
        compilers.set_up_caches()
    if hardware.is_gpu and plan.engine == "vllm":
        compilers.check_compiler()
    is_first = os.environ.get("RANK", "0") == "0"
    address = start_coordinator(config, plan, architecture, hardware) if is_first else None
    device = join_world(patience=max(config.stall_timeout, LEAST_JOIN_SECONDS))
    plan, address, commits = share((plan, address, dict(COMMITS)))
    COMMITS.update(commits)
    return plan, device, QueueClient(address, dist.get_rank(), config.stall_timeout, owns_process)


def _work(
    work: Callable[[Job], None],
    config: Config,
    plan: Plan,
    architecture: PreTrainedConfig,
    ranks: Ranks,
    link: QueueClient,
    cleanup: ExitStack,
) -> Exit:
    orders = link.receive_one()  # the data, the rewards and the folder are in order
    if isinstance(orders, Exit):
        return orders
    if ranks.trains and config.save_every and not _appears(Path(orders.out, "config.json")):
        raise UserError(f"rank {ranks.rank} cannot see {orders.out}. Put --out on a disk that all trainers share.")
    weight_files(config.model)  # other machines may have to download them
    if config.teacher and ranks.trains:
        weight_files(config.teacher)
    dist.all_reduce(torch.zeros(1))  # wait for those here: vLLM's groups have a short time-out
    link.enter("starting")
    work(Job(config, plan, architecture, ranks, link, orders.eos_ids, Path(orders.out), orders.step, cleanup))
    link.enter("waiting")
    link.send(Done())
    return link.receive_one()  # once all ranks are done and the logs are written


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
    die_with(parent)
    from nanogrpo.runtime import startup  # only this process pays for its imports

    startup.main(*args)


def _appears(path: Path) -> bool:
    """A network disk may take a while to show what another machine wrote."""
    deadline = time.monotonic() + 90
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(1)
    return path.exists()


def _report(error: BaseException, link: QueueClient | None) -> NoReturn:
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


def _end_coordinator(grace_seconds: float) -> None:
    for child in torch.multiprocessing.active_children():
        if child.name == COORDINATOR:
            child.join(grace_seconds)
            child.kill()
            child.join()


def _release_device() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
    torch.cuda.empty_cache()
