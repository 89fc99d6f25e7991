# Credit for each turn: a token also gains what the dense reward `progress` gave its turn.
def token_advantages(tokens: Tokens, config: Config) -> Tensor:
    return tokens.advantages + tokens.per_token["progress"]
