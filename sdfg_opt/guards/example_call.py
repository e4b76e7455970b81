"""A recorded call without its tensors, from which `save` learns which calls a variant serves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.guards import keys, structure


@dataclasses.dataclass(frozen=True)
class TensorSpec(structure.Leaf):
    """The type and layout of the tensor at a position of a call."""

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
    """A call's arguments and modes, with specs in place of its tensors."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """Both hold blanks in place of tensors."""
    tensors: tuple[TensorSpec | None, ...]
    """All of the call's, with None for those of the module that the trace does not read."""
    given: slice
    """Which of them are the arguments'."""
    training: tuple[bool, ...]
    """For each of `module.modules()`."""
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @classmethod
    def of(
        cls,
        forward: Callable[..., Any],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor | None],
        given: slice,
    ) -> "ExampleCall":
        specs = tuple(None if tensor is None else TensorSpec.of(at, tensor) for at, tensor in enumerate(tensors))
        by_identity = dict(zip(map(id, tensors[given]), specs[given], strict=True))
        copier = structure.Copier(lambda leaf, _: by_identity.get(id(leaf), leaf))
        return cls(
            forward=forward,
            args=copier.copy(args),
            kwargs=copier.copy(kwargs),
            tensors=specs,
            given=given,
            training=tuple(part.training for part in module.modules()),
            grad_enabled=torch.is_grad_enabled(),
            autocast=keys.autocast_types(),
        )
