"""Arithmetic, logic, conversions and activations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import defined_by_onnx, operator
from sdfg_opt.onnx_files.values import require, type_named

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1"),
            *("Floor", "IsNaN", "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Sinh"),
            *("Sqrt", "Tan", "Tanh"),
        )
    },
    "BitwiseNot": torch.bitwise_not,
    "Erf": lambda x: torch.erf(x).to(x.dtype),
    "HardSwish": F.hardswish,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign(),
    "Softplus": lambda x: F.softplus(x, threshold=40),
    "Softsign": F.softsign,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
}


def _register(name: str) -> None:
    operator(name)((lambda x: _UNARY[name](x)) if name in _UNARY else (lambda a, b: _BINARY[name](a, b)))


for _name in (*_UNARY, *_BINARY):
    _register(_name)

operator("Max")(lambda *inputs: functools.reduce(torch.maximum, inputs))
operator("Min")(lambda *inputs: functools.reduce(torch.minimum, inputs))
operator("Sum")(lambda *inputs: functools.reduce(torch.add, inputs))
operator("Mean")(lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs))
operator("Where")(lambda condition, x, y: torch.where(condition, x, y))
operator("Mod")(lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b))
operator("Celu")(lambda x, *, alpha=1.0: F.celu(x, alpha))
operator("Elu")(lambda x, *, alpha=1.0: F.elu(x, alpha))
operator("Gelu")(lambda x, *, approximate="none": F.gelu(x, approximate=approximate))
operator("LeakyRelu")(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha))
operator("Swish")(lambda x, *, alpha=1.0: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x))
operator("ThresholdedRelu")(lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0))
defined_by_onnx("GeGLU SwiGLU")


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * F.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardtanh(alpha * x + beta, 0.0, 1.0)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.is_floating_point() else x.double()
    return torch.where(real < -lambd, real + bias, torch.where(real > lambd, real - bias, 0)).to(x.dtype)


@operator("Pow", scalars="exponent", fixed="exponent")
def power(x: Tensor, exponent: Any) -> Tensor:
    """The result has the type of the base, whatever that of the exponent."""
    if not isinstance(exponent, Tensor):
        return (
            (x if x.is_floating_point() or (isinstance(exponent, int) and exponent >= 0) else x.double())
            .pow(exponent)
            .to(x.dtype)
        )
    if exponent.dtype == x.dtype:
        return x.pow(exponent)
    wide = torch.float64 if x.is_floating_point() or exponent.is_floating_point() else torch.int64
    return x.to(wide).pow(exponent.to(wide)).to(x.dtype)


@operator("Clip", scalars="min max", fixed="min max")
def clip(x: Tensor, min: Any = None, max: Any = None, *, opset: int) -> Tensor:
    if opset < 11:
        # The bounds are attributes, and by default the extremes of float32.
        widest = torch.finfo(torch.float32).max
        min, max = -widest if min is None else min, widest if max is None else max
    if x.dtype is torch.float16 and max is not None and not isinstance(max, Tensor) and abs(max) > 65504:
        # `clamp` refuses a number beyond the type's range.
        max = torch.tensor(max, dtype=x.dtype)
    if x.dtype is torch.float16 and min is not None and not isinstance(min, Tensor) and abs(min) > 65504:
        min = torch.tensor(min, dtype=x.dtype)
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else x.clamp(min=min.reshape(()) if isinstance(min, Tensor) else min)
        return x if max is None else x.clamp(max=max.reshape(()) if isinstance(max, Tensor) else max)
    return x if min is None and max is None else x.clamp(min, max)


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": torch.bitwise_left_shift, "RIGHT": torch.bitwise_right_shift}[direction](x, y)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.isinf()
    if detect_negative or detect_positive:
        return x.isneginf() if detect_negative else x.isposinf()
    return torch.zeros_like(x, dtype=torch.bool)


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only floats of 8 bits."""
    return x.to(type_named(to))


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = type_named(to)
    integers = not (x.is_floating_point() or dtype.is_floating_point or dtype is torch.bool)
    require(x.dtype == dtype or (integers and x.dtype.itemsize == dtype.itemsize), "it reads the bits of a float")
    return x.to(dtype)
