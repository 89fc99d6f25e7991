"""An engine for machines without vLLM: transformers' model, on a batch that samples join and leave at any step."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from nanogrpo.config import MAX_TOP_K, Config
from nanogrpo.families import Weights, empty_model, give_memory, linear_layers, logit_divisor, windows_of
from nanogrpo.head import fp32_product
from nanogrpo.layout import Plan, Ranks
from nanogrpo.policy.linear_attention import States, with_states
from nanogrpo.policy.pretrained import StoredWeights, weight_files
from nanogrpo.sample import ROUTES, TOP_K_IDS, Decoding, Sample
from nanogrpo.sampler import Output
from nanogrpo.weight_sync import complete

WINDOW_QUERIES = 1024  # at a time in a prefill, since a window is given as a matrix of queries x keys


@dataclass
class Request:
    id: int
    tokens: list[int]
    tokens_left: int
    decoding: Decoding
    random: np.random.Generator
    states: States = field(default_factory=dict)  # of linear attention
    given: list[int] = field(default_factory=list)  # tokens that come next in place of drawn ones


class TransformersEngine:
    def __init__(
        self, config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks, eos_ids: list[int]
    ) -> None:
        AttentionInterface.register(
            "nanogrpo_cached", lambda module, q, k, v, mask, *, attend, **_: (attend(module, q, k, v), None)
        )
        torch.backends.cuda.enable_cudnn_sdp(False)  # on an H100 it would build a plan for every new length
        self.device = ranks.device
        self.dtype = getattr(torch, plan.dtype)
        self.eos_ids = set(eos_ids)
        self.windows = windows_of(architecture)
        self.model = empty_model(architecture, dtype=self.dtype, attn_implementation="nanogrpo_cached")
        give_memory(self.model, parameters=self.device, buffers=self.device)
        self.model.eval().requires_grad_(False).tie_weights()
        self.cache_index: dict[int, int] = {}  # by layer, but for those with linear attention
        for index, (layer, is_linear) in enumerate(zip(self.model.model.layers, linear_layers(architecture))):
            if is_linear:
                layer.linear_attn.forward = with_states(layer.linear_attn)
            else:
                self.cache_index[index] = len(self.cache_index)
        self.state_tokens = plan.state_tokens
        self.chosen: dict[int, Tensor] = {}  # by layer, each token's experts in the last forward
        for index, layer in enumerate(self.model.model.layers if plan.replays_routes else []):
            if hasattr(layer.mlp, "experts"):
                layer.mlp.gate.register_forward_hook(lambda _, x, out, index=index: self.chosen.update({index: out[2]}))
        self.kv_tokens = plan.lender_kv_tokens if ranks.trains else plan.rollout_kv_tokens
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # request i owns slot i of the cache
        self.cache = self.new_cache(0, 0)
        if not plan.trainers:  # otherwise weights come by sync alone
            stored = StoredWeights(weight_files(config.model))
            self.load(stored.whole(architecture, device=self.device, dtype=self.dtype))

    def new_cache(self, slots: int, length: int) -> Tensor:
        shape = self.model.config  # [layers, key or value, slots, kv heads, length, dim]
        size = (len(self.cache_index), 2, slots, shape.num_key_value_heads, length, shape.head_dim)
        return torch.zeros(size, dtype=self.dtype, device=self.device)

    def submit(self, request: int, sample: Sample, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.waiting.append(Request(request, sample.tokens.tolist(), sample.tokens_left, sample.decoding, random))

    def extend(self, old: int, request: int, sample: Sample, seed: int) -> None:
        [running] = (one for one in self.running if one.id == old)
        running.id = request
        running.given = sample.tokens[len(running.tokens) :].tolist()

    @torch.no_grad()
    def step(self) -> list[Output]:
        self.start_waiting()
        logits = self.truncate(self.decode())
        tokens, logprobs = self.sample(logits)
        arrays = self.named_arrays(logits)
        outputs = []
        for slot in reversed(range(len(self.running))):
            request = self.running[slot]
            request.tokens_left -= 1
            if request.given:
                request.tokens.append(request.given.pop(0))
                continue
            request.tokens.append(tokens[slot])
            done = tokens[slot] in self.eos_ids or not request.tokens_left
            outputs.append(Output(request.id, [tokens[slot]], [logprobs[slot]], done, arrays[slot]))
            if done:
                self.free(slot)
        return outputs

    def abort(self, request: int) -> None:
        for slot in [slot for slot, one in enumerate(self.running) if one.id == request]:
            self.free(slot)

    def free(self, slot: int) -> None:
        """The last request moves into the gap, so that nothing is computed for a finished one."""
        last = self.running.pop()
        if slot < len(self.running):
            self.running[slot] = last
            self.copy_slot(len(self.running), slot, len(last.tokens) - 1)

    def start_waiting(self) -> None:
        """Fill the cache for all but the last token of each request that there is room for."""
        if not self.waiting:
            return
        first = len(self.running)
        length = max(len(request.tokens) + request.tokens_left for request in [*self.running, *self.waiting])
        most = max(1, self.kv_tokens // (length + self.state_tokens))
        while self.waiting and len(self.running) < most:
            self.running.append(self.waiting.popleft())
        if len(self.running) > self.cache.shape[2] or length > self.cache.shape[4]:
            old = self.cache[:, :, :first, :, :length]
            self.cache = self.new_cache(len(self.running), length)
            self.cache[:, :, :first, :, : old.shape[4]] = old
        for slot, request in enumerate(self.running[first:], first):
            if slot > first and request.tokens == self.running[slot - 1].tokens:  # a group's prompt is computed once
                self.copy_slot(slot - 1, slot, len(request.tokens) - 1)
                request.states = dict(self.running[slot - 1].states)
            elif len(request.tokens) > 1:
                self.prefill(slot, request.tokens[:-1])

    def copy_slot(self, source: int, target: int, length: int) -> None:
        self.cache[:, :, target, :, :length] = self.cache[:, :, source, :, :length]

    def prefill(self, slot: int, tokens: list[int]) -> None:
        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.cache[self.cache_index[module.layer_idx], :, slot, :, : len(tokens)] = torch.cat([k, v])
            attention = partial(F.scaled_dot_product_attention, scale=module.scaling, enable_gqa=True)
            window = self.windows[module.layer_idx] or len(tokens)
            if window >= len(tokens):
                return attention(q, k, v, is_causal=True).transpose(1, 2)
            places = torch.arange(len(tokens), device=self.device)
            parts = []
            for first in range(0, len(tokens), WINDOW_QUERIES):
                queries = slice(first, first + WINDOW_QUERIES)
                keys = slice(max(0, first - window), queries.stop)
                visible = _visible(places[queries], places[keys], window)
                parts.append(attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible))
            return torch.cat(parts, dim=2).transpose(1, 2)

        states = [self.running[slot].states]
        self.model.model(torch.tensor([tokens], device=self.device), attend=attend, states=states, use_cache=False)

    def decode(self) -> Tensor:
        """Feed each running request's last token. Returns [requests, vocabulary] logits."""
        count = len(self.running)
        length = max(len(request.tokens) for request in self.running)
        last, positions = torch.tensor(
            [[r.tokens[-1], len(r.tokens) - 1] for r in self.running], device=self.device
        ).t()
        slots = torch.arange(count, device=self.device)
        places = torch.arange(length, device=self.device)
        by_window = {size: _visible(positions, places, size or length)[:, None, None] for size in set(self.windows)}

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.cache[self.cache_index[module.layer_idx], :, :count, :, :length]
            keys[slots, :, positions] = k[:, :, 0]
            values[slots, :, positions] = v[:, :, 0]
            by_kv_head = q.reshape(count, k.shape[1], -1, q.shape[-1])  # heads that share keys act as several queries
            visible = by_window[self.windows[module.layer_idx]]
            return F.scaled_dot_product_attention(by_kv_head, keys, values, visible, scale=module.scaling).flatten(1)

        options = {"attend": attend, "states": [request.states for request in self.running], "use_cache": False}
        output = self.model.model(last[:, None], position_ids=positions[:, None], **options)
        logits = fp32_product(output.last_hidden_state[:, 0], self.model.lm_head.weight.t())
        return logits / logit_divisor(self.model.config)

    def truncate(self, logits: Tensor) -> Tensor:
        """Apply each request's temperature, top-k and top-p."""
        for row, decoding in zip(logits.unbind(), (request.decoding for request in self.running)):
            if decoding.temperature not in (0, 1):
                row /= decoding.temperature
            if decoding.top_k:
                row.masked_fill_(row < row.topk(min(decoding.top_k, len(row))).values[-1], -torch.inf)
            if decoding.top_p < 1:
                shares, order = row.softmax(-1).sort(descending=True)
                row[order[shares.cumsum(0) - shares >= decoding.top_p]] = -torch.inf
        return logits

    def sample(self, logits: Tensor) -> tuple[list[int], list[float]]:
        logprobs = logits.log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor([[request.random.random()] for request in self.running]) * cumulative[:, -1:]
        drawn = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
        greedy = torch.tensor([[request.decoding.temperature == 0] for request in self.running], device=self.device)
        tokens = torch.where(greedy, logits.argmax(-1, keepdim=True), drawn)
        return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()

    def named_arrays(self, logits: Tensor) -> list[dict[str, NDArray]]:
        """For each running request, with one row."""
        routes = self.routes() if self.chosen else None
        arrays: list[dict[str, NDArray]] = [{} for _ in self.running]
        for slot, decoding in enumerate(request.decoding for request in self.running):
            if decoding.for_training and 0 < decoding.top_k <= MAX_TOP_K:
                values, ids = logits[slot, None].topk(min(decoding.top_k, logits.shape[1]))
                arrays[slot][TOP_K_IDS] = ids.masked_fill(values == -torch.inf, -1).int().cpu().numpy()
            if decoding.for_training and routes is not None:
                arrays[slot][ROUTES] = routes[slot, None].copy()
        return arrays

    def routes(self) -> NDArray:
        """[requests, layers, experts a token]. As with vLLM, a dense layer has zeros."""
        zeros = torch.zeros_like(next(iter(self.chosen.values())))
        routes = torch.stack([self.chosen.get(layer, zeros) for layer in range(len(self.windows))], dim=1)
        return routes.cpu().numpy().astype(np.min_scalar_type(self.model.config.num_experts - 1))

    def load(self, weights: Weights) -> None:
        parameters = dict(self.model.named_parameters())
        for name, tensor in complete(weights, parameters):
            parameters[name].data = tensor.clone()

    def sleep(self) -> None:
        self.waiting.clear()
        self.running.clear()
        self.cache = self.new_cache(0, 0)
        for parameter in self.model.parameters():
            parameter.data = parameter.new_empty(0)

    def close(self) -> None:
        self.sleep()


def _visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """[queries, keys], from their positions."""
    behind = queries[:, None] - keys
    return (behind >= 0) & (behind < window)
