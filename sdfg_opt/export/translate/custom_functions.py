"""The calls that custom `autograd.Function`s and checkpointing leave in a trace."""

from collections.abc import Sequence
from typing import Any, NoReturn

from sdfg_opt.export.model import Subgraph
from sdfg_opt.export.translate.emitter import DeclinedError, Emitter, Ref, rule
from sdfg_opt.tracing.checkpoints import CHECKPOINT
from sdfg_opt.tracing.custom_functions.marker import CUSTOM_GRADIENT
from sdfg_opt.tracing.custom_functions.steps import FUNCTION_STEP
from sdfg_opt.tracing.trace import Trace


@rule(CUSTOM_GRADIENT)
def custom_gradient(
    g: Emitter,
    name: str,
    values: Sequence[Ref],
    operands: Sequence[Ref],
    captured: Sequence[Ref],
    backward: Sequence[Trace],
    reaches: Sequence[Sequence[int]],
) -> list[Ref]:
    # A constant would become an attribute, and the inputs after it would move up.
    inputs = [g.op("Identity", g.stored(ref)) for ref in (*values, *operands, *captured)]
    results = [g.declare(ref.dtype, ref.shape) for ref in inputs[: len(values)]]
    attributes: dict[str, Any] = {"function": name, "operands": len(operands), "cases": len(backward)}
    for case, (trace, positions) in enumerate(zip(backward, reaches, strict=True)):
        if positions:
            attributes |= {f"backward_{case}": Subgraph(g.subgraph(trace)), f"reaches_{case}": list(positions)}
    g.node("CustomGradient", inputs, results, **attributes)
    return results


@rule(FUNCTION_STEP.removesuffix(".default"))
def custom_function(g: Emitter, reason: str, **_: Any) -> NoReturn:
    raise DeclinedError(reason)


@rule(CHECKPOINT)
def checkpoint(g: Emitter, self: Ref) -> Ref:
    return g.op("Checkpoint", g.stored(self))
