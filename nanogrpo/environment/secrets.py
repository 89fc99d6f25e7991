"""Finds the keys and passwords in a spec such as judge.py:score,api_key=abc, so that none is printed or stored."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator
from urllib.parse import quote, quote_plus, unquote

from nanogrpo.errors import UserError

MASK = "***"
NEXT_OPTION = r",\s*([\w-]+)="  # any other comma belongs to a value

# Of a name in snake case.
SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|authorization|(api|access|auth)(key|token))$"
    r"|(^|_)(auth|bearer|cookie|jwt|pw|pwd|sig|token)$"
    r"|(^|_)api_?key_(?!env|file|name|path|var)"
    r"|(^|_)(api|access|account|app|auth|client|license|master|private|secret|subscription)_keys?(_id)?$"
    r"|(^|_)(anthropic|azure|deepseek|gemini|hf|judge|openai|openrouter|wandb)_key$"
)
NAMES_A_TOKEN = re.compile(r"(^|_)(answer|bos|cls|end|eos|eot|mask|max|min|pad|per|sep|start|stop|think|unk)_token$")
LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{12})\S{16,}|(sk-|hf_)\S+")

# Where a secret may stand in one option. One that has no name here is a secret under any.
NAMED_VALUES = [
    re.compile(r"^,?\s*(?P<name>[\w-]+)=(?P<value>.+)", re.DOTALL),
    re.compile(r"[?&;](?P<name>[\w-]+)=(?P<value>[^&#\s]+)"),  # a URL's query
    re.compile(r"""(["'])(?P<name>[\w-]+)\1\s*:\s*(["'])(?P<value>(?:\\.|(?!\3).)+)\3"""),  # headers, as an object
    re.compile(r"""(["'])(?P<name>[\w-]+)\1\s*:\s*(?P<value>\d+|\[[^]]*\])"""),  # a number or a list in one
    re.compile(r"=(?P<name>[\w-]+): *(?P<value>.+)"),  # a header, as a line
    re.compile(r"(?P<name>)://(?P<value>[^/\s:]+:(?!\d+/)\S+|[^/\s]+)@"),  # a URL's user and password
    re.compile(r"(?P<name>)(?<![\w/.-])(?P<value>(?:sk-|xai-|hf_|gsk_|ghp_|AIza)[\w-]{20,})(?![\w/.-])"),  # as issued
]


def without_secrets(text: str) -> str:
    """The spec with its secret values masked. Specs that differ only in those give the same text."""
    return "".join(option for option, _ in _masked_options(text))


def _secrets_in(text: str) -> set[str]:
    """The spec's secret values, in each spelling that a library's error may give them."""
    mended = re.sub(r"\s+(?=[\w-]+=)", ",", text)  # a spec that is refused for lack of a comma has secrets too
    values = {value for spec in (text, mended) for _, found in _masked_options(spec) for value in found}
    values |= {re.split(r"[ :]", value.strip(), maxsplit=1)[-1] for value in values}  # Bearer KEY, user:PASSWORD
    spellings = (str, unquote, quote, quote_plus, lambda one: repr(one)[1:-1], lambda one: json.dumps(one)[1:-1])
    return {spell(value.strip("\"' \n")) for value in values for spell in spellings} - {""}


def redact(text: str, secrets: Collection[str]) -> str:
    """Any text, such as an exception's, without these values. Do it before the text is cut."""
    for secret in sorted(secrets, key=len, reverse=True):
        is_short = len(secret) < 6  # it may be a part of any word
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])" if is_short else re.escape(secret), MASK, text)
    return text


def secrets_of_environment() -> set[str]:
    """Clients take their keys from there, and quote them in errors. PWD and its like hold paths."""
    named = {value for name, value in os.environ.items() if _is_secret(name, value)}
    return {value for value in named if len(value) >= 8 and not value.startswith("/")}


@contextlib.contextmanager
def hiding_secrets(specs: Collection[str]) -> Iterator[set[str]]:
    """Gives the secrets of these specs, and takes them out of any refusal."""
    secrets = {secret for spec in specs for secret in _secrets_in(spec)}
    try:
        yield secrets
    except UserError as error:
        raise UserError(redact(str(error), secrets)) from None


def _masked_options(text: str) -> Iterator[tuple[str, list[str]]]:
    """Each option as it may be shown, and the values that were taken out of it."""
    starts = [0, *(found.start() for found in re.finditer(NEXT_OPTION, text))]
    for start, end in zip(starts, [*starts[1:], len(text)]):
        option = text[start:end]
        values = []
        for pattern in NAMED_VALUES:
            for found in reversed(list(pattern.finditer(option))):
                if not found["name"] or _is_secret(found["name"], found["value"]):
                    values.append(found["value"])
                    option = option[: found.start("value")] + MASK + option[found.end("value") :]
        yield option, values


def _is_secret(name: str, value: str) -> bool:
    """Most names that end with "key" are a column's, so there the value decides."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().rstrip("_0123456789")
    if name.endswith("key") and name not in ("prompt_key", "answer_key") and LOOKS_RANDOM.fullmatch(value):
        return True
    return bool(SECRET_NAME.search(name)) and not NAMES_A_TOKEN.search(name)
