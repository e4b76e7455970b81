"""An optimizing compiler for PyTorch modules whose every step you can see and steer."""

import importlib
from typing import Any

from sdfg_opt.decorator import build, optimized_module
from sdfg_opt.errors import (
    BuildError,
    DeviceError,
    FallbackWarning,
    FormatError,
    HookError,
    SdfgOptError,
    UnsupportedError,
    VerificationError,
)
from sdfg_opt.functions import optimized_function
from sdfg_opt.runtime.memory import empty_cache
from sdfg_opt.tracing.loops.scanning import scan

__all__ = [
    "BuildError",
    "DeviceError",
    "FallbackWarning",
    "FormatError",
    "HookError",
    "SdfgOptError",
    "UnsupportedError",
    "VerificationError",
    "build",
    "empty_cache",
    "explain",
    "from_onnx",
    "load",
    "optimized_function",
    "optimized_module",
    "save",
    "scan",
    "tune",
    "verify",
]

_SUBMODULES = ("onnx_backend", "onnx_impls", "profiling", "transformations")
_HOMES = {
    "explain": "tools.explanation",
    "from_onnx": "onnx_files",
    "load": "tools.shipping",
    "save": "tools.shipping",
    "tune": "tools.tuning",
    "verify": "tools.verification",
}


def __getattr__(name: str) -> Any:
    """Importing DaCe and ONNX takes seconds, so whatever may need them loads at first use."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
