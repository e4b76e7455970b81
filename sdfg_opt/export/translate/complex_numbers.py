"""Operators on complex tensors, in terms of their real and imaginary parts.

PyTorch's gradient of a complex tensor is that of its real part plus `i` times that of its imaginary part. So no
operator here needs a gradient of its own.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sdfg_opt.export.translate.emitter import RULES, AnyRule, Emitter, Ref, Rule, require, takes
from sdfg_opt.export.translate.pairs import Pair
from sdfg_opt.export.translate.reductions import square_root
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.tracing.trace import Call
from sdfg_opt.tracing.traversal import values_in

_LINEAR = (
    "view _unsafe_view alias squeeze unsqueeze expand permute t transpose slice select unbind split unsafe_split "
    "split_with_sizes unsafe_split_with_sizes cat stack slice_scatter select_scatter diagonal diagonal_scatter flip "
    "roll repeat tril triu unfold as_strided constant_pad_nd clone copy where masked_fill fill zero full full_like "
    "new_full scalar_tensor zeros zeros_like new_zeros empty empty_like new_empty empty_strided index index_select "
    "gather index_put index_copy index_add scatter scatter_add sum mean cumsum neg add sub rsub stop_gradient "
    "with_gradient index_fill reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d reshape"
)
"""Their real rules serve each part by itself."""
_REAL = "ones ones_like new_ones eye"
_DATA = ("self", "other", "src", "source", "tensors", "value", "values", "fill_value", "s")
"""The arguments in which those operators are linear."""
_WHOLE_POWERS = range(-32, 33)
"""The exponents that are multiplied out."""
_NO_KERNEL = "there is no kernel for complex numbers"

COMPLEX_RULES: dict[str, Rule] = {}
"""As `RULES`. The emitter's types are those of a part."""


def _rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def is_complex(call: Call) -> bool:
    values = (*values_in(call.arguments), *values_in(call.results))
    has_a_number = any(isinstance(argument, complex) for argument in call.arguments.values())
    return has_a_number or any(value.type.dtype in dtypes.PARTS for value in values)


def _of_a_part(kind: TensorType) -> TensorType:
    return dataclasses.replace(kind, dtype=dtypes.PARTS.get(kind.dtype, kind.dtype))


@contextlib.contextmanager
def _for_parts(g: Emitter) -> Iterator[None]:
    result, results = g.result, g.results
    g.result, g.results = _of_a_part(result), [kind and _of_a_part(kind) for kind in results]
    try:
        yield
    finally:
        g.result, g.results = result, results


def _part(g: Emitter, value: Any, which: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_part(g, item, which) for item in value)
    if isinstance(value, Pair | complex):
        return getattr(value, which)
    if which == "real" or value is None:
        return value
    return g.convert(0, value.dtype).expand(value.shape) if isinstance(value, Ref) else 0


def _by_parts(g: Emitter, function: Rule, arguments: Mapping[str, Any]) -> list[Any]:
    require(not any(isinstance(arguments[name], Pair | complex) for name in arguments.keys() - _DATA), _NO_KERNEL)
    parts = []
    for which in ("real", "imag"):
        found = function(g, **{key: _part(g, x, which) if key in _DATA else x for key, x in arguments.items()})
        parts.append(found if isinstance(found, list) else [found])
    return [real and Pair(real, imag) for real, imag in zip(*parts, strict=True)]


def translate(g: Emitter, call: Call, arguments: Mapping[str, Any]) -> list[Any]:
    """The results of a call that takes or gives complex numbers. Declines if it has no rule for those."""
    library, name, *_ = call.target.split(".")
    function = COMPLEX_RULES.get(name) or (name in f"{_LINEAR} {_REAL}".split() and RULES[f"{library}.{name}"])
    require(library in ("aten", "sdfg_opt") and function and takes(function, tuple(arguments)), _NO_KERNEL)
    assert function
    gives_complex = g.result.dtype in dtypes.PARTS
    with _for_parts(g):
        if name in COMPLEX_RULES:
            return [function(g, **arguments)]
        if gives_complex and name in _REAL.split():
            return [Pair.of(g, function(g, **arguments))]
        if gives_complex:
            return _by_parts(g, function, arguments)
        # As with `zeros_like` to a real type, or a copy into a real tensor, which drops the imaginary part.
        require(g.result.dtype != "bool", _NO_KERNEL)
        return [function(g, **{key: _part(g, value, "real") for key, value in arguments.items()})]


def _is_real(value: Any) -> bool:
    return not isinstance(value, Pair | complex)


def _widest(*values: Any) -> str:
    """The type to compute in where the result's does not tell."""
    return max(
        (value.real.dtype for value in values if isinstance(value, Pair)), key=dtypes.ALL.index, default="float32"
    )


def _magnitude(g: Emitter, z: Pair) -> Ref:
    """With a gradient of zero at zero."""
    is_zero = z.real.equals(0) & z.imag.equals(0)
    return g.where(is_zero, 0, g.op("Hypot", g.where(is_zero, 1, z.real), z.imag))


_rule("view_as_real")(lambda g, self: self.interleaved())
_rule("view_as_complex")(lambda g, self: Pair.split(self))
_rule("complex")(lambda g, real, imag: Pair(real, imag))
_rule("real")(lambda g, self: self.real)
_rule("imag")(lambda g, self: self.imag)
_rule("_conj _conj_physical")(lambda g, self: Pair(self.real, -self.imag))
_rule("_neg_view")(lambda g, self: self.map(Ref.__neg__))
_rule("abs")(lambda g, self: _magnitude(g, self))
_rule("angle")(lambda g, self: g.op("Atan2", self.imag, self.real))
_rule("isnan")(lambda g, self: g.op("IsNaN", self.real) | g.op("IsNaN", self.imag))
_rule("isinf")(lambda g, self: g.op("IsInf", self.real) | g.op("IsInf", self.imag))


@_rule("_to_copy")
def _converted(g: Emitter, self: Any, **options: Any) -> Ref | Pair:
    if options["dtype"] is None or options["dtype"].is_complex:
        return Pair.of(g, self).map(lambda part: g.op("Identity", part))
    if g.result.dtype == "bool":
        return ~(self.real.equals(0) & self.imag.equals(0))
    return g.op("Identity", g.convert(self.real, g.result.dtype))


@_rule("eq")
def _equal(g: Emitter, self: Any, other: Any) -> Ref:
    a, b = (Pair.of(g, value, _widest(self, other)) for value in (self, other))
    require(all(not isinstance(x, Ref) or x.dtype in (a.real.dtype, "bool") for x in (self, other)), _NO_KERNEL)
    return a.real.equals(b.real) & a.imag.equals(b.imag)


_rule("ne")(lambda g, self, other: ~_equal(g, self, other))


def _bilinear(g: Emitter, product: Callable[[Ref, Ref], Ref], left: Any, right: Any) -> Pair:
    """Any product of complex numbers, from the same of real ones."""
    if _is_real(left):
        return Pair.of(g, right).map(functools.partial(product, g.convert(left)))
    a = Pair.of(g, left)
    if _is_real(right):
        return a.map(lambda part: product(part, g.convert(right)))
    b = Pair.of(g, right)
    return Pair(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


@_rule("mul")
def _multiply(g: Emitter, self: Any, other: Any) -> Pair:
    return _bilinear(g, Ref.__mul__, self, other)


def _product(name: str, g: Emitter, left: Pair, right: Pair) -> Pair:
    return _bilinear(g, functools.partial(RULES[f"aten.{name}"], g), left, right)


_rule("mm bmm")(lambda g, self, mat2: _product("mm", g, self, mat2))
_rule("mv")(lambda g, self, vec: _product("mv", g, self, vec))
_rule("dot")(lambda g, self, tensor: _product("mv", g, self, tensor))


def _scaled_sum(g: Emitter, *terms: tuple[Any, Any]) -> Pair:
    """The sum of values, each times a number."""
    scaled = [Pair.of(g, value if factor == 1 else _multiply(g, value, factor)) for value, factor in terms]
    return functools.reduce(lambda a, b: Pair(a.real + b.real, a.imag + b.imag), scaled)


def _added_product(name: str, g: Emitter, self: Pair, beta: Any, alpha: Any, **factors: Pair) -> Pair:
    """With a `beta` of zero, PyTorch ignores NaN in the addend."""
    addend = self.map(functools.partial(_instead_of, g, 0)) if beta == 0 else self
    return _scaled_sum(g, (_product(name, g, *factors.values()), alpha), (addend, beta))


def _instead_of(g: Emitter, number: float, part: Ref) -> Ref:
    """The number, which passes the part a gradient of zero and not none."""
    return g.where(g.convert(True, "bool"), number, g.convert(part))


_rule("addmm baddbmm")(functools.partial(_added_product, "mm"))
_rule("addmv")(functools.partial(_added_product, "mv"))


@_rule("div")
def _divide(g: Emitter, self: Any, other: Any) -> Pair:
    """Scales the divisor first, so that its square neither overflows nor vanishes."""
    if _is_real(other):
        return Pair.of(g, self).map(lambda part: part / g.convert(other))
    b = Pair.of(g, other)
    scale = g.op("StopGradient", g.op("Max", abs(b.real), abs(b.imag)))
    c, d = b.real / scale, b.imag / scale
    divisor = (c * c + d * d) * scale
    return _multiply(g, self, Pair(c, -d)).map(lambda part: part / divisor)


_rule("reciprocal")(lambda g, self: _divide(g, 1, self))


@_rule("sgn")
def _direction(g: Emitter, self: Pair) -> Pair:
    length = _magnitude(g, self)
    return self.map(lambda part: g.where(length.equals(0), 0, part / g.where(length.equals(0), 1, length)))


def _turned(g: Emitter, length: Ref, angle: Ref) -> Pair:
    return Pair(length * g.op("Cos", angle), length * g.op("Sin", angle))


@_rule("polar")
def _polar(g: Emitter, abs: Ref, angle: Ref) -> Pair:
    """PyTorch finds the gradient of the length from the direction of the result, as if it were not negative."""
    return _turned(g, g.op("WithGradient", abs, g.op("Abs", abs)), angle)


@_rule("addcmul")
def _addcmul(g: Emitter, self: Any, tensor1: Any, tensor2: Any, value: Any) -> Pair:
    return _scaled_sum(g, (self, 1), (_multiply(g, tensor1, tensor2), value))


@_rule("addcdiv")
def _addcdiv(g: Emitter, self: Any, tensor1: Any, tensor2: Any, value: Any) -> Pair:
    return _scaled_sum(g, (self, 1), (_divide(g, tensor1, tensor2), value))


def _chosen(g: Emitter, condition: Ref, chosen: Any, other: Any) -> Pair:
    a, b = Pair.of(g, chosen), Pair.of(g, other)
    return Pair(g.where(condition, a.real, b.real), g.where(condition, a.imag, b.imag))


def _function(name: str) -> Callable[[Callable[[Emitter, Pair], Pair]], Callable[[Emitter, Pair], Pair]]:
    """Registers a function of one complex number."""

    def register(function: Callable[[Emitter, Pair], Pair]) -> Callable[[Emitter, Pair], Pair]:
        _rule(name)(lambda g, self: function(g, Pair.of(g, self)))
        return function

    return register


@_function("exp")
def _exp(g: Emitter, z: Pair) -> Pair:
    return _turned(g, g.op("Exp", z.real), z.imag)


@_function("expm1")
def _expm1(g: Emitter, z: Pair) -> Pair:
    half_sine = g.op("Sin", z.imag / 2)
    return Pair(g.op("Expm1", z.real) * g.op("Cos", z.imag) - 2 * half_sine * half_sine, _exp(g, z).imag)


@_function("log")
def _log(g: Emitter, z: Pair) -> Pair:
    return Pair(g.op("Log", g.op("Hypot", z.real, z.imag)), g.op("Atan2", z.imag, z.real))


@_function("log1p")
def _log1p(g: Emitter, z: Pair) -> Pair:
    is_small = (abs(z.real) < 0.5) & (abs(z.imag) < 0.5)
    small, plain = _chosen(g, is_small, z, 0), _log(g, Pair(z.real + 1, z.imag))
    excess = small.real * (small.real + 2) + small.imag * small.imag
    return Pair(g.where(is_small, g.op("Log1p", excess) / 2, plain.real), plain.imag)


_function("exp2")(lambda g, z: _exp(g, _multiply(g, z, math.log(2))))
_function("log2")(lambda g, z: _divide(g, _log(g, z), math.log(2)))
_function("log10")(lambda g, z: _divide(g, _log(g, z), math.log(10)))


@_function("sqrt")
def _sqrt(g: Emitter, z: Pair) -> Pair:
    """Finds the larger part first, in which nothing cancels. On the cut, the sign of zero decides the side."""
    is_left = z.real < 0
    larger = g.op("Sqrt", g.op("Hypot", z.real, z.imag) / 2 + g.where(is_left, -z.real, z.real) / 2)
    smaller = z.imag / g.where(larger.equals(0), 1, 2 * larger)
    side = g.where(g.op("SignBit", z.imag), -1, 1)
    return _chosen(g, is_left, Pair(side * smaller, side * larger), Pair(larger, smaller))


_function("rsqrt")(lambda g, z: _divide(g, 1, _sqrt(g, z)))


@_function("sinh")
def _sinh(g: Emitter, z: Pair) -> Pair:
    return Pair(g.op("Sinh", z.real) * g.op("Cos", z.imag), g.op("Cosh", z.real) * g.op("Sin", z.imag))


@_function("cosh")
def _cosh(g: Emitter, z: Pair) -> Pair:
    return Pair(g.op("Cosh", z.real) * g.op("Cos", z.imag), g.op("Sinh", z.real) * g.op("Sin", z.imag))


@_function("tanh")
def _tanh(g: Emitter, z: Pair) -> Pair:
    """The quotient of the two above, divided through by the square of `cosh(z.real)`, which may overflow."""
    decay = g.op("Exp", 2 * g.where(z.real < 0, z.real, -z.real))
    slope, sine, cosine = g.op("Tanh", z.real), g.op("Sin", z.imag), g.op("Cos", z.imag)
    divisor = cosine * cosine + slope * slope * sine * sine
    return Pair(slope / divisor, sine * cosine * (4 * decay / ((1 + decay) * (1 + decay))) / divisor)


def _times_i(z: Pair) -> Pair:
    return Pair(-z.imag, z.real)


def _over_i(z: Pair) -> Pair:
    return Pair(z.imag, -z.real)


_function("sin")(lambda g, z: _over_i(_sinh(g, _times_i(z))))
_function("cos")(lambda g, z: _cosh(g, _times_i(z)))
_function("tan")(lambda g, z: _over_i(_tanh(g, _times_i(z))))


@_function("sigmoid")
def _sigmoid(g: Emitter, z: Pair) -> Pair:
    is_left = z.real < 0
    decay = _exp(g, _chosen(g, is_left, z, z.map(Ref.__neg__)))
    return _divide(g, _chosen(g, is_left, decay, 1), Pair(decay.real + 1, decay.imag))


def _whole_power(g: Emitter, z: Pair, exponent: int) -> Pair:
    if exponent < 0:
        return _whole_power(g, _divide(g, 1, z), -exponent)
    if exponent < 2:
        return z if exponent else Pair(_instead_of(g, 1, z.real), _instead_of(g, 0, z.imag))
    half = _whole_power(g, z, exponent // 2)
    square = _multiply(g, half, half)
    return _multiply(g, square, z) if exponent % 2 else square


@_rule("pow")
def _power(g: Emitter, self: Any, exponent: Any) -> Pair:
    z = Pair.of(g, self)
    if isinstance(exponent, int | float) and exponent in _WHOLE_POWERS:
        return _whole_power(g, z, int(exponent))
    w, is_zero = Pair.of(g, exponent), z.real.equals(0) & z.imag.equals(0)
    is_real = w.imag.equals(0)
    # The logarithm of zero is avoided only where the power and its derivative are finite.
    is_flat, is_one = w.real > 1, is_real & w.real.equals(0)
    is_tame = is_zero & (is_flat | is_one | (is_real & w.real.equals(1)))
    logarithm = _log(g, _chosen(g, is_tame, 1, z))
    power = _exp(g, _multiply(g, logarithm, exponent))
    power = _chosen(g, is_zero & (w.real > 0), power.map(lambda part: g.op("WithGradient", g.convert(0), part)), power)
    return _chosen(g, is_tame, _chosen(g, is_flat | is_one, g.convert(is_one), z), power)


def _spread(name: str, g: Emitter, self: Pair, dim: Any, correction: Any, keepdim: bool) -> Ref:
    real, imag = (RULES["aten.var"](g, part, dim, correction, keepdim) for part in (self.real, self.imag))
    return square_root(g, real + imag) if name == "std" else real + imag


for _name in ("var", "std"):
    _rule(_name)(functools.partial(_spread, _name))


@_rule("linalg_vector_norm")
def _vector_norm(g: Emitter, self: Pair, dtype: Any, **options: Any) -> Ref:
    require(dtype is None, _NO_KERNEL)
    return RULES["aten.linalg_vector_norm"](g, _magnitude(g, self), dtype=None, **options)
