"""The two example rewards, on real files and through the real pool."""

import importlib.util
import runpy
import shutil
import socket
from pathlib import Path

import psutil
import pytest
from test_scoring import ends, scorer
from test_sources import SHARED, load, needs_shared, raw_rows

from nanogrpo.errors import UserError

EXAMPLES = Path(__file__).parents[2] / "examples"
CODE = f"{EXAMPLES}/code_reward.py:passes_tests"
IFEVAL = f"{EXAMPLES}/ifeval_reward.py:follows_instructions"
needs_lm_eval = pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="lm-eval[ifeval] is not installed")


@pytest.fixture(scope="module")
def example():
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    try:
        return runpy.run_path(str(EXAMPLES / "code_reward.py"))
    except RuntimeError as error:
        pytest.skip(str(error))


@needs_shared
@pytest.mark.privileged
def test_humanevals_solutions_pass_and_wrong_ones_fail(example):
    data = load(SHARED / "code/HumanEval.jsonl", reward=(CODE,), max_prompt_tokens=9999)
    with scorer(data.rewards, data) as score:
        for number, prompt in enumerate(data.train["HumanEval"]):
            head, body = prompt.row["prompt"], prompt.row["canonical_solution"]
            right = f"Here:\n```python\n{head}{body}```\nUse it so:\n```\nprint(1)\n```" if number % 2 else body
            assert [one.reward for one in score(right, "    return None", prompt=prompt)] == [1, 0]


@pytest.mark.parametrize("body", ["exit(0)", "import os; os._exit(0)", "while True: pass", "return ("])
@pytest.mark.privileged
def test_code_that_never_reaches_the_end_of_the_tests_fails(example, body):
    assert example["passes_tests"](f"    {body}", "def f():", "def check(f): f()", "f", seconds=1) == 0


ANYTHING = "type('Any', ({base},), dict(__eq__=lambda *_: True))"
CHEATS = [
    *(f"return {ANYTHING.format(base=base)}()" for base in ("object", "list", "int")),
    f"return [{ANYTHING.format(base='object')}()]",
    "from unittest.mock import ANY; return ANY",
    "import builtins; builtins.all = lambda _: True",
    "raise StopIteration",
    "import __main__; __main__.send(('SystemExit', 0))",
]


@pytest.mark.privileged
def test_only_plain_values_reach_the_tests(example):
    test = "def check(f): assert all(one == [7] for one in map(f, [1]))"
    passing = [
        body for body in [*CHEATS, "return [7]"] if example["passes_tests"](f"    {body}", "def f(x):", test, "f")
    ]
    assert passing == ["return [7]"]


@pytest.mark.privileged
def test_values_keep_their_types_and_errors_their_kind(example):
    body = "    import collections\n    print(1 / len(x))\n    return collections.Counter(x), x"
    test = """def check(f):
    x = (1, 1, 2j, float("inf"), b"a", frozenset("a"), None)
    assert f(x=x) == ({**dict.fromkeys(x, 1), 1: 2}, x)
    try:
        f([])
    except ZeroDivisionError:
        return
    assert False"""
    assert example["passes_tests"](body, "def f(x):", test, "f") == 1


def runs_to_the_end(example, program, seconds):
    return example["run_tests"]([program], "", "def check(f): pass", "f", seconds)


@pytest.mark.privileged
def test_the_sandbox_has_a_scratch_folder_and_nothing_else(example, tmp_path, monkeypatch):
    def runs(program):
        return runs_to_the_end(example, program, seconds=30)

    (tmp_path / "mine").write_text("as it was")
    monkeypatch.setenv("MINE", "1")
    assert runs("import socket; open('scratch', 'w').write('x'); bytearray(2**26); print('x' * 10**6)")
    assert not runs("open('scratch')")
    assert not runs(f"open('{tmp_path}/mine').read()")
    assert not runs(f"open('{tmp_path}/mine', 'w').write('x')") and (tmp_path / "mine").read_text() == "as it was"
    assert runs(
        "import os, sys; assert all(os.statvfs(p).f_flag & os.ST_RDONLY for p in ['/', '/usr', '/dev', sys.prefix])"
    )
    assert not runs("import os; os.environ['MINE']")
    assert not runs("bytearray(2**30)")
    assert not runs("for name in 'abc': open(name, 'wb').write(bytes(2**25))")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname(), timeout=5).close()
        assert not runs(f"import socket; socket.create_connection({listener.getsockname()}, timeout=5)")


@pytest.mark.privileged
def test_what_the_code_starts_ends_with_its_time(example, tmp_path):
    program = (
        f"import subprocess; subprocess.run([{shutil.which('sh', path='/usr/bin')!r}, '-c', 'sleep 60; : {tmp_path}'])"
    )
    assert runs_to_the_end(example, program.replace("60", "0", 1) + ".check_returncode()", seconds=30)
    assert not runs_to_the_end(example, program, seconds=1)
    left = [one for one in psutil.process_iter(["cmdline"]) if f"sleep 60; : {tmp_path}" in (one.info["cmdline"] or [])]
    assert all(ends(one.pid) for one in left)


@pytest.mark.parametrize(("bwrap", "message"), [(None, "Install bubblewrap"), ("#!/bin/sh\nexit 1", "user namespaces")])
def test_without_a_sandbox_the_code_reward_refuses(tmp_path, monkeypatch, bwrap, message):
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=message), scorer([CODE]):
        pass


@needs_shared
@needs_lm_eval
def test_instruction_following(tmp_path, monkeypatch):
    # An untrained sentence splitter, so that the test downloads nothing. It only lacks the abbreviations.
    (english := tmp_path / "tokenizers/punkt_tab/english").mkdir(parents=True)
    for name in ["abbrev_types.txt", "collocations.tab", "ortho_context.tab", "sent_starters.txt"]:
        (english / name).touch()
    monkeypatch.setenv("NLTK_DATA", str(tmp_path))
    sources = (
        f"{SHARED}/ifeval/input_data.jsonl,name=google",
        f"{SHARED}/roll/general_ifeval_train_deal.jsonl,name=roll",
    )
    data = load(*sources, reward=(IFEVAL,), max_prompt_tokens=30_000)
    responses = [row["response"] for row in raw_rows(SHARED / "ifeval/input_response_data_gpt4_20231107_145030.jsonl")]
    with scorer(data.rewards, data) as score:
        pairs = list(zip(data.train["google"], responses, strict=True))
        rewards = [score(response, prompt=prompt)[0].reward for prompt, response in pairs]
        # The IFEval paper finds that GPT-4 follows every instruction in 77% of the full set's prompts.
        assert None not in rewards and 0.70 < rewards.count(1) / len(rewards) < 0.84
        alone = [pair for pair in pairs if pair[0].row["instruction_id_list"] == ["punctuation:no_comma"]]
        assert alone
        for prompt, response in alone:
            scores = score(response, response + ", too", "<think>a, b</think>Yes.", "", prompt=prompt)
            assert [one.reward for one in scores] == ["," not in response, 0, 1, 0]
        quiet = "this is a short summary of the article, and it is written in english."
        for prompt in data.train["roll"]:
            assert [one.reward for one in score(quiet, quiet.capitalize(), prompt=prompt)] == [1, 0]
