"""Finds the function behind a frame. A frame shows its code, but neither its function nor its cells."""

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sdfg_opt.guards import structure
from sdfg_opt.tracing import accessors

LRU_CACHE = type(functools.cache(abs))

Place = tuple[type, str] | None
"""The class and the name under which a function was found."""


class FunctionIndex:
    """The functions that a trace has met, and those of the classes that it has met."""

    def __init__(self) -> None:
        self.classes: list[type] = []
        self.cells: dict[str, list[types.CellType]] = collections.defaultdict(list)
        self._by_code: dict[int, list[tuple[Any, Place]]] = collections.defaultdict(list)
        self._added: set[int] = set()
        self._entered: set[tuple[int, Place]] = set()

    def __contains__(self, code: types.CodeType) -> bool:
        return id(code) in self._by_code

    def add(self, function: Any, place: Place = None) -> None:
        self._by_code[id(function.__code__)].append((function, place))
        if id(function) not in self._added:
            self._added.add(id(function))
            for name, cell in cells_of(function):
                self.cells[name].append(cell)

    def add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) not in self._added and structure.native_base(base) is not base and base is not Tensor:
                self._added.add(id(base))
                self.classes.append(base)
                for name, member in list(accessors.class_dictionary(base).items()):
                    for function in _functions_in(member):
                        self.add(function, (base, name))

    def newly_entered(self, code: types.CodeType, first: Any) -> Iterator[tuple[Any, Place]]:
        """The functions that a frame with this code and first argument may belong to, each only once."""
        bases = (first if issubclass(type(first), type) else type(first)).__mro__
        candidates = list(self._by_code.get(id(code), ()))
        # The wrappers that one decorator makes share their code, in all classes.
        is_method = any(place and place[0] in bases for _, place in candidates)
        for function, place in candidates:
            if not (is_method and place and place[0] not in bases) and (id(function), place) not in self._entered:
                self._entered.add((id(function), place))
                yield function, place


def cells_of(function: Any) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def _functions_in(member: Any) -> Iterator[Any]:
    """The Python functions that an entry of a class's dictionary may run, through decorators too."""
    pending, seen = [member], {id(member)}
    for each in pending:
        if type(each) is types.FunctionType:
            yield each
            inner = [accessors.cell_value(cell) for cell in each.__closure__ or ()]
        elif issubclass(type(each), property):
            inner = [each.fget, each.fset]
        elif type(each) in (staticmethod, classmethod, LRU_CACHE):
            inner = [each.__wrapped__]
        else:
            inner = [each.func] if type(each) in (functools.cached_property, functools.partialmethod) else []
        pending += [part for part in inner if id(part) not in seen]
        seen.update(map(id, inner))
