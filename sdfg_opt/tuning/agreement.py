"""Whether a candidate's values are the default's, up to the order of its sums."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Results = Mapping[str, Tensor]

_KERNEL = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""For each element, as a share of the array's largest."""
_SHAKES = 16
"""Or this many times what the rounding of the inputs does to the array."""
_MODEL = {torch.float64: 1e-7, torch.float32: 1e-2, torch.float16: 5e-2, torch.bfloat16: 1e-1}
"""As a share of the array's norm. Rounding takes a few values across a kink, which changes their gradients whole."""
_VANISHING = 1e-4
"""A gradient that is zero on paper is all rounding, so an array counts as at least this share of the largest."""


def _finite(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).nan_to_num(0, 0, 0)


def _size(tensor: Tensor, order: float) -> float:
    return torch.linalg.vector_norm(tensor, order, dtype=torch.float64).item() if tensor.numel() else 0.0


def _agree(actual: Tensor, expected: Tensor, order: float, allowed: Callable[[], float]) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if torch.equal(actual, expected):
        return True
    if not expected.is_floating_point():
        return False
    special = all(torch.equal(test(actual), test(expected)) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    return special and _size(_finite(actual) - _finite(expected), order) <= allowed()


def shake(tensor: Tensor) -> None:
    """Move each float by about a unit in its last place."""
    if tensor.is_floating_point():
        tensor.mul_(torch.randn_like(tensor).mul_(torch.finfo(tensor.dtype).eps).add_(1))


def kernels_agree(actual: Results, expected: Results, shaken: Callable[[], Results]) -> bool:
    """`shaken` gives the default's results for shaken inputs, which show where a sum is all rounding."""

    def agree(name: str, tensor: Tensor) -> bool:
        def usual() -> float:
            return _KERNEL[tensor.dtype] * _size(_finite(tensor), torch.inf)

        def rounding() -> float:
            return _SHAKES * _size(_finite(shaken()[name]) - _finite(tensor), torch.inf)

        return any(_agree(actual[name], tensor, torch.inf, allowed) for allowed in (usual, rounding))

    return all(agree(name, tensor) for name, tensor in expected.items())


def models_agree(actual: Results, expected: Results) -> bool:
    norms = {name: _size(_finite(tensor), 2) for name, tensor in expected.items() if tensor.is_floating_point()}

    def allowed(name: str) -> float:
        return _MODEL[expected[name].dtype] * max(norms[name], _VANISHING * max(norms.values()))

    return actual.keys() == expected.keys() and all(
        _agree(actual[name], tensor, 2, functools.partial(allowed, name)) for name, tensor in expected.items()
    )
