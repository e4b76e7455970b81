"""A trace, with what it takes to use it in place of a call."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.guards import keys
from sdfg_opt.guards.example_call import ExampleCall
from sdfg_opt.guards.overlap import writes_overlap
from sdfg_opt.ir import sizes
from sdfg_opt.tracing.equivalence import Expressions
from sdfg_opt.tracing.fake_run import FakeRun, Invocation, run_fake
from sdfg_opt.tracing.traversal import Rewriter

REMEMBERED_SIZES = 1024


class GuardedTrace:
    """All methods take the `tensors` that `observe` returned, for a call with the key of the recorded one."""

    def __init__(self, run: FakeRun, call: Invocation) -> None:
        found, self._owned = keys.guard_key(call.module, call.args, call.kwargs)
        self.run = run
        self._count = len(found.tensors)
        self.trace = run.trace
        self.example_call = ExampleCall.of(call.forward, call.module, call.args, call.kwargs)
        self.examples: dict[str, int] = dict(
            zip(self.trace.symbols, run.read_sizes(found.tensors, False) or (), strict=False)
        )
        self._written = [write.input for write in run.epilogue.writes]
        self._only_read = [position for position in run.positions if position not in self._written]
        inputs = zip(self.trace.inputs, run.positions, strict=True)
        self.mutated = frozenset(value.name for value, position in inputs if position in self._written)
        """The inputs that `finish` overwrites."""
        overwritten = {at for at, position in enumerate(run.positions) if position in self._written}
        self.editable = tuple(at for at in run.editable if at not in overwritten)
        """Which of the inputs and outputs, counted together, the caller may edit before eager's backward pass."""
        self._takes_all = run.positions == tuple(range(self._count))
        self._is_trivial = run.epilogue.is_trivial

        # A closure may hold what was also passed this time, and need not be the next.
        self._pinned = [(at, weakref.ref(found.tensors[at])) for at in run.met_directly if at < self._count]
        live = [run.extras[at - self._count] for at in run.met_directly if at >= self._count]
        self._live = [(tensor, keys.describe(tensor)) for tensor in live]
        self.looks_at_tensors = bool(self._pinned or self._live or self._written)
        """Whether `sizes` depends on more than shapes and strides, and `admits` can be false."""
        self.is_direct = self._takes_all and self._is_trivial and not self.looks_at_tensors
        """Whether the call's tensors are the trace's inputs, and its result the first output."""
        self.verdicts: dict[Hashable, bool] = {}

    def sizes(self, tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
        """The values of the trace's symbols, or None if the trace is not known to serve this call."""
        if self.looks_at_tensors and not self.admits(tensors):
            return None
        values = self.run.read_sizes(tensors, True)
        if values is None and self.verdicts and self.verdicts.get(self._layouts(tensors)):
            return self.run.read_sizes(tensors, False)
        return values

    def inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._takes_all:
            return list(tensors)
        held = self._held(tensors)
        return [held[position] for position in self.run.positions]

    def finish(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor], values: tuple[int, ...]) -> Any:
        """Write to the mutated inputs, and return what `forward` would. Call it outside the autograd function."""
        if self._is_trivial:
            return outputs[0]
        symbols = dict(zip(self.trace.symbols, values, strict=True))
        return self.run.epilogue.run(self._held(tensors), outputs, lambda: symbols)

    def covers(
        self, forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int, ...] | None:
        """Like `sizes`, for a call that fails a guard: trace it as it is, and see whether that comes to the same."""
        tensors = keys.guard_key(module, args, kwargs)[0].tensors
        values = self.run.read_sizes(tensors, False)
        if values is None or not self.admits(tensors):
            return None
        layouts = self._layouts(tensors)
        verdict = self.verdicts.get(layouts)
        if verdict is None:
            try:
                fixed = run_fake(Invocation(forward, module, args, kwargs))
            except Exception:
                # Recording this call will say what is wrong with it.
                return None
            verdict = self.agrees_with(fixed, tensors)
        return values if verdict else None

    def agrees_with(self, fixed: FakeRun, tensors: Sequence[Tensor]) -> bool:
        """Whether this is `fixed` at the sizes of `tensors`. The answer is remembered."""
        values = self.run.read_sizes(tensors, False)
        verdict = values is not None and _agree(self.run, values, fixed, self._count)
        recent = list(self.verdicts.items())[1 - REMEMBERED_SIZES :]
        self.verdicts = dict([*recent, (self._layouts(tensors), verdict)])
        return verdict

    def writes_to_shared_memory(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an input that is mutated overlaps another, whose reads the trace would get wrong."""
        held = self._held(tensors)
        return writes_overlap([held[at] for at in self._written], [held[at] for at in self._only_read])

    def _held(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [*tensors, *self.run.extras] if self.run.extras else tensors

    def _layouts(self, tensors: Sequence[Tensor]) -> Hashable:
        return tuple([(tensor.shape, tensor.stride()) for tensor in tensors[self._owned :]])

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        return (
            all(tensors[position] is pinned() for position, pinned in self._pinned)
            and all(keys.describe(tensor) == description for tensor, description in self._live)
            and not (self._written and self.writes_to_shared_memory(tensors))
        )


def _identities(run: FakeRun, count: int) -> list[Hashable]:
    """For each position, what is equal where two captures of one call mean the same tensor."""
    identities: list[Hashable] = [("given", position) for position in range(count)]
    for position, tensor in enumerate(run.extras, count):
        if position in run.constants:
            contents = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            identities.append((tensor.dtype, tensor.shape, contents))
        else:
            identities.append(keys.Identity(tensor))
    return identities


def _agree(general: FakeRun, values: tuple[int, ...], fixed: FakeRun, count: int) -> bool:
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
    except ArithmeticError:
        return False
    expressions = Expressions()
    meanings = []
    for run, its_trace, its_epilogue in ((general, trace, epilogue), (fixed, fixed.trace, fixed.epilogue)):
        held = _identities(run, count)
        inputs = [held[position] for position in run.positions]
        meanings.append(expressions.meaning(its_trace, inputs, its_epilogue, held))
    return meanings[0] == meanings[1]
