"""A reward for models with random weights."""


def never_flat(response: str) -> float:
    """It differs for nearly every text, so every sample is trained on."""
    return sum(response.encode()) % 1009 / 1009
