"""The signature of a call without walking the module, which would cost as much as a small network's inference.

The walk is repeated only when something that it looked at has changed, and that is checked in bulk, by loops in C.
"""

import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import keys, module_hooks, structure
from sdfg_opt.guards.keys import GuardKey
from sdfg_opt.guards.structure import Kind

Layouts = tuple[Any, ...]
"""The shape and the strides of each tensor among the arguments."""

Repeats = Callable[[nn.Module, tuple[Any, ...]], tuple[Tensor, ...] | None]
"""From a module and its arguments to the call's tensors, or None if the signature may be another."""

_END = (object(),)
"""Stands between containers, so that an item which moves from one to the next shows."""


class _Walk(GuardKey):
    """Also lists everything mutable that the outline depends on."""

    def __init__(self) -> None:
        super().__init__()
        self.opened: list[Any] = []
        self.arrays: list[Any] = []
        self.hooks: list[Any] = []

    def add(self, value: Any) -> None:
        kind = structure.kind_of(type(value))
        if kind is Kind.ARRAY:
            self.arrays.append(value)
        elif id(value) not in self.seen and type(value) is not tuple:
            if kind in (Kind.MODULE, Kind.CONTAINER, Kind.WRAPPER):
                self.opened.append(value)
            if kind in (Kind.MODULE, Kind.CONTAINER, Kind.TENSOR) and type(value).__dictoffset__:
                self.opened.append(object.__getattribute__(value, "__dict__"))
        super().add(value)

    def add_module(self, module: nn.Module) -> None:
        self.opened += [vars(module)[name] for name in torch_private.MODULE_TABLES]
        super().add_module(module)

    def add_hooks(self, module: nn.Module) -> None:
        state = vars(module)
        self.opened += [state[name] for name in module_hooks.TABLES]
        self.hooks += [hook for name in torch_private.FORWARD_HOOK_TABLES for hook in state[name].values()]
        super().add_hooks(module)


def _identical(left: Any, right: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0, and runs none of the user's code."""
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _tensor_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors, which is false if one has another description. It keeps none of these alive."""
    if all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and not t.is_nested for t in tensors):
        return torch_private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    described = list(map(keys.describe, tensors))
    return lambda *now: list(map(keys.describe, now)) == described


class _InternedKey:
    """Stands for the tokens of a module, and is quicker to hash."""


class _Snapshot:
    """It refers neither to the module nor to its dispatcher, so that deleting the module frees its memory at once."""

    def __init__(self, module: nn.Module, states: weakref.WeakValueDictionary[Hashable, _InternedKey]) -> None:
        state = vars(module)
        self._outside = id(module), type(module), len(state)
        self._attributes = operator.itemgetter(*torch_private.MODULE_TABLES, *keys.own_attributes(module))
        self._values = self._attributes(state)
        walk = _Walk()
        walk.add_module(module)
        self.tensors, self.seen = walk.tensors, walk.seen
        self._empty = [item for item in walk.opened if type(item) in structure.COLLECTIONS and not item]
        empty = set(map(id, self._empty))
        filled = [item for item in walk.opened if id(item) not in empty]
        self._filled = [part for item in filled for part in (item, _END)]
        self._contents = gc.get_referents(*self._filled)
        # A dictionary with strings for keys names only its values among its referents.
        self._dictionaries = [item for item in filled if isinstance(item, dict)]
        self._keys = list(itertools.chain.from_iterable(map(dict.keys, self._dictionaries)))
        self._arrays = [(array, (array.dtype, array.shape, array.tobytes())) for array in walk.arrays]
        self._hooks = [(hook, read) for hook in walk.hooks if (read := module_hooks.outside_values(hook))]
        self._tensors_hold = _tensor_check(self.tensors) if self.tensors else None
        self.state = states.setdefault((*walk.tokens, *map(keys.describe, self.tensors)), _InternedKey())
        self._has_parts = bool(self._filled or self.tensors or self._arrays)

    def holds(self, module: nn.Module) -> bool:
        state = module.__dict__
        try:
            if (id(module), type(module), len(state)) != self._outside or any(self._empty):
                return False
            if any(map(operator.is_not, self._attributes(state), self._values)):
                return False
        except KeyError:
            return False
        return not self._has_parts or (
            _identical(gc.get_referents(*self._filled), self._contents)
            and list(itertools.chain.from_iterable(map(dict.keys, self._dictionaries))) == self._keys
            and (self._tensors_hold is None or self._tensors_hold(*self.tensors))
            and all((array.dtype, array.shape, array.tobytes()) == before for array, before in self._arrays)
            and all(_identical(module_hooks.outside_values(hook) or (), before) for hook, before in self._hooks)
        )


class GuardCache:
    def __init__(self) -> None:
        self.walks = 0
        """Goes up whenever something in the module has been replaced, even by its equal."""
        self._snapshot: _Snapshot | None = None
        self._states: weakref.WeakValueDictionary[Hashable, _InternedKey] = weakref.WeakValueDictionary()

    def observe(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, Layouts, list[Tensor]]:
        """The key and the tensors as from `signature.observe` with `dynamic`, and between them what that leaves out."""
        try:
            snapshot = self._snapshot
            if snapshot is None or not snapshot.holds(module):
                snapshot = self._snapshot = _Snapshot(module, self._states)
                self.walks += 1
            found = GuardKey(snapshot.seen)
            found.add_arguments(args, kwargs)
        except RecursionError:
            # Recording such a call fails in the same way, and so refuses it.
            return RecursionError, (), []
        key = snapshot.state, tuple(found.tokens), keys.modes(), *map(keys.kind_of_tensor, found.tensors)
        return key, tuple(map(keys.layout_of, found.tensors)), snapshot.tensors + found.tensors

    def repeats(self, module: nn.Module, args: tuple[Any, ...]) -> Repeats | None:
        """For the call just observed, if it takes only distinct, plain tensors: a cheaper test for its signature."""
        snapshot, count = self._snapshot, len(args)
        if snapshot is None or not snapshot.holds(module) or torch_private.function_mode_count():
            return None
        owned, holds, taken = tuple(snapshot.tensors), snapshot.holds, snapshot.seen.keys()
        if not args or any(type(arg) is not Tensor for arg in args) or keys.is_transformed():
            return None
        # The check of tensors sees the dispatch keys of inference mode and of torch.func too.
        are_alike, same_modes = _tensor_check(args), torch_private.GlobalStateGuard().check
        function_modes, hooks = torch_private.function_mode_count, torch_private.has_global_module_hooks

        def tensors_of(module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor, ...] | None:
            if len(args) != count or not (are_alike(*args) and same_modes() and holds(module)):
                return None
            for arg in args:
                if arg.__dict__ or id(arg) in taken:
                    return None
            if function_modes() or hooks() or torch_private.in_forward_ad():
                return None
            return owned + args if count == 1 or len(set(map(id, args))) == count else None

        return tensors_of if tensors_of(module, args) else None
