"""Elementwise arithmetic, comparison, logic, conversion, and tensors made from nothing."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.export.translate.emitter import RULES, Emitter, Ref, require, rule
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.tracing.operand_checks import checks, checks_contents
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.trace import Value

_UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Erfc Erfinv Exp Exp2 Expm1 Lgamma Log Log10 Log1p Log2 Neg "
    "Reciprocal Rsqrt Sign Sin Sinh Sqrt Tan Tanh"
)
_HIGHEST_POLYGAMMA = 8


def unary(name: str, op: str) -> None:
    rule(name)(lambda g, self: g.op(op, g.convert(self)))


def _binary(names: str, op: str, on_bools: str = "", **attributes: Any) -> None:
    def translate(g: Emitter, self: Any, other: Any) -> Ref:
        return g.op(on_bools if g.dtype == "bool" else op, g.convert(self), g.convert(other), **attributes)

    rule(names)(translate)


for _op in _UNARY.split():
    unary(_op.lower(), _op)
unary("sgn", "Sign")
for _op in ("Ceil", "Floor", "Trunc"):
    rule(_op.lower())(lambda g, self, op=_op: g.op(op, g.convert(self)) if g.dtype in dtypes.FLOATS else self)
_binary("mul", "Mul", "And")
_binary("maximum", "Max", "Or")
_binary("minimum", "Min", "And")
_binary("bitwise_and", "BitwiseAnd", "And")
_binary("bitwise_or", "BitwiseOr", "Or")
_binary("bitwise_xor", "BitwiseXor", "Xor")
_binary("bitwise_left_shift __lshift__", "BitShift", direction="LEFT")
_binary("bitwise_right_shift __rshift__", "BitShift", direction="RIGHT")
_binary("floor_divide", "FloorDiv")
_binary("fmod", "Mod", fmod=1)
_binary("atan2", "Atan2")
_binary("hypot", "Hypot")
_binary("special_xlog1py", "XLogY", plus_one=1)
_binary("copysign", "CopySign")
_binary("logaddexp", "LogAddExp")
rule("bitwise_not")(lambda g, self: g.op("Not" if g.dtype == "bool" else "BitwiseNot", self))
rule("logical_not")(lambda g, self: ~g.convert(self))
for _op in ("And", "Or", "Xor"):
    _binary(f"logical_{_op.lower()}", _op, _op)
rule("frac")(lambda g, self: g.convert(self) - g.op("Trunc", g.convert(self)))
rule("sdfg_opt.stop_gradient")(lambda g, self: g.op("StopGradient", self))
rule("sdfg_opt.with_gradient")(lambda g, self, other: g.op("WithGradient", g.convert(self), g.convert(other)))


def scaled(value: Ref, factor: Any) -> Ref:
    return value if isinstance(factor, int | float) and factor == 1 else value * factor


@rule("add")
def add(g: Emitter, self: Any, other: Any, alpha: Any) -> Ref:
    if g.dtype == "bool":
        return g.convert(self) | (g.convert(other) & alpha)
    return g.convert(self) + scaled(g.convert(other), alpha)


@rule("sub")
def sub(g: Emitter, self: Any, other: Any, alpha: Any) -> Ref:
    return g.convert(self) - scaled(g.convert(other), alpha)


@rule("rsub")
def rsub(g: Emitter, self: Any, other: Any, alpha: Any) -> Ref:
    return sub(g, other, self, alpha)


@checks_contents("floor_divide fmod remainder")
def _may_divide_integers_by_zero(ranges: Ranges, self: Any, other: Any) -> bool:
    floats = (x.type.dtype in dtypes.FLOATS if isinstance(x, Value) else isinstance(x, float) for x in (self, other))
    return not any(floats) and (isinstance(other, Value) or other == 0)


@checks_contents("div")
def _may_round_a_quotient_by_zero(ranges: Ranges, self: Any, other: Any, rounding_mode: str | None = None) -> bool:
    return rounding_mode is not None and _may_divide_integers_by_zero(ranges, self, other)


@rule("div")
def div(g: Emitter, self: Any, other: Any, rounding_mode: str | None = None) -> Ref:
    ops = {None: "Div", "floor": "FloorDiv", "trunc": "TruncDiv" if g.dtype in dtypes.FLOATS else "Div"}
    return g.op(ops[rounding_mode], g.convert(self), g.convert(other))


@rule("remainder")
def remainder(g: Emitter, self: Any, other: Any) -> Ref:
    """The remainder with the divisor's sign. ONNX's Mod has that only for integers."""
    return g.op("Remainder" if g.dtype in dtypes.FLOATS else "Mod", g.convert(self), g.convert(other))


@rule("pow")
def power(g: Emitter, self: Any, exponent: Any) -> Ref:
    require(g.dtype != "bool")
    return g.op("Pow", g.convert(self), g.convert(exponent))


@rule("addcmul")
def addcmul(g: Emitter, self: Ref, tensor1: Ref, tensor2: Ref, value: Any) -> Ref:
    return g.convert(self) + scaled(g.convert(tensor1), value) * tensor2


@rule("addcdiv")
def addcdiv(g: Emitter, self: Ref, tensor1: Ref, tensor2: Ref, value: Any) -> Ref:
    return g.convert(self) + scaled(g.convert(tensor1), value) / tensor2


@rule("lerp")
def lerp(g: Emitter, self: Ref, end: Ref, weight: Any) -> Ref:
    """Interpolates from the nearer end, so that both ends are exact."""
    start, end, weight = map(g.convert, (self, end, weight))
    return g.where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@rule("xlogy")
def xlogy(g: Emitter, self: Any, other: Any) -> Ref:
    return g.op("XLogY", g.convert(self), g.convert(other))


@rule("round")
def round_(g: Emitter, self: Ref, decimals: int = 0) -> Ref:
    if g.dtype not in dtypes.FLOATS:
        return self
    x, unit = g.convert(self), 10.0 ** abs(decimals)
    if decimals == 0:
        return g.op("Round", x)
    return g.op("Round", x * unit) / unit if decimals > 0 else g.op("Round", x / unit) * unit


@rule("polygamma digamma")
def polygamma(g: Emitter, self: Ref, n: int = 0) -> Ref:
    require(isinstance(n, int) and n <= _HIGHEST_POLYGAMMA, f"there is a kernel only up to n={_HIGHEST_POLYGAMMA}")
    return g.op("Polygamma", g.convert(self), n=n)


@rule("logaddexp2")
def logaddexp2(g: Emitter, self: Ref, other: Ref) -> Ref:
    a, b = g.convert(self), g.convert(other)
    larger, smaller = g.where(b < a, a, b), g.where(b < a, b, a)
    both_infinite = a.equals(b) & g.op("IsInf", a)
    return g.where(both_infinite, larger, larger + g.op("Softplus", (smaller - larger) * math.log(2)) / math.log(2))


def _extreme_of_numbers(name: str, op: str, is_preferred: Callable[[Ref, Ref], Ref]) -> None:
    def translate(g: Emitter, self: Ref, other: Ref) -> Ref:
        a, b = g.convert(self), g.convert(other)
        if g.dtype == "bool":
            return g.op(op, a, b)
        chosen = g.where(is_preferred(a, b) | ~b.equals(b), a, b)
        # Newer releases of PyTorch pass the gradient as `maximum` and `minimum` do.
        is_shared = g.dtype in dtypes.FLOATS and _shares(name, (0, 0))[0] == 0.5
        return g.op("WithGradient", chosen, g.op(name[1:].capitalize(), a, b)) if is_shared else chosen

    rule(name)(translate)


_extreme_of_numbers("fmax", "Or", Ref.__ge__)
_extreme_of_numbers("fmin", "And", Ref.__le__)


@rule("sinc")
def sinc(g: Emitter, self: Ref) -> Ref:
    angle = g.convert(self) * math.pi
    nonzero = g.where(angle.equals(0), 1, angle)
    return g.where(angle.equals(0), 1 - angle * angle / 6, g.op("Sin", nonzero) / nonzero)


@rule("special_entr")
def entropy(g: Emitter, self: Ref) -> Ref:
    """The gradient is `-1 - log(x)` everywhere: infinite at zero, and NaN below."""
    x = g.convert(self)
    slope = -x * g.op("Log", g.where(x > 0, x, g.op("StopGradient", x)))
    return g.op("WithGradient", g.where(x < 0, -math.inf, g.where(x.equals(0), 0, slope)), slope)


@rule("angle")
def angle(g: Emitter, self: Ref) -> Ref:
    x = g.op("Floor", g.convert(self))
    return g.where(x < 0, math.pi, g.where(x.equals(x), 0, x))


def _promoted(*operands: Any) -> str:
    def example(operand: Any) -> Any:
        if isinstance(operand, Ref) and operand.is_number:
            return 0.0 if operand.dtype in dtypes.FLOATS else 0
        if isinstance(operand, Ref):
            return torch.empty([0] * min(operand.ndim, 1), dtype=getattr(torch, operand.nominal), device="meta")
        return operand if isinstance(operand, int | float) else 0

    return str(torch.result_type(*map(example, operands))).removeprefix("torch.")


def rounded(value: Any, dtype: str) -> Any:
    """A number as a half-precision type holds it. PyTorch compares against that, not against the number itself."""
    if dtype in dtypes.HALVES and isinstance(value, Ref) and value.is_number:
        return value.g.convert(value, dtype)
    if dtype in dtypes.HALVES and isinstance(value, int | float):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(getattr(torch, dtype)).item()
    return value


def _comparison(name: str, compare: Callable[[Ref, Ref], Ref]) -> None:
    def translate(g: Emitter, self: Any, other: Any) -> Ref:
        dtype = _promoted(self, other)
        common = "uint8" if dtype == "bool" else dtypes.computed_in(dtype)

        def operand(value: Any) -> Ref:
            if isinstance(value, Ref) and value.nominal != dtype:
                value = g.convert(value, dtype)
            return g.convert(rounded(value, dtype), common)

        return compare(operand(self), operand(other))

    rule(name)(translate)


for _name, _compare in {"lt": Ref.__lt__, "le": Ref.__le__, "gt": Ref.__gt__, "ge": Ref.__ge__}.items():
    _comparison(_name, _compare)
_comparison("eq", Ref.equals)
_comparison("ne", lambda left, right: ~left.equals(right))


def _test(name: str, op: str, **attributes: Any) -> None:
    def translate(g: Emitter, self: Ref) -> Ref:
        return g.op(op, g.convert(self, "float64" if self.dtype == "float64" else "float32"), **attributes)

    rule(name)(translate)


_test("isnan", "IsNaN")
_test("isinf", "IsInf")
_test("isposinf", "IsInf", detect_negative=0)
_test("isneginf", "IsInf", detect_positive=0)
_test("signbit", "SignBit")


@rule("where")
def where(g: Emitter, condition: Ref, self: Ref, other: Ref) -> Ref:
    return g.where(g.convert(condition, "bool"), g.convert(self), g.convert(other))


@rule("masked_fill")
def masked_fill(g: Emitter, self: Ref, mask: Ref, value: Any) -> Ref:
    return g.where(mask, g.convert(rounded(value, g.result.dtype)), g.convert(self))


@rule("nan_to_num")
def nan_to_num(g: Emitter, self: Ref, nan: Any, posinf: Any, neginf: Any) -> Ref:
    if g.dtype not in dtypes.FLOATS:
        return self
    x, largest = g.convert(self), torch.finfo(getattr(torch, g.result.dtype)).max
    result = g.where(x.equals(math.inf), largest if posinf is None else posinf, x)
    result = g.where(x.equals(-math.inf), -largest if neginf is None else neginf, result)
    return g.where(g.op("IsNaN", x), nan or 0, result)


@functools.cache
def _shares(name: str, tensors: tuple[float, ...], scalars: tuple[float, ...] = ()) -> tuple[float, ...]:
    """How much of the gradient each tensor gets. For ties and NaN, that has changed between releases of PyTorch."""
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        leaves = [torch.tensor(value, dtype=torch.float32, device="cpu", requires_grad=True) for value in tensors]
        return tuple(share.item() for share in torch.autograd.grad(getattr(torch, name)(*leaves, *scalars), leaves))


def _clamp(name: str, g: Emitter, self: Ref, min: Any = None, max: Any = None) -> Ref:
    require(g.dtype != "bool")
    tensor_bound = any(isinstance(bound, Ref) and not bound.is_number for bound in (min, max))
    operands = g.convert(self), *(g.optional(rounded(bound, g.result.dtype)) for bound in (min, max))
    tie = (_shares(name, (0, 0)) if tensor_bound else _shares(name, (0,), (0,)))[0]
    if tensor_bound and isinstance(min, Ref) and isinstance(max, Ref):
        pinched = [share for x in (-1, 0, 1) for share in _shares(name, (x, 0, 0))]
        return g.op("Clamp", *operands, tie=tie, pinched=pinched, nan=int(_shares(name, (math.nan, 0, 1))[0]))
    if tensor_bound and tie == 0.5 and _shares(name, (math.nan, 0)) == (1, 1):
        return g.op("Min" if min is None else "Max", *filter(None, operands))
    return g.op("Clip", *operands) if tie == 1 and not tensor_bound else g.op("Clamp", *operands, tie=tie)


RULES.update({f"aten.{name}": functools.partial(_clamp, name) for name in ("clamp", "clamp_min", "clamp_max")})


@rule("_to_copy")
def to_copy(g: Emitter, self: Ref, **_: Any) -> Ref:
    return self if self.nominal == g.result.dtype else g.op("Identity", g.convert(self, g.result.dtype))


@rule("clone")
def clone(g: Emitter, self: Ref, memory_format: Any) -> Ref:
    return g.op("Identity", self)


def _overwritten(g: Emitter, self: Ref, value: Ref) -> Ref:
    """`value` in the place of `self`. As in PyTorch, the old contents get a gradient of zero, not none."""
    if self.dtype not in dtypes.FLOATS:
        return value
    return g.where(g.convert(True, "bool"), g.convert(value), g.convert(self))


@rule("copy")
def copy(g: Emitter, self: Ref, src: Ref, non_blocking: bool) -> Ref:
    return _overwritten(g, self, to_copy(g, src))


@checks("fill")
def _value_is_a_scalar(result: Tensor, value: Any, **_: Any) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0


@rule("fill zero")
def fill(g: Emitter, self: Ref, value: Any = 0) -> Ref:
    return _overwritten(g, self, g.convert(rounded(value, g.result.dtype)))


@rule("full full_like new_full")
def full(g: Emitter, fill_value: Any, **_: Any) -> Ref:
    return g.convert(rounded(fill_value, g.result.dtype))


rule("scalar_tensor")(lambda g, s, **_: full(g, s))
rule("ones ones_like new_ones")(lambda g, **_: full(g, 1))
rule("zeros zeros_like new_zeros empty empty_like new_empty empty_strided")(lambda g, **_: full(g, 0))
rule("new_empty_strided empty_permuted")(lambda g, **_: full(g, 0))


@rule("arange")
def arange(g: Emitter, end: Any, start: Any = 0, step: Any = 1, **_: Any) -> Ref:
    # PyTorch steps in float64. That matters only for steps that float32 cannot hold.
    whole = all(not isinstance(bound, float) or bound.is_integer() for bound in (start, step))
    if whole:
        start, step = (int(bound) if isinstance(bound, float) else bound for bound in (start, step))
        end = sizes.normal(start + step * g.result.shape[0])
    bounds = (g.convert(bound, "int64" if whole else "float64") for bound in (start, end, step))
    return g.op("Range", *bounds, shape=g.result.shape)


@rule("eye")
def eye(g: Emitter, **_: Any) -> Ref:
    rows, columns = (g.positions(extent) for extent in g.result.shape)
    return rows.reshape([*rows.shape, 1]).equals(columns)
