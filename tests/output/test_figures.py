"""A figure describes everything that was sampled, and a run that has stopped learning says so."""

import numpy as np
import pytest

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.guards import Guards
from nanogrpo.sample import Decoding, Group, Prompt, Sample, Score, ToolCall, Transcript

FUNCTIONS = {"set": ["f"]}


def group_of(rewards, text="Q", outcome="kept", lengths=None, calls=()):
    """A reward of None has failed, and a length of 9 is cut off."""
    group = Group(0, Prompt("set:0", None, text, None, "set"), {}, outcome=outcome)
    for id, (reward, length) in enumerate(zip(rewards, lengths or [1] * len(rewards))):
        group.samples[id] = Sample(id, [], Decoding(9), np.zeros(length), finished=length < 9, reward=reward or 0)
        group.scores[id] = Score(None, error="it raised") if reward is None else Score(reward, {"f": reward})
        group.responses[id] = f"response {id}\nstep 7, prompt 'forged': kept\x1b[2J"
    group.transcripts[0] = Transcript(calls=[ToolCall("search", outcome, 0.1) for outcome in calls])
    return group


def evaluate(*groups, unsampled=0):
    evaluated = metrics.Evaluated(FUNCTIONS, None, {"set": unsampled})
    for index, rewards in enumerate(groups):
        evaluated.add_group(group_of(rewards, text=str(index)))
    return {name.removeprefix("eval/set/"): value for name, value in evaluated.result().items()}


@pytest.mark.parametrize("wrong", [0, -1])
def test_a_failed_score_never_raises_a_mean(wrong):
    scored = [[1], [1], [1], [wrong]]
    for groups in [[None]] * 6 + scored, scored + [[None]] * 6:
        result = evaluate(*groups)
        assert result["eval_reward"] == result["reward/f"] == pytest.approx(0.3 + 0.7 * wrong)
        assert result["pass@1"] == pytest.approx(0.3) and result["error_share"] == pytest.approx(0.6)
    sampled = metrics.Sampled(FUNCTIONS)
    for rewards in [None, None], [1, wrong]:
        sampled.add_group(group_of(rewards, outcome="failed"))
    assert sampled.result()["sampled_reward"] == sampled.result()["reward/f"] == (1 + 3 * wrong) / 4


def test_prompts_that_were_left_out_stay_in_the_denominator_and_the_error_is_over_prompts():
    result = evaluate([1, 1], [1, 0], [0, 0], unsampled=2)
    assert result["reward"] == result["pass@1"] == result["reward/f"] == pytest.approx(0.3)
    assert result["pass@2"] == pytest.approx(0.4)
    assert result["reward_stderr"] == pytest.approx(np.std([1, 0.5, 0, 0, 0], ddof=1) / 5**0.5)


def test_repeated_rows_do_not_shrink_the_error():
    evaluated = metrics.Evaluated(FUNCTIONS, None, {})
    for text, reward in [("a", 1), ("b", 0), ("c", 0)] * 32:
        evaluated.add_group(group_of([reward], text))
    assert evaluated.result()["eval/set/reward_stderr"] == pytest.approx(evaluate([1], [0], [0])["reward_stderr"])


def test_length_and_cut_off_share_count_dropped_groups():
    sampled = metrics.Sampled(FUNCTIONS)
    sampled.add_group(group_of([0, 0], outcome="flat", lengths=[9, 9]))
    sampled.add_group(group_of([0, 1], lengths=[2, 4]))
    result = sampled.result()
    assert [result[name] for name in ("sampled_cut_off_share", "sampled_response_length")] == [0.5, 6]


def steps_until_stop(groups_by_step, **flags):
    guards = Guards(Config(**flags))
    for step, groups in enumerate(groups_by_step, 1):
        for group in groups:
            guards.check_scores(group)
            guards.check_group(group)
        try:
            guards.check_failures()
        except UserError as error:
            return step, str(error)


def test_only_a_lasting_share_of_failures_stops_a_run():
    good, bad = group_of([0, 1]), group_of([1, None], outcome="failed")
    step, error = steps_until_stop([[good, good, bad]] * 9)
    assert step == 5 and "33% of the groups" in error and "it raised" in error
    assert steps_until_stop([[good, good, bad], []] * 9)[0] == 9  # a step that scores nothing is no recovery
    assert not steps_until_stop([[good] * 9 + [bad]] * 9) and not steps_until_stop(([[good, bad]] * 4 + [[good]]) * 3)
    assert not steps_until_stop([[good, bad]] * 9, allow="failing-rewards")
    assert "calls of search failed" in steps_until_stop([[group_of([0, 1], calls=["error", "time-out"])]] * 9)[1]
    assert not steps_until_stop([[group_of([0, 1], calls=["error", "ok"])]] * 9)


@pytest.mark.parametrize(
    ("kept", "flat", "is_mastered"),
    [(None, 1, True), (0.7, 0.7, True), (1, 0, False), (None, 0.7, False), (0, 0, False)],
)
def test_flat_groups_of_good_answers_are_a_task_mastered(kept, flat, is_mastered):
    guards = Guards(Config(prompts_per_step=2))
    if kept is not None:
        guards.check_group(group_of([-1, kept]))
    assert not any(guards.check_group(group_of([flat] * 2, outcome="flat")) for _ in range(99))
    if is_mastered:
        assert guards.check_group(group_of([flat] * 2, outcome="flat"))
    else:
        with pytest.raises(UserError, match="were flat"):
            guards.check_group(group_of([flat] * 2, outcome="flat"))


def test_answers_that_are_all_in_format_and_all_wrong_are_no_task_mastered():
    guards, flat = Guards(Config(prompts_per_step=2)), group_of([0.2, 0.2], outcome="flat")
    flat.scores = dict.fromkeys(flat.scores, Score(0.2, {"math": 0, "format": 1}, correctness=0))
    guards.check_group(group_of([0, 0.2]))
    with pytest.raises(UserError, match="were flat"):
        assert not any(guards.check_group(flat) for _ in range(100))


def test_responses_stay_text(tmp_path):
    rollouts.append_text(
        tmp_path / "text", 3, [group_of([0, 1, 0.5]), group_of([0, 0], outcome="flat", lengths=[9, 9])]
    )
    text = (tmp_path / "text").read_text()
    assert [line for line in text.splitlines() if not line.startswith("  | ")] == [
        *("step 3, prompt 'set:0': kept", "  reward 1:", "  reward 0:"),
        *("step 3, prompt 'set:0': flat", "  reward 0, cut off:"),
    ]
    assert "  | response 1\n" in text and "\x1b" not in text
