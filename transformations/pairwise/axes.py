"""Restates the loops of a chain over common parameters, so that equal values are equal expressions in all of them."""

import collections
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import networkx as nx

from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop
from sdfg_opt.ir.sizes import Size

Place = tuple[str, int, Size]
"""A digit of an array's dimension: the array, the dimension, and the step along it."""


class RefusalError(Exception):
    """Says why a chain is not fused."""


def _digits(loop: Loop, inside: Collection[str], arrays: Arrays) -> Iterator[tuple[Size, Place]]:
    """Each parameter that walks one of the arrays `inside`, and where."""
    accesses: list[Access] = [access for access in loop.accesses if access.array in inside]
    for access in accesses:
        if not indexing.covers(access, loop.extents, arrays[access.array].shape):
            raise RefusalError(f"`{loop.label}` takes a slice of it, shifts it or gathers from it")
        for dimension, at in enumerate(access.index):
            for name in (name for name in loop.extents if name in sizes.symbols_in(at)):
                yield name, (access.array, dimension, sizes.slope(at, name))


def _factor(whole: Size, part: Size) -> Size | None:
    """`whole / part`, if that is exact and more than 1."""
    quotient = sizes.floor_div(whole, part)
    return quotient if quotient not in (0, 1) and sizes.normal(quotient * part) == whole else None


def _split(loop: Loop, name: Size, inner: Size) -> Loop:
    fast, extents = sizes.symbol(f"{name}_fast"), {}
    for other, extent in loop.extents.items():
        extents.update({name: sizes.floor_div(extent, inner), fast: inner} if other == name else {other: extent})
    return Loop.over(loop.label, extents, loop.substitute({name: name * inner + fast}, extents).stores)


def _refined(loops: Sequence[Loop], inside: Collection[str], arrays: Arrays) -> list[Loop]:
    """Split parameters until all loops walk each array with the same digits, as after a reshape they may not."""
    loops = list(loops)
    while True:
        steps = collections.defaultdict(list)
        digits = [(at, *digit) for at, loop in enumerate(loops) for digit in _digits(loop, inside, arrays)]
        for _, _, (array, dimension, step) in digits:
            steps[array, dimension].append(step)
        splits = {
            at: (name, inner)
            for at, name, (array, dimension, step) in digits
            for other in steps[array, dimension]
            if (inner := _factor(other, step)) is not None and _factor(loops[at].extents[name], inner) is not None
        }
        if not splits:
            return loops
        for at, (name, inner) in splits.items():
            loops[at] = _split(loops[at], name, inner)


def with_common_axes(
    loops: Sequence[Loop], inside: Collection[str], arrays: Arrays
) -> tuple[list[Loop], dict[Size, Size]]:
    """The loops with one name for each axis that they all walk, and those axes' extents.

    Their other parameters, the features, are named by their extents.
    """
    loops, links = _refined(loops, inside, arrays), nx.Graph()
    for at, loop in enumerate(loops):
        links.add_edges_from(((at, name), place) for name, place in _digits(loop, inside, arrays))
    names: list[dict[Size, Size]] = [{} for _ in loops]
    axes: dict[Size, Size] = {}
    for name, extent in loops[0].extents.items():
        linked: Collection[Hashable] = nx.node_connected_component(links, (0, name)) if (0, name) in links else ()
        own = [[other for other in loop.extents if (at, other) in linked] for at, loop in enumerate(loops)]
        if any(len(found) > 1 for found in own):
            raise RefusalError("it meets its own transpose")
        if all(found and loop.extents[found[0]] == extent for found, loop in zip(own, loops, strict=True)):
            axes[axis := sizes.symbol(f"axis{len(axes)}")] = extent
            for mapping, (other,) in zip(names, own, strict=True):
                mapping[other] = axis
    kinds: dict[Size, int] = {}
    return [_renamed(loop, mapping, axes, kinds) for loop, mapping in zip(loops, names, strict=True)], axes


def _renamed(loop: Loop, names: Mapping[Size, Size], axes: Mapping[Size, Size], kinds: dict[Size, int]) -> Loop:
    names, extents = dict(names), dict(axes)
    for name, extent in loop.extents.items():
        if name not in names:
            before = sum(other not in axes and n == extent for other, n in extents.items())
            names[name] = sizes.symbol(f"feature{kinds.setdefault(extent, len(kinds))}_{before}")
            extents[names[name]] = extent
    return loop.substitute(names, extents)
