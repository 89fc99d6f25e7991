"""One training step on a sharded policy. Every trainer calls each method, with its replica's part of the batch."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, product, tee

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.layout import Plan
from nanogrpo.model import Policy, PolicyOutput
from nanogrpo.packing import PackedRow, named_arrays, pack
from nanogrpo.sample import TOP_K_IDS, MicroBatch, Minibatch, ReplicaBatch, Sample

SAMPLED_WEIGHTS = 2**15  # of each shard, for update_norm

KeepGoing = Callable[[int, int], bool]  # asked before each micro-batch, with how many are done of how many
Frozen = Callable[..., PolicyOutput]  # a model that does not learn, called as a Policy is


class Trainer:
    def __init__(self, config: Config, plan: Plan, policy: Policy, frozen: dict[str, Frozen]) -> None:
        """`frozen` may have a "reference" and a "teacher"."""
        self.config = config
        self.plan = plan
        self.policy = policy
        self.frozen = frozen
        self.own_routes = not config.router_replay  # a replayed file may have routes all the same
        self.ranks = policy.ranks
        self.row_group = policy.ranks.replicas.get_group("row")
        self.optimizers = build_optimizers(policy, config)
        for optimizer in self.optimizers:
            create_state(optimizer)
        self.has_gradient = False  # a backward has run since the last update
        # Of the step under way:
        self.step_number = 0
        self.flops = 0.0
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = defaultdict(int)  # how many values each sum has

    def step(self, batch: ReplicaBatch, keep_going: KeepGoing = lambda done, total: True) -> dict[str, float] | None:
        """Train on a batch and return its metrics. Returns None, with no weight changed, if `keep_going` says no."""
        lr = learning_rate(self.config, batch.step, batch.last_step)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
        self.step_number = batch.step
        self.flops = 0.0
        self.sums.clear()
        self.counts.clear()

        # The first minibatch meets the weights of the step's start. The others need their log-probs from now.
        first, *others = batch.minibatches
        ahead, *passes = tee(batch.micro_batches, 1 + self.config.passes)  # they arrive only once
        old_logprobs: list[Tensor | None] = [None] * first.size
        if others:
            for micro in islice(ahead, first.size, None):
                if not keep_going(0, batch.size):
                    self.policy.drop_gathered_weights()
                    return None
                with torch.no_grad():
                    old_logprobs.append(
                        self.policy(self.pack(micro), self.config.temperature, self.own_routes).logprobs
                    )

        norms: list[float] = []
        done = 0
        for micro_batches, minibatch in product(passes, batch.minibatches):
            for index in range(minibatch.size):
                if not keep_going(done, batch.size * len(passes)) and not norms:
                    self.policy.drop_gathered_weights()
                    return None
                at, is_last = done % batch.size, index == minibatch.size - 1
                old_logprobs[at] = self.forward_backward(next(micro_batches), minibatch, old_logprobs[at], is_last)
                done += 1
            norms.append(self.update())
        weights = sum(parameter.numel() for parameter in self.policy.parameters() if parameter.requires_grad)
        return {"lr": lr, "flops": self.flops, "weights": weights, **self.metrics(norms)}

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> NDArray:
        """Of a few short samples, end to end, at a temperature of 1. Every replica computes them all."""
        micro = MicroBatch(samples, [0] * len(samples), [], [], learns=False, forward_flops=0, backward_flops=0)
        row = self.pack(micro)
        own = self.policy(row, 1.0, self.own_routes).logprobs
        self.policy.drop_gathered_weights()
        return self.whole_samples([own], row, micro)[0].cpu().numpy()

    def pack(self, micro: MicroBatch) -> PackedRow:
        cp_rank = self.ranks.rows.get_local_rank("cp")
        tp_rank = self.ranks.rows.get_local_rank("tp")
        return pack(
            micro.samples, micro.shared_lengths, self.plan.cp, cp_rank, self.plan.tp, tp_rank, self.ranks.device
        )

    def forward_backward(
        self, micro: MicroBatch, minibatch: Minibatch, old_logprobs: Tensor | None, is_last: bool
    ) -> Tensor:
        """Add a micro-batch's gradient to the policy's. Returns its old log-probs.

        With no `old_logprobs`, the weights are still those of the step's start.
        """
        if self.plan.reduce_once:
            root = self.policy.sharded_modules()[0]
            root.set_requires_gradient_sync(is_last)
            root.set_reshard_after_backward(is_last)
        row = self.pack(micro)
        temperature = self.config.temperature
        with torch.no_grad():  # with their own routes, and over the whole vocabulary
            frozen = {
                name: model(replace(row, per_token={}), temperature).logprobs for name, model in self.frozen.items()
            }
        needs_whole_vocabulary = bool(frozen) and TOP_K_IDS in row.per_token
        result = self.policy(row, temperature, self.own_routes, also_untruncated=needs_whole_vocabulary)
        logprobs = result.logprobs
        outputs = {"logprobs": logprobs, "entropy": result.entropy}
        if result.untruncated is not None:
            outputs["untruncated"] = result.untruncated
        old_logprobs = logprobs.detach() if old_logprobs is None else old_logprobs
        self.flops += micro.forward_flops
        if result.expert_counts is not None:
            self.sums["experts"] = self.sums.get("experts", 0) + result.expert_counts.float()
        if result.route_mismatches is not None:
            self.add("route_mismatch_share", result.route_mismatches)

        gradients = [(logprobs, torch.zeros_like(logprobs))]  # a replica may have no sample, and must still take part
        if micro.samples:
            own = outputs | frozen | {"old": old_logprobs}
            whole = dict(zip(own, self.whole_samples(list(own.values()), row, micro)))
            leaves = [whole[name].requires_grad_() for name in outputs]
            self.run_loss(micro, minibatch, whole)
            pairs = zip(outputs.values(), (leaf.grad for leaf in leaves))
            gradients = [(output, grad[row.response_index]) for output, grad in pairs if grad is not None] or gradients
        if not micro.learns:
            must_reduce = is_last and self.has_gradient and self.plan.reduce_once
            if not (must_reduce or self.any_nonzero([gradient for _, gradient in gradients])):
                return old_logprobs
        # Backward has two stages. loss.py has seen whole samples, and has given d(loss)/d(log-probs). Now each rank
        # takes its own tokens' part of that back through the model.
        torch.autograd.backward(*zip(*gradients))
        self.flops += micro.backward_flops
        self.has_gradient = True
        return old_logprobs

    def whole_samples(self, own_values: list[Tensor], row: PackedRow, micro: MicroBatch) -> list[Tensor]:
        """Under CP and TP a rank holds only some of a sample's tokens. Each gets them all, with no history."""
        own = torch.stack([value.detach() for value in own_values])
        tokens = sum(sample.drawn_length for sample in micro.samples)
        whole = own.new_zeros(len(own), tokens).index_copy_(1, row.response_index, own)
        if self.row_group.size() > 1:
            dist.all_reduce(whole, group=self.row_group)
        return [value.clone() for value in whole]

    def run_loss(self, micro: MicroBatch, minibatch: Minibatch, whole: dict[str, Tensor]) -> None:
        """Run loss.py on whole samples. The policy's outputs in `whole` are left with its gradients."""

        def on_device(values: ArrayLike, dtype: DTypeLike = None) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype)).to(self.ranks.device, non_blocking=True)

        def by_token(values: list[float]) -> Tensor:
            return on_device(values).float()[owners]

        samples = micro.samples
        logprobs, old_logprobs = whole["logprobs"], whole["old"]
        drawn = [sample.drawn_length for sample in samples]
        owners = on_device(np.arange(len(samples)).repeat(drawn))  # each token's sample
        lengths = on_device(drawn, np.float32)
        counted_samples = max(minibatch.samples, 1)
        weights = loss.mean_weights(lengths, max(minibatch.tokens, 1), counted_samples, self.config)
        log_ratios = torch.zeros_like(weights).index_add(0, owners, logprobs.detach() - old_logprobs) / lengths
        tokens = loss.Tokens(
            logprobs=logprobs,
            entropy=whole["entropy"],
            untruncated_logprobs=whole.get("untruncated"),
            old_logprobs=old_logprobs,
            sampler_logprobs=on_device(np.concatenate([one.logprobs[one.loss_mask] for one in samples]), np.float32),
            reference_logprobs=whole.get("reference"),
            teacher_logprobs=whole.get("teacher"),
            advantages=by_token(micro.advantages),
            sample_log_ratio=log_ratios[owners],
            sample_weight=(1 / (counted_samples * lengths * weights))[owners],
            rewards=by_token([one.reward for one in samples]),
            reward_parts={
                name: by_token([one.reward_parts[name] for one in samples]) for name in samples[0].reward_parts
            },
            per_token={name: on_device(array) for name, array in named_arrays(samples).items()},
            samples=owners,
            step=self.step_number,
            columns={name: by_token([one.columns[name] for one in samples]) for name in samples[0].columns},
        )
        tokens = replace(tokens, advantages=loss.token_advantages(tokens, self.config))
        losses, was_clipped = loss.token_losses(tokens, self.config)
        total = (losses * (weights * on_device(micro.counted))[owners]).sum()
        total.backward()
        if self.row_group.rank() == 0:  # the others have computed the same
            self.record(tokens, total, was_clipped)

    def any_nonzero(self, gradients: list[Tensor]) -> bool:
        """On any trainer."""
        count = torch.cat(gradients).count_nonzero()
        dist.all_reduce(count, group=self.ranks.trainers.get_group())
        return bool(count)

    def update(self) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm before clipping."""
        self.policy.drop_gathered_weights()
        norm = self.gradient_norm()
        if math.isfinite(norm):
            if norm > self.config.max_grad_norm:
                torch._foreach_mul_([shard for shard, _ in self.gradient_shards()], self.config.max_grad_norm / norm)
            sampled = self.sampled_weights()
            before = [values.clone() for values, _ in sampled]
            for optimizer in self.optimizers:
                optimizer.step()
            squares = [torch.dist(old, new) ** 2 * stands_for for old, (new, stands_for) in zip(before, sampled)]
            self.add("update_norm", torch.stack(squares))
        self.policy.zero_grad()
        self.has_gradient = False
        return norm

    def sampled_weights(self) -> list[tuple[Tensor, float]]:
        """Views of evenly spaced weights in each shard that learns, and how many weights each stands for."""
        sampled = []
        for parameter in self.policy.parameters():
            if isinstance(parameter, DTensor) and parameter.requires_grad:
                shard = parameter.to_local().detach().view(-1)
                values = shard[:: len(shard) // SAMPLED_WEIGHTS | 1]  # an odd stride meets every column
                copies = self.plan.tp if parameter.placements[-1].is_replicate() else 1
                sampled.append((values, len(shard) / max(len(values), 1) / copies))
        return sampled

    def gradient_shards(self) -> list[tuple[Tensor, int]]:
        """This rank's piece of each gradient, and how many ranks hold that same piece."""
        grads = [parameter.grad for parameter in self.policy.parameters() if isinstance(parameter.grad, DTensor)]
        return [(grad.to_local(), self.plan.tp if grad.placements[-1].is_replicate() else 1) for grad in grads]

    def gradient_norm(self) -> float:
        # Row by row: on a CPU, one fp32 norm of millions of numbers is off in its third digit.
        squares = [shard.norm(dim=-1).square().sum() / copies for shard, copies in self.gradient_shards()]
        total = (torch.stack(squares).sum() if squares else torch.zeros(())).to(self.ranks.device)
        dist.all_reduce(total, group=self.ranks.trainers.get_group())
        return math.sqrt(total.item())

    @torch.no_grad()
    def record(self, tokens: loss.Tokens, total: Tensor, was_clipped: Tensor) -> None:
        gap = (tokens.old_logprobs - tokens.sampler_logprobs).abs()
        self.add("logprob_gap", gap)
        self.add("far_ratio_share", gap > math.log(2))
        self.add("masked_share", loss.beyond_trust_region(tokens, self.config))
        self.add("entropy", tokens.entropy)
        self.add("clip_share", was_clipped)
        self.add("loss", total)
        if tokens.reference_logprobs is not None:
            self.add("kl", tokens.kl)
        if tokens.teacher_logprobs is not None:
            self.add("teacher_kl", tokens.full_logprobs - tokens.teacher_logprobs)
        for name, values in tokens.metrics.items():
            self.add(f"loss/{name}", torch.as_tensor(values))

    def add(self, metric: str, values: Tensor) -> None:
        self.sums[metric] = self.sums.get(metric, 0) + values.float().sum()
        self.counts[metric] += values.numel()

    def metrics(self, norms: list[float]) -> dict[str, float]:
        experts = self.sums.pop("experts", None)
        own = {name: (value.item(), self.counts[name]) for name, value in self.sums.items()}
        self.sums.clear()  # or each could pin a page of the allocator's while the engine has the GPU
        by_rank: list[dict[str, tuple[float, int]]] = [{} for _ in range(self.plan.trainers)]
        dist.all_gather_object(by_rank, own, group=self.ranks.trainers_host)  # not every rank has every name

        result = {}
        for name in dict.fromkeys(name for sums in by_rank for name in sums):
            totals, counts = zip(*(sums[name] for sums in by_rank if name in sums))
            count = len(norms) if name in ("loss", "update_norm") else sum(counts)
            result[name] = sum(totals) / count if count else math.nan
        result["update_norm"] = math.sqrt(result.get("update_norm", 0))
        result["grad_norm"] = sum(norms) / len(norms)
        result["skipped_updates"] = sum(not math.isfinite(norm) for norm in norms)
        if experts is not None:
            dist.all_reduce(experts, group=self.ranks.trainers.get_group())
            result["expert_load_max"] = (experts.amax(1) / experts.mean(1)).max().item()  # 1 is even
            result["experts_unused_share"] = (experts == 0).float().mean().item()
        return result


def build_optimizers(policy: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """Any of torch's will do, and several may share the parameters out. Checkpoints save whatever state they have."""
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    return [build_adamw(trained, config)]


def build_adamw(parameters: list[nn.Parameter], config: Config) -> torch.optim.AdamW:
    by_mesh = defaultdict(list)  # a fused update takes the parameters of one mesh at a time
    for parameter in parameters:
        assert isinstance(parameter, DTensor)
        by_mesh[parameter.device_mesh].append(parameter)
    return torch.optim.AdamW(
        [{"params": some} for some in by_mesh.values()],
        lr=config.peak_lr,
        betas=config.adam_betas,
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        fused=True,
    )


def create_state(optimizer: torch.optim.Optimizer) -> None:
    """A checkpoint needs state to load into. An optimizer makes that at its first step, which here moves no weight."""
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        if "step" in state:
            state["step"].zero_()


def learning_rate(config: Config, step: int, last_step: int) -> float:
    if step <= config.warmup_steps:
        return config.peak_lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (last_step - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.peak_lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * factors[config.lr_decay])
