"""From an ONNX model to operations, with one library node per operator."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import onnx

from sdfg_opt.dace_bridge import tasklet_code
from sdfg_opt.export.model import EXACT_ATTRIBUTES, KNOWN_VALUES, STRIDES, TORCH_DOMAIN
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.labels import labelled
from sdfg_opt.ir.operations import Arrays, Call, Loop, Operation, Operator, Scope, dense_like
from sdfg_opt.ir.subgraphs import Subgraph
from sdfg_opt.onnx_impls import fused_attention
from sdfg_opt.onnx_impls.registry import KINDS, REGISTERED, OnnxOperator
from sdfg_opt.onnx_impls.torch_operator import TorchOperator


@dataclasses.dataclass(frozen=True)
class Lowered:
    operations: list[Operation]
    arrays: Arrays
    names: dict[str, str]
    """The array for each ONNX value."""


def _metadata(proto: Any) -> dict[str, Any]:
    return {entry.key: json.loads(entry.value) for entry in proto.metadata_props}


def _type(value: onnx.ValueInfoProto) -> tuple[TensorType, bool]:
    """The type, and whether the model gives its strides."""
    tensor = value.type.tensor_type
    shape = tuple(sizes.from_text(d.dim_param) if d.dim_param else d.dim_value for d in tensor.shape.dim)
    given = _metadata(value).get(STRIDES)
    strides = sizes.dense_strides(shape) if given is None else tuple(map(sizes.from_text, given))
    return TensorType(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, shape, strides), given is not None


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """The node's attributes as Python values. ONNX rounds floats to 32 bits, so the exact ones come from metadata."""
    found = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    found = {name: value.decode() if isinstance(value, bytes) else value for name, value in found.items()}
    return found | _metadata(node).get(EXACT_ATTRIBUTES, {})


def _captured(graph: onnx.GraphProto) -> list[str]:
    """The values of enclosing graphs that a subgraph refers to."""
    own = {"", *(value.name for value in graph.input), *(name for node in graph.node for name in node.output)}
    return [name for name in dict.fromkeys(name for node in graph.node for name in _inputs(node)) if name not in own]


def _inputs(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, followed by what its subgraphs capture."""
    return [*node.input, *(name for each in node.attribute if each.HasField("g") for name in _captured(each.g))]


def _subgraph(graph: onnx.GraphProto, outer: Mapping[str, tuple[TensorType, bool]]) -> Subgraph:
    """Its inputs are its own, followed by those that it captures."""
    captured = _captured(graph)
    lowered = _lower(graph, {name: outer[name] for name in captured})
    calls = tuple(operation for operation in lowered.operations if isinstance(operation, Call))
    inputs = tuple(lowered.names[name] for name in (*(value.name for value in graph.input), *captured))
    outputs = tuple(lowered.names[value.name] for value in graph.output)
    return Subgraph(calls, lowered.arrays, inputs, outputs, len(captured))


def lower(model: onnx.ModelProto) -> Lowered:
    """One library call for each ONNX node. Small constants and sizes become attributes of the nodes that read them."""
    return _lower(model.graph, {})


def _lower(graph: onnx.GraphProto, captured: Mapping[str, tuple[TensorType, bool]]) -> Lowered:
    types = {value.name: _type(value) for value in (*graph.input, *graph.value_info, *graph.output)} | dict(captured)
    arrays = Arrays()
    ends = (*(value.name for value in (*graph.input, *graph.output)), *captured)
    names = {name: arrays.declare(name.rpartition("/")[2], types[name][0]) for name in ends}
    known: dict[str, dict[str, Any]] = {}
    operations: list[Operation] = []
    for at, node in enumerate(graph.node):
        attributes = _attributes(node)
        if node.op_type in KNOWN_VALUES:
            tensor, _ = types[node.output[0]]
            values = attributes.get("expressions") or onnx.numpy_helper.to_array(attributes["value"]).ravel().tolist()
            values = [value.decode() if isinstance(value, bytes) else value for value in values]
            known[node.output[0]] = {"dtype": tensor.dtype, "shape": tensor.shape, "values": values}
            continue
        operands = _inputs(node)
        inputs = tuple(names[name] for name in operands if name in names)
        attributes |= {each.name: _subgraph(each.g, types).to_json() for each in node.attribute if each.HasField("g")}
        for name in (name for name in node.output if name and name not in names):
            tensor, has_strides = types[name]
            alike = [arrays[source] for source in inputs if arrays[source].shape == tensor.shape and not has_strides]
            names[name] = arrays.declare(node.op_type, dense_like(alike[0] if alike else tensor, tensor.dtype))
        operator: Operator
        if node.domain == TORCH_DOMAIN:
            kind = fused_attention.FusedAttention if attributes["target"] == fused_attention.TARGET else TorchOperator
            operator = kind(labelled(attributes["target"], [((at,), False)]), attributes["call"])
        else:
            label = labelled(node.op_type, [((at,), False)])
            operator = KINDS.get(node.op_type, OnnxOperator).for_node(label, attributes, operands, node.output, known)
        operations.append(Call(operator, inputs, tuple(names[name] for name in node.output if name)))
    return Lowered(operations, arrays, names)


def sharing_a_gradient(lowered: Lowered) -> list[tuple[str, ...]]:
    """The pairs of arrays that are only added to each other. PyTorch gives both the same tensor as their gradient."""
    uses = collections.Counter(name for operation in lowered.operations for name in operation.inputs)
    sums = (operation.inputs for operation in lowered.operations if operation.label == "Add")
    return [pair for pair in sums if len(pair) == 2 and all(uses[name] == 1 for name in pair)]


def registered_code(lowered: Lowered) -> list[str]:
    """What the registered operators compute here. Their functions cannot be hashed, but this text can."""
    arrays, lines = Arrays(lowered.arrays), []
    pending = list(lowered.operations)
    for operation in pending:
        if isinstance(operation, Loop):
            reads = {node: str(node.detail) for node in operation.reads}
            stores = {
                f"{s.target} {s.combine}": tasklet_code.Assignment(s.value, s.positions) for s in operation.stores
            }
            lines.append(f"{operation.extents} {tasklet_code.to_python(stores, reads)}")
        elif isinstance(operation, Call):
            lines.append(repr(operation))
            pending += operation.operator.inner_calls(arrays)
            if operation.operator.name in REGISTERED or not operation.operator.is_library_call:
                pending += operation.operator.expand(operation, arrays) or []
        elif isinstance(operation, Scope):
            pending += operation.body
    return lines
