"""A whole training step written from the papers, one unpacked sample at a time, with transformers' own model."""

import copy

import torch

from tiny import distributions


def advantages(batch, config):
    result = []
    for group in batch.groups:
        rewards = torch.tensor([sample.reward for sample in group], dtype=torch.float64)
        if config.reward_clip:
            rewards = rewards.clamp(-config.reward_clip, config.reward_clip)
        result.append((rewards - rewards.mean()) / (rewards.std() + 1e-6 if config.advantage == "normalized" else 1))
    result = torch.cat(result)
    if config.whiten_advantages:
        result = (result - result.mean()) / (result.std() + 1e-6)
    return (result.clamp(-config.advantage_clip, config.advantage_clip) if config.advantage_clip else result).tolist()


def evaluate(model, sample, config):
    rows = distributions(model, sample.prompt_tokens, sample.response_tokens, config.temperature)
    own = drawn(sample)
    return rows[own, sample.response_tokens[own].tolist()], -(rows.exp() * rows).sum(-1)[own]


def drawn(sample):
    return [at for at in range(len(sample.logprobs)) if not any(start <= at < end for start, end in sample.inserted)]


def objective(ratio, advantage, config):
    value = torch.min(ratio * advantage, ratio.clip(1 - config.clip_low, 1 + config.clip_high) * advantage)
    return value.clamp(min=config.dual_clip * advantage) if config.dual_clip and advantage < 0 else value


def train_step(model, batch, config, base=None):
    """Returns the mean loss, and each optimizer step's gradients before clipping. The model is updated."""
    frozen = copy.deepcopy(model).requires_grad_(
        False
    )  # the weights at the step's start; with no `base`, the reference
    optimizer = torch.optim.AdamW(
        model.parameters(), config.peak_lr, config.adam_betas, config.adam_eps, config.weight_decay
    )
    samples = list(zip((sample for group in batch.groups for sample in group), advantages(batch, config)))
    losses, gradients = [], []
    for indices in torch.arange(len(samples)).tensor_split(config.minibatches):
        part = [samples[index] for index in indices if samples[index][0].finished or not config.mask_cut_off]
        tokens = sum(len(drawn(sample)) for sample, _ in part)
        loss = 0
        for sample, advantage in part:
            lengths = {"token": tokens / len(part), "sample": len(drawn(sample)), "constant": config.max_new_tokens}
            denominator = len(part) * lengths[config.loss_mean]
            (new, entropy), (old, _) = evaluate(model, sample, config), evaluate(frozen, sample, config)
            weight = (old.exp() / torch.tensor(sample.logprobs[drawn(sample)]).exp()).clamp(max=config.importance_cap)
            if config.loss == "gspo":  # one ratio for the sample, and a mean over samples
                assert (weight - 1).abs().max() < 1e-4, "the paper has no importance weight: use tiny.on_policy"
                loss -= objective((new - old).mean().exp(), advantage, config) / len(part)
            else:
                loss -= (weight * objective(new.exp() / old.exp(), advantage, config)).sum() / denominator
            anchor = evaluate(base, sample, config)[0].detach() if base else old
            kl = anchor.exp() / new.exp() - (anchor - new) - 1
            loss += (config.kl_coef * kl - config.entropy_coef * entropy).sum() / denominator
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: one.grad.clone() for name, one in model.named_parameters() if one.requires_grad})
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        optimizer.step()
    return sum(losses) / len(losses), gradients
