"""Records one call of a module."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sdfg_opt.export import refusals, signature
from sdfg_opt.export.capture import Invocation, Widened, capture
from sdfg_opt.export.recording import Recording
from sdfg_opt.export.symbols import SMALLEST_GENERAL_SIZE

__all__ = ["Recording", "record"]


def record(
    forward: Callable[..., Any],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: bool,
    whole: Callable[[str], bool],
) -> Recording:
    """Trace `forward(module, *args, **kwargs)` without running it, or raise `UnsupportedError`.

    With `dynamic`, the sizes of the arguments are symbols as far as the module allows. `whole` says whether to keep
    a composite, `torch.softsign` or `torch.dropout`, as one call.
    """
    call = Invocation(forward, module, args, kwargs)
    try:
        found, owned = signature.outline(module, args, kwargs)
        fixed = capture(call, whole, dynamic)
        recording = Recording(fixed, call, whole)
        if recording.writes_to_shared_memory(found.tensors):
            raise refusals.Refusal("it writes to an input that shares memory with another", "Pass a clone.")
    except Exception as error:
        raise refusals.explain(error, forward) from (None if isinstance(error, refusals.Refusal) else error)
    for widened in _generalizations(found.tensors, owned) if dynamic else ():
        try:
            general = Recording(capture(call, whole, dynamic, widened), call, whole)
        except Exception:
            # Other sizes may not fit the module, and some operators take no symbols.
            continue
        # Even at the same sizes, code can go another way for a symbol, as with `isinstance(size, int)`.
        if general.agrees_with(fixed, found.tensors):
            return general
    return recording


def _generalizations(tensors: Sequence[Tensor], owned: int) -> Iterator[Widened]:
    """Which dimensions of size 0 or 1 to make symbols of, boldest first: all, those of the batch, none."""
    small = {
        position: axes
        for position, tensor in enumerate(tensors[owned:], owned)
        if (axes := tuple(axis for axis, extent in enumerate(tensor.shape) if extent < SMALLEST_GENERAL_SIZE))
    }
    leading = {position: (0,) for position, axes in small.items() if 0 in axes}
    if small:
        yield small
    if leading and leading != small:
        yield leading
    if any(tensor.ndim for tensor in tensors[owned:]):
        yield {}
