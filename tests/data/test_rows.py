"""Nothing in a row or a folder vanishes unsaid, and a target is what its cell means."""

import csv
import json
import re

import numpy as np
import pyarrow.parquet
import pytest
from test_sources import OWN, SHARED, bare, byte_tokenizer, chat, load, numbered, prompts_of, user, write

from nanogrpo.data.chat import ASK_FOR_LETTER
from nanogrpo.errors import UserError
from nanogrpo.output.outdir import difference
from nanogrpo.rewards import BUILT_IN

ASSISTANT = {"role": "assistant", "content": "It is \\boxed{42}."}


def write_csv(path, rows, encoding="utf-8"):
    """As pandas does, with each cell as Python prints it."""
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.mark.parametrize("save", [write, write_csv])
@pytest.mark.parametrize(
    "row",
    [
        {"A": "tin", "B": "neon", "C": "salt", "answer": "B"},
        {"option_1": "tin", "option_2": "neon", "option_3": "salt", "answer": "neon"},
        {"opa": "tin", "opb": "neon", "opc": "salt", "opd": None, "answer": 1},
        {"choices": {"text": ["tin", "neon", "salt"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"options": {"a": "tin", "b": "neon", "c": "salt"}, "answer": "b"},
        {"choices": [dict(label=a, text=b) for a, b in zip("XYZ", ["tin", "neon", "salt"])], "label": "Y"},
        {"choices": ["tin", "neon", "salt"], "answer": 1.0},
        {"choices": ["tin", "neon", "salt"], "answer": "1"},
        {"choices": str(np.array(["tin", "neon", "salt"])), "answer": 1},
    ],
)  # fmt: skip
def test_options_reach_the_prompt_in_any_layout(tmp_path, row, save):
    rows = [{"question": "Q?", **row}]
    if row.get("answer") in (1, "1"):  # an answer of 0 shows how the options are counted
        rows.append(rows[0] | {"answer": 0})
    prompt = prompts_of(save(tmp_path / ("a.csv" if save is write_csv else "a.jsonl"), rows))[0]
    assert (prompt.text, prompt.answer) == (chat([user(f"Q?\n\nA. tin\nB. neon\nC. salt\n\n{ASK_FOR_LETTER}")]), "B")


def test_options_counted_from_1_and_columns_that_only_look_like_options(tmp_path):
    rows = [{"messages": [user("Q?")], "choices": ["x", "y", "z"], "answer": index} for index in (1, 3, 7)]
    data = load(write(tmp_path / "a.jsonl", rows))
    assert [prompt.answer for prompt in data.train["a"]] == ["A", "C"] and "C. z" in data.train["a"][0].text
    assert "answers by index-from-1" in data.describe() and "1 dropped: the answer's number" in data.describe()
    [prompt] = prompts_of(write(tmp_path / "a.jsonl", [{"question": "1 + 1?", "a": 1, "b": 1, "c": 0, "answer": 2}]))
    assert (prompt.text, prompt.answer) == (chat(bare("1 + 1?")), "2")


@pytest.mark.parametrize(
    ("options", "answers", "readings"),
    [
        (["tin", "neon", "salt"], [1, 2], {"index-from-0": "BC", "index-from-1": "AB"}),
        (["2", "0", "1"], [0, 1], {"text": "BC", "index-from-0": "AB"}),
        (["B", "C", "A"], ["A", "C"], {"label": "AC", "text": "CB"}),
    ],
)
def test_answers_that_can_be_read_in_two_ways_are_refused_until_one_is_named(tmp_path, options, answers, readings):
    path = write(tmp_path / "a.jsonl", [{"question": "Q?", "options": options, "answer": one} for one in answers])
    with pytest.raises(UserError, match=" or ".join(f",answers={kind}" for kind in readings)):
        load(path)
    for kind, letters in readings.items():
        assert [prompt.answer for prompt in prompts_of(f"{path},answers={kind}")] == list(letters)


def test_a_list_of_texts_is_refused_until_its_meaning_is_named(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "Q?", "answer": ["3", "1"]}])
    with pytest.raises(UserError, match="lists=any.*lists=whole"):
        load(path)
    for meaning, scores in ("any", [1, 0]), ("whole", [0, 0]):
        [prompt] = prompts_of(f"{path},lists={meaning}")
        assert [BUILT_IN["math"](f"\\boxed{{{given}}}", prompt.answer) for given in ("3", "['1', '3']")] == scores
    assert BUILT_IN["math"]("\\boxed{['3', '1']}", prompt.answer) == 1


def test_lettered_objects_and_role_labels_do_not_reach_the_prompt_as_they_are(tmp_path):
    row = {"question": "user: Q?", "options": [{"A": "tin"}, {"B": "neon"}], "answer": "B"}
    [prompt] = prompts_of(write(tmp_path / "a.jsonl", [row]))
    assert prompt.text == chat([user(f"Q?\n\nA. tin\nB. neon\n\n{ASK_FOR_LETTER}")])


def test_a_format_that_only_some_prompts_mention_is_still_asked_for(tmp_path):
    texts = ["Q: One?\nAnswer: 1\n\nQ: Two?", "Three?"]
    path = write(tmp_path / "a.jsonl", [{"prompt": text, "answer": 2} for text in texts])
    assert [prompt.text for prompt in prompts_of(path)] == [chat(bare(text)) for text in texts]


def test_an_index_is_read_alike_in_every_row_and_its_options_are_lettered(tmp_path):
    rows = [("1 + 1?", "1234", 1), ("Q?\nA. foo\nB. bar\nWhich hold?", "wxyz", 3), ("Unlabelled?", "wxyz", -1)]
    path = write_csv(tmp_path / "a.csv", [{"question": q, "choices": list(c), "answer": a} for q, c, a in rows])
    assert [(prompt.answer, "\nD. " in prompt.text) for prompt in prompts_of(f"{path},answers=index-from-0")] == [
        ("B", True),
        ("D", True),
    ]
    row = {"messages": [user("Is it Rome or Oslo?")], "choices": ["Rome", "Oslo"], "answer": 2}
    [prompt] = prompts_of(write(tmp_path / "a.jsonl", [row]))
    assert prompt.answer == "B" and "B. Oslo" in prompt.text


@pytest.mark.parametrize("cell", [[user("It's Q?"), ASSISTANT], np.array([user("It's Q?"), ASSISTANT])])
def test_messages_saved_by_pandas_keep_the_solution_out(tmp_path, cell):
    data = load(write_csv(tmp_path / "a.csv", [{"messages": cell}, {"messages": str(cell)[:-9]}]))
    assert [(prompt.text, prompt.answer) for prompt in data.train["a"]] == [(chat(bare("It's Q?")), "42")]
    assert "1 dropped: its messages are neither" in data.describe()


@pytest.mark.parametrize(
    ("cell", "target"),
    [
        ('["\\\\$45"]', "\\$45"),
        ("['0.2', '20%']", '["0.2", "20%"]'),
        (["0.2", "20%"], '["0.2", "20%"]'),
        ("[1, 2]", "[1, 2]"),
        (float(np.float32(0.1)), "0.1"),
        ("0.30000000000000004", "0.3"),
        (2**-20, "0.00000095367431640625"),
        ("3.141592653589793", "3.141592653589793"),
        ("The roots are $\\boxed{3}$ and $\\boxed{4}$.", "3, 4"),
        ("Counting gives $\\boxed 6$.", "6"),
        ("<think>So.</think>\n<answer> 7 </answer>", "7"),
        ("Na", "Na"),
        ("3.5 (square feet)", "3.5 \\text{ square feet}"),
        ("12 ($)", "\\$12"),
        ("2 (x)", "2 (x)"),
        ("1,200", "1,200"),
    ],
)
def test_targets(tmp_path, cell, target):
    rows = [{"problem": "Q?", "solution": value} for value in (cell, "NA", "#DIV/0!")]
    assert [prompt.answer for prompt in prompts_of(f"{write(tmp_path / 'a.jsonl', rows)},lists=any")] == [target]


@pytest.mark.parametrize("label", [["C", "A"], "['A', 'C']", "AC", "A;C", [0, 2], ["tin", "salt"]])
def test_several_right_options_must_all_be_given(tmp_path, label):
    path = write(tmp_path / "a.jsonl", [{"question": "Solids?", "options": ["tin", "neon", "salt"], "label": label}])
    for name in "math", "choice":
        [prompt] = prompts_of(path, reward=(name,))
        scores = [BUILT_IN[name](f"\\boxed{{{given}}}", prompt.answer) for given in ("C, A", "AC", "A", "C", "A, B, C")]
        assert scores == [1, 1, 0, 0, 0]


def test_targets_that_cannot_score_themselves_are_dropped(tmp_path):
    answers = ["7", "\\frac{1}{2}", "no solution", "14 (jars)", "\\frac{1}{2", "The train comes before the bus does"]
    text = load(write(tmp_path / "a.jsonl", [{"problem": "Q?", "answer": one} for one in answers])).describe()
    assert re.findall(r"(\d) dropped: the answer (\w+ not \w+).*line (\d)", text) == [("1", "does not score", "5")]


def test_a_comma_is_a_decimal_sign_only_when_that_is_said(tmp_path):
    rows = [{"problem": "Q?", "answer": answer} for answer in ("0,5", "1.234,5", "7")]
    path = write(tmp_path / "a.jsonl", rows)
    assert [prompt.answer for prompt in prompts_of(f"{path},decimal=comma")] == ["0.5", "1234.5", "7"]
    assert prompts_of(f"{path},decimal=point")[0].answer == "0,5"
    with pytest.raises(UserError, match="line 1: the answer 0,5 .*decimal=comma"):
        load(path)
    assert "read as a list" in load(write(path, [rows[0], {"problem": "Q?", "answer": "\\pi"}])).describe()


@pytest.mark.parametrize(
    ("encoding", "question", "named"),
    [
        ("cp1252", "Janet’s café sells “16” crêpes – how many € is that?", "cp1252"),
        ("gbk", "小明有五个苹果，吃了两个，还剩几个？", "gb18030"),
        ("cp932", "りんごが五個あります。二個食べると、いくつ残りますか？", "cp932"),
        ("big5", "小明有五個蘋果，吃了兩個，還剩幾個？請計算這個圓的面積。", "big5hkscs"),
        ("euc_kr", "사과가 다섯 개 있습니다. 두 개를 먹으면 몇 개가 남습니까?", "cp949"),
        ("iso8859-2", "Łucja ma pięć jabłek i zjadła sześć. Pociąg jedzie z prędkością światła?", "iso8859-2"),
        ("koi8-r", "У Маши пять яблок. Она съела два. Сколько осталось?", "koi8-r"),
        ("cp1252", "Ann has 8 pears and eats ½ of them. How many of the pears are left?", "cp1252"),
        ("ascii", "What is $a~{bc~}$?", None),
        ("utf-8", "$\\frac{a}{b}$×{[(²)]}", None),
    ],
)
def test_a_spreadsheets_encoding_is_found_and_named(tmp_path, encoding, question, named):
    data = load(write_csv(tmp_path / "a.csv", [{"question": question, "answer": 3}], encoding))
    assert data.train["a"][0].text == chat(bare(question))
    assert f"is read as {named}" in data.describe() if named else "is read as" not in data.describe()


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize("stray", [b"\x92", b"\xe9", b"\xff"])
def test_a_stray_byte_in_utf_8_is_refused_with_its_line(tmp_path, rows, stray):
    plain = b"The farmer sells some of the eggs at the market. How many are left at the end of the day?,3\n"
    (tmp_path / "a.csv").write_bytes(
        "question,answer\nAnn’s age?,1\n".encode() + plain * rows + b"A" + stray + b" b,2\n"
    )
    with pytest.raises(UserError, match=f"line {rows + 3}: a byte is not utf-8.*encoding="):
        load(tmp_path / "a.csv")


def test_a_guess_without_confidence_is_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes("question,answer\n5 × 3?,15\n£4 × 2?,8\n".encode("cp1252"))
    with pytest.raises(UserError, match="encoding=NAME"):
        load(tmp_path / "a.csv")
    assert "£4 × 2" in prompts_of(f"{tmp_path / 'a.csv'},encoding=cp1252")[1].text


def test_any_other_encoding_can_be_given(tmp_path):
    path = write_csv(tmp_path / "a.csv", [{"question": "りんごはいくつ？", "answer": 3}], "cp932")
    assert "りんご" in prompts_of(f"{path},encoding=cp932")[0].text
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(f"{path},encoding=utf-8")


def test_a_prompt_is_never_templated_twice(tmp_path):
    texts = [chat([user("Q?")]), [user(chat([user("Q?")]))], "<|im_start|>user\nQ?", "What is <s>?"]
    path = write(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1} for text in texts])
    data = load(path)
    assert [prompt.text for prompt in data.train["a"]] == [texts[0], texts[0]]
    for said in "2 kept: it has been through", "1 dropped: it has been through another", "1 dropped: its text holds":
        assert said in data.describe()
    with pytest.raises(UserError, match="2 dropped: it has been through the chat template, so"):
        load(path, system_prompt="Hi")


def test_other_columns_and_turns_reach_the_prompt_or_are_named(tmp_path):
    called = [user("Q?"), ASSISTANT, {"role": "tool", "content": "7"}]
    rows = [
        {"question": "Q?", "system": "Be brief.", "context": "Some facts.", "level": 1},
        {"question": "<image>Q?", "images": ["one.png"]},
        {"question": called, "images": []},
    ]
    data = load(write(tmp_path / "a.jsonl", rows), reward=OWN)
    system = {"role": "system", "content": "Be brief."}
    assert [prompt.text for prompt in data.train["a"]] == [chat([system, user("Q?")]), chat(called)]
    assert "1 dropped: it has an image" in data.describe() and "a reward can: context, images, level" in data.describe()
    data = load(tmp_path / "a.jsonl", reward=OWN, prompt_key="context+question", system_prompt="")
    assert data.train["a"][0].text == chat([user("Some facts.\n\nQ?")]) and "can: images, level" in data.describe()
    only_users = byte_tokenizer("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(UserError, match="1 dropped: the chat template leaves out a turn of the role 'system'"):
        load(tmp_path / "a.jsonl", reward=OWN, tokenizer=only_users)


@pytest.mark.outside_data
def test_a_rows_tools_go_to_the_template(tmp_path):
    qwen = byte_tokenizer((SHARED / "configs/chat_templates/qwen3.jinja").read_text())
    tools = [{"type": "function", "function": {"name": "tide", "description": "Metres", "parameters": {}}}]
    rows = [{"prompt": [user("Q?")], "tools": cell} for cell in (tools, None, json.dumps(tools))]
    path = write(tmp_path / "a.jsonl", rows)
    options = dict(tokenize=False, add_generation_prompt=True)
    wanted = [qwen.apply_chat_template([user("Q?")], tools=given, **options) for given in (tools, None, tools)]
    assert [prompt.text for prompt in prompts_of(path, reward=OWN, tokenizer=qwen)] == wanted
    assert "2 dropped: the chat template leaves out its tools" in load(path, reward=OWN).describe()


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def test_text_that_parquet_holds_as_bytes_is_text(tmp_path):
    rows = [{"prompt": [user(text)], "meta": {"gold": b"7"}} for text in ("Qé?".encode(), b"\xff")]
    data = load(write_parquet(tmp_path / "a.parquet", rows), answer_key="meta.gold")
    assert [(prompt.text, prompt.answer) for prompt in data.train["a"]] == [(chat(bare("Qé?")), "7")]
    assert "1 dropped: its prompt or answer is bytes" in data.describe()


def with_calls(*arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": one}} for one in arguments]
    turns = [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": "3"}]
    return [user("Q?"), *turns, user("And then?")]


SHOWS_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}"
    "{% for call in (m.tool_calls or [])[:2] %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)


def test_parquets_padding_never_reaches_the_prompt_and_a_files_own_nulls_do(tmp_path):
    def texts(path):
        return [prompt.text for prompt in prompts_of(path, reward=OWN, tokenizer=byte_tokenizer(SHOWS_CALLS))]

    rows = [{"prompt": with_calls({key: 1}), "tools": [{"properties": {key: {"type": "integer"}}}]} for key in "ab"]
    assert texts(write_parquet(tmp_path / "a.parquet", rows)) == texts(write(tmp_path / "a.jsonl", rows))
    assert '{"a": null}' in texts(write(tmp_path / "a.jsonl", [{"prompt": with_calls({"a": None})}]))[0]


def test_earlier_calls_are_rendered_as_a_server_would_or_the_row_is_dropped(tmp_path):
    calls = [with_calls('{"a": 1}', ""), with_calls({}, {}, {"third": 1}), with_calls("{broken")]
    path = write(tmp_path / "a.jsonl", [{"prompt": messages} for messages in [*calls, [user("Q?")]]])
    tokenizer = byte_tokenizer(SHOWS_CALLS)
    data = load(path, reward=OWN, tokenizer=tokenizer)
    decoded = tokenizer.apply_chat_template(with_calls({"a": 1}, {}), tokenize=False)
    assert [prompt.text for prompt in data.train["a"]] == [decoded, "Q?"]
    assert (
        "1 dropped: the chat template leaves out" in data.describe() and "1 dropped: a tool call's" in data.describe()
    )
    assert "2 dropped: the chat template leaves out an earlier tool call" in load(path, reward=OWN).describe()


def test_rows_that_are_now_read_better_keep_the_identity_that_a_released_version_stored(tmp_path):
    rows = [{"prompt": with_calls(arguments), "answer": b"1", "id": b"x"} for arguments in ("{broken", "{}")]
    data = load(write_parquet(tmp_path / "a.parquet", rows), tokenizer=byte_tokenizer(SHOWS_CALLS))
    assert (data.epoch_size, [prompt.answer for prompt in data.train["a"]]) == (2, ["1"])
    columns = {"prompt": "589b2427071785f7", "answer": "56fe1f4b4392012e", "id": "8c2055b72db010fe"}
    assert data.identity == {"prompts": "eb4697502d23b0de", "columns": [columns], "data set": "0072a476fb1c3d2f"}


def test_letters_are_several_options_unless_an_option_reads_so(tmp_path):
    question = "Which?\nA. CD\nB. BC\nC. AB"
    rows = [{"question": question, "answer": answer} for answer in ("A and C", "A|B", "AB")]
    assert [prompt.answer for prompt in prompts_of(write(tmp_path / "a.jsonl", rows))] == ["A, C", "A, B", "AB"]


def test_a_folder_neither_loses_nor_doubles_files_unsaid(tmp_path):
    for name in "algebra.jsonl", "test_prep.jsonl", "sums_test.jsonl":
        numbered(tmp_path / name, 2)
    write_csv(tmp_path / "algebra.csv", [{"prompt": "algebra 0?", "answer": 0}])
    write_csv(tmp_path / "best.csv", [{"prompt": "algebra 0?", "answer": 0}])
    (tmp_path / "more.xlsx").write_text("")
    with pytest.raises(UserError, match="test_prep.jsonl may mean.*split=all"):
        load(tmp_path)
    assert load(f"{tmp_path},split=all").epoch_size == 7
    data = load(f"{tmp_path},split=train")
    assert data.epoch_size == 3 and "1 kept: an earlier file" in data.describe()
    assert "files not used: algebra.csv, more.xlsx, sums_test.jsonl, test_prep.jsonl" in data.describe()


def test_the_model_sees_what_the_tokens_spell(tmp_path):
    from tokenizers import normalizers

    lossy = byte_tokenizer()
    lossy.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    assert "[user]a0?" in load(numbered(tmp_path / "a.jsonl", 1), tokenizer=lossy).describe()


def test_a_resume_goes_by_the_rows_and_not_by_what_flags_add(tmp_path):
    rows = [{"prompt": f"Q{'?' * 40 * n}", "answer": n, "tests": "assert f()"} for n in range(3)]

    def compared(rows, **flags):
        return difference(first, load(write(tmp_path / "a.jsonl", rows), **flags).identity)

    first = load(write(tmp_path / "a.jsonl", rows)).identity
    assert compared(rows, system_prompt="Hi") is compared(rows, reward=OWN) is None
    assert compared([row | {"note": "new"} for row in rows]) is None
    assert "column 'tests' has changed" in compared([*rows[:2], rows[2] | {"tests": "pass"}])
    assert "drop other rows" in compared(rows, max_prompt_tokens=140)


# Each with the fingerprint that version 0.1 gave a file of that one row, and whether its prompt is still the same.
AS_IN_VERSION_0_1 = [
    ({"problem": "Q?", "answer": "So\n#### 1,200"}, "3695c998792bf303", True),
    ({"problem": "Q?", "answer": '["19"]'}, "aa75750ad13b33be", True),
    ({"problem": "Q?", "answer": 0.10000000149011612}, "8cd3b46e27d94b55", True),
    ({"problem": "Q?", "solution": "\\boxed{3} and \\boxed{4}"}, "5bc98fda2c6c11b9", True),
    ({"problem": "Q?", "solution": "\\boxed 6"}, "6c3f4da1b75549fd", True),
    ({"problem": "Q?", "choices": ["x", "y"], "answer": 1}, "f20e66b504e1f407", True),
    ({"problem": "Q?", "answer": 1, "system": "Hi"}, "cf92d59f53e5b964", False),
    ({"prompt": "<s>[user]Q? \\boxed{}", "answer": 1}, "6a8f83ae572dcf06", False),
    ({"problem": "Q?", "A": "x", "B": "y", "answer": "B"}, "074f4981d108a97d", False),
]


@pytest.mark.parametrize(("row", "fingerprint", "is_same"), AS_IN_VERSION_0_1)
def test_a_run_of_version_0_1_resumes_unless_a_correction_changes_its_prompts(tmp_path, row, fingerprint, is_same):
    source = str(write(tmp_path / "a.jsonl", [row])) + ",answers=index-from-0" * ("choices" in row)
    found = difference({"data set": fingerprint}, load(source).identity)
    assert found is None if is_same else "version 0.1" in found
