"""The algorithm, from rewards to the number that is minimized. docs/algorithm.md has the formulas.

    select            which groups are trained on
    advantages        what each sample's reward says about it
    counts            which samples' tokens enter the loss
    token_advantages  what each token is credited with
    token_losses      the loss of each token
    mean_weights      how those are averaged

Nothing here depends on packing or parallelism: the loss sees whole samples, at least one, with no padding.

It differs from the GRPO paper in two ways. By default every token of an optimizer step weighs the same, as in DAPO. And
the ratio is taken against the weights at the start of the step, while a capped importance weight and a trust region
answer for the sampler, whose weights may be older and whose kernels differ.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanogrpo.config import Config
from nanogrpo.sample import Sample


def limited(rewards: list[float], config: Config) -> NDArray:
    limit = config.reward_clip or np.inf
    return np.clip(rewards, -limit, limit)


def select(rewards: list[float], config: Config) -> str:
    """Dynamic sampling. Returns "kept", or the reason to drop the group, which one for the next prompt then replaces.

    A flat group is one of zero variance: its rewards are all equal, so its advantages are 0.
    """
    if np.ptp(limited(rewards, config)) == 0 and not config.keep_flat_groups:
        return "flat"
    lowest, highest = config.pass_rate
    pass_rate = sum(reward >= config.pass_reward for reward in rewards) / len(rewards)
    return "kept" if lowest <= pass_rate <= highest else "out_of_band"


def group_advantages(rewards: NDArray, lengths: NDArray, config: Config) -> NDArray:
    """GRPO's baseline is the mean reward of a prompt's own samples. `lengths` are those of their responses."""
    rewards = rewards - rewards[0]  # equal rewards become exactly 0, which subtracting their mean does not ensure
    centered = rewards - rewards.mean()
    if config.advantage == "normalized" and centered.any():
        return centered / (rewards.std(ddof=1) + 1e-6)
    return centered


def advantages(groups: list[list[Sample]], config: Config) -> NDArray:
    """One for each sample of a batch. An episode is one sample here, however many sequences it has."""
    by_group = []
    for group in groups:
        rewards = limited([sample.reward for sample in group], config)
        lengths = np.array([sum(one.drawn_length for one in sample.sequences) for sample in group])
        by_group.append(group_advantages(rewards, lengths, config))
    result = np.concatenate(by_group)
    if config.whiten_advantages and result.any():  # their mean is 0 already
        result /= result.std(ddof=1) + 1e-6
    limit = config.advantage_clip or np.inf
    return np.where(result < 0, config.negative_weight, 1) * result.clip(-limit, limit)


def counts(sample: Sample, config: Config) -> bool:
    """A sample that does not count leaves the loss and its denominator. Its reward still shapes the baseline."""
    return sample.finished or not config.mask_cut_off


@dataclass(frozen=True)
class Tokens:
    """The response tokens of some whole samples, one sample after another. Every tensor is [tokens].

    Tokens that a tool or an environment added are not among them.
    """

    logprobs: Tensor  # under the weights being trained; has a gradient
    entropy: Tensor  # likewise
    old_logprobs: Tensor  # under the weights at the start of the step
    sampler_logprobs: Tensor  # as the engine sampled them
    reference_logprobs: Tensor | None  # under the frozen model, if --kl-coef is set
    advantages: Tensor  # from token_advantages, which is given those of the token's sample
    sample_log_ratio: Tensor  # the mean of logprobs - old_logprobs over the token's sample; no gradient
    sample_weight: Tensor  # times this, a token's loss is averaged within its sample first, whatever --loss-mean is
    rewards: Tensor  # of the token's sample
    reward_parts: dict[str, Tensor]  # likewise, by function; NaN where a function did not score it
    per_token: dict[str, Tensor]  # the samples' named arrays, each [tokens, ...]; 0 where a sample lacks one
    samples: Tensor  # the token's sample, counted from 0
    teacher_logprobs: Tensor | None = None  # if --teacher is set
    untruncated_logprobs: Tensor | None = None  # under top-p or top-k, if there is a reference or a teacher
    step: int = 0  # counted from 1
    columns: dict[str, Tensor] = field(default_factory=dict)  # the numbers in the sample's row; NaN where it lacks one
    metrics: dict[str, Tensor] = field(default_factory=dict)  # the mean of what a loss puts here is logged as loss/NAME

    def sample_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sample. It passes gradients on."""
        return torch.zeros_like(values).index_add(0, self.samples, values)[self.samples]

    def sample_mean(self, values: Tensor) -> Tensor:
        return self.sample_sum(values) / self.sample_sum(torch.ones_like(values))

    @property
    def full_logprobs(self) -> Tensor:
        """Over the whole vocabulary, as the reference's and the teacher's are. They have a gradient."""
        return self.logprobs if self.untruncated_logprobs is None else self.untruncated_logprobs

    @property
    def kl(self) -> Tensor:
        """An estimate of KL(policy, reference) that is never negative."""
        if self.reference_logprobs is None:
            return torch.zeros_like(self.logprobs)
        log_ratio = bounded(self.reference_logprobs - self.full_logprobs)
        return log_ratio.exp() - log_ratio - 1


def token_advantages(tokens: Tokens, config: Config) -> Tensor:
    """In GRPO each token gets its sample's advantage."""
    return tokens.advantages


def bounded(log_ratio: Tensor) -> Tensor:
    """An overflow times an advantage of 0 would be NaN."""
    return log_ratio.clamp(-20, 20)


def clipped(ratio: Tensor, advantages: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic loss, and where the clip took the gradient away."""
    unclipped = -ratio * advantages
    loss = torch.maximum(unclipped, -ratio.clamp(1 - config.clip_low, 1 + config.clip_high) * advantages)
    if config.dual_clip:
        loss = torch.where(advantages < 0, torch.minimum(loss, -config.dual_clip * advantages), loss)
    return loss, loss != unclipped


def grpo(tokens: Tokens, config: Config) -> tuple[Tensor, Tensor]:
    ratio = bounded(tokens.logprobs - tokens.old_logprobs).exp()
    return clipped(ratio, tokens.advantages, config)


def gspo(tokens: Tokens, config: Config) -> tuple[Tensor, Tensor]:
    # Each token takes its sample's ratio as its value, and its own share of that ratio's gradient.
    ratio = (bounded(tokens.sample_log_ratio) + (tokens.logprobs - tokens.logprobs.detach())).exp()
    loss, was_clipped = clipped(ratio, tokens.advantages, config)
    return loss * tokens.sample_weight, was_clipped


def sft(tokens: Tokens, config: Config) -> tuple[Tensor, Tensor]:
    """Cross-entropy. Its samples are the data's own answers: see supervised.py."""
    return -tokens.logprobs, torch.zeros_like(tokens.logprobs, dtype=torch.bool)


def distillation(tokens: Tokens, teacher_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy, teacher). Its gradient pushes a token up by as much as the teacher likes it better."""
    own = tokens.full_logprobs
    ratio = (bounded(tokens.logprobs - tokens.old_logprobs).detach() + (own - own.detach())).exp()
    return ratio * (own.detach() - teacher_logprobs)


def importance_weight(tokens: Tokens, config: Config) -> Tensor:
    """Truncated importance sampling, from the sampler to the weights at the start of the step."""
    return (tokens.old_logprobs - tokens.sampler_logprobs).exp().clamp(max=config.importance_cap)


def beyond_trust_region(tokens: Tokens, config: Config) -> Tensor:
    """DPPO's mask: the probability is already far from the sampler's, on the side to which the advantage pushes it."""
    moved = tokens.logprobs.detach().exp() - tokens.sampler_logprobs.exp()
    return (moved * tokens.advantages.sign() > config.trust_region) & (config.loss not in UNWEIGHTED)


# The choices for --loss. Each returns a loss for every token, and which tokens it clipped.
LOSSES = {"grpo": grpo, "gspo": gspo, "sft": sft}
# Those named here get neither the importance weight nor the trust region. They have their own, or need none.
UNWEIGHTED = {"sft"}


def token_losses(tokens: Tokens, config: Config) -> tuple[Tensor, Tensor]:
    loss, was_clipped = LOSSES[config.loss](tokens, config)
    weight = importance_weight(tokens, config)
    if config.loss not in UNWEIGHTED:
        loss = loss * weight * ~beyond_trust_region(tokens, config)
    if config.kl_coef:
        loss = loss + config.kl_coef * weight * tokens.kl
    if tokens.teacher_logprobs is not None:
        loss = loss + config.teacher_coef * weight * distillation(tokens, tokens.teacher_logprobs)
    if config.entropy_coef:
        loss = loss - config.entropy_coef * tokens.entropy
    return loss, was_clipped


def mean_weights(lengths: Tensor, tokens: int, samples: int, config: Config) -> Tensor:
    """The weight of one token of each sample. `tokens` and `samples` are all that count in the optimizer step."""
    if config.loss_mean == "sample":  # the GRPO paper: within each sample, and then over samples
        return 1 / (samples * lengths)
    if config.loss_mean == "constant":  # Dr. GRPO: no sample's length changes any weight
        return torch.full_like(lengths, 1 / (samples * config.max_new_tokens))
    return torch.full_like(lengths, 1 / tokens)  # DAPO
