"""train.py itself as rank 0, with its coordinator. Threads stand for the other ranks, and Ctrl-C follows a few steps.

The peers speak to the coordinator as real ranks do. Their engines answer Countdown at once, and are right on half of
the samples of an easy puzzle, so that batches fill.
"""

import nanogrpo.runtime.script  # noqa: F401  # isort: skip  # before torch, as in train.py

import os
import re
import runpy
import signal
import threading
from itertools import permutations, product
from types import SimpleNamespace

import numpy as np
from on_null_gpu import EOS, MEAN_ANSWER_TOKENS, around

from nanogrpo.policy.pretrained import load_tokenizer
from nanogrpo.queues import Done, QueueClient
from nanogrpo.rewards import countdown_reward
from nanogrpo.runtime import job
from nanogrpo.sampler import Output, Sampler
from nanogrpo.weight_sync import WeightSync
from testbed.null_gpu.faked_world import join_faked_world

STEPS = 3


def solution(prompt):
    puzzle = re.search(r"numbers ([\d, ]+), write an expression that equals (\d+)", prompt)
    if not puzzle or len(numbers := puzzle[1].split(", ")) > 3:
        return ""
    for (a, b, *rest), first, second in product(permutations(numbers), "+-*", "+-"):
        answer = f"<answer>{a} {first} {b}{''.join(f' {second} {c}' for c in rest)}</answer>"
        if countdown_reward(answer, puzzle[2], list(map(int, numbers))):
            return answer
    return ""


class PeerEngine:
    def __init__(self, tokenizer, rank):
        self.tokenizer, self.random, self.outputs = tokenizer, np.random.default_rng(rank), []

    def submit(self, request, sample, seed):
        answer = solution(self.tokenizer.decode(sample.prompt_tokens)) if sample.id % 2 else ""
        thought = [self.tokenizer.encode(" so")[0]] * int(self.random.exponential(MEAN_ANSWER_TOKENS))
        tokens = [*thought, *self.tokenizer.encode(answer), EOS][: sample.tokens_left]
        self.outputs.append(Output(request, tokens, [0.0] * len(tokens), True))

    def step(self):
        outputs, self.outputs = self.outputs, []
        return outputs

    def load(self, weights):
        pass

    def sleep(self):
        self.outputs = []


def be_a_peer(config, plan, address, rank):
    link = QueueClient(address, rank, config.stall_timeout, owns_process=False)
    link.receive_one()
    alone = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    ranks = SimpleNamespace(rank=rank, trains=rank < plan.trainers, engine_host=alone)
    engine = PeerEngine(load_tokenizer(config), rank)
    sampler = Sampler(engine, tuple, link, ranks, config.seed, [EOS], None, lambda samples: None)
    while batch := sampler.generate_until_batch():
        list(batch.micro_batches)
    link.enter("waiting")
    link.send(Done())


job.join_world = lambda patience: join_faked_world()
syncs = []


@around(job, "start_coordinator")
def _(start, config, plan, *rest):
    address = start(config, plan, *rest)
    for rank in range(1, plan.gpus):
        threading.Thread(target=be_a_peer, args=(config, plan, address, rank), daemon=True).start()
    return address


@around(WeightSync, "broadcast")
def _(broadcast, self):
    broadcast(self)
    syncs.append(None)
    if len(syncs) > STEPS:  # the first one sends the weights that the run starts from
        os.kill(os.getpid(), signal.SIGINT)


runpy.run_path("train.py", run_name="__main__")
