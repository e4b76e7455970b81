"""Tells whether anybody looks at the gradient of a tensor: by a hook, by `retain_grad`, or by asking for it."""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private


def requested_nodes(device: torch.device) -> set[int] | None:
    """The keys of the nodes that `autograd.grad` or `backward(inputs=...)` is now asked for; None if it is unknown.

    The engine runs the CPU's nodes on the thread that called it, and those of a GPU on a thread of its own.
    """
    inputs = torch_private.engine_inputs(all_threads=False) if device.type == "cpu" else None
    if inputs is None and (inputs := torch_private.engine_inputs(all_threads=True)) is None:
        return None
    nodes = (item.grad_fn if isinstance(item, Tensor) else item.node for item in inputs)
    return {id(node.metadata) for node in nodes if node is not None}


class Observers:
    """Watches tensors with the history that they have now. It keeps no tensor, node or hook alive."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.grad_fn is not None]
        self._tensors = list(map(weakref.ref, tensors))
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        self._metadata = [node.metadata for node in nodes]
        """A node's own dictionary, whose address is its key. A node of C++ has no weak reference."""
        self._tables: list[tuple[weakref.ref[Any], int]] = []
        """Each table of hooks, and how many it has had from the start."""
        for tensor, node in zip(tensors, nodes, strict=True):
            # Hooks cannot be listed, but a handle shows the table that later hooks of its kind go into.
            for register in (tensor.register_hook, node.register_prehook, node.register_hook):
                handle = register(print)
                handle.remove()
                self._tables.append((handle.hooks_dict_ref, len(handle.hooks_dict_ref())))

    def are_requested(self, requested: Collection[int] | None) -> bool:
        return any(requested is None or id(metadata) in requested for metadata in self._metadata)

    def exist(self, requested: Collection[int] | None) -> bool:
        """Whether anybody looks. `requested` is what `requested_nodes` has returned in this run of the engine."""
        return (
            self.are_requested(requested)
            or any(len(table() or ()) > count for table, count in self._tables)
            or any(getattr(tensor(), "retains_grad", False) for tensor in self._tensors)
        )
