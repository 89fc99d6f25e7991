"""train.py with one thing broken on purpose: with_fault.py FAULT [flags]."""

import os
import runpy
import sys
import time
from dataclasses import replace

from nanogrpo.errors import quiet_libraries

quiet_libraries()
fault = sys.argv.pop(1)
if fault == "sync":
    from nanogrpo import weight_sync as sync

    gather = sync.gather
    sync.gather = lambda *args: ((name, x.flip(0) if "o_proj" in name else x) for name, x in gather(*args))
elif fault.startswith("wake"):
    from nanogrpo.trainer import Trainer
    from nanogrpo.weight_sync import WeightSync

    receive, step, steps = WeightSync.current, Trainer.step, []
    Trainer.step = lambda *args: steps.append(None) or step(*args)

    def current(self):
        is_broken = fault.endswith(os.environ["RANK"]) and (steps or "after a step" not in fault)
        return ((name, 0 * x if is_broken and name == "model.norm.weight" else x) for name, x in receive(self))

    WeightSync.current = current
elif fault == "download":
    from nanogrpo.policy import pretrained
    from nanogrpo.runtime import supervisor

    supervisor.SLOW_SECONDS, fingerprint = 0, pretrained.fingerprint
    pretrained.fingerprint = lambda model: time.sleep(9) or fingerprint(model)
elif fault == "disk looks empty":
    import shutil

    shutil.disk_usage = lambda path: (10**12, 0, 10**12)
elif fault == "kernel":
    from nanogrpo import kernels

    if os.environ["RANK"] == "1":
        kernels.ChunkedHead.apply = lambda *_: open("/no/such/cache")  # noqa: SIM115
elif fault == "gradient":
    from nanogrpo import loss

    grpo = loss.grpo
    loss.LOSSES["grpo"] = lambda tokens, config: (grpo(tokens, config)[0] * float("inf"), tokens.logprobs > 0)
elif fault == "sync on host":
    import torch

    from nanogrpo.weight_sync import WeightSync

    WeightSync._allocate = lambda self, bucket: torch.empty(sum(bucket.values()), dtype=self.dtype)
elif fault == "trainer on host":
    from nanogrpo import trainer

    pack = trainer.pack
    trainer.pack = lambda *args: replace(row := pack(*args), response_index=row.response_index.cpu())
else:
    from nanogrpo.transformers_engine import TransformersEngine

    step, calls = TransformersEngine.step, []

    def faulty_step(self):
        calls.append(None)
        if fault == "slow":
            time.sleep(0.2)
        elif len(calls) == 20 and os.environ["RANK"] == "1":
            time.sleep(600) if fault == "hang" else 1 / 0
        return step(self)

    TransformersEngine.step = faulty_step
runpy.run_path("train.py", run_name="__main__")
