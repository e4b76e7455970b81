"""Normalization layers and the variance."""

from typing import Any

from sdfg_opt import settings
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir import sizes
from sdfg_opt.ir.operations import param
from sdfg_opt.onnx_impls.language.tensors import Axes, Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import operator

_IRRATIONALS = ((1 + 5**0.5) / 2, 2**0.5, 3**0.5, 7**0.5)


def _around(shift: Tensor, x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """What is left of `x` after the shift, the mean of that, and the variance."""
    shifted = x - shift
    rest = shifted.mean(axes, True)
    variance = (shifted * shifted).mean(axes, True) - rest * rest
    return shifted, rest, apply(p.with_gradient, where(variance < 0, 0, variance), variance)


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations, the mean and the variance.

    A first mean serves only as a shift. What is left after it is small, so nothing cancels, and the error of that
    mean is corrected. The shift needs no gradient, which spares the backward pass a pass over the row.
    """
    shift = apply(p.stop_gradient, x).mean(axes, True).stored()
    shifted, rest, variance = _around(shift, x, axes)
    return shifted - rest, shift + rest, variance


def _standardized(x: Tensor, axes: Axes, epsilon: float) -> Tensor:
    deviations, _, variance = _moments(x, axes)
    return deviations * apply(p.rsqrt, variance + epsilon)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None, shape: tuple[Any, ...] | None = None) -> Tensor:
    if scale is not None:
        x = x * scale.reshape(shape or scale.shape)
    return x if bias is None else x + bias.reshape(shape or bias.shape)


def _per_channel(x: Tensor) -> tuple[Any, ...]:
    return (x.shape[1], *[1] * (x.ndim - 2))


@operator
def Variance(X: Tensor, Y: Output, *, axes: list[int], correction: float) -> None:
    variance = _moments(X, axes)[2]
    count = X.count(axes).astype(variance.dtype)
    corrected = variance * (count / (count - correction).clip(0, None))
    if correction > 1 and len(axes) < X.ndim:
        # Along an axis with fewer elements than that, PyTorch's gradient divides by the negative difference.
        corrected = apply(p.with_gradient, corrected, variance * (count / (count - correction)))
    Y[:] = corrected.reshape(Y.shape)


@operator
def LayerNormalization(
    X: Tensor, scale: Tensor, bias: Tensor | None, Y: Output, *, axis: int = -1, epsilon: float = 1e-5
) -> None:
    Y[:] = _affine(_standardized(X, range(axis % X.ndim, X.ndim), epsilon), scale, bias)


@operator
def RMSNormalization(X: Tensor, scale: Tensor, Y: Output, *, axis: int = -1, epsilon: float = 1e-5) -> None:
    Y[:] = X * apply(p.rsqrt, (X * X).mean(range(axis % X.ndim, X.ndim), True) + epsilon) * scale


@operator
def GroupNormalization(
    X: Tensor, scale: Tensor, bias: Tensor, Y: Output, *, num_groups: int, epsilon: float = 1e-5
) -> None:
    groups = (num_groups, X.shape[1] // num_groups)
    grouped = X.reshape((X.shape[0], *groups, *X.shape[2:]))
    standard = _standardized(grouped, range(2, grouped.ndim), epsilon)
    Y[:] = _affine(standard, scale, bias, (*groups, *[1] * (X.ndim - 2))).reshape(Y.shape)


@operator
def InstanceNormalization(X: Tensor, scale: Tensor, bias: Tensor, Y: Output, *, epsilon: float = 1e-5) -> None:
    Y[:] = _affine(_standardized(X, range(2, X.ndim), epsilon), scale, bias, _per_channel(X))


@operator
def BatchNormalization(
    X: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, Y: Output, *, epsilon: float = 1e-5
) -> None:
    shape = _per_channel(X)
    Y[:] = _affine((X - mean.reshape(shape)) * apply(p.rsqrt, variance.reshape(shape) + epsilon), scale, bias, shape)


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return apply(p.maximum, apply(p.minimum, a, b), apply(p.minimum, apply(p.maximum, a, b), c))


def _shift_of_channels(x: Tensor, axes: list[int]) -> Tensor:
    """A value near each channel's mean. If it is k standard deviations off, the variance has k * k times the error."""
    extents, fixed = [x.shape[d] for d in axes], apply(p.stop_gradient, x)
    if settings.current().device == "cuda" and all(isinstance(n, int) for n in extents) and sizes.product(extents):
        # The median of medians of nine elements needs no pass of its own. To be k deviations off, four of them must
        # be among the 1 / (k * k) of the channel that can lie so far out. Their places follow no period of the data.
        def element(number: int) -> Tensor:
            at = [int(n * (number * _IRRATIONALS[d % len(_IRRATIONALS)] % 1)) for d, n in enumerate(extents)]
            return fixed.at((1, x.shape[1], *[1] * (x.ndim - 2)), [at[0], param(1), *at[1:]])

        return _median(*(_median(*map(element, range(first, first + 3))) for first in (1, 4, 7)))
    # With the channels innermost each pass goes to memory, so the first takes an eighth of the batch. The mean of that
    # lies within three standard deviations of the whole batch's.
    sample = fixed[: sizes.ceil_div(x.shape[0], 8)] if x.builder.type_of(x).strides[1] == 1 else fixed
    return (sample * (1 / sample.count(axes))).sum(axes, True)


@operator
def BatchStandardization(
    X: Tensor, scale: Tensor, bias: Tensor, Y: Output, mean: Output, unbiased: Output, *, epsilon: float
) -> None:
    """Batch normalization in training. It also gives the statistics that PyTorch's running averages take in."""
    axes, shape = [0, *range(2, X.ndim)], _per_channel(X)
    shift = _shift_of_channels(X, axes).stored()
    shifted, rest, variance = _around(shift, X, axes)
    count = X.count(axes).astype(variance.dtype)
    # With one factor and one offset for each channel, the backward pass needs only two sums.
    factor = (apply(p.rsqrt, variance + epsilon) * scale.reshape(shape)).stored()
    Y[:] = shifted * factor + (bias.reshape(shape) - rest * factor).stored()
    mean[:] = apply(p.stop_gradient, shift + rest).reshape(X.shape[1:2])
    unbiased[:] = apply(p.stop_gradient, variance * (count / (count - 1))).reshape(X.shape[1:2])
