"""Convolutions and pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.operand_checks import checks


def _each(values: Sequence[int] | int, rank: int) -> list[int]:
    """PyTorch lets one number stand for all dimensions."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    require(all(isinstance(value, int) for value in listed))
    return listed * rank if len(listed) == 1 else listed


@checks("convolution")
def _convolution_fits(result: Tensor, input: Tensor, weight: Tensor, **_: Any) -> bool:
    return input.ndim == weight.ndim


@rule("convolution")
def convolution(
    g: Emitter,
    input: Ref,
    weight: Ref,
    bias: Ref | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Ref:
    rank = weight.ndim - 2
    require(g.dtype in dtypes.FLOATS and all(isinstance(n, int) and n for n in (*weight.shape, groups)))
    attributes: dict[str, Any] = {"strides": _each(stride, rank), "pads": 2 * _each(padding, rank)}
    attributes["dilations"] = _each(dilation, rank)
    if transposed:
        attributes["output_padding"] = _each(output_padding, rank)
    operands = g.stored(input), g.stored(weight), bias and g.stored(bias)
    return g.op("ConvTranspose" if transposed else "Conv", *operands, shape=g.result.shape, group=groups, **attributes)


def _batched(shape: Sequence[Size], rank: int) -> tuple[Size, ...]:
    return (1, *shape) if len(shape) == rank + 1 else tuple(shape)


def _pool(g: Emitter, op: str, x: Ref, rank: int, dtype: str = "", **attributes: Any) -> Ref:
    x = x.reshape(_batched(x.shape, rank))
    return g.op(op, x, dtype=dtype, shape=_batched(g.result.shape, rank), **attributes).reshape(g.result.shape)


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    kernel, strides, pads = (_each(values, rank) for values in (kernel_size, stride or kernel_size, padding))
    return {"kernel_shape": kernel, "strides": strides, "pads": 2 * pads, "ceil_mode": int(ceil_mode)}


@checks("_adaptive_avg_pool2d")
def _image_has_elements(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in self.shape[-2:]


@checks("_adaptive_avg_pool3d")
def _volume_has_elements(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in self.shape[1:]


def _pooling_rules(rank: int) -> None:
    @rule(f"max_pool{rank}d_with_indices")
    def max_pool(
        g: Emitter, self: Ref, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> tuple[Ref, Ref]:
        x, window = g.convert(self), _window(rank, kernel_size, stride, padding, ceil_mode)
        window["dilations"] = _each(dilation, rank)
        return _pool(g, "MaxPool", x, rank, **window), _pool(g, "MaxPoolPositions", x, rank, "int64", **window)

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        g: Emitter,
        self: Ref,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None,
    ) -> Ref:
        require(g.dtype in dtypes.FLOATS)
        x, window = g.convert(self), _window(rank, kernel_size, stride, padding, ceil_mode)
        if divisor_override:
            return _pool(g, "SumPool", x, rank, **window) / divisor_override
        return _pool(g, "AveragePool", x, rank, count_include_pad=int(count_include_pad), **window)

    @rule(f"_adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(g: Emitter, self: Ref, output_size: Any) -> Ref:
        require(0 not in output_size)
        return _pool(g, "AdaptiveAveragePool", g.convert(self), rank)

    @rule(f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(g: Emitter, self: Ref, output_size: Any) -> list[Ref]:
        require(0 not in output_size)
        x, shape = g.convert(self).reshape(_batched(self.shape, rank)), _batched(g.result.shape, rank)
        results = [g.declare(dtype, shape) for dtype in (x.dtype, "int64")]
        g.node("AdaptiveMaxPool", [x], results)
        return [result.reshape(g.result.shape) for result in results]


_pooling_rules(2)
_pooling_rules(3)
