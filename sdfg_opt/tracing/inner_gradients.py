"""Traces `torch.autograd.grad` inside `forward`.

A gradient is one call, with a copy of the calls that it differentiates. Our own autodiff expands it. Its arguments are:

`operands`    What it differentiates by. It has a result for each.
`captured`    What else those calls read.
`cotangents`  One for each output of `forward`.
`forward`     The subtrace from the operands and `captured` to the differentiated values.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.ir import dtypes
from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import Call, Value
from sdfg_opt.tracing.trace_builder import type_of
from sdfg_opt.tracing.traversal import values_in

GRADIENTS = "sdfg_opt.gradients"


def _since(calls: Sequence[Call], values: Sequence[Value]) -> Sequence[Call]:
    """The calls from the first that computes one of the values, or all if one is an input."""
    missing, start = {value.name for value in values}, len(calls)
    while missing and start:
        start -= 1
        missing -= {value.name for value in values_in(calls[start].results)}
    return calls[start:]


def _between(calls: Sequence[Call], operands: Sequence[Value], outputs: Sequence[Value]) -> tuple[list[Call], set[str]]:
    """The calls that a gradient passes on its way from the outputs to the operands, and the values that it reaches."""
    starts = {value.name for value in operands}
    flowing = subtraces.reached(calls, starts)
    path, passed = [], flowing & {value.name for value in outputs}
    for call in reversed(calls):
        results = passed.intersection(value.name for value in values_in(call.results))
        sources = flowing.intersection(value.name for value in values_in(call.arguments))
        if results and sources and subtraces.passes_gradient(call):
            if not results.isdisjoint(starts):
                raise Refusal("it asks for the gradients of two tensors of which one feeds the other", "Ask twice.")
            path.append(call)
            passed |= sources
    return path[::-1], passed


def _cotangent(output: Tensor, given: Tensor | None) -> Tensor:
    if not output.requires_grad:
        raise RuntimeError("a differentiated tensor does not require a gradient")
    if given.shape != output.shape if given is not None else output.numel() != 1:
        raise RuntimeError("a differentiated tensor needs a cotangent of its shape")
    return torch.ones_like(output) if given is None else given.to(output.dtype)


def grad(
    mode: DispatchMode,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    *,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """What `torch.autograd.grad` returns."""
    fake_inputs, builder = mode.fake_inputs, mode.builder
    if is_grads_batched or not all(isinstance(each, Tensor) for each in (*outputs, *inputs)):
        raise Refusal("it asks for batched gradients, or for those of edges of autograd's graph")
    if not all(tensor.requires_grad for tensor in inputs):
        raise RuntimeError("a tensor to differentiate by does not require a gradient")
    given = [grad_outputs] * len(outputs) if grad_outputs is None or isinstance(grad_outputs, Tensor) else grad_outputs
    with torch.set_grad_enabled(create_graph):
        cotangents = [mode.use(_cotangent(*pair)) for pair in zip(outputs, given, strict=True)]
    with torch.enable_grad():
        roots, wanted = list(map(mode.use, outputs)), list(map(mode.use, inputs))
    former = [value for tensor in inputs for value in fake_inputs.leaves.get(fake_inputs.alias(tensor), [])[:-1]]
    path, passed = _between(_since(builder.calls, [*wanted, *former]), [*wanted, *former], roots)
    if any(value.name in passed for value in former):
        raise Refusal("it asks for the gradient of a tensor that it has edited since its use", "Ask before the edit.")
    if any(call.random for call in path):
        raise Refusal("it asks for a gradient through a random operator or one of your own")
    tensors = {value.name: tensor for value, tensor in zip(wanted, inputs, strict=True) if value.name in passed}
    if not (allow_unused or materialize_grads) and any(value.name not in passed for value in wanted):
        raise RuntimeError("a tensor to differentiate by has not been used")
    found = {}
    if tensors:
        operands = tuple({value.name: value for value in wanted if value.name in passed}.values())
        seeded = [(root, seed) for root, seed in zip(roots, cotangents, strict=True) if root.name in passed]
        blanks = [fake_inputs.blank(each.shape, None, each.dtype, each.device) for each in tensors.values()]
        results = _record(mode, path, operands, seeded, blanks)
        for name, blank, value in zip(tensors, blanks, results, strict=True):
            value = value if create_graph else builder.without_gradient(value)
            found[name] = fake_inputs.stand_in(blank, fake_inputs.new_alias(value), create_graph)
    pairs = zip(wanted, inputs, strict=True)
    return tuple(
        torch.zeros_like(tensor) if materialize_grads and value.name not in found else found.get(value.name)
        for value, tensor in pairs
    )


def _record(
    mode: DispatchMode,
    path: Sequence[Call],
    operands: tuple[Value, ...],
    seeded: Sequence[tuple[Value, Value]],
    blanks: Sequence[Tensor],
) -> list[Value]:
    """Add the call. `seeded` pairs each differentiated value with its cotangent; `blanks` have the results' types."""
    roots, cotangents = zip(*seeded, strict=True)
    captured = subtraces.captured_by(path, roots, operands)
    inputs = (*operands, *captured)
    if any(value.type.dtype in dtypes.PARTS for value in (*inputs, *roots)):
        raise Refusal("it asks for a gradient of complex numbers")
    forward = subtraces.closed(
        path, inputs, roots, [each.name for each in inputs if mode.builder.carries_gradient(each)]
    )
    arguments = {"operands": operands, "captured": captured, "cotangents": cotangents, "forward": forward}
    return list(values_in(mode.builder.add(GRADIENTS, arguments, list(map(type_of, blanks))).results))
