"""A figure describes everything that was sampled, and a run that has stopped learning says so."""

import numpy as np
import pytest

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.diagnosis import Diagnosis
from nanogrpo.output.guards import Guards
from nanogrpo.sample import Decoding, Group, Prompt, Sample, Score, ToolCall, Transcript

FUNCTIONS = {"set": ["f"]}


def group_of(rewards, text="Q", outcome="kept", lengths=None, calls=()):
    """A reward of None has failed, and a length of 9 is cut off."""
    group = Group(0, Prompt("set:0", None, text, None, "set"), {}, outcome=outcome)
    for id, (reward, length) in enumerate(zip(rewards, lengths or [1] * len(rewards))):
        group.samples[id] = Sample(id, [], Decoding(9), np.zeros(length), finished=length < 9, reward=reward or 0)
        group.scores[id] = (
            Score(None, error="it raised") if reward is None else Score(reward, {"f": reward}, None, reward)
        )
        group.responses[id] = f"response {id}\nstep 7, prompt 'forged': kept\x1b[2J"
    group.transcripts[0] = Transcript(calls=[ToolCall("search", outcome, 0.1) for outcome in calls])
    return group


def evaluate(*groups, unsampled=0):
    evaluated = metrics.Evaluated(FUNCTIONS, {}, None, {"set": unsampled})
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
    sampled = metrics.Sampled(Config(), FUNCTIONS, {})
    for rewards in [None, None], [1, wrong]:
        sampled.add_group(group_of(rewards, outcome="failed"))
    assert sampled.result()["sampled_reward"] == sampled.result()["reward/f"] == (1 + 3 * wrong) / 4


def test_prompts_that_were_left_out_stay_in_the_denominator_and_the_error_is_over_prompts():
    result = evaluate([1, 1], [1, 0], [0, 0], unsampled=2)
    assert result["reward"] == result["pass@1"] == result["reward/f"] == pytest.approx(0.3)
    assert result["pass@2"] == pytest.approx(0.4)
    assert result["reward_stderr"] == pytest.approx(np.std([1, 0.5, 0, 0, 0], ddof=1) / 5**0.5)


def test_repeated_rows_do_not_shrink_the_error():
    evaluated = metrics.Evaluated(FUNCTIONS, {}, None, {})
    for text, reward in [("a", 1), ("b", 0), ("c", 0)] * 32:
        evaluated.add_group(group_of([reward], text))
    assert evaluated.result()["eval/set/reward_stderr"] == pytest.approx(evaluate([1], [0], [0])["reward_stderr"])


def test_length_and_cut_off_share_count_dropped_groups():
    sampled = metrics.Sampled(Config(), FUNCTIONS, {})
    sampled.add_group(group_of([0, 0], outcome="flat", lengths=[9, 9]))
    sampled.add_group(group_of([0, 1], lengths=[2, 4]))
    result = sampled.result()
    assert [result[name] for name in ("sampled_cut_off_share", "sampled_response_length")] == [0.5, 6]


def steps_until_stop(groups_by_step, **flags):
    guards = Guards(Config(**flags))
    for step, groups in enumerate(groups_by_step, 1):
        for group in groups:
            guards.check_scores(group)
            guards.count_failures(group)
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


def diagnosed(groups, **flags):
    diagnosis = Diagnosis(Config(prompts_per_step=2, **flags), lambda step: f"Go back to step {step}.")
    for position, group in enumerate(groups):
        for sample in group.samples.values():
            sample.version = position // 10
        diagnosis.add(position, group)
        diagnosis.count_up_to(position + 1)
    return diagnosis


def flat(reward, length=1):
    return group_of([reward] * 2, outcome="flat", lengths=[length] * 2)


def test_when_nothing_is_left_the_shares_are_given_and_no_verdict():
    assert not diagnosed([flat(1)] * 99 + [group_of([0, 1])] + [flat(1)] * 99).nothing_is_left
    diagnosis = diagnosed([flat(1)] * 50 + [flat(0)] * 40 + [flat(0.5)] * 10)
    assert diagnosis.nothing_is_left and "50% all right, 40% all wrong, 10% flat" in diagnosis.describe_dropped()


def test_quick_flat_groups_do_not_count_ahead_of_a_slow_useful_one():
    diagnosis = diagnosed([])
    for position in range(500):
        if position % 50:
            diagnosis.add(position, flat(1))
    diagnosis.count_up_to(0)
    for position in range(0, 500, 50):
        diagnosis.add(position, group_of([0, 1]))
        diagnosis.count_up_to(position + 50)
        assert not diagnosis.nothing_is_left


def test_answers_that_are_all_in_format_and_all_wrong_are_all_wrong():
    group = flat(0.2)
    group.scores = dict.fromkeys(group.scores, Score(0.2, {"math": 0, "format": 1}, correctness=0))
    findings = " ".join(diagnosed([group] * 100).findings())
    assert "100% of the last 100 groups were all wrong" in findings and "math has been 0 for every answer" in findings


def test_each_cause_of_not_learning_is_told_from_the_others():
    def findings(groups=(), entropies=(1, 1), update_norm=1e-3):
        diagnosis = diagnosed(groups)
        for step, entropy in enumerate(entropies, 1):
            diagnosis.add_step(step, dict(entropy=entropy, update_norm=update_norm, grad_norm=1), weights=10**6)
        return " ".join(diagnosis.findings())

    mixed = [group_of(rewards) for rewards in ([0, 1], [1, 1], [0, 0], [1, 0]) * 16]
    assert findings(mixed) == findings(mixed + [flat(1) for _ in range(64)]) == ""
    assert "too hard" in findings([flat(0)] * 40) and "harder prompts" in findings([flat(1)] * 40)
    assert "100% of their answers were truncated" in findings([flat(0, length=9)] * 40)
    assert "collapsed, from 0.5 at step 3 to 0. Lower --lr. Go back to step 3." in findings(mixed + [flat(0)] * 32)
    weak = [group_of(rewards) for rewards in ([0, 0, 0, 1], [0] * 4) * 16]
    assert "collapsed" in (found := findings(weak + [flat(0)] * 100)) and "too hard" not in found
    assert "entropy has collapsed, from 2 to 0.1. Lower --lr. Go back to step 1." in findings((), [2, 1.5, 0.5, 0.1])
    assert "barely moved, by about 3e-09 each in a step. Raise --lr." in findings(update_norm=3e-6)


def test_responses_stay_text(tmp_path):
    rollouts.append_text(
        tmp_path / "text", 3, [group_of([0, 1, 0.5]), group_of([0, 0], outcome="flat", lengths=[9, 9])]
    )
    text = (tmp_path / "text").read_text()
    assert [line for line in text.splitlines() if not line.startswith("  | ")] == [
        *("step 3, prompt 'set:0': kept", "  reward 1:", "  reward 0:"),
        *("step 3, prompt 'set:0': flat", "  reward 0, truncated:"),
    ]
    assert "  | response 1\n" in text and "\x1b" not in text
