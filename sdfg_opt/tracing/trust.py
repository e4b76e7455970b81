"""Which code the tracer follows, and which native objects it knows to be free of hidden state.

Native code cannot be followed. So whatever is not listed here makes the module run eagerly.
"""

import contextvars
import copyreg
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import io
import logging
import operator
import os
import re
import struct
import sys
import sysconfig
import threading
import time
import types
import warnings
from typing import Any

import numpy as np
import torch

from sdfg_opt.guards import structure


class Origin(enum.Enum):
    """Whose code a frame runs, and so how the tracer treats it."""

    USER = enum.auto()
    """The user's, or a package's that we know nothing of. It is followed."""
    LAYERS = enum.auto()
    """PyTorch's modules and distributions. They are followed, and know about fake tensors."""
    STANDARD = enum.auto()
    """Python's own. It is followed where followed code calls it."""
    LIBRARY = enum.auto()
    """The rest of PyTorch, and ours. It is not followed, but the user's functions that it calls are."""
    SEALED = enum.auto()
    """Machinery whose state decides no result. Nothing is followed until it returns."""
    LOGGING = enum.auto()
    """The same, and its arguments are only shown."""


def _paths(root: str, names: str) -> tuple[str, ...]:
    stems = (os.path.join(root, *name.split("/")) for name in names.split())
    return tuple(stem + ending for stem in stems for ending in (".py", os.sep))


_TORCH, _OURS = os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__))
_STANDARD = sysconfig.get_path("stdlib")
_BY_PREFIX = (
    (Origin.LOGGING, _paths(_STANDARD, "logging warnings _py_warnings pprint traceback") + _paths(_TORCH, "_logging")),
    (Origin.SEALED, _paths(_STANDARD, "abc enum importlib inspect linecache re typing annotationlib")),
    (Origin.SEALED, ("<frozen abc>", "<frozen importlib", "<frozen zipimport>")),
    (Origin.SEALED, _paths(_TORCH, "_subclasses fx/experimental utils/_sympy")),
    (
        Origin.LIBRARY,
        _paths(_OURS, "tracing/fake_run tracing/function_mode tracing/substitutes tracing/loops/scanning"),
    ),
    (Origin.LIBRARY, _paths(_OURS, "tracing/custom_functions")),
    (Origin.SEALED, _paths(_OURS, "guards tracing onnx_files")),
    (Origin.LIBRARY, _paths(_TORCH, "nn/functional nn/attention")),
    (Origin.LAYERS, _paths(_TORCH, "nn distributions ao")),
    (Origin.LAYERS, _paths(_OURS, "functions")),
    (Origin.LIBRARY, (_TORCH + os.sep, _OURS + os.sep)),
)
_LOGGING_PACKAGES = re.compile(r"-packages[/\\](loguru|rich|structlog|tqdm|absl[/\\]logging)[/\\]")
_SEALED_PACKAGES = re.compile(
    r"-packages[/\\](_pytest|typing_extensions\.py|packaging|debugpy|numpy.*(arrayprint|getlimits))\b"
)


@functools.cache
def origin_of(file: str) -> Origin:
    for origin, prefixes in _BY_PREFIX:
        if file.startswith(prefixes):
            return origin
    if _LOGGING_PACKAGES.search(file):
        return Origin.LOGGING
    if _SEALED_PACKAGES.search(file):
        return Origin.SEALED
    # Installed packages may lie inside the standard library's folder.
    is_standard = file.startswith("<frozen ") or (file.startswith(_STANDARD + os.sep) and "-packages" not in file)
    return Origin.STANDARD if is_standard else Origin.USER


def is_ours(file: str) -> bool:
    return file.startswith(_OURS + os.sep)


def may_be_edited(file: str) -> bool:
    """Whether it is the user's own code, as opposed to an installed package's."""
    return origin_of(file) is Origin.USER and "-packages" not in file


@functools.lru_cache(maxsize=4096)
def _origin_of_module(name: str) -> Origin | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return origin_of(file) if file else None


def is_logger(value: Any) -> bool:
    """Whether all of its methods only show what they are given."""
    cls = type(value)
    return (
        issubclass(cls, logging.Logger | logging.LoggerAdapter) or _origin_of_module(cls.__module__) is Origin.LOGGING
    )


def only_shows(value: Any) -> bool:
    """Whether it is a function that prints or logs its arguments."""
    if type(value) is types.FunctionType:
        return origin_of(value.__code__.co_filename) is Origin.LOGGING and not hasattr(value, "__wrapped__")
    return value is print or value is warnings.warn


_ASSERTIONS = (("torch", "_assert"), ("transformers.utils.import_utils", "torch_compilable_check"))


def only_asserts(value: Any) -> bool:
    """Whether it is a function that raises unless a condition holds, and has no other use for the text it is given."""
    return type(value) is types.FunctionType and (value.__module__, value.__name__) in _ASSERTIONS


def is_stream(value: Any) -> bool:
    return issubclass(type(value), io.IOBase)


STREAM_WRITES = ("write", "writelines", "flush")

_INERT = (
    *(
        operator.itemgetter,
        re.Pattern,
        re.Match,
        struct.Struct,
        decimal.Decimal,
        datetime.date,
        datetime.timedelta,
        datetime.tzinfo,
    ),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType, BaseException),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, property, dataclasses.Field, contextvars.ContextVar),
    *(type(threading.Lock()), type(threading.RLock()), np.ufunc, np.finfo, np.iinfo, type(np.sum)),
)
_TORCH_MACHINERY = (
    "torch._",
    "torch.amp.autocast_mode",
    "torch.autograd",
    "torch.profiler",
    "torch.utils._",
    "torch.cuda",
    "torch.jit",
)


def is_inert(value: Any) -> bool:
    """Whether nothing inside an object can change a result, so that its identity is all that is guarded."""
    cls = type(value)
    if issubclass(cls, torch.Tensor | torch.nn.Module | types.ModuleType | type) or cls is torch.Generator:
        return False
    if issubclass(cls, _INERT) or cls is object or value is sys.modules or value is copyreg.dispatch_table:
        return True
    if type(cls).__name__ == "pybind11_type" and hasattr(cls, "__members__"):
        return True
    if cls.__module__ == "torch" or cls.__module__.startswith(_TORCH_MACHINERY):
        return not issubclass(cls, structure.COLLECTIONS)
    return (
        _origin_of_module(cls.__module__) is Origin.SEALED and not issubclass(cls, enum.Enum)
    ) or cls.__name__ == "_tuplegetter"


_PURE_MODULES = frozenset(
    [
        "builtins",
        "math",
        "cmath",
        "itertools",
        "_operator",
        "_functools",
        "functools",
        "collections",
        "_collections",
        "_bisect",
        "_heapq",
        "_weakref",
        "weakref",
        "_abc",
        "abc",
        "_struct",
        "_json",
        "_warnings",
        "_contextvars",
        "_typing",
        "typing",
        "types",
        "decimal",
        "re",
        "enum",
        "_statistics",
        "_string",
        "_codecs",
        "unicodedata",
        "numpy",
        "torch",
    ]
)
_IMPURE = {"open", "input", "breakpoint", "globals", "dir", "fromfile", "frombuffer", "memmap"}
_PURE_ANYWAY = (
    *(
        time.sleep,
        sys._getframe,
        sys.exc_info,
        sys.intern,
        sys.getsizeof,
        os.fspath,
        os.cpu_count,
        gc.collect,
        operator.itemgetter,
    ),
    *(threading.Lock, type(threading.RLock()), io.StringIO, io.BytesIO),
)
_CLOCKS = ("time", "datetime", "_datetime")


_PROTOCOLS = (
    "__next__",
    "__iter__",
    "__call__",
    "__getitem__",
    "__len__",
    "__float__",
    "__int__",
    "__array_interface__",
)


def is_used_by_name_only(native: Any) -> bool:
    """Whether code must take an attribute of a native object to learn anything of it, unlike of an iterator."""
    if is_stream(native):
        return native is sys.stdout or native is sys.stderr or native.closed or not native.readable()
    return not any(name in vars(base) for base in type(native).__mro__ for name in _PROTOCOLS)


def _module_of(native: Any) -> str:
    return getattr(native, "__module__", None) or type(native).__module__


def is_pure(native: Any) -> bool:
    """Whether what a native function or class returns depends on its arguments alone, or on PyTorch's modes."""
    module = _module_of(native)
    if any(native is known for known in _PURE_ANYWAY):
        return True
    return (
        module.partition(".")[0] in _PURE_MODULES
        and "random" not in module
        and getattr(native, "__name__", "") not in _IMPURE
    )


def is_clock(native: Any) -> bool:
    return _module_of(native) in _CLOCKS


def may_be_shown(value: Any) -> bool:
    """Whether a call that only logs may use it although it cannot be guarded, as a clock or a stream."""
    return (
        is_stream(value)
        or value is os.getpid
        or value is threading.get_ident
        or (issubclass(type(value), type | types.BuiltinFunctionType) and is_clock(value))
    )


_QUERIES = re.compile(r"_?(get|is|are|current)_\w+|initial_seed|device_count")
_IN_THE_KEY = re.compile(
    r"\w*(grad_enabled|inference_mode|autocast|default_d|compiling|exporting|tracing|scripting)\w*"
)


def queries_a_setting(function: Any) -> bool:
    """Whether it is one of PyTorch's functions that report a setting which a guard key does not hold."""
    if type(function) not in (types.FunctionType, types.BuiltinFunctionType):
        return False
    name = function.__name__
    is_pytorchs = _module_of(function).partition(".")[0] == "torch"
    return is_pytorchs and bool(_QUERIES.fullmatch(name)) and not _IN_THE_KEY.fullmatch(name)


def complaint(value: Any, label: str) -> tuple[str, str]:
    """Why a trace cannot use this native object, and a remedy."""
    is_code = callable(value) and hasattr(value, "__name__")
    native = structure.native_base(value if isinstance(value, type) else type(value))
    owner = getattr(value, "__self__", None) if is_code else None
    modules = " ".join([_module_of(value) if is_code else "", native.__module__, type(owner).__module__])
    as_an_argument = "Do that outside the decorated module and pass on the result, or decorate only its submodules."
    if "random" in modules:
        return f"it draws random numbers from Python or NumPy (`{label}`)", "Draw them as tensors, with torch.rand."
    if is_code and is_clock(value):
        return f"it reads the clock (`{label}`)", as_an_argument
    if hasattr(type(value), "__next__") and not is_stream(value):
        return f"it takes values from the iterator `{label}`", as_an_argument
    if value is torch.load:
        return f"it reads a file (`{label}`)", as_an_argument
    what = "native code" if is_code else f"a {type(value).__name__}"
    return f"it uses `{label}`, which is {what} whose state cannot be guarded", as_an_argument
