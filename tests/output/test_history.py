"""Experiments stay apart: the history of a run's starts, and --fresh."""

import json
import os
import subprocess
from dataclasses import replace
from unittest.mock import patch

import pytest

import tiny
from launch import ROOT
from nanogrpo.checkpoint import Manifest, checkpoint_folder, checkpoint_steps
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.output import history
from nanogrpo.output.outdir import OutDir, stored_record


def begin(config, identity="a"):
    out = OutDir(config, {"model": identity})
    out.record_start([], {}, trains=True)
    out.begin(tiny.make_plan(), None)
    out.add_line({"step": 1, "lr": config.peak_lr})
    out.lock.close()
    return out


@pytest.fixture
def config(tmp_path):
    config = Config(out=str(tmp_path / "run"))
    begin(config)
    (tmp_path / "run/notes.txt").write_text("mine")
    return config


def test_a_start_records_the_commit_and_the_source(config, tmp_path):
    [start] = history.read(tmp_path / "run")
    assert {"nanogrpo/loss.py", "nanogrpo/head.py", "train.py"} <= start["files"].keys()
    if (ROOT / ".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert start["commit"].removesuffix("-dirty") == head[:12]


def test_fresh_keeps_each_old_run_beside_the_new_one_and_leaves_other_files(config, tmp_path):
    for lr, model in (0.1, "a"), (0.2, "b"):
        out = begin(replace(config, fresh=True, lr=lr), model)
    assert out.metrics() == [{"step": 1, "lr": 0.2}] and len(history.read(out.path)) == 1
    assert "1e-06" in (tmp_path / "run.old-1/metrics.jsonl").read_text()
    assert "0.1" in (tmp_path / "run.old-2/metrics.jsonl").read_text()
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


TORCHRUN = {"TORCHELASTIC_ERROR_FILE": "/tmp/a/attempt_0/0/error.json", "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    ("first", "then", "is_restart"),
    [
        (TORCHRUN, {"TORCHELASTIC_ERROR_FILE": "/tmp/a/attempt_1/0/error.json"}, True),
        (TORCHRUN, {"TORCHELASTIC_ERROR_FILE": "/tmp/b/attempt_0/0/error.json"}, False),
        ({"SLURM_JOB_ID": "7"}, {"SLURM_RESTART_COUNT": "1"}, True),
        ({"SLURM_JOB_ID": "7"}, {}, False),  # a second command in one allocation
        ({"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "8", "SLURM_RESTART_COUNT": "1"}, False),
    ],
)
def test_fresh_does_not_start_over_at_an_automatic_restart(tmp_path, first, then, is_restart):
    for environment in first, first | then:
        with patch.dict(os.environ, environment):
            begin(Config(out=str(tmp_path / "run"), fresh=True))
    assert (tmp_path / "run.old-1").exists() != is_restart


def test_a_start_that_saved_nothing_does_not_hide_its_change_from_the_next(config, tmp_path, capsys):
    (checkpoint := checkpoint_folder(tmp_path / "run", 1)).mkdir(parents=True)
    (checkpoint / "checkpoint.json").write_text(json.dumps(vars(Manifest(1, 0, {}, {}))))
    said = []
    for changes in dict(lr=0.1), dict(lr=0.1), dict(steps=9), dict(debug=True, reward_workers=1):
        begin(replace(config, **changes))
        said.append(capsys.readouterr().out)
    assert said[0] == said[1] and "--lr from 1e-06 to 0.1" in said[0] and "mix" in said[0]
    assert said[2:] == ["warning: changed since this run last trained: --steps from null to 9.\n", ""]


@pytest.mark.parametrize("line", ['{"step": 0, "ti', '{"step": 0}', "3"])
def test_a_damaged_history_is_named(config, tmp_path, line):
    with (tmp_path / "run/history.jsonl").open("a") as file:
        file.write(f"\n{line}\n")
    with pytest.raises(UserError, match="history.jsonl is damaged"):
        begin(config)


def test_fresh_moves_neither_what_the_new_run_reads_nor_a_folder_that_is_no_run(config, tmp_path):
    (tmp_path / "run/model").mkdir()
    with pytest.raises(UserError, match="would move --model"):
        begin(replace(config, fresh=True, model=str(tmp_path / "run/model")))
    (tmp_path / "run/model/config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(UserError, match="would overwrite"):
        begin(replace(config, fresh=True, out=str(tmp_path / "run/model")))
    assert not list(tmp_path.rglob("*.old-*"))


def test_flags_are_compared_with_the_config_of_a_run_that_has_no_history(config, tmp_path, capsys):
    (tmp_path / "run/history.jsonl").unlink()
    begin(replace(config, loss="gspo"))
    assert 'changed since this run last trained: --loss from "grpo" to "gspo".' in capsys.readouterr().out


def train(folder, saved, rewards=None, **flags):
    """A start that saves at each of these steps. Returns the checkpoints that are left."""
    out = OutDir(Config(out=folder, **flags), {"model": "a"})
    out.record_start([], {}, trains=True)
    out.begin(tiny.make_plan(), "a commit")
    for step in saved:
        (checkpoint := checkpoint_folder(folder, step)).mkdir(parents=True)
        (checkpoint / "checkpoint.json").write_bytes(Manifest(step, 0, {}, {}).to_json())
        out.add_line({"step": step, "eval_reward": (rewards or {}).get(step)})
        out.prune()
    out.lock.close()
    return checkpoint_steps(folder)


def test_the_best_checkpoint_stays_and_so_does_the_one_at_which_the_experiment_changed(tmp_path):
    assert train(tmp_path, range(1, 7), rewards={1: 0.2, 2: 0.9, 3: 0.5}) == [2, 5, 6]
    assert train(tmp_path, [7, 8], steps=200) == [2, 7, 8]
    assert train(tmp_path, range(9, 14), rewards={10: 0.95}, lr=0.1) == [2, 8, 10, 12, 13]
    # On another scale, a lower figure may be the better model.
    assert train(tmp_path, range(14, 18), rewards={14: -3, 15: -2}, lr=0.1, reward="mine.py:f")[-3:] == [15, 16, 17]


def test_a_forgotten_flag_deletes_nothing_and_a_given_one_is_heeded(tmp_path):
    assert train(tmp_path, range(1, 5), keep_checkpoints=100) == [1, 2, 3, 4]
    assert train(tmp_path, range(5, 9)) == [1, 2, 3, 4, 7, 8]
    assert train(tmp_path, [9], keep_checkpoints=2) == [8, 9]


def test_a_checkpoint_that_is_a_link_or_holds_a_file_of_the_users_stays(tmp_path):
    train(folder := tmp_path / "run", [1, 2])
    checkpoint_folder(folder, 1).symlink_to(checkpoint_folder(folder, 1).rename(tmp_path / "elsewhere"))
    (checkpoint_folder(folder, 2) / "notes.txt").write_text("mine")
    assert train(folder, [3, 4, 5]) == [1, 2, 4, 5]


def test_lines_that_no_checkpoint_covers_are_set_aside(tmp_path):
    train(tmp_path, [1, 2])
    before = (tmp_path / "metrics.jsonl").read_text()
    (tmp_path / "checkpoints").rename(tmp_path / "moved")
    train(tmp_path, [])
    assert (tmp_path / "superseded/metrics.jsonl").read_text() == before != (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ["report.png", "timeline.json", "responses.txt", "profile-rank0.json"])
def test_a_file_of_the_users_with_one_of_our_names_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"holds {name}"):
        train(tmp_path, [])


def test_an_automatic_restart_with_fresh_keeps_the_hub_commit(tmp_path):
    with patch.dict(os.environ, TORCHRUN):
        train(tmp_path, [1], fresh=True)
        assert stored_record(Config(out=tmp_path, fresh=True))["model_commit"] == "a commit"
    assert stored_record(Config(out=tmp_path, fresh=True)) == {}


def test_an_upgrade_is_one_change_and_other_inputs_are_named(config, tmp_path):
    [before] = history.read(tmp_path / "run")
    now = history.describe_start(config, 0, [], {"the evaluation set a": "1", "the evaluation set b": "2"})
    before["files"] = {f"nanogrpo/old{number}.py": "0" for number in range(97)}
    before["inputs"] = {"the evaluation set a": "0"}
    source, evaluation = history.changes(before, now, config)
    assert source.endswith("of nanogrpo's source files") and evaluation == "the evaluation set a"
