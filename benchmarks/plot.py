"""Results as a picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import catalog, report
from benchmarks.results import COMPILED, EAGER, OURS, RUNTIME, Results, ratio

_COLOURS = {OURS: "#0072b2", COMPILED: "#e69f00", RUNTIME: "#999999"}


def draw(results: Results, path: Path) -> None:
    """Bars start at eager's speed, on a logarithmic axis. An ONNX file has no such speed, and is left out."""
    rows = [row for row in report.ordered(results) if EAGER in row.milliseconds]
    figure = Figure(figsize=(8, 1.6 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    shown = [1.0]
    for who, colour in _COLOURS.items():
        speeds = {at: speed for at, row in enumerate(rows) if (speed := ratio(row.milliseconds, EAGER, who))}
        if speeds:
            places = [at + (-0.2 if who == OURS else 0.2) for at in speeds]
            label = "sdfg-opt" if who == OURS else who
            bars = axes.barh(places, [speed - 1 for speed in speeds.values()], 0.4, 1, color=colour, label=label)
            axes.bar_label(bars, [f"{speed:.2f}" for speed in speeds.values()], padding=2, fontsize=7)
            shown += speeds.values()
    groups = [next(group for group, names in catalog.GROUPS.items() if row.name in names) for row in rows]
    for at in range(1, len(rows)):
        if groups[at] != groups[at - 1]:
            axes.axhline(at - 0.5, color="#cccccc", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(shown) / 1.3, max(shown) * 1.3)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("Speed as a multiple of eager PyTorch's (forward plus backward, except inference)", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(results.hardware.replace("`", ""), fontsize=7, wrap=True)
    if rows:
        figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
