"""No question of an evaluation set is trained on, and none leaves the evaluation's denominator."""

import random
import re
from collections import Counter

import pytest
from test_sources import OWN, SHARED, load, numbered, raw_rows, user, write

from nanogrpo.errors import UserError


def stream(data, positions):
    return [prompt and prompt.id for prompt in map(data.prompt_at, range(positions))]


def first_rows(path, count):
    return str(write(path.with_name("held.jsonl"), raw_rows(path)[:count]))


def kept(tmp_path, train, held, **flags):
    paths = write(tmp_path / "a.jsonl", [*train, {"prompt": "Why?", "answer": 0}]), write(tmp_path / "b.jsonl", held)
    return [int(prompt.id[2:]) for prompt in load(paths[0], eval_data=(str(paths[1]),), **flags).train["a"]][:-1]


def test_held_out_questions_leave_gaps_in_the_same_stream_so_a_stored_run_resumes(tmp_path):
    path = numbered(tmp_path / "a.jsonl", 20)
    before, data = load(path), load(path, eval_data=(first_rows(path, 5),))
    held = {f"a:{n}" for n in range(5)}
    assert stream(data, 60) == [None if id in held else id for id in stream(before, 60)]
    assert (data.identity, data.epoch_size, len(data.train["a"])) == (before.identity, 20, 15)
    # As a released version stored it.
    assert data.identity["columns"] == [{"prompt": "1334265936f17f11", "answer": "be65b95b17fc113f"}]
    assert (data.identity["prompts"], data.identity["data set"]) == ("f6888c2f1dd9b205", "14339e3bfd46a9cd")
    assert "5 of them held out: they are in held" in data.describe()


def test_a_weighted_source_keeps_its_share(tmp_path):
    a, b = numbered(tmp_path / "a.jsonl", 10), numbered(tmp_path / "b.jsonl", 10)
    ids = stream(load(f"{a},weight=3", b, eval_data=(first_rows(a, 8),)), 400)
    assert Counter(id[0] for id in ids) == {"a": 300, "b": 100}
    assert {id for id in ids if id[0] == "a"} == {"a:8", "a:9"}
    data = load(f"{a},weight=3", b, eval_data=(str(a),))
    assert {id and id[0] for id in stream(data, 40)} == {None, "b"} and data.columns["a"] == data.columns["b"]


@pytest.mark.parametrize("flags", [{}, {"force": True}, {"eval_every": 0}, {"eval_prompts": 1}])
def test_the_whole_set_is_held_out_unless_that_one_check_is_lifted(tmp_path, flags):
    path = numbered(tmp_path / "data/a.jsonl", 4)
    with pytest.raises(UserError, match="nothing is left.*--allow evaluation-overlap"):
        load(path.parent, eval_data=(str(path),), **flags)
    allowed = load(path.parent, eval_data=(str(path),), allow=("evaluation-overlap",), **flags)
    assert len(allowed.train["data"]) == 4 and "4 of them kept: they are in a" in allowed.describe()


def test_rows_that_differ_in_what_decides_the_outcome_are_different_problems(tmp_path):
    opening = "You are in a maze of twisty little passages. Say where you go."
    games = [{"prompt": opening, "seed": seed, "id": f"train {seed}"} for seed in range(4)]
    held = [{"prompt": opening, "seed": 2, "id": "test"}]
    assert kept(tmp_path, games, held, reward=OWN, deciding_columns=["seed"]) == [0, 1, 3]
    answered = [{"prompt": opening, "answer": answer} for answer in ("1/2", "2", "0.5")]
    assert kept(tmp_path, answered, answered[:1]) == [1]
    told = [{"prompt": opening, "system": f"The exit is in the {side}."} for side in ("north", "south", "east")]
    assert kept(tmp_path, told, told[1:2], reward=OWN) == [0, 2]


def test_a_question_is_known_with_its_options_in_another_order(tmp_path):
    question = "Which of these elements is a gas at room temperature?"
    train = [{"prompt": question, "options": ["tin", "neon", "iron"], "answer": "B"}]
    assert kept(tmp_path, train, [{"prompt": question, "options": ["iron", "tin", "neon"], "answer": "C"}]) == []


WRAPPERS = [
    "@",
    "Problem {n}. @",
    "{n}) @ Give an integer from 0 to 999.",
    "Here is a question from a contest.\n\n@\n\nThink it through, and box the result.",
    "<problem>\n@\n</problem>",
    "**Question:** @\n**Answer:**",
]


@pytest.mark.outside_data
@pytest.mark.parametrize("held", ["verl/aime-2024.parquet", "verl/aime_deepscaler.parquet"])
def test_aime_is_found_among_dapos_rows_under_other_wrappers(tmp_path, held):
    rng = random.Random(0)
    dapo = raw_rows(SHARED / "slime/dapo-math-17k_sample.jsonl")
    dapo = [{"prompt": row["prompt"], "answer": row["label"]} for row in dapo]
    aime = raw_rows(SHARED / "verl/aime-2024.parquet")
    aime = {row["extra_info"]["raw_problem"]: row["reward_model"]["ground_truth"] for row in aime}
    planted = []
    for number, (question, answer) in enumerate(aime.items()):
        for text in question, re.sub(r"\$([^$]+)\$", r"\\( \1 \\)", question):
            wrapped = rng.choice(WRAPPERS).format(n=number).replace("@", text)
            planted.append({"prompt": [user(wrapped)], "answer": answer})
    path = write(tmp_path / "a.jsonl", dapo + planted)
    data = load(path, eval_data=(str(SHARED / held),), max_prompt_tokens=10_000)
    assert len(aime) == 30
    # DeepScaleR's edition words the question about a torus differently, which is more than a wrapper.
    left = [prompt for prompt in data.train["a"] if "deepscaler" not in held or "Torus" not in prompt.text]
    assert [prompt.id for prompt in left] == [f"a:{number}" for number in range(len(dapo))]


@pytest.mark.outside_data
def test_gsm8ks_test_set_takes_under_a_hundredth_of_its_training_set():
    data = load(SHARED / "gsm8k/train.jsonl", eval_data=(str(SHARED / "gsm8k/test.jsonl"),), max_prompt_tokens=10_000)
    assert len(data.train["gsm8k-train"]) > 0.99 * len(raw_rows(SHARED / "gsm8k/train.jsonl"))


def test_a_question_is_known_in_another_sources_wrapping(tmp_path):
    questions = [f"Ann has {n} hens. How many legs is $that?$" for n in range(6)]
    system = {"role": "system", "content": "Be brief."}
    wrapped = [[system, user(f"Solve this.\n\n{text.upper()}  Think first.")] for text in questions]
    train = write(tmp_path / "a.jsonl", [{"prompt": messages, "answer": 1} for messages in wrapped])
    held = write(tmp_path / "b.jsonl", [{"question": text, "answer": 1} for text in [*questions[:2], "Why?"]])
    assert [prompt.id for prompt in load(train, eval_data=(str(held),)).train["a"]] == ["a:2", "a:3", "a:4", "a:5"]


@pytest.mark.parametrize(
    "wrapping",
    ["Solve this. @ Be brief.", "Work it out: @", "<task>@</task>", "Question: @\nAnswer:", "Q: One?\nA: 1\n\nQ: @"],
)
def test_a_long_question_is_known_in_a_wrapping_that_only_some_rows_have(tmp_path, wrapping):
    question = "3 of Ann's hens lay $x + 1$ eggs each. What is their sum if x is 2"
    retyped = "３ of Ann’s hens lay x+1 eggs each. What is their sum if x is 2"
    texts = [wrapping.replace("@", retyped), wrapping.replace("@", retyped + "5"), "Why? I wonder.", "How?"]
    train = write(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1} for text in texts])
    held = write(tmp_path / "b.jsonl", [{"prompt": text, "answer": 1} for text in (question, "Why?")])
    assert [prompt.id for prompt in load(train, eval_data=(str(held),)).train["a"]] == ["a:1", "a:2", "a:3"]


def test_a_sampled_training_set_counts_what_is_dropped_before_its_last_prompt(tmp_path):
    texts = ["a?", "x" * 300, "", "b?", "y" * 10**5, "c?", "z" * 300]
    path = write(tmp_path / "a.jsonl", [{"prompt": text, "answer": 1} for text in texts])
    for limit, unsampled in (None, 3), (1, 0), (2, 1), (3, 2), (4, 3):
        assert load(path, eval_prompts=limit, eval_every=0, max_prompt_tokens=200).unsampled == {"a": unsampled}


def test_dropped_evaluation_prompts_are_counted_within_the_limit(tmp_path):
    rows = [{"prompt": text, "answer": 1} for text in ["a?", "x" * 300, "", "b?", "y" * 10**5, "c?", "z" * 300]]
    sets = (str(write(tmp_path / "a.jsonl", rows)),)
    for limit, sampled, unsampled in (None, 3, 3), (4, 2, 2), (1, 1, 0):
        data = load(eval_data=sets, eval_prompts=limit, max_prompt_tokens=200)
        assert (len(data.evaluations["a"]), data.unsampled) == (sampled, {"a": unsampled})


def test_an_evaluation_sets_repeats_are_named_and_its_digest_follows_its_rows(tmp_path):
    def evaluate(rows):
        return load(eval_data=(str(write(tmp_path / "a.jsonl", rows)),))

    rows = [{"prompt": f"{n}?", "answer": n} for n in range(3)]
    assert "only 3 prompts differ, and one comes 32 times" in evaluate(rows * 32).describe()
    assert "differ" not in evaluate(rows).describe()
    versions = rows, rows, rows[:2], [*rows[:2], {"prompt": "2?", "answer": 9}]
    assert len({evaluate(one).evaluation_digests["a"] for one in versions}) == 3
