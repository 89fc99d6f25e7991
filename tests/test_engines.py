"""Both engines against transformers' own forward, and the sampler against an engine that answers a step late."""

import types
from collections import deque
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import tiny
from launch import found_in, lines, run, task
from nanogrpo.errors import UserError
from nanogrpo.layout import build_ranks
from nanogrpo.queues import Generate, Stop, Train, Wake
from nanogrpo.sample import Decoding, Sample
from nanogrpo.sampler import Output, Sampler
from nanogrpo.vllm_engine import VllmEngine, with_defaults

gpu, vllm = pytest.mark.gpu, pytest.mark.vllm


ENGINES = [
    ("transformers", "cpu"),
    pytest.param("vllm", "cpu", marks=vllm),
    pytest.param("transformers", "cuda", marks=gpu),
    pytest.param("vllm", "cuda", marks=[gpu, vllm]),
]


def findings(*command, gpu=False):
    options = dict(gpu=True, env={"TRITON_F32_DEFAULT": "ieee"}) if gpu else {}
    return found_in(run(*command, **options))


def check_any_engine(found):
    assert max(found["temperatures"]) < 1e-4, "sampler and trainer apply temperature alike, and no repetition penalty"
    assert found["greedy"] == 0 and found["top_k"] == 2 and found["top_p"] < 0.3 and found["stops"]
    assert max(found["syncs"]) < 1e-4, "after A, B, A no old weight, head, expert or prefix is left"
    assert found["survived"] and found["woken"] < 1e-4
    assert found["tensor_bytes"][2] <= found["tensor_bytes"][1], "sleeping and waking must leave nothing behind"
    assert found["never_sent"] == "the weight sync left out model.norm.weight"


@pytest.mark.parametrize("kind", ["qwen3-tied", "moe"])
@pytest.mark.parametrize(("engine", "where"), ENGINES)
def test_engine(models, engine, where, kind):
    found = findings("tests/support/on_engine.py", engine, models / kind, kind, gpu=where == "cuda")
    check_any_engine(found)
    assert found["free"] > 100 and found["distinct"] == 24, "generation_config.json's top-k must not apply"
    assert found["endings"] == [tiny.EOS, tiny.OTHER_EOS] and not found["eos_inside"]
    assert found["top_p"] > 0.2 and found["crowd"] < 1e-4
    share, expected = found["likeliest"]
    assert abs(share - expected) < 4 * (expected * (1 - expected) / 400) ** 0.5
    if engine == "transformers":
        assert not found["cudnn"]
        return
    assert found["max_num_seqs"] == 37, "--engine-args must reach vLLM"
    assert found["symmetric_memory"] is False
    assert found["continued"][0] < 1e-4 and found["continued"][1] == 256, "a decoded block must reach the prefix cache"
    assert len(found["whole_experts"]) == (2 if kind == "moe" else 0) and found["unfinished"] == 0
    if where == "cpu":
        assert found["not_repacked"] > 0.1, "vLLM no longer needs repack_weights"
        assert found["compiled"] == 0, "on a CPU a job must not wait for a compiler"


@vllm
def test_vllm_with_the_model_runner_and_the_scheduler_of_a_gpu(models):
    found = findings("tests/support/on_v2_runner.py", "tests/support/on_engine.py", "vllm", models / "moe", "moe")
    assert (found["runner"], found["scheduler"]) == ("vllm.v1.worker.cpu.model_runner", "AsyncScheduler")
    check_any_engine(found)
    assert found["batch_tokens"] == 8 * 600, "a step must hold no more tokens than its samples can have"
    assert found["whole_experts"] == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


@vllm
def test_a_request_that_vllm_preempts_keeps_its_log_probs_kept_tokens_and_routes(models):
    found = findings("tests/support/on_v2_runner.py", "tests/support/on_full_cache.py", models / "moe")
    assert found["preempted"] > 0
    assert found["samples"] == [{"tokens": 12, "log-probs": True, "kept tokens": True, "routes": True}] * 4


@vllm
@gpu
@pytest.mark.parametrize("flag", ["--kv-dtype", "--engine-weights"])
def test_fp8_stays_close_to_the_trainer_through_syncs(models, tmp_path, flag):
    flags = (flag, "fp8", "--steps", 3, "--lr", 0.01, "--max-staleness", 0, "--out", tmp_path)
    run("train.py", *task(models, engine="vllm"), *flags, gpu=True)
    assert max(line["logprob_gap"] for line in lines(tmp_path / "metrics.jsonl")) < 0.25


def test_a_users_engine_options_keep_ours_beside_them():
    ours = {"compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}}
    given = {"compilation_config": {"mode": 0, "pass_config": {"enable_sp": True}}, "seed": 1}
    merged = {"mode": 0, "pass_config": {"enable_sp": True, "fuse_allreduce_rms": False}}
    assert with_defaults(given, ours) == {"compilation_config": merged, "seed": 1}
    with pytest.raises(UserError, match="compilation_config must be a JSON object"):
        with_defaults({"compilation_config": 3}, ours)


def test_a_wake_frees_no_memory_before_the_gpu_has_finished(monkeypatch):
    engine, calls = VllmEngine.__new__(VllmEngine), Mock()
    vars(engine).update(gpu=True, asleep=True, engine=calls, names=[], experts={}, loads=0)
    monkeypatch.setattr(torch.cuda, "synchronize", calls.synchronize)
    monkeypatch.setattr(torch.cuda, "empty_cache", calls.empty_cache)
    engine.load([])
    each_half = ["synchronize", "empty_cache", "wake_up"]
    assert [name for name, *_ in calls.mock_calls] == [*each_half, "collective_rpc", *each_half]


class LateEngine:
    """Like vLLM on a GPU, it has one step in flight. Each token that it draws is its place in the response."""

    def __init__(self):
        self.requests, self.in_flight, self.seeds, self.awake = {}, [], [], False

    def submit(self, request, sample, seed):
        assert self.awake
        self.requests[request] = deque(range(len(sample.response_tokens), sample.decoding.max_new_tokens))
        self.seeds.append(seed)

    def step(self):
        ready = self.in_flight
        drawn = [(id, left.popleft(), not left) for id, left in self.requests.items() if left]
        self.in_flight = [
            Output(id, [token], [-1.0], done, {"pair": np.array([[token, -token]])}) for id, token, done in drawn
        ]
        return ready

    def load(self, weights):
        self.awake = True

    def sleep(self):
        self.requests, self.awake = {}, False


def test_a_sample_handed_back_goes_on_with_no_token_lost_or_repeated(world):
    engine, sent, script = LateEngine(), [], deque()
    link = types.SimpleNamespace(enter=lambda _: None, send=sent.append, receive_batch=lambda: "a batch")
    link.receive = lambda wait: script.popleft() if script else [Stop(True)] * wait
    sampler = Sampler(engine, tuple, link, build_ranks(tiny.make_plan(), torch.device("cpu")), 0, [9], None)
    samples = [Sample(id, np.ones(3, np.int32), Decoding(length)) for id, length in ((0, 10), (1, 8))]
    script += [[Wake(), Generate(samples)], [], [], [], [], [Train()]]
    assert sampler.generate_until_batch() == "a batch" and not engine.awake and engine.in_flight
    partial_rollouts = sent[-1].partial_rollouts
    assert [sample.response_tokens.tolist() for sample in partial_rollouts] == [[0, 1, 2]] * 2

    script.append([Wake(), Generate(partial_rollouts)])
    assert sampler.generate_until_batch() is None
    finished = [sample for report in sent for sample in report.finished]
    assert [(s.response_tokens.tolist(), len(s.logprobs), s.finished) for s in finished] == [
        (list(range(8)), 8, False),
        (list(range(10)), 10, True),  # its last token is an EOS, which stays and is trained on
    ]
    assert finished[1].per_token["pair"].tolist() == [[token, -token] for token in range(10)]
    script.append([Generate(samples), Train()])
    engine.awake, sampler.seed = True, 1
    sampler.generate_until_batch()
    assert len(set(engine.seeds)) == 6, "each sample, continuation and --seed draws afresh"
