"""The thing that is timed: one forward and one backward pass."""

import copy
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

_TOLERANCE = 1e-3
"""Of a tensor's largest value. Sums over millions of float32 terms differ by their order."""
_JITTER = 2e-6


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
        outputs = [result] if isinstance(result, Tensor) else pytree.tree_leaves(result)
        return [*outputs, *torch.autograd.grad(outputs, self.leaves, self.seeds)]

    def in_float32(self) -> list[Tensor]:
        """The exact results of a workload in half precision."""
        args = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in self.args]
        return Step(copy.deepcopy(self.module).float(), args, [seed.float() for seed in self.seeds])()

    def in_float64(self) -> list[Tensor]:
        """With the parameters moved by a few of float32's roundings, which shows how much those can matter."""
        module, generator = copy.deepcopy(self.module).double(), torch.Generator().manual_seed(0)
        for parameter in module.parameters():
            parameter.data *= 1 + _JITTER * torch.randn(parameter.shape, generator=generator).to(parameter)
        args = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in self.args]
        return Step(module, args, [seed.double() for seed in self.seeds])()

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


def _distances(results: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    return torch.stack([(mine.detach() - theirs.detach()).norm() for mine, theirs in zip(results, exact, strict=True)])


def _as_accurate(actual: Sequence[Tensor], expected: Sequence[Tensor], exact: Sequence[Tensor]) -> bool:
    """In a deep network, rounding moves some values across a kink, and that changes gradients by up to a percent.
    Which values is chance, so each result may be a few times as far from float64 as eager's worst is. Eager in
    channels-last needs these margins against eager itself.
    """
    norms = torch.stack([tensor.detach().norm() for tensor in exact])
    mine, eagers = _distances(actual, exact), _distances(expected, exact)
    worst = torch.where(eagers < 0.01 * norms, eagers / norms, 0).max()
    return bool((mine <= torch.maximum(5 * worst * norms, 10 * eagers)).all())


def check(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    who: str,
    exact: Callable[[], list[Tensor]] | None = None,
    reference: str = "eager",
) -> None:
    """Where the two differ, the `exact` results decide whether that is eager's rounding as much as ours."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        raise AssertionError(f"{who} differs from {reference} in the shapes of its results")
    # A gradient that is zero on paper, such as that of attention's key bias, is all rounding noise.
    noise = 1e-7 * max(tensor.detach().abs().max().item() for tensor in expected)
    for position, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        allowed = _TOLERANCE * theirs.detach().abs().max().item() + noise
        difference = (mine.detach() - theirs.detach()).abs().max().item()
        if not difference <= allowed:
            if exact and _as_accurate(actual, expected, exact()):
                return
            raise AssertionError(f"{who} differs from {reference} by {difference:.3g} in result {position}")
