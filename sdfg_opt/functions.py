"""`optimized_function`: a plain function as a module without state of its own."""

import contextlib
import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any, overload

from torch import nn

from sdfg_opt.decorator import optimized_module
from sdfg_opt.guards.structure import OWN_ATTRIBUTE


class OptimizedFunction(nn.Module):
    """Each function gets a subclass with its name. The tracer follows this file as it does PyTorch's layers."""

    __wrapped__: Callable[..., Any]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it by its name where that leads to it, as for any function."""
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{vars(self)['__qualname__']}") is self:
                return vars(self)["__qualname__"]
        own = {name: value for name, value in vars(self).items() if name == OWN_ATTRIBUTE}
        return _restore, (self.__wrapped__, vars(type(self)._sdfg_opt_options)), own  # type: ignore[attr-defined]


def _restore(function: Callable[..., Any], options: dict[str, Any]) -> OptimizedFunction:
    """Pickles name this function, so it must stay here."""
    return optimized_function(function, **options)


def _forward_like(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` with the function's parameters, after which messages and graphs name its arguments."""

    def forward(self: OptimizedFunction, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    vars(forward)["stands_for"] = function
    with contextlib.suppress(TypeError, ValueError):
        first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = inspect.Signature([first, *inspect.signature(function).parameters.values()])
    return forward


@overload
def optimized_function(function: Callable[..., Any], **options: Any) -> OptimizedFunction: ...
@overload
def optimized_function(function: None = None, **options: Any) -> Callable[[Callable[..., Any]], OptimizedFunction]: ...
def optimized_function(function: Any = None, **options: Any) -> Any:
    """Compile a function at its first call. It may use modules and tensors from its closure and from globals.

    The `options` are those of `optimized_module`. The result has a decorated module's hooks and graphs, and the tools
    take it.
    """
    decorate = optimized_module(**options)
    if function is None:
        return functools.partial(optimized_function, **options)
    if isinstance(function, OptimizedFunction):
        function = function.__wrapped__
    if isinstance(function, nn.Module | type) or not callable(function):
        raise TypeError(f"optimized_function takes a function, not {function!r}. For a module, use optimized_module.")
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    cls: Any = type(name, (OptimizedFunction,), {"forward": _forward_like(function)})
    return functools.update_wrapper(decorate(cls)(), function, updated=())
