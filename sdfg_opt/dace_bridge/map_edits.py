"""Adds maps to a state: around nodes, in place of copies, and to give an array its first value."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt.dace_bridge import scopes, tasklet_code
from sdfg_opt.dace_bridge.scopes import Edge, Node
from sdfg_opt.dace_bridge.tasklet_code import Assignment
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Lanes
from sdfg_opt.ir.sizes import Size

Span = tuple[Size, Size, Size]
"""Start, stop and step."""


def _bound(size: Any) -> Size:
    """A size of DaCe's with our symbols. A function that our sizes lack stays in it, as an unknown quantity."""
    try:
        return scopes.from_dace(size)
    except tasklet_code.UnreadableError:
        exact = size.expr if isinstance(size, dace.symbolic.SymExpr) else size
        return exact.xreplace({name: sizes.symbol(name.name) for name in exact.free_symbols})


def spans(subset: Any) -> list[Span]:
    """A range of DaCe's, with stops that are not included."""
    bounds = (map(_bound, limits) for limits in subset.ranges)
    return [(first, sizes.normal(last + 1), step) for first, last, step in bounds]


def subset_of(ranges: Sequence[Span]) -> Any:
    return dace.subsets.Range([scopes.span(*limits) for limits in ranges])


def last_of(state: Any, node: Node) -> Node:
    """The node from which the results of a map, or of any other node, leave."""
    return state.exit_node(node) if isinstance(node, dace.nodes.EntryNode) else node


def _add_map(state: Any, label: str, ranges: Mapping[Size, Span]) -> tuple[Node, Node]:
    scope = dace.nodes.Map(label, [name.name for name in ranges], subset_of(list(ranges.values())))
    ends = dace.nodes.MapEntry(scope), dace.nodes.MapExit(scope)
    state.add_nodes_from(ends)
    return ends


def wrap(state: Any, node: Node, param: Size, limits: Span, schedule: str = "Sequential") -> Node:
    """Put a map over one parameter around a node or another map, and return its entry."""
    last = last_of(state, node)
    entry, exit_node = _add_map(state, param.name, {param: limits})
    entry.map.schedule = getattr(dace.ScheduleType, schedule)
    for end, edges in ((entry, state.in_edges(node)), (exit_node, state.out_edges(last))):
        for position, edge in enumerate(edges):
            into, out_of = (None, None) if edge.data.is_empty() else (f"IN_{position}", f"OUT_{position}")
            if into:
                end.add_scope_connectors(str(position))
            state.remove_edge(edge)
            state.add_edge(edge.src, edge.src_conn, end, into, copy.deepcopy(edge.data))
            state.add_edge(end, out_of, edge.dst, edge.dst_conn, edge.data)
    if not state.out_degree(entry):
        state.add_nedge(entry, node, dace.Memlet())
    if not state.in_degree(exit_node):
        state.add_nedge(last, exit_node, dace.Memlet())
    return entry


def _element(array: str, ranges: Sequence[Span], params: Mapping[int, Size], wcr: Any = None) -> Any:
    """The memlet for the element of these ranges that `params` count to, by dimension."""
    index = [sizes.normal(start + step * params.get(d, 0)) for d, (start, _, step) in enumerate(ranges)]
    return dace.Memlet(data=array, subset=subset_of([(at, at + 1, 1) for at in index]), wcr=wcr)


def _counts(ranges: Sequence[Span]) -> dict[int, Size]:
    """By dimension, the numbers of elements other than 1."""
    counts = (sizes.ceil_div(b - a, step) if step != 1 else sizes.normal(b - a) for a, b, step in ranges)
    return {dimension: count for dimension, count in enumerate(counts) if count != 1}


def _add_elementwise(
    state: Any, label: str, stem: str, counts: Sequence[Size], value: Expr | None, dtype: str, vector_bytes: int
) -> tuple[Node, Node, Node, list[Size]]:
    """A map and its tasklet, which gives `value` or else passes `in0` on. Also returns the map's parameters."""
    params = [sizes.symbol(f"{stem}{position}") for position in range(len(counts) or 1)]
    entry, exit_node = _add_map(state, label, {name: (0, n, 1) for name, n in zip(params, counts or [1], strict=True)})
    width = vector_bytes // dtypes.itemsize(dtypes.computed_in(dtype))
    mark = tasklet_code.to_python({}, {}, Lanes(params[-1], width, counts[-1])) + "\n" if width > 1 and counts else ""
    code = "out0 = in0" if value is None else tasklet_code.to_python({"out0": Assignment(value)}, {})
    tasklet = state.add_tasklet(label, {"in0": None} if value is None else {}, {"out0": None}, mark + code)
    exit_node.add_scope_connectors("0")
    return entry, tasklet, exit_node, params


def copies_in(state: Any) -> list[Edge]:
    """The innermost edge of each path from one array to another."""

    def is_array(node: Node) -> bool:
        kinds = (dace.data.Array, dace.data.Scalar)
        return isinstance(node, dace.nodes.AccessNode) and type(node.desc(state.sdfg)) in kinds

    return [
        edge
        for edge in state.edges()
        if isinstance(edge.src, dace.nodes.AccessNode | dace.nodes.EntryNode)
        and isinstance(edge.dst, dace.nodes.AccessNode | dace.nodes.ExitNode)
        and not edge.data.is_empty()
        and is_array((path := state.memlet_path(edge))[0].src)
        and is_array(path[-1].dst)
    ]


def _unstated_end(state: Any, node: Node, stated: Sequence[Span]) -> list[Span]:
    """The elements of `node` that a copy moves, if its memlet names only those at the other end."""
    whole = [(0, scopes.from_dace(extent), 1) for extent in node.desc(state.sdfg).shape]
    written = [spans(edge.data.subset) for edge in state.in_edges(node) if edge.data.data == node.data]
    for ranges in (whole, *written):
        if list(_counts(ranges).values()) == list(_counts(stated).values()):
            return ranges
    return [(0, _counts(stated).get(d, 1), 1) for d in range(len(stated))] if len(whole) == len(stated) else whole


def ends_of_copy(state: Any, edge: Edge) -> tuple[list[Span], list[Span]]:
    """The ranges that one of `copies_in` reads and writes."""
    path, memlet = state.memlet_path(edge), edge.data
    names_source, stated = memlet.data == path[0].src.data, spans(memlet.subset)
    far = path[-1].dst if names_source else path[0].src
    other = _unstated_end(state, far, stated) if memlet.other_subset is None else spans(memlet.other_subset)
    return (stated, other) if names_source else (other, stated)


def copy_by_map(state: Any, edge: Edge, ends: Sequence[Sequence[Span]], stem: str, vector_bytes: int = 0) -> None:
    """Replace a copy with these ends by a map whose parameters begin with `stem`, unless the copy also reshapes."""
    path, memlet, (read, written) = state.memlet_path(edge), edge.data, ends
    source, target = path[0].src, path[-1].dst
    if list(_counts(read).values()) != list(_counts(written).values()):
        return
    dtype, counts = scopes.type_of(target.desc(state.sdfg)).dtype, list(_counts(read).values())
    entry, tasklet, exit_node, params = _add_elementwise(state, "copy", stem, counts, None, dtype, vector_bytes)
    entry.add_scope_connectors("0")
    state.remove_edge(edge)
    reading, writing = (dict(zip(_counts(ranges), params, strict=False)) for ranges in (read, written))
    state.add_edge(edge.src, edge.src_conn, entry, "IN_0", dace.Memlet(data=source.data, subset=subset_of(read)))
    state.add_edge(entry, "OUT_0", tasklet, "in0", _element(source.data, read, reading))
    state.add_edge(tasklet, "out0", exit_node, "IN_0", _element(target.data, written, writing, memlet.wcr))
    outside = dace.Memlet(data=target.data, subset=subset_of(written), wcr=memlet.wcr)
    state.add_edge(exit_node, "OUT_0", edge.dst, edge.dst_conn, outside)


def add_fill(state: Any, array: str, ranges: Sequence[Span], value: Expr, vector_bytes: int) -> tuple[Node, Node]:
    """Add a map that sets these elements to `value`, and return its entry and the access node that it writes."""
    counts = _counts(ranges)
    entry, tasklet, exit_node, params = _add_elementwise(
        state, "fill", "fill", list(counts.values()), value, value.dtype, vector_bytes
    )
    filled = state.add_access(array)
    state.add_nedge(entry, tasklet, dace.Memlet())
    state.add_edge(tasklet, "out0", exit_node, "IN_0", _element(array, ranges, dict(zip(counts, params, strict=False))))
    state.add_edge(exit_node, "OUT_0", filled, None, dace.Memlet(data=array, subset=subset_of(ranges)))
    return entry, filled
