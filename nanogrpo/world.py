"""Joining the other ranks, also after torchrun has restarted them."""

import contextlib
import os
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from nanogrpo.errors import UserError


def join_world(patience: float = 1800) -> torch.device:
    """Start torch.distributed and return this rank's device. Without torchrun it is a world of one.

    `patience` is the seconds to wait for the other ranks.
    """
    device = torch.device("cpu")
    backend = "gloo"
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    if torch.cuda.is_available():
        if local_rank >= (count := torch.cuda.device_count()):
            raise UserError(f"this machine shows {count} GPUs. Start at most that many with --nproc_per_node.")
        device = torch.device("cuda", local_rank)
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
    else:  # gloo's thread would pre-empt a lock's holder, then spin on that lock, where ranks fill the cores
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") and os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one machine: listen on loopback alone
    if "RANK" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_name_attempt(store, rank, world_size, patience), store)
    else:
        store = dist.HashStore()
        rank = 0
        world_size = 1
        os.environ["RANK"] = "0"  # vLLM reads it
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(hours=2))
    return device


def _name_attempt(store: dist.Store, rank: int, world_size: int, patience: float) -> str:
    """A name that all living ranks agree on, and that no earlier attempt had.

    torchrun's store outlives a restart, and would hand out the addresses of ranks that died. Its count of restarts is
    no help, since each machine keeps its own.
    """
    mine = uuid.uuid4().hex
    advice = "See the other machines' output. If they are just slow, raise --stall-timeout."
    if rank:
        store.set(f"asks/{rank}", mine)
        try:
            store.wait([f"answer/{mine}"], timedelta(seconds=patience))
        except dist.DistStoreError as error:
            raise UserError(f"rank 0 did not join within {patience:g} s. {advice}") from error
        name = store.get(f"answer/{mine}").decode()
        store.set(f"heard/{name}/{rank}", "")
        return name
    deadline = time.monotonic() + patience
    while missing := [other for other in range(1, world_size) if not store.check([f"heard/{mine}/{other}"])]:
        if store.check(["will not join"]):
            cause = store.get("will not join").decode()
            store.delete_key("will not join")
            raise UserError(cause)
        if time.monotonic() > deadline:
            raise UserError(f"rank {', '.join(map(str, missing))} did not join within {patience:g} s. {advice}")
        for key in (f"asks/{other}" for other in missing):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", mine)
        time.sleep(0.02)
    return mine


def decline_to_join(cause: str) -> None:
    """torchrun ends only this machine's ranks, so tell rank 0 on another that it would wait in vain."""
    if os.environ.get("GROUP_RANK", "0") != "0" and not dist.is_initialized():
        with contextlib.suppress(dist.DistError):
            store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=5)))
            store.set("will not join", f"on the machine of rank {rank}: {cause}")
