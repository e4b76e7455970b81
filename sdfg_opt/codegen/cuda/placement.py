"""Finds the local arrays of a recurrence that can stay on the chip."""

import collections
import dataclasses
from collections.abc import Collection, Hashable

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir.sizes import Size


def _joined(walks: list[tuple[Size, Size]]) -> tuple[tuple[Size, Size], ...]:
    """Nested loops, each an extent and a stride, with those that continue each other as one."""
    found = walks[:1]
    for extent, stride in walks[1:]:
        continues = found[-1][1] == sizes.normal(extent * stride)
        found.append((sizes.normal(found.pop()[0] * extent) if continues else extent, stride))
    return tuple(found)


def in_registers(flat: FlatScope) -> set[str]:
    """The arrays of which each thread only ever uses one element, since all loops deal them out alike."""
    ways: dict[str, set[Hashable]] = collections.defaultdict(set)
    for loop in flat.scope.loops if flat.scope.all_states else ():
        for store in loop.stores:
            reads = (node.detail for node in expr.walk(store.roots) if node.op == "read")
            for access in (store.target, *reads):
                split = indexing.terms(access.index[0], loop.extents) if len(access.index) == 1 else None
                is_own = split and split[0] == 0 and split[1].keys() == loop.extents.keys() <= store.target.symbols
                way = split and _joined([(extent, split[1].get(name, 0)) for name, extent in loop.extents.items()])
                ways[access.array].add(way if is_own and not store.positions else None)
    # The arrays of a state are copied into each other.
    groups = [[name for name in dataclasses.astuple(state) if name] for state in flat.scope.all_states]
    for names in groups * len(groups):
        ways.update(dict.fromkeys(names, set().union(*(ways[name] for name in names))))
    small = (n for n in flat.scope.all_locals if isinstance(span := flat.arrays[n].span, int) and span <= CUDA.block)
    return {name for name in small if len(ways[name]) == 1 and None not in ways[name]}


def in_shared_memory(flat: FlatScope, others: Collection[str]) -> set[str]:
    """As many of the remaining arrays as fit, the smallest first."""
    names = (name for name in flat.scope.all_locals if flat.scope.all_states and name not in others)
    needs = {name: flat.arrays[name].span * dtypes.itemsize(flat.arrays[name].dtype) for name in names}
    found, room = set(), CUDA.shared_bytes
    for name in sorted((name for name, size in needs.items() if isinstance(size, int)), key=needs.__getitem__):
        if (room := room - needs[name]) >= 0:
            found.add(name)
    return found
