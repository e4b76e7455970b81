"""Decides whether maps around maps are a scope that our schedules take: a row kernel, or a tiled scope."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import dtypes, rows, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Foreign, Operation, Scope, is_tiled
from sdfg_opt.ir.sizes import Size

LOCAL = "local"
"""The stem of the name of each local array."""
_CONDITION = "wanted"


def is_part(node: Node) -> bool:
    """Whether a node inside a map starts a part of a scope: a map, or a recurrence."""
    return isinstance(node, dace.nodes.EntryNode) or (isinstance(node, dace.nodes.NestedSDFG) and node.no_inline)


def locals_in_maps(operation: Operation) -> list[str]:
    """The local arrays that belong to the operation's SDFG. A recurrence keeps its own in a nested one."""
    if not isinstance(operation, Scope) or operation.states:
        return []
    return [*operation.locals, *(name for part in operation.body for name in locals_in_maps(part))]


def locals_among(
    state: Any, members: Sequence[Node], counts: Mapping[str, int], arrays: Arrays, params: Collection[Size]
) -> tuple[str, ...]:
    """The local arrays of a map with these members. `counts` gives each array's access nodes in the whole graph.

    They are told by their names from a row kernel's results, which also have nodes inside its map.
    """
    names = []
    for node in members:
        if isinstance(node, dace.nodes.AccessNode) and node.data.rpartition("_")[0] == LOCAL:
            description, tensor = node.desc(state.sdfg), arrays[node.data]
            ends = [
                state.entry_node(e.src) if isinstance(e.src, dace.nodes.ExitNode) else e.src
                for e in state.in_edges(node)
            ]
            ends += [e.dst for e in state.out_edges(node)]
            between_maps = all(end in members and is_part(end) for end in ends)
            private = counts[node.data] == 1 and description.transient and state.in_degree(node)
            if not (private and between_maps) or not sizes.symbols_in(tensor.span).isdisjoint(params):
                raise UnreadableError(f"`{node.data}` does not just pass from one inner map to others")
            if description.storage != dace.StorageType.Default:
                raise UnreadableError(f"`{node.data}` has a storage of its own")
            names.append(node.data)
    return tuple(names)


def _once_if_positive() -> Any:
    return dace.subsets.Range([scopes.span(0, sizes.minimum(sizes.symbol(_CONDITION), 1))])


def add_condition(state: Any, entry: Node, source: tuple[Node, str | None], when: Access, arrays: Arrays) -> None:
    """Give a map of one iteration a dynamic range, which is empty unless an element is positive."""
    entry.map.range = _once_if_positive()
    entry.add_in_connector(_CONDITION)
    state.add_edge(*source, entry, _CONDITION, scopes.whole_memlet(when.array, arrays, row=when))


def condition_of(state: Any, entry: Node, arrays: Arrays) -> Access | None:
    """The inverse of `add_condition`."""
    edge = next((edge for edge in state.in_edges(entry) if edge.dst_conn == _CONDITION), None)
    if edge is None or str(entry.map.range) != str(_once_if_positive()):
        return None
    return scopes.access_of(edge.data.data, edge.data.subset, arrays, 0)


def _is_valid_tiling(scope: Scope, arrays: Arrays) -> bool:
    """Whether its iterations are independent: they read no result of the kernel, and reduce only into locals."""
    combines = collections.defaultdict(set)
    for store in (store for loop in scope.loops for store in loop.stores):
        combines[store.array].add(store.combine)
        if store.combine and arrays[store.array].dtype in dtypes.HALVES:
            return False
    reread = any(name in scope.outputs for loop in scope.loops for name in loop.inputs)
    reread |= any(name in loop.outputs for loop in scope.loops for name in loop.inputs)
    reread |= any(when.array not in scope.inputs for when in scope.conditions)
    return not (scope.carries or reread) and all(len(kinds) == 1 for kinds in combines.values())


def check(scope: Scope, outside: Foreign, arrays: Arrays) -> None:
    """Raise UnreadableError unless the schedules take this scope. `outside` names the arrays at its map's ends."""
    if is_tiled(scope):
        ends = set(scope.inputs) <= set(outside.inputs) and set(scope.outputs) == set(outside.outputs)
        if not (ends and _is_valid_tiling(scope, arrays)):
            raise UnreadableError(f"the maps inside `{scope.label}` do not work on a tile of their own")
        return
    flat = scope.body == scope.loops
    fixed = all(sizes.symbols_in(n).isdisjoint(scope.extents) for loop in scope.loops for n in loop.extents.values())
    if not (flat and fixed and set(scope.inputs) <= set(outside.inputs) and rows.is_valid(scope, arrays)):
        raise UnreadableError(f"the maps inside `{scope.label}` are not passes over a row")
