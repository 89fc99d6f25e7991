"""What is refused before a weight is read, and the guards that watch a run."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers

import tiny
from launch import ROOT
from nanogrpo.config import DEFAULTS, Config, parse
from nanogrpo.errors import UserError, printable, say_error
from nanogrpo.output.guards import Guards
from nanogrpo.output.outdir import OutDir, default_out
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.output.timeline import Timeline
from nanogrpo.planning.checks import check_for_training, warn_of_settings
from nanogrpo.policy import pretrained
from nanogrpo.sample import Group, Prompt, Score


def test_flags_override_a_recipe():
    config = parse(args=["--steps", "3", "--recipe", "demo", "--no-lend", "--offload"])
    assert (config.steps, config.data, config.lend, config.offload) == (3, ("addition",), False, True)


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


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"max_position_embeddings": 1000}, "context of .* is 1,000"),
        (
            {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1, "layer_types": None},
            "sliding window",
        ),
        ({"attn_logit_softcapping": 30.0}, "soft-capping"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
        ({"use_sliding_window": False, "sliding_window": 64}, None),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(models, tmp_path, changes, cause):
    stored = json.loads((models / "qwen2/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | changes))
    config = Config(model=str(tmp_path), max_new_tokens=100)
    if cause:
        with pytest.raises(UserError, match=cause):
            pretrained.read_architecture(config)
    else:
        assert pretrained.read_architecture(config).head_dim == 32
        with pytest.raises(UserError, match="no model.safetensors"):
            pretrained.weight_files(str(tmp_path))
        with pytest.raises(UserError, match="tokenizer"):
            pretrained.load_tokenizer(config)


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, trace = tiny.save_model(tiny.make_model("llama-tied"), tmp_path / "model"), tmp_path / "ran"
    code = f"open({str(trace)!r}, 'w')\nimport transformers\nclass Own(transformers.PreTrainedTokenizerFast): ..."
    (folder / "own.py").write_text(code)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}})
    )
    pretrained.load_tokenizer(Config(model=str(folder)))
    assert not trace.exists()
    pretrained.load_tokenizer(Config(model=str(folder), trust_remote_code=True))
    assert trace.exists()


ROLLOUT = dict(step=1, prompt_id=7, prompt_tokens=[1], response_tokens=[2, 3], logprobs=[-1, -2], reward=1)


@pytest.mark.parametrize(
    "line",
    [{**ROLLOUT, **change} for change in ({"logprobs": [-1]}, {"response_tokens": [2, 999]}, {"prompt_tokens": []},
     {"reward": "high"}, {"reward": float("nan")}, {"prompt_tokens": [1] * 99})] + [{"step": 1}, [1]],
)  # fmt: skip
def test_a_bad_rollout_is_named_by_its_line(tmp_path, line):
    (tmp_path / "r.jsonl").write_text(f"{json.dumps(ROLLOUT)}\n\n{json.dumps(line)}\n")
    with pytest.raises(UserError, match="r.jsonl, line 3"):
        RolloutFile(str(tmp_path / "r.jsonl"), SimpleNamespace(vocab_size=320), 50)


def test_a_replay_needs_only_six_fields(tmp_path):
    changes = [{}, {"prompt_id": 8}, {"reward": 0}, {"reward": None}, {"step": 5}]
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(ROLLOUT | change) + "\r\n" for change in changes))
    file = RolloutFile(str(tmp_path / "r.jsonl"), SimpleNamespace(vocab_size=320), 50)
    assert [[group.rewards for group in file.batch(index)] for index in range(file.steps)] == [[[1, 0], [1]], [[1]]]


def test_the_default_folder_follows_the_experiment_and_not_the_layout():
    config = Config()
    assert default_out(config) == default_out(replace(config, steps=9, tp=2, save_every=1))
    assert (
        len({default_out(replace(config, **change)) for change in ({}, {"seed": 1}, {"lr": 1.0}, {"data": ("x",)})})
        == 4
    )


def test_a_folder_of_other_files_is_not_taken_over(models):
    with pytest.raises(UserError, match="would overwrite"):
        OutDir(Config(out=str(models / "qwen3")), {"model": "x"})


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


def test_the_verdict_gives_the_largest_loss_as_a_share_of_those_ranks_time():
    timeline = Timeline(tiny.make_plan(2, rollout_gpus=1), 0)
    timeline.enter(0, "training", 0)
    timeline.enter(1, "generating", 0)
    timeline.enter(1, "waiting", 59)
    timeline.blame("rewards", 90)
    timeline.cut(100)
    assert "80% of the time" in timeline.verdict()
    assert "rollout ranks waited 31% of their time on the staleness limit" in timeline.verdict()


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


def test_text_cannot_steer_the_terminal(capfd):
    say_error("the column \x1b[2J\u202e\nerror: is odd", details="\x1b]0;title\x07\n")
    assert capfd.readouterr().err == "\\x1b]0;title\\x07\nerror: the column \\x1b[2J\\u202e error: is odd\n"
    assert printable("a\x1b[2J\r[b]é\n") == "a\\x1b[2J\\r[b]é\n"


def test_pass_reward_is_a_number_and_knows_whether_it_was_given():
    unset, given = parse(args=[]), parse(args=["--pass-reward", "1"])
    assert (unset.pass_reward, unset.given_pass_reward, given.given_pass_reward) == (1.0, None, 1.0)
