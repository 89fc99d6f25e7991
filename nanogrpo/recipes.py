"""Named configurations for --recipe. Each sets the task and leaves the layout to the planner."""

from typing import Any

TINY_MODEL = "./runs/tiny-model"

RECIPES: dict[str, dict[str, Any]] = {
    # One CPU core, seconds, and no download. The model is made at the first start: see tiny.py.
    "tiny": dict(
        model=TINY_MODEL,
        data=("search",),
        prompts_per_step=16,
        max_prompt_tokens=16,
        max_new_tokens=48,
        lr=5e-4,
        minibatches=4,
        steps=30,
        eval_every=10,
        eval_temperature=1.0,
        reward_workers=1,
        engine="transformers",
    ),
    # Two CPU cores, a few minutes. The model mostly learns to answer at once, not to add.
    "demo": dict(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        prompts_per_step=4,
        group_size=8,
        max_prompt_tokens=64,
        max_new_tokens=12,
        data=("addition",),
        lr=1e-5,
        steps=10,
        max_staleness=1,
        eval_every=5,
        eval_prompts=100,
        reward_workers=1,
    ),
    # One 24 GB card.
    "one-gpu": dict(
        model="Qwen/Qwen3-0.6B",
        prompts_per_step=16,
        group_size=8,
        max_prompt_tokens=512,
        max_new_tokens=4096,
    ),
    # One 80 GB GPU.
    "qwen3-8b-lora": dict(
        model="Qwen/Qwen3-8B",
        prompts_per_step=16,
        group_size=8,
        max_prompt_tokens=1024,
        max_new_tokens=16384,
        lora_rank=32,
    ),
    # 8 A100-80G.
    "qwen3-8b": dict(
        model="Qwen/Qwen3-8B",
        prompts_per_step=128,
        group_size=16,
        max_prompt_tokens=1024,
        max_new_tokens=8192,
        kl_coef=0.001,
    ),
    # 8 H800.
    "qwen3-1.7b-16k": dict(
        model="Qwen/Qwen3-1.7B-Base",
        prompts_per_step=128,
        group_size=32,
        max_prompt_tokens=1024,
        max_new_tokens=16384,
    ),
    # 8 H100, or 3 or 4 H20.
    "qwen2.5-7b-12k": dict(
        model="Qwen/Qwen2.5-7B-Instruct",
        prompts_per_step=32,
        group_size=8,
        max_prompt_tokens=256,
        max_new_tokens=12288,
    ),
    # 8 H100.
    "qwen3.5-9b-32k": dict(
        model="Qwen/Qwen3.5-9B",
        prompts_per_step=64,
        group_size=8,
        max_prompt_tokens=1024,
        max_new_tokens=32768,
    ),
    # 24 H100.
    "qwen3.5-35b-32k": dict(
        model="Qwen/Qwen3.5-35B-A3B",
        prompts_per_step=128,
        group_size=8,
        max_prompt_tokens=1024,
        max_new_tokens=32768,
    ),
    # 32 A100-80G.
    "qwen3-30b-32k": dict(
        model="Qwen/Qwen3-30B-A3B",
        prompts_per_step=128,
        group_size=8,
        max_prompt_tokens=768,
        max_new_tokens=32000,
    ),
}

# What a built-in task brings, when it is all that is trained on. Qwen3's card advises against greedy thinking.
TASK_EVALUATIONS: dict[str, dict[str, Any]] = {"countdown": dict(eval_temperature=0.6, eval_top_p=0.95, eval_top_k=20)}
# By task and --max-new-tokens. These are expected of Qwen3, and not measured. Its flat groups are mostly short ones.
TASK_EXPECTATIONS = {("countdown", 4096): dict(tokens=1700, trained_tokens=2800, flat=0.65)}
