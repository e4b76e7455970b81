"""Writes a model in ONNX's own format."""

import dataclasses
import json

import numpy as np
import onnx
from onnx import helper

from sdfg_opt.export.model import EXACT_ATTRIBUTES, OWN_DOMAIN, STRIDES, TORCH_DOMAIN, Model, Node, Subgraph, ValueType
from sdfg_opt.ir import sizes

_OPSET = 24


def _type_name(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, dtype)


def _element_type(dtype: str) -> int:
    return getattr(onnx.TensorProto, _type_name(dtype).upper())


def _value(name: str, tensor: ValueType) -> onnx.ValueInfoProto:
    shape = [extent if isinstance(extent, int) else sizes.to_text(extent) for extent in tensor.shape]
    value = helper.make_tensor_value_info(name, _element_type(tensor.dtype), shape)
    if tensor.strides is not None:
        helper.set_metadata_props(value, {STRIDES: json.dumps(list(map(sizes.to_text, tensor.strides)))})
    return value


def _is_standard(node: Node, model: Model) -> bool:
    """Whether ONNX defines the operator for these types. It shifts only unsigned integers, for example."""
    if not onnx.defs.has(node.op, _OPSET):
        return False
    formal = onnx.defs.get_schema(node.op, _OPSET).inputs
    return all(
        f"tensor({_type_name(model.types[name].dtype)})" in parameter.types
        for name, parameter in zip(node.inputs, formal, strict=False)
        if name
    )


def _subgraph(subgraph: Subgraph, node: Node, attribute: str) -> onnx.GraphProto:
    """The graph with names that no enclosing graph has, but for those that it captures."""
    model, own = subgraph.model, len(subgraph.model.inputs) - subgraph.captured
    names = {name: f"{next(filter(None, node.outputs))}/{attribute}/{name.lstrip('/')}" for name in model.types}
    types = {names[name]: tensor for name, tensor in model.types.items() if name not in model.inputs[own:]}
    names |= {"": "", **dict(zip(model.inputs[own:], node.inputs[len(node.inputs) - subgraph.captured :], strict=True))}

    def renamed(these: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[name] for name in these)

    nodes = tuple(dataclasses.replace(n, inputs=renamed(n.inputs), outputs=renamed(n.outputs)) for n in model.nodes)
    whole = {names[name]: tensor for name, tensor in model.types.items()}
    inputs, outputs = renamed(model.inputs[:own]), renamed(model.outputs)
    return _graph(dataclasses.replace(model, inputs=inputs, outputs=outputs, nodes=nodes, types=whole), types)


def _node(node: Node, model: Model) -> onnx.NodeProto:
    attributes = dict(node.attributes)
    graphs = {name: attributes.pop(name) for name, value in node.attributes.items() if isinstance(value, Subgraph)}
    if node.op == "Constant":
        tensor = model.types[node.outputs[0]]
        values = np.array(attributes["value"], helper.tensor_dtype_to_np_dtype(_element_type(tensor.dtype)))
        attributes["value"] = onnx.numpy_helper.from_array(values.reshape(tensor.shape))
    elif node.op == "Cast":
        attributes["to"] = _element_type(attributes["to"])
    domain = TORCH_DOMAIN if node.op == "Call" else "" if _is_standard(node, model) else OWN_DOMAIN
    # What ONNX would round, or has no attribute type for, goes into the metadata.
    inexact = {name: value for name, value in attributes.items() if not isinstance(value, int | str | onnx.TensorProto)}
    inexact.update({name: value for name, value in attributes.items() if isinstance(value, bool)})
    plain = {name: value for name, value in attributes.items() if value is not None and value != []}
    plain |= {name: _subgraph(graph, node, name) for name, graph in graphs.items()}
    inputs = list(node.inputs[: len(node.inputs) - max((graph.captured for graph in graphs.values()), default=0)])
    # ONNX Runtime crashes on some operators whose last input is an empty name.
    while inputs and not inputs[-1] and not domain:
        inputs.pop()
    proto = helper.make_node(node.op, inputs, node.outputs, doc_string=node.location, domain=domain, **plain)
    if inexact:
        helper.set_metadata_props(proto, {EXACT_ATTRIBUTES: json.dumps(inexact)})
    return proto


def _graph(model: Model, declared: dict[str, ValueType]) -> onnx.GraphProto:
    values = {name: _value(name, tensor) for name, tensor in declared.items()}
    inputs, outputs = ([values.pop(name) for name in names] for names in (model.inputs, model.outputs))
    nodes = [_node(node, model) for node in model.nodes]
    return helper.make_graph(nodes, model.name, inputs, outputs, value_info=list(values.values()))


def to_proto(model: Model) -> onnx.ModelProto:
    graph = _graph(model, model.types)
    opsets = [helper.make_opsetid("", _OPSET), *(helper.make_opsetid(name, 1) for name in (OWN_DOMAIN, TORCH_DOMAIN))]
    version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="sdfg-opt")
