"""Brings a graph back to canonical form where a hook has only written it another way."""

import ast
from typing import Any

from sdfg_opt.dace_bridge import map_edits, scopes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import sizes
from sdfg_opt.ir.operations import Lanes

_LANE = sizes.symbol("lane")
_WIDTHS = (2, 4, 8, 16)
"""Those that both targets have."""


def as_one_state(sdfg: Any) -> None:
    """Join states that simply follow each other, and turn copies outside maps into maps."""
    if len(sdfg.nodes()) > 1:
        dace.sdfg.utils.fuse_states(sdfg)
    for state in sdfg.states():
        for edge in map_edits.copies_in(state):
            if state.entry_node(edge.dst) is None and len(state.memlet_path(edge)) == 1:
                map_edits.copy_by_map(state, edge, map_edits.ends_of_copy(state, edge), "i")


def _vector_step(tasklet: Node) -> tuple[str, int] | None:
    match tasklet.code.code:
        case [ast.Expr(ast.Call(ast.Name("lanes"), [ast.Name(param), ast.Constant(int(width)), _])), *_] if width > 1:
            return param, width
    return None


def step_by_elements(sdfg: Any) -> None:
    """Give a map that steps through its `lanes` a vector at a time, as in older saved graphs, steps of one element."""
    marked = [
        (state, node, step)
        for node, state in sdfg.all_nodes_recursive()
        if isinstance(node, dace.nodes.Tasklet) and (step := _vector_step(node))
    ]
    found = []
    for state, tasklet, (param, width) in marked:
        entry = state.entry_node(tasklet)
        while entry is not None and param not in entry.map.params:
            entry = state.entry_node(entry)
        if entry is None or entry.map.range[position := entry.map.params.index(param)][2] != width:
            continue
        # Only the memlets tell this from a strided map whose step happens to be the width.
        for subset in (edge.data.subset for edge in state.all_edges(tasklet) if not edge.data.is_empty()):
            for dimension, (first, last, _) in enumerate(subset.ranges):
                if first != last and param in map(str, first.free_symbols):
                    subset[dimension] = (first, first, 1)
                    found.append((entry.map.range, position))
    for ranges, position in found:
        ranges[position] = (*ranges[position][:2], 1)


def _mark_vectors(state: Any, tasklet: Node, width: int) -> None:
    """Put a marked map over the lanes around a tasklet whose connectors are vectors of this width."""
    scope = state.entry_node(tasklet)
    if scope is not None and scope.map.params[-1] in tasklet.free_symbols:
        raise ValueError(
            f"tasklet `{tasklet.label}` uses its position, which DaCe's Vectorization does not advance from lane to "
            "lane. Use `sdfg_opt.transformations.Vectorization`."
        )
    entry = map_edits.wrap(state, tasklet, _LANE, (0, width, 1))
    for edge in (edge for edge in state.all_edges(tasklet) if not edge.data.is_empty()):
        connectors = tasklet.in_connectors if edge.dst is tasklet else tasklet.out_connectors
        name = edge.dst_conn if edge.dst is tasklet else edge.src_conn
        if isinstance(connectors[name], dace.vector):
            connectors[name] = connectors[name].vtype
            ranges = map_edits.spans(edge.data.subset)
            index = [start + _LANE if sizes.normal(stop - start) == width else start for start, stop, _ in ranges]
            edge.data.subset, edge.data.volume = map_edits.subset_of([(at, at + 1, 1) for at in index]), 1
    if width in _WIDTHS and scopes.body_of(state, entry):
        scopes.rewrite_body(state, entry, scopes.without_locals, Lanes(_LANE, width, width))


def vectors_as_lanes(sdfg: Any) -> None:
    """Give our vectors to the tasklets that DaCe's Vectorization has given its own, which must be aligned, and which
    neither our primitives nor our CUDA kernels take.
    """
    for node, state in list(sdfg.all_nodes_recursive()):
        if isinstance(node, dace.nodes.Tasklet) and node.language == dace.Language.Python:
            kinds = [*node.in_connectors.values(), *node.out_connectors.values()]
            widths = {kind.veclen for kind in kinds if isinstance(kind, dace.vector)}
            is_elementwise = not any(isinstance(n, ast.Subscript) for line in node.code.code for n in ast.walk(line))
            if len(widths) == 1 and is_elementwise:
                _mark_vectors(state, node, widths.pop())
