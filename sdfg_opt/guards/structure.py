"""Which Python objects we look into, and how to copy them around their tensors."""

import collections
import dataclasses
import enum
import functools
import io
import logging
import pathlib
import types
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from sdfg_opt import torch_private

OWN_ATTRIBUTE = "_sdfg_opt"
"""Where a decorated module keeps its compiled variants."""

PLAIN_CLASS = "_sdfg_opt_unchanged"
"""On the class of a child that is compiled because its parent runs eagerly: the class that it had before."""

Path = tuple[Any, ...]
Fact = TypeVar("Fact")


class Kind(enum.Enum):
    """How guards and copies treat the objects of a class."""

    VALUE = enum.auto()
    """Immutable, and compared with `==`."""
    NUMBER = enum.auto()
    """Immutable, but `==` mistakes signed zeros and NaN."""
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    MODULE = enum.auto()
    CONTAINER = enum.auto()
    """Made of the items of a built-in collection, of attributes, or of both."""
    WRAPPER = enum.auto()
    """A built-in type that `parts` takes apart."""
    OPAQUE = enum.auto()
    """Known by its identity alone."""


class Leaf:
    """The base of our own placeholders, which are values and are not looked into."""


_VALUES = (
    *(Leaf, type(None), type(...), int, str, bytes, range, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.dtype),
)
COLLECTIONS: tuple[Any, ...] = (
    tuple,
    list,
    dict,
    set,
    frozenset,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
)
_NEVER_OPENED = (enum.Enum, logging.Logger, io.IOBase, torch_private.OperatorBase, torch_private.OpOverloadPacket)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_HEAP_TYPE, _NO_INSTANCES = 1 << 9, 1 << 7


def _per_class(function: Callable[[Any], Fact]) -> Callable[[Any], Fact]:
    return functools.lru_cache(maxsize=4096)(function)


@_per_class
def native_base(cls: type) -> type:
    """The nearest ancestor that is not written in Python."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & (_HEAP_TYPE | _NO_INSTANCES) != _HEAP_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@_per_class
def kind_of(cls: Any) -> Kind:
    if issubclass(cls, torch.Tensor):
        return Kind.TENSOR
    if issubclass(cls, (*_NEVER_OPENED, *_SYMBOLIC, torch.jit.ScriptModule)):
        return Kind.OPAQUE
    if issubclass(cls, nn.Module):
        return Kind.MODULE
    if issubclass(cls, (float, complex, np.generic)):
        return Kind.NUMBER
    if issubclass(cls, _VALUES):
        return Kind.VALUE
    if cls is np.ndarray:
        return Kind.ARRAY
    if cls in (types.MethodType, functools.partial, slice):
        return Kind.WRAPPER
    # The copy of an object with a finalizer would release what the original still uses.
    plain = issubclass(cls, tuple) or native_base(cls) in (object, types.SimpleNamespace, *COLLECTIONS)
    return Kind.CONTAINER if plain and not hasattr(cls, "__del__") else Kind.OPAQUE


@_per_class
def slots_of(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def attributes(value: Any) -> dict[str, Any]:
    found = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    if slots := slots_of(type(value)):
        return found | {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def items(value: Any) -> list[Any]:
    """The elements of a collection, or the pairs of a mapping, whatever its class overrides."""
    base: Any = native_base(type(value))
    if issubclass(base, dict):
        return list(base.items(value))
    return list(base.__iter__(value)) if issubclass(base, COLLECTIONS) else []


def settings(value: Any) -> tuple[Any, ...]:
    """What the constructor of a collection takes besides its items."""
    if isinstance(value, collections.defaultdict):
        return (value.default_factory,)
    return ((), value.maxlen) if isinstance(value, collections.deque) else ()


def parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value.__func__, value.__self__


def is_foreign_state(name: Any) -> bool:
    """Whether an attribute is where `fully_shard` and its kin keep their books, which `forward` never reads."""
    return type(name) is str and name.startswith("__composable_api_state_key")


def is_sentinel(value: Any) -> bool:
    """Whether a container has no state, so that only its identity can matter."""
    return not (isinstance(value, COLLECTIONS) or attributes(value) or dataclasses.is_dataclass(value))


def is_copied(value: Any) -> bool:
    """Whether a `Copier` makes another object of it, and a guard key covers all that it holds."""
    kind = kind_of(type(value))
    if kind is Kind.CONTAINER:
        return type(value) is not torch.Size and not is_sentinel(value)
    return kind in (Kind.MODULE, Kind.ARRAY, Kind.WRAPPER)


class Copier:
    """Copies containers and modules, and asks `replace(leaf, path)` for all else. Shared objects stay shared.

    Unlike `copy.deepcopy` it runs none of the user's code, and opens exactly the objects that a guard key covers.
    """

    def __init__(
        self, replace: Callable[[Any, Path], Any], unopened: Collection[str] = (), kept: Collection[Any] = ()
    ) -> None:
        """Make a copier. The attributes that `unopened` names, and the objects in `kept`, are not copied."""
        self._replace, self._unopened = replace, {OWN_ATTRIBUTE, *unopened}
        self._copies: dict[int, tuple[Any, Any]] = {id(value): (value, value) for value in kept}
        self.modules: list[tuple[Path, nn.Module]] = []

    def copy(self, value: Any, path: Path = ()) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        kind = kind_of(type(value))
        if kind is Kind.WRAPPER:
            first, *rest = (self.copy(part, path) for part in parts(value))
            if isinstance(value, functools.partial):
                return functools.partial(first, *rest[0], **rest[1])
            return type(value)(first, *rest)
        if kind is Kind.ARRAY:
            return self._remember(value, value.copy())
        return self._container(value, path) if is_copied(value) else self._replace(value, path)

    def substitute(self, original: Any, replacement: Any) -> None:
        """Have `replacement` take the place of an object, which is then not opened."""
        self._remember(original, replacement)

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each original container so far, with its copy."""
        return list(self._copies.values())

    def _remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = original, copy
        return copy

    def _container(self, value: Any, path: Path) -> Any:
        cls = type(value)
        base: Any = native_base(cls)
        elements = (self.copy(item, (*path, index)) for index, item in enumerate(items(value)))
        if issubclass(base, tuple | frozenset):
            copy = self._remember(value, base.__new__(cls, list(elements)))
        else:
            copy = self._remember(value, base.__new__(cls))
            base.__init__(copy, *settings(value))
            if issubclass(base, dict):
                for key, item in items(value):
                    label = key if isinstance(key, str | int) else "item"
                    base.__setitem__(copy, self.copy(key, path), self.copy(item, (*path, label)))
            elif issubclass(base, COLLECTIONS):
                (base.update if base is set else base.extend)(copy, elements)
        if isinstance(value, nn.Module):
            self.modules.append((path, copy))
        slots = slots_of(cls)
        for name, item in attributes(value).items():
            if name not in self._unopened and not is_foreign_state(name):
                item = self.copy(item, path if name in torch_private.MODULE_TABLES else (*path, name))
            if name in slots:
                object.__setattr__(copy, name, item)
            else:
                object.__getattribute__(copy, "__dict__")[name] = item
        return copy
