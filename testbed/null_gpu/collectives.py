"""Checks the logs of the stub NCCL.

The ranks of a communicator must issue the same collectives, and each send must meet a receive of its size.
No two ranks may order the calls that they share in different ways, whichever communicators those are on.
"""

from collections import defaultdict
from itertools import combinations, zip_longest
from pathlib import Path
from typing import NamedTuple


class Call(NamedTuple):
    comm: str
    size: int
    rank: int  # within the communicator
    operation: str
    count: int
    dtype: int
    detail: int  # the reduction, the root or the peer

    @property
    def is_transfer(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def shared(self) -> tuple:
        """What all of a collective's ranks must agree on."""
        return self.comm, self.operation, self.count, self.dtype, self.detail


def read(folder: Path) -> dict[int, list[Call]]:
    logs = {}
    for path in folder.glob("nccl-*.log"):
        lines = map(str.split, path.read_text().splitlines())
        calls = [Call(comm, int(size), int(rank), name, *map(int, rest)) for comm, size, rank, name, *rest in lines]
        logs[int(path.stem.removeprefix("nccl-"))] = calls
    return dict(sorted(logs.items()))


def members_of(logs: dict[int, list[Call]]) -> dict[str, dict[int, int]]:
    """For each communicator, its own ranks as ranks of the world."""
    members = defaultdict(dict)
    for rank, calls in logs.items():
        for call in calls:
            members[call.comm][call.rank] = rank
    return members


def first_difference(ours: list, theirs: list) -> str | None:
    pairs = enumerate(zip_longest(ours, theirs))
    return next((f"call {index} is {one} against {other}" for index, (one, other) in pairs if one != other), None)


def faults(logs: dict[int, list[Call]]) -> list[str]:
    members = members_of(logs)
    sizes = {call.comm: call.size for calls in logs.values() for call in calls}
    found = [f"not all ranks joined {comm}" for comm, size in sizes.items() if len(members[comm]) != size]

    def collectives(rank: int, comms: set[str]) -> list[tuple]:
        return [call.shared for call in logs[rank] if call.comm in comms and not call.is_transfer]

    def transfers(rank: int, operation: str, peer: int, comm: str) -> list[tuple]:
        calls = (call for call in logs[rank] if (call.comm, call.operation) == (comm, operation))
        return [(call.count, call.dtype) for call in calls if members[comm].get(call.detail) == peer]

    def order(rank: int, peer: int, comms: set[str]) -> list[str]:
        calls = (call for call in logs[rank] if call.comm in comms)
        return [call.comm for call in calls if not call.is_transfer or members[call.comm].get(call.detail) == peer]

    for one, other in combinations(logs, 2):
        comms = {comm for comm, ranks in members.items() if {one, other} <= set(ranks.values())}
        compared = {}
        for comm in sorted(comms):
            compared[f"collectives on {comm}"] = collectives(one, {comm}), collectives(other, {comm})
            for sender, receiver in (one, other), (other, one):
                sent = transfers(sender, "send", receiver, comm)
                compared[f"sends of rank {sender} on {comm}"] = sent, transfers(receiver, "recv", sender, comm)
        compared["the order of communicators"] = order(one, other, comms), order(other, one, comms)
        for what, sides in compared.items():
            if difference := first_difference(*sides):
                found.append(f"ranks {one} and {other} differ in {what}: {difference}")
    return found
