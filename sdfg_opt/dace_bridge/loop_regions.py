"""A recurrence in an SDFG: a nested SDFG that copies the initial values, runs a loop region, and copies the final ones.

The loop holds the state `body`, and after it one that copies each `next` to its `current`. A sequential map would not
do, since DaCe's transformations take the iterations of any map to be independent.
"""

import ast
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.operations import Arrays, Scope, State
from sdfg_opt.ir.sizes import Size


def _statements(counter: str, steps: Size, reverse: bool) -> tuple[str, str, str]:
    """The start, the condition and the update of a loop."""
    if reverse:
        return f"{counter} = {sizes.to_text(sizes.normal(steps - 1))}", f"{counter} >= 0", f"{counter} = {counter} - 1"
    return f"{counter} = 0", f"{counter} < {sizes.to_text(steps)}", f"{counter} = {counter} + 1"


def _free_symbols(recurrence: Scope, arrays: Arrays) -> list[str]:
    names = (*recurrence.inputs, *recurrence.outputs, *recurrence.all_locals)
    used = [size for name in names for size in (*arrays[name].shape, *arrays[name].strides)]
    found = set[Size]().union(*map(sizes.symbols_in, used))
    for around, loop in recurrence.placed:
        extents = {**around, **loop.extents}
        own = (*expr.symbols_used(loop.roots).values(), *(store.target.symbols for store in loop.stores))
        found |= frozenset().union(*own, *map(sizes.symbols_in, extents.values())) - extents.keys()
    return sorted(symbol.name for symbol in found)


def _add_copies(state: Any, pairs: Iterable[tuple[str, str | None]], arrays: Arrays) -> None:
    for source, target in pairs:
        if target:
            memlet = scopes.whole_memlet(source, arrays)
            memlet.other_subset = scopes.whole_memlet(target, arrays).subset
            state.add_nedge(state.add_access(source), state.add_access(target), memlet)


def add_loop(parent: Any, recurrence: Scope, arrays: Arrays) -> Node:
    """Add the nested SDFG of a recurrence to a state. Its body is still empty, and its connectors have no edges."""
    ((counter, steps),) = recurrence.extents.items()
    sdfg, symbols = dace.SDFG("recurrence"), _free_symbols(recurrence, arrays)
    for name in (*symbols, counter.name):
        sdfg.add_symbol(name, dace.int64)
    for name in (*recurrence.inputs, *recurrence.outputs, *recurrence.locals):
        sdfg.arrays[name] = scopes.descriptor(arrays[name], transient=name in recurrence.locals)
    first, condition, update = _statements(counter.name, steps, recurrence.reverse)
    loop = dace.sdfg.state.LoopRegion("steps", condition, counter.name, first, update)
    start = sdfg.add_state("start", is_start_block=True)
    sdfg.add_node(loop)
    sdfg.add_edge(start, loop, dace.InterstateEdge())
    advance = loop.add_state_after(loop.add_state("body", is_start_block=True), "advance")
    _add_copies(start, ((state.initial, state.current) for state in recurrence.states), arrays)
    _add_copies(advance, ((state.next, state.current) for state in recurrence.states), arrays)
    _add_copies(sdfg.add_state_after(loop, "finish"), ((s.current, s.final) for s in recurrence.states), arrays)
    ends = (dict.fromkeys(names) for names in (recurrence.inputs, recurrence.outputs))
    node = dace.nodes.NestedSDFG(
        recurrence.label, sdfg, *ends, {name: dace.symbol(name, dace.int64) for name in symbols}
    )
    node.no_inline = True
    parent.add_node(node)
    return node


def _in_a_row(region: Any, kinds: Sequence[type]) -> list[Any]:
    """The blocks of a region, which must be of these kinds and simply follow each other."""
    blocks = [region.start_block] if region.number_of_nodes() == len(kinds) else []
    while 0 < len(blocks) < len(kinds) and region.out_degree(blocks[-1]) == 1:
        blocks.append(region.out_edges(blocks[-1])[0].dst)
    plain = all(edge.data.is_unconditional() and not edge.data.assignments for edge in region.edges())
    if not plain or list(map(type, blocks)) != list(kinds) or region.number_of_edges() != len(kinds) - 1:
        raise UnreadableError("it has control flow, or more than one state")
    return blocks


def _copies_in(state: Any) -> list[tuple[str, str]]:
    """The source and the target of each copy, in a state that only copies whole arrays."""
    found = []
    for edge in state.edges():
        ends = [node for node in (edge.src, edge.dst) if isinstance(node, dace.nodes.AccessNode)]
        whole = {str(dace.subsets.Range.from_array(node.desc(state.sdfg))) for node in ends if state.degree(node) == 1}
        subsets = {str(subset) for subset in (edge.data.subset, edge.data.other_subset) if subset is not None}
        if len(ends) != 2 or whole != subsets or edge.data.wcr or state.number_of_nodes() != 2 * len(state.edges()):
            raise UnreadableError(f"state `{state.label}` of a loop does more than copy whole arrays")
        found.append((edge.src.data, edge.dst.data))
    return found


@dataclasses.dataclass(frozen=True)
class LoopForm:
    """All of a recurrence but its body."""

    body: Any
    """The state of the SDFG."""
    counter: Size
    steps: Size
    reverse: bool
    states: tuple[State, ...]

    @classmethod
    def of(cls, sdfg: Any) -> "LoopForm":
        """Read a nested SDFG as `add_loop` has made it, or raise UnreadableError."""
        start, loop, finish = _in_a_row(sdfg, (dace.SDFGState, dace.sdfg.state.LoopRegion, dace.SDFGState))
        body, advance = _in_a_row(loop, (dace.SDFGState, dace.SDFGState))
        counter, blocks = loop.loop_variable, (loop.init_statement, loop.loop_condition, loop.update_statement)
        try:
            found = [ast.unparse(ast.parse(block.as_string)).replace(" ", "") for block in blocks]
            reverse = found[1] == f"{counter}>=0"
            steps = sizes.normal(sizes.from_text(found[not reverse][len(counter) + 1 :]) + int(reverse))
        except (AttributeError, SyntaxError, ValueError) as error:
            raise UnreadableError(f"loop `{loop.label}` does not count its steps one by one") from error
        expected = [ast.unparse(ast.parse(text)).replace(" ", "") for text in _statements(counter, steps, reverse)]
        if found != expected or loop.inverted or loop.unroll:
            raise UnreadableError(f"loop `{loop.label}` has a schedule of its own")
        first, later, last = map(_copies_in, (start, advance, finish))
        initial, final = {current: name for name, current in first}, dict(last)
        currents = [current for _, current in later]
        is_whole = sorted(currents) == sorted(initial) and len(first) + len(last) == len(initial) + len(final)
        if not (later and is_whole and final.keys() <= initial.keys() and initial.keys().isdisjoint(dict(later))):
            raise UnreadableError(f"the states of loop `{loop.label}` do not each have a first and a next value")
        states = tuple(State(initial[current], current, name, final.get(current)) for name, current in later)
        return cls(body, sizes.symbol(counter), steps, reverse, states)

    @property
    def arrays(self) -> set[str]:
        """The arrays of the states, which the body may or may not use."""
        return {name for state in self.states for name in dataclasses.astuple(state) if name}


def check_ends(parent: Any, node: Node) -> None:
    """Raise UnreadableError unless a nested SDFG knows its arrays and symbols by their names outside."""
    edges = (edge for edge in parent.all_edges(node) if not edge.data.is_empty())
    names = [(edge.dst_conn if edge.dst is node else edge.src_conn, edge.data.data) for edge in edges]
    if any(inner != str(outer) for inner, outer in (*names, *node.symbol_mapping.items())):
        raise UnreadableError(f"`{node.label}` renames its arrays or its symbols")
    if any(node.sdfg.arrays[name].shape != parent.sdfg.arrays[name].shape for name, _ in names):
        raise UnreadableError(f"`{node.label}` takes a part of an array")
    own = (description for description in node.sdfg.arrays.values() if description.transient)
    if any(description.storage != dace.StorageType.Default for description in own):
        raise UnreadableError(f"an array in `{node.label}` has a storage of its own")
