"""Loads ONNX models as optimized modules."""

import os
from collections.abc import Mapping
from typing import Any

import onnx
import torch

from sdfg_opt.decorator import optimized_module
from sdfg_opt.onnx_files import operators  # noqa: F401
from sdfg_opt.onnx_files.interpreter import NO_IMPLEMENTATION, not_strictly
from sdfg_opt.onnx_files.module import OnnxModule
from sdfg_opt.onnx_files.program import load
from sdfg_opt.onnx_files.protos import quoted
from sdfg_opt.onnx_files.registered import has_a_body

__all__ = ["OnnxModule", "example_inputs", "from_onnx"]

_OPEN_SIZE = 2


def from_onnx(model: str | os.PathLike[str] | bytes | onnx.ModelProto, **options: Any) -> OnnxModule:
    """An ONNX model as an optimized module, with its initializers as parameters. `options` are `optimized_module`'s.

    A node that has neither kernels nor a registered body runs on ONNX Runtime, for inference and with one warning,
    unless `strict=True`.
    """
    decorate = optimized_module(**options)
    program, weights = load(model)
    missing = [node for node in program.graph.all_nodes() if node.operator is None and not has_a_body(node)]
    if missing and options.get("strict"):
        raise not_strictly(dict.fromkeys(missing, NO_IMPLEMENTATION))
    return decorate(OnnxModule(program, weights))


def example_inputs(module: OnnxModule, sizes: Mapping[str, int] | None = None) -> tuple[Any, ...]:
    """Arguments for a call: random floats, and ones for integers. `sizes` has symbolic dimensions, by default 2."""
    sizes, generator = dict(sizes or {}), torch.Generator().manual_seed(0)
    symbols = {dim for entry in module.inputs for dim in entry.shape or () if isinstance(dim, str)}
    if unknown := sizes.keys() - symbols:
        raise ValueError(f"The model has no dimension {quoted(min(unknown))}. It has: {sorted(symbols)}.")
    examples = []
    for entry in module.inputs:
        if entry.dtype is None or entry.shape is None or entry.by_value:
            problem = "steers shapes or control flow" if entry.by_value else "is no tensor of numbers with a known rank"
            raise ValueError(f"The input {quoted(entry.name)} {problem}, so it cannot be made up. Pass a real one.")
        shape = [dim if isinstance(dim, int) else sizes.get(dim or "", _OPEN_SIZE) for dim in entry.shape]
        values = torch.randn(shape, generator=generator) if entry.dtype.is_floating_point else torch.ones(shape)
        examples.append(values.to(entry.dtype))
    return tuple(examples)
