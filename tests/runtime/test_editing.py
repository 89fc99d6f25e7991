"""The loop of a person who edits the project: run, change something, look closer, run again."""

import shutil
from statistics import mean

import pytest

from launch import REWARDS, ROOT, found_in, lines, run, task


@pytest.mark.quick
def test_train_raises_or_returns_in_one_process_and_the_reward_rises(models, tmp_path):
    output = run("tests/support/sweep.py", models, tmp_path, "transformers")
    found = found_in(output)
    data_error, loss_error = found["raised"]
    assert "UserError" in data_error and "missing.jsonl" in data_error and "ZeroDivisionError" in loss_error
    assert found["left"] == [] and found["has Ctrl-C"] and "is finished, at step 10" in output
    rewards = [line["sampled_reward"] for line in lines(tmp_path / "learns/metrics.jsonl")]
    assert mean(rewards[:3]) < 0.35 and mean(rewards[-3:]) > 0.6, rewards


def test_a_fork_sees_its_own_warnings_debugs_its_code_and_is_told_what_it_changed(models, tmp_path):
    fork, out, reward, keys = (tmp_path / name for name in ("fork", "out", "reward.py", "keys"))
    shutil.copytree(ROOT / "nanogrpo", fork / "nanogrpo")
    script, _ = (shutil.copy(ROOT / name, fork) for name in ("train.py", "rollout.py"))
    shutil.copy(REWARDS, reward)
    flags = (*task(models), "--reward", f"{reward}:varied", "--max-new-tokens", 4, "--out", out, "--steps")
    first = run(script, *flags, 1)
    assert "warning" not in first
    assert all(word in first for word in ("(batch ", "truncated", "entropy", "grad")), "the step's line"

    with reward.open("a") as file:
        file.write("""
def varied(response_tokens, plain=varied):
    if next(CALLS) == 0:
        breakpoint()
    return plain(response_tokens)
""")
    with (fork / "nanogrpo/loss.py").open("a") as file:
        file.write("""
def noisy(tokens, config):
    import logging, warnings
    logging.warning("a root logger")
    logging.getLogger(__name__).warning("a named logger")
    warnings.warn("a warning")
    return grpo(tokens, config)
LOSSES["grpo"] = noisy
""")
    output = run(script, *flags, 1)
    assert "is finished" in output and "--fresh" in output and "nanogrpo/loss.py" in output and str(reward) in output

    keys.write_text("p f'{len(response_tokens) * 0 + 6 * 7} in the debugger'\nc\n")
    with keys.open() as stdin:
        output = run(script, *flags, 2, "--lr", 0.5, "--debug", stdin=stdin)
    assert "resuming from step 1" in output and "--lr from 1e-06 to 0.5" in output and "nanogrpo/loss.py" in output
    assert all(text in output for text in ("42 in the debugger", "a root logger", "a named logger", "a warning"))
    history = lines(out / "history.jsonl")
    assert [(start["step"], start["trains"]) for start in history] == [(0, True), (1, False), (1, True)]
    assert [start["flags"]["lr"] for start in history] == [1e-6, 1e-6, 0.5]
