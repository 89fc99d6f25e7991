"""Tiny random models, batches for them, and their log-probs as transformers computes them."""

import contextlib
import gc
import json
import types
import weakref
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanogrpo.families import import_qwen3_5_without_fla
from nanogrpo.layout import Plan
from nanogrpo.sample import ROUTES, TOP_K_IDS, Batch, Decoding, Sample

EOS, OTHER_EOS, VOCAB = 256, 257, 320
SHAPE = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=32, initializer_range=0.1, max_position_embeddings=2048, eos_token_id=EOS,
)  # fmt: skip
KINDS = {
    "qwen3-tied": ("qwen3", dict(tie_word_embeddings=True)),
    "qwen3": ("qwen3", dict(tie_word_embeddings=False)),
    "qwen2": ("qwen2", dict(tie_word_embeddings=False, hidden_size=128)),
    "llama-tied": ("llama", dict(tie_word_embeddings=True)),
    "moe": ("qwen3_moe", dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, norm_topk_prob=True)),
}
WINDOW = 7  # shorter than most samples
MIXED = dict(num_hidden_layers=3, sliding_window=WINDOW, pad_token_id=0)
MIXED["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
FAMILY_KINDS = {
    "mistral": ("mistral", dict(sliding_window=WINDOW)),
    "granite": ("granite", dict(
        embedding_multiplier=3.0, logits_scaling=2.5, residual_multiplier=0.6, attention_multiplier=0.1,
    )),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0], pad_token_id=0, bos_token_id=1)),
    "olmo3": ("olmo3", MIXED),
    "gemma3": ("gemma3_text", dict(**MIXED, query_pre_attn_scalar=48)),
}  # fmt: skip


def make_model(kind, seed=0, **changes):
    family, options = (KINDS | FAMILY_KINDS)[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**SHAPE, **options, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide a mix-up
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def save_model(model, folder):
    """With a byte-level tokenizer, and a generation config that must not reach the sampler."""
    model.save_pretrained(folder)
    bytes_ = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(bytes_, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    generation = dict(eos_token_id=[OTHER_EOS], do_sample=True, top_k=20, repetition_penalty=1.5, temperature=0.3)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def save_hybrid(folder, seed=0, experts=False, **changes):
    """Qwen3.5 as the hub has it, with a vision tower and an MTP head. vLLM's CPU build needs heads of these sizes."""
    import_qwen3_5_without_fla()
    text = dict(
        SHAPE, head_dim=256, num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=3,
        tie_word_embeddings=True,
        layer_types=["linear_attention", "full_attention", "linear_attention"], mamba_ssm_dtype="float32",
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=128, linear_value_head_dim=128,
    )  # fmt: skip
    vision = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64)
    torch.manual_seed(seed)
    if experts:
        text |= dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=32)
    family = "qwen3_5_moe" if experts else "qwen3_5"
    config = transformers.AutoConfig.for_model(
        family, text_config=text | changes, vision_config=vision, tie_word_embeddings=True
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # a long memory, so that a wrong state shows
            parameter.data -= 6
    save_model(model, folder)
    weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(64, 128).bfloat16()}
    weights = {name: one for name, one in weights.items() if ".experts." not in name}  # the hub's are not split
    weights |= {name: one for name, one in model.state_dict().items() if ".experts." in name}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    return folder


def load_model(folder):
    if "qwen3_5" in Path(folder, "config.json").read_text():
        import_qwen3_5_without_fla()
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def make_plan(gpus=1, **changes):
    plain = dict(
        rollout_gpus=0, engine=None, engine_tp=1, tp=1, cp=1, ep=1, dtype="float32", tokens_per_gpu=64,
        recompute_layers=1, reduce_once=False, offload=False, rollout_kv_tokens=8192, lender_kv_tokens=8192,
        engine_max_samples=64, kv_bytes=0,
    )  # fmt: skip
    return Plan(gpus=gpus, **{**plain, **changes})


LONG_PROMPTS = ((41, (1, 9, 4, 2, 1, 6, 3, 5)), (1, (1, 2)), (30, (2, 1, 8, 7, 1, 3, 2, 2, 4, 1)))  # worth sharing


def make_batch(shapes=((5, (1, 23, 9)), (1, (1, 14)), (12, (70, 2))), seed=0, step=1, last_step=1):
    """Each shape is a prompt's length and its responses' lengths."""
    random = np.random.default_rng(seed)
    groups = []
    for prompt_length, lengths in shapes:
        prompt = random.integers(0, 256, prompt_length, dtype=np.int32)
        groups.append([])
        for length in lengths:
            response = random.integers(0, 256, length, dtype=np.int32)
            logprobs = random.normal(-6, 0.7, length).astype(np.float32)
            sample = Sample(0, prompt, Decoding(length), response, logprobs, finished=length % 2 == 1)
            sample.reward = random.normal()
            groups[-1].append(sample)
    return Batch(step, last_step, groups)


def with_tool_turns(batch):
    """Longer responses get results in their middle, and the longest also at their end."""
    for sample in (sample for group in batch.groups for sample in group):
        length = len(sample.logprobs)
        sample.inserted = ((2, length // 2 + 2), (length - 3, length))[: (length > 5) + (length > 12)]
    return batch


def with_sequences(batch):
    """Each group's first episode gets two earlier sequences, with other prompts and with tools' results."""
    for seed, group in enumerate(batch.groups):
        group[0].earlier = tuple(one for [one] in with_tool_turns(make_batch([(3, [14]), (9, [2])], seed)).groups)
    return batch


def with_engines_arrays(batch, config, top_k=12):
    """Random kept tokens, 1 to `top_k` of them and mostly with the one drawn, and for a mixture random routes."""
    random = np.random.default_rng(1)
    for sample in (sample for group in batch.groups for sample in group):
        drawn = sample.response_tokens[sample.loss_mask]
        kept = np.stack([random.choice(np.setdiff1d(range(VOCAB), [token]), top_k, replace=False) for token in drawn])
        kept[:, 0] = np.where(random.random(len(drawn)) < 0.9, drawn, kept[:, 0])
        kept[np.arange(top_k) > random.integers(top_k, size=(len(drawn), 1))] = -1
        sample.per_token = {TOP_K_IDS: kept.astype(np.int32)}
        sample.logprobs = np.log(random.uniform(0.01, 0.7, len(sample.logprobs))).astype(np.float32)
        if experts := getattr(config, "num_experts", 0):
            orders = random.random((len(drawn), config.num_hidden_layers, experts)).argsort()
            sample.per_token[ROUTES] = orders[..., : config.num_experts_per_tok].astype(np.uint8)
    return batch


def distributions(model, prompt, response, temperature=1.0):
    """[response, vocabulary] log-probs from transformers' own forward on one unpacked sample."""
    tokens = torch.tensor([[*prompt, *response]], dtype=torch.long, device=model.device)
    return (model(tokens).logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)


def logprobs_of(model, prompt, response, temperature=1.0):
    return distributions(model, prompt, response, temperature)[range(len(response)), [int(t) for t in response]]


def on_policy(batch, model, temperature=1.0):
    """Make the batch look as if this model had drawn it."""
    for sample in (sample for group in batch.groups for sample in group):
        sample.logprobs = logprobs_of(model, sample.prompt_tokens, sample.response_tokens, temperature).detach().numpy()
    return batch


class _Storages(TorchDispatchMode):
    """Counts the bytes of every storage that an operation made and that is still alive."""

    alive = weakref.WeakKeyDictionary()

    def __init__(self):
        super().__init__()
        self.value = 0

    def __torch_dispatch__(self, function, kinds, args=(), kwargs=None):
        if DTensor in kinds:
            return NotImplemented  # it comes back as operations on local tensors
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.device.type == "cpu":
                self.alive[tensor.untyped_storage()] = None
        self.value = max(self.value, self.now())
        return result

    def now(self):
        return sum(storage.nbytes() for storage in list(self.alive))


@contextlib.contextmanager
def peak_bytes(device):
    """Afterwards `.value` is the peak of tensor memory, with what earlier uses of this left alive."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        peak = types.SimpleNamespace()
        yield peak
        peak.value = torch.cuda.max_memory_allocated()
    else:
        with _Storages() as peak:
            yield peak
