"""Interpolation along one axis, with the very roundings of PyTorch's index arithmetic."""

from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import whole_index
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.tensors import Builder, Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import operator

_SHARPNESS = -0.75
"""The free parameter of cubic convolution."""

Tap = tuple[Tensor, Tensor | None]
"""For each position of the result, a position in the source and its weight."""


def _step(builder: Builder, old: Size, new: Size, dtype: str, align_corners: int, scale: float) -> Tensor:
    """The distance in the source between two neighbours in the result."""
    if scale and not align_corners:
        return builder.known([1 / scale], dtype)
    top, bottom = (builder.known([extent - align_corners], dtype) for extent in (old, new))
    return where(bottom > 0, top / bottom, 0)


def _cubic_weights(t: Tensor) -> list[Tensor]:
    def near(x: Tensor) -> Tensor:
        return ((_SHARPNESS + 2) * x - (_SHARPNESS + 3)) * x * x + 1

    def far(x: Tensor) -> Tensor:
        return ((_SHARPNESS * x - 5 * _SHARPNESS) * x + 8 * _SHARPNESS) * x - 4 * _SHARPNESS

    return [far(t + 1), near(t), near(1 - t), far(1 - t + 1)]


def _taps(builder: Builder, old: Size, new: Size, dtype: str, mode: str, align_corners: int, scale: float) -> list[Tap]:
    dtype = "float32" if mode.startswith("nearest") else dtype
    step = _step(builder, old, new, dtype, align_corners, scale)
    at, last = builder.positions((new,), 0).astype(dtype), builder.known([old - 1], "int64")
    if mode.startswith("nearest"):
        return [(((at if mode == "nearest" else at + 0.5) * step).astype("int64").clip(None, last), None)]
    # PyTorch's kernels round once here, with a fused multiply-add.
    source = step * at if align_corners else (step.astype("float64") * (at + 0.5) - 0.5).astype(dtype)
    source = source.clip(0, None) if mode == "linear" else source
    below = apply(p.floor, source.astype("float32")).astype("int64").clip(None, last)
    share = (source - below.astype(dtype)).clip(0, 1)
    weights = dict(enumerate([1 - share, share]) if mode == "linear" else enumerate(_cubic_weights(share), -1))
    return [((below + offset).clip(0, last), weight) for offset, weight in weights.items()]


@operator
def Interpolate(X: Tensor, Y: Output, *, axis: int, mode: str, align_corners: int, scale: float) -> None:
    """Resizes `axis` by the `mode` nearest, nearest-exact, linear or cubic.

    A `scale` of zero stands for the ratio of the two sizes.
    """
    index = list(whole_index(Y.shape))

    def spread(table: Tensor) -> Tensor:
        return table.stored().at(Y.shape, [whole_index(Y.shape)[axis]])

    terms = []
    for source, weight in _taps(X.builder, X.shape[axis], Y.shape[axis], X.value.dtype, mode, align_corners, scale):
        index[axis] = spread(source).value
        terms.append(X.at(Y.shape, index) if weight is None else X.at(Y.shape, index) * spread(weight))
    Y[:] = sum(terms[1:], terms[0])
