"""Prints a tiled scope as it stands, with its loops in their order. A target supplies the threads and the inner loops.

The scope already is a schedule, so nothing is left for DaCe's generator to do but to print it, which would take far
longer than compiling it.
"""

import abc
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.statements import Statements, size_code
from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Loop, Operation, Scope
from sdfg_opt.ir.sizes import Size


def address(access: Access, inner: Iterable[Size] = ()) -> str:
    """The code for the address of a flat access, at the start of the `inner` loops."""
    offset = sizes.substitute(access.index[0], dict.fromkeys(inner, 0))
    return access.array if offset == 0 else f"{access.array} + ({size_code(offset)})"


class ScopePrinter(abc.ABC):
    index_type: ClassVar[str]

    def __init__(self, flat: FlatScope) -> None:
        self.flat, self.arrays = flat, flat.arrays
        self._lines: list[str] = []
        self._depth = 0

    @abc.abstractmethod
    def start_locals(self, scope: Scope) -> None:
        """Set each local that is reduced into to the identity."""

    @abc.abstractmethod
    def loop(self, loop: Loop, around: Iterable[Size]) -> None:
        """Print an innermost loop, in a scope with the parameters `around`."""

    @abc.abstractmethod
    def copy(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Copy local arrays whole. Each pair is a target and a source."""

    def start_step(self, scope: Scope) -> None:  # noqa: B027 (most targets need nothing)
        """Print what comes first in each step of a recurrence."""

    def address(self, access: Access) -> str:
        return address(access)

    @property
    def text(self) -> str:
        return "\n".join([*self._lines, ""])

    def write(self, text: str) -> None:
        self._lines += ["    " * self._depth + line for line in text.splitlines()]

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}")

    def counting(
        self, name: Size, stop: Size, step: Size = 1, start: str = "0"
    ) -> contextlib.AbstractContextManager[None]:
        advance = f"++{name}" if step == 1 else f"{name} += {size_code(step)}"
        return self.block(f"for ({self.index_type} {name} = {start}; {name} < {size_code(stop)}; {advance})")

    @contextlib.contextmanager
    def loops(self, extents: Mapping[Size, Size]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, extent in extents.items():
                stack.enter_context(self.counting(name, extent))
            yield

    def digits(self, number: str, extents: Mapping[Size, Size]) -> None:
        """Declare the parameters of nested loops for the iteration with this number."""
        for (name, extent), below in zip(extents.items(), sizes.dense_strides([*extents.values()]), strict=True):
            self.write(f"const {self.index_type} {name} = {number} / ({size_code(below)}) % ({size_code(extent)});")

    def statements(self, statements: Statements, remaining: Size | None = None) -> None:
        for access, name in statements.pointers.items():
            self.write(f"auto* const {name} = {self.address(access)};")
        self.write(statements.code(remaining))

    def recurrence(self, scope: Scope) -> None:
        ((counter, steps),) = scope.extents.items()
        self.copy((state.current, state.initial) for state in scope.states)
        down = f"for ({self.index_type} {counter} = {size_code(steps)}; {counter}-- > 0;)"
        with self.block(down) if scope.reverse else self.counting(counter, steps):
            self.start_step(scope)
            self.body(scope, scope.body)
            self.copy((state.current, state.next) for state in scope.states)
        self.copy((state.final, state.current) for state in scope.states if state.final)

    def inner_scope(self, scope: Scope) -> None:
        with self.block(f"if (*({address(scope.when)}) > 0)") if scope.when else self.loops(scope.extents):
            self.body(scope, scope.body)

    def body(self, scope: Scope, parts: Iterable[Operation]) -> None:
        self.start_locals(scope)
        for part in parts:
            if isinstance(part, Loop):
                self.loop(part, scope.extents)
            else:
                assert isinstance(part, Scope)
                (self.recurrence if part.states else self.inner_scope)(part)
