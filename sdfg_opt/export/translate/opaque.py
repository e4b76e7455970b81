"""Operators without a rule: those that a user has registered, and those that run as PyTorch's own."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.translate.emitter import Emitter, Ref, require
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.onnx_impls.registry import BUILT_IN, REGISTERED

# Running one again for its gradient would draw other numbers. These pass a gradient of zero, so need no second run.
_WITHOUT_GRADIENT = (
    "bernoulli cauchy exponential geometric log_normal multinomial normal normal_functional poisson rand_like "
    "randint_like randn_like random uniform"
)


def call_torch(
    g: Emitter,
    target: str,
    arguments: Mapping[str, Any],
    results: Sequence[TensorType | None],
    mutates: Sequence[str] = (),
    random: bool = False,
) -> list[Ref | None]:
    inputs: list[Ref] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Ref):
            inputs.append(g.op("Identity", g.stored(value)))
            return {"input": len(inputs) - 1}
        if isinstance(value, tuple | list):
            return list(map(encode, value))
        if isinstance(value, sympy.Expr):
            return {"size": sizes.to_text(value)}
        if isinstance(value, torch.device):
            return {"torch": "device"}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, int | float | str):
            return value
        raise UnsupportedError(f"{target} at {g.location} takes a {type(value).__name__}, which cannot be stored.")

    used = [position for position, result in enumerate(results) if result]
    call: dict[str, Any] = {
        "arguments": {name: encode(value) for name, value in arguments.items()},
        "mutates": mutates,
        "results": used,
    }
    if g.on_host:
        call["on_host"] = True
    if random:
        if target.split(".")[1] not in _WITHOUT_GRADIENT.split() and any(ref.dtype in dtypes.FLOATS for ref in inputs):
            raise UnsupportedError(
                f"{target} at {g.location} is random and may have a gradient, which cannot be replayed. "
                "Move it out of the module."
            )
        call["draw"], g.draws = g.draws, g.draws + 1
    outputs = [g.declare(result.dtype, result.shape) if result else None for result in results]
    g.node("Call", inputs, [ref for ref in outputs if ref], target=target, call=json.dumps(call, sort_keys=True))
    return outputs


def _spelling(name: str) -> str:
    return name.replace("_", "").lower()


def registered_name(target: str) -> str | None:
    """The registered operator that is named as this one of PyTorch's."""
    return next((name for name in REGISTERED if _spelling(name) == _spelling(target.split(".")[1])), None)


def call_by_name(g: Emitter, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Ref | None]:
    require(op in REGISTERED or op in BUILT_IN)
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in attributes.items()}
    leaves = [leaf for value in plain.values() for leaf in (value if isinstance(value, list) else [value])]
    require(all(leaf is None or isinstance(leaf, int | float | str) for leaf in leaves))
    outputs = [g.declare(dtypes.computed_in(kind.dtype), kind.shape) if kind else None for kind in g.results]
    g.node(op, [ref and g.convert(ref, dtypes.computed_in(ref.dtype)) for ref in inputs], outputs, **plain)
    return outputs


def call_registered(g: Emitter, op: str, arguments: Mapping[str, Any]) -> list[Ref | None]:
    """Emits a user's operator. The tensors are its inputs, in order, and the other arguments its attributes."""
    inputs = [value for value in arguments.values() if isinstance(value, Ref)]
    return call_by_name(g, op, inputs, {name: value for name, value in arguments.items() if not isinstance(value, Ref)})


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
    return call_by_name(g, op, arguments["inputs"], attributes)
