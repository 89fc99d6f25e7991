"""The built-in rewards, each an ordinary reward function. answers.py finds an answer, and grader.py judges it."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from nanogrpo.environment.answers import final_answer, is_taken_back, stands_alone
from nanogrpo.environment.grader import accepted, choice_letters, is_right, respelled
from nanogrpo.tiny import search_reward


def math_reward(response: str, answer: str, prompt: str = "") -> float:
    """1 if the response's final marked answer equals `answer`, else 0. What `prompt` counts may serve as its unit."""
    given = final_answer(response, prompt)
    targets = dict.fromkeys([*accepted(str(answer)), str(answer)])
    return float(any(is_right(given, target, prompt) for target in targets) if given else 0)


def choice_reward(response: str, answer: str, prompt: str = "") -> float:
    """1 if the response's final marked answer has the letters of all the right options and no other, else 0."""
    if not (wanted := choice_letters(answer, answer)):
        raise ValueError(f"the answer {answer[:40]!r} is not the letter of an option")
    return float(choice_letters(final_answer(response, prompt) or "", f"{prompt}\n{answer}") == wanted)


def format_reward(response: str) -> float:
    """1 if the response is <think>...</think> and then <answer>...</answer>, once each and with nothing around."""
    pieces = [piece.strip() for piece in re.split(r"(</?(?:think|answer)>)", response)]
    in_order = pieces[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
    return float(in_order and not any(pieces[::4]) and bool(pieces[6]))


def overlong_penalty(response_tokens: Sequence[int], max_new_tokens: int, buffer: float | None = None) -> float:
    """DAPO's soft penalty: it falls from 0 to -1 over the last `buffer` tokens, by default a fifth of the limit."""
    buffer = max_new_tokens / 5 if buffer is None else buffer
    if not 0 < buffer <= max_new_tokens:
        raise ValueError(f"buffer must be above 0 and at most --max-new-tokens, not {buffer}")
    return max(-1.0, min(0.0, (max_new_tokens - buffer - len(response_tokens)) / buffer))


def addition_reward(response: str, answer: str) -> float:
    """1 if the last number in the response is the sum, and is no part of a longer expression."""
    response = re.sub(r"\\boxed\{([^{}]*)\}", r"\1", response)
    *_, last = None, *re.finditer(r"(?:\B-)?[0-9]+(?:\.[0-9]+)?", response)
    if not last or Decimal(last[0]) != Decimal(answer):
        return 0.0
    return float(stands_alone(response, *last.span()) and not is_taken_back(response, *last.span()))


def countdown_reward(response: str, answer: str, numbers: Sequence[int]) -> float:
    """1 if the final marked answer is arithmetic that uses each of `numbers` once and comes to `answer`."""
    # What follows the tags that the prompt asks for is a check, and so is a box with only the result.
    before, closed, after = response.rpartition("</think>")[2].rpartition("</answer>")
    text = before + closed or after
    text = respelled(final_answer(text.replace(f"\\boxed{{{answer}}}", answer)) or "")
    while len(text) <= 400 and INNERMOST_FRACTION.search(text):
        text = INNERMOST_FRACTION.sub(r"((\1)/(\2))", text)
    for written, meant in ARITHMETIC.items():
        text = text.replace(written, meant)
    if len(text) > 200 or not set(text) <= set("0123456789+-*/()= "):
        return 0.0
    sides = [side.strip() for side in text.split("=")]
    try:
        holds = all(_arithmetic(side) == int(answer) for side in sides)
    except (SyntaxError, ZeroDivisionError):
        return 0.0
    return float(holds and any(sorted(map(int, re.findall("[0-9]+", side))) == sorted(numbers) for side in sides))


def episode_reward(episode_reward: float | None) -> float:
    """What --episode returned, or what the steps or get_reward() of an --env class gave."""
    if episode_reward is None:
        raise ValueError("the episode gave no reward of its own. Return one, or name a --reward")
    return episode_reward


def no_reward(response: str) -> float:
    """For a run that learns from its --teacher alone."""
    return 0.0


BUILT_IN: dict[str, Callable[..., float]] = {
    "math": math_reward,
    "choice": choice_reward,
    "format": format_reward,
    "overlong": overlong_penalty,
    "addition": addition_reward,
    "countdown": countdown_reward,
    "search": search_reward,
    "episode": episode_reward,
    "none": no_reward,
}
CORRECTNESS = ("math", "choice", "addition", "countdown", "search")  # these compare with the row's answer

INNERMOST_FRACTION = re.compile(r"\\frac *\{([^{}]*)\} *\{([^{}]*)\}")
ARITHMETIC = {
    **{"\\times": "*", "\\cdot": "*", "\\div": "/"},
    **{"{": "(", "}": ")", "[": "(", "]": ")"},
}
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _arithmetic(text: str) -> Fraction:
    """Walks the four operations by hand: a model's text never reaches eval."""

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        raise SyntaxError("not arithmetic")

    with warnings.catch_warnings(action="ignore"):
        return value(ast.parse(text, mode="eval").body)
