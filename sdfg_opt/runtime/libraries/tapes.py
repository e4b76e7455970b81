"""Autograd's record of a call of one of PyTorch's operators, and how it gets from the forward to the backward pass.

A plan passes only tensors from step to step. So a step returns a small tensor, a *token*, and whatever it has attached
to that lives as long as the token's storage. The token is saved like any other tensor: it is freed after the backward
pass unless the graph is retained, and checkpointing drops it and makes it again.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from sdfg_opt import torch_private
from sdfg_opt.errors import SdfgOptError

_ATTACHED: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def token_for(value: Any, device: torch.device) -> Tensor:
    """A new token that carries `value`. It has the type of a dropout's seed, and like one is kept from pack hooks."""
    token = torch.zeros(2, dtype=torch.int64, device=device)
    _ATTACHED[token.untyped_storage()] = value
    return token


def attached_to(token: Tensor) -> Any:
    """What `token_for` has attached."""
    try:
        return _ATTACHED[token.untyped_storage()]
    except KeyError:
        raise SdfgOptError(
            "What an operator saved for its gradient is gone, because a hook has replaced a saved tensor by a copy. "
            "Install saved_tensors_hooks around the call, not on the tensors of its grad_fn."
        ) from None


def with_zeros(
    gradients: Mapping[int, Tensor | None], inputs: Sequence[Tensor], device: torch.device | None
) -> list[Tensor]:
    """The gradients with zeros in place of None. With a `device`, a token for the positions of those follows."""
    dense = [torch.zeros_like(inputs[at]) if each is None else each.to_dense() for at, each in gradients.items()]
    omitted = {at for at, each in gradients.items() if each is None}
    return dense if device is None else [*dense, token_for(omitted, device)]


def _is_checkpointing(hooks: tuple[Any, Any] | None) -> bool:
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def saved_tensors_may_be_copied() -> bool:
    """Whether a pack hook is installed that may hand back other tensors than it got, or than it has computed again."""
    hooks = torch_private.saved_tensors_hooks(True)
    return hooks is not None and not _is_checkpointing(hooks)


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _edge(tensor: Tensor | None) -> GradientEdge | None:
    return get_gradient_edge(tensor) if tensor is not None and tensor.requires_grad else None


@dataclasses.dataclass(frozen=True)
class Tape:
    """The ends of a piece of autograd's graph. None stands for a tensor without a gradient."""

    inputs: tuple[GradientEdge | None, ...]
    outputs: tuple[GradientEdge | None, ...]

    @classmethod
    def record(
        cls, function: Callable[[Sequence[Tensor]], list[Tensor]], tensors: Sequence[Tensor], tracked: Collection[int]
    ) -> tuple["Tape", list[Tensor]]:
        """Runs the function with gradients for the `tracked` inputs, and returns its tape and its results."""
        # Checkpointing drops the whole tape with its token. If it packed the tape's tensors too, each use of the tape
        # would run the checkpointed region once more.
        unpacked = _is_checkpointing(torch_private.saved_tensors_hooks(True))
        with (
            torch.enable_grad(),
            saved_tensors_hooks(Tensor.detach, _unchanged) if unpacked else contextlib.nullcontext(),
        ):
            leaves = [tensor.detach().requires_grad_(at in tracked) for at, tensor in enumerate(tensors)]
            inputs, results = tuple(map(_edge, leaves)), function(leaves)
            return cls(inputs, tuple(map(_edge, results))), results

    def gradients(
        self, cotangents: dict[int, Tensor], wanted: Sequence[int], differentiable: bool = False
    ) -> list[Tensor | None]:
        """The gradients of the `wanted` inputs, from the cotangents of some outputs. The tape stays usable."""
        roots = {at: edge for at in cotangents if (edge := self.outputs[at]) is not None}
        leaves = {at: edge for at in wanted if (edge := self.inputs[at]) is not None}
        if not roots or not leaves:
            return [None] * len(wanted)
        found = torch.autograd.grad(
            list(roots.values()),
            list(leaves.values()),
            [cotangents[at] for at in roots],
            retain_graph=True,
            create_graph=differentiable,
            allow_unused=True,
        )
        return list(map(dict(zip(leaves, found, strict=True)).get, wanted))

    def reversed(self, cotangents: dict[int, Tensor], wanted: Sequence[int]) -> "Tape":
        """The tape of `gradients`. Its inputs are this one's, followed by the cotangents."""
        with torch.enable_grad():
            leaves = {at: tensor.detach().requires_grad_() for at, tensor in cotangents.items()}
            found = self.gradients(leaves, wanted, differentiable=True)
            dense = [None if gradient is None else gradient.to_dense() for gradient in found]
            return Tape((*self.inputs, *map(_edge, leaves.values())), tuple(map(_edge, dense)))
