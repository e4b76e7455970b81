"""Tries an operator's real CPU kernel on small placeholders, so that it raises what it would in eager.

Fake kernels compute shapes, and skip many of the real ones' conditions on types and scalar arguments: a softmax of
integers, a negative `beta`, a fill value that overflows. Asking the kernel covers them all, in any release of PyTorch.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import schemas

_LARGEST = 8
"""Sizes are cut down to this."""
_MOST_REMEMBERED = 1 << 12
_NUMBERS = ("self", "other", "exponent")
"""Operands that are filled with ones, since they may divide. Other integers may be indices, and get zeros."""
_accepted: set[str] = set()
_are_waived = contextvars.ContextVar("sdfg_opt_trials_are_waived", default=False)


@contextlib.contextmanager
def waived() -> Iterator[None]:
    """Try no kernel, for code that eager PyTorch does not define: ONNX adds unsigned integers, and PyTorch cannot."""
    token = _are_waived.set(True)
    try:
        yield
    finally:
        _are_waived.reset(token)


class _Placeholder(tuple[Any, ...]):
    """A tensor's shape, its type, and the value that fills it."""


def _described(name: str, value: Any, largest: float) -> Any:
    """An argument with the example's sizes, at most `largest`, and placeholders for its tensors."""
    if isinstance(value, Tensor):
        # How many values a mask takes depends on its contents, but one always fits.
        shape = () if name == "values" else _described(name, value.shape, largest)
        return _Placeholder(
            (shape, value.dtype, int(name in _NUMBERS or value.is_floating_point() or value.is_complex()))
        )
    if isinstance(value, list | tuple):
        return [_described(name, item, largest) for item in value]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        value = value.node.hint
    return min(value, largest) if type(value) is int else value


def _made(value: Any) -> Any:
    if isinstance(value, _Placeholder):
        shape, dtype, fill = value
        return torch.full(shape, fill, dtype=dtype, device="cpu")
    return list(map(_made, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _on_real_tensors() -> Iterator[None]:
    with (
        torch_private.without_dispatch_modes(),
        torch_private.without_torch_function(),
        torch_private.without_autocast(),
    ):
        yield


def _call(operator: OpOverload, arguments: dict[str, Any], largest: float) -> None:
    described = {}
    for formal in torch_private.schema_of(operator).arguments:
        value = arguments[formal.name]
        is_size = isinstance(value, Tensor | list | tuple) or "int" in str(formal.type)
        described[formal.name] = _described(formal.name, value, largest if is_size else math.inf)
    signature = f"{operator} {described}"
    if signature in _accepted:
        return
    # An index error is about the placeholders' contents.
    with _on_real_tensors(), contextlib.suppress(IndexError):
        schemas.invoke(operator, {name: _made(value) for name, value in described.items()})
    if len(_accepted) >= _MOST_REMEMBERED:
        _accepted.clear()
    _accepted.add(signature)


def try_kernel(operator: OpOverload, arguments: dict[str, Any], result: Tensor) -> None:
    """Raises if the operator's CPU kernel refuses arguments like these. It draws nothing and adds no guard."""
    tensors = (result, *schemas.tensors_in(list(arguments.values())))
    is_elsewhere = any(tensor is not None and not tensor.is_cpu for tensor in tensors)
    if _are_waived.get() or is_elsewhere or schemas.draws(operator, arguments):
        return
    try:
        return _call(operator, arguments, _LARGEST)
    except (RuntimeError, ValueError):
        # The smaller sizes may not fit together, so only a call with the true ones can tell.
        pass
    _call(operator, arguments, math.inf)


def try_overlap(operator: OpOverload, arguments: dict[str, Any]) -> None:
    """Raises if the operator's kernel refuses to write to memory that it also reads, as in `x[1:] += x[:-1]`."""

    def memory_of(tensor: Tensor) -> int:
        return torch_private.storage_id(tensor.untyped_storage())

    used = [memory_of(tensor) for tensor in schemas.tensors_in(list(arguments.values())) if tensor is not None]
    written = (memory_of(arguments[name]) for name in schemas.declared_writes(operator))
    if all(used.count(memory) == 1 for memory in written) or schemas.draws(operator, arguments):
        return
    storages: dict[int, torch.UntypedStorage] = {}

    def real(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(real, value))
        if not isinstance(value, Tensor):
            return _described("", value, math.inf)
        if memory_of(value) not in storages:
            size = real(value.untyped_storage().nbytes())
            storages[memory_of(value)] = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
        geometry = real([value.storage_offset(), value.shape, value.stride()])
        return torch.empty(0, dtype=value.dtype, device="cpu").set_(storages[memory_of(value)], *geometry)

    try:
        with _on_real_tensors():
            schemas.invoke(operator, {name: real(value) for name, value in arguments.items()})
    except (RuntimeError, IndexError) as error:
        # Any other error may be about the zeros. PyTorch has no class for this one.
        if "memory location" in str(error):
            raise
