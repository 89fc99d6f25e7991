"""For the built-in rewards: finding a response's final answer, and comparing it with a target."""

import json
import logging
import re
import threading
import unicodedata
import warnings
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import groupby
from typing import Any

# Finding the final answer.

BRACE = re.compile(
    r"\\(?:boxed|fbox)(?: ?\{| +(?P<bare>-?[0-9.]*[0-9])(?= *(?:\$|\\[])]|\.?(?:\n|\Z))))|\\.|[{}]", re.S
)
SENTENCE_END = re.compile(r"(?i)[.!?]\s|。|\n[ \t]*\n|final answer")
BETWEEN_LISTED = re.compile(r"(?i)^\W*and\b|\b(?:or|also|alternatively|maybe|perhaps|possibly|could|might)\b")
# A Markdown heading has words, perhaps after a symbol or its number, and text under them.
HEADING = r"[^\w\n\\$]{0,8}(?:[0-9]{1,2}[^\w\s]{1,2}[ *]{0,3})?(?:[^\W\d]{2}|[一-鿿]).{0,200}\n\s{0,9}\S"
LINE_MARK = re.compile(
    r"^(?:[^\w\n]|_){0,12}(?i:(?:the )?(?:final |correct )?answer|(?:最终)?答案)[* ]{0,3}[:：]"
    r"|(?<=[.!,] )\*{0,2}(?:Final [Aa]nswer|Answer)\*{0,2}:"
    rf"|(?<!#)####(?!#|{HEADING})"
    r"|^A:(?=.{0,1000}\Z)",  # anywhere but on the last line, this is the first of a list of options
    re.MULTILINE,
)


def final_answer(response: str) -> str | None:
    """The last answer marked by \\boxed{}, <answer>, ####, "Answer:" or "A:", outside the model's thinking."""
    text = response.rpartition("</think>")[2].rstrip()
    if "<think>" in text:
        return None
    marks: list[tuple[int, str]] = []  # where each kind of mark last starts, and what it holds
    if found := boxes(text):
        marks.append((found[-1][0], ", ".join(last_boxes(text, found))))
    before, closed, _ = text.rpartition("</answer>")
    if closed and (start := before.rfind("<answer>")) >= 0:
        marks.append((start, before[start + len("<answer>") :]))
    if lines := list(LINE_MARK.finditer(text)):
        rest = text[lines[-1].end() :].partition("</answer>")[0]
        filled = (line for line in rest.split("\n") if line.strip("* \t\r") not in ("", "\\[", "$$"))
        said = next(filled, "").lstrip("* \t")
        if not (found and _restates(said, marks[0][1])):
            marks.append((lines[-1].start(), said))
    return max(marks)[1].strip() if marks else None


def boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each closed \\boxed{} that has no other inside it, in one pass."""
    found: list[tuple[int, int, str]] = []
    opened: list[re.Match[str]] = []
    for brace in BRACE.finditer(text):
        if brace["bare"]:  # \boxed 6
            found.append((brace.start(), brace.end(), brace["bare"]))
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if opening[0] != "{" and not (found and found[-1][0] > opening.start()):
                found.append((opening.start(), brace.end(), text[opening.end() : brace.start()]))
        elif brace[0].endswith("{") and brace[0] != "\\{":
            opened.append(brace)
    return found


def last_boxes(text: str, found: list[tuple[int, int, str]]) -> list[str]:
    """The last box, and those that make one answer with it: a list, which hedging cannot turn into a right one."""
    first = len(found) - 1
    while first and _joins_boxes(text[found[first - 1][1] : found[first][0]]):
        first -= 1
    return list(filter(None, dict.fromkeys(content.strip() for _, _, content in found[first:])))


def _joins_boxes(between: str) -> bool:
    """They are in one sentence, or the second one's offers it as another possibility."""
    sentences = SENTENCE_END.split(between)
    if len(sentences) == 1 or not any(map(str.isalpha, between)):
        return True
    worded = [sentence for sentence in sentences if any(map(str.isalpha, sentence))]
    return bool(worded and BETWEEN_LISTED.search(worded[-1]))


def _restates(said: str, boxed: str) -> bool:
    """As "There are 15 ways to pick 2" does 15. Such a sentence leaves the box as the answer."""
    words = [word.strip(".,*$()") for word in said.split()]
    if sum(word.isalpha() and len(word) > 1 for word in words) < 3 or CHANGES_A_NUMBER.search(said):
        return False
    numbers = set(NUMBER.findall(boxed))
    return numbers <= set(NUMBER.findall(said)) if numbers else _as_words(boxed) in _as_words(" ".join(words)).split()


# Comparing two answers. Each is respelled in one way, and split into a value and a unit. Only values that are
# neither words nor plain numbers go to math-verify, and not where it would overlook a difference.

MAX_ANSWER_CHARS = 1000  # a longer final answer is right only if it is the target, letter for letter
SYMPY_SECONDS = 3  # for each parse and comparison; an answer that takes longer is wrong
ROUNDING = 1e-3  # math-verify compares six decimals, so small numbers must also agree to this share of their size

NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")
LETTERED = re.compile(r"\(?(?P<letter>[A-Z])(?:\)?$|[:.)](?=\s|$))")  # "B", "(B)", "B: text" or "B. text"
SECOND_GUESS = re.compile(r"(?:^|[,;/]|\b(?i:or|and|also|maybe|perhaps)) ?\(?[A-Z](?:[:.)]|$)")
# Letters that are no product of variables, as ab, axy and mgh are.
SHORT_WORD = r"no|is|be|to|of|in|[ckm]m|kg|ml|ft|lbs?|oz|hrs?|mph|sq|[ap]\.?m"
WORD = rf"(?i:(?!a?b?c?x?y?z?(?!\w))(?=[a-z]*[aeiou])[a-z]{{3,}}|{SHORT_WORD})\b"
CHANGES_A_NUMBER = re.compile(
    r"""(?ix) n't | ^\W*(?:text\W*)?and\b | [十百千万亿或] | 以[上下] | \b(?:
    not|no|cannot|never|wrong|except|or|maybe|perhaps                                     # denials and hedges
    | than|least|most|over|under|above|below|up\ to                                       # bounds
    | plus|minus|negative|twice|double|triple|squared|cubed|sqrt|root|factorial|reciprocal  # operations
    | pi|(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp|mod|(?:multiple|power|divisor)s?\ of
    | half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths                          # other numbers
    | (?:twen|thir|for|fif|six|seven|eigh|nine)ty|dozen|(?:hundred|thousand|lakh|crore|\w+illion)(?:th)?s?
    )\b"""
)
SIGNS = {"−": "-", "⁄": "/", "×": r" \times ", "·": r" \cdot ", "÷": r" \div ", "π": r"\pi ", "∞": r"\infty "}
SIGNS |= {"≤": r" \le ", "≥": r" \ge ", "≠": r" \ne ", "±": r" \pm ", "∪": r" \cup ", "。": "."}
SPELLINGS: dict[str, Any] = {  # in this order
    r",\\! *|\{,\}": ",",  # 1{,}000
    r"(?<!\\)\\[,;:! ]|\\q?quad|~|\s": " ",  # spacing
    r"\\(?:left|right|displaystyle)\b": "",  # sizes
    r"\*\*(?![\d(])|^[*` ]+|[*`]+(?=\.?$)|(?<= )\*\*": "",  # Markdown, but not 2**3
    r"^([^$]*)(?<!\\)\$(?=\d[^$]*$)": r"\1\\$",  # a lone $ is a dollar
    r"(?<!\\)(?:\$|\\[][()])": "",  # the delimiters of maths
    r"\\[dt]frac": r"\\frac",
    r"\\frac *(?:(\d)|\{(\d+)\}) *(?:(\d)|\{(\d+)\})": r"\\frac{\1\2}{\3\4}",  # \frac12
    r"√ *(?:\(([^()]*)\)|([\d.]+|\w))": r"\\sqrt{\1\2}",  # √2, √(x+1)
    r"\^ *(?:\\circ|\{\\circ\})|\\degree": "°",
    r"([_^])\{(\d)\}(?!\d)": r"\1\2",  # x^{2}
    r"\\(?:text(?:bf|rm|it)?|mathrm|mbox) *\{": r"\\text{",
    r"\\mathbf *\{([^{}]*)\}|^\\text\{([^{}]*)\}|\\text\{( *\d[^{}]*)\}": r"\1\2\3",  # a font around the value
    r"(?<![\w.])\.(?=\d)": "0.",  # .5
    r"(?<![\d.,] )(?<![\d.,^_])\d{1,3}(?: +\d{3})+(?![\d/])": lambda m: m[0].replace(" ", ""),  # 12 000
    r"(?<!\.)\.$": "",  # a full stop
}
CURRENCY = re.compile(r"\\\$|[£€¥₹]")
# The words before a value, as in "The total is 5", or the letter of its option.
LEAD_IN = re.compile(rf"(?:[A-Za-z']+,? )*{WORD}[,:]? (?=[-\d(\[\\£€¥₹]|[a-z] ?=)|\([A-E]\) (?=\S)")
UNIT = re.compile(
    r"(?:°|\\?%|[一-鿿]|\\text\{ ?(?:[mgshlLNJWVAKCF]\b|\(?[^\W\d]{2}|[ap]\.m)|"  # how one starts
    rf"(?<= ){WORD}|, (?=[a-z' ]*\b{WORD}))(?:\\text|\\cdot|\^\{{?-?\d|[^\W\d_]|[ {{}}()/.,'°])*$"
)
UNIT_NAMES = {
    **{"°": "degree", "%": "percent", "$": "dollar", "£": "pound", "€": "euro", "per": "/", "metre": "m", "meter": "m"},
    **{"centimeter": "cm", "kilometer": "km", "kilogram": "kg", "gram": "g", "feet": "ft", "foot": "ft"},
    **{"inche": "in", "inch": "in", "hour": "h", "minute": "min", "second": "s", "sq": "square"},
}
# math-verify drops a base, a prime and an ellipsis, and it takes \Gamma for \gamma.
OVERLOOKED = re.compile(r"(?<=[\d)])_\{?(\d+)|(')|\\l?(dots)|\\(Gamma)")
DATE_OR_RANGE = re.compile(r"\d+(?:-\d+)+|\d+/\d+/\d+")


def accepted(answer: str) -> list[str]:
    """A JSON list of texts gives several answers, of which any is right. Without quotes, [1, 2] is an interval."""
    try:
        listed = json.loads(answer) if answer.startswith("[") else None
    except (ValueError, RecursionError):
        return [answer]
    return listed if listed and all(isinstance(one, str) for one in listed) else [answer]


def choice_letters(text: str) -> set[str]:
    """The B of "B", "(b)", "Option B" or "B. some text", and both letters of "A, D", "A and D" or "AD"."""
    text = re.sub(r"(?i)^(?:option|choice)s? ", "", _as_text(text).replace("*", ""))
    if re.fullmatch(r"\(?[a-zA-Z]\)?|\(?[A-J]\)?(?:(?:,? and |, ?|、| ?)\(?[A-J]\)?)*", text):
        return set(re.findall("[A-Z]", text.replace(" and ", "").upper()))
    match = LETTERED.match(text)
    if match is None or SECOND_GUESS.search(text[match.end() :]):
        return set()
    return {match["letter"]}


def is_understood(target: str) -> bool:
    """Whether `math_reward` knows what a target means. If not, only the same text scores."""
    value, _ = _value_and_unit(respelled(target))
    if re.search(WORD, re.sub(r"\\begin\{\w+\}|\\end\{\w+\}|\\[a-zA-Z]+|\b(?:and|or)\b", "", value)):
        return len(value.split()) <= 3
    return all(NUMBER.fullmatch(part) or _parse(part.strip()) is not None for part in value.split(":"))


def is_right(given: str, target: str) -> bool:
    """As words, as options' letters, or as a value and a unit, which one side may leave out."""
    if len(given) > MAX_ANSWER_CHARS:
        return given == target
    if _as_words(given) == _as_words(target):
        return True
    if re.fullmatch(r"[A-Z](?:, ?[A-Z])*|\([A-J]\)(?: .*)?", _as_text(target)):
        return _has_the_letters(_as_text(given), _as_text(target))
    given = respelled(given)
    if (lead_in := LEAD_IN.match(given)) and not CHANGES_A_NUMBER.search(lead_in[0]):
        given = given[lead_in.end() :]
    given_value, given_unit = _value_and_unit(given)
    target_value, target_unit = _value_and_unit(respelled(target))
    if given_unit and target_unit and given_unit != target_unit:
        return False
    if _is_equal(given_value, target_value):
        return True
    if (given_unit, target_unit) == ("percent", ""):
        return _is_equal(f"({given_value})/100", target_value)
    return (given_unit, target_unit) == ("", "percent") and _is_equal(given_value, f"({target_value})/100")


def _has_the_letters(given: str, target: str) -> bool:
    """Letters in the alphabet's order are options, and in any other a ranking. A lone r is no R."""
    letters = re.findall("[A-Z]", target)
    if "(" not in target and letters != sorted(letters):
        return re.findall(r"\w", given) == letters
    return choice_letters(given) == choice_letters(target) != set() and not re.fullmatch("[a-z]", given)


def respelled(text: str) -> str:
    """In one spelling: LaTeX for Unicode's signs, and no delimiters, bold, spacing or full stop."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(SIGNS))
    for written, meant in SPELLINGS.items():
        text = " ".join(re.sub(written, meant, text).split())
    return text


def _as_text(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r"\1", respelled(text)).split())


def _as_words(text: str) -> str:
    """A word's capitals do not count, but a variable's do."""
    return re.sub(rf"(?<![\\\w])(?=(?:[A-Z][a-z]+|[A-Z]+)\b){WORD}", lambda word: word[0].lower(), _as_text(text))


def _value_and_unit(text: str) -> tuple[str, str]:
    """What would change the value, such as "thousand" or "or more", stays a part of it."""
    number = re.search(r"\d|\\pi", text)
    found = UNIT.search(text, number.end()) if number else None
    end = found.start() if found and not CHANGES_A_NUMBER.search(found[0]) else len(text)
    unit = re.sub(r"\\text|\\cdot|\.", "", " ".join([*CURRENCY.findall(text), text[end:]]))
    unit = re.sub(r"^\W*(\w+)\W*\^2$", r"square \1", unit)
    names = map(_unit_name, re.findall(r"\w+|[^\w\s\\{}()]", unit))
    return CURRENCY.sub("", text[:end]).strip(), " ".join(name for name, _ in groupby(names))  # "$5 dollars" has one


def _unit_name(word: str) -> str:
    singular = _as_words(word).removesuffix("s") if len(word) > 2 else word
    return UNIT_NAMES.get(singular, singular)


def _is_equal(given: str, target: str) -> bool:
    """Two respelled values without units."""
    if given == target:
        return bool(given)
    if NUMBER.fullmatch(given) and NUMBER.fullmatch(target):
        return Decimal(given.replace(",", "")) == Decimal(target.replace(",", ""))
    if all(_as_words(text).replace(" ", "").isalpha() for text in (given, target)):
        return _as_words(given) == _as_words(target)  # math-verify would multiply the letters, in any order
    if ":" in given + target or DATE_OR_RANGE.fullmatch(target):  # it would work out 2:30 and 1-3
        separator = " ?: ?" if ":" in given + target else " ?([-/]) ?"
        givens, targets = re.split(separator, given), re.split(separator, target)
        return len(givens) == len(targets) and all(map(_is_equal, givens, targets))
    if OVERLOOKED.findall(given) != OVERLOOKED.findall(target):
        return False
    if "\\{" in (given[:2], target[:2]) and "(" in (given[:1], target[:1]):  # a set is no point
        return False
    return _verify(_parse(given), _parse(target))


def _verify(given: Any, target: Any) -> bool:
    """math-verify's verdict on two SymPy objects, less what it is known to accept wrongly."""
    from math_verify import verify

    if given is None or target is None or _is_lone_equation(given, target) or _is_lone_equation(target, given):
        return False
    members = [len(side._unsorted_args) for side in (given, target) if hasattr(side, "_unsorted_args")]
    if len(set(members)) > 1:  # 1, 2, 2 has a double root
        return False
    names = [{str(symbol) for symbol in side.free_symbols} for side in (given, target)]
    if {name.lower() for name in names[0] - names[1]} & {name.lower() for name in names[1] - names[0]}:
        return False  # it would take r for R
    given = _with_calls_as_symbols(given)
    target = _with_calls_as_symbols(target)
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it would print every answer that times out
    with warnings.catch_warnings(action="ignore"):
        is_equal = verify(
            target, given, numeric_precision=100, allow_set_relation_comp=True, timeout_seconds=_seconds()
        )
        return bool(is_equal) and _agree_in_size(given, target)


def _with_calls_as_symbols(value: Any) -> Any:
    """math-verify would take f(2) = 3 for f(1) = 3."""
    from sympy import Symbol, evaluate, sstr
    from sympy.core.function import AppliedUndef

    calls = [call for call in value.atoms(AppliedUndef) if not call.free_symbols]
    if not calls:
        return value  # `evaluate` would empty SymPy's cache
    with evaluate(False):  # no time limit holds here, so nothing may be worked out
        return value.xreplace({call: Symbol(sstr(call, order="none")) for call in calls})


def _is_lone_equation(one: Any, other: Any) -> bool:
    """Whether only `one` is an equation that does more than name a value.

    math-verify would take x + y = 1 and 2 + 2 = 1 for 1, as it rightly does x = 1.
    """
    from sympy import Eq
    from sympy.core.function import AppliedUndef

    def names_a_value(left: Any, right: Any) -> bool:
        return left.is_Symbol or isinstance(left, AppliedUndef) or (left.is_number and _verify(right, left))

    return not other.atoms(Eq) and not all(names_a_value(*equation.args) for equation in one.atoms(Eq))


def _agree_in_size(given: Any, target: Any) -> bool:
    """To math-verify, all numbers near 0 are equal."""
    given, target = (getattr(side, "rhs", side) for side in (given, target))
    if not all(getattr(side, "is_number", False) for side in (given, target)):
        return True
    try:
        return bool(abs(target.evalf()) > 0.005 or abs((given - target).evalf()) <= ROUNDING * abs(target.evalf()))
    except TypeError:  # sympy cannot give it a size
        return True


NOTATIONS: dict[str, Any] = {  # of numbers, which the parser would misread
    r"((?<![\w.^_])\d+|\)) ?(?=\((?:\d|\\frac))": r"\1 \\cdot ",  # 2(3), which it would add
    r"(?<![\w.])(\d+\.?\d*)[eE]\+?(-?)0*(\d{1,3})(?![\w.])": r"(\1 \\times 10^{\2\3})",  # 2e-3
    r"(?<![\w.^_/])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))": r"(\1 + \\frac{\2\4}{\3\5})",  # 3 1/2
    r"(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}": lambda m: (  # 0.1\overline{6}
        f"({Fraction(f'{m[1]}.{m[2]}0') + Fraction(int(m[3]), (10 ** len(m[3]) - 1) * 10 ** len(m[2]))})"
    ),
    r"(?<![\^_\d])(\d+) (?=\d)": r"\1, ",  # 10 8, which it would add
}


@lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    """A SymPy object, or None. math-verify's own `parse` would lower capitals, and take a last h or t for a unit."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify.errors import TimeoutException
    from math_verify.grader import should_treat_as_complex
    from math_verify.utils import timeout

    for written, meant in NOTATIONS.items():
        text = re.sub(written, meant, text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return timeout(_seconds())(latex2sympy)(
                text,
                is_real=not should_treat_as_complex(text),
                normalization_config=NormalizationConfig(malformed_operators=True, nits=True),
                conversion_config=ConversionConfig(lowercase_symbols=False),
            )
    except (Exception, TimeoutException):  # the parser raises plain Exceptions
        return None


def _seconds() -> int | None:
    """math-verify keeps time with a signal, which only a process's main thread may use."""
    return SYMPY_SECONDS if threading.current_thread() is threading.main_thread() else None
