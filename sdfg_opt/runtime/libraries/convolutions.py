"""Convolutions by the library that PyTorch has for the device: oneDNN or cuDNN. They make their own results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.runtime.layouts import Layout

Maker = Callable[..., Tensor]
_aten = torch.ops.aten


def _planar(build: Callable[..., Maker]) -> Callable[..., Maker]:
    """Run one dimension as a single row of two, since PyTorch knows no channels-last layout in one."""

    def prepare(result: Layout, strides: list[int], pads: list[int], dilations: list[int], **rest: Any) -> Maker:
        if len(strides) > 1:
            return build(result, strides, pads, dilations, **rest)
        row = Layout(
            result.dtype,
            (*result.shape[:2], 1, result.shape[2]),
            (*result.strides[:2], result.shape[2] * result.strides[2], result.strides[2]),
        )
        make = build(row, [1, *strides], [0, *pads], [1, *dilations], **rest)
        # In place, since autograd would forbid the caller to edit a view.
        return lambda *operands: make(*(operand.unsqueeze(2) for operand in operands)).squeeze_(2)

    return prepare


@_planar
def convolution(
    result: Layout, strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int], group: int, **_: Any
) -> Maker:
    def make(x: Tensor, weights: Tensor) -> Tensor:
        if weights.is_mkldnn:
            return torch_private.packed_convolution(x, weights, None, pads, strides, dilations, group, "none", [], "")
        return torch.convolution(x, weights, None, strides, pads, dilations, False, [0] * len(pads), group)

    return make


def _gradient(of_weights: bool) -> Callable[..., Maker]:
    def prepare(
        result: Layout, strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int], group: int, **_: Any
    ) -> Maker:
        rest = (None, strides, pads, dilations, False, [0] * len(pads), group, [not of_weights, of_weights, False])

        def make(first: Tensor, second: Tensor) -> Tensor:
            # Only its shape and layout matter, so its memory is never touched.
            blank = first.new_empty_strided(result.shape, result.strides)
            operands = (second, first, blank) if of_weights else (first, blank, second)
            return _aten.convolution_backward.default(*operands, *rest)[of_weights]

        return make

    return _planar(prepare)


MAKERS = {"Convolution": convolution, "ConvolutionToInput": _gradient(False), "ConvolutionToWeights": _gradient(True)}


def maker(name: str, result: Layout, attributes: dict[str, Any]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    make = MAKERS[name](result, **attributes)

    def call(operands: Sequence[Tensor]) -> list[Tensor]:
        # The trace already holds autocast's conversions.
        with torch_private.without_autocast():
            made = make(*operands)
        return [made if result.describes(made) else result.copy_of(made)]

    return call


def _matrix(activation: Layout) -> Layout:
    """An activation whose channels are innermost, as a matrix with a row for each position."""
    batch, channels, *_ = activation.shape
    rows = batch * torch.Size(activation.shape[2:]).numel()
    return Layout(activation.dtype, (rows, channels), (channels, 1))


def _transposed(matrix: Layout) -> Layout:
    return Layout(matrix.dtype, matrix.shape[::-1], matrix.strides[::-1])


def as_product(name: str, first: Layout, second: Layout, result: Layout) -> list[tuple[int, Layout]]:
    """A pointwise convolution as a matrix product: which of the three each matrix is, and how it lies."""
    first, second, result = map(_matrix, (first, second, result))
    if name == "ConvolutionToWeights":
        return [(1, _transposed(second)), (0, first), (2, result)]
    return [(0, first), (1, _transposed(second) if name == "Convolution" else second), (2, result)]
