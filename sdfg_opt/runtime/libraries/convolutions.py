"""Convolutions by the library that PyTorch has for the device: oneDNN or cuDNN. They make their own results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.runtime.layouts import Layout

Maker = Callable[..., Tensor]
_aten = torch.ops.aten


@functools.lru_cache(maxsize=1 << 12)
def _usual_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a new tensor that lies alike. They differ only along axes of one element.

    PyTorch's convolutions read the layout off those too, and with unusual ones they raise or give wrong results.
    """
    orders = [0, *range(2, len(shape)), 1], [*range(len(shape))]
    usual = [torch.empty_permuted(shape, order, device="meta").stride() for order in orders]
    alike = (new for new in usual if all(n == 1 or a == b for n, a, b in zip(shape, new, strides, strict=True)))
    return strides if strides in usual else next(alike, strides)


def with_usual_strides(tensor: Tensor) -> Tensor:
    if tensor.is_mkldnn or 1 not in tensor.shape:
        return tensor
    usual = _usual_strides(tensor.shape, tensor.stride())
    return tensor if usual == tensor.stride() else tensor.as_strided(tensor.shape, usual)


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
        skips = of_weights and {*result.shape[2:]} == {1} and max(strides) > 1 and not any(pads)
        rest = (pads, dilations, False, [0] * len(pads), group, [not of_weights, of_weights, False])

        def make(first: Tensor, second: Tensor) -> Tensor:
            steps = strides
            if skips and first.is_cpu:
                # oneDNN would gather these pixels itself, and overrun its buffer if few channels lie innermost.
                first = with_usual_strides(first[:, :, *(slice(None, None, step) for step in strides)].clone())
                steps = [1] * len(strides)
            # Only its shape and layout matter, so its memory is never touched.
            blank = first.new_empty_strided(result.shape, result.strides)
            operands = (second, first, blank) if of_weights else (first, blank, second)
            return _aten.convolution_backward.default(*operands, None, steps, *rest)[of_weights]

        return make

    return _planar(prepare)


MAKERS = {"Convolution": convolution, "ConvolutionToInput": _gradient(False), "ConvolutionToWeights": _gradient(True)}


def maker(name: str, result: Layout, attributes: dict[str, Any]) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    make = MAKERS[name](Layout(result.dtype, result.shape, _usual_strides(result.shape, result.strides)), **attributes)

    def call(operands: Sequence[Tensor]) -> list[Tensor]:
        # The trace already holds autocast's conversions.
        with torch_private.without_autocast():
            made = make(*map(with_usual_strides, operands))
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
