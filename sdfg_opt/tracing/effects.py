"""Changes to Python objects that the epilogue repeats in each call: stored tensors, and items that are appended."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.guards import keys, reads, structure
from sdfg_opt.guards.reads import ABSENT, Read, Step
from sdfg_opt.tracing import accessors
from sdfg_opt.tracing.read_log import ReadLog
from sdfg_opt.tracing.refusals import Initializing, Refusal
from sdfg_opt.tracing.runtime_floats import RuntimeFloat

Assign = Callable[[Any, Any], None]
"""Takes an object, and what to store in it."""

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, RuntimeFloat)
_COUNT_IN_A_TENSOR = "Keep the number in a tensor, and update that in place."


@dataclasses.dataclass(frozen=True)
class Place:
    """Where each call finds an object: among its arguments, or by some reads from the module or a fixed object."""

    name: int | str
    """The object's position in `GuardKey.objects` of the arguments, or else the label of the last read."""
    path: tuple[Read, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def of(cls, log: ReadLog, index: int) -> "Place":
        """That of the value which a read has given."""
        path, label = [], log.reads[index].label
        while index:
            path.append(log.reads[index])
            index = 0 if path[-1].step is Step.FIXED else path[-1].owner
        return cls(label, tuple(reversed(path)))

    def find(self, module: Any, objects: Sequence[Any]) -> Any:
        if isinstance(self.name, int):
            return objects[self.name]
        return functools.reduce(lambda owner, read: read.take(owner), self.path, module)


@dataclasses.dataclass(frozen=True)
class Effect:
    label: str
    owner: Place
    assign: Assign
    value: Any
    """As the trace has left it, with fake tensors."""
    before: Any = None
    """For an attribute of an argument, what it has replaced."""


def holds_tensors(value: Any) -> bool:
    found = keys.GuardKey()
    found.add(value)
    return bool(found.tensors)


def _is_counting(old: Any, new: Any) -> bool:
    return type(old) in _NUMBERS and type(new) in _NUMBERS


def _append(items: list[Any], more: Sequence[Any]) -> None:
    items.extend(more)


def is_certain(log: ReadLog, index: int) -> bool:
    """Whether a change is one that each call makes anew, and is no memo."""
    is_appending = log.reads[index].key is accessors.appended_to
    return log.is_blind(index) and (is_appending or holds_tensors(log.now(index)))


def on_state(log: ReadLog, changed: Sequence[int]) -> list[Effect]:
    """The effects for the reads whose values the trace has changed."""
    effects = []
    for index in changed:
        read, old, new = log.reads[index], log.values[index], log.now(index)
        cause = f"it changes an attribute, a variable or a container (`{read.label}`)"
        if not accessors.can_restore(read) or read.key is accessors.buffer_contents:
            raise Refusal(cause, "Return the value instead.", read.line)
        if read.key is accessors.appended_to:
            if not log.has_taken_all(read.owner):
                effects.append(Effect(read.label, Place.of(log, read.owner), _append, new[len(old) :]))
            continue
        # The next call would find another value than this one has, and need a trace of its own.
        if not (log.is_blind(index) or holds_tensors((old, new))):
            raise Refusal(cause, _COUNT_IN_A_TENSOR, read.line) if _is_counting(old, new) else Initializing(cause)
        effects.append(Effect(read.label, Place.of(log, read.owner), functools.partial(accessors.restore, read), new))
    return effects


def growing(effects: Sequence[Effect], given: Sequence[Tensor]) -> dict[int, tuple[int, ...]]:
    """By position, the dimensions in which tensors among the arguments are replaced by longer ones.

    Those that have the new length already count too, as that of a mask over a cache and the new tokens.
    """
    positions, lengths = {id(tensor): at for at, tensor in enumerate(given)}, set[int]()
    axes: dict[int, tuple[int, ...]] = {}
    for old, new in ((effect.before, effect.value) for effect in effects if id(effect.before) in positions):
        if isinstance(new, Tensor) and new.ndim == old.ndim:
            axes[positions[id(old)]] = tuple(axis for axis in range(old.ndim) if 0 < old.shape[axis] < new.shape[axis])
            lengths.update(new.shape[axis] for axis in axes[positions[id(old)]])
    others = {at: tuple(axis for axis, n in enumerate(each.shape) if n in lengths) for at, each in enumerate(given)}
    return {at: found for at, found in (others | axes).items() if found}


def assign_attribute(name: str, owner: Any, value: Any) -> None:
    """Store an attribute where the traced code has put it, past any method of the class."""
    if name in structure.slots_of(type(owner)):
        object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)
    elif value is ABSENT:
        del reads.dictionary(owner)[name]
    else:
        reads.dictionary(owner)[name] = value


class Copy:
    """The copy of an object among the arguments that the traced code gets, and what it held at first."""

    def __init__(self, copy: Any, position: int) -> None:
        self.copy, self.place = copy, Place(position)
        self._contents, self._attributes = reads.contents(copy), dict(structure.attributes(copy))

    def take_effects(self) -> list[Effect]:
        """The changes so far, which are taken back."""
        effects, now, label = [], dict(structure.attributes(self.copy)), type(self.copy).__name__
        if not reads.is_same(contents := reads.contents(self.copy), self._contents):
            effects.append(Effect(label, self.place, accessors.restore_contents, contents))
            accessors.restore_contents(self.copy, self._contents)
        for name in self._attributes | now:
            old, new = self._attributes.get(name, ABSENT), now.get(name, ABSENT)
            if not reads.is_same(new, old):
                if _is_counting(old, new) and not {type(old), type(new)} <= {int, torch.SymInt}:
                    raise Refusal(f"it changes the number `{label}.{name}` among its arguments", _COUNT_IN_A_TENSOR)
                effects.append(
                    Effect(f"{label}.{name}", self.place, functools.partial(assign_attribute, name), new, old)
                )
                assign_attribute(name, self.copy, old)
        return effects
