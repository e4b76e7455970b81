"""Serializes an epilogue as JSON data: the writes to buffers and arguments, the views, and the form of the result."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import structure
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.tracing import schemas
from sdfg_opt.tracing.epilogue import Base, Epilogue, Hole, Replay, Write

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}
_UNTYPED = TensorType("", (), ())
"""A placeholder type, since running an epilogue needs none."""


class Fields(collections.OrderedDict[Any, Any]):
    """Replaces a result of the user's own class. Its fields can be read by attribute, by key and by position."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return tuple(super().values())[key]
        return super().__getitem__(key)


def _pairs(pairs: Any) -> list[Any]:
    return [[_encode(key), _encode(item)] for key, item in pairs]


def _encode(value: Any) -> Any:
    cls = type(value)
    if cls is Hole and value.kind is Tensor:
        return ["tensor", value.content]
    if cls is Hole:
        return _encode(value.content) if value.kind is int else ["Size", list(map(_encode, value.content))]
    if value is None or cls in (bool, int, str):
        return value
    if cls is float:
        return ["float", value.hex()]
    if isinstance(value, sympy.Expr):
        return ["size", sizes.to_text(value)]
    if cls in (torch.dtype, torch.device):
        return [cls.__name__, str(value).removeprefix("torch.")]
    if cls in _SEQUENCES.values():
        return [cls.__name__, list(map(_encode, value))]
    if cls in _MAPPINGS.values():
        return [cls.__name__, _pairs(value.items())]
    if isinstance(value, tuple) and hasattr(cls, "__match_args__"):
        return ["namedtuple", cls.__name__, list(cls.__match_args__), list(map(_encode, value))]
    if isinstance(value, dict | types.SimpleNamespace) or dataclasses.is_dataclass(value):
        # A field that has its default may be an attribute of the class alone.
        declared = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        attributes = {name: getattr(value, name) for name in declared if hasattr(value, name)}
        attributes |= structure.attributes(value)
        items = dict(structure.items(value)) if isinstance(value, dict) else attributes
        both = [name for name, item in attributes.items() if name in items and items[name] is item]
        return ["fields", _pairs(items.items()), both, _pairs(p for p in attributes.items() if p[0] not in both)]
    raise UnsupportedError(
        f"it returns an object of type {cls.__name__}, which cannot be made without its class. "
        "Return tensors, numbers and strings, alone or in tuples, lists, dicts and dataclasses."
    )


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """Make a named tuple class. Unlike `collections.namedtuple`, it compiles no source from the file's names."""
    members: dict[str, Any] = {field: property(lambda self, at=at: self[at]) for at, field in enumerate(fields)}  # type: ignore[misc]
    members |= {"_fields": fields, "_asdict": lambda self: dict(zip(fields, self, strict=True)), "__slots__": ()}
    members["__new__"] = lambda cls, *items: tuple.__new__(cls, items)
    members["_make"] = classmethod(lambda cls, items: cls(*items))
    return type(name, (tuple,), members)


def _decode(data: Any, symbols: Mapping[str, int]) -> Any:
    def pairs(entries: Any) -> dict[Any, Any]:
        return {_decode(key, symbols): _decode(item, symbols) for key, item in entries}

    match data:
        case None | int() | str():
            return data
        case ["tensor", int(index)]:
            return Hole(Tensor, index)
        case ["float", text]:
            return float.fromhex(text)
        case ["size", text]:
            return sizes.evaluate(text, symbols)
        case ["dtype", name]:
            return dtype_named(name)
        case ["device", name]:
            return torch.device(name)
        case [kind, items] if kind in _SEQUENCES:
            return _SEQUENCES[kind]([_decode(item, symbols) for item in items])
        case [kind, entries] if kind in _MAPPINGS:
            return _MAPPINGS[kind](pairs(entries))
        case ["namedtuple", name, fields, items]:
            return _namedtuple(name, tuple(fields))(*(_decode(item, symbols) for item in items))
        case ["fields", entries, both, attributes]:
            result = Fields(pairs(entries))
            vars(result).update({name: result[name] for name in both} | pairs(attributes))
            return result
    raise ValueError(f"{data!r} is no value")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name!r}")
    return dtype


def operator_named(name: str) -> Any:
    """The PyTorch operator called `namespace.name.overload`, or None if it is not registered."""
    namespace, packet, overload = name.split(".")
    found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    return found if isinstance(found, torch_private.OpOverload) else None


def encode(epilogue: Epilogue) -> dict[str, Any]:
    def tensor(step: Base | Replay) -> list[Any]:
        if isinstance(step, Base):
            return ["input" if step.is_input else "output", step.index]
        return ["view", step.source, str(step.operator), _encode(step.arguments), step.index, step.cuts_gradient]

    return {
        "writes": [[write.input, write.output, write.has_history, write.bumps_version] for write in epilogue.writes],
        "tensors": list(map(tensor, epilogue.tensors)),
        "result": _encode(epilogue.template),
        "vertices": epilogue.vertices,
    }


def decode(data: Mapping[str, Any], symbols: Mapping[str, int], grad_enabled: bool) -> Epilogue:
    """Rebuild an epilogue for these values of the symbols, so that no size is left to evaluate."""

    def tensor(step: Any) -> Base | Replay:
        match step:
            case ["input" | "output" as side, int(index)]:
                return Base(side == "input", index, _UNTYPED)
            case ["view", int(source), name, arguments, int(index), bool(cuts_gradient)]:
                if (view := operator_named(name)) and schemas.is_view(view):
                    return Replay(source, view, _decode(arguments, symbols), index, cuts_gradient, _UNTYPED)
        raise ValueError(f"{step!r} is neither an input, an output nor a view")

    writes = (Write(to, source, history and grad_enabled, bumps) for to, source, history, bumps in data["writes"])
    epilogue = Epilogue(tuple(writes), tuple(map(tensor, data["tensors"])), _decode(data["result"], symbols))
    if "vertices" in data:
        return dataclasses.replace(epilogue, vertices=tuple(data["vertices"]))
    # Format 1 does not list them, so all that get a history in the call are suspects.
    tensors = (*epilogue.tensors, *(Base(True, w.input, _UNTYPED) for w in epilogue.writes if w.has_history))
    vertices = (
        at for at, step in enumerate(tensors) if at >= len(data["tensors"]) or not getattr(step, "is_input", False)
    )
    return dataclasses.replace(epilogue, tensors=tensors, vertices=tuple(vertices))
