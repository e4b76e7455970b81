"""Tells a wrong result from one that is only rounded differently."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.tools.verification.steps import Results

_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-7}
"""Relative tolerances. That of float64 allows for PyTorch's gradients that hold constants rounded to float32."""
_MARGIN = 4
"""How many times eager's own error is still rounding."""


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one result compares with the references."""

    name: str
    error: float
    """Our largest distance from the float64 result."""
    eager_error: float
    fault: str = ""
    """What is wrong, if anything."""


def nudged(values: Tensor, sample: int) -> Tensor:
    """Perturb floats by about their rounding error. Equal values stay equal and whole ones whole, since ties count."""
    if not values.is_floating_point():
        return values.clone()
    wide, units = values.double(), 4 if values.dtype.itemsize > 2 else 1
    direction = torch.sin(torch.frexp(wide).mantissa * (1e6 + 1e5 * sample)).sign()
    moved = wide * (1 + direction * units * torch.finfo(values.dtype).eps)
    return torch.where((wide == wide.round()) | ~moved.to(values.dtype).isfinite(), wide, moved).to(values.dtype)


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"{dtype}{list(value.shape)}{' with a gradient' if value.requires_grad else ''}"
    return "absent" if value is None else repr(value)


def _wide(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = (tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()).cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).double()
    return tensor.double() if tensor.is_floating_point() else tensor


def _distance(values: Tensor, exact: Tensor) -> Tensor:
    """The absolute error of each element, or zero where either value is not finite."""
    return (values.double() - exact.double()).abs().nan_to_num(0, 0, 0)


def _largest(values: Tensor) -> float:
    return values.max().item() if values.numel() else 0.0


def _allowed(exact: Tensor, samples: Sequence[Tensor], tolerance: float) -> Tensor:
    """The tolerance of each element: relative to itself and to a typical one, plus a multiple of eager's own error."""
    size = exact.abs().nan_to_num(0, 0, 0)
    typical = size[size > 0].median().nan_to_num(0)
    errors = (_distance(sample, exact) for sample in samples)
    noise = max(_largest(error[error * _MARGIN > tolerance * size]) for error in errors)
    return tolerance * (size + typical) + _MARGIN * noise


def _compare(name: str, ours: Any, eager: Any, exact: Any, others: Sequence[Any]) -> Comparison:
    if _described(ours) != _described(eager):
        fault = f"is {_described(ours)}, where eager's is {_described(eager)}"
        return Comparison(name, float("inf"), 0.0, fault)
    if not isinstance(eager, Tensor):
        return Comparison(name, 0.0, 0.0)
    tolerance = _TOLERANCES.get(eager.real.dtype if eager.is_complex() else eager.dtype)
    ours, eager = _wide(ours), _wide(eager)

    def usable(value: Any) -> Tensor:
        return _wide(value) if isinstance(value, Tensor) and _wide(value).shape == eager.shape else eager

    exact, samples = usable(exact), [eager, *map(usable, others)]
    allowed = None if tolerance is None else _allowed(exact, samples, tolerance)
    right = torch.zeros_like(ours, dtype=torch.bool)
    for reference in (exact, *samples) if allowed is None else (exact, eager):
        right |= (ours == reference) | ((ours != ours) & (reference != reference))
        if allowed is not None:
            right |= (ours - reference).abs() <= allowed
    distance, fault = _distance(ours, exact), ""
    if not right.all():
        worst = torch.unravel_index(torch.where(right, -1, distance).argmax(), ours.shape) if ours.ndim else ()
        fault = (
            f"differs in {int((~right).sum())} of {ours.numel()} elements; at {list(map(int, worst))} it is "
            f"{ours[worst].item():.8g}, where eager has {eager[worst].item():.8g} and float64 {exact[worst].item():.8g}"
        )
    return Comparison(name, _largest(distance), _largest(_distance(eager, exact)), fault)


def compare(ours: Results, eager: Results, exact: Results, others: Sequence[Results] = ()) -> list[Comparison]:
    """Compare each result with eager's and float64's.

    `others` are eager's results for perturbed inputs, which show how much rounding can matter.
    """
    return [
        _compare(name, ours.get(name), eager.get(name), exact.get(name), [other.get(name) for other in others])
        for name in eager | ours
    ]
