"""What a run shows and stores. It lives in the coordinator, and writes from threads, so no GPU waits for a disk.

rollout.py's run is one with no trainers: a single evaluation, whose groups are all saved.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from nanogrpo.checkpoint import checkpoint_folder, checkpoint_steps, write_atomically
from nanogrpo.config import Config
from nanogrpo.data.chat import opened_thinking
from nanogrpo.data.skip_flat import FlatPrompts
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.diagnosis import Diagnosis
from nanogrpo.output.guards import Guards, check_engines
from nanogrpo.output.outdir import OutDir, keep_checkpoint
from nanogrpo.output.terminal import Display, Status, say
from nanogrpo.output.timeline import Span, Timeline, append_to_trace
from nanogrpo.planning.checks import warn_of_settings
from nanogrpo.queues import Progress
from nanogrpo.sample import Group, Score
from nanogrpo.scheduler import Scheduler

VERDICT_EVERY_STEPS = 10
REPORT_EVERY_SECONDS = 60
OF_SAMPLING = "reward", "logprob_gap", "far_ratio_share", "masked_share", "clip_share", "max_staleness"
MANY_TRUNCATED = 0.1
MANY_DROPPED = 0.25  # from this share of groups on, the verdict names them


class Monitor:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        scheduler: Scheduler,
        out: OutDir,
        peak_flops: float | None,
        functions: dict[str, list[str]],
        unsampled: dict[str, int],
        on_error: Callable[[Exception], None],
        flat_prompts: FlatPrompts | None = None,
    ) -> None:
        self.flat_prompts = flat_prompts
        self.config = config
        self.plan = plan
        self.scheduler = scheduler
        self.out = out
        self.peak_flops = peak_flops
        self.on_error = on_error
        self.records = ThreadPoolExecutor(1)  # in order, all that a resume goes by
        self.views = ThreadPoolExecutor(1)  # trace, report and trackers, for which no checkpoint waits
        self.write_error: Exception | None = None
        self.guards = Guards(config)
        self.gave_up: UserError | None = None  # nothing more can be learned, but what has been is worth saving
        self.diagnosis = Diagnosis(config, self.checkpoint_before)
        self.nothing_is_left = False  # to learn from; the run then ends as after its last step
        self.failed_views = False
        self.timeline = Timeline(plan, time.time())
        lowest_rewards: dict[str, float] = {}
        self.new_sampled = partial(metrics.Sampled, config, functions, lowest_rewards)
        self.sampled = self.new_sampled()
        self.new_evaluation = partial(metrics.Evaluated, functions, lowest_rewards, config.given_pass_reward, unsampled)
        self.evaluated = self.new_evaluation()
        self.evaluated_groups: list[Group] = []  # kept only to be saved
        self.outcomes: Counter[str | None] = Counter()  # of all groups
        self.ends_in_thought: deque[bool] = deque(maxlen=1000)  # of recent samples
        self.examples: dict[str | None, Group] = {}  # since the last step, one for each outcome
        self.recent_lines: deque[dict[str, Any]] = deque(maxlen=10)
        self.shown: dict[str, Any] = {}  # the newest of each figure of sampling; a step may have scored nothing
        self.micro_batches = 0, 0  # done and in all, of the step under way
        self.step = out.step
        self.step_ended_at = self.reported_at = time.time()
        self.pending: dict[str, Any] = {}  # the last step's line, until its evaluation is in
        if not out.resumed:
            self.pending = {"step": 0}
        elif not any(line["step"] == out.step for line in out.metrics()):
            self.pending = dict(out.resumed.metrics)
        if plan.trainers:
            from nanogrpo.output.tracking import Trackers  # only this process pays for the import

            self.trackers = Trackers(config, out.path, out.step + (not self.pending))
            say(f"{f'resuming from step {out.step} in' if out.resumed else 'writing to'} {out.path}")
            warn_of_settings(config)
        unit, total = ("step", scheduler.last_step) if plan.trainers else ("prompt", len(scheduler.evaluation))
        self.display = Display(unit, out.step, total, live=not config.debug)
        self.status = Status(self.display)

    def has_evaluated(self) -> bool:
        """Whether a resumed run has its first version's evaluation already."""
        return any(line["step"] == self.step and "eval_reward" in line for line in self.out.metrics())

    def record(self, write: Callable[..., Any], *args: Any) -> None:
        """After an error nothing more is recorded, or a checkpoint could count whose logs have a gap."""
        self.records.submit(lambda: None if self.write_error else self._write(write, *args))

    def view(self, write: Callable[..., Any], *args: Any) -> None:
        self.views.submit(write, *args).add_done_callback(self._warn_of_failure)

    def _warn_of_failure(self, view: Future[Any]) -> None:
        if view.exception() and not self.failed_views:
            self.failed_views = True
            say(f"warning: the report, the timeline or a tracker failed: {view.exception()!r}. The run goes on.")

    def _write(self, write: Callable[..., Any], *args: Any) -> None:
        try:
            write(*args)
        except Exception as error:
            self.write_error = error
            self.on_error(error)

    def guard(self, check: Callable[..., Any], *args: Any) -> Any:
        try:
            return check(*args)
        except UserError as error:
            if not self.scheduler.stopping and not self.nothing_is_left:
                self.gave_up = self.gave_up or error

    def say(self, text: str) -> None:
        self.status.say(text)

    def entered(self, rank: int, phase: str, at: float) -> None:
        self.timeline.enter(rank, phase, at)

    def generated(self, report: Progress, kv_tokens: int) -> None:
        self.status.tokens += report.tokens
        self.sampled.add_progress(report, kv_tokens, self.plan.cached)

    def checked(self, gaps: dict[int, float]) -> None:
        self.guard(check_engines, gaps, self.config, self.plan)

    def scored(self, group: Group, score: Score) -> None:
        if group.outcome:
            self.guards.check_scores(group)
            add = self.add_evaluated if group.position is None else self.add_sampled
            add(group)
        self.guard(self.guards.check_score, group, score)

    def add_sampled(self, group: Group) -> None:
        self.sampled.add_group(group)
        self.outcomes[group.outcome] += 1
        opening = opened_thinking(group.prompt.text.removesuffix(self.config.prefill)) + self.config.prefill
        for id, sample in group.samples.items():
            is_open = not sample.finished and "<think>" in (opening + group.responses[id]).rpartition("</think>")[2]
            self.ends_in_thought.append(is_open)
        if self.flat_prompts:
            self.flat_prompts.scored(group)
        self.examples[group.outcome] = group
        self.guards.count_failures(group)
        assert group.position is not None
        self.diagnosis.add(group.position, group)
        self.diagnosis.count_up_to(self.scheduler.first_unscored)
        if self.diagnosis.nothing_is_left and not (self.nothing_is_left or self.gave_up):
            # With no step, or with a reward that is down, there is no end to export.
            if self.scheduler.taken and self.diagnosis.shares()[0][0] != "failed":
                self.nothing_is_left = True
            else:
                self.gave_up = UserError(self.diagnosis.describe_dropped())

    def count_skipped(self) -> None:
        while self.flat_prompts and self.flat_prompts.skipped:
            position, prompt = self.flat_prompts.skipped.pop()
            reward, parts = self.flat_prompts.rewards[prompt.id]
            self.sampled.add_skipped(prompt.source, reward, parts)
            self.diagnosis.add(position, reward)

    def checkpoint_before(self, step: int) -> str:
        if not (steps := [one for one in checkpoint_steps(self.out.path) if one <= step]):
            return "No checkpoint is from before that."
        folder = checkpoint_folder(self.out.path, steps[-1])
        keep_checkpoint(folder, "It is from before the run collapsed.")
        return f"{folder} is from before that, and stays."

    def add_evaluated(self, group: Group) -> None:
        self.evaluated.add_group(group)
        if self.plan.trainers:
            self.evaluated_groups += [group] * self.config.save_rollouts
            return
        total = len(self.scheduler.evaluation)
        done = total - self.scheduler.open_evaluation
        # Every --prompts-per-step groups get a step's number, so that --replay can take the file.
        self.save_groups("rollouts.jsonl", 1 + (done - 1) // self.config.prompts_per_step, [group])
        left = self.display.advance(done)
        if done % max(total // 10, 20) == 0 and done < total:
            self.status.say(f"{done}/{total} prompts  {left}")

    def trained(self, stats: dict[str, float] | None, at: float) -> dict[str, Any]:
        """Returns the step's metrics. There are none for the weights that the run starts from."""
        spans = self.timeline.cut(at, counts=stats is not None)
        self.view(append_to_trace, self.out.path / "timeline.json", spans, self.plan)
        seconds = at - self.step_ended_at
        self.step_ended_at = at
        self.micro_batches = 0, 0
        if stats is None:
            self.display.start_clock()
            return {}
        step = self.scheduler.version
        groups = self.scheduler.groups
        knows_sampler = all(sample.decoding.for_training for sample in groups[0].samples.values())
        knows_sampler &= step == 1 or not self.config.replay  # a replay may move the weights away from the file's
        if self.guards.steps:
            self.guard(self.guards.check_step, step, stats, knows_sampler)
        else:  # a first step that is wrong is not worth saving
            self.guards.check_step(step, stats, knows_sampler)
        self.diagnosis.add_step(step, stats, weights=stats.pop("weights"))
        self.guard(self.guards.check_failures)
        flops = stats.pop("flops")
        if self.config.replay and not self.config.is_sft:
            for group in groups:
                self.sampled.add_group(group)
        sampled = self.sampled.result()
        line = {"step": step, **metrics.of_batch(step, groups), **stats, **sampled}
        line |= metrics.of_time(spans, seconds, line, flops, self.plan, self.peak_flops)
        if self.config.is_sft:
            line = {name: value for name, value in line.items() if name not in OF_SAMPLING}
        if self.flat_prompts:
            events = self.flat_prompts.take_events()
            self.record(self.flat_prompts.store, events)
            line["skipped_prompts"] = sum(event["outcome"] == "skipped" for event in events)
        self.step = step
        self.pending = line
        self.recent_lines.append(line)
        self.shown |= sampled
        self.sampled = self.new_sampled()
        if not self.config.is_sft:
            self.examples["kept"] = groups[0]
            self.save_examples(step)
        if self.config.save_rollouts:
            self.save_groups("rollouts.jsonl", step, groups)
        last_step = self.display.total
        self.status.say(f"step {step}/{last_step}  {_summarize(self.shown | line)}  {self.display.advance(step)}")
        if step % VERDICT_EVERY_STEPS == 0 and step < last_step:
            say("\n".join([*self.diagnosis.findings(), self.verdict()]))
        return line

    def save_examples(self, step: int) -> None:
        self.record(rollouts.append_text, self.out.path / "responses.txt", step, list(self.examples.values()))
        self.examples = {}

    def save_groups(self, name: str, step: int, groups: list[Group]) -> None:
        for group in groups:
            self.record(rollouts.append, self.out.path / name, step, group)

    def after_logs(self, commit: Callable[[], None]) -> None:
        """A checkpoint counts only once the logs up to it are written, so that a resume leaves them no gap."""
        self.record(commit)
        self.record(self.out.prune)

    def watch(self, any_rank_waits: bool) -> None:
        """Called after each round of events and decisions."""
        self.count_skipped()
        if any_rank_waits:
            self.timeline.blame(self.scheduler.bottleneck(), time.time())
        if self.plan.trainers and (self.pending or self.evaluated.sets) and self.scheduler.settled:
            self.write_pending()
        self.status.update(self.describe_work)

    def describe_work(self) -> str:
        done, total = self.micro_batches
        work = self.scheduler.describe_work()
        return f"{work}, {done}/{total} micro-batches" if work.endswith("training") else work

    def write_pending(self) -> None:
        # That nothing is left to learn from is found only after the last step's line is written.
        write = self.out.add_line if self.pending else self.out.amend_last_line
        line = (self.pending or {"step": self.step}) | self.evaluated.result()
        if self.evaluated.sets:
            say(f"evaluation at step {line['step']}: {_describe(self.evaluated)}")
            self.save_groups("eval_rollouts.jsonl", self.step, self.evaluated_groups)
        self.pending = {}
        self.evaluated = self.new_evaluation()
        self.evaluated_groups = []
        if len(line) > 1:
            self.record(write, line)
            self.view(self.trackers.log, line, self.scheduler.groups[:2])
        if time.time() - self.reported_at > REPORT_EVERY_SECONDS:
            self.report()

    def verdict(self) -> str:
        """On the run so far."""
        lines = list(self.recent_lines)
        dropped = 1 - self.outcomes["kept"] / self.outcomes.total() if self.outcomes else 0
        findings = [self.timeline.verdict(), self.timeline.empty_engines(lines)]
        if (loss := self.timeline.largest_loss()) and loss[1] == "tools":
            findings.append(_slowest_tool(lines))
        if dropped >= MANY_DROPPED:
            findings.append(f"{dropped:.0%} of the groups were generated and then dropped: see responses.txt.")
        in_thought = sum(self.ends_in_thought) / max(len(self.ends_in_thought), 1)
        if in_thought >= MANY_TRUNCATED and not self.config.thinking_budget:
            budget = self.config.max_new_tokens * 3 // 4
            findings.append(
                f"{in_thought:.0%} of the answers were truncated in mid-thought: try --thinking-budget {budget}."
            )
        return " ".join(filter(None, findings))

    def report(self) -> None:
        def write(spans: list[Span], verdict: str) -> None:
            from nanogrpo.output.report import draw

            write_atomically(self.out.path / "report.png", draw(self.out.metrics(), spans, verdict, self.plan))

        self.reported_at = time.time()
        self.view(write, list(self.timeline.recent), " ".join([*self.diagnosis.findings(), self.verdict()]))

    def close(self, was_signalled: bool) -> None:
        """Raises if the run gave up."""
        if self.examples:
            self.save_examples(self.step + 1)
        if self.plan.trainers and self.pending and not self.config.save_every:  # or a resume evaluates it
            self.evaluated = self.new_evaluation()
            self.write_pending()
        self.records.shutdown()
        if self.plan.trainers:
            spans = self.timeline.cut(time.time(), counts=False)
            self.view(append_to_trace, self.out.path / "timeline.json", spans, self.plan)
            self.report()
            self.view(self.trackers.close)
        self.views.shutdown()
        self.display.close()
        if self.write_error:
            raise self.write_error
        if self.plan.trainers:
            self.end_training(finished=not (was_signalled or self.gave_up))
        elif was_signalled:
            say(f"stopped early, so no figures are given. The samples so far are in {self.out.path / 'rollouts.jsonl'}")
        elif not self.gave_up:
            self.end_sampling()
        if self.gave_up:
            raise self.gave_up

    def end_training(self, finished: bool) -> None:
        for finding in self.diagnosis.findings():
            say(finding)
        if finished and not self.step:  # --epochs ran out
            raise UserError(self.diagnosis.describe_dropped())
        if self.guards.steps:
            say(self.verdict())
        if finished and self.nothing_is_left and self.step < self.display.total:
            say(self.diagnosis.describe_dropped())
            say(f"ended early, after step {self.step}: the model is in {self.out.path / 'model'}")
        elif finished:
            say(f"done after step {self.step}: the model is in {self.out.path / 'model'}")
        else:
            command = "the same command without --fresh" if self.config.fresh else "the same command"
            say(f"stopped: {command} goes on from step {max(checkpoint_steps(self.out.path), default=0)}")

    def end_sampling(self) -> None:
        if self.evaluated.sets and not self.guards.has_scored:
            raise UserError(f"no sample could be scored. Fix this failure: {self.guards.last_error}")
        self.out.add_line({"step": 0, **self.evaluated.result()})
        done = len(self.scheduler.evaluation) - self.scheduler.open_evaluation
        say(f"{done} prompts x {self.config.eval_samples} samples: {_describe(self.evaluated)}")
        say(f"the samples are in {self.out.path / 'rollouts.jsonl'}")


def _slowest_tool(lines: list[dict[str, Any]]) -> str:
    seconds = {key: value for line in lines for key, value in line.items() if key.startswith("tool_seconds/")}
    slowest = max(seconds, key=seconds.__getitem__, default="")
    return slowest and f"The slowest is {slowest.partition('/')[2]}, at {seconds[slowest]:.1f} s a call."


def _summarize(line: dict[str, Any]) -> str:
    """A step's metrics on one line. The first reward, length and truncated share are of dropped groups too."""
    parts = {name.removeprefix("reward/"): value for name, value in line.items() if name.startswith("reward/")}
    if "reward" in line:
        shown = {**(parts if len(parts) > 1 else {}), "batch": line["reward"]}
        in_brackets = ", ".join(f"{name} {value:.3f}" for name, value in shown.items())
        words = [f"reward {line.get('sampled_reward', line['reward']):.3f} ({in_brackets})"]
    else:  # under --loss sft
        words = [f"loss {line['loss']:.4f}", f"length {line['response_length']:.0f}"]
    formats = {
        "sampled_response_length": "length {:.0f}",
        "sampled_length_with_replies": "with replies {:.0f}",
        "sampled_cut_off_share": "truncated {:.0%}",
        "budget_reached_share": "at budget {:.0%}",
        "dropped_group_share": "dropped {:.0%}",
        "turns": "turns {:.1f}",
        "tool_calls": "calls {:.1f}",
        "entropy": "entropy {:.2f}",
        "kl": "kl {:.1e}",
        "teacher_kl": "teacher kl {:.3f}",
        "grad_norm": "grad {:.3g}",
        "logprob_gap": "gap {:.1e}",
        "max_staleness": "stale {}",
        "idle_share": "idle {:.0%}",
        "step_seconds": "{:.1f} s",
    }
    words += [text.format(line[name]) for name, text in formats.items() if name in line]
    return "  ".join(words)


def _describe(evaluated: metrics.Evaluated) -> str:
    result = evaluated.result()
    sets = []
    for name in evaluated.sets:
        prefix = f"eval/{name}/"
        values = {key.removeprefix(prefix): value for key, value in result.items() if key.startswith(prefix)}
        parts = [f"{key.removeprefix('reward/')} {values[key]:.3f}" for key in values if key.startswith("reward/")]
        words = ["no score"]
        if "reward" in values:
            words = [f"mean reward {values['reward']:.3f} +- {values['reward_stderr']:.3f}".removesuffix(" +- nan")]
        if len(parts) > 1:
            words[0] += f" ({', '.join(parts)})"
        words.append(f"response length {values['response_length']:.0f}")
        words.append(f"truncated {values['cut_off_share']:.0%}")
        words += [f"{count} prompts left out and counted as misses"] if (count := evaluated.unsampled.get(name)) else []
        words += [f"tool calls {values['tool_calls']:.2f}"] if "tool_calls" in values else []
        words += [f"error share {values['error_share']:.3f}"] if values["error_share"] else []
        words += [f"{key} {value:.3f}" for key, value in values.items() if key.startswith("pass@")]
        sets.append(f"{name}: {', '.join(words)}")
    return "; ".join(sets)
