"""What the translation rules write ONNX nodes with.

Arithmetic on a half-precision tensor is emitted in float32, and the result stays in float32 until something needs it
stored: an output, a library call or an explicit conversion. So the model is "eager in float32, rounded once", however
it is fused later.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sdfg_opt.export.model import Model, Node, ValueType
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.tracing.trace import Trace

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}
"""By operator, without its overload. A rule takes the emitter and the schema's arguments by name; an overload whose
arguments it does not name is not translated."""


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update({name if "." in name else f"aten.{name}": function for name in names.split()})
        return function

    return register


@functools.cache
def takes(function: Rule, names: tuple[str, ...]) -> bool:
    """Whether a rule names just these arguments."""
    try:
        inspect.signature(function).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class DeclinedError(Exception):
    """Raised by a rule that does not cover its arguments, so that PyTorch's operator runs."""


def require(condition: object, reason: str = "the generated kernels do not cover these arguments") -> None:
    """Declines the call unless the condition holds. The user is told the `reason`."""
    if not condition:
        raise DeclinedError(reason)


def _binary(op: str, reflected: bool = False) -> Callable[["Ref", Any], "Ref"]:
    def emit(self: "Ref", other: Any) -> "Ref":
        operands = [self, self.g.convert(other, self.dtype)]
        return self.g.op(op, *(reversed(operands) if reflected else operands))

    return emit


@dataclasses.dataclass(frozen=True, eq=False)
class Ref:
    """An ONNX value. `nominal` is the type that PyTorch has for it."""

    g: "Emitter"
    name: str
    dtype: str
    shape: tuple[Size, ...]
    nominal: str
    is_number: bool = False
    """Whether it is a Python float in eager, which arrives at run time."""

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, equals = _binary("And"), _binary("Or"), _binary("Equal")

    def __neg__(self) -> "Ref":
        return self.g.op("Neg", self)

    def __invert__(self) -> "Ref":
        return self.g.op("Not", self)

    def __abs__(self) -> "Ref":
        return self.g.op("Abs", self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Sequence[Size]) -> "Ref":
        same = tuple(shape) == self.shape
        return self if same else self.g.op("Reshape", self, self.g.integers(shape), shape=shape, allowzero=1)

    def expand(self, shape: Sequence[Size]) -> "Ref":
        return self if tuple(shape) == self.shape else self.g.op("Expand", self, self.g.integers(shape), shape=shape)

    def permute(self, order: Sequence[int]) -> "Ref":
        order = [axis % self.ndim for axis in order]
        if order == sorted(order):
            return self
        return self.g.op("Transpose", self, shape=[self.shape[axis] for axis in order], perm=order)

    def narrow(self, axis: int, start: Size, length: Size, step: int = 1) -> "Ref":
        if (start, length, step) == (0, self.shape[axis], 1):
            return self
        stop = sizes.normal(start + step * length)
        bounds = ([start], [stop if step > 0 else -(2**62)], [axis], [step])
        shape = [length if d == axis % self.ndim else extent for d, extent in enumerate(self.shape)]
        return self.g.op("Slice", self, *map(self.g.integers, bounds), shape=shape)

    def reduce(self, op: str, axes: Sequence[int] | int | None = None) -> "Ref":
        """Reduces with `op`, and keeps the dimensions. As in PyTorch, an empty list means all of them."""
        listed = shapes.axes(None if axes == () else axes, self.ndim)
        shape = [1 if d in listed else extent for d, extent in enumerate(self.shape)]
        return self.g.op(op, self, self.g.integers(listed), shape=shape)


_BOOLEAN = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "IsNaN", "IsInf", "SignBit")


class Emitter:
    def __init__(self, subgraph: Callable[[Trace], Model]) -> None:
        self.subgraph = subgraph
        """Translates a subtrace. As a `Subgraph`, its model can be an attribute of a node."""
        self.nodes: list[Node] = []
        self.types: dict[str, ValueType] = {}
        self.location = ""
        self.on_host = self.recomputed = False
        self.results: Sequence[TensorType | None] = ()
        """The types of the current call's results; None for those that nothing uses."""
        self.result = TensorType("float32", (), ())
        """The type of its first result, used or not."""
        self.draws = 0
        self.constants: set[str] = set()
        """The values that lowering turns into attributes of their readers."""
        self.with_gradient: set[object] = set()
        """The values of the trace from which a gradient could reach an input."""
        self._converted: dict[tuple[str, str], Ref] = {}

    @property
    def dtype(self) -> str:
        """The type to compute the current call in."""
        return dtypes.computed_in(self.result.dtype)

    def declare(self, dtype: str, shape: Sequence[Size], name: str = "") -> Ref:
        name = name or f"/{len(self.types)}"
        self.types[name] = ValueType(dtype, tuple(shape))
        return Ref(self, name, dtype, tuple(shape), dtype)

    def node(self, op: str, inputs: Sequence[Ref | None], outputs: Sequence[Ref | None], /, **attributes: Any) -> None:
        names = (tuple(ref.name if ref else "" for ref in refs) for refs in (inputs, outputs))
        self.nodes.append(Node(op, next(names), next(names), attributes, self.location, self.recomputed))
        self.constants.update(self.nodes[-1].outputs if op in ("Constant", "Sizes") else ())

    def op(
        self, op: str, /, *inputs: Ref | None, dtype: str = "", shape: Sequence[Size] | None = None, **attributes: Any
    ) -> Ref:
        """Emits a node with one result, by default of the first input's type and the inputs' broadcast shape."""
        present = [ref for ref in inputs if ref]
        dtype = dtype or ("bool" if op in _BOOLEAN else present[op == "Where"].dtype)
        result = self.declare(dtype, shapes.broadcast(*(ref.shape for ref in present)) if shape is None else shape)
        self.node(op, inputs, [result], **attributes)
        return result

    def _constant(self, values: Sequence[Any], dtype: str, shape: Sequence[int]) -> Ref:
        if all(isinstance(value, int | float) for value in values):
            return self.op("Constant", dtype=dtype, shape=shape, value=[expr.constant(v, dtype).detail for v in values])
        return self.op("Sizes", dtype=dtype, shape=shape, expressions=list(map(sizes.to_text, values)))

    def integers(self, values: Sequence[Size]) -> Ref:
        return self._constant(values, "int64", [len(values)])

    def positions(self, extent: Size) -> Ref:
        return self.op("Range", *(self.convert(bound, "int64") for bound in (0, extent, 1)), shape=[extent])

    def convert(self, value: Any, dtype: str = "") -> Ref:
        """A tensor, a number or a size as `dtype`, by default the type that the call is computed in."""
        dtype = dtype or self.dtype
        if not isinstance(value, Ref):
            require(not isinstance(value, complex))
            scalar = self._constant([value], dtypes.computed_in(dtype), [])
            return scalar if scalar.dtype == dtype else self.convert(scalar, dtype)
        if value.dtype == dtype:
            return value
        # One conversion for all uses, so that their gradients are summed before they are rounded.
        if (value.name, dtype) not in self._converted:
            self._converted[value.name, dtype] = self.op("Cast", value, dtype=dtype, to=dtype)
        return self._converted[value.name, dtype]

    def forget_conversion(self, result: Ref) -> None:
        """Make later conversions emit a node of their own instead of reusing this result."""
        self._converted = {key: ref for key, ref in self._converted.items() if ref.name != result.name}

    def optional(self, value: Any, default: float | None = None) -> Any:
        chosen = default if value is None else value
        return None if chosen is None else self.convert(chosen)

    def stored(self, ref: Ref) -> Ref:
        """The value in the type that PyTorch has for it."""
        return self.convert(ref, ref.nominal)

    def where(self, condition: Ref, chosen: Any, other: Any) -> Ref:
        dtype = next((branch.dtype for branch in (chosen, other) if isinstance(branch, Ref)), "")
        return self.op("Where", condition, self.convert(chosen, dtype), self.convert(other, dtype))

    def concatenate(self, parts: Sequence[Ref], axis: int) -> Ref:
        shape = list(parts[0].shape)
        shape[axis] = sizes.normal(sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, shape=shape, axis=axis % len(shape))

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is emitted from now on."""
        count, names = len(self.nodes), len(self.types)

        def undo() -> None:
            del self.nodes[count:]
            for name in list(self.types)[names:]:
                del self.types[name]
            self._converted = {key: ref for key, ref in self._converted.items() if ref.name in self.types}

        return undo
