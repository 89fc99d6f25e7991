"""A batch's way to the trainers and to disk."""

import json
import pickle
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tiny
from nanogrpo.checkpoint import Commits, checkpoint_folder, checkpoint_steps
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.output import rollouts
from nanogrpo.output.monitor import Sources
from nanogrpo.output.outdir import OutDir
from nanogrpo.output.training import TrainingMonitor
from nanogrpo.packing import split
from nanogrpo.queues import Exit, QueueClient, QueueServer, in_pieces
from nanogrpo.sample import Group, Prompt, Sample, Score
from nanogrpo.scheduler import Scheduler

STATS = dict(
    flops=1.0,
    weights=1,
    update_norm=1.0,
    grad_norm=1.0,
    entropy=1.0,
    logprob_gap=0.0,
    far_ratio_share=0.0,
    skipped_updates=0,
)


def long_group():
    [samples] = tiny.make_batch(((5, (3, 900, 1500)),)).groups
    for id, sample in enumerate(samples):
        sample.id = id
        sample.reward_parts = {"only": sample.reward}
        sample.per_token = {"routes": sample.response_tokens[:, None].repeat(3, 1), "credit": sample.logprobs / 3}
    prompt = Prompt("a:0", samples[0].prompt_tokens, "Q?", "half of \ud83d", "a")
    return Group(
        0, prompt, dict(enumerate(samples)), scores={one.id: Score(one.reward, one.reward_parts) for one in samples}
    )


def test_rollouts_are_plain_json_and_come_back_bit_for_bit(tmp_path):
    group, path = long_group(), tmp_path / "rollouts.jsonl"
    rollouts.append(path, 1, group)
    assert set(json.loads(path.read_text().split("\n")[0])) == {
        *("step", "prompt_id", "prompt_tokens", "response_tokens", "logprobs", "reward", "reward_parts", "per_token"),
        *("prompt", "response", "answer", "finished", "group", "version", "sampling"),
    }
    [again] = rollouts.RolloutFile(str(path), SimpleNamespace(vocab_size=tiny.VOCAB), 2000).batch(0)
    for ours, theirs in zip(again.samples.values(), group.samples.values(), strict=True):
        assert np.array_equal(ours.tokens, theirs.tokens) and np.array_equal(ours.logprobs, theirs.logprobs)
        assert ours.reward_parts == theirs.reward_parts and ours.per_token.keys() == {"routes", "credit"}
        assert all(np.array_equal(ours.per_token[name], array) for name, array in theirs.per_token.items())


def test_arrays_of_the_wrong_length_are_refused_by_their_line(tmp_path):
    group = long_group()
    group.samples[1].per_token["credit"] = np.zeros(2)
    rollouts.append(tmp_path / "rollouts.jsonl", 1, group)
    with pytest.raises(UserError, match="line 2.*'credit' must have a row for each token"):
        rollouts.RolloutFile(str(tmp_path / "rollouts.jsonl"), SimpleNamespace(vocab_size=tiny.VOCAB), 2000)


def test_each_replica_is_sent_its_own_samples_and_no_others():
    batch = tiny.make_batch(((5, (3, 900, 1500, 700)), (2, (800, 1100))))
    replicas = split(batch, Config(), tiny.make_plan(3, tokens_per_gpu=2000), tiny.make_model("qwen3").config)
    sent = [pickle.dumps(replica) for replica in replicas]
    arrived = [micro for one in sent for micro in pickle.loads(one).micro_batches]
    samples = [sample for micro in arrived for sample in micro.samples]
    assert {type(sample) for sample in samples} == {Sample} and max(map(len, sent)) < len(pickle.dumps(batch)) / 2
    assert sorted(one.tokens.tolist() for one in samples) == sorted(
        one.tokens.tolist() for g in batch.groups for one in g
    )


def test_a_trainer_has_its_first_micro_batch_before_the_rest_is_sent_and_hears_of_a_failure_meanwhile():
    [replica] = split(tiny.make_batch(), Config(), tiny.make_plan(tokens_per_gpu=1), tiny.make_model("qwen3").config)
    post, pieces = QueueServer(1), in_pieces(replica)
    for piece in pieces:
        post.outboxes[0].put(piece)
    for count in 2, 1, 1, 1, 1, 1, 1:  # the outline travels with the first
        assert len(post.get(0)) == count

    link = QueueClient(post.serve(None), 0, stall_timeout=60, owns_process=False)
    for piece in [*pieces, *pieces[:2]]:  # a whole batch, and the start of the next
        post.outboxes[0].put(piece)
    lengths = [len(micro.samples[0]) for micro in link.receive_batch().micro_batches]
    assert lengths == [82, 28, 15, 14, 14, 6, 2]
    arriving = iter(link.receive_batch().micro_batches)
    assert len(next(arriving).samples[0]) == 82
    with pytest.raises(SystemExit):  # as a thread that saves would
        link.fail("the disk is full")
    with pytest.raises(UserError, match="the disk is full"):
        next(arriving)
    post.outboxes[0].put(Exit(0))
    link.close()


def test_a_checkpoint_waits_for_its_rollouts_and_not_for_a_slow_tracker(tmp_path, monkeypatch):
    config, plan = Config(out=str(tmp_path), save_rollouts=True), tiny.make_plan()
    out = OutDir(config, {"model": "a"})
    out.begin(plan, None)
    disk, network, errors = threading.Event(), threading.Event(), []
    monkeypatch.setattr(rollouts, "append", lambda *_: disk.wait(60))
    scheduler = Scheduler(config, plan, None, last_step=9, step=1)
    scheduler.groups = [long_group()]
    monitor = TrainingMonitor(scheduler, out, Sources(), errors.append)
    commits = Commits(config, tmp_path, 1, {})
    monitor.view(network.wait, 60)
    commits.trained(1, 1, monitor.trained(dict(STATS), time.time() + 1))
    checkpoint_folder(tmp_path, 1, partial=True).mkdir(parents=True)
    monitor.after_logs(partial(commits.commit, commits.saved(1, {})))
    time.sleep(0.3)
    assert checkpoint_steps(tmp_path) == []
    disk.set()
    monitor.records.submit(print).result(timeout=30)
    assert checkpoint_steps(tmp_path) == [1]
    network.set()
    monitor.close(was_signalled=True)
    assert not errors
