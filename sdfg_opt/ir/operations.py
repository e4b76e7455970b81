"""The operations of the loop IR: the top-level nodes of an SDFG in canonical form, as immutable values.

`dace_bridge.graph.Graph` reads them from an SDFG and writes them back. Arrays are in single-assignment form: either
each element is stored exactly once, perhaps by several loops, or the array starts as the identity of one `combine`
function and every store combines into it.
"""

import collections
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeGuard

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr, constant, read, rewrite, substitution, walk
from sdfg_opt.ir.labels import label_of as label_of
from sdfg_opt.ir.sizes import Size


def param(position: int) -> Size:
    """The loop parameter (induction variable) `i<position>`."""
    return sizes.symbol(f"i{position}")


def identity_of(combine: str, dtype: str) -> Expr:
    """The identity element of a reduction."""
    lowest, highest = dtypes.limits(dtype)
    return constant({"add": 0, "mul": 1, "maximum": lowest, "minimum": highest}[combine], dtype)


def whole_index(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The identity index of an array: parameter `d` for dimension `d`, or 0 where the extent is 1."""
    return tuple(0 if extent == 1 else param(position) for position, extent in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The vector axis and width of a loop: one iteration handles `param` up to `min(param + width, stop)`."""

    param: Size
    width: int
    stop: Size


@dataclasses.dataclass(frozen=True)
class Store:
    """`target = value`, or with `combine` the reduction `target = combine(target, value)`."""

    target: Access
    value: Expr
    combine: str | None = None
    positions: tuple[Expr, ...] = ()
    """The indirect positions of `target`, as in a scatter. One out of bounds stores nothing."""

    @property
    def array(self) -> str:
        return self.target.array

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (*self.positions, self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A perfect nest of parallel loops around some stores. In an SDFG it is one map around tasklets.

    for i0 in range(extents[i0]):
        for i1 in range(extents[i1]):  # in steps of `lanes.width`, if it is the vector axis
            y[i0, i1] = f(x[i0, i1])   # a store
            s[i0] += g(x[i0, i1])      # a store with `combine="add"`
    """

    label: str
    extents: Mapping[Size, Size]
    stores: tuple[Store, ...]
    lanes: Lanes | None = None

    @classmethod
    def over(cls, label: str, extents: Mapping[Size, Size], stores: Iterable[Store]) -> "Loop":
        """Make a loop in normal form: parameters are numbered in order, and those of extent 1 are dropped."""
        kept = [name for name, extent in extents.items() if extent != 1]
        names = dict.fromkeys(extents, 0) | {name: param(position) for position, name in enumerate(kept)}
        return cls(label, extents, tuple(stores)).substitute(names, {names[name]: extents[name] for name in kept})

    @functools.cached_property
    def roots(self) -> tuple[Expr, ...]:
        return tuple(root for store in self.stores for root in store.roots)

    @functools.cached_property
    def reads(self) -> tuple[Expr, ...]:
        return tuple(node for node in walk(self.roots) if node.op == "read")

    @functools.cached_property
    def node_count(self) -> int:
        """The number of its scalar operations, loads and constants."""
        return len(walk(self.roots))

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.detail.array for node in self.reads))

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(store.array for store in self.stores))

    @property
    def accesses(self) -> list[Access]:
        return [*(store.target for store in self.stores), *(node.detail for node in self.reads)]

    @property
    def typical_size(self) -> int:
        """The estimated number of iterations."""
        return sizes.product(map(typical, self.extents.values()))

    def with_stores(self, stores: Iterable[Store]) -> "Loop":
        stores = tuple(stores)
        return self if stores == self.stores else dataclasses.replace(self, stores=stores)

    def with_values(self, new: Mapping[Expr, Expr]) -> "Loop":
        """The loop with each stored value and position replaced as `new` says."""
        return self.with_stores(
            Store(store.target, new[store.value], store.combine, tuple(new[at] for at in store.positions))
            for store in self.stores
        )

    def rewrite(self, rule: Callable[[Expr], Expr]) -> "Loop":
        """Apply a rewrite rule to all its expressions, bottom-up."""
        return self.with_values(rewrite(self.roots, rule))

    def substitute(self, values: Mapping[Size, Size], extents: Mapping[Size, Size]) -> "Loop":
        """Change the loop's variables: `values` expresses the old parameters by the new ones in `extents`."""
        values = {name: value for name, value in values.items() if name != value}
        if not values:
            return dataclasses.replace(self, extents=extents)
        moved = self.rewrite(substitution(values)).stores
        stores = tuple(dataclasses.replace(store, target=store.target.substitute(values)) for store in moved)
        return Loop(self.label, extents, stores, self.lanes)

    def rename(self, arrays: Mapping[str, str]) -> "Loop":
        def moved(access: Access) -> Access:
            return Access(arrays.get(access.array, access.array), access.index)

        loop = self.rewrite(lambda n: read(moved(n.detail), n.dtype, n.args) if n.op == "read" else n)
        return loop.with_stores(dataclasses.replace(store, target=moved(store.target)) for store in loop.stores)


@dataclasses.dataclass(frozen=True)
class State:
    """What a recurrence carries from step to step, as four arrays of one shape.

    `current` is `initial` in the first step, and in each other what `next` was in the one before. `final` gets the last
    `next`.
    """

    initial: str
    current: str
    next: str
    final: str | None = None

    def rename(self, arrays: Mapping[str, str]) -> "State":
        initial, current, following = (arrays.get(name, name) for name in (self.initial, self.current, self.next))
        return State(initial, current, following, self.final and arrays.get(self.final, self.final))


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    """Loops around a body whose parts run in order. In an SDFG it is a map around maps.

    Without local arrays it is a row kernel, whose parts are passes over the columns of one row::

        for i0 in range(rows):
            for i1 in range(columns):  s[i0] += x[i0, i1]             # a pass that reduces
            r[i0] = 1 / s[i0]                                         # a pass without parameters
            for i1 in range(columns):  y[i0, i1] = x[i0, i1] * r[i0]  # a pass that reads the result

    With them it is tiled. Its parts may be scopes, their extents may depend on the parameters around them, and they
    reduce only into local arrays::

        for b0 in range(tiles):                                       # with `total` as a local
            for b1 in range(blocks):                                  # with `panel` as a local, and `total` as a carry
                for i0, i1:      panel[i0, i1] = w[64 * b0 + i1, 256 * b1 + i0]
                for i0, i1, i2:  total[i0, i2] += x[i0, 256 * b1 + i1] * panel[i1, i2]
            for i0, i1:          y[i0, 64 * b0 + i1] = relu(total[i0, i1])

    With states it is a recurrence: one loop whose steps run in order. See `ir.recurrences`.
    """

    label: str
    extents: Mapping[Size, Size]
    body: "tuple[Loop | Scope | Call, ...]"
    """Only a recurrence holds calls, and only until autodiff is done."""
    locals: tuple[str, ...] = ()
    """The arrays of which each iteration has its own instance."""
    when: Access | None = None
    """An integer. An inner scope without parameters may have one, and then runs only if it is positive."""
    states: tuple[State, ...] = ()
    """Their `current` and `next` are among the locals."""
    reverse: bool = False
    """Whether a recurrence counts down."""

    @functools.cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The loops at any depth, in the order in which they run."""
        return tuple(loop for part in self.body for loop in loops_in(part))

    @functools.cached_property
    def placed(self) -> tuple[tuple[Mapping[Size, Size], Loop], ...]:
        """Each of `loops`, after the extents of the scopes around it."""
        inner = (
            part.placed if isinstance(part, Scope) else [({}, one) for one in loops_in(part)] for part in self.body
        )
        return tuple(({**self.extents, **around}, loop) for pairs in inner for around, loop in pairs)

    @functools.cached_property
    def all_locals(self) -> tuple[str, ...]:
        """Its own local arrays, and those of the scopes inside it."""
        return (*self.locals, *(name for part in self.body if isinstance(part, Scope) for name in part.all_locals))

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        written = (name for part in self.body for name in part.outputs if name not in self.locals)
        return tuple(dict.fromkeys([*written, *(state.final for state in self.states if state.final)]))

    @functools.cached_property
    def conditions(self) -> tuple[Access, ...]:
        """Its own `when`, and those of the scopes inside it."""
        inner = (access for part in self.body if isinstance(part, Scope) for access in part.conditions)
        return (*filter(None, [self.when]), *inner)

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        own = {name for part in self.body for name in part.outputs}.union(self.locals)
        read = [state.initial for state in self.states]
        read += [name for part in self.body for name in part.inputs if name not in own]
        return tuple(dict.fromkeys([*read, self.when.array] if self.when else read))

    def with_conditions(self, change: Callable[[Access], Access]) -> "Scope":
        body = tuple(part.with_conditions(change) if isinstance(part, Scope) else part for part in self.body)
        return dataclasses.replace(self, body=body, when=self.when and change(self.when)) if self.conditions else self

    @functools.cached_property
    def all_states(self) -> tuple[State, ...]:
        """Its own states, and those of the scopes inside it."""
        return (*self.states, *(state for part in self.body if isinstance(part, Scope) for state in part.all_states))

    @property
    def carries(self) -> tuple[str, ...]:
        """The arrays from outside that it reduces into. Inside a tiled scope, any makes it sequential."""
        combined = {store.array for loop in self.loops for store in loop.stores if store.combine}
        return tuple(name for name in self.outputs if name in combined)


@functools.lru_cache(maxsize=1 << 16)
def _offset(index: tuple[Size, ...], strides: tuple[Size, ...]) -> Size:
    return sizes.dot((0 if at is None else at for at in index), strides)


class Arrays(dict[str, TensorType]):
    """The types of a graph's arrays, by name."""

    def declare(self, hint: str, tensor: TensorType) -> str:
        """Add an array under a new name that is safe in Python and C++, and differs from every symbol."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_0123456789")[:48] or "value"
        number = len(self)
        while f"{stem}_{number}" in self:
            number += 1
        self[f"{stem}_{number}"] = tensor
        return f"{stem}_{number}"

    def element(self, name: str) -> Expr:
        """A load of the array at its identity index."""
        return read(Access(name, whole_index(self[name].shape)), self[name].dtype)

    def assignment(self, label: str, name: str, value: Expr) -> Loop:
        """The loop that sets each element of an array to `value`, in which parameter `d` walks dimension `d`."""
        shape = self[name].shape
        store = Store(Access(name, whole_index(shape)), value)
        return Loop.over(label, {param(position): extent for position, extent in enumerate(shape)}, [store])

    def offset(self, access: Access) -> Size:
        """The linear offset of an access in elements, counting indirect positions as zero."""
        return _offset(access.index, self[access.array].strides)

    def typical_bytes(self, name: str) -> int:
        return typical(self[name].elements) * dtypes.itemsize(self[name].dtype)


def dense_like(tensor: TensorType, dtype: str | None = None, shape: Sequence[Size] | None = None) -> TensorType:
    """A contiguous type whose dimensions have the same order in memory as those of `tensor`."""
    shape = tensor.shape if shape is None else tuple(shape)
    order = list(range(len(shape)))
    # A dimension that is broadcast, or has a single element, has no place in memory and stays where it is.
    placed = [d for d in order if tensor.shape[d] != 1 and tensor.strides[d] != 0]
    for slot, dimension in zip(placed, sorted(placed, key=lambda d: -abs(typical(tensor.strides[d]))), strict=True):
        order[slot] = dimension
    return TensorType(dtype or tensor.dtype, shape, sizes.dense_strides(shape, order))


@dataclasses.dataclass(frozen=True)
class Operator:
    """The operator of a library node. Subclasses in higher layers say how to expand, differentiate and run it."""

    name: str
    encoded: str = "{}"
    """The attributes, as JSON."""

    kinds: ClassVar[dict[str, type["Operator"]]] = {}

    def __init_subclass__(cls) -> None:
        cls.kinds[cls.__name__] = cls

    @classmethod
    def of(cls, name: str, /, **attributes: Any) -> "Operator":
        return cls(name, json.dumps(attributes, sort_keys=True))

    @property
    def attributes(self) -> dict[str, Any]:
        return json.loads(self.encoded)

    @property
    def is_library_call(self) -> bool:
        """Whether it runs as a call of a library, unless a hook expands it."""
        return True

    @property
    def runs_as(self) -> CallKind:
        return CallKind.LIBRARY

    @property
    def needs_strides(self) -> bool:
        """Whether its operands and results must keep the layouts that they have."""
        return self.runs_as not in (CallKind.LIBRARY, CallKind.KERNELS)

    @property
    def reads_any_strides(self) -> bool:
        """Whether, despite `needs_strides`, an operand need keep only its contiguous dimension."""
        return False

    @property
    def is_random(self) -> bool:
        return False

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product, whose pure implementation is a contraction."""
        return False

    @property
    def only_steers_gradients(self) -> bool:
        """Whether its results are copies of inputs, which fusion removes once autodiff is done."""
        return False

    def gradient_reaches(self, output: int) -> Collection[int] | None:
        """The positions of the inputs that get a gradient from an output, or None for all."""
        return None

    def inner_calls(self, arrays: Arrays) -> "list[Call]":
        """The calls that its gradient will make and its expansion does not show, on new arrays."""
        return []

    def is_generated(self, call: "Call", arrays: Arrays) -> bool:
        """Whether the default pipeline replaces this call by maps."""
        return not self.is_library_call

    def expand(self, call: "Call", arrays: Arrays) -> "list[Operation] | None":
        """The operations of its pure implementation, or None if it has none."""
        return None

    def reverse(
        self, call: "Call", cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> "list[Operation]":
        """The gradient rule (VJP): operations that compute the inputs' gradients from the outputs' cotangents.

        `cotangents` names those arrays by output position, and `needs_gradient` the gradients by input position.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def recomputation(self, call: "Call", arrays: Arrays) -> float:
        """The cost of recomputing the results instead of saving them. Up to 1, that is done by default."""
        return float("inf")


class Alias(Operator):
    """A view: the result is the argument's memory from element `offset` on, with a shape and strides of its own.

    With `inward` it is the other way round: the argument has been written straight into the result, or into a piece of
    it.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """An operator applied to whole arrays. In an SDFG it is a library node."""

    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    pure: bool = False
    """Whether the user has selected the pure implementation."""

    @property
    def label(self) -> str:
        return self.operator.name

    def rename(self, arrays: Mapping[str, str]) -> "Call":
        inputs, outputs = (tuple(arrays.get(name, name) for name in names) for names in (self.inputs, self.outputs))
        if (inputs, outputs) == (self.inputs, self.outputs):
            return self
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """An opaque part of the graph that a hook has taken out of canonical form, for `reason`.

    Our transformations leave it alone, and DaCe generates its code as it stands.
    """

    label: str
    reason: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


Operation = Loop | Scope | Call | Foreign


def is_tiled(operation: Operation) -> bool:
    return isinstance(operation, Scope) and bool(operation.all_locals)


def is_recurrence(operation: Operation) -> TypeGuard[Scope]:
    return isinstance(operation, Scope) and bool(operation.states)


def is_row_kernel(operation: Operation) -> TypeGuard[Scope]:
    return isinstance(operation, Scope) and not operation.all_locals


def loops_in(operation: Operation) -> tuple[Loop, ...]:
    if isinstance(operation, Scope):
        return operation.loops
    return (operation,) if isinstance(operation, Loop) else ()


def map_loops(operation: Operation, change: Callable[[Loop], Loop]) -> Operation:
    """Apply `change` to each loop in an operation."""
    if isinstance(operation, Scope):
        body: Any = tuple(map_loops(part, change) for part in operation.body)
        return operation if body == operation.body else dataclasses.replace(operation, body=body)
    return change(operation) if isinstance(operation, Loop) else operation


def renamed(operation: Operation, arrays: Mapping[str, str]) -> Operation:
    if isinstance(operation, Call):
        return operation.rename(arrays)
    if isinstance(operation, Scope):
        body: Any = tuple(renamed(part, arrays) for part in operation.body)
        when = operation.when and Access(arrays.get(operation.when.array, operation.when.array), operation.when.index)
        own = tuple(arrays.get(name, name) for name in operation.locals)
        new = {"body": body, "when": when, "locals": own, "states": tuple(s.rename(arrays) for s in operation.states)}
        is_same = all(getattr(operation, field) == value for field, value in new.items())
        return operation if is_same else dataclasses.replace(operation, **new)
    return map_loops(operation, lambda loop: loop.rename(arrays))


def store_counts(operations: Iterable[Operation]) -> collections.Counter[str]:
    """For each array, how many stores and other operations write to it."""
    counts: collections.Counter[str] = collections.Counter()
    for operation in operations:
        stored = [store.array for loop in loops_in(operation) for store in loop.stores]
        counts.update([*stored, *set(operation.outputs).difference(stored)])
    return counts


def by_array(operations: Iterable[Operation], side: str) -> dict[str, list[Operation]]:
    """For each array, the operations that have it among their `inputs`, or their `outputs`."""
    found: dict[str, list[Operation]] = {}
    for operation in operations:
        for name in dict.fromkeys(getattr(operation, side)):
            found.setdefault(name, []).append(operation)
    return found


def predecessors(operations: Sequence[Operation]) -> dict[Operation, list[Operation]]:
    """For each operation, those that must run before it: the writers of its inputs, and for a draw the one before."""
    writers = by_array(operations, "outputs")
    before = {op: [w for name in op.inputs for w in writers.get(name, ()) if w is not op] for op in operations}
    draws = [op for op in operations if isinstance(op, Call) and op.operator.is_random]
    draws.sort(key=lambda draw: draw.operator.attributes["draw"])
    for earlier, later in itertools.pairwise(draws):
        before[later].append(earlier)
    return before


def in_order(operations: Sequence[Operation]) -> list[Operation]:
    """Sort operations topologically, and otherwise keep their order."""
    writers = by_array(operations, "outputs")
    return postorder(operations, lambda op: [w for name in op.inputs for w in writers.get(name, ()) if w is not op])


def needed_for(operations: Sequence[Operation], results: Iterable[str]) -> list[Operation]:
    """Eliminate dead code: keep the operations and stores that contribute to `results` or draw random numbers."""
    needed = set(results)
    kept: list[Operation] = []
    for operation in reversed(in_order(operations)):
        if isinstance(operation, Loop):
            operation = operation.with_stores(store for store in operation.stores if store.array in needed)
        elif is_recurrence(operation) and needed.intersection(operation.outputs):
            operation = _serving(operation, needed)
        if needed.intersection(operation.outputs) or (isinstance(operation, Call) and operation.operator.is_random):
            kept.append(operation)
            needed.update(operation.inputs)
    return kept[::-1]


def _serving(recurrence: Scope, results: Collection[str]) -> Scope:
    """The recurrence without the stores and the states that `results` do not need. One state always stays."""
    live = {state for state in recurrence.states if state.final in results}
    while True:
        wanted = [*(name for name in recurrence.outputs if name in results), *(state.next for state in live)]
        body: Any = tuple(needed_for(recurrence.body, wanted))
        read = {name for part in body for name in part.inputs}
        more = {state for state in recurrence.states if state.current in read} - live
        if live and not more:
            break
        live |= more or {recurrence.states[0]}
    kept = (state for state in recurrence.states if state in live)
    states = tuple(state if state.final in results else dataclasses.replace(state, final=None) for state in kept)
    if states == recurrence.states and set(body) == set(recurrence.body):
        return recurrence
    used = {name for part in body for name in part.outputs}.union(state.current for state in states)
    own = tuple(name for name in recurrence.locals if name in used)
    return dataclasses.replace(recurrence, body=body, locals=own, states=states)


def postorder(roots: Sequence[Any], before: Callable[[Any], Sequence[Any]]) -> list[Any]:
    """The nodes of any graph that `roots` reach, each after those that `before` gives for it."""
    return walk(roots, before)
