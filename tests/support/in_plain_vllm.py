"""vLLM serves a folder with its own loader, and with an adapter if one is named. It continues tokens 0 to 4."""

import json
import os
import sys

from nanogrpo.families import import_qwen3_5_without_fla
from nanogrpo.policy.vllm_workarounds import _import_qwen3_5_without_torchvision

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
import_qwen3_5_without_fla()
_import_qwen3_5_without_torchvision()


def main(folder, adapter=None):
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.models import qwen3_5

    for name in "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration":
        ModelRegistry.register_model(name, getattr(qwen3_5, name))
    sizes = dict(max_model_len=64, max_num_seqs=2, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.05)
    plain = dict(dtype="bfloat16", enforce_eager=True, distributed_executor_backend="uni", enable_lora=bool(adapter))
    llm = LLM(folder, language_model_only=True, **plain, **sizes)  # Qwen3.5's vision tower would need torchvision
    sampling = SamplingParams(max_tokens=16, logprobs=0, ignore_eos=True)
    request = adapter and LoRARequest("trained", 1, adapter)
    [output] = llm.generate({"prompt_token_ids": list(range(5))}, sampling, lora_request=request)[0].outputs
    logprobs = [one[token].logprob for token, one in zip(output.token_ids, output.logprobs)]
    print("drawn:", json.dumps([output.token_ids, logprobs]))


main(*sys.argv[1:])
