"""Fair timing of several functions against each other."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from tabulate import tabulate

__all__ = ["print_time_statistics", "time_funcs"]


def _milliseconds(function: Callable[[], object]) -> float:
    if not torch.cuda.is_initialized():
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1e3
    begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    begin.record()
    function()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end)


def time_funcs(
    funcs: Sequence[Callable[[], object]],
    func_names: Sequence[str] | None = None,
    warmups: int = 5,
    num_iters: int = 100,
) -> list[list[float]]:
    """Time functions, and return for each the milliseconds of each of its `num_iters` calls.

    The functions take turns, each round starting one further on, so that a drift in the machine's speed falls on all
    alike. Each mostly follows the one listed before it, and finds the caches as that left them, which matters for
    calls of a few microseconds. Once CUDA is in use, device events do the timing.
    """
    names = [f"function {at}" for at in range(len(funcs))] if func_names is None else func_names
    if len(names) != len(funcs):
        raise ValueError(f"There are {len(funcs)} functions but {len(names)} names. Give one name for each.")
    if warmups < 0 or num_iters < 1:
        raise ValueError(f"`warmups` must be at least 0 and `num_iters` at least 1, not {warmups} and {num_iters}.")
    times: list[list[float]] = [[] for _ in funcs]
    for turn in range(warmups + num_iters):
        for position in ((turn + step) % len(funcs) for step in range(len(funcs))):
            try:
                times[position].append(_milliseconds(funcs[position]))
            except Exception as error:
                error.add_note(f"This happened while timing {names[position]}.")
                raise
    return [series[warmups:] for series in times]


def print_time_statistics(times: Sequence[Sequence[float]], names: Sequence[str]) -> None:
    """Print a table of what `time_funcs` returned, with each median as a multiple of the smallest."""
    if len(names) != len(times):
        raise ValueError(f"There are {len(times)} series but {len(names)} names. Give one name for each.")
    best = min(map(statistics.median, times), default=0)
    summaries = (min, statistics.median, statistics.fmean, statistics.pstdev, max)
    rows = [
        [name, *(summary(series) for summary in summaries), statistics.median(series) / best if best else 1.0]
        for name, series in zip(names, times, strict=True)
    ]
    print(tabulate(rows, ["ms", "min", "median", "mean", "std", "max", "x fastest"], floatfmt=".3f"))
