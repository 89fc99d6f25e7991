"""What a person who edits loss.py can rely on."""

import pytest
import torch

import compare
import edits
import tiny
from nanogrpo import loss
from nanogrpo.config import Config

pytestmark = pytest.mark.quick


@pytest.fixture
def ranks(world):
    return compare.ranks_for(tiny.make_plan(), torch.device("cpu"))


@pytest.mark.parametrize("name", edits.EDITS)
def test_an_edit_has_its_papers_gradient_and_metrics_for_every_packing(models, ranks, name):
    plans = tiny.make_plan(tokens_per_gpu=1000), tiny.make_plan(tokens_per_gpu=1, reduce_once=True)
    packed, apart = (edits.check(name, models / "qwen3-tied", plan, ranks) for plan in plans)
    for result in packed, apart:
        assert result["from paper"] < 1e-5 and result["from grpo"] > 1e-3
    del apart["metrics"]["flops"], packed["metrics"]["flops"]  # packed samples share their prompt
    assert apart["metrics"] == pytest.approx(packed["metrics"], rel=1e-4, abs=1e-6)
    if name == "sequence_mask":  # of 91 tokens, the second sample's 23 are off-policy and have a negative advantage
        assert packed["metrics"]["loss/dropped_share"] == pytest.approx(23 / 91)


def test_a_gradient_from_a_sample_with_no_advantage_is_reduced_though_the_last_micro_batch_has_none(models, ranks):
    batch = tiny.make_batch([(3, (9, 8)), (3, (2, 1))])
    for group, reward in zip(batch.groups, (1.0, 0.0)):
        for sample in group:
            sample.reward = reward
    plan = tiny.make_plan(tokens_per_gpu=1, reduce_once=True)
    with edits.pasted(edits.source("nll")):
        trainer = compare.trainer_for(models / "qwen3-tied", plan, ranks, loss="with_nll")
        assert compare.step(trainer, batch)["grad_norm"] > 0.01


def test_a_sum_over_a_sample_passes_gradients_on():
    values = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    tokens = loss.Tokens(*[values] * 9, reward_parts={}, per_token={}, samples=torch.tensor([0, 0, 1]))
    assert tokens.sample_sum(values).tolist() == [3, 3, 4] and tokens.sample_mean(values).tolist() == [1.5, 1.5, 4]
    assert torch.autograd.grad(tokens.sample_sum(values)[0], values)[0].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("rewards", "settings", "outcome"),
    [
        ([1, 0], {}, "kept"),
        ([1, 1], {}, "flat"),
        ([5, 7], dict(reward_clip=2), "flat"),
        ([1, 1], dict(keep_flat_groups=True), "kept"),
        ([1, 1, 1, 0], dict(pass_rate=(0.1, 0.5)), "out_of_band"),
    ],
)
def test_which_groups_are_kept(rewards, settings, outcome):
    assert loss.select(rewards, Config(**settings)) == outcome
