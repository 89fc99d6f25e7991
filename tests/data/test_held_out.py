"""No question of an evaluation set is trained on, and none leaves the evaluation's denominator."""

from collections import Counter

import pytest
from test_data import load, numbered, user, write

from nanogrpo.errors import UserError


def stream(data, positions):
    return [prompt and prompt.id for prompt in map(data.prompt_at, range(positions))]


def test_held_out_questions_leave_gaps_in_the_same_stream_so_a_stored_run_resumes(tmp_path):
    path = numbered(tmp_path / "a.jsonl", 20)
    before, data = load(path), load(path, eval_data=(f"{path},name=held",), eval_prompts=5)
    held = {f"a:{n}" for n in range(5)}
    assert stream(data, 60) == [None if id in held else id for id in stream(before, 60)]
    assert (data.identity, data.epoch_size, len(data.train["a"])) == (before.identity, 20, 15)
    # As a released version stored it.
    assert data.identity["columns"] == [{"prompt": "1334265936f17f11", "answer": "be65b95b17fc113f"}]
    assert (data.identity["prompts"], data.identity["data set"]) == ("f6888c2f1dd9b205", "14339e3bfd46a9cd")
    assert "5 dropped: the question is in the evaluation set held" in data.describe()


def test_a_weighted_source_keeps_its_share(tmp_path):
    a, b = numbered(tmp_path / "a.jsonl", 10), numbered(tmp_path / "b.jsonl", 10)
    ids = stream(load(f"{a},weight=3", b, eval_data=(f"{a},name=held",), eval_prompts=8), 400)
    assert Counter(id[0] for id in ids) == {"a": 300, "b": 100}
    assert {id for id in ids if id[0] == "a"} == {"a:8", "a:9"}
    data = load(f"{a},weight=3", b, eval_data=(str(a),))
    assert {id and id[0] for id in stream(data, 40)} == {None, "b"} and data.columns["a"] == data.columns["b"]


def test_a_run_with_nothing_left_is_refused_unless_forced_or_never_evaluated(tmp_path):
    path = numbered(tmp_path / "data/a.jsonl", 4)
    with pytest.raises(UserError, match="nothing is left.*--force"):
        load(path.parent, eval_data=(str(path),))
    forced = load(path.parent, eval_data=(str(path),), force=True)
    assert len(forced.train["data"]) == 4 and "4 kept under --force" in forced.describe()
    assert len(load(path.parent, eval_data=(str(path),), eval_every=0).train["data"]) == 4
    assert len(load(eval_data=(str(path),)).evaluations["a"]) == 4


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
