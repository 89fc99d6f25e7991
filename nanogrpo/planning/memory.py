"""The memory model: bytes on one GPU, by part, in each phase, when every answer has its full length.

testbed/trace.py compares the training figures with traces of the real trainer.
docs/maintainers.md lists what they omit.
"""

from math import ceil

from transformers import PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.families import Shape, linear_layers
from nanogrpo.layout import FUSED_HEAD_CHUNK_TOKENS, HEAD_CHUNK_TOKENS, PREFILL_TOKENS, SYNC_BUCKET_BYTES, Plan
from nanogrpo.planning.hardware import GIB, Hardware
from nanogrpo.policy.teacher import teacher_of

Parts = dict[str, float]
Moment = tuple[float, float, float]  # gathered weights, activations and workspace
ITEM_BYTES = {"bfloat16": 2, "float32": 4}
HEADROOM_SHARE = 0.1  # of a GPU stays unplanned, for fragmentation and kernel workspaces
EXPERT_IMBALANCE = 2.0  # an EP rank may be sent this many times its even share of the tokens


def total(parts: Parts) -> float:
    return sum(parts.values())


def kv_bytes_per_token(architecture: PreTrainedConfig, dtype: str, engine_tp: int) -> int:
    """On each GPU of an engine. With more GPUs than KV heads, vLLM repeats the heads."""
    item = 1 if dtype.startswith("fp8") else ITEM_BYTES[dtype]
    heads = max(1, architecture.num_key_value_heads // engine_tp)
    return 2 * linear_layers(architecture).count(False) * heads * architecture.head_dim * item


def engine_weight_bytes(shape: Shape, plan: Plan, experts: int) -> float:
    """On each GPU of an engine, with this many experts a layer. The embedding and the head are never quantized."""
    tp = plan.engine_tp
    repeated_heads = shape.layers * 2 * max(0, tp - shape.kv_heads) * shape.head_dim * shape.hidden / tp
    layers = shape.body(experts / tp, tp) + repeated_heads
    return ITEM_BYTES[plan.dtype] * shape.root / tp + (1 if plan.engine_weights else ITEM_BYTES[plan.dtype]) * layers


class Memory:
    """One job's memory under any plan."""

    def __init__(self, config: Config, architecture: PreTrainedConfig, hardware: Hardware) -> None:
        self.config = config
        self.architecture = architecture
        self.hardware = hardware
        self.shape = Shape.of(architecture)
        self.teacher = Shape.of(teacher) if (teacher := teacher_of(config)) else None
        # Outside torch's allocator: CUDA's context and NCCL's buffers, or on a CPU the interpreter and its libraries.
        runtime = (1 if hardware.gpus == 1 else 2) * GIB if hardware.is_gpu else GIB / 2
        self.headroom = HEADROOM_SHARE * hardware.memory_bytes + runtime
        self.budget = hardware.memory_bytes - self.headroom

    def phases(self, plan: Plan) -> dict[str, Parts]:
        phases = {}
        if plan.trainers:
            phases["training"] = self.training(plan)
        if plan.trainers and plan.engine and self.config.lend:
            phases["lending"] = self.lending(plan)
        if plan.rollout_gpus:
            phases["rollout"] = self.rollout(plan)
        return phases

    def training(self, plan: Plan) -> Parts:
        parts = self.trainer(plan, min(plan.ep, EXPERT_IMBALANCE))
        if self.hardware.is_gpu and plan.trainers > 1:  # freed, the largest all-gather stays cached for its own stream
            largest = max(self.shape.root, self.teacher.root if self.teacher else 0)
            parts["all-gather buffer"] = ITEM_BYTES[plan.dtype] * largest
        if plan.engine == "vllm":
            engine = self.engine(plan, plan.lender_kv_tokens)
            # Asleep on a GPU, vLLM keeps only its CUDA graphs. On a CPU it frees nothing.
            retained = ["CUDA graphs"] if self.hardware.is_gpu else ["engine weights", "KV cache"]
            parts |= {name: engine[name] for name in retained}
        return parts | self.staging(plan)

    def lending(self, plan: Plan) -> Parts:
        return self.state(plan) | self.engine(plan, plan.lender_kv_tokens) | self.staging(plan)

    def rollout(self, plan: Plan) -> Parts:
        return self.engine(plan, plan.rollout_kv_tokens)

    def host(self, plan: Plan) -> Parts:
        """What the fullest node's trainers keep beside their GPUs."""
        if not (plan.trainers and self.hardware.is_gpu):
            return {}
        trainers = min(plan.trainers, self.hardware.gpus_per_node)
        offloaded = 16 * self.trained(plan) + total(self.frozen(plan))
        return {
            "offloaded state": offloaded * trainers if plan.offload else 0,
            "checkpoint copy": 12 * self.trained(plan) * trainers if self.config.save_every else 0,
            "samples under way": self.samples_under_way(plan) if plan.engine else 0,
        }

    def samples_under_way(self, plan: Plan) -> float:
        """In the coordinator, at their expected length: tokens, log-probs, kept tokens and routes."""
        config = self.config
        samples = config.prompts_per_step * config.group_size * (config.max_staleness + 1)
        route_bytes = 1 if self.shape.experts <= 256 else 2
        routes = self.shape.layers * self.shape.top_k * route_bytes if plan.replays_routes else 0
        return samples * config.expected_tokens * (4 + 4 + 4 * config.training_top_k + routes)

    def staging(self, plan: Plan) -> Parts:
        """Without a GPU, the host's copy of a checkpoint comes out of the same memory as all else."""
        is_staged = self.config.save_every and not self.hardware.is_gpu
        return {"checkpoint copy": 12 * self.trained(plan)} if is_staged else {}

    def shard(self, plan: Plan, shape: Shape) -> float:
        """The parameters that one trainer owns. FSDP cuts between experts, so their share rounds up."""
        experts = sum(shape.sparse) * ceil(shape.experts / plan.trainers) * shape.expert
        return (shape.root + shape.body(0, plan.tp) * plan.tp) / plan.trainers + experts

    def trained(self, plan: Plan) -> float:
        """Those of them that learn, or under LoRA its share of the adapters."""
        rank = self.config.lora_rank
        return self.shape.all_adapters(rank) * plan.tp / plan.trainers if rank else self.shard(plan, self.shape)

    def frozen(self, plan: Plan) -> Parts:
        """Under LoRA the base is the reference too."""
        item = ITEM_BYTES[plan.dtype]
        size = item * self.shard(plan, self.shape)
        own = {"base weights": size} if self.config.lora_rank else {"reference model": size * bool(self.config.kl_coef)}
        return own | ({"teacher": item * self.shard(plan, self.teacher)} if self.teacher else {})

    def state(self, plan: Plan) -> Parts:
        """What a trainer holds between steps."""
        parts = {"master weights": 4 * self.trained(plan), "Adam state": 8 * self.trained(plan), **self.frozen(plan)}
        return dict.fromkeys(parts, 0) if plan.offload and self.hardware.is_gpu else parts

    def longest_part(self, plan: Plan) -> int:
        """A CP rank's tokens of a full-length sample, which is padded to 2 * cp equal chunks."""
        return 2 * ceil((self.config.max_prompt_tokens + self.config.max_new_tokens) / (2 * plan.cp))

    def trainer(self, plan: Plan, imbalance: float = 1.0) -> Parts:
        """The trainer alone, at the fullest of a few moments in a micro-batch."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        tokens = max(plan.tokens_per_gpu, self.longest_part(plan))
        state = self.state(plan)
        head = shape.vocab * shape.hidden
        layer = shape.largest_layer(plan.tp)
        experts = shape.experts // plan.ep * shape.expert
        adapters = shape.adapters(self.config.lora_rank or 0, any(shape.linear))
        all_adapters = shape.all_adapters(self.config.lora_rank or 0)
        layer += adapters
        if plan.reduce_once:  # whole weights, and whole fp32 gradients in place of shards
            whole = shape.root + shape.body(shape.experts // plan.ep, plan.tp) + all_adapters
            gradients = 4 * (all_adapters or whole)
            gathered = item * whole
            at_work = 0
        else:  # FSDP keeps the embedding and head, and fetches a layer ahead of the one at work
            gradients = state["master weights"]
            gathered = item * (shape.root + max(layer, experts))
            at_work = item * max(layer, experts)

        retained = {kind: sum(self.activation_bytes(plan, *kind, imbalance)) for kind in set(shape.kinds)}
        hidden = item * shape.hidden / plan.tp
        held = [
            self.checkpointed_bytes(plan, *kind, imbalance) if index < plan.recompute_layers else retained[kind]
            for index, kind in enumerate(shape.kinds)
        ]
        saved = sum(held)
        last_layer = held[-1]
        working = max(retained[kind] + self.flowing_per_token(plan, *kind, imbalance) for kind in retained) - last_layer
        in_head = self.head_workspace(plan, tokens)
        # No flash kernel takes fp32 on a GPU, and the plain one holds three matrices of scores.
        is_quadratic = (self.hardware.is_gpu and plan.dtype == "float32") or "attention" in plan.plain_kernels
        scores = 12 * shape.heads / plan.tp * self.longest_part(plan) ** 2 if is_quadratic else 0

        def reduction(parameters: float, ranks: int, last: float = 0) -> float:
            """Gradients are copied into an fp32 buffer, and reduced into another. FSDP frees the last of them late."""
            late = item * last if ranks > 1 else 0
            return max(parameters * (item + 4), parameters * (4 + 4 / ranks) + late)

        reducing = max(reduction(layer, plan.trainers // plan.tp), reduction(experts, plan.trainers // plan.ep))
        head_gradient = item * head
        layer_gradient = 4 * layer
        at_the_end = reduction(shape.root, plan.trainers, last=head)
        if adapters:  # no other weight has a gradient, and one matrix at a time is merged, in fp32
            head_gradient = at_the_end = 0
            reducing = reduction(adapters, plan.trainers // plan.tp)
            widest = shape.heads * shape.head_dim if shape.experts else shape.mlp_width
            layer_gradient = 4 * adapters + (item + 4) * shape.hidden * widest // plan.tp
        moments: list[Moment] = [  # in the head, in the last layer, after it, at the end
            (gathered, tokens * (saved + 3 * hidden), in_head),
            (gathered + at_work, tokens * (saved + working) + scores, head_gradient + layer_gradient),
            (gathered, tokens * (saved - last_layer + hidden), head_gradient + reducing),
            (0, 0, at_the_end),
        ]
        if self.teacher:
            moments += self.teachers_forward(plan, self.teacher, tokens, gathered if plan.reduce_once else 0)
        fullest = dict(zip(("gathered weights", "activations", "workspace"), max(moments, key=sum)))
        return state | {"gradients": gradients} | fullest

    def teachers_forward(self, plan: Plan, shape: Shape, tokens: int, gathered: float) -> list[Moment]:
        """It saves nothing. Its moments: FSDP gathers its embedding and head through a buffer; a layer; the head."""
        item = ITEM_BYTES[plan.dtype]
        layer = shape.largest_layer(plan.tp) + shape.experts // plan.ep * shape.expert
        mlp = max(3 * shape.mlp_width, shape.top_k * (2 * shape.hidden + 3 * shape.expert_width))
        at_work = item * tokens * (4 * shape.hidden + mlp) / plan.tp
        logits = 4 * min(FUSED_HEAD_CHUNK_TOKENS, tokens) * shape.vocab
        gathered += item * (shape.root + 2 * layer)
        return [(gathered + item * shape.root, 0, 0), (gathered + item * layer, at_work, 0), (gathered, 0, logits)]

    def head_workspace(self, plan: Plan, tokens: int) -> float:
        """Bytes in the head's backward: its weight's gradient, a chunk of logits, and its input's gradient in fp32."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        weight = 0 if self.config.lora_rank else shape.vocab * shape.hidden
        if self.hardware.is_gpu:
            logits = (4 + item) * min(FUSED_HEAD_CHUNK_TOKENS, tokens) * shape.vocab
            if plan.dtype == "bfloat16":  # Liger's head has no logits, but sums that gradient in fp32
                logits = max(logits, 4 * weight)
        else:
            logits = 2 * 4 * min(HEAD_CHUNK_TOKENS, tokens) * shape.vocab
        return item * weight + logits + 4 * tokens * shape.hidden / plan.tp

    def checkpointed_bytes(self, plan: Plan, sparse: bool, linear: bool, imbalance: float) -> float:
        """Bytes for each token that a recomputed layer holds until its backward."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        size: float = item * shape.hidden
        if plan.keep_attention and not linear:
            size += shape.heads * (item * shape.head_dim + 4)
        if sparse:  # each copy's expert and its places in the two permutations, all int64
            indices = 3 + 2 * imbalance if plan.ep > 1 else 3
            size += shape.top_k * 8 * indices
        if sparse and plan.keep_dispatch:
            size += shape.top_k * imbalance * item * shape.hidden
        return size / plan.tp

    def activation_bytes(self, plan: Plan, sparse: bool, linear: bool, imbalance: float) -> tuple[float, float]:
        """Bytes that a layer's attention and its MLP save for their backward."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        q = shape.heads * shape.head_dim / plan.tp
        kv = shape.kv_heads * shape.head_dim / plan.tp
        # Liger's kernels save only their inputs. A plain norm saves two fp32 copies, and a plain SwiGLU its SiLU too.
        has_liger = self.hardware.is_gpu and not shape.quirks.own_norm_and_mlp
        norm = item if has_liger and {"rms_norm", "offset_norm"}.isdisjoint(plan.plain_kernels) else 8
        widths = 3 if has_liger and {"swiglu", "gate_up"}.isdisjoint(plan.plain_kernels) else 4
        # Norms see a TP rank's own tokens, and projections see all of the row's.
        norms = shape.quirks.norms / 2 * shape.hidden / plan.tp  # around attention, and as many around the MLP
        normed = norms + (q + kv if shape.qk_norm else 0)
        attention = norm * normed + item * (shape.hidden + 2 * q + 2 * kv)
        if shape.quirks.gated_attention:  # the gate's sigmoid, and its product with the output
            attention += item * 2 * q
        if linear:  # qkv before and after the convolution, a matrix for each chunk of 64, and the gated norm
            qkv, v = shape.linear_widths
            attention = norm * norms + item * (shape.hidden + 2 * qkv + 64 * shape.linear_heads[1] + 4 * v)
            if not self.hardware.is_gpu or "delta_rule" in plan.plain_kernels:
                attention += 4 * 20 * v  # transformers' own code, all in fp32
        if sparse:  # each copy of a token, on its expert's rank: the input, the MLP, and that times the router's weight
            copy = imbalance * (shape.hidden + (widths + 1) * shape.expert_width)
            shared = widths * shape.shared_width + shape.hidden * bool(shape.shared_width)
            mlp = (shape.hidden + shape.top_k * copy + shared) / plan.tp
        else:
            mlp = shape.hidden + widths * shape.mlp_width / plan.tp
        return attention, norm * norms + item * mlp

    def flowing_per_token(self, plan: Plan, sparse: bool, linear: bool, imbalance: float) -> float:
        """Bytes that are under way inside the layer at work, beyond what it saves."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        if sparse and plan.recompute_layers < shape.layers:  # the copies come out of the experts, and are unsorted
            mlp = 2 * imbalance * shape.top_k * shape.hidden / plan.tp
        elif sparse:  # their gradient is there: beside the experts' MLP, or before it while they are sent again
            in_experts = imbalance * (shape.hidden + shape.expert_width)
            in_dispatch = (2 * imbalance + 1) * shape.hidden - 4 * imbalance * shape.expert_width
            mlp = shape.top_k * max(in_experts, in_dispatch) / plan.tp
        else:  # under TP, a rank's partial sums are whole before they are scattered
            partial_sums = shape.hidden if plan.tp > 1 else 0
            mlp = max(shape.mlp_width / plan.tp + partial_sums, 2 * partial_sums)
        # By attention's turn the MLP has freed its share. A ring sums in fp32, and holds the blocks in transit.
        heads: float = 2 * shape.heads + 2 * shape.kv_heads if plan.cp == 1 else 6 * shape.heads + 14 * shape.kv_heads
        if any(shape.windows):  # every rank's keys are gathered and copied, and their gradient is summed in fp32
            heads = max(heads, 3 * shape.heads + (4 + (2 + 8 / item) * plan.cp) * shape.kv_heads)
        width = heads * shape.head_dim / plan.tp
        if linear:  # the state at each chunk of 64 and its gradient, and those of fla's factors
            width = (2 * shape.linear_heads[2] / 64 + 10) * shape.linear_widths[1]
        attention = item * width - self.activation_bytes(plan, sparse, linear, imbalance)[1]
        return item * shape.hidden / plan.tp + max(item * mlp, attention)

    def engine(self, plan: Plan, kv_tokens: int) -> Parts:
        """An engine at work, while new weights arrive."""
        shape = self.shape
        item = ITEM_BYTES[plan.dtype]
        tp = plan.engine_tp
        mlp = max(3 * shape.mlp_width / tp, shape.top_k * (shape.hidden + 3 * shape.expert_width / tp))
        prefill = item * PREFILL_TOKENS * (4 * shape.hidden + mlp)
        rows = plan.engine_max_samples
        sampling = 5 * 4 * rows * shape.vocab  # all fp32: the head's logits, a copy, log-probs, probabilities and noise
        largest = item * max(shape.vocab, 2 * shape.experts * shape.expert_width) * shape.hidden
        return {
            "engine weights": engine_weight_bytes(shape, plan, shape.experts),
            "KV cache": kv_tokens * self.kv_bytes_per_token(plan),
            "engine workspace": prefill + sampling,
            "CUDA graphs": GIB if self.hardware.is_gpu and plan.engine == "vllm" else 0,
            "weight sync": SYNC_BUCKET_BYTES + 2 * largest,
        }

    def kv_bytes_per_token(self, plan: Plan) -> int:
        if plan.engine == "transformers":  # while its cache grows, the old one is still there
            return 2 * kv_bytes_per_token(self.architecture, plan.dtype, 1)
        return plan.kv_bytes
