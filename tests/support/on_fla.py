"""fla's kernels under Triton's interpreter, in the real trainer: on_fla.py MODEL. Prints the errors as JSON."""

import json
import os
import sys
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import torch
from triton.runtime.autotuner import Autotuner

import compare
import tiny
from nanogrpo.config import Config
from nanogrpo.kernels import choose_kernels
from nanogrpo.policy.linear_attention import fla_delta_rule
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.world import join_world


class Castable(int):
    """Interpreted, a loop's variable is a plain int, which fla then casts."""

    def to(self, dtype):
        return int(self)


def let_fla_use_the_interpreter():
    construct = Autotuner.__init__  # tuning needs a GPU, so each kernel keeps its first configuration
    Autotuner.__init__ = lambda self, fn, names, configs, *rest, **more: construct(
        self, fn, names, configs[:1], *rest, **more
    )
    from fla.ops.common import chunk_delta_h

    chunk_delta_h.range = lambda *args: map(Castable, range(*args))


folder = sys.argv[1]
architecture = read_architecture(Config(model=folder, max_new_tokens=100))
let_fla_use_the_interpreter()
plan = tiny.make_plan(tokens_per_gpu=512, recompute_layers=0)
ranks = compare.ranks_for(plan, join_world())
kernels = replace(choose_kernels(architecture, ranks.device, torch.float32), delta_rule=fla_delta_rule)
trainer = compare.trainer_for(folder, plan, ranks, kernels)
batch = tiny.on_policy(tiny.make_batch([(41, (1, 30, 4)), (1, (1, 2))]), tiny.load_model(folder), 0.8)
shares = any(prefix_group.prefix for _, row in compare.rows(trainer, batch) for prefix_group in row.prefix_groups)
errors, stats = compare.against_reference(trainer, batch)
print("found:", json.dumps({"errors": errors | {"log-probs": stats["logprob_gap"]}, "shares": shares}))
