"""What cannot be traced faithfully, and where in the user's code it happens."""

import functools
import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private, watching
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import keys, module_hooks
from sdfg_opt.guards.reads import StateGuards
from sdfg_opt.ir import dtypes
from sdfg_opt.tracing import bytecode, state, trust

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")

OUTSIDE = "Move it out of the decorated module, or decorate only the submodules around it."
READS_DATA = "control flow or a shape depends on the contents of a tensor"
USE_MASKS = "For one build, use torch.where or a mask."


def _is_users(file: str) -> bool:
    return trust.origin_of(file) is trust.Origin.USER


def _line(file: str, number: int) -> str:
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the user's code or of a package's `forward`, or else of one of PyTorch's layers."""
    layer = package = ""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if trust.may_be_edited(file) and not file.startswith("<string"):
            return _line(file, number)
        if _is_users(file):
            package = package or _line(file, number)
            if frame.f_code.co_name == "forward":
                return _line(file, number)
        if not layer and file.startswith(_LAYERS):
            layer = _line(file, number)
    return package or layer


def current_line() -> str:
    """For a tool that watches, the line also says which modules' `forward` it is inside of."""
    line = _innermost(state.frames())
    if not watching.is_watched():
        return line
    methods = (frame for frame, _ in state.frames() if frame.f_code.co_name == "forward" and frame.f_code.co_argcount)
    located = watching.Location(line)
    located.owners = tuple(id(frame.f_locals.get(frame.f_code.co_varnames[0])) for frame in methods)
    return located


def caller() -> tuple[str, int]:
    """The user's line that called the module, and the `stacklevel` of a warning that names it."""
    frames = enumerate(traceback.walk_stack(sys._getframe(1)), 1)
    users = ((_line(f.f_code.co_filename, n), level) for level, (f, n) in frames if _is_users(f.f_code.co_filename))
    return next(users, ("", 1))


def definition_line(function: Any) -> str:
    """Where a function begins. The `forward` of an `optimized_function` stands for the user's function."""
    code = getattr(inspect.unwrap(getattr(function, "stands_for", function)), "__code__", None)
    return _line(code.co_filename, code.co_firstlineno) if code else ""


class Refusal(Exception):
    """Why a call cannot be traced, with a remedy. It becomes a `TracingError` on leaving the tracer."""

    def __init__(self, cause: str, remedy: str = OUTSIDE, location: str = "") -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.location = cause, remedy, location


class Initializing(Refusal):
    """The call changes the module, but the same call again would not."""


class Unobserved(Refusal):
    """A custom function can be a step once an eager call has shown what it returns."""


class Abort(BaseException):
    """A refusal that ends the trace at once, before the code can use up something. No `except Exception` stops it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.refusal = Refusal(cause, remedy, current_line())


class TracingError(UnsupportedError):
    """A call cannot be traced."""

    guards = StateGuards()
    """On what was read until then. Another call for which they hold would fail too."""


class InitializingError(TracingError):
    """After one eager call, the module can probably be traced."""


class UnobservedError(TracingError):
    """After one eager call under `steps.observing`, the module can probably be traced."""


def location_of(error: Exception, forward: Any) -> str:
    """The user's line at which a trace has failed."""
    raised_at = _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))
    return (error.location if isinstance(error, Refusal) else "") or raised_at or definition_line(forward)


def as_refusal(error: Exception, forward: Any) -> Refusal:
    """The cause, the remedy and the place of any error of a trace."""
    location = location_of(error, forward)
    if isinstance(error, Refusal):
        return Refusal(error.cause, error.remedy, location)
    if isinstance(error, torch_private.DataDependentError | torch_private.DynamicShapeError):
        return Refusal(f"{READS_DATA} ({error.func})", USE_MASKS, location)
    summary = str(error).partition("\n")[0]
    return Refusal(
        f"it raised {type(error).__name__} on tensors without data ({summary})",
        "If the plain module accepts this call, decorate only the submodules around this line.",
        location,
    )


def explain(error: Exception, forward: Any) -> TracingError:
    refusal = as_refusal(error, forward)
    kinds: dict[type, type[TracingError]] = {Initializing: InitializingError, Unobserved: UnobservedError}
    kind = kinds.get(type(error), TracingError)
    return kind(f"Cannot trace the module: {refusal.cause}. {refusal.remedy}\n  at {refusal.location}")


def may_be_a_mistake(error: UnsupportedError) -> bool:
    """Whether the module raised an error that eager PyTorch may raise too, such as for sizes that do not match."""
    return error.__cause__ is not None and type(error.__cause__).__module__ != torch_private.FAKE_TENSOR_MODULE


def is_about_data(reason: str) -> bool:
    return READS_DATA in reason or USE_MASKS in reason


def is_about_devices(error: UnsupportedError) -> bool:
    """Whether an operator refused tensors on two devices. PyTorch has no one class for that."""
    return re.search(r"(different|two|same) devices?", str(error.__cause__)) is not None


def check_representable(tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        problem = "sparse or nested"
    elif keys.dtype_name(tensor.dtype) not in (*dtypes.ALL, *dtypes.PARTS):
        problem = f"of type {tensor.dtype}"
    elif tensor.device.type == "meta":
        problem = "on the meta device"
    else:
        return
    raise Refusal(f"a tensor is {problem}", "Use dense tensors of floats, integers, booleans or complex numbers.")


def check_input(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Refusal(f"a tensor is of the subclass {type(tensor).__name__}", "Use plain tensors and parameters.")
    if torch_private.is_transform_wrapper(tensor):
        raise Refusal("it uses a transform of torch.func")
    check_representable(tensor)
    if tensor.is_neg() or tensor.is_conj():
        raise Refusal("a tensor is a lazily negated or conjugated view", "Call resolve_neg() or resolve_conj() on it.")


def _is_followed(hook: Any) -> bool:
    """Whether the tracer sees all that a hook does. One that logs is there to do so in each call."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    code = getattr(hook if hasattr(hook, "__code__") else type(hook).__call__, "__code__", None)
    if code is None or not bytecode.LOG_FUNCTIONS.isdisjoint(code.co_names):
        return False
    return trust.origin_of(code.co_filename) in (trust.Origin.USER, trust.Origin.LAYERS)


def check_submodules(own: list[tuple[str, nn.Module]], given: list[tuple[str, nn.Module]]) -> None:
    """Refuse the hooks that cannot be traced, in the module's own submodules and in those among the arguments."""
    for at, (name, submodule) in enumerate(submodules := own + given):
        hook = (
            module_hooks.untraceable(submodule, _is_followed) if at < len(own) else module_hooks.untraceable(submodule)
        )
        if hook is not None:
            location = definition_line(hook)
            raise Refusal(
                f"the submodule `{name}` has hooks that may do more than compute a result",
                "Remove them, or decorate that submodule instead.",
                location if _is_users(location) else "",
            )
    if submodules and torch_private.has_global_module_hooks():
        raise Refusal("global module hooks would miss its submodules", "Remove the hooks.")


def check_autograd_graph(tensors: Iterable[Tensor], recorded: set[Any]) -> None:
    """Refuse a backward pass that the user wrote. `recorded` are the nodes of operators that we call whole."""
    pending = [tensor.grad_fn for tensor in tensors]
    visited = {None}
    while pending:
        node: Any = pending.pop()
        if node in visited:
            continue
        visited.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) and node not in recorded:
            function = torch_private.function_of(node)
            raise Refusal(f"it uses the custom autograd.Function {function.__name__} of a tensor from outside the call")
        pending += [successor for successor, _ in node.next_functions]
