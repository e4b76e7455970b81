"""Gathering and scattering by indices that are data. An index out of range fails the call and touches no memory."""

from collections.abc import Sequence
from typing import Any

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import param, whole_index
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import operator


def _within(indices: Tensor, extent: Size) -> Tensor:
    return apply(p.check_index, (indices >= 0) & (indices < indices.builder.known([extent], "int64")), indices)


def _wrapped(indices: Tensor, extent: Size) -> Tensor:
    indices = indices.astype("int64")
    return _within(where(indices < 0, indices + indices.builder.known([extent], "int64"), indices), extent)


@operator
def NonNegativeIndex(indices: Tensor, Y: Output) -> None:
    """The indices, checked not to be negative, for PyTorch's operators that do not count from the end."""
    Y[:] = apply(p.check_index, indices >= 0, indices)


@operator
def IndexInRange(indices: Tensor, extent: Tensor, Y: Output) -> None:
    """The indices, checked to lie from zero to below `extent`."""
    Y[:] = apply(p.check_index, (indices >= 0) & (indices < extent), indices)


@operator
def Gather(X: Tensor, indices: Tensor, Y: Output, *, axis: int = 0) -> None:
    axis %= X.ndim
    index = list(whole_index(Y.shape))
    taken = slice(axis, axis + indices.ndim)
    if indices.values is not None and not indices.shape:
        (at,) = indices.values
        index[taken] = [at + X.shape[axis] if isinstance(at, int) and at < 0 else at]
    else:
        index[taken] = [_wrapped(indices, X.shape[axis]).at(Y.shape, index[taken]).value]
    Y[:] = X.at(Y.shape, index)


def _elementwise_index(X: Tensor, indices: Tensor, axis: int) -> list[Any]:
    index = list(whole_index(indices.shape))
    index[axis] = _wrapped(indices, X.shape[axis]).value
    return index


@operator
def GatherElements(X: Tensor, indices: Tensor, Y: Output, *, axis: int = 0) -> None:
    axis %= X.ndim
    if indices.shape == (*X.shape[:axis], 1, *X.shape[axis + 1 :]) and X.dtype in dtypes.FLOATS:
        # One element per row. As a masked sum it fuses with what makes the row, and so does its gradient.
        positions = X.builder.positions(X.shape, axis)
        chosen = _wrapped(indices, X.shape[axis]).astype(positions.dtype)
        Y[:] = where(positions == chosen, X, 0).sum(axis, True)
    else:
        Y[:] = X.at(Y.shape, _elementwise_index(X, indices, axis))


def _tuple_index(X: Tensor, indices: Tensor, shape: tuple[Size, ...]) -> list[Any]:
    """For each element of a result of `shape`, its place in X; the last dimension of `indices` holds coordinates."""
    own = whole_index(shape)
    leading = indices.ndim - 1
    coordinates = [_wrapped(indices[..., d], X.shape[d]).at(shape, own[:leading]) for d in range(indices.shape[-1])]
    return [*(coordinate.value for coordinate in coordinates), *own[leading:]]


@operator
def GatherND(X: Tensor, indices: Tensor, Y: Output) -> None:
    Y[:] = X.at(Y.shape, _tuple_index(X, indices, Y.shape))


def _scattered(X: Tensor, updates: Tensor, index: Sequence[Any], reduction: str) -> Tensor:
    if reduction == "add":
        return X + updates.scatter(X.shape, index, "add").astype(X.value.dtype)
    if reduction != "none":
        raise ValueError(f"a scatter with reduction {reduction!r} is not implemented")
    # Of several updates to one place the last wins, and, as in PyTorch, each of them gets that place's gradient.
    order = expr.index(sizes.dot(whole_index(updates.shape), sizes.dense_strides(updates.shape)))
    winner = Tensor(X.builder, updates.shape, order, "int64").scatter(X.shape, index, "maximum")
    value = updates.reshape([sizes.product(updates.shape)]).at(X.shape, [winner.value])
    if X.dtype in dtypes.FLOATS:
        value = apply(p.with_gradient, value, updates.scatter(X.shape, index, "add"))
    return where(winner >= 0, value, X)


@operator
def ScatterElements(
    X: Tensor, indices: Tensor, updates: Tensor, Y: Output, *, axis: int = 0, reduction: str = "none"
) -> None:
    updates = updates.at(indices.shape, [param(d) for d in range(updates.ndim)])
    Y[:] = _scattered(X, updates, _elementwise_index(X, indices, axis % X.ndim), reduction)


@operator
def ScatterExtreme(
    X: Tensor, indices: Tensor, updates: Tensor, Y: Output, *, axis: int, combine: str, include_self: int
) -> None:
    """Scatters by maximum or minimum.

    Equal extremes share the gradient. As in PyTorch, X is counted among them even where it is not included.
    """
    index = _elementwise_index(X, indices, axis)
    own, offered = apply(p.stop_gradient, X), apply(p.stop_gradient, updates)

    def count(chosen: Tensor) -> Tensor:
        return chosen.astype("int32").scatter(X.shape, index, "add")

    everywhere = X.builder.known([True], "bool")
    included = everywhere if include_self else count(everywhere.broadcast_to(updates.shape)) == 0
    best = offered.scatter(X.shape, index, combine)
    best = where(included, apply(p.PRIMITIVES[combine], own, best), best)
    if X.dtype in dtypes.FLOATS:
        best = apply(p.stop_gradient, best)
        wins = offered == best.at(updates.shape, index)
        total = where(included & (own == best), X, 0) + where(wins, updates, 0).scatter(X.shape, index, "add")
        best = apply(p.with_gradient, best, total / (count(wins) + (own == best)))
    Y[:] = best


@operator
def ScatterND(X: Tensor, indices: Tensor, updates: Tensor, Y: Output, *, reduction: str = "none") -> None:
    Y[:] = _scattered(X, updates, _tuple_index(X, indices, updates.shape), reduction)
