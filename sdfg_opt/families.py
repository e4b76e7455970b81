"""The variants of a module that share an argument key, and the calls among those that are known to run eagerly."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from torch import nn

from sdfg_opt.export.model import Model
from sdfg_opt.guards.guard_cache import GuardCache
from sdfg_opt.guards.keys import ArgumentKey, Layouts
from sdfg_opt.guards.reads import Difference, StateGuards
from sdfg_opt.guards.recompiles import RecompileReasons
from sdfg_opt.runtime.targets import Target
from sdfg_opt.variants import Compiler, Variant

_MOST_REFUSALS = 32


@dataclasses.dataclass(frozen=True)
class Match:
    """A variant that serves a call, with the call's tensors and the values of its symbols."""

    variant: Variant
    tensors: Sequence[Any]
    values: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Refused:
    """Calls that run eagerly: those for which the guards hold, at these layouts or, for None, at any."""

    cache: GuardCache
    layouts: Layouts | None
    in_pieces: bool
    """Whether values in tensors steer the code, so that the rest is worth compiling."""


@dataclasses.dataclass
class Family:
    """The calls whose arguments differ only in sizes, strides and floats. Their Python state may differ in any way."""

    reasons: RecompileReasons
    variants: tuple[Variant, ...] = ()
    """Oldest first, so that a call which checkpointing repeats gets the variant that it had."""
    refusals: tuple[Refused, ...] = ()
    traces_for: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """By the label of a value, how often its change has needed another trace."""

    def candidates(self, module: nn.Module, arguments: ArgumentKey) -> list[tuple[Variant, list[Any]]]:
        """The variants whose guards on Python state hold, each with the call's tensors."""
        checked = ((variant, variant.traced.cache.check(module, arguments)) for variant in self.variants)
        return [(variant, tensors) for variant, tensors in checked if tensors is not None]

    def compiler_for(self, model: Model, target: Target) -> Compiler | None:
        """That of a variant whose trace has come to the same model, although it read other values."""
        compilers = (variant.compiler for variant in self.variants)
        return next(
            (each for each in compilers if each.target == target and _identity(each.model) == _identity(model)), None
        )

    def refusal(self, module: nn.Module, arguments: ArgumentKey) -> Refused | None:
        """Why this call runs eagerly, if that is known. What fails at two sizes is taken to fail at all."""
        holding = [each for each in self.refusals if each.cache.check(module, arguments) is not None]
        fitting = (each for each in holding if len(holding) > 1 or each.layouts in (None, arguments.layouts))
        return next(fitting, None)

    def refuse(self, guards: StateGuards, layouts: Layouts | None, in_pieces: bool = False) -> Refused:
        refused = Refused(GuardCache(guards), layouts, in_pieces)
        self.refusals = (*self.refusals[1 - _MOST_REFUSALS :], refused)
        return refused

    def nearest(self, module: nn.Module, arguments: ArgumentKey) -> tuple[StateGuards, list[Difference]] | None:
        """The guards of the earlier trace that this call differs least from, and how it differs."""
        caches = [*(each.cache for each in self.refusals), *(variant.traced.cache for variant in self.variants)]
        compared = ((cache.guards, cache.guards.differences(module, arguments)) for cache in reversed(caches))
        return min(compared, key=lambda pair: len(pair[1]), default=None)


def _identity(model: Model) -> Hashable:
    return repr(model), model.vertices, model.recomputed


def first_match(candidates: Sequence[tuple[Variant, list[Any]]]) -> Match | None:
    """The first of the candidates that is known to serve the call's sizes."""
    for variant, tensors in candidates:
        if (values := variant.traced.sizes(tensors)) is not None:
            return Match(variant, tensors, values)
    return None
