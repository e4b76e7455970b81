"""An SDFG as a list of operations, with a way to write an edited list back."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sdfg_opt.dace_bridge import loop_regions, nested, restoring, scopes, steering
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace, warn_of_hook
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import rows, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Call,
    Foreign,
    Lanes,
    Loop,
    Operation,
    Operator,
    Scope,
    in_order,
    is_recurrence,
    is_tiled,
    map_loops,
    postorder,
    renamed,
)
from sdfg_opt.ir.sizes import Size


@dace.properties.make_properties
class OperatorNode(dace.nodes.LibraryNode):
    """One operator, with connectors `in0`, `in1`, ... and `out0`, ... Its `name` is the operator's."""

    implementations = types.MappingProxyType({"pure": None})
    default_implementation = None

    kind = dace.properties.Property(dtype=str, default="", desc="Where the operator comes from")
    attributes = dace.properties.Property(dtype=str, default="{}", desc="The operator's attributes, as JSON")

    @classmethod
    def of(cls, operator: Operator, inputs: Iterable[str], outputs: Iterable[str]) -> "OperatorNode":
        node = cls(operator.name, inputs=dict.fromkeys(inputs), outputs=dict.fromkeys(outputs))
        node.kind, node.attributes = type(operator).__name__, operator.encoded
        return node

    def has_side_effects(self, sdfg: Any) -> bool:
        return self.operator.is_random

    @property
    def operator(self) -> Operator:
        return Operator.kinds[self.kind](self.name, self.attributes)

    def call_in(self, state: Any) -> Call:
        inputs = {int(edge.dst_conn[2:]): edge.data.data for edge in state.in_edges(self)}
        outputs = {int(edge.src_conn[3:]): edge.data.data for edge in state.out_edges(self)}
        names = (tuple(side[position] for position in sorted(side)) for side in (inputs, outputs))
        return Call(self.operator, next(names), next(names), self.implementation == "pure")

    def expand(self, state: Any, implementation: Any = None, **_: Any) -> str:
        """Replace the node by the maps of its pure implementation, in the same state."""
        graph = Graph(state.sdfg)
        call = graph.operation_at(self)
        assert isinstance(call, Call)
        if graph.loop:
            raise UnsupportedError(f"`{self.name}` is inside a loop. Use `expand_pure(sdfg)` on the whole graph.")
        expansion = call.operator.expand(call, graph.arrays)
        if expansion is None:
            raise UnsupportedError(
                f"`{self.name}` has no pure implementation. Use `expand_pure(sdfg)`, which leaves such nodes alone."
            )
        graph.update([*(operation for operation in graph.operations if operation is not call), *expansion])
        return "pure"


def new_sdfg(name: str, symbols: Iterable[str] = ()) -> Any:
    sdfg = dace.SDFG(name)
    sdfg.add_state("main")
    for symbol in symbols:
        sdfg.add_symbol(symbol, dace.int64)
    return sdfg


class Graph:
    """The operations of an SDFG with a single state, or of a recurrence's body. UnreadableError for any other form.

    `arrays` and `external` (the arrays that are not transient) may be edited; `update` carries that over too.
    """

    def __init__(self, sdfg: Any) -> None:
        self.loop = loop_regions.LoopForm.of(sdfg) if sdfg.parent is not None and len(sdfg.nodes()) > 1 else None
        blocks = [self.loop.body] if self.loop else sdfg.nodes()
        if len(blocks) != 1 or not isinstance(blocks[0], dace.SDFGState):
            raise UnreadableError("it has control flow, or more than one state")
        if any(isinstance(description, dace.data.View) for description in sdfg.arrays.values()):
            raise UnreadableError("it has a view")
        self.sdfg, self.state = sdfg, blocks[0]
        self.arrays = scopes.array_types(sdfg)
        self.external = {name for name, description in sdfg.arrays.items() if not description.transient}
        self._pinned = {*self.external, *self.loop.arrays} if self.loop else set()
        """The arrays of a recurrence that its body does not decide on."""
        self._passed = set(self.external) if self.loop else set()
        self.external |= self._pinned
        self.nodes: dict[Operation, list[Node]] = {}
        self._declared = dict(self.arrays)
        self._children = self.state.scope_children()
        self._data: dict[str, Node] = {}
        top = self._children[None]
        data = [node for node in top if isinstance(node, dace.nodes.AccessNode)]
        if any(isinstance(edge.dst, dace.nodes.AccessNode) for node in data for edge in self.state.out_edges(node)):
            raise UnreadableError("it copies an array outside a map")
        counts = collections.Counter(node.data for node in data)
        if any(counts[node.data] > 1 and self.state.in_degree(node) for node in data):
            raise UnreadableError("it has several nodes for an array that it writes")
        self._data = {node.data: node for node in data}
        for node in top:
            if isinstance(node, dace.nodes.EntryNode):
                self.nodes[self._read_map(node)] = self._scope(node)
            elif isinstance(node, dace.nodes.CodeNode):
                self.nodes[self._read_code(node)] = [node]
        self.operations = in_order(list(self.nodes))

    def operation_at(self, node: Node) -> Operation:
        return next(operation for operation, nodes in self.nodes.items() if node in nodes)

    def _scope(self, entry: Node) -> list[Node]:
        return postorder([entry], lambda node: self._children.get(node, ()))

    def _foreign(self, first: Node, last: Node, reason: str) -> Foreign:
        inputs = (edge.src.data for edge in self.state.in_edges(first) if not edge.data.is_empty())
        outputs = (edge.dst.data for edge in self.state.out_edges(last) if not edge.data.is_empty())
        return Foreign(first.label, reason, tuple(dict.fromkeys(inputs)), tuple(dict.fromkeys(outputs)))

    def _read_code(self, node: Node) -> Operation:
        if any(not isinstance(edge.dst, dace.nodes.AccessNode) for edge in self.state.out_edges(node)):
            raise UnreadableError(f"`{node.label}` passes a value on without an array")
        if isinstance(node, dace.nodes.NestedSDFG) and node.no_inline:
            try:
                return self._read_recurrence(node)
            except UnreadableError as error:
                return self._foreign(node, node, str(error))
        if not isinstance(node, OperatorNode):
            return self._foreign(node, node, f"it is a {type(node).__name__} outside any map")
        return node.call_in(self.state)

    def _read_recurrence(self, node: Node) -> Scope:
        loop_regions.check_ends(self.state, node)
        inner = Graph(node.sdfg)
        assert inner.loop is not None
        for operation in inner.operations:
            if isinstance(operation, Foreign):
                raise UnreadableError(f"in its loop, {operation.reason}")
        own = [name for name, description in node.sdfg.arrays.items() if description.transient]
        own = [name for name in own if name in inner._data or name in inner.loop.arrays]
        body: Any = tuple(inner.operations)
        steps, states = {inner.loop.counter: inner.loop.steps}, inner.loop.states
        scope = Scope(node.label, steps, body, tuple(own), states=states, reverse=inner.loop.reverse)
        if not all(state.current in own and state.next in own and state.next in inner._data for state in states):
            raise UnreadableError(f"the states of `{node.label}` are not its own")
        names = {}
        for name in scope.all_locals:
            names[name] = self.arrays.declare(name, inner.arrays[name]) if name in self.arrays else name
            self.arrays[names[name]] = inner.arrays[name]
        found = renamed(scope, names)
        assert isinstance(found, Scope)
        return found

    def _read_map(self, entry: Node) -> Operation:
        try:
            kernel: Loop | Scope
            if any(map(nested.is_part, self._children[entry])):
                kernel = self._read_scope(entry, frozenset(), outermost=not self.loop)
                if not self.loop:
                    nested.check(kernel, self._foreign(entry, self.state.exit_node(entry), ""), self.arrays)
            else:
                kernel = self._read_loop(entry)
            steering.check_unscheduled(self.state, entry, self._children, keeps_order=is_tiled(kernel))
            return kernel
        except UnreadableError as error:
            return self._foreign(entry, self.state.exit_node(entry), str(error))

    def _extents(
        self, entry: Node, lanes: Lanes | None, outer: Collection[Size] = (), schedule: str = "Default"
    ) -> dict[Size, Size]:
        """The extents of a map, which may depend on the `outer` parameters."""
        if not isinstance(entry, dace.nodes.MapEntry):
            raise UnreadableError(f"`{entry.label}` is not a map")
        if entry.map.schedule.name != schedule or entry.map.unroll:
            raise UnreadableError(f"map `{entry.label}` has a schedule of its own")
        extents = {}
        for name, bounds in zip(map(sizes.symbol, entry.map.params), entry.map.range.ranges, strict=True):
            start, last, step = map(scopes.from_dace, bounds)
            if (start, step) != (0, 1):
                raise UnreadableError(f"`{name}` in map `{entry.label}` does not count up from zero")
            extents[name] = sizes.normal(last + 1)
        if any(not sizes.symbols_in(extent).issubset(self._sizes.union(outer)) for extent in extents.values()):
            raise UnreadableError(f"the range of map `{entry.label}` depends on another parameter")
        if lanes and extents.get(lanes.param) != lanes.stop:
            raise UnreadableError(f"the vectors in map `{entry.label}` do not follow its range")
        return extents

    @functools.cached_property
    def _sizes(self) -> frozenset[Size]:
        return frozenset(map(sizes.symbol, self.sdfg.symbols))

    def _read_loop(self, entry: Node, outer: Collection[Size] = ()) -> Loop:
        stores, lanes = scopes.read_body(self.state, entry, self._children[entry], self.arrays)
        extents = self._extents(entry, lanes, outer)
        single = {name: 0 for name, extent in extents.items() if extent == 1}
        loop = Loop(entry.label, extents, tuple(stores), None if lanes and lanes.param in single else lanes)
        return loop.substitute(single, {name: extent for name, extent in extents.items() if name not in single})

    def _read_scope(self, entry: Node, outer: frozenset[Size], outermost: bool = False) -> Scope:
        members = self._children[entry]
        if any(isinstance(node, dace.nodes.CodeNode) and not nested.is_part(node) for node in members):
            raise UnreadableError(f"map `{entry.label}` holds both maps and tasklets")
        own = frozenset(map(sizes.symbol, getattr(entry, "params", ()))) - {_ONCE}
        if not own.isdisjoint(outer):
            raise UnreadableError(f"map `{entry.label}` takes the name of a parameter around it")
        parts: Any = []
        for node in filter(nested.is_part, members):
            if isinstance(node, dace.nodes.NestedSDFG):
                parts.append(self._read_recurrence(node))
            else:
                holds_parts = any(map(nested.is_part, self._children[node]))
                parts.append((self._read_scope if holds_parts else self._read_loop)(node, outer | own))
        body: Any = tuple(in_order(parts))
        scope = Scope(entry.label, {}, body, nested.locals_among(self.state, members, self._nodes_of, self.arrays, own))
        schedule = "Sequential" if scope.carries and not outermost else "Default"
        if when := nested.condition_of(self.state, entry, self.arrays):
            if own or outermost or (entry.map.schedule.name, entry.map.unroll) != (schedule, False):
                raise UnreadableError(f"map `{entry.label}` has both a condition and a schedule of its own")
            return dataclasses.replace(scope, when=when)
        extents = self._extents(entry, None, outer, schedule)
        if any(extents[name] == 1 for name in own):
            raise UnreadableError(f"map `{entry.label}` has a parameter with a single value")
        return dataclasses.replace(scope, extents={name: n for name, n in extents.items() if name in own})

    @functools.cached_property
    def _nodes_of(self) -> Mapping[str, int]:
        """How many access nodes each array had when the graph was read."""
        return collections.Counter(node.data for node in self.state.data_nodes())

    def update(self, operations: Sequence[Operation]) -> None:
        """Make the SDFG hold exactly these operations. Those that it already holds keep their nodes."""
        operations = in_order(operations)
        kept = set(operations)
        for operation in [operation for operation in self.nodes if operation not in kept]:
            self.state.remove_nodes_from(self.nodes.pop(operation))
        local = (name for operation in operations for name in nested.locals_in_maps(operation))
        for name in dict.fromkeys([*(name for op in operations for name in (*op.inputs, *op.outputs)), *local]):
            self.declare(name)
        users = collections.Counter(name for operation in operations for name in operation.inputs)
        for operation in operations:
            if operation not in self.nodes:
                before = self.state.number_of_nodes()
                self._write(operation, users)
                added = map(self.state.node, range(before, self.state.number_of_nodes()))
                self.nodes[operation] = [n for n in added if self._data.get(getattr(n, "data", "")) is not n]
        self.operations = operations
        self._tidy()
        if not self.loop and any(isinstance(op, Scope) and op.all_states for op in operations):
            # A pattern finds its nodes by the number of their region.
            self.sdfg.reset_cfg_list()

    def declare(self, name: str) -> None:
        """Give the SDFG the descriptor of one of `arrays`."""
        if name not in self.sdfg.arrays or self._declared.get(name) != self.arrays[name]:
            if 0 in self.arrays[name].shape and EMPTY not in self.sdfg.symbols:
                self.sdfg.add_symbol(EMPTY, dace.int64)
            self.sdfg.arrays[name] = scopes.descriptor(self.arrays[name], True)
            self._declared[name] = self.arrays[name]
        self.sdfg.arrays[name].transient = name not in (self._passed if self.loop else self.external)

    def _tidy(self) -> None:
        self.state.remove_nodes_from([node for node in self.state.data_nodes() if not self.state.degree(node)])
        alive = set(self.state.data_nodes())
        self._data = {name: node for name, node in self._data.items() if node in alive}
        used = {node.data for node in alive} | {edge.data.data for edge in self.state.edges()} | self._pinned
        for name in [name for name in self.sdfg.arrays if name not in used]:
            self.sdfg.remove_data(name, validate=False)
        self.external &= used

    def _node_for(self, name: str) -> Node:
        if name not in self._data:
            self._data[name] = self.state.add_access(name)
        return self._data[name]

    def _write(self, operation: Operation, users: Mapping[str, int]) -> None:
        if isinstance(operation, Call):
            self._write_call(operation)
        elif isinstance(operation, Loop):
            self._write_loop(steering.numbered_in_order(operation), self._at_the_top, self._at_the_top, {})
        elif is_recurrence(operation):
            self._write_recurrence(operation, self._at_the_top, self._at_the_top)
        else:
            assert isinstance(operation, Scope), "a foreign operation cannot be rebuilt"
            needed = {name for name in operation.outputs if users.get(name) or name in self.external}
            scope = steering.numbered_in_order(operation)
            self._write_scope(scope, self._at_the_top, self._at_the_top, needed, outermost=not self.loop)

    def _at_the_top(self, name: str) -> tuple[Node, None]:
        return self._node_for(name), None

    def _write_call(self, call: Call) -> None:
        inputs = {f"in{position}": name for position, name in enumerate(call.inputs)}
        outputs = {f"out{position}": name for position, name in enumerate(call.outputs)}
        node = OperatorNode.of(call.operator, inputs, outputs)
        node.implementation = "pure" if call.pure else None
        self.state.add_node(node)
        for connector, name in inputs.items():
            self.state.add_edge(self._node_for(name), None, node, connector, scopes.whole_memlet(name, self.arrays))
        for connector, name in outputs.items():
            self.state.add_edge(node, connector, self._node_for(name), None, scopes.whole_memlet(name, self.arrays))

    def _write_recurrence(self, recurrence: Scope, source: "_End", sink: "_End") -> Node:
        node = loop_regions.add_loop(self.state, recurrence, self.arrays)
        inner = Graph(node.sdfg)
        inner.arrays = self.arrays
        inner.update(recurrence.body)
        for name in recurrence.inputs:
            self.state.add_edge(*source(name), node, name, scopes.whole_memlet(name, self.arrays))
        for name in recurrence.outputs:
            self.state.add_edge(node, name, *sink(name), scopes.whole_memlet(name, self.arrays))
        return node

    def _add_map(self, label: str, extents: Mapping[Size, Size]) -> tuple[Node, Node]:
        extents = extents or {_ONCE: 1}
        ranges = [scopes.span(0, extent) for extent in extents.values()]
        scope = dace.nodes.Map(label, [name.name for name in extents], dace.subsets.Range(ranges))
        entry, exit_node = dace.nodes.MapEntry(scope), dace.nodes.MapExit(scope)
        self.state.add_nodes_from([entry, exit_node])
        return entry, exit_node

    def _write_loop(self, loop: Loop, source: "_End", sink: "_End", outer: Mapping[Size, Size]) -> Node:
        entry, exit_node = self._add_map(loop.label, loop.extents)
        for name in loop.inputs:
            entry.add_scope_connectors(name)
            memlet = self._part(name, [n.detail for n in loop.reads if n.detail.array == name], loop, outer)
            self.state.add_edge(*source(name), entry, f"IN_{name}", memlet)
        for name in loop.outputs:
            exit_node.add_scope_connectors(name)
            stores = [store for store in loop.stores if store.array == name]
            memlet = self._part(name, [store.target for store in stores], loop, outer, stores[0].combine)
            self.state.add_edge(exit_node, f"OUT_{name}", *sink(name), memlet)
        scopes.write_body(self.state, (entry, exit_node), loop.stores, loop.lanes, self.arrays)
        return entry

    def _part(
        self, name: str, accesses: Sequence[Access], loop: Loop, outer: Mapping[Size, Size], combine: str | None = None
    ) -> Any:
        """The memlet outside a loop: the positions that the enclosing row fixes, and all of the others."""
        index = tuple(
            at[0] if outer and len(set(at)) == 1 and at[0] in outer else None
            for at in zip(*(access.index for access in accesses), strict=True)
        )
        return scopes.whole_memlet(name, self.arrays, combine, Access(name, index))

    def _write_scope(
        self, scope: Scope, source: "_End", sink: "_End", needed: Collection[str] = (), outermost: bool = False
    ) -> Node:
        """Of the results that its own parts read again, only the `needed` ones leave it."""
        entry, exit_node = self._add_map(scope.label, scope.extents)
        if scope.carries and not outermost:
            entry.map.schedule = dace.ScheduleType.Sequential
        reread = {name for part in scope.body for name in part.inputs}
        inner = {name: self.state.add_access(name) for name in (*scope.locals, *scope.outputs) if name in reread}
        combines = {store.array: store.combine for loop in scope.loops for store in loop.stores}
        if scope.when:
            nested.add_condition(self.state, entry, source(scope.when.array), scope.when, self.arrays)
        for name in (name for name in scope.inputs if name in reread):
            entry.add_scope_connectors(name)
            self.state.add_edge(*source(name), entry, f"IN_{name}", scopes.whole_memlet(name, self.arrays))
        for name in scope.outputs:
            if name in needed or name not in inner:
                exit_node.add_scope_connectors(name)
                memlet = scopes.whole_memlet(name, self.arrays, None if name in inner else combines.get(name))
                self.state.add_edge(exit_node, f"OUT_{name}", *sink(name), memlet)

        def inner_source(name: str) -> tuple[Node, str | None]:
            return (inner[name], None) if name in inner else (entry, f"OUT_{name}")

        def inner_sink(name: str) -> tuple[Node, str | None]:
            return (inner[name], None) if name in inner else (exit_node, f"IN_{name}")

        for part in scope.body:
            if is_recurrence(part):
                first = self._write_recurrence(part, inner_source, inner_sink)
            elif isinstance(part, Scope):
                first = self._write_scope(part, inner_source, inner_sink)
            else:
                assert isinstance(part, Loop)
                first = self._write_loop(part, inner_source, inner_sink, scope.extents)
            if not part.inputs:
                self.state.add_nedge(entry, first, dace.Memlet())
        for name, node in inner.items():
            if name in needed:
                memlet = dace.Memlet.from_memlet(self.state.in_edges(node)[0].data)
                memlet.wcr = None
                self.state.add_edge(node, None, exit_node, f"IN_{name}", memlet)
        return entry


_ONCE = sizes.symbol("once")
"""The parameter of a map that has no other."""
_End = Callable[[str], tuple[Node, str | None]]


def restored(sdfg: Any) -> Graph:
    """Read an SDFG, after joining its states and making maps of its copies if that gives it canonical form."""
    try:
        return Graph(sdfg)
    except UnreadableError:
        trial = copy.deepcopy(sdfg)
        restoring.as_one_state(trial)
        Graph(trial)
    restoring.as_one_state(sdfg)
    return Graph(sdfg)


def to_optimize(sdfg: Any) -> Graph | None:
    """`restored`, or else None and a warning."""
    try:
        return restored(sdfg)
    except UnreadableError as error:
        warn_of_hook(
            f"Graph `{sdfg.name}` is not optimized any further, since {error}. "
            "Make that change last, in an appended post-autodiff hook."
        )
        return None


def plain_loops(operations: Iterable[Operation]) -> list[Operation]:
    """The operations with each loop on its own, scalar, and around a single tasklet."""

    def plain(loop: Loop) -> Loop:
        return (dataclasses.replace(loop, lanes=None) if loop.lanes else loop).rewrite(scopes.without_locals)

    parts = rows.separate(operations)
    return [map_loops(part, plain) if isinstance(part, Loop) or is_recurrence(part) else part for part in parts]


_unwritten: contextvars.ContextVar[dict[int, Graph] | None] = contextvars.ContextVar("sdfg_opt_unwritten", default=None)


@contextlib.contextmanager
def writing_once() -> Iterator[None]:
    """Defer the writes of `editing` functions to the end of the block. Writing a graph costs more than editing it."""
    graphs: dict[int, Graph] = {}
    token = _unwritten.set(graphs)
    try:
        yield
    finally:
        _unwritten.reset(token)
    for graph in graphs.values():
        graph.update(graph.operations)


def editing(change: Callable[[Graph], Sequence[Operation]]) -> Callable[[Any], None]:
    """Turn a function that returns a graph's new operations into one that edits an SDFG, if it can be read."""

    @functools.wraps(change)
    def edit(sdfg: Any) -> None:
        unwritten = _unwritten.get()
        graph = (unwritten or {}).get(id(sdfg)) or to_optimize(sdfg)
        if graph is None:
            return
        if unwritten is None:
            graph.update(change(graph))
        else:
            graph.operations, unwritten[id(sdfg)] = in_order(change(graph)), graph

    return edit
