"""What a job learns of the machine that it starts on, and of its peers."""

import socket
from types import SimpleNamespace

import pytest
import torch

from launch import Job
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.planning import hardware
from nanogrpo.runtime import device


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(hardware, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_that_torch_cannot_use_is_refused_with_the_cause(old_driver):
    with pytest.raises(UserError, match="too old .* driver 580"):
        hardware.find_hardware(Config())
    assert hardware.find_hardware(Config(plan=True, gpu="H100")).is_gpu


@pytest.mark.parametrize("reason", ["hidden", "no driver", "CPU build"])
def test_the_cpu_is_used_where_that_is_no_accident(old_driver, monkeypatch, tmp_path, reason):
    if reason == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    elif reason == "no driver":
        monkeypatch.setattr(hardware, "NVIDIA_DRIVER", tmp_path / "missing")
    else:
        monkeypatch.setattr(torch.version, "cuda", None)
    assert hardware.find_hardware(Config()).name == "CPU"


CGROUPS = {
    "a container": ("0::/\n", {"memory.max": "4096\n"}, [4096]),
    "Slurm": ("0::/job_7/step_0\n", {"job_7/step_0/memory.max": "max\n", "job_7/memory.max": "8192\n"}, [8192]),
    "version 1": ("5:cpu,cpuacct:/a\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "1024\n"}, [1024]),
    "no limit": ("0::/user.slice\n", {}, []),
}


@pytest.mark.parametrize(("membership", "files", "limits"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits_are_read(tmp_path, membership, files, limits):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.cgroup_memory_limits(tmp_path) == limits


def test_the_host_has_only_what_its_cgroup_allows(monkeypatch):
    monkeypatch.setattr(hardware, "cgroup_memory_limits", lambda: [2**62, 2**30])
    assert hardware.find_hardware(Config()).host_bytes == 2**30


@pytest.mark.parametrize(
    ("users", "offload", "expected"),
    [
        ("", False, "expandable_segments:True"),
        ("", True, "expandable_segments:True,pinned_max_round_threshold_mb:1"),
        ("max_split_size_mb:64", True, "max_split_size_mb:64,pinned_max_round_threshold_mb:1"),
        ("pinned_max_round_threshold_mb:8", True, "pinned_max_round_threshold_mb:8"),
    ],
)
def test_offloaded_tensors_are_not_rounded_up_and_the_users_settings_stay(monkeypatch, users, offload, expected):
    given = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", users)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", given.append)
    device.tune_allocator(SimpleNamespace(type="cuda"), 1000, offload)
    assert given == [expected]


@pytest.mark.parametrize(("rank", "message"), [(0, "rank 1, 2 did not join within 1 s"), (2, "rank 0 did not join")])
def test_a_start_with_a_peer_missing_ends_and_names_it(rank, message):
    """The store is there, as torchrun's is when a peer hangs while it imports."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    world = dict(RANK=rank, WORLD_SIZE=3, MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE=True)
    script = "from nanogrpo.world import join_world; join_world(patience=1)"
    with Job("-c", script, env={name: str(value) for name, value in world.items()}) as job:
        assert job.wait(120) != 0 and f"UserError: {message}" in job.output, job.output
    del store
