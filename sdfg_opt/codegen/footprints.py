"""Checks that the maps which a hook has rearranged stay inside their arrays, and copy only what has been written.

DaCe's validation sees only what holds for all values of the parameters. So we run through the indices, one dimension at
a time, at the sizes of the first call.
"""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import sympy

from sdfg_opt.codegen import iterations
from sdfg_opt.codegen.iterations import Level
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.map_edits import Span, spans
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.sizes import Size

_MOST_POINTS = 1 << 18
_ELEMENT = sizes.symbol("element_")
_FUNCTIONS = {
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "Max": lambda *values: functools.reduce(np.maximum, values),
}
_REMEDY = "Leave that array out of local storage, or choose tiles that hold all of this dimension."

Points = dict[Size, np.ndarray]
"""Iterations, as a column of values for each symbol."""


def _evaluate(size: Size, points: Points) -> np.ndarray:
    value = eval(sizes.to_text(size), dict(_FUNCTIONS), {name.name: column for name, column in points.items()})
    return np.broadcast_to(value, len(points[_ELEMENT]))


def _run(levels: Sequence[Level], points: Points, most: int | None) -> Points:
    """Extend each point by the iterations of these levels. To keep near `most` points, leave out the middle ones."""
    for position, level in enumerate(levels):
        start, stop, step = (_evaluate(size, points) for size in (level.start, level.stop, level.step))
        counts = taken = np.maximum(-((start - stop) // step), 0)
        if most is not None:
            taken = np.minimum(counts, max(int((most / max(len(counts), 1)) ** (1 / (len(levels) - position))), 3))
        parent = np.repeat(np.arange(len(taken)), taken)
        turn = np.arange(len(parent)) - (np.cumsum(taken) - taken)[parent]
        turn += np.where(2 * turn >= taken[parent], (counts - taken)[parent], 0)
        points = {name: column[parent] for name, column in points.items()}
        points[level.param] = start[parent] + step[parent] * turn
    return points


def _behind(levels: Sequence[Level], limits: Span, known: Collection[Size]) -> list[Level] | None:
    """The levels that a range of a memlet depends on, and last that range. None if it depends on anything else."""
    found = [Level(None, _ELEMENT, *limits)]
    needed = set().union(*map(sizes.symbols_in, limits))
    for level in reversed(levels):
        if level.param in needed:
            found.insert(0, level)
            needed = needed.difference([level.param]).union(*map(sizes.symbols_in, (level.start, level.stop)))
            needed |= sizes.symbols_in(level.step)
    functions = {
        f.func.__name__ for x in found for size in (x.start, x.stop) for f in sympy.sympify(size).atoms(sympy.Function)
    }
    return found if needed <= set(known) and functions <= {"Quotient", *_FUNCTIONS} else None


class _Checker:
    def __init__(self, region: Any) -> None:
        self.region = region
        names = [sizes.symbol(name) for name in region.symbols]
        self.origin: Points = {_ELEMENT: np.zeros(1, np.int64), **{name: np.array([typical(name)]) for name in names}}
        self.accesses = []
        for state, tasklet, edge in iterations.accesses_in(region):
            levels = iterations.levels_around(state, tasklet)
            if iterations.keeps_names(state.sdfg) and all(level.most != 0 for level in levels):
                self.accesses.append((state.sdfg, tasklet, edge, levels))

    def check_bounds(self) -> None:
        for sdfg, tasklet, edge, levels in self.accesses:
            name = edge.data.data
            shape = map(scopes.from_dace, sdfg.arrays[name].shape)
            for dimension, (limits, extent) in enumerate(zip(spans(edge.data.subset), shape, strict=True)):
                behind = _behind(levels, limits, self.origin)
                if behind is None or not sizes.symbols_in(extent) <= self.origin.keys():
                    continue
                at, length = _run(behind, self.origin, _MOST_POINTS)[_ELEMENT], typical(extent)
                if len(outside := at[(at < 0) | (at >= length)]):
                    raise UnsupportedError(
                        f"Tasklet `{tasklet.label}` would reach position {outside[0]} in dimension {dimension} of "
                        f"`{name}`, which has {length} elements. If you set `divides_evenly`, the tiles must do so. "
                        f"Otherwise DaCe has misjudged what a tile touches. {_REMEDY}"
                    )

    def _levels_behind(self, edge: Any, levels: Sequence[Level]) -> set[Level] | None:
        found = [_behind(levels, limits, self.origin) for limits in spans(edge.data.subset)]
        return None if None in found else {level for each in found for level in each or () if level.entry is not None}

    def check_races(self) -> None:
        """Raise if the iterations of a parallel map read different elements, and all assign to the same one."""
        reads: dict[Any, set[Level]] = collections.defaultdict(set)
        for _, tasklet, edge, levels in self.accesses:
            if edge.dst is tasklet:
                reads[tasklet] |= self._levels_behind(edge, levels) or set()
        for sdfg, tasklet, edge, levels in self.accesses:
            is_sure = tasklet.language.name == "Python" and len(tasklet.out_connectors) == 1 and not edge.data.dynamic
            if edge.src is not tasklet or edge.data.wcr or not is_sure or edge.data.subset.num_elements() != 1:
                continue
            home, name = iterations.origin_of(sdfg, edge.data.data)
            written, owners = self._levels_behind(edge, levels), iterations.owners_of(home, name)
            for level in reads[tasklet] - written if written is not None else ():
                if level.most != 1 and level.entry not in owners and level.entry.map.schedule.name != "Sequential":
                    raise UnsupportedError(
                        f"All iterations over `{level.param}` in map `{level.entry.label}` assign to the same elements "
                        f"of `{name}`. Make that map Sequential, or give each iteration a part of its own."
                    )

    def check_written(self, home: Any, name: str) -> None:
        """Raise if some iteration of its owners reads elements of a local array that it has not written."""
        owners = iterations.owners_of(home, name)
        mine = [
            access for access in self.accesses if iterations.origin_of(access[0], access[2].data.data) == (home, name)
        ]
        if any(sdfg.arrays[edge.data.data].shape != home.arrays[name].shape for sdfg, _, edge, _ in mine):
            return
        for dimension in range(len(home.arrays[name].shape)):
            ranges = [_behind(levels, spans(edge.data.subset)[dimension], self.origin) for _, _, edge, levels in mine]
            known = [levels for levels in ranges if levels is not None]
            if len(known) < len(ranges):
                continue
            used = {level for levels in known for level in levels}
            outer = [level for entry in owners for level in iterations.levels_of(entry) if level in used]
            tiles = _run(outer, self.origin, 16)
            for tile in range(len(tiles[_ELEMENT])):
                point = {symbol: column[tile : tile + 1] for symbol, column in tiles.items()}
                read, written = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
                for (_, tasklet, edge, _), levels in zip(mine, known, strict=True):
                    inner, writes = [level for level in levels if level.entry not in owners], edge.src is tasklet
                    (written if writes else read).append(_run(inner, point, None if writes else _MOST_POINTS)[_ELEMENT])
                if len(missed := np.setdiff1d(np.concatenate(read), np.concatenate(written))):
                    raise UnsupportedError(
                        f"Position {missed[0]} in dimension {dimension} of `{name}` would be read but never written, "
                        f"since the copy of a tile covers other elements than its maps do. {_REMEDY}"
                    )


def check(region: Any, copied: Collection[tuple[Any, str]]) -> None:
    """Raise UnsupportedError for a stray access. `copied` has the local ends of copies, each after its SDFG."""
    checker = _Checker(region)
    checker.check_bounds()
    checker.check_races()
    for home, name in copied:
        checker.check_written(home, name)
