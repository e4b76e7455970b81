"""Reads the tasklets inside one map as stores, and writes stores as tasklets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from sdfg_opt.dace_bridge import tasklet_code
from sdfg_opt.dace_bridge.tasklet_code import Assignment, UnreadableError
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access, Expr, read, rewrite, walk
from sdfg_opt.ir.operations import Arrays, Lanes, Store
from sdfg_opt.ir.primitives import cast
from sdfg_opt.ir.sizes import Size

Node = Any
Edge = Any

WCR = {
    "add": "lambda a, b: a + b",
    "mul": "lambda a, b: a * b",
    "maximum": "lambda a, b: max(a, b)",
    "minimum": "lambda a, b: min(a, b)",
}


@functools.lru_cache(maxsize=1 << 16)
def to_dace(size: Size) -> Any:
    return dace.symbolic.pystr_to_symbolic(sizes.to_text(size))


@functools.lru_cache(maxsize=1 << 16, typed=True)
def from_dace(size: Any) -> Size:
    try:
        exact = size.expr if isinstance(size, dace.symbolic.SymExpr) else size
        if "floor(" in str(exact):
            exact = exact.replace(sympy.floor, lambda ratio: dace.symbolic.int_floor(*ratio.as_numer_denom()))
        text = str(exact).replace("__int_floor", "int_floor")
        return sizes.substitute(sizes.from_text(text), {sizes.symbol(EMPTY): 0})
    except (ValueError, SyntaxError) as error:
        raise UnreadableError(str(error)) from error


def _extent(size: Size) -> Size:
    return sizes.symbol(EMPTY) if size == 0 else size


def span(start: Size, stop: Size, step: Size = 1) -> tuple[Any, Any, Any]:
    """A range in DaCe's form, which includes its end."""
    return to_dace(start), to_dace(sizes.normal(_extent(stop) - 1)), to_dace(step)


def descriptor(tensor: TensorType, transient: bool) -> Any:
    dtype = getattr(dace, tensor.dtype)
    if not tensor.shape:
        return dace.data.Scalar(dtype, transient=transient)
    shape = [to_dace(_extent(extent)) for extent in tensor.shape]
    total = to_dace(sizes.symbol(EMPTY) if 0 in tensor.shape else tensor.span)
    strides = [to_dace(stride) for stride in tensor.strides]
    return dace.data.Array(dtype, shape, transient=transient, strides=strides, total_size=total)


def type_of(description: Any) -> TensorType:
    dtype = description.dtype.to_string().rstrip("_")
    if isinstance(description, dace.data.Scalar):
        return TensorType(dtype, (), ())
    return TensorType(dtype, tuple(map(from_dace, description.shape)), tuple(map(from_dace, description.strides)))


def _memlet(array: str, ranges: Sequence[Any], combine: str | None) -> Any:
    subset = dace.subsets.Range(ranges or [span(0, 1)])
    return dace.Memlet(data=array, subset=subset, wcr=WCR[combine] if combine else None)


def whole_memlet(array: str, arrays: Arrays, combine: str | None = None, row: Access | None = None) -> Any:
    """All of an array, or with `row` only the positions that it fixes."""
    shape = arrays[array].shape
    index = row.index if row else [None] * len(shape)
    ranges = [span(0, n) if at is None else (to_dace(at), to_dace(at), 1) for at, n in zip(index, shape, strict=True)]
    return _memlet(array, ranges, combine)


@functools.cache
def combine_of(wcr: str | None) -> str | None:
    if wcr is None:
        return None
    kind = dace.frontend.operations.detect_reduction_type(wcr).name
    combine = {"Sum": "add", "Product": "mul", "Max": "maximum", "Min": "minimum"}.get(kind)
    if combine is None:
        raise UnreadableError(f"`{wcr}` is not a sum, product, maximum or minimum")
    return combine


def access_of(array: str, subset: Any, arrays: Arrays, subscripts: int) -> Access:
    shape = arrays[array].shape
    index: list[Size | None] = []
    for (first, last, _), extent in zip(subset.ranges, shape, strict=False):
        start = from_dace(first)
        if start == from_dace(last):
            index.append(start)
        elif (start, from_dace(last)) == (0, sizes.normal(extent - 1)):
            index.append(None)
        else:
            raise UnreadableError(f"a tasklet takes `{array}[{subset}]`, which is more than one element")
    if index.count(None) != subscripts:
        raise UnreadableError(f"a tasklet's subscripts do not fit `{array}[{subset}]`")
    return Access(array, tuple(index))


def read_tasklet(
    state: Any, tasklet: Node, arrays: Arrays, known: Mapping[Edge, Expr] | None = None
) -> tuple[dict[Edge, Store], dict[Expr, str], Lanes | None]:
    """What leaves over each edge, the connector of each read, and the lanes. `known` gives values for some inputs."""
    if tasklet.language != dace.Language.Python or not isinstance(tasklet.code.code, list):
        raise UnreadableError(f"tasklet `{tasklet.label}` is not written in Python")
    connectors: dict[Expr, str] = {}

    def value(edge: Edge, positions: tuple[Expr, ...]) -> Expr:
        if known and edge in known and not positions:
            return known[edge]
        access = access_of(edge.data.data, edge.data.subset, arrays, len(positions))
        node = read(access, arrays[access.array].dtype, positions)
        connectors.setdefault(node, edge.dst_conn)
        return node

    inputs = {e.dst_conn: functools.partial(value, e) for e in state.in_edges(tasklet) if e.dst_conn}
    leaving = [edge for edge in state.out_edges(tasklet) if edge.src_conn]
    types = {edge.src_conn: arrays[edge.data.data].dtype for edge in leaving}
    assigned, lanes = tasklet_code.from_python(tasklet.code.code, inputs, types)
    stores = {}
    for edge in leaving:
        result = assigned[edge.src_conn]
        target = access_of(edge.data.data, edge.data.subset, arrays, len(result.positions))
        stores[edge] = Store(target, result.value, combine_of(edge.data.wcr), result.positions)
    return stores, connectors, lanes


def read_body(state: Any, entry: Node, members: Sequence[Node], arrays: Arrays) -> tuple[list[Store], Lanes | None]:
    """The stores of a map that holds only tasklets and the scalars between them."""
    inside = set(members)
    passing: dict[Edge, Expr] = {}
    stores, all_lanes = [], set()

    def far_end(edge: Edge, array: str) -> Access:
        subset = edge.data.subset if edge.data.data == array else edge.data.other_subset
        if subset is None:
            raise UnreadableError(f"a copy of `{array}` does not say which element it moves")
        return access_of(array, subset, arrays, 0)

    for node in walk(members, lambda node: [e.src for e in state.in_edges(node) if e.src in inside]):
        if isinstance(node, dace.nodes.Tasklet):
            results, _, lanes = read_tasklet(state, node, arrays, passing)
            all_lanes.add(lanes)
            for edge, store in results.items():
                if isinstance(edge.dst, dace.nodes.MapExit):
                    stores.append(store)
                elif store.combine or store.positions:
                    raise UnreadableError(f"`{store.array}` is reduced inside the map")
                else:
                    passing[edge] = local(store.value, store.array, arrays)
        elif isinstance(node, dace.nodes.AccessNode):
            edges = [*state.in_edges(node), *state.out_edges(node)]
            leaves = any(isinstance(edge.dst, dace.nodes.MapExit) for edge in edges)
            places = {str(e.data.subset) for e in edges if e.data.data == node.data}
            private = node.desc(state.sdfg).transient and arrays[node.data].elements == 1
            if state.in_degree(node) != 1 or len(places) > 1 or not (private or leaves):
                raise UnreadableError(f"`{node.data}` inside the map is more than one scalar")
            if edges[0].src is entry:
                source = state.memlet_path(edges[0])[0].src.data
                passing[edges[0]] = local(read(far_end(edges[0], source), arrays[source].dtype), node.data, arrays)
            for edge in edges[1:]:
                passing[edge] = passing[edges[0]]
                if isinstance(edge.dst, dace.nodes.MapExit) and not edge.data.is_empty():
                    target = far_end(edge, state.memlet_path(edge)[-1].dst.data)
                    stores.append(Store(target, passing[edge], combine_of(edge.data.wcr)))
        elif not isinstance(node, dace.nodes.MapExit):
            raise UnreadableError(f"map `{entry.label}` holds a {type(node).__name__}")
    if len(all_lanes) > 1:
        raise UnreadableError(f"the tasklets of map `{entry.label}` differ in vector width")
    return stores, next(iter(all_lanes), None)


def local(value: Expr, name: str, arrays: Arrays) -> Expr:
    return Expr("local", [value], value.dtype, (name, arrays[name].dtype))


def without_locals(node: Expr) -> Expr:
    """The rule that fuses tasklets. A half-precision scalar between them keeps its rounding."""
    return cast(node.args[0], node.detail[1]) if node.op == "local" else node


def write_body(
    state: Any,
    scope: tuple[Node, Node],
    stores: Sequence[Store],
    lanes: Lanes | None,
    arrays: Arrays,
    ports: Mapping[tuple[str, str], str] | None = None,
) -> None:
    """Fill a map. Its connectors are named after the arrays, or `ports` names them by side and array."""
    entry, exit_node = scope
    roots = [root for store in stores for root in store.roots]
    scalars: dict[Expr, Node] = {}

    def port(side: str, array: str) -> str:
        return (ports or {}).get((side, array), f"{side}_{array}")

    def add_tasklet(label: str, outputs: Mapping[str, Assignment]) -> Node:
        mine = [root for output in outputs.values() for root in (*output.positions, output.value)]
        nodes = walk(mine, lambda node: () if node in scalars else node.args)
        leaves = [node for node in nodes if node in scalars or node.op == "read"]
        connectors = {node: f"in{position}" for position, node in enumerate(leaves)}
        code = tasklet_code.to_python(outputs, connectors, lanes)
        tasklet = state.add_tasklet(label, dict.fromkeys(connectors.values()), dict.fromkeys(outputs), code)
        for node, name in connectors.items():
            if node in scalars:
                state.add_edge(scalars[node], None, tasklet, name, whole_memlet(scalars[node].data, arrays))
            else:
                memlet = whole_memlet(node.detail.array, arrays, row=node.detail)
                state.add_edge(entry, port("OUT", node.detail.array), tasklet, name, memlet)
        if not leaves:
            state.add_nedge(entry, tasklet, dace.Memlet())
        return tasklet

    for node in walk(roots):
        if node.op == "local":
            name = arrays.declare(node.detail[0], TensorType(node.detail[1], (), ()))
            state.sdfg.add_datadesc(name, descriptor(arrays[name], True))
            tasklet = add_tasklet(name.rpartition("_")[0], {"out0": Assignment(node.args[0])})
            scalars[node] = state.add_access(name)
            state.add_edge(tasklet, "out0", scalars[node], None, whole_memlet(name, arrays))
    outputs = {f"out{position}": Assignment(store.value, store.positions) for position, store in enumerate(stores)}
    tasklet = add_tasklet(entry.label, outputs)
    for name, store in zip(outputs, stores, strict=True):
        memlet = whole_memlet(store.array, arrays, store.combine, store.target)
        state.add_edge(tasklet, name, exit_node, port("IN", store.array), memlet)


def array_types(sdfg: Any) -> Arrays:
    return Arrays({name: type_of(description) for name, description in sdfg.arrays.items()})


def body_of(state: Any, entry: Node) -> tuple[list[Store], Lanes | None] | None:
    """`read_body` for a map at any depth of nesting; None if it is not innermost or not canonical."""
    try:
        return read_body(state, entry, state.scope_children()[entry], array_types(state.sdfg))
    except UnreadableError:
        return None


def rewrite_body(state: Any, entry: Node, rule: Any, lanes: Lanes | None = None) -> None:
    """Apply `rule` to the tasklets of an innermost map, at any depth of nesting."""
    arrays = array_types(state.sdfg)
    exit_node = state.exit_node(entry)
    members = [node for node in state.scope_children()[entry] if node is not exit_node]
    stores, old_lanes = read_body(state, entry, members, arrays)
    new = rewrite((root for store in stores for root in store.roots), rule)
    stores = [Store(s.target, new[s.value], s.combine, tuple(new[at] for at in s.positions)) for s in stores]
    needed = {node.detail.array for node in walk(r for s in stores for r in s.roots) if node.op == "read"}
    ports = {("IN", edge.data.data): f"IN{edge.src_conn[3:]}" for edge in state.out_edges(exit_node) if edge.src_conn}
    unused = []
    for edge in state.in_edges(entry):
        if edge.data.data in needed and ("OUT", edge.data.data) not in ports:
            ports["OUT", edge.data.data] = f"OUT{edge.dst_conn[2:]}"
        elif edge.dst_conn:
            unused += state.out_edges_by_connector(entry, f"OUT{edge.dst_conn[2:]}")
    write_body(state, (entry, exit_node), stores, lanes or old_lanes, arrays, ports)
    for edge in unused:
        state.remove_memlet_path(edge)
    state.remove_nodes_from(members)
    in_use = {node.data for block in state.sdfg.states() for node in block.data_nodes()}
    for node in members:
        if isinstance(node, dace.nodes.AccessNode) and node.data not in in_use:
            state.sdfg.remove_data(node.data, validate=False)
