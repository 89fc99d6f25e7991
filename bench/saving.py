"""How long the training thread stands still while another thread writes a checkpoint of 1 GiB.

python -m bench.saving
"""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from nanogrpo.checkpoint import Saver, own_parts


def longest_pause(write: Callable[[Path], Any]) -> float:
    """Between two small products on this thread."""
    matrix = torch.randn(64, 64)
    longest = 0.0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        before = time.perf_counter()
        writing = thread.submit(write, Path(folder))
        while not writing.done():
            torch.mm(matrix, matrix)
            now = time.perf_counter()
            longest = max(longest, now - before)
            before = now
        writing.result()
    return longest


def main() -> None:
    torch.set_num_threads(1)
    state = {f"weight {index}": torch.randn(4096, 4096) for index in range(16)}
    parts = own_parts(state, rank=0)
    trainer: Any = SimpleNamespace(ranks=SimpleNamespace(trainers_host=SimpleNamespace(rank=lambda: 0)))
    link: Any = SimpleNamespace(send=lambda saved: None)
    writers = {
        "nanogrpo, with its flush and checksum": lambda out: Saver(trainer, out, 0, link, {})._write(1, parts),
        "torch's writer": lambda out: dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(out), no_dist=True),
    }
    print("| writer | longest pause in three saves, s |\n|---|---|")
    for name, write in writers.items():
        print(f"| {name} | {max(longest_pause(write) for _ in range(3)):.3f} |")


if __name__ == "__main__":
    main()
