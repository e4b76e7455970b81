"""Operators that move elements without changing them. The shape of an output is already known, so inputs that only
give that shape are ignored.
"""

from typing import Any

from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import param, whole_index
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Shape
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, where
from sdfg_opt.onnx_impls.registry import BUILT_IN, operator


def known(tensor: Tensor | None) -> Any:
    if tensor is not None and tensor.values is None:
        raise ValueError("axes, bounds and counts must be constants")
    return None if tensor is None else tensor.values


def along(axis: int, rank: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % rank), part)


@operator
def Reshape(X: Tensor, *rest: Any, **_: Any) -> None:
    rest[-1][:] = X.reshape(rest[-1].shape)


BUILT_IN.update(dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze"), Reshape))


@operator
def Expand(X: Tensor, shape: Tensor, Y: Output) -> None:
    Y[:] = X


@operator
def Transpose(X: Tensor, Y: Output, *, perm: list[int] | None = None) -> None:
    Y[:] = X.transpose(perm)


@operator
def Slice(X: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None, Y: Output) -> None:
    index = list(whole_index(Y.shape))
    first = known(starts)
    listed, strides = known(axes) or range(len(first)), known(steps) or [1] * len(first)
    for axis, start, step in zip(listed, first, strides, strict=True):
        extent = X.shape[axis]
        if isinstance(start, int) and isinstance(extent, int):
            start = slice(start, None, step).indices(extent)[0]
        elif isinstance(start, int) and start < 0:
            start += extent
        index[axis] = sizes.normal(start + step * index[axis])
    Y[:] = X.at(Y.shape, index)


@operator
def Diagonal(X: Tensor, Y: Output, *, offset: int) -> None:
    """A diagonal of the last two dimensions."""
    *batch, position = whole_index(Y.shape)
    Y[:] = X.at(Y.shape, [*batch, position + max(-offset, 0), position + max(offset, 0)])


@operator
def Strided(X: Tensor, strides: Tensor, Y: Output) -> None:
    """The elements of a vector that lie so far apart along each dimension."""
    Y[:] = X.at(Y.shape, [sizes.dot(whole_index(Y.shape), known(strides))])


@operator
def Windows(X: Tensor, Y: Output, *, axis: int, step: int, dilation: int) -> None:
    """Sliding windows. They lie along `axis`, and the elements of each along a new last dimension."""
    Y[:] = X.at(Y.shape, _window_index(Y.shape, axis, step, dilation))


@operator
def SumWindows(X: Tensor, Y: Output, *, axis: int, step: int, dilation: int) -> None:
    """Adds each element to the place that `Windows` takes it from."""
    Y[:] = X.scatter(Y.shape, _window_index(X.shape, axis, step, dilation), "add")


def _window_index(shape: Shape, axis: int, step: int, dilation: int) -> list[Size]:
    *index, within = whole_index(shape)
    index[axis] = sizes.normal(step * index[axis] + dilation * within)
    return index


@operator
def Split(X: Tensor, lengths: Tensor | None, *parts: Output, axis: int = 0, **_: Any) -> None:
    start = 0
    for part, length in zip(parts, known(lengths) or [part.shape[axis] for part in parts], strict=True):
        part[:] = X[along(axis, X.ndim, slice(start, sizes.normal(start + length)))]
        start = sizes.normal(start + length)


@operator
def Concat(*tensors: Any, axis: int) -> None:
    *parts, Y = tensors
    start = 0
    for part in parts:
        stop = sizes.normal(start + part.shape[axis])
        Y[along(axis, part.ndim, slice(start, stop))] = part
        start = stop


@operator
def Tile(X: Tensor, repeats: Tensor, Y: Output) -> None:
    pairs = [size for count, extent in zip(known(repeats), X.shape, strict=True) for size in (count, extent)]
    Y[:] = X.at(tuple(pairs), [param(2 * d + 1) for d in range(X.ndim)]).reshape(Y.shape)


@operator
def Pad(
    X: Tensor, pads: Tensor, fill: Tensor | None, axes: Tensor | None, Y: Output, *, mode: str = "constant"
) -> None:
    listed = [axis % X.ndim for axis in known(axes) or range(X.ndim)]
    before = dict(zip(listed, known(pads), strict=False))
    after = dict(zip(listed, known(pads)[len(listed) :], strict=True))
    padded = [axis for axis in listed if (before[axis], after[axis]) != (0, 0)]
    if mode == "constant" and all(sizes.at_most(0, amount) for amount in known(pads)):
        region = [slice(None)] * X.ndim
        for axis in padded:
            stop = sizes.normal(before[axis] + X.shape[axis])
            for border, amount in ((slice(0, before[axis]), before[axis]), (slice(stop, None), after[axis])):
                if amount != 0:
                    Y[(*region[:axis], border, *region[axis + 1 :])] = 0 if fill is None else fill
            region[axis] = slice(before[axis], stop)
        Y[tuple(region)] = X
        return
    index = list(whole_index(Y.shape))
    inside = expr.constant(True, "bool")
    for axis in padded:
        at, last = expr.index(index[axis] - before[axis]), expr.index(X.shape[axis] - 1)
        inside = p.bit_and(inside, p.bit_and(p.less_equal(0, at), p.less_equal(at, last)))
        index[axis] = {
            "constant": at,
            "edge": p.minimum(p.maximum(at, 0), last),
            "reflect": p.sub(last, p.absolute(p.sub(last, p.absolute(at)))),
        }[mode]
    result = X.at(Y.shape, index)
    if mode == "constant":
        result = where(Tensor(X.builder, Y.shape, inside, "bool"), result, 0 if fill is None else fill)
    Y[:] = result


@operator
def Trilu(X: Tensor, k: Tensor | None, Y: Output, *, upper: int = 1) -> None:
    diagonal = X.builder.positions(X.shape, -1) - X.builder.positions(X.shape, -2)
    shift = 0 if k is None else k.astype(diagonal.dtype)
    Y[:] = where(diagonal >= shift if upper else diagonal <= shift, X, X.builder.known([0], X.dtype))


@operator
def Range(start: Tensor, limit: Tensor, delta: Tensor, Y: Output) -> None:
    Y[:] = start + Y.builder.positions(Y.shape, 0).astype(start.value.dtype) * delta
