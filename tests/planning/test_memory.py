"""The memory model against transformers' own models and against traces of the real trainer."""

from dataclasses import replace

import pytest
import torch
import transformers

from launch import run
from nanogrpo.config import Config
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.planning.memory import Memory, kv_bytes_per_token
from testbed.shapes import architecture
from testbed.trace import counting, trace
from tiny import KINDS, make_model, make_plan

SMALL, QWEN2, DENSE, MOE = "Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B"
GEMMA, OLMO = "gemma", "olmo"


@pytest.mark.parametrize("kind", KINDS)
def test_kv_bytes_are_those_of_transformers_own_cache(kind):
    model = make_model(kind)
    cache = model(torch.zeros(1, 5, dtype=torch.long), use_cache=True).past_key_values
    per_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) // 5
    assert kv_bytes_per_token(model.config, "float32", 1) == per_token
    assert kv_bytes_per_token(model.config, "bfloat16", 2) == per_token // 4
    assert kv_bytes_per_token(model.config, "bfloat16", 4) == per_token // 4  # 2 KV heads, so each is held twice
    assert kv_bytes_per_token(model.config, "fp8", 1) == per_token // 4


def test_the_counter_sees_tensors_come_and_go_and_not_their_views():
    with counting() as live:
        kept = torch.empty(100)
        views = kept.chunk(4)
        torch.empty(1000)
        assert (live.now, live.peak) == (400, 4400)
        views[0].untyped_storage().resize_(0)
        assert live.now == 0


def test_on_a_cpu_a_large_vocabularys_logits_go_back_to_the_system():
    script = """if True:
        import psutil, torch
        from nanogrpo.runtime.device import tune_allocator
        tune_allocator(torch.device("cpu"), 151936, False)
        before = psutil.Process().memory_info().rss
        for rows in 512, 50, 49, 48:  # a row's last chunk has any size
            torch.ones(rows, 151936)
        print((psutil.Process().memory_info().rss - before) / 2**20)
    """
    assert float(run("-c", script).split()[-1]) < 15  # MiB; the smallest had 28


WINDOWED = {
    GEMMA: dict(model_type="gemma3_text", sliding_window=512),
    OLMO: dict(model_type="olmo3", head_dim=128, num_key_value_heads=32),
}
# A small vocabulary moves the peak from the head into the layers.
NO_HEAD = dict(vocab_size=1024)
CASES = {
    "one GPU": (SMALL, {}, 4096, dict(gpus=1), {}),
    "one GPU, where reducing the head is the peak": (QWEN2, {}, 1024, dict(gpus=1), {}),
    "FSDP with a reference model": (DENSE, {}, 8192, dict(gpus=6, recompute_layers=1), dict(kl_coef=0.1)),
    "one reduction, packed rows": (QWEN2, {}, 3000, dict(gpus=8, reduce_once=True, tokens_per_gpu=8192), {}),
    "offload, entropy": (DENSE, {}, 2048, dict(gpus=2, offload=True), dict(entropy_coef=0.1)),
    "layers": (QWEN2, NO_HEAD, 32768, dict(gpus=2), {}),
    "ring": (SMALL, NO_HEAD, 32768, dict(gpus=3, cp=3, recompute_layers=2, keep_attention=True), {}),
    "TP": (DENSE, NO_HEAD, 32768, dict(gpus=8, tp=4, cp=2), {}),
    "experts, unevenly sharded": (MOE, NO_HEAD, 16384, dict(gpus=24, ep=8, recompute_layers=2), {}),
    "experts, keeping attention and dispatch": (
        MOE,
        NO_HEAD,
        32768,
        dict(gpus=8, ep=8, recompute_layers=2, keep_attention=True, keep_dispatch=True),
        {},
    ),
    "experts with TP": (MOE, NO_HEAD, 32768, dict(gpus=8, ep=8, tp=2), {}),
    "experts without EP": (MOE, {}, 8192, dict(gpus=4), {}),
    "LoRA, sharded": (DENSE, NO_HEAD, 16384, dict(gpus=4, tp=2, reduce_once=True), dict(lora_rank=32, kl_coef=0.1)),
    "Gemma's layers": (GEMMA, NO_HEAD, 32768, dict(gpus=1), {}),
    "a window under CP": (OLMO, NO_HEAD, 32768, dict(gpus=4, cp=4, recompute_layers=2), {}),
    "fp32 on a GPU": (SMALL, NO_HEAD, 8192, dict(gpus=2, dtype="float32"), {}),
    "CPU": (SMALL, {}, 4096, dict(gpus=2, dtype="float32", reduce_once=True), {}),
    "CPU, layers": (SMALL, NO_HEAD, 8192, dict(gpus=2, dtype="float32"), {}),
}


def setting(case):
    name, changes, tokens, layout, flags = CASES[case]
    plan = make_plan(**{"dtype": "bfloat16", "recompute_layers": 0, **layout})
    hardware = replace(named_hardware("H100", plan.gpus), is_gpu="CPU" not in case)
    config = Config(max_prompt_tokens=64, max_new_tokens=tokens - 64, **flags)
    windowed = name in WINDOWED and transformers.AutoConfig.for_model(**WINDOWED[name], num_hidden_layers=2, **changes)
    return config, windowed or architecture(name, num_hidden_layers=2, **changes), hardware, plan


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_within_a_tenth_of_the_traced_peak(case):
    *job, plan = setting(case)
    assert sum(Memory(*job).trainer(plan).values()) == pytest.approx(trace(*job, plan), rel=0.1)


def test_the_plan_has_room_for_a_rank_that_gets_twice_its_share_of_the_experts_tokens():
    *job, plan = setting("experts, unevenly sharded")
    even, crowded = trace(*job, plan), trace(*job, plan, imbalance=2)
    assert crowded > 1.3 * even
    assert sum(Memory(*job).training(plan).values()) == pytest.approx(crowded, rel=0.1)
