"""Elementwise arithmetic, comparison, logic and conversion."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sdfg_opt.ir import dtypes, special_functions
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.onnx_impls.language import scalar_functions
from sdfg_opt.onnx_impls.language.scalar_functions import UFUNCS
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import BUILT_IN, operator

_AS_IN_NUMPY = {
    "Abs": "absolute",
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseNot": "invert",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "FloorDiv": "floor_divide",
    "GreaterOrEqual": "greater_equal",
    "IsNaN": "isnan",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "logical_not",
    "Or": "logical_or",
    "Remainder": "remainder",
    "Round": "rint",
    "Sub": "subtract",
    "Xor": "logical_xor",
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: name.lower() for name in ("Ceil", "Floor", "Trunc", "Sign", "SignBit", "CopySign", "Reciprocal")},
    **{name: name.lower() for name in ("Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p", "LogAddExp", "Sqrt")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Erf", "Erfc")},
    **{name: name.lower() for name in ("Equal", "Greater", "Less")},
}


def elementwise(name: str, function: Callable[..., Expr]) -> None:
    def body(*tensors: Any) -> None:
        tensors[-1][:] = apply(function, *tensors[:-1])

    BUILT_IN[name] = body


for _name, _ufunc in _AS_IN_NUMPY.items():
    elementwise(_name, UFUNCS[_ufunc])
elementwise("Div", scalar_functions.truncating_divide)
elementwise("TruncDiv", scalar_functions.whole_quotient)
elementwise("Pow", lambda base, exponent: p.cast(p.power(base, exponent), base.dtype))
elementwise("Rsqrt", p.rsqrt)
elementwise("Lgamma", special_functions.lgamma)
elementwise("Erfinv", special_functions.erfinv)
elementwise("Where", p.where)
elementwise("StopGradient", p.stop_gradient)
elementwise("WithGradient", p.with_gradient)
elementwise("Max", lambda *operands: functools.reduce(UFUNCS["maximum"], operands))
elementwise("Min", lambda *operands: functools.reduce(UFUNCS["minimum"], operands))
elementwise("Sum", lambda *operands: functools.reduce(p.add, operands))
elementwise("Mean", lambda *operands: p.div(functools.reduce(p.add, operands), len(operands)))


@operator
def Identity(X: Tensor, Y: Output) -> None:
    Y[:] = X


@operator
def Cast(X: Tensor, Y: Output, **_: Any) -> None:
    Y[:] = X


@operator
def CastLike(X: Tensor, like: Tensor, Y: Output, **_: Any) -> None:
    Y[:] = X


@operator
def Mod(A: Tensor, B: Tensor, C: Output, *, fmod: int = 0) -> None:
    C[:] = apply(scalar_functions.fmod, A, B) if fmod else A % B


@operator
def XLogY(X: Tensor, Y: Tensor, Z: Output, *, plus_one: int = 0) -> None:
    """`X * log(Y)`, or with `plus_one` `X * log1p(Y)`, and zero where X is zero.

    As in PyTorch, X gets no gradient there if the logarithm's argument is not positive, and Y always gets its own.
    """
    log = p.log1p if plus_one else p.log
    x, y = apply(p.stop_gradient, X), apply(p.stop_gradient, Y)
    outside = (x == 0) & (y <= -plus_one)
    slope = X * apply(log, where(outside, 1 - plus_one, Y)) + x * apply(log, where(outside, Y, 1))
    Z[:] = apply(p.with_gradient, where((x == 0) & (y == y), 0, x * apply(log, y)), slope)


@operator
def Polygamma(X: Tensor, Y: Output, *, n: int = 0) -> None:
    Y[:] = apply(special_functions.polygamma, n, X)


@operator
def Hypot(A: Tensor, B: Tensor, C: Output) -> None:
    C[:] = apply(scalar_functions.hypot, A, B)


@operator
def BitShift(X: Tensor, Y: Tensor, Z: Output, *, direction: str) -> None:
    Z[:] = X << Y if direction == "LEFT" else X >> Y


@operator
def IsInf(X: Tensor, Y: Output, *, detect_negative: int = 1, detect_positive: int = 1) -> None:
    Y[:] = apply(scalar_functions.is_infinite, X) & where(X < 0, bool(detect_negative), bool(detect_positive))


def _varies(bound: Any) -> bool:
    return isinstance(bound, Tensor) and bound.values is None


def _above(small: Any, large: Any, slope: Tensor, tie: float) -> Tensor:
    """Passes the gradient where `small < large`, and the share `tie` of it where they are equal."""
    if tie == 1:
        return where(small <= large, slope, 0)
    return where(small < large, slope, where(small == large, slope * tie, 0) if tie else 0)


def clamp(x: Tensor, lowest: Any, highest: Any, tie: float) -> Tensor:
    """Limits `x` to the bounds. NaN passes, with no gradient.

    At a bound, `x` gets the share `tie` of the gradient, and the bound the rest.
    """
    value, slope = x, x
    if lowest is not None:
        value, slope = apply(p.maximum, value, lowest), _above(lowest, x, slope, tie)
    if highest is not None:
        value, slope = apply(p.minimum, value, highest), _above(x, highest, slope, tie)
    if x.dtype not in dtypes.FLOATS:
        return value
    if _varies(lowest):
        share = _above(x, lowest, lowest, 1 - tie)
        slope = slope + (share if highest is None else where(lowest < highest, share, 0))
    if _varies(highest):
        share = _above(highest, x, highest, 1 - tie)
        slope = slope + (share if lowest is None else where(highest < lowest, highest, share))
    return apply(p.with_gradient, value, slope)


@operator
def Clip(X: Tensor, lowest: Tensor | None, highest: Tensor | None, Y: Output) -> None:
    Y[:] = clamp(X, lowest, highest, tie=1)


@operator
def Clamp(
    X: Tensor, lowest: Any, highest: Any, Y: Output, *, tie: float, pinched: Sequence[float] = (), nan: int = 0
) -> None:
    """Clip, with tensors as bounds and with any rule for ties.

    `pinched` has the three inputs' shares of the gradient where the bounds are equal: for X below, at and above them.
    With `nan`, a NaN among the three does not stop the gradient of an X that is not known to lie outside.
    """
    result = clamp(X, lowest, highest, tie)
    if pinched and X.dtype in dtypes.FLOATS:
        slope = where(lowest == highest, 0, result)
        places = itertools.product((lowest > X, lowest == X, lowest < X), (X, lowest, highest))
        for (place, tensor), share in zip(places, pinched, strict=True):
            if share:
                slope = slope + where(place & (lowest == highest), tensor * share, 0)
        if nan:
            unordered = where((lowest > X) | (highest < X), 0, X) + where(highest < lowest, highest, 0)
            slope = where(result != result, unordered, slope)
        result = apply(p.with_gradient, result, slope)
    Y[:] = result
