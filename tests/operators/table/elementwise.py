"""Arithmetic, comparison, logic, activation functions and conversions."""

import operator

import torch
import torch.nn.functional as F

from tests.operators.rows import BITS, EVERY, INTEGERS, NUMBERS, WIDE, Row, among, between, mask, normal, stepped

POSITIVE, UNIT, STEPS = between(0.3, 4), between(-0.9, 0.9), stepped()
KINKS = STEPS.shifted_in_second_order()
NONZERO = among(-3, -2, -1, 1, 1.5, 2, 5)


def named(names, *samples, source=torch, **options):
    return [Row(name, getattr(source, name), *samples, **options) for name in names.split()]


def in_place(names, *samples, **options):
    def twin(name):
        return lambda x, *rest: getattr(x.clone(), name)(*rest)

    return [Row(name, twin(name), *samples, **options) for name in names.split()]


UNARY = [
    *named("exp exp2 expm1 sin cos atan sinh cosh tanh asinh erf erfc sigmoid", dtypes=EVERY),
    *named("log log2 log10 log1p sqrt rsqrt reciprocal", POSITIVE, dtypes=NUMBERS),
    *named("asin acos atanh tan", UNIT),
    *named("acosh", between(1.2, 9)),
    *named("abs neg sign sgn ceil floor round trunc square", STEPS, dtypes=NUMBERS),
    *named("frac"),
    *named("bitwise_not", STEPS, dtypes=BITS),
    *named("logical_not isnan isinf isposinf isneginf isfinite signbit nan_to_num", STEPS, dtypes=EVERY),
    Row("nan_to_num with values", lambda x: x.nan_to_num(1.5, 7, -7)),
    Row("logit", lambda x: torch.logit(x, 0.125), among(0.1, 0.125, 0.3, 0.5, 0.875, 0.9)),
    Row("detach", lambda x: x * x.detach()),
    *(Row(f"x ** {n}", lambda x, n=n: x**n, STEPS, dtypes=NUMBERS) for n in (0, 1, 2, 3, 5)),
    *(Row(f"x ** {n}", lambda x, n=n: x**n, POSITIVE) for n in (0.5, -0.5, -1, -2, 1.7)),
    Row("2.5 ** x", lambda x: 2.5**x, dtypes=NUMBERS),
    Row("scalars on the left", lambda x: (3 - x, 3 / x, 3 * x, 3 + x), NONZERO, dtypes=NUMBERS),
    Row("scalars that float32 lacks", lambda x: (x + 0.1) * 1.0000000001 / 0.3 - 1e-9, dtypes=NUMBERS),
    Row("comparison with scalars", lambda x: (x < 1, x >= 0.5, x == 2, x != -1, x > 300), STEPS, dtypes=EVERY),
    Row("x % 2", lambda x: (x % 2, torch.fmod(x, 2)), STEPS, dtypes=NUMBERS),
    Row("clamp", lambda x: x.clamp(-1, 2), STEPS, dtypes=NUMBERS),
    Row("clamp from below", lambda x: x.clamp(min=0.5), STEPS, dtypes=NUMBERS),
    Row("clamp with crossed bounds", lambda x: x.clamp(2, 1), STEPS, dtypes=NUMBERS),
    Row("clamp with equal bounds", lambda x: x.clamp(1, 1), STEPS),
    Row("clamp_min", lambda x: x.clamp_min(0), STEPS, dtypes=NUMBERS),
    Row("clamp_max", lambda x: x.clamp_max(1), STEPS, dtypes=NUMBERS),
    *in_place("exp_ abs_ relu_ sigmoid_ zero_", STEPS),
]

BINARY = [
    *named("add mul maximum minimum", STEPS, STEPS, dtypes=EVERY),
    *named("sub rsub", STEPS, STEPS, dtypes=NUMBERS),
    *named("div fmod remainder", STEPS, NONZERO, dtypes=NUMBERS),
    Row("floor_divide", operator.floordiv, STEPS.constant(), NONZERO.constant(), dtypes=NUMBERS),
    Row("div, rounded down", lambda a, b: a.div(b, rounding_mode="floor"), STEPS, NONZERO, dtypes=NUMBERS),
    Row("div, truncated", lambda a, b: a.div(b, rounding_mode="trunc"), STEPS, NONZERO, dtypes=NUMBERS),
    Row("add with alpha", lambda a, b: a.add(b, alpha=3) * a.sub(b, alpha=2), STEPS, STEPS, dtypes=NUMBERS),
    Row("pow", torch.pow, POSITIVE, normal()),
    Row("pow at zero", torch.pow, among(0, 1, 2), among(0, 1, 2, 3), skip=("second order",)),
    Row("pow of integers", torch.pow, among(-1, -0.5, 0.5, 3), among(-1, -0.5, 0, 0.5, 1, 2), dtypes=INTEGERS),
    *named("atan2", normal(), normal()),
    *named("copysign", STEPS, NONZERO),
    *named("logaddexp", STEPS, STEPS),
    Row("xlogy", torch.xlogy, STEPS, POSITIVE),
    Row("xlogy at zero", torch.xlogy, among(0, 1), among(0, 2), skip=("second order",)),
    *named("lt le gt ge eq ne logical_and logical_or logical_xor", STEPS, STEPS, dtypes=EVERY),
    *named("bitwise_and bitwise_or bitwise_xor", STEPS, STEPS, dtypes=BITS),
    *named("bitwise_left_shift bitwise_right_shift", STEPS, among(-1, 0, 0.5, 1, 3, 16, 40), dtypes=INTEGERS),
    Row("shift operators", lambda a, b: (a << b, a >> 1), STEPS, among(0, 1, 2), dtypes=INTEGERS),
    Row("addcmul", lambda a, b, c: a.addcmul(b, c, value=2), STEPS, STEPS, STEPS, dtypes=NUMBERS),
    Row("addcdiv", lambda a, b, c: a.addcdiv(b, c, value=0.3), normal(), normal(), NONZERO),
    Row("lerp", torch.lerp, normal(), normal(), STEPS, skip=("special",)),
    Row("lerp by a scalar", lambda a, b: a.lerp(b, 0.7), normal(), normal(), skip=("special",)),
    Row("where", torch.where, mask(), STEPS, STEPS, dtypes=EVERY),
    Row("where with a scalar", lambda m, x: torch.where(m, 2, x), mask(), STEPS, dtypes=NUMBERS),
    Row("masked_fill", lambda x, m: x.masked_fill(m, 1), STEPS, mask(), dtypes=EVERY),
    Row("masked_fill with a tensor", torch.masked_fill, STEPS, mask(), normal(""), dtypes=NUMBERS),
    Row("clamp between tensors", torch.clamp, *[among(-1, 0, 1)] * 3, dtypes=NUMBERS),
    Row("clamp above a tensor", lambda x, low: x.clamp(min=low), STEPS, STEPS),
    Row("clamp below a tensor", lambda x, high: x.clamp(max=high), STEPS, STEPS),
    *named("clamp_min clamp_max", STEPS, STEPS),
    *in_place("add_ mul_ div_ copy_", STEPS, NONZERO),
    Row("broadcast both ways", lambda a, b, c: a * b + c, normal("a1c"), normal("b1"), normal("c"), dtypes=NUMBERS),
    Row("broadcast a scalar tensor", lambda a, b: a / b.exp(), normal("abc"), normal("")),
    Row("broadcast in where", torch.where, mask("b1"), normal("c"), normal("a11"), dtypes=EVERY),
]

ACTIVATIONS = [
    *named("relu relu6", STEPS, source=F, dtypes=NUMBERS),
    *named("silu mish gelu softplus softsign logsigmoid tanhshrink leaky_relu", STEPS, source=F),
    *named("elu selu celu", KINKS, source=F),
    *named("hardswish hardtanh hardshrink softshrink", STEPS, source=F),
    # Eager has no second derivative of it, and its first is only as exact as float32.
    Row("hardsigmoid", F.hardsigmoid, STEPS, reference=lambda x: F.relu6(x + 3) / 6),
    Row("gelu by tanh", lambda x: F.gelu(x, approximate="tanh")),
    Row("elu with alpha", lambda x: F.elu(x, 0.3), KINKS),
    Row("elu with scales", lambda x: torch.ops.aten.elu(x, 0.3, 1.1, 0.7), KINKS),
    # Eager's gradient rounds alpha to float32.
    Row("celu with alpha", lambda x: F.celu(x, 0.25), KINKS),
    Row("softplus with a threshold", lambda x: F.softplus(x, 2, 2), KINKS),
    Row("rrelu in eval mode", lambda x: F.rrelu(x, 0.125, 0.375), STEPS),
    Row("leaky_relu with a negative slope", lambda x: F.leaky_relu(x, -0.3), STEPS),
    Row("threshold", lambda x: F.threshold(x, 1, 5), STEPS, dtypes=NUMBERS),
    Row("prelu", F.prelu, stepped("abc").shifted_in_second_order(), normal("b"), skip=("special",)),
    Row("glu", lambda x: F.glu(x, -2), normal("a4c"), skip=("special",)),
    Row("in place", lambda x: F.silu(F.hardtanh(F.elu(x * 2, inplace=True) + 0, inplace=True), inplace=True), KINKS),
]

_HALF, _LONG = STEPS.typed(torch.float16), STEPS.typed(torch.int64)
_NOT_HALF = (*BITS, *WIDE)

CONVERSIONS = [
    *(Row(f"to {dtype}", lambda x, dtype=dtype: x.to(dtype), between(0, 9), dtypes=_NOT_HALF) for dtype in EVERY),
    *(Row(f"from {dtype}", torch.Tensor.type_as, POSITIVE.typed(dtype), STEPS, dtypes=_NOT_HALF) for dtype in EVERY),
    Row("negative to integer", lambda x: (x * 9).int(), STEPS),
    Row("through float16", lambda x: x.half().to(x.dtype) - x, dtypes=WIDE),
    Row("through bfloat16", lambda x: x.bfloat16().to(x.dtype) - x, dtypes=WIDE),
    Row("times int64", torch.mul, STEPS, _LONG, dtypes=EVERY),
    Row("plus float16", torch.add, STEPS, _HALF, dtypes=_NOT_HALF),
    Row("float16 times bfloat16", torch.mul, _HALF, STEPS.typed(torch.bfloat16), dtypes=WIDE),
    Row("int8 plus uint8", torch.add, STEPS.typed(torch.int8), STEPS.typed(torch.uint8), dtypes=WIDE),
    Row(
        "times a float64 scalar tensor", torch.mul, STEPS, normal("").typed(torch.float64), dtypes=_NOT_HALF, scale=1e5
    ),
    Row("less than int64", torch.lt, STEPS, _LONG, dtypes=EVERY),
    Row("float16 equals a scalar", lambda x: x == 0.1, among(0.1, 1).typed(torch.float16), dtypes=WIDE),
    Row("large integers", lambda x: (x + (2**62 + 1), x * (2**40 + 1) > 2**41 + 1), _LONG, dtypes=WIDE),
    Row("added in place to int64", lambda x, n: x.clone().add_(n), STEPS, _LONG),
    Row("where across types", torch.where, mask(), STEPS, _LONG, dtypes=EVERY),
    Row("cat across types", lambda a, b: torch.cat([a, b]), STEPS, _LONG, dtypes=EVERY),
]
