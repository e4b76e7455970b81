"""Keeps prepared weights until one of the tensors that they come from changes.

By default every byte of those tensors is compared with a copy in each call, so no edit goes unseen. A frozen module
trusts PyTorch's version counters instead.
"""

import ctypes
import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from sdfg_opt import torch_private
from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.libraries.convolutions import with_usual_strides

_SAMPLE_BYTES = 256
_WORTH_THREADS = 1 << 20
"""The bytes from which tensors are compared on all of PyTorch's threads."""

Prepare = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclasses.dataclass(frozen=True)
class _Entry:
    stamp: list[Any]
    """What the sources are compared with."""
    held: list[Any]
    """While these are alive, no other tensor gets an identity or an address that is in the stamp."""
    results: list[Tensor]
    windows: Sequence[memoryview] = ()
    samples: bytes = b""
    """Views of the sources' first bytes, which are valid while the stamp is the same, and what they showed."""


_KEPT: dict[int, dict[str, _Entry]] = {}
"""By the weight's `id`, and then by the recipe."""


def _entries_of(weights: Tensor) -> dict[str, _Entry]:
    if (entries := _KEPT.get(id(weights))) is None:
        entries = _KEPT[id(weights)] = {}
        weakref.finalize(weights, _KEPT.pop, id(weights), None)
    return entries


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Drop what was prepared from an optimizer's parameters. A fused optimizer counts no new versions."""
    if _KEPT:
        changed = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for weights, recipes in list(_KEPT.items()):
            held = (id(tensor) for entry in list(recipes.values()) for tensor in entry.held)
            if weights in changed or not changed.isdisjoint(held):
                recipes.clear()


register_optimizer_step_post_hook(_after_step)


def _fold(sources: Sequence[Tensor], epsilon: float | None) -> list[Tensor]:
    if epsilon is None:
        return [sources[0]]
    weights, *bias, scale, shift, mean, variance = sources
    factor = scale * torch.rsqrt(variance + epsilon)
    return [weights * factor.view(-1, *[1] * (weights.ndim - 1)), (sum(bias) - mean) * factor + shift]


def _for_winograd(weights: Tensor) -> Tensor:
    """Transform 3x3 taps to 4x4. With the taps outermost, each sum runs over contiguous memory."""
    weights = weights.permute(2, 3, 0, 1).contiguous()
    for axis in (1, 0):
        a, b, c = weights.unbind(axis)
        weights = torch.stack([a, (a + c + b) * 0.5, (a + c - b) * 0.5, c], axis)
    return weights.permute(2, 3, 0, 1)


def _pack(weights: Tensor, geometry: dict[str, Any], example: list[int]) -> Tensor:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled and all(example)):
        return weights
    details = (geometry[name] for name in ("pads", "strides", "dilations", "group"))
    return torch_private.pack_convolution_weights(with_usual_strides(weights), *details, example)


def _in_panels(weights: Tensor, stored: Layout, shape: Sequence[int], steps: Sequence[int], start: int) -> Tensor:
    """The elements at these steps in weights that lie as `stored`. The last panel may reach past them, to zeros."""
    size = stored.bytes // stored.dtype.itemsize
    flat = (weights if stored.describes(weights) else stored.copy_of(weights)).as_strided((size,), (1,))
    end = start + 1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))
    flat = torch.nn.functional.pad(flat, (0, end - size)) if end > size else flat
    return flat[start:].as_strided(shape, steps)


def _fingerprint(tensor: Tensor, size: int) -> bytes | Tensor:
    """The `size` bytes at a tensor's address: a copy if they are few, else a view of them as words."""
    if size < _WORTH_THREADS or size % 8 or tensor.data_ptr() % 8 or tensor.storage_offset() * tensor.itemsize % 8:
        return ctypes.string_at(tensor.data_ptr(), size)
    return tensor.detach().as_strided((size // tensor.itemsize,), (1,)).view(torch.int64)


def _is_same(now: bytes | Tensor, then: bytes | Tensor) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return torch.equal(now, then)
    return type(now) is type(then) and now == then


def _by_contents(prepare: Prepare, recipe: str, sizes: Sequence[int], sources: Sequence[Tensor]) -> list[Tensor]:
    """Prepare again if any bit differs. On a GPU, always: the answer would have to be waited for."""
    if not sources[0].is_cpu:
        return prepare(sources)
    entries, contents = _entries_of(sources[0]), list(map(_fingerprint, sources, sizes))
    if (entry := entries.get(recipe)) is None or not all(map(_is_same, contents, entry.stamp)):
        copies = [part.clone() if isinstance(part, Tensor) else part for part in contents]
        entry = entries[recipe] = _Entry(copies, [], prepare(sources))
    return entry.results


def _by_versions(prepare: Prepare, recipe: str, sampled: Sequence[int], sources: Sequence[Tensor]) -> list[Tensor]:
    """Prepare again after a change that PyTorch tracks, or on the CPU one within the first `sampled` bytes."""
    # A CUDA graph must see the preparation in order to repeat it, and another stream might not wait for it.
    on_gpu = sources[0].is_cuda
    if on_gpu and torch.cuda.is_current_stream_capturing():
        return prepare(sources)
    try:
        addresses = list(map(Tensor.data_ptr, sources))
        stamp: list[Any] = [list(map(id, sources)), addresses, list(map(torch_private.version_of, sources))]
    except RuntimeError:
        # Tensors made in inference mode count no versions.
        return prepare(sources)
    if on_gpu:
        stamp.append(torch.cuda.current_stream(sources[0].device))
    entries = _entries_of(sources[0])
    entry = entries.get(recipe)
    # Training counts no version for the running statistics, and neither does an edit through `.data`.
    if entry is None or entry.stamp != stamp or b"".join(entry.windows) != entry.samples:
        held = [tensor for tensor in sources if tensor is not sources[0]], map(Tensor.untyped_storage, sources)
        places = () if on_gpu else zip(addresses, sampled, strict=True)
        windows = [memoryview((ctypes.c_char * size).from_address(address)) for address, size in places if size]
        entry = entries[recipe] = _Entry(stamp, [*held[0], *held[1]], prepare(sources), windows, b"".join(windows))
    return entry.results


def until_changed(prepare: Prepare, recipe: str, taken: Sequence[Layout]) -> Prepare:
    """`prepare`, which now runs only after a change of its sources that a frozen module notices."""
    sampled = [layout.bytes if len(layout.shape) == 1 else min(layout.bytes, _SAMPLE_BYTES) for layout in taken]
    return functools.partial(_by_versions, prepare, recipe, sampled)


def keeper(
    taken: Sequence[tuple[str, Layout]],
    layouts: Sequence[Layout],
    epsilon: float | None = None,
    packed: dict[str, Any] | None = None,
    example: Sequence[int] = (),
    frozen: bool = False,
    panels: dict[str, Any] | None = None,
) -> Prepare:
    """The function from the weights, the bias and the normalization's tensors to the prepared weights and bias."""
    recipe = json.dumps([str(taken), str(layouts), epsilon, packed, frozen, panels])
    stored = Layout(layouts[0].dtype, tuple(panels["shape"]), tuple(panels["strides"])) if panels else layouts[0]

    def prepare(sources: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            parts = _fold(sources, epsilon)
            if parts[0].shape != stored.shape:
                parts[0] = _for_winograd(parts[0]).reshape(stored.shape)
            if panels:
                parts[0] = _in_panels(parts[0], stored, layouts[0].shape, panels["steps"], panels["start"])
            results = [layout.copy_of(part) for layout, part in zip(layouts, parts, strict=True)]
            return [_pack(results[0], packed, list(example)), *results[1:]] if packed else results

    if not frozen:
        return functools.partial(_by_contents, prepare, recipe, [layout.bytes for _, layout in taken])
    return until_changed(prepare, recipe, [layout for _, layout in taken])
