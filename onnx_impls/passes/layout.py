"""Gives a convolutional network one layout, with the channels innermost."""

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.operations import Call, Foreign, Operation
from sdfg_opt.onnx_impls.windows import activation_type

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_REARRANGING = ("Reshape", "Flatten", "Transpose")


@editing
def choose_layout(graph: Graph) -> list[Operation]:
    """Put the channels innermost in convolutions' results, and in all of their rank that is computed from them.

    Inputs and outputs keep PyTorch's, as do the operands of its own operators. So a single convolution would pay for
    two conversions, and is left as it is.
    """
    calls = [operation for operation in graph.operations if isinstance(operation, Call)]
    if sum(call.label in _CONVOLUTIONS for call in calls) < 2 or settings.current().differentiated:
        return graph.operations
    if settings.choose("layout", "channels_last", ["as_in_pytorch"]) != "channels_last":
        return graph.operations
    fixed = set(graph.external)
    for operation in graph.operations:
        if isinstance(operation, Foreign) or (isinstance(operation, Call) and operation.operator.is_library_call):
            fixed.update(operation.inputs, operation.outputs)
    moved: set[str] = set()
    for call in (call for call in calls if call.label not in _REARRANGING):
        ranks = {len(graph.arrays[name].shape) for name in call.inputs if name in moved}
        for name in (name for name in call.outputs if name not in fixed):
            tensor = graph.arrays[name]
            if call.label in _CONVOLUTIONS or len(tensor.shape) in ranks:
                graph.arrays[name] = activation_type(tensor.dtype, tensor.shape, channels_last=True)
                moved.add(name)
    return graph.operations
