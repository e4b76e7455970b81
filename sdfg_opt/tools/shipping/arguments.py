"""A call's arguments as plain data that is equal for calls which one variant serves, and their tensors."""

import dataclasses
import enum
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import structure
from sdfg_opt.guards.example_call import TensorSpec


class Arguments:
    """Flattens a call's arguments into `tensors` and a `form`, the guard key that a file can store.

    A `TensorSpec` counts as a tensor. `names` are those of the parameters that may be passed by position or by keyword.
    """

    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.tensor_names: list[str] = []
        self._seen: dict[int, int] = {}
        named = dict(zip(names, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise TypeError(f"The argument `{min(twice)}` is given both by position and by keyword.")
        named |= {name: kwargs[name] for name in names if name in kwargs}
        named |= {f"*{at}": value for at, value in enumerate(args[len(names) :], len(names))} | dict(kwargs)
        self.form = [[name, self._form(value, name)] for name, value in named.items()]

    def _tensor(self, tensor: Any, name: str) -> list[Any]:
        if id(tensor) in self._seen:
            return ["same", self.tensor_names[self._seen[id(tensor)]], self._seen[id(tensor)]]
        if isinstance(tensor, TensorSpec) and tensor.has_attributes:
            raise UnsupportedError(f"its argument `{name}` is a tensor with attributes. Pass a plain one.")
        if isinstance(tensor, Tensor) and not is_plain(tensor):
            raise UnsupportedError(f"its argument `{name}` is no plain, dense tensor.")
        self._seen[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self.tensor_names.append(name)
        return ["tensor", str(tensor.dtype).removeprefix("torch."), tensor.device.type, len(tensor.shape)]

    def _form(self, value: Any, name: str) -> list[Any]:
        cls = type(value)
        if isinstance(value, Tensor | TensorSpec):
            return self._tensor(value, name)
        if value is None or cls in (bool, int, float, str, torch.dtype, torch.device, torch.Size):
            return ["value", repr(value)]
        if isinstance(value, enum.Enum):
            return ["value", f"{cls.__name__}.{value.name}"]
        if isinstance(value, tuple | list | dict | types.SimpleNamespace) or dataclasses.is_dataclass(value):
            parts = [*structure.items(value), *structure.attributes(value).items()]
            return ["container", cls.__name__, [self._form(part, name) for part in parts]]
        raise UnsupportedError(
            f"its argument `{name}` holds an object of type {cls.__name__}, which a file cannot describe. "
            "Pass tensors, numbers and strings, alone or in tuples, lists, dicts and dataclasses."
        )


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, whose values lie at its address as its strides say."""
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return dense and torch_private.has_storage(tensor) and not (tensor.is_neg() or torch_private.is_zero_tensor(tensor))


def described(form: Sequence[Any], layouts: Sequence[Any]) -> str:
    """The arguments' form and layouts as text, for an error message."""
    pending = iter(layouts)

    def text(entry: Sequence[Any]) -> str:
        if entry[0] == "container":
            return f"{'' if entry[1] == 'tuple' else entry[1]}({', '.join(map(text, entry[2]))})"
        if entry[0] != "tensor":
            return entry[1] if entry[0] == "value" else f"the same tensor as in {entry[1]}"
        shape, strides = next(pending)
        dense = torch.empty_strided(shape, strides, device="meta").is_contiguous()
        return f"{entry[1]}{list(shape)}{'' if dense else f' with strides {list(strides)}'} on {entry[2]}"

    return ", ".join(text(entry) if name.startswith("*") else f"{name}={text(entry)}" for name, entry in form)
