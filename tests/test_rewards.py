"""The built-in rewards, on published labels and on the ways in which graders get fooled."""

import json
import random
import re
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

GRADED = Path(__file__).parents[2] / "shared/data/graded"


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


QUESTION = "Ann has 12 eggs, 3 times as many as Bo, or 2 fifths more. In how many ways can 2 cats be picked?"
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
    "\\boxed{X}\n\n#### 🔍 Check\nIt holds.",
    "\\boxed{X}\n\n#### 2) Проверка\nВерно.",
    "\\boxed{X}\n\n#### **检验**\n正确。",
    "最终答案：X",
    "Final Answer: We get $X$.",
    "Final Answer: The final answer is $\\boxed{X}$. I hope it is correct.",
    "\\begin{align*}\nn &= \\boxed{X} \\\\\n\\end{align*}",
    "* She has \\$\\boxed{X}, \\text{ in all}.",
    "So \\(\\text{Total} \\approx \\boxed{X} \\, \\text{m}\\)!",
    "\\boxed{X}\r\n",
    "<answer>The total is \\(X\\).</answer>",
]


@pytest.mark.parametrize("style", STYLES)
def test_every_style_counts(style):
    for given, answer in [("18", "18"), ("\\frac{2}{4}", "0.5")]:
        assert math_reward(style.replace("X", given), answer, QUESTION) == 1
        assert math_reward(style.replace("X", given), "3", QUESTION) == 0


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
        "Answer: It is $18$ or $19$.",
        "Answer: It isn't $18$.",
        "Answer: half of 18",
        "Answer: 18, or so I guess",
        "Answer: 18 million",
        "Answer: any multiple of 18",
        "Answer: anything but 18",
        "Answer: the square of 18",
        "Answer: 18 times five",
        "Answer: 18 fifths",
        "Answer: 18 more",
        "Answer: 18 or 2",
        "Answer: 18 squared",
        "Answer: 18 geese",
        "It is not \\boxed{18}.",
        "<answer>19 or \\boxed{18}</answer>",
        "<answer>\\boxed{18}, or 19</answer>",
        "\\boxed{18}\nAnswer: There are never 18 ways",
    ],
)
def test_only_the_final_marked_answer_counts(response):
    assert math_reward(response, "18", QUESTION) == 0


@pytest.mark.parametrize(
    ("given", "answer", "right"),
    [
        ("73", "073", 1),
        ("-4", "−4", 1),
        ("1,200", "1200", 1),
        ("1 200", "1200", 1),
        ("\\$1200.00", "1,200", 1),
        ("18 \\text{ eggs}", "18", 1),
        ("It is $18 per day", "18", 1),
        ("18 ways", "18", 1),
        ("date, lemon, plum", "date, lemon, plum", 1),
        ("plum, lemon, date", "date, lemon, plum", 0),
        ("act, god", "cat, dog", 0),
        ("4, 4, 6", "4, 6, 6", 0),
        ("2,000, 1,000", "1000, 2000", 1),
        ("[2, 1, 3]", "[1, 2, 3]", 0),
        ("[1,2,3]", "[1, 2, 3]", 1),
        ('["a", "b"]', '["a", "b"]', 1),
        ('["b","a"]', "['b', 'a']", 1),
        ("['a', 'b']", "['b', 'a']", 0),
        ("100200", "100 200 3", 0),
        ("B2 A1", "A1 B2", 0),
        ("1 2\n3 4\n5 6", "1 2 3\n4 5 6", 0),
        ("{18}", "18", 1),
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
    assert math_reward(f"\\boxed{{{given}}}", answer, QUESTION) == right


RIGHT = r"""
2 h r \pi | 2 \pi r h ;; 3 R^{2} | 3R^2 ;; R - r | -r + R ;; 04:05 | 4:05 ;; 1 : 2 : 3 | 1:2:3
7:10 pm | 7:10 \text{ p.m.} ;; 2 3/4 | 2.75 ;; -2\frac34 | -2.75 ;; 2¾ | \frac{11}{4} ;; 2(3) | 6 ;; 6 | 6 \text{ kg}
6 kilograms | 6 \text{ kg} ;; 6 m | 6\,\mathrm{m} ;; 9 \text{ square inches} | 9 \mbox{ inches}^2
40 degrees | 40^{\circ} ;; 110_{2} | 110_2 ;; 7 dollars | \$7 ;; £12 | 12 ;; １２ | 12 ;; 12个 | 12 ;; 12.5\% | 0.125
0.4 | 40\% ;; 40 | 40\% ;; x²+x⁻¹ | x^2 + 1/x ;; y \ge 1 | [1, \infty) ;; 12\,345 | 12345 ;; \textbf{(A)}\ 7 | 7
0.1\overline{6} | \frac16 ;; f(x) = 2x | 2x ;; 3 + 4 = 7 | 7 ;; 2x + 3 | y = 2x + 3 ;; y + x = 1 | x + y = 1
D \text{ and } A | A, D ;; C | \text{(C) } 15 ;; 2 \text{ or } 1 | 1, 2 ;; x = 1, x = 2 | 2, 1 ;; 2π | 2\pi
1,\!000 \text{ m} | 1000 ;; (0.5, 3) | (\frac12, 3)
ABD | A, B, D ;; B, A, C | B,A,C ;; 1 - 3 | 1-3 ;; 1/2/2020 | 01/02/2020 ;; 2, 1, 2 | 1, 2, 2 ;; 1, 2 | \{2, 1\}
x = \frac{2}{4} = 0.5 | \frac12 ;; \$5 \text{ dollars} | 5 \text{ Dollars} ;; 1, -1 | \pm 1
f(1) = 3 | f(1) = 3.0 ;; f(1) = 3 | 3 ;; 3 | f(1) = 3 ;; f(1) = 2, f(2) = 3 | f(2) = 3, f(1) = 2
"""
WRONG = r"""
A, B, C | B, A, C
\frac12 b | \frac12 b h ;; 4 | 4 ab ;; 4 ab | 4 ;; 6 | 6 abc ;; 5 | 5 s ;; 2 | 2\mathrm{i} ;; 3\mathbf{k} | 3
h | mg h ;; r | R ;; r - R | R - r ;; \omega | \Omega ;; r_1 | R_1 ;; rr | Rr ;; 2:30 | 1:15 ;; 3:2:1 | 3:1:2
\frac{1}{15} | 1:15 ;; 7:10 am | 7:10 pm ;; 2 3/4 | 1.25 ;; 2(3) | 5 ;; 6 \text{ g} | 6 \text{ kg}
6 \text{ m}^2 | 6 \text{ m} ;; €7 | \$7 ;; 6 \text{ km/h} | 6 \text{ km} ;; 40\% | 40^\circ ;; 3 \text{ dozen} | 3
3 | 3 \text{ million} ;; 3万 | 3 ;; 3k | 3 ;; 110_2 | 110 ;; 110_{12} | 110_{16} ;; x^2 + y^2 = 1 | 1 ;; 2x = 6 | 6
1 | xy = 1 ;; f(x) | f'(x) ;; 0.\overline{3} | 0.3 ;; 1, 2, 3, \ldots | 1, 2, 3 ;; A | A, D ;; A, B, D | A, D
y > 1 | [1, \infty) ;; x = 2, y = 1 | x = 1, y = 2 ;; 2³ | 23 ;; No | no solution ;; no solution | No
3, odd | 3, even ;; 1 \text{ and } i | 1 ;; 2 + 2 = 5 | 5 ;; x = 17 = 18 | 18 ;; \{1, 2\} | (1, 2)
(1, 2) | \{1, 2\} ;; 1, 2 | 1, 2, 2 ;; 1, 1, 2 | 1, 2 ;; 2024-01-02 | 2024-02-01 ;; 1-3 | 2-4 ;; 3/4/2020 | 6/8/2020
5 \text{ mPa} | 5 \text{ MPa} ;; 5 \text{ m/s/s} | 5 \text{ m/s} ;; \gamma | \Gamma ;; 3 | 3 axy ;; up to 18 | 18
twenty 8 | 8 ;; 3 \text{ sevenths} | 3 ;; 18 \text{ lakh} | 18 ;; cannot be 18 | 18 ;; 18以上 | 18
f(2) = 3 | f(1) = 3 ;; f(1) = 3, f(2) = 2 | f(2) = 3, f(1) = 2 ;; P(1, 2) = 0 | P(2, 1) = 0 ;; 2 g(1) | 2 g(3)
"""


def pairs(table):
    return [tuple(map(str.strip, pair.split(" | "))) for pair in re.split(";;|\n", table.strip())]


@pytest.mark.parametrize(("table", "score"), [(RIGHT, 1), (WRONG, 0)], ids=["right", "wrong"])
def test_spellings_do_not_count_and_differences_do(table, score):
    assert [(given, to) for given, to in pairs(table) if math_reward(f"\\boxed{{{given}}}", to) != score] == []


def respellings(target):
    """Other ways to write the same."""
    found = [
        f"${target}$",
        f"\\displaystyle {target}.",
        target.replace("\\frac", "\\dfrac").replace("\\text{", "\\mathrm{"),
        re.sub(r"^\\d?frac\{(\d+)\}\{(\d+)\}$", r"\1/\2", target),
        re.sub(r"^\((.*)\)$", r"\\left( \1 \\right)", target) if target.count("(") == 1 else target,
        re.sub(r" *([-+=]) *", r" \1 ", target),
        re.sub(r"\^2(?!\d)", "²", target).replace("\\pi", "π").replace("^\\circ", "°").replace("-", "−"),
        target.translate(str.maketrans("0123456789", "０１２３４５６７８９")),
        re.sub(r"^([1-9]\d{0,2})(\d{3})$", r"\1{,}\2", target),
        re.sub(r"^(-?\d+)$", r"x = \1.0", target),
    ]
    return sorted(set(found) - {target})


def corruptions(target, rng):
    """By kind, one change that makes it another answer."""
    found = {"factor": re.sub(r"(?<=[\w}]) ?(?<![a-zA-Z])(?:[a-z]|\\pi|\\sqrt\{\d+\})$", "", target)}
    if digits := list(re.finditer(r"\d", target)):
        at = rng.choice(digits).start()
        found["digit"] = target[:at] + rng.choice([d for d in "23456789" if d != target[at]]) + target[at + 1 :]
    found["unit"] = re.sub(r"(?<=[\d}] )\\(?:text|mbox)\{ [a-z]+\}|\^\\circ|\\%", r"\\text{ yards}", target)
    found["case"] = re.sub(
        r"(?<![a-zA-Z\\.])(?<!text\{ )[a-zA-Z](?![a-zA-Z.])", lambda m: m[0].swapcase(), target, count=1
    )
    found["order"] = re.sub(r"^((?:\\left)?[(\[])([^,]+),([^,]+?)(,|(?:\\right)?[)\]])", r"\1\3,\2\4", target)
    found["order"] = re.sub(r"^(\d+):(\d+)", r"\2:\1", found["order"])
    return {kind: text for kind, text in found.items() if text != target}


KINDS_OF_TARGET = r"""
A ;; -A ;; A00B ;; A.B ;; \frac{A}{B} ;; -\frac{A\sqrt{C}}{B} ;; A\frac{1}{B} ;; A\sqrt{C} ;; A + B\pi ;; A - Bi ;; A t
A \pi r h ;; AR^2 + Br ;; x^2 - Ax + B ;; y = Ax + B ;; Ax + By = C ;; (A, B) ;; (A, -B, C) ;; [-A, B) ;; A, B ;; A:B
(-\infty, A) \cup (9B, \infty) ;; A \text{ m} ;; A \text{ cm}^2 ;; A^\circ ;; A\% ;; \$A.50 ;; 10C_9 ;; A \times 10^{-C}
\begin{pmatrix} A \\ B \end{pmatrix} ;; x \le A
"""


def test_a_target_scores_in_other_spellings_and_never_when_changed():
    rng = random.Random(0)
    kinds = set()
    for [target] in pairs(KINDS_OF_TARGET) * 2:
        numbers = [*rng.sample(range(11, 99), 2), rng.choice([2, 3, 5, 7])]
        target = target.translate(dict(zip(b"ABC", map(str, numbers))))
        assert [one for one in respellings(target) if not math_reward(f"\\boxed{{{one}}}", target)] == [], target
        changed = corruptions(target, rng)
        assert [one for one in changed.values() if math_reward(f"\\boxed{{{one}}}", target)] == [], target
        kinds |= changed.keys()
    assert kinds == {"factor", "digit", "unit", "case", "order"}


EXPRESSIONS = r"""
-X ;; X/2 ;; 1/X ;; 2X ;; 2 X ;; X^2 ;; 2^X ;; X + 1 ;; 1 - X ;; \sqrt{X} ;; \frac{X}{3} ;; \frac{3}{X} ;; X \times 10^3
3 \cdot X ;; X!/2 ;; |X| ;; (X, 2) ;; X\pi ;; Xx ;; x X ;; \log X ;; 0.X ;; X.5 ;; X,000 ;; n > X ;; X_2 ;; −X ;; X²
"""


def test_a_box_that_is_a_part_of_an_expression_never_scores():
    for [expression] in pairs(EXPRESSIONS):
        for frame in "So $E$.", "\\[\nE\n\\]", "<answer>So E</answer>", "Answer: \\(E\\)":
            response = frame.replace("E", expression.replace("X", "\\boxed{18}"))
            assert math_reward(response, "18") == 0, response
            assert math_reward(frame.replace("E", "\\boxed{18}"), "18") == 1


def test_a_scrambled_grid_or_list_never_scores_unless_it_is_numbers_with_commas():
    rng = random.Random(0)
    words = "cat act dog god tea eat plum lump a b X Y".split()
    for _ in range(300):
        rows, columns = rng.randint(1, 3), rng.randint(2, 4)
        kind = rng.choice([list("0123456789"), ["100", "250", "-3", "0.5", "999"], words])
        between, around = rng.choice([" ", ", ", ","]), rng.choice(["{}", "[{}]", "({})"])

        def written(cells, rows=rows, between=between, around=around):
            return "\n".join(around.format(between.join(cells[row::rows])) for row in range(rows))

        cells = rng.choices(kind, k=rows * columns)
        scrambled = rng.sample(cells, len(cells))
        is_unordered = rows == 1 and kind is not words and between == ", " and around == "{}"
        assert math_reward(f"<answer>{written(cells)}</answer>", written(cells)) == 1
        if scrambled != cells and (rows, between, around) != (1, ",", "{}"):
            assert math_reward(f"<answer>{written(scrambled)}</answer>", written(cells)) == is_unordered, written(cells)


def test_the_maths_reward_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(math_reward, "\\boxed{\\frac{3}{4}}", "0.75").result() == 1


def test_choice():
    right = ["\\boxed{B}", "\\boxed{\\text{(B)}}", "Answer: b", "Answer: **B**. Gasoline", "<answer>Option B</answer>"]
    right += ["\\boxed{B: two}", "A: one\nB: two\nSo \\boxed{B}", "Answer: (B) two", "\\boxed{{B}}"]
    wrong = ["B", "\\boxed{C}", "\\boxed{B, C}", "\\boxed{A} or \\boxed{B}", "Answer: B. or C.", "Answer: Both"]
    wrong += ["<think>\\boxed{B}", "Answer: (B) (C)", "\\boxed{BC}"]
    wrong += ["Answer: B. or maybe C", "Answer: (B) and also (C)", "Answer: B: one; C: two", "Answer: B. Or C"]
    wrong += ["Answer: B. is wrong", "Answer: B: one", "It is not \\boxed{B}"]
    assert [text for text in right + wrong if choice_reward(text, "B. Gasoline", "A: one\nB: two") == 1] == right
    several = ["A, D", "DA", "(A) and (D)", "A} and \\boxed{D", "A", "A, B, D", "A or D"]
    assert [choice_reward(f"\\boxed{{{text}}}", "A, D") for text in several] == [1, 1, 1, 1, 0, 0, 0]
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
        "84/42": 0,
        "20 + 42": 0,
        "anything but 42": 0,
        "41 or 42": 0,
        "$-\\boxed{42}$": 0,
        "The sum of 20 and 22 is **42**!": 1,
        "20+22=42": 1,
        "no": 0,
        "9" * 5000: 0,
    }
    assert {text: addition_reward(text, "42") for text in scores} == scores


def test_countdown():
    right = ["8 / (3 - 8/3)", "8/(3-8/3) = 24", "8 ÷ (3 − 8 ÷ 3)", "\\frac{8}{3 - \\frac{8}{3}}", "$8 \\div (3 - 8/3)$"]
    right += ["\\dfrac{8}{3 - \\tfrac{8}{3}}", "\\dfrac {8} {3 - 8/3}"]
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
    assert countdown_reward("<answer>8 \\div \\dfrac{2}{6}</answer>", "24", [2, 6, 8]) == 1


def test_countdown_takes_an_equation_either_way_round_and_a_check_after_it():
    scores = {
        "<answer>20 = (9 - 4) * 4</answer>": 1,
        "<answer>(9 - 4) * 4 = 5 * 4 = 20</answer>": 1,
        "<answer>(9 - 4) * 4</answer> Check: \\boxed{5 \\times 4 = 20}": 1,
        "\\boxed{(9 - 4) \\cdot 4}, which gives \\boxed{20}": 1,
        "<answer>9 + 4 + 4 = 5 * 4 = 20</answer>": 0,
        "<answer>(9 - 4) * 4 = 21</answer>": 0,
        "<answer>20 = 20</answer>": 0,
        "<answer>(9 - 4) * 4</answer> No: <answer>9 + 4 + 4</answer>": 0,
        "<think><answer>(9 - 4) * 4</answer>": 0,
    }
    assert {text: countdown_reward(text, "20", [4, 9, 4]) for text in scores} == scores
