"""The planned library calls. Each takes its inputs and then its outputs, as strided tensors."""

from collections.abc import Callable

import torch
from torch import Tensor


def _matrix_product(left: Tensor, right: Tensor, result: Tensor) -> None:
    if result.ndim <= 3:
        (torch.mm if result.ndim == 2 else torch.bmm)(left, right, out=result)
    elif result.is_contiguous():
        torch.matmul(left, right, out=result)
    else:
        for parts in zip(left, right, result, strict=True):
            _matrix_product(*parts)


def _scan(source: Tensor, result: Tensor, axis: int) -> None:
    torch.cumsum(source, axis, dtype=result.dtype, out=result)


LIBRARY_CALLS: dict[str, Callable[..., None]] = {"MatMul": _matrix_product, "Scan": _scan}
