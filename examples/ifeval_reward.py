"""A reward for following instructions, on the IFEval checkers of EleutherAI's lm-evaluation-harness.

    pip install "lm-eval[ifeval]" && pip install -U chardet && python -m nltk.downloader punkt_tab
    python train.py --data input_data.jsonl --reward examples/ifeval_reward.py:follows_instructions

It reads Google's IFEval rows (`instruction_id_list` and `kwargs`) and ROLL's (a JSON `ground_truth`).
"""

import json
import random
from typing import Any

import langdetect
import nltk

try:
    nltk.data.find("tokenizers/punkt_tab")
except LookupError:  # else every worker would start the same download
    raise RuntimeError("NLTK's sentence splitter is missing. Run: python -m nltk.downloader punkt_tab") from None

from lm_eval.tasks.ifeval.utils import InputExample, test_instruction_following_strict

langdetect.DetectorFactory.seed = 0  # its guesses are random otherwise

# ROLL's checks that IFEval also has: the instruction, and IFEval's name for each of ROLL's arguments.
ROLL_CHECKS: dict[str, tuple[str, dict[str, str]]] = {
    "validate_lowercase": ("change_case:english_lowercase", {}),
    "validate_uppercase": ("change_case:english_capital", {}),
    "validate_no_commas": ("punctuation:no_comma", {}),
    "validate_quotation": ("startend:quotation", {}),
    "validate_title": ("detectable_format:title", {}),
    "validate_json_format": ("detectable_format:json_format", {}),
    "validate_two_responses": ("combination:two_responses", {}),
    "validate_end": ("startend:end_checker", {"end_phrase": "end_phrase"}),
    "verify_keywords": ("keywords:existence", {"keyword_list": "keywords"}),
    "validate_forbidden_words": ("keywords:forbidden_words", {"forbidden_words": "forbidden_words"}),
    "verify_postscript": ("detectable_content:postscript", {"postscript_marker": "postscript_marker"}),
    "validate_placeholders": ("detectable_content:number_placeholders", {"N": "num_placeholders"}),
    "verify_bullet_points": ("detectable_format:number_bullet_lists", {"N": "num_bullets"}),
    "validate_highlighted_sections": ("detectable_format:number_highlighted_sections", {"N": "num_highlights"}),
    "validate_repeat_prompt": ("combination:repeat_prompt", {"original_prompt": "prompt_to_repeat"}),
}


def follows_instructions(
    response: str,
    prompt: str,
    answer: str | None = None,
    instruction_id_list: list[str] | None = None,
    kwargs: list[dict[str, Any]] | None = None,
) -> float:
    """The share of the row's instructions that the response follows, thinking aside."""
    if not instruction_id_list or kwargs is None:
        instruction_id_list, kwargs = from_roll(answer)
    text = response.rpartition("</think>")[2].strip()
    if "<think>" in text:
        return 0.0
    random.seed(0)  # a checker draws any argument that it finds unusable, and a group must share one
    row = InputExample(key=0, instruction_id_list=instruction_id_list, prompt=prompt, kwargs=kwargs)
    followed = test_instruction_following_strict(row, text).follow_instruction_list
    return sum(followed) / len(followed)


def from_roll(answer: str | None) -> tuple[list[str], list[dict[str, Any]]]:
    if answer is None:
        raise ValueError("the row has neither instruction_id_list and kwargs, nor ROLL's ground_truth")
    check = json.loads(answer)
    if check["func_name"] not in ROLL_CHECKS:
        raise ValueError(f"IFEval has no checker for {check['func_name']}. Add one to ROLL_CHECKS, or drop these rows")
    instruction, names = ROLL_CHECKS[check["func_name"]]
    return [instruction], [{ours: check[theirs] for theirs, ours in names.items()}]
