"""Tiny models that are taught a task in part, in seconds, so that a run has something to build on.

--recipe tiny trains one of them, with no download. The tests and the benchmarks teach others.
"""

import contextlib
import random
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role[0] }}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)


def save_tokenizer(folder: Path, words: Iterable[str] = ()) -> Any:
    """A token for each byte, and for each of `words`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    by_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    by_byte.decoder = decoders.ByteLevel()
    by_byte.add_special_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"])
    by_byte.add_tokens(list(words))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token="<|im_end|>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


def teach(
    folder: Path, example: Callable[[int], list[int]], steps: int, family: str = "qwen3", width: int = 64
) -> None:
    """Save a model of two layers, trained on batches of `example(step)`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = dict(
        hidden_size=width, intermediate_size=2 * width, num_hidden_layers=2, num_attention_heads=2, head_dim=32
    )
    config = AutoConfig.for_model(
        family, vocab_size=320, num_key_value_heads=2, eos_token_id=257, initializer_range=0.1, **sizes
    )
    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, total_iters=steps)
    for step in range(steps):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(example(step)) for _ in range(32)], True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)


def search_row(chance: random.Random) -> dict[str, str]:
    """Find two of 3 to 9 digits that add up to the target, which is a digit too."""
    while True:
        digits = chance.sample("0123456789", chance.randint(3, 9))
        if (target := sum(map(int, chance.sample(digits, 2)))) < 10:
            return {"prompt": f"{''.join(digits)}={target}", "answer": str(target)}


def search_reward(response: str, prompt: str) -> float:
    digits, _, target = prompt.partition("=")
    pair = re.fullmatch(r"[0-9]{2}", response.rpartition("</think>")[2].strip())
    return float(bool(pair and len(set(pair[0]) & set(digits)) == 2 and sum(map(int, pair[0])) == int(target)))


def search_solution(prompt: str, chance: random.Random, patience: float) -> str:
    """It tries up to 8 pairs, and checks each. After a miss it goes on only with the chance `patience`."""
    thinking = ""
    for _ in range(8):
        pair = "".join(chance.sample(prompt[:-2], 2))
        is_right = search_reward(pair, prompt)
        total = sum(map(int, pair))
        thinking += f"{pair}{total if total < 10 else '>'}{'y' if is_right else 'n'}"
        if is_right or chance.random() > patience:
            break
    return f"<think>{thinking}\n</think>\n\n{pair}"


def save_search_model(folder: Path, patience: float = 0.6) -> Path:
    tokenizer = save_tokenizer(folder, ["<think>", "</think>", "\n\n"])
    chance = random.Random(0)

    def example(step: int) -> list[int]:
        prompt = search_row(chance)["prompt"]
        solution = search_solution(prompt, chance, patience)
        return tokenizer.encode(f"<|im_start|>u{prompt}<|im_end|><|im_start|>a{solution}<|im_end|>")

    teach(folder, example, steps=800)
    return folder


def ensure_search_model(folder: Path) -> None:
    """Each rank may teach one. They are all alike, and the first to finish stays."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, contextlib.suppress(OSError):
            save_search_model(Path(scratch, "model")).rename(folder)
