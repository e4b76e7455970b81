"""Reductions along axes, and the softmax family."""

import math
from collections.abc import Callable

from sdfg_opt.ir import dtypes
from sdfg_opt.ir import primitives as p
from sdfg_opt.onnx_impls.language.tensors import Axes, Output, Tensor, apply, where
from sdfg_opt.onnx_impls.movement import known
from sdfg_opt.onnx_impls.registry import BUILT_IN, operator


def _product(x: Tensor, axes: Axes) -> Tensor:
    """The product. Its gradient comes from sums, and is right through the second order even among zeros."""
    value = x.reduce("mul", axes, True)
    if x.dtype not in dtypes.FLOATS:
        return value
    others, zeros = where(x == 0, 1, x), where(x == 0, x, 0)
    growth = apply(p.exp, apply(p.log, others / apply(p.stop_gradient, others)).sum(axes, True))
    count, total = (x == 0).sum(axes, True), zeros.sum(axes, True)
    pair = (total * total - (zeros * zeros).sum(axes, True)) / 2
    vanishing = where(count == 0, 1, where(count == 1, total, where(count == 2, pair, 0)))
    return apply(p.with_gradient, value, others.reduce("mul", axes, True) * growth * vanishing)


def _norm(x: Tensor, axes: Axes) -> Tensor:
    """The Euclidean norm. Its gradient at zero is zero, as in PyTorch."""
    square = (x * x).sum(axes, True)
    return where(square == 0, 0, apply(p.sqrt, where(square == 0, 1, square)))


def _peak(x: Tensor, axes: Axes) -> Tensor:
    """The maximum, as a shift that keeps exponentials finite. It changes no result, so it needs no gradient."""
    return apply(p.stop_gradient, x.reduce("maximum", axes, True))


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = _peak(x, axes)
    peak = where(abs(peak) == math.inf, 0, peak)
    return apply(p.log, apply(p.exp, x - peak).sum(axes, True)) + peak


def _reduction(name: str, function: Callable[[Tensor, Axes], Tensor]) -> None:
    def body(X: Tensor, axes: Tensor | None, Y: Output, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> None:
        Y[:] = function(X, known(axes) or ([] if noop_with_empty_axes else None)).reshape(Y.shape)

    BUILT_IN[name] = body


_reduction("ReduceSum", lambda x, axes: x.sum(axes, True))
_reduction("ReduceMean", lambda x, axes: x.mean(axes, True))
_reduction("ReduceMax", lambda x, axes: x.max(axes, True))
_reduction("ReduceMin", lambda x, axes: x.min(axes, True))
_reduction("ReduceProd", _product)
_reduction("ReduceL1", lambda x, axes: abs(x).sum(axes, True))
_reduction("ReduceL2", _norm)
_reduction("ReduceSumSquare", lambda x, axes: (x * x).sum(axes, True))
_reduction("ReduceLogSum", lambda x, axes: apply(p.log, x.sum(axes, True)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _position_of(name: str, combine: str) -> None:
    def body(X: Tensor, Y: Output, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> None:
        hit = (X.reduce(combine, axis, True) == X) | (X != X)
        positions = X.builder.positions(X.shape, axis)
        lowest, highest = dtypes.limits(positions.dtype)
        candidates = where(hit, positions, lowest if select_last_index else highest)
        Y[:] = candidates.reduce("maximum" if select_last_index else "minimum", axis, True).reshape(Y.shape)

    BUILT_IN[name] = body


_position_of("ArgMax", "maximum")
_position_of("ArgMin", "minimum")


@operator
def Softmax(X: Tensor, Y: Output, *, axis: int = -1) -> None:
    weights = apply(p.exp_of_non_positive, X - _peak(X, axis))
    Y[:] = weights * (1 / weights.sum(axis, True))


@operator
def SafeSoftmax(X: Tensor, Y: Output, *, axis: int = -1) -> None:
    """Attention's softmax: a row that is masked out whole gives zeros."""
    peak = _peak(X, axis)
    weights = apply(p.exp_of_non_positive, X - where(peak == -math.inf, 0, peak))
    total = weights.sum(axis, True)
    Y[:] = weights * (1 / where(total == 0, 1, total))


@operator
def LogSoftmax(X: Tensor, Y: Output, *, axis: int = -1) -> None:
    shifted = X - _peak(X, axis)
    Y[:] = shifted - apply(p.log, apply(p.exp_of_non_positive, shifted).sum(axis, True))
