"""What differs between models: the families that can be trained, and a model's shape, parameters and FLOPs.

Trainer and engine run transformers' own forward, so a family keeps its scales, norms and RoPE. Only attention's kernel
and the head are always ours. To add a family, see docs/editing.md.
"""

import copy
import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

Weights = Iterable[tuple[str, Tensor]]  # parameters under transformers' names, a tensor at a time


@dataclass(frozen=True)
class Quirks:
    """How a family differs from Llama, as far as our attention, head, TP and memory model must know."""

    qk_norm: Literal["each head", "all heads"] | None = None  # over all heads, it rules out TP
    qkv_bias: bool = False
    windows: bool = False  # config.json's sliding_window applies, to the layers that layer_types marks or else to all
    divides_logits: bool = False  # by config.json's logits_scaling
    norms: int = 2  # in a layer, of the hidden size
    own_norm_and_mlp: bool = False  # the fused kernels compute something else, so more is saved for the backward
    offset_norm: bool = False  # its norms scale by 1 + weight, and take a fused kernel for that
    gated_attention: bool = False  # q_proj also gives a gate for attention's output


FAMILIES = (
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "mistral",
    "granite",
    "smollm3",
    "olmo3",
    "gemma3_text",
)
WITH_VISION = ("qwen3_5", "qwen3_5_moe")  # of such a folder, only the text model is read and trained
QUIRKS = {
    "qwen2": Quirks(qkv_bias=True),
    "qwen3": Quirks(qk_norm="each head"),
    "qwen3_moe": Quirks(qk_norm="each head"),
    "mistral": Quirks(windows=True),
    "granite": Quirks(divides_logits=True),
    "smollm3": Quirks(windows=True),
    "olmo3": Quirks(qk_norm="all heads", windows=True),
    "gemma3_text": Quirks(qk_norm="each head", windows=True, norms=4, own_norm_and_mlp=True),
    "qwen3_5_text": Quirks(qk_norm="each head", offset_norm=True, gated_attention=True),
    "qwen3_5_moe_text": Quirks(qk_norm="each head", offset_norm=True, gated_attention=True),
}
# These compute what policy/layers.py's Attention does. Any other stays, and calls the ring itself.
REPLACED_ATTENTION = tuple(
    f"{name}Attention" for name in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe", "Mistral", "Granite", "Gemma3")
)


def quirks_of(model: PreTrainedConfig) -> Quirks:
    return QUIRKS.get(model.model_type, Quirks())


def stated_windows(model: PreTrainedConfig) -> tuple[int | None, ...]:
    kinds = getattr(model, "layer_types", None) or ["sliding_attention"] * model.num_hidden_layers
    return tuple(getattr(model, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds)


def windows_of(model: PreTrainedConfig) -> tuple[int | None, ...]:
    """For each layer, how many keys a query sees, its own among them. None is all before it."""
    return stated_windows(model) if quirks_of(model).windows else (None,) * model.num_hidden_layers


def linear_layers(model: PreTrainedConfig) -> tuple[bool, ...]:
    """For each layer, whether it has the linear attention of policy/linear_attention.py."""
    if model.model_type not in ("qwen3_5_text", "qwen3_5_moe_text"):
        return (False,) * model.num_hidden_layers
    return tuple(kind == "linear_attention" for kind in model.layer_types)


def mlp_width(model: PreTrainedConfig) -> int:
    return getattr(model, "shared_expert_intermediate_size", None) or model.intermediate_size


def logit_divisor(model: PreTrainedConfig) -> float:
    return model.logits_scaling if quirks_of(model).divides_logits else 1


def empty_model(architecture: PreTrainedConfig, **options: Any) -> Any:
    """Parameters are on the meta device. Buffers, such as RoPE's frequencies, have their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(copy.deepcopy(architecture), trust_remote_code=False, **options)


def give_memory(model: nn.Module, parameters: torch.device | str, buffers: torch.device) -> None:
    """To an `empty_model`, on these devices. The parameters are still unfilled."""
    values = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=parameters)
    for path, value in values.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value.to(buffers))


@dataclass(frozen=True)
class Shape:
    """The sizes that memory depends on. A dense model has no experts and no sparse layers."""

    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    layers: int
    sparse: tuple[bool, ...]  # for each layer, whether it has experts in place of an MLP
    experts: int
    top_k: int
    expert_width: int
    tied: bool
    qk_norm: bool
    biases: int  # in a layer's attention
    quirks: Quirks = Quirks()
    windows: tuple[int | None, ...] = ()
    linear: tuple[bool, ...] = ()  # for each layer, whether its attention is linear
    linear_heads: tuple[int, int, int, int] = (0, 0, 0, 0)  # its key heads, value heads, and the sizes of each
    linear_taps: int = 0  # of its convolution
    shared_width: int = 0  # of the shared expert, which every token of a sparse layer meets

    @staticmethod
    def of(model: PreTrainedConfig) -> "Shape":
        def has_experts(layer: int) -> bool:
            if not getattr(model, "num_experts", 0):
                return False
            is_dense = layer in getattr(model, "mlp_only_layers", ())
            return not is_dense and (layer + 1) % getattr(model, "decoder_sparse_step", 1) == 0

        sparse = tuple(has_experts(layer) for layer in range(model.num_hidden_layers))
        qkv_width = (model.num_attention_heads + 2 * model.num_key_value_heads) * model.head_dim
        quirks = quirks_of(model)
        linear_sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        linear_heads: Any = tuple(getattr(model, f"linear_{name}", 0) for name in linear_sizes)
        biases = 0
        if quirks.qkv_bias:
            biases = qkv_width
        elif getattr(model, "attention_bias", False):
            biases = qkv_width + model.hidden_size
        return Shape(
            vocab=model.vocab_size,
            hidden=model.hidden_size,
            heads=model.num_attention_heads,
            kv_heads=model.num_key_value_heads,
            head_dim=model.head_dim,
            mlp_width=mlp_width(model),
            layers=model.num_hidden_layers,
            sparse=sparse,
            experts=model.num_experts if any(sparse) else 0,
            top_k=model.num_experts_per_tok if any(sparse) else 0,
            expert_width=model.moe_intermediate_size if any(sparse) else 0,
            tied=model.tie_word_embeddings,
            qk_norm=bool(quirks.qk_norm),
            biases=biases,
            quirks=quirks,
            windows=windows_of(model),
            linear=linear_layers(model),
            linear_heads=linear_heads,
            linear_taps=getattr(model, "linear_conv_kernel_dim", 0),
            shared_width=getattr(model, "shared_expert_intermediate_size", 0),
        )

    @property
    def against_tp(self) -> str | None:
        if any(self.linear):
            return "its linear attention is split by --cp alone"
        return "its norms span all heads, which TP would split" if self.quirks.qk_norm == "all heads" else None

    def takes(self, tp: int, cp: int, ep: int) -> bool:
        """Whether its layers can be cut so."""
        divides = self.kv_heads % tp == 0 and (all(self.sparse) or self.mlp_width % tp == 0) and self.experts % ep == 0
        return divides and self.linear_heads[0] % cp == 0 and (tp == 1 or not self.against_tp)

    @property
    def root(self) -> int:
        """Parameters outside the layers: embedding, last norm and head."""
        return self.vocab * self.hidden * (1 if self.tied else 2) + self.hidden

    @property
    def kinds(self) -> list[tuple[bool, bool]]:
        """For each layer, whether it is sparse and whether it is linear."""
        return list(zip(self.sparse, self.linear))

    @property
    def linear_widths(self) -> tuple[int, int]:
        """Of linear attention's q, k and v together, and of its v."""
        key_heads, value_heads, key_dim, value_dim = self.linear_heads
        return 2 * key_heads * key_dim + value_heads * value_dim, value_heads * value_dim

    def projections(self, linear: bool) -> list[int]:
        """Each of attention's matrices is the hidden size times one of these."""
        if linear:
            qkv, v = self.linear_widths
            return [qkv, v, self.linear_heads[1], self.linear_heads[1], v]
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return [2 * q if self.quirks.gated_attention else q, kv, kv, q]

    def layer(self, sparse: bool, linear: bool, tp: int = 1) -> int:
        """A layer's parameters on one TP rank, without its experts."""
        split = sum(self.projections(linear)) * self.hidden
        whole = self.quirks.norms * self.hidden
        if linear:
            whole += self.linear_widths[0] * self.linear_taps + 2 * self.linear_heads[1] + self.linear_heads[3]
        else:
            split += self.biases
            normed_heads = self.heads + self.kv_heads if self.quirks.qk_norm == "all heads" else 2 * self.qk_norm
            whole += normed_heads * self.head_dim
        if sparse:
            shared = 3 * self.shared_width + 1 if self.shared_width else 0  # with its gate
            return split // tp + whole + (self.experts + shared) * self.hidden
        return (split + 3 * self.mlp_width * self.hidden) // tp + whole

    def largest_layer(self, tp: int) -> int:
        return max(self.layer(*kind, tp) for kind in set(self.kinds))

    def body(self, experts: float, tp: int = 1) -> float:
        """All layers' parameters on one TP rank that holds this many experts of each."""
        layers = sum(count * self.layer(*kind, tp) for kind, count in Counter(self.kinds).items())
        return layers + sum(self.sparse) * experts * self.expert

    @property
    def expert(self) -> int:
        return 3 * self.expert_width * self.hidden

    def adapters(self, rank: int, linear: bool = False) -> int:
        """LoRA's parameters in a layer. In a mixture of experts it adapts attention alone."""
        widths = self.projections(linear) + ([] if self.experts else [self.mlp_width] * 3)
        return rank * sum(self.hidden + width for width in widths)

    def all_adapters(self, rank: int) -> int:
        return sum(count * self.adapters(rank, linear) for linear, count in Counter(self.linear).items())

    def state_block(self, kv_item: int, item: int, multiple: int) -> int:
        """vLLM keeps a linear layer's state in a block of its cache, and so makes blocks of this many tokens."""
        _, value_heads, key_dim, value_dim = self.linear_heads
        state = 4 * value_heads * key_dim * value_dim + item * self.linear_widths[0] * (self.linear_taps - 1)
        return multiple * ceil(state / (2 * self.kv_heads * self.head_dim * kv_item * multiple))


def parameter_shapes(architecture: PreTrainedConfig) -> dict[str, torch.Size]:
    """What a weight sync carries, in order. A tied head is not listed."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(architecture)
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def count_parameters(architecture: PreTrainedConfig) -> tuple[int, int]:
    """All of them, and those that one token meets."""
    shape = Shape.of(architecture)
    return shape.root + int(shape.body(shape.experts)), shape.root + int(shape.body(shape.top_k))


def forward_flops(model: PreTrainedConfig, tokens: Any, predicted: Any) -> Any:
    """Of a sample with `tokens` inputs, `predicted` of which reach the head. Both may be arrays.

    Recomputation does not count.
    """
    head = model.vocab_size * model.hidden_size
    body = count_parameters(model)[1] - head * (1 if model.tie_word_embeddings else 2)
    return 2.0 * body * tokens + attention_flops(model, tokens) + 2.0 * head * predicted


def attention_flops(model: PreTrainedConfig, tokens: Any) -> Any:
    """Queries meet keys in half of a square, less the corner that a window cuts off.

    In a linear layer, each token takes about four products with the state.
    """
    windows = windows_of(model)
    linear = sum(linear_layers(model))
    corners = (windows.count(size) * np.maximum(tokens - size, 0.0) ** 2 for size in set(windows) if size)
    pairs = (len(windows) - linear) * (1.0 * tokens) ** 2 - sum(corners)
    state = model.linear_num_value_heads * model.linear_key_head_dim * model.linear_value_head_dim if linear else 0
    return 2.0 * model.num_attention_heads * model.head_dim * pairs + 8.0 * linear * state * tokens


def backward_flops(model: PreTrainedConfig, tokens: Any, predicted: Any, frozen: bool) -> Any:
    """Frozen matrices, as under LoRA, get no gradient of their own."""
    forward = forward_flops(model, tokens, predicted)
    return forward + (attention_flops(model, tokens) if frozen else forward)


def unsupported_options(model: PreTrainedConfig, longest_sample: int) -> Iterator[str]:
    """What config.json asks for, in a family of FAMILIES, that the trainer would compute wrongly."""
    if getattr(model, "quantization_config", None):
        yield "quantized weights"
    if getattr(model, "attn_logit_softcapping", None) or getattr(model, "final_logit_softcapping", None):
        yield "soft-capping"
    if getattr(model, "use_bidirectional_attention", None) or getattr(model, "is_causal", True) is False:
        yield "bidirectional attention"
    if all(linear_layers(model)):
        yield "linear attention in every layer"
    known = {"full_attention", "sliding_attention", *(["linear_attention"] if any(linear_layers(model)) else [])}
    for kind in set(getattr(model, "layer_types", None) or ()) - known:
        yield f"{kind} layers"
    rope = getattr(model, "rope_parameters", None) or {}
    for part in rope, *rope.values():  # some families have one for each kind of layer
        if isinstance(part, dict) and part.get("rope_type") in ("dynamic", "longrope"):
            yield f"{part['rope_type']} RoPE, which changes with a row's length"
    for window in filter(None, stated_windows(model)):
        if window < longest_sample and not quirks_of(model).windows:
            yield f"a sliding window of {window} tokens, which QUIRKS does not give its family"
    if getattr(model, "hidden_act", "silu") != "silu" and not quirks_of(model).own_norm_and_mlp:
        yield f"the activation {model.hidden_act}, for which QUIRKS must give its family own_norm_and_mlp"
    if any(linear_layers(model)) and model.attention_bias:
        yield "biases beside linear attention"


def import_qwen3_5_without_fla() -> None:
    """Or transformers would call fla on a CPU too, and open a GPU in each process that only lists the parameters."""
    modules: dict[str, Any] = sys.modules
    imported, modules["fla"] = modules.get("fla"), None
    try:
        for name in WITH_VISION:
            importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    finally:
        del modules["fla"]
        modules.update({"fla": imported} if imported else {})
