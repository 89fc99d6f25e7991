"""The time model against hand-worked figures and the simulator, and the choices and advice that rest on it."""

import json
import re
from dataclasses import replace

import pytest
import torch
from test_planner import MOE, job, plan_of, refusal

import tiny
from nanogrpo.errors import UserError
from nanogrpo.output.timeline import Timeline
from nanogrpo.planning import decoding
from nanogrpo.planning.explain import explain, summarize
from nanogrpo.planning.planner import make_plan
from nanogrpo.planning.timing import Costs, step_time, with_measurements
from nanogrpo.vllm_engine import _cheaper_decoding
from testbed.simulation import Job, Simulation, countdown

EIGHT_B = "--recipe qwen3-8b --gpus 8 --gpu"


def seconds(flags):
    return step_time(*job(flags), plan_of(flags)).seconds


def test_a_decode_step_reads_the_cache_and_then_the_weights():
    costs = Costs(*job(f"{EIGHT_B} H100"), plan_of(f"{EIGHT_B} H100"))
    # 36 layers x 8 heads x 128 x 2 x 2 bytes a token, and 8.19B parameters, at 0.88 of 3,350 GB/s
    assert costs.decode_step(50, 200_000) == pytest.approx((200_000 * 147_456 + 16.38e9) / 2.948e12 + 0.001, rel=1e-3)
    assert costs.decode_on_gpu(512, 0) == pytest.approx(2 * 8.19e9 * 512 / (0.65 * 989e12) + 0.001, rel=1e-3)


def test_lora_pays_four_bytes_for_each_weight_that_it_merges():
    flags = "--recipe qwen3-8b-lora --gpu H100 --recompute-layers 36"
    # 6.95B weights in the layers, in the forward and again in its recomputation
    assert Costs(*job(flags), plan_of(flags)).merging() == pytest.approx(2 * 4 * 6.95e9 / 2.948e12, rel=0.01)


def test_slow_links_and_offload_cost_time_and_the_plan_says_what_it_assumed():
    moe = "--recipe qwen3-30b-32k --gpus 32 --gpu A100-80G"
    on_ethernet, usual = job(f"{moe} --network-gbps 25"), plan_of(moe)
    assert seconds(moe) < seconds(f"{moe} --network-gbps 25") < 0.8 * step_time(*on_ethernet, usual).seconds
    text = explain(*job(moe), usual)
    assert "NVLink" in text and "--network-gbps 1600" in text and "366.4 GB for each checkpoint" in text

    flags = f"{EIGHT_B} H100 --rollout-gpus 2 --tp 2"
    config, model, hardware = job(flags)
    plan = plan_of(flags)
    training = step_time(config, model, hardware, plan).training
    assert step_time(config, model, replace(hardware, name="NVIDIA H100 PCIe"), plan).training > 1.2 * training
    assert step_time(config, model, hardware, replace(plan, offload=True)).training > 1.2 * training


@pytest.mark.parametrize(
    "simulated", [Job("one-gpu", 1, "RTX4090", 1500, 0.8), Job("qwen2.5-7b-12k", 8, "H100", 3000, 0.8)]
)
def test_the_estimate_is_near_the_simulator(simulated):
    config, model, hardware = job(f"--recipe {simulated.recipe} --gpus {simulated.gpus} --gpu {simulated.gpu}")
    simulation = Simulation(simulated, config)
    result = simulation.run()
    told = replace(config, expect_tokens=round(result.mean_length), expect_flat=simulated.flat)
    estimate = step_time(told, model, hardware, simulation.plan)
    assert estimate.seconds == pytest.approx(result.step_seconds, rel=0.2)


@pytest.mark.parametrize("gpu", ["H100", "A100-80G"])
def test_the_readmes_job_gets_the_best_split_and_a_fair_estimate_before_and_after_a_resume(gpu):
    """bench.simulate tries every split. These three are the best by far."""
    config, model, hardware = job(f"--model Qwen/Qwen3-8B --gpus 8 --gpu {gpu} --eval-every 0")
    results = {count: Simulation(countdown(gpu), replace(config, rollout_gpus=count)).run() for count in (3, 4, 5)}
    line = {"sampled_response_length": results[4].mean_length, "response_length": 2850, "flat_group_share": 0.64}
    for told in config, with_measurements(config, [line]):
        plan = make_plan(told, model, hardware)
        result = results[plan.rollout_gpus]
        assert result.speed >= 0.98 * max(one.speed for one in results.values())
        assert step_time(told, model, hardware, plan).seconds == pytest.approx(result.step_seconds, rel=0.2)


def test_the_split_and_the_expert_layout_are_the_fastest_and_the_reason_is_true():
    for flags in "--recipe qwen2.5-7b-12k --gpus 8 --gpu H100", "--gpus 8 --gpu H100 --no-lend":
        assert seconds(flags) <= 1.02 * min(seconds(f"{flags} --rollout-gpus {count}") for count in range(1, 7))
    assert plan_of("--gpus 8 --gpu H100 --no-lend").rollout_gpus > 4  # a small model's time goes to generating
    assert plan_of(f"--model {MOE} --gpus 8 --gpu H200 --max-new-tokens 16384 --rollout-gpus 0").ep == 8
    for flags, reason in [
        ("--gpus 8 --gpu H100 --tp 8", "the only size"),
        (f"{EIGHT_B} A100-80G", "the nearest to a quarter"),
        ("--gpus 8 --gpu H100 --no-lend", "the fastest by the estimate"),
        ("--gpus 4 --model Qwen/Qwen3-8B --gpu 56G", "no other size fits without offload"),
    ]:
        assert re.search(rf"--rollout-gpus \d +{reason}", explain(*job(flags), plan_of(flags)))


def test_the_plan_gives_a_labelled_time_and_speed_ups_that_hold():
    flags = f"{EIGHT_B} H100 --expect-tokens 3000"
    text = explain(*job(flags), plan_of(flags))
    assert f"Estimate, from others' published figures: a step takes about {seconds(flags) / 60:.0f} minutes" in text
    speed_ups = dict(re.findall(r"  (--.*?) +([\d.]+) times as fast", text))
    assert {"--fast", "--kl-coef 0"} <= speed_ups.keys()
    for change, gain in speed_ups.items():
        assert seconds(flags) / seconds(f"{flags} {change}") == pytest.approx(float(gain), abs=0.011)


def test_a_resumed_run_plans_with_what_it_measured():
    config = job(f"{EIGHT_B} H100")[0]
    lines = [{"step": 0}, {"sampled_response_length": 900, "flat_group_share": 0.5}]
    lines.append({"sampled_response_length": 1100, "response_length": 3000})
    measured = with_measurements(config, lines)
    assert (measured.expect_tokens, measured.expect_trained_tokens, measured.expect_flat) == (1000, 3000, 0.5)
    assert with_measurements(replace(config, expect_tokens=7), lines).expect_tokens == 7


def test_cheaper_decoding_is_refused_where_it_harms_or_cannot_work():
    qwen2 = "--recipe qwen2.5-7b-12k --gpus 8 --gpu H100"
    assert "does not normalize its keys" in refusal(f"{qwen2} --kv-dtype fp8 --force")
    assert plan_of(f"{qwen2} --kv-dtype fp8 --allow fp8-cache").kv_dtype == "fp8"
    assert "needs vLLM" in refusal("--gpu H100 --engine transformers --engine-weights fp8 --force")
    old_way = f"{qwen2} --engine-args {json.dumps({'kv_cache_dtype': 'fp8'}, separators=',:')}"
    assert "warning: this model does not normalize" in summarize(*job(old_way), plan_of(old_way))


def test_fast_takes_what_pays_and_says_why_not_the_rest():
    def taken(flags):
        plan = plan_of(f"{flags} --fast")
        return plan.kv_dtype, summarize(*job(f"{flags} --fast"), plan)

    assert taken(f"{EIGHT_B} H100 --expect-tokens 7000")[0] == "fp8"
    chosen, text = taken(f"{EIGHT_B} A100-80G")
    assert chosen == "fp8" and "decoding: --kv-dtype fp8" in text
    assert "leaves out --kv-dtype fp8: this model" in taken("--recipe qwen2.5-7b-12k --gpus 8 --gpu H100")[1]
    assert plan_of(f"{EIGHT_B} H100").kv_dtype is None
    assert "leaves out --engine-weights fp8: quantizing" in taken("--recipe qwen3-30b-32k --gpus 32 --gpu H100")[1]


def test_what_needs_flashinfer_is_refused_where_it_cannot_be_built(monkeypatch, tmp_path):
    def plan(gpu, **flags):
        config, model, hardware = job(f"{EIGHT_B} {gpu}")
        return make_plan(replace(config, gpu=None, **flags), model, hardware)  # as on such a machine

    monkeypatch.setattr("nanogrpo.planning.planner.Planner.choose_engine", lambda _: "vllm")
    monkeypatch.setattr(decoding.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for gpu, flags in ("A100-80G", {"kv_dtype": "fp8"}), ("B200", {}):
        with pytest.raises(UserError, match="vllm download-kernels"):
            plan(gpu, **flags)
    assert plan("A100-80G", fast=True).kv_dtype is None and plan("H100", kv_dtype="fp8").kv_dtype == "fp8"
    (tmp_path / "bin").mkdir()
    for name in "nvcc", "ninja":
        (tmp_path / "bin" / name).touch(0o755)
    assert plan("A100-80G", fast=True).kv_dtype == "fp8" and plan("B200")


def test_fp8_leaves_more_room_for_the_cache_and_an_a100_gets_the_scheme_that_it_can_run(monkeypatch):
    flags = f"{EIGHT_B} H100 --rollout-gpus 2"
    plain, cache, weights = (plan_of(flags + more) for more in ("", " --kv-dtype fp8", " --engine-weights fp8"))
    assert cache.rollout_kv_tokens == pytest.approx(2 * plain.rollout_kv_tokens, abs=256)
    assert weights.rollout_kv_tokens - plain.rollout_kv_tokens == pytest.approx(6.95e9 / 147_456, rel=0.01)
    for capability, scheme in ((8, 0), "fp8_per_tensor"), ((8, 9), "fp8_per_channel"):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, known=capability: known)
        expected = {"quantization": scheme, "quantization_config": {"ignore": ["*.mlp.gate", "*.in_proj_ba"]}}
        expected |= {"moe_backend": "triton"} if scheme == "fp8_per_channel" else {}
        assert _cheaper_decoding(weights, torch.device("cuda")) == expected


def test_the_verdict_names_engines_that_are_busy_but_nearly_empty():
    timeline = Timeline(tiny.make_plan(engine_max_samples=512), 0)
    timeline.enter(0, "generating", 0)
    timeline.cut(100)

    def said(samples, cache):
        line = {"generated_tokens": 9, "engine_batch_size": samples, "kv_cache_use": cache}
        return timeline.empty_engines([line])

    assert said(12, 0.09).startswith("Engines were busy but nearly empty: 12 samples at a time, in 9% of their cache.")
    assert said(12, 0.8) is said(400, 0.1) is None
