"""Convolutions and pooling."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.onnx_files.operators.movement import sliced
from sdfg_opt.onnx_files.operators.reductions import extreme
from sdfg_opt.onnx_files.operators.registry import Ints, along, operator
from sdfg_opt.onnx_files.values import require

_MOST_TAPS = 512


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: Any = 0) -> Tensor:
    amounts = [amount for pair in zip(reversed(before), reversed(after), strict=True) for amount in pair]
    return torch.constant_pad_nd(x, amounts, fill) if any(amount != 0 for amount in amounts) else x


def _halves(totals: Ints, auto_pad: str) -> tuple[Ints, Ints]:
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


@dataclasses.dataclass
class _Window:
    """Each list has an entry for each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints
    counts: Ints
    overhang: Ints
    """How far the last window reaches beyond the padding, with `ceil_mode`."""

    @classmethod
    def over(
        cls,
        extents: Sequence[int],
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        strides: Ints | None = None,
    ) -> "_Window":
        rank = len(extents)
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            rests = [0 if step == 1 else (extent - 1) % step for extent, step in zip(extents, strides, strict=True)]
            before, after = _halves(
                [max(span - 1 - rest, 0) for span, rest in zip(spans, rests, strict=True)], auto_pad
            )
        elif auto_pad in ("NOTSET", "VALID", ""):
            pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
            before, after = pads[:rank], pads[rank:]
        else:
            raise ValueError(f"there is no auto_pad {auto_pad!r}")
        counts, overhang = [], []
        for extent, span, step, first, last in zip(extents, spans, strides, before, after, strict=True):
            room = extent + first + last - span
            count = room // step + 1
            # A window that would start in the padding at the end is left out.
            hangs = bool(ceil_mode and room % step != 0 and count * step < extent + first)
            counts.append(count + hangs)
            overhang.append(count * step - room if hangs else 0)
        return cls(list(kernel_shape), strides, dilations, before, after, counts, overhang)

    @property
    def ends(self) -> Ints:
        return [last + more for last, more in zip(self.after, self.overhang, strict=True)]

    @property
    def is_plain(self) -> bool:
        """Whether PyTorch's pooling takes this padding."""
        halves = all(0 <= first <= size // 2 for first, size in zip(self.before, self.kernel, strict=True))
        return halves and self.before == self.after and len(self.kernel) <= 3

    def taps(self, padded: Tensor) -> Iterator[Tensor]:
        """For each place in the window, what all windows have there."""
        require(math.prod(self.kernel) <= _MOST_TAPS, f"its window has more than {_MOST_TAPS} elements")
        for place in itertools.product(*map(range, self.kernel)):
            tap = padded
            for axis, offset in enumerate(place):
                start, step = offset * self.dilations[axis], self.strides[axis]
                tap = sliced(tap, axis - len(place), start, start + (self.counts[axis] - 1) * step + 1, step)
            yield tap

    def sums(self, padded: Tensor) -> Tensor:
        if len(self.kernel) <= 3 and set(self.dilations) == {1}:
            return _torch("avg_pool", padded)(padded, self.kernel, self.strides) * math.prod(self.kernel)
        return functools.reduce(torch.add, self.taps(padded))


def _torch(name: str, x: Tensor) -> Any:
    require(3 <= x.ndim <= 5, f"it has {x.ndim - 2} spatial dimensions")
    return getattr(F, f"{name}{x.ndim - 2}d")


@operator("Conv", folds=False)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = _Window.over(x.shape[2:], weight.shape[2:], auto_pad, 0, dilations, pads, strides)
    even = window.before == window.after
    x = x if even else _padded(x, window.before, window.after)
    return _torch("conv", x)(x, weight, bias, window.strides, window.before if even else 0, window.dilations, group)


@operator("ConvTranspose", folds=False)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank, transpose = x.ndim - 2, _torch("conv_transpose", x)
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    before, after = pads[:rank], pads[rank:]
    if output_shape or auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        totals = []
        for axis, (extent, size) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
            full = strides[axis] * (extent - 1) + extra[axis] + (size - 1) * dilations[axis] + 1
            total = full - (output_shape[axis - rank] if output_shape else extent * strides[axis])
            # A result that is asked to be larger grows at its end.
            extra = [*extra[:axis], extra[axis] + max(-total, 0), *extra[axis + 1 :]]
            totals.append(max(total, 0))
        before, after = _halves(totals, auto_pad)
    if before == after and all(more < step for more, step in zip(extra, strides, strict=True)):
        return transpose(x, weight, bias, strides, before, extra, group, dilations)
    whole = transpose(x, weight, None, strides, 0, 0, group, dilations)
    y = _padded(whole, [-first for first in before], [more - last for more, last in zip(extra, after, strict=True)])
    return y if bias is None else y + bias.reshape(along(1, y.ndim))


def _places(x: Tensor, column_major: bool = False) -> Tensor:
    """Each element's position in the flattened tensor."""
    places = torch.arange(x.numel())
    if not column_major:
        return places.reshape(x.shape)
    return places.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))


@operator("MaxPool", folds=False)
def max_pool(x: Tensor, *, used: tuple[bool, ...], storage_order: int = 0, **geometry: Any) -> Any:
    window, lowest = _Window.over(x.shape[2:], **geometry), extreme(x.dtype, False)
    if x.is_floating_point() and x.ndim <= 5 and not any(used[1:]):
        pool = functools.partial(_torch("max_pool", x), kernel_size=window.kernel, stride=window.strides)
        if window.is_plain:
            return pool(x, padding=window.before, dilation=window.dilations, ceil_mode=any(window.overhang))
        return pool(_padded(x, window.before, window.ends, lowest), dilation=window.dilations)
    values = window.taps(_padded(x, window.before, window.ends, lowest))
    places = window.taps(_padded(_places(x, bool(storage_order)), window.before, window.ends, -1))
    best, found = next(values), next(places)
    for value, place in zip(values, places, strict=True):
        better = (value > best) | (found < 0) | (value != value)
        best, found = torch.where(better, value, best), torch.where(better, place, found)
    return best, found


@operator("MaxUnpool", by_value="shape", folds=False)
def max_unpool(
    x: Tensor,
    places: Tensor,
    shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    geometry = zip(x.shape[2:], kernel_shape, strides, pads[:rank], pads[rank:], strict=True)
    shape = shape or [*x.shape[:2], *((n - 1) * step + size - first - last for n, size, step, first, last in geometry)]
    return x.new_zeros(math.prod(shape)).scatter(0, places.flatten(), x.flatten()).reshape(shape)


@operator("AveragePool", folds=False)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    window = _Window.over(x.shape[2:], **geometry)
    disputed = count_include_pad and any(window.overhang) and set(window.dilations) != {1}
    require(not disputed, "ONNX and ONNX Runtime disagree on how to count a dilated window that ceil_mode adds")
    fits = all(extent >= size for extent, size in zip(x.shape[2:], window.kernel, strict=True))
    if window.is_plain and fits and set(window.dilations) == {1}:
        options = window.before, any(window.overhang), bool(count_include_pad)
        return _torch("avg_pool", x)(x, window.kernel, window.strides, *options)
    counted = _padded(x.new_ones((1, 1, *x.shape[2:])), window.before, window.after, count_include_pad)
    counts = window.sums(_padded(counted, [0] * len(window.kernel), window.overhang))
    return window.sums(_padded(x, window.before, window.ends)) / counts


def _root(total: Tensor, p: int) -> Tensor:
    """Its gradient at zero is zero, as for a norm."""
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


@operator("LpPool", folds=False)
def lp_pool(x: Tensor, *, p: int = 2, **geometry: Any) -> Tensor:
    window = _Window.over(x.shape[2:], **geometry)
    return _root(window.sums(_padded(x.abs() ** p, window.before, window.ends)), p)


def _global(name: str, reduce: Any) -> None:
    # To PyTorch, no axes means all axes.
    operator(name, folds=False)(
        lambda x, **attributes: (
            reduce(x.unsqueeze(-1), list(range(2, x.ndim + 1)), **attributes).squeeze(-1)
            if x.ndim == 2
            else reduce(x, list(range(2, x.ndim)), **attributes)
        )
    )


_global("GlobalAveragePool", lambda x, axes: x.mean(axes, keepdim=True))
_global("GlobalMaxPool", lambda x, axes: x.amax(axes, keepdim=True))
_global("GlobalLpPool", lambda x, axes, p=2: torch.linalg.vector_norm(x, p, axes, keepdim=True))


@operator("Col2Im", by_value="image_shape block_shape", folds=False)
def columns_to_image(x: Tensor, image_shape: Ints, block_shape: Ints, **geometry: Any) -> Tensor:
    window = _Window.over(image_shape, block_shape, **geometry)
    padded = [sum(parts) for parts in zip(window.before, image_shape, window.after, strict=True)]
    places = torch.stack(list(window.taps(torch.arange(math.prod(padded)).reshape(padded)))).flatten()
    columns = x.reshape(x.shape[0], x.shape[1] // math.prod(block_shape), places.shape[0])
    image = x.new_zeros((*columns.shape[:2], math.prod(padded))).scatter_add(2, places.expand(columns.shape), columns)
    return _padded(image.unflatten(2, padded), [-first for first in window.before], [-last for last in window.after])
