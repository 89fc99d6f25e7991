"""From an answer's cell to the target that a response is compared with."""

import re
from decimal import Decimal

import numpy as np

from nanogrpo.rewards import NUMBER, boxes, final_answer, last_boxes

# What R, pandas, databases and spreadsheets write where there is no value.
MISSING = {"NA", "N/A", "<NA>", "NaN", "nan", "NULL", "null", "#N/A", "#DIV/0!", "#VALUE!", "#NAME?", "#REF!", "#NUM!"}
COMMA_NUMBER = re.compile(r"-?\d{1,3}(?:\.\d{3})+(?:,\d+)?|-?\d+,\d+")
UNIT_IN_BRACKETS = re.compile(r"([-\d.,/: ]*\d) \(([A-Za-z][A-Za-z ./]+(?:\^?[23²³])?|[mgsL%$])\)")


def marked_target(solution: str, remarks: list[str]) -> str | None:
    """The final answer of a worked solution."""
    last_line = solution.rpartition("\n")[2]
    if "####" in last_line or (last_line.startswith(("A:", "Answer:")) and last_line != solution):
        target = final_answer(last_line)
        return target.replace(",", "") if target and NUMBER.fullmatch(target) else target
    if solution.endswith("</answer>") and (tagged := final_answer(solution[solution.rfind("<answer>") :])):
        return tagged
    if not (found := boxes(solution)):
        return None
    listed = last_boxes(solution, found)
    if len(listed) > 1:
        remarks.append("the solution ends with several boxes, and the target is the list of them")
    if any(content.strip() not in listed for _, _, content in found):
        remarks.append("the solution has earlier boxes, which are no part of the target")
    return ", ".join(listed)


def without_float_noise(text: str) -> str:
    """A float32's 0.1 is printed as 0.10000000149011612, and the sum of 0.1 and 0.2 as 0.30000000000000004."""
    if not re.fullmatch(r"-?\d*\.\d{9,30}(?:e-\d\d)?", text) or Decimal(repr(float(text))) != Decimal(text):
        return text
    number = float(text)
    is_float32 = abs(number) < 2**23 and float(np.float32(number)) == number
    shortest = Decimal(str(np.float32(number)) if is_float32 else f"{number:.15g}").normalize()
    is_noise = len(Decimal(text).as_tuple().digits) >= 15 and len(shortest.as_tuple().digits) <= 8
    return format(shortest, "f") if is_noise else text


def with_unit_as_text(text: str) -> str:
    """ASDiv writes 14 (jars), which as maths is a product."""
    found = UNIT_IN_BRACKETS.fullmatch(text)
    if found is None:
        return text
    return {"$": f"\\${found[1]}", "%": f"{found[1]}\\%"}.get(found[2], f"{found[1]} \\text{{ {found[2]}}}")


def with_decimal_point(text: str) -> str:
    """For a file that writes 1234.5 as 1.234,5."""
    return text.replace(".", "").replace(",", ".") if COMMA_NUMBER.fullmatch(text) else text


def may_have_decimal_comma(target: str) -> bool:
    """0,5 is a half in much of the world, and a list of two numbers in MATH. 1,200 is taken for thousands."""
    return "," in target and bool(COMMA_NUMBER.fullmatch(target)) and not NUMBER.fullmatch(target)
