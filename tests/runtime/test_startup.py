"""What is refused before a weight is read, and the guards that watch a run."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers

import tiny
from nanogrpo.config import Config
from nanogrpo.errors import UserError, printable, say_error
from nanogrpo.output.outdir import OutDir, default_out
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.output.timeline import Timeline
from nanogrpo.policy import pretrained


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


def test_the_verdict_gives_the_largest_loss_as_a_share_of_those_ranks_time():
    timeline = Timeline(tiny.make_plan(2, rollout_gpus=1), 0)
    timeline.enter(0, "training", 0)
    timeline.enter(1, "generating", 0)
    timeline.enter(1, "waiting", 59)
    timeline.blame("rewards", 90)
    timeline.cut(100)
    assert "80% of the time" in timeline.verdict()
    assert "rollout ranks waited 31% of their time on the staleness limit" in timeline.verdict()


def test_text_cannot_steer_the_terminal(capfd):
    say_error("the column \x1b[2J\u202e\nerror: is odd", details="\x1b]0;title\x07\n")
    assert capfd.readouterr().err == "\\x1b]0;title\\x07\nerror: the column \\x1b[2J\\u202e error: is odd\n"
    assert printable("a\x1b[2J\r[b]é\n") == "a\\x1b[2J\\r[b]é\n"
