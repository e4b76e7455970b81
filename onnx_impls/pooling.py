"""Pooling. Of equal maxima the first gets the gradient, and of NaNs the last, as in PyTorch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.operations import param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Shape
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, apply, where
from sdfg_opt.onnx_impls.registry import LIBRARY, Library, operator
from sdfg_opt.onnx_impls.windows import Window, padded, total


def _size(like: Tensor, size: Size) -> Tensor:
    return like.builder.known([size], "int64")


def _position(like: Tensor, shape: Shape, axis: int) -> Tensor:
    return like.builder.positions(shape, axis).astype("int64")


@dataclasses.dataclass(frozen=True)
class _Gathered:
    """Windows as further dimensions: the values, which of them count, and their positions in the flattened input."""

    values: Tensor
    inside: Tensor
    positions: Tensor
    axes: range

    @classmethod
    def of(cls, values: Tensor, places: Sequence[Tensor], stops: Sequence[Tensor], source: Shape) -> "_Gathered":
        within = ((at >= 0) & (at < stop) for at, stop in zip(places, stops, strict=True))
        flat = (at * _size(at, step) for at, step in zip(places, sizes.dense_strides(source[2:]), strict=True))
        inside, positions = functools.reduce(Tensor.__and__, within), total(list(flat))
        return cls(values, inside, positions, range(len(source), values.ndim))

    @property
    def peak(self) -> Tensor:
        return where(self.inside, self.values, dtypes.limits(self.values.dtype)[0]).reduce("maximum", self.axes, True)

    @property
    def winner(self) -> Tensor:
        equal, nan = self.inside & (self.values == self.peak), self.inside & (self.values != self.values)
        first = where(equal, self.positions, dtypes.limits("int64")[1]).reduce("minimum", self.axes, True)
        last_nan = where(nan, self.positions, -1).reduce("maximum", self.axes, True)
        return where(last_nan >= 0, last_nan, first)

    @property
    def maximum(self) -> Tensor:
        if self.values.dtype not in dtypes.FLOATS:
            return self.peak
        chosen = where(self.inside & (self.positions == self.winner), self.values, 0).sum(self.axes, True)
        return apply(p.with_gradient, self.peak, chosen)


class _Pool:
    def __init__(
        self,
        x: Tensor,
        shape: Shape,
        kernel_shape: Sequence[int],
        strides: Sequence[int] = (),
        pads: Sequence[int] = (),
        dilations: Sequence[int] = (),
        ceil_mode: int = 0,
    ) -> None:
        rank = len(kernel_shape)
        self.x, self.shape, self.pads = x, shape, pads or [0] * 2 * rank
        self.window = Window(kernel_shape, strides or [1] * rank, dilations or [1] * rank)
        self.before = self.pads[:rank]
        self.after = [pad + ceil_mode * (s - 1) for pad, s in zip(self.pads[rank:], self.window.strides, strict=True)]
        self.is_unrolled = self.window.is_small and set(shape[2:]) != {1}

    def padded(self, fill: float) -> Tensor:
        return padded(self.x, self.before, self.after, fill)

    def start(self, d: int, shape: Shape) -> Tensor:
        return _position(self.x, shape, 2 + d) * self.window.strides[d] - self.before[d]

    def call(self, name: str, *operands: Tensor, dtype: str = "") -> Tensor:
        return _call(name, operands, self.shape, self.window, dtype)

    def gathered(self) -> _Gathered:
        values, rank = self.window.all_of(self.padded(0), self.shape), len(self.before)
        shape = (1, 1, *values.shape[2:])
        taps = (_position(self.x, shape, d - rank) * gap for d, gap in enumerate(self.window.dilations))
        places = [self.start(d, shape) + tap for d, tap in enumerate(taps)]
        return _Gathered.of(values, places, [_size(self.x, n) for n in self.x.shape[2:]], self.x.shape)

    def winning_taps(self, x: Tensor) -> Tensor:
        """Which tap of each window of the padded `x` holds the maximum.

        The search starts at the first tap that is not padding, which wins if nothing is above it.
        """
        steps = sizes.dense_strides(self.window.kernel)
        skipped = [
            (where(start < 0, -start, 0) + (gap - 1)) // gap * step
            for start, gap, step in zip(self._starts(), self.window.dilations, steps, strict=True)
        ]
        first = total(skipped).astype("uint8").broadcast_to((1, 1, *self.shape[2:]))
        return self.call("WinningTap", x, first, dtype="uint8")

    def _starts(self) -> list[Tensor]:
        return [self.start(d, (1, 1, *self.shape[2:])) for d in range(len(self.before))]

    def sum(self) -> Tensor:
        if self.is_unrolled:
            return self.call("WindowSum", self.padded(0))
        windows = self.window.all_of(self.padded(0), self.shape)
        return windows.sum(range(len(self.shape), windows.ndim))

    def count(self, with_padding: bool) -> Tensor | int:
        rank, count = len(self.before), _size(self.x, 1)
        if list(self.after) == list(self.pads[rank:]) and (with_padding or not any(self.pads)):
            return math.prod(self.window.kernel)
        for d, start in enumerate(self._starts()):
            low, high = (-self.pads[d], self.pads[rank + d]) if with_padding else (0, 0)
            stop = apply(p.minimum, start + self.window.kernel[d], _size(self.x, self.x.shape[2 + d] + high))
            count = count * (stop - apply(p.maximum, start, low))
        return count.astype(self.x.value.dtype)


def _call(name: str, operands: Sequence[Tensor], shape: Shape, window: Window, dtype: str = "") -> Tensor:
    builder, first = operands[0].builder, operands[0]
    result = dataclasses.replace(builder.layout(first, shape), dtype=dtype or first.dtype)
    return builder.call_with_layouts(name, operands, [*map(builder.type_of, operands), result], **vars(window))


@operator
def MaxPool(X: Tensor, Y: Output, **attributes: Any) -> None:
    pool = _Pool(X, Y.shape, **attributes)
    if not pool.is_unrolled:
        Y[:] = pool.gathered().maximum.reshape(Y.shape)
        return
    x = pool.padded(dtypes.limits(X.dtype)[0])
    taps = (pool.window.tap_of(x, tap, Y.shape) for tap in pool.window.taps)
    peak = functools.reduce(functools.partial(apply, p.maximum), taps)
    if X.dtype in dtypes.FLOATS:
        peak = apply(p.with_gradient, peak, pool.call("PickTap", x, pool.winning_taps(x)))
    Y[:] = peak


@operator
def MaxPoolPositions(X: Tensor, Y: Output, **attributes: Any) -> None:
    """Where each maximum lies, counted within one channel as in PyTorch."""
    Y[:] = _Pool(X, Y.shape, **attributes).gathered().winner.reshape(Y.shape)


@operator
def SumPool(X: Tensor, Y: Output, **attributes: Any) -> None:
    Y[:] = _Pool(X, Y.shape, **attributes).sum()


@operator
def AveragePool(X: Tensor, Y: Output, *, count_include_pad: int = 0, **attributes: Any) -> None:
    pool = _Pool(X, Y.shape, **attributes)
    Y[:] = pool.sum() / pool.count(bool(count_include_pad))


def _adaptive(x: Tensor, shape: Shape) -> _Gathered:
    pairs = list(zip(x.shape[2:], shape[2:], strict=True))
    even = [sizes.modulo(n, m) == 0 for n, m in pairs]
    longest = [sizes.ceil_div(n, m) + int(not is_even) for (n, m), is_even in zip(pairs, even, strict=True)]
    whole, index, places, stops = (*shape, *longest), [param(0), param(1)], [], []
    for d, (n, m) in enumerate(pairs):
        at, count, windows = _position(x, (1, 1, *whole[2:]), 2 + d), _size(x, n), _size(x, m)
        places.append(at * count // windows + _position(x, at.shape, len(shape) + d))
        stops.append(((at + 1) * count + windows - 1) // windows)
        index.append(sizes.normal(longest[d] * param(2 + d) + param(len(shape) + d)) if even[d] else places[-1].value)
    gathered = _Gathered.of(x.at(whole, index), places, stops, x.shape)
    return dataclasses.replace(gathered, inside=x.builder.known([True], "bool")) if all(even) else gathered


@operator
def AdaptiveAveragePool(X: Tensor, Y: Output) -> None:
    windows = _adaptive(X, Y.shape)
    count = windows.inside.sum(windows.axes) if windows.inside.ndim else windows.values.count(windows.axes)
    Y[:] = where(windows.inside, windows.values, 0).sum(windows.axes) / count


@operator
def AdaptiveMaxPool(X: Tensor, Y: Output, positions: Output) -> None:
    windows = _adaptive(X, (Y if Y.name else positions).shape)
    for output, value in ((Y, windows.maximum), (positions, windows.winner)):
        if output.name:
            output[:] = value.reshape(output.shape)


# The rest stay whole through autodiff, which would give each tap a gradient array of its own.


@operator
def WinningTap(X: Tensor, first: Tensor, Y: Output, **attributes: Any) -> None:
    window, winner = Window(**attributes), first.astype("int32")
    best = X.builder.known([-math.inf], X.dtype)
    for number, tap in enumerate(window.taps):
        value = window.tap_of(X, tap, Y.shape)
        wins = (value > best) | (value != value)
        best, winner = where(wins, value, best), where(wins, number, winner)
    Y[:] = winner


@operator
def PickTap(X: Tensor, winner: Tensor, Y: Output, **attributes: Any) -> None:
    window, number = Window(**attributes), winner.astype("int32")
    Y[:] = total([where(number == at, window.tap_of(X, tap, Y.shape), 0) for at, tap in enumerate(window.taps)])


@operator
def PlaceTap(Y: Tensor, winner: Tensor, X: Output, **attributes: Any) -> None:
    window = Window(**attributes)

    def term(tap: tuple[int, ...], y: Tensor, number: Tensor) -> Tensor:
        return where(number.astype("int32") == window.taps.index(tap), y, 0)

    X[:] = window.spread([Y, winner], term, X.shape, [0] * len(window.kernel))


@operator
def WindowSum(X: Tensor, Y: Output, **attributes: Any) -> None:
    window = Window(**attributes)
    Y[:] = total([window.tap_of(X, tap, Y.shape) for tap in window.taps])


@operator
def WindowSpread(Y: Tensor, X: Output, **attributes: Any) -> None:
    window = Window(**attributes)
    X[:] = window.spread([Y], lambda _, y: y, X.shape, [0] * len(window.kernel))


def _transposed_by(name: str) -> Callable[..., tuple[Tensor, ...]]:
    def gradient(source: Tensor, *rest: Tensor, **attributes: Any) -> tuple[Tensor, ...]:
        return (_call(name, [rest[-1], *rest[:-1]], source.shape, Window(**attributes)),)

    return gradient


for _pair in (("PickTap", "PlaceTap"), ("WindowSum", "WindowSpread")):
    for _name, _other in (_pair, _pair[::-1]):
        LIBRARY[_name] = Library(_transposed_by(_other), lambda *_: 2.0, runs_as=lambda **_: CallKind.KERNELS)
LIBRARY["WinningTap"] = Library(lambda *_, **__: (), lambda *_: 2.0, runs_as=lambda **_: CallKind.KERNELS)
