"""The machines that a job runs on: read from this one, or looked up by name for --plan."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from nanogrpo.config import Config
from nanogrpo.errors import UserError

GIB = 2**30
NODE = 8
NVIDIA_DRIVER = Path("/dev/nvidiactl")
# GiB that CUDA shows, which is not the figure on the box; dense bf16 TFLOP/s; memory GB/s.
GPUS = {
    "RTX 4090": (23.5, 165, 1008),
    "A100-40G": (39.4, 312, 1555),
    "L40S": (44.3, 362, 864),
    "A100-80G": (79.1, 312, 2039),
    "H100": (79.1, 989, 3350),
    "H800": (79.1, 989, 3350),
    "H20": (95.0, 148, 4000),
    "H200": (139.7, 989, 4800),
    "B200": (178.3, 2250, 7700),
}
WITHOUT_NVLINK = "RTX|L4|A10\\b|A40|PCIe|PCIE"  # in a card's name
CAPABILITIES = {"A100-40G": 8.0, "A100-80G": 8.0, "RTX 4090": 8.9, "L40S": 8.9, "B200": 10.0}  # the others have 9.0


@dataclass(frozen=True)
class Hardware:
    name: str
    gpus: int  # the world's size; without a GPU, one process stands for one
    gpus_per_node: int
    is_gpu: bool
    memory_bytes: int  # of one GPU, or one process's even share of the host
    flops: float | None = None  # dense bf16 peak of one GPU
    bandwidth: float | None = None  # of its memory, in bytes a second
    host_bytes: int | None = None  # of one node; None for a machine that is only named
    capability: float | None = None  # CUDA's compute capability

    @property
    def has_nvlink(self) -> bool:
        return not re.search(WITHOUT_NVLINK, self.name)


def find_hardware(config: Config) -> Hardware:
    """Needs no process group. Every node is taken to be like this one."""
    gpus = config.gpus or int(os.environ.get("WORLD_SIZE", 1))
    if config.gpu:
        return named_hardware(config.gpu, gpus)
    per_node = min(gpus, NODE) if config.gpus else int(os.environ.get("LOCAL_WORLD_SIZE", gpus))
    host_bytes = min([psutil.virtual_memory().total, *cgroup_memory_limits()])
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        return Hardware("CPU", gpus, per_node, is_gpu=False, memory_bytes=host_bytes // per_node, host_bytes=host_bytes)
    # A rank too many is refused when it joins the world.
    device = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    known = _recognize(device.name)
    # PCIe and NVL cards share a name with the SXM part, but not its speed.
    flops, bandwidth = _speeds(known) if known and not re.search("PCIe|PCIE|NVL", device.name) else (None, None)
    return Hardware(
        name=device.name,
        gpus=gpus,
        gpus_per_node=per_node,
        is_gpu=True,
        memory_bytes=device.total_memory,
        flops=flops,
        bandwidth=bandwidth,
        host_bytes=host_bytes,
        capability=device.major + device.minor / 10,
    )


def cgroup_memory_limits(root: Path = Path("/")) -> list[int]:
    """Those of this process's cgroup and of its parents, as a container or Slurm sets them. Version 1 or 2."""
    memberships = root / "proc/self/cgroup"
    limits = []
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in group, *group.parents:
            file = root / "sys/fs/cgroup" / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()) != "max":
                limits.append(int(limit))
    return limits


def _refuse_unusable_gpu() -> None:
    """Where torch cannot use the driver, it only warns, and the job would train on the CPU."""
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (torch.version.cuda and NVIDIA_DRIVER.exists()) or hidden_on_purpose:
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"this machine has an NVIDIA driver, but torch, built for CUDA {torch.version.cuda}, can use no GPU: "
            f"{error} CUDA 13 needs driver 580 or newer. To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        ) from error


def named_hardware(name: str, gpus: int) -> Hardware:
    per_node = min(gpus, NODE)
    if known := _recognize(name):
        memory = int(GPUS[known][0] * GIB)
        return Hardware(known, gpus, per_node, True, memory, *_speeds(known), capability=CAPABILITIES.get(known, 9.0))
    if size := re.fullmatch(r"([1-9]\d*(?:\.\d+)?) ?GI?B?", name.strip().upper()):
        # With ECC on, a card can show as little as 92% of the size that it is sold as.
        return Hardware(f"{size[1]}G GPU", gpus, per_node, True, int(0.92 * float(size[1]) * GIB))
    raise UserError(f"--gpu {name} is not known. Choose one of {', '.join(GPUS)}, or give a size such as 48G.")


def _recognize(name: str) -> str | None:
    """The key in GPUS for spellings such as a100_80gb, 4090 or NVIDIA H100 80GB HBM3."""
    text = re.sub(r"NVIDIA|GEFORCE|RTX|SXM\d?|PCIE|HBM\dE?|[\W_]", "", name.upper())
    for known, (gib, _, _) in GPUS.items():
        chip, _, sold_as = known.removeprefix("RTX ").partition("-")
        match = re.fullmatch(rf"{chip}(?:([1-9]\d+)(?:GI?B?)?)?", text)
        if match and (gib <= int(match[1]) <= 1.1 * gib if match[1] else not sold_as):
            return known
    return None


def _speeds(known: str) -> tuple[float, float]:
    return GPUS[known][1] * 1e12, GPUS[known][2] * 1e9
