"""Embeddings, gathers and scatters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.translate.arithmetic import rounded, scaled
from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.tracing.operand_checks import checks, checks_contents, expands
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.trace import Value


def _with_a_dimension(x: Ref) -> Ref:
    """PyTorch's lookups take a scalar for a vector of one element."""
    return x.reshape(x.shape or [1])


def from_start(g: Emitter, index: Ref) -> Ref:
    """The index, checked not to be negative. ONNX would count it from the end, which most of PyTorch refuses."""
    return g.op("NonNegativeIndex", g.convert(index, "int64"))


# Those in the second line have no rule, and run as PyTorch's own.
checks_contents(
    "one_hot scatter scatter_add scatter_reduce index_add index_copy index_fill "
    "index_reduce _embedding_bag _embedding_bag_forward_only"
)(lambda ranges, **_: True)


@checks_contents("embedding")
def _may_miss_a_row(ranges: Ranges, weight: Value, indices: Value, **_: Any) -> bool:
    return not ranges.is_within(indices, weight.type.shape[0])


@checks_contents("index_select gather")
def _may_miss_along_dim(ranges: Ranges, self: Value, dim: int, index: Value, **_: Any) -> bool:
    return not ranges.is_within(index, (self.type.shape or [1])[dim])


@checks_contents("index index_put")
def _may_miss_by_integers(ranges: Ranges, self: Value, indices: Sequence[Value | None], **_: Any) -> bool:
    present = [(index, extent) for index, extent in zip(indices, self.type.shape, strict=False) if index]
    has_integers = any(index.type.dtype in ("int32", "int64") for index, _ in present)
    return has_integers and not all(ranges.is_within(index, extent) for index, extent in present)


@checks("one_hot")
def _has_classes(result: Tensor, num_classes: int, **_: Any) -> bool:
    return num_classes > 0


@rule("one_hot")
def one_hot(g: Emitter, self: Ref, num_classes: Size) -> Ref:
    labels = g.op("IndexInRange", self, g.convert(num_classes, "int64"))
    return labels.reshape([*self.shape, 1]).equals(g.positions(num_classes))


@rule("embedding")
def embedding(g: Emitter, weight: Ref, indices: Ref, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Ref:
    require(not scale_grad_by_freq, "there is a kernel only for scale_grad_by_freq=False")
    if sparse:
        raise UnsupportedError(f"The embedding at {g.location} has a sparse gradient. Use sparse=False.")
    rows = g.op("Gather", weight, from_start(g, indices), shape=g.result.shape, axis=0)
    if padding_idx == -1:
        return rows
    rows = g.convert(rows)
    return g.where(indices.equals(padding_idx).reshape([*indices.shape, 1]), g.op("StopGradient", rows), rows)


@checks("index_select")
def _index_is_a_vector(result: Tensor, index: Tensor, **_: Any) -> bool:
    return index.ndim <= 1


@rule("index_select")
def index_select(g: Emitter, self: Ref, dim: int, index: Ref) -> Ref:
    x, index = _with_a_dimension(self), from_start(g, _with_a_dimension(index))
    rows = g.op("Gather", x, index, shape=g.result.shape or [1], axis=dim % x.ndim)
    return rows.reshape(g.result.shape)


@checks("gather")
def _has_elements_to_gather(result: Tensor, self: Tensor, index: Tensor, **_: Any) -> bool:
    return 0 not in self.shape or 0 in index.shape


@rule("gather")
def gather(g: Emitter, self: Ref, dim: int, index: Ref, sparse_grad: bool) -> Ref:
    x, at = _with_a_dimension(self), _with_a_dimension(index)
    require(x.ndim == at.ndim)
    require(not sparse_grad, "there is a kernel only for sparse_grad=False")
    return g.op("GatherElements", x, from_start(g, at), shape=at.shape, axis=dim % x.ndim).reshape(index.shape)


def _scattered(g: Emitter, op: str, self: Ref, dim: int, index: Ref, source: Any, **attributes: Any) -> Ref:
    updates = g.convert(source) if isinstance(source, Ref) else g.convert(source).expand(index.shape)
    x, index, updates = map(_with_a_dimension, (g.convert(self), index, updates))
    require(x.ndim == index.ndim == updates.ndim)
    for axis, extent in enumerate(index.shape):
        updates = updates.narrow(axis, 0, extent)
    result = g.op(op, x, from_start(g, index), updates, shape=x.shape, axis=dim % x.ndim, **attributes)
    return result.reshape(self.shape)


@rule("scatter")
def scatter(g: Emitter, self: Ref, dim: int, index: Ref, src: Ref | None = None, value: Any = None) -> Ref:
    return _scattered(g, "ScatterElements", self, dim, index, src or rounded(value, self.nominal), reduction="none")


@rule("scatter_add")
def scatter_add(g: Emitter, self: Ref, dim: int, index: Ref, src: Any) -> Ref:
    require(g.dtype != "bool")
    return _scattered(g, "ScatterElements", self, dim, index, src, reduction="add")


@rule("scatter_reduce")
def scatter_reduce(g: Emitter, self: Ref, dim: int, index: Ref, src: Ref, reduce: str, include_self: bool) -> Ref:
    require(g.dtype != "bool" and reduce != "prod", 'there is no kernel for booleans, or for reduce="prod"')
    if reduce in ("amax", "amin"):
        combine = "maximum" if reduce == "amax" else "minimum"
        return _scattered(g, "ScatterExtreme", self, dim, index, src, combine=combine, include_self=int(include_self))
    count = scatter_add(g, g.convert(int(include_self)).expand(self.shape), dim, index, 1)
    total = scatter_add(g, self if include_self else scatter(g, self, dim, index, value=0), dim, index, src)
    if reduce == "sum":
        return total
    return g.op("Div" if g.dtype in dtypes.FLOATS else "FloorDiv", total, g.where(count.equals(0), 1, count))


class _Indexing:
    """NumPy's advanced indexing as ONNX takes it: the indexed dimensions first, and their coordinates stacked."""

    def __init__(self, g: Emitter, self_: Ref, indices: Sequence[Ref | None]) -> None:
        present = [index for index in indices if index]
        require(
            present and all(index.dtype in ("int32", "int64") for index in present),
            "there is a kernel only for integer indices; for a mask, use torch.where",
        )
        axes = [axis for axis, index in enumerate(indices) if index]
        self.order = [*axes, *(axis for axis in range(self_.ndim) if axis not in axes)]
        common = shapes.broadcast(*(index.shape for index in present))
        columns = [g.convert(index, "int64").expand(common).reshape([*common, 1]) for index in present]
        self.coordinates = g.concatenate(columns, -1)
        self.shape = (*common, *(self_.shape[axis] for axis in self.order[len(axes) :]))
        # The coordinates' dimensions stand where the indexed ones did if those are adjacent, and otherwise first.
        before = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        rank = len(common)
        self.result_order = [*range(rank, rank + before), *range(rank), *range(rank + before, len(self.shape))]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@rule("index")
def index(g: Emitter, self: Ref, indices: Sequence[Ref | None]) -> Ref:
    at = _Indexing(g, self, indices)
    return g.op("GatherND", self.permute(at.order), at.coordinates, shape=at.shape).permute(at.result_order)


@checks("index_put")
def _values_fit(result: Tensor, self: Tensor, indices: Sequence[Tensor | None], values: Tensor, **_: Any) -> bool:
    axis, masked = 0, False
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            axis += 1
        elif index.shape == self.shape[axis : axis + index.ndim]:
            axis, masked = axis + index.ndim, True
        else:
            return False
    # How many values a mask takes depends on its contents. The decomposition checks that, or else PyTorch.
    return masked or expands(values.shape, torch.ops.aten.index(self, indices).shape)


@rule("index_put")
def index_put(g: Emitter, self: Ref, indices: Sequence[Ref | None], values: Ref, accumulate: bool) -> Ref:
    x, values = g.convert(self), g.convert(values)
    require(not accumulate or g.dtype != "bool")
    at = _Indexing(g, x, indices)
    values = values.reshape(values.shape[max(values.ndim - len(at.shape), 0) :])
    updates = values.expand([at.shape[axis] for axis in at.result_order]).permute(_inverse(at.result_order))
    x = x.permute(at.order)
    result = g.op("ScatterND", x, at.coordinates, updates, shape=x.shape, reduction="add" if accumulate else "none")
    return result.permute(_inverse(at.order))


def _put_along(g: Emitter, self: Ref, dim: int, index: Ref, source: Ref, accumulate: bool) -> Ref:
    x = _with_a_dimension(self)
    indices = [*[None] * (dim % x.ndim), from_start(g, _with_a_dimension(index))]
    return index_put(g, x, indices, source, accumulate).reshape(self.shape)


@checks("index_add index_copy index_reduce")
def _source_fits(result: Tensor, self: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> bool:
    if not self.ndim or not source.ndim:
        return self.ndim <= 1 and index.numel() == source.numel() == 1
    before, after = self.shape[: dim % self.ndim], self.shape[dim % self.ndim + 1 :]
    return index.ndim <= 1 and source.shape == (*before, index.numel(), *after)


@checks("put")
def _one_value_for_each_place(result: Tensor, index: Tensor, source: Tensor, **_: Any) -> bool:
    return index.numel() == source.numel()


@rule("index_add")
def index_add(g: Emitter, self: Ref, dim: int, index: Ref, source: Ref, alpha: Any) -> Ref:
    return _put_along(g, self, dim, index, scaled(g.convert(source), alpha), accumulate=True)


@rule("index_copy")
def index_copy(g: Emitter, self: Ref, dim: int, index: Ref, source: Ref) -> Ref:
    return _put_along(g, self, dim, index, source, accumulate=False)


@rule("index_fill")
def index_fill(g: Emitter, self: Ref, dim: int, index: Ref, value: Any) -> Ref:
    """Fills through a mask, so that a place that is named twice counts once in the value's gradient."""
    x, index = _with_a_dimension(self), _with_a_dimension(g.convert(index, "int64"))
    extent = x.shape[dim]
    zeros, ones = g.convert(0, "int64").expand([extent]), g.convert(1, "int64").expand(index.shape)
    named = g.op("ScatterElements", zeros, index, ones, shape=[extent], axis=0, reduction="add") > 0
    named = named.reshape([extent, *[1] * (x.ndim - 1 - dim % x.ndim)])
    return g.where(named, g.convert(rounded(value, self.nominal)), g.convert(x)).reshape(self.shape)
