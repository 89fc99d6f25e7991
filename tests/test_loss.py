"""What a person who edits loss.py can rely on."""

import numpy as np
import pytest
import torch

import compare
import edits
import tiny
from launch import ROOT
from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.sample import Group, Score
from nanogrpo.selection import outcome_of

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


def test_the_trust_region_masks_only_what_has_moved_far_in_its_advantages_direction():
    sampler = torch.tensor([0.5, 0.5, 0.5, 0.5, 0.5, 0.001])
    now = torch.tensor([0.75, 0.75, 0.25, 0.25, 0.65, 0.1])  # the last is 100 times as likely, and still near
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0, 1.0])

    def gradient(config):
        logprobs = now.log().requires_grad_()
        values = logprobs, logprobs, now.log(), sampler.log(), None, advantages, *[now] * 3
        tokens = loss.Tokens(*values, reward_parts={}, per_token={}, samples=torch.arange(6))
        return torch.autograd.grad(loss.token_losses(tokens, config)[0].sum(), logprobs)[0].tolist()

    assert gradient(Config(trust_region=0.1)) == pytest.approx([0, 1.5, -0.5, 0, 0, -2])
    assert gradient(Config()) == pytest.approx([0, 1.5, -0.5, 0, -1.3, -2])
    assert gradient(Config(trust_region=1)) == pytest.approx([-1.5, 1.5, -0.5, 0.5, -1.3, -2])


def test_the_kl_terms_gradient_on_stale_samples_is_on_average_that_on_fresh_ones():
    """Over a vocabulary of three, each token is weighed by how often the sampler would draw it."""
    policy, reference = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.2, 0.2, 0.6])

    def expected_gradient(sampler):
        logits = policy.log().requires_grad_()
        logprobs = logits.log_softmax(0)
        values = logprobs, logprobs, policy.log(), sampler.log(), reference.log(), *[torch.zeros(3)] * 4
        tokens = loss.Tokens(*values, reward_parts={}, per_token={}, samples=torch.arange(3))
        return torch.autograd.grad((loss.token_losses(tokens, Config(kl_coef=1))[0] * sampler).sum(), logits)[0]

    torch.testing.assert_close(expected_gradient(torch.tensor([0.3, 0.3, 0.4])), expected_gradient(policy))


def test_on_policy_the_trust_region_changes_no_gradient(models, ranks):
    batch = tiny.on_policy(tiny.make_batch(), tiny.load_model(models / "qwen3"), 0.8)
    trainers = [compare.trainer_for(models / "qwen3", tiny.make_plan(), ranks, trust_region=size) for size in (1e-4, 1)]
    narrow, off = (compare.step(trainer, batch) for trainer in trainers)
    assert narrow == off and narrow["masked_share"] == narrow["far_ratio_share"] == 0


@pytest.mark.parametrize(
    ("settings", "credits_turns", "second", "outcome"),
    [
        ({}, False, [0, 2], "flat"),
        ({}, True, [0, 2], "kept"),
        ({}, True, [1, 1], "flat"),
        (dict(teacher="t"), False, [1, 1], "kept"),
    ],
)
def test_equal_rewards_are_kept_only_if_the_loss_learns_from_them(
    monkeypatch, settings, credits_turns, second, outcome
):
    if credits_turns:
        monkeypatch.setattr(loss, "token_advantages", None)  # so that the paste is undone afterwards
        [paste] = ROOT.glob("examples/loss_edits/*turn*.py")
        exec(paste.read_text(), vars(loss))
    [samples] = tiny.make_batch(((3, (2, 2)),)).groups
    scores = [Score(2.0, per_token={"progress": np.array(values, np.float32)}) for values in ([1, 1], second)]
    group = Group(0, None, dict(enumerate(samples)), scores=dict(enumerate(scores)))
    assert outcome_of(group, Config(**settings)) == outcome
