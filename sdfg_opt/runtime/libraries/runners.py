"""How each kind of call in a launch plan runs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.ir.calls import CallKind
from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.libraries import convolutions, folded_weights, products, torch_calls
from sdfg_opt.runtime.native import NativeStep

Operand = tuple[str, Layout]
"""A buffer's name, and the layout in which a call sees it."""


@dataclasses.dataclass(frozen=True)
class BoundCall:
    """A call step with its sizes known."""

    name: str
    attributes: dict[str, Any]
    inputs: list[Operand]
    outputs: list[Operand]
    symbols: Mapping[str, int]
    device: torch.device

    @property
    def result_layouts(self) -> list[Layout]:
        return [layout for _, layout in self.outputs]


@dataclasses.dataclass(frozen=True)
class Runner:
    operands: Sequence[Operand]
    function: NativeStep | Callable[[Sequence[Tensor]], Sequence[Tensor]]
    """A native step takes the operands' addresses. Any other takes them as tensors, and returns what it has made."""
    needs_own_storages: bool = False
    """Whether it may look at an operand's whole storage."""
    held: Sequence[int] = ()
    """The operands that it may hold on to after the call, whose memory must therefore not be used again."""


def _running_sum(source: Tensor, result: Tensor, axis: int) -> None:
    torch.cumsum(source, axis, dtype=result.dtype, out=result)


LIBRARY_CALLS: dict[str, Callable[..., None]] = {
    "MatMul": products.matrix_product,
    "RunningSum": _running_sum,
    # Its name in saved modules of the first release.
    "Scan": _running_sum,
}
"""The routines that write into planned buffers. Each takes its inputs and then its outputs, as strided tensors."""


def _library(call: BoundCall) -> Runner:
    name, attributes, operands = call.name, call.attributes, [*call.inputs, *call.outputs]
    if name in convolutions.MAKERS:
        matrices = convolutions.as_product(name, *(layout for _, layout in operands))
        name, attributes, operands = "MatMul", {}, [(operands[at][0], layout) for at, layout in matrices]
    on_cpu = name == "MatMul" and call.device.type == "cpu"
    if on_cpu and (product := products.native_product(*(layout for _, layout in operands))):
        return Runner(operands, product)
    routine = functools.partial(LIBRARY_CALLS[name], **attributes)

    def write(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        routine(*tensors)
        return ()

    return Runner(operands, write)


def _allocating(call: BoundCall) -> Runner:
    return Runner(call.inputs, convolutions.maker(call.name, call.result_layouts[0], call.attributes))


def _kept(call: BoundCall) -> Runner:
    return Runner(call.inputs, folded_weights.keeper(call.inputs, call.result_layouts, **call.attributes))


def _torch(call: BoundCall) -> Runner:
    function = torch_calls.function_for(call.name, call.attributes, call.symbols, call.device)
    held = torch_calls.held_inputs(call.name, call.attributes, len(call.inputs))
    return Runner(call.inputs, functools.partial(_in_own_memory, function, call.result_layouts), True, held)


def _in_own_memory(function: torch_calls.Function, layouts: Sequence[Layout], inputs: Sequence[Tensor]) -> list[Any]:
    """Calls the function, and copies each result that shares its storage, as a view of the workspace does."""
    taken, results = {tensor.untyped_storage().data_ptr() for tensor in inputs}, []
    for layout, result in zip(layouts, function(inputs), strict=True):
        if result is None:
            # A gradient that an operator's formula has left out.
            return [result]
        fresh = layout.is_all_of_storage(result) and result.untyped_storage().data_ptr() not in taken
        results.append(result.detach() if fresh else layout.copy_of(result.detach()))
        taken.add(results[-1].untyped_storage().data_ptr())
    return results


RUNNERS: dict[CallKind, Callable[[BoundCall], Runner]] = {
    CallKind.LIBRARY: _library,
    CallKind.ALLOCATING: _allocating,
    CallKind.KEPT: _kept,
    CallKind.TORCH: _torch,
}
