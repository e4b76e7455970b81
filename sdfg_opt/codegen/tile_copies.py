"""Fits the copy of a tile, and the local array that holds it, to the elements that the maps really touch.

DaCe takes both from a memlet that only estimates them. It can lose the end of the last tile, and is wrong for an index
with a remainder or with terms of both signs.
"""

from collections.abc import Sequence
from typing import Any

import sympy

from sdfg_opt.codegen import iterations
from sdfg_opt.codegen.iterations import Level
from sdfg_opt.dace_bridge import map_edits, scopes
from sdfg_opt.dace_bridge.map_edits import Span
from sdfg_opt.dace_bridge.scopes import Edge
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size


class _UnknownBoundError(Exception):
    pass


def _extreme(size: Size, level: Level, highest: bool) -> Size:
    """A bound on `size` over the iterations of a level, by interval arithmetic."""
    if level.param not in sizes.symbols_in(size):
        return size
    if size == level.param:
        return level.stop - 1 if highest else level.start
    if isinstance(size, sympy.Add | sympy.Min | sympy.Max):
        return size.func(*(_extreme(argument, level, highest) for argument in size.args))
    if isinstance(size, sizes.Quotient) and level.param not in sizes.symbols_in(size.args[1]):
        return sizes.floor_div(_extreme(size.args[0], level, highest), size.args[1])
    factor, rest = size.as_independent(level.param, as_Add=False)
    if factor != 1 and (factor.is_nonnegative or factor.is_nonpositive):
        return factor * _extreme(rest, level, highest == bool(factor.is_nonnegative))
    raise _UnknownBoundError


def _hull(accesses: Sequence[tuple[Span, Sequence[Level]]]) -> tuple[Size, Size]:
    """The first position that any of these ranges takes over its levels, and one past the last."""
    starts, stops = [], []
    for (start, stop, _), levels in accesses:
        for level in reversed(levels):
            start, stop = sizes.normal(_extreme(start, level, False)), sizes.normal(_extreme(stop, level, True))
        starts.append(start)
        stops.append(stop)
    return sizes.minimum(*starts), sizes.maximum(*stops)


def resize(sdfg: Any, name: str, shape: tuple[Size, ...]) -> None:
    """Make a local array dense with this shape, in the nested SDFGs that take it too."""
    new = scopes.descriptor(TensorType("bool", shape, sizes.dense_strides(shape)), True)
    for inner in sdfg.all_sdfgs_recursive():
        for alias in (alias for alias in inner.arrays if iterations.origin_of(inner, alias) == (sdfg, name)):
            same = inner.arrays[alias]
            same.shape, same.strides, same.total_size = new.shape, new.strides, new.total_size


def _fit(state: Any, edge: Edge, name: str, near: list[Span], far: list[Span], far_shape: Sequence[Size]) -> None:
    """Change the ranges of a copy at its local end, which is the array `name`, and at the other."""
    sdfg, owners = state.sdfg, iterations.owners_of(state.sdfg, name)
    everything = [
        (inner, tasklet, access)
        for inner, tasklet, access in iterations.accesses_in(sdfg)
        if iterations.origin_of(inner.sdfg, access.data.data) == (sdfg, name)
    ]
    is_inward = isinstance(edge.dst, dace.nodes.AccessNode)
    served = [
        (
            map_edits.spans(access.data.subset),
            [x for x in iterations.levels_around(inner, node) if x.entry not in owners],
        )
        for inner, node, access in everything
        if (access.dst is node if is_inward else access.src is node and bool(access.data.wcr) >= bool(edge.data.wcr))
    ]
    shape = list(scopes.type_of(sdfg.arrays[name]).shape)
    alike = all(inner.sdfg.arrays[e.data.data].shape == sdfg.arrays[name].shape for inner, _, e in everything)
    if not (served and alike and all(iterations.keeps_names(inner.sdfg) for inner, _, _ in everything)):
        return
    known = {*map(sizes.symbol, sdfg.symbols), *(level.param for o in owners for level in iterations.levels_of(o))}
    for dimension, extent in enumerate(far_shape):
        try:
            start, stop = _hull([(ranges[dimension], levels) for ranges, levels in served])
        except _UnknownBoundError:
            continue
        if (near[dimension][2], far[dimension][2]) != (1, 1) or not sizes.symbols_in(start + stop) <= known:
            continue
        offset = sizes.normal(far[dimension][0] - near[dimension][0])
        if any(sympy.sympify(size).has(sizes.Quotient) for ranges, _ in served for size in ranges[dimension]):
            start, stop = sizes.maximum(start + offset, 0) - offset, sizes.minimum(stop + offset, extent) - offset
        base = 0
        # Where a hook fills the array itself, that map has fixed its shape.
        if len(served) == len(everything):
            most = iterations.upper_bound(stop - start)
            if most is None:
                base, shape[dimension] = sizes.normal(-offset), extent
            else:
                base = start
                shape[dimension] = max(most, shape[dimension]) if isinstance(shape[dimension], int) else most
        for _, _, access in everything if base != 0 else ():
            first, last, step = map_edits.spans(access.data.subset)[dimension]
            access.data.subset[dimension] = scopes.span(sizes.normal(first - base), sizes.normal(last - base), step)
        near[dimension] = (sizes.normal(start - base), sizes.normal(stop - base), 1)
        far[dimension] = (sizes.normal(start + offset), sizes.normal(stop + offset), 1)
    if tuple(shape) != scopes.type_of(sdfg.arrays[name]).shape:
        resize(sdfg, name, tuple(shape))


def replace_by_maps(region: Any, vector_bytes: int) -> list[tuple[Any, str]]:
    """Turn each copy into a map. Returns the local arrays at their ends, each after its SDFG."""
    copies = [
        (s, edge) for sdfg in region.all_sdfgs_recursive() for s in sdfg.states() for edge in map_edits.copies_in(s)
    ]
    nodes = {edge: edge.dst if isinstance(edge.dst, dace.nodes.AccessNode) else edge.src for _, edge in copies}
    # A tile of a tile comes first, since its copy is among what touches the larger one.
    copies.sort(key=lambda copy: -len(iterations.maps_around(copy[0], nodes[copy[1]])))
    local = []
    for state, edge in copies:
        node, path = nodes[edge], state.memlet_path(edge)
        ends = map_edits.ends_of_copy(state, edge)
        if isinstance(node, dace.nodes.AccessNode) and node.desc(state.sdfg).transient and len(path) > 1:
            near, far = ends[::-1] if node is edge.dst else ends
            other = scopes.type_of((path[0].src if node is edge.dst else path[-1].dst).desc(state.sdfg))
            is_only = [mine.data for mine in nodes.values() if isinstance(mine, type(node))].count(node.data) == 1
            if is_only and len(scopes.type_of(node.desc(state.sdfg)).shape) == len(other.shape):
                _fit(state, edge, node.data, near, far, other.shape)
            local.append((state.sdfg, node.data))
        map_edits.copy_by_map(state, edge, ends, "copy", vector_bytes)
    return local
