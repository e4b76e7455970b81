"""Statistical functions in plain operators, since PyTorch's own cannot be traced.

Its `cov` reads a tensor's value to decide whether to warn, its `gaussian_nll_loss` clamps behind autograd's back, and
its `ctc_loss` copies a list of lengths into a tensor's memory.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt import torch_private


def _check_weights(weights: Tensor, name: str, count: int, are_floats: bool) -> None:
    fits = weights.is_floating_point() == are_floats and weights.dtype != torch.bool and not weights.is_complex()
    if not fits or weights.ndim > 1 or weights.numel() != count:
        raise RuntimeError(f"cov(): {name} must be a vector of {count} {'floats' if are_floats else 'integers'}")
    torch_private.assert_async((weights >= 0).all(), f"cov(): {name} cannot be negative")


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    if input.ndim > 2 or input.dtype == torch.bool:
        raise RuntimeError("cov(): the input must have at most two dimensions, and cannot be of bools")
    x = input if input.ndim == 2 else input.reshape(1, -1)
    count, weights = x.shape[1], None
    for given, name in ((fweights, "fweights"), (aweights, "aweights")):
        if given is not None:
            _check_weights(given, name, count, are_floats=name == "aweights")
            weights = given if weights is None else weights * given
    if weights is None:
        centred = x - x.sum(1, keepdim=True) / count
        freedom: Any = torch.sym_max(count - correction, 0)
        return (centred @ centred.mH / freedom).squeeze()
    total = weights.sum()
    if count:
        torch_private.assert_async(total != 0, "cov(): weights sum to zero, can't be normalized")
    lost = correction if aweights is None or not correction else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return (centred @ (centred * weights).mH / (total - lost).relu()).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    c = cov(input)
    if c.ndim == 0:
        return c / c
    deviations = c.diagonal().real.sqrt()
    c = c / deviations[:, None] / deviations
    return torch.complex(c.real.clamp(-1, 1), c.imag.clamp(-1, 1)) if c.is_complex() else c.clamp(-1, 1)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    if not (isinstance(var, Tensor) and var.requires_grad):
        return F.gaussian_nll_loss(input, target, var, full, eps, reduction)
    # Only its checks stay in the trace.
    F.gaussian_nll_loss(input, target, var.detach(), full, eps, reduction)
    var = var.unsqueeze(-1) if var.shape != input.shape and var.shape == input.shape[:-1] else var
    var = torch.where(var < eps, var - var.detach() + eps, var)
    loss = 0.5 * (var.log() + (input - target) ** 2 / var)
    loss = loss + 0.5 * math.log(2 * math.pi) if full else loss
    return loss.mean() if reduction == "mean" else loss.sum() if reduction == "sum" else loss


def ctc_loss(log_probs: Tensor, targets: Tensor, *args: Any, **options: Any) -> Tensor:
    lengths = args[:2]
    if all(type(part) in (list, tuple) and all(type(n) in (int, torch.SymInt) for n in part) for part in lengths):
        lengths = tuple(torch.tensor(part, dtype=torch.int64, device=log_probs.device) for part in lengths)
    return F.ctc_loss(log_probs, targets, *lengths, *args[2:], **options)


DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    F.ctc_loss: ctc_loss,
    F.gaussian_nll_loss: gaussian_nll_loss,
    torch.cov: cov,
    Tensor.cov: cov,
    torch.corrcoef: corrcoef,
    Tensor.corrcoef: corrcoef,
}
