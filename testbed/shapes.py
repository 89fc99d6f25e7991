"""The shapes of the recipes' models, so that benchmarks and tests need no download."""

from typing import Any

from transformers import AutoConfig, PreTrainedConfig

FIELDS = """hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size
    max_position_embeddings tie_word_embeddings""".split()
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 576, 1536, 30, 9, 3, 64, 49152, 8192, True),
    "Qwen/Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, 40960, True),
    "Qwen/Qwen3-1.7B": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, 40960, True),
    "Qwen/Qwen3-1.7B-Base": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, 32768, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, 32768, False),
    "Qwen/Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151936, 40960, False),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, 40960, False),
    "Qwen/Qwen3.5-9B": ("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320, 262144, False),
    "Qwen/Qwen3.5-35B-A3B": ("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, 262144, False),
}
EXTRAS = {
    "Qwen/Qwen3.5-35B-A3B": dict(num_experts=256, moe_intermediate_size=512, mamba_ssm_dtype="float32"),
    "Qwen/Qwen3.5-9B": dict(linear_num_key_heads=16, linear_num_value_heads=32, mamba_ssm_dtype="float32"),
    "Qwen/Qwen3-30B-A3B": dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True),
}
RECIPE_HARDWARE = [
    ("one-gpu", 1, "RTX 4090"),
    ("qwen3-8b-lora", 1, "H100"),
    ("qwen3-8b", 8, "A100-80G"),
    ("qwen3-1.7b-16k", 8, "H800"),
    ("qwen2.5-7b-12k", 8, "H100"),
    ("qwen2.5-7b-12k", 4, "H20"),
    ("qwen2.5-7b-12k", 3, "H20"),
    ("qwen3.5-9b-32k", 8, "H100"),
    ("qwen3.5-35b-32k", 24, "H100"),
    ("qwen3-30b-32k", 32, "A100-80G"),
]


def architecture(name: str, **changes: Any) -> PreTrainedConfig:
    """What pretrained.read_architecture returns for this hub name, as far as shapes go."""
    family, *sizes = SHAPES[name]
    return AutoConfig.for_model(family, **{**dict(zip(FIELDS, sizes)), **EXTRAS.get(name, {}), **changes})
