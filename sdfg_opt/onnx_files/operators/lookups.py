"""Gathers and scatters. ONNX counts a negative index from the end."""

import math
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import along, axis_of, operator, single
from sdfg_opt.onnx_files.values import require

_REDUCTIONS = {"add": "sum", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, extent: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + extent, indices)


@operator("Gather", scalars="indices")
def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    picked = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError(f"it indexes {batch_dims + indices.shape[-1]} dimensions of {x.ndim}")
    batches = [torch.arange(x.shape[axis]).reshape(along(axis, indices.ndim - 1)) for axis in range(batch_dims)]
    return torch.ops.aten.index.Tensor(x, [*batches, *indices.long().unbind(-1)])


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    require(reduction in _REDUCTIONS and x.dtype is not torch.bool, f"it scatters with the reduction {reduction!r}")
    if reduction == "mean" and not x.is_floating_point():
        # The sum must not wrap around.
        require(x.dtype.itemsize < 8, "it scatters means of 64-bit integers")
        return x.long().scatter_reduce(axis, indices, updates.long(), "mean").to(x.dtype)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, axis, _from_start(indices, x.shape[axis]), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    """As a scatter of rows. A coordinate out of range makes a row out of range."""
    depth = indices.shape[-1]
    rows, valid = torch.zeros(indices.shape[:-1], dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for axis in range(depth):
        coordinate = _from_start(indices.select(-1, axis), x.shape[axis])
        rows, valid = rows * x.shape[axis] + coordinate, valid & (coordinate >= 0) & (coordinate < x.shape[axis])
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.shape[1])
    rows = torch.where(valid, rows, -1).reshape(rows.numel(), 1).expand(updates.shape)
    return _scatter(table, 0, rows, updates, reduction).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    positions = torch.arange(update.shape[axis]).reshape(along(axis, update.ndim))
    if starts is not None:
        positions = positions + starts.reshape(along(0, update.ndim))
    if {"circular": True, "linear": False}[mode]:
        positions = positions.remainder(cache.shape[axis])
    return cache.scatter(axis, positions.expand(update.shape), update)


@operator("OneHot", by_value="depth", fixed="indices values")
def one_hot(indices: Tensor, depth: Any, values: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    depth = single(depth)
    depth = int(depth) if isinstance(depth, float) else depth
    classes = (_from_start(indices, depth) if opset >= 11 else indices.long()).unsqueeze(axis)
    return torch.where(classes == torch.arange(depth).reshape(along(axis, classes.ndim)), values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    times = torch.arange(x.shape[time_axis]).reshape(along(time_axis, x.ndim))
    lengths = lengths.long().reshape(along(batch_axis, x.ndim))
    return x.gather(time_axis, torch.where(times < lengths, lengths - 1 - times, times).expand(x.shape))
