"""Collects the conditions on symbolic sizes that a user's operator relies on, as its fake kernel may check none."""

from typing import Any

from sdfg_opt.export.model import Model, Node
from sdfg_opt.export.translate import translate
from sdfg_opt.export.translate.loops import with_loops_that_fit
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Arrays, Call
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.onnx_impls.registry import REGISTERED, OnnxOperator
from sdfg_opt.tracing.trace import Trace


def assumptions(trace: Trace) -> list[shapes.Assumption]:
    """The conditions on sizes that users' bodies rely on in this trace. Raises if one cannot work with symbols."""
    named = {call.arguments["op_type"] for call in trace.calls if call.target.startswith("onnx_symbolic.")}
    if trace.symbols:
        # This raises for a loop that must be unrolled, whose length cannot be a symbol.
        trace = with_loops_that_fit(trace, lambda body: translate(body, "body"))
    if not trace.symbols or not (named or REGISTERED):
        return []
    model = translate(trace, "SizeAssumptions")
    known = {node.outputs[0]: _constant(model, node) for node in model.nodes if node.op in ("Constant", "Sizes")}
    with shapes.assumptions() as found:
        for node in model.nodes:
            if node.op in named or node.op in REGISTERED or (node.op == "Gemm" and "MatMul" in REGISTERED):
                _expand(model, node, known)
    return list(dict.fromkeys(found))


def _constant(model: Model, node: Node) -> dict[str, Any]:
    kind = model.types[node.outputs[0]]
    (values,) = node.attributes.values()
    return {"dtype": kind.dtype, "shape": kind.shape, "values": values}


def _expand(model: Model, node: Node, known: dict[str, dict[str, Any]]) -> None:
    arrays = Arrays()

    def declare(names: tuple[str, ...]) -> tuple[str, ...]:
        kinds = (model.types[name] for name in names if name and name not in known)
        return tuple(arrays.declare("", TensorType(k.dtype, k.shape, sizes.dense_strides(k.shape))) for k in kinds)

    operator = OnnxOperator.for_node(node.op, node.attributes, node.inputs, node.outputs, known)
    for inner in operator.expand(Call(operator, declare(node.inputs), declare(node.outputs)), arrays) or ():
        if isinstance(inner, Call) and inner.operator.name in REGISTERED:
            inner.operator.expand(inner, arrays)
