"""`lgamma`, `polygamma` and `erfinv` as primitives. Each lowers to simpler ones, and so needs nothing of a target.

A lowering has no branches: it computes every case on a harmless argument, and selects.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import sympy

from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.primitives import Operand, Rule

_ROOT_PI = math.sqrt(math.pi)
_ASYMPTOTIC_FROM = {"float32": 6, "float64": 12}
_ASYMPTOTIC_TERMS = {"float32": 4, "float64": 8}
"""From that argument on, so many terms of a series in Bernoulli's numbers reach the type's precision."""
_TAYLOR_TERMS = {"float32": 12, "float64": 26}
"""Of `lgamma` within a half of 2, where each term is a quarter of the last."""
_WINITZKI = 0.147
"""The constant with which Winitzki's closed form is within 0.2% of `erfinv`."""


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    """The lowest power comes first."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: p.add(p.mul(total, x), c), reversed(lower), p.cast(highest, x.dtype))


def _product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(p.mul, factors)


def _bernoulli_numbers(x: Expr) -> list[tuple[int, float]]:
    return [(k, float(sympy.bernoulli(k))) for k in range(2, 2 * _ASYMPTOTIC_TERMS[x.dtype] + 1, 2)]


@functools.cache
def _taylor_coefficients(count: int) -> list[float]:
    """Of `lgamma(2 + t) / t`."""
    higher = ((-1) ** k * (sympy.zeta(k) - 1) / k for k in range(2, count + 1))
    return [float(term.evalf(30)) for term in (1 - sympy.EulerGamma, *higher)]


def _half_turns(x: Expr) -> Expr:
    """`pi * x` less whole multiples of `pi`, which are taken off before anything is rounded."""
    return p.mul(math.pi, p.sub(x, p.rint(x)))


def _lgamma(x: Expr) -> Expr:
    """Stirling's series for large `|x|`. A smaller one moves to within a half of 2 by `gamma(x + 1) = x gamma(x)`."""
    size, limit = p.absolute(x), _ASYMPTOTIC_FROM[x.dtype]
    is_large, nearest = p.less_equal(limit, size), p.rint(size)
    t = p.sub(size, nearest)
    above = _product(p.where(p.less(k, nearest), p.add(t, k), 1) for k in range(2, limit))
    below = p.where(p.equal(nearest, 0), p.mul(size, p.add(size, 1)), size)
    logarithm = p.log(p.where(is_large, size, p.where(p.less(nearest, 2), below, above)))
    near_two = p.mul(t, _polynomial(_taylor_coefficients(_TAYLOR_TERMS[x.dtype]), t))
    small = p.add(near_two, p.where(p.less(nearest, 2), p.neg(logarithm), logarithm))

    inverse = p.div(1, size)
    series = _polynomial([number / (k * (k - 1)) for k, number in _bernoulli_numbers(x)], p.mul(inverse, inverse))
    rest = p.add(p.mul(series, inverse), (math.log(2 * math.pi) - 1) / 2)
    value = p.where(is_large, p.add(p.mul(p.sub(size, 0.5), p.sub(logarithm, 1)), rest), small)

    # Below this the product would underflow, and the two signs agree anyway.
    is_reflected = p.less(x, -1e-17)
    reflected = p.sub(p.neg(p.log(p.absolute(p.mul(p.div(size, math.pi), p.sin(_half_turns(x)))))), value)
    is_pole = p.bit_or(p.equal(size, math.inf), p.bit_and(p.less_equal(x, 0), p.equal(t, 0)))
    return p.where(is_pole, math.inf, p.where(is_reflected, reflected, value))


def _cotangent_derivative(order: int) -> list[float]:
    """That derivative of the cotangent, as a polynomial in the cotangent."""
    c = sympy.Symbol("c")
    derivative = sympy.Poly(c)
    for _ in range(order):
        derivative = derivative.diff() * sympy.Poly(-1 - c * c)
    return [float(coefficient) for coefficient in reversed(derivative.all_coeffs())]


def _polygamma(order: Expr, x: Expr) -> Expr:
    """The first terms of the sum over `1 / (x + k) ** (n + 1)`, and Euler and Maclaurin's formula for the others."""
    if order.op != "constant":
        raise ValueError("the order of `polygamma` must be a constant")
    n = int(order.detail)
    positive, count = p.where(p.less(x, 0), p.sub(1, x), x), _ASYMPTOTIC_FROM[x.dtype] + n
    inverse, *inverses = (p.div(1, p.add(positive, k) if k else positive) for k in range(count, -1, -1))
    numbers = [number * math.factorial(k + n - 1) / math.factorial(k) for k, number in _bernoulli_numbers(x)]
    series = p.add(math.factorial(n) / 2, p.mul(inverse, _polynomial(numbers, p.mul(inverse, inverse))))
    leading = p.mul(math.factorial(n - 1), _product([inverse] * n)) if n else p.neg(p.log(p.add(positive, count)))
    first = functools.reduce(p.add, (_product([each] * (n + 1)) for each in inverses))
    total = p.add(p.add(p.mul(series, _product([inverse] * (n + 1))), leading), p.mul(math.factorial(n), first))

    turns, cosine = _half_turns(x), p.sin(p.mul(math.pi, p.sub(0.5, p.absolute(p.sub(x, p.rint(x))))))
    poles = p.mul(math.pi ** (n + 1), _odd_or_even(_cotangent_derivative(n), p.div(cosine, p.sin(turns))))
    reflected = p.neg(p.add(total, poles))
    if n == 0:
        reflected = p.where(p.equal(turns, 0), math.nan, reflected)
    return p.where(p.less(x, 0), reflected, total if n % 2 else p.neg(total))


def _odd_or_even(coefficients: Sequence[float], x: Expr) -> Expr:
    """A polynomial of which every other coefficient is zero."""
    is_odd = len(coefficients) % 2 == 0
    in_the_square = _polynomial(coefficients[is_odd::2], p.mul(x, x))
    return p.mul(x, in_the_square) if is_odd else in_the_square


def _erfinv_slope(x: Expr) -> Expr:
    """The derivative of `erfinv` where its value is `x`."""
    return p.mul(_ROOT_PI / 2, p.exp(p.mul(x, x)))


def _erfinv(y: Expr) -> Expr:
    """A closed form, corrected by three terms of the Taylor series around it."""
    size = p.absolute(y)
    gap = p.sub(1, size)
    depth = p.neg(p.log(p.mul(gap, p.add(1, size))))
    middle, scaled = p.sub(2 / (math.pi * _WINITZKI), p.mul(depth, 0.5)), p.mul(depth, 1 / _WINITZKI)
    x = p.sqrt(p.absolute(p.div(scaled, p.add(p.sqrt(p.add(p.mul(middle, middle), scaled)), middle))))
    # There the logarithm has lost its digits, and the series around zero needs no help.
    x = p.where(p.less(size, 1e-3), 0, x)
    for _ in range(1 if y.dtype == "float32" else 2):
        miss = p.where(p.less(size, 0.5), p.sub(size, p.erf(x)), p.sub(p.erfc(x), gap))
        step = p.mul(miss, _erfinv_slope(x))
        third = p.div(p.add(1, p.mul(4, p.mul(x, x))), 3)
        x = p.add(x, p.mul(step, p.add(1, p.mul(step, p.add(x, p.mul(step, third))))))
    return p.copysign(p.where(p.equal(gap, 0), math.inf, x), y)


def _define(name: str, *partials: Rule | None, cost: int, lowering: Rule) -> p.Primitive:
    p.PRIMITIVES[name] = p.Primitive(name, partials, cost, p.exp.kinds, False, None, lowering)
    return p.PRIMITIVES[name]


def _next_order(g: Operand, y: Expr, order: Expr, x: Expr) -> Expr:
    return p.mul(g, polygamma(p.add(order, 1), x))


polygamma: p.Primitive = _define("polygamma", None, _next_order, cost=110, lowering=_polygamma)
lgamma = _define("lgamma", lambda g, y, x: p.mul(g, polygamma(0, x)), cost=130, lowering=_lgamma)
erfinv = _define("erfinv", lambda g, y, x: p.mul(_erfinv_slope(y), g), cost=130, lowering=_erfinv)
