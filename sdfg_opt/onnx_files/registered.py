"""Runs a node that we lack by the body that the user has registered under its operator's name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from onnx import AttributeProto, helper, numpy_helper
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.dispatch import Dispatcher
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import keys
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_files import costs, limits
from sdfg_opt.onnx_files.graph import Node
from sdfg_opt.onnx_files.protos import label
from sdfg_opt.onnx_files.values import CODES, TYPES, Known, Value, computed, is_recording, require
from sdfg_opt.onnx_impls import inference
from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.options import Options

_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)
_LISTS = (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)


def has_a_body(node: Node) -> bool:
    return node.operator is None and node.proto.op_type in REGISTERED


def _attributes(node: Node) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    found = node.proto.attribute
    require(all(a.type in (*_PLAIN, *_LISTS) for a in found), "a body takes only numbers and strings as attributes")
    return {attribute.name: decoded(helper.get_attribute_value(attribute)) for attribute in found}


class _Symbols:
    """Stands our symbols in for PyTorch's, and back."""

    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._extents: dict[str, torch.SymInt] = {}

    def type_of(self, tensor: Tensor) -> TensorType:
        shape = tuple(map(self._size, tensor.shape))
        return TensorType(keys.dtype_name(tensor.dtype), shape, sizes.dense_strides(shape))

    def _size(self, extent: Any) -> Size:
        if isinstance(extent, int):
            return extent
        name = self._names.setdefault(extent.node.expr, f"s{len(self._names)}")
        self._extents[name] = extent
        return sizes.symbol(name)

    def extent(self, size: Size) -> Any:
        return eval(sizes.to_text(size), {"Min": torch.sym_min, "Max": torch.sym_max}, self._extents)


def _by_onnx(node: Node, inputs: Sequence[Value], types: Sequence[TensorType | None]) -> dict[int, TensorType]:
    """The types of the outputs that ONNX's own shape inference knows, by position."""
    given, data = {}, {}
    for name, value, kind in zip(node.inputs, inputs, types, strict=False):
        if kind:
            shape = [extent if isinstance(extent, int) else str(extent) for extent in kind.shape]
            given[name] = helper.make_tensor_type_proto(CODES[getattr(torch, kind.dtype)], shape)
        if isinstance(value, Known) and not value.is_symbolic and value.array.size <= limits.MOST_FOLDED_ELEMENTS:
            data[name] = numpy_helper.from_array(value.array)
    symbols = {str(extent): extent for kind in types if kind for extent in kind.shape}
    found = {}
    for name, proto in costs.inferred(node.proto, node.opsets, given, data).items():
        tensor = proto.tensor_type
        extents = [
            dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param) for dim in tensor.shape.dim
        ]
        if name and tensor.HasField("shape") and None not in extents and tensor.elem_type in TYPES:
            found[node.outputs.index(name)] = TensorType(keys.dtype_name(TYPES[tensor.elem_type]), tuple(extents), ())
    return found


class _Body(nn.Module):
    """The call of a node's body. It means nothing in eager PyTorch, so even a model that runs eagerly compiles it."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.op, self.attributes = node.proto.op_type, _attributes(node)

    def forward(self, tensors: Sequence[Tensor | None], dtypes: Any, shapes: Any) -> Sequence[Tensor]:
        if not is_recording():
            raise UnsupportedError(f"The body of `{self.op}` runs only compiled. Call the model outside this mode.")
        return torch.onnx.ops.symbolic_multi_out(self.op, tensors, self.attributes, dtypes=dtypes, shapes=shapes)


@functools.lru_cache(maxsize=256)
def _compiled(node: Node, body: object) -> tuple[Dispatcher, _Body]:
    return Dispatcher(Options(strict=True, dynamic=False)), _Body(node)


def run(node: Node, inputs: Sequence[Value]) -> list[Value]:
    """The outputs that are used."""
    op, attributes, symbols = node.proto.op_type, _attributes(node), _Symbols()
    require(not any(isinstance(value, list) for value in inputs), "a body takes no sequences")
    tensors = list(map(computed, inputs))
    # ONNX leaves out optional inputs at the end.
    tensors += [None] * (REGISTERED[op].__code__.co_argcount - len(tensors) - len(node.outputs))
    types = [None if tensor is None else symbols.type_of(tensor) for tensor in tensors]
    known = _by_onnx(node, inputs, types)
    try:
        results = inference.output_types(op, types, [known.get(at) for at in range(len(node.outputs))], attributes)
    except Exception as error:
        raise UnsupportedError(
            f"The registered implementation of `{op}` failed at {label(node.proto)}: {type(error).__name__}: {error}"
        ) from error
    dtypes = [getattr(torch, kind.dtype) for kind in results]
    shapes = [list(map(symbols.extent, kind.shape)) for kind in results]
    if is_recording():
        outputs = _Body(node).forward(tensors, dtypes, shapes)
    else:
        dispatcher, module = _compiled(node, REGISTERED[op])
        with torch_private.without_dispatch_modes():
            outputs = dispatcher.call(_Body.forward, module, (tensors, dtypes, shapes), {})
    return [output for output, used in zip(outputs, node.used, strict=True) if used]
