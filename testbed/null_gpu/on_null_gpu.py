"""One rank on the null GPU: on_null_gpu.py SCRIPT [FLAGS]. rehearse.py starts it, and reads the events that it notes.

Each patch waits for its module's import, so that libraries load in the order of a real run.
"""

import ctypes
import faulthandler
import functools
import importlib.util
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from collections import defaultdict

import psutil

EOS = 2
MEAN_ANSWER_TOKENS = float(os.environ["NULL_ANSWER_TOKENS"])
PLANTED = os.environ.get("NULL_PLANTED")
PATCHES = defaultdict(list)

null = ctypes.CDLL("libcudart.so.13")


def after_import(name):
    return PATCHES[name].append


class Patcher:
    def find_spec(self, name, path=None, target=None):
        if name not in PATCHES:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for patch in PATCHES[name]:
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def around(owner, name):
    """Replace a function by one that is handed the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, functools.wraps(original)(lambda *a, **k: new(original, *a, **k)))


# What the host must read from a kernel. All else that it reads is zero, and so is the log-prob gap.


@after_import("vllm.v1.worker.gpu.async_utils")
def draw_tokens(module):
    import numpy as np

    random = np.random.default_rng(0)  # the same on all ranks of an engine

    @around(module.AsyncOutput, "get_output")
    def _(get_output, self):
        tokens = self.sampled_token_ids
        tokens[:] = random.integers(100, 1000, tokens.shape)
        tokens[random.random(tokens.shape) < 1 / MEAN_ANSWER_TOKENS] = EOS
        self.num_sampled_tokens_np[:] = 1
        return get_output(self)


@after_import("vllm.v1.core.sched.scheduler")
def draw_nothing_in_mid_prefill(module):
    @around(module.Scheduler, "schedule")
    def _(schedule, self, *args, **kwargs):
        step = schedule(self, *args, **kwargs)
        step.in_prefill = [id for id in step.num_scheduled_tokens if self.requests[id].is_prefill_chunk]
        return step

    @around(module.Scheduler, "update_from_output")
    def _(update, self, step, output):
        for id in step.in_prefill:
            output.sampled_token_ids[output.req_id_to_index[id]] = []
        return update(self, step, output)


@after_import("nanogrpo.policy.trial")
def compare_only_shapes(module):
    @around(module.Trial, "compare")
    def _(compare, self, results, expected):
        for got, wanted in zip(results, expected, strict=True):
            assert got.shape == wanted.shape


@after_import("nanogrpo.policy.experts")
def route_evenly(module):
    import torch

    @around(module.MixtureOfExperts, "exchange_counts")
    def _(exchange_counts, self, counts):
        arriving, _, _ = exchange_counts(self, counts)
        size = self.group.size()
        each = self.chosen.numel() // size
        rows = [self.chosen.numel() - each * (size - 1), *[each] * (size - 1)]
        return arriving, rows, rows

    @around(module.Experts, "forward")
    def _(forward, self, x, ends, weights):
        even = ends if ends.is_cuda else torch.arange(1, len(ends) + 1) * len(x) // len(ends)
        return forward(self, x, even, weights)


@after_import("triton.runtime.autotuner")
def tune_nothing(module):
    @around(module.Autotuner, "prune_configs")
    def _(prune, self, kwargs):
        return prune(self, kwargs)[:1]  # all take no time here, and fla has hundreds to compile


# Where a library would get round the stubs.


@after_import("vllm.distributed.device_communicators.cuda_wrapper")
def choose_the_null_runtime(module):
    module.find_loaded_library = lambda name: "libcudart.so.13"  # the real one is mapped too


@after_import("cutlass.cutlass_dsl.cuda_jit_executor")
def count_gpus_for_cute(module):
    module.CudaDialectJitCompiledFunction.num_devices = null.null_gpus()  # it asks a statically linked runtime


# These only watch.


def counter(name):
    function = getattr(null, f"null_{name}")
    function.restype = ctypes.c_size_t
    return function()


def note(event, **values):
    """`peak` is the most memory that the driver had handed out since the last note."""
    own = psutil.Process().cpu_times()
    cpu = own.user + own.system + own.children_user + own.children_system
    with open(f"{os.environ['NULL_LOGS']}/rank-{os.environ['RANK']}.jsonl", "a") as log:
        print(json.dumps({"event": event, "cpu": cpu, "peak": counter("peak"), **values}), file=log)
    if counter("devices_touched") & ~(1 << int(os.environ["LOCAL_RANK"])):
        fault(f"another rank's GPU was used before {event}")


def fault(what):
    print(f"NULL GPU FAULT: rank {os.environ['RANK']}: {what}", file=sys.stderr, flush=True)


@after_import("nanogrpo.planning.planner")
def watch_plan(module):
    @around(module, "make_plan")
    def _(make_plan, config, architecture, hardware, *args, **kwargs):
        plan = make_plan(config, architecture, hardware, *args, **kwargs)
        phases = module.Memory(config, architecture, hardware).phases(plan)
        note("plan", trainers=plan.trainers, **{name: sum(parts.values()) for name, parts in phases.items()})
        return plan


@after_import("nanogrpo.runtime.compilers")
def watch_processes(_):
    @around(subprocess.Popen, "__init__")
    def _(init, self, args, *rest, **options):
        if re.search("compile_worker|humming", str(args)):
            fault(f"it starts compile workers: {str(args)[:200]}")
        init(self, args, *rest, **options)


@after_import("nanogrpo.vllm_engine")
def watch_engine(module):
    import torch

    at_capture = set()

    def live_blocks():
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        return {(one["address"], one["requested_size"]) for one in blocks if one["state"] == "active_allocated"}

    @around(module.VllmEngine, "__init__")
    def _(init, self, *args):
        init(self, *args)
        at_capture.update(live_blocks())
        [parameters] = self.engine.apply_model(lambda model: dict(model.named_parameters()))
        if any(name.endswith("mlp.gate.weight") and one.element_size() == 1 for name, one in parameters.items()):
            fault("the router is quantized")
        note("engine built", graphs=counter("graphs"))

    @around(module.VllmEngine, "load")
    def _(load, self, weights):
        started = time.thread_time()
        load(self, weights)
        note("load", seconds=time.thread_time() - started, tensors=torch.cuda.memory_allocated())
        if freed := at_capture - live_blocks():
            fault(f"blocks that graphs may hold were freed: {sorted(size for _, size in freed)} bytes")
            at_capture.difference_update(freed)

    @around(module.VllmEngine, "sleep")
    def _(sleep, self):
        started = time.thread_time()
        sleep(self)
        note("sleep", seconds=time.thread_time() - started, replays=counter("replays"))
        if PLANTED == "sleeping memory":
            self.engine.apply_model(lambda model: model.lm_head.weight[:8] @ model.lm_head.weight.t())


@after_import("nanogrpo.trainer")
def watch_trainer(module):
    import torch
    import torch.distributed as dist

    @around(module.Trainer, "step")
    def _(step, self, *args):
        note("step begins")
        if PLANTED == "collectives":
            size = 1 + self.ranks.rank
            dist.all_reduce(torch.zeros(size, device=self.ranks.device), group=self.ranks.trainers.get_group())
        result = step(self, *args)
        note("step" if result else "step given up", tensors=torch.cuda.memory_allocated())
        return result

    @around(torch.autograd, "backward")
    def _(backward, *args, **kwargs):
        before = counter("reads")
        backward(*args, **kwargs)
        if (reads := counter("reads") - before) and not os.environ.get("NULL_OFFLOAD"):
            fault(f"a backward made the host wait for the GPU {reads} times")


@after_import("nanogrpo.policy.flash")
def watch_flash_attention(module):
    import torch

    @around(module.FlashAttention4, "forward")
    def _(forward, self, q, k, v, block):
        """Many samples must need no kernel beyond those that a few did."""
        result = forward(self, q, k, v, block)
        if os.environ.get("NULL_MANY_SAMPLES") and block.queries.lengths == block.keys.lengths == [9, 1]:
            compiled = sys.modules["flash_attn.cute.interface"]._flash_attn_fwd.compile_cache.cache
            before = len(compiled)
            spans = module.Spans.of([9, 1] * 200, q.device)
            forward(self, *(torch.cat([x] * 200) for x in (q, k, v)), module.Block(spans, spans, True, block.scale))
            if len(compiled) > before:
                fault("400 samples take an attention kernel that the trial has not checked")
        return result


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # prints the stacks of a rank that hangs
    sys.meta_path.insert(0, Patcher())
    sys.modules["on_null_gpu"] = sys.modules["__main__"]
    del sys.argv[0]
    sys.path[0] = os.getcwd()
    runpy.run_path(sys.argv[0], run_name="__main__")
