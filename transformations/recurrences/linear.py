"""Runs the steps of a linear recurrence in parallel, for a GPU whose threads would find too few channels to share.

Time is cut into chunks. Over a chunk the states move by an affine map, which all chunks find at once: its offset by
running from zero, and its matrix as the product of the steps' own. A short recurrence over those maps gives the states
at which each chunk starts, and from there all chunks run at once again.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce

from sdfg_opt import settings
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import (
    Arrays,
    Loop,
    Operation,
    Scope,
    State,
    Store,
    in_order,
    is_recurrence,
    param,
    store_counts,
    whole_index,
)
from sdfg_opt.ir.recurrences import STEP, Equations, stack_of, step_of
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import as_loaded, definitions_in
from sdfg_opt.transformations.recurrences.chunks import CHUNK

_MOST_CHANNELS, _FEWEST_STEPS, _MOST_STATES = 4096, 1024, 4

Slopes = dict[int, Expr]
"""By the number of a state, the factor with which it enters a value."""


def _total(terms: Iterable[Expr], dtype: str) -> Expr:
    terms = list(terms)
    return reduce(p.add, terms) if terms else expr.constant(0, dtype)


def _slopes_of(node: Expr, args: Sequence[Slopes]) -> Slopes | None:
    """Those of a node from those of its arguments, or None if it is not linear in the states."""
    zero, numbers = expr.constant(0, node.dtype), sorted(set[int]().union(*args))
    match node.op, [bool(each) for each in args]:
        case ("add" | "sub", _) | ("neg", _):
            return {n: p.PRIMITIVES[node.op](*(each.get(n, zero) for each in args)) for n in numbers}
        case ("mul", [True, False] | [False, True]):
            factor = node.args[bool(args[0])]
            return {n: p.mul(factor, slope) for n, slope in (args[0] or args[1]).items()}
        case ("div", [True, False]) if node.dtype in dtypes.FLOATS:
            return {n: p.div(slope, node.args[1]) for n, slope in args[0].items()}
        # A branch that drops a state also drops its NaN, which a factor of 0 would keep.
        case ("where", [False, _, _]) if args[1].keys() == args[2].keys():
            return {n: p.where(node.args[0], args[1][n], args[2][n]) for n in numbers}
    return None


def _matrix(values: Sequence[Expr], states: Sequence[Expr]) -> list[Slopes] | None:
    """The slopes of each value, if all are linear in these loads of the states, and read no other element of them."""
    names, known = {state.detail.array for state in states}, dict[Expr, Slopes]()
    for node in expr.walk(values):
        args = [known[arg] for arg in node.args]
        if node in states:
            found: Slopes | None = {states.index(node): expr.constant(1, node.dtype)}
        elif node.op == "read" and node.detail.array in names:
            found = None
        else:
            found = _slopes_of(node, args) if any(args) else {}
        if found is None:
            return None
        known[node] = found
    return [known[value] for value in values]


class _Chunks:
    """Rewrites the equations of one recurrence, whose states all have one type."""

    def __init__(self, label: str, equations: Equations, arrays: Arrays) -> None:
        self.label, self.equations, self.arrays = label, equations, arrays
        self.tensor = step_of(arrays[equations.states[0].current])
        self.index = whole_index(self.tensor.shape)
        self.channels = {param(d): extent for d, extent in enumerate(self.tensor.shape) if extent != 1}
        self.loads = [self._load(state.current, STEP) for state in equations.states]
        self.operations: list[Operation] = []

    def _load(self, name: str, *outer: Size) -> Expr:
        return expr.read(Access(name, (*outer, *self.index)), self.arrays[name].dtype)

    def _store(self, name: str, index: Sequence[Size], outer: Mapping[Size, Size], value: Expr) -> Loop:
        return Loop.over(self.label, {**outer, **self.channels}, [Store(Access(name, (*index, *self.index)), value)])

    def next_values(self) -> list[Expr]:
        """Each state's next value, with all that defines it inlined. A load that cannot be is left."""
        counts, extents = store_counts(self.equations.operations), {STEP: self.equations.steps, **self.channels}
        loops = (op for op in self.equations.operations if isinstance(op, Loop))
        definitions = {name: d for loop in loops for name, d in definitions_in(loop, self.arrays, counts).items()}
        done: dict[Expr, Expr] = {}

        def rule(node: Expr) -> Expr:
            if node.op != "read" or node.args or node.detail.array not in definitions:
                return node
            if node not in done:
                value = definitions[node.detail.array].at(node, extents)
                done[node] = node
                if value is not None:
                    done[node] = as_loaded(expr.rewrite([value], rule)[value], node.detail.array, self.arrays)
            return done[node]

        return [rule(self._load(state.next, STEP)) for state in self.equations.states]

    def _run(
        self,
        outer: Mapping[Size, Size],
        initial: Sequence[Expr],
        advance: Callable[[Sequence[Expr]], Sequence[Expr]],
    ) -> list[State]:
        """Add a recurrence over `outer[STEP]` steps, for each value of the other parameters in `outer`."""
        others, states = {name: extent for name, extent in outer.items() if name != STEP}, []
        for value in initial:
            tensor = reduce(stack_of, others.values(), dataclasses.replace(self.tensor, dtype=value.dtype))
            types: list[TensorType] = [tensor, *[stack_of(tensor, outer[STEP])] * 2, tensor]
            states.append(State(*(self.arrays.declare("state", each) for each in types)))
            self.operations.append(self._store(states[-1].initial, [*others], others, value))
        values = advance([self._load(state.current, *outer) for state in states])
        parts = [self._store(state.next, [*outer], outer, value) for state, value in zip(states, values, strict=True)]
        self.operations += Equations(parts, states, outer[STEP], reverse=False).solved(self.arrays)
        return states

    def _time(self, taken: Size) -> Size:
        """The step that runs after so many others."""
        return sizes.normal(self.equations.steps - 1 - taken if self.equations.reverse else taken)

    def _at(self, value: Expr, taken: Size, states: Sequence[Expr] = ()) -> Expr:
        """A value in the step that runs after `taken` others, for these states."""
        time = {STEP: self._time(taken)}
        given = {expr.substitute(load, time): state for load, state in zip(self.loads, states, strict=False)}
        value = expr.substitute(value, time)
        return expr.rewrite([value], lambda node: given.get(node, node))[value]

    def _fill(self, outer: Mapping[Size, Size], taken: Size, initial: Sequence[Expr], values: Sequence[Expr]) -> None:
        """Run the steps as they are written, and store their states as the recurrence's own."""
        states = self._run(outer, initial, lambda now: [self._at(value, taken, now) for value in values])
        for whole, part in zip(self.equations.states, states, strict=True):
            self.operations.append(
                self._store(whole.current, [self._time(taken)], outer, self._load(part.current, *outer))
            )

    def rewritten(self, values: Sequence[Expr], matrix: Sequence[Slopes]) -> list[Operation]:
        steps, dtype, count = self.equations.steps, self.tensor.dtype, len(values)
        wide = "float64" if dtype in dtypes.FLOATS else dtype
        length = 2 ** round(math.log2(typical(steps)) / 2)
        chunks, rest = sizes.floor_div(steps, length), sizes.modulo(steps, length)
        outer, taken = {STEP: length, CHUNK: chunks}, length * CHUNK + STEP
        pairs = [(row, column) for row in range(count) for column in range(count)]

        def multiplied(now: Sequence[Expr]) -> list[Expr]:
            slopes = [{n: p.cast(self._at(slope, taken), wide) for n, slope in row.items()} for row in matrix]
            return [_total((p.mul(s, now[n * count + c]) for n, s in slopes[r].items()), wide) for r, c in pairs]

        zeros = [expr.constant(0, dtype)] * count
        offsets = self._run(outer, zeros, lambda now: [self._at(value, taken, now) for value in values])
        factors = self._run(outer, [expr.constant(int(row == column), wide) for row, column in pairs], multiplied)

        def jumped(now: Sequence[Expr]) -> list[Expr]:
            found = [p.cast(self._load(state.final or "", STEP), wide) for state in offsets]
            for (row, column), factor in zip(pairs, factors, strict=True):
                # A factor may overflow, which a state of 0 would never have met.
                term = p.where(p.equal(now[column], 0), 0, p.mul(self._load(factor.final or "", STEP), now[column]))
                found[row] = p.add(found[row], term)
            return found

        initial = [p.cast(self._load(state.initial), wide) for state in self.equations.states]
        starts = self._run({STEP: chunks}, initial, jumped)
        self._fill(outer, taken, [p.cast(self._load(state.current, CHUNK), dtype) for state in starts], values)
        if rest != 0:
            ends = [p.cast(self._load(state.final or ""), dtype) for state in starts]
            self._fill({STEP: rest}, length * chunks + STEP, ends, values)
        last = self._time(steps - 1)
        finals = [self._store(s.final, (), {}, self._load(s.next, last)) for s in self.equations.states if s.final]
        return [*self.operations, *self.equations.operations, *finals]


def _in_parallel(recurrence: Scope, arrays: Arrays) -> list[Operation]:
    types = {(arrays[state.current].dtype, arrays[state.current].shape) for state in recurrence.states}
    (dtype, shape), *others = types
    is_narrow = typical(sizes.product(shape)) <= _MOST_CHANNELS and typical(recurrence.extents[STEP]) >= _FEWEST_STEPS
    if others or not is_narrow or len(recurrence.states) > _MOST_STATES or dtype in (*dtypes.HALVES, "bool"):
        return [recurrence]
    chunks = _Chunks(recurrence.label, Equations.of(recurrence, arrays), arrays)
    values = chunks.next_values()
    inner = {name for operation in chunks.equations.operations for name in operation.outputs}
    is_inlined = not any(node.op == "read" and node.detail.array in inner for node in expr.walk(values))
    matrix = _matrix(values, chunks.loads) if is_inlined else None
    if matrix is None or settings.choose("linear_recurrences", "parallel", ["in_order"]) != "parallel":
        return [recurrence]
    return chunks.rewritten(values, matrix)


def parallel_over_time(operations: Sequence[Operation], arrays: Arrays) -> list[Operation]:
    """The operations, with each long and narrow recurrence that is linear in its states cut into chunks."""
    return in_order([part for op in operations for part in (_in_parallel(op, arrays) if is_recurrence(op) else [op])])
