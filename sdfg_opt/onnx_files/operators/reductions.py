"""Reductions, running sums and products, and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import Ints, along, axis_of, defined_by_onnx, operator, single
from sdfg_opt.onnx_files.values import require

_MOST_PICKS = 32


def extreme(dtype: torch.dtype, highest: bool) -> Any:
    if dtype is torch.bool:
        return highest
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _sum(x: Tensor, axes: Ints) -> Tensor:
    return x.sum(axes, keepdim=True, dtype=x.dtype)


def _product(x: Tensor, axes: Ints) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


def _mean(x: Tensor, axes: Ints) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    return torch.div(x.long().sum(axes, keepdim=True), math.prod(x.shape[axis] for axis in axes), rounding_mode="trunc")


def _best(x: Tensor, axes: Ints, highest: bool) -> Tensor:
    if any(x.shape[axis] == 0 for axis in axes):
        shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
        return x.new_full(shape, extreme(x.dtype, not highest))
    return x.amax(axes, keepdim=True) if highest else x.amin(axes, keepdim=True)


def _log_of_sum(shifted: Tensor, axes: Ints) -> Tensor:
    """Of the exponentials of numbers whose largest is 0. Its term is left out, so that it does not absorb the rest."""
    largest = (shifted == 0).to(shifted.dtype)
    return torch.log1p(_sum(shifted.exp() - largest, axes) + (_sum(largest, axes) - 1))


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else _real(x)


def _log_sum_exp(x: Tensor, axes: Ints) -> Tensor:
    x = _wide(x)
    top = _best(x.detach(), axes, True)
    top = torch.where(top.isinf(), 0, top)
    return top + _log_of_sum(x - top, axes)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    axes = [axis_of(axis, x.ndim)]
    shifted = _wide(x) - _best(_wide(x).detach(), axes, True)
    return (shifted - _log_of_sum(shifted, axes)).to(x.dtype)


def _reduction(name: str, reduce: Callable[[Tensor, Ints], Tensor]) -> None:
    @operator(f"Reduce{name}", by_value="axes")
    def function(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if isinstance(axes, int):
            axes = [axes]
        if not axes and (noop_with_empty_axes or not x.ndim):
            # What is done to each element before and after, such as squaring it, is still done.
            return reduce(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
        listed = sorted({axis_of(axis, x.ndim) for axis in axes or range(x.ndim)})
        result = reduce(x, listed).to(x.dtype)
        return result if keepdims else result.squeeze(listed)


_reduction("Sum", _sum)
_reduction("Prod", _product)
_reduction("Mean", _mean)
_reduction("Max", lambda x, axes: _best(x, axes, True))
_reduction("Min", lambda x, axes: _best(x, axes, False))
_reduction("L1", lambda x, axes: _sum(x.abs(), axes))
_reduction("L2", lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, keepdim=True))
_reduction("SumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("LogSum", lambda x, axes: _sum(_real(x), axes).log())
_reduction("LogSumExp", _log_sum_exp)
defined_by_onnx("LogCumSumExp")


def _position(name: str, find: Callable[..., Tensor]) -> None:
    @operator(name)
    def function(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))


_position("ArgMax", torch.argmax)
_position("ArgMin", torch.argmin)


def _shifted(x: Tensor, axis: int, distance: int, fill: int) -> Tensor:
    filled = torch.full_like(x.narrow(axis, 0, distance), fill)
    return torch.cat([filled, x.narrow(axis, 0, x.shape[axis] - distance)], axis)


def _running(name: str, accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> None:
    @operator(name, by_value="axis")
    def function(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = axis_of(single(axis), x.ndim)
        x = x.flip(axis) if reverse else x
        x = accumulate(_shifted(x, axis, 1, neutral) if exclusive and x.shape[axis] != 0 else x, axis)
        return x.flip(axis) if reverse else x


_running("CumSum", lambda x, axis: x.cumsum(axis, dtype=x.dtype), 0)
_running("CumProd", lambda x, axis: x.cumprod(axis, dtype=x.dtype), 1)


def _positions(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.shape[axis]).reshape(along(axis, x.ndim))


def _normalizer(name: str, normalize: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def function(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return normalize(x, -1 if axis is None else axis)
        # Earlier opsets take all dimensions from the axis on as one.
        return normalize(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


_normalizer("Softmax", torch.softmax)
_normalizer("LogSoftmax", _log_softmax)
_normalizer("Hardmax", lambda x, axis: (_positions(x, axis) == x.argmax(axis, keepdim=True)).to(x.dtype))


@operator("TopK", by_value="k")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """One pass for each pick. Among equal elements the first comes first."""
    k = single(k)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"it picks {k} of {x.shape[axis]} elements")
    require(k <= _MOST_PICKS, f"it picks more than {_MOST_PICKS} elements")
    keys, positions = x.detach(), _positions(x, axis)
    if x.is_floating_point():
        keys = torch.where(keys.isnan(), math.inf, keys)
    free, picks = torch.ones_like(keys, dtype=torch.bool), [torch.zeros_like(x.narrow(axis, 0, 0), dtype=torch.int64)]
    worst = torch.tensor(extreme(x.dtype, not largest), dtype=x.dtype)
    for _ in range(k):
        best = _best(torch.where(free, keys, worst), [axis], bool(largest))
        picks.append(torch.where(free & (keys == best), positions, x.shape[axis]).amin(axis, keepdim=True))
        free = free & (positions != picks[-1])
    indices = torch.cat(picks[1:] or picks, axis)
    return x.gather(axis, indices), indices
