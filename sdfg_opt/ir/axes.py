"""Follows an axis, such as time or the batch, through the loops and arrays that have it."""

from collections.abc import Iterable, Mapping

from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Loop
from sdfg_opt.ir.sizes import Size


def dimension_of(name: Size, access: Access) -> int | None:
    """The dimension that is indexed by just this parameter, if no other index uses it."""
    using = [d for d, at in enumerate(access.index) if at is not None and name in sizes.symbols_in(at)]
    return using[0] if len(using) == 1 and access.index[using[0]] == name else None


def parameter_along(loop: Loop, dimensions: Mapping[str, int], extent: Size) -> Size | None:
    """The parameter that alone walks all of these dimensions, wherever the loop uses one of their arrays."""
    known = [access for access in loop.accesses if access.array in dimensions]
    name = known[0].index[dimensions[known[0].array]] if known else None
    fits = all(dimension_of(name, access) == dimensions[access.array] for access in known)
    return name if name in loop.extents and loop.extents[name] == extent and fits else None


def followed(
    loops: Iterable[Loop], dimensions: Mapping[str, int], extent: Size, ties: Iterable[tuple[str, str]] = ()
) -> tuple[dict[Loop, Size], dict[str, int]] | None:
    """Each loop's parameter for an axis, and each stored array's dimension for it, given some of those dimensions.

    The two arrays of a tie have it in the same dimension. None unless all loops are independent along the axis.
    """
    dimensions, loops, ties = dict(dimensions), list(loops), list(ties)
    found: dict[Loop, Size] = {}
    known = -1
    while known < (known := len(found) + len(dimensions)):
        for tie in ties:
            if shared := [dimensions[name] for name in tie if name in dimensions]:
                dimensions = dict.fromkeys(tie, shared[0]) | dimensions
        for loop in (loop for loop in loops if loop not in found):
            if (name := parameter_along(loop, dimensions, extent)) is not None:
                found[loop] = name
                for store in loop.stores:
                    if (dimension := dimension_of(name, store.target)) is None:
                        return None
                    dimensions.setdefault(store.array, dimension)
    agree = all(parameter_along(loop, dimensions, extent) is not None for loop in loops)
    return (found, dimensions) if agree and all(dimensions.get(a, -1) == dimensions.get(b) for a, b in ties) else None


def with_symbols(loop: Loop, symbols: Mapping[Size, Size]) -> Loop:
    """One iteration of a loop along some of its parameters, each of which becomes a free symbol."""
    rest = {name: extent for name, extent in loop.extents.items() if name not in symbols}
    return Loop.over(loop.label, rest, loop.substitute(symbols, rest).stores)
