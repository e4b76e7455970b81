"""A trace as the search for loops sees it."""

import collections
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy

from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing import cleanup
from sdfg_opt.tracing.loops.picks import ALIAS, Pick, picks_of
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Trace, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder
from sdfg_opt.tracing.traversal import values_in

FEWEST_STEPS = 8
"""A shorter loop is as fast unrolled, where its steps fuse with each other."""


def leaves_of(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from leaves_of(item)
    else:
        yield argument


def with_leaves(argument: Any, leaves: Iterator[Any]) -> Any:
    """The inverse of `leaves_of`."""
    if isinstance(argument, dict):
        return {name: with_leaves(item, leaves) for name, item in argument.items()}
    return tuple(with_leaves(item, leaves) for item in argument) if isinstance(argument, tuple) else next(leaves)


class Program:
    """Dead calls are still there, so that a last iteration looks like the others."""

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: Sequence[Value],
        builder: TraceBuilder,
        constants: Mapping[str, Hashable],
        simplify: Callable[[Size], Size],
    ) -> None:
        """`constants` gives what is equal for inputs with equal contents."""
        self.calls, self.builder, self._simplify = calls, builder, simplify
        self.vertices = {value.name for value in builder.vertices}
        self.live = set(map(id, cleanup.live_calls(calls, outputs)))
        self.producers = {value.name: call for call in calls for value in values_in(call.results)}
        self.order = {id(call): at for at, call in enumerate(calls)}
        self.picks: dict[str, Pick] = {}
        self._behind: dict[str, tuple[Value, bool]] = {}
        self._numbers: dict[str, Hashable] = dict(constants)
        self._counts: collections.Counter[Hashable] = collections.Counter(constants.values())
        self._firsts: dict[Hashable, Value] = {}
        for call in calls:
            self._note(call)
        self.readers: dict[str, list[int]] = collections.defaultdict(list)
        """The identities of the live calls that read a value, through any aliases. An output has the reader 0."""
        for call in (call for call in calls if id(call) in self.live and not self._is_transparent(call)):
            for value in values_in(call.arguments):
                self.readers[self.resolve(value)[0].name].append(id(call))
        for value in outputs:
            self.readers[self.resolve(value)[0].name].append(0)

    def _is_transparent(self, call: Call) -> bool:
        return bool(call.results) and call.results[0] is not None and call.results[0].name in self._behind

    def resolve(self, value: Value) -> tuple[Value, bool]:
        """The value behind aliases, and whether the gradient stops on the way there."""
        return self._behind.get(value.name, (value, False))

    def number(self, value: Value) -> Hashable:
        """What is equal for values that are computed in the same way."""
        return self._numbers.get(value.name, value.name)

    def frozen(self, leaf: Any) -> Hashable:
        """What is equal for equal arguments other than values."""
        if isinstance(leaf, sympy.Expr):
            leaf = self._simplify(leaf)
        return repr(leaf) if isinstance(leaf, float | Trace) else (type(leaf).__name__, leaf)

    def kind(self, value: Value) -> Hashable:
        shape = tuple(extent if isinstance(extent, int) else self._simplify(extent) for extent in value.type.shape)
        return value.type.dtype, shape, value.is_number

    def _same_as(self, call: Call, result: Value) -> Value | None:
        """The operand that a result is, but for its strides and perhaps its gradient."""
        source: Any = call.arguments.get("self")
        if call.target == "aten.copy.default":
            # Where its destination is a part of a tensor, the write into that passes the zeros on.
            is_plain = not self.builder.carries_gradient(source) or self.resolve(source)[0].name in self.picks
            source = call.arguments["src"] if is_plain else None
        elif call.target not in (ALIAS, STOP_GRADIENT, "aten.slice.Tensor"):
            return None
        is_same = source and self.kind(source) == self.kind(result) and result.name not in self.vertices
        return source if is_same else None

    def _note(self, call: Call) -> None:
        result = next(values_in(call.results), None)
        if result and (source := self._same_as(call, result)):
            value, stopped = self.resolve(source)
            stopped |= call.target == STOP_GRADIENT
            self._behind[result.name] = value, stopped
            self._numbers[result.name] = (self.number(value), "stopped") if stopped else self.number(value)
            return
        self.picks.update((part.name, pick) for part, pick in picks_of(call))
        if not call.random and not any(value.name in self.vertices for value in values_in(call.results)):
            leaves = (self.number(x) if isinstance(x, Value) else self.frozen(x) for x in leaves_of(call.arguments))
            lengths = tuple(len(each) for each in call.arguments.values() if isinstance(each, tuple))
            key = (call.target, *leaves, lengths, tuple(map(self.kind, values_in(call.results[:1]))))
            for at, value in enumerate(values_in(call.results)):
                self._numbers[value.name] = first = self._firsts.setdefault((key, at), value).name
                self._counts[first] += 1

    def steps(self, is_strict: bool) -> list[Call]:
        """The calls that may belong to a loop's body.

        That leaves out aliases, what is computed in the same way many times, and the many picks from one tensor. If it
        `is_strict`, many is also more often than the line that makes the operand runs.
        """
        lines = collections.Counter((call.target, call.location) for call in self.calls)
        picked = collections.Counter((self.number(pick.base), pick.dim) for pick in self.picks.values())
        frequency: dict[str, int] = {}
        found = []
        for call in self.calls:
            above = max((frequency.get(value.name, 0) for value in values_in(call.arguments)), default=0)
            results = list(values_in(call.results))
            pick = self.picks.get(results[0].name) if results else None
            repeats = self._counts[self.number(results[0])] if results else 0
            many = max(FEWEST_STEPS - 1, above * is_strict)
            if self._is_transparent(call) or repeats > many:
                own = above
            elif pick is None or (own := picked[self.number(pick.base), pick.dim]) <= many:
                own = lines[call.target, call.location]
                found.append(call)
            frequency.update((value.name, own) for value in results)
        return found
