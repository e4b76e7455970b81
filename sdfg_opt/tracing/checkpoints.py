"""Finds the calls that `torch.utils.checkpoint` would make again in the backward pass."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.utils.checkpoint import checkpoint

from sdfg_opt import torch_private
from sdfg_opt.ir import dtypes
from sdfg_opt.tracing import state, subtraces
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.traversal import values_in

CHECKPOINT = "sdfg_opt.checkpoint"
"""The target of a call that returns `self`, which a region has computed. Recomputation does not go back past it."""

_CODE = inspect.unwrap(checkpoint).__code__


class Regions:
    """Which values of a trace are computed in which call of `checkpoint`."""

    def __init__(self) -> None:
        self._current: Any = None
        self._count = 0
        self._numbers: dict[str, int] = {}
        self.modes: dict[int, Any] = {}
        """By identity, the dispatch modes that have been on, among them those of selective checkpointing."""

    def note(self, call: Call) -> None:
        """Note a call that is made now. Of nested regions the outermost counts, as it keeps none of their inputs."""
        frames = [frame for frame, _ in state.frames() if frame.f_code is _CODE]
        if call.target == STOP_GRADIENT:
            number = self._numbers.get(call.arguments["self"].name)
        elif frames:
            self._count += frames[-1] is not self._current
            self._current, number = frames[-1], self._count
        else:
            self._current = number = None
        if number is not None:
            self._numbers.update((value.name, number) for value in values_in(call.results))

    def computes(self, value: Value) -> bool:
        return value.name in self._numbers

    def number_of(self, call: Call) -> int | None:
        return next((self._numbers.get(value.name) for value in values_in(call.results)), None)

    def adopt(self, call: Call, like: Call) -> None:
        """Put a call into the region of the one that it helps to replace."""
        if (number := self.number_of(like)) is not None:
            self._numbers.update((value.name, number) for value in values_in(call.results))

    def note_modes(self) -> None:
        self.modes.update((id(mode), mode) for mode in torch_private.dispatch_modes())

    def release(self) -> None:
        """Let go of all that may hold fake tensors."""
        self._current, self.modes = None, {}

    def marked(self, calls: Sequence[Call], kept: Collection[str], flowing: Callable[[Value], bool]) -> list[Call]:
        """The calls, with those in regions `recomputed` unless their results are `kept`.

        Each value that leaves a region and has a gradient `flowing` is marked. Otherwise the least to save for a row of
        regions would be the input of the first.
        """
        found: list[Call] = []
        marks: dict[str, Value] = {}
        for call in calls:
            results = [value.name for value in values_in(call.results)]
            number = self._numbers.get(results[0]) if results else None
            foreign = [v for v in values_in(call.arguments) if self._numbers.get(v.name, number) != number]
            foreign = [value for value in foreign if flowing(value) and value.type.dtype in dtypes.FLOATS]
            for value in (value for value in foreign if value.name not in marks):
                marks[value.name] = dataclasses.replace(value, name=f"{value.name}c")
                found.append(Call(CHECKPOINT, {"self": value}, (marks[value.name],), location=call.location))
            call = subtraces.replaced(call, {value.name: marks[value.name] for value in foreign}) if foreign else call
            is_recomputed = number is not None and not any(name in kept for name in results)
            found.append(dataclasses.replace(call, recomputed=True) if is_recomputed else call)
        return found
