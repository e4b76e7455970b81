"""A custom function that cannot be traced, as one operator of PyTorch's.

Nothing but running it tells the shapes of its results. So one call of the module runs eagerly, and is observed.
"""

import ast
import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.errors import SdfgOptError
from sdfg_opt.guards import keys
from sdfg_opt.tracing.custom_functions import interception, methods
from sdfg_opt.tracing.custom_functions.interception import Application
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.runtime_floats import RuntimeFloat

FUNCTION_STEP = "sdfg_opt.custom_function.default"


@dataclasses.dataclass(frozen=True)
class Result:
    """A tensor that a function has returned."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_differentiable: bool
    viewed: int | None
    """The position of the argument whose memory it shares."""


Outcome = Result | tuple[Result | None, ...] | str
"""What `forward` returns, or why no step can take its place."""

_FUNCTIONS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_OUTCOMES: weakref.WeakKeyDictionary[Any, dict[str, Outcome]] = weakref.WeakKeyDictionary()


class MispredictedError(SdfgOptError):
    """A step's results are not as they were observed. The call has changed no tensor yet, and can run eagerly."""


def _name_of(function: Any) -> str:
    """A name that no other function of this process has, and that is the same in the next as far as can be."""
    name = f"{function.__module__}.{function.__qualname__}"
    while _FUNCTIONS.setdefault(name, function) is not function:
        name += "'"
    return name


def _literal(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    if type(value) in (RuntimeFloat, torch.SymInt):
        return int(value) if type(value) is torch.SymInt else float(value)
    if value is None or type(value) in (bool, int, str) or (type(value) is float and value - value == 0):
        return value
    raise Refusal(f"it takes a {type(value).__name__}")


def signature_of(application: Application) -> str:
    """All that may decide what the function returns, but for the contents of tensors, as a Python literal."""
    args = application.args
    tensors = {
        at: (str(arg.dtype), tuple(map(int, arg.shape)), arg.device.type, arg.requires_grad)
        for at, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    if not tensors:
        raise Refusal("it takes no tensor")
    others = [None if at in tensors else _literal(arg) for at, arg in enumerate(args)]
    keywords = {name: _literal(value) for name, value in application.kwargs.items()}
    autocast = [(device, keys.dtype_name(dtype)) for device, dtype in keys.autocast_types()]
    return repr((_name_of(application.function), tensors, others, keywords, autocast))


def outcome_of(function: Any, signature: str) -> Outcome | None:
    """None if no such application has been observed."""
    return _OUTCOMES.get(function, {}).get(signature)


def _viewed(result: Tensor, args: Sequence[Any]) -> int | None:
    storage = torch_private.storage_id(result.untyped_storage())
    tensors = ((at, arg) for at, arg in enumerate(args) if isinstance(arg, Tensor))
    return next((at for at, arg in tensors if torch_private.storage_id(arg.untyped_storage()) == storage), None)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _observe(application: Application) -> Any:
    node, tensors = application.node, [arg for arg in application.args if isinstance(arg, Tensor)]
    try:
        signature = signature_of(application) if all(map(_is_plain, tensors)) else None
    except Refusal:
        signature = None
    if signature is None or outcome_of(application.function, signature) is not None:
        return methods.run_forward(application, node)

    def described(result: Any) -> Result | None:
        if result is None:
            return None
        differentiable, viewed = methods.is_differentiable(result, node), _viewed(result, application.args)
        return Result(result.dtype, tuple(result.shape), result.stride(), differentiable, viewed)

    before = [tensor.clone() for tensor in tensors]
    returned = methods.run_forward(application, node)
    results = methods.as_tuple(returned)
    outcome: Outcome
    if node.dirty_tensors or not all(map(_are_equal, tensors, before)):
        outcome = "it edits an argument in place"
    elif not all(each is None or (_is_plain(each) and each.device == tensors[0].device) for each in results):
        outcome = "it returns something other than dense tensors on the device of its first"
    else:
        outcome = tuple(map(described, results)) if returned is results else described(returned) or "it returns None"
    _OUTCOMES.setdefault(application.function, {})[signature] = outcome
    return returned


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def observing() -> contextlib.AbstractContextManager[None]:
    """Note what the custom functions return that this thread applies meanwhile."""
    return interception.intercepting(_observe)


def _run(tensors: Sequence[Tensor], signature: str, reason: str) -> list[Tensor]:
    name, positions, args, keywords, autocast = ast.literal_eval(signature)
    function = _FUNCTIONS[name]
    for at, tensor in zip(positions, tensors, strict=True):
        args[at] = tensor
    with contextlib.ExitStack() as stack:
        for device, dtype in autocast:
            stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
        results = methods.as_tuple(function.apply(*args, **keywords))
    expected = methods.as_tuple(outcome_of(function, signature))
    found = [(each.dtype, each.shape) if isinstance(each, Tensor) else each for each in results]
    if found != [(each.dtype, each.shape) if isinstance(each, Result) else each for each in expected]:
        _OUTCOMES[function][signature] = "the shapes of its results vary"
        raise MispredictedError(f"The results of {function.__name__} have other shapes than they had.")
    return [each if _viewed(each, tensors) is None else each.clone() for each in results if each is not None]


_LIBRARY = torch.library.Library("sdfg_opt", "FRAGMENT")
_LIBRARY.define("custom_function(Tensor[] tensors, str signature, str reason) -> Tensor[]")
_LIBRARY.impl("custom_function", _run, "CompositeImplicitAutograd")
