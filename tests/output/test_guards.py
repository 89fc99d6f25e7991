"""When a run is stopped, and when it is only warned."""

import pytest

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.output.guards import Guards
from nanogrpo.planning.checks import warn_of_settings
from nanogrpo.sample import Group, Prompt, Score


def test_a_wide_gap_stops_a_run_only_at_first_and_bad_gradients_only_in_a_row(capsys):
    def steps(config, *stats):
        warn_of_settings(config)
        guards = Guards(config)
        for step, (gap, skipped) in enumerate(stats, 1):
            stats = {"logprob_gap": gap, "skipped_updates": skipped, "far_ratio_share": gap / 4, "grad_norm": 1}
            guards.check_step(step, stats, knows_sampler=not config.replay)
        return capsys.readouterr().out

    assert "differ by 0.60 nats" in steps(Config(), (0.1, 0), (0.6, 0))
    assert "--minibatches" in steps(Config(clip_high=0.3))
    assert "--eval-temperature" in steps(Config(eval_samples=4, data="addition"))
    assert steps(Config(replay="file"), (0.6, 0)) == ""
    assert "--top-k 128" in steps(Config(top_p=0.9)) and steps(Config(top_p=0.9, top_k=5)) == ""
    assert steps(Config(), (0.1, 0), *[(0.4, 0)] * 5).count("10% of the tokens are over twice") == 3
    with pytest.raises(UserError):
        steps(Config(top_p=0.9), (0.6, 0))
    assert steps(Config(), (0, 1), (0, 1), (0, 0), (0, 1)).count("skipped") == 3
    for stats in [(0.6, 0)], [(float("nan"), 0)], [(0, 1)] * 3:
        with pytest.raises(UserError):
            steps(Config(), *stats)


def test_a_source_whose_rewards_never_work_stops_the_run_soon_and_one_that_fails_at_times_does_not():
    def groups_until_stop(*scores):
        guards = Guards(Config())
        for id, score in enumerate(scores, 1):
            try:
                guards.check_score(Group(id, Prompt("", None, "", None, "a"), {id: None}), score)
            except UserError as error:
                assert score.error in str(error)
                return id

    failed, hung = Score(None, error="it raised"), Score(None, error="longer than --reward-timeout 30")
    assert groups_until_stop(*[failed] * 99) == groups_until_stop(*[hung] * 99) == 16
    assert groups_until_stop(failed, hung, Score(0), *[failed, hung] * 99) is None


def test_a_replay_warns_of_the_flags_that_were_given_and_not_of_its_recipes(capsys):
    warn_of_settings(Config(recipe="tiny", replay="rollouts.jsonl"))
    assert not capsys.readouterr().out
    warn_of_settings(Config(data="rows.jsonl", replay="rollouts.jsonl"))
    assert "do nothing" in capsys.readouterr().out
