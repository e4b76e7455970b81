"""Spreads what a hook has taken out of canonical form over a grid."""

import copy
from collections.abc import Collection
from typing import Any

from sdfg_opt.codegen import regions
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.schedule import BLOCK_INDEX, THREAD_INDEX, CudaSchedule, digits
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.generated_code import cuda_body
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes


def _spread_over_grid(region: Any, label: str) -> sizes.Size:
    """Give each iteration of the outermost map a thread, and return the number of blocks."""
    states = list(region.states())
    top = [node for node in states[0].scope_children()[None] if not isinstance(node, dace.nodes.AccessNode)]
    if len(states) != 1 or len(top) != 1 or not isinstance(top[0], dace.nodes.MapEntry):
        raise UnsupportedError(f"`{label}` is not a map, so it cannot run on a GPU. Change the hook that made it.")
    state, entry = states[0], top[0]
    bounds = [tuple(map(scopes.from_dace, limits)) for limits in entry.map.range.ranges]
    radices = {
        sizes.symbol(name): sizes.ceil_div(last + 1 - first, step)
        for name, (first, last, step) in zip(entry.map.params, bounds, strict=True)
    }
    blocks = sizes.ceil_div(sizes.product(radices.values()), CUDA.block)
    mine = list(digits(BLOCK_INDEX * CUDA.block + THREAD_INDEX, radices).values())
    # The threads past the last iteration get an empty range.
    stops = [sizes.minimum(mine[0] + 1, next(iter(radices.values()))), *(at + 1 for at in mine[1:])]
    entry.map.range = dace.subsets.Range(
        [
            scopes.span(sizes.normal(first + at * step), sizes.normal(first + (stop - 1) * step + 1), step)
            for at, stop, (first, _, step) in zip(mine, stops, bounds, strict=True)
        ]
    )
    for node, _ in region.all_nodes_recursive():
        if isinstance(node, dace.nodes.MapEntry):
            node.map.schedule = dace.ScheduleType.Sequential
    exit_node = state.exit_node(entry)
    for name, count, schedule in ((THREAD_INDEX, CUDA.block, "GPU_ThreadBlock"), (BLOCK_INDEX, blocks, "GPU_Device")):
        outer = state.add_map(name.name, {name.name: f"0:{sizes.to_text(count)}"}, getattr(dace.ScheduleType, schedule))
        for position, edge in enumerate(state.in_edges(entry)):
            outer[0].add_scope_connectors(str(position))
            state.add_edge(edge.src, edge.src_conn, outer[0], f"IN_{position}", copy.deepcopy(edge.data))
            state.add_edge(outer[0], f"OUT_{position}", entry, edge.dst_conn, edge.data)
            state.remove_edge(edge)
        for position, edge in enumerate(state.out_edges(exit_node)):
            outer[1].add_scope_connectors(str(position))
            state.add_edge(outer[1], f"OUT_{position}", edge.dst, edge.dst_conn, copy.deepcopy(edge.data))
            state.add_edge(exit_node, edge.src_conn, outer[1], f"IN_{position}", edge.data)
            state.remove_edge(edge)
        state.add_nedge(outer[0], entry, dace.Memlet())
        entry, exit_node = outer
    return blocks


def generate_region(region: Any, label: str, arguments: Collection[str], written: Collection[str]) -> Kernel:
    def code() -> Code:
        blocks = _spread_over_grid(region, label)
        return Code(f"    [[maybe_unused]] constexpr Index {EMPTY} = 0;\n{cuda_body(region)}", blocks=blocks)

    return regions.generate(region, arguments, written, CudaSchedule, code)
