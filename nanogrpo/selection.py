"""What becomes of a group once it is scored. loss.select decides by its rewards; here is what surrounds that."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.sample import Group, Sample


def outcome_of(group: Group, config: Config) -> str:
    """Returns "kept", "flat", "out_of_band" or "failed"."""
    if len(group.rewards) < len(group.samples):
        return "failed"
    outcome = loss.select(group.rewards, config)
    if outcome == "flat" and (config.teacher or _loss_reads_dense_rewards(group, config)):
        return loss.select(group.rewards, replace(config, keep_flat_groups=True))
    return outcome


def _loss_reads_dense_rewards(group: Group, config: Config) -> bool:
    """Whether the loss in use changes when each dense reward of this group is replaced by its mean."""
    scores = [group.scores[id] for id in group.samples]
    names = set.intersection(*(set(score.per_token) for score in scores))
    dense = {name: torch.from_numpy(np.concatenate([score.per_token[name] for score in scores])) for name in names}
    if all(values.min() == values.max() for values in dense.values()):
        return False

    samples = group.sequences
    level = {name: values.mean().expand_as(values) for name, values in dense.items()}
    losses = [_losses_without_advantage(samples, one, config)[0] for one in (dense, level)]
    return not torch.allclose(losses[0], losses[1], rtol=0, atol=0, equal_nan=True)


def have_gradient(samples: list[Sample], config: Config) -> NDArray[np.bool_]:
    """For samples whose advantage is 0, whether the loss in use teaches them anything all the same."""
    per_token = {name: np.concatenate([one.per_token[name] for one in samples]) for name in samples[0].per_token}
    losses, tokens = _losses_without_advantage(
        samples, {name: torch.from_numpy(one) for name, one in per_token.items()}, config
    )
    gradients = torch.autograd.grad(losses.sum(), [tokens.logprobs, tokens.entropy], materialize_grads=True)
    return np.isin(np.arange(len(samples)), tokens.samples[(gradients[0] != 0) | (gradients[1] != 0)])


def _losses_without_advantage(
    samples: list[Sample], per_token: dict[str, torch.Tensor], config: Config
) -> tuple[torch.Tensor, loss.Tokens]:
    """Runs loss.py with no model. The policies' log-probs are the sampler's, each moved a little."""
    owners = torch.arange(len(samples)).repeat_interleave(torch.tensor([one.drawn_length for one in samples]))
    logprobs = torch.from_numpy(np.concatenate([one.logprobs[one.loss_mask] for one in samples]))
    zeros = torch.zeros_like(logprobs)
    parts = {
        name: torch.tensor([one.reward_parts.get(name, np.nan) for one in samples]) for name in samples[0].reward_parts
    }
    columns = {name: torch.tensor([one.columns[name] for one in samples]) for name in samples[0].columns}
    step = 1 + max(one.version for one in samples)
    tokens = loss.Tokens(
        logprobs=(logprobs - 0.02).requires_grad_(),
        entropy=(zeros + 1).requires_grad_(),
        old_logprobs=logprobs - 0.01,
        sampler_logprobs=logprobs,
        reference_logprobs=logprobs if config.kl_coef else None,
        advantages=zeros,
        sample_log_ratio=zeros - 0.01,
        sample_weight=zeros + 1,
        rewards=torch.tensor([one.reward for one in samples])[owners],
        reward_parts=defaultdict(lambda: zeros + torch.nan, {name: one[owners] for name, one in parts.items()}),
        per_token=defaultdict(lambda: zeros, per_token),  # as for what only other sources have
        samples=owners,
        step=step,
        columns=defaultdict(lambda: zeros + torch.nan, {name: one[owners] for name, one in columns.items()}),
    )
    return loss.token_losses(replace(tokens, advantages=loss.token_advantages(tokens, config)), config)[0], tokens
