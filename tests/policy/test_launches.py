"""What the trainer asks of a GPU, counted from traces at full width. Nothing here is timed."""

import pytest

import launches

DENSE, BIASED, EXPERTS = "Qwen/Qwen3-8B", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-30B-A3B"


def count(trace, name):
    return sum(name in launch.name for launch in trace)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *((DENSE, dict(gpus=trainers)) for trainers in (3, 6, 24)),
        (DENSE, dict(gpus=12, tp=2, cp=2)),
        (BIASED, dict(gpus=6, tp=2, reduce_once=True)),
        (EXPERTS, dict(gpus=24, ep=8, recompute_layers=2)),
    ],
)
def test_no_large_collective_is_misaligned(model, layout):
    misaligned, large = launches.misaligned_collectives(launches.micro_batch(model, **layout))
    assert misaligned == 0 and large >= 3


def test_vectors_travel_with_the_matrices_where_they_divide_evenly():
    assert count(launches.micro_batch(DENSE, gpus=8), "reduce_scatter") == 3  # two layers and the root


def test_recomputation_repeats_neither_attention_nor_an_all_to_all_when_their_results_are_kept():
    def counts(**layout):
        trace = launches.micro_batch(EXPERTS, gpus=8, ep=8, **layout)
        return count(trace, "flash_attention_forward"), count(trace, "all_to_all")

    assert counts(recompute_layers=0) == (2, 12)  # a layer sends tokens, weights and outputs, and their gradients
    assert counts(recompute_layers=2) == (4, 14)  # only the tokens go again
    assert counts(recompute_layers=2, keep_attention=True, keep_dispatch=True) == (2, 12)
