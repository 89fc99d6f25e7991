"""The policy: transformers' own decoder with faster parts in it, and a head that gives log-probs."""

from functools import partial
from typing import Any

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
from nanogrpo.policy.recompute import Kept, recomputed
from nanogrpo.policy.truncation import truncated_head
from nanogrpo.sample import KEPT_TOKENS, ROUTES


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
        self.expert_counts: Tensor | None = None  # [sparse layers, experts] of the last forward
        self.replay: RouterReplay | None = None  # likewise
        for name, module in list(self.named_modules()):
            if type(module).__name__.endswith("RMSNorm") and getattr(module, "weight", None) is not None:
                self.set_submodule(name, fast_norm(module, kernels))
        for index, (layer, window) in enumerate(zip(self.model.layers, windows_of(architecture))):
            layer.kept = Kept()
            if hasattr(layer, "linear_attn"):
                on_packed_rows(layer.linear_attn, kernels)
            else:
                layer.self_attn = fast_attention(layer.self_attn, kernels, layer.kept, window)
            if hasattr(layer.mlp, "experts"):
                layer.mlp = MixtureOfExperts(layer.mlp, kernels, ranks.experts.get_group("ep"), layer.kept, index)
            else:
                layer.mlp = fast_mlp(layer.mlp, kernels)

    @property
    def mixtures(self) -> list[MixtureOfExperts]:
        return [layer.mlp for layer in self.model.layers if isinstance(layer.mlp, MixtureOfExperts)]

    def forward(
        self, row: PackedRow, temperature: float, own_routes: bool = False, also_untruncated: bool = False
    ) -> tuple[Tensor, ...]:
        """The log-prob of each of the row's targets, and the entropy where it was drawn: both fp32 [R].

        Under top-p or top-k they are over the tokens that the sampler kept. `also_untruncated` adds a third tensor,
        the log-probs over the whole vocabulary.
        """
        replays = ROUTES in row.per_token and not own_routes
        self.replay = RouterReplay(row.picks, row.per_token[ROUTES]) if replays else None
        for mixture in self.mixtures:
            mixture.replay = self.replay
        cp_group = self.ranks.rows.get_group("cp")
        ring = ring_attention.Ring(row.bundles, self.kernels.attention, cp_group, row.tokens.device, self.kernels.merge)
        # transformers passes `ring` on to attention, and builds no mask for a kernel that it does not know.
        output = self.model(row.tokens[None], position_ids=row.positions[None], use_cache=False, ring=ring)
        counts = [mixture.count(row.real) for mixture in self.mixtures]
        self.expert_counts = torch.stack(counts) if counts else None

        # A rank with nothing to predict still runs the head, on one row, so that its backward meets the others'.
        picks, targets = (x if len(x) else F.pad(x, (0, 1)) for x in (row.picks, row.targets))
        hidden = output.last_hidden_state.squeeze(0)[picks]  # of [T / tp, hidden]
        del output
        temperature *= logit_divisor(self.model.config)
        head = self.kernels.head
        if KEPT_TOKENS in row.per_token and len(row.picks):
            head = partial(truncated_head, kept=row.per_token[KEPT_TOKENS])
        outputs = [*head(hidden, self.lm_head.weight, targets, temperature)]
        if also_untruncated:
            outputs.append(self.kernels.head(hidden, self.lm_head.weight, targets, temperature)[0])
        return tuple(output[: len(row.picks)].clone() for output in outputs)

    def recompute(self, plan: Plan) -> None:
        """The first layers save only their input and what the plan keeps, and run again in the backward."""
        for layer in self.model.layers[: plan.recompute_layers]:
            layer.kept.names = ["routes", "ends", "remote routes", "dispatched weights"]  # a few bytes a token
            if plan.keep_attention:
                layer.kept.names.append("attention")
            if plan.keep_dispatch:
                layer.kept.names.append("dispatched tokens")
            layer.forward = recomputed(layer.forward, layer.kept)

    def materialize(self, offload: bool) -> None:
        """Give each shard memory, still unfilled."""
        give_memory(self, parameters="cpu" if offload else self.ranks.device, buffers=self.ranks.device)

    def sharded_modules(self) -> list[FSDPModule]:
        return [module for module in self.modules() if isinstance(module, FSDPModule)]

    def drop_gathered_weights(self) -> None:
        """FSDP keeps some after a forward with no backward, and they would go stale. Its `reshard` is not recursive."""
        for module in self.sharded_modules():
            module.reshard()
        self.replay = None
        for mixture in self.mixtures:  # or each would pin a page of the allocator's until the next step
            mixture.chosen = torch.empty(0)
            mixture.replay = None
