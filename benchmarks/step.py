"""The thing that is timed: one forward and one backward pass."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

_TOLERANCE = 1e-3
"""Of a tensor's largest value. Sums over millions of float32 terms differ by their order."""


def distinct_bytes(tensors: Iterable[Tensor], but: Iterable[Tensor] = ()) -> int:
    """The memory that these tensors keep alive, with each storage counted once."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    excluded = {tensor.untyped_storage().data_ptr() for tensor in but}
    return sum(size for address, size in storages.items() if address not in excluded)


class Step:
    """Gradients are returned, not accumulated, so that no contender pays for an addition or a copy."""

    def __init__(self, module: nn.Module, args: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
        self.module, self.args, self.seeds = module, args, seeds
        self.leaves = [tensor for tensor in (*args, *module.parameters()) if tensor.requires_grad]

    def __call__(self) -> list[Tensor]:
        """The outputs, then the gradients."""
        result = self.module(*self.args)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        return [*outputs, *torch.autograd.grad(outputs, self.leaves, self.seeds)]

    def saved_bytes(self) -> int:
        saved: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            self.module(*self.args)
        return distinct_bytes(saved, but=self.module.parameters())

    def fewest_bytes(self) -> int:
        """Forward reads the inputs and writes the outputs. Backward reads their gradients and, for each distinct
        gradient that it writes, one tensor of that size."""
        results = self()
        outputs, gradients = results[: len(self.seeds)], results[len(self.seeds) :]
        inputs = distinct_bytes([*self.args, *self.module.parameters()])
        return inputs + 2 * distinct_bytes(outputs) + 2 * distinct_bytes(gradients)


def seeds_for(module: nn.Module, args: Sequence[Tensor]) -> list[Tensor]:
    """A dense gradient for each output, in that output's layout."""
    with torch.no_grad():
        return [torch.randn_like(output) for output in pytree.tree_leaves(module(*args))]


def check(actual: Sequence[Tensor], expected: Sequence[Tensor], who: str) -> None:
    # A gradient that is zero on paper, such as that of attention's key bias, is all rounding noise.
    noise = 1e-7 * max(tensor.detach().abs().max().item() for tensor in expected)
    for position, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        # Eager rounds after each operator, which in half precision adds up to a few units in the last place.
        allowed = max(_TOLERANCE, 4 * torch.finfo(theirs.dtype).eps) * theirs.detach().abs().max().item() + noise
        difference = (mine.detach() - theirs.detach()).abs().max().item()
        if mine.shape != theirs.shape or not difference <= allowed:
            raise AssertionError(f"{who} differs from eager by {difference:.3g} in result {position}")
