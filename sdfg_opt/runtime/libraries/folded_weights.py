"""Keeps a convolution's prepared weights until one of the tensors that they come from changes."""

import ctypes
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from sdfg_opt import torch_private
from sdfg_opt.runtime.layouts import Layout

_SAMPLE_BYTES = 256
_KEPT: dict[int, dict[str, tuple[list[Any], list[Any], list[Tensor]]]] = {}
"""By the weight's `id` and then by the recipe: a stamp, what keeps that stamp unique, and the results."""


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer changes its parameters without counting a new version, and so may one from elsewhere."""
    if _KEPT:
        changed = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for weights, recipes in list(_KEPT.items()):
            if any(
                weights in changed or not changed.isdisjoint(map(id, held)) for _, held, _ in list(recipes.values())
            ):
                recipes.clear()


register_optimizer_step_post_hook(_after_step)


def _fold(sources: Sequence[Tensor], epsilon: float | None) -> list[Tensor]:
    if epsilon is None:
        return [sources[0]]
    weights, *bias, scale, shift, mean, variance = sources
    factor = scale * torch.rsqrt(variance + epsilon)
    return [weights * factor.view(-1, *[1] * (weights.ndim - 1)), (sum(bias) - mean) * factor + shift]


def _for_winograd(weights: Tensor) -> Tensor:
    for axis in (3, 2):
        a, b, c = weights.unbind(axis)
        weights = torch.stack([a, (a + c + b) * 0.5, (a + c - b) * 0.5, c], axis)
    return weights


def _pack(weights: Tensor, geometry: dict[str, Any], example: list[int]) -> Tensor:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and all(example)):
        return weights
    details = (geometry[name] for name in ("pads", "strides", "dilations", "group"))
    return torch_private.pack_convolution_weights(weights, *details, example)


def keeper(
    taken: Sequence[tuple[str, Layout]],
    layouts: Sequence[Layout],
    epsilon: float | None = None,
    packed: dict[str, Any] | None = None,
    example: Sequence[int] = (),
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """The function from the weights, the bias and the normalization's tensors to the prepared weights and bias."""
    compared = [layout.bytes if len(layout.shape) == 1 else min(layout.bytes, _SAMPLE_BYTES) for _, layout in taken]
    recipe = json.dumps([[name for name, _ in taken], str(layouts), epsilon, packed])

    def prepare(sources: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            parts = _fold(sources, epsilon)
            if parts[0].shape != layouts[0].shape:
                parts[0] = _for_winograd(parts[0])
            results = [layout.copy_of(part) for layout, part in zip(layouts, parts, strict=True)]
            return [_pack(results[0], packed, list(example)), *results[1:]] if packed else results

    def kept(sources: Sequence[Tensor]) -> list[Tensor]:
        # A CUDA graph must see the preparation in order to repeat it, and another stream might not wait for it.
        on_gpu = sources[0].is_cuda
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return prepare(sources)
        try:
            stamp: list[Any] = [(id(tensor), tensor.data_ptr(), torch_private.version_of(tensor)) for tensor in sources]
        except RuntimeError:
            # Tensors made in inference mode count no versions.
            return prepare(sources)
        if on_gpu:
            stamp.append(torch.cuda.current_stream(sources[0].device))
        else:
            # Training counts no version for the running statistics, and neither does an edit through `.data`.
            stamp += [ctypes.string_at(mark[1], size) for mark, size in zip(stamp, compared, strict=True)]
        if (recipes := _KEPT.get(id(sources[0]))) is None:
            recipes = _KEPT[id(sources[0])] = {}
            weakref.finalize(sources[0], _KEPT.pop, id(sources[0]), None)
        if (entry := recipes.get(recipe)) is None or entry[0] != stamp:
            # While these are alive, no other tensor gets their identity or their address.
            held = [*sources[1:], *(tensor.untyped_storage() for tensor in sources)]
            entry = recipes[recipe] = stamp, held, prepare(sources)
        return entry[2]

    return kept
