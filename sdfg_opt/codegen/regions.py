"""Kernels for what hooks have taken out of canonical form. DaCe generates their maps as they stand."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sdfg_opt.codegen.nests import flattened
from sdfg_opt.codegen.schedule import Code, Kernel, Schedule
from sdfg_opt.codegen.statements import FAULT_ADDRESS, ctype
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.echoes import is_echo, remove_echoes
from sdfg_opt.dace_bridge.generated_code import element_type
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Loop

_COST_PER_ELEMENT = 16
"""A guess, in cycles."""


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
                if not edge.data.is_empty() and not is_echo(state, edge):
                    combines.setdefault(node.data, set()).add(scopes.combine_of(edge.data.wcr))
    return {name: kind for name, kinds in combines.items() if len(kinds) == 1 and (kind := kinds.pop())}


def _element_type(dtype: str) -> Any:
    return element_type(dtype, ctype(dtype))


def _compile_tasklet(state: Any, tasklet: Node, arrays: Arrays, target: type[Schedule]) -> None:
    """Turn a tasklet over our primitives into C++ over pointers. DaCe translates any other itself."""
    try:
        stores, connectors, lanes = scopes.read_tasklet(state, tasklet, arrays)
    except UnreadableError:
        return
    edges = state.all_edges(tasklet)
    if any(isinstance(node, dace.nodes.CodeNode) for edge in edges for node in {edge.src, edge.dst} - {tasklet}):
        return
    statements = target.statements(*((lanes.param, lanes.width) if lanes else ()))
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
        kind = dace.pointer(_element_type(arrays[edge.data.data].dtype))
        if edge.dst is tasklet:
            tasklet.in_connectors[edge.dst_conn] = kind
        else:
            tasklet.out_connectors[edge.src_conn] = kind
            for step in state.memlet_path(edge):
                step.data.wcr = None


def _compile_tasklets(region: Any, target: type[Schedule]) -> None:
    for sdfg in list(region.all_sdfgs_recursive()):
        for state in sdfg.states():
            for entry in [node for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)]:
                if scopes.body_of(state, entry) is not None:
                    scopes.rewrite_body(state, entry, scopes.without_locals)
        arrays = scopes.array_types(sdfg)
        for state in sdfg.states():
            remove_echoes(state)
            for node in state.nodes():
                if isinstance(node, dace.nodes.Tasklet):
                    _compile_tasklet(state, node, arrays, target)
        for name, description in sdfg.arrays.items():
            description.dtype = _element_type(arrays[name].dtype)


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


def generate(
    region: Any, arguments: Collection[str], written: Collection[str], target: type[Schedule], code: Callable[[], Code]
) -> Kernel:
    """Make `region` a kernel's SDFG for the target, and then have `code` generate it."""
    region.name = "kernel"
    arrays = scopes.array_types(region)
    symbols = tuple(sorted(region.free_symbols.intersection(region.symbols) - {EMPTY}))
    region.symbols[FAULT_ADDRESS] = dace.int64
    _compile_tasklets(region, target)
    for name, description in list(region.arrays.items()):
        description.lifetime = dace.AllocationLifetime.Scope
        if name in arguments:
            if isinstance(description, dace.data.Scalar):
                description = region.arrays[name] = dace.data.Array(description.dtype, [1])
            description.transient = False
            description.storage = getattr(dace.StorageType, target.storage)
        elif target.local_storage:
            description.storage = getattr(dace.StorageType, target.local_storage)
    for state in region.states():
        for node in state.data_nodes():
            node.setzero &= node.data not in arguments
    size = max((arrays[name].elements for name in arguments), key=typical, default=1)
    types = tuple((name, arrays[name].dtype) for name in arguments)
    return Kernel(code(), types, frozenset(written), symbols, False, (size,), _COST_PER_ELEMENT * size)
