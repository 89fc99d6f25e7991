"""torch.cuda for one A100 for each local rank, with streams that do nothing, and gloo for NCCL."""

import contextlib
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.utils._device

from .tensor import own_device

A100 = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", total_memory=80 * 2**30, major=8, minor=0, multi_processor_count=2)


class Idle:
    """A stream or an event. All work is done at once, so there is never anything to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return Idle()

    def is_capturing(self):
        return False

    record = wait = wait_event = wait_stream = synchronize = __init__


class DeviceContext(contextlib.nullcontext):
    pass


def replace():
    constants = {
        "is_available": True,
        "is_initialized": True,
        "get_device_name": A100.name,
        "get_device_properties": A100,
        "get_device_capability": (A100.major, A100.minor),
        "current_stream": Idle(),
        "stream": contextlib.nullcontext(),
        "is_current_stream_capturing": False,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
    }
    ignored = ["_lazy_init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]
    for name, value in (constants | dict.fromkeys(ignored)).items():
        setattr(torch.cuda, name, _returning(value))
    torch.cuda.device_count = lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.cuda.current_device = lambda: own_device().index
    torch.cuda.Stream = torch.cuda.Event = Idle
    torch.cuda.device = DeviceContext
    torch.accelerator.current_stream = torch.cuda.current_stream
    torch.autograd.set_multithreading_enabled(False)  # a device's backward thread would ask for real streams

    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group(backend.replace("nccl", "gloo"), **options)

    # torch.tensor moves its result below Python's dispatch. `with torch.device(...)` must go on seeing the original.
    torch.utils._device._device_constructors()
    tensor = torch.tensor
    torch.tensor = lambda data, device=None, **options: tensor(data, **options).to(device)

    pinned = set()

    def pin_memory(self):
        copy = self.clone()
        pinned.add(copy.untyped_storage().data_ptr())
        return copy

    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_pinned = lambda self: self.untyped_storage().data_ptr() in pinned


def _returning(value):
    return lambda *args, **kwargs: value
