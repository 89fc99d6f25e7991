"""Runs for test_linear_attention.py: vLLM with Qwen3.5, against transformers. Prints its findings as JSON."""

import json
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import torch

import tiny
from nanogrpo.config import Config
from nanogrpo.families import Shape
from nanogrpo.layout import build_ranks
from nanogrpo.planning.hardware import find_hardware
from nanogrpo.planning.planner import make_plan
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.sample import Decoding, Sample
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.world import join_world

torch.set_grad_enabled(False)
config = Config(model=sys.argv[1], max_prompt_tokens=700, max_new_tokens=64, dtype="bfloat16", engine="vllm")
architecture = read_architecture(config)
plan = make_plan(config, architecture, find_hardware(config))
engine = VllmEngine(config, plan, architecture, build_ranks(plan, join_world()), [])
with tempfile.TemporaryDirectory() as folder:
    a, b = (tiny.load_model(one).bfloat16().float() for one in (config.model, tiny.save_hybrid(Path(folder), seed=1)))
cache, cached, requests = engine.core.engine_core.scheduler.kv_cache_manager, {}, count()
look_up = cache.get_computed_blocks
cache.get_computed_blocks = lambda request: cached.update({request.request_id: (hit := look_up(request))[1]}) or hit
LONG = np.random.default_rng(0).integers(0, 256, 700, dtype=np.int32)


def load(model):
    engine.load((name, weight.bfloat16()) for name, weight in model.named_parameters())


def draw(prompt, samples=1, steps=None):
    """All of 40 tokens, or those of some steps."""
    outputs = {next(requests): [] for _ in range(samples)}
    for request in outputs:
        engine.submit(request, Sample(0, np.array(prompt, np.int32), Decoding(40)), seed=request)
    for _ in range(steps or 50):
        for output in engine.step():
            outputs[output.request].append(output)
    return [(prompt, [one.tokens[0] for one in own], [one.logprobs[0] for one in own]) for own in outputs.values()]


def gap(model, drawn):
    return max(
        (tiny.logprobs_of(model, p, tokens) - torch.tensor(ours)).abs().mean().item() for p, tokens, ours in drawn
    )


load(a)
gaps = {"a group": gap(a, draw(LONG[:100], samples=4))}
found = {"cached": list(cached.values()), "block": engine.engine.vllm_config.cache_config.block_size}
found["planned block"] = Shape.of(architecture).state_block(2, 2, 128)
gaps["one token"] = gap(a, draw(LONG[:1]))
gaps["one token, in a group"] = gap(a, draw(LONG[1:2], samples=3))
gaps["one token past a shared prompt"] = gap(a, draw(LONG[200:217], samples=2))
gaps["one token past a block"] = gap(a, draw(LONG[::-1][: found["block"] + 1]))
[(prompt, tokens, _)] = over_a_block = draw(LONG[: found["block"] - 20])
gaps["over a block's end"] = gap(a, over_a_block)
gaps["continued"] = gap(a, draw([*prompt, *tokens]))
load(b)
gaps["after a sync"] = gap(b, drawn := draw(LONG[:100], samples=2))
found["to other weights"] = gap(a, drawn)
[(prompt, tokens, _)] = draw(LONG[:50], steps=9)
engine.sleep()
for layer in engine.engine.vllm_config.compilation_config.static_forward_context.values():
    for tensor in torch.utils._pytree.tree_leaves(layer.kv_cache):  # a CPU's sleep frees nothing
        tensor.fill_(1e3)
load(a)
gaps["handed back"] = gap(a, draw([*prompt, *tokens]))
print("found:", json.dumps(found | {"gaps": gaps}))
