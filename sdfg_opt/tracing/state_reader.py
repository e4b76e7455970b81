"""Records the reads of Python state in one trace, and takes back what the trace changes.

An object is *known* once a read has led to it from the module, a global or a closure. All others are temporaries of
the call, and need no guard. A known object *escapes* when it goes where the tracer cannot follow: from then on its
whole contents count as read, and so does each attribute name that is taken from a value of unknown origin.
"""

import array
import collections
import contextvars
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import reads, structure
from sdfg_opt.guards.reads import ABSENT, Read, Step
from sdfg_opt.tracing import accessors, trust
from sdfg_opt.tracing.refusals import Abort, current_line
from sdfg_opt.tracing.trust import Origin

UNKNOWN: Any = structure.Leaf()
"""A value that cannot be told before the code has computed it."""

_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (np.ndarray, bytearray, array.array)
_LRU_CACHE = type(functools.cache(abs))
_NEVER_ASSIGNED_TO = (types.FunctionType, collections.OrderedDict)
_ARRAY_LAYOUT = ("shape", "ndim", "size", "dtype")
_CLASS_OF = vars(object)["__class__"]
_NO_READ = -1


@dataclasses.dataclass(eq=False, slots=True)
class _Known:
    value: Any
    label: str
    index: int
    """Of the first read that gave it, or `_NO_READ` for a part of the arguments, which their key covers."""
    has_escaped: bool = False


class StateReader:
    def __init__(self, module: nn.Module, stand_in: Callable[[int, str, float], Any] | None = None) -> None:
        """`stand_in(index, label, value)` may give an object for the code to find in place of a float."""
        self.reads = [Read("self", Step.MODULE, 0, None)]
        self.values: list[Any] = [module]
        """What each read gave before the trace could change it."""
        self.caches: list[tuple[Any, int]] = []
        """The `lru_cache` functions that the trace has met, with how often each had missed."""
        self._stand_in, self._stand_ins = stand_in, dict[int, Any]()
        self._lines: dict[int, str] = {}
        self._indices: dict[tuple[int, Any], int] = {}
        self._known: dict[int, _Known] = {}
        self._escaped: list[_Known] = []
        self._applied: dict[tuple[str, bool], tuple[int, int]] = {}
        self._classes: list[type] = []
        self._functions: dict[int, list[tuple[Any, tuple[type, str] | None]]] = collections.defaultdict(list)
        self._entered: set[tuple[int, Any]] = set()
        self._registered: set[int] = set()
        self._cells: dict[str, list[types.CellType]] = collections.defaultdict(list)
        self._meet(module, "self", 0)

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
            self._register(value, None)
        elif issubclass(cls, type):
            self._register_class(value)
        elif not issubclass(cls, Tensor) and not trust.is_inert(value):
            self._register_class(cls)

    def _record(self, owner: int, step: Step, key: Any, label: str) -> int:
        """The number of a read, which is taken now if it is new."""
        identity = owner, id(key) if step is Step.FIXED else (step, key)
        if (index := self._indices.get(identity)) is None:
            read = Read(label, step, owner, key)
            value = read.take(self.values[owner])
            index = self._indices[identity] = len(self.reads)
            self.reads.append(read)
            self.values.append(value)
            self._meet(value, label, index)
            if accessors.can_restore(read):
                self._lines[index] = current_line()
            can_stand_in = type(value) is float and self._stand_in and accessors.can_restore(read)
            if can_stand_in and (other := self._stand_in(index, label, value)) is not None:  # type: ignore[misc]
                self._stand_ins[index] = other
                accessors.restore(read, self.values[owner], other)
        return index

    def fixed(self, value: Any, label: str) -> _Known:
        """Make a root of an object that is the same in every call."""
        if id(value) not in self._known:
            self._record(0, Step.FIXED, value, label)
        return self._known[id(value)]

    def argument(self, value: Any, label: str) -> None:
        """Introduce the copy of an argument, or of a part of one."""
        if self.knows(value) or reads.is_plain(value):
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
        elif guarded or not reads.is_plain(value):
            recorded = self.values[self._record(owner.index, step, key, label)]
            # Some steps make a new tuple or method each time, and only the first is known.
            if step is Step.CALL and type(value) in (tuple, types.MethodType) and not self.knows(value):
                return recorded
        return value

    def item(self, container: Any, key: Any, guarded: bool = True, label: str = "") -> Any:
        """`container[key]`, where nothing else of the container is read. UNKNOWN if it cannot be told so."""
        owner = self._known.get(id(container))
        if owner and type(container) in (dict, collections.OrderedDict) and type(key) in (str, int, bytes):
            return self._read(owner, Step.ITEM, key, label or f"{owner.label}[{key!r}]", guarded)
        if owner and type(container) is list and type(key) is int:
            return self._read(owner, Step.CALL, accessors.Element(key), f"{owner.label}[{key}]", guarded)
        self.escape(container)
        return UNKNOWN

    def global_variable(self, scope: dict[str, Any], name: str, guarded: bool = True) -> Any:
        return self._read(self.fixed(scope, "globals()"), Step.ITEM, name, name, guarded)

    def free_variable(self, name: str, value: Any, guarded: bool = True) -> None:
        """A frame does not show its cells, so this reads those of the known functions that could be meant."""
        for cell in self._cells.get(name, ()):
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
        cls, owner = type(value), self._known.get(id(value))
        if owner is None and issubclass(cls, type | types.ModuleType):
            owner = self.fixed(value, value.__name__)
        if reads.is_plain(value) or trust.is_inert(value) or (owner is None and issubclass(cls, Tensor)):
            if owner and cls is contextvars.ContextVar:
                self.escape(self._read(owner, Step.CALL, accessors.context_value, f"{owner.label}.get()"))
            return UNKNOWN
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
        if kind is _LRU_CACHE:
            self.escape(described)
        elif structure.native_base(kind) is kind and kind not in (property, classmethod):
            # A native method may look at all of its object.
            if issubclass(type(instance), type):
                self.use_class(instance)
            elif type(instance) is torch.Generator:
                self._refuse(instance)
            elif not issubclass(type(instance), Tensor | types.ModuleType) and described is not _CLASS_OF:
                self.escape(instance)
        return UNKNOWN

    def any_attribute(self, name: str, writes: bool = False) -> None:
        """An attribute is taken from a value that may be any object that has escaped."""
        objects, classes = self._applied.get((name, writes), (0, 0))
        self._applied[name, writes] = len(self._escaped), len(self._classes)
        for cls in self._classes[classes:]:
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
            found = self.values[index]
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
        if issubclass(base, structure.COLLECTIONS):
            self._contents(owner)
            if base is collections.defaultdict:
                self.escape(part(structure.settings))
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
        elif cls is _LRU_CACHE:
            self._escape_cache(owner)
        elif base is types.SimpleNamespace:
            # It compares and prints itself in native code.
            for name in [name for name, item in vars(value).items() if reads.is_plain(item)]:
                self.attribute(value, name)
        elif cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._escape_native(owner)
        elif base not in (object, threading.local, torch.Generator, staticmethod, classmethod) and not issubclass(
            cls, Tensor | type | types.ModuleType
        ):
            self._refuse(value)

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
        label = self._known[id(value)].label if self.knows(value) else value.__name__
        raise Abort(*trust.complaint(value, label))

    def _register(self, function: Any, place: tuple[type, str] | None) -> None:
        """Remember a function's cells, and where to find it when a frame of its code begins."""
        self._functions[id(function.__code__)].append((function, place))
        if id(function) not in self._registered:
            self._registered.add(id(function))
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self._cells[name].append(cell)

    def _register_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) not in self._registered and structure.native_base(base) is not base and base is not Tensor:
                self._registered.add(id(base))
                self._classes.append(base)
                for name, member in list(accessors.class_dictionary(base).items()):
                    for function in _functions_in(member):
                        self._register(function, (base, name))

    def _unwrap(self, function: Any) -> None:
        """A wrapper that is not followed, such as `torch.no_grad()`'s, calls what its cells hold."""
        if trust.origin_of(function.__code__.co_filename) not in (Origin.USER, Origin.LAYERS):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if callable(accessors.cell_value(cell)):
                    self.escape(self.call(cell, accessors.cell_value, name))

    def has_function(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def enter(self, code: types.CodeType, first: Any) -> None:
        """A frame begins with this first argument. Read where its function was found, and its defaults."""
        bases = (first if issubclass(type(first), type) else type(first)).__mro__
        candidates = self._functions.get(id(code), [])
        # The wrappers that one decorator makes share their code, in all classes.
        is_method = any(place and place[0] in bases for _, place in candidates)
        for function, place in candidates[:]:
            if (is_method and place and place[0] not in bases) or (id(function), place) in self._entered:
                continue
            self._entered.add((id(function), place))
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

    def finish(self) -> list[int]:
        """Take the stand-ins out again, and give the numbers of the reads whose values the trace has changed."""
        overwritten = self._remove_stand_ins()
        for index, read in enumerate(self.reads):
            if read.key is accessors.setting:
                # The trace may have asked inside a `with` block of its own. What counts is the caller's setting.
                self.values[index] = self.now(index)
        return [
            index
            for index, read in enumerate(self.reads)
            if index in overwritten
            or (accessors.can_change(read) and not reads.is_same(self.now(index), self.values[index]))
        ]

    def now(self, index: int) -> Any:
        """What a read would give now."""
        return self.reads[index].take(self.values[self.reads[index].owner])

    def _remove_stand_ins(self) -> list[int]:
        """Gives the reads whose stand-ins the code has overwritten."""
        overwritten = [index for index, other in self._stand_ins.items() if self.now(index) is not other]
        for index in self._stand_ins.keys() - overwritten:
            accessors.restore(self.reads[index], self.values[self.reads[index].owner], self.values[index])
        return overwritten

    def undo(self, changed: list[int]) -> None:
        """Put back what was first read, the earliest last."""
        for index in reversed(changed):
            read = self.reads[index]
            accessors.restore(read, self.values[read.owner], self.values[index])
        # A container that was read later may have brought one back.
        self._remove_stand_ins()

    def can_keep(self, index: int) -> bool:
        """Whether a change may stay, as that of a memo: it is neither in the module nor in a context variable."""
        if not accessors.can_restore(self.reads[index]):
            return False
        while index and self.reads[index].step is not Step.FIXED:
            index = self.reads[index].owner
        return index != 0

    def sealed(self) -> tuple[tuple[Read, ...], dict[int, int]]:
        """The reads with their tokens, and for the identity of each replaceable object the first read of it."""
        seen: dict[int, int] = {}
        for index, (read, value) in enumerate(zip(self.reads, self.values, strict=True)):
            read.token = reads.ANY_FLOAT if index in self._stand_ins else reads.token_of(value, index, seen)
            read.text = reads.text_of(value)
        return tuple(self.reads), seen

    def line_of_change(self, changed: list[int]) -> str:
        """The user's line that first touched the first of the changed values."""
        return self._lines.get(changed[0], "")

    def filled_caches(self) -> list[Any]:
        """The caches to which the trace has added more than plain values. It has taken those for temporaries."""
        missed = [function for function, misses in self.caches if function.cache_info().misses != misses]
        return [
            function
            for function in missed
            if not all(reads.is_plain(each) or self.knows(each) for each in accessors.cached_results(function))
        ]

    def guard_caches(self) -> None:
        """Guard that the results which the caches hold now stay in them."""
        filled = self.filled_caches()
        for function in (function for function, _ in self.caches if function not in filled):
            held = accessors.StillCached(tuple(accessors.cached_results(function)))
            self.call(function, held, f"the cache of {self._known[id(function)].label}")


def _functions_in(member: Any) -> Iterator[Any]:
    """The Python functions that an entry of a class's dictionary may run, through decorators too."""
    pending, seen = [member], {id(member)}
    for each in pending:
        if type(each) is types.FunctionType:
            yield each
            inner = [accessors.cell_value(cell) for cell in each.__closure__ or ()]
        elif issubclass(type(each), property):
            inner = [each.fget, each.fset]
        elif type(each) in (staticmethod, classmethod, _LRU_CACHE):
            inner = [each.__wrapped__]
        else:
            inner = [each.func] if type(each) in (functools.cached_property, functools.partialmethod) else []
        pending += [part for part in inner if id(part) not in seen]
        seen.update(map(id, inner))
