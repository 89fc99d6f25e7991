"""A batch's way to the trainers and to disk, at sizes where it takes another path."""

import json
import pickle
import threading
import time

import numpy as np

import tiny
from nanogrpo.checkpoint import checkpoint_folder
from nanogrpo.config import Config
from nanogrpo.output import rollouts
from nanogrpo.output.monitor import Monitor
from nanogrpo.output.outdir import OutDir
from nanogrpo.planning.hardware import named_hardware
from nanogrpo.runtime.remote import RemoteSample, hold_back
from nanogrpo.sample import Group, Prompt, Score

STATS = dict(flops=1.0, logprob_gap=0.0, skipped_updates=0)


def long_group():
    [samples] = tiny.make_batch(((5, (3, 900, 1500)),)).groups
    for id, sample in enumerate(samples):
        sample.id = id
    prompt = Prompt("a:0", samples[0].prompt_tokens, "Q?", "half of \ud83d", "a")
    return Group(0, prompt, dict(enumerate(samples)), scores={one.id: Score(one.reward) for one in samples})


def test_long_answers_stay_behind_until_they_are_read(monkeypatch):
    batch = tiny.make_batch(())
    batch.groups.append(list(long_group().samples.values()))
    light, responses = hold_back(batch)
    fetched = []
    monkeypatch.setattr(RemoteSample, "fetch", lambda id: fetched.append(id) or responses[id], raising=False)
    [samples] = pickle.loads(sent := pickle.dumps(light)).groups
    assert len(sent) < 2000 and [sample.response_length for sample in samples] == [3, 900, 1500] and not fetched
    for ours, theirs in zip(samples, batch.groups[0]):
        assert np.array_equal(ours.tokens, theirs.tokens) and np.array_equal(ours.logprobs, theirs.logprobs)
    assert fetched == [1, 2]


def test_rollouts_are_plain_json_and_come_back_bit_for_bit(tmp_path):
    group, path = long_group(), tmp_path / "rollouts.jsonl"
    rollouts.append(path, 1, group)
    assert json.loads(path.read_text().split("\n")[0]).keys() == rollouts.to_records(1, group)[0].keys()
    [again] = rollouts.RolloutFile(str(path), tiny.VOCAB, 2000).batch(0)
    for ours, theirs in zip(again.samples.values(), group.samples.values(), strict=True):
        assert np.array_equal(ours.tokens, theirs.tokens) and np.array_equal(ours.logprobs, theirs.logprobs)


def test_only_a_stops_checkpoint_goes_ahead_of_a_slow_log(tmp_path, monkeypatch, capsys):
    config, plan = Config(out=str(tmp_path), save_rollouts=True), tiny.make_plan()
    out = OutDir(config, {"model": "a"})
    out.begin(plan)
    disk, errors = threading.Event(), []
    monkeypatch.setattr(rollouts, "append", lambda *_: disk.wait(60))
    monitor = Monitor(config, plan, named_hardware("H100", 1), out, 9, errors.append)
    monitor.trained(1, 1, [long_group()], dict(STATS), time.time() + 1)
    checkpoint_folder(tmp_path, 1, partial=True).mkdir(parents=True)
    monitor.saved(1, {})
    time.sleep(0.3)
    assert out.checkpoint_steps() == []
    monitor.writer.hurry.set()
    monitor.writer.records.submit(print).result(timeout=30)
    assert out.checkpoint_steps() == [1] and (tmp_path / "logs-unfinished").exists()
    disk.set()
    monitor.close(finished=False)
    assert not errors and not (tmp_path / "logs-unfinished").exists()
