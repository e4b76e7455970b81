"""Runs a node that we lack on ONNX Runtime: as one step among the kernels, or directly when running eagerly."""

import base64
import ctypes
import functools
import re
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.onnx_files.checks import OLDEST_OPSET, opsets_of, schema_of
from sdfg_opt.onnx_files.functions import type_proto
from sdfg_opt.onnx_files.graph import Node
from sdfg_opt.onnx_files.values import CODES, TYPES, Known, UnknownValueError, Value, to_array, to_tensor

_COMMON_OPSET = 21
_BY_NAME = {f"tensor({TensorProto.DataType.Name(code).lower()})": dtype for code, dtype in TYPES.items()}


class RejectedError(Exception):
    """ONNX Runtime cannot run the node either."""


def _seeded(data: bytes) -> bytes:
    """ONNX Runtime gives the first node of every session the same seed."""
    model = onnx.ModelProto.FromString(data)
    node = model.graph.node[0]
    schema = schema_of(node, opsets_of(model.opset_import))
    if schema and "seed" in schema.attributes and all(attribute.name != "seed" for attribute in node.attribute):
        kind = float if schema.attributes["seed"].type == onnx.AttributeProto.FLOAT else int
        node.attribute.append(helper.make_attribute("seed", kind(secrets.randbits(24))))
    return model.SerializeToString()


@functools.lru_cache(maxsize=1024)
def _session(model: str) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise RejectedError("ONNX Runtime is not installed. Run `pip install onnxruntime`") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    # Its threads would otherwise keep the cores from our kernels.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(
            _seeded(base64.b64decode(model)), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:
        raise RejectedError(f"ONNX Runtime refuses it too ({str(error).strip()!a})") from None


def _is_fed(value: Value) -> bool:
    """Other known values go into the model, where ONNX Runtime can work out shapes from them."""
    return value is not None and not (isinstance(value, Known) and value.array.dtype != object)


def _model(node: Node, inputs: Sequence[Value], serial: int, sized: bool) -> str:
    """A model of one node, with our names for its values. If `sized`, each output's shape is an output too."""
    inputs = [Known.of(value.fixed()) if isinstance(value, Known) else value for value in inputs]
    proto = NodeProto(op_type=node.proto.op_type, domain=node.proto.domain, attribute=node.proto.attribute)
    proto.name = f"node{serial}"
    proto.input.extend("" if value is None else f"input{at}" for at, value in enumerate(inputs))
    proto.output.extend(name and f"output{at}" for at, name in enumerate(node.outputs))
    named = list(zip(proto.input, inputs, strict=True))
    outputs = [name for name, used in zip(proto.output, node.used, strict=True) if used]
    shapes = [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in outputs if sized]
    graph = helper.make_graph(
        [proto, *shapes],
        "node",
        [helper.make_value_info(name, type_proto(value, sized)) for name, value in named if _is_fed(value)],
        [onnx.ValueInfoProto(name=name) for name in (*outputs, *(shape.output[0] for shape in shapes))],
        [numpy_helper.from_array(value.array, name) for name, value in named if name and not _is_fed(value)],
    )
    # The oldest opset that has this version of the operator, since ONNX Runtime lags behind ONNX.
    schema = schema_of(proto, node.opsets)
    opsets = {proto.domain: node.opsets[proto.domain]}
    # Opset 22 only added bfloat16 to the operators that we lack, and ONNX Runtime skips it for several.
    if schema and not proto.domain and (node.op or schema.since_version != _COMMON_OPSET + 1):
        opsets[""] = max(schema.since_version, OLDEST_OPSET)
    else:
        opsets[""] = min(node.opsets.get("", _COMMON_OPSET), _COMMON_OPSET)
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 8)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version)
    return base64.b64encode(model.SerializeToString()).decode()


def _fed(value: Value) -> Any:
    if isinstance(value, list):
        return list(map(_fed, value))
    return value.fixed() if isinstance(value, Known) else to_array(value)


def _received(value: Any) -> Value:
    if isinstance(value, list):
        return list(map(_received, value))
    if not isinstance(value, np.ndarray):
        return value
    return to_tensor(value) if Known.of(value).dtype else Known.of(value)


def _run_for_narrow_types(session: Any, names: list[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    """ONNX Runtime makes no arrays of these, but it keeps them as a file does."""
    from onnxruntime import OrtValue

    results = session.run_with_ort_values(names, {name: OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()})
    contents = (ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) for value in results)
    return [
        numpy_helper.to_array(TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data))
        for value, data in zip(results, contents, strict=True)
    ]


def _evaluate(model: str, fed: Sequence[Value]) -> list[Any]:
    session = _session(model)
    names = [entry.name for entry in session.get_outputs() if not entry.name.endswith("_shape")]
    feed = dict(zip((entry.name for entry in session.get_inputs()), map(_fed, fed), strict=False))
    try:
        if any(
            re.fullmatch(r"tensor\((u?int[24]|float[468]e.*|bfloat16)\)", out.type) for out in session.get_outputs()
        ):
            return _run_for_narrow_types(session, names, feed)
        return session.run(names, feed)
    except Exception as error:
        raise RejectedError(f"ONNX Runtime failed on it ({str(error).strip()!a})") from None


def _results(model: str) -> list[tuple[torch.dtype, list[int]]]:
    entries = _session(model).get_outputs()
    results = []
    for entry, rank in zip(entries[: len(entries) // 2], entries[len(entries) // 2 :], strict=True):
        # An unknown rank and a rank of 0 look alike, but the shapes of their shapes do not.
        if rank.shape != [len(entry.shape)] or not all(isinstance(extent, int) for extent in entry.shape):
            raise UnknownValueError("the shape of its result")
        if entry.type not in _BY_NAME:
            raise UnknownValueError(f"its result, a {entry.type},")
        results.append((_BY_NAME[entry.type], entry.shape))
    return results


@torch.library.custom_op("sdfg_opt::onnxruntime", mutates_args=())
def _step(inputs: list[Tensor], model: str) -> list[Tensor]:
    """Saved modules name this operator, so it must stay. The last input only tells the device."""
    try:
        return [to_tensor(array).to(inputs[-1].device) for array in _evaluate(model, inputs)]
    except RejectedError as error:
        raise UnsupportedError(f"A node has no implementation here, and {error}.") from None


@_step.register_fake
def _(inputs: list[Tensor], model: str) -> list[Tensor]:
    return [inputs[-1].new_empty(shape, dtype=dtype) for dtype, shape in _results(model)]


def _refuse_gradient(*_: Any) -> Any:
    raise UnsupportedError(
        "A gradient was asked of a node that runs on ONNX Runtime, which only does inference. "
        "Freeze the parameters ahead of that node, or call the module under torch.no_grad()."
    )


_step.register_autograd(_refuse_gradient)


class _WithoutGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that a backward pass fails and does not leave them out."""

    @staticmethod
    def forward(context: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return _refuse_gradient()


def run_traced(node: Node, inputs: Sequence[Value], serial: int) -> list[Value]:
    """The outputs that are used. `serial` keeps equal nodes apart, which may be random."""
    fed = [Known.of(value.fixed()) if isinstance(value, Known) else value for value in inputs]
    tensors: list[Any] = list(filter(_is_fed, fed))
    if not all(isinstance(value, Tensor) and value.dtype in CODES for value in tensors):
        raise UnknownValueError("an input that is no tensor of numbers")
    # ONNX Runtime works out shapes for fixed sizes.
    tensors = [tensor.reshape(list(map(int, tensor.shape))) for tensor in tensors]
    remaining = iter(tensors)
    fed = [next(remaining) if _is_fed(value) else value for value in fed]
    # If the model with the shapes is refused, the one without tells whether the node itself is.
    _session(_model(node, fed, serial, sized=False))
    model = _model(node, fed, serial, sized=True)
    try:
        _results(model)
    except RejectedError:
        raise UnknownValueError("the shape of its result") from None
    return torch.ops.sdfg_opt.onnxruntime([*tensors, torch.zeros(())], model)


def run_eagerly(node: Node, inputs: Sequence[Value], serial: int) -> list[Value]:
    fed = [Known.of(value.fixed()) if isinstance(value, Known) else value for value in inputs]
    results = list(map(_received, _evaluate(_model(node, fed, serial, sized=False), list(filter(_is_fed, fed)))))
    leaves = [leaf for value in inputs for leaf in (value if isinstance(value, list) else [value])]
    sources = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]

    def tied(result: Value) -> Value:
        if isinstance(result, list):
            return list(map(tied, result))
        differentiable = isinstance(result, Tensor) and result.is_floating_point()
        return _WithoutGradient.apply(result, *sources) if sources and differentiable else result

    return list(map(tied, results))
