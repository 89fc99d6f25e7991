"""The start-up trial: what each kind of kernel is run on, to be compared with its plain reference.

Inputs have the model's own widths. A GPU compiles kernels for those, so the trial checks what training will run.
Under TP a rank has fewer heads, and some kernels compile once more at the first step.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from nanogrpo.families import Shape, mlp_width, windows_of
from nanogrpo.policy.flash import ALL, Block, BlockKernel, Merge, Spans
from nanogrpo.policy.linear_attention import Heads, Sequences

Results = Iterator[Tensor]
Kernel = Callable[..., Any]

# Each sample's queries and keys. flash-attn-4 compiles another kernel for a side that fits in one tile.
ATTENTION_BLOCKS = [
    ([300, 1, 34], [300, 1, 34]),
    ([300, 2, 34], [75, 1, 17]),
    ([75, 1, 17], [300, 2, 34]),
    ([520, 2, 34], [260, 1, 17]),
    ([9, 1], [9, 1]),
    ([18, 2], [9, 1]),
]
WINDOW_BLOCKS = [([300, 1, 34], [300, 1, 34], 8), ([300, 1, 34], [449, 9, 183], 150), ([9, 1], [16, 8], 8)]
DELTA_RULE_LENGTHS = [150, 1, 34]  # several of fla's chunks, and less than the convolution's width
HEAD_TOKENS = 1100  # several of Liger's chunks, and a ragged last tile
SMALL_VOCABULARY = 1152
SHORT_NORM_ROWS = 2**15 + 32  # from 2**15 on, Liger has another kernel for short rows


class Trial:
    def __init__(
        self, model: PreTrainedConfig, device: torch.device, dtype: torch.dtype, frozen: bool = False, cp: int = 1
    ) -> None:
        self.cp = cp
        self.frozen = frozen
        self.model = model
        self.device = device
        self.dtype = dtype

    def compare(self, results: Results, expected: Results) -> None:
        """Raises if any result is further from the expected one than rounding explains."""
        for got, wanted in zip(results, expected, strict=True):
            error = _norm(got - wanted) / _norm(wanted)
            if not error <= (1e-3 if self.dtype == torch.float32 else 3e-2):
                raise ArithmeticError(f"it is off by {error:.1%}")

    def attention(self, kernel: BlockKernel) -> Results:
        model = self.model
        cases = [(queries, keys, None) for queries, keys in ATTENTION_BLOCKS]
        for queries, keys, window in [*cases, *(WINDOW_BLOCKS if any(windows_of(model)) else [])]:
            spans = Spans.of(queries, self.device), Spans.of(keys, self.device)
            block = Block(*spans, causal=queries == keys or bool(window), scale=0.1, window=window)
            q, grad = self.random(2, sum(queries), model.num_attention_heads, model.head_dim)
            k, v = self.random(2, sum(keys), model.num_key_value_heads, model.head_dim)
            out, lse = kernel.forward(q, k, v, block)
            yield from (out, lse, *kernel.backward(grad, q, k, v, out, lse, block))

    def merge(self, kernel: Merge) -> Results:
        heads = self.model.num_attention_heads
        some = torch.tensor([1, 2, 6], device=self.device)
        for rows, count in (ALL, 7), (some, 3):
            for dtype in self.dtype, torch.float32:
                out = self.random(7, heads, self.model.head_dim).to(dtype)
                lse = self.random(heads, 7).float()
                part = self.random(count, heads, self.model.head_dim).flip(2)
                kernel.outputs(out, lse, part, self.random(heads, count).float().flip(1), rows)
                yield from (out.clone(), lse)
                kernel.gradients(out, part, rows)
                yield out
                dk = self.random(7, self.model.num_key_value_heads, self.model.head_dim).to(dtype)
                kernel.gradients(dk, part[:, : dk.shape[1]], rows)
                yield dk

    def lora_merge(self, kernel: Kernel) -> Results:
        """The update is about as large as the weight, or the weight would hide its errors."""
        width = self.model.hidden_size
        yield kernel(self.random(256, width), self.random(32, width), self.random(256, 32), 0.2)

    def rms_norm(self, kernel: Kernel) -> Results:
        for shape in (1, 37, self.model.hidden_size), (1, SHORT_NORM_ROWS, self.model.head_dim):
            yield from self.with_weight(kernel, self.random(*shape), self.random(shape[-1]), 1e-6)

    offset_norm = rms_norm

    def delta_rule(self, kernel: Kernel) -> Results:
        """With one CP rank's heads. fla tunes itself for their number, which takes minutes the first time."""
        keys, values, *dims = Shape.of(self.model).linear_heads
        heads = Heads(keys // self.cp, values // self.cp, *dims)
        tokens = sum(DELTA_RULE_LENGTHS)
        decay, beta = self.random(2, tokens, heads.values).sigmoid()
        conv = self.random(sum(heads.widths), self.model.linear_conv_kernel_dim) / 2
        inputs = [
            self.random(tokens, len(conv)),
            conv,
            -decay.float() / 20,
            beta,
        ]  # a long memory, so that a leak shows
        return self.with_gradients(kernel, inputs, heads, Sequences.of(DELTA_RULE_LENGTHS, self.device))

    def rope(self, kernel: Kernel) -> Results:
        model = self.model
        q = self.random(1, 37, model.num_attention_heads, model.head_dim)
        k = self.random(1, 37, model.num_key_value_heads, model.head_dim)
        angles = self.random(1, 37, model.head_dim // 2).repeat(1, 1, 2)
        return self.with_gradients(kernel, [q, k], angles.cos(), angles.sin())

    def swiglu(self, kernel: Kernel) -> Results:
        return self.with_gradients(kernel, list(self.random(2, 1, 37, mlp_width(self.model))))

    def gate_up(self, kernel: Kernel) -> Results:
        return self.with_gradients(kernel, [self.random(37, 2 * self.model.moe_intermediate_size)])

    def head(self, kernel: Kernel) -> Results:
        width = self.model.hidden_size
        vocabulary = self.model.vocab_size if self.device.type == "cuda" else SMALL_VOCABULARY
        targets = torch.linspace(0, vocabulary - 1, HEAD_TOKENS).long().to(self.device)
        # Drawing a real vocabulary's weights would take seconds. Its rows repeat, each with a scale of its own.
        weight = self.random(SMALL_VOCABULARY, width)[torch.arange(vocabulary, device=self.device) % SMALL_VOCABULARY]
        weight *= self.random(vocabulary, 1).sigmoid() * 2 / width**0.5
        hidden = self.random(HEAD_TOKENS, width)
        yield from self.with_weight(kernel, hidden, weight, targets, 0.7)
        yield from self.with_weight(lambda *args: kernel(*args)[0], hidden, weight, targets, 0.7)  # no entropy bonus

    def grouped(self, kernel: Kernel) -> Results:
        width = self.model.hidden_size
        ends = torch.tensor([0, 5, 5, 37], dtype=torch.int32, device=self.device)  # two experts get no rows
        inputs = [self.random(37, width), self.random(4, self.model.moe_intermediate_size, width)]
        with _nan_in_new_memory():  # a kernel that leaves those experts' gradients unwritten must not pass by luck
            results = list(self.with_gradients(kernel, inputs, ends))
        yield from results

    def with_weight(self, kernel: Kernel, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        if self.frozen:
            return self.with_gradients(kernel, [x], weight, *rest)
        return self.with_gradients(kernel, [x, weight], *rest)

    def with_gradients(self, kernel: Kernel, tensors: list[Tensor], *rest: Any) -> Results:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        outputs = kernel(*inputs, *rest)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        yield from (output.detach() for output in outputs)
        yield from torch.autograd.grad(outputs, inputs, [self.random(*x.shape).to(x.dtype) for x in outputs])

    def random(self, *shape: int) -> Tensor:
        """The same numbers at every call with this shape."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.device, self.dtype)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float32)


@contextlib.contextmanager
def _nan_in_new_memory() -> Iterator[None]:
    """In deterministic mode torch fills every new tensor with NaN."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
