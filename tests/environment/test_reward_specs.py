"""The options after a reward's name: their types, and the secrets among them."""

import enum
import re
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from test_scoring import scorer

from nanogrpo.config import Config
from nanogrpo.data.sources import load_data
from nanogrpo.environment.episode import UsersCode
from nanogrpo.environment.imports import explain
from nanogrpo.environment.reward_specs import load_rewards, split_options
from nanogrpo.errors import UserError
from nanogrpo.redaction import hide_options, public, public_spec, redact, was_stored_as
from nanogrpo.sample import Setup


@pytest.fixture(autouse=True)
def no_secrets_yet(monkeypatch):
    monkeypatch.setattr("nanogrpo.redaction._stand_ins", {})


class Mode(enum.Enum):
    QUICK = 1


def mine(
    response: "Unimported",  # noqa: F821
    text: str = "",
    count: int = 0,
    share: float = 0,
    strict: bool = True,
    limit: int | None = 5,
    label: str | None = "",
    either: int | str = 0,
    quoted: "str" = None,
    noted: Annotated[str, "a note"] = None,
    level: Literal["1", 2] = 2,
    words: tuple[str, ...] = (),
    table: dict | None = None,
    path: Path | None = None,
    ratio: Fraction = Fraction(1),
    mode: Mode = Mode.QUICK,
    fallback: Mode | None = None,
    version="1.0",
    verbose=False,
    scale=1,
    max_len=None,
    k=0,
    K=0,
    **more,
): ...


def options(text):
    return load_rewards({"a": (f"{__name__}:mine,{text}",)})["a"][0].options


TYPED = {
    **{f"text={text}": text for text in ("1.10", "007", "None", "true", "[1]", "a,b", "")},
    **{"count=007": 7, "count=1e3": 1000, f"count={10**40 + 1}": 10**40 + 1, "share=1": 1.0, "share=inf": float("inf")},
    **{"strict=False": False, "strict=false": False, "strict=0": False, "strict=no": False, "strict=TRUE": True},
    **{"limit=None": None, "limit=null": None, "limit=3": 3, "label=None": None, "label=1.10": "1.10"},
    **{"either=3": 3, "either=3.5": "3.5", "quoted=007": "007", "quoted=None": None, "noted=1": "1"},
    **{"level=1": "1", "level=2": 2, 'words=["a","b"]': ("a", "b"), "words=('a',)": ("a",), 'table={"a":1}': {"a": 1}},
    **{"path=1.10": Path("1.10"), "ratio=1/3": Fraction(1, 3), "mode=QUICK": Mode.QUICK, "mode=1": Mode.QUICK},
    **{"version=1.10": "1.10", "verbose=False": False, "scale=0.5": 0.5, "scale=.5": 0.5, "max_len=None": None},
    **{"other=False": False, "other=None": None, "other=007": "007", "other=none": "none", "other=[1]": [1]},
    **{f"text={text}": text for text in ("{{1}}", '{{"a": 1}}', "{[1]: 2}", "[" * 5000)},
    **{"fallback=QUICK": Mode.QUICK, "fallback=None": None},
    **{"other=FALSE": False, "max_len=TRUE": True},
}


def test_an_option_arrives_as_the_type_that_its_parameter_asks_for():
    for text, expected in TYPED.items():
        [value] = options(text).values()
        assert (value, type(value)) == (expected, type(expected)), text


@pytest.mark.parametrize(
    "text",
    [
        "count=1.5",
        "count=true",
        "ratio=1/0",
        "table={[1]:2}",
        "count=inf",
        "share=half",
        "strict=maybe",
        "verbose=2",
        "limit=x",
        "level=3",
        'words="ab"',
    ],
)
def test_an_option_of_another_type_is_refused(text):
    with pytest.raises(UserError, match="takes {} as .*, and not {}".format(*map(re.escape, text.split("=")))):
        options(text)


def test_a_rewards_keys_keep_their_case_and_a_sources_do_not():
    assert options("K=3,k=4,topN=5,Max-Len=6,n-gram=7") == {"K": 3, "k": 4, "topN": 5, "max_len": 6, "n_gram": 7}
    assert split_options("a.csv,Answer-Key=Gold") == ("a.csv", [("answer_key", "Gold")])


@pytest.mark.parametrize(
    "value",
    [
        "sk-abc", "hunter2", "Bearer abc", "postgres://me:pw@db/a", '{"password": 1}', "correcthorsebatterystaple",
        "12345678901234567890", "a, b",
    ],
)  # fmt: skip
@pytest.mark.parametrize("name", ["api_key", "pass", "x"])
def test_a_digest_stands_for_any_text_that_is_not_plainly_harmless(name, value):
    spec = f"judge.py:score,{name}={value},weight=2"
    shown = public_spec("reward", spec)
    assert re.fullmatch(rf"judge.py:score,{name}=#\w{{8}},weight=2", shown) and public_spec("reward", shown) == shown
    assert was_stored_as(spec, shown) and not was_stored_as(spec.replace(value, value + "x"), shown)


def test_harmless_text_is_shown():
    for value in "5", "-0.25", "1e-3", "true", "None", "gold", "last_line", "env:MY_KEY", __file__, "":
        assert public_spec("reward", spec := f"a.py:f,token={value}") == spec
    assert public_spec("data", spec := "owner/set,name=aime2024,reward=a.py:f") == spec
    engine_args = public({"engine_args": '{"hf_token": "hf_9x", "a": {"b": ["eager", 1]}}'})["engine_args"]
    assert re.fullmatch(r'{"hf_token": "#\w{8}", "a": {"b": \["eager", 1\]}}', engine_args)


def test_an_option_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame")
    assert options("text=env:MY_KEY") == {"text": "sesame"} and redact("401 for sesame") == "401 for env:MY_KEY"
    with pytest.raises(UserError, match="env:NO_SUCH_KEY, but that variable is not set"):
        options("text=env:NO_SUCH_KEY")


KEY = "Zq8/x+Lw3Rr7"
JUDGE = """
from urllib.parse import quote_plus
def judge(response, api_key, url):
    return eval(response)
def fail(text):
    raise ValueError(text)
def refuses(api_key: str):
    fail("." * 295 + api_key)
def echoes(api_key):
    return "." * 73 + api_key
def counts(response, api_key: int): ...
"""


def test_nothing_that_a_reward_raises_returns_or_logs_shows_a_secret(tmp_path, capfd):
    (tmp_path / "judge.py").write_text(JUDGE)
    responses = ["fail(api_key)", "fail('.' * 295 + api_key)", "fail('?key=' + quote_plus(api_key))", "fail(url)"]
    responses += ["fail('wrong password ' + url[11:18])", "'.' * 73 + api_key", "dict(score=1, sent=[api_key, url])"]
    with scorer([f"{tmp_path}/judge.py:judge,api_key={KEY},url=https://me:hunter2@judge.example"]) as score:
        for one in score(*responses):
            assert "#" in str(one) and "Zq8" not in str(one) and "hunter2" not in str(one)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "spec", ["refuses,@", "echoes(),@", "counts,@", "judge,@,weight=heavy", "judge,@,extra=1", "judge;@", "judge @"]
)
def test_no_refusal_shows_a_secret(tmp_path, monkeypatch, spec):
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "judge.py").write_text(JUDGE)
    with pytest.raises(UserError) as refusal:
        load_rewards({"a": (f"{tmp_path}/judge.py:" + spec.replace("@", f"api_key={KEY}"),)})
    assert "Zq8" not in redact(str(refusal.value))


@pytest.mark.parametrize("spec", ["https://me:@@@hub.example/a.jsonl", "a.jsonl token=@@", "a.py:f api_key=@@"])
def test_nor_does_that_of_a_source_or_a_tool(spec):
    spec = spec.replace("@@", KEY, 1)
    tokenizer = SimpleNamespace(chat_template=None)
    hide_options({"data": [spec], "tools": [spec]})
    for load in lambda: load_data(Config(data=(spec,)), tokenizer), lambda: UsersCode(Setup((spec,))):
        with pytest.raises(UserError) as refusal:
            load()
        assert "Zq8" not in redact(str(refusal.value))


def test_an_error_does_not_quote_a_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("ANY_NAME", KEY)
    monkeypatch.setenv("PWD", __file__)
    assert explain(ValueError(f"bad key {KEY} in {__file__}")) == f"ValueError: bad key env:ANY_NAME in {__file__}"
