"""Finds the types of a registered body's outputs, where nothing declares them, from what the body assigns."""

from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Arrays
from sdfg_opt.onnx_impls.language import user_operands
from sdfg_opt.onnx_impls.language.tensors import Builder, Output, Tensor
from sdfg_opt.onnx_impls.registry import REGISTERED, OnnxOperator

_UNKNOWN = "nothing tells the type of an output, so assign a whole tensor to it, as in `Y[:] = ...`"


class _Open(Output):
    """An output that takes the type of what is assigned to it."""

    @property
    def type(self) -> TensorType:
        if self.name not in self.builder.arrays:
            raise ValueError(_UNKNOWN)
        return super().type

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.name and self.name not in self.builder.arrays:
            if not isinstance(value, Tensor) or not (key is ... or key == slice(None)):
                raise ValueError(_UNKNOWN)
            self.builder.arrays[self.name] = TensorType(value.dtype, value.shape, ())


def output_types(
    op: str, inputs: Sequence[TensorType | None], outputs: Sequence[TensorType | None], attributes: Mapping[str, Any]
) -> list[TensorType]:
    """The `outputs`, with a type in place of each None. A float32 one is as narrow as the inputs' floats are."""
    if all(outputs):
        return [kind for kind in outputs if kind]
    names = [f"output{at}" for at in range(len(outputs))]
    arrays = Arrays({name: kind for name, kind in zip(names, outputs, strict=True) if kind})
    builder = Builder(op, arrays, OnnxOperator)
    operands: list[Any] = [kind and builder.array(arrays.declare("input", kind)) for kind in inputs]
    operands += [_Open(builder, name) for name in names]
    is_symbolic = any(sizes.symbols_in(extent) for kind in inputs if kind for extent in kind.shape)
    REGISTERED[op](*(user_operands.wrap(operands) if is_symbolic else operands), **attributes)
    if any(name not in arrays for name in names):
        raise ValueError("an output is never assigned")
    floats = {kind.dtype for kind in inputs if kind and kind.dtype in dtypes.FLOATS}
    narrow = {"float32": floats.pop()} if len(floats) == 1 and floats <= set(dtypes.HALVES) else {}
    found = (arrays[name] for name in names)
    return [
        given or TensorType(narrow.get(kind.dtype, kind.dtype), kind.shape, ())
        for given, kind in zip(outputs, found, strict=True)
    ]
