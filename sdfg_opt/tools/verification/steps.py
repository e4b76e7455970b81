"""Runs one training step on a cloned call, and collects its outputs, gradients and mutated state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.guards.structure import Copier, Path
from sdfg_opt.tools.cloned_inputs import ClonedCall, tensors_in

GRADIENT = "gradient of "
Results = dict[str, Any]
"""By name: tensors, numbers, and None for a gradient that does not exist."""


@dataclasses.dataclass
class Seeds:
    """The cotangents of the outputs. The first step draws them, and the others get the same."""

    chosen: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    change: Callable[[Tensor], Tensor] = torch.clone

    def of(self, name: str, output: Tensor) -> Tensor:
        if name not in self.chosen or self.chosen[name].shape != output.shape:
            generator = torch.Generator().manual_seed(len(self.chosen))
            with torch_private.without_dispatch_modes():
                self.chosen[name] = torch.randn(output.shape, generator=generator, device="cpu").to(output.dtype)
        return torch.empty_like(output).copy_(self.change(self.chosen[name]))


def _outputs(result: Any) -> Results:
    found: Results = {}

    def note(leaf: Any, path: Path) -> Any:
        name = ".".join(map(str, path))
        if isinstance(leaf, Tensor | int | float) and found.setdefault(name, leaf) is not leaf:
            found[f"{name} ({len(found)})"] = leaf
        return leaf

    Copier(note).copy(result, ("output",))
    return found


def _gradients(outputs: Results, leaves: Mapping[str, Tensor], seeds: Seeds) -> Results:
    roots = {name: value for name, value in outputs.items() if isinstance(value, Tensor) and value.requires_grad}
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not (roots and wanted):
        return {}
    given = [seeds.of(name, root) for name, root in roots.items()]
    # Autograd's own threads would know neither the watcher nor that this run is eager.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(list(roots.values()), list(wanted.values()), given, allow_unused=True)
    return {GRADIENT + name: gradient for name, gradient in zip(wanted, gradients, strict=True)}


def step(cloned: ClonedCall, seeds: Seeds | None) -> Results:
    """Run a call and, with `seeds`, its backward pass.

    A parameter or an argument is a result only if the call writes to it.
    """
    state = tensors_in(cloned.module) | tensors_in(cloned.args, "argument") | tensors_in(cloned.kwargs, "argument")
    before = {name: tensor.detach().clone() for name, tensor in state.items()}
    outputs = _outputs(cloned.module(*cloned.args, **cloned.kwargs))
    gradients = _gradients(outputs, cloned.owned | cloned.given, seeds) if seeds else {}
    buffers = dict(cloned.module.named_buffers())
    after = {
        f"{'buffer ' if name in buffers else ''}{name}": tensor.detach()
        for name, tensor in (state | tensors_in(cloned.module)).items()
        if name in buffers or name not in before or not _is_unchanged(tensor, before[name])
    }
    return outputs | after | gradients


def _is_unchanged(tensor: Tensor, old: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return True
    return tensor.shape == old.shape and bool(((tensor == old) | ((tensor != tensor) & (old != old))).all())
