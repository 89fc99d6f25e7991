"""--skip-flat."""

from collections import Counter

import pytest

from launch import lines, run_many, task
from nanogrpo.config import Config
from nanogrpo.data.skip_flat import FlatPrompts
from nanogrpo.errors import UserError
from nanogrpo.planning.checks import check_for_training
from nanogrpo.sample import Group, Prompt, Score

PROMPTS = [Prompt(name, None, "", None, "set") for name in ("always flat", "never flat", "flat until epoch 5")]


def tried(folder, start, end):
    """The positions that a run draws from `start` on."""
    flat = FlatPrompts(lambda position: PROMPTS[position % 3], folder, start)
    positions = []
    for position in range(start, end):
        if prompt := flat.prompt_at(position):
            is_flat = position % 3 == 0 or (position % 3 == 2 and position // 3 < 5)
            flat.scored(Group(position, prompt, {}, scores={0: Score(1.0)}, outcome="flat" if is_flat else "kept"))
            positions.append(position)
    flat.store(flat.take_events())
    return positions


def test_the_pause_doubles_up_to_eight_epochs_and_ends_with_a_group_that_varies(tmp_path):
    positions = tried(tmp_path, 0, 3 * 40)
    flat, never, at_first = ([position // 3 for position in positions if position % 3 == own] for own in range(3))
    assert flat == [0, 2, 5, 10, 19, 28, 37] and never == list(range(40)) and at_first == [0, 2, *range(5, 40)]


@pytest.mark.parametrize("cursor", [0, 1, 7, 16, 40])
def test_a_resume_forgets_what_came_after_its_checkpoint_and_a_torn_line(tmp_path, cursor):
    whole = tried(tmp_path, 0, 60)
    with (tmp_path / "flat_prompts.jsonl").open("a") as file:
        file.write('{"position": 6')
    assert tried(tmp_path, cursor, 60) == [position for position in whole if position >= cursor]
    assert tried(tmp_path, 50, 60) == [position for position in whole if position >= 50]


def test_a_resumed_run_goes_on_skipping(models, tmp_path):
    flags = *task(models, reward="flat_if_odd"), "--skip-flat", "--max-staleness", 0, "--max-new-tokens", 4
    flags += "--save-rollouts", "--out", tmp_path
    run_many({str(epochs): ("train.py", *flags, "--epochs", epochs) for epochs in (1, 6)})
    trained = Counter(sample["prompt_id"] for sample in lines(tmp_path / "rollouts.jsonl"))
    assert trained == {f"prompts:{number}": 6 * 4 for number in range(0, 42, 2)}
    events = lines(tmp_path / "flat_prompts.jsonl")
    assert [
        event["position"] // 42 for event in events if event["prompt"] == "prompts:1" and event["outcome"] == "flat"
    ][:2] == [0, 2]
    assert sum(line["skipped_prompts"] for line in lines(tmp_path / "metrics.jsonl")) == 21 * 3


@pytest.mark.parametrize("other", [dict(keep_flat_groups=True), dict(teacher="t")])
def test_it_is_refused_where_flat_groups_are_kept(other):
    with pytest.raises(UserError, match="--skip-flat avoids flat groups"):
        check_for_training(Config(skip_flat=True, **other))
