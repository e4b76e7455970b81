"""Resizing, shuffling and sliding windows."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.export.translate.movement import padded
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.operand_checks import checks

_CHECKED_POSITIONS = 2**20
"""How far the two ways to find the nearest element are compared along an axis of symbolic size."""
_TOO_FEW_LANES = 4
"""A broadcast would be vectorized along so few repeats. Interleaved copies are vectorized along the row instead."""


@functools.cache
def _repeats_each(mode: str, step: float, times: int, count: int) -> bool:
    """Whether PyTorch's search for the nearest element, in float32, finds each one `times` in a row."""
    at = np.arange(count)
    centres = at.astype(np.float32) + np.float32(0 if mode == "nearest" else 0.5)
    return bool((np.floor(centres * np.float32(step)) == at // times).all())


def _repeated(g: Emitter, x: Ref, axis: int, times: int) -> Ref:
    """Repeats each element along a new dimension after `axis`.

    That needs no computed index, and its gradient is a sum.
    """
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    once = x.reshape([*before, 1, *after])
    if g.result.strides[axis] == 1 and times <= _TOO_FEW_LANES:
        return g.concatenate([once] * times, axis + 1)
    return once.expand([*before, times, *after])


def _nearest(g: Emitter, x: Ref, axis: int, new: Size, mode: str, scale: float) -> Ref:
    old, shape = x.shape[axis], _with_extent(x, axis, new)
    times = sizes.floor_div(new, old)
    if isinstance(times, int) and times and sizes.normal(times * old) == new:
        if _repeats_each(mode, 1 / (scale or times), times, new if isinstance(new, int) else _CHECKED_POSITIONS):
            return x if times == 1 else _repeated(g, x, axis, times).reshape(shape)
        # For these two, some of PyTorch's kernels ignore the scale factor and others do not.
        require(mode != "nearest" or times > 2)
    return _interpolated(g, x, shape, axis=axis, mode=mode, align_corners=0, scale=scale)


def _interpolated(g: Emitter, x: Ref, shape: Sequence[Size], **attributes: Any) -> Ref:
    result = g.op("Interpolate", x, shape=shape, **attributes)
    g.types[result.name].strides = dense_like(g.result, shape=shape).strides
    return result


def _with_extent(x: Ref, axis: int, extent: Size) -> list[Size]:
    return [*x.shape[:axis], extent, *x.shape[axis + 1 :]]


@checks("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _has_elements(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in (*self.shape[1:], *result.shape[1:])


def _resize(mode: str, g: Emitter, self: Ref, output_size: Any, align_corners: bool = False, **factors: Any) -> Ref:
    """Resizes one axis at a time. Interpolating along a row costs most, so it is done while there are few rows."""
    scales = [float(max(factor or 0, 0)) for factor in factors.values()]
    require(len(scales) == self.ndim - 2 and (mode.startswith("nearest") or g.dtype in dtypes.FLOATS))
    if mode == "cubic" and self.shape == g.result.shape:
        # PyTorch's backward pass would then ignore the scale factors, and its forward pass not.
        require(align_corners or all(scale in (0, 1) for scale in scales))
    x, axes = self, list(enumerate(scales, 2))
    for axis, scale in axes if mode.startswith("nearest") else axes[::-1]:
        new = g.result.shape[axis]
        if mode.startswith("nearest"):
            x = _nearest(g, x, axis, new, mode, scale)
        elif new != x.shape[axis] or (mode == "cubic" and scale not in (0, 1)):
            shape, corners = _with_extent(x, axis, new), int(align_corners)
            x = _interpolated(g, g.convert(x), shape, axis=axis, mode=mode, align_corners=corners, scale=scale)
    return g.op("Identity", x)


for _mode, _names in {
    "nearest": "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "nearest-exact": "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "linear": "upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
    "cubic": "upsample_bicubic2d",
}.items():
    rule(_names)(functools.partial(_resize, _mode))


def _rearranged(g: Emitter, self: Ref, split: Sequence[Size], order: Sequence[int], whole: int) -> Ref:
    """Splits all but the first `whole` dimensions, puts the parts in `order`, and joins them as the result."""
    parts = self.reshape([*self.shape[:whole], *split])
    return g.op("Identity", parts.permute([*range(whole), *(whole + at for at in order)]).reshape(g.result.shape))


@rule("pixel_shuffle")
def pixel_shuffle(g: Emitter, self: Ref, upscale_factor: int) -> Ref:
    split = [g.result.shape[-3], upscale_factor, upscale_factor, *self.shape[-2:]]
    return _rearranged(g, self, split, [0, 3, 1, 4, 2], self.ndim - 3)


@rule("pixel_unshuffle")
def pixel_unshuffle(g: Emitter, self: Ref, downscale_factor: int) -> Ref:
    height, width = g.result.shape[-2:]
    split = [self.shape[-3], height, downscale_factor, width, downscale_factor]
    return _rearranged(g, self, split, [0, 2, 4, 1, 3], self.ndim - 3)


@rule("channel_shuffle")
def channel_shuffle(g: Emitter, self: Ref, groups: Size) -> Ref:
    split = [groups, sizes.floor_div(self.shape[1], groups), *self.shape[2:]]
    return _rearranged(g, self, split, [1, 0, *range(2, len(split))], 1)


def _windows(g: Emitter, x: Ref, axis: int, count: Size, length: Size, step: Size, dilation: Size = 1) -> Ref:
    require(isinstance(step, int) and isinstance(dilation, int))
    shape = [*_with_extent(x, axis, count), length]
    return g.op("Windows", x, shape=shape, axis=axis, step=step, dilation=dilation)


@rule("unfold")
def unfold(g: Emitter, self: Ref, dimension: int, size: Size, step: Size) -> Ref:
    if not self.ndim:
        return self.reshape([1]).narrow(0, 0, size)
    axis = dimension % self.ndim
    return _windows(g, self, axis, g.result.shape[axis], size, step)


@rule("unfold_backward")
def overlap_add(g: Emitter, grad_in: Ref, input_sizes: Sequence[Size], dim: int, size: Size, step: Size) -> Ref:
    """What `istft` joins its frames with."""
    require(g.dtype in dtypes.FLOATS and isinstance(step, int) and input_sizes)
    axis = dim % len(input_sizes)
    count = sizes.floor_div(g.result.shape[axis] - size + step, step)
    require(grad_in.shape == (*input_sizes[:axis], count, *input_sizes[axis + 1 :], size))
    return g.op("SumWindows", g.convert(grad_in), shape=g.result.shape, axis=axis, step=step, dilation=1)


class _Patches:
    """The geometry that `F.unfold` and `F.fold` share, for the last two dimensions of an image."""

    def __init__(self, image: Sequence[Size], **options: Sequence[int]) -> None:
        require(all(isinstance(number, int) for pair in options.values() for number in pair))
        names = ("kernel_size", "dilation", "padding", "stride")
        self.kernel, self.dilation, self.padding, self.stride = ((*options[name], *options[name])[:2] for name in names)
        self.padded = [sizes.normal(extent + 2 * border) for extent, border in zip(image, self.padding, strict=True)]
        reaches = (gap * (length - 1) + 1 for gap, length in zip(self.dilation, self.kernel, strict=True))
        steps = zip(self.padded, reaches, self.stride, strict=True)
        self.counts = [sizes.floor_div(extent - reach + step, step) for extent, reach, step in steps]


@rule("im2col")
def im2col(g: Emitter, self: Ref, **options: Sequence[int]) -> Ref:
    at, lead = _Patches(self.shape[-2:], **options), self.ndim - 2
    rows, columns = at.padding
    x = padded(g, self, [columns, columns, rows, rows], 0, "constant", [*self.shape[:lead], *at.padded])
    for d in (0, 1):
        x = _windows(g, x, lead + d, at.counts[d], at.kernel[d], at.stride[d], at.dilation[d])
    return x.permute([*range(lead), -2, -1, lead, lead + 1]).reshape(g.result.shape)


@rule("col2im")
def col2im(g: Emitter, self: Ref, output_size: Sequence[Size], **options: Sequence[int]) -> Ref:
    require(g.dtype in dtypes.FLOATS)
    at, lead = _Patches(output_size, **options), len(g.result.shape) - 2
    x = g.convert(self).reshape([*g.result.shape[:lead], *at.kernel, *at.counts])
    x = x.permute([*range(lead), -2, -1, lead, lead + 1])
    for d in (1, 0):
        shape = _with_extent(x, lead + d, at.padded[d])[:-1]
        x = g.op("SumWindows", x, shape=shape, axis=lead + d, step=at.stride[d], dilation=at.dilation[d])
        x = x.narrow(lead + d, at.padding[d], output_size[d])
    return x
