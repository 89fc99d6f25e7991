"""RL fails silently. These checks stop a run that has stopped making sense, and say why."""

from collections import Counter, defaultdict

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.output.terminal import say
from nanogrpo.sample import Group, Score

GAP_LIMIT_NATS = 0.5
# On the same weights, an engine and the trainer differ only by rounding.
ROUNDING_LIMIT_NATS = {"float32": 0.05, "bfloat16": 0.25, "fp8": 0.5}
FAR_RATIO_SHARE = 0.05
SKIPPED_STEPS_LIMIT = 3
GRADIENTLESS_STEPS_LIMIT = 10
UNSCORED_GROUPS_LIMIT = (
    16  # failures in this many groups before a source's first score mean that its rewards are broken
)
# Failures that last for this many steps bias what is learned.
LASTING_STEPS = 5
FAILED_GROUPS_SHARE = 0.2
FAILED_CALLS_SHARE = 0.9  # of one tool; below that they may be the model's own mistakes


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


class Guards:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.steps = self.skipped_in_a_row = self.gradientless_in_a_row = self.drifting_steps = 0
        self.warnings: Counter[str] = Counter()  # by kind
        self.last_error: str | None = None
        self.has_scored: set[str] = set()
        self.unscored: dict[str, set[int]] = defaultdict(set)  # until then, its groups with a failure, by first sample
        self.tries: dict[tuple[str, str], list[bool]] = defaultdict(list)  # in this step, whether each failed
        self.failing_steps: Counter[tuple[str, str]] = Counter()  # in a row; both by "reward" or "tool", and name

    def check_score(self, group: Group, score: Score) -> None:
        """Called as each score arrives, since a broken reward can take hours to complete a group."""
        source = group.prompt.source
        if not score.error:
            self.has_scored.add(source)
        elif source not in self.has_scored:
            self.unscored[source].add(min(group.samples))
            if len(self.unscored[source]) >= UNSCORED_GROUPS_LIMIT:
                raise UserError(f"no response to {source} could be scored. Fix this failure: {score.error}")

    def check_scores(self, group: Group) -> None:
        for error in (score.error for score in group.scores.values() if score.error):
            self.last_error = error
            self.warn("reward error", f"on prompt {group.prompt.id}: {error}")

    def warn(self, kind: str, text: str) -> None:
        self.warnings[kind] += 1
        if self.warnings[kind].bit_count() == 1:  # the 1st, 2nd, 4th and so on
            say(f"warning: {kind} number {self.warnings[kind]}, {text}")

    def count_failures(self, group: Group) -> None:
        self.tries["reward", group.prompt.source].append(group.outcome == "failed")
        for call in (call for transcript in group.transcripts.values() for call in transcript.calls if call.name):
            self.tries["tool", str(call.name)].append(call.outcome != "ok")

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
                    f"learns from such answers. Fix this failure: {self.last_error}"
                )
            raise UserError(
                f"{found}. It has been so for {LASTING_STEPS} steps. To go on, pass --allow failing-rewards."
            )

    def check_step(self, step: int, stats: dict[str, float], knows_sampler: bool = True) -> None:
        """A replay knows the sampler at its first step, if its file says how it was sampled."""
        self.steps += 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if stats["skipped_updates"] else 0
        gap = stats["logprob_gap"]
        if not gap <= GAP_LIMIT_NATS and knows_sampler:
            finding = f"at step {step} the trainer's and the sampler's log-probs differ by {gap:.2f} nats on average"
            if self.steps == 1 and self.config.replay:
                raise UserError(f"{finding}. Replay the file with the --model that sampled its first step.")
            if self.steps == 1:
                raise UserError(
                    f"{finding}, though they hold the same weights. They agreed on a few short samples at a "
                    "temperature of 1, so look at long answers and the flags of sampling, or try --engine transformers."
                )
            say(f"warning: {finding}. Lower --max-staleness or --lr.")
        elif stats["far_ratio_share"] > FAR_RATIO_SHARE and knows_sampler:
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
        self.gradientless_in_a_row = 0 if stats["grad_norm"] else self.gradientless_in_a_row + 1
        if self.gradientless_in_a_row >= GRADIENTLESS_STEPS_LIMIT:
            masks = self.config.mask_cut_off
            cause = "--mask-cut-off leaves out truncated answers" if masks else "equal rewards give none"
            raise UserError(
                f"{self.gradientless_in_a_row} steps in a row had no gradient, up to step {step}, and {cause}. "
                "Read responses.txt."
            )
