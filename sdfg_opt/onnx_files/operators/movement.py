"""Shapes, constants, and operators that only rearrange elements."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import Ints, axis_of, defined_by_onnx, operator, single
from sdfg_opt.onnx_files.values import Known, Value, require, type_named

operator("Identity", raw=True)(lambda x: (x,))
operator("Concat")(lambda *inputs, axis: torch.cat(inputs, axis))
operator("Transpose")(lambda x, *, perm=None: x.permute(list(range(x.ndim))[::-1] if perm is None else perm))
defined_by_onnx("CastLike Pack")
defined_by_onnx("AffineGrid CenterCropPad Unpack", by_value=(1,))
defined_by_onnx("BlackmanWindow HammingWindow HannWindow", by_value=(0,))


@operator("Shape", raw=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of_numbers(list(x.shape[start:end]), torch.int64, from_sizes=isinstance(x, Tensor))


@operator("Size", raw=True)
def size_of(x: Value) -> Known:
    return Known.of_numbers(math.prod(x.shape), torch.int64, from_sizes=isinstance(x, Tensor))


@operator("Constant", raw=True)
def constant(**attributes: Any) -> Known:
    ((name, value),) = attributes.items()
    if isinstance(value, Known):
        return value
    return Known.of(np.array(value, np.int64 if "int" in name else np.float32 if "float" in name else object))


@operator("ConstantOfShape", by_value="shape")
def constant_of_shape(shape: Ints, *, value: Known | None = None) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch.float32)
    require(value.dtype, f"there are no kernels for {value.array.dtype}")
    return torch.full(shape, Known(value.array.reshape(()), value.dtype).tolist(), dtype=value.dtype)


@operator("Range", by_value="start limit delta")
def arange(start: Any, limit: Any, delta: Any, *, types: list[torch.dtype], stash_type: int = 1) -> Tensor:
    start, limit, delta = map(single, (start, limit, delta))
    count = math.ceil((limit - start) / delta) if types[0].is_floating_point else -((start - limit) // delta)
    steps = torch.arange(count if count > 0 else 0, dtype=torch.float64 if types[0].is_floating_point else types[0])
    return (steps * delta + start).to(types[0])


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    return (rows.unsqueeze(1) + k == columns).to(x.dtype if dtype is None else type_named(dtype))


@operator("Reshape", by_value="shape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[at] if not allowzero and extent == 0 else extent for at, extent in enumerate(shape)])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", by_value="axes")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if axes is None or axes == []:
        return x.squeeze()
    axes = axes if isinstance(axes, list) else [axes]
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"it removes the axes {axes} from the shape {list(x.shape)}")
    return x.squeeze(axes)


@operator("Unsqueeze", by_value="axes")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted([axis_of(axis, x.ndim + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


@operator("Expand", by_value="shape")
def expand(x: Tensor, shape: Ints) -> Tensor:
    """The shape broadcasts too."""
    if any(extent < 0 for extent in shape):
        raise ValueError(f"the shape {shape} is negative")
    padded = [1] * (x.ndim - len(shape)) + shape
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    return x.expand([mine if wanted == 1 else wanted for mine, wanted in zip(own, padded, strict=True)])


@operator("Tile", by_value="repeats")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@operator("Split", by_value="split")
def split_(
    x: Tensor, split: Ints | None = None, *, used: tuple[bool, ...], axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    if not split:
        extent, count = x.shape[axis], num_outputs or len(used)
        each = (extent + count - 1) // count
        split = [*[each] * (count - 1), extent - each * (count - 1)]
    return tuple(x.split_with_sizes(split, axis))


def sliced(x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    """Python's indexing leaves out a slice that takes everything, so it would trace otherwise for some sizes."""
    return torch.ops.aten.slice.Tensor(x, axis, start, end, step)


@operator("Slice", by_value="starts ends axes steps")
def slice_(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:
            # Position p from the front is position -1 - p from the back, and the start is clamped to an element.
            start = -1 - start if start >= -x.shape[axis] else -1
            x, end, step = x.flip(axis), -1 - end, -step
        x = sliced(x, axis, start, end, min(step, 2**31))
    return x


def _source(positions: Tensor, extent: int, mode: str) -> Tensor:
    if mode == "edge" or extent == 1:
        return positions.clamp(0, extent - 1)
    if mode == "wrap":
        return positions.remainder(extent)
    return extent - 1 - (positions.remainder(2 * extent - 2) - (extent - 1)).abs()


@operator("Pad", by_value="pads axes", scalars="value", fixed="value")
def pad(x: Tensor, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant") -> Tensor:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ValueError(f"there is no mode {mode!r}")
    listed = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    amounts = dict(zip(listed, zip(pads[: len(listed)], pads[len(listed) :], strict=True), strict=True))
    if mode == "constant":
        flat = [amount for axis in reversed(range(x.ndim)) for amount in amounts.get(axis, (0, 0))]
        # Cropping comes last, since it may reach into what is added at the other end.
        added, cropped = [max(amount, 0) for amount in flat], [min(amount, 0) for amount in flat]
        padded = torch.constant_pad_nd(x, added, 0 if isinstance(value, Tensor) else value or 0)
        if isinstance(value, Tensor) and value.numel():
            padded = torch.where(F.pad(torch.ones_like(x, dtype=torch.bool), added), padded, value.reshape(()))
        return F.pad(padded, cropped) if any(cropped) else padded
    for axis, (before, after) in amounts.items():
        if before < 0 or after < 0:
            x = sliced(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        if before > 0 or after > 0:
            positions = torch.arange(-max(before, 0), x.shape[axis] + max(after, 0))
            x = x.index_select(axis, _source(positions, x.shape[axis], mode))
    return x


@operator("Trilu", scalars="k")
def trilu(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    if not isinstance(k, Tensor):
        return x.triu(k or 0) if upper else x.tril(k or 0)
    diagonals = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2]).unsqueeze(1)
    return torch.where(diagonals >= k if upper else diagonals <= k, x, x.new_zeros(()))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if {"DCR": True, "CRD": False}[mode]:
        blocks = x.unflatten(1, (blocksize, blocksize, channels)).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.unflatten(1, (channels, blocksize, blocksize)).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.permute({"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]).flatten(1, 3)
