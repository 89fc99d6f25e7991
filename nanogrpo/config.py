"""Every flag, with its meaning and default. This file imports nothing heavy, so that --help is quick."""

import argparse
import os
import re
import sys
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_origin

import tyro
from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError

from nanogrpo.errors import UserError
from nanogrpo.recipes import RECIPES, TASK_EVALUATIONS, TASK_EXPECTATIONS


def _json_object(text: str) -> str:
    TypeAdapter(dict).validate_json(text)
    return text


Whole = Annotated[int, Field(ge=0, le=10**15)]
Count = Annotated[int, Field(gt=0, le=10**15)]
Length = Annotated[int, Field(gt=0, le=2**24)]  # in tokens
Parallel = Annotated[int, Field(gt=0, le=2**14)]  # samples or calls
Processes = Annotated[int, Field(gt=0, le=1024)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
Utf8 = Annotated[str, Field(max_length=2**24)]  # with any limit, pydantic also refuses half of a character
JsonObject = Annotated[str, AfterValidator(_json_object)]


@dataclass(frozen=True)
class Task:
    """What to learn."""

    recipe: str | None = None
    """A named configuration to start from; other flags override it."""
    model: str = "Qwen/Qwen3-0.6B"
    """A hub name, a folder or a checkpoint: Llama, Qwen to 3.5, Mistral, Granite, SmolLM3, OLMo 3 or Gemma 3."""
    data: tuple[str, ...] = ("countdown",)
    """Files, folders, hub data sets or built-in tasks: SOURCE[,weight=W][,reward=R]."""
    eval_data: tuple[str, ...] = ()
    """Sets to evaluate on: SOURCE[,name=N]. A built-in task brings its own."""
    reward: tuple[str, ...] = ()
    """Built-in names, file.py:function or module:function, each with an optional ,weight=W; or none."""
    prompt_key: str | None = None
    """The column of prompts, if it is not recognized; context+question joins two."""
    answer_key: str | None = None
    """The column of answers, if it is not recognized."""
    system_prompt: str | None = None
    """A system turn for every prompt, in place of the row's own."""
    chat_template_kwargs: JsonObject = "{}"
    """JSON for the chat template, such as '{"enable_thinking": false}'."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
    prefill: Utf8 = ""
    """Text with which every answer begins; it belongs to the prompt."""
    reward_workers: Processes = 4
    """Processes that score answers."""
    reward_timeout: Seconds = 30.0
    """Seconds that scoring one answer may take before its worker is replaced."""
    reward_concurrency: Parallel = 16
    """Calls of an async reward that each worker has under way."""
    trust_remote_code: bool = False
    """Allow code from the model's repository to run."""


@dataclass(frozen=True)
class Sampling:
    """How answers are sampled and chosen."""

    prompts_per_step: Annotated[int, Field(gt=0, le=2**24)] = 32
    """Groups in a batch."""
    group_size: Parallel = 8
    """Samples for each prompt."""
    max_prompt_tokens: Length = 1024
    """Longer prompts are dropped and counted."""
    max_new_tokens: Length = 4096
    """Answers are truncated at this length."""
    thinking_budget: Count | None = None
    """After this many tokens of thinking, it is closed for the model, which then answers."""
    stop: tuple[Annotated[Utf8, Field(min_length=1)], ...] = ()
    """Strings that end an answer, and stay in it."""
    temperature: NonNegative = 1.0
    """Used by the sampler and by the trainer's log-probs."""
    top_p: PositiveShare = 1.0
    """Nucleus sampling; below 1, training also takes a --top-k of 128 unless one is given."""
    top_k: Annotated[int, Field(ge=0, le=2**24)] = 0
    """Sample among the k likeliest tokens; 0 keeps all."""
    max_staleness: Whole = 4
    """How many weight versions old a trained token may be; 0 is on-policy."""
    keep_flat_groups: bool = False
    """Keep groups whose rewards are all equal, instead of replacing them."""
    skip_flat: bool = True
    """Pass over a prompt whose group was flat, in some of the later epochs."""
    pass_rate: tuple[Share, Share] = (0.0, 1.0)
    """Keep only groups whose share of passing samples lies in this band."""
    pass_reward: float = 1.0
    """The reward from which a sample passes; unless it is given, pass@k goes by correctness."""


@dataclass(frozen=True)
class Tooling:
    """Answers of several turns: functions that the model may call, and an environment that replies to it."""

    env: str | None = None
    """As file.py:name, a class with an instance for each episode, or a function that gives the user's next message."""
    episode: str | None = None
    """A function, as file.py:function, that is given the model, chats with it, and returns a reward."""
    tools: tuple[str, ...] = ()
    """Typed functions with docstrings, each as file.py:function or module:function."""
    max_turns: Count = 8
    """Turns of an answer that get a reply; the next one ends it."""
    tool_workers: Parallel = 64
    """Calls of tools and of --env that run at once."""
    episode_workers: Processes | None = None
    """Processes that hold episodes; unset, one for every two cores, and at most 8."""
    max_episodes: Count | None = None
    """Episodes that are open at once; unset, all that are under way."""
    tool_timeout: Seconds = 30.0
    """Seconds that a call may take."""
    tool_output_chars: Count = 4000
    """A result is cut at this length."""


@dataclass(frozen=True)
class Learning:
    """The loss and the optimizer."""

    steps: Count | None = None
    """Batches to train on; unset, 100, or as many as --epochs takes."""
    epochs: Count | None = None
    """Stop after this many passes over the data."""
    lr: NonNegative | None = None
    """The peak learning rate; unset, the recipe's, or 1e-6, or 1e-5 for sft; and ten times that with LoRA."""
    lora_rank: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Freeze the model, and train adapters of this rank."""
    lora_alpha: Positive = 32.0
    """An adapter's product is scaled by this over its rank."""
    warmup_steps: Whole = 0
    """Steps over which the learning rate rises to its peak."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: Share = 0.0
    """The share of the peak to which it falls."""
    loss: str = "grpo"
    """A name from LOSSES in nanogrpo/loss.py: grpo or gspo; or sft, which trains on the data's own answers."""
    loss_mean: Literal["token", "sample", "constant"] = "token"
    """How token losses are averaged: as in DAPO, the GRPO paper or Dr. GRPO."""
    advantage: Literal["normalized", "centered"] = "normalized"
    """Whether a group's centered rewards are divided by their deviation."""
    negative_weight: NonNegative = 1.0
    """Negative advantages are multiplied by this; at 0 those samples cost no training, but pass@k may suffer."""
    whiten_advantages: bool = False
    """Scale the whole batch's advantages to unit variance."""
    advantage_clip: Positive | None = None
    """Limit advantages to plus or minus this."""
    reward_clip: Positive | None = None
    """Limit rewards to plus or minus this before advantages are taken."""
    clip_low: NonNegative = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Also cap the ratio at this where the advantage is negative."""
    importance_cap: Positive = 2.0
    """The cap on a token's importance weight against the sampler."""
    trust_region: PositiveShare = 0.2
    """A token's probability is pushed at most this far from the sampler's; 1 is no limit."""
    router_replay: bool = True
    """In a mixture of experts, train each sampled token on the experts that the engine chose."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL term; above 0 a frozen reference model is loaded."""
    teacher: str | None = None
    """A frozen model with the same tokenizer, towards whose log-probs the policy's own samples are pushed."""
    teacher_coef: NonNegative = 1.0
    """The weight of the teacher's log-prob minus the policy's, in each token's advantage."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    mask_cut_off: bool = False
    """Leave answers that reached --max-new-tokens out of the loss."""
    minibatches: Count = 1
    """Optimizer steps for each pass over a batch."""
    passes: Annotated[int, Field(gt=0, le=64)] = 1
    """Passes over each batch."""
    adam_betas: tuple[ShareBelowOne, ShareBelowOne] = (0.9, 0.999)
    """AdamW's decay rates."""
    adam_eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm."""
    dtype: Literal["bfloat16", "float32"] | None = None
    """For compute and export; unset, bfloat16 on a GPU and float32 on a CPU."""
    seed: Annotated[int, Field(ge=0, le=2**64)] = 0
    """Seeds the order of the data and the sampling."""


@dataclass(frozen=True)
class Evaluation:
    """Held-out prompts, before training, now and then, and at the end."""

    eval_every: Whole = 20
    """Steps between evaluations; 0 is never."""
    eval_prompts: Count | None = None
    """Use at most this many prompts of each set."""
    eval_samples: Parallel = 1
    """Samples for each prompt: the k of pass@k."""
    eval_temperature: NonNegative = 0.0
    """0 is greedy. Unless one of these three is given, Countdown takes 0.6, a top-p of 0.95 and a top-k of 20."""
    eval_top_p: PositiveShare = 1.0
    """Nucleus sampling in evaluations."""
    eval_top_k: Annotated[int, Field(ge=0, le=2**24)] = 0
    """Top-k sampling in evaluations; 0 keeps all."""
    eval_max_new_tokens: Length | None = None
    """Unset, the same as --max-new-tokens."""


@dataclass(frozen=True)
class Layout:
    """Who does what. The planner chooses whatever is left unset."""

    rollout_gpus: Whole | None = None
    """GPUs that only generate."""
    lend: bool = True
    """Let trainers generate while no batch is ready."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """What generates; auto takes vLLM wherever it can run."""
    engine_tp: Count | None = None
    """GPUs for each engine."""
    engine_args: JsonObject = "{}"
    """JSON of further vLLM options, such as '{"enforce_eager": true}'."""
    kv_dtype: Literal["fp8"] | None = None
    """Halve the KV cache, which long answers spend most of their time reading."""
    engine_weights: Literal["fp8"] | None = None
    """Halve the engine's weights; the trainer's stay as they are."""
    fast: bool = False
    """Turn on fp8 for the cache and the engine's weights, where it pays for this model and GPU."""
    tp: Count | None = None
    """The trainer's tensor parallel size."""
    cp: Count | None = None
    """The trainer's ring context parallel size."""
    ep: Count | None = None
    """The trainer's expert parallel size."""
    tokens_per_gpu: Length | None = None
    """A micro-batch holds this many tokens for each CP rank, or one longer sample."""
    recompute_layers: Whole | None = None
    """Layers whose activations are recomputed in backward."""
    offload: bool | None = None
    """Keep master weights and optimizer state on the host."""


@dataclass(frozen=True)
class Run:
    """What is written, and where."""

    out: str | None = None
    """The run's folder; unset, one under runs/ named after the settings."""
    fresh: bool = False
    """Start over, and keep the old run beside the new."""
    save_every: Whole = 20
    """Steps between checkpoints, with one more at the end; 0 is never."""
    save_minutes: NonNegative = 30.0
    """Also save after the first step that ends this long after the last checkpoint; 0 goes by steps alone."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay."""
    save_rollouts: bool = False
    """Write every sample trained on to rollouts.jsonl."""
    replay: str | None = None
    """Train on a saved rollouts.jsonl, with no engine."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    wandb_name: str | None = None
    """The run's name there; unset, that of its folder."""
    profile_step: Count | None = None
    """Record a torch profiler trace of this step."""
    stall_timeout: Seconds = 480.0
    """Seconds that a busy rank may go without progress before the job ends."""
    allow: tuple[Literal["evaluation-overlap", "failing-rewards", "fp8-cache", "tokenizer"], ...] = ()
    """Go on in spite of these checks. Each one's error names it."""
    debug: bool = False
    """Let a breakpoint in a reward or the loss work."""


@dataclass(frozen=True)
class Planning:
    """Will it fit, and how long will a step take?"""

    plan: bool = False
    """Print the layout, its memory and its time, and exit."""
    gpus: Processes | None = None
    """With --plan: how many GPUs to plan for."""
    gpu: str | None = None
    """With --plan: a name such as A100-80G, H100 or H20, or a size such as 48G."""
    network_gbps: Positive | None = None
    """Gbit/s between machines, for each machine; unset, 200 for each of its GPUs."""
    expect_tokens: Count | None = None
    """The mean answer, for the time model; unset, as measured, or Countdown's, or a quarter of the limit."""
    expect_trained_tokens: Count | None = None
    """The mean answer in the groups that are trained on, likewise; unset, as measured, or as the one above."""
    expect_flat: ShareBelowOne | None = None
    """The share of flat groups, likewise; unset, as measured, or Countdown's, or 0.4."""
    force: bool = False
    """Run a job that the planner finds too large for the memory."""


GROUPS = (Task, Sampling, Tooling, Learning, Evaluation, Layout, Run, Planning)
DEFAULTS: dict[str, Any] = {flag.name: flag.default for group in GROUPS for flag in fields(group)}
TYPES: dict[str, Any] = {flag.name: flag.type for group in GROUPS for flag in fields(group)}
USUAL_LR = 1e-6
USUAL_SFT_LR = 1e-5
USUAL_FLAT_SHARE = 0.4
DEFAULT_TOP_K = 128
MAX_TOP_K = 1024


@dataclass(frozen=True, init=False)
class Config(Task, Sampling, Tooling, Learning, Evaluation, Layout, Run, Planning):
    """All flags under their flat names. As on the command line, a recipe fills in those that are not given."""

    given: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __init__(self, given: dict[str, Any] | None = None, **flags: Any) -> None:
        flags = {name: _checked(name, value) for name, value in flags.items()}
        flags = (given or {}) | flags
        vars(self).update(_completed(flags), given=flags)
        _check_together(self)

    @property
    def flags(self) -> dict[str, Any]:
        """As a run records them."""
        return {name: getattr(self, name) for name in DEFAULTS} | {"lr": self.peak_lr}

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        usual = RECIPES.get(self.recipe or "", {}).get("lr", USUAL_SFT_LR if self.is_sft else USUAL_LR)
        return float(f"{10 * usual:g}") if self.lora_rank else usual

    @property
    def is_sft(self) -> bool:
        return self.loss == "sft"

    @property
    def generates(self) -> bool:
        """Whether a training run needs engines."""
        return not self.replay and (not self.is_sft or bool(self.eval_data and self.eval_every))

    @property
    def skips_flat(self) -> bool:
        return self.skip_flat and self.drops_flat_groups

    @property
    def has_turns(self) -> bool:
        in_a_source = re.search(r"(?i),\s*(env|tools|episode)=", " ".join(self.data + self.eval_data))
        return bool(self.tools or self.env or self.episode or in_a_source)

    @property
    def longest_response(self) -> int:
        return max(self.max_new_tokens, self.eval_max_new_tokens or 0)

    @property
    def expected_tokens(self) -> float:
        usual = self._expected_of_task.get("tokens", self.max_new_tokens / 4)
        return min(self.expect_tokens or usual, self.max_new_tokens)

    @property
    def expected_trained_tokens(self) -> float:
        usual = self.expect_tokens or self._expected_of_task.get("trained_tokens", self.expected_tokens)
        return min(self.expect_trained_tokens or usual, self.max_new_tokens)

    @property
    def expected_flat(self) -> float:
        return self._expected_of_task.get("flat", USUAL_FLAT_SHARE) if self.expect_flat is None else self.expect_flat

    @property
    def _expected_of_task(self) -> dict[str, float]:
        return TASK_EXPECTATIONS.get((_only_source(self.data), self.max_new_tokens), {})

    @property
    def given_pass_reward(self) -> float | None:
        return self.pass_reward if "pass_reward" in self.given else None

    @property
    def training_top_k(self) -> int:
        """The trainer is told which tokens the sampler kept, so their number needs a limit."""
        return min(self.top_k or (DEFAULT_TOP_K if self.top_p < 1 else 0), MAX_TOP_K)

    @property
    def drops_flat_groups(self) -> bool:
        return not (self.keep_flat_groups or self.teacher or self.is_sft)


# dataclasses.replace then passes `given` and its changes, and not every flag, so a change to a default counts as given.
Config.__dataclass_fields__ = {"given": Config.__dataclass_fields__["given"]}


def _completed(given: dict[str, Any]) -> dict[str, Any]:
    flags = _defaults_under(given.get("recipe")) | given
    evaluation = TASK_EVALUATIONS.get(_only_source(flags["data"]), {})
    return flags if flags["eval_data"] or evaluation.keys() & given.keys() else flags | evaluation


def _only_source(data: tuple[str, ...]) -> str:
    return data[0].partition(",")[0] if len(data) == 1 else ""


def _defaults_under(recipe: str | None) -> dict[str, Any]:
    if recipe is not None and recipe not in RECIPES:
        raise UserError(f"there is no recipe {recipe!r}. Choose one of: {', '.join(RECIPES)}.")
    return DEFAULTS | RECIPES.get(recipe or "", {}) | {"lr": None}  # for a recipe's rate, see peak_lr


def parse(description: str | None = None, args: list[str] | None = None) -> Config:
    """Read the command line. The flags are flat, and the groups only order --help."""
    args = sys.argv[1:] if args is None else args
    first_pass = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first_pass.add_argument("--recipe", nargs="?")
    start = _defaults_under(first_pass.parse_known_args(args)[0].recipe)

    flags = make_dataclass("Flags", [(group.__name__.lower(), group) for group in GROUPS])
    defaults = flags(*(group(**{flag.name: start[flag.name] for flag in fields(group)}) for group in GROUPS))
    markers: Any = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    chosen: Any = tyro.cli(flags, args=args, default=defaults, description=description, config=markers)
    values = {name: value for group in asdict(chosen).values() for name, value in group.items()}
    typed = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    return Config(**{name: value for name, value in values.items() if name in typed or value != start[name]})


@cache
def _validator(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(TYPES[name], config=ConfigDict(strict=True, allow_inf_nan=False))


def _checked(name: str, value: Any) -> Any:
    """One flag's value, unless it makes no sense whatever the others are."""
    flag = "--" + name.replace("_", "-")
    if name not in TYPES:
        raise UserError(f"there is no flag {flag}. See --help.")
    if get_origin(TYPES[name]) is tuple and not isinstance(value, list | tuple):
        value = [value]
    try:
        return _validator(name).validate_python(_as_on_the_command_line(value))
    except ValidationError as error:
        raise UserError(f"{flag} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def _as_on_the_command_line(value: Any) -> Any:
    """A Python caller may pass lists, paths and NumPy's numbers."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_on_the_command_line, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def _check_together(config: Config) -> None:
    if not (config.data or config.eval_data):
        raise UserError("--data needs at least one source, unless --eval-data has one.")
    if config.pass_rate[0] > config.pass_rate[1]:
        raise UserError("--pass-rate takes a low share, and then a high one.")
    if config.lora_alpha != Config.lora_alpha and not config.lora_rank:
        raise UserError("--lora-alpha needs --lora-rank.")
    if config.teacher_coef != Config.teacher_coef and not config.teacher:
        raise UserError("--teacher-coef needs --teacher.")
    if config.thinking_budget and config.thinking_budget >= config.max_new_tokens:
        raise UserError("--thinking-budget must leave room to answer: keep it below --max-new-tokens.")
    if config.min_lr_ratio and config.lr_decay == "constant":
        raise UserError("--min-lr-ratio needs an --lr-decay.")


def as_flag(name: str, value: Any) -> str:
    """A setting as it is typed."""
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {value}"
