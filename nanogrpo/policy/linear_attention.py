"""Qwen3.5's linear attention: a short convolution, and then the gated delta rule, whose state stands in for a KV cache.

transformers' own forward would carry that state from one packed sample into the next. And a recurrence cannot go round
a ring, so under CP an all-to-all gives each rank all of the row's tokens, for some of the heads.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single_autograd

from nanogrpo.ring_attention import Ring
from nanogrpo.sample import PrefixGroup


class Sequences(NamedTuple):
    """Samples that lie end to end."""

    offsets: Tensor  # [samples + 1]
    on_host: Tensor  # the same, so that no kernel has to wait for them

    @staticmethod
    def of(lengths: list[int], device: torch.device) -> "Sequences":
        offsets = torch.tensor([0, *lengths]).cumsum(0)
        return Sequences(offsets.to(device), offsets)


class Heads(NamedTuple):
    """The sizes of q, k and v, which lie side by side in the convolution's channels. Values may share a key."""

    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        return [self.keys * self.key_dim, self.keys * self.key_dim, self.values * self.value_dim]

    def split(self, qkv: Tensor) -> list[Tensor]:
        """[..., channels] to three of [..., heads, dim]."""
        dims = self.key_dim, self.key_dim, self.value_dim
        return [part.unflatten(-1, (-1, dim)) for part, dim in zip(qkv.split(self.widths, -1), dims)]


# The kernels. qkv: [tokens, channels]; conv: [channels, taps]; decay, in log space, and beta: [tokens, value heads].
# Each returns [tokens, value heads, dim].


def fla_delta_rule(qkv: Tensor, conv: Tensor, decay: Tensor, beta: Tensor, heads: Heads, samples: Sequences) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    packed = {"cu_seqlens": samples.offsets, "cu_seqlens_cpu": samples.on_host}
    q, k, v = heads.split(causal_conv1d(qkv[None], conv, activation="silu", **packed)[0])
    return chunk_gated_delta_rule(q, k, v, decay[None], beta[None], use_qk_l2norm_in_kernel=True, **packed)[0][0]


def plain_delta_rule(
    qkv: Tensor, conv: Tensor, decay: Tensor, beta: Tensor, heads: Heads, samples: Sequences
) -> Tensor:
    """A sample at a time."""
    outs = []
    for start, end in pairwise(samples.on_host.tolist()):
        padded = F.pad(qkv[None, start:end], (0, 0, conv.shape[1] - 1, 0))
        outs.append(_in_torch(padded, conv, decay[None, start:end], beta[None, start:end], heads, None)[0][0])
    return torch.cat(outs)


def _in_torch(
    qkv: Tensor, conv: Tensor, decay: Tensor, beta: Tensor, heads: Heads, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Outputs and last states of a batch, whose `qkv` begins with the taps - 1 tokens that came before."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    q, k, v = heads.split(F.silu(F.conv1d(qkv.mT, conv[:, None], groups=len(conv))).mT)
    q, k = (x.repeat_interleave(heads.values // heads.keys, dim=2) for x in (q, k))
    rule = qwen.torch_recurrent_gated_delta_rule if q.shape[1] == 1 else qwen.torch_chunk_gated_delta_rule
    rule = inspect.unwrap(rule)  # in a process that had imported it with fla
    return rule(q, k, v, decay, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _heads_of(layer: Any, ranks: int = 1) -> Heads:
    return Heads(layer.num_k_heads // ranks, layer.num_v_heads // ranks, layer.head_k_dim, layer.head_v_dim)


def _decay(a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -a_log.float().exp() * F.softplus(a.float() + dt_bias)


# In the trainer.


def on_packed_rows(layer: Any, kernels: Any) -> None:
    """Give transformers' module another forward. Its parameters keep their names."""
    layer.forward = partial(_packed_forward, layer, kernels)


class Order:
    """The tokens of all CP ranks, as whole samples. A shared prompt is repeated before each sample that follows it."""

    def __init__(self, ring: Ring, device: torch.device) -> None:
        samples = list(_places(ring.prefix_groups, ring.size))
        places = np.concatenate(samples)
        self.samples = Sequences.of([len(sample) for sample in samples], device)
        self.is_as_packed = ring.size == 1 and not ring.sharing
        self.places = torch.from_numpy(places).to(device)
        self.first_copies = torch.from_numpy(np.unique(places, return_index=True)[1]).to(device)

    def arrange(self, rows: Tensor) -> Tensor:
        return rows if self.is_as_packed else rows.index_select(0, self.places)

    def put_back(self, rows: Tensor) -> Tensor:
        return rows if self.is_as_packed else rows.index_select(0, self.first_copies)


def _places(prefix_groups: list[PrefixGroup], ranks: int) -> Iterator[np.ndarray]:
    """For each sample. Of every piece, the ranks hold the early chunks in their order and the late ones in reverse."""
    by_rank = np.arange(ranks * sum(sum(one.lengths) for one in prefix_groups)).reshape(ranks, -1)
    start = 0
    for prefix_group in prefix_groups:
        pieces = []
        for length in prefix_group.lengths:
            middle, end = start + length // 2, start + length
            pieces.append(np.append(by_rank[:, start:middle], by_rank[::-1, middle:end]))
            start = end
        prompt, *followers = pieces
        yield from (np.append(prompt, follower) for follower in followers)


def _packed_forward(layer: Any, kernels: Any, hidden_states: Tensor, ring: Ring, **_: Any) -> Tensor:
    x = hidden_states.squeeze(0)  # [tokens, hidden]
    if Order not in ring.shared:
        ring.shared[Order] = Order(ring, x.device)
    order = ring.shared[Order]
    widths = _heads_of(layer).widths
    heads = _heads_of(layer, ring.size)

    def own(by_head: Tensor) -> Tensor:
        return by_head.chunk(ring.size)[ring.rank]

    qkv, a, b = layer.in_proj_qkv(x), layer.in_proj_a(x), layer.in_proj_b(x)
    conv = layer.conv1d.weight.squeeze(1)
    if ring.size > 1:
        by_rank = [part.unflatten(1, (ring.size, -1)).transpose(0, 1) for part in (*qkv.split(widths, 1), a, b)]
        arrived = _exchange(torch.cat(by_rank, dim=2).flatten(0, 1), ring)
        qkv, a, b = arrived.split([sum(heads.widths), heads.values, heads.values], dim=1)
        conv = torch.cat([own(part) for part in conv.split(widths)])
    qkv, a, b = map(order.arrange, (qkv, a, b))
    decay = _decay(a, own(layer.A_log), own(layer.dt_bias))
    out = order.put_back(kernels.delta_rule(qkv, conv, decay, b.sigmoid(), heads, order.samples))
    if ring.size > 1:
        out = _exchange(out, ring).unflatten(0, (ring.size, -1)).transpose(0, 1).flatten(1, 2)
    out = kernels.rms_norm(out, layer.norm.weight, layer.norm.variance_epsilon)
    return layer.out_proj(kernels.swiglu(layer.in_proj_z(x), out.flatten(1)))[None]


def _exchange(rows: Tensor, ring: Ring) -> Tensor:
    return all_to_all_single_autograd(rows.contiguous(), None, None, ring.group)


# In the transformers engine.

States = dict[int, tuple[Tensor, Tensor]]  # a request's, by layer: the convolution's last inputs, and the rule's state


def with_states(layer: Any) -> Callable[..., Tensor]:
    """A forward that goes on from each request's states. It replaces them, so that siblings can share theirs."""
    heads = _heads_of(layer)

    def forward(hidden_states: Tensor, states: list[States], **_: Any) -> Tensor:
        x = hidden_states  # [requests, tokens, hidden]
        conv = layer.conv1d.weight.squeeze(1)
        earlier = conv.shape[1] - 1
        at_first = x.new_zeros(earlier, len(conv)), x.new_zeros(heads[1:], dtype=torch.float32)
        inputs, state = map(torch.stack, zip(*(one.get(layer.layer_idx, at_first) for one in states)))
        qkv = torch.cat([inputs, layer.in_proj_qkv(x)], dim=1)
        decay = _decay(layer.in_proj_a(x), layer.A_log, layer.dt_bias)
        out, state = _in_torch(qkv, conv, decay, layer.in_proj_b(x).sigmoid(), heads, state)
        for one, new in zip(states, zip(qkv[:, -earlier:].clone(), state)):
            one[layer.layer_idx] = new
        return layer.out_proj(layer.norm(out, layer.in_proj_z(x).view_as(out)).flatten(2))

    return forward
