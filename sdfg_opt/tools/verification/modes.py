"""Dispatch modes that make runs comparable: one makes them deterministic, the other computes in float64."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.torch_private import TorchDispatchMode
from sdfg_opt.watching import ModeBesideKernels

aten = torch.ops.aten
_RATES = ("dropout_p", "dropout")
"""The arguments by which fused attention and recurrent layers drop elements."""


def _by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        formal.name: value for formal, value in zip(torch_private.schema_of(function).arguments, args, strict=False)
    } | kwargs


class Settled(TorchDispatchMode, ModeBesideKernels):
    """Turns dropout off, and records other random draws or replays `earlier` ones.

    Our dropout masks are not eager's, and other draws depend on the type that they are made in.
    """

    def __init__(self, earlier: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self._earlier: Iterator[Tensor] | None = None if earlier is None else iter(earlier)
        self.draws: list[Tensor] = []
        self.met_dropout = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        named = _by_name(func, args, kwargs or {})
        if func is aten.native_dropout_backward.default:
            return args[0].clone()
        if rates := [name for name in _RATES if isinstance(named.get(name), float) and named[name]]:
            self.met_dropout = True
            return func(**named | dict.fromkeys(rates, 0.0))
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.name():
            return func(*args, **kwargs or {})
        if func is aten.native_dropout.default:
            self.met_dropout = True
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if func in (aten.bernoulli_.float, aten.bernoulli.p):
            # Dropout divides its mask by this.
            self.met_dropout = True
            return (args[0] if func is aten.bernoulli_.float else torch.empty_like(args[0])).fill_(named.get("p", 0.5))
        if func is aten.randint.low and (named["high"], list(named["size"][1:])) == (2**32, [2]):
            # The seeds of our dropout. Eager draws none, and later draws must agree.
            return torch.zeros(named["size"], dtype=torch.int64, device=named.get("device"))
        result = func(*args, **kwargs or {})
        for tensor in torch_private.tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.draws.append(tensor.clone() if self._earlier is None else tensor.copy_(next(self._earlier)))
        return result


def widest(dtype: torch.dtype) -> torch.dtype:
    """The type of the reference for values of this one."""
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


class InFloat64(TorchDispatchMode):
    """Runs every operator in float64, also where the module names a narrower type or holds a tensor in a closure."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype != widest(value.dtype):
                return value.to(widest(value.dtype))
            return widest(value) if isinstance(value, torch.dtype) else value

        if func is aten.view.dtype:
            raise TypeError("the module looks at the bits of a tensor")
        # Autograd insists that a gradient has the type of its tensor.
        in_backward = torch_private.graph_task() != -1 and not torch.is_grad_enabled()
        if func.is_view or (func is torch_private.to_copy and in_backward):
            return func(*args, **kwargs or {})
        formals = torch_private.schema_of(func).arguments
        written = {formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write}
        positional = [
            value if formal.name in written else torch_private.tree_map(widened, value)
            for formal, value in zip(formals, args, strict=False)
        ]
        named = {
            name: v if name in written else torch_private.tree_map(widened, v) for name, v in (kwargs or {}).items()
        }
        result = func(*positional, **named)
        return result if written else torch_private.tree_map_only(Tensor, widened, result)
