"""Takes over each `Function.apply` of this thread, however the code has come by that method.

`apply` is native code, and programs keep it in variables. So this steps in where it looks up the class's methods.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import FunctionMeta

from sdfg_opt import torch_private


@dataclasses.dataclass(frozen=True)
class Application:
    """One call of `apply`."""

    function: Any
    node: Any
    """The context that autograd has made for it, which becomes the `grad_fn` of its results."""
    grad_enabled: bool
    """Whether gradients were on at the call. They are off in `forward`."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_differentiated(self) -> bool:
        return self.grad_enabled and any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in self.args)


Handler = Callable[[Application], Any]
"""Takes the place of `forward` and `setup_context`."""


class _Thread(threading.local):
    handler: Handler | None = None
    begun: Application | None = None
    """From the making of its node until its `forward` is looked up."""
    handled: Any = None
    """The node whose `setup_context` the handler has seen to."""


_thread, _lock = _Thread(), threading.Lock()
_users: list[Handler] = []


def has_setup_context(function: Any) -> bool:
    plain = type.__getattribute__
    return plain(function, "setup_context") is not plain(torch.autograd.Function, "setup_context")


def _begin(function: Any, make_node: Callable[[], Any]) -> Any:
    _thread.begun = Application(function, make_node(), torch.is_grad_enabled())
    return _thread.begun.node


def _handle(handler: Handler, begun: Application, /, *args: Any, **kwargs: Any) -> Any:
    args = args if has_setup_context(begun.function) else args[1:]
    result = handler(dataclasses.replace(begun, args=args, kwargs=kwargs))
    _thread.handled = begun.node
    return result


def _set_up(setup_context: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
    return None if node is _thread.handled else setup_context(node, *args, **kwargs)


def _look_up(function: Any, name: str) -> Any:
    found = type.__getattribute__(function, name)
    if (handler := _thread.handler) is None:
        return found
    if name == torch_private.NODE_CLASS:
        return functools.partial(_begin, function, found)
    if name == "forward" and (begun := _thread.begun) and begun.function is function:
        _thread.begun = None
        return functools.partial(_handle, handler, begun)
    return functools.partial(_set_up, found) if name == "setup_context" and has_setup_context(function) else found


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Let `handler` compute the results of each application. Autograd then treats them as those of `forward`."""
    with _lock:
        if not _users:
            FunctionMeta.__getattribute__ = _look_up  # type: ignore[method-assign]
        _users.append(handler)
    before, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler, _thread.begun, _thread.handled = before, None, None
        with _lock:
            _users.remove(handler)
            if not _users:
                del FunctionMeta.__getattribute__
