"""The shapes of the results of operators that PyTorch cannot run on fake tensors, although no data decides them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import refusals, schemas
from sdfg_opt.tracing.refusals import Refusal


def _by_columns(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Matrices that lie as LAPACK leaves them."""
    return like.new_empty((*shape[:-2], shape[-1], shape[-2])).mT


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    return _by_columns(a, a.shape), a.new_empty((*a.shape[:-2], min(a.shape[-2:])))


def _lstsq(a: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> tuple[Tensor, ...]:
    driver = (driver or ("gelsy" if a.is_cpu else "gels")).lower()
    rows, columns = a.shape[-2:]
    if rows > columns and driver in ("gelsd", "gelss"):
        raise Refusal(f"{refusals.READS_DATA} (the residuals of lstsq)", 'Use the driver "gels" or "gelsy".')
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    b = b.unsqueeze(-1) if is_vector else b
    batch, real = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.dtype.to_real()
    solution = _by_columns(a, (*batch, max(rows, columns), b.shape[-1]))[..., :columns, :]
    return (
        solution.squeeze(-1) if is_vector else solution,
        a.new_empty((*batch, b.shape[-1]) if rows > columns and driver == "gels" else 0, dtype=real),
        a.new_empty(0 if driver == "gels" else a.shape[:-2], dtype=torch.int64),
        a.new_empty((*a.shape[:-2], min(rows, columns)) if driver in ("gelsd", "gelss") else 0, dtype=real),
    )


def _ctc_loss(log_probs: Tensor, *_: Any) -> tuple[Tensor, None]:
    """The second result is as wide as the longest target. Only the gradient needs it, and finds it on the tape."""
    return log_probs.new_empty(log_probs.shape[1]), None


def _bin_count(bins: Tensor | int) -> int:
    return bins.numel() - 1 if isinstance(bins, Tensor) else bins


def _histogram(x: Tensor, bins: Tensor | int = 100, **_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(_bin_count(bins)), x.new_empty(_bin_count(bins) + 1)


def _counts(x: Tensor, bins: Sequence[Tensor | int], **_: Any) -> Tensor:
    return x.new_empty(list(map(_bin_count, bins)))


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """PyTorch's own refuses float32, which the real kernel takes."""
    if a.ndim == b.ndim:
        groups = a.shape[0] if offs is None else offs.shape[0]
        return a.new_empty((groups, a.shape[-2], b.shape[-1]))
    return a.new_empty((a.shape[-2], b.shape[-1]))


FAKE_KERNELS: dict[str, Callable[..., Any]] = {
    "geqrf": _geqrf,
    "linalg_lstsq": _lstsq,
    "_ctc_loss": _ctc_loss,
    "_sample_dirichlet": lambda alpha, generator=None: alpha.new_empty(alpha.shape),
    "_dirichlet_grad": lambda x, alpha, total: x.new_empty(x.shape),
    "_grouped_mm": _grouped_mm,
    "histogram": _histogram,
    "_histogramdd_bin_edges": lambda x, bins, **_: [x.new_empty(count + 1) for count in bins],
    "_histogramdd_from_bin_cts": _counts,
    "_histogramdd_from_bin_tensors": _counts,
}


def kernel_of(operator: OpOverload) -> Callable[..., Any]:
    """What to call on fake tensors: one of the functions here, or the operator itself."""
    return operator if schemas.declared_writes(operator) else FAKE_KERNELS.get(schemas.name_of(operator), operator)
