"""Every candidate for the head and for attention, forward and backward, and for LoRA's merge, on this machine's device.

python -m bench.kernels [--tokens N]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tyro
from torch.utils.benchmark import Timer

from nanogrpo import kernels
from nanogrpo.policy.flash import Block, Spans
from testbed.shapes import architecture

GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def head(kernel: Any, model: Any, tokens: int) -> Callable[[], Any]:
    hidden = random(tokens, model.hidden_size).requires_grad_()
    weight = (random(model.vocab_size, model.hidden_size) / model.hidden_size**0.5).requires_grad_()
    targets = torch.randint(model.vocab_size, (tokens,), device=DEVICE)
    return lambda: torch.autograd.grad(kernel(hidden, weight, targets, 1.0)[0].sum(), [hidden, weight])


def attention(kernel: Any, model: Any, tokens: int) -> Callable[[], Any]:
    q, grad = random(2, tokens, model.num_attention_heads, model.head_dim)
    k, v = random(2, tokens, model.num_key_value_heads, model.head_dim)
    spans = Spans.of([tokens], DEVICE)
    block = Block(spans, spans, causal=True, scale=model.head_dim**-0.5)
    return lambda: kernel.backward(grad, q, k, v, *kernel.forward(q, k, v, block), block)


def lora_merge(kernel: Any, model: Any, tokens: int) -> Callable[[], Any]:
    rows, columns = model.intermediate_size, model.hidden_size
    return partial(kernel, random(rows, columns), random(32, columns), random(rows, 32), 1.0)


def main(tokens: int = 16384 if GPU else 512, models: tuple[str, ...] = ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B")) -> None:
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, {tokens:,} tokens\n")
    print("| model | kernel | ms | times the first candidate's |\n|---|---|---|---|")
    for name in models:
        model = architecture(name)
        heads = [kernels.triton_head, kernels.liger_head, kernels.chunked_head] if GPU else [kernels.chunked_head]
        offered = kernels.candidates(model, DEVICE, DTYPE, frozen=True)
        attentions = offered["attention"][:-1]  # the last is the plain formula
        for kind, candidates in (head, heads), (attention, attentions), (lora_merge, offered["lora_merge"]):
            times = []
            for kernel in candidates:
                times.append(Timer("run()", globals={"run": kind(kernel, model, tokens)}).timeit(5).mean)
                label = getattr(kernel, "__name__", type(kernel).__name__)
                print(f"| {name} | {label} | {1000 * times[-1]:.2f} | {times[-1] / times[0]:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
