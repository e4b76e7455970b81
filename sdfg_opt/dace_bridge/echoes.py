"""Edges from an array inside a map to the same array outside it, which DaCe's transformations leave behind.

They only show that what was written inside is visible outside, but DaCe's code generator makes copies of them.
"""

from typing import Any

from sdfg_opt.dace_bridge.scopes import Edge
from sdfg_opt.dace_bridge.workarounds import dace


def is_echo(state: Any, edge: Edge) -> bool:
    path = state.memlet_path(edge)
    ends = path[0].src, path[-1].dst
    return (
        all(isinstance(node, dace.nodes.AccessNode) for node in ends) and ends[0].data == ends[1].data and len(path) > 1
    )


def remove_echoes(state: Any) -> None:
    """Replace them by empty edges, which keep the order."""
    for edge in [e for node in state.data_nodes() for e in state.out_edges(node) if is_echo(state, e)]:
        path = state.memlet_path(edge)
        for step in path:
            state.remove_edge_and_connectors(step)
        for step in path[:-1]:
            state.add_nedge(step.src, step.dst, dace.Memlet())
