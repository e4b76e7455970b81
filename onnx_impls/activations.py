"""Activation functions and dropout.

Where a branch can overflow, its argument is replaced on the other branch too. A selection sends the unused branch a
gradient of zero, and zero times infinity would be NaN.
"""

import math

import numpy as np

from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import whole_index
from sdfg_opt.onnx_impls.arithmetic import clamp, elementwise
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import operator

elementwise("Relu", p.relu)
elementwise("Sigmoid", p.sigmoid)
elementwise("Softplus", p.softplus)
elementwise("Mish", lambda x: p.mul(x, p.tanh(p.softplus(x))))


@operator
def Softsign(X: Tensor, Y: Output) -> None:
    Y[:] = X / (1 + abs(X))


@operator
def Swish(X: Tensor, Y: Output, *, alpha: float = 1.0) -> None:
    Y[:] = X * apply(p.sigmoid, alpha * X)


@operator
def Gelu(X: Tensor, Y: Output, *, approximate: str = "none") -> None:
    if approximate == "tanh":
        Y[:] = 0.5 * X * (1 + apply(p.tanh, math.sqrt(2 / math.pi) * (X + 0.044715 * (X * X * X))))
    else:
        Y[:] = 0.5 * X * (1 + apply(p.erf, X * math.sqrt(0.5)))


@operator
def LeakyRelu(X: Tensor, Y: Output, *, alpha: float = 0.01) -> None:
    Y[:] = where(X > 0, X, X * alpha)


@operator
def PRelu(X: Tensor, slope: Tensor, Y: Output) -> None:
    Y[:] = where(X > 0, X, where(X > 0, 0, X) * slope)


@operator
def ScaledElu(X: Tensor, Y: Output, *, alpha: float, scale: float, input_scale: float) -> None:
    Y[:] = where(X > 0, X * scale, apply(p.expm1, where(X > 0, 0, X) * input_scale) * (alpha * scale))


@operator
def Elu(X: Tensor, Y: Output, *, alpha: float = 1.0) -> None:
    ScaledElu(X, Y, alpha=alpha, scale=1, input_scale=1)


@operator
def Selu(X: Tensor, Y: Output, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> None:
    ScaledElu(X, Y, alpha=alpha, scale=gamma, input_scale=1)


@operator
def Celu(X: Tensor, Y: Output, *, alpha: float = 1.0) -> None:
    ScaledElu(X, Y, alpha=alpha, scale=1, input_scale=1 / alpha)


@operator
def HardSigmoid(X: Tensor, Y: Output, *, alpha: float = 0.2, beta: float = 0.5) -> None:
    if alpha > 0:
        # Comparing X itself, not a rounded function of it, puts the kinks exactly where PyTorch has them.
        Y[:] = (clamp(X, -beta / alpha, (1 - beta) / alpha, tie=0) + beta / alpha) / (1 / alpha)
    else:
        Y[:] = clamp(alpha * X + beta, 0, 1, tie=0)


@operator
def HardSwish(X: Tensor, Y: Output) -> None:
    middle = where(abs(X) >= 3, 0, X)
    slope = where(X >= 3, X, middle * (middle + 3) * (1 / 6))
    Y[:] = apply(p.with_gradient, X * (X + 3).clip(0, 6) / 6, slope)


@operator
def ThresholdedRelu(X: Tensor, Y: Output, *, alpha: float = 1.0) -> None:
    Y[:] = where(alpha < X, X, 0)


@operator
def Shrink(X: Tensor, Y: Output, *, bias: float = 0.0, lambd: float = 0.5) -> None:
    nan_or_zero = where(X != X, apply(p.stop_gradient, X), 0)
    Y[:] = where(abs(X) > lambd, where(X < 0, X + bias, X - bias), nan_or_zero)


def _scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's finalizer: a bijection in which every input bit flips every output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@operator
def SeededDropout(X: Tensor, seeds: Tensor, Y: Output, *, ratio: float, row: int = 0) -> None:
    """Dropout whose mask is a hash of a row of two random words and the position, so backward can make it again."""
    position = expr.index(sizes.dot(whole_index(Y.shape), Y.type.strides), "uint32")
    first, second = (seeds[row, word].astype(np.uint32) for word in (0, 1))
    bits = _scramble(_scramble(Tensor(X.builder, X.shape, position, "uint32") ^ first) + second)
    scale = X.builder.known([1 / (1 - ratio)], X.value.dtype)
    Y[:] = X * where(bits >= min(round(ratio * 2**32), 2**32 - 1), scale, 0)


@operator
def BinaryCrossEntropy(X: Tensor, target: Tensor, Y: Output) -> None:
    """The loss of each element. As in PyTorch, the logarithms stop at -100, and the gradient's denominator at 1e-12."""

    def loss(x: Tensor, floor: float | None) -> Tensor:
        return (target - 1) * apply(p.log1p, -x).clip(floor, None) - target * apply(p.log, x).clip(floor, None)

    least = float(np.float32(1e-12))
    steep = least > X * (1 - X)
    at_the_edge = apply(p.stop_gradient, where(steep, X, 0.5))
    tangent = apply(p.stop_gradient, (X - target) / least) * X + loss(at_the_edge, None)
    checked = apply(p.check_probability, (X >= 0) & (X <= 1) & (target >= 0) & (target <= 1), loss(X, -100))
    Y[:] = apply(p.with_gradient, checked, where(steep, tangent, loss(where(steep, 0.5, X), None)))
