"""Writes the `scan` that takes the place of some iterations."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import dense_like, postorder
from sdfg_opt.ir.recurrences import stack_of
from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.loops.matching import Column, Computed, Counter, Element, MismatchError, Pattern, Role
from sdfg_opt.tracing.loops.picks import Pick
from sdfg_opt.tracing.loops.program import with_leaves
from sdfg_opt.tracing.loops.writing import Table, Writer
from sdfg_opt.tracing.trace import SCAN, STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.traversal import values_in


class Rolled:
    """The iterations from `first` to before `stop`, as one loop.

    Each of their values that others read keeps its name, as a final state or as a step of a stacked result.
    """

    def __init__(self, pattern: Pattern, first: int, stop: int, table: Table) -> None:
        self.pattern, self.program, self.iterations = pattern, pattern.program, pattern.iterations
        self.rows, self.table = range(first, stop), table
        self.replaced = [self.iterations.rows[row][at] for row in self.rows for at in pattern.roles]
        self.outside, self.body = (Writer(self.program.builder, self.replaced[0]) for _ in range(2))
        steps = [role.step for roles in pattern.roles.values() for role in roles if isinstance(role, Element)]
        self.reverse = bool(steps) and steps[0] < 0
        self.states: dict[Hashable, tuple[Value, Value, Value]] = {}
        """Each with its initial, current and next value."""
        self.sequences: dict[Hashable, tuple[Value, Value]] = {}
        self.captured: dict[Hashable, tuple[Value, Value]] = {}
        """Both with the value outside the body, and the one in it."""
        self.steps: dict[str, Pick] = {}
        """The values that have become a step of a stacked result."""
        self._stopped: dict[Value, Value] = {}
        for at in pattern.roles:
            self._add(at)
        self._check_order()
        self._finish()

    def _like(self, value: Value) -> Value:
        builder = self.program.builder
        new = builder.new_value(
            value.type if value.is_number else dense_like(value.type), builder.carries_gradient(value)
        )
        return dataclasses.replace(new, is_number=value.is_number)

    def _state(self, column: Column, initials: tuple[Value, ...]) -> Value:
        """The value of a column as many steps ago as there are `initials`, which the first steps get instead."""
        own = self.iterations.value_at(self.pattern.row, column)
        if not initials:
            return own
        key = (column, tuple(map(self.program.number, initials)))
        if key not in self.states:
            self.states[key] = (initials[0], self._like(own), self._state(column, initials[1:]))
        return self.states[key][1]

    def _sequence(self, role: Element, like: Value) -> Value:
        pick, count = role.pick, len(self.rows)
        start = pick.start + role.step * (self.rows[-self.reverse] - self.pattern.row)
        step = -role.step if self.reverse else role.step
        key = (self.program.number(pick.base), pick.dim, start, step, pick.width)
        if key not in self.sequences:
            if pick.width is None:
                whole = self.outside.move(self.outside.narrow(pick.base, pick.dim, start, count, step), pick.dim, 0)
            else:
                whole = self.outside.windows(pick.base, pick.dim, start, count, step, pick.width)
            self.sequences[key] = whole, self._like(like)
        return self.sequences[key][1]

    def _counter(self, numbers: list[Any]) -> Any:
        key = tuple(map(repr, numbers))
        if len(set(key)) == 1:
            return numbers[0]
        if key not in self.sequences:
            whole = self.outside.numbers(numbers[::-1] if self.reverse else numbers, self.table)
            element = self.program.builder.new_value(TensorType(whole.type.dtype, (), ()), False)
            self.sequences[key] = whole, dataclasses.replace(element, is_number=True)
        return self.sequences[key][1]

    def _operand(self, leaves: list[Any], model: Any, role: Role) -> Any:
        """What the body takes for an argument that has these `leaves` in its iterations."""
        if not isinstance(model, Value):
            return self._counter(leaves) if isinstance(role, Counter) else model
        value, stopped = self.program.resolve(model)
        if isinstance(role, Computed):
            starts = (self.program.resolve(leaf) for leaf in leaves[: role.lag])
            initials = (
                leaf if cut and not stopped else start for leaf, (start, cut) in zip(leaves, starts, strict=False)
            )
            own = self._state(role.column, tuple(initials))
        elif isinstance(role, Element):
            own = self._sequence(role, value)
        else:
            outer = self.program.resolve(leaves[0])[0]
            own = self.captured.setdefault(self.program.number(value), (outer, self._like(outer)))[1]
        if stopped and own not in self._stopped:
            self._stopped[own] = self.body.builder.new_value(own.type, False)
            self.body.define(STOP_GRADIENT, {"self": own}, self._stopped[own])
        return self._stopped[own] if stopped else own

    def _add(self, at: int) -> None:
        call = self.iterations.rows[self.pattern.row][at]
        columns = zip(*(self.pattern.operands(at, row) for row in self.rows), strict=True)
        leaves = [self._operand([leaf for leaf, _, _ in each], *each[0][1:]) for each in columns]
        self.body.calls.append(dataclasses.replace(call, arguments=with_leaves(call.arguments, iter(leaves))))

    def _check_order(self) -> None:
        """Refuse a loop that would need one of its own values before it starts."""
        program, inside = self.program, set(map(id, self.replaced))
        start = program.order[id(self.replaced[0])]

        def sources(values: Any) -> list[str]:
            calls = ((value.name, program.producers.get(value.name)) for value in values_in(values))
            return [name for name, call in calls if call and program.order[id(call)] >= start]

        given = [parts[0] for group in (self.states, self.captured) for parts in group.values()]
        roots = sources((*given, *(call.arguments for call in self.outside.calls)))
        needed = postorder(roots, lambda name: sources(program.producers[name].arguments))
        if any(id(program.producers[name]) in inside for name in needed):
            raise MismatchError("later steps read a value of its first")

    def _finish(self) -> None:
        program, builder, inside = self.program, self.program.builder, set(map(id, self.replaced))
        finals = {following.name: self._like(following) for _, _, following in self.states.values()}
        stacks: dict[Value, Value] = {}
        unbinding = Writer(builder, self.replaced[0])
        for column in (
            (at, n)
            for at in self.pattern.roles
            for n, result in enumerate(self.iterations.rows[self.pattern.row][at].results)
            if result
        ):
            own, values = (
                self.iterations.value_at(self.pattern.row, column),
                [self.iterations.value_at(row, column) for row in self.rows],
            )
            used: list[Value | None] = [v if set(program.readers.get(v.name, ())) - inside else None for v in values]
            if own.name in finals and used[-1]:
                finals[own.name], used[-1] = values[-1], None
            if any(used):
                stacks[own] = builder.new_value(
                    stack_of(own.type, len(values)), any(map(builder.carries_gradient, values))
                )
                order = -1 if self.reverse else 1
                unbinding.define("aten.unbind.int", {"self": stacks[own], "dim": 0}, *used[::order])
                self.steps.update(
                    (value.name, Pick(stacks[own], 0, at, None)) for at, value in enumerate(values[::order])
                )
        groups = (self.states, self.sequences, self.captured)
        inputs = [parts[1] for group in groups for parts in group.values()]
        following = [parts[2] for parts in self.states.values()]
        carriers = (value.name for value in inputs if builder.carries_gradient(value))
        body = subtraces.closed(self.body.calls, inputs, [*following, *stacks], carriers)
        initial, sequences, captured = (tuple(parts[0] for parts in group.values()) for group in groups)
        arguments = {"initial": initial, "sequences": sequences, "captured": captured, "body": body}
        ends = [finals.pop(value.name, self._like(value)) for value in following]
        random = any(call.random for call in body.calls)
        self.outside.define(
            SCAN, arguments | {"steps": len(self.rows), "reverse": self.reverse}, *ends, *stacks.values(), random=random
        )
        self.calls: list[Call] = [*self.outside.calls, *unbinding.calls]
