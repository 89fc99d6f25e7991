"""A whole training step written from the papers, one unpacked sample at a time, with transformers' own model."""

import copy
from contextlib import ExitStack

import torch

from tiny import distributions, load_model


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
    result = result.clamp(-config.advantage_clip, config.advantage_clip) if config.advantage_clip else result
    return [value * config.negative_weight if value < 0 else value for value in result.tolist()]


def evaluate(model, sample, config, follows_routes=True, truncates=True):
    own = drawn(sample)
    tokens = sample.response_tokens[own].tolist()
    with ExitStack() as hooks:
        if "expert routes" in sample.per_token and follows_routes and config.router_replay:
            places = [len(sample.prompt_tokens) - 1 + at for at in own]
            for layer, routes in zip(model.model.layers, torch.tensor(sample.per_token["expert routes"]).unbind(1)):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(forced_onto(routes.long(), places)))
        rows = distributions(model, sample.prompt_tokens, sample.response_tokens, config.temperature)[own]
    if "kept tokens" not in sample.per_token or not truncates:
        return rows[range(len(own)), tokens], -(rows.exp() * rows).sum(-1)
    logprobs, entropy = [], []
    for row, token, kept in zip(rows, tokens, sample.per_token["kept tokens"].tolist()):
        within = row[[token, *set(kept) - {token, -1}]].log_softmax(0)
        logprobs.append(within[0])
        entropy.append(-(within.exp() * within).sum())
    return torch.stack(logprobs), torch.stack(entropy)


def forced_onto(routes, places):
    """As in arXiv 2510.11370: the weights are the router's own softmax, over the experts given."""

    def hook(gate, inputs, output):
        logits, _, chosen = output
        chosen = chosen.clone()
        chosen[places] = routes
        assert getattr(gate, "norm_topk_prob", True)
        return logits, torch.nn.functional.linear(inputs[0], gate.weight).gather(1, chosen).softmax(-1), chosen

    return hook


def drawn(sample):
    return [at for at in range(len(sample.logprobs)) if not any(start <= at < end for start, end in sample.inserted)]


def objective(ratio, advantage, config):
    value = torch.min(ratio * advantage, ratio.clip(1 - config.clip_low, 1 + config.clip_high) * advantage)
    return value.where(advantage >= 0, value.max(config.dual_clip * advantage)) if config.dual_clip else value


def train_step(model, batch, config, base=None):
    """Returns the mean loss, and each optimizer step's gradients before clipping. The model is updated."""
    frozen = copy.deepcopy(model).requires_grad_(
        False
    )  # the weights at the step's start; with no `base`, the reference
    optimizer = torch.optim.AdamW(
        model.parameters(), config.peak_lr, config.adam_betas, config.adam_eps, config.weight_decay
    )
    episodes = zip((sample for group in batch.groups for sample in group), advantages(batch, config))
    samples = [(one, advantage) for sample, advantage in episodes for one in (*sample.earlier, sample)]
    teacher = load_model(config.teacher) if config.teacher else None
    losses, gradients = [], []
    for indices in torch.arange(len(samples)).tensor_split(config.minibatches) * config.passes:
        part = [samples[index] for index in indices if samples[index][0].finished or not config.mask_cut_off]
        tokens = sum(len(drawn(sample)) for sample, _ in part)
        loss = 0
        for sample, advantage in part:
            lengths = {"token": tokens / len(part), "sample": len(drawn(sample)), "constant": config.max_new_tokens}
            denominator = len(part) * lengths[config.loss_mean]
            (new, entropy), (old, _) = evaluate(model, sample, config), evaluate(frozen, sample, config)
            sampler = torch.tensor(sample.logprobs[drawn(sample)]).exp()
            weight = (old.exp() / sampler).clamp(max=config.importance_cap)
            advantage = torch.tensor(advantage)
            full = evaluate(model, sample, config, truncates=False)[0] if teacher or config.kl_coef else new
            if teacher:  # the policy gradient of the reverse KL, with an importance weight from the sampler
                surprise = (full - evaluate(teacher, sample, config, False, False)[0]).detach()
                scale = config.teacher_coef * (weight * new.exp() / old.exp()).detach()
                loss += (scale * surprise * (1 + full - full.detach())).sum() / denominator
            too_high = (advantage > 0) & (new.exp() > sampler + config.trust_region)
            too_low = (advantage < 0) & (new.exp() < sampler - config.trust_region)
            if config.loss == "gspo":  # one ratio for the sample, and a mean over samples
                assert (weight - 1).abs().max() < 1e-4, "the paper has no importance weight: use tiny.on_policy"
                loss -= objective((new - old).mean().exp(), advantage, config) / len(part)
            else:
                terms = weight * objective(new.exp() / old.exp(), advantage, config)
                loss -= terms[~(too_high | too_low)].sum() / denominator
            anchor = evaluate(base or frozen, sample, config, False, False)[0].detach() if config.kl_coef else old
            kl = anchor.exp() / full.exp() - (anchor - full) - 1
            loss += (config.kl_coef * weight * kl - config.entropy_coef * entropy).sum() / denominator
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        gradients.append({name: one.grad.clone() for name, one in model.named_parameters() if one.requires_grad})
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        optimizer.step()
    return sum(losses) / len(losses), gradients
