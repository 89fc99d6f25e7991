"""Run the real trainer beside tests/support/reference.py, and measure how far apart they are."""

from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

import reference
import tiny
from nanogrpo.config import Config
from nanogrpo.kernels import Kernels, candidates, choose_kernels
from nanogrpo.layout import build_ranks, share
from nanogrpo.packing import split
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.train import build_trainer

# Adam's default epsilon would turn rounding in a tiny gradient into a whole step.
BASE = Config(max_new_tokens=100, temperature=0.8, lr=0.01, adam_eps=0.01, max_grad_norm=1e6)
EVERYTHING = dict(minibatches=2, kl_coef=0.3, entropy_coef=0.1, clip_low=0.1, clip_high=0.28, dual_clip=1.5)
GSPO = dict(loss="gspo", minibatches=2, clip_low=0.05, clip_high=0.08)
GROUPS = {}
KERNELS = {}  # choosing them takes longer than a tiny model's step


def fastest_kernels(architecture, device, dtype):
    """Without the trial, which would hide a kernel that fails behind one that does not."""
    return Kernels(**{kind: offered[0] for kind, offered in candidates(architecture, device, dtype).items()})


def trainer_for(folder, plan, ranks, kernels=None, **settings):
    config = replace(BASE, model=str(folder), **settings)

    def chosen_once(architecture, device, dtype, frozen, cp):
        if device.type == "cpu":
            return fastest_kernels(architecture, device, dtype)
        key = architecture.to_json_string(), device, dtype, frozen
        if key not in KERNELS:
            KERNELS[key] = choose_kernels(architecture, device, dtype, frozen)
        return KERNELS[key]

    with patch("nanogrpo.train.choose_kernels", (lambda *_, **__: kernels) if kernels else chosen_once):
        return build_trainer(config, plan, read_architecture(config), ranks)


def ranks_for(plan, device):
    """build_ranks, with the groups of earlier calls used again: hundreds of idle gloo groups would fill a core."""
    uses = Counter()

    def new_group(ranks, backend=None, **options):
        uses[key := (dist.group.WORLD, tuple(ranks), backend)] += 1
        if (key, uses[key]) not in GROUPS:
            GROUPS[key, uses[key]] = dist.distributed_c10d.new_group(ranks, backend=backend, **options)
        return GROUPS[key, uses[key]]

    with patch.object(dist, "new_group", new_group), patch.object(dist.device_mesh, "new_group", new_group):
        return build_ranks(plan, device)


def own_part(trainer, batch):
    """What the coordinator would send to this trainer."""
    replicas = split(batch, trainer.config, trainer.plan, trainer.policy.model.config)
    return replicas[trainer.ranks.rows.get_local_rank("dp")]


def step(trainer, batch, *args):
    return trainer.step(own_part(trainer, batch), *args)


def rows(trainer, batch):
    """Each micro-batch, with its packed row."""
    return [(micro, trainer.pack(micro)) for micro in own_part(trainer, batch).micro_batches]


def whole(tensor, trainer):
    return tensor.detach().to(trainer.ranks.device).full_tensor().cpu()


def against_reference(trainer, batch, model=None, base=None):
    """The largest differences of one step, in raw gradients, their norm, the loss and the weights after it."""
    config, seen, update = trainer.config, [], trainer.update
    model = model or tiny.load_model(config.model)
    if config.loss == "gspo":
        tiny.on_policy(batch, model, config.temperature)

    def trained():
        """Under the names that the reference has for them."""
        named = {name: parameter for name, parameter in trainer.policy.named_parameters() if parameter.requires_grad}
        return {f"base_model.model.{name}.default.weight": one for name, one in named.items()} if base else named

    def watched_update():
        trainer.policy.drop_gathered_weights()
        seen.append({name: whole(parameter.grad, trainer).clone() for name, parameter in trained().items()})
        return update()

    trainer.update = watched_update
    stats = step(trainer, batch)
    trainer.update = update
    weights = {name: whole(parameter, trainer) for name, parameter in trained().items()}
    errors = differences(model, batch, config, base, seen, stats, weights) if trainer.ranks.rank == 0 else None
    return share(errors, trainer.ranks.trainers_host), stats


def differences(model, batch, config, base, seen, stats, weights):
    loss, expected = reference.train_step(model, batch, config, base)
    norms = [torch.cat([gradient.flatten() for gradient in one.values()]).double().norm().item() for one in expected]
    assert all(got.keys() == wanted.keys() for got, wanted in zip(seen, expected, strict=True)) and min(norms) > 0.05
    return {
        "gradient": max(
            (got[name] - wanted[name]).abs().max().item() for got, wanted in zip(seen, expected) for name in got
        ),
        "norm": abs(stats["grad_norm"] - sum(norms) / len(norms)),
        "loss": abs(stats["loss"] - loss),
        "weights": max((weight - model.get_parameter(name)).abs().max().item() for name, weight in weights.items()),
    }


def sft_against_transformers(trainer):
    """With several turns, against transformers' own loss on a padded batch."""
    batch = tiny.with_tool_turns(tiny.make_batch([(5, [23]), (1, [14]), (12, [70]), (3, [2])]))
    samples = [sample for [sample] in batch.groups]
    tokens = [torch.tensor(sample.tokens).long() for sample in samples]
    masks = [torch.tensor([False] * len(one.prompt_tokens) + one.loss_mask.tolist()) for one in samples]
    labels = pad_sequence([one.where(mask, -100) for one, mask in zip(tokens, masks)], True, -100)
    model = tiny.load_model(trainer.config.model)
    expected = model(pad_sequence(tokens, True), labels=labels).loss
    expected.backward()
    gradients = [{name: one.grad for name, one in model.named_parameters()}]
    with patch.object(reference, "train_step", lambda *_: (expected.item(), gradients)):
        errors, _ = against_reference(trainer, batch, model)
    return {name: errors[name] for name in ("gradient", "norm", "loss")}
