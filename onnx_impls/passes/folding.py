"""Without gradients, a convolution's weights are prepared once, with the batch normalization after it folded in."""

from collections.abc import Sequence
from typing import Any

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import Call, Operation, by_array, dense_like
from sdfg_opt.onnx_impls.convolutions import Geometry
from sdfg_opt.onnx_impls.registry import REGISTERED, OnnxOperator
from sdfg_opt.onnx_impls.winograd import POINTS


def _public(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.operator.attributes.items() if not name.startswith("_")}


def _takes_only_weights(operation: Operation, name: str) -> bool:
    """Whether it is our own operator of that name, with parameters and buffers for all inputs but the first."""
    if not isinstance(operation, Call) or operation.label != name or operation.pure or name in REGISTERED:
        return False
    arrays = all(entry in ("array", None) for entry in operation.operator.attributes.get("_inputs", ()))
    return arrays and settings.current().parameters.issuperset(operation.inputs[1:])


def _folded(graph: Graph, convolution: Call, normalization: Call | None) -> list[Call]:
    """The calls that take the place of both."""
    arrays, (source, weights, *bias) = graph.arrays, convolution.inputs
    (result,) = (normalization or convolution).outputs
    unchanged = [convolution, normalization] if normalization else [convolution]
    attributes, shape = _public(convolution), arrays[weights].shape
    geometry = Geometry.of(len(shape) - 2, **attributes).suited_to(shape, arrays[source], arrays[result])
    packable = geometry.method == "library" and geometry.channels_last and len(shape) == 4
    packed = packable and settings.current().device == "cpu" and arrays[weights].dtype == "float32"
    if not (settings.current().freeze or packed or geometry.method == "winograd"):
        # Comparing the weights in each call would cost more than preparing them.
        return unchanged
    shape = (*shape[:2], POINTS, 1) if geometry.method == "winograd" else shape
    prepared = [arrays.declare("folded", geometry.weight_type(arrays[weights].dtype, shape))]
    statistics: Sequence[str] = ()
    details: dict[str, Any] = {}
    if packed:
        details = {"packed": vars(geometry), "example": list(map(typical, arrays[source].shape))}
    if normalization:
        statistics = normalization.inputs[1:]
        prepared.append(arrays.declare("folded", dense_like(arrays[statistics[0]])))
        details["epsilon"] = _public(normalization).get("epsilon", 1e-5)
    elif geometry.method == "tiled" or (
        not packed and shape == arrays[weights].shape and arrays[weights].lies_as(arrays[prepared[0]])
    ):
        return unchanged
    if settings.current().freeze:
        details["frozen"] = True
    origins = origins_of(convolution.label) | origins_of((normalization or convolution).label)
    inputs = ["array", "array" if bias else None, *["array"] * len(statistics)]
    fold = OnnxOperator.of(labelled("FoldedWeights", origins), _inputs=inputs, _arity=2, **details)
    convolve = OnnxOperator.of(labelled("FoldedConv", origins), **vars(geometry), packed=packed)
    return [
        Call(fold, (weights, *bias, *statistics), tuple(prepared)),
        Call(convolve, (source, prepared[0], *(prepared[1:] or bias)), (result,)),
    ]


@editing
def fold_weights(graph: Graph) -> list[Operation]:
    """Move the preparation of each convolution's weights into a step that keeps its results between calls.

    Without `freeze` that step compares all bytes of its inputs, which a GPU cannot do without a synchronization.
    Half-precision weights take no normalization, since they would be rounded once more. Nor do those on a GPU, where
    a change of the running statistics could not be seen.
    """
    if not settings.current().infers:
        return graph.operations
    readers, replaced = by_array(graph.operations, "inputs"), dict[Operation, Sequence[Operation]]()
    for call in (op for op in graph.operations if isinstance(op, Call) and _takes_only_weights(op, "Conv")):
        (result,), normalization = call.outputs, None
        foldable = graph.arrays[result].dtype not in dtypes.HALVES and settings.current().device == "cpu"
        if foldable and result not in graph.external:
            match readers.get(result):
                case [Call() as reader] if _takes_only_weights(reader, "BatchNormalization"):
                    normalization, replaced[reader] = reader, []
        replaced[call] = _folded(graph, call, normalization)
    return [new for operation in graph.operations for new in replaced.get(operation, [operation])]
