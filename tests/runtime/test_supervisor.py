"""One part of a live job dies or hangs, or the job spans two machines, or it runs for long."""

import contextlib
import multiprocessing.connection
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from launch import Job, lines, refused, run, task


def endless(models, out):
    return (*task(models), "--steps", 10**6, "--rollout-gpus", 1, "--out", out)


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (lambda job: job.rank(1), signal.SIGKILL, "rank 1 died"),
        (Job.coordinator, signal.SIGKILL, "the coordinator died"),
        (Job.coordinator, signal.SIGSTOP, "the coordinator has been silent"),
    ],
)
def test_a_dead_or_frozen_process_ends_the_job_within_a_minute(models, tmp_path, victim, number, cause):
    with Job("train.py", *endless(models, tmp_path), "--stall-timeout", 10, ranks=2) as job:
        job.until("step 2/")
        victim(job).send_signal(number)
        assert job.wait(60) != 0 and len(job.errors) == 1 and cause in job.errors[0], job.output


@pytest.mark.parametrize(
    ("fault", "texts"),
    [
        ("raise", ["error: rank 1 failed while generating: ZeroDivisionError"]),
        (
            "hang",
            ["error: rank 1 has stalled while generating", "rank 0 is ", "rank 1 is generating", "in faulty_step"],
        ),
    ],
)
def test_an_engine_that_fails_or_hangs_ends_the_job_with_the_cause(models, tmp_path, fault, texts):
    with Job("tests/support/with_fault.py", fault, *endless(models, tmp_path), "--stall-timeout", 8, ranks=2) as job:
        job.until("kernels:")
        assert job.wait(60) != 0 and len(job.errors) == 1 and all(text in job.output for text in texts), job.output


def test_a_second_failure_does_not_end_the_process_before_the_first_has_said_why(tmp_path):
    script = """if True:
        import os, threading, time
        from nanogrpo.errors import fail
        write, writing = os.write, threading.Event()
        os.write = lambda *args: (writing.set(), time.sleep(0.3), write(*args))
        threading.Thread(target=fail, args=["first"]).start()
        writing.wait()
        fail("second")
    """
    assert refused("-c", script, env={"TORCHELASTIC_ERROR_FILE": str(tmp_path / "0/error.json")}) == "error: first"


def test_a_download_longer_than_any_time_out_is_no_stall(models, tmp_path):
    flags = *task(models), "--steps", 1, "--max-new-tokens", 2, "--stall-timeout", 6, "--out", tmp_path
    assert "done after step 1" in run("tests/support/with_fault.py", "download", *flags)


def test_a_generation_longer_than_the_time_out_is_no_stall(models, tmp_path):
    flags = ("--rollout-gpus", 1, "--no-lend", "--steps", 1, "--max-new-tokens", 60, "--stall-timeout", 8)
    run("tests/support/with_fault.py", "slow", *task(models), *flags, "--out", tmp_path, ranks=2)
    assert lines(tmp_path / "metrics.jsonl")[0]["step_seconds"] > 8


def test_torchrun_restarts_a_job_by_itself(models, tmp_path):
    flags = (*task(models), "--steps", 12, "--save-every", 2, "--out", tmp_path)
    with Job("train.py", *flags, ranks=2, launcher=("--standalone", "--max-restarts", 1)) as job:
        job.until((tmp_path / "checkpoints/step-000002").exists)
        job.rank(1).kill()
        assert job.wait() == 0 and "resuming from step" in job.output, job.output
    assert [line["step"] for line in lines(tmp_path / "metrics.jsonl")] == list(range(1, 13))


def test_300_steps_grow_nothing_and_outlive_a_reward_worker_a_stranger_and_a_second_job(models, tmp_path):
    small = ("--prompts-per-step", 2, "--max-new-tokens", 8, "--save-every", 10, "--save-rollouts")
    with Job("train.py", *endless(models, tmp_path), *small, ranks=2) as job:
        job.until("step 2/")
        (worker,) = job.coordinator().children()
        worker.kill()
        listening = [c.laddr for c in job.coordinator().net_connections() if c.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening] == ["127.0.0.1"]
        with pytest.raises(multiprocessing.AuthenticationError):
            multiprocessing.connection.Client(tuple(listening[0]), authkey=b"a guess")
        assert "another job is running" in refused("train.py", *task(models), "--out", tmp_path)

        def use(steps):
            """The least over a few steps, since a save or a picture may be under way at any one."""
            processes, seen = [job.rank(0), job.rank(1), job.coordinator(), *job.coordinator().children()], []
            for step in steps:
                job.until(f"step {step}/")
                seen.append([(p.memory_info().rss / 2**20, p.num_fds()) for p in processes])
            return [[min(values) for values in zip(*process)] for process in zip(*seen)]

        job.until((tmp_path / "report.png").exists)  # by now every library is loaded
        start = len(lines(tmp_path / "metrics.jsonl")) + 10
        early, late = use(range(start, start + 20)), use(range(start + 300, start + 320))
        print("MiB and open files by process:", early, late)
        for (memory, files), (memory_later, files_later) in zip(early, late, strict=True):
            assert memory_later < memory + 10 and files_later <= files, (early, late)
        job.process.send_signal(signal.SIGINT)
        assert job.wait(30) != 0 and "SIGINT: stopping" in job.output and not job.errors, job.output
    metrics = lines(tmp_path / "metrics.jsonl")
    assert (tmp_path / f"checkpoints/step-{metrics[-1]['step']:06d}").exists()
    assert not any(line["reward_errors"] for line in metrics)


def test_a_model_that_only_the_second_machine_lacks_ends_the_first_too(models, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1], "--node-rank")
    flags = (*task(models), "--out", tmp_path)
    with (
        Job("train.py", *flags, ranks=1, launcher=(*launcher, 0)) as first,
        Job("train.py", *flags, "--model", "./nowhere", ranks=1, launcher=(*launcher, 1)) as second,
    ):
        assert second.wait(120) != 0 and first.wait(60) != 0
        (error,) = first.errors
    assert "on the machine of rank 1" in error and "nowhere" in error


@contextlib.contextmanager
def two_machines():
    """Two network namespaces joined by a cable. Gives each one's command prefix, which also hides /dev/shm."""
    names = [f"nanogrpo-{os.getpid()}-{node}" for node in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        commands = [f"netns add {names[1]}", f"link add eth0 netns {names[0]} type veth peer eth0 netns {names[1]}"]
        for node, name in enumerate(names):
            commands += [f"-n {name} addr add 10.77.0.{node + 1}/24 dev eth0"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "eth0")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        own_memory = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
        yield [("ip", "netns", "exec", name, "sh", "-c", own_memory, "sh") for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.vllm
@pytest.mark.privileged
def test_two_machines_train_together_and_turn_a_stranger_away(models, tmp_path):
    flags = (*task(models, engine="vllm"), "--rollout-gpus", 1, "--max-staleness", 0, "--lr", 0.01, "--steps", 10**6)
    with two_machines() as prefixes, contextlib.ExitStack() as stack:
        jobs = []
        for node, prefix in enumerate(prefixes):
            launcher = ("--nnodes", 2, "--node-rank", node, "--master-addr", "10.77.0.1", "--master-port", 29400)
            env = {"GLOO_SOCKET_IFNAME": "eth0", "VLLM_HOST_IP": f"10.77.0.{node + 1}"}
            jobs.append(
                stack.enter_context(
                    Job("train.py", *flags, "--out", tmp_path, ranks=1, launcher=launcher, prefix=prefix, env=env)
                )
            )
        jobs[0].until("step 1/")
        sockets = subprocess.check_output([*prefixes[0], "ss", "-Hltnp"], text=True).splitlines()
        (port,) = (
            line.split()[3].rpartition(":")[2] for line in sockets if f"pid={jobs[0].coordinator().pid}," in line
        )
        knock = f"from multiprocessing.connection import Client; Client(('10.77.0.1', {port}), authkey=b'a guess')"
        stranger = subprocess.run(
            [*prefixes[1], sys.executable, "-c", knock], capture_output=True, text=True, timeout=30
        )
        assert "AuthenticationError" in stranger.stderr
        jobs[0].until(f"step {len(lines(tmp_path / 'metrics.jsonl')) + 3}/")
        jobs[1].rank(1).kill()
        assert jobs[0].wait(60) != 0 and jobs[1].wait(60) != 0 and "rank 1 died" in jobs[0].errors[0], jobs[0].output
    assert all(line["logprob_gap"] < 1e-3 for line in lines(tmp_path / "metrics.jsonl"))
    spans = (tmp_path / "timeline.json").read_text()
    assert '"tid": 1, "name": "generating"' in spans and '"tid": 0, "name": "training"' in spans
