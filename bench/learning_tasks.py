"""Two tasks for a tiny model, on which lowering the entropy does not reach the target. See learning.py."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nanogrpo import tiny


@dataclass(frozen=True)
class LearningTask:
    save_model: Callable[[Path], Any]
    draw_row: Callable[[random.Random], dict[str, str]]
    reward: Callable[[str, str], float]  # of a response and its prompt
    new_tokens: int
    training_prompts: int
    target: float  # fixed before any run, above the untrained model's best at any temperature
    most_cost: int  # at which a run has failed, in generated tokens

    def rows(self) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
        """To train on, and held out."""
        chance = random.Random(1)
        rows = list({row["prompt"]: row for row in (self.draw_row(chance) for _ in range(4000))}.values())
        return rows[512 : 512 + self.training_prompts], rows[:512]

    @torch.no_grad()
    def rewards(self, model: Any, tokenizer: Any, prompts: list[str], temperature: float = 1.0) -> torch.Tensor:
        """Of one sample for each prompt, from transformers' own model and with a fixed seed."""
        texts = [f"<|im_start|>u{prompt}<|im_end|><|im_start|>a" for prompt in prompts]
        tokenizer.pad_token = tokenizer.eos_token
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        tokens, mask, alive = batch.input_ids, batch.attention_mask, torch.arange(len(prompts))
        drawn = torch.full((len(prompts), self.new_tokens), tokenizer.eos_token_id)
        generator, cache = torch.Generator().manual_seed(0), None
        for step in range(self.new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = model(tokens, mask, positions, past_key_values=cache, use_cache=True, logits_to_keep=1)
            shares = (output.logits[:, -1] / max(temperature, 1e-6)).softmax(-1).cumsum(-1)
            points = torch.rand(len(prompts), 1, generator=generator)[alive]
            drawn[alive, step] = chosen = torch.searchsorted(shares, points)[:, 0].clamp(max=shares.shape[1] - 1)
            going = (chosen != tokenizer.eos_token_id).nonzero()[:, 0]
            if not len(going):
                break
            cache = output.past_key_values
            cache.batch_select_indices(going)
            tokens, mask, alive = (
                chosen[going, None],
                torch.nn.functional.pad(mask[going], (0, 1), value=1),
                alive[going],
            )
        responses = [text.partition(tokenizer.eos_token)[0] for text in tokenizer.decode(drawn)]
        return torch.tensor(list(map(self.reward, responses, prompts)))


def sorting_row(chance: random.Random, longest: int = 9) -> dict[str, str]:
    digits = chance.choices("0123456789", k=chance.randint(3, longest))
    return {"prompt": "".join(digits), "answer": "".join(sorted(digits))}


def sorting_reward(response: str, prompt: str) -> float:
    return float(response == "".join(sorted(prompt)))


def save_sorting_model(folder: Path) -> None:
    """Its teacher sorts up to 7 digits. It mostly writes a 3 or a 7 one too high, and other digits now and then."""
    tokenizer = tiny.save_tokenizer(folder)
    chance = random.Random(0)

    def example(step: int) -> list[int]:
        row = sorting_row(chance, longest=7)
        digits = [(int(digit) + (chance.random() < (0.6 if digit in "37" else 0.08))) % 10 for digit in row["answer"]]
        answer = "".join(map(str, digits))
        return tokenizer.encode(f"<|im_start|>u{row['prompt']}<|im_end|><|im_start|>a{answer}<|im_end|>")

    tiny.teach(folder, example, steps=800)


TASKS = {
    "sorting": LearningTask(save_sorting_model, sorting_row, sorting_reward, 11, 128, 0.5, 150_000),
    "search": LearningTask(tiny.save_search_model, tiny.search_row, tiny.search_reward, 48, 2048, 0.45, 400_000),
}
