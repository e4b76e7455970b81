"""Traces a call as it is, and then again with as many sizes and numbers left open as its code allows."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import keys
from sdfg_opt.guards.reads import ANY_SIZE
from sdfg_opt.guards.recompiles import Axes
from sdfg_opt.tracing import refusals
from sdfg_opt.tracing.fake_run import (
    Assumptions,
    Failure,
    FakeRun,
    FloatsNeeded,
    Generality,
    Invocation,
    Symbolic,
    run_fake,
)
from sdfg_opt.tracing.guarded_trace import GuardedTrace, agree, tensors_of
from sdfg_opt.tracing.integers import can_vary
from sdfg_opt.tracing.loops import lengths
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.symbols import SMALLEST_GENERAL_SIZE

log = logging.getLogger("sdfg_opt")


def trace_call(
    call: Invocation,
    dynamic: bool | Axes,
    assumptions: Assumptions,
    floats: frozenset[str] = frozenset(),
    integers: frozenset[str] = frozenset(),
) -> GuardedTrace:
    """Trace a call without running it, or raise `TracingError`.

    With `dynamic`, all sizes of the arguments, or those that it names, are symbols as far as the module allows. The
    others are guarded. The floats with the labels in `floats` are run-time arguments as far as it allows.
    Unless `dynamic` is False, so is the length of a Python loop, and so are the `integers` and those of a cache.
    """
    best = _trace_as_it_is(call)
    fixed, given = best.run, keys.ArgumentKey(call.args, call.kwargs).tensors
    labels = {read.label for read in best.cache.guards.reads} | {name for name, _ in best.cache.guards.argument_floats}
    floats &= labels
    while floats:
        outcome = _generalized(call, fixed, Generality(None, floats), f"The float {', '.join(sorted(floats))}")
        if isinstance(outcome, GuardedTrace):
            best = outcome
            break
        floats = floats - outcome.labels if isinstance(outcome, FloatsNeeded) else frozenset()
    every = {at: tuple(range(tensor.ndim)) for at, tensor in enumerate(given) if tensor.ndim}
    allowed: Symbolic = every if dynamic is True else {}
    if not isinstance(dynamic, bool):
        allowed = {
            at: tuple(sorted({*dynamic.get(at, ()), *fixed.growing.get(at, ())})) for at in {**dynamic, **fixed.growing}
        }
    outcomes = tuple(guard.outcome for guard in fixed.value_guards)
    least = Generality({}, floats, assumptions, outcomes, integers=integers | fixed.cache_integers)
    if dynamic is not False and (general := _with_integers(call, fixed, least, allowed)):
        return general
    # A guard on values computes at the sizes of its own trace, which a trace at another length does not have.
    stretchable = {} if outcomes else every if dynamic == {} else allowed
    for length, axes in lengths.candidates(best.trace, given, stretchable):
        others = {at: tuple(axis for axis in own if axis not in axes.get(at, ())) for at, own in allowed.items()}
        for symbolic in list(_generalizations(given, others)) if any(others.values()) else [None]:
            generality = Generality(symbolic, floats, assumptions, outcomes, (length, axes))
            if isinstance(outcome := _generalized(call, fixed, generality, f"The length {length}"), GuardedTrace):
                return outcome
    for symbolic in _generalizations(given, allowed):
        generality = Generality(symbolic, floats, assumptions, outcomes)
        outcome = _generalized(call, fixed, generality, f"The sizes {symbolic}")
        if isinstance(outcome, GuardedTrace):
            return outcome
    return best


def _with_integers(call: Invocation, fixed: FakeRun, least: Generality, allowed: Symbolic) -> GuardedTrace | None:
    """A trace in which symbols stand for some of the integers that `least` names, if the code allows one."""
    pairs, given = fixed.cache.guards.argument_integers, keys.ArgumentKey(call.args, call.kwargs).tensors
    labels = sorted({name for name, values in pairs if name in least.integers and values and can_vary(values[0])})
    if not labels:
        return None
    # Where the integers of a cache change, so do the sizes of what fills it.
    for symbolic in list(_generalizations(given, _long_axes(given, allowed) if fixed.fills_arguments else allowed)) or [
        {}
    ]:
        generality = dataclasses.replace(least, symbolic=symbolic)
        if isinstance(outcome := _generalized(call, fixed, generality, f"`{'`, `'.join(labels)}`"), GuardedTrace):
            return outcome if any(values is ANY_SIZE for _, values in outcome.cache.guards.argument_integers) else None
    return None


def _trace_as_it_is(call: Invocation) -> GuardedTrace:
    def same(again: FakeRun, first: FakeRun) -> bool:
        arguments = keys.ArgumentKey(call.args, call.kwargs)
        before = first.cache.tensors(first.cache.guards.replay(call.module, to_the_end=True), arguments)
        return before is not None and agree(again, tensors_of(again, call), first, before)

    try:
        run = run_fake(call, Generality(), same)
        try:
            traced = GuardedTrace(run, call)
            if traced.writes_to_shared_memory(tensors_of(run, call)):
                raise Refusal("it writes to an input that shares memory with another", "Pass a clone.")
        except Refusal as refusal:
            raise Failure(refusal, run.cache.guards) from None
    except Failure as failure:
        error = refusals.explain(failure.error, call.forward)
        error.guards = failure.guards
        raise error from (None if isinstance(failure.error, Refusal) else failure.error)
    return traced


def _run_at_all_lengths(call: Invocation, generality: Generality) -> FakeRun:
    length, axes = generality.stretched
    trials = (dataclasses.replace(generality, stretched=(each, axes)) for each in lengths.trial_lengths(length))
    run = lengths.generalized([run_fake(call, trial) for trial in trials], length, axes)
    try:
        if generality.assumptions(run.trace):
            raise Refusal("an operator of yours relies on conditions on its sizes")
    except UnsupportedError as error:
        raise Refusal(str(error)) from None
    return run


def _generalized(call: Invocation, fixed: FakeRun, generality: Generality, what: str) -> GuardedTrace | Exception:
    """A more general trace, or why there is none. Other sizes may not fit, and some operators take no symbols."""
    try:
        run = _run_at_all_lengths(call, generality) if generality.stretched[1] else run_fake(call, generality)
        general = GuardedTrace(run, call)
        if not run.cache.guards.cover(fixed.cache.guards):
            # A first run reads more wherever a library sets itself up lazily.
            fixed = run_fake(call, Generality())
        if general.agrees_with(fixed, call, tensors_of(run, call)):
            return general
        raise Refusal("the code then goes another way")
    except (Failure, Refusal) as failure:
        error = failure.error if isinstance(failure, Failure) else failure
        cause = str(error).partition("\n")[0]
        line = refusals.location_of(error, call.forward)
        log.info("%s of %s cannot vary in one build: %s\n  at %s", what, type(call.module).__name__, cause, line)
        return error


def _long_axes(tensors: Sequence[Tensor], others: Symbolic) -> Symbolic:
    """All dimensions with more than one element, and these others."""
    return {
        at: tuple(
            axis for axis, n in enumerate(tensor.shape) if n >= SMALLEST_GENERAL_SIZE or axis in others.get(at, ())
        )
        for at, tensor in enumerate(tensors)
        if tensor.ndim
    }


def _generalizations(tensors: Sequence[Tensor], wanted: Symbolic) -> Iterator[Symbolic]:
    """The choices of symbolic dimensions to try.

    Boldest first. Of the dimensions of size 0 or 1, symbols are made of all, of those of the batch, or of none.
    """
    tried: list[Symbolic] = []
    for small_below in (math.inf, 1, 0):
        choice = {
            at: tuple(axis for axis in axes if axis < small_below or tensors[at].shape[axis] >= SMALLEST_GENERAL_SIZE)
            for at, axes in wanted.items()
        }
        if choice and choice not in tried:
            tried.append(choice)
            yield choice
