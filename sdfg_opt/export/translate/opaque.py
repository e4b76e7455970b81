"""Operators without a rule, which run as PyTorch's own."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.translate import pairs
from sdfg_opt.export.translate.emitter import Emitter, Ref
from sdfg_opt.export.translate.pairs import Pair
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.onnx_impls.torch_operator import TOKEN

# These random operators pass a gradient of zero, and so need no tape.
_WITHOUT_GRADIENT = (
    "bernoulli cauchy exponential geometric log_normal multinomial normal normal_functional poisson rand_like "
    "randint_like randn_like random uniform"
)


def _declared(g: Emitter, kind: TensorType) -> Ref:
    return pairs.declare(g, kind) if kind.dtype in dtypes.PARTS else g.declare(kind.dtype, kind.shape)


def call_torch(
    g: Emitter,
    target: str,
    arguments: Mapping[str, Any],
    results: Sequence[TensorType | None],
    mutates: Sequence[str] = (),
    random: bool = False,
    computed: Sequence[Ref | None] = (),
) -> list[Any]:
    """Emits a call of PyTorch's operator. `runtime.libraries.torch_calls` explains its attributes.

    A `random` call runs exactly once and in its turn, so its gradient comes from a tape and not from a second run.
    With `computed` results, only the operator's autograd formula runs.
    """
    inputs: list[Ref] = []
    tracked: list[int] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Ref):
            tracked.extend([len(inputs)] * (value in g.with_gradient))
            inputs.append(g.op("Identity", g.stored(value)))
            return {"input": len(inputs) - 1}
        if isinstance(value, Pair):
            tracked.extend([len(inputs)] * (value in g.with_gradient))
            inputs.append(value.interleaved())
            g.types[inputs[-1].name].strides = sizes.dense_strides(inputs[-1].shape)
            return {"pairs": len(inputs) - 1}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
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
    if computed:
        call["computed"] = encode(computed)
    outputs = [_declared(g, result) if result else None for result in results]
    connected = [ref for ref in outputs if ref]
    library, name, *_ = target.split(".")
    has_gradient = bool(tracked and used) and not (library == "aten" and name in _WITHOUT_GRADIENT.split())
    # A user's formula may return None, and so do some of ATen's for an empty tensor.
    may_omit = library != "aten" or any(0 in ref.shape for ref in inputs)
    if random or (has_gradient and may_omit):
        call["draw"], g.draws = g.draws, g.draws + 1
        if has_gradient:
            call["tape"] = {"id": call["draw"], "inputs": tracked, "may_omit": may_omit}
            connected.append(g.declare(TOKEN.dtype, TOKEN.shape))
    g.node("Call", inputs, connected, target=target, call=json.dumps(call, sort_keys=True))
    return [
        Pair.split(ref) if ref and kind and kind.dtype in dtypes.PARTS else ref
        for ref, kind in zip(outputs, results, strict=True)
    ]
