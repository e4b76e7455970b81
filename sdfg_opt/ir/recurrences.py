"""A recurrence as equations between whole arrays, and as loops whose steps run in order.

In the equations each array of a step is *stacked*: it has a dimension for time, and ordinary loops compute all of it.
Only the states tie one step to the next::

    h[t] = initial if t == 0 else n[t - 1]   # a state
    a[t, i] = exp(x[t, i])
    n[t, i] = a[t, i] * h[t, i]
    y[t] += n[t, i]

Without the states they form no cycle, so autodiff and the minimum cut take them as they are. Only what lies on a cycle
through a state must run step by step: here the loop for `n`. The others are hoisted before or after it, where a product
for each step is one product for all.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import networkx as nx

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import axes, expr, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Arrays,
    Loop,
    Operation,
    Scope,
    State,
    Store,
    dense_like,
    in_order,
    is_recurrence,
    label_of,
    needed_for,
    param,
    renamed,
    whole_index,
)
from sdfg_opt.ir.sizes import Size

STEP = sizes.symbol("step")
"""The counter of a recurrence."""


def stack_of(tensor: TensorType, steps: Size) -> TensorType:
    """The type that holds such an array for each step."""
    dense = dense_like(tensor)
    return TensorType(tensor.dtype, (steps, *tensor.shape), (dense.elements, *dense.strides))


def step_of(tensor: TensorType) -> TensorType:
    """The type of one step of a stacked array."""
    return dense_like(TensorType(tensor.dtype, tensor.shape[1:], tensor.strides[1:]))


def with_accesses(loop: Loop, change: Callable[[Access], Access]) -> Loop:
    loop = loop.rewrite(lambda n: expr.read(change(n.detail), n.dtype, n.args) if n.op == "read" else n)
    return loop.with_stores(dataclasses.replace(store, target=change(store.target)) for store in loop.stores)


def over_time(loop: Loop, steps: Size) -> Loop:
    """The loop for all steps of one for a single step. Time is its first parameter."""
    return Loop.over(loop.label, {STEP: steps, **loop.extents}, loop.stores)


def stacked(loop: Loop, stacks: dict[str, str], steps: Size) -> Loop:
    """`over_time`, with each array in `stacks` replaced by its stacked one."""

    def moved(access: Access) -> Access:
        return Access(stacks[access.array], (STEP, *access.index)) if access.array in stacks else access

    return over_time(with_accesses(loop, moved), steps)


def statements(operations: Iterable[Operation]) -> Iterator[Operation]:
    """The operations, with a scalar loop for each store."""
    for operation in operations:
        if isinstance(operation, Loop) and (len(operation.stores) > 1 or operation.lanes):
            yield from (Loop(operation.label, operation.extents, (store,)) for store in operation.stores)
        else:
            yield operation


def _copy(target: Access, source: Access, tensor: TensorType) -> Loop:
    extents = {param(dimension): extent for dimension, extent in enumerate(tensor.shape)}
    return Loop.over("state", extents, [Store(target, expr.read(source, tensor.dtype))])


def _transfers(local: State, whole: State, arrays: Arrays) -> tuple[Loop, Loop]:
    """The loops from a state's `current` into its stacked array, and from the stacked `next` into its own."""
    tensor = arrays[local.current]
    index = whole_index(tensor.shape)
    return (
        _copy(Access(whole.current, (STEP, *index)), Access(local.current, index), tensor),
        _copy(Access(local.next, index), Access(whole.next, (STEP, *index)), tensor),
    )


@dataclasses.dataclass(frozen=True)
class Equations:
    """Operations on whole arrays, and states whose `current` and `next` are stacked along their first dimension."""

    operations: Sequence[Operation]
    states: Sequence[State]
    steps: Size
    reverse: bool

    @property
    def ties(self) -> list[tuple[str, str]]:
        return [(state.current, state.next) for state in self.states]

    @classmethod
    def of(cls, recurrence: Scope, arrays: Arrays) -> "Equations":
        """The equations of a recurrence at the top of a graph. Local arrays that a hook has added become stacked."""
        ((counter, steps),) = recurrence.extents.items()
        if counter != STEP or any(isinstance(part, Scope) for part in recurrence.body):
            raise UnsupportedError(f"The loop `{recurrence.label}` is tiled already. Tile it in an appended hook.")
        parts, stacks = list(statements(recurrence.body)), dict[str, str]()
        for state in recurrence.states:
            for side, name in enumerate((state.current, state.next)):
                users = [part for part in parts if name in (*part.inputs, *part.outputs)]
                if len(users) == 1 and isinstance(only := users[0], Loop) and len(only.inputs) == 1:
                    other = only.inputs[0] if side else only.outputs[0]
                    copy = _transfers(state, State("", other, other), arrays)[side]
                    if (only.extents, only.stores) == (copy.extents, copy.stores) and arrays[other].shape == (
                        steps,
                        *arrays[name].shape,
                    ):
                        stacks[name] = other
                        parts.remove(only)
        for name in (name for name in recurrence.locals if name not in stacks):
            stacks[name] = arrays.declare(name, stack_of(arrays[name], steps))
        whole = [stacked(part, stacks, steps) if isinstance(part, Loop) else part for part in parts]
        return cls(whole, [state.rename(stacks) for state in recurrence.states], steps, recurrence.reverse)

    def closed(self, arrays: Arrays) -> "Equations":
        """The same, where its own operations write each `next`. A state that only delays a value gets a copy."""
        operations, states = list(self.operations), []
        written = {name for operation in operations for name in operation.outputs}
        for state in self.states:
            if state.next not in written:
                copy = arrays.declare(state.next, arrays[state.current])
                operations.append(arrays.assignment("state", copy, arrays.element(state.next)))
                state = dataclasses.replace(state, next=copy)
            states.append(state)
        return dataclasses.replace(self, operations=operations, states=states)

    def _recurrence(self, parts: Sequence[Operation], states: Sequence[State], arrays: Arrays) -> Scope:
        calls = (part for part in parts if not isinstance(part, Loop))
        known = [name for tie in self.ties for name in tie] + [name for call in calls for name in call.outputs]
        found = axes.followed((part for part in parts if isinstance(part, Loop)), dict.fromkeys(known, 0), self.steps)
        if found is None:
            raise UnsupportedError("A step of a loop uses the values of another step, other than through its state.")
        body: Any = [axes.with_symbols(op, {found[0][op]: STEP}) if isinstance(op, Loop) else op for op in parts]
        own = []
        for state in states:
            current, following = (arrays.declare("state", step_of(arrays[state.current])) for _ in range(2))
            own.append(State(state.initial, current, following, state.final))
            body += _transfers(own[-1], state, arrays)
        names = tuple(name for state in own for name in (state.current, state.next))
        label, body = label_of(["Scan", *(part.label for part in parts)]), tuple(in_order(body))
        return Scope(label, {STEP: self.steps}, body, names, states=tuple(own), reverse=self.reverse)

    def solved(self, arrays: Arrays) -> list[Operation]:
        """A recurrence for each set of states that depend on each other, and the other operations around those."""
        parts, graph = list(statements(self.operations)), nx.DiGraph()
        graph.add_edges_from((source, name) for part in parts for source in part.inputs for name in part.outputs)
        graph.add_edges_from((state.next, state.current) for state in self.states)
        cycles = {name: frozenset(names) for names in nx.strongly_connected_components(graph) for name in names}
        found: list[Operation] = []
        for cycle in dict.fromkeys(cycles[state.current] for state in self.states):
            inside = [part for part in parts if not cycle.isdisjoint(part.outputs)]
            parts = [part for part in parts if cycle.isdisjoint(part.outputs)]
            found.append(self._recurrence(inside, [state for state in self.states if state.current in cycle], arrays))
        return in_order([*parts, *found])


def restacked(operations: Iterable[Operation], arrays: Arrays) -> list[Operation]:
    """The operations, with each recurrence that a hook has edited storing all its arrays again."""
    found: list[Operation] = []
    for operation in operations:
        known = len(arrays)
        equations = Equations.of(operation, arrays) if is_recurrence(operation) else None
        found += equations.solved(arrays) if equations and len(arrays) > known else [operation]
    return found


def with_whole_loops(operation: Operation, change: Callable[[Loop], Loop]) -> Operation:
    """Apply `change` to a loop, or to each loop of a recurrence as it stands in the equations."""
    if not is_recurrence(operation):
        return change(operation) if isinstance(operation, Loop) else operation

    def changed(loop: Loop) -> Loop:
        whole = over_time(loop, operation.extents[STEP])
        return loop if (new := change(whole)) is whole else axes.with_symbols(new, {param(0): STEP})

    body = tuple(changed(part) if isinstance(part, Loop) else part for part in operation.body)
    return operation if body == operation.body else dataclasses.replace(operation, body=body)


def from_states(operations: Iterable[Operation], arrays: Arrays) -> list[Operation]:
    """The same results, where a recurrence gives only its states, and its equations compute the rest from those."""
    found: list[Operation] = []
    for operation in operations:
        if not is_recurrence(operation):
            found.append(operation)
            continue
        equations = Equations.of(operation, arrays)
        given = {name for state in equations.states for name in (state.current, state.final) if name}
        others = {name for part in equations.operations for name in part.outputs}
        private = {name: arrays.declare(name, arrays[name]) for name in sorted(others)}
        again = [renamed(part, private) for part in equations.operations]
        twin = Equations(
            again, [state.rename(private) for state in equations.states], equations.steps, equations.reverse
        )
        found += [*needed_for(twin.solved(arrays), given), *in_order(equations.operations)]
    return found
