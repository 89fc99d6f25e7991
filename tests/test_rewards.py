"""The built-in rewards, on published labels and on the ways in which graders get fooled."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nanogrpo.rewards import (
    addition_reward,
    choice_reward,
    countdown_reward,
    format_reward,
    math_reward,
    overlong_penalty,
)

GRADED = Path(__file__).parents[3] / "shared/data/graded"


def rows(name):
    return [json.loads(line) for line in (GRADED / name).read_text().split("\n") if line]


@pytest.mark.outside_data
def test_the_maths_reward_agrees_with_published_labels():
    cases = []
    for row in rows("gsm8k_example_model_solutions.jsonl"):
        outputs = [value for value in row.values() if isinstance(value, dict)]
        cases += [(one["solution"], row["ground_truth"].split("\nA: ")[1], one["is_correct"]) for one in outputs]
    for row in rows("math_cot_sample.jsonl"):
        cases += [(response, row["answer"], label) for response, label in zip(row["response"], row["score"])]
    for row in rows("aime2024_deepscaler_outputs.jsonl"):
        cases.append((row["generated_responses"][0], row["gold_answer"], row["is_correct"]))
    differences = [(answer, label) for response, answer, label in cases if math_reward(response, answer) != label]
    assert len(cases) == 1471 and len(differences) <= 0.01 * len(cases)
    # The publisher's grader fails these, though the responses box "4:30 \text{ p.m.}" and "10000".
    assert set(differences) == {("\\text{4:30 p.m.}", False), ("10{,}000", False)}


STYLES = [
    "So it is $\\boxed{X}$.",
    "\\boxed{\\boxed{X}}",
    "\\fbox{ X }",
    "<think>\\boxed{3}</think>\n<answer> X </answer>",
    "<answer>It is \\boxed{X}.</answer>",
    "<answer>\nAnswer: X</answer>",
    "3 + 4 = 7\n#### X",
    "Therefore #### X\nI hope that helps.",
    "Answer: $X$",
    "**Final Answer:** X.",
    "**Answer: X**",
    "That is all. Answer: X",
    "answer:\n\\[\nX\n\\]",
    "Take 7.\nA: X\n",
    "\\boxed{3} is wrong. Let me redo it: \\boxed{X}",
    "\\boxed{X}\n\n#### Check 2\nIt holds.",
    "#### Answer\n\\boxed{X}",
    "\\boxed{X} and \\boxed{X}",
    "So $\\boxed{X}$.\n\n**Answer:** There are X ways to pick 2 cats.",
    "\\[x=\\boxed{3}\\]\n**Final Answer:**\n\\[\\boxed{X}\\]",
    "先得到 \\boxed{3}。所以答案是 \\boxed{X}。",
    "It goes in \\boxed{}, so \\boxed{X}, in the \\boxed notation",
    "✅ Final Answer: **X**",
]


@pytest.mark.parametrize("style", STYLES)
def test_every_style_counts(style):
    for given, answer in [("18", "18"), ("\\frac{2}{4}", "0.5")]:
        assert math_reward(style.replace("X", given), answer) == 1
        assert math_reward(style.replace("X", given), "3") == 0


@pytest.mark.parametrize(
    "response",
    [
        "",
        "18",
        "It could be 18, who knows.",
        "18 is tempting, but \\boxed{20}",
        "\\boxed{18} No, wait.\nAnswer: 20",
        "Answer: 18\nNo: \\boxed{20}",
        "\\boxed{17} or \\boxed{18}",
        "$\\boxed{17}$, $\\boxed{18}$",
        "Hence $x=\\boxed{-3}$ or $x=\\boxed{18}$.",
        "It is \\boxed{17}. Or maybe \\boxed{18}.",
        "\\boxed{17}\n\n\\boxed{18}",
        "It is \\boxed{17} if we round down and otherwise \\boxed{18}",
        "\\boxed{18}\nAnswer: It is in fact 20",
        "It is \\boxed{17}. It could also be \\boxed{18}.",
        "\\boxed{17}\n\nor\n\n\\boxed{18}",
        "\\boxed{18}\nFinal answer: the answer is 20, not 18",
        "\\boxed{18}\n<answer>It is actually twenty</answer>",
        "$\\boxed 18/2$",
        "\\boxed{17, 18}",
        "\\boxed{18 \\text{ or } 19}",
        "Answer: 17 or 18",
        "Answer: 18 or 19",
        "Answer: not 18",
        "Answer: maybe $17$, else $18$",
        "#### 17 18 19",
        "#### 10 8",
        "<think>It is \\boxed{18}",
        "<think>It is \\boxed{18}</think>I give up.",
        "It is \\boxed{18}</think>",
        "<think>a</think><think>\\boxed{18}",
        "\\boxed{18",
        "<answer>18",
        "\\boxed{}",
        "\\boxed{-18}",
        "\\boxed{180}",
        "\\boxed{18x}",
        "\\boxed{18 \\pi}",
        "A: 18\nB: 19",
        "#### Step 18\nLet us see",
    ],
)
def test_only_the_final_marked_answer_counts(response):
    assert math_reward(response, "18") == 0


@pytest.mark.parametrize(
    ("given", "answer", "right"),
    [
        ("73", "073", 1),
        ("-4", "−4", 1),
        ("1,200", "1200", 1),
        ("1 200", "1200", 1),
        ("\\$1200.00", "1,200", 1),
        ("18 \\text{ eggs}", "18", 1),
        ("She makes $18 every day", "18", 1),
        ("x = 18", "18", 1),
        ("18^\\circ", "18", 1),
        ("0.5", "1/2", 1),
        ("2", "$2$", 1),
        ("\\sqrt{8}", "2\\sqrt{2}", 1),
        ("(3, \\pi/2)", "\\left( 3, \\frac{\\pi}{2} \\right)", 1),
        ("(\\pi/2, 3)", "\\left( 3, \\frac{\\pi}{2} \\right)", 0),
        ("\\frac{\\pi}{2}", "\\left( 3, \\frac{\\pi}{2} \\right)", 0),
        ("(0, \\infty)", "[0, \\infty)", 0),
        ("\\{2, 1\\}", "\\{1, 2\\}", 1),
        ("2} and \\boxed{1", "1, 2", 1),
        ("\\text{yes}", "Yes", 1),
        ("No", "Yes", 0),
        ("\\text{(B)}", "B", 1),
        ("\\text{Yes.}", "Yes", 1),
        ("1 + 2√3", "1 + 2\\sqrt{3}", 1),
        ("√(x+1)", "\\sqrt{x+1}", 1),
        ("2.6 \\times 10^{10}", "2.6e10", 1),
        ("26000000000", "2.6e10", 1),
        ("2.6E+10", "26000000000", 1),
        ("0.000007", "7e-6", 1),
        ("2e-9", "1e-9", 0),
        ("0.0000002", "\\frac{1}{10^7}", 0),
        ("\\frac{1}{3^{60}}", "\\frac{1}{2^{70}}", 0),
        ("\\frac{1}{2^{2005}}", "\\frac{1}{2^{2004}}", 0),
        ("1 - 3^{-60}", "1 - 2^{-70}", 0),
        ("4^{-35}", "\\frac{1}{2^{70}}", 1),
        ("0.333333", "\\frac{1}{3}", 1),
        ("0.003333", "\\frac{1}{300}", 1),
        ("\\text{No Solution}", "no solution", 1),
        ("PQRS", "QSPR", 0),
        ("\\text{listen}", "silent", 0),
        ("20\\%", '["0.2", "20\\\\%"]', 1),
        ("five", '["5", "five"]', 1),
        ("6", '["5", "five"]', 0),
        ("1", "[1, 2]", 0),
        ("12345678901234567891", "12345678901234567890", 0),
    ],
)
def test_equality_is_mathematical(given, answer, right):
    assert math_reward(f"\\boxed{{{given}}}", answer) == right


def test_the_maths_reward_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_reward, "\\boxed{\\frac{3}{4}}", "0.75").result() == 1


def test_choice():
    right = ["\\boxed{B}", "\\boxed{\\text{(B)}}", "Answer: b", "Answer: **B**. Gasoline", "<answer>Option B</answer>"]
    right += ["\\boxed{B: Vitamin C}", "A: one\nB: two\nSo \\boxed{B}", "Answer: (B) two"]
    wrong = ["B", "\\boxed{C}", "\\boxed{B, C}", "\\boxed{A} or \\boxed{B}", "Answer: B. or C.", "Answer: Both"]
    wrong += ["<think>\\boxed{B}", "Answer: (B) (C)", "\\boxed{BC}"]
    assert [text for text in right + wrong if choice_reward(text, "B. Gasoline") == 1] == right
    with pytest.raises(ValueError, match="not the letter"):
        choice_reward("\\boxed{B}", "42")


def test_format():
    good = "<think>a\nb</think>\n<answer>1</answer>"
    bad = ["", f"Hi {good}", f"{good} Bye", good * 2, good.replace("\n<", "so<"), good.replace("1", " "), good[:-9]]
    assert [format_reward(text) for text in [good, f"\n{good}\n", *bad]] == [1, 1] + [0] * len(bad)


def test_the_overlong_penalty_is_dapos():
    """Equation 13 of the paper, at its limit of 20,480 tokens with a buffer of 4,096."""
    lengths = {0: 0, 16_384: 0, 16_385: -1 / 4096, 18_432: -0.5, 20_480: -1, 30_000: -1}
    assert {length: overlong_penalty(range(length), 20_480) for length in lengths} == lengths
    assert overlong_penalty(range(99), 100, buffer=4) == -0.75


def test_addition():
    scores = {
        "20 + 22 = 42.": 1,
        "42": 1,
        "42.0": 1,
        "42 = 20 + 22": 0,
        "142": 0,
        "4.42": 0,
        "-42": 0,
        "no": 0,
        "9" * 5000: 0,
    }
    assert {text: addition_reward(text, "42") for text in scores} == scores


def test_countdown():
    right = ["8 / (3 - 8/3)", "8/(3-8/3) = 24", "8 ÷ (3 − 8 ÷ 3)", "\\frac{8}{3 - \\frac{8}{3}}", "$8 \\div (3 - 8/3)$"]
    wrong = [
        "24",
        "8 * 3",
        "8 * 3 * 3 / 3",
        "8 + 8 + 3 + 3",
        "8 + 8 + 3 + 3 = 24",
        "8 / (3 - 3) + 8",
        "8 ** 8 ** 3 ** 3",
    ]
    wrong += ["8 (3) 8 3", "3 * 8 + 3 // 8", "__import__('os')", "(" * 5000, "", "8 * 3 + (8 - 3) * ()"]
    assert [text for text in right + wrong if countdown_reward(f"<answer>{text}</answer>", "24", [3, 3, 8, 8])] == right
    assert countdown_reward(right[0], "24", [3, 3, 8, 8]) == 0
