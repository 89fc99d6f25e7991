"""A user's script that calls train() several times in one process. Prints what it saw as JSON."""

import json
import multiprocessing
import signal
import sys
import threading
import time
from dataclasses import replace
from unittest.mock import patch

from launch import REWARDS
from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.train import train

models, out, engine = sys.argv[1:]
config = Config(
    model=f"{models}/qwen3-tied",
    data=(f"{models}/prompts.jsonl",),
    reward=(f"{REWARDS}:low_tokens",),
    reward_workers=1,
    engine=engine,
    prompts_per_step=4,
    max_prompt_tokens=64,
    max_new_tokens=4,
    max_staleness=0,
    lr=0.01,
    steps=10,
    out=f"{out}/learns",
)
raised = []
on_ctrl_c = signal.getsignal(signal.SIGINT)


def attempt(**changes):
    try:
        train(replace(config, **changes))
    except (UserError, ZeroDivisionError) as error:
        raised.append(repr(error))


attempt(data=("missing.jsonl",))  # the coordinator finds this
with patch.dict(loss.LOSSES, grpo=lambda *_: 1 / 0):
    attempt()
attempt()
attempt()  # it is finished
time.sleep(1.5)  # a heartbeat's pause
left = [
    *multiprocessing.active_children(),
    *(t for t in threading.enumerate() if t.name.endswith(("_send)", "_beat)"))),
]
has_ctrl_c = signal.getsignal(signal.SIGINT) is on_ctrl_c
print("found:", json.dumps({"raised": raised, "left": list(map(repr, left)), "has Ctrl-C": has_ctrl_c}))
