"""Reward functions that tiny random models can earn."""

import itertools
import time

CALLS = itertools.count()


def varied(response_tokens):
    """Leaves practically no group flat."""
    return sum(int(token) for token in response_tokens) % 1009 / 1009


def slow(response_tokens):
    time.sleep(0.25)
    return varied(response_tokens)


def constant():
    return 0.7


def zero():
    return 0.0


def broken():
    raise ValueError("the grader is down")


def varied_at_first(response_tokens):
    return varied(response_tokens) if next(CALLS) < 40 else 0.0


def low_tokens(response_tokens):
    """A random model earns 0.2, and can soon learn more."""
    return sum(token < 64 for token in response_tokens) / len(response_tokens)


def flat_if_odd(response_tokens, answer):
    return 0.0 if int(answer) % 2 else varied(response_tokens)


def go_on():
    return "Go on."
