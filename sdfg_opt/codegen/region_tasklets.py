"""Turns the tasklets in what a hook has taken out of canonical form into C++, with vectors where they are marked."""

import dataclasses
from collections.abc import Collection
from typing import Any

from sdfg_opt.codegen import iterations
from sdfg_opt.codegen.iterations import Level
from sdfg_opt.codegen.nests import flattened, reach_of
from sdfg_opt.codegen.statements import Statements, ctype
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.generated_code import element_type
from sdfg_opt.dace_bridge.map_edits import spans
from sdfg_opt.dace_bridge.scopes import Edge, Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Lanes, Loop


@dataclasses.dataclass(frozen=True)
class _Body:
    """A tasklet over our primitives, on flat arrays."""

    loop: Loop
    edges: tuple[Edge, ...]
    """The edge of each store."""
    pointers: dict[Access, str]
    mark: Lanes | None

    def is_affine_in(self, param: sizes.Size) -> bool:
        values = [node.detail for node in expr.walk(self.loop.roots) if node.op == "index"]
        return all(sizes.slope(at, param) is not None for at in (*values, *(a.index[0] for a in self.loop.accesses)))


def _read(state: Any, tasklet: Node, arrays: Arrays) -> _Body | None:
    """None for a tasklet that DaCe translates itself."""
    try:
        stores, connectors, mark = scopes.read_tasklet(state, tasklet, arrays)
    except UnreadableError:
        return None
    if any(isinstance(kind, dace.vector) for kind in tasklet.out_connectors.values()):
        return None
    edges = [edge for edge in state.all_edges(tasklet) if not edge.data.is_empty()]
    if any(isinstance(node, dace.nodes.CodeNode) for edge in edges for node in {edge.src, edge.dst} - {tasklet}):
        return None
    names = {node.detail: name for node, name in connectors.items()}
    names.update({store.target: edge.src_conn for edge, store in stores.items()})
    pointers = {Access(at.array, (arrays.offset(at),)): name for at, name in names.items()}
    return _Body(flattened(Loop("", {}, tuple(stores.values())), arrays), tuple(stores), pointers, mark)


def _vector_axis(state: Any, tasklet: Node, body: _Body) -> Level | None:
    """The level that the tasklet's mark names, if its iterations can run a vector at a time.

    Then all that the level's map holds is this tasklet, perhaps in maps whose ranges are the same for all lanes.
    """
    if body.mark is None or not set(body.loop.inputs).isdisjoint(body.loop.outputs):
        return None
    marked, node = sizes.symbols_in(body.mark.param), tasklet
    while (entry := state.entry_node(node)) is not None and len(state.scope_children()[entry]) == 2:
        levels = iterations.levels_of(entry)
        level = next((level for level in reversed(levels) if level.param in marked), None)
        if level is not None:
            around = iterations.maps_around(state, tasklet)
            limits = (size for e in around[around.index(entry) :] for limits in spans(e.map.range) for size in limits)
            is_uniform = not any(level.param in sizes.symbols_in(size) for size in limits)
            return level if is_uniform and level.step == 1 and body.is_affine_in(level.param) else None
        node = entry
    return None


def _statements(
    state: Any, tasklet: Node, body: _Body, kind: type[Statements], scalar: Collection[Node]
) -> tuple[Statements, sizes.Size | None]:
    """Empty statements for a tasklet, and how many iterations are left in a partial vector. It sets the map's step."""
    level = _vector_axis(state, tasklet, body)
    if level is None or level.entry in scalar or body.mark is None:
        return kind(), None
    width = body.mark.width if level.most is None else min(body.mark.width, 1 << max(level.most - 1, 0).bit_length())
    position = level.entry.map.params.index(level.param.name)
    level.entry.map.range[position] = (*level.entry.map.range[position][:2], scopes.to_dace(width))
    length = sizes.normal(level.stop - level.start)
    whole = width == 1 or (isinstance(length, int) and length % width == 0)
    return kind(level.param, width), None if whole else level.stop - level.param


def reach_in(region: Any, symbols: Collection[str], longest: sizes.Size) -> list[sizes.Size]:
    """Bounds on the integers that the tasklets compute from these symbols and from positions.

    A counter that no map gives a range, as in a sequential loop, is taken to run up to `longest`.
    """
    found = []
    for state, tasklet in iterations.nodes_in(region, dace.nodes.Tasklet):
        body = _read(state, tasklet, scopes.array_types(state.sdfg))
        for bound in reach_of(body.loop.roots, {}) if body else ():
            for level in reversed(iterations.levels_around(state, tasklet)):
                bound = sizes.substitute(bound, {level.param: level.stop})
            counters = (name for name in sizes.symbols_in(bound) if name.name not in symbols)
            found.append(sizes.substitute(bound, dict.fromkeys(counters, longest)))
    return found


def _element_type(dtype: str) -> Any:
    return element_type(dtype, ctype(dtype))


def compile_tasklets(
    region: Any, kind: type[Statements], parallel: Collection[Level], scalar: Collection[Node] = ()
) -> None:
    """Give each tasklet C++ over pointers. The `parallel` levels run on several threads, and the `scalar` maps keep
    one element for each iteration.
    """
    atomic = {edge for edge, levels in iterations.conflicts_in(region).items() if not levels.isdisjoint(parallel)}
    types = {sdfg: scopes.array_types(sdfg) for sdfg in region.all_sdfgs_recursive()}
    for state, tasklet in iterations.nodes_in(region, dace.nodes.Tasklet):
        arrays = types[state.sdfg]
        body = _read(state, tasklet, arrays)
        if body is None:
            continue
        statements, remaining = _statements(state, tasklet, body, kind, scalar)
        statements.pointers.update(body.pointers)
        for edge, store in zip(body.edges, body.loop.stores, strict=True):
            if store.combine:
                statements.combine_anywhere(store, shared=edge in atomic)
            else:
                statements.store(store.target, statements.value(store.value))
        tasklet.code = dace.properties.CodeBlock(statements.code(remaining), dace.Language.CPP)
        for edge in (edge for edge in state.all_edges(tasklet) if not edge.data.is_empty()):
            pointer = dace.pointer(_element_type(arrays[edge.data.data].dtype))
            if edge.dst is tasklet:
                tasklet.in_connectors[edge.dst_conn] = pointer
            else:
                tasklet.out_connectors[edge.src_conn], edge.data.wcr = pointer, None
    for sdfg, arrays in types.items():
        for name, description in sdfg.arrays.items():
            description.dtype = _element_type(arrays[name].dtype)
