"""Calls the methods of a custom function as autograd would."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from sdfg_opt.guards import keys
from sdfg_opt.tracing.custom_functions.interception import Application, has_setup_context
from sdfg_opt.tracing.refusals import Refusal

_ONCE = once_differentiable(lambda _: None).__code__


class Context(FunctionCtx):
    """The `ctx` of a traced function. Unlike autograd's, it shows all that `forward` has told it."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes: Any = None

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def is_among(tensor: Any, others: Sequence[Any] | None) -> bool:
    return any(tensor is other for other in others or ())


def is_differentiable(result: Any, context: Any) -> bool:
    is_float = isinstance(result, Tensor) and (result.is_floating_point() or result.is_complex())
    return is_float and not is_among(result, context.non_differentiable)


def run_forward(application: Application, context: Any) -> Any:
    function, args = application.function, application.args
    if not has_setup_context(function):
        return function.forward(context, *args, **application.kwargs)
    result = function.forward(*args, **application.kwargs)
    function.setup_context(context, args, result)
    return result


def _backward_of(function: Any) -> Any:
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def is_once_differentiable(function: Any) -> bool:
    return inspect.unwrap(_backward_of(function), stop=lambda each: each.__code__ is _ONCE).__code__ is _ONCE


@contextlib.contextmanager
def _as_in_a_backward_pass(differentiable: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(differentiable))
        for device, _ in keys.autocast_types():
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def run_backward(application: Application, context: Context, cotangents: Sequence[Any]) -> dict[int, Tensor]:
    """The gradients that `backward` gives to the arguments which need one, by position, in their shapes and types."""
    function, args = application.function, application.args
    with _as_in_a_backward_pass(not is_once_differentiable(function)):
        given = [list(cotangents)] if getattr(function, "boxed_grads_call", False) else cotangents
        gradients = as_tuple(_backward_of(function)(context, *given))
        found = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
        if len(gradients) < len(args) or not all(at < len(args) and isinstance(args[at], Tensor) for at in found):
            raise Refusal("`backward` does not return a gradient or None for each argument", "Correct it.")
        return {
            at: gradient.sum_to_size(args[at].shape).to(args[at].dtype).contiguous()
            for at, gradient in found.items()
            if args[at].requires_grad
        }
