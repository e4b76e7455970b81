"""Views, and operators that only rearrange elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.export.translate.arithmetic import rounded, to_copy
from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.operand_checks import checks

rule("view _unsafe_view")(lambda g, self, size: self.reshape(g.result.shape))
rule("alias")(lambda g, self: self)
rule("squeeze unsqueeze")(lambda g, self, dim=None: self.reshape(g.result.shape))
rule("expand")(lambda g, self, size, implicit: self.expand(g.result.shape))
rule("_neg_view")(lambda g, self: -g.convert(self))
rule("permute")(lambda g, self, dims: self.permute(dims))
rule("t")(lambda g, self: self.permute(range(self.ndim)[::-1]))


@rule("transpose")
def transpose(g: Emitter, self: Ref, dim0: int, dim1: int) -> Ref:
    order = list(range(self.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return self.permute(order)


def _position(at: Size | None, extent: Size) -> Size:
    """Where a slice starts, as Python counts it."""
    if isinstance(at, int) and isinstance(extent, int):
        return slice(at, None).indices(extent)[0]
    if at is None or sizes.at_most(0, at):
        return at or 0
    if isinstance(at, int):
        return sizes.maximum(extent + at, 0)
    # The sign of a symbolic position can differ from call to call.
    below = sizes.minimum(sizes.maximum(-at, 0), 1)
    return sizes.maximum(at + below * extent, 0)


@rule("slice")
def slice_(g: Emitter, self: Ref, dim: int, start: Size | None, end: Size | None, step: Size) -> Ref:
    require(isinstance(step, int))
    return self.narrow(dim, _position(start, self.shape[dim]), g.result.shape[dim], step)


def _selected(self: Ref, dim: int, index: Size) -> Ref:
    dim %= self.ndim
    return self.narrow(dim, _position(index, self.shape[dim]), 1).reshape(self.shape[:dim] + self.shape[dim + 1 :])


rule("select")(lambda g, self, dim, index: _selected(self, dim, index))
rule("unbind")(lambda g, self, dim: [used and _selected(self, dim, at) for at, used in enumerate(g.results)])


@rule("split_with_sizes unsafe_split_with_sizes")
def split_with_sizes(g: Emitter, self: Ref, split_sizes: Sequence[Size], dim: int) -> list[Ref | None]:
    if not all(g.results):
        # ONNX's Split cannot leave out a result.
        starts = map(sizes.normal, itertools.accumulate([0, *split_sizes]))
        pieces = zip(g.results, starts, strict=False)
        return [self.narrow(dim, start, used.shape[dim]) if used else None for used, start in pieces]
    parts = [g.declare(self.dtype, used.shape) if used else None for used in g.results]
    g.node("Split", [self, g.integers(split_sizes)], parts, axis=dim % self.ndim)
    return parts


@rule("split unsafe_split")
def split(g: Emitter, self: Ref, split_size: Size, dim: int) -> list[Ref | None]:
    lengths = [split_size] * (len(g.results) - 1)
    last = g.results[-1].shape[dim] if g.results[-1] else sizes.normal(self.shape[dim] - sum(lengths))
    return split_with_sizes(g, self, [*lengths, last], dim)


def _alike(g: Emitter, tensors: Sequence[Ref]) -> list[Ref]:
    """The tensors converted to one type, without rounding any that are still in float32."""
    converted = [to_copy(g, tensor) for tensor in tensors]
    return converted if len({tensor.dtype for tensor in converted}) == 1 else list(map(g.convert, converted))


@rule("cat")
def cat(g: Emitter, tensors: Sequence[Ref], dim: int) -> Ref:
    # PyTorch skips an empty vector, whatever the rank of the others.
    shape = [0 if d == dim % len(g.result.shape) else extent for d, extent in enumerate(g.result.shape)]
    parts = [part if part.ndim == len(shape) else part.reshape(shape) for part in _alike(g, tensors)]
    return g.op("Concat", *parts, shape=g.result.shape, axis=dim % len(shape))


@rule("stack")
def stack(g: Emitter, tensors: Sequence[Ref], dim: int) -> Ref:
    shape = [1 if d == dim % len(g.result.shape) else extent for d, extent in enumerate(g.result.shape)]
    return cat(g, [part.reshape(shape) for part in _alike(g, tensors)], dim)


@checks("slice_scatter")
def _slice_fits(result: Tensor, self: Tensor, src: Tensor, **bounds: Any) -> bool:
    return src.shape == torch.ops.aten.slice(self, **bounds).shape


def _interleaved(g: Emitter, self: Ref, src: Ref, axis: int, first: Size, step: int) -> Ref:
    """The elements of `src`, with those of `self` that a slice from `first` steps over between them."""
    count, before, after = src.shape[axis], self.shape[:axis], self.shape[axis + 1 :]
    whole = count if sizes.at_most(first + count * step, self.shape[axis]) else sizes.maximum(count - 1, 0)
    length = sizes.normal(whole * step)
    gaps = self.narrow(axis, first, length).reshape([*before, whole, step, *after]).narrow(axis + 1, 1, step - 1)
    groups = g.concatenate([src.narrow(axis, 0, whole).reshape([*before, whole, 1, *after]), gaps], axis + 1)
    last = src.narrow(axis, whole, sizes.normal(count - whole))
    return g.concatenate([groups.reshape([*before, length, *after]), *[last] * (whole != count)], axis)


@rule("slice_scatter")
def slice_scatter(g: Emitter, self: Ref, src: Ref, dim: int, start: Size | None, end: Size | None, step: Size) -> Ref:
    require(isinstance(step, int))
    first = _position(start, self.shape[dim])
    self, src = _alike(g, [self, src])
    if step != 1:
        src = _interleaved(g, self, src, dim % self.ndim, first, step)
    stop = sizes.normal(first + src.shape[dim])
    return cat(g, [self.narrow(dim, 0, first), src, self.narrow(dim, stop, sizes.normal(self.shape[dim] - stop))], dim)


@checks("select_scatter")
def _selection_fits(result: Tensor, self: Tensor, src: Tensor, dim: int, index: int) -> bool:
    return src.shape == torch.ops.aten.select(self, dim, index).shape


@rule("select_scatter")
def select_scatter(g: Emitter, self: Ref, src: Ref, dim: int, index: Size) -> Ref:
    shape = [1 if d == dim % self.ndim else extent for d, extent in enumerate(self.shape)]
    return slice_scatter(g, self, _alike(g, [self, src])[1].reshape(shape), dim, index, None, 1)


@rule("diagonal")
def diagonal(g: Emitter, self: Ref, offset: int, dim1: int, dim2: int) -> Ref:
    axes = [dim1 % self.ndim, dim2 % self.ndim]
    matrices = self.permute([*(axis for axis in range(self.ndim) if axis not in axes), *axes])
    return g.op("Diagonal", matrices, shape=g.result.shape, offset=offset)


@rule("as_strided")
def as_strided(g: Emitter, self: Ref, size: Sequence[Size], stride: Sequence[Size], storage_offset: None) -> Ref:
    """Tracing admits it only on a contiguous tensor, and within that."""
    elements = self.reshape([sizes.product(self.shape)])
    return g.op("Strided", elements, g.integers(stride), shape=size) if size else elements.narrow(0, 0, 1).reshape(())


@checks("diagonal_scatter")
def _diagonal_fits(result: Tensor, self: Tensor, src: Tensor, **place: int) -> bool:
    return src.shape == self.diagonal(**place).shape


@rule("diagonal_scatter")
def diagonal_scatter(g: Emitter, self: Ref, src: Ref, offset: int, dim1: int, dim2: int) -> Ref:
    axes = [dim1 % self.ndim, dim2 % self.ndim]
    order = [*(axis for axis in range(self.ndim) if axis not in axes), *axes]
    self, src = _alike(g, [self, src])
    *batch, rows, columns = (self.shape[axis] for axis in order)
    above = sizes.minimum(max(-offset, 0), rows)
    by_row = padded(g, src, [above, sizes.normal(rows - above - src.shape[-1])], 0, "constant", [*batch, rows])
    is_on_it = (g.positions(rows).reshape([rows, 1]) + offset).equals(g.positions(columns))
    result = g.where(is_on_it, by_row.reshape([*batch, rows, 1]), self.permute(order))
    return result.permute([order.index(axis) for axis in range(self.ndim)])


@rule("flip")
def flip(g: Emitter, self: Ref, dims: Sequence[int]) -> Ref:
    for dim in dims if self.ndim else ():
        self = self.narrow(dim, sizes.normal(self.shape[dim] - 1), self.shape[dim], -1)
    return self


@rule("roll")
def roll(g: Emitter, self: Ref, shifts: Sequence[Size], dims: Sequence[int]) -> Ref:
    result = self if dims else self.reshape([sizes.product(self.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = result.shape[dim]
        if (kept := sizes.modulo(-shift, sizes.maximum(extent, 1))) != 0 and extent != 0:
            parts = [result.narrow(dim, kept, sizes.normal(extent - kept)), result.narrow(dim, 0, kept)]
            result = g.concatenate(parts, dim)
    return result.reshape(self.shape)


@rule("repeat")
def repeat(g: Emitter, self: Ref, repeats: Sequence[Size]) -> Ref:
    padded = self.reshape([1] * (len(repeats) - self.ndim) + list(self.shape))
    return g.op("Tile", padded, g.integers(repeats), shape=g.result.shape)


def _triangle(name: str, upper: int) -> None:
    def translate(g: Emitter, self: Ref, diagonal: Size) -> Ref:
        require(not isinstance(diagonal, int) or abs(diagonal) < 2**31)
        return g.op("Trilu", self, g.convert(diagonal, "int64"), shape=self.shape, upper=upper)

    rule(name)(translate)


_triangle("triu", 1)
_triangle("tril", 0)


def padded(g: Emitter, self: Ref, amounts: Sequence[Size], fill: Any, mode: str, shape: Sequence[Size] = ()) -> Ref:
    """Pads by PyTorch's `amounts`, last dimension first. `shape` is that of the result, by default the call's."""
    axes = g.integers([self.ndim - 1 - position for position in range(len(amounts) // 2)])
    value = None if fill is None else g.convert(rounded(fill, self.nominal), self.dtype)
    pads = g.integers([*amounts[::2], *amounts[1::2]])
    return g.op("Pad", self, pads, value, axes, shape=shape or g.result.shape, mode=mode)


@checks("constant_pad_nd")
def _crop_fits(result: Tensor, self: Tensor, pad: Sequence[int], **_: Any) -> bool:
    crops = [-min(amount, 0) if isinstance(amount, int) else 0 for amount in pad]
    return all(sum(crops[2 * at : 2 * at + 2]) <= extent for at, extent in enumerate(reversed(self.shape)))


rule("constant_pad_nd")(lambda g, self, pad, value: padded(g, self, pad, value, "constant") if pad else self)
for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    rule(" ".join(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(
        lambda g, self, padding, mode=_mode: padded(g, self, padding, None, mode)
    )
