"""Finds the variants that a loader's batches use, and their inputs, without touching the model or the batches."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from sdfg_opt import variants
from sdfg_opt.decorator import _dispatcher as dispatcher_of
from sdfg_opt.guards.structure import OWN_ATTRIBUTE
from sdfg_opt.tools.cloned_inputs import ClonedCall, clone_call
from sdfg_opt.variants import Variant

_MOST_SIZES = 3
"""How many sets of sizes a dynamic build is tuned for. The commonest are taken."""


@dataclasses.dataclass(frozen=True)
class Sample:
    """The inputs of one call of a variant."""

    values: tuple[int, ...]
    """The values of the symbolic sizes."""
    inputs: Sequence[Tensor]


def _sharing_variants(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ClonedCall:
    """Clone a call, but let the clone use and add to the original's variants."""
    cloned = clone_call(module, args, kwargs)
    for original, copy in zip(module.modules(), cloned.module.modules(), strict=True):
        if hasattr(original, "reset_sdfg"):
            vars(copy)[OWN_ATTRIBUTE] = dispatcher_of(original)
    return cloned


def _arguments(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}


def collect(
    module: nn.Module, batches: Iterable[Any], count: int, collect_fn: Callable[[Any], Any] | None
) -> dict[Variant, list[Sample]]:
    """Run `count` batches through clones of the module, and return samples for each variant that ran."""
    found: dict[Variant, dict[tuple[int, ...], Sample]] = {}
    calls: collections.Counter[tuple[Variant, tuple[int, ...]]] = collections.Counter()

    def listen(variant: Variant, values: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        calls[variant, values] += 1
        found.setdefault(variant, {}).setdefault(values, Sample(values, [tensor.detach() for tensor in inputs]))

    taken = 0
    for batch in itertools.islice(batches, count):
        taken += 1
        args, kwargs = _arguments(collect_fn(batch) if collect_fn else batch)
        cloned = _sharing_variants(module, args, kwargs)
        try:
            with variants.listening(listen):
                cloned.module(*cloned.args, **cloned.kwargs)
        except Exception as error:
            error.add_note(
                f"`tune` passed batch {taken} as {len(args)} positional and {len(kwargs)} keyword arguments. "
                "`collect_fn` can make other arguments of a batch."
            )
            raise
    if not taken:
        raise ValueError("The data loader gave no batch. If it is an iterator, it may have been used up.")
    return {
        variant: sorted(samples.values(), key=lambda sample: -calls[variant, sample.values])[:_MOST_SIZES]
        for variant, samples in found.items()
    }
