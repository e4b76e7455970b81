"""Kernels for what hooks have taken out of canonical form. DaCe generates their maps as they stand."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from sdfg_opt.codegen import scaffold
from sdfg_opt.codegen.kernels import BLOCK_INDEX, THREAD_INDEX, digits
from sdfg_opt.codegen.nests import flattened
from sdfg_opt.codegen.sources import Kernel
from sdfg_opt.codegen.statements import FAULT_ADDRESS, Statements
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Loop
from sdfg_opt.runtime.plan import BLOCK


def extract(sdfg: Any, nodes: Sequence[Node]) -> Any:
    """An SDFG of only these top-level nodes and scopes."""
    state, region = sdfg.nodes()[0], dace.SDFG("kernel")
    region.symbols.update(sdfg.symbols)
    block = region.add_state()
    inside, memo = set(nodes), {id(sdfg): region, id(state): block}
    edges = dict.fromkeys(edge for node in nodes for edge in state.all_edges(node))
    for edge in edges:
        ends = [
            copy.deepcopy(node, memo) if node in inside else block.add_access(node.data)
            for node in (edge.src, edge.dst)
        ]
        block.add_nodes_from([node for node in ends if node not in block.nodes()])
        block.add_edge(ends[0], edge.src_conn, ends[1], edge.dst_conn, copy.deepcopy(edge.data))
    for name in {node.data for node in block.data_nodes()} | {e.data.data for e in edges if not e.data.is_empty()}:
        region.arrays[name] = copy.deepcopy(sdfg.arrays[name])
    region.reset_cfg_list()
    return region


def combined_arrays(region: Any) -> dict[str, str]:
    """The arrays that are only ever combined into, and so must start as the identity."""
    combines: dict[str, set[str | None]] = {}
    for state in region.states():
        for node in state.data_nodes():
            for edge in state.in_edges(node):
                if not edge.data.is_empty() and not _is_echo(state, edge):
                    combines.setdefault(node.data, set()).add(scopes.combine_of(edge.data.wcr))
    return {name: kind for name, kinds in combines.items() if len(kinds) == 1 and (kind := kinds.pop())}


def _is_echo(state: Any, edge: Any) -> bool:
    """Whether the edge only shows that an array which was written inside a map is visible outside it."""
    path = state.memlet_path(edge)
    ends = path[0].src, path[-1].dst
    return (
        all(isinstance(node, dace.nodes.AccessNode) for node in ends) and ends[0].data == ends[1].data and len(path) > 1
    )


def _compile_tasklet(state: Any, tasklet: Node, arrays: Arrays, device: str) -> None:
    """Turn a tasklet over our primitives into C++ over pointers. DaCe translates any other itself."""
    try:
        stores, connectors, lanes = scopes.read_tasklet(state, tasklet, arrays)
    except UnreadableError:
        return
    edges = state.all_edges(tasklet)
    if any(isinstance(node, dace.nodes.CodeNode) for edge in edges for node in {edge.src, edge.dst} - {tasklet}):
        return
    statements = Statements(device, *((lanes.param, lanes.width) if lanes else ()))
    flat = flattened(Loop("", {}, tuple(stores.values())), arrays)
    names = {node.detail: name for node, name in connectors.items()}
    names.update({store.target: edge.src_conn for edge, store in stores.items()})
    statements.pointers.update({type(at)(at.array, (arrays.offset(at),)): name for at, name in names.items()})
    for store in flat.stores:
        if store.combine:
            statements.combine_anywhere(store, shared=True)
        else:
            statements.store(store.target, statements.value(store.value))
    code = statements.code(lanes and lanes.stop - lanes.param)
    tasklet.code = dace.properties.CodeBlock(code, dace.Language.CPP)
    for edge in (edge for edge in edges if not edge.data.is_empty()):
        kind = dace.pointer(scaffold.element_type(arrays[edge.data.data].dtype))
        if edge.dst is tasklet:
            tasklet.in_connectors[edge.dst_conn] = kind
        else:
            tasklet.out_connectors[edge.src_conn] = kind
            for step in state.memlet_path(edge):
                step.data.wcr = None


def _compile_tasklets(region: Any, device: str) -> None:
    for sdfg in list(region.all_sdfgs_recursive()):
        for state in sdfg.states():
            for entry in [node for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)]:
                if scopes.body_of(state, entry) is not None:
                    scopes.rewrite_body(state, entry, scopes.without_locals)
        arrays = scopes.array_types(sdfg)
        for state in sdfg.states():
            for edge in [e for node in state.data_nodes() for e in state.out_edges(node) if _is_echo(state, e)]:
                path = state.memlet_path(edge)
                for step in path:
                    state.remove_edge_and_connectors(step)
                for step in path[:-1]:
                    state.add_nedge(step.src, step.dst, dace.Memlet())
            for node in state.nodes():
                if isinstance(node, dace.nodes.Tasklet):
                    _compile_tasklet(state, node, arrays, device)
        for name, description in sdfg.arrays.items():
            description.dtype = scaffold.element_type(arrays[name].dtype)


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
    blocks = sizes.ceil_div(sizes.product(radices.values()), BLOCK)
    mine = list(digits(BLOCK_INDEX * BLOCK + THREAD_INDEX, radices).values())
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
    for name, count, schedule in ((THREAD_INDEX, BLOCK, "GPU_ThreadBlock"), (BLOCK_INDEX, blocks, "GPU_Device")):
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


def arguments_of(region: Any) -> list[str]:
    """The arrays that the launch plan provides. The others are local to a scope."""
    outside = {
        node.data
        for state in region.states()
        for node in state.scope_children()[None]
        if isinstance(node, dace.nodes.AccessNode) and not isinstance(node.desc(region), dace.data.View)
    }
    unset = {node.data for state in region.states() for node in state.data_nodes() if not node.setzero}
    return sorted(outside | (combined_arrays(region).keys() & unset))


def generate(region: Any, label: str, arguments: Sequence[str], written: Collection[str], device: str) -> Kernel:
    """Changes `region`."""
    region.name = "kernel"
    arrays = scopes.array_types(region)
    symbols = tuple(sorted(region.free_symbols.intersection(region.symbols) - {EMPTY}))
    region.symbols[FAULT_ADDRESS] = dace.int64
    _compile_tasklets(region, device)
    for name, description in list(region.arrays.items()):
        description.lifetime = dace.AllocationLifetime.Scope
        if name in arguments:
            if isinstance(description, dace.data.Scalar):
                description = region.arrays[name] = dace.data.Array(description.dtype, [1])
            description.transient = False
            description.storage = dace.StorageType.GPU_Global if device == "cuda" else dace.StorageType.CPU_Heap
        elif device == "cuda":
            description.storage = dace.StorageType.Register
    for state in region.states():
        for node in state.data_nodes():
            node.setzero &= node.data not in arguments
    size = max((arrays[name].elements for name in arguments), key=typical, default=1)
    parameters: list[str]
    if device == "cuda":
        blocks = _spread_over_grid(region, label)
        code, parameters = f"    [[maybe_unused]] constexpr Index {EMPTY} = 0;\n{scaffold.cuda_body(region)}", []
    else:
        blocks, (code, parameters) = 0, scaffold.cpu_function(region)
    types = tuple((name, arrays[name].dtype) for name in arguments)
    return Kernel(code, tuple(parameters), types, frozenset(written), symbols, False, (size,), 16 * size, blocks)
