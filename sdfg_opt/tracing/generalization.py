"""Records one call of a module."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from sdfg_opt.guards import keys
from sdfg_opt.guards.recompiles import Axes
from sdfg_opt.tracing import refusals
from sdfg_opt.tracing.fake_run import Assumptions, Invocation, Symbolic, run_fake
from sdfg_opt.tracing.guarded_trace import GuardedTrace
from sdfg_opt.tracing.symbols import SMALLEST_GENERAL_SIZE


def trace_call(
    forward: Callable[..., Any],
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic: bool | Axes,
    assumptions: Assumptions,
) -> GuardedTrace:
    """Trace `forward(module, *args, **kwargs)` without running it, or raise `UnsupportedError`.

    With `dynamic`, all sizes of the arguments, or those that it names, are symbols as far as the module allows. The
    recording guards the others unless `dynamic` is False.
    """
    call = Invocation(forward, module, args, kwargs)
    try:
        found, owned = keys.guard_key(module, args, kwargs)
        fixed = run_fake(call, dynamic is not False)
        traced = GuardedTrace(fixed, call)
        if traced.writes_to_shared_memory(found.tensors):
            raise refusals.Refusal("it writes to an input that shares memory with another", "Pass a clone.")
    except Exception as error:
        raise refusals.explain(error, forward) from (None if isinstance(error, refusals.Refusal) else error)
    if isinstance(dynamic, bool):
        given = enumerate(found.tensors[owned:] if dynamic else ())
        dynamic = {at: tuple(range(tensor.ndim)) for at, tensor in given if tensor.ndim}
    for symbolic in _generalizations(found.tensors, {owned + at: axes for at, axes in dynamic.items()}):
        try:
            general = GuardedTrace(run_fake(call, True, symbolic, assumptions), call)
        except Exception:
            # Other sizes may not fit the module, and some operators take no symbols.
            continue
        # Even at the same sizes, code can go another way for a symbol, as with `isinstance(size, int)`.
        if general.agrees_with(fixed, found.tensors):
            return general
    return traced


def _generalizations(tensors: Sequence[Tensor], wanted: Symbolic) -> Iterator[Symbolic]:
    """Boldest first. Of the dimensions of size 0 or 1, symbols are made of all, of those of the batch, or of none."""
    tried: list[Symbolic] = []
    for small_below in (math.inf, 1, 0):
        choice = {
            at: tuple(axis for axis in axes if axis < small_below or tensors[at].shape[axis] >= SMALLEST_GENERAL_SIZE)
            for at, axes in wanted.items()
        }
        if choice and choice not in tried:
            tried.append(choice)
            yield choice
