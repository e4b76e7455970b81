"""Resizing, and sampling on a grid. Both are sums of a few gathers along each axis."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfg_opt.onnx_files.limits import check_table
from sdfg_opt.onnx_files.operators.registry import Ints, along, axis_of, operator
from sdfg_opt.onnx_files.values import require, to_tensor

_MOST_TAPS = 16
"""With more, as for antialiasing, a product with a matrix takes the place of the gathers."""
_NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: Any, a: float, where: Any) -> Any:
    """Keys's convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return where(distance <= 1, near, where(distance < 2, far, 0.0))


def _sources(extent: int, size: int, scale: float, mode: str, region: tuple[float, float]) -> np.ndarray:
    """Where each element of the result lies in the input."""
    steps = np.arange(size, dtype=np.float64)
    centres = (steps + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return centres + (extent - size / scale) / 2
        case "pytorch_half_pixel":
            return centres if size > 1 else steps
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "asymmetric":
            return steps / scale
        case "align_corners":
            return steps * (extent - 1) / max(size - 1, 1)
        case "tf_crop_and_resize":
            start, end = region
            offsets = (
                steps * (end - start) * (extent - 1) / (size - 1) if size > 1 else (end - start) * (extent - 1) / 2
            )
            return np.zeros(size) + offsets + start * (extent - 1)
    raise ValueError(f"there is no coordinate_transformation_mode {mode!r}")


def _interpolated(x: Tensor, axis: int, at: np.ndarray, mode: str, squeeze: float, a: float, exclude: int) -> Tensor:
    """`squeeze` below 1 widens the filter."""
    extent, reach = int(x.shape[axis]), math.ceil({"linear": 1, "cubic": 2}[mode] / squeeze)
    check_table(2 * reach * len(at))
    places = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distances = np.abs(places - at) * squeeze
    weights = np.maximum(1 - distances, 0) if mode == "linear" else _cubic(distances, a, np.where)
    if exclude:
        weights = np.where((places >= 0) & (places < extent), weights, 0)
    totals = weights.sum(0)
    weights, places = weights / np.where(totals == 0, 1, totals), places.clip(0, extent - 1)
    if len(places) > _MOST_TAPS:
        check_table(extent * len(at))
        matrix = np.zeros((extent, len(at)))
        np.add.at(matrix, (places, np.arange(len(at))), weights)
        return (x.movedim(axis, -1) @ torch.tensor(matrix, dtype=x.dtype)).movedim(-1, axis)
    terms = [
        x.index_select(axis, to_tensor(place)) * torch.tensor(weight, dtype=x.dtype).reshape(along(axis, x.ndim))
        for place, weight in zip(places, weights, strict=True)
    ]
    return sum(terms[1:], terms[0])


@operator("Resize", by_value="roi scales sizes", folds=False)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transformation = coordinate_transformation_mode
    if opset < 11:
        scales, roi, transformation = roi, None, "asymmetric"
    require(mode == "nearest" or x.is_floating_point(), "it interpolates between integers")
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    crops = transformation == "tf_crop_and_resize"
    regions = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True)) if roi and crops else [(0.0, 1.0)] * len(axes)
    if sizes and keep_aspect_ratio_policy != "stretch":
        ratios = [int(size) / int(x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
        scales = [{"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](ratios)] * len(axes)
        sizes = [int(scales[0] * int(x.shape[axis]) + 0.5) for axis in axes]
    elif sizes:
        scales = None
    elif not scales:
        raise ValueError("it has neither scales nor sizes")
    y = x.float() if mode != "nearest" and x.dtype.itemsize == 2 else x
    outside = torch.zeros((), dtype=torch.bool)
    for at, (axis, region) in enumerate(zip(axes, regions, strict=True)):
        same = scales[at] == 1 if scales else sizes and sizes[at] == x.shape[axis]
        if same and region == (0, 1):
            continue
        extent = int(x.shape[axis])
        # The product is rounded to float32, in which 0.7 * 10 is 7.
        size = int(sizes[at]) if sizes else int(np.float32(extent) * np.float32(scales[at]))  # type: ignore[index]
        scale = scales[at] if scales else size / extent
        check_table(size)
        sources = _sources(extent, size, scale or 1, transformation, region)
        if mode == "nearest":
            rounding = nearest_mode if opset >= 11 else "floor" if scale >= 1 else "ceil"
            # A source that is a tie or a whole number but for rounding counts as one: 1/3 is no float32.
            halves, error = np.round(sources * 2) / 2, (np.abs(sources) + 1) * (2**-24 if scales else 2**-48)
            snapped = np.where(np.abs(sources - halves) <= error, halves, sources)
            y = y.index_select(axis, to_tensor(_NEAREST[rounding](snapped).clip(0, extent - 1).astype(np.int64)))
        else:
            squeeze = min(scale or 1, 1) if antialias else 1
            y = _interpolated(y, axis, sources, mode, squeeze, cubic_coeff_a, exclude_outside)
        if crops:
            outside = outside | to_tensor((sources < 0) | (sources > extent - 1)).reshape(along(axis, x.ndim))
    return (torch.where(outside, extrapolation_value, y) if crops else y).to(x.dtype)


@operator("Upsample", by_value="scales", folds=False)
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    return resize(x, scales, opset=10, mode=mode)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - ((at - low).remainder(2 * span) - span).abs() if span else torch.zeros_like(at)


def _neighbours(at: Tensor, extent: int, mode: str, padding: str, corners: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Along one axis: the index of each neighbour of a coordinate, its weight, and whether it counts."""
    at = (at + 1) / 2 * (extent - 1) if corners else ((at + 1) * extent - 1) / 2
    bounds = (0, extent - 1) if corners else (-0.5, extent - 0.5)

    def folded(place: Tensor) -> Tensor:
        return (_reflected(place, *bounds) if padding == "reflection" else place).clamp(0, extent - 1)

    if padding != "zeros" and mode != "cubic":
        at = folded(at)
    if mode == "nearest":
        pairs = [(at.round().detach(), torch.ones_like(at))]
    else:
        base = at.floor().detach()
        part = at - base
        if mode == "linear":
            pairs = [(base, 1 - part), (base + 1, part)]
        else:
            distances = {-1: 1 + part, 0: part, 1: 1 - part, 2: 2 - part}
            pairs = [(base + step, _cubic(distance, -0.75, torch.where)) for step, distance in distances.items()]
    always = torch.ones((), dtype=torch.bool)
    return [
        (folded(place).nan_to_num().long(), weight, (place >= 0) & (place < extent) if padding == "zeros" else always)
        for place, weight in pairs
    ]


@operator("GridSample", folds=False)
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode, extents = mode.removeprefix("bi"), list(map(int, x.shape[2:]))
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"there is no mode {mode!r} with the padding {padding_mode!r}")
    require(x.is_floating_point() and len(extents) <= 3, "it samples integers, or in more than three dimensions")
    if grid.shape[-1] != len(extents):
        raise ValueError(f"its grid has {grid.shape[-1]} coordinates for {len(extents)} dimensions")
    # The grid lists the coordinates from the last axis to the first.
    points = grid.to(torch.promote_types(grid.dtype, torch.float32)).flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    axes = [_neighbours(at, n, mode, padding_mode, align_corners) for at, n in zip(points, extents, strict=True)]
    flat, terms = x.flatten(2), []
    for corner in itertools.product(*axes):
        index, weight, counts = corner[0]
        for (place, factor, inside), extent in zip(corner[1:], extents[1:], strict=True):
            index, weight, counts = index * extent + place, weight * factor, counts & inside
        terms.append(torch.where(counts, flat.gather(2, index.expand(-1, x.shape[1], -1)) * weight, 0))
    return sum(terms[1:], terms[0]).unflatten(2, grid.shape[1:-1]).to(x.dtype)
