"""How threads can share a scatter without atomics, and so with the same result in every run and for any thread count.

Iterations that differ in a *disjoint* parameter never meet in an element, so threads split those. A scatter that has
too few of them is given one, by cutting it into fixed shares with a table each.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop, Store, param, whole_index
from sdfg_opt.ir.sizes import Size

_ENOUGH_DISJOINT = 32
"""So many disjoint iterations are two vectors, or as many rows."""
_FEWEST_UPDATES = 1 << 16
_SHARES = (32, 16, 8, 4)
_UPDATES_PER_ELEMENT = 4
"""A table pays for being filled and summed if its elements get so many updates each."""


def _decides(at: Size | None, extents: Mapping[Size, Size]) -> frozenset[Size]:
    """The parameters whose values follow from this position in one dimension."""
    split = None if at is None else indexing.terms(at, extents)
    if split is None:
        return frozenset()
    _, slopes = split
    is_scaled = len(slopes) == 1 and all(isinstance(slope, int) and slope for slope in slopes.values())
    return frozenset(slopes if is_scaled or indexing.box(Access("", (at,)), extents) else ())


def disjoint_parameters(stores: Sequence[Store], extents: Mapping[Size, Size]) -> frozenset[Size]:
    """The parameters for whose different values these stores never reach the same element."""
    found = frozenset(extents)
    for array in {store.array for store in stores}:
        dimensions = zip(*(store.target.index for store in stores if store.array == array), strict=True)
        found &= frozenset().union(*(_decides(at, extents) for at, *others in dimensions if {at} >= set(others)))
    return found


def after_coalescing(disjoint: Collection[Size], order: Sequence[Size], kept: Collection[Size]) -> list[Size]:
    """Those of the `kept` loops that stand only for disjoint ones. Each has taken in the loops just outside it."""
    found, is_pure = [], True
    for name in order:
        is_pure &= name in disjoint
        if name in kept:
            found += [name] * is_pure
            is_pure = True
    return found


def in_shares(loop: Loop, arrays: Arrays) -> list[Loop]:
    """A large scatter into a small array as three loops, not yet vectorized. Nothing for any other loop.

    for share, i:  tables[share, at(share * length + i)] += value(share * length + i)
    for share, j:  array[j] += tables[share, j]
    for i in the rest:  array[at(i)] += value(i)
    """
    store, tensor = loop.stores[0], arrays[loop.stores[0].array]
    if len(loop.stores) > 1 or not (store.combine and store.positions) or not isinstance(tensor.elements, int):
        return []
    disjoint = disjoint_parameters(loop.stores, loop.extents)
    counts = {name: typical(extent) for name, extent in loop.extents.items()}
    updates, axis = (
        sizes.product(counts.values()),
        max(counts.keys() - disjoint, key=lambda n: (counts[n], str(n)), default=None),
    )
    if (
        axis is None
        or updates < _FEWEST_UPDATES
        or sizes.product(counts[name] for name in disjoint) >= _ENOUGH_DISJOINT
    ):
        return []
    most = min(counts[axis], updates // (_UPDATES_PER_ELEMENT * max(tensor.elements, 1)))
    if not (shares := next((count for count in _SHARES if count <= most), 0)):
        return []

    # A table starts on a cache line of its own.
    strides = (sizes.ceil_div(tensor.elements, 16) * 16, *sizes.dense_strides(tensor.shape))
    tables = arrays.declare("tables", TensorType(tensor.dtype, (shares, *tensor.shape), strides))
    share, length = param(len(loop.extents)), sizes.floor_div(loop.extents[axis], shares)
    scalar = dataclasses.replace(loop, lanes=None)
    (moved,) = scalar.substitute({axis: share * length + axis}, loop.extents).stores
    into_tables = dataclasses.replace(moved, target=Access(tables, (share, *moved.target.index)))
    index = whole_index((shares, *tensor.shape))
    total = Store(Access(store.array, index[1:]), expr.read(Access(tables, index), tensor.dtype), store.combine)
    rest = scalar.substitute({axis: shares * length + axis}, loop.extents).stores
    return [
        Loop.over(loop.label, {share: shares, **loop.extents, axis: length}, [into_tables]),
        Loop.over(f"{loop.label}_total", {param(d): n for d, n in enumerate((shares, *tensor.shape))}, [total]),
        Loop.over(loop.label, {**loop.extents, axis: sizes.normal(loop.extents[axis] - shares * length)}, rest),
    ]
