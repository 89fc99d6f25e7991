"""Run jobs on the null GPU, and check what they did: .ci/rehearse [JOB ...] [-- FLAGS for train.py]

The stubs' kernels compute nothing, but torch, vLLM and flash-attn-4 run all of their host code on them.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import site
import subprocess
import sys
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from testbed.null_gpu import collectives

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# The autotuners' choices mean nothing here, so a real GPU must never find the caches in this folder.
SCRATCH = Path(sys.prefix, "rehearsals")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 2**30
HEADROOM_SHARE = 0.1  # the plan counts tensors, and keeps this much more for fragmentation and kernels' workspaces
GROWTH_BYTES = 2**20
CACHES_IN_HOME = ".triton", ".cache/vllm", ".cache/flashinfer"
CARDS = {  # compute capability, processors, MiB and name
    "H100": "90 132 81000 NVIDIA H100 80GB HBM3",
    "H800": "90 132 81000 NVIDIA H800",
    "H20": "90 78 97280 NVIDIA H20",
    "A100": "80 108 81000 NVIDIA A100-SXM4-80GB",
}
DENSE, EXPERTS, HYBRID = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B", "Qwen/Qwen3.5-9B"


@dataclass(frozen=True)
class Job:
    card: str
    ranks: int
    flags: str = ""
    model: str = DENSE
    full_size: bool = False  # one trainer of the ranks runs alone. Otherwise all run train.py, with two layers.
    script: str = "full_size.py"  # what that trainer runs
    resumes: bool = False
    environment: dict = field(default_factory=dict)


JOBS = {
    "main": Job("H100", 3, "--rollout-gpus 1", resumes=True, environment={"NULL_MANY_SAMPLES": "1"}),
    "readme": Job("H100", 8, full_size=True, script="with_faked_peers.py", environment={"NULL_ANSWER_TOKENS": 1700}),
    "a100": Job("A100", 2, "--rollout-gpus 1"),
    "fast": Job("H100", 1, "--fast"),
    "lora": Job("H100", 1, "--lora-rank 32 --kl-coef 0.01"),
    "experts": Job("H100", 2, "--ep 2 --engine-tp 2 --rollout-gpus 0", EXPERTS),
    "experts-fp8": Job("H100", 1, "--engine-weights fp8", EXPERTS),
    "teacher": Job("H100", 1, "--teacher Qwen/Qwen3-30B-A3B --top-p 0.9 --lora-rank 32"),
    "qwen3.5": Job("H100", 2, "--cp 2 --rollout-gpus 0", HYBRID),
    # These two must fail.
    "wrong-collective": Job("A100", 2, "--rollout-gpus 0", environment={"NULL_PLANTED": "collectives"}),
    "sleeping-memory": Job("A100", 1, environment={"NULL_PLANTED": "sleeping memory"}),
    "8b-a100": Job("A100", 8, "--recipe qwen3-8b --top-p 0.99 --top-k 100", full_size=True),
    "1.7b-h800": Job("H800", 8, "--recipe qwen3-1.7b-16k", "Qwen/Qwen3-1.7B-Base", full_size=True),
    "7b-h20": Job("H20", 3, "--recipe qwen2.5-7b-12k", "Qwen/Qwen2.5-7B-Instruct", full_size=True),
    "7b-h100": Job("H100", 8, "--recipe qwen2.5-7b-12k", "Qwen/Qwen2.5-7B-Instruct", full_size=True),
    "30b-a100": Job("A100", 32, "--recipe qwen3-30b-32k", EXPERTS, full_size=True),
    "9b-h100": Job("H100", 8, "--recipe qwen3.5-9b-32k", HYBRID, full_size=True),
    "35b-h100": Job("H100", 24, "--recipe qwen3.5-35b-32k", "Qwen/Qwen3.5-35B-A3B", full_size=True),
    "distil-h100": Job("H100", 8, f"--teacher {DENSE} --max-new-tokens 16384", "Qwen/Qwen3-1.7B", full_size=True),
}


class Failure(Exception):
    pass


def build_stubs():
    folder = SCRATCH / "lib"
    built = folder / "cute/libcute_dsl_runtime.so"  # the last
    if not built.exists() or any(path.stat().st_mtime > built.stat().st_mtime for path in HERE.glob("stubs/*")):
        subprocess.run(["bash", HERE / "stubs/build.sh", site.getsitepackages()[0], folder], check=True, timeout=600)
    return folder


def write_zeros(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def model_folder(job):
    """The real widths, a small model's tokenizer, and sparse files of weights that are all zero."""
    folder = SCRATCH / "models" / (Path(job.model).name + ("" if job.full_size else "-two-layers"))
    if not (folder / "config.json").exists():
        from huggingface_hub import snapshot_download
        from transformers import Qwen3_5Config

        from nanogrpo.families import import_qwen3_5_without_fla, parameter_shapes
        from testbed.shapes import architecture

        import_qwen3_5_without_fla()
        snapshot_download(TOKENIZER, allow_patterns="tokenizer*.json", local_dir=folder)
        two_layers = {"num_hidden_layers": 2, **({"full_attention_interval": 2} if job.model == HYBRID else {})}
        model = architecture(job.model, eos_token_id=2, **({} if job.full_size else two_layers))
        model.architectures = [type(model).__name__.replace("Config", "ForCausalLM")]
        files = {}  # one for each layer, since a host may refuse to map a file that is larger than its memory
        for name, shape in parameter_shapes(model).items():
            files.setdefault(f"{'-'.join(name.split('.')[:3])}.safetensors", {})[name] = shape
        for file, shapes in files.items():
            write_zeros(folder / file, shapes)
        index = {"weight_map": {name: file for file, shapes in files.items() for name in shapes}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        if job.model == HYBRID:  # as the hub has it
            model = Qwen3_5Config(text_config=model.to_dict(), architectures=["Qwen3_5ForConditionalGeneration"])
        model.save_pretrained(folder)
    return folder


def launch(job, flags, logs, tree=ROOT, disks=SCRATCH, timeout=3600, status=0):
    """Run the source in `tree`, with its home and temporary folders in `disks`. Returns what it printed."""
    lib = build_stubs()
    shutil.rmtree(logs, ignore_errors=True)
    for folder in logs, disks / "home", disks / "tmp":
        folder.mkdir(parents=True, exist_ok=True)
    environment = {
        **{name: value for name, value in os.environ.items() if "CACHE" not in name},
        "HOME": disks / "home",
        "TMPDIR": disks / "tmp",
        "PYTHONPATH": tree,
        "LD_LIBRARY_PATH": lib,
        "LD_PRELOAD": f"{lib}/libcudart.so.13 {lib}/libnullblas.so {lib}/libnccl.so.2",
        "TRITON_LIBCUDA_PATH": lib,
        "CUTE_DSL_LIBS": lib / "cute/libcute_dsl_runtime.so",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": 1,
        "NULL_CARD": CARDS[job.card],
        "NULL_GPUS": min(job.ranks, 8),
        "NULL_LOGS": logs,
        "NULL_ANSWER_TOKENS": "inf" if job.full_size else 24,
        **({"NULL_OFFLOAD": 1} if "--offload" in flags else {}),
        **job.environment,
    }
    if job.full_size:
        environment |= dict(
            NULL_ALONE=1, RANK=0, LOCAL_RANK=0, WORLD_SIZE=job.ranks, LOCAL_WORLD_SIZE=min(job.ranks, 8)
        )
        command = [HERE / "on_null_gpu.py", HERE / job.script]
    else:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, "--nproc_per_node", job.ranks, HERE / "on_null_gpu.py", "train.py"]
    own_flags = [model_folder(replace(job, model=one)) if one.startswith("Qwen/") else one for one in job.flags.split()]
    process = psutil.Popen(
        list(map(str, [sys.executable, *command, "--model", model_folder(job), *own_flags, *flags])),
        env={name: str(value) for name, value in environment.items()},
        cwd=tree,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    watchdog = threading.Timer(timeout, end_hung_job, [process])
    watchdog.start()
    output = ""
    for line in process.stdout:
        print(line, end="", flush=True)
        output += line
    watchdog.cancel()
    faults = re.findall("NULL GPU FAULT: (.*)", output)
    if process.wait() != status or faults:
        raise Failure("; ".join(dict.fromkeys(faults)) or f"it crashed or hung, with status {process.wait()}")
    return output


def end_hung_job(process):
    processes = [*process.children(recursive=True), process]
    for rank in process.children():
        rank.send_signal(signal.SIGUSR1)  # it prints its stacks
    psutil.wait_procs(processes[:-1], timeout=2)
    for one in processes:
        with contextlib.suppress(psutil.Error):
            one.kill()


def events_of(logs, rank):
    return [json.loads(line) for line in (logs / f"rank-{rank}.jsonl").read_text().splitlines()]


def memory_faults(rank, events):
    """Prints each phase's peak beside the plan's."""
    plan = events[0]
    generating = "lending" if rank < plan["trainers"] else "rollout"
    working = events[[event["event"] for event in events].index("load") :]
    peaks = {
        "training": [event["peak"] for event in working if event["event"] == "step"],
        generating: [event["peak"] for event in working if event["event"] == "sleep" or generating == "rollout"],
    }
    for phase, values in peaks.items():
        if values:
            print(f"rank {rank}, {phase}: a peak of {max(values) / GIB:.1f} GiB, and {plan[phase] / GIB:.1f} planned")
            if max(values) > (1 + HEADROOM_SHARE) * plan[phase]:
                yield f"rank {rank} took more memory in {phase} than the plan has"
    after = "step" if generating == "lending" else "load"
    tensors = [event["tensors"] for event in events if event["event"] == after][after == "load" :]
    if any(size > tensors[0] + GROWTH_BYTES for size in tensors):
        yield f"rank {rank} holds more after each {after}: {tensors} bytes"


def check(job, output, logs):
    calls = collectives.read(logs)
    faults = collectives.faults(calls)
    if not faults:
        print(f"{sum(map(len, calls.values()))} NCCL calls agree")
    for rank in range(job.ranks):
        faults += memory_faults(rank, events_of(logs, rank))
    faults += re.findall(".*(?:falls back| INFO ).*", output)
    in_home = (path for name in CACHES_IN_HOME for path in SCRATCH.glob(f"home/{name}"))
    faults += [f"kernels were cached in {path}, which machines may share" for path in in_home]
    if faults:
        raise Failure("; ".join(faults))


def check_full_size(output, logs):
    """The stubs refuse more memory than the card has, so a job that has got here fits."""
    events = events_of(logs, 0)
    working = events[[event["event"] for event in events].index("ready") + 1 :]
    peaks = {}
    for phase, end in ("training", "step"), ("lending", "sleep"):
        *first, second = (event["peak"] for event in working if event["event"] == end)
        peaks[phase] = max(first), second
        planned = events[0][phase]
        print(f"{phase}: peaks of {max(first) / GIB:.1f} and {second / GIB:.1f} GiB, and {planned / GIB:.1f} planned")
    first, second = map(max, zip(*peaks.values()))
    if second > first:
        raise Failure(f"the second step's peak is {(second - first) / 2**20:.0f} MiB higher")
    first, *_, second = (event["tensors"] for event in working if event["event"] == "step")
    if second > first:
        raise Failure(f"the second step leaves {second - first} bytes more in tensors")
    if "falls back" in output:
        raise Failure("a kernel fell back")


def check_readme(output, logs):
    tuned_path = "4 train and lend, 4 only generate", "engine: vllm", "FlashAttention4", "liger_rms_norm", "triton_head"
    expected = *tuned_path, "evaluation at step 0", "step 3/100"
    faults = [f"it never said {text!r}" for text in expected if text not in output]
    faults += [*memory_faults(0, events_of(logs, 0)), *re.findall(".*falls back.*", output)]
    if faults:
        raise Failure("; ".join(faults))


def small_flags(out):
    rewards = ["--reward", ROOT / "testbed/rewards.py:never_flat", "--reward-workers", 1]
    return [*rewards, "--eval-every", 0, "--steps", 3, "--save-every", 0, "--out", out]


def rehearse(name, flags=()):
    """Returns the folder of its logs."""
    job = JOBS[name]
    logs, out = SCRATCH / "logs" / name, SCRATCH / "out" / name
    shutil.rmtree(out, ignore_errors=True)
    if job.script == "with_faked_peers.py":
        check_readme(launch(job, ["--save-every", 0, "--out", out, *flags], logs, status=128 + signal.SIGINT), logs)
        return logs
    if job.full_size:
        output = launch(job, ["--save-every", 0, *flags], logs)  # this host need not hold a checkpoint
        check_full_size(output, logs)
        return logs
    saving = ["--save-every", 20, "--keep-checkpoints", 1] * job.resumes
    try:
        for steps in (3, 5) if job.resumes else (3,):
            output = launch(job, [*small_flags(out), *saving, "--steps", steps, *flags], logs)
            check(job, output, logs)
            if f"done after step {steps}" not in output or not list(out.glob("model/*.safetensors")):
                raise Failure("it left no model")
        if job.resumes and "resuming from step 3" not in output:
            raise Failure("it did not resume")
    finally:
        shutil.rmtree(out, ignore_errors=True)  # tens of GB of zeros
    return logs


def main():
    arguments = [*sys.argv[1:], "--"]
    ours, flags = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(".ci/rehearse", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=JOBS, metavar="JOB", help=f"{', '.join(JOBS)}; unset, main")
    results = {}
    for name in parser.parse_args(ours or ["main"]).jobs:
        print(f"=== {name}", flush=True)
        try:
            rehearse(name, flags)
            results[name] = "passed"
        except Failure as failure:
            results[name] = f"FAILED: {failure}"
        print(f"=== {name}: {results[name]}", flush=True)
    sys.exit(any(result != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
