"""math-verify's verdict on two expressions, less what it is known to accept wrongly."""

import logging
import re
import threading
import warnings
from fractions import Fraction
from functools import lru_cache
from typing import Any

SYMPY_SECONDS = 3  # for each parse and comparison; an answer that takes longer is wrong
ROUNDING = 1e-3  # math-verify compares six decimals, so small numbers must also agree to this share of their size
# It drops a base, a prime and an ellipsis, and it takes \Gamma for \gamma.
OVERLOOKED = re.compile(r"(?<=[\d)])_\{?(\d+)|(')|\\l?(dots)|\\(Gamma)")


def is_equal(given: str, target: str) -> bool:
    return OVERLOOKED.findall(given) == OVERLOOKED.findall(target) and _verify(_parse(given), _parse(target))


def _verify(given: Any, target: Any) -> bool:
    from math_verify import verify

    if given is None or target is None or _is_lone_equation(given, target) or _is_lone_equation(target, given):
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
