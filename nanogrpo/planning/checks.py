"""Flags that are each valid, but that cannot train a model, or may not do what was meant."""

from nanogrpo.config import DEFAULTS, Config, as_flag
from nanogrpo.errors import UserError
from nanogrpo.loss import LOSSES
from nanogrpo.output.terminal import say

MOST_SAMPLES = 2**22  # under way at once


def check_for_training(config: Config) -> None:
    """Refuse values that rollout.py accepts, but from which nothing can be learned."""
    if config.loss not in LOSSES:
        raise UserError(f"there is no --loss {config.loss}. Choose one of {', '.join(LOSSES)}, or add it to loss.py.")
    if not config.data:
        raise UserError("--data needs at least one source.")
    if config.temperature < 0.01:
        raise UserError("training needs a --temperature of at least 0.01, so that a group's answers differ.")
    if config.is_sft:
        for name in "temperature", "top_p", "top_k", "kl_coef", "teacher", "lend", "negative_weight":
            if (value := getattr(config, name)) != DEFAULTS[name]:
                raise UserError(f"--loss sft trains on written answers, so {as_flag(name, value)} cannot apply.")
    if config.replay or config.is_sft:
        return
    if config.reward == ("none",) and not config.teacher:
        raise UserError("--reward none leaves nothing to learn from. Name a --teacher, or a reward.")
    if config.group_size < 2 and not config.teacher:
        raise UserError("GRPO compares answers within a group, so --group-size must be at least 2.")
    if config.group_size < 2 and config.reward != ("none",):
        raise UserError("with --group-size 1 a reward has no effect. Pass --reward none, or a larger --group-size.")
    if config.given.get("skip_flat") and not config.drops_flat_groups:
        keeper = "--teacher" if config.teacher else "--keep-flat-groups"
        raise UserError(f"--skip-flat avoids flat groups, and {keeper} keeps them. Leave one out.")
    if config.minibatches > config.prompts_per_step * config.group_size:
        raise UserError("--minibatches is above the number of samples in a batch. Lower it.")
    batches = min(config.max_staleness + 1, config.steps or (config.max_staleness + 1 if config.epochs else 100))
    if config.prompts_per_step * config.group_size * batches > MOST_SAMPLES:
        raise UserError(
            f"--prompts-per-step x --group-size x (--max-staleness + 1) is over the limit of {MOST_SAMPLES:,} samples "
            "under way. Lower one of them."
        )


def warn_of_settings(config: Config) -> None:
    if config.training_top_k != config.top_k and not config.replay:
        say(f"sampling with --top-k {config.training_top_k}, since the trainer is told which tokens were kept")
    sets_a_clip = config.given.keys() & {"clip_low", "clip_high", "dual_clip"}
    has_one_update = config.minibatches * config.passes == 1
    if config.loss in ("grpo", "gspo") and has_one_update and sets_a_clip:
        say("warning: with one minibatch the ratio is 1, so the clips do nothing. Raise --minibatches.")
    if config.eval_samples > 1 and not config.eval_temperature:
        say("warning: greedy samples are all alike. Give --eval-samples an --eval-temperature above 0.")
    if config.replay and config.given.keys() & {"data", "eval_data", "reward", "epochs", "rollout_gpus"}:
        say("warning: a replay takes its batches from the file, once. Flags for data, rewards and engines do nothing.")
