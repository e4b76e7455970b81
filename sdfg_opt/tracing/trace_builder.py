"""A trace under construction. Its values have provisional names, and its sizes are in PyTorch's symbols."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.guards import keys
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing import refusals, schemas
from sdfg_opt.tracing.checkpoints import Regions
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.traversal import values_in


def size_of(size: int | torch.SymInt) -> Size:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def type_of(tensor: Tensor) -> TensorType:
    refusals.check_representable(tensor)
    shape, strides = tuple(map(size_of, tensor.shape)), tuple(map(size_of, tensor.stride()))
    return TensorType(keys.dtype_name(tensor.dtype), shape, strides)


class TraceBuilder:
    """Collects the calls of a trace, and knows which values carry a gradient."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.before: list[Call] = []
        """Calls that have been added later, and that go before all others."""
        self.vertices: tuple[Value, ...] = ()
        self.regions = Regions()
        self._numbers = itertools.count()
        self._carriers: set[str] = set()
        self._stopped: dict[str, Value] = {}

    def new_value(self, kind: TensorType, carries_gradient: bool) -> Value:
        value = Value(f"%{next(self._numbers)}", kind)
        if carries_gradient and kind.dtype in dtypes.DIFFERENTIABLE:
            self._carriers.add(value.name)
        return value

    def carries_gradient(self, value: Value) -> bool:
        """Whether a gradient for this value could reach an input."""
        return value.name in self._carriers

    def is_differentiated(self, value: Value) -> bool:
        """Whether a call so far would pass it a gradient."""
        later = itertools.takewhile(lambda call: value not in call.results, reversed(self.calls))
        readers = (call for call in later if value in values_in(call.arguments))
        return any(self.carries_gradient(result) for call in readers for result in values_in(call.results))

    def add(
        self,
        target: str,
        arguments: dict[str, Any],
        returned: Sequence[TensorType | None],
        mutates: tuple[str, ...] = (),
        random: bool = False,
        on_host: bool = False,
    ) -> Call:
        flows = any(map(self.carries_gradient, values_in(arguments)))
        flows = flows and target != STOP_GRADIENT and not schemas.reads_only_type(target)
        results = [self.new_value(kind, flows) if kind else None for kind in returned]
        results += [self.new_value(arguments[name].type, False) for name in mutates]
        return self.append(Call(target, arguments, tuple(results), mutates, random, refusals.current_line(), on_host))

    def append(self, call: Call) -> Call:
        self.calls.append(call)
        self.regions.note(call)
        return call

    def compute(self, target: str, arguments: dict[str, Any], kind: TensorType) -> Value:
        (result,) = self.add(target, arguments, [kind]).results
        assert result is not None
        return result

    def converted(self, value: Value, kind: TensorType) -> Value:
        """A copy of the value with this element type and layout."""
        arguments = schemas.bind(torch_private.to_copy, (value,), {"dtype": getattr(torch, kind.dtype)})
        return self.compute(str(torch_private.to_copy), arguments, kind)

    def repeat(self, call: Call, operand: Value) -> Call:
        """The same call on another first argument."""
        arguments = call.arguments | {next(iter(call.arguments)): operand}
        again = self.add(call.target, arguments, [result.type if result else None for result in call.results])
        self.calls[-1] = dataclasses.replace(again, location=call.location)
        return again

    def take_back(self, start: int, names: Collection[str]) -> None:
        """Remove the calls from position `start` on that compute these values."""
        later = self.calls[start:]
        self.calls[start:] = [call for call in later if not any(v.name in names for v in values_in(call.results))]
        for name in names:
            self._stopped.pop(name, None)

    def without_gradient(self, value: Value) -> Value:
        if not self.carries_gradient(value):
            return value
        if value.name not in self._stopped:
            self._stopped[value.name] = self.compute(STOP_GRADIENT, {"self": value}, value.type)
        return self._stopped[value.name]
