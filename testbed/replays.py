"""A random model and random samples, for train.py --replay. They need no network."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast


def save_model(config: PreTrainedConfig, folder: Path) -> None:
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))).save_pretrained(folder)


def save_rollouts(folder: Path, vocab: int, prompt_tokens: int, answers: list[int], steps: int) -> list[Any]:
    """Each step is one group, with answers of these lengths. Returns the flags that replay it on the folder's model."""
    random = np.random.default_rng(0)
    path = folder / "rollouts.jsonl"
    with path.open("w") as file:
        for step in range(1, steps + 1):
            for index, length in enumerate(answers):
                prompt, response = (random.integers(vocab, size=size).tolist() for size in (prompt_tokens, length))
                sample = dict(prompt_tokens=prompt, response_tokens=response, logprobs=[-9.0] * length)
                print(json.dumps(dict(step=step, prompt_id=0, reward=index % 2, **sample)), file=file)
    return ["--model", folder, "--replay", path, "--max-prompt-tokens", prompt_tokens, "--max-new-tokens", max(answers)]
