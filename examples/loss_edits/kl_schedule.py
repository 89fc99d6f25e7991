# A KL weight that falls from --kl-coef to 0 over the first 100 steps.
steady_token_losses = token_losses


def token_losses(tokens: Tokens, config: Config) -> tuple[Tensor, Tensor]:
    loss, was_clipped = steady_token_losses(tokens, config)
    spent = config.kl_coef * min((tokens.step - 1) / 100, 1)
    return loss - spent * importance_weight(tokens, config) * tokens.kl, was_clipped
