"""Runs several jobs of one rank in one process, since start-up is most of a small job's time. See launch.run_many."""

import json
import sys
from pathlib import Path

from nanogrpo.config import parse
from nanogrpo.errors import UserError, quiet_libraries, say_error
from nanogrpo.rollout import rollout
from nanogrpo.train import train

quiet_libraries()
for name, (script, *flags) in json.loads(Path(sys.argv[1]).read_text()).items():
    print(f"\n=== {name}", flush=True)
    try:
        {"train.py": train, "rollout.py": rollout}[script](parse(args=flags))
    except UserError as error:
        say_error(str(error))
