"""The chart of the comparison: each loader's speed as a multiple of torch's."""

from pathlib import Path

import matplotlib

matplotlib.use("Agg")
from matplotlib import pyplot

_COLOURS = {
    "robustload, import swapped": "#6aa5ea",
    "with cache=True": "#1f6fd0",
    "and our dataset": "#0b3d80",
    "torch": "#d9822b",
}


def draw(workloads: dict[str, dict[str, float]], file: Path) -> None:
    """`workloads` has the ratios to torch, by workload and then by loader."""
    columns = min(3, len(workloads))
    rows = -(-len(workloads) // columns)
    figure, grid = pyplot.subplots(
        rows, columns, figsize=(4.9 * columns, 2.1 * rows), squeeze=False
    )
    for axes in grid.flat:
        axes.set_visible(False)
    for axes, (workload, ratios) in zip(grid.flat, workloads.items(), strict=False):
        bars = axes.barh(
            list(ratios),
            list(ratios.values()),
            color=[_COLOURS.get(name, "#b4b9c0") for name in ratios],
        )
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=9)
        axes.set(visible=True, xticks=[], xlim=(0, 1.2 * max(ratios.values())))
        axes.set_title(workload, loc="right", fontweight="bold", fontsize=10)
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Whole epochs with 2 workers, as a multiple of torch's DataLoader's speed")
    figure.tight_layout()
    figure.savefig(file, dpi=100)
