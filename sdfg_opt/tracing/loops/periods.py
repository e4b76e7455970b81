"""Finds where a list of calls repeats itself."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from sdfg_opt.tracing.loops.program import FEWEST_STEPS
from sdfg_opt.tracing.trace import Call

_MOST_REPEATS = 8
"""How often the rarest operator may occur in one period."""


@dataclasses.dataclass(frozen=True)
class Run:
    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:
        return (self.stop - self.start) // self.period


def stretches(mask: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and the stop of each stretch of true elements."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)


def runs_in(calls: Sequence[Call]) -> list[Run]:
    """The stretches in which the same lines run the same operators again and again, with the most repeats first."""
    numbers: dict[tuple[str, str], int] = {}
    tokens = np.array([numbers.setdefault((call.target, call.location), len(numbers)) for call in calls], int)
    places, distances = np.argsort(tokens, kind="stable"), collections.Counter[int]()
    for skipped in range(1, _MOST_REPEATS + 1):
        later, earlier = places[skipped:], places[: max(len(places) - skipped, 0)]
        distances.update((later - earlier)[tokens[later] == tokens[earlier]].tolist())
    found = []
    for period in (
        p for p, count in distances.items() if count >= (FEWEST_STEPS - 1) and p * FEWEST_STEPS <= len(calls)
    ):
        runs = (Run(start, stop + period, period) for start, stop in stretches(tokens[period:] == tokens[:-period]))
        found += [run for run in runs if run.count >= FEWEST_STEPS]
    return sorted(found, key=lambda run: (-run.count, run.start, run.period))
