"""Times candidates against each other, and tests whether a gain is significant."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from sdfg_opt.profiling import time_funcs

LEAST_GAIN = 0.03
"""The least gain that counts. The placement of code and data moves a time by as much, however often it is measured."""
_STANDARD_ERRORS = 3
_SHORTEST_MS, _RACE_MS = 0.2, 400
_FEWEST_ROUNDS, _MOST_ROUNDS = 9, 60


@dataclasses.dataclass(frozen=True)
class Timing:
    """A mean time and its standard error, in milliseconds."""

    mean: float
    error: float

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        """Summarize times, without the outliers beyond Tukey's fences, which an interruption explains best."""
        low, _, high = statistics.quantiles(times, method="inclusive")
        kept = [time for time in times if low - 1.5 * (high - low) <= time <= high + 1.5 * (high - low)]
        return cls(statistics.fmean(kept), statistics.stdev(kept) / math.sqrt(len(kept)))

    def beats(self, other: "Timing") -> bool:
        """Whether it is significantly faster than `other`."""
        noise = max(LEAST_GAIN * other.mean, _STANDARD_ERRORS * math.hypot(self.error, other.error))
        return other.mean - self.mean > noise


def _repeat(function: Callable[[], object], count: int) -> None:
    for _ in range(count):
        function()


def race(contenders: Sequence[Callable[[], object]]) -> list[Timing]:
    """Warm up the contenders, and time them in turns. Short ones run several times for each reading of the clock."""
    first = [max(times[0], 1e-3) for times in time_funcs(contenders, warmups=1, num_iters=1)]
    count = math.ceil(_SHORTEST_MS / min(first))
    rounds = min(max(int(_RACE_MS / (count * sum(first))), _FEWEST_ROUNDS), _MOST_ROUNDS)
    repeated = [functools.partial(_repeat, contender, count) for contender in contenders]
    return [Timing.of([time / count for time in times]) for times in time_funcs(repeated, warmups=0, num_iters=rounds)]


class Parts(Protocol):
    def times(self) -> Mapping[str, float]:
        """Run once, and return the milliseconds of each part."""


def race_parts(contenders: Sequence[Parts]) -> list[dict[str, Timing]]:
    """Time the contenders in turns, and each of their parts by itself, between its real neighbours."""
    first = sum(sum(contender.times().values()) for contender in contenders)
    rounds = min(max(int(_RACE_MS / max(first, 1e-3)), _FEWEST_ROUNDS), _MOST_ROUNDS)
    series = zip(*([contender.times() for contender in contenders] for _ in range(rounds)), strict=True)
    return [{part: Timing.of([run[part] for run in runs]) for part in runs[0]} for runs in series]
