"""The trainer in one process: packing, the loss's settings, and the optimizer."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import compare
import tiny
from nanogrpo import export, loss
from nanogrpo.config import Config
from nanogrpo.packing import balance, pack, packed_length
from nanogrpo.policy.pretrained import read_config_files
from nanogrpo.runtime.device import StepMeter, out_of_memory
from nanogrpo.sample import Sample
from nanogrpo.trainer import learning_rate

CPU = torch.device("cpu")


@pytest.fixture
def make(models, world):
    def make(kind="qwen3-tied", device=CPU, plan=None, **settings):
        plan = tiny.make_plan(**plan or {})
        return compare.trainer_for(models / kind, plan, compare.ranks_for(plan, device), **settings)

    return make


def weights(trainer):
    return torch.cat([compare.whole(parameter, trainer).flatten() for parameter in trainer.policy.parameters()])


@pytest.mark.quick
@pytest.mark.parametrize(("tokens_per_gpu", "micro_batches"), [(1000, 1), (90, 2), (1, 7)])
def test_one_gradient_for_every_packing(make, tokens_per_gpu, micro_batches):
    trainer = make(plan=dict(tokens_per_gpu=tokens_per_gpu))
    assert len(compare.rows(trainer, tiny.make_batch())) == micro_batches
    assert max(compare.against_reference(trainer, tiny.make_batch())[0].values()) < 1e-5


def test_every_sequence_of_an_episode_gets_its_advantage_and_the_baseline_counts_it_once(make):
    assert max(compare.against_reference(make(), tiny.with_sequences(tiny.make_batch()))[0].values()) < 1e-5


SETTINGS = [
    dict(advantage="centered"),
    dict(advantage="centered", whiten_advantages=True),
    dict(advantage_clip=0.5),
    dict(reward_clip=0.8),
    dict(clip_low=0.01),
    dict(clip_high=0.01),
    dict(dual_clip=1.01),
    dict(importance_cap=1.1),
    dict(kl_coef=0.5),
    dict(entropy_coef=0.2),
    dict(mask_cut_off=True),
    dict(minibatches=1),
    dict(passes=2),
    dict(negative_weight=0.5),
    dict(negative_weight=0.0, passes=2, kl_coef=0.1),
    dict(loss_mean="sample", kl_coef=0.1),
    dict(loss_mean="constant"),
    dict(compare.GSPO, loss_mean="constant", entropy_coef=0.1),
    dict(temperature=1.3),
    dict(lr=0.02),
    dict(adam_betas=(0.5, 0.9)),
    dict(adam_eps=0.05),
    dict(weight_decay=0.5),
    dict(max_grad_norm=0.5),
    compare.GSPO,
    compare.EVERYTHING,
]


@pytest.mark.parametrize("settings", SETTINGS, ids=",".join)
def test_each_setting_follows_its_formula_and_changes_the_result(make, settings):
    plain, changed = make(minibatches=2), make(**{"minibatches": 2, **settings})
    batch = tiny.make_batch(((5, (1, 23, 9)), (1, (1, 14)), (12, (71, 2, 5))))
    errors, _ = compare.against_reference(changed, batch)
    compare.step(plain, batch)
    assert max(errors.values()) < 1e-5, errors
    assert (weights(plain) - weights(changed)).abs().max() > 1e-4


@pytest.mark.quick
@pytest.mark.parametrize("settings", [{}, compare.GSPO, compare.EVERYTHING], ids=["default", "gspo", "everything"])
def test_a_prompt_that_is_computed_once_gives_the_same_gradient(make, settings):
    trainer, batch = make(plan=dict(tokens_per_gpu=1000), **settings), tiny.make_batch(tiny.LONG_PROMPTS)
    fed = sum(len(row.tokens) for _, row in compare.rows(trainer, batch))
    prefix_group = compare.rows(trainer, batch)[0][1].prefix_groups[0]
    assert {type(length) for length in prefix_group.lengths} == {int}  # for CUDA calls
    assert fed == 40 + 29 + 65  # the prompts without their last tokens, and the responses
    assert max(compare.against_reference(trainer, batch)[0].values()) < 1e-5


def test_flops_are_those_that_torch_counts_in_transformers_own_model(make, models):
    def counted(length, backward):
        tokens = torch.zeros(1, length, dtype=torch.long)
        with FlopCounterMode(display=False) as counter:
            logits = model(tokens, logits_to_keep=length - 4).logits
            if backward:
                logits.sum().backward()
        counts = counter.get_flop_counts()["Global"]
        return counter.get_total_flops() - counts[torch.ops.aten.bmm] / 2  # eager attention computes the masked half

    model, batch = tiny.load_model(models / "qwen3"), tiny.make_batch([(5, (90, 30)), (5, (60, 20))])
    for sample in batch.groups[1]:
        sample.reward = 0.5
    expected = counted(94, True) + counted(34, True) + counted(64, False) + counted(24, False)
    assert compare.step(make("qwen3"), batch)["flops"] == pytest.approx(
        expected, rel=0.01
    )  # norms' weights are counted too


@pytest.mark.parametrize("shared", [0, 5])
def test_packed_samples_do_not_see_each_other(make, shared):
    policy = make().policy
    first, second = tiny.make_batch([(6, (9, 11))]).groups[0]
    other = replace(first, response_tokens=first.response_tokens[::-1].copy())
    with torch.no_grad():
        a, b = (policy(pack([sample, second], [0, shared], 1, 0, 1, 0, CPU), 1.0)[0] for sample in (first, other))
    assert torch.equal(a[9:], b[9:]) and not torch.allclose(a[:9], b[:9])


@pytest.mark.parametrize("advantage", ["normalized", "centered"])
@pytest.mark.parametrize("group", [[0.7] * 8, [0.1] * 3, [0.7] * 7, [1e9 / 3] * 11, [0.3]])
def test_equal_rewards_give_exactly_no_advantage(advantage, group):
    groups = [[Sample(0, [], None, reward=reward) for reward in rewards] for rewards in (group, [0.0, 1.0])]
    result = loss.advantages(groups, Config(advantage=advantage, whiten_advantages=True))
    assert not result[: len(group)].any() and result[-1] > 0


def test_a_huge_ratio_where_nothing_is_learned_changes_nothing():
    def gradient(old):
        logprobs = torch.tensor([-1.0, -2.0], requires_grad=True)
        old, ones = torch.tensor([-1.0, old]), torch.ones(2)
        tokens = loss.Tokens(
            logprobs, ones, old, old, None, torch.tensor([1.0, 0.0]), logprobs.detach() - old, ones, ones, {}, {}, ones
        )
        losses = sum(loss.token_losses(tokens, Config(loss=name))[0].sum() for name in loss.LOSSES)
        return torch.autograd.grad(losses, logprobs)[0]

    assert torch.equal(gradient(-1e4), gradient(-2.0))


def test_samples_with_no_advantage_get_no_backward_and_the_gradient_is_the_same(make):
    batch, trainer = tiny.make_batch(), make()
    for sample in batch.groups[2]:
        sample.reward = 0.5
    learning = [row for micro, row in compare.rows(trainer, batch) if micro.learns]
    assert sum(len(row.targets) for row in learning) == 1 + 23 + 9 + 1 + 14
    assert max(compare.against_reference(trainer, batch)[0].values()) < 1e-5


@pytest.mark.parametrize("reward", [0.0, math.inf])
def test_a_flat_batch_or_a_gradient_that_is_not_finite_moves_no_weight(make, reward):
    batch, trainer = tiny.make_batch([(3, (4, 5))]), make(advantage="centered", plan=dict(reduce_once=True))
    batch.groups[0][0].reward, batch.groups[0][1].reward = 0.0, reward and 1e300
    before, stats = weights(trainer), compare.step(trainer, batch)
    assert (
        torch.equal(weights(trainer), before) and stats["skipped_updates"] == bool(reward) and stats["logprob_gap"] > 0
    )
    assert max(compare.against_reference(trainer, tiny.make_batch())[0].values()) < 1e-5


def test_with_no_weight_on_negatives_they_cost_no_forward_unless_the_loss_reads_them(make, monkeypatch):
    def fed():
        return sum(len(micro.samples) for micro, _ in compare.rows(trainer, batch))

    trainer, batch = make(negative_weight=0.0), tiny.make_batch([(4, range(1, 41))])
    negatives = int((loss.advantages(batch.groups, Config()) < 0).sum())
    assert fed() == 40 - negatives + math.ceil(negatives / 16)
    assert max(compare.against_reference(trainer, batch)[0].values()) < 1e-5
    monkeypatch.setattr(loss, "token_advantages", lambda tokens, _: tokens.advantages + 0.1)
    assert fed() == 40


def test_sft_is_transformers_own_cross_entropy(make):
    assert max(compare.sft_against_transformers(make(loss="sft", temperature=1.0)).values()) < 1e-5


def test_a_step_that_is_given_up_moves_no_weight(make):
    trainer, answers = make(plan=dict(reduce_once=True)), iter([True, True, False])
    before = weights(trainer)
    assert compare.step(trainer, tiny.make_batch(), lambda *_: next(answers)) is None and torch.equal(
        weights(trainer), before
    )


def test_update_norm_is_that_of_the_weights_change(make, monkeypatch):
    for sampled, tolerance in (2**15, 1e-4), (256, 0.1):
        monkeypatch.setattr("nanogrpo.trainer.SAMPLED_WEIGHTS", sampled)
        trainer = make(adam_eps=1e-8)
        before = weights(trainer)
        stats = compare.step(trainer, tiny.make_batch())
        assert stats["update_norm"] == pytest.approx((weights(trainer) - before).norm().item(), rel=tolerance)


def test_learning_rate_schedules():
    def rates(**settings):
        return [learning_rate(Config(lr=8, **settings), step, 6) for step in range(1, 7)]

    assert rates() == [8] * 6
    assert rates(warmup_steps=2, lr_decay="linear") == [4, 8, 8, 6, 4, 2]
    assert rates(warmup_steps=2, lr_decay="linear", min_lr_ratio=0.5) == [4, 8, 8, 7, 6, 5]
    assert rates(warmup_steps=3, lr_decay="cosine") == pytest.approx([8 / 3, 16 / 3, 8, 8, 6, 2])


def test_the_schedule_reaches_the_optimizer(make):
    warm, plain = make(lr=0.04, warmup_steps=4), make(lr=0.01)
    for trainer in warm, plain:
        compare.step(trainer, tiny.make_batch(last_step=9))
    assert torch.equal(weights(warm), weights(plain))


def test_balance_places_every_sample_once_within_capacity():
    random, sharing = np.random.default_rng(0), []
    for _ in range(200):
        lengths = random.lognormal(3, 1.2, (random.integers(1, 12), 9)).astype(int) + 1
        samples = sum(tiny.make_batch([(2 * prompt, rest) for prompt, *rest in lengths]).groups, [])
        capacity, cp, replicas = (int(random.integers(*limits)) for limits in ((20, 600), (1, 4), (1, 6)))
        rounds, shared_lengths = balance(samples, capacity, cp, replicas, 1e-3)
        rows = [row for side_by_side in rounds for row in side_by_side]
        assert all(len(side_by_side) == replicas for side_by_side in rounds)
        assert sorted(index for row in rows for index in row) == list(range(len(samples)))
        for row in filter(None, rows):
            assert len(row) == 1 or sum(packed_length(samples[i], cp) - shared_lengths[i] for i in row) <= capacity
            assert not shared_lengths[row[0]] and all(
                a // 8 == b // 8 for a, b in zip(row, row[1:]) if shared_lengths[b]
            )
        sharing.append(shared_lengths.any())
    assert 50 < sum(sharing) < 150


def test_balance_counts_attention_and_leaves_short_prompts_unshared():
    lengths = np.random.default_rng(0).lognormal(8, 0.8, 1024).astype(int).clip(101, 16384)
    samples = sum(tiny.make_batch([(101, group - 100) for group in lengths.reshape(-1, 16)]).groups, [])
    rounds, shared_lengths = balance(samples, 16384, 1, 6, 1 / 12288)
    costs = np.array([[(lengths[row] * (1 + lengths[row] / 12288)).sum() for row in rows] for rows in rounds])
    assert not shared_lengths.any()
    assert costs.max(1).sum() / costs.mean(1).sum() < 1.03


@pytest.mark.parametrize("offload", [False, True])
def test_memory_is_flat_from_the_second_step(make, device, offload):
    trainer = make(device=device, plan=dict(offload=offload, dtype="bfloat16"), kl_coef=0.1)
    peaks = []
    for _ in range(5):
        with tiny.peak_bytes(device) as peak:
            compare.step(trainer, tiny.make_batch([(5, (40, 23))]))
        peaks.append(peak.value)
        assert all(parameter.grad is None for parameter in trainer.policy.parameters())
    assert 0 < max(peaks[2:]) <= peaks[1]
    state = [x for adam in trainer.optimizers[0].state.values() for x in (adam["exp_avg"], adam["exp_avg_sq"])]
    for tensor in [*state, *trainer.policy.parameters()]:
        assert tensor.dtype == torch.float32 and tensor.to_local().device.type == ("cpu" if offload else device.type)


def test_the_meter_sees_a_steps_peak_and_then_forgets_it(make, device):
    meter = StepMeter(make(device=device).ranks)
    meter.peak_gib()
    torch.ones(2**29, dtype=torch.uint8, device=device)
    assert meter.peak_gib() - meter.peak_gib() == pytest.approx(0.5, abs=0.1)


def test_bfloat16_gradients_are_close(make, device):
    trainer = make("qwen3", device, dict(dtype="bfloat16"))
    errors, stats = compare.against_reference(trainer, tiny.make_batch())
    assert 1e-5 < errors["norm"] < 0.05 * stats["grad_norm"], errors


def test_running_out_of_memory_names_the_phase_and_a_flag():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert "while training" in (message := out_of_memory(raised.value, "training")) and "--tokens-per-gpu" in message
    assert "--engine-tp" in out_of_memory(torch.OutOfMemoryError("CUDA out of memory."), "generating")
    assert out_of_memory(ValueError("shapes differ"), "training") is None


@pytest.mark.parametrize("kind", ["qwen3", "moe"])
def test_a_model_of_several_files_is_read_and_written(make, models, tmp_path, monkeypatch, kind):
    original = tiny.load_model(models / kind)
    shutil.copytree(models / kind, tmp_path / "in", ignore=shutil.ignore_patterns("*.safetensors"))
    original.save_pretrained(tmp_path / "in", max_shard_size=100_000)
    monkeypatch.setattr(export, "FILE_BYTES", 100_000)
    export.export_policy(make(tmp_path / "in"), tmp_path / "out", 1, read_config_files(str(tmp_path / "in")))
    assert all(len(list((tmp_path / folder).glob("*.safetensors"))) > 3 for folder in ("in", "out"))
    torch.testing.assert_close(tiny.load_model(tmp_path / "out").state_dict(), original.state_dict(), rtol=0, atol=0)
