"""A loop over complex tensors, as one that takes, carries and gives their real and imaginary parts."""

import dataclasses
from collections.abc import Iterable

from sdfg_opt.ir import dtypes
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.trace import Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in

_PARTS = ("real", "imag")
_OPERANDS = ("initial", "sequences", "captured")


class _Boundary:
    """The calls that convert values on their way into a loop or its body, or on their way out."""

    def __init__(self, prefix: str, location: str) -> None:
        self.prefix, self.location = prefix, location
        self.calls: list[Call] = []
        self.wholes: dict[str, str] = {}
        """For each part, the complex value."""

    def _parts(self, value: Value) -> list[Value]:
        kind = dense_like(value.type, dtypes.PARTS[value.type.dtype])
        parts = [Value(f"{self.prefix}_{part}{len(self.wholes)}", kind) for part in _PARTS]
        self.wholes.update((part.name, value.name) for part in parts)
        return parts

    def split(self, value: Value) -> list[Value]:
        """The real values that are taken from this one."""
        if value.type.dtype not in dtypes.PARTS:
            return [value]
        parts = self._parts(value)
        for name, part in zip(_PARTS, parts, strict=True):
            self.calls.append(Call(f"aten.{name}.default", {"self": value}, (part,), location=self.location))
        return parts

    def joined(self, value: Value) -> list[Value]:
        """The real values from which this one is made."""
        if value.type.dtype not in dtypes.PARTS:
            return [value]
        parts = self._parts(value)
        arguments = dict(zip(_PARTS, parts, strict=True))
        self.calls.append(Call("aten.complex.default", arguments, (value,), location=self.location))
        return parts


def _flat(groups: Iterable[list[Value]]) -> tuple[Value, ...]:
    return tuple(value for group in groups for value in group)


def _real_body(body: Trace, location: str) -> Trace:
    start, end = _Boundary("given", location), _Boundary("found", location)
    inputs, outputs = _flat(map(start.joined, body.inputs)), _flat(map(end.split, body.outputs))
    carriers = (value.name for value in inputs if start.wholes.get(value.name, value.name) in body.differentiable)
    return subtraces.closed([*start.calls, *body.calls, *end.calls], inputs, outputs, carriers)


def in_parts(scan: Call) -> list[Call]:
    """The calls that take the place of a scan. Of these, the loop has no complex operand or result."""
    body, prefix = scan.arguments["body"], next(values_in(scan.results)).name
    if not any(value.type.dtype in dtypes.PARTS for value in (*body.inputs, *body.outputs)):
        return [scan]
    before, after = (_Boundary(f"{prefix}_{side}", scan.location) for side in ("operand", "result"))
    operands = {name: _flat(map(before.split, scan.arguments[name])) for name in _OPERANDS}
    results: list[Value | None] = []
    for result, output in zip(scan.results, body.outputs, strict=True):
        results += after.joined(result) if result else [None] * (1 + (output.type.dtype in dtypes.PARTS))
    arguments = scan.arguments | operands | {"body": _real_body(body, scan.location)}
    return [*before.calls, dataclasses.replace(scan, arguments=arguments, results=tuple(results)), *after.calls]
