"""The files of examples/loss_edits, pasted into loss.py, against their papers' formulas for one sample at a time."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

import compare
import tiny
from launch import ROOT
from nanogrpo import loss

# The file's name, and the flags that it is run with.
EDITS = {
    "rloo": {},
    "length_penalty": {},
    "sequence_mask": dict(loss="masked"),
    "cispo": dict(loss="cispo"),
    "nll": dict(loss="with_nll"),
    "gdpo": {},
    "turn_credit": {},
    "named values": dict(loss="named"),
}
REWARDS = [1.0, 0.0, 0.25], [1.0, 1.0], [0.0, 1.5, 0.5]  # the second group is flat, and passes


NAMED_VALUES = """
def named(tokens, config):
    loss, was_clipped = grpo(tokens, config)
    return loss * tokens.per_token["pair"][:, 1] * (1 + tokens.reward_parts["style"].nan_to_num()), was_clipped
LOSSES["named"] = named
"""


def source(name):
    if name == "named values":
        return NAMED_VALUES
    return (ROOT / "examples/loss_edits" / f"{name}.py").read_text()


@contextmanager
def pasted(code):
    with patch.dict(vars(loss), LOSSES=dict(loss.LOSSES), UNWEIGHTED=set(loss.UNWEIGHTED)):
        exec(code, vars(loss))
        yield


def make_batch(model):
    """Every other sample comes from a policy that liked it far more."""
    batch = tiny.on_policy(tiny.make_batch([(5, (7, 23, 9)), (1, (1, 14)), (12, (30, 2, 5))]), model, 0.8)
    random = np.random.default_rng(0)
    for group, rewards in zip(batch.groups, REWARDS):
        for index, (sample, reward) in enumerate(zip(group, rewards)):
            sample.reward = reward
            style = {"style": random.uniform(0, 0.1)} if group is not batch.groups[1] else {}
            sample.reward_parts = {"right": reward - sum(style.values()), **style}
            sample.per_token = {"pair": random.random((len(sample.logprobs), 2), np.float32)} if index != 2 else {}
            sample.per_token["progress"] = np.arange(len(sample.logprobs), dtype=np.float32) // 4 % 2 * (index - 1)
            sample.logprobs += random.normal(0.6 if index % 2 else -0.3, 0.2, len(sample.logprobs)).astype(np.float32)
    return batch


def gdpo_advantage(sample, batch):
    """Each part is standardized within its group, and their sum within the batch."""

    def standard(value, among):
        return (value - np.mean(among)) / (np.std(among, ddof=1) + 1e-6)

    sums = {
        one: sum(
            standard(value, [other.reward_parts[part] for other in group]) for part, value in one.reward_parts.items()
        )
        for group in batch.groups
        for one in group
    }
    return standard(sums[sample], list(sums.values()))


def advantage(name, sample, group):
    rewards = [other.reward for other in group]
    if name == "rloo":
        return sample.reward - np.mean([other.reward for other in group if other is not sample])
    if name == "length_penalty":
        shortest, *_, longest = sorted(len(other.logprobs) for other in group)

        def shaped(one):
            bonus = 0.5 - (len(one.logprobs) - shortest) / (longest - shortest)
            return one.reward + (bonus if one.reward >= 1 else min(0, bonus))

        return shaped(sample) - np.mean([shaped(other) for other in group])
    return (sample.reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)


def expected_gradient(name, model, batch):
    """At the first minibatch, where GRPO is REINFORCE with an importance weight. Any other name gives GRPO's."""
    total = 0
    for group in batch.groups:
        for sample in group:
            logprobs = tiny.logprobs_of(model, sample.prompt_tokens, sample.response_tokens, 0.8)
            ratio = (logprobs.detach() - torch.tensor(sample.logprobs)).exp()
            score = gdpo_advantage(sample, batch) if name == "gdpo" else advantage(name, sample, group)
            if name == "turn_credit":
                score = float(score) + torch.tensor(sample.per_token["progress"])
            factor = score * (ratio.clamp(0.8, 1.2) if name == "cispo" else ratio.clamp(max=2))
            if name == "sequence_mask" and score < 0 and -ratio.log().mean() > 0.1:
                factor = 0
            if name == "nll" and sample.reward >= 1:
                factor = factor + 0.1
            if name == "named values":
                pairs = sample.per_token.get("pair", np.zeros((len(logprobs), 2)))
                factor = factor * torch.tensor(pairs[:, 1]) * (1 + sample.reward_parts.get("style", 0))
            total -= (factor * logprobs).sum()
    tokens = sum(len(sample.logprobs) for group in batch.groups for sample in group)
    return torch.cat([part.flatten() for part in torch.autograd.grad(total / tokens, list(model.parameters()))])


def check(name, folder, plan, ranks):
    """The edited trainer's largest distance from the paper's gradient and from GRPO's, and its metrics."""
    model = tiny.load_model(folder)
    batch = make_batch(model)
    trainer = compare.trainer_for(folder, plan, ranks, **EDITS[name])
    with (
        pasted(source(name)),
        patch.object(trainer.policy, "zero_grad"),
    ):
        metrics = compare.step(trainer, batch)
    ours = dict(trainer.policy.named_parameters())
    got = torch.cat([compare.whole(ours[key].grad, trainer).flatten() for key, _ in model.named_parameters()])
    from_paper, from_grpo = ((got - expected_gradient(x, model, batch)).abs().max().item() for x in (name, "grpo"))
    return {"from paper": from_paper, "from grpo": from_grpo, "metrics": metrics}
