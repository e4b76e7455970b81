"""Finds where a hook has a graph read an array before anything has written it.

In DaCe a sum adds to what its array holds, so its transformations may read that value first. Our arrays hold none.
"""

from collections.abc import Iterator
from typing import Any

from sdfg_opt.dace_bridge.scopes import Edge, Node
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace


def _is_written(state: Any, node: Node) -> bool:
    return any(not edge.data.is_empty() for edge in state.in_edges(node))


def _reads(edge: Edge) -> bool:
    """Whether an edge's data is used. DaCe passes a nested SDFG its results too, whether it reads them or not."""
    if isinstance(edge.dst, dace.nodes.NestedSDFG):
        return any(node.data == edge.dst_conn for _, node in _first_reads(edge.dst.sdfg))
    return not edge.data.is_empty()


def _first_reads(sdfg: Any) -> Iterator[tuple[Any, Node]]:
    """The nodes outside maps that are read with no write of their array before them, each after its state."""
    written: set[str] = set()
    for state in dace.sdfg.analysis.cfg.blockorder_topological_sort(sdfg, recursive=True):
        if isinstance(state, dace.SDFGState):
            sources = (node for node in state.source_nodes() if isinstance(node, dace.nodes.AccessNode))
            yield from ((state, n) for n in sources if n.data not in written and any(map(_reads, state.out_edges(n))))
            written.update(node.data for node in state.data_nodes() if _is_written(state, node))


def _undefined_reads(sdfg: Any) -> list[tuple[Any, Node]]:
    """The first reads, other than those of inputs and of empty arrays."""
    results = {node.data for state in sdfg.states() for node in state.data_nodes() if _is_written(state, node)}
    return [
        (state, node)
        for state, node in _first_reads(sdfg)
        if (node.data in results or node.desc(sdfg).transient) and EMPTY not in map(str, node.desc(sdfg).shape)
    ]


def check(sdfg: Any) -> None:
    """Raise ValueError for a use of an undefined value. A mere copy, as GPUTransformSDFG makes of a sum, is dropped."""
    for state, node in _undefined_reads(sdfg):
        for edge in state.out_edges(node):
            if isinstance(edge.dst, dace.nodes.AccessNode) and not isinstance(edge.dst.desc(sdfg), dace.data.View):
                state.remove_edge(edge)
                state.remove_nodes_from([end for end in (node, edge.dst) if not state.degree(end)])
    reduced = {edge.data.data for state in sdfg.states() for edge in state.edges() if edge.data.wcr}
    if undefined := {node.data for _, node in _undefined_reads(sdfg)} - reduced:
        raise ValueError(
            f"it reads `{min(undefined)}` before anything has written it. Only an array with a write-conflict "
            "resolution starts with a value, so fill any other with a map."
        )
