"""The time model: about how long a step takes under a plan. No GPU has checked it.

bench/simulate.py runs the real scheduler on the same costs, so it checks only how they are put together here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.families import Shape, backward_flops, count_parameters, forward_flops
from nanogrpo.layout import Plan, drafts_at
from nanogrpo.planning.hardware import Hardware, named_hardware
from nanogrpo.planning.memory import ITEM_BYTES, engine_weight_bytes
from nanogrpo.scheduler import KV_FILL

# Assumptions.
TRAIN_MFU = 0.45  # with FSDP's traffic for all but experts
CP_COST = 1.05
TP_COST = 1.1
PREFILL_MFU = 0.5  # of a decode step's arithmetic too
BANDWIDTH_SHARE = 0.75
DECODE_OVERHEAD_SECONDS = 0.002
ALL_REDUCE_SECONDS = 15e-6  # two in each layer of an engine with TP
SLEEP_SECONDS = 1.0
WAKE_SECONDS = 2.0
SYNC_BYTES_PER_SECOND = 20e9
IN_NODE_BYTES_PER_SECOND = 200e9
BETWEEN_NODES_BYTES_PER_SECOND = 25e9  # for each GPU
PROMPT_TOKENS = 200
USUAL_FLAT_SHARE = 0.4
REPLACEMENT_DELAY = 3  # a group that replaces a dropped one starts late; fitted to the simulator
# Measured on a CPU: bench/engine.py, and n-gram lookup in long answers to AIME problems.
HOST_SECONDS_PER_SAMPLE = 31e-6  # in a decode step, while the GPU works
TOKENS_PER_STEP_BY_DRAFTS = {0: 1.0, 1: 1.46, 3: 1.82}


class Costs:
    """What a decode step, a prefill and a training step take. A GPU that the table lacks is taken for an A100."""

    def __init__(self, config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> None:
        known = hardware if hardware.flops else named_hardware("A100-80G", hardware.gpus)
        self.flops = known.flops or 0
        self.bandwidth = (known.bandwidth or 0) * BANDWIDTH_SHARE
        self.config = config
        self.architecture = architecture
        self.hardware = hardware
        self.plan = plan
        self.shape = Shape.of(architecture)
        parameters, self.active = count_parameters(architecture)
        self.kv_bytes = plan.kv_bytes
        self.weight_bytes = engine_weight_bytes(self.shape, plan, experts=0)
        self.expert_bytes = engine_weight_bytes(self.shape, plan, self.shape.experts) - self.weight_bytes
        self.sync = ITEM_BYTES[plan.dtype] * parameters / SYNC_BYTES_PER_SECOND

    def tokens_per_step(self, samples: float) -> float:
        """For each sample."""
        drafts = drafts_at(self.plan.draft_tokens, samples)
        measured = TOKENS_PER_STEP_BY_DRAFTS
        return float(np.interp(drafts, list(measured), list(measured.values()))) if drafts else 1.0

    def decode_step(self, samples: float, kv_tokens: float) -> float:
        """It reads the cache, and then does the larger of reading the weights and the arithmetic."""
        shape = self.shape
        tp = self.plan.engine_tp
        rows = samples * (1 + drafts_at(self.plan.draft_tokens, samples))
        experts_met = 1 - (1 - shape.top_k / shape.experts) ** rows if shape.experts else 0
        weights = (self.weight_bytes + experts_met * self.expert_bytes) / self.bandwidth
        arithmetic = 2 * self.active * rows / (tp * self.flops * PREFILL_MFU)
        overhead = DECODE_OVERHEAD_SECONDS + (2 * shape.layers * ALL_REDUCE_SECONDS if tp > 1 else 0)
        on_gpu = kv_tokens * self.kv_bytes / self.bandwidth + max(weights, arithmetic) + overhead
        return max(on_gpu, samples * HOST_SECONDS_PER_SAMPLE)

    def prefill(self, tokens: NDArray) -> NDArray:
        return forward_flops(self.architecture, tokens, 0) / (self.plan.engine_tp * self.flops * PREFILL_MFU)

    def training(self, prompt_tokens: int, lengths: NDArray) -> float:
        """Of samples with responses of these lengths."""
        plan = self.plan
        passes = 1 + plan.recompute_layers / self.shape.layers + bool(self.config.kl_coef)
        passes += 1 - 1 / self.config.minibatches  # for the old log-probs
        flops = passes * forward_flops(self.architecture, lengths + prompt_tokens, lengths).sum()
        flops += backward_flops(self.architecture, lengths + prompt_tokens, lengths, bool(self.config.lora_rank)).sum()
        slowdown = (CP_COST if plan.cp > 1 else 1) * (TP_COST if plan.tp > 1 else 1)
        tokens_on_a_gpu = (lengths + prompt_tokens).sum() / plan.trainers
        return slowdown * flops / (plan.trainers * self.flops * TRAIN_MFU) + tokens_on_a_gpu * self.experts_traffic()

    def experts_traffic(self) -> float:
        """Seconds for each token: either tokens travel to their experts, or the experts' weights to each row."""
        shape = self.shape
        plan = self.plan
        node = self.hardware.gpus_per_node
        item = ITEM_BYTES[plan.dtype]
        layers = sum(shape.sparse)
        token_bytes = 4 * layers * shape.top_k * shape.hidden * item * (1 - 1 / plan.ep)  # there and back, twice
        all_to_all = token_bytes / (IN_NODE_BYTES_PER_SECOND if plan.ep <= node else BETWEEN_NODES_BYTES_PER_SECOND)
        holders = plan.trainers // plan.ep
        # Gathered for the forward and for the backward, and reduced in fp32. A node's holders share its links.
        moved = 2 * item + (0 if self.config.lora_rank else 4)
        weight_bytes = layers * shape.experts / plan.ep * shape.expert * moved * (1 - 1 / holders)
        between_nodes = BETWEEN_NODES_BYTES_PER_SECOND * max(1, node / plan.ep)
        gathering = weight_bytes / (IN_NODE_BYTES_PER_SECOND if plan.trainers <= node else between_nodes)
        return all_to_all + (0 if plan.reduce_once else gathering * plan.tp / plan.tokens_per_gpu)


@dataclass(frozen=True)
class StepTime:
    seconds: float
    training: float  # of those, on the trainers; they generate or wait for the rest
    limit: str  # "generation", "trainers" or "long answers"
    trained_tokens: float


def step_time(config: Config, architecture: PreTrainedConfig, hardware: Hardware, plan: Plan) -> StepTime:
    """The shortest step in which the engines generate a batch, and its longest answer is in time."""
    costs = Costs(config, architecture, hardware, plan)
    batch = config.prompts_per_step * config.group_size
    prompt = min(PROMPT_TOKENS, config.max_prompt_tokens)
    lengths = _lengths(expected_tokens(config), config.max_new_tokens, samples=min(batch, 4096))
    trained_tokens = batch * lengths.mean()
    training = costs.training(prompt, lengths) * batch / len(lengths)
    if not plan.engine:
        return StepTime(training, training, "trainers", trained_tokens)

    tokens = trained_tokens * sampled_for_each_trained(config)
    context = prompt + (lengths**2).sum() / (2 * lengths.sum())  # long answers are running for longer
    staleness = config.max_staleness
    rollout_engines = plan.rollout_gpus / plan.engine_tp
    lenders = plan.trainers / plan.engine_tp if config.lend else 0
    away = training + (costs.sync if plan.rollout_gpus else 0)  # from generating, on a trainer
    away += SLEEP_SECONDS + WAKE_SECONDS + costs.sync if lenders else 0
    away += costs.prefill(np.array(prompt)) * tokens / lengths.mean() / config.group_size / (plan.gpus / plan.engine_tp)

    def speed(samples: float, kv_tokens: int) -> float:
        """Tokens a second, of an engine that is offered this many samples."""
        samples = min(samples, room(kv_tokens))
        return samples * costs.tokens_per_step(samples) / costs.decode_step(samples, samples * plan.cached(context))

    def room(kv_tokens: int) -> float:
        return max(1, min(plan.engine_max_samples, KV_FILL * kv_tokens / plan.cached(context)))

    def generated(step: float, running: float) -> float:
        """In a step, with this many samples under way. What lenders hand back must be computed again."""
        each = running / (rollout_engines + lenders)
        again = min(each, room(plan.lender_kv_tokens)) * costs.prefill(np.array(context)) if staleness else 0
        lending = max(0, step - away - again) if lenders else 0
        alone = max(0, step - costs.sync - lending - (0 if staleness else training))
        on_rollout = lending * speed(each, plan.rollout_kv_tokens)
        on_rollout += alone * speed(running / max(rollout_engines, 1), plan.rollout_kv_tokens)
        return rollout_engines * on_rollout + lenders * lending * speed(each, plan.lender_kv_tokens)

    def most_running(step: float) -> float:
        """With more under way each is slower, and a batch's longest answer would be too stale."""
        decoding = step if rollout_engines and staleness else step - away
        dropped = 0 if config.keep_flat_groups else expected_flat(config)
        steps_allowed = (staleness + (step - away) / decoding) / (1 + REPLACEMENT_DELAY * dropped / (1 + staleness))
        return steps_allowed * tokens / lengths.max()

    throughput = _least(lambda step: generated(step, inf) >= tokens, away, 1e9)
    seconds = _least(lambda step: generated(step, most_running(step)) >= tokens, throughput, 1e9)
    limit = "long answers" if seconds > 1.05 * throughput else "trainers" if seconds < 1.02 * away else "generation"
    return StepTime(seconds, training, limit, trained_tokens)


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    while high > 1.002 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def expected_tokens(config: Config) -> float:
    return min(config.expect_tokens or config.max_new_tokens / 4, config.max_new_tokens)


def expected_flat(config: Config) -> float:
    return USUAL_FLAT_SHARE if config.expect_flat is None else config.expect_flat


@cache
def _lengths(mean: float, limit: int, samples: int) -> NDArray:
    """A batch's lengths, evenly spread over a log-normal. A limit far above the mean suggests a long tail."""
    sigma = min(1.1, 0.5 + 0.2 * np.log(limit / mean))
    spread = np.exp([sigma * NormalDist().inv_cdf((index + 0.5) / samples) for index in range(samples)])
    scale = _least(lambda scale: np.minimum(scale * spread, limit).mean() >= mean, 1e-3, 1e3 * limit)
    return np.minimum(scale * spread, limit)


def sampled_for_each_trained(config: Config) -> float:
    if config.keep_flat_groups:
        return 1
    first = config.pilot_samples or config.group_size
    flat = flat_share(first, known_size=config.group_size, known_share=expected_flat(config))
    return 1 + first / config.group_size * flat / (1 - flat)


def flat_share(size: int, known_size: int, known_share: float) -> float:
    """Of groups of `size`, from that of another size."""
    return _flat_share(size, pass_rate_shape(known_size, known_share))


@cache
def pass_rate_shape(size: int, flat: float) -> float:
    """Prompts' pass rates are taken to follow Beta(a, a). This is the a that leaves that share of groups flat."""
    return _least(lambda shape: _flat_share(size, shape) <= flat, 1e-4, 1e4)


def _flat_share(size: int, shape: float) -> float:
    return min(0.999, 2 * prod((shape + index) / (2 * shape + index) for index in range(size)))


def with_measurements(config: Config, lines: list[dict[str, Any]], drawn_first: int) -> Config:
    """Fill in --expect-tokens and --expect-flat from a run's last metrics. Its groups began with `drawn_first`."""

    def mean(name: str) -> float | None:
        values = [line[name] for line in lines[-10:] if line.get(name) is not None]
        return sum(values) / len(values) if values else None

    if config.expect_tokens is None and (length := mean("response_length")):
        config = replace(config, expect_tokens=max(1, round(length)))
    if config.expect_flat is None and (flat := mean("flat_group_share")) is not None:
        config = replace(config, expect_flat=round(min(flat_share(config.group_size, drawn_first, flat), 0.99), 2))
    return config
