"""A Python caller gets the command line's recipes, choices and errors, and its run's folder."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from launch import ROOT
from nanogrpo.config import DEFAULTS, Config, parse
from nanogrpo.errors import UserError
from nanogrpo.output.outdir import default_out
from nanogrpo.planning.checks import check_for_training

# As aa5c5a3 names them.
FOLDERS = [
    ("", "runs/Qwen3-0.6B-44136fa3"),
    ("--recipe demo", "runs/demo-ea207ea0"),
    ("--recipe demo --lora-rank 16", "runs/demo-f345bd15"),
    ("--recipe qwen3-8b-lora", "runs/qwen3-8b-lora-f3043606"),
    ("--recipe qwen3-8b-lora --lr 1e-6", "runs/qwen3-8b-lora-2f738e72"),
    ("--lora-rank 8 --lora-alpha 16", "runs/Qwen3-0.6B-93384924"),
    ("--lr 1e-6 --pass-reward 1 --steps 5", "runs/Qwen3-0.6B-44136fa3"),
    ("--stop a b --top-p 0.9 --tools t.py:f --engine vllm", "runs/Qwen3-0.6B-83e3c7db"),
]
SECRET = "runs/Qwen3-0.6B-f1637e9e"


def test_a_recipe_fills_in_what_is_not_given():
    typed = parse(args="--recipe demo --group-size 4 --max-staleness 4".split())
    assert Config(recipe="demo", group_size=4, max_staleness=4) == typed == pickle.loads(pickle.dumps(typed))
    assert (typed.max_new_tokens, typed.max_staleness, typed.peak_lr) == (12, 4, 1e-5)
    assert replace(Config(group_size=4), recipe="demo") == Config(recipe="demo", group_size=4)
    assert replace(Config(), pass_reward=1.0).given_pass_reward == 1 and Config().given_pass_reward is None
    assert default_out(Config(lora_rank=8, lora_alpha=16, skip_flat=False)) == FOLDERS[5][1]
    assert parse(args=["--pass-reward", "1"]).given_pass_reward == 1 and not parse(args=["--no-lend"]).lend
    assert replace(typed, seed=1).given.keys() == {"recipe", "group_size", "max_staleness", "seed"}


def test_countdown_brings_its_evaluation_and_expected_lengths_and_falls_back_to_any_flag():
    def brought(flags):
        config = parse(args=flags.split())
        return (
            config.eval_temperature,
            config.eval_top_p,
            config.eval_top_k,
            config.expected_tokens,
            config.expected_flat,
        )

    assert brought("") == brought("--data countdown,reward=format") == (0.6, 0.95, 20, 1700, 0.65)
    assert brought("--data mine.jsonl") == brought("--data countdown addition") == (0, 1, 0, 1024, 0.4)
    assert brought("--eval-temperature 0 --expect-flat 0") == (0, 1, 0, 1700, 0)
    assert brought("--eval-data mine.jsonl --max-new-tokens 800") == (0, 1, 0, 200, 0.4)
    assert replace(Config(), data=["mine.jsonl"]).eval_temperature == 0


def test_values_arrive_as_the_command_line_gives_them():
    config = Config(
        stop="</answer>", data=[Path("a.csv"), "b"], out=Path("runs/a"), steps=np.int64(3), pass_rate=[0, 1]
    )
    assert config == parse(args="--stop </answer> --data a.csv b --out runs/a --steps 3".split())
    assert type(config.steps) is int


@pytest.mark.parametrize(
    "flags",
    [dict(advantage="normalised"), dict(lr_decay="cos"), dict(dtype="bf16"), dict(recipe="none"), dict(steps=2.5),
     dict(steps=0), dict(lend="False"), dict(lr="1e-5"), dict(group_size=None), dict(adam_betas=0.9), dict(data=[3]),
     dict(learning_rate=1e-5), dict(engine_args={"a": 1}), dict(top_p=1.5), dict(seed=True)],
)  # fmt: skip
def test_a_senseless_value_is_named_by_its_flag(flags):
    [name] = flags
    for make in Config, lambda **flags: replace(Config(), **flags):
        with pytest.raises(UserError, match=name.replace("_", "-")):
            make(**flags)


@pytest.mark.parametrize(("flags", "folder"), FOLDERS)
def test_a_command_finds_the_folder_that_version_0_1_gave_it(tmp_path, monkeypatch, flags, folder):
    monkeypatch.chdir(tmp_path)
    config, as_it_was = parse(args=flags.split()), parse(args=[*flags.split(), "--no-skip-flat"])
    assert default_out(as_it_was) == folder != default_out(config)
    Path(folder).mkdir(parents=True)
    record = {name: value for name, value in as_it_was.flags.items() if name not in ("passes", "skip_flat")}
    Path(folder, "config.json").write_text(json.dumps(record | {"identity": {}}))
    assert default_out(config) == folder


@pytest.mark.parametrize(
    ("folder", "stored"),
    [(SECRET, "judge.py:score,api_key=abc"), ("runs/Qwen3-0.6B-0123abcd", "judge.py:score,api_key=***")],
)
def test_a_run_with_a_key_is_found_as_each_version_stored_it(tmp_path, monkeypatch, folder, stored):
    monkeypatch.chdir(tmp_path)
    Path(folder).mkdir(parents=True)
    Path(folder, "config.json").write_text(json.dumps(Config(reward=stored).flags | {"identity": {}}))
    assert default_out(Config(reward="judge.py:score,api_key=abc")) == folder
    assert default_out(Config(reward="judge.py:score,api_key=abc", lr=0.1)) != folder


def test_two_values_of_any_option_are_two_experiments():
    specs = "target_token=yes", "target_token=no", "api_key=sk-1", "api_key=sk-2"
    assert len({default_out(Config(reward=f"judge.py:score,{spec}")) for spec in specs}) == 4


def test_help_gives_every_flag_a_meaning_and_a_default_without_loading_torch():
    command = [sys.executable, "-X", "importtime", "train.py", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60, env={"COLUMNS": "80"})
    assert result.returncode == 0 and " torch" not in result.stderr
    entries = [" ".join(entry.replace("│", " ").split()) for entry in re.split("│ (?=--)", result.stdout)]
    for name in DEFAULTS:
        described = rf"--{name.replace('_', '-')}[ ,][^(]*[a-z]{{3}}.*\. \(default:"
        assert any(re.match(described, entry) for entry in entries), name


@pytest.mark.parametrize(
    "flags",
    ["--recipe none", "--steps 0", "--lr nan", "--seed -1", "--top-p 1.5", "--engine-args [1]", "--pass-rate 1 0",
     "--group-size 1", "--temperature 0", "--loss ppo", "--minibatches 999", "--dual-clip 0.5",
     "--reward-timeout 9999999999", "--group-size 1000000000", "--gpus 100000 --plan", "--prompts-per-step 9999999",
     "--pass-reward nan", "--steps " + "9" * 30],
)  # fmt: skip
def test_a_senseless_flag_is_named(flags):
    with pytest.raises(UserError, match=flags.split()[0].strip("-")):
        config = parse(args=flags.split())
        check_for_training(config)


@pytest.mark.parametrize("name", ["stop", "prefill"])
def test_text_for_the_tokenizer_must_be_whole_characters(name):
    with pytest.raises(UserError, match=f"--{name}"):
        Config(**{name: "caf\udce9"})
