"""What becomes of a group once it is scored. loss.select decides by its rewards; here is what surrounds that."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.sample import Group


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
    owners = torch.arange(len(samples)).repeat_interleave(torch.tensor([one.drawn_length for one in samples]))
    logprobs = torch.from_numpy(np.concatenate([one.logprobs[one.loss_mask] for one in samples]))
    zeros = torch.zeros_like(logprobs)

    def losses(rewards_by_token: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens = loss.Tokens(
            logprobs=logprobs,
            entropy=zeros,
            old_logprobs=logprobs,
            sampler_logprobs=logprobs,
            reference_logprobs=logprobs if config.kl_coef else None,
            advantages=zeros,
            sample_log_ratio=zeros,
            sample_weight=zeros + 1,
            rewards=torch.tensor(group.rewards[0]).expand_as(zeros),
            reward_parts=defaultdict(
                lambda: zeros + torch.nan,
                {
                    name: torch.tensor([one.reward_parts.get(name, np.nan) for one in samples])[owners]
                    for name in scores[0].parts
                },
            ),
            per_token=defaultdict(lambda: zeros, rewards_by_token),  # as for what only other sources have
            samples=owners,
        )
        return loss.token_losses(replace(tokens, advantages=loss.token_advantages(tokens, config)), config)[0]

    level = {name: values.mean().expand_as(values) for name, values in dense.items()}
    return not torch.allclose(losses(dense), losses(level), rtol=0, atol=0, equal_nan=True)
