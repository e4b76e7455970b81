"""Makes a symbol of the length of a Python loop, which tracing can only fix.

Traces at three lengths are compared, and each number that grows in proportion becomes an expression. That is a guess,
so the result serves a length only once a trace at that length has been found to agree.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
from torch import Tensor

from sdfg_opt.guards import size_guards
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.tracing.epilogue import Hole
from sdfg_opt.tracing.fake_run import FakeRun, Symbolic
from sdfg_opt.tracing.loops.program import FEWEST_STEPS
from sdfg_opt.tracing.loops.rolling import FEWEST_LARGE_STEPS
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import SCAN, Trace

_SPACING, _MOST_PEELED = 8, 4
_LENGTH = "length"


def candidates(trace: Trace, tensors: Sequence[Tensor], allowed: Symbolic) -> Iterator[tuple[int, Symbolic]]:
    """Guesses at a loop's length, and at the dimensions of the arguments that give it."""
    extents = {tensors[at].shape[axis] for at, axes in allowed.items() for axis in axes}
    near = (n for n in sorted(extents, reverse=True) if any(abs(n - steps) <= _MOST_PEELED for steps in trace.rolled))
    tried: list[Symbolic] = []
    for length in near:
        equal = {at: [axis for axis in axes if tensors[at].shape[axis] == length] for at, axes in allowed.items()}
        kinds = (TensorType("float32", tuple(tensors[at].shape), tensors[at].stride()) for at in equal if equal[at])
        for part in (slice(1), slice(-1, None), slice(None)) if all(k.lies_as(dense_like(k)) for k in kinds) else ():
            if (choice := {at: tuple(axes[part]) for at, axes in equal.items() if axes}) not in tried:
                tried.append(choice)
                yield length, choice


def trial_lengths(length: int) -> range:
    """Short ones, which are quick to trace, and on the same side of every threshold."""
    first = min(length, FEWEST_LARGE_STEPS + _SPACING + length % _SPACING)
    return range(first, first + 3 * _SPACING, _SPACING)


def _merged(items: Sequence[Any], grow: Callable[[Sequence[Any]], Any]) -> Any:
    """What all items are, with `grow` in the place of the numbers that differ."""
    first = items[0]
    if all(type(item) is int or isinstance(item, sympy.Expr) for item in items):
        return first if len(set(items)) == 1 else grow(items)
    if any(type(item) is not type(first) for item in items):
        raise Refusal("its code goes another way at other lengths")
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = (field.name for field in dataclasses.fields(first) if field.compare)
        return dataclasses.replace(first, **{n: _merged([getattr(item, n) for item in items], grow) for n in names})
    if isinstance(first, dict) and all(item.keys() == first.keys() for item in items):
        return {name: _merged([item[name] for item in items], grow) for name in first}
    if isinstance(first, tuple | list) and all(len(item) == len(first) for item in items):
        return type(first)(_merged(parts, grow) for parts in zip(*items, strict=True))
    if any(repr(item) != repr(first) for item in items):
        raise Refusal("its code goes another way at other lengths")
    return first


def generalized(runs: Sequence[FakeRun], length: int, axes: Symbolic) -> FakeRun:
    """One run for all lengths, from those at the `trial_lengths` along these dimensions of the arguments."""
    run, start = runs[0], trial_lengths(length)[0]
    symbol = sizes.symbol(f"s{len(run.hints)}")

    def line(values: Sequence[Any]) -> tuple[Any, Any]:
        """The slope, and the value at a length of zero."""
        slope = sizes.normal(sympy.sympify(values[1] - values[0]) / _SPACING)
        if sizes.normal(values[2] - values[1]) != sizes.normal(slope * _SPACING) or not sympy.sympify(slope).is_integer:
            raise Refusal("a size does not grow in proportion to the length")
        return slope, sizes.normal(values[0] - slope * start)

    def as_size(values: Sequence[Any]) -> Any:
        slope, base = line(values)
        return sizes.normal(slope * symbol + base)

    def as_guard(values: Sequence[Any]) -> Any:
        slope, base = line(values)
        return ["add", ["mul", slope, _LENGTH], base]

    trace = _merged([each.trace for each in runs], as_size)
    if not any(call.target == SCAN and symbol in sizes.symbols_in(call.arguments["steps"]) for call in trace.calls):
        raise Refusal("no loop has that length")
    holes: list[list[Hole]] = [[] for _ in runs]
    for each, found in zip(runs, holes, strict=True):
        each.epilogue.filled(found.append)
    merged = iter(_merged(holes, as_size))
    tensors = _merged([each.epilogue.tensors for each in runs], as_size)
    epilogue = dataclasses.replace(run.epilogue, tensors=tensors, template=run.epilogue.filled(lambda _: next(merged)))

    at, (axis, *_) = next(iter(axes.items()))
    *conditions, (_, symbols) = _merged([list(each.read_sizes.body) for each in runs], as_guard)
    body = [
        ["let", _LENGTH, size_guards.parse(f"shape{run.given.start + at}[{axis}]")],
        ["reject", size_guards.parse(f"{_LENGTH} < {FEWEST_STEPS} or guarded and {_LENGTH} != {length}")],
        *conditions,
        ["give", [*symbols, _LENGTH]],
    ]
    return dataclasses.replace(
        run,
        trace=dataclasses.replace(trace, symbols=(*trace.symbols, symbol.name)),
        epilogue=epilogue,
        hints={**run.hints, symbol: length},
        read_sizes=dataclasses.replace(run.read_sizes, body=body),
    )
