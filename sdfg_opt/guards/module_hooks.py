"""Which hooks of a module only compute, so that a guard key can cover them.

Their code is read. It may use its arguments, numbers, tensors and PyTorch's functions, and nothing else. The hooks of a
module that is an argument must be such, since the trace sees only a copy of it.
"""

import builtins
import dis
import functools
import itertools
import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdfg_opt import torch_private

TABLES = torch_private.FORWARD_HOOK_TABLES + torch_private.BACKWARD_HOOK_TABLES

_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF", "DELETE_ATTR", "IMPORT_NAME")
_BUILT_INS = (abs, bool, dict, enumerate, float, int, isinstance, len, list, max, min, range, sum, tuple, zip)
_HARMLESS = {id(value) for value in (*_BUILT_INS, math, torch, nn, F, Tensor)}
_NAMESPACES = (Tensor, F, math, torch_private.operator_functions)
_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device, Tensor)
_UNBOUND = object()


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]] | None:
    """The globals that the code reads, and the attributes that are not PyTorch's. None if it assigns to either."""
    read: dict[str, None] = {}
    attributes = set()
    pending = [code]
    for part in pending:
        pending += [constant for constant in part.co_consts if isinstance(constant, types.CodeType)]
        for instruction in dis.get_instructions(part):
            if instruction.opname in _EFFECTS:
                return None
            if instruction.opname == "LOAD_GLOBAL":
                read[instruction.argval] = None
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.add(instruction.argval)
    return tuple(read), frozenset(name for name in attributes if not _is_pytorchs(name))


def _is_pytorchs(name: str) -> bool:
    public = not name.startswith("_") and any(hasattr(namespace, name) for namespace in _NAMESPACES)
    return public or name in ("nn", "functional", "Tensor") or isinstance(vars(torch).get(name), torch.dtype)


def _is_value(value: Any) -> bool:
    return all(map(_is_value, value)) if type(value) is tuple else isinstance(value, _VALUES)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def outside_values(hook: Any) -> list[Any] | None:
    """What a plain function reads from globals, closures and defaults. None if that is not all harmless."""
    if type(hook) is not types.FunctionType or (names := _names(hook.__code__)) is None:
        return None
    values = [hook.__globals__.get(name, vars(builtins).get(name, _UNBOUND)) for name in names[0]]
    values += [*map(_contents, hook.__closure__ or ()), *(hook.__defaults__ or ())]
    values += (hook.__kwdefaults__ or {}).values()
    return values if all(id(value) in _HARMLESS or _is_value(value) for value in values) else None


def _only_computes(hook: Any, module: nn.Module) -> bool:
    if outside_values(hook) is None or (names := _names(hook.__code__)) is None:
        return False
    own = vars(module) | torch_private.parameters_of(module) | torch_private.buffers_of(module)
    return all(name in own and _is_value(own[name]) for name in names[1])


def untraceable(module: nn.Module, is_followed: Callable[[Any], bool] = lambda hook: False) -> Any:
    """A hook of the module that runs in the backward pass or may have an unseen side effect, or None."""
    state = vars(module)
    forward = (
        hook
        for table in torch_private.FORWARD_HOOK_TABLES
        for hook in state[table].values()
        if not (is_followed(hook) or _only_computes(hook, module))
    )
    backward = (hook for table in torch_private.BACKWARD_HOOK_TABLES for hook in state[table].values())
    return next(itertools.chain(forward, backward), None)
