"""Checks that a tuning candidate gives the default's values, up to the order of its sums."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sdfg_opt.runtime.layouts import Layout

Results = Mapping[str, Tensor]

_KERNEL = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""A kernel's tolerance for each element, as a share of the array's largest."""
_SHAKES = 16
"""A kernel may also differ by this many times what perturbing its inputs by one ulp does."""
_MODEL = {torch.float64: 1e-7, torch.float32: 3e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}
"""A model's tolerance, as a share of each array's norm, since rounding takes a few values across a kink."""
_MODEL_SHAKES, _SOUND = 4, 0.05
"""The same multiple for a model. An array that the perturbation moves by more than `_SOUND` is noise."""
_VANISHING = 1e-4
"""The least norm of an array, as a share of the largest, since a gradient that is zero on paper is all rounding."""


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


def shake(tensor: Tensor) -> Tensor:
    """Perturb a tensor: a copy in which each float has moved by about one ulp."""
    factor = 1 + torch.randn_like(tensor) * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else None
    return Layout.of(tensor).copy_of(tensor if factor is None else tensor * factor)


def kernels_agree(actual: Results, expected: Results, shaken: Callable[[], Results]) -> bool:
    """Compare a kernel's results element by element.

    `shaken` gives the default's results for perturbed inputs, which show where a sum is ill-conditioned.
    """

    def agree(name: str, tensor: Tensor) -> bool:
        def usual() -> float:
            return _KERNEL[tensor.dtype] * _size(_finite(tensor), torch.inf)

        def rounding() -> float:
            return _SHAKES * _size(_finite(shaken()[name]) - _finite(tensor), torch.inf)

        return any(_agree(actual[name], tensor, torch.inf, allowed) for allowed in (usual, rounding))

    return all(agree(name, tensor) for name, tensor in expected.items())


def models_agree(actual: Results, expected: Results, shaken: Callable[[], Results]) -> bool:
    """Compare a model's outputs and gradients by their norms. `shaken` is as for `kernels_agree`."""
    norms = {name: _size(_finite(tensor), 2) for name, tensor in expected.items() if tensor.is_floating_point()}
    norms = {name: max(norm, _VANISHING * max(norms.values())) for name, norm in norms.items()}

    @functools.cache
    def rounding() -> dict[str, float]:
        """The error that each array is allowed for rounding.

        Which values cross a kink is chance, so each may move by the largest share that any well-conditioned array does.
        """
        moved = {name: _size(_finite(t) - _finite(expected[name]), 2) for name, t in shaken().items() if name in norms}
        share = max((moved[name] / norm for name, norm in norms.items() if moved[name] < _SOUND * norm), default=0)
        return {name: _MODEL_SHAKES * max(moved[name], share * norm) for name, norm in norms.items()}

    def agree(name: str, tensor: Tensor) -> bool:
        bounds = (lambda: _MODEL[tensor.dtype] * norms[name], lambda: rounding()[name])
        return any(_agree(actual[name], tensor, 2, allowed) for allowed in bounds)

    return actual.keys() == expected.keys() and all(agree(name, tensor) for name, tensor in expected.items())
