"""Operators that users have given a body with `python_pure_op_implementation`."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from sdfg_opt import torch_private
from sdfg_opt.errors import AmbiguousOperatorError, UnsupportedError
from sdfg_opt.export.translate.emitter import Emitter, Ref, require
from sdfg_opt.export.translate.opaque import call_torch
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.onnx_impls.registry import BUILT_IN, REGISTERED, qualified_name, spelling

# PyTorch repeats ATen's names in these libraries. Their operators count as namesakes only if the module calls them.
_PYTORCHS = (
    "aten prims rngprims debugprims inductor inductor_prims export quantization quantized quantized_decomposed "
    "_quantized mkl mkldnn mkldnn_prepacked onednn sparse static_runtime profiler c10d _c10d_functional "
    "_c10d_functional_autograd c10d_functional _dtensor symm_mem _native _test"
)


def check_unambiguous(body: str, served: Collection[str]) -> None:
    """Raises if a body without `op=` would serve two libraries. `served` names the module's operators that it does."""
    if "::" in body:
        return
    defined = {name.partition(".")[0] for name in torch_private.operator_names()}
    namesakes = (name for name in defined if spelling(name) == spelling(body) and name not in REGISTERED)
    candidates = sorted({*served, *(name for name in namesakes if name.partition("::")[0] not in _PYTORCHS.split())})
    if len({name.partition("::")[0] for name in candidates}) > 1:
        raise AmbiguousOperatorError(
            f"The body `{body}` would serve operators of several libraries: {' and '.join(candidates)}. "
            f'Name the one that you mean, as in @python_pure_op_implementation(op="{candidates[-1]}").'
        )


def _call_by_name(
    g: Emitter, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], results: Sequence[TensorType | None]
) -> list[Ref | None]:
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes.items()}
    leaves = [leaf for value in plain.values() for leaf in (value if isinstance(value, list) else [value])]
    require(
        all(leaf is None or isinstance(leaf, int | float | str) for leaf in leaves),
        "a body takes only tensors, and numbers, strings and lists of those",
    )
    outputs = [g.declare(dtypes.computed_in(kind.dtype), kind.shape) if kind else None for kind in results]
    g.node(op, [ref and g.convert(ref, dtypes.computed_in(ref.dtype)) for ref in inputs], outputs, **plain)
    return outputs


def call_body(
    g: Emitter, body: str, target: str, arguments: Mapping[str, Any], results: Sequence[TensorType | None]
) -> list[Ref | None]:
    """Emits a user's body. The tensors are its inputs, in order, and the other arguments its attributes.

    If the operator has a gradient of its own, a step after the body hands it all `results`, used or not.
    """
    inputs = [value for value in arguments.values() if isinstance(value, Ref)]
    attributes = {name: value for name, value in arguments.items() if not isinstance(value, Ref)}
    is_foreign = not qualified_name(target).startswith("aten::")
    operator: Any = functools.reduce(getattr, target.split("."), torch.ops) if is_foreign else None
    needs_gradient = any(g.results) and not g.with_gradient.isdisjoint(inputs)
    if not (needs_gradient and operator and torch_private.has_autograd_formula(operator)):
        return _call_by_name(g, body, inputs, attributes, g.results)
    returns = [str(formal.type) for formal in torch_private.schema_of(operator).returns]
    require(
        returns == ["List[Tensor]"] or {"Tensor", "Optional[Tensor]"}.issuperset(returns),
        "with a gradient of its own, its body is used only if it returns tensors or one list of them",
    )
    values = _call_by_name(g, body, [g.op("StopGradient", ref) for ref in inputs], attributes, results)
    computed = [
        dataclasses.replace(ref, nominal=kind.dtype) if ref and kind else None
        for ref, kind in zip(values, results, strict=True)
    ]
    return call_torch(g, target, arguments, g.results, random=True, computed=computed)


def call_symbolic(g: Emitter, arguments: Mapping[str, Any]) -> list[Ref | None]:
    """Emits the ONNX operator that `torch.onnx.ops.symbolic` names. That call has no meaning in eager PyTorch."""
    op = arguments["op_type"]
    if op not in REGISTERED and op not in BUILT_IN:
        raise UnsupportedError(
            f"The ONNX operator {op} at {g.location} has no implementation. Register one with "
            "python_pure_op_implementation."
        )
    if op == "MatMul" and op not in REGISTERED:
        left, right = arguments["inputs"]
        if min(left.ndim, right.ndim) < 2 or left.shape[:-2] != right.shape[:-2]:
            raise UnsupportedError(f"The MatMul at {g.location} takes a vector or broadcasts. Use torch.matmul.")
    attributes = {}
    described = (arguments[f"attr_{part}"] for part in ("keys", "types", "pos"))
    for name, kind, (start, stop) in zip(*described, strict=True):
        values = arguments[{"i": "attr_ints", "f": "attr_floats", "s": "attr_strs"}[kind[0]]][start:stop]
        attributes[name] = values if len(kind) > 1 else values[0]
    return _call_by_name(g, op, arguments["inputs"], attributes, g.results)
