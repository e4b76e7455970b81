"""NumPy's elementwise functions, by name, in terms of the scalar primitives."""

import math
from collections.abc import Callable

from sdfg_opt.ir import dtypes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.primitives import Operand


def _is_float(*operands: Operand) -> bool:
    return p.common_type(operands) in dtypes.FLOATS


def _divisor(top: Operand, bottom: Operand) -> Expr:
    bottom = p.cast(bottom, p.common_type([top, bottom]))
    return bottom if _is_float(bottom) else p.check_divisor(p.not_equal(bottom, 0), bottom)


def divide(top: Operand, bottom: Operand) -> Expr:
    return p.div(top if _is_float(top, bottom) else p.cast(top, "float32"), bottom)


def truncating_divide(top: Operand, bottom: Operand) -> Expr:
    return p.div(top, _divisor(top, bottom))


def fmod(top: Operand, bottom: Operand) -> Expr:
    return p.fmod(top, _divisor(top, bottom))


def _wraps(rest: Expr, bottom: Operand) -> Expr:
    return p.bit_and(p.not_equal(rest, 0), p.not_equal(p.less(rest, 0), p.less(bottom, 0)))


def remainder(top: Operand, bottom: Operand) -> Expr:
    rest = fmod(top, bottom)
    value = p.where(_wraps(rest, bottom), p.add(rest, bottom), rest)
    if not _is_float(value):
        return value
    return p.with_gradient(value, p.sub(top, p.mul(bottom, p.stop_gradient(floor_divide(top, bottom)))))


def _flat(value: Expr, top: Operand, bottom: Operand) -> Expr:
    """`value`, with a gradient of zero for both operands, even where the quotient is not finite."""
    return p.with_gradient(value, p.floor(p.add(top, bottom)))


def whole_quotient(top: Operand, bottom: Operand) -> Expr:
    return _flat(p.trunc(p.div(top, bottom)), top, bottom)


def floor_divide(top: Operand, bottom: Operand) -> Expr:
    rest = fmod(top, bottom)
    # Subtracting the remainder first keeps the quotient from rounding up to the next whole number.
    whole = p.div(p.sub(top, rest), bottom)
    whole = p.where(_wraps(rest, bottom), p.sub(whole, 1), whole)
    if not _is_float(whole):
        return whole
    plain = p.div(top, bottom)
    value = p.where(p.equal(bottom, 0), plain, p.where(p.equal(whole, 0), p.copysign(0, plain), p.rint(whole)))
    return _flat(value, top, bottom)


def sign(x: Expr) -> Expr:
    return p.with_gradient(p.sign(x), p.floor(x)) if _is_float(x) else x if x.dtype == "bool" else p.sign(x)


def logaddexp(a: Operand, b: Operand) -> Expr:
    first = p.less(b, a)
    larger, smaller = p.where(first, a, b), p.where(first, b, a)
    both_infinite = p.bit_and(p.equal(a, b), is_infinite(larger))
    return p.where(both_infinite, larger, p.add(larger, p.softplus(p.sub(smaller, larger))))


def hypot(a: Operand, b: Operand) -> Expr:
    """Divides by the larger operand, so that no square overflows or vanishes."""
    a, b = divide(a, 1), divide(b, 1)
    is_unbounded = p.bit_or(is_infinite(a), is_infinite(b))
    larger = p.stop_gradient(p.maximum(p.absolute(a), p.absolute(b)))
    scale = p.where(p.bit_or(is_unbounded, p.equal(larger, 0)), 1, larger)
    a, b = p.div(a, scale), p.div(b, scale)
    length = p.mul(scale, p.sqrt(p.add(p.mul(a, a), p.mul(b, b))))
    return p.with_gradient(p.where(is_unbounded, math.inf, length), length)


def is_infinite(x: Expr) -> Expr:
    return p.equal(p.absolute(x), math.inf) if _is_float(x) else p.not_equal(x, x)


def _or_on_bools(arithmetic: p.Primitive, logical: p.Primitive) -> Callable[..., Expr]:
    return lambda a, b: (logical if p.common_type([a, b]) == "bool" else arithmetic)(a, b)


def _logical(primitive: p.Primitive) -> Callable[..., Expr]:
    return lambda *operands: primitive(*(p.cast(operand, "bool") for operand in operands))


def _rounding(primitive: p.Primitive) -> Callable[[Expr], Expr]:
    return lambda x: primitive(x) if _is_float(x) else x


_SAME_NAME = "copysign cos cosh equal erf erfc exp exp2 expm1 less less_equal log log10 log1p log2 not_equal"
UFUNCS: dict[str, Callable[..., Expr]] = {
    **{name: p.PRIMITIVES[name] for name in (*_SAME_NAME.split(), "signbit", "sin", "sinh", "sqrt", "tan", "tanh")},
    **{f"arc{name}": p.PRIMITIVES[f"a{name}"] for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _rounding(p.PRIMITIVES[name]) for name in ("floor", "ceil", "rint", "trunc")},
    **{f"bitwise_{name}": p.PRIMITIVES[f"bit_{name}"] for name in ("and", "or", "xor")},
    **{f"logical_{name}": _logical(p.PRIMITIVES[f"bit_{name}"]) for name in ("and", "or", "xor", "not")},
    "absolute": p.absolute,
    "add": _or_on_bools(p.add, p.bit_or),
    "divide": divide,
    "expit": p.sigmoid,
    "fabs": p.absolute,
    "floor_divide": floor_divide,
    "fmod": fmod,
    "greater": lambda a, b: p.less(b, a),
    "greater_equal": lambda a, b: p.less_equal(b, a),
    "hypot": hypot,
    "invert": p.bit_not,
    "isfinite": lambda x: p.less(p.absolute(x), math.inf),
    "isinf": is_infinite,
    "isnan": lambda x: p.not_equal(x, x),
    "left_shift": p.shift_left,
    "logaddexp": logaddexp,
    "maximum": _or_on_bools(p.maximum, p.bit_or),
    "minimum": _or_on_bools(p.minimum, p.bit_and),
    "multiply": _or_on_bools(p.mul, p.bit_and),
    "negative": p.neg,
    "power": p.power,
    "reciprocal": lambda x: divide(1, x),
    "remainder": remainder,
    "right_shift": p.shift_right,
    "sign": sign,
    "square": lambda x: p.mul(x, x),
    "subtract": p.sub,
}
