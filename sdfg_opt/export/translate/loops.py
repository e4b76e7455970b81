"""A `scan` becomes ONNX's `Scan`. One whose body cannot run inside a kernel is unrolled."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.model import KNOWN_VALUES, Model, Subgraph
from sdfg_opt.export.translate.complex_loops import in_parts
from sdfg_opt.export.translate.dropout import dropout
from sdfg_opt.export.translate.emitter import Emitter, Ref, rule
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.recurrences import step_of
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.running import RUNNING
from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.cleanup import DROPOUT
from sdfg_opt.tracing.trace import POSITIONS, RESHAPE, SCAN, Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in

rule(POSITIONS)(lambda g: g.positions(g.result.shape[0]))
rule(RESHAPE)(lambda g, self, size: self.reshape(g.result.shape))


def _with_masks_given(body: Trace, position: int) -> tuple[Trace, list[tuple[Value, float]]]:
    """The body with each dropout as a product with a mask, which it takes from this position of its inputs on."""
    calls, masks = [], list[tuple[Value, float]]()
    for call in body.calls:
        if call.target == DROPOUT:
            shape, dtype = call.arguments["self"].type.shape, call.arguments["self"].type.dtype
            mask = Value(f"mask{len(masks)}", TensorType(dtypes.computed_in(dtype), shape, sizes.dense_strides(shape)))
            masks.append((mask, call.arguments["p"]))
            call = Call(
                "aten.mul.Tensor", {"self": call.arguments["self"], "other": mask}, call.results, location=call.location
            )
        calls.append(call)
    inputs = (*body.inputs[:position], *(mask for mask, _ in masks), *body.inputs[position:])
    return dataclasses.replace(body, inputs=inputs, calls=tuple(calls)), masks


@rule(SCAN)
def scan(
    g: Emitter,
    initial: Sequence[Ref],
    sequences: Sequence[Ref],
    captured: Sequence[Ref],
    body: Trace,
    steps: Size,
    reverse: bool,
) -> list[Ref]:
    position = len(initial) + len(sequences)
    body, masks = _with_masks_given(body, position)
    ones = ((g.convert(1, mask.type.dtype).expand([steps, *mask.type.shape]), p) for mask, p in masks)
    wanted, drawn = g.result, []
    for operand, p in ones:
        g.result = TensorType(operand.dtype, operand.shape, ())
        drawn.append(dropout(g, operand, p))
    g.result, sequences = wanted, [*sequences, *drawn]
    if not sequences:
        # ONNX takes the number of steps from a sequence.
        counter = Value("counter", TensorType("int64", (), ()))
        body = dataclasses.replace(body, inputs=(*body.inputs[:position], counter, *body.inputs[position:]))
        sequences = [g.positions(steps)]
    model = g.subgraph(body)
    # A constant would become an attribute, and the inputs after it would move up.
    constants = {node.outputs[0] for node in g.nodes if node.op in KNOWN_VALUES}
    stored = map(g.stored, (*initial, *sequences, *captured))
    inputs = [g.op("Identity", ref) if ref.name in constants else ref for ref in stored]
    kinds = [value.type for value in body.outputs]
    results = [g.declare(kind.dtype, (*[steps] * (at >= len(initial)), *kind.shape)) for at, kind in enumerate(kinds)]
    directions = {"scan_input_directions": [int(reverse)] * len(sequences)}
    directions["scan_output_directions"] = [int(reverse)] * (len(results) - len(initial))
    g.node("Scan", inputs, results, body=Subgraph(model, len(captured)), num_scan_inputs=len(sequences), **directions)
    return results


def _obstacle(call: Call, translate: Callable[[Trace], Model]) -> str:
    """Why a scan cannot be a loop in a kernel, or ""."""
    body = _with_masks_given(call.arguments["body"], 0)[0]
    values = (*body.inputs, *(value for inner in body.calls for value in values_in(inner.results)))
    if any(0 in value.type.shape for value in values):
        return "a tensor in it is empty"
    for node in translate(body).all_nodes():
        if node.op == "Call":
            return f"{node.attributes['target']} is a step of its own, which cannot run inside a kernel"
        if node.op == "Scan":
            return "it holds another loop, which is rolled instead"
        if node.op in RUNNING:
            return "a running sum, product or extreme in it is a loop of its own"
        if node.op in ("Conv", "ConvTranspose"):
            return "its convolutions run faster as kernels of their own"
    return ""


def _unrolled(call: Call, prefix: str) -> list[Call]:
    given, body, calls = call.arguments, call.arguments["body"], list[Call]()

    def add(target: str, arguments: dict[str, object], result: Value) -> Value:
        calls.append(Call(target, arguments, (result,), location=call.location))
        return result

    carry, count = list(given["initial"]), len(given["initial"])
    steps: dict[int, list[Value]] = {}
    for step in range(given["steps"])[:: -1 if given["reverse"] else 1]:
        elements = [
            add(
                "aten.select.int",
                {"self": sequence, "dim": 0, "index": step},
                Value(f"{prefix}{step}_x{at}", step_of(sequence.type), body.inputs[count + at].is_number),
            )
            for at, sequence in enumerate(given["sequences"])
        ]
        inner, results = subtraces.inlined(body, [*carry, *elements, *given["captured"]], f"{prefix}{step}_")
        calls += inner
        carry, steps[step] = results[:count], results[count:]
    for at, result in enumerate(call.results):
        if result and at < count:
            add("aten.alias.default", {"self": carry[at]}, result)
        elif result:
            add("aten.stack.default", {"tensors": tuple(steps[t][at - count] for t in sorted(steps)), "dim": 0}, result)
    return calls


def with_loops_that_fit(trace: Trace, translate: Callable[[Trace], Model], most_calls: float = math.inf) -> Trace:
    """Unroll each scan that cannot be a loop in a kernel, and note why. Its length must then be fixed."""
    calls, reasons, pending = [], dict(trace.unrolled), list(reversed(trace.calls))
    while pending:
        call = pending.pop()
        if call.target == SCAN and len(parts := in_parts(call)) > 1:
            pending += reversed(parts)
        elif not (reason := call.target == SCAN and _obstacle(call, translate)):
            calls.append(call)
        elif (
            isinstance(steps := call.arguments["steps"], int)
            and steps * len(call.arguments["body"].calls) <= most_calls
        ):
            reasons[call.location] = reason
            pending += reversed(_unrolled(call, f"{next(values_in(call.results)).name}_"))
        else:
            raise UnsupportedError(
                f"The loop at {call.location} must be unrolled, since {reason}. "
                f"Building its {steps} steps would take too long, so decorate one step instead."
            )
    return dataclasses.replace(trace, calls=tuple(calls), unrolled=tuple(reasons.items()))
