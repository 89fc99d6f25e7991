"""For each model folder given, the TP sizes from 1 to 8 at which vLLM builds the model. Prints them as JSON."""

import json
import sys
from types import SimpleNamespace

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype


def group(size):
    """Constructors only ask a group for its size and their place in it."""
    sized = SimpleNamespace(size=lambda: size, rank=lambda: 0)
    return SimpleNamespace(world_size=size, rank_in_group=0, is_first_rank=True, is_last_rank=True, device_group=sized)


def builds(config, size):
    parallel_state._TP = parallel_state._EP = group(size)
    parallel_state._PP = parallel_state._DP = parallel_state._PCP = parallel_state._DCP = group(1)
    config.compilation_config.static_forward_context.clear()  # the layers of the last build
    config.parallel_config.tensor_parallel_size = size  # set afterwards, so that the machine's GPUs are not counted
    try:
        config.model_config.verify_with_parallel_config(config.parallel_config)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
            initialize_model(config)
    except (AssertionError, ValueError):
        if size == 1:
            raise
        return False
    return True


if __name__ == "__main__":
    options = dict(skip_tokenizer_init=True, dtype="bfloat16", max_model_len=1024, enforce_eager=True)
    configs = [EngineArgs(folder, **options).create_engine_config() for folder in sys.argv[1:]]
    print("found:", json.dumps([[size for size in range(1, 9) if builds(config, size)] for config in configs]))
