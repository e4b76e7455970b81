"""The planned library calls. Each takes its inputs and then its outputs, as strided tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from sdfg_opt.runtime.libraries.products import matrix_product


def _scan(source: Tensor, result: Tensor, axis: int) -> None:
    torch.cumsum(source, axis, dtype=result.dtype, out=result)


LIBRARY_CALLS: dict[str, Callable[..., None]] = {"MatMul": matrix_product, "Scan": _scan}
