"""`F.interpolate` for symbolic sizes, which PyTorch's own way to the size of the result does not take."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_OPERATORS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    "linear": "upsample_linear",
    "bilinear": "upsample_bilinear",
    "trilinear": "upsample_trilinear",
    "bicubic": "upsample_bicubic",
}


def _scaled(extent: Any, factor: float) -> Any:
    """A size times a scale factor.

    A factor that is neither a whole number nor a half, a quarter and so on fixes the size.
    """
    top, bottom = float(factor).as_integer_ratio()
    return extent * top // bottom if 1 in (top, bottom) else int(int(extent) * factor)


def interpolate(
    input: Tensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> Tensor:
    """`F.interpolate`, keeping sizes symbolic.

    PyTorch's own function checks the arguments, in the trace with fixed sizes that always comes first.
    """
    rank, given = input.ndim - 2, scale_factor if size is None else size
    each = list(given) if isinstance(given, Sequence) else [given] * rank
    symbolic = any(isinstance(extent, torch.SymInt) for extent in (*input.shape, *each))
    if not symbolic or antialias or mode not in _OPERATORS:
        return F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    extents = each if size is not None else list(map(_scaled, input.shape[2:], each))
    factors = [None] * rank if size is not None or recompute_scale_factor else list(map(float, each))
    corners = [] if mode.startswith("nearest") else [bool(align_corners)]
    return getattr(torch.ops.aten, f"{_OPERATORS[mode]}{rank}d").default(input, extents, *corners, *factors)
