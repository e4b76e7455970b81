"""The signature of a call without walking the module, which would cost as much as a small network's inference.

The walk is repeated only when something that it looked at has changed, and that is checked in bulk, by loops in C.
"""

import gc
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.export import module_hooks, signature, structure
from sdfg_opt.export.signature import Outline
from sdfg_opt.export.structure import OWN_ATTRIBUTE, Kind

Layouts = tuple[Any, ...]
"""The shape and the strides of each tensor among the arguments."""

_END = (object(),)
"""Stands between containers, so that an item which moves from one to the next shows."""


class _Walk(Outline):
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
        self.opened += [vars(module)[name] for name in structure.MODULE_TABLES]
        super().add_module(module)

    def add_hooks(self, module: nn.Module) -> None:
        state = vars(module)
        self.opened += [state[name] for name in module_hooks.TABLES]
        self.hooks += [hook for name in module_hooks.FORWARD_TABLES for hook in state[name].values()]
        super().add_hooks(module)


def _identical(left: Any, right: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0, and runs none of the user's code."""
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _tensor_check(tensors: list[Tensor]) -> Callable[..., bool]:
    """A function of the tensors that is false once one of them has another description."""
    described = list(map(signature.describe, tensors))
    if all(type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided for tensor in tensors):
        guards: Any = torch._C._dynamo.guards
        if not any(tensor.is_nested for tensor in tensors):
            return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda *now: list(map(signature.describe, now)) == described


class _State:
    """Stands for the tokens of a module, and is quicker to hash."""


class _Snapshot:
    """It refers neither to the module nor to its dispatcher, so that deleting the module frees its memory at once."""

    def __init__(self, module: nn.Module, states: weakref.WeakValueDictionary[Hashable, _State]) -> None:
        self._address, self._class, self._attributes = id(module), type(module), vars(module).copy()
        self._attributes.pop(OWN_ATTRIBUTE, None)
        self._values = list(self._attributes.values())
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
        self.state = states.setdefault((*walk.tokens, *map(signature.describe, self.tensors)), _State())

    def holds(self, module: nn.Module) -> bool:
        attributes = module.__dict__.copy()
        attributes.pop(OWN_ATTRIBUTE, None)
        if not (
            id(module) == self._address
            and type(module) is self._class
            and all(map(operator.is_, attributes.values(), self._values))
            and attributes == self._attributes
            and not any(self._empty)
        ):
            return False
        return not (self._filled or self.tensors or self._arrays) or (
            _identical(gc.get_referents(*self._filled), self._contents)
            and list(itertools.chain.from_iterable(map(dict.keys, self._dictionaries))) == self._keys
            and (self._tensors_hold is None or self._tensors_hold(*self.tensors))
            and all((array.dtype, array.shape, array.tobytes()) == before for array, before in self._arrays)
            and all(_identical(module_hooks.outside_values(hook) or (), before) for hook, before in self._hooks)
        )


class Watch:
    def __init__(self) -> None:
        self.walks = 0
        """Goes up whenever something in the module has been replaced, even by its equal."""
        self._snapshot: _Snapshot | None = None
        self._states: weakref.WeakValueDictionary[Hashable, _State] = weakref.WeakValueDictionary()

    def observe(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, Layouts, list[Tensor]]:
        """The key and the tensors as from `signature.observe` with `dynamic`, and between them what that leaves out."""
        try:
            snapshot = self._snapshot
            if snapshot is None or not snapshot.holds(module):
                snapshot = self._snapshot = _Snapshot(module, self._states)
                self.walks += 1
            first = args[0] if len(args) == 1 and not kwargs else None
            if type(first) is Tensor and not first.__dict__ and id(first) not in snapshot.seen:
                tokens, given = None, [first]
            else:
                found = Outline(snapshot.seen)
                found.add_arguments(args, kwargs)
                tokens, given = tuple(found.tokens), found.tensors
        except RecursionError:
            # Recording such a call fails in the same way, and so refuses it.
            return RecursionError, (), []
        key = snapshot.state, tokens, signature.modes(), *map(signature.kind_of_tensor, given)
        return key, tuple(map(signature.layout_of, given)), snapshot.tensors + given
