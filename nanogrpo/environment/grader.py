"""Whether a final answer is the target. `is_right` is the place to start.

Both are respelled in one way. A lead-in and a unit are taken off, if they are known ones. Lists and grids are compared
member by member. Only two values that are plainly maths go to math-verify (symbolic.py), and all else must be the
same text.
"""

import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

from nanogrpo.environment import symbolic

MAX_ANSWER_CHARS = 1000  # a longer final answer is right only if it is the target, letter for letter
NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?")
LETTERED = re.compile(r"\(?(?P<letter>[A-Z])(?:\)?$|[:.)](?=\s|$))")  # "B", "(B)", "B: text" or "B. text"

SIGNS = {"−": "-", "⁄": "/", "×": r" \times ", "·": r" \cdot ", "÷": r" \div ", "π": r"\pi ", "∞": r"\infty "}
SIGNS |= {"≤": r" \le ", "≥": r" \ge ", "≠": r" \ne ", "±": r" \pm ", "∪": r" \cup ", "。": "."}
SPELLINGS: dict[str, Any] = {  # in this order
    r"^\{(\{*[^{}]*\}*)\}$": lambda m: m[0] if "," in m[1] else m[1],  # braces left over from a format string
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
    r"(?<!\.)\.$": "",  # a full stop
}

LEAD_IN = re.compile(
    r"""(?ix) ((so|thus|therefore|hence),?\ )?
    ( (it|that|(the|my)\ (final\ |correct\ )?(answer|result|total|sum|value|solution))\ (is|equals):?
    | it's | there\ (is|are) | we\ (get|have) )\ | (?-i:\([A-E]\))\ (?=\S)"""
)
# Each unit's spellings. A plural's s is left out.
UNITS = """
    °:degree:deg %:percent $:dollar:usd £:pound €:euro ¥:元 ₹ cent radian:rad unit /:per square:sq cubic
    mm:millimeter cm:centimeter m:meter:metre km:kilometer in:inch:inche ft:foot:feet yd:yard mi:mile mph
    mg g:gram kg:kilogram lb oz:ounce ml:mL l:L:liter:litre gallon s:sec:second min:minute h:hr:hour day week month year
    am pm N J W V A K C F Hz Pa mol 个
"""
UNIT_NAMES = {spelling: names.split(":")[0] for names in UNITS.split() for spelling in names.split(":")}
# A question may count in these, as in "how many dozens", but otherwise they change the number before them.
AMOUNTS = re.compile(r"(\w+th|third|halve|quarter|dozen|ten|hundred|thousand|\w+illion)s?")
CURRENCY = re.compile(r"\\\$|[£€¥₹]")
# What may be a unit: signs, \text{} or words, at the end.
LAST_WORDS = re.compile(r"(?:°|\\?%|[一-鿿]|\\text\{|(?<= )[^\W\d_])(?:\\text|\\cdot|\^\{?-?\d|[^\W\d_]|[ {}()/.°])*$")

FUNCTIONS = r"\\(?:begin|end)\{\w+\}|\\text\{ ?(?:or|and) ?\}|\\[a-zA-Z]+|\b(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|or|and)\b"
NOT_MATHS = re.compile(
    r"""[^-+*/^_=<>!|&'.,()\[\]{}\\\ 0-9a-zA-Zα-ωΑ-Ω]  # any other sign
    | [a-zA-Z]{4} | ^[a-zA-Z\ ()\[\]]+$ | [A-Z]\d  # a word, letters alone, or a code such as A1
    | (?<![\^_\d])\d+\ \d+(?![\d/])  # a row of numbers""",
    re.VERBOSE,
)
PARTS = re.compile(r"[^:]+(:[^:]+)+|\d+(-\d+)+|\d+/\d+/\d+")  # a time, a ratio, a range or a date


def accepted(answer: str) -> list[str]:
    """A JSON list of texts gives several answers, of which any is right. Without quotes, [1, 2] is an interval."""
    try:
        listed = json.loads(answer) if answer.startswith("[") else None
    except (ValueError, RecursionError):
        return [answer]
    return listed if listed and all(isinstance(one, str) for one in listed) else [answer]


def is_right(given: str, target: str, question: str = "") -> bool:
    if len(given) > MAX_ANSWER_CHARS:
        return given == target
    if "\n" in target.strip() and "\\begin" not in target:  # a grid
        rows = [[line.split() for line in text.strip().splitlines() if line.strip()] for text in (given, target)]
        return rows[0] == rows[1]
    given, target = respelled(given), respelled(target)
    if _as_words(given) == _as_words(target):
        return True
    if re.fullmatch(r"[A-Z](?:, ?[A-Z])*|\([A-J]\)(?: .*)?", _as_text(target)):
        return _has_the_letters(_as_text(given), _as_text(target), question)
    if lead_in := LEAD_IN.match(given):
        given = respelled(given[lead_in.end() :])

    target_value, target_unit = _value_and_unit(target)
    if _ends_in_a_factor(target) or any(map(AMOUNTS.fullmatch, target_unit)):
        target_value, target_unit = target, []
    given_value, given_unit = _value_and_unit(given)
    if given_unit != target_unit and (_ends_in_a_factor(given) or not _is_unit(given_unit, question)):
        given_value, given_unit = given, []
    if given_unit and target_unit and given_unit != target_unit:
        return False
    if _is_equal(given_value, target_value):
        return True
    if (given_unit, target_unit) == (["%"], []):
        return _is_equal(f"({given_value})/100", target_value)
    return (given_unit, target_unit) == ([], ["%"]) and _is_equal(given_value, f"({target_value})/100")


def respelled(text: str) -> str:
    """In one spelling: LaTeX for Unicode's signs, and no delimiters, bold, spacing or full stop."""
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text.strip())
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans(SIGNS))
    for written, meant in SPELLINGS.items():
        text = " ".join(re.sub(written, meant, text).split())
    return text


def _as_text(text: str) -> str:
    return " ".join(re.sub(r"\\text\{([^{}]*)\}", r"\1", text).split())


def _as_words(text: str) -> str:
    """A word's first capital does not count, nor the kind of quotes. A variable's capital does."""
    capitalized = r"(?<![\\\w])(?:[A-Z][a-z]{2,}|No|YES|NO|TRUE|FALSE)\b"
    text = re.sub(capitalized, lambda word: word[0].lower(), _as_text(text))
    return text.replace('"', "'").replace(" ,", ",").replace("', '", "','")


# Options of multiple choice.


def choice_letters(text: str, question: str = "") -> set[str]:
    """The B of "B", "(b)" or "Option B", and both letters of "A, D", "A and D" or "AD".

    Text after a letter must be that option's own, as the question has it.
    """
    text = re.sub(r"(?i)^(?:option|choice)s? ", "", _as_text(respelled(text)).replace("*", ""))
    if lead_in := LEAD_IN.match(text + " "):
        text = text if text.startswith("(") else text[lead_in.end() :]
    if re.fullmatch(r"\(?[a-zA-Z]\)?|\(?[A-J]\)?(?:(?:,? and |, ?|、| ?)\(?[A-J]\)?)*", text):
        return set(re.findall("[A-Z]", text.replace(" and ", "").upper()))
    if match := LETTERED.match(text):
        wording = text[match.end() :].strip().lower()
        as_asked = rf"(?m)(?<!\w){match['letter']}[:.)] *(.*?)(?= +\(?[A-Z][:.)] |$)"
        for option in re.findall(as_asked, question):
            if _as_text(respelled(option)).lower() == wording:
                return {match["letter"]}
    return set()


def _has_the_letters(given: str, target: str, question: str) -> bool:
    """Letters in the alphabet's order are options, and in any other a ranking. A lone r is no R."""
    letters = re.findall("[A-Z]", target)
    if "(" not in target and letters != sorted(letters):
        return re.findall(r"\w", given) == letters
    wanted = choice_letters(target, target)
    return choice_letters(given, f"{question}\n{target}") == wanted != set() and not re.fullmatch("[a-z]", given)


# Units.


def _value_and_unit(text: str) -> tuple[str, list[str]]:
    """What follows the value, as words. It is not yet known to be a unit."""
    number = re.search(r"\d|\\pi", text)
    found = LAST_WORDS.search(text, number.end()) if number else None
    end = found.start() if found else len(text)
    unit = re.sub(r"\\text|\\cdot|\.", "", " ".join([*CURRENCY.findall(text), text[end:]]))
    unit = re.sub(r"^\W*(\w+)\W*\^([23])$", lambda m: f"{'square' if m[2] == '2' else 'cubic'} {m[1]}", unit)
    words = [_unit_name(word) for word in re.findall(r"\w+|[^\w\s\\{}()]", unit)]
    return CURRENCY.sub("", text[:end]).strip(), words[1:] if words[:2] == words[:1] * 2 else words  # $5 dollars


def _unit_name(word: str) -> str:
    singular = _as_words(word).removesuffix("s") if len(word) > 2 else word
    return UNIT_NAMES.get(singular, singular)


def _ends_in_a_factor(text: str) -> bool:
    """As the h of 2 r h does, or the ab of 4 ab. A unit of one letter must be in \\text{}."""
    if found := re.search(r"\\text\{ ?([a-zA-Z])\}$", text):
        return found[1] not in UNIT_NAMES
    found = re.search(r"(?<![\\a-zA-Z.])([a-zA-Z]{1,3})(\^\d)?$", text)
    return bool(found and (len(found[1]) == 1 or not (_unit_name(found[1]) in UNIT_NAMES or found[1][-1] == "s")))


def _is_unit(words: list[str], question: str) -> bool:
    """Its words are in UNITS, or are a thing that the question counts."""
    if all(word in UNIT_NAMES or word in ("^", "-", "1", "2", "3") for word in words):
        return True
    asked = re.findall(r"\w+", question.lower())
    for start in range(len(asked)):
        phrase = asked[start : start + len(words)]
        if list(map(_unit_name, phrase)) == words:
            is_plural = re.fullmatch(r"\w{2,}[^su]s|people|children|men|women", phrase[-1])
            if asked[start - 1] in ("many", "much") or (is_plural and not any(map(AMOUNTS.fullmatch, phrase))):
                return True
    return False


# Values.


def _is_equal(given: str, target: str) -> bool:
    """Two respelled values without units."""
    if _as_words(given) == _as_words(target):
        return bool(given)
    if (wanted := _number(target)) is not None and (number := _number(given)) is not None:
        return number == wanted
    if PARTS.fullmatch(target) or ":" in given:
        separator = " ?: ?" if ":" in given + target else " ?([-/]) ?"
        return _match_in_order(re.split(separator, given), re.split(separator, target))

    (given_brackets, givens), (target_brackets, targets) = _members(given), _members(target)
    if len(givens) > 1 and len(targets) > 1:
        brackets = {given_brackets, target_brackets} - {""}
        are_numbers = not brackets and all(_is_maths(one) and re.search(r"\d|\\pi", one) for one in targets)
        if brackets == {"\\{\\}"} or are_numbers:
            return _match_one_to_one(givens, targets)
        return len(brackets) < 2 and _match_in_order(givens, targets)
    if len(givens) != len(targets) and not re.search(r"[<>]|\\[lg]eq?\b|\\in\b", given + target):
        return False  # an inequality alone can equal a pair, which is then an interval
    given, target = (text if _number(text) is None else str(_number(text)) for text in (given, target))
    return _is_maths(given) and _is_maths(target) and symbolic.is_equal(given, target)


def _number(text: str) -> Decimal | None:
    text = text.replace(" ", ",") if re.fullmatch(r"-?\d{1,3}( \d{3})+(\.\d+)?", text) else text  # 12 000
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else None


def _is_maths(text: str) -> bool:
    return not NOT_MATHS.search(re.sub(FUNCTIONS, "|", text))


def _members(text: str) -> tuple[str, list[str]]:
    """The brackets around a list, if any, and what its commas part. Anything else is its own one member."""
    if enclosed := re.fullmatch(r"(\\?[{(\[])(.*?)(\\?[})\]])", text):
        inner = _split_at_commas(enclosed[2])
        if inner and len(inner) > 1:
            return (enclosed[1] + enclosed[3]).replace("{}", "\\{\\}"), inner
    if re.search(r"[<>]|\\[lg]eq?\b", text) is None:
        text = re.sub(r",? *(?:\\text\{ ?(?:or|and) ?\}|\b(?:or|and)\b)", ",", text)
    members = []
    for member in _split_at_commas(text) or [text]:
        members += [member.replace("\\pm", sign) for sign in "+-"] if member.count("\\pm") == 1 else [member]
    return "", members


def _split_at_commas(text: str) -> list[str] | None:
    """At those outside all brackets. None if the brackets do not pair, as inside (1, 2) \\cup (3, 4)."""
    if ", " in text or re.fullmatch(rf"\w+ ?= ?{NUMBER.pattern}", text):  # then 1,000 is one number
        text = NUMBER.sub(lambda number: number[0].replace(",", ""), text)
    members, depth = [""], 0
    for sign in text:
        depth += (sign in "([{") - (sign in ")]}")
        if depth < 0:
            return None
        if sign == "," and depth == 0:
            members.append("")
        else:
            members[-1] += sign
    return [member.strip() for member in members]


def _match_in_order(givens: list[str], targets: list[str]) -> bool:
    return len(givens) == len(targets) and all(map(_is_equal, givens, targets))


def _match_one_to_one(givens: list[str], targets: list[str]) -> bool:
    left = list(targets)
    for given in givens:
        match = given if given in left else next((target for target in left if _is_equal(given, target)), None)
        if match is None:
            return False
        left.remove(match)
    return not left
