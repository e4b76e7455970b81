"""Sends each matrix product to the fastest library for its device, type and layout.

The choice follows from the processor and the layouts, never from a timing, so that results repeat from run to run.
"""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.libraries import openblas
from sdfg_opt.runtime.libraries.openblas import Product
from sdfg_opt.runtime.native import NativeStep
from sdfg_opt.toolchain import cpu

_MOST_CALLS = 16
"""PyTorch takes one batch dimension at a time. Past this many calls, copying the operands costs less."""
_THINNEST, _SMALLEST = 4, 32**3
_REMEMBERED = 4096

_prepared: dict[tuple[Any, ...], Product] = {}


@functools.cache
def prefers_openblas() -> bool:
    """Whether PyTorch would call MKL on an AMD processor, the only kind with SSE4a. MKL is slower there."""
    return torch.backends.mkl.is_available() and "sse4a" in cpu.features()


def matrix_product(left: Tensor, right: Tensor, result: Tensor) -> None:
    """Multiply into `result` through PyTorch. All three share type, device and batch, and have any strides."""
    key = (left.shape, right.shape, left.stride(), right.stride(), result.stride(), result.dtype, result.is_cpu)
    if (product := _prepared.get(key)) is None:
        if len(_prepared) >= _REMEMBERED:
            _prepared.clear()
        product = _prepared[key] = _prepare(left, right, result)
    product(left, right, result)


def _prepare(left: Tensor, right: Tensor, result: Tensor) -> Product:
    repeated = [d for d in range(result.ndim) if result.stride(d) == 0 and result.shape[d] > 1]
    if repeated:
        return functools.partial(_first_along, repeated[0] - result.ndim)
    if not result.is_cpu and not result.is_floating_point():
        return _on_the_host
    return through_torch(left, right, result)


def native_product(left: Layout, right: Layout, result: Layout) -> NativeStep | None:
    """On the CPU, the product as a step that needs no tensors, where that is the fastest way."""
    repeated = any(stride == 0 and extent > 1 for extent, stride in zip(result.shape, result.strides, strict=True))
    suits = prefers_openblas() and _suits_openblas(left, result) and not repeated
    return openblas.native(left, right, result) if suits else None


def _suits_openblas(left: Layout, result: Layout) -> bool:
    """Whether the matrices are large enough to repay OpenBLAS's packing, in a buffer that it takes under a lock."""
    sides = (*result.shape[-2:], left.shape[-1])
    return min(sides) >= _THINNEST and math.prod(sides) >= _SMALLEST


def _on_the_host(left: Tensor, right: Tensor, result: Tensor) -> None:
    """Multiply a GPU's integers on the CPU. cuBLAS cannot, but ONNX files and `cuda=True` can ask for it."""
    result.copy_(left.cpu() @ right.cpu())


def _first_along(dimension: int, left: Tensor, right: Tensor, result: Tensor) -> None:
    """Compute only the first position along a dimension of a broadcast result, which may not be written twice."""
    matrix_product(
        left if dimension == -1 else left.narrow(dimension, 0, 1),
        right if dimension == -2 else right.narrow(dimension, 0, 1),
        result.narrow(dimension, 0, 1),
    )


def _merged_batch(*tensors: Tensor) -> list[int]:
    """The batch's extents, with neighbours joined wherever one stride serves both in every tensor."""
    extents: list[int] = []
    previous = None
    for d, extent in enumerate(tensors[0].shape[:-2]):
        if extent == 1:
            continue
        if previous is not None and all(t.stride(previous) == t.stride(d) * extent for t in tensors):
            extents[-1] *= extent
        else:
            extents.append(extent)
        previous = d
    return extents or [1]


def through_torch(left: Tensor, right: Tensor, result: Tensor) -> Product:
    """The product by `mm` or `bmm`, which take transposes as they lie: the platform's BLAS, or on a GPU cuBLAS."""
    if result.ndim <= 3:
        multiply = torch.mm if result.ndim == 2 else torch.bmm

        def direct(left: Tensor, right: Tensor, result: Tensor) -> None:
            multiply(left, right, out=result)

        return direct
    batch = _merged_batch(left, right, result)
    if not result.numel() or not left.numel() or math.prod(batch) > _MOST_CALLS * max(batch):
        return _by_copies
    longest = batch.index(max(batch))
    choices: list[Any] = [[slice(None)] if d == longest else range(extent) for d, extent in enumerate(batch)]
    pieces = list(itertools.product(*choices))

    def piecewise(*tensors: Tensor) -> None:
        left, right, result = (tensor.view(*batch, *tensor.shape[-2:]) for tensor in tensors)
        for piece in pieces:
            torch.bmm(left[piece], right[piece], out=result[piece])

    return piecewise


def _by_copies(left: Tensor, right: Tensor, result: Tensor) -> None:
    dense = result if result.is_contiguous() else torch.empty_like(result, memory_format=torch.contiguous_format)
    torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out=dense.flatten(0, -3))
    result.copy_(dense)
