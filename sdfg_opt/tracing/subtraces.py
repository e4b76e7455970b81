"""Traces that are arguments of a call, such as the body of a loop. Each is closed, and has names of its own."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sdfg_opt.ir import dtypes
from sdfg_opt.tracing import schemas
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Trace, Value
from sdfg_opt.tracing.traversal import SortedNames, values_in


def mapped(argument: Any, change: Callable[[Value], Any]) -> Any:
    """An argument, or a collection of them, with each value changed. A subtrace stays as it is."""
    if isinstance(argument, tuple):
        return tuple(mapped(item, change) for item in argument)
    if isinstance(argument, dict):
        return {name: mapped(item, change) for name, item in argument.items()}
    return change(argument) if isinstance(argument, Value) else argument


def replaced(call: Call, values: Mapping[str, Value]) -> Call:
    """The call with other operands and results, by the names of the old ones."""
    arguments, results = mapped((call.arguments, call.results), lambda value: values.get(value.name, value))
    return dataclasses.replace(call, arguments=arguments, results=results)


def passes_gradient(call: Call) -> bool:
    return call.target != STOP_GRADIENT and not schemas.reads_only_type(call.target)


def reached(calls: Iterable[Call], names: Iterable[str]) -> set[str]:
    """These values, and those from which a gradient flows back to them."""
    found = set(names)
    for call in calls:
        if passes_gradient(call) and any(value.name in found for value in values_in(call.arguments)):
            results = values_in(call.results[: len(call.results) - len(call.mutates)])
            found.update(value.name for value in results if value.type.dtype in dtypes.DIFFERENTIABLE)
    return found


def captured_by(calls: Sequence[Call], outputs: Iterable[Value], inputs: Iterable[Value]) -> tuple[Value, ...]:
    """The values that the calls and the outputs take from elsewhere than `inputs`, in the order of their first use."""
    own = {value.name for value in (*inputs, *(result for call in calls for result in values_in(call.results)))}
    used = (*(value for call in calls for value in values_in(call.arguments)), *outputs)
    return tuple({value.name: value for value in used if value.name not in own}.values())


def closed(
    calls: Sequence[Call], inputs: Sequence[Value], outputs: Sequence[Value], differentiable: Iterable[str] = ()
) -> Trace:
    """The subtrace of calls that read only `inputs`. Its values are numbered in order, so that equal ones are equal.

    `differentiable` names the inputs that carry a gradient. An output may be an input, or be given twice.
    """
    every = (*inputs, *(result for call in calls for result in values_in(call.results)))
    new = {value.name: dataclasses.replace(value, name=f"v{number}") for number, value in enumerate(every)}
    flowing = reached(calls, differentiable)
    ends = SortedNames(new[value.name].name for value in (*inputs, *outputs) if value.name in flowing)
    own_inputs, own_outputs = (tuple(new[value.name] for value in side) for side in (inputs, outputs))
    return Trace(own_inputs, tuple(replaced(call, new) for call in calls), own_outputs, ends, SortedNames(), ())


def inlined(trace: Trace, operands: Sequence[Value], prefix: str) -> tuple[list[Call], list[Value]]:
    """The calls of a subtrace on these operands, and its outputs. The names of their results start with `prefix`."""
    new = {value.name: operand for value, operand in zip(trace.inputs, operands, strict=True)}
    results = (value for call in trace.calls for value in values_in(call.results))
    new |= {value.name: dataclasses.replace(value, name=prefix + value.name) for value in results}
    return [replaced(call, new) for call in trace.calls], [new[value.name] for value in trace.outputs]


def with_numbers(call: Call, numbers: Mapping[Value, float]) -> Call:
    """The call with these numbers in place of run-time floats. Its subtraces take what is `captured` last."""
    arguments: dict[str, Any] = {n: numbers.get(x, x) if type(x) is Value else x for n, x in call.arguments.items()}

    def bound(argument: Any) -> Any:
        if not isinstance(argument, Trace):
            return tuple(map(bound, argument)) if isinstance(argument, tuple) else argument
        pairs = zip(reversed(argument.inputs), reversed(call.arguments["captured"]), strict=False)
        inner = {own: numbers[outer] for own, outer in pairs if outer in numbers}
        calls = [with_numbers(each, inner) for each in argument.calls]
        return closed(calls, [value for value in argument.inputs if value not in inner], argument.outputs)

    if "captured" in arguments:
        arguments = {name: bound(argument) for name, argument in arguments.items()}
        arguments["captured"] = tuple(value for value in arguments["captured"] if value not in numbers)
    return dataclasses.replace(call, arguments=arguments)
