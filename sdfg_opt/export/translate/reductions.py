"""Reductions, running sums and the softmax family."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfg_opt.export.translate.activations import number
from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.tracing.operand_checks import checks

Dims = Sequence[int] | int | None


def _input(g: Emitter, self: Ref, dtype: Any = None) -> Ref:
    """The operand in the type to compute in. With `dtype=`, PyTorch first rounds to that."""
    return g.convert(g.convert(self, g.result.dtype) if dtype is not None and self.nominal != g.result.dtype else self)


def _reduction(name: str, op: str) -> None:
    def translate(g: Emitter, self: Ref, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Ref:
        require(g.dtype != "bool" or op in ("ReduceMax", "ReduceMin"))
        return _input(g, self, dtype).reduce(op, dim).reshape(g.result.shape)

    rule(name)(translate)


for _name, _op in {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min"}.items():
    _reduction(_name, f"Reduce{_op}")
_reduction("logsumexp", "ReduceLogSumExp")


@rule("nansum")
def nansum(g: Emitter, self: Ref, dim: Dims, keepdim: bool, dtype: Any) -> Ref:
    require(g.dtype != "bool")
    x = g.convert(self, dtypes.computed_in(self.dtype))
    numbers = dataclasses.replace(g.where(x.equals(x), x, 0), nominal=self.nominal)
    return _input(g, numbers, dtype).reduce("ReduceSum", dim).reshape(g.result.shape)


@rule("count_nonzero")
def count_nonzero(g: Emitter, self: Ref, dim: Dims) -> Ref:
    return g.convert(g.convert(self, "bool")).reduce("ReduceSum", dim).reshape(g.result.shape)


@rule("aminmax")
def aminmax(g: Emitter, self: Ref, dim: int | None, keepdim: bool) -> list[Ref]:
    return [g.convert(self).reduce(op, dim).reshape(g.result.shape) for op in ("ReduceMin", "ReduceMax")]


def _quantifier(name: str, op: str) -> None:
    def translate(g: Emitter, self: Ref, dim: Dims = None, keepdim: bool = False) -> Ref:
        require(dim != ())
        return g.convert(g.convert(self, "bool"), "uint8").reduce(op, dim).reshape(g.result.shape) > 0

    rule(name)(translate)


_quantifier("any _is_any_true", "ReduceMax")
_quantifier("all _is_all_true", "ReduceMin")


def _position(g: Emitter, x: Ref, op: str, axis: int) -> Ref:
    x = g.convert(x, "uint8" if x.dtype == "bool" else dtypes.computed_in(x.dtype))
    shape = [1 if d == axis % x.ndim else extent for d, extent in enumerate(x.shape)]
    return g.op(op, x, dtype="int64", shape=shape, axis=axis % x.ndim)


@checks("max min")
def _has_an_extreme(result: Tensor, self: Tensor, dim: int | None = None, **rest: Any) -> bool:
    return "other" in rest or not self.ndim or 0 not in (self.shape if dim is None else [self.shape[dim]])


def _extreme(name: str, op: str) -> None:
    def position(g: Emitter, self: Ref, dim: int | None, keepdim: bool) -> Ref:
        x = self.reshape([sizes.product(self.shape)]) if dim is None or not self.ndim else self
        return _position(g, x, f"Arg{op}", dim or 0).reshape(g.result.shape)

    def value(g: Emitter, self: Ref, dim: int | None = None, keepdim: bool = False) -> Any:
        """The extreme, and along a dimension its position.

        Along a dimension, one of equal extremes gets all the gradient. Over the whole tensor, they share it.
        """
        if dim is None:
            return g.convert(self).reduce(f"Reduce{op}").reshape(())
        x = g.convert(self).reshape(self.shape or [1])
        at = _position(g, x, f"Arg{op}", dim)
        best = g.op("GatherElements", x, at, shape=at.shape, axis=dim % x.ndim)
        return best.reshape(g.result.shape), at.reshape(g.result.shape)

    rule(f"arg{name}")(position)
    rule(name)(value)


_extreme("max", "Max")
_extreme("min", "Min")


def square_root(g: Emitter, square: Ref) -> Ref:
    """The square root, with a gradient of zero at zero, as for PyTorch's norms and deviations."""
    return g.where(square.equals(0), 0, g.op("Sqrt", g.where(square.equals(0), 1, square)))


def _spread(name: str, root: bool, with_mean: bool) -> None:
    def translate(g: Emitter, self: Ref, dim: Dims, correction: Any, keepdim: bool) -> Any:
        x, axes = g.convert(self), shapes.axes(dim or None, self.ndim)
        correction = 1.0 if correction is None else number(correction)
        spread = g.op("Variance", x, shape=g.result.shape, axes=axes, correction=correction)
        spread = square_root(g, spread) if root else spread
        return (spread, x.reduce("ReduceMean", axes).reshape(g.result.shape)) if with_mean else spread

    rule(name)(translate)


for _name in ("var", "std", "var_mean", "std_mean"):
    _spread(_name, _name.startswith("std"), _name.endswith("mean"))


def _norm(g: Emitter, x: Ref, order: float, dim: Dims) -> Ref:
    if order in (1, 2):
        return x.reduce(f"ReduceL{int(order)}", dim)
    if math.isinf(order):
        return abs(x).reduce("ReduceMax" if order > 0 else "ReduceMin", dim)
    if order == 0:
        return g.convert(~x.equals(0)).reduce("ReduceSum", dim)

    def power(base: Ref, exponent: float) -> Ref:
        """With a gradient of zero at zero."""
        raised = g.op("Pow", g.where(base.equals(0), 1, base), g.convert(exponent))
        return g.where(base.equals(0), 0 if exponent > 0 else math.inf, raised)

    terms = g.op("Pow", abs(x), g.convert(order)) if order > 1 else power(abs(x), order)
    return power(terms.reduce("ReduceSum", dim), 1 / order)


@rule("linalg_vector_norm")
def vector_norm(g: Emitter, self: Ref, ord: Any, dim: Dims, keepdim: bool, dtype: Any) -> Ref:
    return _norm(g, _input(g, self, dtype), number(ord), dim).reshape(g.result.shape)


@rule("norm")
def norm(g: Emitter, self: Ref, p: Any, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Ref:
    return vector_norm(g, self, 2 if p is None else p, dim, keepdim, dtype)


def _running(name: str, op: str) -> None:
    def translate(g: Emitter, self: Ref, dim: int, dtype: Any = None) -> Ref:
        require(g.dtype != "bool")
        x = _input(g, self, dtype)
        return g.op(op, x, g.convert(dim % x.ndim, "int64")) if x.ndim else x

    rule(name)(translate)


_running("cumsum", "CumSum")
_running("cumprod", "RunningProduct")
_running("logcumsumexp", "RunningLogSumExp")


def _running_extreme(name: str, op: str) -> None:
    def translate(g: Emitter, self: Ref, dim: int) -> list[Ref]:
        x = g.convert(self, "uint8" if self.dtype == "bool" else "").reshape(self.shape or [1])
        results = [g.declare(dtype, x.shape) for dtype in (x.dtype, "int64")]
        g.node(op, [x, g.convert(dim % x.ndim, "int64")], results)
        return [result.reshape(self.shape) for result in results]

    rule(name)(translate)


_running_extreme("cummax", "RunningMax")
_running_extreme("cummin", "RunningMin")


def _softmax(name: str, op: str) -> None:
    def translate(g: Emitter, self: Ref, dim: int, half_to_float: bool = False, dtype: Any = None) -> Ref:
        x = _input(g, self, dtype).reshape(self.shape or [1])
        return g.op(op, x, axis=dim % x.ndim).reshape(self.shape)

    rule(name)(translate)


_softmax("_softmax", "Softmax")
_softmax("_safe_softmax", "SafeSoftmax")
_softmax("_log_softmax", "LogSoftmax")
