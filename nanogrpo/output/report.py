"""report.png: the run at a glance."""

import io
import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from nanogrpo.layout import Plan
from nanogrpo.output.timeline import Span, rank_name

COLORS = {
    "generating": "#0072b2",
    "training": "#009e73",
    "syncing": "#f0e442",
    "waking": "#56b4e9",
    "sleeping": "#999999",
    "saving": "#cc79a7",
    "waiting": "#d55e00",
}
# Each panel's title, and its curves as metric and label.
PANELS = {
    "Reward": {"sampled_reward": "all samples", "reward": "trained on", "eval_reward": "evaluation"},
    "Reward by function": {},
    "Response tokens": {
        "sampled_response_length": "all samples",
        "response_length": "trained on",
        "response_length_max": "longest",
    },
    "Share truncated": {"sampled_cut_off_share": "all samples", "cut_off_share": "trained on"},
    "Entropy": {"entropy": "nats a token"},
    "KL and log-prob gap": {"kl": "KL to the reference", "logprob_gap": "gap to the sampler"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Share of groups dropped": {"dropped_group_share": "all", "flat_group_share": "flat"},
}


def draw(metrics: list[dict[str, Any]], spans: list[Span], verdict: str, plan: Plan) -> bytes:
    timeline_inches = 0.9 + 0.22 * plan.gpus
    figure = Figure(figsize=(12, 5.6 + timeline_inches), layout="constrained")
    figure.suptitle(textwrap.fill(verdict, 140), fontsize=10, x=0.01, ha="left")
    titles = list(PANELS)
    grid: Any = [titles[:4], titles[4:], ["timeline"] * 4]
    axes: Any = figure.subplot_mosaic(grid, height_ratios=[2.4, 2.4, timeline_inches])
    functions = {name: name.removeprefix("reward/") for line in metrics for name in line if name.startswith("reward/")}
    for title, curves in PANELS.items():
        _draw_curves(axes[title], title, curves or functions, metrics)
    _draw_timeline(axes["timeline"], spans, plan)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw_curves(panel: Any, title: str, curves: dict[str, str], metrics: list[dict[str, Any]]) -> None:
    lines = {}
    for name, label in curves.items():
        points = [(line["step"], line[name]) for line in metrics if line.get(name) is not None]
        if points:
            [lines[label]] = panel.plot(*zip(*points), ".-", markersize=4)
    if lines:
        for text in panel.legend(lines.values(), lines.keys(), frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)  # a reward's name is the user's text
    if not title.startswith("Reward"):
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
    panel.set_title(title, fontsize=10)
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panel.grid(alpha=0.25)


def _draw_timeline(panel: Any, spans: list[Span], plan: Plan) -> None:
    origin = min((span.start for span in spans), default=0)
    for rank in range(plan.gpus):
        shown = [span for span in spans if span.rank == rank and span.phase in COLORS]
        bars = [(span.start - origin, span.end - span.start) for span in shown]
        panel.broken_barh(bars, (rank - 0.4, 0.8), facecolors=[COLORS[span.phase] for span in shown])
    panel.set_yticks(range(plan.gpus), [rank_name(rank, plan) for rank in range(plan.gpus)])
    panel.set(xlabel="seconds", ylim=(plan.gpus - 0.5, -0.5), xmargin=0)
    legend = [Patch(color=color, label=phase) for phase, color in COLORS.items()]
    panel.legend(handles=legend, ncols=len(legend), frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
