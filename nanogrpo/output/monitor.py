"""What a run shows and stores. It lives in the coordinator, and writes from a thread, so no GPU waits for it."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.layout import Plan
from nanogrpo.output import metrics, rollouts
from nanogrpo.output.commits import PendingCheckpoints
from nanogrpo.output.guards import Guards, warn_of_settings
from nanogrpo.output.outdir import LOGS_BEHIND, Manifest, OutDir, write_atomically
from nanogrpo.output.terminal import Display, Status, say
from nanogrpo.output.timeline import Span, Timeline, append_to_trace
from nanogrpo.output.writer import Writer
from nanogrpo.planning.advice import Advisor, with_measurements
from nanogrpo.planning.hardware import Hardware
from nanogrpo.queues import Progress
from nanogrpo.sample import Group

VERDICT_EVERY_STEPS = 10
REPORT_EVERY_SECONDS = 60


class Monitor:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        hardware: Hardware,
        out: OutDir,
        last_step: int,
        on_error: Callable[[Exception], None],
        architecture: Any = None,
    ) -> None:
        from nanogrpo.output.tracking import Trackers  # only this process pays for the import

        self.config = config
        self.plan = plan
        self.hardware = hardware
        self.out = out
        self.last_step = last_step
        self.architecture = architecture
        self.writer = Writer(on_error)
        self.recent_lines: deque[dict[str, Any]] = deque(maxlen=10)
        self.guards = Guards(config)
        self.timeline = Timeline(plan, time.time())
        self.sampled = metrics.Sampled()
        self.evaluated = metrics.Evaluated()
        self.step = out.step
        self.step_ended_at = time.time()
        self.reported_at = time.time()
        self.pending: dict[str, Any] = {}  # the last step's line, until its evaluation is in
        self.shown: list[Group] = []
        self.evaluated_groups: list[Group] = []  # kept only to be saved
        if not out.resumed:
            self.pending = {"step": 0}
        elif not any(line["step"] == out.step for line in out.metrics()):
            self.pending = dict(out.resumed.metrics)
        self.checkpoints = PendingCheckpoints(config, plan.trainers)
        self.trackers = Trackers(config, out.path, out.step + (not self.pending))
        say(f"{f'resuming from step {out.step} in' if out.resumed else 'writing to'} {out.path}")
        warn_of_settings(config)
        self.display = Display("step", out.step, last_step, live=not config.debug)
        self.status = Status(self.display)

    def later(self, write: Callable[..., Any], *args: Any) -> None:
        self.writer.log(write, *args)

    def generated(self, report: Progress, kv_tokens: int) -> None:
        self.sampled.add_progress(report, kv_tokens, self.plan.cached)

    def scored(self, group: Group) -> None:
        self.guards.check_scores(group)
        if group.position is None:
            self.evaluated.add_group(group, self.config.given_pass_reward)
            if self.config.save_rollouts:
                self.evaluated_groups.append(group)
        else:
            self.sampled.add_group(group, self.config.pilot_samples)
            self.guards.check_group(group)

    def trained(self, step: int, cursor: int, groups: list[Group], stats: dict[str, float] | None, at: float) -> None:
        spans = self.timeline.cut(at, counts=stats is not None)
        self.later(append_to_trace, self.out.path / "timeline.json", spans, self.plan)
        seconds = at - self.step_ended_at
        self.step_ended_at = at
        if stats is None:
            self.display.start_clock()
            return
        self.guards.check_step(step, stats)
        flops = stats.pop("flops")
        line = {"step": step, **metrics.of_batch(step, groups), **stats, **self.sampled.result()}
        line |= metrics.of_time(spans, seconds, line, flops, self.plan, self.hardware.flops)
        self.step = step
        self.pending = line
        self.recent_lines.append(line)
        self.shown = groups[:2]
        self.sampled = metrics.Sampled()
        self.checkpoints.trained(step, cursor, line)
        if self.config.save_rollouts:
            self.save_groups("rollouts.jsonl", step, groups)
        self.status.say(f"step {step}/{self.last_step}  {_summarize(line)}  {self.display.advance(step)}")
        if step % VERDICT_EVERY_STEPS == 0 and step < self.last_step:
            self.later(lambda verdict: say(verdict()), self.verdict())

    def save_groups(self, name: str, step: int, groups: list[Group]) -> None:
        for group in groups:
            self.later(rollouts.append, self.out.path / name, step, group)

    def write_pending(self) -> None:
        line = self.pending | self.evaluated.result()
        if self.evaluated.sets:
            say(f"evaluation at step {line['step']}: {_describe(self.evaluated)}")
            self.save_groups("eval_rollouts.jsonl", self.step, self.evaluated_groups)
        self.pending = {}
        self.evaluated = metrics.Evaluated()
        self.evaluated_groups = []
        if len(line) > 1:
            self.writer.record(self.out.append, "metrics.jsonl", [line])
            self.later(self.trackers.log, line, self.shown)
        if time.time() - self.reported_at > REPORT_EVERY_SECONDS:
            self.report()

    def saved(self, step: int, checksums: dict[str, int]) -> None:
        if manifest := self.checkpoints.saved(step, checksums):
            self.writer.record(self.publish, manifest)

    def publish(self, manifest: Manifest) -> None:
        if not self.writer.error:  # or a log might lack lines that a resume would never write again
            self.out.publish(manifest, ahead_of_logs=self.writer.hurry.is_set())
            self.out.prune()

    def verdict(self) -> Callable[[], str]:
        """On the run so far. Planning its advice takes a moment, so that is left to whoever calls the result."""
        timeline = copy.copy(self.timeline)
        timeline.seconds = dict(timeline.seconds)
        lines = list(self.recent_lines)
        if not self.architecture:
            return timeline.verdict
        measured = with_measurements(self.config, lines, self.config.pilot_samples or self.config.group_size)
        advisor = Advisor(measured, self.architecture, self.hardware, self.plan)

        def advise(loss: str, share: float) -> str:
            return (_slowest_tool(lines) if loss == "tools" else "") + advisor.against(loss, share)

        return lambda: " ".join(filter(None, [timeline.verdict(advise), timeline.empty_engines(lines, advise)]))

    def report(self) -> None:
        def write(spans: list[Span], verdict: Callable[[], str]) -> None:
            from nanogrpo.output.report import draw

            write_atomically(self.out.path / "report.png", draw(self.out.metrics(), spans, verdict(), self.plan))

        self.reported_at = time.time()
        self.later(write, list(self.timeline.recent), self.verdict())

    def close(self, finished: bool) -> None:
        if self.pending and not self.config.save_every:  # otherwise a resume evaluates this step, and writes it then
            self.evaluated = metrics.Evaluated()
            self.write_pending()
        self.later(
            append_to_trace, self.out.path / "timeline.json", self.timeline.cut(time.time(), counts=False), self.plan
        )
        self.writer.records.shutdown()
        self.later((self.out.path / LOGS_BEHIND).unlink, True)
        self.report()
        self.later(self.trackers.close)
        self.writer.logs.shutdown()
        self.display.close()
        if self.writer.error:
            raise self.writer.error
        if finished and not self.step:
            raise self.guards.nothing_to_learn()
        if self.guards.steps:
            say(self.verdict()())
        steps = self.out.checkpoint_steps()
        if finished:
            say(f"done after step {self.step}: the model is in {self.out.path / 'model'}")
        else:
            command = "the same command without --fresh" if self.config.fresh else "the same command"
            say(f"stopped: {command} goes on from step {steps[-1] if steps else 0}")


class SamplingMonitor:
    """For rollout.py. Every --prompts-per-step groups get a step's number, so that --replay can take the file."""

    def __init__(self, config: Config, out: OutDir, prompts: int) -> None:
        self.config = config
        self.out = out
        self.prompts = prompts
        self.done = 0
        self.guards = Guards(config)
        self.evaluated = metrics.Evaluated()
        self.display = Display("prompt", 0, prompts, live=not config.debug)
        self.status = Status(self.display)

    def scored(self, group: Group) -> None:
        self.guards.check_scores(group)
        self.evaluated.add_group(group, self.config.given_pass_reward)
        rollouts.append(self.out.path / "rollouts.jsonl", 1 + self.done // self.config.prompts_per_step, group)
        self.done += 1
        left = self.display.advance(self.done)
        if self.done % max(self.prompts // 10, 20) == 0 and self.done < self.prompts:
            self.status.say(f"{self.done}/{self.prompts} prompts  {left}")

    def close(self) -> None:
        self.display.close()
        result = self.evaluated.result()
        if result and math.isnan(result["eval_reward"]):
            raise UserError(f"no sample could be scored. Fix the reward, which says: {self.guards.last_error}")
        self.out.append("metrics.jsonl", [{"step": 0, **result}])
        say(f"{self.done} prompts x {self.config.group_size} samples: {_describe(self.evaluated)}")
        say(f"the samples are in {self.out.path / 'rollouts.jsonl'}")


def _slowest_tool(lines: list[dict[str, Any]]) -> str:
    seconds = {key: value for line in lines for key, value in line.items() if key.startswith("tool_seconds/")}
    slowest = max(seconds, key=seconds.__getitem__, default="")
    return slowest and f"The slowest is {slowest.partition('/')[2]}, at {seconds[slowest]:.1f} s a call. "


def _summarize(line: dict[str, Any]) -> str:
    """A step's metrics on one line. The reward in brackets is of all samples, those of dropped groups too."""
    words = [f"reward {line['reward']:.3f}"]
    if "sampled_reward" in line:
        parts = {name.removeprefix("reward/"): value for name, value in line.items() if name.startswith("reward/")}
        shown = {"all": line["sampled_reward"], **(parts if len(parts) > 1 else {})}
        words[0] += f" ({', '.join(f'{name} {value:.3f}' for name, value in shown.items())})"
    formats = {
        "response_length": "length {:.0f}",
        "cut_off_share": "cut off {:.0%}",
        "tool_calls": "calls {:.1f}",
        "entropy": "entropy {:.2f}",
        "kl": "kl {:.1e}",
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
        words = [f"mean reward {values['reward']:.3f}"] if "reward" in values else []
        if words and len(parts) > 1:
            words[0] += f" ({', '.join(parts)})"
        words.append(f"response length {values['response_length']:.0f}")
        words += [f"tool calls {values['tool_calls']:.2f}"] if "tool_calls" in values else []
        words += [f"error share {values['error_share']:.3f}"] if values["error_share"] else []
        words += [f"{key} {value:.3f}" for key, value in values.items() if key.startswith("pass@")]
        sets.append(f"{name}: {', '.join(words)}")
    return "; ".join(sets)
