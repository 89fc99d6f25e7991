"""Every kind of parallelism, on real processes, against transformers' own model in one process."""

import functools
import json

import pytest
import torch

from edits import EDITS
from launch import run
from on_ranks import FAMILY_CASES, FAMILY_LAYOUTS, LAYOUTS, LORA_LAYOUTS

CASES = [
    pytest.param(
        f"{name}, {kind}",
        gpu,
        marks=[pytest.mark.gpu(count=trainers)] if gpu else [],
        id=f"{name}, {kind}{', cuda' * gpu}",
    )
    for gpu in (False, True)
    for name, (trainers, kinds, _) in LAYOUTS.items()
    for kind in kinds
]


def on_both(case, trainers):
    return [
        pytest.param(case, False, id=case),
        pytest.param(case, True, marks=pytest.mark.gpu(count=trainers), id=f"{case}, cuda"),
    ]


@pytest.fixture(scope="module")
def results(models, tmp_path_factory):
    @functools.cache
    def launch(gpu):
        folder = tmp_path_factory.mktemp("layouts")
        try:
            run("tests/support/on_ranks.py", models, folder, ranks=torch.cuda.device_count() if gpu else 6, gpu=gpu)
        except AssertionError as error:
            return error  # or every case would launch it again
        return json.loads((folder / "results.json").read_text())

    def get(case, gpu):
        if isinstance(launch(gpu), AssertionError):
            raise launch(gpu)
        return launch(gpu)[case]

    return get


@pytest.mark.parametrize(("case", "gpu"), CASES)
def test_layout(results, case, gpu):
    result = results(case, gpu)
    layout, kind = case.rsplit(", ", 1)
    trainers, _, changes = LAYOUTS[layout]
    checks = ["default", "shared prompts", "tool turns", "passes", "kept tokens, routes and a teacher"]
    if kind.endswith("tied"):
        checks += ["few samples", "gspo", "sft"]
    if kind.endswith("tied") or changes.get("ep") == 2:
        checks.append("everything")
    if "ep" in changes:
        checks.append("starved")
    for check in checks:
        assert max(result[check].values()) < 1e-5, (check, result[check])
    assert result["shares"] and 0.05 < result["their stats"]["masked_share"] < 0.95
    if trainers == 4 or gpu:
        assert result["bfloat16"] < 0.05
    assert result["export_gap"] < 1e-5, "transformers must get the trainer's log-probs from the export"
    assert result["restored"], "another layout's checkpoint must load bit for bit"
    for rank in result["sync"]:
        assert rank["same"] and rank["added"] <= rank["allowed"], result["sync"]


@pytest.mark.parametrize("kind", ["qwen3-tied", "moe"])
def test_padding_and_filler_add_nothing_to_metrics(results, kind):
    alone = results(f"1 rank, {kind}", False)["stats"]
    for name in (name for name, (_, kinds, _) in LAYOUTS.items() if kind in kinds):
        assert results(f"{name}, {kind}", False)["stats"] == pytest.approx(alone, abs=1e-5)
        for metric in "masked_share", "teacher_kl", *["route_mismatch_share"] * (kind == "moe"):
            values = (results(f"{one}, {kind}", False)["their stats"][metric] for one in (name, "1 rank"))
            assert next(values) == pytest.approx(next(values), abs=1e-5)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_the_loss_has_its_papers_gradient_under_cp(results, name):
    result = results("cp 2, qwen3-tied", False)["edits"][name]
    assert result["from paper"] < 1e-5 and result["from grpo"] > 1e-3
    assert name != "sequence_mask" or result["metrics"]["loss/dropped_share"] == pytest.approx(23 / 91)


@pytest.mark.parametrize(
    ("case", "gpu"), [one for name, kind in FAMILY_CASES for one in on_both(f"{name}, {kind}", FAMILY_LAYOUTS[name][0])]
)
def test_a_family_with_shared_prompts_and_a_short_window(results, case, gpu):
    result = results(f"family: {case}", gpu)
    assert max(result["errors"].values()) < 1e-5 and result["shares"], result


@pytest.mark.parametrize(
    ("case", "gpu"), [one for name, (count, *_) in LORA_LAYOUTS.items() for one in on_both(name, count)]
)
def test_lora_against_peft(results, case, gpu):
    result, kind = results(f"lora: {case}", gpu), LORA_LAYOUTS[case][1]
    assert max(result["errors"].values()) < 1e-5 and result["moved"] > 0.01, result
    assert result["restored"] and result["stored"] == ["lora_A", "lora_B", "step"]
    assert len(result["adapted"]) == {"moe": 4, "qwen3.5": 12, "qwen3.5-moe": 9}.get(kind, 7) and result["merged alike"]
    assert kind != "qwen2" or result["start"] == results("lora: 1 rank", gpu)["start"]
    assert all(rank["same"] for rank in result["sync"])
