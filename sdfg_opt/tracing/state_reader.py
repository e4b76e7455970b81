"""Turns what traced code does with objects into reads of Python state.

An object is *known* once a read has led to it from the module, a global or a closure. All others are temporaries of
the call, and need no guard. A known object *escapes* when it goes where the tracer cannot follow: from then on its
whole contents count as read, and so does each attribute name that is taken from a value of unknown origin.
"""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import threading
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import reads, structure
from sdfg_opt.guards.reads import ABSENT, Read, Step
from sdfg_opt.tracing import accessors, trust
from sdfg_opt.tracing.function_index import LRU_CACHE, FunctionIndex, cells_of
from sdfg_opt.tracing.read_log import ReadLog
from sdfg_opt.tracing.refusals import Abort
from sdfg_opt.tracing.trust import Origin

UNKNOWN: Any = structure.Leaf()
"""A value that cannot be told before the code has computed it."""

_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (np.ndarray, bytearray, array.array)
_TRANSPARENT: tuple[type, ...] = (
    *(*structure.COLLECTIONS, *reads.REFERENCES, *_VIEWS, *_BUFFERS, LRU_CACHE, Tensor, threading.local, slice, type),
    *(types.ModuleType, types.SimpleNamespace, types.FunctionType, types.MethodType, types.BuiltinFunctionType),
    *(types.MethodWrapperType, functools.partial, staticmethod, classmethod, enum.Enum),
)
_NEVER_ASSIGNED_TO = (types.FunctionType, collections.OrderedDict)
_ARRAY_LAYOUT = ("shape", "ndim", "size", "dtype")
_CLASS_OF = vars(object)["__class__"]
_NO_READ = -1
_SMALL = 64


@dataclasses.dataclass(eq=False, slots=True)
class _Known:
    value: Any
    label: str
    index: int
    """Of the first read that gave it, or `_NO_READ` for a part of the arguments, which their key covers."""
    has_escaped: bool = False


class StateReader:
    def __init__(self, log: ReadLog) -> None:
        self.log, self.functions = log, FunctionIndex()
        self.caches: list[tuple[Any, int]] = []
        """The `lru_cache` functions that the trace has met, with how often each had missed."""
        self._known: dict[int, _Known] = {}
        self._escaped: list[_Known] = []
        self._opaque: list[Any] = []
        """Native objects that have escaped, and that are harmless until one of their attributes is taken."""
        self._applied: dict[tuple[str, bool], tuple[int, int]] = {}
        self._meet(log.values[0], "self", 0)

    def forget_arguments(self) -> None:
        """Let go of the copies of the arguments, which hold fake tensors."""
        self._known = {identity: known for identity, known in self._known.items() if known.index != _NO_READ}
        self._escaped.clear()

    def knows(self, value: Any) -> bool:
        return id(value) in self._known

    def is_state(self, value: Any) -> bool:
        """Whether it is known and is not a copy of an argument."""
        return id(value) in self._known and self._known[id(value)].index != _NO_READ

    def _meet(self, value: Any, label: str, index: int) -> None:
        if id(value) in self._known or reads.is_plain(value):
            return
        self._known[id(value)] = _Known(value, label, index)
        cls = type(value)
        if cls is types.FunctionType:
            self.functions.add(value)
        elif issubclass(cls, type):
            self.functions.add_class(value)
        elif not issubclass(cls, Tensor) and not trust.is_inert(value):
            self.functions.add_class(cls)

    def _record(self, owner: int, step: Step, key: Any, label: str) -> int:
        index = self.log.record(owner, step, key, label)
        self._meet(self.log.values[index], label, index)
        return index

    def fixed(self, value: Any, label: str) -> _Known:
        """Make a root of an object that is the same in every call."""
        if id(value) not in self._known:
            self._record(0, Step.FIXED, value, label)
        return self._known[id(value)]

    def argument(self, value: Any, label: str) -> None:
        """Introduce the copy of an argument, or of a part of one."""
        if self.knows(value) or reads.is_plain(value) or type(value) is torch.SymInt:
            return
        if structure.is_copied(value) or issubclass(type(value), Tensor):
            self._meet(value, label, _NO_READ)
        else:
            self.fixed(value, label)

    def _read(self, owner: _Known, step: Step, key: Any, label: str, guarded: bool = True) -> Any:
        """What a step from a known object gives now. A plain value that need not be `guarded` is only looked at."""
        value = Read(label, step, 0, key).take(owner.value)
        if owner.index == _NO_READ:
            self.argument(value, label)
        elif self.log.has_taken_all(owner.index) and (step is Step.ITEM or type(key) is accessors.Element):
            return value
        elif guarded or not reads.is_plain(value):
            recorded = self.log.values[self._record(owner.index, step, key, label)]
            # Some steps make a new tuple or method each time, and only the first is known.
            if step is Step.CALL and type(value) in (tuple, types.MethodType) and not self.knows(value):
                return recorded
        return value

    def item(self, container: Any, key: Any, guarded: bool = True, label: str = "") -> Any:
        """`container[key]`, where nothing else of the container is read. UNKNOWN if it cannot be told so."""
        owner = self._known.get(id(container))
        if owner and type(container) in (dict, collections.OrderedDict) and type(key) in (str, int, bytes):
            return self._read(owner, Step.ITEM, key, label or f"{owner.label}[{key!r}]", guarded)
        is_vector = type(container) is np.ndarray and container.ndim == 1 and not container.dtype.hasobject
        if owner and (type(container) is list or is_vector) and type(key) is int and not self._is_appended_to(owner):
            return self._read(owner, Step.CALL, accessors.Element(key), f"{owner.label}[{key}]", guarded)
        self.escape(container)
        return UNKNOWN

    def length(self, container: Any) -> None:
        """`len(container)`, where nothing else of the container is read."""
        owner, is_array = self._known.get(id(container)), type(container) is np.ndarray
        if owner and (is_array or type(container) in structure.COLLECTIONS) and not self._is_appended_to(owner):
            if not self.log.has_taken_all(owner.index) and not (is_array and container.ndim == 0):
                self._read(owner, Step.CALL, len, f"len({owner.label})")
        else:
            self.escape(container)

    def _is_appended_to(self, owner: _Known) -> bool:
        return self.log.is_appended_to(owner.index)

    def append(self, items: list[Any]) -> bool:
        """`items.append(...)`, where nothing of the list is read. False if it cannot be told so."""
        if not self.is_state(items) or (owner := self._known[id(items)]).has_escaped:
            return False
        with self.log.writing():
            self.log.record(owner.index, Step.CALL, accessors.appended_to, owner.label)
        return True

    def state_objects(self) -> list[tuple[Any, int]]:
        """The known containers and modules, but for the copies of the arguments, each with the read that gave it."""
        known = (each for each in self._known.values() if each.index != _NO_READ)
        return [(each.value, each.index) for each in known if structure.is_copied(each.value)]

    def global_variable(self, scope: dict[str, Any], name: str, guarded: bool = True) -> Any:
        return self._read(self.fixed(scope, "globals()"), Step.ITEM, name, name, guarded)

    def free_variable(self, name: str, value: Any, guarded: bool = True) -> None:
        """A frame does not show its cells, so this reads those of the known functions that could be meant."""
        for cell in self.functions.cells.get(name, ()):
            if accessors.cell_value(cell) is value:
                self._read(self.fixed(cell, name), Step.CALL, accessors.cell_value, name, guarded)

    def _class_attribute(self, cls: type, name: str, guarded: bool = True) -> Any:
        for base in cls.__mro__:
            table = accessors.class_dictionary(base)
            if structure.native_base(base) is not base and base not in (Tensor, nn.Module):
                self._read(self.fixed(table, base.__name__), Step.ITEM, name, f"{base.__name__}.{name}", guarded)
            if name in table:
                return table[name]
        return ABSENT

    def attribute(self, value: Any, name: str, guarded: bool = True, writes: bool = False) -> Any:
        """`value.name`, found as Python would but without running any code. UNKNOWN if code decides it."""
        with self.log.writing(writes):
            return self._attribute(value, name, guarded, writes)

    def _attribute(self, value: Any, name: str, guarded: bool, writes: bool) -> Any:
        cls, owner = type(value), self._known.get(id(value))
        if owner is None and writes and issubclass(cls, type) and value not in self.functions.classes:
            # It is being made by this call.
            return UNKNOWN
        if owner is None and issubclass(cls, type | types.ModuleType):
            owner = self.fixed(value, value.__name__)
        if reads.is_plain(value) or trust.is_inert(value) or (owner is None and issubclass(cls, Tensor)):
            if owner and cls is contextvars.ContextVar:
                self.escape(self._read(owner, Step.CALL, accessors.context_value, f"{owner.label}.get()"))
            if name == "locked":
                self._refuse(value)
            return UNKNOWN
        if issubclass(cls, enum.Enum) and name == "value":
            name = "_value_"
        if owner and cls in reads.REFERENCES[1:]:
            return self.attribute(self._read(owner, Step.CALL, reads.referent, owner.label), name, guarded, writes)
        if issubclass(cls, type):
            found = self._class_attribute(value, name, guarded)
            if found is ABSENT:
                found = self._class_attribute(cls, name, guarded)
            return self._bound(found, None if issubclass(type(found), property) else value)
        described, label = accessors.class_member(cls, name), f"{owner.label}.{name}" if owner else name
        if owner and name == "__dict__" and cls.__dictoffset__:
            return self._read(owner, Step.CALL, reads.dictionary, label)
        if owner and (type(described) is types.MemberDescriptorType or (cls is np.ndarray and name in _ARRAY_LAYOUT)):
            return self._read(owner, Step.CALL, accessors.Slot(described), label, guarded)
        if type(described) is torch.backends.ContextProp:
            self.call(described.getter, accessors.setting, label)
            return UNKNOWN
        if name in torch_private.CALL_METHODS and issubclass(cls, nn.Module) and not writes:
            # However they are set, they come to `forward` and its hooks.
            return described
        # Nobody hides a tensor's methods, and guarding against that would cost a dictionary for each parameter.
        is_method_of_tensor = issubclass(cls, Tensor) and described is not ABSENT and not writes
        if not (is_method_of_tensor or hasattr(type(described), "__set__")):
            own = self._own_attribute(value, name, label, guarded, writes, described is ABSENT)
            if own is not ABSENT:
                return own
        if described is ABSENT and type(accessors.class_member(cls, "__getattr__")) is not types.FunctionType:
            # A native `__getattr__` may look at all of its object.
            self.escape(value if hasattr(cls, "__getattr__") else None)
        return self._bound(self._class_attribute(cls, name, guarded), value)

    def _own_attribute(self, value: Any, name: str, label: str, guarded: bool, writes: bool, is_last: bool) -> Any:
        """What an object holds itself. A module's tables count if its class lacks the name, so that this `is_last`."""
        cls, owner = type(value), self._known.get(id(value))
        if owner and issubclass(cls, threading.local):
            return self._read(owner, Step.CALL, accessors.ThreadLocal(name), label, guarded)
        if not cls.__dictoffset__:
            return ABSENT
        if owner is None:
            # A temporary's attributes are temporaries, or have escaped on their way there.
            return reads.dictionary(value).get(name, ABSENT)
        own = self._known[id(self._read(owner, Step.CALL, reads.dictionary, f"{owner.label}.__dict__"))]
        tables = [table for table in torch_private.MODULE_TABLES if issubclass(cls, nn.Module) and table in own.value]
        # Setting an attribute of a module takes the name out of all other places, so the one where it is will do.
        holder = next((table for table in tables if is_last and name in own.value[table]), None)
        found = (
            self._read(own, Step.ITEM, name, label, guarded) if writes or not holder or name in own.value else ABSENT
        )
        for table in tables if writes or (is_last and found is ABSENT and not holder) else filter(None, [holder]):
            entry = self.item(self._read(own, Step.ITEM, table, f"{owner.label}.{table}"), name, label=label)
            found = entry if found is ABSENT and table == holder else found
        return found

    def inherited(self, instance: Any, name: str) -> None:
        """`super().name` in a method of `instance`, which may mean that of any base."""
        for base in (instance if issubclass(type(instance), type) else type(instance)).__mro__:
            if name in accessors.class_dictionary(base) and base is not object:
                self.escape(self._bound(self._class_attribute(base, name), instance))

    def _bound(self, described: Any, instance: Any) -> Any:
        """What a class's attribute gives through an instance."""
        kind = type(described)
        if kind is staticmethod:
            return described.__func__
        if described is ABSENT or not hasattr(kind, "__get__") or kind is types.FunctionType:
            return described if described is not ABSENT else UNKNOWN
        if kind is LRU_CACHE:
            self.escape(described)
        elif structure.native_base(kind) is kind and kind not in (property, classmethod):
            # A native method may look at all of its object.
            if issubclass(type(instance), type):
                self.use_class(instance)
            elif self.knows(instance) and _is_opaque(instance) and described is not _CLASS_OF:
                self._refuse(instance)
            elif not issubclass(type(instance), Tensor | types.ModuleType) and described is not _CLASS_OF:
                self.escape(instance)
        return UNKNOWN

    def any_attribute(self, name: str, writes: bool = False) -> None:
        """An attribute is taken from a value that may be any object that has escaped."""
        for value in self._opaque:
            if (
                accessors.class_member(type(value), name) is not ABSENT
                and not hasattr(object, name)
                and name not in trust.STREAM_WRITES
            ):
                self._refuse(value)
        self.log.names_looked_for.update([] if writes else [name])
        objects, classes = self._applied.get((name, writes), (0, 0))
        self._applied[name, writes] = len(self._escaped), len(self.functions.classes)
        for cls in self.functions.classes[classes:]:
            if name in accessors.class_dictionary(cls):
                self.escape(self._class_attribute(cls, name))
        for owner in self._escaped[objects:]:
            if accessors.has_own(owner.value, name) or (writes and type(owner.value) not in _NEVER_ASSIGNED_TO):
                found = self.attribute(owner.value, name, writes=writes)
                if not writes:
                    self.escape(found)

    def all_attributes(self, value: Any) -> None:
        """Native code looks at all that an object holds, as in copying it."""
        if self.knows(value) and not trust.is_inert(value) and not issubclass(type(value), type | types.ModuleType):
            for name in list(structure.attributes(value)):
                if name != structure.OWN_ATTRIBUTE:
                    self.escape(self.attribute(value, name))
            self.escape(self.attribute(value, "__dict__"))

    def call(self, owner: Any, function: Callable[[Any], Any], label: str) -> Any:
        """Guard `function(owner)`."""
        return self._read(self.fixed(owner, label), Step.CALL, function, label)

    def module_tree(self, module: nn.Module, tables: Collection[str]) -> None:
        """Read some of PyTorch's tables, whole, in a module and all below it."""
        pending, seen = [module], {id(module)}
        for part in pending:
            for table in (torch_private.MODULE_TABLES[-1], *tables):
                entries = self._contents(self._known[id(self.attribute(part, table))], escaping=False)
                pending += [each for each in entries if isinstance(each, nn.Module) and id(each) not in seen]
                seen.update(map(id, entries))

    def _contents(self, owner: _Known, escaping: bool = True) -> tuple[Any, ...]:
        if owner.index == _NO_READ:
            found = reads.contents(owner.value)
            for part in found:
                self.argument(part, owner.label)
        else:
            index = self._record(owner.index, Step.CALL, reads.contents, owner.label)
            found = self.log.values[index]
            names = issubclass(type(owner.value), dict)
            parent = owner.label.removesuffix("._modules").removesuffix("._parameters").removesuffix("._buffers")
            for at in () if reads.is_plain(found) else range(len(found)):
                key = found[at - at % 2] if names and type(found[at - at % 2]) in (str, int) else at
                label = f"{parent}.{key}" if parent != owner.label else f"{parent}[{key!r}]"
                self._record(index, Step.ELEMENT, at, label)
        for part in found if escaping else ():
            self.escape(part)
        return found

    def escape(self, value: Any) -> None:
        """The value goes where the tracer cannot follow it. Raises `Abort` if it has state that cannot be guarded."""
        owner, cls = self._known.get(id(value)), type(value)
        if owner is None or owner.has_escaped or trust.is_inert(value):
            return
        owner.has_escaped, base = True, structure.native_base(cls)

        def part(function: Callable[[Any], Any]) -> Any:
            return self._read(owner, Step.CALL, function, owner.label)

        if cls.__dictoffset__ or cls in reads.REFERENCES or base is not cls:
            self._escaped.append(owner)
        if base is object and callable(value):
            self._class_attribute(cls, "__call__")
        if issubclass(base, structure.COLLECTIONS):
            self._contents(owner)
            if base is collections.defaultdict:
                self.escape(part(structure.settings))
        elif value is torch.load:
            self._refuse(value)
        elif cls is types.FunctionType:
            self._unwrap(value)
        elif structure.kind_of(cls) is structure.Kind.WRAPPER or issubclass(cls, functools.partial):
            self.escape(part(structure.parts))
        elif issubclass(cls, reads.REFERENCES):
            self.escape(part(reads.referent))
        elif issubclass(cls, _BUFFERS) and not (issubclass(cls, np.ndarray) and value.dtype.hasobject):
            part(accessors.buffer_contents)
        elif issubclass(cls, _VIEWS):
            self.escape(part(accessors.viewed))
        elif cls is LRU_CACHE:
            self._escape_cache(owner)
        elif base is types.SimpleNamespace:
            # It compares and prints itself in native code.
            for name in [name for name, item in vars(value).items() if _is_small_setting(item)]:
                self.escape(self.attribute(value, name))
        elif issubclass(cls, types.BuiltinFunctionType | types.MethodWrapperType):
            self._escape_native(owner)
        elif _is_opaque(value):
            if not trust.is_used_by_name_only(value):
                self._refuse(value)
            self._opaque.append(value)

    def _escape_native(self, owner: _Known) -> None:
        bound = owner.value.__self__
        if issubclass(type(bound), type):
            self.use_class(bound)
        elif (
            bound is None or issubclass(type(bound), types.ModuleType) or type(bound).__module__ == "pybind11_builtins"
        ):
            if not trust.is_pure(owner.value):
                self._refuse(owner.value)
        elif type(bound).__name__ != "PyCapsule" or not trust.is_pure(owner.value):
            self.escape(self._read(owner, Step.CALL, accessors.bound_object, owner.label))
            if _is_opaque(bound) and not (trust.is_stream(bound) and owner.value.__name__ in trust.STREAM_WRITES):
                self._refuse(bound)

    def _escape_cache(self, owner: _Known) -> None:
        """A hit runs no code, so what the cache holds is state. It must still hold that in later calls."""
        self.caches.append((owner.value, owner.value.cache_info().misses))
        self.escape(self.attribute(owner.value, "__wrapped__"))
        held = [each for each in accessors.cached_results(owner.value) if not reads.is_plain(each)]
        for result in held:
            self.fixed(result, f"{owner.label}(...)")
            self.escape(result)

    def use_class(self, cls: type) -> None:
        """A class is called, or one of its native methods is."""
        if not trust.is_pure(structure.native_base(cls)):
            self._refuse(cls)

    def _refuse(self, value: Any) -> None:
        label = self._known[id(value)].label if self.knows(value) else getattr(value, "__name__", type(value).__name__)
        raise Abort(*trust.complaint(value, label))

    def _unwrap(self, function: Any) -> None:
        """A wrapper that is not followed, such as `torch.no_grad()`'s, calls what its cells hold."""
        if trust.origin_of(function.__code__.co_filename) not in (Origin.USER, Origin.LAYERS):
            for name, cell in cells_of(function):
                if callable(accessors.cell_value(cell)):
                    self.escape(self.call(cell, accessors.cell_value, name))

    def enter(self, code: types.CodeType, first: Any) -> None:
        """A frame begins with this first argument. Read where its function was found, and its defaults."""
        for function, place in self.functions.newly_entered(code, first):
            if place and place[0] is not nn.Module:
                self._class_attribute(*place)
            owner = self.fixed(function, function.__qualname__)
            self._unwrap(function)
            for getter in (accessors.code_of, accessors.defaults_of, accessors.keyword_defaults_of):
                self._read_definition(owner, getter, trust.may_be_edited(code.co_filename))

    def _read_definition(self, function: _Known, getter: Callable[[Any], Any], may_be_edited: bool) -> None:
        """A notebook's autoreload replaces the code and the defaults of a function that stays the same object."""
        part, label = getter(function.value), f"the definition of {function.label}"
        index = self._record(function.index, Step.CALL, getter, label) if may_be_edited and part else _NO_READ
        if type(part) in (tuple, dict) and index != _NO_READ:
            self._contents(_Known(part, label, index), escaping=False)
        elif type(part) in (tuple, dict):
            for default in (each for each in reads.contents(part) if not reads.is_plain(each)):
                self.fixed(default, label)

    def pin(self, value: Any) -> None:
        """The code has taken the address of an object, so an equal one will not do."""
        if self.is_state(value):
            self._read(self._known[id(value)], Step.CALL, id, f"id({self._known[id(value)].label})")

    def _missed_caches(self) -> list[Any]:
        return [function for function, misses in self.caches if function.cache_info().misses != misses]

    def cached_results(self) -> list[Any]:
        """All that the caches hold to which the trace has added."""
        return [result for function in self._missed_caches() for result in accessors.cached_results(function)]

    def filled_caches(self) -> list[Any]:
        """The caches to which the trace has added more than plain values. It has taken those for temporaries."""

        def is_old(result: Any) -> bool:
            return self.knows(result) or (reads.is_plain(result) and not isinstance(result, structure.Leaf))

        return [each for each in self._missed_caches() if not all(map(is_old, accessors.cached_results(each)))]

    def guard_caches(self) -> None:
        """Guard that the results which the caches hold now stay in them."""
        filled = self.filled_caches()
        for function in (function for function, _ in self.caches if function not in filled):
            held = accessors.StillCached(tuple(accessors.cached_results(function)))
            self.call(function, held, f"the cache of {self._known[id(function)].label}")


def _is_opaque(value: Any) -> bool:
    """Whether it is a native object with state that no read can take."""
    cls = type(value)
    if reads.is_plain(value) or trust.is_inert(value) or issubclass(cls, _TRANSPARENT):
        return issubclass(cls, np.ndarray) and value.dtype.hasobject
    return structure.native_base(cls) is not object


def _is_small_setting(value: Any) -> bool:
    if type(value) in structure.COLLECTIONS:
        return len(value) <= _SMALL and all(map(reads.is_plain, reads.contents(value)))
    return reads.is_plain(value)
