"""Rolls up the loops that Python has unrolled into a trace. That comes before ONNX and DaCe, whose cost is per node."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from sdfg_opt.ir.operations import postorder
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing import cleanup
from sdfg_opt.tracing.loops import periods, picks
from sdfg_opt.tracing.loops.bodies import Rolled
from sdfg_opt.tracing.loops.matching import Computed, Iterations, MismatchError, Pattern
from sdfg_opt.tracing.loops.program import FEWEST_STEPS, Program
from sdfg_opt.tracing.loops.writing import Table
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder
from sdfg_opt.tracing.traversal import values_in

FEWEST_LARGE_STEPS = 32
_LARGE_TENSOR, _LARGE_PRODUCT = 1 << 18, 1 << 24
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


@dataclasses.dataclass(frozen=True)
class Context:
    """What rolling needs to know of the trace in progress."""

    builder: TraceBuilder
    constants: Mapping[str, Hashable]
    """For each constant input, its contents."""
    table: Table
    simplify: Callable[[Size], Size]
    """Applies what is known of the symbols by now."""
    example: Callable[[Size], int]


class _Roller:
    def __init__(self, program: Program, context: Context) -> None:
        self.program, self.context = program, context
        self.loops: list[Rolled] = []
        self.replaced: set[int] = set()
        self.reasons: dict[str, tuple[str, list[Call]]] = {}
        """By the line of a loop that has stayed, the reason and some of its calls."""

    def _is_large(self, pattern: Pattern) -> bool:
        """Whether a step fills the processor by itself."""

        def elements(value: Value) -> int:
            return math.prod(map(self.context.example, value.type.shape))

        for call in (pattern.iterations.rows[pattern.row][at] for at in pattern.roles):
            largest, operands = max(map(elements, values_in(call.results)), default=0), list(values_in(call.arguments))
            depth = self.context.example(operands[-1].type.shape[-2]) if call.target.split(".")[1] in _PRODUCTS else 0
            if largest >= _LARGE_TENSOR or largest * depth >= _LARGE_PRODUCT or "attention" in call.target:
                return True
        return False

    def _keep(self, loop: Rolled) -> None:
        program, place = self.program, self.program.order[id(loop.replaced[0])]
        self.loops.append(loop)
        self.replaced.update(map(id, loop.replaced))
        program.picks.update(loop.steps)
        for call in loop.calls:
            program.order[id(call)] = place
            program.producers.update((value.name, call) for value in values_in(call.results))

    def _roll(self, iterations: Iterations, start: int, stop: int) -> None:
        """Roll the iterations around the middle of a range, and then try those on either side."""
        if stop - start < FEWEST_STEPS:
            return
        first = last = middle = (start + stop) // 2
        try:
            pattern = Pattern(iterations, middle)
            first, last, reason = pattern.extent(start, stop)
            if last - first < FEWEST_STEPS:
                raise MismatchError(reason)
            if last - first < FEWEST_LARGE_STEPS and self._is_large(pattern):
                raise MismatchError(
                    f"its steps are large, and fewer than {FEWEST_LARGE_STEPS}, so they run faster unrolled"
                )
            try:
                self._keep(Rolled(pattern, first, last, self.context.table))
            except MismatchError:
                self._keep(Rolled(pattern, first := first + 1, last, self.context.table))
        except MismatchError as mismatch:
            calls = iterations.rows[middle]
            if str(mismatch):
                self.reasons.setdefault(calls[0].location, (str(mismatch), list(calls)))
        self._roll(iterations, start, min(first, middle))
        self._roll(iterations, max(last, middle), stop)

    def _aligned(self, calls: Sequence[Call], period: int) -> Iterations:
        """Of the two ways to cut off a partial iteration, the one with fewer states."""

        def states(iterations: Iterations) -> float:
            try:
                roles = Pattern(iterations, len(iterations.rows) // 2).roles.values()
            except MismatchError:
                return math.inf
            return len({role for each in roles for role in each if isinstance(role, Computed) and role.lag})

        ways = [
            Iterations(self.program, calls[skipped:], period) for skipped in dict.fromkeys((0, len(calls) % period))
        ]
        return min(ways, key=states) if len(ways) > 1 else ways[0]

    def roll_all(self, calls: Sequence[Call]) -> None:
        is_free = np.array([id(call) not in self.replaced for call in calls], bool)
        for run in periods.runs_in(calls):
            for start, stop in list(periods.stretches(is_free[run.start : run.stop])):
                if stop - start >= FEWEST_STEPS * run.period:
                    known, span = len(self.loops), slice(run.start + start, run.start + stop)
                    iterations = self._aligned(calls[span], run.period)
                    self._roll(iterations, 0, len(iterations.rows))
                    for rows in (loop.rows for loop in self.loops[known:]):
                        offset = span.start + (iterations.rows[0][0] is not calls[span.start]) * (
                            (stop - start) % run.period
                        )
                        is_free[offset + rows.start * run.period : offset + rows.stop * run.period] = False

    def calls(self) -> list[Call]:
        """All calls with the loops in their places, in an order in which they can run."""
        program, steps = self.program, {name: pick for loop in self.loops for name, pick in loop.steps.items()}
        starts, found = {id(loop.replaced[0]): loop.calls for loop in self.loops}, list[Call]()
        for call in program.calls:
            if id(call) in self.replaced:
                found += starts.get(id(call), ())
            else:
                found += picks.gathering_stacks(call, steps, program.resolve, program.builder, program.vertices)
        producers = {value.name: at for at, call in enumerate(found) for value in values_in(call.results)}

        def sources(at: int) -> list[int]:
            return [producers[value.name] for value in values_in(found[at].arguments) if value.name in producers]

        return [found[at] for at in postorder(range(len(found)), sources)]


def _without_unused_stops(calls: Sequence[Call], outputs: Sequence[Value]) -> list[Call]:
    """Autograd makes one for each tensor that it saves."""
    used, kept = {value.name for value in outputs}, []
    for call in reversed(calls):
        if call.target != STOP_GRADIENT or any(value.name in used for value in values_in(call.results)):
            used.update(value.name for value in values_in(call.arguments))
            kept.append(call)
    return kept[::-1]


@dataclasses.dataclass(frozen=True)
class Outcome:
    calls: Sequence[Call]
    """With a `scan` for each loop."""
    rolled: tuple[int, ...] = ()
    unrolled: tuple[tuple[str, str], ...] = ()
    """Both as in `Trace`."""


def roll(calls: Sequence[Call], outputs: Sequence[Value], context: Context) -> Outcome:
    if max(collections.Counter((call.target, call.location) for call in calls).values(), default=0) < FEWEST_STEPS:
        return Outcome(calls)
    joined = cleanup.join_dropouts(_without_unused_stops(calls, outputs), outputs)
    gathered = picks.with_writes_gathered(joined, context.builder, FEWEST_STEPS)
    roller = _Roller(Program(gathered, outputs, context.builder, context.constants, context.simplify), context)
    tried: tuple[int, int] | None = None
    # A loop may read the results of one that is found after it, so a success is worth another search.
    for is_strict in (True, False):
        steps = roller.program.steps(is_strict)
        if tried != (tried := (len(steps), len(roller.loops))):
            roller.roll_all(steps)
    reasons = {line: why for line, (why, some) in roller.reasons.items() if roller.replaced.isdisjoint(map(id, some))}
    found = calls if gathered is joined else gathered
    if roller.loops:
        found = picks.with_few_selected(cleanup.live_calls(roller.calls(), outputs), outputs, FEWEST_STEPS)
    return Outcome(found, tuple(len(loop.rows) for loop in roller.loops), tuple(reasons.items()))
