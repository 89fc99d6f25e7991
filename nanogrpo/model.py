"""The policy: transformers' own decoder with faster parts in it, and a head that gives log-probs."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedConfig

from nanogrpo import ring_attention
from nanogrpo.families import empty_model, give_memory, logit_divisor, windows_of
from nanogrpo.kernels import Kernels
from nanogrpo.layout import Plan, Ranks
from nanogrpo.packing import PackedRow
from nanogrpo.policy.experts import MixtureOfExperts, RouterReplay
from nanogrpo.policy.layers import fast_attention, fast_mlp, fast_norm
from nanogrpo.policy.linear_attention import on_packed_rows
from nanogrpo.policy.lora import Lora
from nanogrpo.policy.recompute import Activation, SavedActivations, recomputed
from nanogrpo.policy.truncation import truncated_head
from nanogrpo.sample import ROUTES, TOP_K_IDS


class PolicyOutput(NamedTuple):
    """R is the number of a packed row's targets."""

    logprobs: Tensor  # [R], fp32. Under top-p or top-k they are over the tokens that the sampler could have chosen.
    entropy: Tensor  # likewise
    untruncated: Tensor | None  # [R], the log-probs over the whole vocabulary, if they were asked for
    expert_counts: Tensor | None  # [MoE layers, experts]
    route_mismatches: Tensor | None  # [MoE layers, R], under router replay


class Policy(nn.Module):
    """Parameters have transformers' names. They are on the meta device until `materialize`."""

    def __init__(self, architecture: PreTrainedConfig, kernels: Kernels, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__()
        whole = empty_model(architecture, attn_implementation=ring_attention.register(), dtype=dtype)
        self.model: Any = whole.model
        self.lm_head: nn.Linear = whole.lm_head
        self.kernels = kernels
        self.ranks = ranks
        self.lora: Lora | None = None
        for name, module in list(self.named_modules()):
            if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
                self.set_submodule(name, fast_norm(module, kernels))
        for index, (layer, window) in enumerate(zip(self.model.layers, windows_of(architecture))):
            layer.saved = SavedActivations()
            if hasattr(layer, "linear_attn"):
                on_packed_rows(layer.linear_attn, kernels)
            else:
                layer.self_attn = fast_attention(layer.self_attn, kernels, layer.saved, window)
            if hasattr(layer.mlp, "experts"):
                layer.mlp = MixtureOfExperts(layer.mlp, kernels, ranks.experts.get_group("ep"), layer.saved, index)
            else:
                layer.mlp = fast_mlp(layer.mlp, kernels)

    @property
    def moe_layers(self) -> list[MixtureOfExperts]:
        return [layer.mlp for layer in self.model.layers if isinstance(layer.mlp, MixtureOfExperts)]

    def forward(
        self, row: PackedRow, temperature: float, own_routes: bool = False, also_untruncated: bool = False
    ) -> PolicyOutput:
        """With `own_routes`, an MoE follows its own router even where the row has the engine's routes."""
        replays = ROUTES in row.per_token and not own_routes
        replay = RouterReplay(row.loss_positions, row.per_token[ROUTES]) if replays else None
        for moe_layer in self.moe_layers:
            moe_layer.replay = replay
        cp_group = self.ranks.rows.get_group("cp")
        ring = ring_attention.Ring(
            row.prefix_groups, self.kernels.attention, cp_group, row.tokens.device, self.kernels.merge
        )
        # transformers passes `ring` on to attention, and builds no mask for a kernel that it does not know.
        output = self.model(row.tokens[None], position_ids=row.positions[None], use_cache=False, ring=ring)
        counts = [moe_layer.count(row.real) for moe_layer in self.moe_layers]

        # A rank with nothing to predict still runs the head, on one row, so that its backward meets the others'.
        loss_positions, targets = (x if len(x) else F.pad(x, (0, 1)) for x in (row.loss_positions, row.targets))
        hidden = output.last_hidden_state.squeeze(0)[loss_positions]  # of [T / tp, hidden]
        del output
        temperature *= logit_divisor(self.model.config)
        head = self.kernels.head
        if TOP_K_IDS in row.per_token and len(row.loss_positions):
            head = partial(truncated_head, top_k=row.per_token[TOP_K_IDS])
        logprobs, entropy = head(hidden, self.lm_head.weight, targets, temperature)
        untruncated = (
            self.kernels.head(hidden, self.lm_head.weight, targets, temperature)[0] if also_untruncated else None
        )
        real = slice(len(row.loss_positions))
        return PolicyOutput(
            logprobs[real].clone(),
            entropy[real].clone(),
            untruncated=None if untruncated is None else untruncated[real].clone(),
            expert_counts=torch.stack(counts) if counts else None,
            route_mismatches=replay.mismatches() if replay else None,
        )

    def recompute(self, plan: Plan) -> None:
        """The first layers save only their input and what the plan keeps, and run again in the backward."""
        is_saved = {Activation.ATTENTION: plan.keep_attention, Activation.DISPATCHED_TOKENS: plan.keep_dispatch}
        for layer in self.model.layers[: plan.recompute_layers]:
            layer.saved.names = [name for name in Activation if is_saved.get(name, True)]
            layer.forward = recomputed(layer.forward, layer.saved)

    def materialize(self, offload: bool) -> None:
        """Give each shard memory, still unfilled."""
        give_memory(self, parameters="cpu" if offload else self.ranks.device, buffers=self.ranks.device)

    def sharded_modules(self) -> list[FSDPModule]:
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    def drop_gathered_weights(self) -> None:
        """FSDP keeps some after a forward with no backward, and they would go stale. Its `reshard` is not recursive."""
        for module in self.sharded_modules():
            module.reshard()
        for moe_layer in self.moe_layers:  # or each would pin a page of the allocator's until the next step
            moe_layer.chosen = torch.empty(0)
            moe_layer.replay = None
