"""One training step on a sharded policy. Every trainer calls each method, with the same batch."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from nanogrpo import loss
from nanogrpo.config import Config
from nanogrpo.layout import Plan, Ranks
from nanogrpo.model import Policy, build_policy
from nanogrpo.packing import MicroBatch, Minibatch, WholeSamples, split
from nanogrpo.policy.kernels import choose_kernels
from nanogrpo.policy.lora import Lora
from nanogrpo.policy.pretrained import weight_files
from nanogrpo.policy.weights import load_shards
from nanogrpo.sample import Batch


class Trainer:
    def __init__(self, config: Config, plan: Plan, policy: Policy, reference: Policy | None = None) -> None:
        self.config = config
        self.plan = plan
        self.policy = policy
        self.reference = policy.lora.base_of(policy) if policy.lora and config.kl_coef else reference
        self.ranks = policy.ranks
        self.optimizer = build_optimizer(policy, config)
        self.has_gradient = False  # a backward has run since the last update
        # Of the step under way:
        self.progress = (0, 0)  # micro-batches done, and in all
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = defaultdict(int)  # how many values each sum has

    def step(self, batch: Batch, keep_going: Callable[[], bool] = lambda: True) -> dict[str, float] | None:
        """Train on a batch and return its metrics. Returns None, with no weight changed, if `keep_going` says no."""
        lr = learning_rate(self.config, batch.step, batch.last_step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        minibatches = self.split(batch)
        micro_batches = [micro for minibatch in minibatches for micro in minibatch.micro_batches]
        self.progress = (0, len(micro_batches))
        self.sums.clear()
        self.counts.clear()

        # The first minibatch meets the weights of the step's start. The others need their log-probs from now.
        for micro in micro_batches[len(minibatches[0].micro_batches) :]:
            if not keep_going():
                self.policy.drop_gathered_weights()
                return None
            with torch.no_grad():
                micro.old_logprobs, _ = self.policy(micro.row, self.config.temperature)

        norms: list[float] = []
        for minibatch in minibatches:
            for micro in minibatch.micro_batches:
                if not keep_going() and not norms:
                    self.policy.drop_gathered_weights()
                    return None
                self.forward_backward(micro, minibatch, last=micro is minibatch.micro_batches[-1])
                self.progress = (self.progress[0] + 1, len(micro_batches))
            norms.append(self.update())
        return {"lr": lr, "flops": sum(micro.flops for micro in micro_batches), **self.metrics(batch, norms)}

    def split(self, batch: Batch) -> list[Minibatch]:
        return split(batch, self.config, self.plan, self.policy.model.config, self.ranks)

    def forward_backward(self, micro: MicroBatch, minibatch: Minibatch, last: bool) -> None:
        """Add a micro-batch's gradient to the policy's."""
        if self.plan.reduce_once:
            root = self.policy.sharded_modules()[0]
            root.set_requires_gradient_sync(last)
            root.set_reshard_after_backward(last)
        with torch.no_grad():
            reference_logprobs = self.reference(micro.row, self.config.temperature)[0] if self.reference else None
        logprobs, entropy = self.policy(micro.row, self.config.temperature)
        if self.policy.expert_counts is not None:
            self.sums["experts"] = self.sums.get("experts", 0) + self.policy.expert_counts.float()

        gradients = [(logprobs, torch.zeros_like(logprobs))]  # a replica may have no sample, and must still take part
        if len(micro.lengths):
            gradients = self.loss_gradients(micro, minibatch, logprobs, entropy, reference_logprobs) or gradients
        if not micro.learns:
            must_reduce = last and self.has_gradient and self.plan.reduce_once
            if not (must_reduce or self.any_nonzero([gradient for _, gradient in gradients])):
                return
            micro.flops += micro.backward_flops
        torch.autograd.backward(*zip(*gradients))
        self.has_gradient = True

    def loss_gradients(
        self, micro: MicroBatch, minibatch: Minibatch, logprobs: Tensor, entropy: Tensor, reference: Tensor | None
    ) -> list[tuple[Tensor, Tensor]]:
        """Run loss.py on whole samples. Returns those of the policy's outputs that it used, each with its gradient."""
        row_group = self.ranks.replicas.get_group("row")
        whole = WholeSamples(micro.row, row_group)
        old_logprobs = logprobs if micro.old_logprobs is None else micro.old_logprobs
        own_values = [logprobs, entropy, old_logprobs, micro.row.sampler_logprobs]
        if reference is not None:
            own_values.append(reference)
        all_logprobs, all_entropy, all_old, all_sampler, *all_reference = whole.gather(own_values)

        # These are all for each sample. `owners` picks one for each token.
        samples = max(minibatch.samples, 1)
        weights = loss.mean_weights(micro.lengths, max(minibatch.tokens, 1), samples, self.config)
        log_ratios = torch.zeros_like(weights).index_add(0, whole.owners, all_logprobs - all_old) / micro.lengths
        rewards = torch.zeros_like(weights) if micro.rewards is None else micro.rewards
        tokens = loss.Tokens(
            logprobs=all_logprobs.requires_grad_(),
            entropy=all_entropy.requires_grad_(),
            old_logprobs=all_old,
            sampler_logprobs=all_sampler,
            reference_logprobs=all_reference[0] if all_reference else None,
            advantages=micro.advantages[whole.owners],
            sample_log_ratio=log_ratios[whole.owners],
            sample_weight=(1 / (samples * micro.lengths * weights))[whole.owners],
            rewards=rewards[whole.owners],
            samples=whole.owners,
        )
        losses, was_clipped = loss.token_losses(tokens, self.config)
        total = (losses * (weights * micro.counted)[whole.owners]).sum()
        total.backward()
        if row_group.rank() == 0:  # the others have computed the same
            self.record(tokens, total, was_clipped)
        outputs = (logprobs, tokens.logprobs.grad), (entropy, tokens.entropy.grad)
        return [(output, whole.own_part(gradient)) for output, gradient in outputs if gradient is not None]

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
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.has_gradient = False
        return norm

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
        values = {
            "logprob_gap": (tokens.old_logprobs - tokens.sampler_logprobs).abs(),
            "entropy": tokens.entropy,
            "clip_share": was_clipped,
            "loss": total,
            **({"kl": tokens.kl} if self.reference else {}),
            **{f"loss/{name}": torch.as_tensor(value) for name, value in tokens.metrics.items()},
        }
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0) + value.float().sum()
            self.counts[name] += value.numel()

    def metrics(self, batch: Batch, norms: list[float]) -> dict[str, float]:
        experts = self.sums.pop("experts", None)
        own = {name: (value.item(), self.counts[name]) for name, value in self.sums.items()}
        by_rank: list[dict[str, tuple[float, int]]] = [{} for _ in range(self.plan.trainers)]
        dist.all_gather_object(by_rank, own, group=self.ranks.trainers_host)  # not every rank has every name

        result = {}
        for name in dict.fromkeys(name for sums in by_rank for name in sums):
            totals, counts = zip(*(sums[name] for sums in by_rank if name in sums))
            count = len(norms) if name == "loss" else sum(counts)
            result[name] = sum(totals) / count if count else math.nan
        result["grad_norm"] = sum(norms) / len(norms)
        result["skipped_updates"] = sum(not math.isfinite(norm) for norm in norms)
        if experts is not None:
            dist.all_reduce(experts, group=self.ranks.trainers.get_group())
            result["expert_load_max"] = (experts.amax(1) / experts.mean(1)).max().item()  # 1 is even
            result["experts_unused_share"] = (experts == 0).float().mean().item()
        return result


def build_trainer(config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks) -> Trainer:
    """A trainer with the weights of --model."""
    lora = Lora.of(config)
    kernels = choose_kernels(architecture, ranks.device, getattr(torch, plan.dtype), frozen=bool(lora))

    def load(frozen: bool) -> Policy:
        policy = build_policy(architecture, plan, kernels, ranks, frozen, lora)
        policy.materialize(plan.offload)
        load_shards(policy, weight_files(config.model))
        if lora:
            lora.initialize(policy, config.seed)
        return policy

    return Trainer(config, plan, load(frozen=False), load(frozen=True) if config.kl_coef and not lora else None)


def build_optimizer(policy: nn.Module, config: Config) -> torch.optim.AdamW:
    trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    by_mesh = defaultdict(list)  # a fused update takes the parameters of one mesh at a time
    for parameter in trained:
        assert isinstance(parameter, DTensor)
        by_mesh[parameter.device_mesh].append(parameter)
    optimizer = torch.optim.AdamW(
        [{"params": parameters} for parameters in by_mesh.values()],
        lr=config.lr,
        betas=config.adam_betas,
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        fused=True,
    )
    for parameter in trained:  # made now, so that a checkpoint has somewhere to load to
        optimizer.state[parameter] = {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def learning_rate(config: Config, step: int, last_step: int) -> float:
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (last_step - config.warmup_steps)
    factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.lr_decay]
