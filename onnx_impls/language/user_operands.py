"""What a registered implementation is given where sizes are symbolic.

A bare symbol would mislead it: `n == 1` is false and `n % 2` is true, whatever `n` turns out to be. These sizes raise
wherever the answer depends on their value, and the tracer then keeps sizes fixed.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy

from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor


def wrap(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(wrap, value))
    if isinstance(value, Tensor | Output):
        return _Operand(value)
    return _Extent(value) if isinstance(value, sympy.Expr) else value


def _unwrap(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_unwrap, value))
    if isinstance(value, dict):
        return {name: _unwrap(item) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*_unwrap((value.start, value.stop, value.step)))
    return value.inner if isinstance(value, _Operand | _Extent) else value


class _Operand:
    """A tensor or an output, whose shape holds `_Extent`s."""

    __hash__ = object.__hash__

    def __init__(self, inner: Tensor | Output) -> None:
        self.inner = inner

    def __iter__(self) -> Iterator[Any]:
        return (wrap(self.inner[at]) for at in range(self.inner.shape[0]))  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.inner, name)
        return _forwarded(name).__get__(self) if callable(found) else wrap(found)


def _forwarded(name: str) -> Any:
    return lambda self, *args, **kwargs: wrap(getattr(self.inner, name)(*_unwrap(args), **_unwrap(kwargs)))


_OPERATORS = (
    "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow and or xor lshift rshift matmul "
    "lt le gt ge eq ne neg abs invert bool getitem setitem array_ufunc array_function"
)
for _name in _OPERATORS.split():
    setattr(_Operand, f"__{_name}__", _forwarded(f"__{_name}__"))


def _with_size(function: Callable[[Size, Size], Any], reflected: bool = False) -> Any:
    def method(self: "_Extent", other: Any) -> Any:
        if isinstance(other, _Operand):
            return NotImplemented
        if not isinstance(other, int | np.integer | _Extent):
            raise TypeError(f"a symbolic size cannot be combined with a {type(other).__name__}")
        operands = self.inner, other.inner if isinstance(other, _Extent) else int(other)
        result = function(*(reversed(operands) if reflected else operands))
        return result if isinstance(result, bool) else wrap(sizes.normal(result))

    return method


def _dividing(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    def divide(top: Size, bottom: Size) -> Size:
        if not isinstance(bottom, int):
            shapes.assume_ordered(1, bottom)
        return function(top, bottom)

    return divide


def _at_most(small: Size, large: Size) -> bool:
    if not sizes.at_most(small, large) and not sizes.at_most(large + 1, small):
        raise TypeError(f"the sizes {small} and {large} cannot be compared while compiling")
    return sizes.at_most(small, large)


def _equal(left: Size, right: Size) -> bool:
    return _at_most(left, right) and _at_most(right, left)


class _Extent:
    __array_ufunc__ = None

    __add__ = __radd__ = _with_size(operator.add)
    __mul__ = __rmul__ = _with_size(operator.mul)
    __sub__, __rsub__ = _with_size(operator.sub), _with_size(operator.sub, True)
    __floordiv__, __rfloordiv__ = (_with_size(_dividing(sizes.floor_div), side) for side in (False, True))
    __mod__, __rmod__ = (_with_size(_dividing(sizes.modulo), side) for side in (False, True))
    __le__, __ge__ = _with_size(_at_most), _with_size(_at_most, True)
    __lt__, __gt__ = (_with_size(lambda small, large: _at_most(small + 1, large), side) for side in (False, True))
    __eq__ = _with_size(_equal)

    def __init__(self, inner: Size) -> None:
        self.inner = inner

    def __neg__(self) -> Any:
        return wrap(sizes.normal(-self.inner))

    def __bool__(self) -> bool:
        return not _equal(self.inner, 0)
