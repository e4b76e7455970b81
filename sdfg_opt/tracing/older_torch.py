"""Other ways to make calls that PyTorch before 2.13 cannot trace as they are. This goes when we require 2.13."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt import torch_private

_Tensor: Any = Tensor
_IS_OLDER = torch.__version__ < "2.13"
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


def replacement(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    if not _IS_OLDER or kwargs:
        return None
    # Checkpointing looks at the history of a tensor of its own, and without one just calls the function.
    if function == _Tensor.grad_fn.__get__ and type(args[0].grad_fn).__name__ == "_NoopSaveInputsBackward":
        return lambda: None
    # The C++ product of batches fixes every symbolic size.
    if len(args) < 2 or not all(isinstance(operand, Tensor) for operand in args[:2]):
        return None
    if function in _PRODUCTS and max(args[0].ndim, args[1].ndim) > 2:
        return lambda: torch_private.decomposed_matmul(*args)
    if function is F.linear and args[0].ndim > 2 and all(bias is None for bias in args[2:]):
        return lambda: torch_private.decomposed_matmul(args[0], args[1].t())
    return None
