"""Every kernel against plain autograd. CUDA-only ones also run here as far as a CPU allows."""

import importlib.util
import os
import queue
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

import tiny
from nanogrpo import head, kernels
from nanogrpo.policy import flash, lora, trial
from nanogrpo.policy.flash import PlainMerge
from nanogrpo.policy.recompute import SavedActivations
from nanogrpo.ring_attention import Attention, Ring
from nanogrpo.sample import PrefixGroup

gpu = pytest.mark.gpu
ATTENTION = [
    pytest.param(flash.FlashAttentionCpu(), "cpu", torch.float32, 1e-5, id="cpu"),
    pytest.param(flash.PlainAttention(), "cpu", torch.float32, 1e-5, id="plain"),
    pytest.param(flash.FlashAttention2(), "cuda", torch.bfloat16, 2e-2, id="flash 2", marks=gpu),
    pytest.param(flash.FlashAttention4(), "cuda", torch.bfloat16, 2e-2, id="flash 4", marks=gpu),
]


def distance(got, wanted):
    return ((got.double().cpu() - wanted.cpu()).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    "prefix_groups",
    [[[0, 312], [0, 12], [0, 132]], [[36, 12, 144], [0, 24], [204, 60, 12, 12]]],
    ids=["apart", "shared"],
)
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(("kernel", "where", "dtype", "tolerance"), ATTENTION)
def test_the_ring_merges_real_blocks_into_whole_attention(kernel, where, dtype, tolerance, size, prefix_groups):
    """Threads stand for the ring's ranks, so that one device is enough."""
    if isinstance(kernel, flash.FlashAttention4):
        pytest.importorskip("flash_attn.cute")
        if torch.cuda.get_device_capability()[0] < 9:
            pytest.skip("needs an H100 or newer")
    torch.manual_seed(0)
    lengths = [length for prefix_group in prefix_groups for length in prefix_group if length]
    q, grad, k, v = (torch.randn(sum(lengths), heads, 128).to(dtype) for heads in (4, 4, 2, 2))
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    sees = [
        torch.block_diag(*(torch.ones(length, length).tril() for length in prefix_group))
        for prefix_group in prefix_groups
    ]
    for mask, (prompt, *_) in zip(sees, prefix_groups):
        mask[prompt:, :prompt] = 1
    whole, mask = [x.transpose(0, 1) for x in exact], torch.block_diag(*sees).bool()
    out = F.scaled_dot_product_attention(*whole, mask, scale=0.1, enable_gqa=True)
    wanted = [out.transpose(0, 1), *torch.autograd.grad(out.transpose(0, 1), exact, grad.double())]
    lock = threading.Lock()  # a kernel may compile at its first call

    def in_turn(kernel):
        def call(name, *args):
            with lock:
                return getattr(kernel, name)(*args)

        return types.SimpleNamespace(**{name: partial(call, name) for name in dir(kernel) if name[0] != "_"})

    merge = kernels.TritonMerge() if where == "cuda" else PlainMerge()
    mail = [queue.SimpleQueue() for _ in range(size)]

    def on_rank(rank):
        chunks = [sample.chunk(2 * size) for sample in torch.arange(sum(lengths)).split(lengths)]
        mine = torch.cat([sample[index] for sample in chunks for index in (rank, -1 - rank)])
        group = types.SimpleNamespace(rank=lambda: rank, size=lambda: size)
        held = [PrefixGroup(prompt // size, [one // size for one in rest]) for prompt, *rest in prefix_groups]
        ring = Ring(held, in_turn(kernel), group, torch.device(where), in_turn(merge))

        def pass_on(tensors):
            mail[(rank + 1) % size].put([x.clone() for x in tensors])
            arrived = mail[rank].get(timeout=300)
            return lambda: arrived

        ring.pass_on, context = pass_on, types.SimpleNamespace()
        context.save_for_backward = lambda *tensors: setattr(context, "saved_tensors", tensors)
        result = Attention.forward(context, *(x[mine].to(where) for x in (q, k, v)), ring, 0.1, SavedActivations())
        got = [result, *Attention.backward(context, grad[mine].to(where))[:3]]
        return max(distance(x, whole[mine]) for x, whole in zip(got, wanted))

    with ThreadPoolExecutor(size) as threads:
        assert max(threads.map(on_rank, range(size))) < tolerance


HEADS = [
    *(pytest.param(kernel, "cpu", id=kernel.__name__) for kernel in (kernels.liger_head, kernels.chunked_head)),
    *(
        pytest.param(kernel, "cuda", id=f"{kernel.__name__}, cuda", marks=gpu)
        for kernel in (kernels.liger_head, kernels.triton_head, kernels.chunked_head)
    ),
]


def lacks_cutlass(where):
    """Liger's head and flash-attn-4 need it on an H100 or newer."""
    return where == "cuda" and torch.cuda.get_device_capability()[0] >= 9 and not importlib.util.find_spec("cutlass")


def head_inputs(kernel, where, dtype, tokens=40, vocabulary=4224):
    if kernel is kernels.liger_head and where == "cuda" and torch.cuda.get_device_capability()[0] == 9:
        pytest.skip("the trainer does not use it on Hopper, where it rounds logits to fp16")
    if kernel is kernels.liger_head and lacks_cutlass(where):
        pytest.skip("needs nvidia-cutlass-dsl")
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 256).to(where, dtype).requires_grad_()
    weight = (
        (torch.randn(vocabulary, 256) / 4).to(where, dtype).requires_grad_()
    )  # logits of up to 16, as real ones are
    targets = torch.linspace(0, vocabulary - 1, tokens).long().to(where)
    return hidden, weight, targets


@pytest.mark.parametrize(("kernel", "where"), [*HEADS, (kernels.plain_head, "cpu")])
def test_a_head_has_autograds_gradient_under_signed_weights(kernel, where, monkeypatch):
    monkeypatch.setattr(head.TorchSoftmax, "chunk_tokens", 16)  # three chunks, of tokens and then of the vocabulary
    if where == "cuda":
        monkeypatch.setattr("nanogrpo.policy.triton_kernels.TritonSoftmax.chunk_tokens", 16)
    dtype, tolerance = (torch.bfloat16, 2e-2) if where == "cuda" else (torch.float32, 1e-5)
    *inputs, targets = head_inputs(kernel, where, dtype)
    weights = torch.randn(2, len(targets))
    got = torch.stack(kernel(*inputs, targets, 0.6))
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    policy = torch.distributions.Categorical(logits=exact[0] @ exact[1].T / 0.6)
    wanted = torch.stack([policy.log_prob(targets.cpu()), policy.entropy()])
    gradients = zip(
        torch.autograd.grad(got, inputs, weights.to(where)), torch.autograd.grad(wanted, exact, weights.double())
    )
    assert max(distance(*pair) for pair in [(got, wanted), *gradients]) < tolerance


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(("kernel", "where"), HEADS)
def test_bfloat16_adds_no_noise_to_a_heads_logprobs_at_any_temperature(kernel, where, temperature):
    """Rounding these logits to bf16, before or after the division, would be off by 0.01 or more."""
    hidden, weight, targets = head_inputs(kernel, where, torch.bfloat16)
    logits = hidden.cpu().double() @ weight.cpu().double().T / temperature
    wanted = -F.cross_entropy(logits, targets.cpu(), reduction="none")
    assert (kernel(hidden, weight, targets, temperature)[0].cpu() - wanted).abs().max() < 1e-3


@gpu
@pytest.mark.parametrize("rank", [4, 40])
def test_the_fused_merge_rounds_an_adapter_as_the_plain_one_does(rank):
    """These sums are exact in fp32, so the order of their terms cannot matter."""
    torch.manual_seed(0)
    weight = torch.randn(70, 200).bfloat16()
    a, b = (torch.randint(-8, 9, shape).bfloat16() / 256 for shape in ((rank, 200), (70, rank)))
    wanted = lora.merge(weight, a, b, 0.5, offset=60_000)
    got = kernels.triton_lora_merge(weight.cuda(), a.cuda(), b.cuda(), 0.5, offset=60_000)
    assert torch.equal(got.cpu(), wanted) and 0.1 < (wanted != weight).float().mean() < 0.9


def transformers_rope(q, k, cos, sin):
    return torch.cat(apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2), dim=2)


def test_plain_rope_is_transformers():
    q, k, cos, sin = torch.randn(1, 9, 6, 32), torch.randn(1, 9, 2, 32), torch.randn(1, 9, 32), torch.randn(1, 9, 32)
    assert torch.equal(torch.cat(kernels.plain_rope(q, k, cos, sin), dim=2), transformers_rope(q, k, cos, sin))


@gpu
def test_ligers_kernels_on_the_shapes_that_the_layers_give_them():
    def norm(x, weight):
        return x / (x.square().mean(-1, True) + 1e-6).sqrt() * weight

    torch.manual_seed(0)
    angles = torch.randn(1, 9, 16).repeat(1, 1, 2).to("cuda", torch.bfloat16)
    cases = [
        *(
            (partial(kernels.liger_rms_norm, eps=1e-6), norm, shapes)
            for shapes in [((1, 9, 96), (96,)), ((1, 5, 4, 32), (32,)), ((3, 96), (96,))]
        ),
        (kernels.liger_swiglu, lambda a, b: a * a.sigmoid() * b, ((1, 9, 96), (1, 9, 96))),
        (kernels.liger_gate_up, lambda x: F.silu(x[:, :48]) * x[:, 48:], ((7, 96),)),
        (
            lambda q, k: torch.cat(kernels.liger_rope(q, k, angles.cos(), angles.sin()), dim=2),
            partial(transformers_rope, cos=angles.cos(), sin=angles.sin()),
            ((1, 9, 6, 32), (1, 9, 2, 32)),
        ),
    ]
    for kernel, formula, shapes in cases:
        inputs = [torch.randn(shape).to("cuda", torch.bfloat16).requires_grad_() for shape in shapes]
        exact = [x.detach().double().requires_grad_() for x in inputs]
        got, wanted = kernel(*inputs), formula(*exact)
        grad = torch.randn(got.shape).to(got)
        expected = torch.autograd.grad(wanted, exact, grad.double())
        assert max(map(distance, (got, *torch.autograd.grad(got, inputs, grad)), (wanted, *expected))) < 2e-2


def test_flash_2_calls_fit_torchs_schema():
    q, k = (
        torch.empty(tokens, heads, 128, device="meta", dtype=torch.bfloat16) for tokens, heads in ((20, 8), (10, 2))
    )
    block = flash.Block(flash.Spans.of([8, 12], q.device), flash.Spans.of([4, 6], q.device), False, 0.1)
    out, lse = flash.FlashAttention2().forward(q, k, k, block)
    assert out.shape == q.shape and (lse.shape, lse.dtype) == ((8, 20), torch.float32)
    assert [x.shape for x in flash.FlashAttention2().backward(out, q, k, k, out, lse, block)] == [
        q.shape,
        k.shape,
        k.shape,
    ]


def test_no_kernel_falls_back_on_this_machine(device, monkeypatch):
    if os.environ.get("TRITON_INTERPRET"):  # it takes milliseconds for each row
        monkeypatch.setattr(trial, "HEAD_TOKENS", 9)
        monkeypatch.setattr(trial, "SHORT_NORM_ROWS", 9)
    if lacks_cutlass(device.type):
        pytest.skip("needs nvidia-cutlass-dsl")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    architecture = tiny.make_model("moe", hidden_size=256, head_dim=128).config
    assert kernels.choose_kernels(architecture, device, dtype).notes == ()


def test_a_wrong_or_missing_kernel_falls_back_and_says_so(monkeypatch):
    def missing(*_):
        raise ImportError("no such kernel")

    right = flash.FlashAttentionCpu.backward
    monkeypatch.setattr(kernels, "chunked_head", missing)
    monkeypatch.setattr(flash.PlainAttention, "backward", right, raising=False)
    monkeypatch.setattr(flash.FlashAttentionCpu, "backward", lambda *args: [1.01 * x for x in right(*args)])
    chosen = kernels.choose_kernels(tiny.make_model("qwen3").config, torch.device("cpu"), torch.float32)
    assert isinstance(chosen.attention, flash.PlainAttention) and chosen.head is kernels.plain_head
    assert "off by 1.0%" in chosen.notes[0] and "no such kernel" in chosen.notes[1]
    assert chosen.plain == ("attention", "head")


def test_running_out_of_memory_is_no_reason_for_a_kernel_to_give_way(monkeypatch):
    monkeypatch.setattr(kernels, "chunked_head", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        kernels.choose_kernels(tiny.make_model("qwen3").config, torch.device("cpu"), torch.float32)


def test_a_grouped_product_that_leaves_an_idle_experts_gradient_unwritten_falls_back(monkeypatch):
    def careless(x, weights, ends):
        def only_where_used(gradient):
            written = torch.empty_like(gradient)
            written[[1, 3]] = gradient[[1, 3]]
            return written

        weights.register_hook(only_where_used)
        return kernels.plain_grouped(x, weights, ends)

    monkeypatch.setattr(kernels, "torch_grouped", careless)
    chosen = kernels.choose_kernels(tiny.make_model("moe").config, torch.device("cpu"), torch.float32)
    assert chosen.grouped is kernels.looped_grouped and "off by nan" in chosen.notes[0]
    assert not torch.are_deterministic_algorithms_enabled()


@gpu
def test_on_a_gpu_the_trial_has_the_real_vocabulary_and_a_long_block_without_a_mask():
    seen = []

    def record(hidden, weight, *rest):
        seen.append(len(weight))
        return kernels.chunked_head(hidden, weight, *rest)

    architecture = tiny.make_model("qwen3", vocab_size=2000).config
    next(trial.Trial(architecture, torch.device("cuda"), torch.bfloat16).head(record))
    assert seen == [2000]
    assert any(queries != keys and min(max(queries), max(keys)) > 256 for queries, keys in trial.ATTENTION_BLOCKS)


def test_where_grouped_mm_has_no_kernel_a_loop_takes_its_place_that_never_waits_in_the_backward(monkeypatch):
    model = tiny.make_model("moe").config
    for capability, first in ((8, 0), kernels.looped_grouped), ((9, 0), kernels.torch_grouped):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, known=capability: known)
        assert kernels.candidates(model, torch.device("cuda"), torch.bfloat16)["grouped"][0] is first
    x, weights = torch.randn(9, 4, requires_grad=True), torch.randn(3, 5, 4, requires_grad=True)
    out = kernels.looped_grouped(x, weights, torch.tensor([2, 2, 9]))
    expected = torch.einsum("ri,roi->ro", x, weights[[0] * 2 + [2] * 7])
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    for ours, theirs in zip(*((y, *torch.autograd.grad(y.square().sum(), (x, weights))) for y in (out, expected))):
        assert torch.allclose(ours, theirs, atol=1e-5)
