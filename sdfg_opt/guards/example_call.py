"""A recorded call without its tensors, from which `save` learns which calls a variant serves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.guards import keys, structure


@dataclasses.dataclass(frozen=True)
class TensorSpec(structure.Leaf):
    """Stands for the tensor at a position of the call's signature."""

    position: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    has_attributes: bool

    @classmethod
    def of(cls, position: int, tensor: Tensor) -> "TensorSpec":
        layout = tuple(tensor.shape), tensor.stride()
        return cls(position, tensor.dtype, tensor.device, *layout, tensor.requires_grad, bool(vars(tensor)))


@dataclasses.dataclass(frozen=True)
class ExampleCall:
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Both hold blanks in place of tensors."""
    tensors: tuple[TensorSpec, ...]
    owned: int
    """How many of them, the first ones, belong to the module."""
    module_tokens: list[Any]
    training: tuple[bool, ...]
    """For each of `module.modules()`."""
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def of(
        cls, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "ExampleCall":
        found, owned = keys.guard_key(module, args, kwargs)
        blanks = {id(tensor): TensorSpec.of(position, tensor) for position, tensor in enumerate(found.tensors)}
        copier = structure.Copier(lambda leaf, _: blanks.get(id(leaf), leaf))
        return cls(
            forward=forward,
            args=copier.copy(args),
            kwargs=copier.copy(kwargs),
            tensors=tuple(blanks.values()),
            owned=owned,
            module_tokens=keys.guard_key(module, (), {})[0].tokens,
            training=tuple(part.training for part in module.modules()),
            grad_enabled=torch.is_grad_enabled(),
            autocast=keys.autocast_types(),
        )
