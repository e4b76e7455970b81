"""The gradient of a recurrence: that of its equations, with each state running the other way."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.axes import dimension_of
from sdfg_opt.ir.labels import gradient_label
from sdfg_opt.ir.operations import (
    Arrays,
    Call,
    Loop,
    Operation,
    Operator,
    State,
    dense_like,
    in_order,
    is_recurrence,
    needed_for,
    postorder,
)
from sdfg_opt.ir.recurrences import Equations, step_of
from sdfg_opt.onnx_impls.stepwise import with_products

Reverse = Callable[
    [Sequence[Operation], Mapping[str, str], Collection[str], Arrays], tuple[list[Operation], dict[str, str]]
]
"""Differentiates operations without a cycle, given the cotangent of some arrays and those that need a gradient. Returns
the backward operations, and the gradients that they compute."""

_folded: contextvars.ContextVar["Folded"] = contextvars.ContextVar("sdfg_opt_folded")


class Folded:
    """Operations with a library node in the place of each recurrence, since DaCe's engine takes one state."""

    def __init__(self, operations: Sequence[Operation], arrays: Arrays, reverse: Reverse) -> None:
        self.recurrences, self.reverse = [op for op in operations if is_recurrence(op)], reverse
        calls: dict[Operation, Call] = {}
        for number, scope in enumerate(self.recurrences):
            links = _links(Equations.of(scope, arrays), arrays)
            reached = (_upstream(links, [name]) for name in scope.outputs)
            reaches = [[at for at, name in enumerate(scope.inputs) if name in names] for names in reached]
            calls[scope] = Call(Recurrence.of(scope.label, number=number, reaches=reaches), scope.inputs, scope.outputs)
        self.operations = [calls.get(operation, operation) for operation in operations]

    def unfolded(self, operation: Operation) -> Operation:
        if isinstance(operation, Call) and isinstance(operation.operator, Recurrence):
            return self.recurrences[operation.operator.attributes["number"]]
        return operation

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _folded.set(self)
        try:
            yield
        finally:
            _folded.reset(token)


def _links(equations: Equations, arrays: Arrays) -> dict[str, list[str]]:
    """For each array, those that its gradient goes to."""
    links: dict[str, list[str]] = {}
    for operation in equations.operations:
        for position, name in enumerate(operation.outputs):
            if isinstance(operation, Loop):
                (store,) = operation.stores
                sources = [node.detail.array for node in p.differentiable_reads(store.value)]
            else:
                assert isinstance(operation, Call)
                reached = operation.operator.gradient_reaches(position)
                sources = [each for at, each in enumerate(operation.inputs) if reached is None or at in reached]
            links.setdefault(name, []).extend(source for source in sources if arrays[source].dtype in dtypes.FLOATS)
    for state in (state for state in equations.states if arrays[state.current].dtype in dtypes.FLOATS):
        links[state.current], links[state.final or ""] = [state.initial, state.next], [state.next]
    return links


def _upstream(links: Mapping[str, Sequence[str]], names: Collection[str]) -> set[str]:
    return set(postorder(list(names), lambda name: links.get(name, ())))


def _skipping_unused_step(
    operations: Sequence[Operation], zeros: Collection[str], seeds: Collection[str], last: sizes.Size
) -> list[Operation]:
    """Give nothing for the part of the `last` step that only computes states which nobody uses.

    Their cotangents, `zeros`, would make NaN of an infinite derivative, where eager never visits that part.
    """
    live, time, found = set(seeds).difference(zeros), dict.fromkeys(zeros, 0), []
    for operation in in_order(operations):
        if not live.isdisjoint(operation.inputs):
            live.update(operation.outputs)
        elif isinstance(operation, Loop):
            reads = [node.detail for node in operation.reads if node.detail.array in time]
            if reads and (step := reads[0].index[time[reads[0].array]]) in operation.extents:
                is_used = p.not_equal(expr.index(step), expr.index(last))
                stores = []
                for store in operation.stores:
                    if (dimension := dimension_of(step, store.target)) is not None:
                        time[store.array] = dimension
                    # Sums and copies of zeros are zeros, and a product must stay recognizable.
                    stays = all(n.op in ("read", "add", "neg", "constant") for n in expr.walk([store.value]))
                    stays |= bool(store.combine) and all(arg.op == "read" for arg in store.value.args)
                    stores.append(
                        store if stays else dataclasses.replace(store, value=p.where(is_used, store.value, 0))
                    )
                operation = operation.with_stores(stores)
        else:
            time.update(dict.fromkeys(operation.outputs, 0) if not time.keys().isdisjoint(operation.inputs) else {})
        found.append(operation)
    return found


class Recurrence(Operator):
    """Stands for the recurrence with this `number` while a graph is differentiated."""

    def gradient_reaches(self, output: int) -> Collection[int]:
        return self.attributes["reaches"][output]

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        equations, label = (
            Equations.of(_folded.get().recurrences[self.attributes["number"]], arrays),
            gradient_label(self.name),
        )
        given = {call.outputs[position]: name for position, name in cotangents.items()}
        wanted = {call.inputs[position]: name for position, name in needs_gradient.items()}
        links = _links(equations, arrays)
        useful = _upstream(links, given)
        states = [s for s in equations.states if s.current in useful and _upstream(links, [s.current]) & wanted.keys()]

        def new(like: str) -> str:
            return arrays.declare(f"gradient_{like}", dense_like(arrays[like]))

        def filled(name: str, terms: Sequence[str]) -> str:
            values = [*map(arrays.element, terms)] or [expr.constant(0, arrays[name].dtype)]
            backward.append(arrays.assignment(label, name, functools.reduce(p.add, values)))
            return name

        # Each cotangent gets an array of its own to arrive at, since one array may have two.
        delayed = {state: new(state.next) for state in equations.states if state in states or state.final in given}
        finals = {state.final for state in equations.states}
        arriving = [*((n, g) for n, g in given.items() if n not in finals), *((s.next, g) for s, g in delayed.items())]
        forward, seeds = list(equations.operations), {}
        for name, cotangent in arriving:
            seeds[copy := arrays.declare(name, arrays[name])] = cotangent
            forward.append(arrays.assignment(self.name, copy, arrays.element(name)))
        backward, gradients = _folded.get().reverse(forward, seeds, [*wanted, *(s.current for s in states)], arrays)
        unused = [name for state, name in delayed.items() if state.final not in given]
        last = 0 if equations.reverse else equations.steps - 1
        backward = _skipping_unused_step(backward, unused, list(seeds.values()), last)

        terms, reversed_states = {name: [gradients[name]] if name in gradients else [] for name in wanted}, []
        for state, current in delayed.items():
            first = given.get(state.final or "") or filled(arrays.declare("gradient", step_of(arrays[current])), [])
            following = filled(new(state.current), [gradients[state.current]] if state.current in gradients else [])
            final = new(state.initial) if state.initial in wanted else None
            reversed_states.append(State(first, current, following, final))
            terms.get(state.initial, []).extend(filter(None, [final]))
        for name, result in wanted.items():
            filled(result, terms[name])
        solved = Equations(backward, reversed_states, equations.steps, not equations.reverse).solved(arrays)
        return with_products(needed_for(solved, wanted.values()), arrays)
