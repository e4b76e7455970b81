"""The modules and tensors that an optimized function takes from its closure and from globals."""

import copy
import types
from collections.abc import Mapping
from typing import Any

from torch import nn

from sdfg_opt.functions import OptimizedFunction
from sdfg_opt.tracing import accessors
from sdfg_opt.tracing.effects import holds_tensors
from sdfg_opt.tracing.function_index import cells_of


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _names_in(part))
    return [*code.co_names, *inner]


def variables_of(module: nn.Module) -> dict[str, Any]:
    """By name, the variables of an optimized function that hold tensors. Any other module has none."""
    function = module.__wrapped__ if isinstance(module, OptimizedFunction) else None
    if not isinstance(function, types.FunctionType):
        return {}
    found = {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    found |= {name: accessors.cell_value(cell) for name, cell in cells_of(function)}
    return {name: value for name, value in found.items() if holds_tensors(value)}


def rebind(module: Any, variables: Mapping[str, Any]) -> None:
    """Give the copy of an optimized function a Python function of its own, which finds these variables."""
    if variables:
        old = module.__wrapped__
        cells = tuple(types.CellType(variables[name]) if name in variables else cell for name, cell in cells_of(old))
        scope = old.__globals__ | {name: variables[name] for name in variables.keys() - old.__code__.co_freevars}
        module.__wrapped__ = types.FunctionType(old.__code__, scope, old.__name__, old.__defaults__, cells)
        module.__wrapped__.__kwdefaults__ = copy.copy(old.__kwdefaults__)
