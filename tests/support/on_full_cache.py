"""Runs for test_engines.py: vLLM with so small a cache that it must preempt requests. Prints its findings as JSON."""

import json
import sys
from collections import defaultdict
from unittest.mock import Mock

import numpy as np
import torch

import tiny
from nanogrpo.config import Config
from nanogrpo.layout import build_ranks
from nanogrpo.planning.memory import kv_bytes_per_token
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.sample import ROUTES, TOP_K_IDS, Decoding, Sample
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.world import join_world

# Each prompt nearly fills a block of 128 tokens, and each answer needs a second one.
engine_args = json.dumps({"max_num_seqs": 4, "num_gpu_blocks_override": 6})
config = Config(model=sys.argv[1], max_prompt_tokens=128, max_new_tokens=12, engine_args=engine_args)
architecture, model = read_architecture(config), tiny.load_model(sys.argv[1])
plan = tiny.make_plan(engine="vllm", replays_routes=True, kv_bytes=kv_bytes_per_token(architecture, "float32", 1))
engine = VllmEngine(config, plan, architecture, build_ranks(plan, join_world()), [])
engine.load((name, weight.detach().clone()) for name, weight in model.named_parameters())
scheduler = engine.core.engine_core.scheduler
scheduler._preempt_request = Mock(wraps=scheduler._preempt_request)

prompts = np.random.default_rng(0).integers(256, size=(4, 123), dtype=np.int32)
for id, prompt in enumerate(prompts):
    engine.submit(id, Sample(id, prompt, Decoding(12, top_k=5, for_training=True)), seed=id)
outputs = defaultdict(list)
while engine.requests:
    for output in engine.step():
        outputs[output.request].append(output)

chosen = []
for layer in model.model.layers:
    layer.mlp.gate.register_forward_hook(lambda _, x, out: chosen.append(out[2]))
found = {"preempted": scheduler._preempt_request.call_count, "samples": []}
for id, prompt in enumerate(prompts):
    tokens = [token for output in outputs[id] for token in output.tokens]
    logprobs = torch.tensor([value for output in outputs[id] for value in output.logprobs])
    kept, routes = (np.concatenate([one.per_token[name] for one in outputs[id]]) for name in (TOP_K_IDS, ROUTES))
    chosen.clear()
    likeliest, ids = tiny.distributions(model, prompt, tokens).detach().topk(5)
    wanted = likeliest.log_softmax(1)[ids == torch.tensor(tokens)[:, None]]
    wanted_routes = torch.stack(chosen, 1)[len(prompt) - 1 :][: len(tokens)]
    found["samples"].append(
        {
            "tokens": len(tokens),
            "log-probs": bool((logprobs - wanted).abs().max() < 1e-4),
            "kept tokens": np.array_equal(np.sort(kept), np.sort(ids)),
            "routes": np.array_equal(np.sort(routes), np.sort(wanted_routes)),
        }
    )
print("found:", json.dumps(found), flush=True)
