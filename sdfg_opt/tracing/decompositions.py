"""ATen operators that are traced as the simpler ones that they are composed of.

A decomposition takes the operator's arguments, after its fake kernel has accepted them, and may return
`NotImplemented`. Its gradient is that of its parts. So PyTorch's own serves only where that is eager's gradient, at
zeros and ties too, and the others are written here.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.onnx_impls.registry import body_for
from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import schemas
from sdfg_opt.tracing.operand_checks import expands

Decomposition = Callable[..., Any]
AnyDecomposition = TypeVar("AnyDecomposition", bound=Decomposition)
aten = torch.ops.aten

_FROM_PYTORCH = (
    "addr affine_grid_generator block_diag deg2rad diag_embed dist heaviside linalg_cross linspace logspace mvlgamma "
    "rad2deg rot90 trace tril_indices triu_indices"
)
_COPIED_VIEWS = "alias diagonal expand permute split_with_sizes squeeze t transpose unbind unfold unsqueeze"
PYTORCHS = frozenset(_FROM_PYTORCH.split())
OURS: dict[str, Decomposition] = {}


def decomposition_of(operator: OpOverload) -> Decomposition | None:
    """The operator's decomposition, unless a user's body takes its place."""
    name = schemas.name_of(operator)
    found = torch_private.decompositions.get(operator) if name in PYTORCHS else OURS.get(name)
    return None if found is None or body_for(str(operator)) else found


def _decomposes(name: str) -> Callable[[AnyDecomposition], AnyDecomposition]:
    def register(function: AnyDecomposition) -> AnyDecomposition:
        OURS[name] = function
        return function

    return register


for _name in _COPIED_VIEWS.split():
    OURS[f"{_name}_copy"] = getattr(aten, _name)
OURS["narrow_copy"] = torch.narrow
OURS["view_copy"] = lambda x, size: x.reshape(size) if isinstance(size, Sequence) else NotImplemented
OURS["vdot"] = lambda x, y: (x.conj() * y).sum(dtype=x.dtype)
OURS["take"] = lambda x, index: aten.index(x.reshape(-1), [index])


def _widened(x: Tensor) -> Tensor:
    """The tensor as a float of at least 32 bits."""
    return x if x.dtype in (torch.float32, torch.float64) or x.is_complex() else x.float()


def _places(flags: Tensor) -> tuple[Tensor, Tensor]:
    """For each of a mask's elements, in one row, how many before it are set. Also how many are set in all."""
    counts = flags.reshape(-1).long()
    return counts.cumsum(0) - counts, counts.sum()


@_decomposes("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places, count = _places(mask)
    torch_private.assert_async(count <= source.numel(), "masked_scatter: the source has fewer elements than the mask")
    if source.numel() == 0:
        return torch.where(mask, source.sum(dtype=x.dtype), x)
    return torch.where(mask, source.take(places.clamp(max=source.numel() - 1)).view(x.shape), x)


@_decomposes("index_put")
def _put_through_a_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """`x[:, mask] = values`, with one value for all that is selected or with one for each."""
    axis, mask = len(indices) - 1, indices[-1]
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in indices[:-1]):
        return NotImplemented
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    rank = axis + 1 + len(after)
    if values.ndim > rank or not mask.ndim:
        return NotImplemented
    mask, values = mask.to(x.device), values.to(x.device).view((*[1] * (rank - values.ndim), *values.shape))
    count = values.shape[axis]
    if not expands(values.shape, (*before, count, *after)):
        raise RuntimeError(f"shape mismatch: values of shape {tuple(values.shape)} do not fit what the mask selects")
    if count == 1:
        return _masked(x, axis, mask, values.unflatten(axis, [1] * mask.ndim), accumulate)
    places, selected = _places(mask)
    torch_private.assert_async(selected == count, "shape mismatch: the values are not as many as the mask selects")
    # The sum over no values is there to be read, and is never selected.
    values = values.sum(axis, True, dtype=x.dtype) if count == 0 else values
    values = values.index_select(axis, places.clamp(max=values.shape[axis] - 1))
    return _masked(x, axis, mask, values.unflatten(axis, mask.shape), accumulate)


def _masked(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    mask = mask.view((*mask.shape, *[1] * (x.ndim - axis - mask.ndim)))
    return torch.where(mask, x + values if accumulate else values, x)


@_decomposes("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(x.shape)


@_decomposes("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Any:
    table, source = torch.atleast_1d(x, source)
    if reduce == "prod" or source.ndim != table.ndim:
        return NotImplemented
    index = index.long().view(index.numel(), *[1] * (table.ndim - 1 - dim % table.ndim)).expand(source.shape)
    return table.scatter_reduce(dim, index, source, reduce, include_self=include_self).view(x.shape)


def _max_unpool(x: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    planes = x.flatten(-len(size))
    zeros = x.new_zeros((*planes.shape[:-1], math.prod(size)))
    return zeros.scatter(-1, indices.flatten(-len(size)), planes).unflatten(-1, size)


OURS["max_unpool2d"] = OURS["max_unpool3d"] = _max_unpool


@_decomposes("addbmm")
def _addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes("_trilinear")
def _bilinear(left: Tensor, weight: Tensor, right: Tensor, *layout: Any) -> Any:
    """The case that `F.bilinear` is."""
    if list(map(list, layout[:4])) != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    pairs = (left[:, :, None] * right[:, None, :]).flatten(1)
    return pairs @ weight.flatten(1).T


@_decomposes("_weight_norm_interface")
def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Any:
    others = [axis for axis in range(v.ndim) if axis != dim]
    if g.numel() != v.shape[dim]:
        return NotImplemented
    direction = _widened(v)
    squares = direction * direction
    norm = (squares.sum(others, keepdim=True) if others else squares).sqrt()
    return direction * (g.reshape(norm.shape) / norm), norm.view(g.shape)


@_decomposes("renorm")
def _renorm(x: Tensor, p: Any, dim: int, maxnorm: Any) -> Any:
    x, others = _widened(x), [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    norm = torch.linalg.vector_norm(x, p, others, keepdim=True)
    return x * torch.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1)


@_decomposes("_euclidean_dist")
def _euclidean_distances(x1: Tensor, x2: Tensor) -> Tensor:
    """What `cdist` does for many points. A distance of zero passes no gradient."""
    squares = (x1 * x1).sum(-1, keepdim=True) + (x2 * x2).sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    return torch.where(squares <= 0, 0, torch.where(squares <= 0, 1, squares).sqrt())


@_decomposes("multi_margin_loss")
def _multi_margin_loss(x: Tensor, target: Tensor, p: Any, margin: Any, weight: Tensor | None, reduction: int) -> Tensor:
    scores, labels = torch.atleast_2d(_widened(x)), target.reshape(-1, 1)
    excess = (margin - scores.gather(1, labels) + scores).relu()
    excess = excess if p == 1 else excess * excess
    losses = torch.where(torch.arange(scores.shape[1], device=x.device) == labels, 0, excess).mean(1)
    losses = losses if weight is None else losses * weight.reshape(-1)[labels[:, 0]]
    if reduction == 0:
        return losses if x.ndim == 2 else losses.view(target.shape)
    return losses.mean() if reduction == 1 else losses.sum()


def _window(
    shape: Callable[..., Tensor], length: int, periodic: bool = True, *weights: float, device: Any, **_: Any
) -> Tensor:
    """`shape` gives the window from positions that run from 0 to 1."""
    at = torch.arange(length, dtype=torch.float64, device=device)
    return torch.ones_like(at) if length == 1 else shape(at / (length if periodic else length - 1), *weights)


def _hamming(at: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * (2 * math.pi * at).cos()


OURS["hamming_window"] = functools.partial(_window, _hamming)
OURS["hann_window"] = functools.partial(_window, lambda at: _hamming(at, 0.5, 0.5))
OURS["blackman_window"] = functools.partial(_window, lambda at: _hamming(at, 0.42, 0.5) + _hamming(2 * at, 0, -0.08))
OURS["bartlett_window"] = functools.partial(_window, lambda at: 1 - (2 * at - 1).abs())


@_decomposes("fft_fftfreq")
def _frequencies(n: int, d: float, *, device: Any, **_: Any) -> Tensor:
    at = torch.arange(n, dtype=torch.float64, device=device)
    return torch.where(at < (n + 1) // 2, at, at - n) / (n * d)


@_decomposes("fft_rfftfreq")
def _positive_frequencies(n: int, d: float, *, device: Any, **_: Any) -> Tensor:
    return torch.arange(n // 2 + 1, dtype=torch.float64, device=device) / (n * d)
