"""The options after a reward's name: their types, and the secrets among them."""

import enum
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from test_scoring import scorer

from nanogrpo.config import Config
from nanogrpo.data.sources import load_data
from nanogrpo.environment.reward_specs import load_rewards, split_options
from nanogrpo.environment.secrets import without_secrets
from nanogrpo.environment.tools import load_tools
from nanogrpo.environment.worker import explain
from nanogrpo.errors import UserError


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
    **{"other=FALSE": False, "max_len=TRUE": True},
}


def test_an_option_arrives_as_the_type_that_its_parameter_asks_for():
    for text, expected in TYPED.items():
        [value] = options(text).values()
        assert (value, type(value)) == (expected, type(expected)), text


@pytest.mark.parametrize(
    "text", ["count=1.5", "count=inf", "share=half", "strict=maybe", "verbose=2", "limit=x", "level=3", 'words="ab"']
)
def test_an_option_of_another_type_is_refused(text):
    with pytest.raises(UserError, match="takes {} as .*, and not {}".format(*text.split("="))):
        options(text)


def test_a_rewards_keys_keep_their_case_and_a_sources_do_not():
    assert options("K=3,k=4,topN=5,Max-Len=6,n-gram=7") == {"K": 3, "k": 4, "topN": 5, "max_len": 6, "n_gram": 7}
    assert split_options("a.csv,Answer-Key=Gold") == ("a.csv", [("answer_key", "Gold")])


SECRET_NAMES = "api_key API-KEY apiKey apikey token hf_token accessToken password db_passwd client_secret authorization"
SECRET_NAMES += " auth credentials aws_secret_access_key openai_key api_key2 key my_key pw api_key_judge"
WITH_SECRETS = [
    *(f"judge.py:score,{name}=@@,weight=2" for name in SECRET_NAMES.split()),
    "data.jsonl,reward=judge.py:score, token=@@",
    "judge.py:score,url=https://me:@@@judge.example/v1,n=1",
    "judge.py:score,url=https://judge.example/v1?model=a&api_key=@@&n=1",
    """judge.py:score,headers={"Accept": "json", "Authorization": "Bearer @@"}""",
    "judge.py:score,headers={'x-api-key':'@@'}",
    "judge.py:score,header=Authorization: Bearer @@",
    "judge.py:score,header=X-Api-Key:@@,n=1",
    "https://@@@hub.example/data.jsonl",
    "api_key=@@",
]


@pytest.mark.parametrize("spec", WITH_SECRETS)
def test_two_keys_give_the_same_text(spec):
    [shown] = {without_secrets(spec.replace("@@", key, 1)) for key in ("sk-abc", "9fQ2mZ7xLp04TtR8vv1")}
    assert shown == without_secrets(shown) == spec.replace("Bearer ", "").replace("me:", "").replace("@@", "***", 1)


@pytest.mark.parametrize(
    ("option", "secret"),
    [
        ("openai=@@", "sk-proj-abcdefghijklmnopqrstuvwx"),
        ('keys=["@@"]', "gsk_abcdefghijklmnopqrstuvwx"),
        ("url=https://judge.example/v1?key=@@&n=1", "AIzaSyabcdefghijkl-_mnopqrstu"),
        ("url=https://@@@judge.example/v1", "me:pa/ss"),
        ('settings={"password": @@, "n": 1}', "123456"),
        ('settings={"api_keys": @@, "n": 1}', '["a", "b"]'),
    ],
)
def test_a_secret_is_known_by_its_shape_or_its_place(option, secret):
    spec = f"judge.py:score,{option}"
    assert without_secrets(spec.replace("@@", secret, 1)) == spec.replace("@@", "***", 1)


def test_only_secrets_are_masked():
    assert (
        without_secrets("a.py:f,token=x,password=p, w@/,max_tokens=5") == "a.py:f,token=***,password=***,max_tokens=5"
    )
    plain = (
        "max_tokens=5 answer_key=x prompt_key=question_v2_2024abcdefgh sort_key=id key=gold eos_token=</s> author=me"
    )
    plain += " tokenizer=gpt2 pass_rate=1 secret_word=cat url=http://host:80/a@b?n=1 url=http://host,mail=a@b.c token="
    plain += " api_key_env=MY_KEY model=hf_models_of_the_last_experiment/a file=hf_answers_of_the_last_experiment.json"
    for text in [*(f"a.py:f,{option}" for option in plain.split()), "", "Say: token=1, please.\n", "a/token=1/b.csv"]:
        assert without_secrets(text) == text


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
            assert "***" in str(one) and "Zq8" not in str(one) and "hunter2" not in str(one)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "spec", ["refuses,@", "echoes(),@", "counts,@", "judge,@,weight=heavy", "judge,@,extra=1", "judge;@", "judge @"]
)
def test_no_refusal_shows_a_secret(tmp_path, monkeypatch, spec):
    monkeypatch.setattr("sys.path", [])
    (tmp_path / "judge.py").write_text(JUDGE)
    with pytest.raises(UserError) as refusal:
        load_rewards({"a": (f"{tmp_path}/judge.py:" + spec.replace("@", f"api_key={KEY}"),)})
    assert "Zq8" not in str(refusal.value)


@pytest.mark.parametrize("spec", ["https://me:@@@hub.example/a.jsonl", "a.jsonl token=@@", "a.py:f api_key=@@"])
def test_nor_does_that_of_a_source_or_a_tool(spec):
    spec = spec.replace("@@", KEY, 1)
    tokenizer = SimpleNamespace(chat_template=None)
    for load in lambda: load_data(Config(data=(spec,)), tokenizer), lambda: load_tools((spec,)):
        with pytest.raises(UserError) as refusal:
            load()
        assert "***" in str(refusal.value) and "Zq8" not in str(refusal.value)


def test_an_error_does_not_quote_a_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("PWD", "/home/somebody")
    assert explain(ValueError(f"bad key {KEY} in /home/somebody")) == "ValueError: bad key *** in /home/somebody"
