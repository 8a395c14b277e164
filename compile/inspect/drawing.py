"""The figures of an inspection. Without pyplot they need no display, and a notebook shows them as they are."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import figure
from matplotlib.patches import FancyArrowPatch

from compile.inspect.contents import Node, names, shape
from runtime.platform.memory import gigabytes

_BOX, _BUFFER = "#dce9f7", "#f3ead3"


class Figure(figure.Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png")
        return file.getvalue()


def draw_graph(title: str, nodes: Sequence[Node], backends: Mapping[str, str]) -> Figure:
    """Kernels run downward. The buffers that they read are on the left, and those that they fill on the right."""
    chart = Figure(figsize=(11, 0.7 + 1.25 * len(nodes)), dpi=100, layout="constrained")
    chart.suptitle(title, parse_math=False)
    axes = chart.subplots()
    axes.set(xlim=(-1, 1), ylim=(len(nodes) - 0.5, -0.5))
    axes.axis("off")

    def box(x: float, row: int, text: str, colour: str) -> Any:
        frame = {"boxstyle": "round,pad=0.5", "facecolor": colour, "edgecolor": "0.4"}
        return axes.text(x, row, text, ha="center", va="center", fontsize=9, bbox=frame, zorder=3)

    def arrow(start: Any, end: Any, bend: float = 0) -> None:
        ends: dict[str, Any] = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch(), "zorder": 4}
        style: dict[str, Any] = {
            "arrowstyle": "-|>",
            "connectionstyle": f"arc3,rad={bend}",
            "mutation_scale": 12,
            "color": "0.3",
        }
        axes.add_patch(FancyArrowPatch(start.get_position(), end.get_position(), **ends, **style))

    rows, boxes = {node.kernel: row for row, node in enumerate(nodes)}, {}
    for row, node in enumerate(nodes):
        times = f"  × {node.calls}" * (node.calls > 1)
        weights = f", {gigabytes(node.weight_bytes)} of weights" * bool(node.weights)
        boxes[node.kernel] = box(
            0, row, f"{node.kernel}{times}\n{backends.get(node.kernel, 'torch.distributed')}{weights}", _BOX
        )
        if node.reads:
            arrow(box(-0.72, row, names(node.reads).replace(", ", "\n"), _BUFFER), boxes[node.kernel])
        if node.writes:
            arrow(boxes[node.kernel], box(0.72, row, names(node.writes).replace(", ", "\n"), _BUFFER))
    for row, node in enumerate(nodes):
        for source, values in node.sources.items():
            if distance := row - rows[source]:
                arrow(boxes[source], boxes[node.kernel], 0 if distance == 1 else 1.4 / abs(distance) ** 0.7)
            if distance == 1:
                more = f" and {len(values) - 1} more" * (len(values) > 1)
                axes.text(
                    0.015,
                    row - 0.5,
                    shape(max(values, key=lambda spec: spec.nbytes)) + more,
                    va="center",
                    fontsize=8,
                    color="0.3",
                )
    return chart


def draw_profile(title: str, rows: Sequence[Mapping[str, Any]], flops: float, bandwidth: float) -> Figure:
    chart = Figure(figsize=(12, 8), dpi=100, layout="constrained")
    chart.suptitle(title, parse_math=False)
    axes = chart.subplot_mosaic([["time", "roof"], ["error", "roof"]])
    places, kernels, colours = (
        np.arange(len(rows)),
        [row["kernel"] for row in rows],
        [f"C{n}" for n in range(len(rows))],
    )

    axes["time"].barh(places, [row["ms"] for row in rows], color=colours)
    axes["time"].set(xlabel="ms in the request")
    for key, marker, label in (("error", "o", "this package"), ("torch_error", "x", "PyTorch's own kernels")):
        if key == "error" or any(row[key] for row in rows):  # In FP32, PyTorch's own are the reference.
            axes["error"].plot([row[key] for row in rows], places, marker, label=label, clip_on=False)
    least = min((row[key] for row in rows for key in ("error", "torch_error") if row[key] > 0), default=1e-7)
    axes["error"].set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)))  # A plain log has no place for 0.
    axes["error"].set(xlabel="relative error against FP32, at the worst layer", xlim=(0, None))
    axes["error"].legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    for name in ("time", "error"):
        axes[name].set_yticks(places, kernels)
        axes[name].set_ylim(len(rows) - 0.5, -0.5)

    roof, intensities = axes["roof"], np.geomspace(0.25, 1e4, 200)
    ceiling = f"{flops / 1e9:,.0f} GFLOP/s and {bandwidth / 1e9:,.0f} GB/s, as measured"
    roof.loglog(intensities, np.minimum(flops, bandwidth * intensities) / 1e9, color="0.3", label=ceiling)
    for row, colour in zip(rows, colours, strict=True):
        if row["gflop"]:
            point = 1e3 * row["gflop"] / row["mb"], 1e3 * row["gflop"] / row["ms"]
            roof.plot(*point, "o", color=colour, label=row["kernel"])
    roof.set(xlabel="operations for each byte", ylabel="GFLOP/s")
    roof.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=3, frameon=False)
    roof.grid(alpha=0.3)
    return chart
