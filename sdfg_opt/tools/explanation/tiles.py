"""Describes a tiled scope: its loops, the sizes of its tiles and its local arrays."""

import statistics
from collections.abc import Iterator, Mapping

from sdfg_opt.ir import sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Operation, Scope, is_tiled, loops_in
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tools.explanation.records import counted


def mean_extents(extents: Mapping[Size, Size]) -> dict[Size, float]:
    """The mean extent of each of some nested loops, outermost first. A last block may be shorter than the others."""

    def mean(extent: Size) -> float:
        name = next((name for name in reversed(list(extents)) if name in sizes.symbols_in(extent)), None)
        if name is None:
            return typical(extent)
        values = range(max(round(mean(extents[name])), 1))
        return statistics.fmean(mean(sizes.substitute(extent, {name: value})) for value in values)

    return {name: mean(extent) for name, extent in extents.items()}


def _lines(scope: Scope, arrays: Arrays, first: Mapping[Size, Size]) -> Iterator[str]:
    first = {**first, **dict.fromkeys(scope.extents, 0)}

    def counts(extents: Mapping[Size, Size]) -> str:
        return " x ".join(str(typical(sizes.substitute(extent, first))) for extent in extents.values()) or "1"

    kinds = counted(f"{arrays[name].dtype}[{', '.join(map(str, arrays[name].shape))}]" for name in scope.locals)
    order = " in order" if scope.carries else ""
    tiles = "1 tile" if counts(scope.extents) == "1" else f"{counts(scope.extents)} tiles{order}"
    head = "if the mask leaves any of it" if scope.when else f"for {tiles}"
    if scope.states:
        head = f"for {counts(scope.extents)} {next(iter(scope.extents))}s{' in reverse' * scope.reverse}"
    yield f"{head}{', with ' if kinds else ''}{', '.join(kinds)}:"
    for part in scope.body:
        extents = "".join(counts(loop.extents) for loop in loops_in(part)[:1])
        inner = _lines(part, arrays, first) if isinstance(part, Scope) else [f"{part.label} {extents}"]
        yield from (f"  {line}" for line in inner)


def tiles_of(operation: Operation, arrays: Arrays) -> list[str]:
    """A line for each scope and loop of a tiled scope, with the extents of its first tile. Others have none."""
    return list(_lines(operation, arrays, {})) if isinstance(operation, Scope) and is_tiled(operation) else []
