"""The steps that a read can take from an object, none of which runs the user's code, and how to undo a write."""

import collections
import contextlib
import dataclasses
import gc
import operator
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from sdfg_opt import torch_private
from sdfg_opt.guards import reads, structure
from sdfg_opt.guards.reads import ABSENT, Read, Step

code_of, defaults_of, keyword_defaults_of, bound_object = map(
    operator.attrgetter, ("__code__", "__defaults__", "__kwdefaults__", "__self__")
)


def viewed(view: Any) -> Any:
    """The dictionary behind a read-only view of it."""
    return gc.get_referents(view)[0]


def class_dictionary(cls: type) -> dict[str, Any]:
    return viewed(type.__dict__["__dict__"].__get__(cls))


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


cell_value.native = operator.attrgetter("cell_contents")  # type: ignore[attr-defined]


def context_value(variable: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def buffer_contents(buffer: Any) -> tuple[Any, ...]:
    if isinstance(buffer, np.ndarray):
        return np.ndarray.tobytes(buffer), buffer.dtype.str, buffer.shape
    return (bytes(buffer),)


def appended_to(items: list[Any]) -> tuple[Any, ...]:
    """What a list holds that the code only appends to. This read is there to find and undo that, and guards nothing."""
    return tuple(items)


def cached_results(function: Any) -> list[Any]:
    """What an `lru_cache` holds. A bounded one refers to its keys and results itself, and their order varies."""
    own = (vars(function), function.__wrapped__, type(function))
    held = [each for each in gc.get_referents(function) if not any(each is known for known in own)]
    if function.cache_info().maxsize is None:
        return list(next(each for each in held if type(each) is dict).values())
    # Each entry is its key, its result and the class of the links between entries.
    return held[1 : 3 * function.cache_info().currsize : 3]


def class_member(cls: type, name: str) -> Any:
    return next((table[name] for table in map(class_dictionary, cls.__mro__) if name in table), ABSENT)


def has_own(value: Any, name: str) -> bool:
    """Whether the object holds an attribute of this name, or its class has a default that it may override."""
    cls = type(value)
    if cls in reads.REFERENCES or issubclass(cls, threading.local):
        return True
    if issubclass(cls, type):
        return class_member(value, name) is not ABSENT
    own = reads.dictionary(value) if cls.__dictoffset__ else {}
    tables = [own.get(table, ()) for table in torch_private.MODULE_TABLES if issubclass(cls, nn.Module)]
    member = class_member(cls, name)
    is_slot = name == "__dict__" or type(member) is types.MemberDescriptorType
    is_default = type(member) is types.FunctionType or (member is not ABSENT and not hasattr(type(member), "__get__"))
    return is_slot or is_default or any(name in table for table in (own, *tables))


@dataclasses.dataclass(frozen=True)
class Element:
    """An element of a list, or of a NumPy vector."""

    index: int

    def __call__(self, items: list[Any]) -> Any:
        return items[self.index] if -len(items) <= self.index < len(items) else ABSENT

    def restore(self, items: list[Any], value: Any) -> None:
        if value is not ABSENT:
            items[self.index] = value


@dataclasses.dataclass(frozen=True)
class Slot:
    """An attribute that a native descriptor keeps."""

    descriptor: Any

    def __call__(self, owner: Any) -> Any:
        try:
            return self.descriptor.__get__(owner, type(owner))
        except AttributeError:
            return ABSENT

    @property
    def native(self) -> Callable[[Any], Any]:
        """The same without a Python frame. It raises if the slot is empty."""
        return self.descriptor.__get__

    def restore(self, owner: Any, value: Any) -> None:
        self.descriptor.__delete__(owner) if value is ABSENT else self.descriptor.__set__(owner, value)


@dataclasses.dataclass(frozen=True)
class ThreadLocal:
    """An attribute of a `threading.local`, in the thread that asks."""

    name: str

    def __call__(self, owner: Any) -> Any:
        return threading.local.__getattribute__(owner, "__dict__").get(self.name, ABSENT)

    def restore(self, owner: Any, value: Any) -> None:
        _restore_item(threading.local.__getattribute__(owner, "__dict__"), self.name, value)


@dataclasses.dataclass(frozen=True, eq=False)
class StillCached:
    """Whether an `lru_cache` still holds these results."""

    results: tuple[Any, ...]

    def __call__(self, function: Any) -> bool:
        return set(map(id, cached_results(function))).issuperset(map(id, self.results))


def setting(query: Callable[[], Any]) -> Any:
    """What one of PyTorch's queries says, as a plain value."""
    try:
        value = query()
    except Exception as error:
        return type(error).__name__
    return value if reads.is_plain(value) else value.numpy().tobytes() if hasattr(value, "numpy") else repr(value)


def _restore_item(dictionary: Any, key: Any, value: Any) -> None:
    base: Any = structure.native_base(type(dictionary))
    base.pop(dictionary, key, None) if value is ABSENT else base.__setitem__(dictionary, key, value)


def _restore_cell(cell: types.CellType, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def restore_contents(container: Any, parts: tuple[Any, ...]) -> None:
    base: Any = structure.native_base(type(container))
    if issubclass(base, dict):
        own = [pair for pair in base.items(container) if pair[0] is structure.OWN_ATTRIBUTE]
        base.clear(container)
        for key, value in (*zip(parts[::2], parts[1::2], strict=True), *own):
            base.__setitem__(container, key, value)
    else:
        base.clear(container)
        (base.extend if base in (list, collections.deque) else base.update)(container, parts)


def _restore_buffer(buffer: Any, before: tuple[Any, ...]) -> None:
    if isinstance(buffer, np.ndarray):
        buffer[...] = np.frombuffer(before[0], before[1]).reshape(before[2])
    else:
        del buffer[:]
        getattr(buffer, "frombytes", buffer.extend)(before[0])


_RESTORERS: dict[Any, Callable[[Any, Any], None]] = {
    cell_value: _restore_cell,
    reads.contents: restore_contents,
    appended_to: restore_contents,
    buffer_contents: _restore_buffer,
}


WHOLE_CONTENTS = (reads.contents, buffer_contents)


def takes_all(read: Read) -> bool:
    return read.step is Step.CALL and read.key in WHOLE_CONTENTS


def can_restore(read: Read) -> bool:
    return read.step is Step.ITEM or (
        read.step is Step.CALL and (read.key in _RESTORERS or hasattr(read.key, "restore"))
    )


def can_change(read: Read) -> bool:
    """Whether a trace could change what this read gives. A context variable is set in a copy of the context."""
    return can_restore(read) or read.key is context_value


def restore(read: Read, owner: Any, value: Any) -> None:
    """Make a read give `value` again."""
    if read.step is Step.ITEM:
        if (cls := _class_with(owner)) is not None:
            # Python caches what it finds in classes, and must be told.
            with contextlib.suppress(AttributeError):
                type.__delattr__(cls, read.key) if value is ABSENT else type.__setattr__(cls, read.key, value)
        _restore_item(owner, read.key, value)
    elif can_restore(read):
        (_RESTORERS.get(read.key) or read.key.restore)(owner, value)


def _class_with(dictionary: Any) -> type | None:
    """The class whose dictionary this is, if any."""
    if "__module__" not in dictionary or "__doc__" not in dictionary:
        return None
    return next((each for each in gc.get_referrers(dictionary) if issubclass(type(each), type)), None)
