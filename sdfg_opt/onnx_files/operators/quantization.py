"""Linear quantization to integers of 8 bits or more. Products of integers are summed exactly, in float64."""

from typing import Any

import torch
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import along, operator
from sdfg_opt.onnx_files.operators.windows import convolution
from sdfg_opt.onnx_files.values import require, type_named


def _spread(factor: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts with `x`."""
    if block_size:
        return factor.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return factor.reshape(()) if factor.numel() == 1 else factor.reshape(along(axis, x.ndim))


def _saturated(x: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    require(not dtype.is_floating_point, "it quantizes to floats")
    rounded = x.round().to(torch.promote_types(x.dtype, torch.float32))
    shifted = rounded if zero is None else rounded + zero.to(rounded.dtype)
    return shifted.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@operator("QuantizeLinear", fixed="x scale", folds=False)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else type_named(output_dtype) if output_dtype else torch.uint8
    working = type_named(precision) if precision else scale.dtype if scale.is_floating_point() else torch.float64
    # Half precision is rounded only where it is converted.
    wide = torch.promote_types(working, torch.float32)
    quotient = (x.to(working).to(wide) / _spread(scale, x, axis, block_size).to(working).to(wide)).to(working)
    return _saturated(quotient, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear", fixed="x scale zero", folds=False)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    centred = x.float() if zero is None else x.float() - _spread(zero, x, axis, block_size).float()
    result = centred * _spread(scale, x, axis, block_size).float()
    return result.to(type_named(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear", folds=False)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, torch.uint8)
    return _saturated(x / scale, zero, torch.uint8), scale, zero


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return x.double() if zero is None else x.double() - _by_vector(zero, x, axis).double()


def _by_vector(factor: Tensor, x: Tensor, axis: int) -> Tensor:
    return factor if factor.ndim > 1 else _spread(factor, x, axis)


@operator("MatMulInteger", folds=False)
def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).long().int()


@operator("ConvInteger", folds=False)
def integer_convolution(x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **attributes: Any) -> Tensor:
    return convolution(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **attributes).round().long().int()


@operator("QLinearMatMul", fixed="a_scale b_scale scale", folds=False)
def quantized_product(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = integer_product(a, b, a_zero, b_zero)
    factor = _by_vector(a_scale, a, -2).float() * _by_vector(b_scale, b, -1).float() / _by_vector(scale, a, -2).float()
    return _saturated(sums.float() * factor, _by_vector(zero, a, -2), zero.dtype)


@operator("QLinearConv", fixed="x_scale w_scale scale", folds=False)
def quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = integer_convolution(x, w, x_zero, w_zero, **attributes)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    return _saturated(sums.float() * (x_scale * _spread(w_scale, sums, 1) / scale), zero, zero.dtype)
