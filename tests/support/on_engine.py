"""Runs for test_engines.py: one real engine, measured against transformers. Prints its findings as JSON."""

import gc
import json
import os
import sys
from dataclasses import replace
from itertools import count

import numpy as np
import torch

import tiny
from nanogrpo.config import Config
from nanogrpo.layout import build_ranks
from nanogrpo.planning.memory import kv_bytes_per_token
from nanogrpo.policy import vllm_workarounds
from nanogrpo.policy.pretrained import eos_ids, load_tokenizer, read_architecture
from nanogrpo.sample import Decoding, Sample
from nanogrpo.transformers_engine import TransformersEngine
from nanogrpo.vllm_engine import VllmEngine
from nanogrpo.world import join_world

name, folder, kind = sys.argv[1:4]
# Under Triton's interpreter a token takes a tenth of a second, so V2 on a CPU leaves out what needs thousands.
is_slow = bool(os.environ.get("TRITON_INTERPRET"))
most_samples, length = (8, 4) if is_slow else (37, 20)
engine_args = {"max_num_seqs": most_samples}
config = Config(model=folder, max_prompt_tokens=400, max_new_tokens=200, engine_args=json.dumps(engine_args))
device = join_world()
plan = tiny.make_plan(engine=name)
plan = replace(plan, kv_bytes=kv_bytes_per_token(read_architecture(config), plan.kv_dtype or plan.dtype, 1))
engines = {"vllm": VllmEngine, "transformers": TransformersEngine}
engine = engines[name](
    config, plan, read_architecture(config), build_ranks(plan, device), eos_ids(folder, load_tokenizer(config))
)
a, b, requests, found = tiny.load_model(folder), tiny.make_model(kind, seed=1), count(), {}
LONG = np.arange(300, dtype=np.int32) % 256  # more than two cache blocks


def load(model, without=None):
    engine.load(
        (name, weight.detach().to(device, copy=True)) for name, weight in model.named_parameters() if name != without
    )


def draw(prompts, decoding):
    ids = {next(requests): (prompt, [], []) for prompt in prompts}
    for id, (prompt, _, _) in ids.items():
        engine.submit(id, Sample(id, prompt, decoding), seed=id)
    left = set(ids)
    while left:
        for output in engine.step():
            if output.request in ids:
                ids[output.request][1].extend(output.tokens)
                ids[output.request][2].extend(output.logprobs)
                left -= {output.request} if output.done else set()
    return list(ids.values())


@torch.no_grad()
def gap(model, drawn, temperature=1.0):
    return max(
        (tiny.logprobs_of(model, p, t, temperature) - torch.tensor(ours)).abs().max().item() for p, t, ours in drawn
    )


@torch.no_grad()
def likelier(drawn):
    """For each token sampled, how many were likelier, and their share of the probability."""
    rows = torch.cat([tiny.distributions(a, prompt, tokens) for prompt, tokens, _ in drawn])
    above = rows > torch.cat([tiny.logprobs_of(a, prompt, tokens) for prompt, tokens, _ in drawn])[:, None]
    return above.sum(1).max().item(), (rows.exp() * above).sum(1).max().item()


def tensor_bytes_after_a_nap():
    """A lender's round: hand a request back, sleep, wake with new weights, and generate."""
    engine.submit(next(requests), Sample(0, LONG[:9], Decoding(50)), seed=0)
    engine.step()
    engine.sleep()
    load(b)
    draw([LONG[:9]], Decoding(2))
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    gc.collect()
    storages = (
        x.untyped_storage() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


load(a)
ragged = [LONG[:length] for length in (1, 7, 7, 7, 150, 33)]
found["temperatures"] = [gap(a, draw(ragged, Decoding(length, t)), t) for t in (0.6, 1.0, 1.3)]
found["top_k"] = likelier(draw(ragged, Decoding(length, top_k=3)))[0]
found["top_p"] = likelier(draw(ragged, Decoding(length, top_p=0.3)))[1]
found["greedy"] = likelier(draw(ragged, Decoding(length, 0.0)))[0]
if not is_slow:
    drawn = draw([LONG[:5]] * 24, Decoding(120))
    found["endings"] = sorted({tokens[-1] for _, tokens, _ in drawn if len(tokens) < 120})
    found["eos_inside"] = any({tiny.EOS, tiny.OTHER_EOS} & set(tokens[:-1]) for _, tokens, _ in drawn)
    found["distinct"] = len({tuple(tokens) for _, tokens, _ in drawn})
    found["free"] = likelier(drawn)[0]
    firsts = np.array([tokens[0] for _, tokens, _ in draw([LONG[:5]] * 400, Decoding(1, 0.3))])
    shares = tiny.distributions(a, LONG[:5], [0], 0.3)[0].exp().detach().numpy()
    found["likeliest"] = [float((firsts == shares.argmax()).mean()), float(shares.max())]
    # More tokens than a step of vLLM takes, so that a prefill is cut into chunks. No two prompts start alike.
    found["crowd"] = gap(a, draw([(LONG.repeat(2)[:430] + start) % 256 for start in range(32)], Decoding(2)))

# A greedy answer's third token is made an EOS, so the engine must end it there and hand over nothing beyond.
[(_, greedy, _)] = draw([LONG[:5]], Decoding(6, 0.0))
eos, engine.eos_ids = engine.eos_ids, [greedy[2]]
found["stops"] = draw([LONG[:5]], Decoding(6, 0.0))[0][1] == greedy[: greedy.index(greedy[2]) + 1]
engine.eos_ids = eos

running = next(requests)  # it keeps the prefix cache from being cleared, and must live through the syncs
engine.submit(running, Sample(running, LONG[:9], Decoding(200, top_k=1)), seed=0)
found["syncs"] = []
for model in a, b, a:
    load(model)
    found["syncs"].append(gap(model, draw([LONG] * 2, Decoding(4))))
found["survived"] = any(output.request == running for output in engine.step())

if name == "vllm" and not is_slow:  # an answer that fills its prompt's last block, and is then continued
    cache = engine.core.engine_core.scheduler.kv_cache_manager
    look_up, hits = cache.get_computed_blocks, []
    cache.get_computed_blocks = lambda request: hits.append(result := look_up(request)) or result
    [(prompt, tokens, _)] = draw([LONG[45:]], Decoding(4, 0.0))
    found["continued"] = [gap(a, draw([np.append(prompt, tokens)], Decoding(2))), hits[-1][1]]

engine.sleep()
if name == "vllm" and device.type == "cpu":  # sleeping frees nothing here, which would hide a missing reload
    engine.engine.apply_model(lambda model: [weight.data.fill_(torch.nan) for weight in model.parameters()])
load(b)
found["woken"] = gap(b, draw([LONG], Decoding(8)))

found["tensor_bytes"] = [tensor_bytes_after_a_nap() for _ in range(3)]

if name == "vllm" and device.type == "cpu":
    vllm_workarounds.repack_weights = lambda model: None
    load(a)
    found["not_repacked"] = gap(a, draw([LONG], Decoding(8)))
if name == "vllm":
    scheduling = engine.engine.vllm_config.scheduler_config
    found["max_num_seqs"] = scheduling.max_num_seqs
    found["symmetric_memory"] = sys.modules["vllm.envs"].VLLM_ALLREDUCE_USE_SYMM_MEM
    found["batch_tokens"] = scheduling.max_num_batched_tokens
    found["unfinished"] = len(engine.core.engine_core.scheduler.requests) + len(engine.requests)
    found["whole_experts"] = list(engine.experts)
    found["runner"] = engine.engine.collective_rpc(lambda worker: type(worker.model_runner).__module__)[0]
    found["scheduler"] = type(engine.core.engine_core.scheduler).__name__
found["compiled"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
found["cudnn"] = torch.backends.cuda.cudnn_sdp_enabled()
try:
    load(a, without="model.norm.weight")
except RuntimeError as error:
    found["never_sent"] = str(error)
print("found:", json.dumps(found), flush=True)
