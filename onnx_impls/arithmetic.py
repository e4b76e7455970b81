"""Elementwise arithmetic, comparison, logic and conversion."""

import functools
from collections.abc import Callable
from typing import Any

from sdfg_opt.core import primitives as p
from sdfg_opt.core.expr import Expr
from sdfg_opt.onnx_impls import scalar_functions
from sdfg_opt.onnx_impls.registry import BUILT_IN, operator
from sdfg_opt.onnx_impls.scalar_functions import UFUNCS
from sdfg_opt.onnx_impls.tensors import Output, Tensor, apply, where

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
elementwise("Pow", lambda base, exponent: p.cast(p.power(base, exponent), base.dtype))
elementwise("Rsqrt", p.rsqrt)
elementwise("Where", p.where)
elementwise("StopGradient", p.stop_gradient)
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
def BitShift(X: Tensor, Y: Tensor, Z: Output, *, direction: str) -> None:
    Z[:] = X << Y if direction == "LEFT" else X >> Y


@operator
def IsInf(X: Tensor, Y: Output, *, detect_negative: int = 1, detect_positive: int = 1) -> None:
    Y[:] = apply(scalar_functions.is_infinite, X) & where(X < 0, bool(detect_negative), bool(detect_positive))


def clamp(x: Tensor, lowest: Any, highest: Any, tie: float) -> Tensor:
    """At a bound, `x` gets the share `tie` of the gradient and the bound the rest. NaN passes, with no gradient."""
    value, slope = x, x
    if lowest is not None:
        value = apply(p.maximum, value, lowest)
    if highest is not None:
        value = apply(p.minimum, value, highest)
    if not x.value.dtype.startswith("float"):
        return value
    for bound, sign in ((lowest, 1), (highest, -1)):
        if bound is not None:
            inside, outside = (x > bound, x < bound) if sign > 0 else (x < bound, x > bound)
            if tie == 1:
                slope = where(x >= bound if sign > 0 else x <= bound, slope, 0)
            else:
                slope = where(inside, slope, where(x == bound, slope * tie, 0) if tie else 0)
            if isinstance(bound, Tensor) and bound.values is None:
                share = where(outside, bound, where(x == bound, bound * (1 - tie), 0))
                slope = slope + share
    if all(isinstance(bound, Tensor) for bound in (lowest, highest)) and None in (lowest.values, highest.values):
        slope = where(lowest > highest, highest, slope)
    return apply(p.with_gradient, value, slope)


@operator
def Clip(X: Tensor, lowest: Tensor | None, highest: Tensor | None, Y: Output) -> None:
    Y[:] = clamp(X, lowest, highest, tie=1)


@operator
def Clamp(X: Tensor, lowest: Tensor | None, highest: Tensor | None, Y: Output, *, tie: float) -> None:
    """Clip, with tensors as bounds and with any rule for ties."""
    Y[:] = clamp(X, lowest, highest, tie)
