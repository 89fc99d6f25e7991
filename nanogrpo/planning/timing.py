"""The time model: about how long a step takes under a plan.

Its constants are fitted to figures that others have published for their GPUs and programs: see docs/maintainers.md.
bench/simulate.py runs the real scheduler on the same costs, so it checks only how they are put together here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.families import Shape, backward_flops, count_parameters, forward_flops
from nanogrpo.layout import Plan
from nanogrpo.planning.decoding import HOPPER
from nanogrpo.planning.hardware import Hardware, named_hardware
from nanogrpo.planning.memory import ITEM_BYTES, engine_weight_bytes
from nanogrpo.policy.teacher import teacher_of
from nanogrpo.scheduler import KV_FILL

# Fitted to published figures, nearly all of them for an H100.
TRAIN_MFU = 0.43  # of the arithmetic
PASS_BYTES = 150  # moved beside it, for each token, layer, pass and unit of the hidden size
EXPERTS_MFU = 0.33
TP_EXPONENT = 0.2  # training takes tp to this power times as long
CP_EXPONENT = 0.24
PREFILL_MFU = 0.65  # of a decode step's arithmetic too
BANDWIDTH_SHARE = 0.88  # from Hopper on
OLDER_BANDWIDTH_SHARE = 0.75
FP8_CACHE_GAIN = 1.55
DECODE_OVERHEAD_SECONDS = 0.001
SYNC_BYTES_PER_SECOND = 8e9
# Assumed.
ALL_REDUCE_SECONDS = 15e-6  # two in each layer of an engine with TP
SLEEP_SECONDS = 1.0  # for the driver to unmap an engine's memory
WAKE_SECONDS = 2.0
NVLINK_BYTES_PER_SECOND = 200e9
PCIE_BYTES_PER_SECOND = 20e9  # to the host, and between cards without NVLink
NETWORK_GBPS_PER_GPU = 200
HOST_MEMORY_BYTES_PER_SECOND = 100e9  # of a machine
PROMPT_TOKENS = 200
POSITIVE_SHARE = 0.5  # of the tokens, those that are fed under --negative-weight 0
ANSWER_TOKENS = 300  # after a thinking budget
SKIPPED_SHARE = 0.5  # of the flat groups, under --skip-flat
REPLACEMENT_DELAY = 1.8  # a group that replaces a dropped one starts late; fitted to the simulator
# The host's time, as measured without a GPU: see bench/gpu_host.py. A GPU waits if the host is slower.
HOST_DECODE_SECONDS = 0.0025
HOST_SECONDS_PER_SAMPLE = 29e-6  # in a decode step
HOST_SECONDS_FOR_TOP_K = 8e-6  # likewise
HOST_SECONDS_FOR_ROUTES = 18e-6
HOST_SECONDS_PER_LAYER = 0.012  # in a micro-batch
HOST_SECONDS_PER_SPARSE_LAYER = 0.037
HOST_WAKE_SECONDS_PER_LAYER = 0.025
HOST_FP8_EXPERT_SECONDS = 0.0023  # at each load, for each expert of each layer


class Costs:
    """What a decode step, a prefill and a training step take. A GPU that the table lacks is taken for an A100."""

    def __init__(self, config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> None:
        known = hardware if hardware.flops else named_hardware("A100-80G", hardware.gpus)
        self.flops = known.flops or 0
        share = BANDWIDTH_SHARE if (known.capability or 0) >= HOPPER else OLDER_BANDWIDTH_SHARE
        self.bandwidth = (known.bandwidth or 0) * share
        self.in_node = NVLINK_BYTES_PER_SECOND if hardware.has_nvlink else PCIE_BYTES_PER_SECOND
        self.network = network_gbps(config, hardware) * 1e9 / 8  # of a machine
        self.config = config
        self.architecture = architecture
        self.hardware = hardware
        self.plan = plan
        self.shape = Shape.of(architecture)
        self.teacher = teacher_of(config)
        skips_negatives = not (config.negative_weight or config.kl_coef or config.entropy_coef or config.teacher)
        self.passes = config.passes * (POSITIVE_SHARE if skips_negatives else 1)  # over a batch's tokens
        self.old_forwards = (1 - 1 / config.minibatches) / config.passes  # for the old log-probs, in each pass
        self.host_per_sample = HOST_SECONDS_PER_SAMPLE + HOST_SECONDS_FOR_ROUTES * plan.replays_routes
        self.host_per_sample += HOST_SECONDS_FOR_TOP_K * bool(config.training_top_k)
        self.parameters, self.active = count_parameters(architecture)
        self.kv_seconds = plan.kv_bytes / self.bandwidth * (2 / FP8_CACHE_GAIN if plan.kv_dtype else 1)  # a token's
        self.weight_bytes = engine_weight_bytes(self.shape, plan, experts=0)
        self.expert_bytes = engine_weight_bytes(self.shape, plan, self.shape.experts) - self.weight_bytes
        moving = ITEM_BYTES[plan.dtype] * self.parameters / min(SYNC_BYTES_PER_SECOND, self.ring(plan.gpus))
        on_host = self.shape.layers * HOST_WAKE_SECONDS_PER_LAYER
        on_host += sum(self.shape.sparse) * self.shape.experts * HOST_FP8_EXPERT_SECONDS * bool(plan.engine_weights)
        self.sync = max(moving, on_host) + self.offloaded_bytes() / PCIE_BYTES_PER_SECOND

    def ring(self, ranks: int) -> float:
        """Bytes a second of a collective among this many neighbours."""
        return self.in_node if ranks <= self.hardware.gpus_per_node else min(self.in_node, self.network)

    def offloaded_bytes(self) -> float:
        """A trainer's weights on the host."""
        item = ITEM_BYTES[self.plan.dtype] if self.config.lora_rank else 4
        return item * self.parameters / self.plan.trainers if self.plan.offload else 0

    def decode_step(self, samples: float, kv_tokens: float) -> float:
        return max(self.decode_on_gpu(samples, kv_tokens), HOST_DECODE_SECONDS + samples * self.host_per_sample)

    def decode_on_gpu(self, samples: float, kv_tokens: float) -> float:
        """It reads the cache, in which linear attention's states count twice as they are written too. Then it does
        the larger of reading the weights and the arithmetic."""
        shape = self.shape
        tp = self.plan.engine_tp
        experts_met = 1 - (1 - shape.top_k / shape.experts) ** samples if shape.experts else 0
        weights = (self.weight_bytes + experts_met * self.expert_bytes) / self.bandwidth
        arithmetic = 2 * self.active * samples / (tp * self.flops * PREFILL_MFU)
        all_reduce = ALL_REDUCE_SECONDS + 2 * samples * shape.hidden * ITEM_BYTES[self.plan.dtype] / self.in_node
        overhead = DECODE_OVERHEAD_SECONDS + (2 * shape.layers * all_reduce if tp > 1 else 0)
        return kv_tokens * self.kv_seconds + max(weights, arithmetic) + overhead

    def prefill(self, tokens: NDArray) -> NDArray:
        return forward_flops(self.architecture, tokens, 0) / (self.plan.engine_tp * self.flops * PREFILL_MFU)

    def training(self, prompt_tokens: int, lengths: NDArray) -> float:
        """Of samples with responses of these lengths. The GPU, the weights' traffic and the host run side by side."""
        plan = self.plan
        shape = self.shape
        tokens = (lengths + prompt_tokens).sum() / plan.trainers * self.passes  # on a GPU
        micro_batches = tokens * plan.tp / plan.tokens_per_gpu
        gathers = self.config.minibatches * self.config.passes if plan.reduce_once else micro_batches
        sparse = sum(shape.sparse)
        host = (shape.layers - sparse) * HOST_SECONDS_PER_LAYER + sparse * HOST_SECONDS_PER_SPARSE_LAYER
        on_gpu = self.arithmetic(prompt_tokens, lengths) + tokens * self.tokens_traffic()
        on_gpu += micro_batches * self.merging()
        on_gpu += gathers * (self.experts_traffic() + self.offload_traffic())
        weights = gathers * self.dense_traffic()
        if self.teacher:  # it is gathered for every micro-batch, and a forward is about a third of a layer's work
            teachers_bytes = ITEM_BYTES[plan.dtype] * count_parameters(self.teacher)[0] * (1 - 1 / plan.trainers)
            weights += micro_batches * teachers_bytes / plan.tp / self.ring(plan.trainers)
            host += self.teacher.num_hidden_layers * HOST_SECONDS_PER_LAYER / 3
        return max(on_gpu, weights, micro_batches * host)

    def arithmetic(self, prompt_tokens: int, lengths: NDArray) -> float:
        plan = self.plan
        shape = self.shape
        fed = lengths + prompt_tokens
        forwards = 1 + plan.recompute_layers / shape.layers + bool(self.config.kl_coef)
        forwards += self.old_forwards
        flops = forwards * forward_flops(self.architecture, fed, lengths).sum()
        flops += backward_flops(self.architecture, fed, lengths, bool(self.config.lora_rank)).sum()
        moved = (forwards + 2) * fed.sum() * shape.layers * shape.hidden * PASS_BYTES
        if self.teacher:
            flops += forward_flops(self.teacher, fed, lengths).sum()
            moved += fed.sum() * self.teacher.num_hidden_layers * self.teacher.hidden_size * PASS_BYTES
        seconds = flops / (self.flops * (EXPERTS_MFU if shape.experts else TRAIN_MFU)) + moved / self.bandwidth
        return seconds * plan.cp**CP_EXPONENT * plan.tp**TP_EXPONENT / plan.trainers * self.passes

    def merging(self) -> float:
        """Seconds for each micro-batch under LoRA: every forward reads the adapted weights, and writes them merged."""
        plan = self.plan
        forwards = 1 + plan.recompute_layers / self.shape.layers + self.old_forwards
        moved = 2 * ITEM_BYTES[plan.dtype] * self.shape.body(0, plan.tp)
        return forwards * moved / self.bandwidth if self.config.lora_rank else 0

    def tokens_traffic(self) -> float:
        """Seconds for each of a GPU's tokens: to its experts and back, twice, and under TP over a slow link."""
        shape = self.shape
        plan = self.plan
        token_bytes = shape.hidden * ITEM_BYTES[plan.dtype]
        node = self.hardware.gpus_per_node
        link = self.in_node if plan.ep <= node else self.network / node
        all_to_all = 4 * sum(shape.sparse) * shape.top_k * token_bytes * (1 - 1 / plan.ep) / link
        under_tp = 8 * shape.layers * token_bytes * (plan.tp - 1) / self.in_node
        return all_to_all + (0 if self.hardware.has_nvlink else under_tp)

    def fsdp_bytes(self, parameters: float, holders: int) -> float:
        """Gathered for the forward and for the backward, and reduced in fp32."""
        return parameters * (2 * ITEM_BYTES[self.plan.dtype] + (0 if self.config.lora_rank else 4)) * (1 - 1 / holders)

    def dense_traffic(self) -> float:
        plan = self.plan
        parameters = self.shape.root + self.shape.body(0, plan.tp)
        return self.fsdp_bytes(parameters, plan.trainers // plan.tp) / self.ring(plan.trainers)

    def experts_traffic(self) -> float:
        """Routing makes the host wait, so little of it is hidden. A machine's EP ranks share its network."""
        plan = self.plan
        node = self.hardware.gpus_per_node
        parameters = sum(self.shape.sparse) * self.shape.experts / plan.ep * self.shape.expert
        link = self.in_node if plan.trainers <= node else self.network / min(node, plan.ep)
        return self.fsdp_bytes(parameters, plan.trainers // plan.ep) / link

    def offload_traffic(self) -> float:
        """Weights go up twice and gradients down once, and the host then adds those up."""
        shard = self.offloaded_bytes()
        gradients = 0 if self.config.lora_rank else shard
        on_host = 3 * gradients * min(self.plan.trainers, self.hardware.gpus_per_node) / HOST_MEMORY_BYTES_PER_SECOND
        return (2 * shard + gradients) / PCIE_BYTES_PER_SECOND + on_host


@dataclass(frozen=True)
class StepTime:
    seconds: float
    training: float  # of those, on the trainers; they generate or wait for the rest
    limit: str  # "generation", "trainers" or "long answers"
    trained_tokens: float


def step_time(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> StepTime:
    """Trainers lend only when they would wait, so lending never makes a step longer."""
    costs = Costs(config, architecture, hardware, plan)
    choices = (True, False) if config.lend and plan.rollout_gpus else (config.lend,)
    return min((_shortest_step(config, costs, plan, lends) for lends in choices), key=lambda step: step.seconds)


def _shortest_step(config: Config, costs: Costs, plan: Plan, lends: bool) -> StepTime:
    """The shortest step in which the engines generate a batch, and its longest answer is in time."""
    batch = config.prompts_per_step * (1 if config.is_sft else config.group_size)
    prompt, lengths = _usual_lengths(config)
    trained = lengths
    if config.drops_flat_groups:
        trained = _lengths(config.expected_trained_tokens, config.max_new_tokens, len(lengths))
        trained = trained.clip(max=_longest(config))
    trained_tokens = batch * trained.mean()
    training = costs.training(prompt, trained) * batch / len(trained)
    if not plan.engine or config.is_sft:
        return StepTime(training, training, "trainers", trained_tokens)

    tokens = batch * lengths.mean() / (1 - drawn_flat(config, config.expected_flat))
    context = mean_context(config)
    staleness = config.max_staleness
    prefill_again = costs.prefill(np.array(context)) if staleness else 0  # of a sample that a lender hands back
    rollout_engines = plan.rollout_gpus / plan.engine_tp
    lenders = plan.trainers / plan.engine_tp if lends else 0
    away = training + (costs.sync if plan.rollout_gpus else 0)  # from generating, on a trainer
    away += SLEEP_SECONDS + WAKE_SECONDS + costs.sync if lenders else 0
    away += costs.prefill(np.array(prompt)) * tokens / lengths.mean() / config.group_size / (plan.gpus / plan.engine_tp)

    def speed(samples: float, kv_tokens: int) -> float:
        """Tokens a second, of an engine that is offered this many samples."""
        samples = min(samples, room(plan, kv_tokens, context))
        return samples / costs.decode_step(samples, samples * plan.cached(context))

    def generated(step: float, running: float) -> float:
        """In a step, with this many samples under way. What lenders hand back must be computed again."""
        each = running / (rollout_engines + lenders)
        again = min(each, room(plan, plan.lender_kv_tokens, context)) * prefill_again
        lending = max(0, step - away - again) if lenders else 0
        alone = max(0, step - costs.sync - lending - (0 if staleness else training))
        on_rollout = lending * speed(each, plan.rollout_kv_tokens)
        on_rollout += alone * speed(running / max(rollout_engines, 1), plan.rollout_kv_tokens)
        return rollout_engines * on_rollout + lenders * lending * speed(each, plan.lender_kv_tokens)

    def most_running(step: float) -> float:
        """With more under way each is slower, and a batch's longest answer would be too stale."""
        decoding = step if rollout_engines and staleness else step - away
        dropped = drawn_flat(config, config.expected_flat)
        delay = REPLACEMENT_DELAY * dropped / (1 - dropped)  # a replacement may be dropped in its turn
        steps_allowed = (staleness + (step - away) / decoding) / (1 + delay / (1 + staleness))
        return steps_allowed * tokens / lengths.max()

    throughput = _least(lambda step: generated(step, inf) >= tokens, away, 1e9)
    seconds = _least(lambda step: generated(step, most_running(step)) >= tokens, throughput, 1e9)
    limit = "long answers" if seconds > 1.05 * throughput else "trainers" if seconds < 1.02 * away else "generation"
    return StepTime(seconds, training, limit, trained_tokens)


def _usual_lengths(config: Config) -> tuple[int, NDArray]:
    """Of a prompt, and of a batch's answers."""
    samples = min(config.prompts_per_step * config.group_size, 4096)
    lengths = _lengths(config.expected_tokens, config.max_new_tokens, samples)
    return min(PROMPT_TOKENS, config.max_prompt_tokens), lengths.clip(max=_longest(config))


def _longest(config: Config) -> float:
    return config.thinking_budget + ANSWER_TOKENS if config.thinking_budget else inf


def mean_context(config: Config) -> float:
    """Of the samples under way. Long answers are so for longer."""
    prompt, lengths = _usual_lengths(config)
    return prompt + (lengths**2).sum() / (2 * lengths.sum())


def room(plan: Plan, kv_tokens: int, context: float) -> float:
    """How many such samples an engine decodes together."""
    return max(1, min(plan.engine_max_samples, KV_FILL * kv_tokens / plan.cached(context)))


def network_gbps(config: Config, hardware: Hardware) -> float:
    return config.network_gbps or NETWORK_GBPS_PER_GPU * hardware.gpus_per_node


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    while high > 1.002 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


@cache
def _lengths(mean: float, limit: int, samples: int) -> NDArray:
    """A batch's lengths, evenly spread over a log-normal. A limit far above the mean suggests a long tail."""
    sigma = min(1.1, 0.5 + 0.2 * np.log(limit / mean))
    spread = np.exp([sigma * NormalDist().inv_cdf((index + 0.5) / samples) for index in range(samples)])
    scale = _least(lambda scale: np.minimum(scale * spread, limit).mean() >= mean, 1e-3, 1e3 * limit)
    return np.minimum(scale * spread, limit)


def _skipped_share(config: Config) -> float:
    """Only a later epoch can pass over a prompt."""
    return SKIPPED_SHARE if config.skip_flat and (config.epochs or 1) > 1 else 0


def drawn_flat(config: Config, flat: float) -> float:
    """Of the groups that are drawn, the share that is dropped."""
    skipped = _skipped_share(config) * flat
    return (flat - skipped) / (1 - skipped) if config.drops_flat_groups else 0


def with_measurements(config: Config, lines: list[dict[str, Any]]) -> Config:
    """Fill in the expected lengths and flat share from a run's last metrics."""

    def mean(name: str) -> float | None:
        values = [line[name] for line in lines[-10:] if line.get(name) is not None]
        return sum(values) / len(values) if values else None

    if config.expect_tokens is None and (length := mean("sampled_response_length")):
        trained = config.expect_trained_tokens or round(mean("response_length") or length)
        config = replace(config, expect_tokens=round(length), expect_trained_tokens=trained)
    if config.expect_flat is None and (flat := mean("flat_group_share")) is not None:
        flat /= 1 - _skipped_share(config) * (1 - flat)  # with those that were skipped
        config = replace(config, expect_flat=round(min(flat, 0.99), 2))
    return config
