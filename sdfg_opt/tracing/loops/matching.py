"""Proves that iterations are equal up to their states, their positions in sequences, and their counters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from sdfg_opt.tracing import cleanup, runtime_floats
from sdfg_opt.tracing.loops.picks import Pick
from sdfg_opt.tracing.loops.program import Program, leaves_of
from sdfg_opt.tracing.trace import SCAN, Call, Value
from sdfg_opt.tracing.traversal import values_in

LONGEST_LAG = 4
Column = tuple[int, int]
"""A call's position in its iteration, and the position of one of its results."""


class MismatchError(Exception):
    """Why some iterations are no loop."""


@dataclasses.dataclass(frozen=True)
class Computed:
    """An operand that this iteration has computed, or the one `lag` before it."""

    column: Column
    lag: int


@dataclasses.dataclass(frozen=True)
class Element:
    """An operand that moves through a tensor, by `step` in each iteration."""

    pick: Pick
    step: int


class Invariant:
    """An operand that is the same in all iterations."""


class Counter:
    """A number that may differ in each."""


Role = Computed | Element | Invariant | Counter | None
"""That of an argument. A constant has none."""


def _is_number(leaf: Any) -> bool:
    return type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**53)


class Iterations:
    """Calls that repeat with a period, as a table with a row for each iteration."""

    def __init__(self, program: Program, calls: Sequence[Call], period: int) -> None:
        self.program = program
        self.rows = [calls[at : at + period] for at in range(0, len(calls) - period + 1, period)]
        self._places = {id(call): (row, at) for row, calls in enumerate(self.rows) for at, call in enumerate(calls)}
        self._live: dict[int, frozenset[int]] = {}

    def place_of(self, value: Value) -> tuple[int, Column] | None:
        """The iteration and the column that compute a value."""
        call = self.program.producers.get(value.name)
        if call is None or (place := self._places.get(id(call))) is None:
            return None
        return place[0], (place[1], [result and result.name for result in call.results].index(value.name))

    def value_at(self, row: int, column: Column) -> Value:
        value = self.rows[row][column[0]].results[column[1]]
        assert value is not None
        return value

    def live_in(self, row: int) -> frozenset[int]:
        if row not in self._live:
            self._live[row] = frozenset(at for at, call in enumerate(self.rows[row]) if id(call) in self.program.live)
        return self._live[row]


class Pattern:
    """What one iteration and the next do, as a rule that the others may follow."""

    def __init__(self, iterations: Iterations, row: int) -> None:
        self.iterations, self.program, self.row = iterations, iterations.program, row
        self.roles: dict[int, list[Role]] = {}
        """For the position of each call that is needed, the role of each of its arguments' leaves."""
        pending = sorted(iterations.live_in(row) & iterations.live_in(row + 1))
        for at in pending:
            if at not in self.roles:
                self.roles[at] = self._roles_of(*(iterations.rows[each][at] for each in (row, row + 1)))
                pending += [role.column[0] for role in self.roles[at] if isinstance(role, Computed)]
        if not self.roles:
            raise MismatchError("")
        self.roles = dict(sorted(self.roles.items()))
        self._forms = {at: self._form(iterations.rows[row][at], roles) for at, roles in self.roles.items()}

    def _roles_of(self, call: Call, following: Call) -> list[Role]:
        if call.random and call.target != cleanup.DROPOUT:
            raise MismatchError(f"{call.target} draws random numbers, which come in eager's order only when unrolled")
        if call.target == SCAN:
            raise MismatchError("it holds another loop, which is rolled instead")
        mine, theirs = (list(leaves_of(each.arguments)) for each in (call, following))
        if len(mine) != len(theirs):
            raise MismatchError(f"{call.target} takes more operands from step to step")
        takes_numbers = runtime_floats.takes_numbers(call.target)
        named = [key for key, item in call.arguments.items() for _ in leaves_of(item)]
        roles: list[Role] = []
        for key, leaf, other in zip(named, mine, theirs, strict=True):
            if isinstance(leaf, Value) and isinstance(other, Value):
                roles.append(self._role_of(call, *(self.program.resolve(each)[0] for each in (leaf, other))))
            elif takes_numbers and _is_number(leaf) and not isinstance(call.arguments[key], tuple):
                roles.append(Counter())
            else:
                roles.append(None)
        return roles

    def _role_of(self, call: Call, value: Value, following: Value) -> Role:
        program, place = self.program, self.iterations.place_of(value)
        if program.number(value) == program.number(following) and (place is None or place[0] < self.row):
            return Invariant()
        if place is not None and self.row - place[0] <= LONGEST_LAG:
            return Computed(place[1], self.row - place[0])
        pick, other = program.picks.get(value.name), program.picks.get(following.name)
        if pick and other and pick.start != other.start:
            return Element(pick, other.start - pick.start)
        raise MismatchError(f"{call.target} takes another tensor in each step, as layers take their own weights")

    def _form(self, call: Call, roles: Sequence[Role]) -> Any:
        """All that must be equal in each iteration."""
        program, leaves = self.program, list(leaves_of(call.arguments))
        found = [
            program.kind(leaf)
            if isinstance(leaf, Value)
            else type(leaf)
            if isinstance(role, Counter) and _is_number(leaf)
            else program.frozen(leaf)
            for leaf, role in zip(leaves, roles, strict=False)
        ]
        results = [result and program.kind(result) for result in call.results]
        lengths = [len(each) for each in call.arguments.values() if isinstance(each, tuple)]
        return found, len(leaves), lengths, results, call.mutates, call.random, call.on_host

    def operands(self, at: int, row: int) -> list[tuple[Any, Any, Role]]:
        """For each leaf of a call's arguments: itself, the pattern's own, and its role."""
        mine, model = (leaves_of(self.iterations.rows[each][at].arguments) for each in (row, self.row))
        return list(zip(mine, model, self.roles[at], strict=True))

    def _fits(self, leaf: Value, model: Value, role: Role, row: int, first: int) -> bool:
        program = self.program
        (value, stopped), (usual, usually_stopped) = program.resolve(leaf), program.resolve(model)
        is_initial = isinstance(role, Computed) and row - role.lag < first
        if stopped != usually_stopped and program.builder.carries_gradient(value) and not (is_initial and stopped):
            return False
        if isinstance(role, Computed):
            return is_initial or self.iterations.place_of(value) == (row - role.lag, role.column)
        if isinstance(role, Element):
            pick, start = program.picks.get(value.name), role.pick.start + role.step * (row - self.row)
            same = pick and program.number(pick.base) == program.number(role.pick.base)
            return bool(same and pick and (pick.dim, pick.start, pick.width) == (role.pick.dim, start, role.pick.width))
        return program.number(value) == program.number(usual)

    def difference(self, row: int, first: int) -> str:
        """How an iteration differs, or "". The loop starts at `first`, before which nothing is computed for it."""
        regions = self.program.builder.regions
        for at, roles in self.roles.items():
            call = self.iterations.rows[row][at]
            if regions.number_of(call) != regions.number_of(self.iterations.rows[self.row][at]):
                return "its steps are checkpointed one by one"
            if self._form(call, roles) != self._forms[at]:
                return f"{call.target} has other sizes, indices or options from step to step"
            operands = (each for each in self.operands(at, row) if isinstance(each[0], Value))
            if not all(self._fits(leaf, model, role, row, first) for leaf, model, role in operands):
                return f"the operands of {call.target} follow no rule from step to step"
        return ""

    def _is_regular(self, row: int, stop: int) -> bool:
        """Whether an iteration needs what the pattern does, and leaves autograd no result to stop at."""
        table, live = self.iterations, self.iterations.live_in(row)
        is_like_next = row + 1 < stop and table.live_in(row + 1) == live
        results = (value for at in self.roles for value in values_in(table.rows[row][at].results))
        has_vertex = any(value.name in self.program.vertices for value in results)
        return live >= self.roles.keys() and not has_vertex and not (is_like_next and live != self.roles.keys())

    def _may_be_last(self, row: int) -> bool:
        """Whether what the iteration does not need would only feed the next, and its vertices feed nothing in it."""
        table, program = self.iterations, self.program
        inside = {id(table.rows[each][at]) for each in range(max(row - 1, 0), row + 1) for at in self.roles}
        for at in self.roles:
            call, earlier = table.rows[row][at], table.rows[row - 1][at]
            was_used = any(set(program.readers[value.name]) - inside for value in values_in(earlier.results))
            if was_used and id(call) not in program.live:
                return False
            vertices = (value for value in values_in(call.results) if value.name in program.vertices)
            if any(inside.intersection(program.readers[value.name]) for value in vertices):
                return False
        return True

    def extent(self, start: int, stop: int) -> tuple[int, int, str]:
        """The longest range of iterations around its own that follow it, within bounds, and what ends that range."""
        first, last, reasons = self.row, self.row, []

        def follows(row: int, first: int) -> bool:
            reasons.append(self.difference(row, first))
            return not reasons[-1]

        while last < stop and follows(last, 0) and self._is_regular(last, stop):
            last += 1
        if self.row < last < stop and not reasons[-1] and self._may_be_last(last):
            last += 1
        while first > start and follows(first - 1, -LONGEST_LAG) and self._is_regular(first - 1, stop):
            first -= 1
        strict = first
        for earlier in range(strict - 1, max(strict - LONGEST_LAG, start) - 1, -1):
            if self._is_regular(earlier, stop) and all(follows(row, earlier) for row in range(earlier, strict)):
                first = earlier
        return first, last, next(filter(None, reasons), "the caller uses the values of its steps in different ways")
