"""Visits and replaces the values and sizes in a trace."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy

from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.trace import Trace, Value


def values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from values_in(item)


def canonical(kind: TensorType, examples: Mapping[Size, int]) -> TensorType:
    """Fix the strides that address nothing: those of an empty tensor, and of dimensions of size 1.

    Such a dimension steps over all that follow it, as in contiguous and in channels-last tensors.
    """
    if 0 in kind.shape:
        return dataclasses.replace(kind, strides=sizes.dense_strides([extent or 1 for extent in kind.shape]))
    if 1 not in kind.shape:
        return kind
    strides, spans = list(kind.strides), [1]
    for dimension, extent in reversed(list(enumerate(kind.shape))):
        if extent == 1:
            strides[dimension] = max(spans, key=lambda span: sizes.substitute(span, examples))
        else:
            spans.append(sizes.normal(extent * strides[dimension]))
    return dataclasses.replace(kind, strides=tuple(strides))


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """Replaces sizes and the names of values, and leaves types canonical."""

    size: Callable[[Size], Size]
    examples: Mapping[Size, int]
    """A value for each symbol that `size` returns."""
    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _types: dict[TensorType, TensorType] = dataclasses.field(default_factory=dict)

    def type(self, kind: TensorType) -> TensorType:
        if kind not in self._types:
            replaced = TensorType(kind.dtype, self.argument(kind.shape), self.argument(kind.strides))
            self._types[kind] = canonical(replaced, self.examples)
        return self._types[kind]

    def argument(self, argument: Any) -> Any:
        if isinstance(argument, Value):
            return Value(self.names.get(argument.name, argument.name), self.type(argument.type), argument.is_number)
        if isinstance(argument, tuple):
            return tuple(map(self.argument, argument))
        if isinstance(argument, dict):
            return {name: self.argument(item) for name, item in argument.items()}
        if isinstance(argument, Trace):
            return dataclasses.replace(self, names={}).trace(argument, ())
        return self.size(argument) if isinstance(argument, sympy.Expr) else argument

    def trace(self, trace: Trace, symbols: tuple[str, ...]) -> Trace:
        calls = tuple(
            dataclasses.replace(call, arguments=self.argument(call.arguments), results=self.argument(call.results))
            for call in trace.calls
        )
        differentiable, parameters = (
            SortedNames(self.names.get(name, name) for name in group)
            for group in (trace.differentiable, trace.parameters)
        )
        inputs, outputs = self.argument(trace.inputs), self.argument(trace.outputs)
        vertices = self.argument(trace.vertices)
        notes: Any = {"unrolled": trace.unrolled, "rolled": trace.rolled}
        return Trace(inputs, calls, outputs, differentiable, parameters, symbols, vertices, **notes)


class SortedNames(frozenset[str]):
    """A set that prints the same in every process, so that the text of a trace can key a cache."""

    def __repr__(self) -> str:
        return f"frozenset({sorted(self)})"
