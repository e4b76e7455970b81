"""What traced code loads in place of the functions that would tell a trace from a real call, or read unseen.

`type` and `isinstance` answer as for real tensors, sizes and floats. `getattr` and its kin report to the reader.
"""

import functools
import operator
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.torch_private import FakeTensor
from sdfg_opt.tracing import runtime_floats
from sdfg_opt.tracing.loops.scanning import TORCH_SCAN
from sdfg_opt.tracing.runtime_floats import FloatTable, RuntimeFloat
from sdfg_opt.tracing.state_reader import StateReader
from sdfg_opt.tracing.trust import Origin

_EXAMPLES: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False, RuntimeFloat: 0.0}


def _like(cls: type, call: Callable[..., Any]) -> type:
    """A class that `isinstance`, `issubclass` and `==` take for `cls`, but that `call` constructs."""
    members = {
        "__call__": lambda _, *args, **kwargs: call(*args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, cls),
        "__subclasscheck__": lambda _, other: issubclass(other, cls),
        "__eq__": lambda self, other: other is cls or other is self,
        "__hash__": lambda _: hash(cls),
    }
    return type("Substitute", (type,), members)(cls.__name__, (), {})


class Substitutes:
    def __init__(
        self, reader: StateReader, floats: FloatTable, on_address: Callable[[Any], None], infers: bool
    ) -> None:
        """`on_address` hears of each object whose address is taken. `infers` stands for inference mode."""
        self._reader, self._on_address = reader, on_address
        everywhere: dict[Any, Any] = {
            getattr: self._getattr,
            hasattr: self._hasattr,
            setattr: self._writer(setattr),
            delattr: self._writer(delattr),
            vars: self._vars,
            operator.attrgetter: self._attrgetter,
            operator.methodcaller: lambda name, *args, **kwargs: lambda it: self._getattr(it, name)(*args, **kwargs),
            **{
                clock: floats.clock(clock)
                for clock in (time.time, time.perf_counter, time.monotonic, time.process_time)
            },
            # Packing the weights for cuDNN needs their memory, and our decomposition gains nothing from it.
            nn.RNNBase.flatten_parameters: lambda: None,
            torch_private.scan: TORCH_SCAN,
            **{function: runtime_floats.lifted(function) for function in runtime_floats.MATH},
        }
        if infers:
            everywhere[torch.is_inference_mode_enabled] = lambda: True
        for_users = everywhere | {type: _like(type, self._type), isinstance: self._isinstance}
        for_users |= {id: self._addressing(id), hash: self._addressing(hash)}
        self._tables = {
            origin: {id(function): other for function, other in table.items()}
            for origin, table in ((Origin.USER, for_users), (None, everywhere))
        }

    def __call__(self, function: Any, origin: Origin, is_called: bool) -> Any:
        if function is float:
            return runtime_floats.as_float if is_called else None
        if is_called and torch_private.is_hint_for_dynamo(function):
            return lambda *_, **__: None
        if function is getattr and is_called:
            return self.followed_getattr
        if function is type and is_called and origin is Origin.USER:
            return self._type
        if not is_called and origin is not Origin.USER:
            return None
        return self._tables[origin if origin is Origin.USER else None].get(id(function))

    def _getattr(self, owner: Any, name: Any, *default: Any) -> Any:
        if type(name) is str:
            self._reader.escape(self._reader.attribute(owner, name))
        return getattr(owner, name, *default)

    def followed_getattr(self, owner: Any, name: Any, *default: Any) -> Any:
        """`getattr` where the tracer sees the result, which therefore need not escape."""
        if type(name) is str:
            self._reader.attribute(owner, name)
        return getattr(owner, name, *default)

    def _attrgetter(self, *paths: str) -> Callable[[Any], Any]:
        def get(owner: Any) -> Any:
            found = tuple(functools.reduce(self._getattr, path.split("."), owner) for path in paths)
            return found if len(paths) > 1 else found[0]

        return get

    def _hasattr(self, owner: Any, name: Any) -> bool:
        if type(name) is str:
            self._reader.attribute(owner, name)
        return hasattr(owner, name)

    def _writer(self, write: Callable[..., None]) -> Callable[..., None]:
        def reporting(owner: Any, name: Any, *value: Any) -> None:
            if type(name) is str:
                self._reader.attribute(owner, name, writes=True)
            write(owner, name, *value)

        return reporting

    def _vars(self, owner: Any) -> Any:
        self._reader.escape(self._reader.attribute(owner, "__dict__"))
        return vars(owner)

    def _addressing(self, function: Callable[[Any], int]) -> Callable[[Any], int]:
        def reporting(value: Any) -> int:
            self._on_address(value)
            return function(value)

        return reporting

    def _type(self, *args: Any, **kwargs: Any) -> Any:
        cls = type(*args, **kwargs)
        if len(args) == 1 and cls is FakeTensor:
            return nn.Parameter if isinstance(args[0], nn.Parameter) else Tensor
        return type(_EXAMPLES[cls]) if len(args) == 1 and cls in _EXAMPLES else cls

    def _isinstance(self, value: Any, classes: Any) -> bool:
        if classes is FakeTensor:
            # Libraries ask this to leave out what needs data, which the module's own tensors lack here too.
            return isinstance(value, Tensor)
        return isinstance(_EXAMPLES.get(type(value), value), classes)
