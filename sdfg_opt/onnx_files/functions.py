"""ONNX defines many operators in terms of others. This gives such a definition for one node."""

from collections.abc import Sequence

import torch
from onnx import FunctionProto, NodeProto, TypeProto, helper

from sdfg_opt.onnx_files.checks import opsets_of, schema_of
from sdfg_opt.onnx_files.graph import Node, OnnxGraph, Parser
from sdfg_opt.onnx_files.protos import all_nodes
from sdfg_opt.onnx_files.values import CODES, DeclinedError, Value, require


def type_proto(value: Value, sized: bool = True) -> TypeProto:
    """Symbolic sizes stay open."""
    if value is None:
        return TypeProto()
    if isinstance(value, list):
        require(value, "it takes an empty sequence")
        return helper.make_sequence_type_proto(type_proto(value[0], sized=False))
    code = CODES[value.dtype] if value.dtype else helper.np_dtype_to_tensor_dtype(value.array.dtype)
    shape = [None if isinstance(extent, torch.SymInt) else extent for extent in value.shape]
    return helper.make_tensor_type_proto(code, shape if sized else None)


def _definition(node: Node, inputs: Sequence[Value]) -> FunctionProto:
    schema = schema_of(node.proto, node.opsets)
    assert schema is not None
    # A body stays valid for the later opsets in which the operator has not changed.
    plain = [version for version in schema.function_opset_versions if version <= node.opsets[""]]  # type: ignore[attr-defined]
    typed = [v for v in schema.context_dependent_function_opset_versions if v <= node.opsets[""]]  # type: ignore[attr-defined]
    body = b""
    if plain:
        body = schema.get_function_with_opset_version(max(plain))  # type: ignore[attr-defined]
    elif typed:
        types = [type_proto(value).SerializeToString() for value in inputs]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(typed), node.proto.SerializeToString(), types
        )
    function = FunctionProto.FromString(body)
    if not function.node:
        raise DeclinedError("ONNX does not define it for these inputs")
    defaults = {name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type}
    _bind(function.node, defaults | {attribute.name: attribute for attribute in node.proto.attribute})
    return function


def _bind(nodes: Sequence[NodeProto], attributes: dict) -> None:
    """Replaces each reference to an attribute of the calling node."""
    for node in list(all_nodes(nodes)):
        for position, attribute in reversed(list(enumerate(node.attribute))):
            name, source = attribute.name, attribute.ref_attr_name
            if source in attributes:
                attribute.CopyFrom(attributes[source])
                attribute.name = name
            elif source:
                del node.attribute[position]


def body_of(node: Node, inputs: Sequence[Value]) -> OnnxGraph:
    """A graph with the node's inputs, and those of its outputs that are used."""
    function = _definition(node, inputs)
    outputs = tuple(name for name, used in zip(function.output, node.used, strict=False) if used)
    nodes = Parser({**node.opsets, **opsets_of(function.opset_import)}).nodes(function.node, outputs)
    return OnnxGraph(tuple(function.input), outputs, (), {}, nodes)
