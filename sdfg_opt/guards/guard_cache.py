"""Checks a trace's guards in bulk. Replaying them one by one would cost as much as a small network's inference.

After a replay has passed, a snapshot remembers the very objects that it found. While all are still in their places,
which a few loops in C can tell, the guards hold.
"""

import dataclasses
import functools
import gc
import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import keys, reads, structure
from sdfg_opt.guards.reads import ABSENT, Replay, StateGuards, Step

Repeats = Callable[[nn.Module, tuple[Any, ...]], tuple[Tensor, ...] | None]
"""From a module and its arguments to the call's tensors, or None if the call may need another variant."""

_ABSENCES, _DICT = itertools.repeat(ABSENT), itertools.repeat("__dict__")
_FEW = 8
_END = (object(),)
"""Stands between containers, so that an item which moves from one to the next shows."""


@dataclasses.dataclass(frozen=True)
class FloatInput:
    """An input of a trace that is computed in each call from the floats that are run-time arguments."""

    compute: Callable[[Sequence[float]], float]


@dataclasses.dataclass(frozen=True)
class IntegerInput:
    """A tensor whose length is one of the key's integers. That makes the integer a size like any other."""

    number: int


def with_length(length: int) -> Tensor:
    return torch.empty_strided((length,), (0,), device="cpu")


Source = int | Tensor | FloatInput | IntegerInput | None
"""Where a tensor of a call comes from: the read with this number, or itself. None if the trace never meets it."""


def _tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors, which is false if one has another description. It keeps none of these alive."""
    if all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in tensors):
        return torch_private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    described = list(map(keys.describe, tensors))
    return lambda *now: list(map(keys.describe, now)) == described


def _address_of_referent(reference: Any) -> int:
    return id(reads.referent(reference))


class _Snapshot:
    """The objects that a replay has found, and where each was.

    It holds neither the module nor its dictionary unless the state does, so deleting the module frees it at once.
    Nor does it hold what the user refers to only weakly.
    """

    def __init__(self, guards: StateGuards, replay: Replay) -> None:
        module, values = replay.values[0], replay.values
        self.seen, self._module = replay.seen, (id(module), type(module))
        # While these live, no argument can have an address that `seen` lists.
        weak = {id(value) for read, value in zip(guards.reads, values, strict=True) if read.key is reads.referent}
        self._alive = [value for value in values[1:] if value is not vars(module) and id(value) not in weak]
        self.float_getters = [self._getter(guards.reads[at], values) for at in guards.state_floats]
        own, entries, holders, calls, filled, tensors, objects = (list[Any]() for _ in range(7))
        self._empty: list[Any] = []
        for read, value in zip(guards.reads[1:], values[1:], strict=True):
            owner = values[read.owner]
            if read.token is reads.UNCHECKED or read.token is reads.ANY_FLOAT or value is vars(module):
                continue
            if read.step is Step.ITEM:
                (own if owner is vars(module) else entries).append((owner, read.key, value))
            elif read.key is reads.contents:
                is_empty = type(owner) in structure.COLLECTIONS and not owner
                (self._empty if is_empty else filled).extend([] if type(owner) in (tuple, frozenset) else [owner])
            elif read.key is reads.referent:
                calls.append((_address_of_referent, owner, id(value)))
            elif read.key is reads.dictionary:
                # A Python module's dictionary cannot be replaced.
                holders += [] if id(owner) in weak or type(owner) is types.ModuleType else [(owner, None, value)]
            elif read.step is Step.CALL:
                calls.append((read.key if value is ABSENT else getattr(read.key, "native", read.key), owner, value))
        for at in list(replay.seen.values())[1:]:
            if issubclass(type(values[at]), Tensor):
                tensors.append(values[at])
            elif type(values[at]) not in structure.COLLECTIONS and id(values[at]) not in weak:
                objects.append(values[at])
        self._own = [(key, value) for _, key, value in own]
        # Setting up a loop in C costs more than a few turns of one in Python.
        self._few_entries = entries if len(entries) <= _FEW else []
        self._dictionaries, self._keys, self._values = _columns(entries[len(self._few_entries) :])
        self._calls = calls
        self._filled = [part for container in filled for part in (container, _END)]
        # A dictionary with strings for keys names only its values among its referents.
        self._mappings = [container for container in filled if issubclass(type(container), dict)]
        self._contents = self._contents_now()
        self._holders, _, self._holdings = _columns(holders)
        self._objects, self._classes = objects, list(map(type, objects))
        self._tensors_hold = functools.partial(_tensor_check(tensors), *tensors) if tensors else None

    @staticmethod
    def _getter(read: reads.Read, values: Sequence[Any]) -> Callable[[nn.Module], Any]:
        owner = values[read.owner]
        if owner is vars(values[0]):
            return lambda module: read.take(vars(module))
        return lambda module: read.take(owner)

    def _contents_now(self) -> list[Any]:
        return [*gc.get_referents(*self._filled), *itertools.chain.from_iterable(map(dict.keys, self._mappings))]

    def holds(self, module: nn.Module) -> bool:
        if (id(module), type(module)) != self._module or any(self._empty):
            return False
        is_not = operator.is_not
        for key, value in self._own:
            if module.__dict__.get(key, ABSENT) is not value:
                return False
        for dictionary, key, value in self._few_entries:
            if dict.get(dictionary, key, ABSENT) is not value:
                return False
        if self._keys and any(map(is_not, map(dict.get, self._dictionaries, self._keys, _ABSENCES), self._values)):
            return False
        if self._filled and (
            len(now := self._contents_now()) != len(self._contents) or any(map(is_not, now, self._contents))
        ):
            return False
        if self._holders and any(map(is_not, map(object.__getattribute__, self._holders, _DICT), self._holdings)):
            return False
        try:
            for function, owner, before in self._calls:
                if (now := function(owner)) is not before and not reads.is_same(now, before):
                    return False
        except (AttributeError, ValueError):
            # A slot or a cell has been emptied.
            return False
        if self._objects and any(map(is_not, map(type, self._objects), self._classes)):
            return False
        return self._tensors_hold is None or self._tensors_hold()


def _columns(rows: Sequence[tuple[Any, Any, Any]]) -> tuple[Any, ...]:
    return tuple(zip(*rows, strict=True)) or ((), (), ())


class GuardCache:
    """Checks the guards of a trace, and gives the tensors of a call: the module's, the arguments', and the others."""

    def __init__(self, guards: StateGuards, before: Sequence[Source] = (), after: Sequence[Source] = ()) -> None:
        self.guards, self._sources = guards, (before, after)
        self.replays = 0
        """Goes up whenever something that was read has been replaced, even by its equal."""
        self._float_inputs = [(at - len(after), s.compute) for at, s in enumerate(after) if isinstance(s, FloatInput)]
        self._integer_inputs = [(i - len(after), s.number) for i, s in enumerate(after) if isinstance(s, IntegerInput)]
        self.has_numbers = bool(guards.state_floats or guards.conditions or self._float_inputs or self._integer_inputs)
        self._kept: tuple[_Snapshot, list[Any], list[Any]] | None = None

    def check_quickly(self, module: nn.Module, arguments: keys.ArgumentKey) -> list[Any] | None:
        """The call's tensors, or None if the guards do not hold or something has been replaced."""
        kept = self._kept
        if kept is None or not kept[0].holds(module) or not self.guards.admits(arguments, kept[0].seen):
            return None
        snapshot, before, after = kept
        tensors = before + arguments.tensors + after
        if not self.has_numbers:
            return tensors
        floats = [*arguments.floats, *(get(module) for get in snapshot.float_getters)]
        return self._with_numbers(tensors, floats, arguments.integers)

    def check(self, module: nn.Module, arguments: keys.ArgumentKey) -> list[Any] | None:
        """The call's tensors, or None if the guards do not hold."""
        if (kept := self._kept) is not None and kept[0].holds(module):
            return self.check_quickly(module, arguments)
        self._kept, replay = None, self.guards.replay(module)
        if replay.failed:
            return None
        self.replays += 1
        self._kept = _Snapshot(self.guards, replay), *self._state_tensors(replay)
        return self.tensors(replay, arguments)

    def tensors(self, replay: Replay, arguments: keys.ArgumentKey) -> list[Any] | None:
        """The call's tensors according to a replay that has passed, or None if the arguments do not fit it."""
        if not self.guards.admits(arguments, replay.seen):
            return None
        before, after = self._state_tensors(replay)
        floats = [*arguments.floats, *(replay.values[at] for at in self.guards.state_floats)]
        return self._with_numbers(before + arguments.tensors + after, floats, arguments.integers)

    def _state_tensors(self, replay: Replay) -> tuple[list[Any], list[Any]]:
        before, after = ([replay.values[s] if type(s) is int else s for s in sources] for sources in self._sources)
        return before, after

    def _with_numbers(self, tensors: list[Any], floats: Sequence[Any], integers: Sequence[int]) -> list[Any] | None:
        if any(type(value) is not float for value in floats):
            return None
        if not all(condition.holds(floats) for condition in self.guards.conditions):
            return None
        for position, compute in self._float_inputs:
            tensors[position] = torch.scalar_tensor(compute(floats), dtype=torch.float64, device="cpu")
        for position, number in self._integer_inputs:
            tensors[position] = with_length(integers[number])
        return tensors

    def release_if_stale(self, module: nn.Module) -> None:
        """Let go of objects that the module has replaced."""
        if (kept := self._kept) is not None and not kept[0].holds(module):
            self._kept = None

    def repeats(self, module: nn.Module, args: tuple[Any, ...]) -> Repeats | None:
        """For the call just checked, if it takes only distinct, plain tensors: a cheaper test for calls like it."""
        kept, count = self._kept, len(args)
        if kept is None or self.has_numbers or self.guards.shared or keys.is_transformed():
            return None
        if not args or any(type(arg) is not Tensor for arg in args):
            return None
        holds, taken, before, after = kept[0].holds, kept[0].seen, tuple(kept[1]), tuple(kept[2])
        # The check of tensors sees the dispatch keys of inference mode and of torch.func too.
        are_alike, same_modes = _tensor_check(args), torch_private.GlobalStateGuard().check
        function_modes, hooks = torch_private.function_mode_count, torch_private.has_global_module_hooks

        def tensors_if_alike(module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
            if len(args) != count or not (are_alike(*args) and same_modes() and holds(module)):
                return None
            for arg in args:
                if arg.__dict__ or id(arg) in taken:
                    return None
            if function_modes() or hooks() or torch_private.in_forward_ad():
                return None
            return before + args + after if count == 1 or len(set(map(id, args))) == count else None

        return tensors_if_alike if tensors_if_alike(module, args) else None
