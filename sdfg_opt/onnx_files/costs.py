"""Refuses a node whose attributes or constant inputs ask for more memory or time than the limits allow.

A few bytes of a file can ask for any amount. Attributes and ranks are checked when the model is loaded, and sizes
with the shapes of a call, before the node is traced or run.
"""

import collections
import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from torch import Tensor

from sdfg_opt.onnx_files import limits
from sdfg_opt.onnx_files.checks import ONNX_ERRORS, opsets_of, schema_of, too_large
from sdfg_opt.onnx_files.functions import type_proto
from sdfg_opt.onnx_files.graph import Node
from sdfg_opt.onnx_files.operators.registry import OPERATORS
from sdfg_opt.onnx_files.protos import reads, subgraphs
from sdfg_opt.onnx_files.values import Known, Value, is_recording, to_array

Types = Mapping[str, TypeProto]
Data = Mapping[str, TensorProto]
Shape = list[int]

_POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
_WEIGHTS_AT = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "DeformConv": 1, "QLinearConv": 3}
_SIZED = frozenset(
    {
        *_POOLS,
        *_WEIGHTS_AT,
        *("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix"),
        *("Multinomial", "OneHot", "Pad", "RandomNormal", "RandomUniform", "Resize", "RoiAlign", "STFT"),
        *("TfIdfVectorizer", "Tile", "Upsample"),
    }
)
"""The operators whose results get their sizes from attributes or from the values of inputs."""
_SIZED_IF_EMPTY = frozenset({"DepthToSpace", "Reshape", "SpaceToDepth"})
"""These keep the number of elements, which bounds no extent if it is 0."""


def _shape(kind: TypeProto | None) -> Shape | None:
    """The shape, if all of it is known."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return [dim.dim_value for dim in dims] if all(d.HasField("dim_value") and d.dim_value >= 0 for d in dims) else None


def _elements(shape: Iterable[int]) -> int:
    """The elements of a shape, with 1 for each empty dimension, since a sum over that would leave the others."""
    return math.prod(max(extent, 1) for extent in shape)


def inferred(node: NodeProto, opsets: Mapping[str, int], types: Types, data: Data) -> dict[str, TypeProto]:
    """The types of the node's outputs. What is ill-typed gives none, and is reported elsewhere."""
    schema, names = schema_of(node, opsets), reads(node)
    if schema is None or (not names and node.input):
        return {}
    given = {name: types.get(name, TypeProto()) for name in names}
    if not schema.has_type_and_shape_inference_function and names:
        # ONNX infers these through their bodies. They are normalizations and the like, which keep the rank.
        kind = given[names[0]].tensor_type
        rank = [None] * len(kind.shape.dim) if kind.HasField("shape") else None
        return dict.fromkeys(node.output[:1], helper.make_tensor_type_proto(kind.elem_type, rank))
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    known = {name: data[name] for name in names if name in data}
    with contextlib.suppress(*ONNX_ERRORS, IndexError):
        return onnx.shape_inference.infer_node_outputs(schema, node, given, known, opset_imports=imports)
    return {}


def _check_attributes(node: NodeProto) -> None:
    for attribute in node.attribute:
        most = limits.MOST_BY_ATTRIBUTE.get(attribute.name)
        if (node.op_type, attribute.name) == ("ConvTranspose", "strides"):
            most = limits.MOST_TRANSPOSED_STRIDE
            limits.check(_elements(attribute.ints), limits.MOST_TRANSPOSED_PHASES, "its `strides` multiply to {}")
        if most is not None:
            limits.check(max(map(abs, [attribute.i, *attribute.ints])), most, f"its `{attribute.name}` holds {{}}")
        if attribute.name == "num_scan_inputs" and not 0 <= attribute.i <= len(node.input):
            raise limits.LimitError(f"it scans {attribute.i:,} inputs, and has {len(node.input)}")


def _check_lists(node: NodeProto, types: Types) -> None:
    """Check the lengths of the inputs that are read as lists of sizes or axes."""
    for position in OPERATORS[node.op_type].by_value if node.op_type in OPERATORS else ():
        if position < len(node.input) and (shape := _shape(types.get(node.input[position]))):
            limits.check_list(node.op_type, math.prod(shape))


def _padded_elements(op: str, attributes: Mapping[str, Any], x: Shape, kernel: Sequence[int]) -> int:
    """The elements of a window operator's padded input. For a pool, also check how much its windows read."""
    extents, rank = x[2:], len(x) - 2
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * rank
    is_same = attributes.get("auto_pad", b"").startswith(b"SAME")
    padded, windows = [], 1
    # Lists of the wrong lengths are ill-formed, which is reported elsewhere.
    for extent, size, step, dilation, *ends in zip(
        extents, kernel, strides, dilations, pads, pads[rank:], strict=False
    ):
        span = (size - 1) * dilation + 1
        if op == "ConvTranspose":
            padded.append((extent - 1) * step + span)
        else:
            padded.append(extent + (span - 1 if is_same else sum(max(amount, 0) for amount in ends)))
            windows *= max(padded[-1] - span, 0) // max(step, 1) + 1
    if op in _POOLS:
        limits.check_pooling(_elements(kernel), windows, _elements(extents))
    return _elements([*x[:2], *padded])


def _inner_elements(node: NodeProto, x: Shape, types: Types, data: Data) -> int:
    """The elements of the largest tensor that the node makes and that ONNX's inference does not show."""
    op, attributes = node.op_type, {each.name: helper.get_attribute_value(each) for each in node.attribute}

    def listed(position: int) -> list[int]:
        name = node.input[position] if position < len(node.input) else ""
        return numpy_helper.to_array(data[name]).reshape(-1).tolist() if name in data else []

    if op in _POOLS:
        return _padded_elements(op, attributes, x, attributes.get("kernel_shape", ()))
    if op in _WEIGHTS_AT and (weights := _shape(types.get(node.input[_WEIGHTS_AT[op]]))):
        return _padded_elements(op, attributes, x, weights[2:])
    if op == "Col2Im" and (block := listed(2)) and len(x) == 3:
        return _padded_elements(op, attributes, [x[0], x[1] // _elements(block), *listed(1)], block)
    if op == "MaxUnpool":
        return _elements(listed(2))
    if op == "Pad" and x:
        # Cropping comes last.
        pads, padded = attributes.get("pads") or listed(1), list(x)
        for axis, *ends in zip(listed(3) or range(len(x)), pads, pads[len(pads) // 2 :], strict=False):
            padded[axis % len(x)] += sum(max(amount, 0) for amount in ends)
        return _elements(padded)
    return 0


def _constant_of(node: NodeProto) -> TensorProto | None:
    """The value of a Constant node, if it is small."""
    for attribute in node.attribute if node.op_type == "Constant" and not node.domain else ():
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.INT, AttributeProto.INTS):
            value = numpy_helper.from_array(np.array(value, np.int64))
        elif attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = numpy_helper.from_array(np.array(value, np.float32))
        if isinstance(value, TensorProto) and math.prod(value.dims) <= limits.MOST_FOLDED_ELEMENTS:
            return value
    return None


def _rank(kind: TypeProto) -> int:
    inner = kind.WhichOneof("value")
    if inner in ("sequence_type", "optional_type"):
        return _rank(getattr(kind, inner).elem_type)
    return len(kind.tensor_type.shape.dim)


def _check_graph(graph: GraphProto, opsets: Mapping[str, int], passed: Sequence[str], types: Any, data: Any) -> None:
    """`types` and `data` are the scopes around the graph, and `passed` the inputs of its node."""
    own = {value.name: value.type for value in graph.input}
    for value, name in zip(reversed(graph.input), reversed(passed), strict=False):
        if not _rank(value.type) and name in types:
            # ONNX hands the body this type or a slice of it, so its rank is a bound.
            element = types[name].tensor_type.elem_type or value.type.tensor_type.elem_type
            own[value.name] = helper.make_tensor_type_proto(element, [None] * _rank(types[name]))
    types, data = types.new_child(own), data.new_child()
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if math.prod(tensor.dims) <= limits.MOST_FOLDED_ELEMENTS:
            data[tensor.name] = tensor
    for node in graph.node:
        for inner in subgraphs(node):
            _check_graph(inner, opsets, node.input, types, data)
        try:
            if not node.domain:
                _check_attributes(node)
                _check_lists(node, types)
            results = inferred(node, opsets, types, data)
            limits.check(max(map(_rank, results.values()), default=0), limits.MOST_DIMENSIONS, "it makes {} dimensions")
        except limits.LimitError as error:
            raise too_large(node, error) from None
        types.update(results)
        if (value := _constant_of(node)) is not None:
            data[node.output[0]] = value


def check_model(model: ModelProto) -> None:
    """Check the attributes and the ranks in a model without functions, whose nodes are in order.

    ONNX's inference spends what a node asks for, so it is run a node at a time, each after its checks.
    """
    _check_graph(model.graph, opsets_of(model.opset_import), (), collections.ChainMap(), collections.ChainMap())


def check_call(node: Node, inputs: Sequence[Value], largest: int) -> None:
    """Check the sizes that a node makes. `largest` counts the elements of the call's largest argument or weight."""
    op = "" if node.proto.domain else node.proto.op_type
    if not (op in _SIZED or (op in _SIZED_IF_EMPTY and 0 in inputs[0].shape)):
        return
    types, data = {}, {}
    for position, (name, value) in enumerate(zip(node.inputs, inputs, strict=False)):
        if not isinstance(value, Known | Tensor):
            continue
        types[name] = type_proto(value)
        steers = node.operator is None or position in node.operator.by_value
        if steers and value.dtype and math.prod(value.shape) <= limits.MOST_FOLDED_ELEMENTS:
            if isinstance(value, Known):
                data[name] = numpy_helper.from_array(value.fixed())
            elif not is_recording():
                data[name] = numpy_helper.from_array(to_array(value))
    x = list(inputs[0].shape) if inputs else []
    results = inferred(node.proto, node.opsets, types, data).values()
    made = max([_inner_elements(node.proto, x, types, data), *(_elements(_shape(kind) or ()) for kind in results)])
    most = limits.most_elements(largest, is_constant=not any(isinstance(value, Tensor) for value in inputs))
    limits.check(made, max(most, limits.MOST_GROWTH_BY_NODE * _elements(x)), "it makes a tensor of {} elements")
