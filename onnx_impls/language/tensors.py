"""Stand-ins for tensors, on which NumPy-style code builds maps.

A tensor is a scalar expression in which parameter `d` walks dimension `d`. Arithmetic and views only compose
expressions. A map is emitted where a value must exist in memory: for a reduction, a library call or an output.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import sympy

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import (
    Arrays,
    Call,
    Loop,
    Operation,
    Operator,
    Store,
    dense_like,
    identity_of,
    needed_for,
    param,
    renamed,
    whole_index,
)
from sdfg_opt.ir.rows import memory_order
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.onnx_impls.language.scalar_functions import UFUNCS
from sdfg_opt.onnx_impls.language.shapes import Shape

Axes = int | Sequence[int] | None


def _extents(shape: Shape) -> dict[Size, Size]:
    return {param(dimension): extent for dimension, extent in enumerate(shape)}


class Builder:
    """Collects the operations of one operator."""

    def __init__(self, label: str, arrays: Arrays, kind: type[Operator]) -> None:
        self.label, self.arrays, self.kind = label, arrays, kind
        self.operations: list[Operation] = []
        self._temporaries: set[str] = set()
        self._laid_out: set[str] = set()
        self._renamed: dict[str, str] = {}
        self._stored: dict[tuple[Expr, Shape, str], str] = {}
        self.assigned: dict[str, list[shapes.Part]] = {}

    def array(self, name: str) -> "Tensor":
        return Tensor(self, self.arrays[name].shape, self.arrays.element(name), self.arrays[name].dtype)

    def known(self, values: list[Any], dtype: str, shape: Shape = ()) -> "Tensor":
        scalars = [p.cast(v if isinstance(v, int | float) else expr.index(v), dtype) for v in values or [0]]
        value = scalars[-1]
        for position, scalar in enumerate(scalars[:-1]):
            value = p.where(p.equal(expr.index(param(0)), position), scalar, value)
        return Tensor(self, shape, value, dtype, values)

    def positions(self, shape: Shape, axis: int) -> "Tensor":
        """Each element's position along `axis`, in the narrowest type that is sure to hold it."""
        dtype = "int32" if sizes.largest(shape[axis]) < 2**31 else "int64"
        return Tensor(self, shape, expr.index(whole_index(shape)[axis], dtype), dtype)

    def temporary(self, tensor: TensorType) -> str:
        name = self.arrays.declare(self.label, tensor)
        self._temporaries.add(name)
        return name

    def emit(self, shape: Shape, store: Store) -> None:
        self.operations.append(Loop.over(self.label, _extents(shape), [store]))

    def layout(self, tensor: "Tensor", shape: Shape | None = None) -> TensorType:
        """A dense type for `tensor`, or for another of as many dimensions, in the memory order of what it reads."""
        extents = {name: extent for name, extent in _extents(tensor.shape).items() if extent != 1}
        reads = [node for node in expr.walk([tensor.value]) if node.op == "read"]
        moving = iter(int(name.name[1:]) for name in memory_order((), reads, extents, self.arrays))
        order = [d if extent == 1 else next(moving) for d, extent in enumerate(tensor.shape)]
        return TensorType(tensor.dtype, shape or tensor.shape, sizes.dense_strides(shape or tensor.shape, order))

    def type_of(self, tensor: "Tensor") -> TensorType:
        name = self.name_of(tensor)
        return self.layout(tensor) if name is None else self.arrays[name]

    def name_of(self, tensor: "Tensor") -> str | None:
        """The array that `tensor` is all of, if any."""
        name = tensor.value.detail.array if tensor.value.op == "read" else None
        same = name is not None and (self.arrays[name].shape, self.arrays[name].dtype) == (tensor.shape, tensor.dtype)
        return name if name is not None and same and self.arrays.element(name) is tensor.value else None

    def store(self, tensor: "Tensor") -> str:
        """The name of an array that holds `tensor`."""
        key = (tensor.value, tensor.shape, tensor.dtype)
        if key not in self._stored:
            name = self.name_of(tensor)
            if name is None:
                name = self.temporary(self.layout(tensor))
                self.operations.append(self.arrays.assignment(self.label, name, tensor.value))
            self._stored[key] = name
        return self._stored[key]

    def call(self, name: str, inputs: Iterable["Tensor"], shape: Shape, **attributes: Any) -> "Tensor":
        names = tuple(map(self.store, inputs))
        result = self.temporary(TensorType(self.arrays[names[0]].dtype, shape, sizes.dense_strides(shape)))
        return self._call(name, names, result, attributes)

    def call_with_layouts(
        self, name: str, inputs: Sequence["Tensor"], types: Sequence[TensorType], **attributes: Any
    ) -> "Tensor":
        """Emits a library call with fixed layouts.

        `types` has one for each input, which is copied if it lies otherwise, and then the result's.
        """
        names = []
        for tensor, wanted in zip(inputs, types, strict=False):
            if self.type_of(tensor).lies_as(wanted):
                names.append(self.store(tensor))
            else:
                names.append(self.temporary(wanted))
                self.operations.append(self.arrays.assignment(self.label, names[-1], tensor.value))
        result = self.temporary(types[-1])
        self._laid_out.update((*names, result))
        return self._call(name, tuple(names), result, attributes)

    def _call(self, name: str, inputs: tuple[str, ...], result: str, attributes: dict[str, Any]) -> "Tensor":
        operator = self.kind.of(labelled(name, origins_of(self.label)), **attributes)
        self.operations.append(Call(operator, inputs, (result,)))
        return self.array(result)

    def assign(self, name: str, tensor: "Tensor") -> None:
        source = self.name_of(tensor)
        fits = source not in self._laid_out or self.type_of(tensor).lies_as(self.arrays[name])
        if source is not None and source in self._temporaries and tensor.dtype == self.arrays[name].dtype and fits:
            self._temporaries.remove(source)
            self._renamed[source] = name
        else:
            value = p.cast(tensor.value, dtypes.computed_in(self.arrays[name].dtype))
            self.operations.append(self.arrays.assignment(self.label, name, value))

    def finish(self, outputs: Sequence[str]) -> list[Operation]:
        for position, name in enumerate(outputs):
            if name not in self.assigned:
                raise ValueError(f"output {position} is never assigned")
            if not shapes.may_tile(self.assigned[name], self.arrays[name].shape):
                raise ValueError(f"each element of output {position} must be assigned exactly once")
        return needed_for([renamed(operation, self._renamed) for operation in self.operations], outputs)


def _forward(name: str) -> Callable[..., "Tensor"]:
    return lambda *operands: apply(UFUNCS[name], *operands)


def _reflected(name: str) -> Callable[..., "Tensor"]:
    return lambda right, left: apply(UFUNCS[name], left, right)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    builder: Builder
    shape: Shape
    value: Expr
    dtype: str
    values: list[Any] | None = None
    """The elements, if they are known while compiling."""

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __and__, __or__, __xor__ = _forward("bitwise_and"), _forward("bitwise_or"), _forward("bitwise_xor")
    __lshift__, __rshift__ = _forward("left_shift"), _forward("right_shift")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _forward("negative"), _forward("absolute"), _forward("invert")

    def __bool__(self) -> bool:
        return bool(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Tensor":
        if ufunc is np.matmul:
            return operands[0] @ operands[1]
        if method != "__call__" or options or ufunc.__name__ not in UFUNCS:
            raise TypeError(f"`np.{ufunc.__name__}` is not available; these are: {', '.join(sorted(UFUNCS))}")
        return apply(UFUNCS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Tensor":
        name = {"amax": "max", "amin": "min"}.get(function.__name__, function.__name__)
        if name == "where":
            return apply(p.where, *args)
        if name in ("zeros_like", "ones_like"):
            return self.builder.known([int(name == "ones_like")], self.dtype).broadcast_to(self.shape)
        if name not in _METHODS:
            raise TypeError(f"`np.{name}` is not available; these are: where, zeros_like, ones_like, {_METHODS}")
        return getattr(args[0], name)(*args[1:], **kwargs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any) -> "Tensor":
        dtype = dtype if dtype in dtypes.ALL else np.dtype(dtype).name
        return self if dtype == self.dtype else Tensor(self.builder, self.shape, p.cast(self.value, dtype), dtype)

    def clip(self, lowest: Any, highest: Any) -> "Tensor":
        result = self if lowest is None else apply(p.where, self < lowest, lowest, self)
        return result if highest is None else apply(p.where, result > highest, highest, result)

    def stored(self) -> "Tensor":
        """The same values, computed once."""
        return self.builder.array(self.builder.store(self))

    def at(self, shape: Shape, index: Sequence[Size | Expr]) -> "Tensor":
        """The tensor of `shape` whose elements are those at `index`, in which parameter `d` walks its dimension `d`.

        An `Expr` is a position computed from data; out of bounds, it gives zero.
        """
        if any(isinstance(at, Expr) for at in index):
            name = self.builder.store(self)
            access, positions, inside = _split_index(name, self.shape, index)
            value = p.where(inside, expr.read(access, self.dtype, positions), expr.constant(0, self.dtype))
        else:
            value = expr.substitute(self.value, {param(d): at for d, at in enumerate(index)})
        single = {param(d): 0 for d, extent in enumerate(shape) if extent == 1}
        return Tensor(self.builder, shape, expr.substitute(value, single) if single else value, self.dtype)

    def scatter(self, shape: Shape, index: Sequence[Size | Expr], combine: str) -> "Tensor":
        """The tensor of `shape` that combines each of these elements into its place at `index`."""
        # A GPU has no atomics on fewer than 32 bits.
        dtype = self.value.dtype if dtypes.itemsize(self.value.dtype) >= 4 else "int32"
        name = self.builder.temporary(TensorType(dtype, shape, sizes.dense_strides(shape)))
        access, positions, inside = _split_index(name, shape, index)
        value = p.where(inside, p.cast(self.value, dtype), identity_of(combine, dtype))
        self.builder.emit(self.shape, Store(access, value, combine, positions))
        return self.builder.array(name)

    def broadcast_to(self, shape: Sequence[Size]) -> "Tensor":
        shape = tuple(shape)
        if shapes.broadcast(shape, self.shape) != shape:
            raise ValueError(f"shape {self.shape} does not broadcast to {shape}")
        return self if shape == self.shape else self.at(shape, whole_index(shape)[len(shape) - self.ndim :])

    def transpose(self, axes: Sequence[int] | None = None) -> "Tensor":
        order = [axis % self.ndim for axis in axes] if axes is not None else list(reversed(range(self.ndim)))
        return self.at(tuple(self.shape[axis] for axis in order), [param(order.index(d)) for d in range(self.ndim)])

    @property
    def mT(self) -> "Tensor":
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if 0 in shape:
            # Nothing is read, but the result still depends on this tensor, which keeps its gradient from being None.
            # The index walks the empty dimension, so that the read cannot be hoisted out of the loop that never runs.
            return self.at(shape, [0 if extent == 1 else param(shape.index(0)) for extent in self.shape])
        groups = shapes.reshape_groups(self.shape, shape)
        source = self
        if any(len(old) > 1 for old, _ in groups):
            # Merging dimensions is affine only on the side of the store.
            merged = tuple(sizes.product(self.shape[d] for d in old) for old, _ in groups)
            strides = self.builder.layout(self).strides
            like = TensorType(self.dtype, merged, tuple(strides[old[-1]] for old, _ in groups))
            name = self.builder.temporary(dense_like(like))
            target = Access(name, tuple(shapes.flat_index(self.shape, old) for old, _ in groups))
            self.builder.emit(self.shape, Store(target, self.value))
            source, groups = self.builder.array(name), [([d], new) for d, (_, new) in enumerate(groups)]
        index: list[Size] = [0] * source.ndim
        for old, new in groups:
            index[old[0]] = shapes.flat_index(shape, new)
        return source.at(shape, index)

    def __getitem__(self, key: Any) -> "Tensor":
        return self.at(*shapes.subscript(self.shape, key))

    def reduce(self, combine: str, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """Combines the elements along `axis`. Only a sum passes a gradient back."""
        axes = shapes.axes(axis, self.ndim)
        kept = tuple(1 if d in axes else extent for d, extent in enumerate(self.shape))
        value = self.value if combine == "add" else p.stop_gradient(self.value)
        result = Tensor(self.builder, kept, value, self.dtype)
        if kept != self.shape:
            name = self.builder.temporary(dense_like(self.builder.layout(self), value.dtype, kept))
            self.builder.emit(self.shape, Store(Access(name, whole_index(kept)), value, combine))
            result = self.builder.array(name)
        return result if keepdims else result.reshape([n for d, n in enumerate(self.shape) if d not in axes])

    def count(self, axis: Axes = None) -> "Tensor":
        """How many elements a reduction along `axis` gathers."""
        return self.builder.known([sizes.product(self.shape[d] for d in shapes.axes(axis, self.ndim))], "int64")

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return (self.astype("int64") if self.dtype == "bool" else self).reduce("add", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self.sum(axis, keepdims) / self.count(axis)

    def _extreme(self, combine: str, axis: Axes, keepdims: bool) -> "Tensor":
        """The maximum or minimum along `axis`. Equal extremes share the gradient."""
        best = (self.astype("uint8") if self.dtype == "bool" else self).reduce(combine, axis, True).astype(self.dtype)
        if self.dtype in dtypes.FLOATS:
            tied = (self == best) | (self != self)
            total = apply(p.where, tied, self, 0).sum(axis, True)
            best = apply(p.with_gradient, best, total / tied.astype(total.dtype).sum(axis, True))
        axes = shapes.axes(axis, self.ndim)
        return best if keepdims else best.reshape([n for d, n in enumerate(self.shape) if d not in axes])

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self._extreme("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self._extreme("minimum", axis, keepdims)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        inner = self.shape[-1], other.shape[-2]
        if all(isinstance(extent, int) for extent in inner) and inner[0] != inner[1]:
            raise ValueError(f"shapes {self.shape} and {other.shape} cannot be multiplied")
        shapes.assume_equal(*inner)
        batch = shapes.broadcast(self.shape[:-2], other.shape[:-2])
        operands = [operand.broadcast_to((*batch, *operand.shape[-2:])) for operand in (self, other)]
        return self.builder.call("MatMul", operands, (*batch, self.shape[-2], other.shape[-1]))


_METHODS = "broadcast_to, clip, max, mean, min, reshape, sum, transpose"


def _split_index(name: str, shape: Shape, index: Sequence[Size | Expr]) -> tuple[Access, tuple[Expr, ...], Expr]:
    """An access, its computed positions, and the condition that those along dimensions of one element are in bounds.

    A memlet cannot mark such a dimension as computed.
    """
    computed = [(at, extent) for at, extent in zip(index, shape, strict=True) if isinstance(at, Expr)]
    inside = functools.reduce(p.bit_and, (p.equal(at, 0) for at, n in computed if n == 1), expr.constant(True, "bool"))
    static = tuple(0 if n == 1 else None if isinstance(at, Expr) else at for at, n in zip(index, shape, strict=True))
    return Access(name, static), tuple(p.cast(at, "int64") for at, extent in computed if extent != 1), inside


def apply(function: Callable[..., Expr], *operands: Any) -> Tensor:
    """A scalar function over broadcast tensors and numbers."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = shapes.broadcast(*(tensor.shape for tensor in tensors))

    def element(operand: Any) -> Any:
        if isinstance(operand, sympy.Expr):
            if any(tensor.dtype not in (*dtypes.FLOATS, "int64") for tensor in tensors):
                raise TypeError("a symbolic size would widen a narrow integer, which a number does not")
            return tensors[0].builder.known([operand], "int64").value
        if not isinstance(operand, Tensor):
            return operand.item() if isinstance(operand, np.generic | np.ndarray) else operand
        repeated = sizes.product(operand.shape) != sizes.product(shape)
        costly = p.cost([operand.value]) > 2 and any(node.op == "read" for node in expr.walk([operand.value]))
        return (operand.stored() if repeated and costly else operand).broadcast_to(shape).value

    value = function(*map(element, operands))
    return Tensor(tensors[0].builder, shape, value, value.dtype)


@dataclasses.dataclass(frozen=True)
class Output:
    """What an operator assigns to, as a whole or in slices that together cover it. Without a name it is unused."""

    builder: Builder
    name: str | None

    @property
    def type(self) -> TensorType:
        assert self.name is not None
        return self.builder.arrays[self.name]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.name is None:
            return
        tensor = value if isinstance(value, Tensor) else self.builder.known([value], self.dtype)
        shape, index = shapes.subscript(self.shape, ... if key == slice(None) else key)
        self.builder.assigned.setdefault(self.name, []).append((shape, index))
        if shape == self.shape and all(shape[d] == 1 or at == param(d) for d, at in enumerate(index)):
            self.builder.assign(self.name, tensor.broadcast_to(shape))
        else:
            element = p.cast(tensor.broadcast_to(shape).value, dtypes.computed_in(self.dtype))
            self.builder.emit(shape, Store(Access(self.name, tuple(index)), element))


def where(condition: Any, chosen: Any, other: Any) -> Tensor:
    return apply(p.where, condition, chosen, other)
