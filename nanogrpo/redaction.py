"""An option's text, as in judge.py:score,api_key=abc, is shown and stored only if it is plainly harmless.

Any other may be a key, whatever its name, so a digest stands for it. That still tells two experiments apart.
"""

import hashlib
import json
import os
import re
from functools import cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

NEXT_OPTION = r",\s*([\w-]+)="  # any other comma belongs to a value
FROM_ENVIRONMENT = "env:"
PLAINLY_HARMLESS = re.compile(
    r"""[-+]? (\d{1,9} (\.\d{0,17})? | \.\d{1,17}) ([eE][-+]?\d{1,3})?  # a number
    | [A-Za-z_]{0,12}  # a truth value, or a short plain word
    | env:[A-Z_][A-Z_0-9]*  # the name of a variable
    | \#[0-9a-f]{8} | .*\*\*\*.*  # a digest, or what version 0.2 stored in place of a key""",
    re.VERBOSE,
)
FUNCTION = r":\w+(\(\))?"
NAME_OF_A_THING = rf"[\w.~ +/-]*({FUNCTION})?"  # a file, a hub name, or a function in a file
# A source's options are nanogrpo's own, and none of them takes a key.
SOURCE_OPTIONS = (
    *("weight", "reward", "reward_weight", "name", "env", "tools", "episode"),  # a built-in task takes only these
    *("split", "subset", "prompt_key", "answer_key", "encoding", "decimal", "answers", "lists"),
)
FLAGS_WITH_OPTIONS = ("data", "eval_data", "reward", "tools", "env", "episode", "engine_args")

_stand_ins: dict[str, str] = {}  # by each text that this process must not give out


def digest(text: str, length: int = 8) -> str:
    return "#" + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def is_harmless(text: str) -> bool:
    return bool(PLAINLY_HARMLESS.fullmatch(text)) or os.path.exists(text)


def private_values(flag: str, spec: str) -> list[str]:
    """The texts in one value of such a flag that are not harmless."""
    if flag == "engine_args":
        return [text for text in _texts_in(json.loads(spec)) if not is_harmless(text)]
    thing, *rest = re.split(NEXT_OPTION, spec)
    is_named = re.fullmatch(NAME_OF_A_THING, thing) or os.path.exists(re.sub(rf"{FUNCTION}$", "", thing))
    ours = SOURCE_OPTIONS if flag.endswith("data") else ()
    values = [value for key, value in zip(rest[::2], rest[1::2]) if key.lower().replace("-", "_") not in ours]
    return [value for value in values if not is_harmless(value)] + ([] if is_named else [thing])


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for inner in (value.values() if isinstance(value, dict) else value) for text in _texts_in(inner)]
    return [json.dumps(value)[1:-1]] if isinstance(value, str) else []


def public_spec(flag: str, spec: str) -> str:
    for value in sorted(private_values(flag, spec), key=len, reverse=True):
        whole_value = rf'(?:^|(?<=[="])){re.escape(value)}(?=$|"|{NEXT_OPTION})'
        spec = re.sub(whole_value, digest(value), spec)
    return spec


def public(flags: dict[str, Any]) -> dict[str, Any]:
    """As they may be printed and stored."""
    shown = dict(flags)
    for flag in filter(flags.get, FLAGS_WITH_OPTIONS):
        specs = flags[flag]
        shown[flag] = public_spec(flag, specs) if isinstance(specs, str) else [public_spec(flag, one) for one in specs]
    return shown


def was_stored_as(spec: str, stored: str) -> bool:
    """Whether a run's record can be of this spec. Version 0.2 stored *** for whatever looked like a key."""
    pieces, stored_pieces = re.split(NEXT_OPTION, spec), re.split(NEXT_OPTION, stored)
    return len(pieces) == len(stored_pieces) and all(
        old == digest(new) or re.fullmatch(".+".join(map(re.escape, old.split("***"))), new, re.DOTALL)
        for new, old in zip(pieces, stored_pieces)
    )


def hide(secret: str, stand_in: str) -> None:
    """From now on `redact` replaces it, and each piece that an error may quote alone, as KEY of "Bearer KEY"."""
    pieces = re.findall(r"[\w-]{6,}", f"{secret} {unquote(secret)}")
    in_a_url = [escape(secret, errors="replace") for escape in (quote, quote_plus)]
    for text in secret, repr(secret)[1:-1], *in_a_url, *(piece for piece in pieces if not is_harmless(piece)):
        _stand_ins[text] = stand_in


def hide_options(flags: dict[str, Any]) -> None:
    for flag in filter(flags.get, FLAGS_WITH_OPTIONS):
        for spec in [flags[flag]] if isinstance(flags[flag], str) else flags[flag]:
            for value in private_values(flag, spec):
                hide(value, digest(value))


def hide_environment() -> None:
    """Clients take their keys from there, and quote them in errors."""
    for name, value in os.environ.items():
        _hide_variable(name, value)


@cache
def _hide_variable(name: str, value: str) -> None:
    is_list_of_paths = any(map(os.path.exists, value.split(os.pathsep)))
    if len(value) >= 8 and not is_harmless(value) and not is_list_of_paths:
        _stand_ins[value] = FROM_ENVIRONMENT + name


def redact(text: str) -> str:
    """All that is printed, and all that users' code raises or logs, passes here before it is cut."""
    for secret in sorted(_stand_ins, key=len, reverse=True):
        if secret and secret in text:
            is_short = len(secret) < 6  # it may be a part of any word
            pattern = rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" if is_short else re.escape(secret)
            text = re.sub(pattern, _stand_ins[secret], text)
    return text
