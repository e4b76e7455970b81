"""Loads a model: reads it, checks it, and sorts its inputs and initializers by their roles."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import AttributeProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor, nn

from sdfg_opt.errors import FormatError
from sdfg_opt.guards.structure import Leaf
from sdfg_opt.onnx_files import arrays, checks, costs
from sdfg_opt.onnx_files.graph import OnnxGraph, Parser
from sdfg_opt.onnx_files.limits import MOST_FOLDED_ELEMENTS
from sdfg_opt.onnx_files.protos import all_nodes, label, quoted, subgraphs
from sdfg_opt.onnx_files.reading import read_model
from sdfg_opt.onnx_files.roles import Roles
from sdfg_opt.onnx_files.values import TYPES, Known, to_tensor


@dataclasses.dataclass(frozen=True)
class Input:
    """An input of an ONNX model."""

    name: str
    dtype: torch.dtype | None
    """None for anything but a tensor of a type that has kernels."""
    shape: tuple[int | str | None, ...] | None
    """A dimension is a size, a symbol's name or None, and the whole is None if not even the rank is declared."""
    by_value: bool = False
    """Whether it steers shapes or control flow, so that each of its values has a build of its own."""

    @classmethod
    def declared(cls, value: ValueInfoProto) -> "Input":
        kind = value.type.tensor_type
        dims = (
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in kind.shape.dim
        )
        return cls(value.name, TYPES.get(kind.elem_type), tuple(dims) if kind.HasField("shape") else None)


@dataclasses.dataclass(eq=False)
class Program(Leaf):
    """All of a model but its weights. The tracer does not look inside."""

    graph: OnnxGraph
    inputs: tuple[Input, ...]
    """Those without a default come first."""
    required: int
    slots: dict[str, str]
    """For each initializer that is a parameter or a buffer, the module's name for it."""
    fallbacks: str = ""
    """A listing of the nodes that a trace has left to ONNX Runtime."""
    warned: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return dataclasses.replace(self)


def _embed(attribute: AttributeProto, owner: str, folders: Sequence[Path]) -> None:
    """Leaves an attribute that refers to no file."""
    tensors = [*attribute.tensors, *([attribute.t] if attribute.HasField("t") else [])]
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(arrays.read(tensor, f"a tensor of {owner}", folders)))
    for sparse in (
        *attribute.sparse_tensors,
        *([attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else []),
    ):
        for part in (sparse.values, sparse.indices):
            part.CopyFrom(numpy_helper.from_array(arrays.read(part, f"a tensor of {owner}", folders)))


def _take_tensors(model: ModelProto, folders: Sequence[Path]) -> list[Known]:
    """Reads the initializers, which leaves a model that is cheap to copy and refers to no file.

    An initializer keeps its position in the list as its doc string. It keeps its data only if that is small, or if
    its graph may go to ONNX Runtime.
    """
    nodes = list(all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    for node in nodes:
        for attribute in node.attribute:
            _embed(attribute, label(node), folders)
    for function in model.functions:
        for attribute in function.attribute_proto:
            _embed(attribute, f"the function {quoted(function.name)}", folders)
    readers = {name: node for node in reversed(nodes) for name in node.input}
    stored: list[Known] = []
    for graph, foreign in [(model.graph, False), *((g, bool(node.domain)) for node in nodes for g in subgraphs(node))]:
        left = []
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            head = tensor if isinstance(tensor, TensorProto) else tensor.values
            reader = f" of {label(readers[head.name])}" if head.name in readers else ""
            array = arrays.read(tensor, f"the initializer {quoted(head.name)}{reader}", folders)
            keeps = foreign or array.size <= MOST_FOLDED_ELEMENTS
            rest = numpy_helper.from_array(array) if keeps else TensorProto(dims=array.shape, data_type=head.data_type)
            rest.name, rest.doc_string = head.name, str(len(stored))
            left.append(rest)
            stored.append(Known.of(array))
        del graph.initializer[:], graph.sparse_initializer[:]
        graph.initializer.extend(left)
    return stored


def _widen_quantized(graph: OnnxGraph) -> None:
    """Constants of a narrow type that are only ever dequantized get a wider one that has kernels."""
    nodes = list(graph.all_nodes())
    others = {name for node in nodes if node.op != "DequantizeLinear" for name in node.inputs}
    wanted = {name for node in nodes if node.op == "DequantizeLinear" for name in node.inputs[::2]} - others
    for inner in graph.graphs():
        for name in wanted.intersection(inner.initializers).difference(inner.outputs):
            known = inner.initializers[name]
            if isinstance(known, Known) and known.dtype is None:
                wide = (
                    np.int8
                    if "int" in known.array.dtype.name
                    else helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
                )
                inner.initializers[name] = Known.of(known.array.astype(np.float32).astype(wide))


def _is_float(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point


def _steering(graph: OnnxGraph, inputs: Sequence[Input], roles: Roles) -> set[str]:
    """A float that is also data stays a tensor, for its gradient. So does what may be long, as token ids are."""
    unknowable = set()
    for entry in inputs:
        short = entry.shape is not None and len(entry.shape) <= 1 and all(isinstance(n, int) for n in entry.shape)
        wide = entry.shape is not None and len(entry.shape) > 1
        if (entry.name in roles.data and (_is_float(entry.dtype) or not short)) or wide:
            unknowable.add(entry.name)
    for inner in graph.graphs():
        for name, known in inner.initializers.items():
            assert isinstance(known, Known)
            trained = _is_float(known.dtype) and known.shape and name in roles.weights
            if trained or known.array.size > MOST_FOLDED_ELEMENTS:
                unknowable.add(name)
    return roles.steering(unknowable)


def _weight(name: str, known: Known, roles: Roles, steering: set[str]) -> Tensor | None:
    """A parameter, a buffer, or None for a constant."""
    if known.dtype is None or name in steering:
        return None
    if _is_float(known.dtype) and name in roles.weights:
        # Exporters store epsilons, scales and mask values as scalars, which training would ruin.
        return nn.Parameter(to_tensor(known.array), requires_grad=bool(known.shape))
    large = known.array.size > MOST_FOLDED_ELEMENTS or (_is_float(known.dtype) and known.array.size > 1)
    return to_tensor(known.array) if large and name in roles.data else None


def load(source: Any) -> tuple[Program, dict[str, Tensor]]:
    """The program, and its parameters and buffers under names that owe nothing to the file."""
    model, folders = read_model(source)
    if not model.graph.output:
        raise FormatError(
            "The ONNX model has no graph with outputs, so it is empty, truncated or no model. Export it again."
        )
    checks.check_size(model)
    checks.check_text(model)
    checks.check_sparse_tensors(model)
    stored = _take_tensors(model, folders)
    if model.functions:
        # Their constants may have come from other files.
        checks.check_size(model)
    # The first copy holds on to the memory of the weights.
    model = checks.normalize(ModelProto.FromString(model.SerializeToString()))
    checks.check_nodes(model)
    costs.check_model(model)
    checks.check_types(model)
    graph = Parser(checks.opsets_of(model.opset_import), stored).graph(model.graph)
    del stored
    declared = sorted(map(Input.declared, model.graph.input), key=lambda entry: entry.name in graph.initializers)
    required = sum(entry.name not in graph.initializers for entry in declared)
    graph = dataclasses.replace(graph, inputs=tuple(entry.name for entry in declared))
    _widen_quantized(graph)
    roles = Roles(graph)
    steering = _steering(graph, declared[:required], roles)
    weights: dict[str, Tensor] = {}
    slots: dict[str, str] = {}
    for inner in graph.graphs():
        for name, known in inner.initializers.items():
            assert isinstance(known, Known)
            if (weight := _weight(name, known, roles, steering)) is not None:
                slot = f"initializer_{len(weights)}"
                weights[slot], inner.initializers[name] = weight, slot
                slots.setdefault(name, slot)
    inputs = tuple(dataclasses.replace(entry, by_value=entry.name in steering) for entry in declared)
    return Program(graph, inputs, required, slots), weights
