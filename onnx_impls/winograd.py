"""3x3 convolutions by Winograd's F(2x2, 3x3): 16 multiplications for a tile of four outputs, in place of 36.

Tiles and weights are transformed by sums, multiplied as 16 matrix products, and transformed back. The coefficients are
1 and 1/2, so the error stays that of a direct convolution; larger tiles would lose digits.
"""

import itertools
from collections.abc import Callable, Sequence

from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Loop, Store, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Shape
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor
from sdfg_opt.onnx_impls.windows import Tap, Window, padded

Line = Callable[..., Sequence[Tensor]]
_TILE = Window((4, 4), (2, 2), (1, 1))
POINTS = 16
_STAGGER, _ROW_STAGGER = 80, 16
"""Elements between the 16 matrices and between long rows, which would otherwise compete for sets of the cache."""


def _of_inputs(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    return [a - c, b + c, c - b, b - d]


def _of_weights(a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def _to_outputs(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    return [a + b + c, b - c - d]


def _of_outputs(a: Tensor, b: Tensor) -> list[Tensor]:
    """The transpose of `_to_outputs`."""
    return [a, a + b, a - b, -b]


def _to_weights(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """The transpose of `_of_weights`."""
    return [a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d]


def _both_ways(line: Line, side: int, element: Callable[[int, int], Tensor]) -> dict[Tap, Tensor]:
    rows = [line(*(element(row, column) for column in range(side))) for row in range(side)]
    columns = [line(*column) for column in zip(*rows, strict=True)]
    return {(row, at): columns[at][row] for row, at in itertools.product(range(len(columns)), repeat=2)}


def _matrices(dtype: str, rows: Size, columns: Size) -> TensorType:
    pitch = sizes.normal(columns + _ROW_STAGGER * (sizes.modulo(columns, 8 * _ROW_STAGGER) == 0))
    return TensorType(dtype, (POINTS, rows, columns), (sizes.normal(rows * pitch + _STAGGER), pitch, 1))


def _stacked(points: dict[Tap, Tensor], row: Size, rows: Size) -> Tensor:
    """A matrix for each point, with a column for each position along dimension 1."""
    first = points[0, 0]
    builder, name = first.builder, first.builder.temporary(_matrices(first.dtype, rows, first.shape[1]))
    stores = [Store(Access(name, (at, row, param(1))), point.value) for at, point in enumerate(points.values())]
    builder.operations.append(Loop.over(builder.label, {param(d): n for d, n in enumerate(first.shape)}, stores))
    return builder.array(name)


def _product(left: Tensor, right: Tensor) -> Tensor:
    builder, result = left.builder, _matrices(left.dtype, left.shape[1], right.shape[2])
    return builder.call_with_layouts("MatMul", [left, right], [*map(builder.type_of, (left, right)), result])


class _Tiles:
    def __init__(self, outputs: Shape) -> None:
        self.batch, self.counts = outputs[0], [sizes.ceil_div(n, 2) for n in outputs[2:]]
        self.overhang = [int(sizes.modulo(n, 2) != 0) for n in outputs[2:]]
        self.number = sizes.dot(map(param, (0, 2, 3)), sizes.dense_strides((self.batch, *self.counts)))

    def grid(self, channels: Size) -> Shape:
        return (self.batch, channels, *self.counts)

    def transformed(self, x: Tensor, pads: Sequence[int], line: Line, side: int) -> Tensor:
        x = padded(x, pads, [pad + more for pad, more in zip(pads, self.overhang, strict=True)])
        points = _both_ways(line, side, lambda *tap: _TILE.tap_of(x, tap, self.grid(x.shape[1])))
        return _stacked(points, self.number, sizes.product((self.batch, *self.counts)))


def transformed_weights(weights: Tensor) -> dict[Tap, Tensor]:
    return _both_ways(_of_weights, 3, lambda row, column: weights[:, :, row, column])


def _weight_matrices(weights: Tensor) -> Tensor:
    """Weights with a tap for each point are transformed already."""
    if weights.shape[2] == 3:
        return _stacked(transformed_weights(weights), param(0), weights.shape[0])
    return weights[:, :, :, 0].transpose([2, 0, 1])


def _correlate(x: Tensor, matrices: Tensor, shape: Shape, pads: Sequence[int]) -> Tensor:
    tiles = _Tiles(shape)
    products, grid = _product(tiles.transformed(x, pads, _of_inputs, 4), matrices), tiles.grid(shape[1])
    phases = _both_ways(
        _to_outputs, 4, lambda row, column: products.at(grid, [4 * row + column, tiles.number, param(1)])
    )
    return _TILE.interleaved(phases, x, shape)


def convolve(x: Tensor, weights: Tensor, shape: Shape, pads: Sequence[int]) -> Tensor:
    return _correlate(x, _weight_matrices(weights).mT, shape, pads)


def to_input(y: Tensor, weights: Tensor, shape: Shape, pads: Sequence[int]) -> Tensor:
    return _correlate(y, _weight_matrices(weights[:, :, ::-1, ::-1]), shape, [2 - pad for pad in pads])


def to_weights(x: Tensor, y: Tensor, weights: Output, pads: Sequence[int]) -> None:
    tiles = _Tiles(y.shape)
    products = _product(tiles.transformed(y, [0, 0], _of_outputs, 2).mT, tiles.transformed(x, pads, _of_inputs, 4))
    taps, builder = _both_ways(_to_weights, 4, lambda row, column: products[4 * row + column]), x.builder
    name = builder.temporary(weights.type)
    stores = [Store(Access(name, (param(0), param(1), *at)), tap.value) for at, tap in taps.items()]
    builder.operations.append(Loop.over(builder.label, {param(d): weights.shape[d] for d in (0, 1)}, stores))
    weights[:] = builder.array(name)
