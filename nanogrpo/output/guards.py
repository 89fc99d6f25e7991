"""RL fails silently. These checks stop a run that has stopped making sense, and say why."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.output.metrics import passes
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Score

GAP_LIMIT_NATS = 0.5
# On the same weights, an engine and the trainer differ only by rounding.
ROUNDING_LIMIT_NATS = {"float32": 0.05, "bfloat16": 0.25, "fp8": 0.5}
FAR_RATIO_SHARE = 0.05
SKIPPED_STEPS_LIMIT = 3
# A source's rewards are taken to be broken after failures in this many groups, or time-outs, and no score.
UNSCORED_GROUPS_LIMIT = 16
TIME_OUTS_LIMIT = 2
OUTAGE_SECONDS = 600  # if they have worked before, they get this long as well
# Failures that last for this many steps bias what is learned.
LASTING_STEPS = 5
FAILED_GROUPS_SHARE = 0.2
FAILED_CALLS_SHARE = 0.9  # of one tool; below that they may be the model's own mistakes


def warn_of_settings(config: Config) -> None:
    """Settings that are valid, but may not do what was meant."""
    default = Config()

    def changed(*names: str) -> bool:
        return any(getattr(config, name) != getattr(default, name) for name in names)

    if config.training_top_k != config.top_k and not config.replay:
        say(f"sampling with --top-k {config.training_top_k}, since the trainer is told which tokens were kept")
    clips_against_old = config.loss in ("grpo", "gspo")
    if clips_against_old and config.minibatches == 1 and changed("clip_low", "clip_high", "dual_clip"):
        say("warning: with one minibatch the ratio is 1, so the clips do nothing. Raise --minibatches.")
    if config.eval_samples > 1 and not config.eval_temperature:
        say("warning: greedy samples are all alike. Give --eval-samples an --eval-temperature above 0.")
    if config.replay and changed("data", "eval_data", "reward", "epochs", "rollout_gpus"):
        say("warning: a replay takes its batches from the file, once. Flags for data, rewards and engines do nothing.")


def check_engines(gaps: dict[int, float], config: Config, plan: Plan) -> None:
    """`gaps` are from engine_check.py, by each engine's first rank."""
    uses_fp8 = plan.kv_dtype or plan.engine_weights or "fp8" in config.engine_args
    limit = ROUNDING_LIMIT_NATS["fp8" if uses_fp8 else plan.dtype]
    broken = [f"the engine on rank {rank} by {gap:.2f} nats" for rank, gap in gaps.items() if not gap <= limit]
    if broken:
        raise UserError(
            f"on the same weights, {len(broken)} of {len(gaps)} engines gave other log-probs than the trainer: "
            f"{', '.join(broken)}, where rounding explains {limit}. Its wake, the weight sync or a kernel is broken. "
            f"{'Try without fp8, which adds to the gap. ' if uses_fp8 else ''}"
            "Run `pytest -m gpu` to find which, or try --engine transformers."
        )


@dataclass
class Failures:
    """Those of one source since its last score."""

    since: float = field(default_factory=time.monotonic)
    groups: set[int] = field(default_factory=set)  # by their first sample
    time_outs: set[int] = field(default_factory=set)  # by their first sample


class Guards:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.steps = self.skipped_in_a_row = self.drifting_steps = 0
        self.dropped_in_a_row: Counter[str | None] = Counter()
        self.errors = 0
        self.last_error: str | None = None
        self.failures: dict[str, Failures] = defaultdict(Failures)
        self.has_scored: set[str] = set()
        self.best_kept: dict[str, float] = {}  # by source, the highest reward in a group that was trained on
        self.solved_in_a_row = 0  # of the groups dropped in a row
        self.tries: dict[tuple[str, str], list[bool]] = defaultdict(list)  # in this step, whether each failed
        self.failing_steps: Counter[tuple[str, str]] = Counter()  # in a row; both by "reward" or "tool", and name

    def check_score(self, group: Group, id: int, score: Score) -> None:
        """Called as each score arrives, since a broken reward can take hours to complete a group."""
        source = group.prompt.source
        if not score.error:
            self.has_scored.add(source)
            self.failures.pop(source, None)
            return
        failures = self.failures[source]
        failures.groups.add(min(group.samples))
        if "--reward-timeout" in score.error:  # a TRL function times out for a whole group at once
            failures.time_outs.add(min(group.samples) if score.error.endswith("for each response") else id)
        is_broken = len(failures.groups) >= UNSCORED_GROUPS_LIMIT or len(failures.time_outs) >= TIME_OUTS_LIMIT
        if is_broken and source not in self.has_scored:
            raise UserError(f"no response to {source} could be scored. {_fix(score.error)}")
        if len(failures.groups) >= UNSCORED_GROUPS_LIMIT and time.monotonic() - failures.since > OUTAGE_SECONDS:
            raise UserError(f"no response to {source} has been scored for {OUTAGE_SECONDS} s. The last: {score.error}")

    def check_scores(self, group: Group) -> None:
        for error in (score.error for score in group.scores.values() if score.error):
            self.errors += 1
            self.last_error = error
            if self.errors.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                say(f"warning: reward error number {self.errors}, on prompt {group.prompt.id}: {error}")

    def check_group(self, group: Group) -> bool:
        """Returns whether the task is mastered: there is nothing left to learn, since the answers are all good."""
        source = group.prompt.source
        self.tries["reward", source].append(group.outcome == "failed")
        for call in (call for transcript in group.transcripts.values() for call in transcript.calls if call.name):
            self.tries["tool", str(call.name)].append(call.outcome != "ok")
        if group.outcome == "kept":
            self.best_kept[source] = max(self.best_kept.get(source, -math.inf), *group.rewards)
            self.dropped_in_a_row.clear()
            self.solved_in_a_row = 0
            return False
        self.dropped_in_a_row[group.outcome] += 1
        self.last_dropped = group
        if group.outcome != "failed":
            all_pass = all(passes(score, self.config.given_pass_reward) for score in group.scores.values())
            # A single reward may have a scale of its own, on which the best that was seen stands for a pass.
            has_own_scale = all(score.correctness is None for score in group.scores.values())
            is_best = has_own_scale and min(group.rewards) >= self.best_kept.get(source, math.inf) > 0
            self.solved_in_a_row += all_pass or is_best
        if self.dropped_in_a_row.total() < max(100, 10 * self.config.prompts_per_step):
            return False
        if 2 * self.solved_in_a_row <= self.dropped_in_a_row.total():
            raise self.nothing_to_learn()
        return True

    def check_failures(self) -> None:
        """After each step."""
        tries, self.tries = self.tries, defaultdict(list)
        for (kind, name), failed in tries.items():
            share = sum(failed) / len(failed)
            is_failing = share > (FAILED_GROUPS_SHARE if kind == "reward" else FAILED_CALLS_SHARE)
            self.failing_steps[kind, name] = self.failing_steps[kind, name] + 1 if is_failing else 0
            if self.failing_steps[kind, name] < LASTING_STEPS or "failing-rewards" in self.config.allow:
                continue
            found = f"{share:.0%} of the calls of {name} failed, so the model learns not to call it. Fix the tool"
            if kind == "reward":
                found = (
                    f"{share:.0%} of the groups of {name} were dropped because a reward failed, so the model never "
                    f"learns from such answers. {_fix(self.last_error)}"
                )
            raise UserError(
                f"{found}. It has been so for {LASTING_STEPS} steps. To go on, pass --allow failing-rewards."
            )

    def nothing_to_learn(self) -> UserError:
        count = self.dropped_in_a_row.total()
        outcome = self.dropped_in_a_row.most_common(1)[0][0]
        if outcome == "failed":
            return UserError(f"{count} groups in a row gave nothing to train on. {_fix(self.last_error)}")
        group = self.last_dropped
        id, sample = next(iter(group.samples.items()))
        why = "were flat: every answer got the same reward" if outcome == "flat" else "lay outside --pass-rate"
        hint = (
            "Check the reward against it"
            if sample.finished
            else "It was cut off: raise --max-new-tokens, or check the reward"
        )
        return UserError(
            f"{count} groups in a row {why}. For the prompt {_end(group.prompt.text)!r} with the answer "
            f"{group.prompt.answer!r}, the response {_end(group.responses[id])!r} scored {sample.reward:g}. {hint}."
        )

    def check_step(self, step: int, stats: dict[str, float]) -> None:
        self.steps += 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if stats["skipped_updates"] else 0
        gap = stats["logprob_gap"]
        if not gap <= GAP_LIMIT_NATS and not self.config.replay:
            finding = f"at step {step} the trainer's and the sampler's log-probs differ by {gap:.2f} nats on average"
            if self.steps == 1:
                raise UserError(
                    f"{finding}, though they hold the same weights. They agreed on a few short samples at a "
                    "temperature of 1, so look at long answers and the flags of sampling, or try --engine transformers."
                )
            say(f"warning: {finding}. Lower --max-staleness or --lr.")
        elif stats["far_ratio_share"] > FAR_RATIO_SHARE and not self.config.replay:
            self.drifting_steps += 1
            if self.drifting_steps.bit_count() == 1:  # the 1st, 2nd, 4th and so on
                say(
                    f"warning: at step {step}, {stats['far_ratio_share']:.0%} of the tokens are over twice or under "
                    "half as likely to the trainer as to the sampler. Lower --max-staleness or --lr."
                )
        if self.skipped_in_a_row >= SKIPPED_STEPS_LIMIT:
            raise UserError(
                f"the gradient was not finite in {self.skipped_in_a_row} steps in a row, up to step {step}. "
                "Lower --lr, set --reward-clip, or look into the batch with --save-rollouts and --replay."
            )
        if self.skipped_in_a_row:
            say(f"warning: the gradient of step {step} was not finite, so it was skipped.")


def _fix(error: str | None) -> str:
    return f"Fix the {'environment' if str(error).startswith('--env ') else 'reward'}, which says: {error}"


def _end(text: str) -> str:
    return text if len(text) <= 300 else "..." + text[-300:]
