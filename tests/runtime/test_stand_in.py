"""The code that only a GPU runs, on the stand-in device of tests/support/stand_in."""

import json

import pytest
from safetensors.torch import load_file

from launch import lines, refused, run, task
from on_ranks import LAYOUTS
from stand_in import NO_TRITON

pytestmark = pytest.mark.stand_in
STAND_IN = "tests/support/on_stand_in.py"
TRITON_KERNELS = {
    *("_rms_norm_forward_kernel", "_rms_norm_backward_kernel", "_triton_rope_strided"),
    *("_swiglu_forward_kernel", "_swiglu_backward_kernel"),
    *("_swiglu_fused_gate_up_forward_kernel", "_swiglu_fused_gate_up_backward_kernel"),
    *("_softmax_forward", "_softmax_backward", "_merge", "_add_rows"),
}


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    run(STAND_IN, "--triton", "tests/support/on_cuda_ranks.py", models, folder, ranks=6)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_equal_one_processes_and_the_sync_stays_on_the_device(results, layout):
    result = results["layouts"][layout]
    assert max(result["errors"].values()) < 1e-5
    for rank in result["sync"]:
        assert rank == {"devices": ["cuda"], "through host": 0, "sum": result["sync"][0]["sum"]}


def test_the_layouts_ran_every_triton_kernel_and_flash_attention(results):
    assert set(results["launches"]) == TRITON_KERNELS
    errors = [result["bfloat16"] for result in results["layouts"].values() if "bfloat16" in result]
    assert len(errors) == 2 and max(errors) < 0.05


def test_lora_and_a_window_with_the_gpus_kernels(results):
    fast, plain = results["layouts"]["lora and windows"]["norms"]
    assert fast == pytest.approx(plain, rel=0.05) and plain > 0.1


def test_the_kernels_gpu_tests_pass_under_tritons_interpreter():
    selection = ("-m", "gpu", "-k", "not test_the_ring")  # the layouts have run the ring
    output = run(STAND_IN, "--triton", "-m", "pytest", *selection, "-p", "no:cacheprovider", "tests/test_kernels.py")
    assert "| passed |" in output and "| skipped |" not in output, output


def test_the_whole_job_with_a_rollout_rank_offload_experts_and_a_resume(models, tmp_path):
    flags = (
        *task(models, "moe"),
        *("--rollout-gpus", 1, "--cp", 2, "--ep", 2, "--offload", "--recompute-layers", 1, "--kl-coef", 0.1),
        *("--prompts-per-step", 2, "--max-new-tokens", 6, "--lr", 1e-3, "--max-staleness", 0, "--out", tmp_path),
    )
    output = run(STAND_IN, "train.py", *flags, "--steps", 1, ranks=3)
    assert "3 x NVIDIA A100-SXM4-80GB in bfloat16" in output and "kernels: FlashAttention2" in output
    notes = [line for line in output.splitlines() if "falls back" in line]
    assert notes and all(NO_TRITON in note for note in notes), "a kernel fell back to a mistake"

    assert "resuming from step 1" in run(STAND_IN, "train.py", *flags, "--steps", 2, ranks=3)
    metrics = lines(tmp_path / "metrics.jsonl")
    assert len(metrics) == 2 and all(line["logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in metrics)
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "model/model.safetensors").values())


def test_a_tensor_that_the_trainer_leaves_on_the_host_ends_the_job(models, tmp_path):
    flags = (*task(models), "--max-new-tokens", 2, "--steps", 1, "--out", tmp_path)
    error = refused(STAND_IN, "tests/support/with_fault.py", "trainer on host", *flags)
    assert "rank 0 failed while checking" in error and "two devices" in error


def test_a_bucket_that_the_sync_leaves_on_the_host_ends_the_job(models, tmp_path):
    flags = (*task(models), "--rollout-gpus", 1, "--no-lend", "--steps", 1, "--out", tmp_path)
    error = refused(STAND_IN, "tests/support/with_fault.py", "sync on host", *flags, ranks=2)
    assert "rank 1 failed while syncing" in error and "two devices" in error
