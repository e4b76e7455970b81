"""Tells the user which operators run as PyTorch's own, why, and what can be done about each."""

import operator

import torch

from sdfg_opt.export.model import Model
from sdfg_opt.onnx_impls.registry import qualified_name

_ONNX_RUNTIME = "sdfg_opt.onnxruntime"


def _advice(target: str, reason: str | None) -> str:
    """Why a call has no kernel. A body is proposed only for operators that the body language may be able to express."""
    name = qualified_name(target)
    body = f'give it a body with @python_pure_op_implementation(op="{name}")'
    if reason:
        return f"{reason[0].upper()}{reason[1:]}."
    if not name.startswith("aten::"):
        return f"It is not one of ATen's. If elementwise functions, sums and products can express it, {body}."
    if torch.Tag.pointwise in operator.attrgetter(target)(torch.ops).tags:
        return f"There is no kernel for it. If NumPy's elementwise functions can express it, {body}."
    return "There is no kernel for it."


def _listing(model: Model) -> str:
    return "".join(
        f"\n  {target}{location and f' at {location}'}\n    {_advice(target, model.declined.get((target, location)))}"
        for target, location in model.fallbacks
    )


def error(model: Model) -> str:
    """The message under `strict=True`."""
    return (
        f"{model.name} uses operators that have no implementation:{_listing(model)}\n"
        "Drop strict=True to run them as PyTorch's own among the kernels, or move them out of the decorated module."
    )


def warning(model: Model) -> str | None:
    """The message otherwise, if one is due. `from_onnx` gives its own for ONNX Runtime, with the nodes' names."""
    if all(target.startswith(_ONNX_RUNTIME) for target, _ in model.fallbacks):
        return None
    return (
        f"{model.name} runs these operators as PyTorch's own, unfused:{_listing(model)}\n"
        "The results are right, and the rest is compiled. To accept this, filter sdfg_opt.FallbackWarning."
    )
