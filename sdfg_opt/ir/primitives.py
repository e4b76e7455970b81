"""The scalar primitives: for each, its derivative and what it becomes in generated code.

A derivative follows PyTorch's formula, so that kinks, infinities and NaN give what eager gives. A primitive without
a `lowering` is the function of the same name in the C++ and CUDA headers.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sdfg_opt.ir import dtypes
from sdfg_opt.ir.expr import Expr, Number, constant, index, walk

Operand = Expr | Number
Rule = Callable[..., Expr]


@dataclasses.dataclass(frozen=True)
class Primitive:
    name: str
    partials: tuple[Rule | None, ...]
    """For each argument, `rule(g, result, *args)` gives its gradient; None where no gradient flows."""
    cost: int
    """Roughly the number of vector instructions."""
    kinds: tuple[str, ...]
    """The types that it takes; others are converted to a float."""
    boolean: bool
    exact: Callable[..., Any] | None
    """The NumPy function that gives the very same bits, to fold constants with."""
    lowering: Rule | None

    def __call__(self, *operands: Operand) -> Expr:
        if len(operands) != len(self.partials):
            raise TypeError(f"`{self.name}` takes {len(self.partials)} arguments, not {len(operands)}")
        conditions = [cast(operand, "bool") for operand in operands[: self.name in _CONDITIONAL]]
        values = operands[len(conditions) :]
        dtype = common_type(values)
        if dtype not in self.kinds:
            if "float32" not in self.kinds:
                raise TypeError(f"`{self.name}` does not take {dtype}")
            dtype = "int64" if "int64" in self.kinds else "float32"
        args = [*conditions, *(cast(value, dtype) for value in values)]
        return folded(Expr(self.name, args, "bool" if self.boolean else dtype))


PRIMITIVES: dict[str, Primitive] = {}
CHECKS = ("check_index", "check_divisor", "check_probability")
_CONDITIONAL = ("where", *CHECKS)
_NUMBERS = (*dtypes.INTEGERS, *dtypes.FLOATS)
_BITS = ("bool", *dtypes.INTEGERS)


def _define(
    name: str,
    *partials: Rule | None,
    cost: int = 1,
    kinds: tuple[str, ...] = dtypes.FLOATS,
    boolean: bool = False,
    exact: Callable[..., Any] | None = None,
    lowering: Rule | None = None,
) -> Primitive:
    PRIMITIVES[name] = Primitive(name, partials, cost, kinds, boolean, exact, lowering)
    return PRIMITIVES[name]


def common_type(operands: Sequence[Operand]) -> str:
    """The type to compute in. As in PyTorch, a Python number takes that of the others unless it is of a higher kind."""
    typed = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    numbers = {type(operand) for operand in operands if not isinstance(operand, Expr)}
    if not typed:
        return "float64" if float in numbers else "int64" if int in numbers else "bool"
    dtype = max(typed, key=dtypes.ALL.index)
    if float in numbers and dtype not in dtypes.FLOATS:
        return "float32"
    return "int64" if int in numbers and dtype == "bool" else dtype


def cast(operand: Operand, dtype: str) -> Expr:
    """Convert to `dtype`; for a half type, round to it and go on in float32."""
    if dtype in dtypes.HALVES:
        return PRIMITIVES[f"round_{dtype}"](cast(operand, "float32"))
    if not isinstance(operand, Expr):
        return constant(operand, dtype)
    return operand if operand.dtype == dtype else folded(Expr("cast", [operand], dtype))


def folded(node: Expr) -> Expr:
    """A simpler expression with the same bits and the same gradient, if there is one."""
    args = node.args
    if node.op == "cast":
        (source,) = args
        if source.op == "constant" and (node.dtype not in dtypes.INTEGERS or math.isfinite(source.detail)):
            return constant(source.detail, node.dtype)
        if source.op == "index" and source.dtype == "int64" and node.dtype in ("int32", "uint32"):
            return index(source.detail, node.dtype)
    if node.op not in PRIMITIVES:
        return node
    exact = PRIMITIVES[node.op].exact
    if exact and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(exact(*(np.dtype(arg.dtype).type(arg.detail) for arg in args)).item(), node.dtype)
    match node.op:
        case "where" if args[0].op == "constant":
            # The other branch stays if it carries a gradient: PyTorch sends it zeros, which is not nothing.
            taken, other = args[1:] if args[0].detail else args[:0:-1]
            return taken if other.op == "constant" or node.dtype not in dtypes.FLOATS else node
        case op if op in (*CHECKS, "bit_and") and args[0].dtype == "bool" and args[0].is_constant(True):
            return args[1]
        case "mul" | "div" | "pow" if args[1].is_constant(1):
            return args[0]
        case "mul" if args[0].is_constant(1):
            return args[1]
        case "neg" if args[0].op == "neg":
            return args[0].args[0]
        case "round_float16" | "round_bfloat16" if args[0].op == node.op:
            return args[0]
        case "stop_gradient" if args[0].op in ("constant", "stop_gradient") or node.dtype not in dtypes.FLOATS:
            return args[0]
    return node


def _same(g: Expr, *_: Expr) -> Expr:
    return g


def _zero(g: Expr, *_: Expr) -> Expr:
    return constant(0, g.dtype)


add = _define("add", _same, _same, kinds=_NUMBERS, exact=np.add)
sub = _define("sub", _same, lambda g, y, a, b: neg(g), kinds=_NUMBERS, exact=np.subtract)
mul: Primitive = _define(
    "mul", lambda g, y, a, b: mul(g, b), lambda g, y, a, b: mul(g, a), kinds=_NUMBERS, exact=np.multiply
)
neg: Primitive = _define("neg", lambda g, y, x: neg(g), kinds=_NUMBERS, exact=np.negative)
# Integers are divided towards zero.
div: Primitive = _define(
    "div", lambda g, y, a, b: div(g, b), lambda g, y, a, b: mul(neg(g), div(y, b)), cost=5, kinds=_NUMBERS
)
fmod = _define("fmod", _same, lambda g, y, a, b: mul(neg(g), trunc(div(a, b))), cost=30, kinds=_NUMBERS)
absolute = _define("abs", lambda g, y, x: mul(g, sign(x)), kinds=_NUMBERS, exact=np.abs)
copysign = _define("copysign", lambda g, y, a, b: mul(g, where(equal(a, 0), 0, div(y, a))), _zero)
signbit = _define("signbit", None, boolean=True, exact=np.signbit)
floor = _define("floor", _zero)
ceil = _define("ceil", _zero)
rint = _define("rint", _zero)
trunc: Primitive = _define("trunc", _zero)
round_float16: Primitive = _define("round_float16", lambda g, y, x: round_float16(g), cost=2)
round_bfloat16: Primitive = _define("round_bfloat16", lambda g, y, x: round_bfloat16(g), cost=2)

less = _define("less", None, None, kinds=dtypes.ALL, boolean=True, exact=np.less)
less_equal = _define("less_equal", None, None, kinds=dtypes.ALL, boolean=True, exact=np.less_equal)
equal: Primitive = _define("equal", None, None, kinds=dtypes.ALL, boolean=True, exact=np.equal)
not_equal = _define("not_equal", None, None, kinds=dtypes.ALL, boolean=True, exact=np.not_equal)
bit_and = _define("bit_and", None, None, kinds=_BITS, exact=np.bitwise_and)
bit_or = _define("bit_or", None, None, kinds=_BITS, exact=np.bitwise_or)
bit_xor = _define("bit_xor", None, None, kinds=_BITS, exact=np.bitwise_xor)
bit_not = _define("bit_not", None, kinds=_BITS, exact=np.invert)
shift_left = _define("shift_left", None, None, kinds=dtypes.INTEGERS)
shift_right = _define("shift_right", None, None, kinds=dtypes.INTEGERS)
where: Primitive = _define(
    "where", None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g), kinds=dtypes.ALL
)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. NaN gives zero, as in PyTorch."""
    return where(less(0, x), 1, where(less(x, 0), constant(-1, x.dtype), 0))


def _share(g: Expr, mine: Expr, other: Expr, lost: Expr) -> Expr:
    return where(lost, 0, where(equal(mine, other), mul(g, 0.5), g))


maximum = _define(
    "maximum",
    lambda g, y, a, b: _share(g, a, b, less(a, b)),
    lambda g, y, a, b: _share(g, b, a, less(b, a)),
    cost=2,
    kinds=_NUMBERS,
)
minimum = _define(
    "minimum",
    lambda g, y, a, b: _share(g, a, b, less(b, a)),
    lambda g, y, a, b: _share(g, b, a, less(a, b)),
    cost=2,
    kinds=_NUMBERS,
)


def _rsqrt(x: Expr) -> Expr:
    return div(1, sqrt(x))


def _one_minus_square(x: Expr) -> Expr:
    return sub(1, mul(x, x))


def _bell(x: Expr) -> Expr:
    return mul(2 / math.sqrt(math.pi), exp(neg(mul(x, x))))


def _over_radius(top: Expr, a: Expr, b: Expr) -> Expr:
    radius = add(mul(a, a), mul(b, b))
    return mul(top, where(equal(radius, 0), 0, div(1, radius)))


def _power_by_base(g: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    if exponent.is_constant(0):
        return _zero(g)
    return where(equal(exponent, 0), 0, mul(g, mul(exponent, power(base, sub(exponent, 1)))))


def _power_by_exponent(g: Expr, y: Expr, base: Expr, exponent: Expr) -> Expr:
    return mul(g, where(bit_and(equal(base, 0), less_equal(0, exponent)), 0, mul(y, log(base))))


sqrt = _define("sqrt", lambda g, y, x: div(g, mul(2, y)), cost=6)
exp = _define("exp", lambda g, y, x: mul(g, y), cost=12)
exp2 = _define("exp2", lambda g, y, x: mul(mul(g, y), math.log(2)), cost=12)
expm1 = _define("expm1", lambda g, y, x: mul(g, exp(x)), cost=16)
log = _define("log", lambda g, y, x: div(g, x), cost=20)
log2 = _define("log2", lambda g, y, x: div(g, mul(x, math.log(2))), cost=20)
log10 = _define("log10", lambda g, y, x: div(g, mul(x, math.log(10))), cost=20)
log1p = _define("log1p", lambda g, y, x: div(g, add(x, 1)), cost=24)
power = _define("pow", _power_by_base, _power_by_exponent, cost=60, kinds=_NUMBERS)
tanh = _define("tanh", lambda g, y, x: mul(g, _one_minus_square(y)), cost=22)
erf = _define("erf", lambda g, y, x: mul(_bell(x), g), cost=26)
erfc = _define("erfc", lambda g, y, x: mul(neg(_bell(x)), g), cost=36)
sin = _define("sin", lambda g, y, x: mul(g, cos(x)), cost=22)
cos: Primitive = _define("cos", lambda g, y, x: mul(g, neg(sin(x))), cost=22)
tan = _define("tan", lambda g, y, x: mul(g, add(1, mul(y, y))), cost=30)
asin = _define("asin", lambda g, y, x: mul(g, _rsqrt(_one_minus_square(x))), cost=26)
acos = _define("acos", lambda g, y, x: mul(g, neg(_rsqrt(_one_minus_square(x)))), cost=26)
atan = _define("atan", lambda g, y, x: div(g, add(mul(x, x), 1)), cost=26)
atan2 = _define(
    "atan2",
    lambda g, y, a, b: _over_radius(mul(g, b), a, b),
    lambda g, y, a, b: _over_radius(mul(g, neg(a)), a, b),
    cost=36,
)
sinh = _define("sinh", lambda g, y, x: mul(g, cosh(x)), cost=26)
cosh: Primitive = _define("cosh", lambda g, y, x: mul(g, sinh(x)), cost=22)
asinh = _define("asinh", lambda g, y, x: mul(g, _rsqrt(add(mul(x, x), 1))), cost=40)
acosh = _define("acosh", lambda g, y, x: mul(g, _rsqrt(sub(mul(x, x), 1))), cost=40)
atanh = _define("atanh", lambda g, y, x: div(g, _one_minus_square(x)), cost=32)


def decay(x: Expr) -> Expr:
    """`exp(-|x|)`. It cannot overflow, and every function of the logistic family can be written with it."""
    return exp(neg(absolute(x.args[0] if x.op == "neg" else x)))


# These stay whole through differentiation: the derivatives of their lowerings overflow or have kinks.
sigmoid = _define(
    "sigmoid",
    lambda g, y, x: mul(mul(g, sub(1, y)), y),
    cost=20,
    lowering=lambda x: div(where(less(x, 0), decay(x), 1), add(1, decay(x))),
)
softplus = _define(
    "softplus",
    lambda g, y, x: mul(g, sigmoid(x)),
    cost=40,
    lowering=lambda x: add(where(less(0, x), x, 0), log1p(decay(x))),
)
exp_of_non_positive = _define("exp_of_non_positive", lambda g, y, x: mul(g, y), cost=12, lowering=decay)
rsqrt = _define("rsqrt", lambda g, y, x: mul(mul(-0.5, g), mul(mul(y, y), y)), cost=11, lowering=_rsqrt)
# Its gradient needs only its result, which the next layer often saves anyway.
relu = _define(
    "relu",
    lambda g, y, x: where(less_equal(y, 0), 0, g),
    kinds=_NUMBERS,
    lowering=lambda x: where(less(x, 0), 0, x),
)

stop_gradient = _define("stop_gradient", None, cost=0, kinds=dtypes.ALL, lowering=lambda x: x)
# The value of the first argument, with the gradient of the second.
with_gradient = _define("with_gradient", None, _same, cost=0, lowering=lambda value, surrogate: value)
# The second argument. The call fails, as it would in PyTorch, where the first is false.
check_index = _define("check_index", None, _same, kinds=dtypes.ALL)
check_divisor = _define("check_divisor", None, _same, kinds=dtypes.ALL)
check_probability = _define("check_probability", None, _same)


def _constant_power(base: Expr, exponent: float) -> Expr | None:
    """The exponents that PyTorch treats apart, and the next few, for which a product is as accurate as `pow`."""
    if exponent in (0.5, -0.5):
        return sqrt(base) if exponent > 0 else _rsqrt(base)
    if exponent in (-1, -2) and base.dtype in dtypes.FLOATS:
        return div(1, base if exponent == -1 else mul(base, base))
    square = mul(base, base)
    small: dict[float, Expr] = {0: constant(1, base.dtype), 2: square, 3: mul(square, base), 4: mul(square, square)}
    return small.get(exponent)


def lowered(node: Expr) -> Expr:
    """The node in terms of the primitives that the headers define."""
    if node.op == "pow" and node.args[1].op == "constant":
        simpler = _constant_power(node.args[0], node.args[1].detail)
        return node if simpler is None else simpler
    if node.op == "div" and node.dtype in dtypes.FLOATS and node.args[1].op == "constant":
        mantissa, exponent = math.frexp(node.args[1].detail)
        return mul(node.args[0], 1 / node.args[1].detail) if abs(mantissa) == 0.5 and abs(exponent) < 100 else node
    lowering = PRIMITIVES[node.op].lowering if node.op in PRIMITIVES else None
    return lowering(*node.args) if lowering else node


def cost(roots: Iterable[Expr]) -> int:
    return sum(PRIMITIVES[node.op].cost if node.op in PRIMITIVES else node.op == "cast" for node in walk(roots))


def _partials(node: Expr) -> Sequence[Rule | None]:
    if node.dtype not in dtypes.FLOATS or node.op == "read":
        return [None] * len(node.args)
    if node.op == "cast":
        return [(lambda g, y, x: cast(g, x.dtype)) if node.args[0].dtype in dtypes.FLOATS else None]
    return PRIMITIVES[node.op].partials if node.op in PRIMITIVES else [_same] * len(node.args)


def _differentiable_args(node: Expr) -> list[Expr]:
    return [arg for arg, rule in zip(node.args, _partials(node), strict=True) if rule]


def rounds_gradient(root: Expr) -> bool:
    """Whether a gradient is rounded to a narrower type on its way from `root` to a read.

    Such a value must be differentiated once for all its uses: terms that cancel would each be rounded.
    """
    nodes = walk([root], _differentiable_args)
    narrowing = (n for n in nodes if n.op.startswith("round_") or (n.op == "cast" and n.dtype == "float64"))
    return any(map(differentiable_reads, narrowing))


def differentiable_reads(root: Expr) -> list[Expr]:
    """The reads that a gradient of `root` reaches."""
    nodes = walk([root], _differentiable_args)
    return [node for node in nodes if node.op == "read" and node.dtype in dtypes.FLOATS]


def backpropagate(seeds: Sequence[tuple[Expr, Expr]], wanted: Iterable[Expr]) -> Mapping[Expr, Expr]:
    """The gradients of the `wanted` nodes, from pairs of a root and its gradient."""
    order = walk((root for root, _ in seeds), _differentiable_args)
    active = set(wanted)
    for node in order:
        if any(arg in active for arg in _differentiable_args(node)):
            active.add(node)
    gradients: dict[Expr, Expr] = {}

    def contribute(node: Expr, gradient: Expr) -> None:
        gradients[node] = add(gradients[node], gradient) if node in gradients else gradient

    for root, seed in seeds:
        contribute(root, cast(seed, root.dtype))
    for node in reversed(order):
        for arg, rule in zip(node.args, _partials(node), strict=True):
            if rule and arg in active:
                contribute(arg, rule(gradients[node], node, *node.args))
    return gradients
