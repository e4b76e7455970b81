"""The top-level pieces of an SDFG in canonical form, as immutable values that are cheap to take apart.

`graph.Graph` reads them from an SDFG and writes them back. Every array is assigned once: either each element is
stored exactly once, perhaps by several loops, or the array starts as the identity of one `combine` function and
every store combines into it.
"""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr, constant, read, rewrite, substitution, walk
from sdfg_opt.ir.labels import label_of as label_of
from sdfg_opt.ir.sizes import Size


def param(position: int) -> Size:
    return sizes.symbol(f"i{position}")


def identity_of(combine: str, dtype: str) -> Expr:
    lowest, highest = dtypes.limits(dtype)
    return constant({"add": 0, "mul": 1, "maximum": lowest, "minimum": highest}[combine], dtype)


def whole_index(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index that walks dimension `d` with parameter `d`."""
    return tuple(0 if extent == 1 else param(position) for position, extent in enumerate(shape))


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Marks a loop as vectorized: an iteration handles `param` up to `min(param + width, stop)` at once."""

    param: Size
    width: int
    stop: Size


@dataclasses.dataclass(frozen=True)
class Store:
    target: Access
    value: Expr
    combine: str | None = None
    positions: tuple[Expr, ...] = ()
    """The computed positions of `target`; one out of bounds stores nothing."""

    @property
    def array(self) -> str:
        return self.target.array

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (*self.positions, self.value)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A map in which each parameter counts from zero, around tasklets that handle one element or one vector."""

    label: str
    extents: Mapping[Size, Size]
    stores: tuple[Store, ...]
    lanes: Lanes | None = None

    @classmethod
    def over(cls, label: str, extents: Mapping[Size, Size], stores: Iterable[Store]) -> "Loop":
        """A loop whose parameters are numbered in order, without those that take a single value."""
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
        return sizes.product(map(typical, self.extents.values()))

    def with_stores(self, stores: Iterable[Store]) -> "Loop":
        stores = tuple(stores)
        return self if stores == self.stores else dataclasses.replace(self, stores=stores)

    def with_values(self, new: Mapping[Expr, Expr]) -> "Loop":
        return self.with_stores(
            Store(store.target, new[store.value], store.combine, tuple(new[at] for at in store.positions))
            for store in self.stores
        )

    def rewrite(self, rule: Callable[[Expr], Expr]) -> "Loop":
        return self.with_values(rewrite(self.roots, rule))

    def substitute(self, values: Mapping[Size, Size], extents: Mapping[Size, Size]) -> "Loop":
        """The same stores over the parameters in `extents`, in which `values` expresses the old ones."""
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


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A map over rows, around passes over the columns of one row. A pass without parameters runs once per row."""

    label: str
    extents: Mapping[Size, Size]
    passes: tuple[Loop, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for loop in self.passes for name in loop.outputs))

    @property
    def inputs(self) -> tuple[str, ...]:
        own = self.outputs
        return tuple(dict.fromkeys(name for loop in self.passes for name in loop.inputs if name not in own))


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
        return read(Access(name, whole_index(self[name].shape)), self[name].dtype)

    def assignment(self, label: str, name: str, value: Expr) -> Loop:
        """The loop that sets each element of an array to `value`, in which parameter `d` walks dimension `d`."""
        shape = self[name].shape
        store = Store(Access(name, whole_index(shape)), value)
        return Loop.over(label, {param(position): extent for position, extent in enumerate(shape)}, [store])

    def offset(self, access: Access) -> Size:
        """Where the element lies in memory, counting computed positions as zero."""
        return _offset(access.index, self[access.array].strides)

    def typical_bytes(self, name: str) -> int:
        return typical(self[name].elements) * dtypes.itemsize(self[name].dtype)


def dense_like(tensor: TensorType, dtype: str | None = None, shape: Sequence[Size] | None = None) -> TensorType:
    """A type without gaps or overlap whose dimensions lie in memory in the same order."""
    shape = tensor.shape if shape is None else tuple(shape)
    order = list(range(len(shape)))
    # A dimension that is broadcast, or has a single element, has no place in memory and stays where it is.
    placed = [d for d in order if tensor.shape[d] != 1 and tensor.strides[d] != 0]
    for slot, dimension in zip(placed, sorted(placed, key=lambda d: -abs(typical(tensor.strides[d]))), strict=True):
        order[slot] = dimension
    return TensorType(dtype or tensor.dtype, shape, sizes.dense_strides(shape, order))


@dataclasses.dataclass(frozen=True)
class Operator:
    """What a library node does. The layers above say, in subclasses, how to expand, reverse and run it."""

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
        """Whether it runs as it is, unless a hook expands it."""
        return True

    @property
    def runs_as(self) -> str:
        """The kind of step in the launch plan, or `kernels` if maps take its place once autodiff is done."""
        return "library"

    @property
    def needs_strides(self) -> bool:
        """Whether its operands and results must keep the layouts that they have."""
        return self.runs_as not in ("library", "kernels")

    @property
    def is_random(self) -> bool:
        return False

    def is_generated(self, call: "Call", arrays: Arrays) -> bool:
        """Whether the default pipeline replaces this call by maps."""
        return not self.is_library_call

    def expand(self, call: "Call", arrays: Arrays) -> "list[Operation] | None":
        """The pure implementation, if there is one."""
        return None

    def reverse(
        self, call: "Call", given: Mapping[int, str], required: Mapping[int, str], arrays: Arrays
    ) -> "list[Operation]":
        """What computes the gradients of the `required` inputs from the `given` gradients of outputs."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def recomputation(self, call: "Call", arrays: Arrays) -> float:
        """The price of computing the results again instead of saving them; at most 1 if it is worth it by default."""
        return float("inf")


class Alias(Operator):
    """The result is the argument's memory from element `offset` on, seen through its own shape and strides. With
    `inward` it is the other way round: the argument has been written straight into the result, or into a piece of it.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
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
    """Whatever else a hook has left. Our transformations leave it alone, and DaCe generates its code as it stands."""

    label: str
    reason: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


Operation = Loop | Rows | Call | Foreign


def loops_in(operation: Operation) -> tuple[Loop, ...]:
    if isinstance(operation, Rows):
        return operation.passes
    return (operation,) if isinstance(operation, Loop) else ()


def map_loops(operation: Operation, change: Callable[[Loop], Loop]) -> Operation:
    if isinstance(operation, Rows):
        passes = tuple(map(change, operation.passes))
        return operation if passes == operation.passes else dataclasses.replace(operation, passes=passes)
    return change(operation) if isinstance(operation, Loop) else operation


def renamed(operation: Operation, arrays: Mapping[str, str]) -> Operation:
    if isinstance(operation, Call):
        return operation.rename(arrays)
    return map_loops(operation, lambda loop: loop.rename(arrays))


def store_counts(operations: Iterable[Operation]) -> collections.Counter[str]:
    """For each array, how many stores and other operations write to it."""
    counts: collections.Counter[str] = collections.Counter()
    for operation in operations:
        counts.update([store.array for loop in loops_in(operation) for store in loop.stores] or operation.outputs)
    return counts


def by_array(operations: Iterable[Operation], side: str) -> dict[str, list[Operation]]:
    """For each array, the operations that have it among their `inputs`, or their `outputs`."""
    found: dict[str, list[Operation]] = {}
    for operation in operations:
        for name in dict.fromkeys(getattr(operation, side)):
            found.setdefault(name, []).append(operation)
    return found


def in_order(operations: Sequence[Operation]) -> list[Operation]:
    """Each after the writers of its inputs, and otherwise as given."""
    writers = by_array(operations, "outputs")
    return postorder(operations, lambda op: [w for name in op.inputs for w in writers.get(name, ()) if w is not op])


def needed_for(operations: Sequence[Operation], results: Iterable[str]) -> list[Operation]:
    """Without the operations and stores that neither contribute to `results` nor draw random numbers."""
    needed = set(results)
    kept: list[Operation] = []
    for operation in reversed(in_order(operations)):
        if isinstance(operation, Loop):
            operation = operation.with_stores(store for store in operation.stores if store.array in needed)
        if needed.intersection(operation.outputs) or (isinstance(operation, Call) and operation.operator.is_random):
            kept.append(operation)
            needed.update(operation.inputs)
    return kept[::-1]


def postorder(roots: Sequence[Any], before: Callable[[Any], Sequence[Any]]) -> list[Any]:
    return walk(roots, before)
