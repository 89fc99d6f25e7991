"""What a training run adds to monitor.py: a line of metrics for each step, the timeline, the report and the verdict."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from nanogrpo.checkpoint import checkpoint_folder, checkpoint_steps, write_atomically
from nanogrpo.data.skip_flat import FlatPrompts
from nanogrpo.errors import UserError
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.diagnosis import Diagnosis
from nanogrpo.output.guards import check_engines
from nanogrpo.output.lines import describe_evaluation, describe_step
from nanogrpo.output.monitor import Monitor, Sources
from nanogrpo.output.outdir import OutDir, keep_checkpoint
from nanogrpo.output.terminal import say
from nanogrpo.output.timeline import Span, Timeline, append_to_trace, bottleneck
from nanogrpo.planning.checks import warn_of_settings
from nanogrpo.queues import Progress
from nanogrpo.sample import Group
from nanogrpo.scheduler import Scheduler

VERDICT_EVERY_STEPS = 10
REPORT_EVERY_SECONDS = 60
OF_SAMPLING = "reward", "logprob_gap", "far_ratio_share", "masked_share", "clip_share", "max_staleness"


class TrainingMonitor(Monitor):
    def __init__(
        self,
        scheduler: Scheduler,
        out: OutDir,
        sources: Sources,
        on_error: Callable[[Exception], None],
        peak_flops: float | None = None,
        flat_prompts: FlatPrompts | None = None,
    ) -> None:
        from nanogrpo.output.tracking import Trackers  # only a training run pays for the import

        super().__init__(scheduler, out, sources, on_error)
        config = self.config
        self.plan = scheduler.plan
        self.peak_flops = peak_flops
        self.flat_prompts = flat_prompts
        self.views = ThreadPoolExecutor(1)  # trace, report and trackers, for which no checkpoint waits
        self.failed_views = False
        self.diagnosis = Diagnosis(config, self.checkpoint_before)
        self.timeline = Timeline(self.plan, time.time())
        self.new_sampled = partial(metrics.Sampled, config, sources.functions, self.lowest_rewards)
        self.sampled = self.new_sampled()
        self.evaluated_groups: list[Group] = []  # kept only to be saved
        self.examples: dict[str | None, Group] = {}  # since the last step, one for each outcome
        self.recent_lines: deque[dict[str, Any]] = deque(maxlen=10)
        self.shown: dict[str, Any] = {}  # the newest of each figure of sampling; a step may have scored nothing
        self.step = out.step
        self.step_ended_at = self.reported_at = time.time()
        self.pending: dict[str, Any] = {}  # the last step's line, until its evaluation is in
        logged = [line for line in out.metrics() if line["step"] == out.step]
        if not out.resumed:
            self.pending = {"step": 0}
        elif not logged:
            self.pending = dict(out.resumed.metrics)
        if any("eval_reward" in line for line in logged):
            scheduler.skip_evaluation()
        self.trackers = Trackers(config, out.path, out.step + (not self.pending))
        say(f"{f'resuming from step {out.step} in' if out.resumed else 'writing to'} {out.path}")
        warn_of_settings(config)
        self.show("step", out.step, scheduler.last_step)

    def view(self, write: Callable[..., Any], *args: Any) -> None:
        self.views.submit(write, *args).add_done_callback(self._warn_of_failure)

    def _warn_of_failure(self, view: Future[Any]) -> None:
        if view.exception() and not self.failed_views:
            self.failed_views = True
            say(f"warning: the report, the timeline or a tracker failed: {view.exception()!r}. The run goes on.")

    def entered(self, rank: int, phase: str, at: float) -> None:
        self.timeline.enter(rank, phase, at)

    def generated(self, report: Progress, kv_tokens: int) -> None:
        super().generated(report, kv_tokens)
        self.sampled.add_progress(report, kv_tokens, self.plan.cached)

    def checked(self, gaps: dict[int, float]) -> None:
        self.guard(check_engines, gaps, self.config, self.plan)

    def add_group(self, group: Group) -> None:
        if group.position is None:
            self.evaluated.add_group(group)
            self.evaluated_groups += [group] * self.config.save_rollouts
            return
        self.sampled.add_group(group)
        if self.flat_prompts:
            self.flat_prompts.scored(group)
        self.examples[group.outcome] = group
        self.guards.count_failures(group)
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
        self.status.say(f"step {step}/{last_step}  {describe_step(self.shown | line)}  {self.display.advance(step)}")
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
        self.count_skipped()
        if any_rank_waits:
            self.timeline.blame(bottleneck(self.scheduler), time.time())
        if (self.pending or self.evaluated.sets) and self.scheduler.settled:
            self.write_pending()
        super().watch(any_rank_waits)

    def write_pending(self) -> None:
        # That nothing is left to learn from is found only after the last step's line is written.
        write = self.out.add_line if self.pending else self.out.amend_last_line
        line = (self.pending or {"step": self.step}) | self.evaluated.result()
        if self.evaluated.sets:
            say(f"evaluation at step {line['step']}: {describe_evaluation(self.evaluated)}")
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
        """On the use of time so far."""
        return " ".join([*self.timeline.findings(list(self.recent_lines)), *self.diagnosis.waste()])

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
        if self.pending and not self.config.save_every:  # or a resume evaluates it
            self.evaluated = self.new_evaluation()
            self.write_pending()
        self.records.shutdown()  # the report reads them
        spans = self.timeline.cut(time.time(), counts=False)
        self.view(append_to_trace, self.out.path / "timeline.json", spans, self.plan)
        self.report()
        self.view(self.trackers.close)
        self.views.shutdown()
        super().close(was_signalled)
        self.sum_up(finished=not (was_signalled or self.gave_up))
        if self.gave_up:
            raise self.gave_up

    def sum_up(self, finished: bool) -> None:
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
