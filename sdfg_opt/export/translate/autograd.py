"""The calls that custom `autograd.Function`s, checkpointing and `autograd.grad` leave in a trace."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from sdfg_opt.export.model import Node, Subgraph
from sdfg_opt.export.translate.emitter import DeclinedError, Emitter, Ref, rule
from sdfg_opt.tracing.checkpoints import CHECKPOINT
from sdfg_opt.tracing.custom_functions.marker import CUSTOM_GRADIENT
from sdfg_opt.tracing.custom_functions.steps import FUNCTION_STEP
from sdfg_opt.tracing.inner_gradients import GRADIENTS
from sdfg_opt.tracing.trace import Trace


def _arrays(g: Emitter, refs: Iterable[Ref]) -> list[Ref]:
    """The values as inputs of a subgraph. A constant would become an attribute, and those after it would move up."""
    return [g.op("Identity", ref) if ref.name in g.constants else ref for ref in map(g.stored, refs)]


def _unpinned(node: Node) -> Node:
    """A step of PyTorch's without its place among the draws, and so without a tape. Its gradient runs it again."""
    call = json.loads(node.attributes["call"])
    outputs = node.outputs[: -1 if call.pop("tape", None) else None]
    call.pop("draw", None)
    return dataclasses.replace(
        node, outputs=outputs, attributes=node.attributes | {"call": json.dumps(call, sort_keys=True)}
    )


def _subgraph(g: Emitter, trace: Trace) -> Subgraph:
    """It draws nothing, and the numbers of its steps would clash with those of the graph that it is expanded in."""
    model = g.subgraph(trace)
    nodes = (_unpinned(node) if node.op == "Call" else node for node in model.nodes)
    return Subgraph(dataclasses.replace(model, nodes=tuple(node for node in nodes if node.outputs)))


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
    inputs = _arrays(g, (*values, *operands, *captured))
    results = [g.declare(ref.dtype, ref.shape) for ref in inputs[: len(values)]]
    attributes: dict[str, Any] = {"function": name, "operands": len(operands), "cases": len(backward)}
    for case, (trace, positions) in enumerate(zip(backward, reaches, strict=True)):
        if positions:
            attributes |= {f"backward_{case}": _subgraph(g, trace), f"reaches_{case}": list(positions)}
    g.node("CustomGradient", inputs, results, **attributes)
    return results


@rule(FUNCTION_STEP.removesuffix(".default"))
def custom_function(g: Emitter, reason: str, **_: Any) -> NoReturn:
    raise DeclinedError(reason)


@rule(CHECKPOINT)
def checkpoint(g: Emitter, self: Ref) -> Ref:
    return g.op("Checkpoint", g.stored(self))


@rule(GRADIENTS)
def gradients(
    g: Emitter, operands: Sequence[Ref], captured: Sequence[Ref], cotangents: Sequence[Ref], forward: Trace
) -> list[Ref]:
    inputs = _arrays(g, (*operands, *captured, *cotangents))
    results = [g.declare(ref.dtype, ref.shape) for ref in inputs[: len(operands)]]
    g.node("Gradients", inputs, results, forward=_subgraph(g, forward))
    return results
