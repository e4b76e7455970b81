"""The call that gives the results of a custom function their gradient. Its arguments are:

`name`      The function's, for messages.
`values`    What its `forward` has computed, without a gradient. The call's results are equal to these.
`operands`  Its arguments that need a gradient.
`captured`  What its `backward` reads of the trace.
`backward`  Subtraces from a cotangent for each result, the results and `captured` to gradients. There is one, or else
            one for each set of results that may have cotangents: the set's bit mask, less one, is its position.
`reaches`   For each of those, the positions of the operands whose gradients it returns.

Without any subtrace, it is an error to ask for the gradient.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.trace import Call, Trace, Value

CUSTOM_GRADIENT = "sdfg_opt.custom_gradient"


def with_numbers(call: Call, numbers: Mapping[Value, float]) -> Call:
    """The call with these numbers in place of the run-time floats that it takes, in a marker's subtraces too."""
    arguments: dict[str, Any] = {n: numbers.get(x, x) if type(x) is Value else x for n, x in call.arguments.items()}
    if call.target != CUSTOM_GRADIENT:
        return dataclasses.replace(call, arguments=arguments)

    def bound(trace: Trace) -> Trace:
        pairs = zip(reversed(trace.inputs), reversed(call.arguments["captured"]), strict=False)
        inner = {own: numbers[outer] for own, outer in pairs if outer in numbers}
        calls = [with_numbers(each, inner) for each in trace.calls]
        return subtraces.closed(calls, [value for value in trace.inputs if value not in inner], trace.outputs)

    arguments["captured"] = tuple(value for value in arguments["captured"] if value not in numbers)
    return dataclasses.replace(call, arguments=arguments | {"backward": tuple(map(bound, arguments["backward"]))})
