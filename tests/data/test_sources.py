"""Files become the right prompts, however they were saved, and the stream keeps its promises."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from nanogrpo.config import Config
from nanogrpo.data import readers
from nanogrpo.data.chat import ASK_FOR_BOX, ASK_FOR_LETTER, ASK_FOR_TAGS
from nanogrpo.data.held_out import hold_out
from nanogrpo.data.sources import load_data
from nanogrpo.errors import UserError
from nanogrpo.redaction import digest
from nanogrpo.rewards import BUILT_IN

SHARED = Path(__file__).parents[3] / "shared/data"
needs_shared = pytest.mark.outside_data
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' * add_generation_prompt }}"
)
OWN = ("own.py:reward",)  # loading never imports it


def byte_tokenizer(template=TEMPLATE):
    """One token for each byte, and a BOS token."""
    vocabulary = {symbol: n for n, symbol in enumerate(["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=template)


TOKENIZER = byte_tokenizer()


def load(*sources, tokenizer=TOKENIZER, deciding_columns=(), **flags):
    config = Config(data=tuple(map(str, sources)), **flags)
    data = load_data(config, tokenizer)
    hold_out(data, config, deciding_columns)
    return data


def prompts_of(*sources, **flags):
    return [prompt for prompts in load(*sources, **flags).train.values() for prompt in prompts]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(path, count):
    return write(path, [{"prompt": f"{path.stem} {n}?", "answer": str(n)} for n in range(count)])


def user(text):
    return {"role": "user", "content": text}


def chat(messages):
    return "<s>" + "".join(f"[{turn['role']}]{turn['content']}" for turn in messages) + "[assistant]"


def bare(question):
    return [user(f"{question.rstrip()}\n\n{ASK_FOR_BOX}")]


def raw_rows(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def verl(row):
    return row["prompt"], row["reward_model"]["ground_truth"].strip()


def roll(row):
    return json.loads(row["messages"]), row["ground_truth"]


def gsm8k(row):
    return bare(row["question"]), row["answer"].split("#### ")[1].replace(",", "")


def numina(row):
    """verl's copy of the same problems has the targets, but only the second half of one."""
    twins = raw_rows(SHARED / "verl/numinamath_tir_test.parquet")
    target = next(verl(twin)[1] for twin in twins if twin["messages"] == row["messages"])
    return bare(row["problem"]), f"25 \\text{{ (maximum)}}, {target}" if "(minimum)" in target else target


# For each real file: the messages and the target that a row must give.
REAL = {
    **dict.fromkeys(["gsm8k/train.jsonl", "gsm8k/test.jsonl"], gsm8k),
    **dict.fromkeys(["verl/gsm8k_test.parquet", "verl/math500.parquet", "verl/aime-2024.parquet"], verl),
    **dict.fromkeys(["verl/aime_deepscaler.parquet", "verl/dapo-math-17k_sample.parquet"], verl),
    **dict.fromkeys(["roll/math_deepmath_deal.jsonl", "roll/math_benchmarks.jsonl"], roll),
    "verl/numinamath_tir_test.parquet": verl,
    "numina/numinamath_tir_test.parquet": numina,
    "slime/dapo-math-17k_sample.jsonl": lambda row: (row["prompt"], row["label"]),
    "roll/general_CrossThink-QA_deal.jsonl": lambda row: (roll(row)[0], row["ground_truth"][0]),
    "graded/math_cot_sample.jsonl": lambda row: (
        [{"role": "system", "content": row["system"]}, user(row["question"])],
        row["answer"],
    ),
    "graded/aime2024_deepscaler_outputs.jsonl": lambda row: (bare(row["question"]), row["gold_answer"]),
    "graded/gsm8k_example_model_solutions.jsonl": lambda row: (
        bare(row["question"]),
        row["ground_truth"].split("\nA: ")[1].replace(",", ""),
    ),
}


# The rows whose targets are in doubt.
DOUBTFUL = {
    "roll/math_deepmath_deal.jsonl": ([10], "the answer looks like an option's letter, but the prompt has no options"),
    "numina/numinamath_tir_test.parquet": ([8], "the solution boxes several answers in different places"),
    "roll/general_CrossThink-QA_deal.jsonl": (
        [4, 14, 15, 18, 20, 21, 22, 28, 51, 55],
        "the answer has one option's letter and another's text",
    ),
}


@needs_shared
@pytest.mark.parametrize("name", REAL)
def test_a_real_file_loads_with_no_flag_and_its_gold_answers_score_1(name):
    data = load(SHARED / name, max_prompt_tokens=10_000)  # a token is a byte here
    ((source, prompts),) = data.train.items()
    prompts = list(prompts)
    dropped, cause = DOUBTFUL.get(name, ([], None))
    assert re.findall(r"(\d+) dropped: (.*) \(first", data.describe()) == (
        [(str(len(dropped)), cause)] if cause else []
    )
    expected = [REAL[name](row) for number, row in enumerate(raw_rows(SHARED / name)) if number not in dropped]
    assert [(p.text, p.answer) for p in prompts] == [(chat(messages), answer) for messages, answer in expected]
    assert len({prompt.id for prompt in prompts}) == len(expected)
    (reward,) = data.rewards[source]
    assert reward == ("choice" if "CrossThink" in name else "math")
    assert [p.answer for p in prompts if BUILT_IN[reward](f"So \\boxed{{{p.answer}}}.", p.answer) != 1] == []


@needs_shared
@pytest.mark.parametrize(
    "name", ["roll/general_ifeval_train_deal.jsonl", "ifeval/input_data.jsonl", "code/HumanEval.jsonl"]
)
def test_a_file_that_is_not_maths_asks_for_a_reward(name):
    with pytest.raises(UserError, match="--reward"):
        load(SHARED / name)
    assert len(prompts_of(SHARED / name, reward=OWN, max_prompt_tokens=30_000)) == len(raw_rows(SHARED / name))


@needs_shared
def test_template_arguments_reach_the_template(tmp_path):
    qwen = byte_tokenizer((SHARED / "configs/chat_templates/qwen3.jinja").read_text())
    path = numbered(tmp_path / "a.jsonl", 1)
    assert prompts_of(path, tokenizer=qwen)[0].text.endswith("<|im_start|>assistant\n")
    (prompt,) = prompts_of(path, tokenizer=qwen, chat_template_kwargs='{"enable_thinking": false}')
    assert prompt.text.endswith("<think>\n\n</think>\n\n")


PAIRS = [
    ("Bond; James?", "073"),
    ('Half, or "a half"?\nSay.', "1/2"),
    ("六乘三是多少？ Ответ?", "18"),
    ("A bit?", "0.5"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *PAIRS])
    return text.getvalue()


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "case.jsonl": JSONL.replace('"question"', '"Question"', 2).replace('"answer"', '"ANSWER "'),
    "numbers.jsonl": JSONL.replace('"18"', "18").replace('"0.5"', "5e-1"),
    "floats.jsonl": JSONL.replace('"18"', "18.0").replace('"073"', '["073"]'),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": '{"version": 1, "data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "by_index.json": json.dumps(dict(enumerate(ROWS))),
    "split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1, 2, 3], "data": PAIRS}),
    "gbk.csv": table().encode("gbk"),
    "clean.csv": table(),
    "excel.CSV": table(";", ("Question", "Answer")).replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": "sep=;\nMy questions, 2025;\n;\n" + table(";") + ";\n\n",
    "tabs.tsv": table("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_prompts(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    got = [(prompt.id, prompt.text, prompt.answer) for prompt in prompts_of(f"{tmp_path / name},name=x")]
    assert got == [(f"x:{n}", chat(bare(question)), answer) for n, (question, answer) in enumerate(PAIRS)]


GOOD = b'{"prompt": "p", "answer": "1"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + b"\n" + GOOD[:20], "line 3: not valid JSON"),
    "list.jsonl": (GOOD + b"[1]\n", "line 2: a row must be a JSON object"),
    "nested.jsonl": (GOOD + b'{"a": ' + b"[" * 600 + b"]" * 600 + b"}", "line 2: nested more than the limit of 100"),
    "comma.tsv": (b"prompt\tanswer\na\t1\nb\t0,5\n", "line 3: the answer 0,5 can be read in several ways"),
    "deep.jsonl": (GOOD + b'{"a": ' + b"[" * 100_000, "line 2: nested too deeply"),
    "comma.json": (b'[\n{"prompt": "p"},\n{"prompt" "q"}]', "line 3: not valid JSON"),
    "ragged.csv": (b'prompt,answer\n"a\nb",1\nOne, two,3\n', "line 4: 3 cells under 2 columns"),
    "quote.csv": (b'prompt,answer\na,1\n"b,2\nc,3\n', "line 3: not valid CSV"),
    "twice.csv": (b"prompt,answer,Answer\na,1,2\n", "line 1: two columns have the same name"),
    "comma.csv": (b"prompt;answer\na;1\nb;0,5\n", "line 3: the answer 0,5 can be read in several ways"),
    "unfilled.csv": (b"question,answer\n,1\n", "it has: an empty question, answer"),
    "empty.jsonl": (b"\n", "has no rows"),
    "pointer.parquet": (b"version https://git-lfs", "not a whole Parquet file"),
    "cut.jsonl.gz": (gzip.compress(GOOD * 100)[:-12], "whole and readable"),
    "sheet.xlsx": (b"PK", "Save it as one of those"),
    "final.jsonl": (b'{"problem": "p", "final": "1"}', r"no answer column \(it has: problem, final\).*--answer-key"),
    "text.jsonl": (b'{"instruction": "p", "input": "q", "answer": "1"}', "no prompt column.*--prompt-key"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_line_and_the_cause(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{BROKEN[name][1]}"):
        load(tmp_path / name)


def test_a_row_over_the_limit_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", [ROWS[0], {**ROWS[0], "notes": "x" * readers.MAX_ROW_CHARS}])
    with pytest.raises(UserError, match="line 2: over the limit of 16,777,216 characters"):
        load(path)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("wieght=2", "cannot use ,wieght="),
        ("weight=0", "above 0"),
        ("weight=nan", "above 0"),
        ("reward_weight=2", "must follow"),
        ("split=test", "single file"),
        ("encoding=klingon", "no encoding klingon"),
        ("answer_key=gold", "no gold column"),
    ],
)
def test_a_bad_option_is_refused(tmp_path, option, message):
    with pytest.raises(UserError, match=message):
        load(f"{numbered(tmp_path / 'a.jsonl', 1)},{option}")


def test_no_message_shows_a_rewards_options(tmp_path):
    path = numbered(tmp_path / "a.jsonl", 1)
    assert (
        f"reward own.py:f,pass={digest('SECRET-1')},weight=2\n"
        in load(path, reward=("own.py:f,pass=SECRET-1,weight=2",)).describe()
    )
    for source in path, f"{path},weight=0", f"{path},encoding=no", "":
        with pytest.raises(UserError) as refusal:
            load(f"{source},reward=own.py:f,pass=SECRET-1")
        assert "SECRET" not in str(refusal.value)


def test_a_missing_file_and_a_built_in_task_never_import_datasets(tmp_path):
    script = """if True:
        import sys, types
        from nanogrpo.config import Config
        from nanogrpo.data.sources import UserError, load_data
        tokenizer = types.SimpleNamespace(chat_template=None)
        load_data(Config(data=("addition",)), tokenizer)
        for name in ["owner/train.jsonl", "tests/absent", "countdwon", "/absent/folder"]:
            try:
                load_data(Config(data=(name,)), tokenizer)
            except UserError as error:
                print(error)
        assert "datasets" not in sys.modules"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, timeout=60
    )
    assert (done.stdout.count(b"there is no file or folder"), done.stderr) == (4, b"")


def test_a_path_is_taken_as_typed(tmp_path):
    assert len(prompts_of(numbered(tmp_path / "a,weight=2.jsonl", 3))) == 3
    assert len(prompts_of(f"{numbered(tmp_path / 'b, c[1].jsonl', 2)},weight=2")) == 2


def test_a_folder_gives_its_split(tmp_path):
    for name, count in [("train-0.jsonl", 2), ("more/train-1.jsonl", 3), ("test.jsonl", 4), (".cache/x.jsonl", 9)]:
        numbered(tmp_path / "sums" / name, count)
    data = load(tmp_path / "sums", eval_data=(str(tmp_path / "sums"),))
    assert (len(data.train["sums"]), len(data.evaluations["sums-test"])) == (5, 4)
    assert len(prompts_of(f"{tmp_path / 'sums'},split=test")) == 4
    with pytest.raises(UserError, match="no split dev"):
        load(f"{tmp_path / 'sums'},split=dev")


def test_data_sets_load_through_the_library_in_silence(tmp_path, monkeypatch, capfd):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    card = "---\nconfigs:\n"
    for subset, rows in {"easy": ROWS[:1], "hard": ROWS[1:]}.items():
        card += f"- config_name: {subset}\n  data_files: {subset}.parquet\n"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{subset}.parquet")
    (tmp_path / "README.md").write_text(card + "---\n")
    assert [prompt.answer for prompt in prompts_of(f"{tmp_path},subset=hard")] == ["1/2", "18", "0.5"]
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UserError, match="easy.*hard.*subset="):
        load(tmp_path)

    splits = {"train": datasets.Dataset.from_list(ROWS[:3]), "validation": datasets.Dataset.from_list(ROWS[3:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    data = load(tmp_path / "saved", eval_data=(f"{tmp_path / 'saved'},name=held",))
    assert (data.train["saved"][0].answer, [p.answer for p in data.evaluations["held"]]) == ("073", ["0.5"])


SOLUTION = {"role": "assistant", "content": "First 1.\nThen \\boxed{\\frac{1}{2}}."}
SHOT = [user("One?"), {"role": "assistant", "content": "1"}]
OPTIONS = [user(f"Q?\n\nA. 3\nB. 1\n\n{ASK_FOR_LETTER}")]


@pytest.mark.parametrize(
    ("row", "messages", "answer"),
    [
        ({"messages": [user("Q?"), SOLUTION]}, bare("Q?"), "\\frac{1}{2}"),
        ({"messages": [*SHOT, user("Q?"), SOLUTION], "answer": 7}, SHOT + bare("Q?"), "7"),
        ({"prompt": [user([{"type": "text", "text": "Q?"}])], "solution": "$2$"}, bare("Q?"), "$2$"),
        (
            {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "#### 1,200"}]},
            bare("Q?"),
            "1200",
        ),
        ({"question": "Q?", "choices": ["3", "1"], "answer": 0}, OPTIONS, "A"),
        ({"question": "Q?", "options": ["3", "1"], "answer": "3"}, OPTIONS, "A"),
        ({"problem": "Q?", "answer": 0, "solution": "\\boxed{5}"}, bare("Q?"), "0"),
        ({"problem": "Q?", "answer": 1e-7}, bare("Q?"), "0.0000001"),
        ({"problem": "Q? Use \\boxed{}.", "answer": 100.0}, [user("Q? Use \\boxed{}.")], "100"),
    ],
)
def test_layouts(tmp_path, row, messages, answer):
    (prompt,) = prompts_of(write(tmp_path / "a.jsonl", [row]))
    assert (prompt.text, prompt.answer) == (chat(messages), answer)


def test_keys_name_the_columns(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "no", "answer": "no", "Ask": "Q?", "meta": {"gold": "5"}}])
    for prompts in (
        prompts_of(path, prompt_key="ask", answer_key="meta.gold"),
        prompts_of(f"{path},prompt_key=Ask,answer_key=meta.gold", answer_key="other"),
    ):
        assert [(prompt.text, prompt.answer) for prompt in prompts] == [(chat(bare("Q?")), "5")]


def test_unusable_rows_are_dropped_and_counted(tmp_path):
    room = 200 - len(chat(bare(""))) + 2  # "<s>" is one token
    rows = [{"prompt": text, "solution": "1"} for text in ["x" * room, "x" * (room + 1), "é" * room, "x" * 10**6, " "]]
    rows += [{"prompt": "p", "solution": value} for value in [None, float("nan"), "So\nit holds.", {"a": 1}]]
    rows += [{"prompt": value, "solution": "1"} for value in [[user([{"type": "image"}])], "\ud83d"]]
    data = load(write(tmp_path / "a.jsonl", rows), max_prompt_tokens=200)
    assert [len(prompt.tokens) for prompt in data.train["a"]] == [200]
    found = re.findall(r"(\d) dropped: (\w+ \w+).*line (\d+)\)", data.describe())
    assert {cause: (int(count), int(line)) for count, cause, line in found} == {
        "longer than": (3, 2),
        "no prompt": (1, 5),
        "no answer": (2, 6),
        "the solution": (1, 8),
        "the answer": (1, 9),
        "a message": (1, 10),
        "half of": (1, 11),
    }
    with pytest.raises(UserError, match="no usable row.*--max-prompt-tokens 5"):
        load(tmp_path / "a.jsonl", max_prompt_tokens=5)


def test_the_instruction_follows_the_reward(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "A or B?", "answer": "B"}])
    for reward, added in [
        (OWN, ""),
        (("overlong",), ""),
        (("choice",), ASK_FOR_LETTER),
        (("math", "format"), ASK_FOR_TAGS),
    ]:
        assert prompts_of(path, reward=reward)[0].text == chat([user(f"A or B?\n\n{added}".strip())])
    assert prompts_of(write(path, [{"prompt": "Q?"}]), reward=OWN)[0].answer is None


def test_the_system_prompt_replaces_the_rows_own(tmp_path):
    path = write(
        tmp_path / "a.jsonl", [{"prompt": [{"role": "system", "content": "Use \\boxed{}"}, user("Q?")], "label": 1}]
    )
    assert prompts_of(path, system_prompt="Hi")[0].text == chat([{"role": "system", "content": "Hi"}, *bare("Q?")])
    assert prompts_of(path, system_prompt="")[0].text == chat(bare("Q?"))


@pytest.mark.parametrize(("template", "text"), [(TEMPLATE, "<s>[user]Qé?[assistant]"), (None, "Qé?")])
def test_the_tokens_spell_the_text_after_one_bos(tmp_path, template, text):
    path = write(tmp_path / "a.jsonl", [{"prompt": "Qé?"}])
    (prompt,) = prompts_of(path, reward=OWN, tokenizer=byte_tokenizer(template))
    assert (prompt.text, prompt.tokens.dtype) == (text, "int32")
    assert TOKENIZER.decode(prompt.tokens) == "<s>" + text.removeprefix("<s>")


def test_a_template_that_refuses_a_row_names_it(tmp_path):
    picky = byte_tokenizer("{% if 'a 2' in messages[0].content %}{{ raise_exception('not that') }}{% endif %}x")
    with pytest.raises(UserError, match="line 3: .*not that"):
        load(numbered(tmp_path / "a.jsonl", 5), tokenizer=picky)


def test_each_epoch_is_a_fresh_shuffle_of_every_prompt(tmp_path):
    sources = numbered(tmp_path / "a.jsonl", 20), numbered(tmp_path / "b.jsonl", 7)
    data, again = load(*sources), load(*sources)
    epochs = [[data.prompt_at(27 * epoch + n).id for n in range(data.epoch_size)] for epoch in range(3)]
    assert all(sorted(epoch) == sorted(prompt.id for prompt in prompts_of(*sources)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert [again.prompt_at(n).id for n in reversed(range(81))] == sum(epochs, [])[::-1]
    assert [load(*sources, seed=1).prompt_at(n).id for n in range(9)] != epochs[0][:9]


def test_weighted_sources_keep_their_shares_and_each_walks_its_own_order(tmp_path):
    a, b, c = (numbered(tmp_path / f"{name}.jsonl", size) for name, size in [("a", 5), ("b", 50), ("c", 10)])
    data = load(f"{a},weight=2.5", b, f"{c},weight=1.5")
    stream = [data.prompt_at(n) for n in range(500)]
    for start in range(0, 500, 10):
        assert Counter(prompt.source for prompt in stream[start : start + 10]) == {"a": 5, "b": 2, "c": 3}
    for name, prompts in data.train.items():
        ids = [prompt.id for prompt in stream if prompt.source == name]
        passes = [tuple(ids[start : start + len(prompts)]) for start in range(0, len(ids), len(prompts))]
        assert all(len(set(one)) == len(prompts) for one in passes) and len(set(passes)) > 1
    assert data.prompt_at(10**15).source == stream[0].source


def test_the_fingerprint_follows_content_and_mix_but_not_paths(tmp_path):
    a, moved, b = (
        write(tmp_path / "a.jsonl", ROWS),
        write(tmp_path / "x/y.jsonl", ROWS),
        numbered(tmp_path / "b.jsonl", 2),
    )
    edited = write(tmp_path / "x/a.jsonl", [*ROWS[:3], {**ROWS[3], "answer": "9"}])
    assert load(a, b).identity["data set"] == load(moved, b, eval_data=("addition",)).identity["data set"]
    others = [load(a, b), load(edited, b), load(b, a), load(f"{a},weight=2", b), load(a, b, system_prompt="Hi")]
    assert len({data.identity["data set"] for data in others}) == len(others)


def test_names_rewards_and_evaluation_sets(tmp_path):
    path = numbered(tmp_path / "sums/train.jsonl", 9)
    data = load("addition", path, f"{path},reward=math,reward=format,reward_weight=0.1,weight=2", eval_prompts=3)
    assert data.rewards == {
        "addition": ("addition",),
        "sums-train": ("math",),
        "sums-train-2": ("math", "format,weight=0.1"),
        "addition-test": ("addition",),
    }
    assert {name: len(prompts) for name, prompts in data.evaluations.items()} == {"addition-test": 3}
    data = load("addition", reward=OWN, eval_data=(f"{path},name=mine,reward=math",), eval_prompts=4)
    assert data.rewards == {"addition": OWN, "mine": ("math",)}
    assert [(prompt.source, prompt.answer) for prompt in data.evaluations["mine"]] == [("mine", n) for n in "0123"]
    assert load("addition", eval_every=0, eval_data=(str(path),)).evaluations == {}
    with pytest.raises(UserError, match="two sources are named x"):
        load(f"{path},name=x", eval_data=(f"{path},name=x",))


def test_the_description_is_short_plain_text(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"Problem": "\x1b[2JStart" + " and" * 900, "label": "42"}])
    text = load(path, max_prompt_tokens=9999).describe()
    assert "a: 1 training prompts; prompt from 'Problem', answer from 'label'; reward math" in text
    assert "Start" in text and "[assistant]" in text and "answer: 42" in text
    assert "\x1b" not in text and len(text) < 1000


def test_a_data_sets_csv_keeps_every_digit(tmp_path, monkeypatch):
    import datasets

    from nanogrpo.data.readers import read_source

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "train.csv").write_text("question,answer,level\na,073,1\nb,0.5,2\nc,12345678901234567891,3\nd,,4\n")
    rows = [row for _, row in read_source(str(folder), {}, False, [], [])]
    assert [row["answer"] for row in rows] == ["073", 0.5, "12345678901234567891", None]
    assert [row["level"] for row in rows] == [1, 2, 3, 4]


def test_a_large_source_is_read_by_several_processes_with_the_same_result(tmp_path, monkeypatch):
    rows = [{"prompt": f"Q{n}?" * (n % 50), "answer": str(n) * (n % 7 > 0)} for n in range(1500)]
    source = write(tmp_path / "a.jsonl", rows)
    alone = load(source, max_prompt_tokens=250)
    monkeypatch.setattr("nanogrpo.data.rows.SERIAL_CHUNKS", 1)
    shared = load(source, max_prompt_tokens=250)
    assert (shared.identity, shared.describe()) == (alone.identity, alone.describe()) and "dropped" in alone.describe()
    assert [one.text for one in shared.train["a"]] == [one.text for one in alone.train["a"]]
