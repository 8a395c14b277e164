"""The plot of the findings. Without pyplot it needs no display."""

import textwrap
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from compile.evaluate.findings import Findings
from compile.evaluate.report import describe
from compile.evaluate.statistics import Share, sweep
from runtime.media.pictures import open_picture
from runtime.media.regions import crop

_THUMBNAILS, _THUMBNAIL_SIZE = 5, (320, 320)


@mpl.rc_context({"text.parse_math": False, "font.size": 9})  # A question may hold dollar signs.
def draw(findings: Findings, path: Path) -> None:
    """Every variant's accuracy, and then the best one's probabilities, thresholds and worst mistakes."""
    best = findings.best
    heights = [0.9 + 0.4 * len(findings.variants), 3.2, *[2.0] * bool(best.mistakes)]
    figure = Figure(figsize=(11, sum(heights) + 0.4), dpi=110, layout="constrained")
    figure.suptitle(f"{findings.answers.model} on {len(best.labels):,} frames")
    rows = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    _draw_variants(rows[0].subplots(), findings)
    rows[1].suptitle(textwrap.shorten(describe(best), 140))
    spread, curve = rows[1].subplots(1, 2)
    _draw_probabilities(spread, findings)
    _draw_thresholds(curve, findings)
    if best.mistakes:
        rows[2].suptitle("Most wrong")
        for place, axes in enumerate(rows[2].subplots(1, _THUMBNAILS)):
            axes.axis("off")
            if place < len(best.mistakes):
                _draw_mistake(axes, findings, best.mistakes[place])
    figure.savefig(path)


def _draw_variants(axes: Axes, findings: Findings) -> None:
    for row, variant in enumerate(findings.variants):
        share = Share.of(findings.right(variant))
        colour = "C2" if variant is findings.best else "0.6" if findings.compare(variant).worse else "C0"
        axes.plot(share.interval, [row, row], color=colour, linewidth=2, clip_on=False)
        axes.plot(share.part / share.whole, row, "o", color=colour, clip_on=False)
    names = [textwrap.fill(f"{each.number}. {describe(each)}", 60, max_lines=2) for each in findings.variants]
    axes.set_yticks(range(len(names)), names)
    counted = "alerts right, cross-validated" if findings.by_alerts else "accuracy"
    axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel(f"{counted}, with its 95% interval" + ". Grey is worse than green" * (len(names) > 1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)


def _draw_probabilities(axes: Axes, findings: Findings) -> None:
    best = findings.best
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(best.labels))
    colours = np.where(best.positive, "C3", "C0")
    axes.scatter(best.scores, best.labels + jitter, 16, colours, alpha=0.6, linewidths=0)
    axes.set_yticks(range(len(findings.choices)), [textwrap.fill(choice, 24) for choice in findings.choices])
    axes.set(xlabel=f"each frame's probability of {findings.alert_on!r}", ylabel="label")
    axes.set_ylim(len(findings.choices) - 0.5, -0.5)
    _mark_threshold(axes, findings)


def _draw_thresholds(axes: Axes, findings: Findings) -> None:
    curve = sweep(findings.best.scores, findings.best.positive)
    for name, colour in (("precision", "C1"), ("recall", "C4")):
        values = getattr(curve, name)
        axes.step(curve.edges, [*values, values[-1]], colour, where="post", label=name)
    axes.set(xlabel="threshold, on all frames", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _mark_threshold(axes, findings)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)


def _mark_threshold(axes: Axes, findings: Findings) -> None:
    axes.set_xlim(-0.02, 1.02)
    axes.grid(axis="x", alpha=0.3)
    if (alert := findings.best.alert) and alert.above is not None:
        axes.axvline(alert.above, color="0.2", linestyle="--", label=f"above: {alert.above}")


def _draw_mistake(axes: Axes, findings: Findings, index: int) -> None:
    frame, row = findings.answers.frames[index], findings.best.probabilities[index]
    picture = crop(open_picture(frame.path), findings.best.question.region)
    picture.thumbnail(_THUMBNAIL_SIZE)
    axes.imshow(picture)
    name = frame.name[-32:].encode(errors="replace").decode()
    axes.set_title(f"{name}\n{findings.choices[row.argmax()]} ({row.max():.0%}), labelled {frame.label}", fontsize=8)
