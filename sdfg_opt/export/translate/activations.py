"""Activation functions."""

import math
from typing import Any

import torch

from sdfg_opt.export.translate.arithmetic import rounded, scaled, unary
from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule

unary("relu", "Relu")
unary("sigmoid", "Sigmoid")
unary("silu", "Swish")
unary("mish", "Mish")
unary("hardswish", "HardSwish")
unary("torch.softsign", "Softsign")
rule("hardsigmoid")(lambda g, self: g.op("HardSigmoid", g.convert(self), alpha=1 / 6, beta=0.5))
rule("gelu")(lambda g, self, approximate: g.op("Gelu", g.convert(self), approximate=approximate))
rule("leaky_relu")(lambda g, self, negative_slope: g.op("LeakyRelu", g.convert(self), alpha=number(negative_slope)))
rule("_prelu_kernel")(lambda g, self, weight: g.op("PRelu", g.convert(self), g.convert(weight)))
rule("celu")(lambda g, self, alpha: g.op("Celu", g.convert(self), alpha=number(alpha)))
rule("log_sigmoid_forward")(lambda g, self: -g.op("Softplus", -g.convert(self)))
rule("softshrink")(lambda g, self, lambd: g.op("Shrink", g.convert(self), lambd=number(lambd), bias=number(lambd)))
rule("hardshrink")(lambda g, self, lambd: g.op("Shrink", g.convert(self), lambd=number(rounded(lambd, self.nominal))))


def number(value: Any) -> float:
    """The value as a float attribute. Declines a symbolic size, which no attribute can hold."""
    require(isinstance(value, int | float))
    return float(value)


@rule("elu")
def elu(g: Emitter, self: Ref, alpha: float, scale: float, input_scale: float) -> Ref:
    if (scale, input_scale) == (1, 1):
        return g.op("Elu", g.convert(self), alpha=number(alpha))
    if input_scale == 1:
        return g.op("Selu", g.convert(self), alpha=number(alpha), gamma=number(scale))
    return g.op("ScaledElu", g.convert(self), alpha=number(alpha), scale=number(scale), input_scale=number(input_scale))


@rule("rrelu_with_noise")
def rrelu(g: Emitter, self: Ref, noise: Ref, lower: float, upper: float, training: bool, generator: None) -> Ref:
    require(not training)
    return g.op("LeakyRelu", g.convert(self), alpha=(number(lower) + number(upper)) / 2)


@rule("hardtanh")
def hardtanh(g: Emitter, self: Ref, min_val: Any, max_val: Any) -> Ref:
    return g.op("Clamp", g.convert(self), g.convert(min_val), g.convert(max_val), tie=0.0)


@rule("threshold")
def threshold(g: Emitter, self: Ref, threshold: Any, value: Any) -> Ref:
    return g.where(g.convert(self) <= threshold, value, g.convert(self))


@rule("softplus")
def softplus(g: Emitter, self: Ref, beta: Any, threshold: Any) -> Ref:
    x = g.convert(self)
    smooth = g.op("Softplus", scaled(x, beta))
    smooth = smooth if beta == 1 else smooth / beta
    # Beyond this, log(1 + exp(x)) rounds to x and its slope to 1, so the threshold changes nothing.
    if number(threshold) >= -math.log(torch.finfo(getattr(torch, g.dtype)).eps / 4):
        return smooth
    return g.where(scaled(x, beta) > threshold, x, smooth)


@rule("logit")
def logit(g: Emitter, self: Ref, eps: float | None) -> Ref:
    x = g.convert(self)
    if eps is None:
        # Outside 0 to 1 both logarithms' gradients are finite, and eager's is NaN.
        slope = g.op("Log", x) - g.op("Log1p", -x) + x * g.where((x >= 0) & (x <= 1), 0, math.nan)
        return g.op("WithGradient", g.op("Log", x / (1 - x)), slope)
    require(0 < eps < 0.5, "there is a kernel only for an `eps` between 0 and 0.5")
    x = g.op("Clip", x, g.convert(eps), 1 - g.convert(eps))
    return g.op("Log", x / (1 - x))


@rule("glu")
def glu(g: Emitter, self: Ref, dim: int) -> Ref:
    x, half = g.convert(self), g.result.shape[dim]
    return x.narrow(dim, 0, half) * g.op("Sigmoid", x.narrow(dim, half, half))
