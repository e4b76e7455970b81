"""Tells whether anybody looks at the gradient of a tensor: by a hook, by `retain_grad`, or by asking for it."""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private


def requested_nodes(device: torch.device) -> set[Any] | None:
    """The nodes whose gradients `autograd.grad` or `backward(inputs=...)` is now asked for; None if it is unknown.

    The engine runs the CPU's nodes on the thread that called it, and those of a GPU on a thread of its own.
    """
    inputs = torch_private.engine_inputs(all_threads=False) if device.type == "cpu" else None
    if inputs is None and (inputs := torch_private.engine_inputs(all_threads=True)) is None:
        return None
    return {item.grad_fn if isinstance(item, Tensor) else item.node for item in inputs}


class Observers:
    """Watches tensors with the history that they have now. It keeps neither them nor their hooks alive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.grad_fn is not None]
        self._tensors = list(map(weakref.ref, tensors))
        self._nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        self._tables: list[weakref.ref[Any]] = []
        for tensor, node in zip(tensors, self._nodes, strict=True):
            # Hooks cannot be listed, but a handle shows the table that later hooks of its kind go into.
            for register in (tensor.register_hook, node.register_prehook, node.register_hook):
                handle = register(print)
                self._tables.append(handle.hooks_dict_ref)
                handle.remove()

    def exist(self, requested: Collection[Any] | None) -> bool:
        """`requested` is what `requested_nodes` has returned in this run of the engine."""
        return (
            any(requested is None or node in requested for node in self._nodes)
            or any(table() for table in self._tables)
            or any(getattr(tensor(), "retains_grad", False) for tensor in self._tensors)
        )
