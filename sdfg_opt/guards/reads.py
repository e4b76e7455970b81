"""Guards on the Python state that a trace has read: attributes, globals, closures, containers and the environment.

The reads form a tree. Each takes one step from the value of an earlier read, and the roots are the module and fixed
objects such as a dictionary of globals. Replaying them shows whether `forward` would read the same again, and finds
the tensors that it would use.
"""

import dataclasses
import enum
import operator
import reprlib
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfg_opt.guards import keys, structure
from sdfg_opt.guards.structure import Kind

ABSENT: Any = structure.Leaf()
"""What a read gives where there is no such entry."""

UNCHECKED = ("unchecked",)
"""The token of a read whose value may be anything."""
ANY_FLOAT = ("any float",)
"""The token of a float that is a run-time argument."""
ANY_SIZE = range(1 << 31)
"""The values that an integer may have where a symbol stands for it."""
_TENSOR, _SAME_AS = "tensor", "same as"
_SKIPPED = object()

REFERENCES: tuple[type, ...] = (weakref.ReferenceType, *weakref.ProxyTypes)


class Step(enum.Enum):
    """How a read gets its value."""

    MODULE = enum.auto()
    FIXED = enum.auto()
    """It is the read's `key`."""
    ITEM = enum.auto()
    """The entry `key` of the owner, a dictionary."""
    ELEMENT = enum.auto()
    """The element `key` of the owner, a tuple."""
    CALL = enum.auto()
    """`key(owner)`."""


@dataclasses.dataclass(eq=False, slots=True)
class Read:
    label: str
    """As the user would write it, such as `self.config.scale`."""
    step: Step
    owner: int
    key: Any
    token: Hashable = UNCHECKED
    """What must be equal in a later call."""
    text: str = ""
    line: str = ""
    """Where the user's code first reads it."""

    def take(self, owner: Any) -> Any:
        if self.step is Step.ITEM:
            return dict.get(owner, self.key, ABSENT)
        if self.step is Step.ELEMENT:
            return tuple.__getitem__(owner, self.key)
        return self.key if self.step is Step.FIXED else self.key(owner)


def dictionary(owner: Any) -> dict[str, Any]:
    """An object's own attributes, whatever its class overrides."""
    return object.__getattribute__(owner, "__dict__")


def contents(container: Any) -> tuple[Any, ...]:
    """The elements of a built-in collection, or the keys and values of a mapping in turns."""
    items = structure.items(container)
    if issubclass(type(container), dict):
        return tuple(part for pair in items if pair[0] is not structure.OWN_ATTRIBUTE for part in pair)
    return tuple(items)


def referent(reference: Any) -> Any:
    """The object behind a weak reference or a weak proxy, or None if it is gone."""
    if issubclass(type(reference), weakref.ReferenceType):
        return weakref.ReferenceType.__call__(reference)
    try:
        # A proxy has no accessor, but hands out methods that are bound to its object.
        return reference.__sizeof__.__self__
    except ReferenceError:
        return None


def is_plain(value: Any) -> bool:
    """Whether it is immutable throughout, so that only its value can matter."""
    cls = type(value)
    if cls is tuple:
        return all(map(is_plain, value))
    return structure.kind_of(cls) in (Kind.VALUE, Kind.NUMBER) or cls is torch.Size


def is_replaceable(value: Any) -> bool:
    """Whether another object of its class will do in its place, if the same is read from that."""
    cls = type(value)
    if cls is object or issubclass(cls, enum.Enum):
        return False
    if structure.kind_of(cls) is not Kind.OPAQUE or issubclass(cls, (*REFERENCES, np.ndarray)):
        return True
    return hasattr(cls, "__del__") and structure.native_base(cls) in (object, *structure.COLLECTIONS)


def token_of(value: Any, index: int, seen: dict[int, int]) -> Hashable:
    """What is equal for values that a trace cannot tell apart. `seen` has the first read of each object so far."""
    if is_plain(value):
        key = keys.GuardKey()
        key.add(value)
        return tuple(key.tokens)
    if not is_replaceable(value):
        return keys.Identity(value)
    if (first := seen.setdefault(id(value), index)) != index:
        return _SAME_AS, first
    cls = type(value)
    if issubclass(cls, Tensor):
        return _TENSOR, keys.describe(value)
    return vars(cls).get(structure.PLAIN_CLASS, cls), tuple.__len__(value) if issubclass(cls, tuple) else None


def is_same(now: Any, before: Any) -> bool:
    """Whether a read gives what it gave before. Unlike `==`, this tells 1 from 1.0 and runs no code of the user's."""
    if type(now) is tuple and type(before) is tuple and len(now) == len(before):
        return all(map(operator.is_, now, before)) or all(map(is_same, now, before))
    if type(now) is type(before) and type(now) in (int, str, bytes, torch.Size):
        return bool(now == before)
    return now is before or (is_plain(now) and token_of(now, 0, {}) == token_of(before, 0, {}))


def text_of(value: Any) -> str:
    """A value in a few words, for the reason of a new build."""
    cls = type(value)
    if issubclass(cls, Tensor):
        layout = keys.layout_of(value)
        words = keys.dtype_name(value.dtype), str(list(layout[0]) if layout else "[?]"), f" on {value.device}"
        return "".join(words) + " with gradient" * value.requires_grad
    if value is ABSENT:
        return "not set"
    return reprlib.repr(value) if cls in (bool, int, float, str, types.NoneType) else f"a {cls.__name__}"


@dataclasses.dataclass(frozen=True)
class Replay:
    """The state as it is now."""

    values: list[Any]
    """Of each read."""
    seen: dict[int, int]
    failed: list[int]


@dataclasses.dataclass(frozen=True)
class Condition:
    """Something that was computed from the floats that are run-time arguments, and that the trace relies on."""

    compute: Callable[[Sequence[float]], Any]
    expected: Any

    def holds(self, floats: Sequence[float]) -> bool:
        try:
            return bool(self.compute(floats) == self.expected)
        except (ArithmeticError, ValueError, TypeError):
            return False


@dataclasses.dataclass(frozen=True)
class StateGuards:
    """What a call must have in common with the traced one, beyond the key of its arguments."""

    reads: tuple[Read, ...] = (Read("self", Step.MODULE, 0, None),)
    shared: tuple[tuple[int, int], ...] = ()
    """The objects among the arguments, by their number in the key, that the state holds too, each with its read."""
    argument_floats: tuple[tuple[str, str | None], ...] = ()
    """The name of each float among the arguments, and its value in hexadecimal unless it is a run-time argument."""
    state_floats: tuple[int, ...] = ()
    """The reads of run-time floats. They are numbered after all floats among the arguments."""
    conditions: tuple[Condition, ...] = ()
    argument_integers: tuple[tuple[str, range | None], ...] = ()
    """The label of each of the key's integers, and the values that it may have. None allows any."""

    def replay(self, module: Any, to_the_end: bool = False) -> Replay:
        """Read everything again, up to the first difference unless `to_the_end`."""
        found = Replay(
            [module], {id(module): 0}, [] if self.reads[0].token in (UNCHECKED, token_of(module, 0, {})) else [0]
        )
        if found.failed and not to_the_end:
            return found
        values, skipped = found.values, set(found.failed)
        for index, read in enumerate(self.reads[1:], 1):
            is_skipped = read.owner in skipped or read.token is UNCHECKED
            values.append(_SKIPPED if is_skipped else read.take(values[read.owner]))
            if is_skipped:
                skipped.add(index)
            elif not _matches(read.token, values[-1], index, found.seen):
                found.failed.append(index)
                skipped.add(index)
                if not to_the_end:
                    break
        return found

    def differs_in_training_only(self, index: int, replay: Replay) -> bool:
        """Whether a read that has failed gives a tensor that would pass if it had been frozen or unfrozen."""
        value = replay.values[index]
        if not issubclass(type(value), Tensor) or not value.is_floating_point():
            return False
        twin = value.detach().requires_grad_(not value.requires_grad)
        twin = torch.nn.Parameter(twin, twin.requires_grad) if type(value) is torch.nn.Parameter else twin
        return self.reads[index].token == (_TENSOR, keys.describe(twin))

    def admits(self, arguments: keys.ArgumentKey, seen: dict[int, int]) -> bool:
        """Whether the arguments have the traced numbers, and share with the state exactly what they did."""
        if self.argument_floats and self._changed_floats(arguments):
            return False
        if self.argument_integers and self._changed_integers(arguments):
            return False
        if not self.shared:
            return seen.keys().isdisjoint(arguments.seen)
        return self.shared == shared_objects(arguments, seen)

    def _changed_floats(self, arguments: keys.ArgumentKey) -> list[tuple[str, str, float]]:
        pairs = zip(self.argument_floats, arguments.floats, strict=False)
        return [(name, old, new) for (name, old), new in pairs if old is not None and old != new.hex()]

    def _changed_integers(self, arguments: keys.ArgumentKey) -> list[tuple[str, range, int]]:
        pairs = zip(self.argument_integers, arguments.integers, strict=False)
        return [(name, old, new) for (name, old), new in pairs if old is not None and new not in old]

    def differences(self, module: Any, arguments: keys.ArgumentKey) -> list["Difference"]:
        """All that keeps this call from passing."""
        now = self.replay(module, to_the_end=True)
        found = [
            Difference(name, repr(float.fromhex(old)), repr(new), is_float=True)
            for name, old, new in self._changed_floats(arguments)
        ]
        found += dict.fromkeys(
            Difference(name, "not negative" if old is ANY_SIZE else str(old[0]), str(new), False, is_integer=True)
            for name, old, new in self._changed_integers(arguments)
        )
        for index in now.failed:
            read, value = self.reads[index], now.values[index]
            is_float = type(value) is float and isinstance(read.token, tuple) and read.token[0] is float
            found.append(Difference(read.label, read.text, text_of(value), is_float, read.line))
        if not found and not self.admits(arguments, now.seen):
            found.append(Difference("which arguments the module also holds", "", "", False))
        names = [name for name, _ in self.argument_floats] + [self.reads[at].label for at in self.state_floats]
        floats = [*arguments.floats, *(now.values[at] for at in self.state_floats)]
        if not found and not all(condition.holds(floats) for condition in self.conditions):
            found.append(Difference(", ".join(names), "", "", False))
        return found

    def loosened(self, labels: Collection[str] = ()) -> "StateGuards":
        """These guards without those on run-time floats and on these labels, for calls that run eagerly."""
        kept, dropped = list(self.reads), set()
        for index, read in enumerate(self.reads[1:], 1):
            follows = isinstance(read.token, tuple) and read.token[0] is _SAME_AS and read.token[1] in dropped
            if read.label in labels or read.owner in dropped or follows or read.token is ANY_FLOAT:
                kept[index] = dataclasses.replace(read, token=UNCHECKED)
                dropped.add(index)
        floats = tuple((name, None if name in labels else value) for name, value in self.argument_floats)
        integers = tuple((name, None if name in labels else values) for name, values in self.argument_integers)
        shared = tuple(pair for pair in self.shared if pair[1] not in dropped)
        return StateGuards(tuple(kept), shared, floats, argument_integers=integers)

    def cover(self, other: "StateGuards") -> bool:
        """Whether these guards watch everything that the others do."""
        return {read.label for read in other.reads} <= {read.label for read in self.reads}


def _matches(token: Hashable, value: Any, index: int, seen: dict[int, int]) -> bool:
    return type(value) is float if token is ANY_FLOAT else token == token_of(value, index, seen)


def shared_objects(arguments: keys.ArgumentKey, seen: dict[int, int]) -> tuple[tuple[int, int], ...]:
    return tuple((number, seen[identity]) for identity, number in arguments.seen.items() if identity in seen)


@dataclasses.dataclass(frozen=True)
class Difference:
    """A value that is not what a trace has read."""

    label: str
    old: str
    new: str
    is_float: bool
    line: str = ""
    is_integer: bool = False
    """Whether it is one of the integers of the arguments' key."""

    def __str__(self) -> str:
        return f"`{self.label}` was {self.old} and is {self.new}" if self.old != self.new else f"`{self.label}` changed"
