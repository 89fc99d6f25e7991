"""A script's first and last lines. This file imports nothing heavy, so that --help and a typo are answered at once."""

import gc
import os
from collections.abc import Callable

from nanogrpo.config import Config, parse
from nanogrpo.errors import UserError, fail, quiet_libraries

# vLLM sets this only after torch has read it. Each rank would then keep pools of idle compile workers.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def read_flags(description: str) -> Config:
    """Call it before torch is imported."""
    quiet_libraries()
    # OpenMP's idle threads spin by default. Beside other busy programs, they take the time that the rest need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.disable()  # while the libraries load
    try:
        return parse(description)
    except UserError as error:
        fail(str(error))


def run_script(main: Callable[..., object], config: Config) -> None:
    gc.freeze()  # searching the libraries' objects for garbage would take a fifth of start-up, and pause steps
    gc.enable()
    try:
        main(config, owns_process=True)
    except UserError as error:
        fail(str(error))
