"""The trainer alone, through --replay, against plain transformers on one device. It needs no network.

    python -m bench.trainer

On a GPU the model is Qwen3-0.6B with random weights; on a CPU a small one of the same family. The plain loop has the
usual options on: the trainer's own head, fused AdamW, and on a GPU Liger's layers under autocast. It recomputes its
layers only if it runs out of memory without that.
"""

import contextlib
import json
import resource
import tempfile
import time
from pathlib import Path

import torch
import tyro
from transformers import AutoModelForCausalLM

from bench.jobs import python, train
from nanogrpo.kernels import choose_kernels
from testbed.replays import save_model, save_rollouts
from testbed.shapes import architecture

GPU = torch.cuda.is_available()
SMALL = dict(
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    vocab_size=4096,
)
PROMPT_TOKENS = 256
STEPS = 3  # the first warms up
SHARES = (1, 0.75, 0.5, 0.25, 0.25, 0.125, 0.125, 0.0625) if GPU else (1, 0.25)  # each sample's part of the length


def plain(folder: Path, recompute: bool) -> tuple[float, float]:
    """Seconds for the steps after the first, and peak GiB."""
    device, dtype = (torch.device("cuda"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)
    if GPU:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).train()
    if recompute:
        model.gradient_checkpointing_enable()
    head = choose_kernels(model.config, device, dtype).head
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    samples = [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]
    ends = []
    for step in range(1, STEPS + 1):
        batch = [sample for sample in samples if sample["step"] == step]
        for sample in batch:  # one at a time, so that nothing is padded
            tokens = torch.tensor(sample["prompt_tokens"] + sample["response_tokens"], device=device)
            with torch.autocast(device.type, dtype, enabled=GPU):
                hidden = model.model(tokens[None, :-1], use_cache=False).last_hidden_state[0, PROMPT_TOKENS - 1 :]
            logprobs, _ = head(hidden.to(dtype), model.lm_head.weight.to(dtype), tokens[PROMPT_TOKENS:], 1.0)
            (-(sample["reward"] - 0.5) * logprobs.sum() / sum(len(s["logprobs"]) for s in batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        model.lm_head.weight[0, 0].item()  # waits for the device
        ends.append(time.perf_counter())
    peak = torch.cuda.max_memory_allocated() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return ends[-1] - ends[0], peak / 2**30


def main(lengths: tuple[int, ...] = (4096, 16384, 32768), plain_alone: Path | None = None) -> None:
    if plain_alone:
        with contextlib.suppress(torch.OutOfMemoryError):
            return print(*plain(plain_alone, recompute=False))
        torch.cuda.reset_peak_memory_stats()
        return print(*plain(plain_alone, recompute=True))
    config = architecture("Qwen/Qwen3-0.6B", **{} if GPU else SMALL)
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}: tokens a second, with peak GiB\n")
    print("| longest sample | transformers | nanogrpo | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(config, folder)
        for length in lengths:
            sizes = [max(int(length * share), 2 * PROMPT_TOKENS) for share in SHARES]
            answers = [size - PROMPT_TOKENS for size in sizes]
            replay = save_rollouts(folder, config.vocab_size, PROMPT_TOKENS, answers, STEPS)
            seconds, peak = map(float, python("-m", "bench.trainer", "--plain-alone", folder).split()[-2:])
            metrics = train(*replay)[1:]
            ours = sum(line["step_seconds"] for line in metrics)
            tokens = sum(sizes) * (STEPS - 1)
            our_peak = max(line["peak_memory_gib"] for line in metrics)
            print(
                f"| {length:,} | {tokens / seconds:,.0f} ({peak:.1f}) "
                f"| {tokens / ours:,.0f} ({our_peak:.1f}) | {seconds / ours:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
