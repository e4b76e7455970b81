"""A trace, with what it takes to use it in place of a call."""

import dataclasses
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from sdfg_opt.guards import keys
from sdfg_opt.guards.example_call import ExampleCall
from sdfg_opt.guards.overlap import writes_overlap
from sdfg_opt.guards.recompiles import summary
from sdfg_opt.ir import sizes
from sdfg_opt.tracing.equivalence import Expressions
from sdfg_opt.tracing.fake_run import Failure, FakeRun, Generality, Invocation, contents_of, run_fake
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.subtraces import with_numbers
from sdfg_opt.tracing.trace import Trace
from sdfg_opt.tracing.traversal import Rewriter
from sdfg_opt.tracing.value_guards import ValueGuard

REMEMBERED_SIZES = 1024
REMEMBERED_NUMBERS = 128


class GuardedTrace:
    """A trace with its guards and its epilogue.

    Its methods take the `tensors` that `cache.check` returned, for a call with the traced one's argument key.
    """

    def __init__(self, run: FakeRun, call: Invocation) -> None:
        self.run, self.trace, self.cache = run, run.trace, run.cache
        tensors = tensors_of(run, call)
        self.example_calls: dict[Hashable, ExampleCall] = {}
        """The traced call, and later ones with other run-time numbers among their arguments."""
        self.remember(call, keys.ArgumentKey(call.args, call.kwargs), tensors)
        self.layouts = self._layouts(tensors)
        self.examples = dict(zip(self.trace.symbols, run.read_sizes(tensors, False) or (), strict=False))
        self._written = [write.input for write in run.epilogue.writes]
        self._only_read = [position for position in run.positions if position not in self._written]
        inputs = zip(self.trace.inputs, run.positions, strict=True)
        self.mutated = frozenset(value.name for value, position in inputs if position in self._written)
        """The inputs that `finish` overwrites."""
        overwritten = {at for at, position in enumerate(run.positions) if position in self._written}
        self.editable = tuple(at for at in run.editable if at not in overwritten)
        """Which of the inputs and outputs, counted together, the caller may edit before eager's backward pass."""
        self._takes_all = run.positions == tuple(range(len(tensors)))
        self._is_trivial = run.epilogue.is_trivial

        # Native code may hold what was also passed this time, and need not be the next.
        self._pinned = [(at, weakref.ref(tensors[at]), keys.describe(tensors[at])) for at in run.unexplained]
        self.looks_at_tensors = bool(self._pinned or self._written or run.value_guards)
        """Whether `sizes` depends on more than shapes and strides, and `admits` can be false."""
        self.starts_gradients = bool(run.switched_on or run.enables_grad)
        self.is_direct = self._takes_all and self._is_trivial and not (self.looks_at_tensors or self.starts_gradients)
        """Whether the call's tensors are the trace's inputs, and its result the first output."""
        self.verdicts: dict[tuple[keys.Layouts, tuple[int, ...]], bool] = {}
        """By the layouts and the integers of a call that fails a guard, whether the trace serves it all the same."""

    def remember(self, call: Invocation, arguments: keys.ArgumentKey, tensors: Sequence[Tensor]) -> None:
        """Note the numbers that a call passes, so that a saved module can serve them too."""
        numbers = (*map(float.hex, arguments.floats), *self.integers(tensors))
        if numbers not in self.example_calls and len(self.example_calls) < REMEMBERED_NUMBERS:
            example = ExampleCall.of(call.forward, call.module, call.args, call.kwargs, tensors, self.run.given)
            self.example_calls[numbers] = example

    def integers(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """The values of the integers among the arguments that symbols stand for."""
        return tuple([len(tensors[at]) for at in self.run.integers])

    def sizes(self, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """The values of the trace's symbols, or None if the trace is not known to serve this call."""
        if self.looks_at_tensors and not self.admits(tensors):
            return None
        values = self.run.read_sizes(tensors, True)
        if values is None and self.verdicts and self.verdicts.get(self._case(tensors)):
            return self.run.read_sizes(tensors, False)
        return values

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._takes_all:
            return list(tensors)
        return [tensors[position] for position in self.run.positions]

    def finish(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        values: tuple[int, ...],
        module: Any = None,
        objects: Sequence[Any] = (),
    ) -> Any:
        """Write to the mutated inputs, and return what `forward` would. Call it outside the autograd function."""
        if self._is_trivial:
            return outputs[0]
        symbols = dict(zip(self.trace.symbols, values, strict=True))
        return self.run.epilogue.run(tensors, outputs, lambda: symbols, module, objects)

    def covers(self, call: Invocation, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """Like `sizes`, for a call that fails a guard: trace it as it is, and see whether that comes to the same."""
        values = self.run.read_sizes(tensors, False)
        if values is None or not self.admits(tensors):
            return None
        verdict = self.verdicts.get(self._case(tensors))
        if verdict is None:
            try:
                fixed = run_fake(call, Generality())
                verdict = self.agrees_with(fixed, call, tensors)
            except (Failure, Refusal):
                # Tracing this call for a build of its own will say what is wrong with it.
                return None
        return values if verdict else None

    def agrees_with(self, fixed: FakeRun, call: Invocation, tensors: Sequence[Tensor]) -> bool:
        """Whether this is `fixed`, a trace of that call, and guards all that it reads. The answer is remembered."""
        verdict = self.cache.guards.cover(fixed.cache.guards) and agree(
            self.run, tensors, fixed, tensors_of(fixed, call)
        )
        recent = list(self.verdicts.items())[1 - REMEMBERED_SIZES :]
        self.verdicts = dict([*recent, (self._case(tensors), verdict)])
        return verdict

    def writes_to_shared_memory(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an input that is mutated overlaps another, whose reads the trace would get wrong."""
        return writes_overlap([tensors[at] for at in self._written], [tensors[at] for at in self._only_read])

    def _layouts(self, tensors: Sequence[Tensor]) -> keys.Layouts:
        return tuple([(tensor.shape, tensor.stride()) for tensor in tensors[self.run.given]])

    def _case(self, tensors: Sequence[Tensor]) -> tuple[keys.Layouts, tuple[int, ...]]:
        return self._layouts(tensors), self.integers(tensors)

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        if not all(tensors[at] is it() and keys.describe(tensors[at]) == was for at, it, was in self._pinned):
            return False
        return not (self._written and self.writes_to_shared_memory(tensors)) and not self.failed_branch(tensors)

    def failed_branch(self, tensors: Sequence[Tensor]) -> ValueGuard | None:
        """The first branch on a tensor's value that goes another way in this call, if its sizes fit."""
        if not self.run.value_guards or (values := self.run.read_sizes(tensors, False)) is None:
            return None
        symbols = dict(zip(self.run.hints, values, strict=True))
        return next((guard for guard in self.run.value_guards if not guard.holds(tensors, symbols)), None)


def tensors_of(run: FakeRun, call: Invocation) -> list[Tensor]:
    """The tensors of the call that has just been traced."""
    arguments = keys.ArgumentKey(call.args, call.kwargs)
    if (tensors := run.cache.check(call.module, arguments)) is None:
        changes = summary(run.cache.guards.differences(call.module, arguments))
        raise Refusal(f"what it reads changes while it is traced ({changes})", "Pass such values as tensors.")
    return tensors


def _identities(run: FakeRun, tensors: Sequence[Tensor]) -> list[Hashable]:
    """For each position, what is equal where two traces of one call mean the same tensor."""
    return [
        contents_of(tensor) if position in run.constants else keys.Identity(tensor)
        for position, tensor in enumerate(tensors)
    ]


def _with_numbers(trace: Trace, positions: Sequence[int], tensors: Sequence[Tensor]) -> Trace:
    """The trace with this call's values in place of its run-time floats."""
    inputs = zip(trace.inputs, positions, strict=True)
    numbers = {value: tensors[position].item() for value, position in inputs if value.is_number}
    return dataclasses.replace(trace, calls=tuple(with_numbers(c, numbers) for c in trace.calls)) if numbers else trace


def agree(general: FakeRun, tensors: Sequence[Tensor], fixed: FakeRun, its_tensors: Sequence[Tensor]) -> bool:
    """Whether a trace that may have symbols and run-time floats computes, for this call, what one without does."""
    if (values := general.read_sizes(tensors, False)) is None:
        return False
    assignment = dict(zip(general.hints, values, strict=True))

    @functools.cache
    def evaluate(size: sizes.Size) -> int:
        value = sizes.substitute(size, assignment)
        # A negative index counts from the end, which code built for a positive one does not do.
        if not isinstance(value, int) or (value < 0) != (sizes.substitute(size, general.hints) < 0):
            raise ArithmeticError
        return value

    rewriter = Rewriter(evaluate, {})
    try:
        trace, epilogue = rewriter.trace(general.trace, ()), general.epilogue.rewritten(rewriter)
        rewriter.argument(tuple(guard.condition for guard in general.value_guards))
    except ArithmeticError:
        return False
    expressions = Expressions()
    meanings = []
    sides = (general, _with_numbers(trace, general.positions, tensors), epilogue, tensors)
    for run, its_trace, its_epilogue, found in (sides, (fixed, fixed.trace, fixed.epilogue, its_tensors)):
        held = _identities(run, found)
        inputs = [held[position] for position in run.positions]
        started = [held[position] for position in run.switched_on]
        branches = []
        for guard in run.value_guards:
            condition = _with_numbers(rewriter.argument(guard.condition), guard.positions, found)
            operands = [held[position] for position in guard.positions]
            branches.append((expressions.outputs(condition, operands, []), guard.outcome))
        meanings.append((expressions.meaning(its_trace, inputs, its_epilogue, held), started, branches))
    return meanings[0] == meanings[1]
