"""Branches on a tensor's value that is cheap to compute from the call's tensors, such as a test of a mask.

The trace takes the side that this call takes. Each later call computes the condition in PyTorch first, and one that
comes out otherwise gets another variant.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.ir import sizes
from sdfg_opt.tracing import refusals, schemas, subtraces
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in

_MOST_CALLS = 32
_MOST_BRANCHES = 16
_COSTLY = ("mm", "conv", "attention", "linalg", "fft", "dist", "embedding")
"""Parts of the names of operators that are not worth running twice."""


@dataclasses.dataclass(frozen=True)
class ValueGuard:
    condition: Trace
    positions: tuple[int, ...]
    """Of its inputs among the call's tensors."""
    outcome: bool
    location: str

    def holds(self, tensors: Sequence[Tensor], symbols: Mapping[Any, int]) -> bool:
        try:
            return _evaluate(self.condition, [tensors[at] for at in self.positions], symbols) == self.outcome
        except (RuntimeError, IndexError):
            # Tracing this call will say what is wrong with it.
            return False


def _evaluate(condition: Trace, inputs: Sequence[Tensor], symbols: Mapping[Any, int]) -> bool:
    pairs = zip(condition.inputs, inputs, strict=True)
    known: dict[str, Any] = {value.name: tensor.item() if value.is_number else tensor for value, tensor in pairs}

    def resolve(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return list(map(resolve, argument))
        if isinstance(argument, sympy.Expr):
            return sizes.substitute(argument, symbols)
        return known[argument.name] if isinstance(argument, Value) else argument

    with torch.no_grad(), torch_private.without_autocast():
        for call in condition.calls:
            arguments = {name: resolve(argument) for name, argument in call.arguments.items()}
            is_stop = call.target == STOP_GRADIENT
            result = arguments["self"] if is_stop else operator.attrgetter(call.target)(torch.ops)(**arguments)
            found = zip(call.results, schemas.tensors_in(result), strict=True)
            known.update((value.name, tensor) for value, tensor in found if value)
    return bool(known[condition.outputs[0].name])


def _is_cheap(call: Call) -> bool:
    is_plain = call.target.startswith("aten.") and not (call.random or call.mutates)
    return call.target == STOP_GRADIENT or (is_plain and not any(part in call.target for part in _COSTLY))


class Branches:
    """Decides the branches of one trace, and collects their guards."""

    def __init__(self, fake_inputs: FakeInputs, outcomes: Sequence[bool] | None) -> None:
        """A trace with symbolic sizes is given the `outcomes` that one with fixed sizes has found."""
        self._fake_inputs, self._outcomes = fake_inputs, outcomes
        self.guards: list[ValueGuard] = []

    def _leading_to(self, truth: Value) -> list[Call]:
        builder, needed, calls = self._fake_inputs.builder, {truth.name}, []
        for call in reversed([*builder.before, *builder.calls]):
            if any(value.name in needed for value in values_in(call.results)):
                needed.update(value.name for value in values_in(call.arguments))
                calls.append(call)
        return calls[::-1]

    def decide(self, truth: Value) -> bool:
        """What the value is in this call. Raises if that is too costly to find out before each call."""
        calls, entries = self._leading_to(truth), self._fake_inputs.inputs
        places = {entry.value.name: position for position, entry in enumerate(entries)}
        inputs = subtraces.captured_by(calls, [truth], ())
        is_cheap = len(calls) <= _MOST_CALLS and all(map(_is_cheap, calls))
        if not (is_cheap and all(value.name in places for value in inputs)):
            raise Refusal(f"{refusals.READS_DATA} that is costly to compute beforehand", refusals.USE_MASKS)
        condition, positions = subtraces.closed(calls, inputs, [truth]), tuple(places[value.name] for value in inputs)
        for earlier in (guard for guard in self.guards if (guard.condition, guard.positions) == (condition, positions)):
            return earlier.outcome
        if len(self.guards) == _MOST_BRANCHES:
            raise Refusal(f"{refusals.READS_DATA} in more than {_MOST_BRANCHES} places", refusals.USE_MASKS)
        if self._outcomes is None:
            with torch_private.without_dispatch_modes():
                outcome = _evaluate(condition, [entries[at].real for at in positions], {})
        elif len(self.guards) < len(self._outcomes):
            outcome = self._outcomes[len(self.guards)]
        else:
            raise Refusal("the code then goes another way")
        self.guards.append(ValueGuard(condition, positions, outcome, refusals.current_line()))
        return outcome
