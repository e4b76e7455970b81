"""Operators on complex tensors, in terms of their real and imaginary parts.

PyTorch's gradient of a complex tensor is that of its real part plus `i` times that of its imaginary part. So no
operator here needs a gradient of its own.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sdfg_opt.export.translate.emitter import RULES, AnyRule, Emitter, Ref, Rule, require, takes
from sdfg_opt.export.translate.pairs import Pair
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.tracing.trace import Call
from sdfg_opt.tracing.traversal import values_in

_LINEAR = (
    "view _unsafe_view alias squeeze unsqueeze expand permute t transpose slice select unbind split unsafe_split "
    "split_with_sizes unsafe_split_with_sizes cat stack slice_scatter select_scatter diagonal diagonal_scatter flip "
    "roll repeat tril triu unfold as_strided constant_pad_nd clone copy where masked_fill fill zero full full_like "
    "new_full scalar_tensor zeros zeros_like new_zeros empty empty_like new_empty empty_strided index index_select "
    "gather index_put index_copy index_add scatter scatter_add sum mean cumsum neg add sub rsub stop_gradient"
)
"""Their real rules serve each part by itself."""
_REAL = "ones ones_like new_ones eye"
_DATA = ("self", "other", "src", "source", "tensors", "value", "values", "fill_value", "s")
"""The arguments in which those operators are linear."""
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
_rule("_conj _conj_physical")(lambda g, self: Pair(self.real, -self.imag))
_rule("_neg_view")(lambda g, self: self.map(Ref.__neg__))
_rule("abs")(lambda g, self: _magnitude(g, self))
_rule("angle")(lambda g, self: g.op("Atan2", self.imag, self.real))
_rule("isnan")(lambda g, self: g.op("IsNaN", self.real) | g.op("IsNaN", self.imag))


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


@_rule("addmm")
def _addmm(g: Emitter, self: Pair, mat1: Pair, mat2: Pair, beta: Any, alpha: Any) -> Pair:
    require((beta, alpha) == (1, 1), _NO_KERNEL)
    product = _product("mm", g, mat1, mat2)
    return Pair(product.real + self.real, product.imag + self.imag)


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


_rule("exp")(lambda g, self: _turned(g, g.op("Exp", self.real), self.imag))
_rule("log")(
    lambda g, self: Pair(g.op("Log", g.op("Hypot", self.real, self.imag)), g.op("Atan2", self.imag, self.real))
)


@_rule("pow")
def _power(g: Emitter, self: Any, exponent: Any) -> Pair:
    require(
        isinstance(exponent, int | float) and exponent in (1, 2, 3),
        "of complex numbers, there are kernels for squares and cubes",
    )
    return functools.reduce(functools.partial(_multiply, g), [self] * int(exponent))


@_rule("linalg_vector_norm")
def _vector_norm(g: Emitter, self: Pair, dtype: Any, **options: Any) -> Ref:
    require(dtype is None, _NO_KERNEL)
    return RULES["aten.linalg_vector_norm"](g, _magnitude(g, self), dtype=None, **options)
