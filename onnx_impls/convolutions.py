"""Convolutions.

A convolution is linear in its input and in its weights. So it and its two gradients are three operators whose
gradients are each other, to any order. Each runs by a method: `tiled` contractions, the `library`, the library's matrix
`product`, `generated` kernels with their windows unrolled, plain `sums`, or `winograd`, which is kernels around matrix
products.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from sdfg_opt import settings
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Call, param
from sdfg_opt.onnx_impls import winograd
from sdfg_opt.onnx_impls.language.shapes import Shape
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, apply
from sdfg_opt.onnx_impls.products import is_matrix_by_vector, prefers_tiles, summed
from sdfg_opt.onnx_impls.registry import LIBRARY, Library, operator
from sdfg_opt.onnx_impls.windows import Tap, Window, activation_type, is_channels_last, padded, total

_FEWEST_CHANNELS, _FEWEST_PIXELS = 48, 128
"""Below these, Winograd's transforms cost more than the multiplications that they save."""
_MOST_PHASES = 16
"""The gradient of the input is a contraction for each position within a stride."""


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The attributes that the three operators share. `pads` are the same on both sides."""

    strides: Sequence[int]
    pads: Sequence[int]
    dilations: Sequence[int]
    group: int
    channels_last: bool = False
    method: str = "library"

    @classmethod
    def of(
        cls,
        rank: int,
        strides: Sequence[int] = (),
        pads: Sequence[int] = (),
        dilations: Sequence[int] = (),
        group: int = 1,
    ) -> "Geometry":
        """From ONNX's attributes."""
        pads = pads or [0] * 2 * rank
        if pads[:rank] != pads[rank:]:
            raise ValueError("the padding must be the same on both sides")
        return cls(strides or [1] * rank, pads[:rank], dilations or [1] * rank, group)

    def window(self, weights: Shape) -> Window:
        return Window(weights[2:], self.strides, self.dilations)

    def suited_to(self, weights: Shape, source: TensorType, result: TensorType, computed: bool = False) -> "Geometry":
        """This geometry with the layout of the neighbours, and the fastest method.

        `computed` weights may be masked, and never take Winograd's method: there, what meets a zero tap cancels only
        up to rounding, so an output would depend on an input that the mask hides.
        """
        plain = activation_type(source.dtype, source.shape, False)
        channels_last = is_channels_last(result) or (is_channels_last(source) and not source.lies_as(plain))
        pointwise = (*weights[2:], *self.strides, self.group).count(1) == 2 * len(self.pads) + 1 and not any(self.pads)
        method = "library"
        if weights[:2] == (self.group, 1) and self.window(weights).is_small:
            # A GPU's thread would load each element once for every tap, from a padded copy.
            methods = ["generated", "library"] if settings.current().device == "cpu" else ["library", "generated"]
            method = settings.choose("depthwise_convolutions", methods[0], methods[1:])
        elif pointwise and is_matrix_by_vector(sizes.product((result.shape[0], *result.shape[2:])), weights[0]):
            method = "sums"
        else:
            choice, methods = "pointwise_convolutions" if pointwise else "dense_convolutions", ["library"]
            if pointwise and channels_last and settings.current().device == "cpu":
                methods.insert(0, "product")
            if self._can_be_tiled(weights, result):
                work = sizes.product(map(typical, (result.elements, *weights[1:])))
                methods.insert(0 if prefers_tiles(result.dtype, work) else len(methods), "tiled")
            if channels_last and not computed and self._suits_winograd(weights, result):
                methods.insert(0, "winograd")
            method = settings.choose(choice, methods[0], methods[1:])
        return dataclasses.replace(self, channels_last=channels_last, method=method)

    def _can_be_tiled(self, weights: Shape, result: TensorType) -> bool:
        """Whether it and its gradients have rows, columns and depth."""
        positions = sizes.product((result.shape[0], *result.shape[2:]))
        counts = (positions, sizes.floor_div(weights[0], self.group), weights[1])
        is_fixed = all(isinstance(extent, int) for extent in weights)
        usable = settings.current().tiles and result.dtype in dtypes.FLOATS and is_fixed
        return usable and 0 not in counts and 1 not in counts[:2]

    def _suits_winograd(self, weights: Shape, result: TensorType) -> bool:
        plain = (weights[2:], {*self.strides, *self.dilations, self.group}) == ((3, 3), {1}) and max(self.pads) <= 2
        if not plain or result.dtype in dtypes.HALVES or settings.current().device != "cpu":
            return False
        batch, _, height, width = map(typical, result.shape)
        return min(weights[:2]) >= _FEWEST_CHANNELS and batch * height * width >= _FEWEST_PIXELS

    def weight_type(self, dtype: str, shape: Shape) -> TensorType:
        if self.method == "generated" and self.channels_last:
            return TensorType(dtype, shape, sizes.dense_strides(shape, [*range(1, len(shape)), 0]))
        if self.method == "winograd" and shape[2] == winograd.POINTS:
            return TensorType(dtype, shape, sizes.dense_strides(shape, [2, 3, 0, 1]))
        return activation_type(dtype, shape, self.channels_last and self.method != "tiled")

    def _call(self, name: str, operands: Sequence[Tensor], shape: Shape, weights: int, **more: Any) -> Tensor:
        """`weights` says which of the two operands and the result they are."""
        builder, dtype = operands[0].builder, operands[0].dtype
        types = [
            self.weight_type(dtype, each) if at == weights else activation_type(dtype, each, self.channels_last)
            for at, each in enumerate([*(operand.shape for operand in operands), shape])
        ]
        if self.method == "tiled":
            if weights == 2:
                return builder.call(name, operands, shape, **vars(self))
            types[:2] = map(builder.type_of, operands)
        return builder.call_with_layouts(name, operands, types, **vars(self), **more)

    def convolve(self, x: Tensor, weights: Tensor, shape: Shape, **more: Any) -> Tensor:
        return self._call("Convolution", [x, weights], shape, 1, **more)

    def to_input(self, y: Tensor, weights: Tensor, shape: Shape) -> Tensor:
        if self.method == "tiled" and (math.prod(self.strides) > _MOST_PHASES or weights.shape[1] == 1):
            return dataclasses.replace(self, method="library").to_input(y, weights, shape)
        return self._call("ConvolutionToInput", [y, weights], shape, 1)

    def to_weights(self, x: Tensor, y: Tensor, shape: Shape) -> Tensor:
        if self.method == "tiled" and sizes.product(shape[1:]) == 1:
            return dataclasses.replace(self, method="library").to_weights(x, y, shape)
        return self._call("ConvolutionToWeights", [x, y], shape, 2)


def _geometry(X: Tensor, W: Tensor, Y: Output, attributes: dict[str, Any]) -> Geometry:
    computed = X.builder.name_of(W) not in settings.current().inputs
    return Geometry.of(X.ndim - 2, **attributes).suited_to(W.shape, X.builder.type_of(X), Y.type, computed)


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.reshape((*bias.shape, *[1] * (y.ndim - 2)))


@operator
def Conv(X: Tensor, W: Tensor, B: Tensor | None, Y: Output, **attributes: Any) -> None:
    geometry = _geometry(X, W, Y, attributes)
    Y[:] = _with_bias(geometry.convolve(X, W, Y.shape), B)


@operator
def FoldedConv(X: Tensor, W: Tensor, B: Tensor | None, Y: Output, *, packed: bool, **attributes: Any) -> None:
    """W comes from `FoldedWeights`, as the geometry's method wants it. With `packed`, only the library reads it."""
    Y[:] = _with_bias(Geometry(**attributes).convolve(X, W, Y.shape, **({"packed": True} if packed else {})), B)


@operator
def ConvTranspose(
    X: Tensor, W: Tensor, B: Tensor | None, Y: Output, *, output_padding: Sequence[int] = (), **attributes: Any
) -> None:
    geometry = _geometry(X, W, Y, attributes)
    # An output that is longer by a whole stride belongs to a longer input.
    more = [extra // stride for extra, stride in zip(output_padding, geometry.strides, strict=False)]
    Y[:] = _with_bias(geometry.to_input(padded(X, [0] * len(more), more), W, Y.shape), B)


class _Terms:
    """One product for each batch, group, output channel, input channel, output position and tap, in that order."""

    def __init__(self, geometry: Geometry, weights: Shape, outputs: Shape) -> None:
        rank, width = len(weights) - 2, sizes.floor_div(weights[0], geometry.group)
        self.shape = (outputs[0], geometry.group, width, weights[1], *outputs[2:], *weights[2:])
        self.positions, self.taps = range(4, 4 + rank), range(4 + rank, 4 + 2 * rank)
        steps = zip(self.positions, self.taps, geometry.strides, geometry.dilations, strict=True)
        place = [stride * param(at) + gap * param(tap) for at, tap, stride, gap in steps]
        self.input = [param(0), sizes.normal(param(1) * weights[1] + param(3)), *place]
        self.output = [param(0), sizes.normal(param(1) * width + param(2)), *map(param, self.positions)]
        self.weight = [self.output[1], param(3), *map(param, self.taps)]


def _windowed(X: Tensor, geometry: Geometry, weights: Shape) -> Tensor:
    """The input with its padding. Tiles read its windows in place, and want each tap's channels contiguous."""
    if geometry.method != "tiled" or (set(weights[2:]) == {1} and not any(geometry.pads)):
        return padded(X, geometry.pads, geometry.pads)
    return padded(X.astype(X.value.dtype), geometry.pads, geometry.pads, channels_last=True)


def _to_input_by_phases(Y: Tensor, W: Tensor, geometry: Geometry, result: TensorType) -> Tensor:
    """The gradient of the input. Each phase is a convolution of `Y` with the taps that reach it, in reverse."""
    window, has_windows = geometry.window(W.shape), set(W.shape[2:]) != {1}
    source = Y.astype(Y.value.dtype) if has_windows else Y
    (y,), grid, places = window.phases([source], result.shape, geometry.pads, has_windows)
    sums_type = activation_type(result.dtype, grid, geometry.channels_last)

    def gathered(pairs: Sequence[tuple[Tap, Tap]]) -> Tensor:
        if not pairs:
            return Y.builder.known([0], Y.value.dtype).broadcast_to(grid)
        # Along each dimension, the taps and their places lie at equal steps.
        lines = [sorted({(tap[d], place[d]) for tap, place in pairs}) for d in range(W.ndim - 2)]
        reverse = (grid[1], W.shape[0] // geometry.group)
        terms = _Terms(geometry, (*reverse, *map(len, lines)), grid)
        taps, at = [], []
        for line, position, tap in zip(lines, terms.positions, terms.taps, strict=True):
            first, second = line[0], line[len(line) > 1]
            taps.append(first[0] + (second[0] - first[0]) * param(tap))
            at.append(sizes.normal(param(position) + first[1] + (second[1] - first[1]) * param(tap)))
        products = y.at(terms.shape, [*terms.input[:2], *at]) * W.at(terms.shape, [terms.input[1], param(2), *taps])
        return summed(products, sums_type, terms.output)

    sums = {phase: gathered(pairs) for phase, pairs in places.items()}
    like = Y.builder.array(Y.builder.temporary(sums_type))
    return window.interleaved(sums, like, result.shape) if len(sums) > 1 else sums.popitem()[1]


def _weight_at(W: Tensor, tap: Sequence[int], shape: Shape) -> Tensor:
    return W.at(shape, [param(1), 0, *tap])


@operator
def Convolution(X: Tensor, W: Tensor, Y: Output, **attributes: Any) -> None:
    geometry = Geometry(**attributes)
    if geometry.method == "winograd":
        Y[:] = winograd.convolve(X, W, Y.shape, geometry.pads)
        return
    x, window = _windowed(X, geometry, W.shape), geometry.window(W.shape)
    if geometry.method == "generated":
        Y[:] = total([window.tap_of(x, tap, Y.shape) * _weight_at(W, tap, Y.shape) for tap in window.taps])
        return
    terms = _Terms(geometry, W.shape, Y.shape)
    products = x.at(terms.shape, terms.input) * W.at(terms.shape, terms.weight)
    if geometry.method == "tiled":
        Y[:] = summed(products, Y.type, terms.output)
    else:
        Y[:] = products.sum([3, *terms.taps]).reshape(Y.shape)


@operator
def ConvolutionToInput(Y: Tensor, W: Tensor, X: Output, **attributes: Any) -> None:
    geometry = Geometry(**attributes)
    if geometry.method == "generated":
        window = geometry.window(W.shape)
        X[:] = window.spread([Y], lambda tap, y: y * _weight_at(W, tap, y.shape), X.shape, geometry.pads)
        return
    if geometry.method == "winograd":
        X[:] = winograd.to_input(Y, W, X.shape, geometry.pads)
        return
    if geometry.method == "tiled":
        X[:] = _to_input_by_phases(Y, W, geometry, X.type)
        return
    terms, pads = _Terms(geometry, W.shape, Y.shape), (0, 0, *geometry.pads)
    products = (Y.at(terms.shape, terms.output) * W.at(terms.shape, terms.weight)).sum(2, True)
    wider = tuple(sizes.normal(n + 2 * pad) for n, pad in zip(X.shape, pads, strict=True))
    X[:] = products.scatter(wider, terms.input, "add").at(X.shape, [param(d) + pad for d, pad in enumerate(pads)])


@operator
def ConvolutionToWeights(X: Tensor, Y: Tensor, W: Output, **attributes: Any) -> None:
    geometry = Geometry(**attributes)
    if geometry.method == "winograd":
        winograd.to_weights(X, Y, W, geometry.pads)
        return
    terms, x = _Terms(geometry, W.shape, Y.shape), _windowed(X, geometry, W.shape)
    products = x.at(terms.shape, terms.input) * Y.at(terms.shape, terms.output)
    if geometry.method == "tiled":
        W[:] = summed(products, W.type, terms.weight)
    else:
        W[:] = products.sum([0, *terms.positions]).reshape(W.shape)


def _of_convolution(X: Tensor, W: Tensor, gradient: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(**attributes)
    return geometry.to_input(gradient, W, X.shape), geometry.to_weights(X, gradient, W.shape)


def _of_to_input(Y: Tensor, W: Tensor, gradient: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(**attributes)
    return geometry.convolve(gradient, W, Y.shape), geometry.to_weights(gradient, Y, W.shape)


def _of_to_weights(X: Tensor, Y: Tensor, gradient: Tensor, **attributes: Any) -> tuple[Tensor, Tensor]:
    geometry = Geometry(**attributes)
    return geometry.to_input(Y, gradient, X.shape), geometry.convolve(X, gradient, Y.shape)


def _recomputation(call: Call, arrays: Arrays) -> float:
    """It grows with the multiplications per result."""
    weights = arrays[call.inputs[1]]
    return 1.6 + sizes.product(map(typical, weights.shape[1:])) / 128


def _runs_as(method: str, **_: Any) -> CallKind:
    return {"library": CallKind.ALLOCATING, "product": CallKind.LIBRARY}.get(method, CallKind.KERNELS)


for _name, _gradient in (
    ("Convolution", _of_convolution),
    ("ConvolutionToInput", _of_to_input),
    ("ConvolutionToWeights", _of_to_weights),
):
    LIBRARY[_name] = Library(_gradient, _recomputation, runs_as=_runs_as, needs_strides=True)


@operator
def FoldedWeights(
    W: Tensor,
    B: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    weights: Output,
    bias: Output,
    *,
    epsilon: float = 0,
    **_: Any,
) -> None:
    """A convolution's weights and bias with the batch normalization after it, if any, folded in."""
    if not (scale is None or shift is None or mean is None or variance is None):
        factor = scale * apply(p.rsqrt, variance + epsilon)
        W = W * factor.reshape((*factor.shape, *[1] * (W.ndim - 1)))
        bias[:] = (-mean if B is None else B - mean) * factor + shift
    if weights.shape == W.shape:
        weights[:] = W
        return
    for (row, column), point in winograd.transformed_weights(W).items():
        weights[:, :, 4 * row + column, 0] = point


LIBRARY["FoldedWeights"] = Library(lambda *_, **__: (), lambda *_: float("inf"), runs_as=lambda **_: CallKind.KEPT)
