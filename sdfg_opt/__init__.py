"""An optimizing compiler for PyTorch modules whose every step you can see and steer."""

import importlib
from typing import Any

from sdfg_opt.decorator import build, optimized_module
from sdfg_opt.errors import BuildError, DeviceError, FallbackWarning, HookError, SdfgOptError, UnsupportedError
from sdfg_opt.runtime.memory import empty_cache

__all__ = [
    "BuildError",
    "DeviceError",
    "FallbackWarning",
    "HookError",
    "SdfgOptError",
    "UnsupportedError",
    "build",
    "empty_cache",
    "optimized_module",
]


def __getattr__(name: str) -> Any:
    """`transformations` imports DaCe, which takes seconds, so the public subpackages load at first use."""
    if name in ("onnx_impls", "profiling", "transformations"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
