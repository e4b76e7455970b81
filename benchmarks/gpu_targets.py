"""What we aim for on a GPU, and how far the results meet it."""

import dataclasses
from collections.abc import Callable, Sequence

from tabulate import tabulate

from benchmarks import catalog
from benchmarks.flex import AS_FLEX
from benchmarks.results import COMPILED, FLEX, FLOOR, OURS, Result, Results, ratio
from benchmarks.workloads import KERNELS


@dataclasses.dataclass(frozen=True)
class Target:
    title: str
    least: float
    names: Sequence[str]
    figure: Callable[[Result], float | None]


TARGETS = [
    Target("Share of copy bandwidth", 0.9, list(KERNELS), lambda row: ratio(row.device_milliseconds, FLOOR, OURS)),
    Target(f"Speed against {COMPILED}", 1, catalog.ON_A_GPU, lambda row: ratio(row.milliseconds, COMPILED, OURS)),
    Target(f"Speed against {FLEX}", 0.8, list(AS_FLEX), lambda row: ratio(row.device_milliseconds, FLEX, OURS)),
]


def _verdict(target: Target, results: Results) -> list[object]:
    figures = {name: figure for name in target.names if (figure := target.figure(results[name])) is not None}
    missed = [f"{name} {figure:.3g}" for name, figure in figures.items() if figure < target.least]
    return [target.title, target.least, len(figures) - len(missed), len(target.names) - len(figures), ", ".join(missed)]


def markdown(results: Results) -> str:
    """Nothing, unless some time was taken on a GPU."""
    if not any(row.device_milliseconds for row in results.rows.values()):
        return ""
    rows = [_verdict(target, results) for target in TARGETS]
    table = tabulate(rows, ["target", "at least", "met", "not measured", "missed"], "pipe")
    legend = f"Counts of workloads. The race with {COMPILED} includes the host's time, and the others do not."
    return f"## Targets on a GPU\n\n{legend}\n\n{table}\n"
