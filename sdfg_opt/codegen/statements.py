"""The C++ inside one tasklet. Nearly all of it serves both targets, whose headers define the same functions."""

import abc
import math
from collections.abc import Collection, Iterable

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Store, identity_of
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import FAULTS

_MOST_SOURCES = 4
FAULT_ADDRESS = "fault"
"""The symbol that holds where a CPU kernel notes a fault."""
THREAD_COUNT = "thread_count"
"""The symbol that holds how many threads a CPU kernel runs on."""


def ctype(dtype: str) -> str:
    special = {"bool": "bool", "float16": "so::half", "bfloat16": "so::bfloat", "float32": "float", "float64": "double"}
    return special.get(dtype, f"{dtype}_t")


def size_code(size: Size) -> str:
    """The size in C++. A `Quotient` never has a negative dividend, so C's division is right."""
    return sizes.to_text(size).replace("//", "/")


def literal(node: Expr) -> str:
    value = node.detail
    if node.dtype == "bool":
        return str(value).lower()
    if node.dtype in dtypes.INTEGERS:
        return f"{ctype(node.dtype)}({value if abs(value) < 2**31 else f'{value % 2**64:#x}ULL'})"
    if math.isfinite(value):
        # A bare literal is a double, and would drag float code into double arithmetic.
        return f"{value!r}{'f' if node.dtype == 'float32' else ''}"
    return f"{'-' if value < 0 else ''}so::{'not_a_number' if math.isnan(value) else 'infinity'}<{ctype(node.dtype)}>()"


def combiner(store: Store) -> str:
    assert store.combine is not None
    return f"so::{store.combine.capitalize()}"


def neutral(store: Store) -> str:
    assert store.combine is not None
    return literal(identity_of(store.combine, store.value.dtype))


class Statements(abc.ABC):
    """Lines that handle `width` iterations of the vector axis at once.

    All reads come before all writes, so that an output may take the place of an input.
    """

    take, put = "so::take", "so::put"
    """The functions that read and combine at computed positions."""

    def __init__(self, vector_axis: Size | None = None, width: int = 1, registers: Collection[str] = ()) -> None:
        self.vector_axis, self.width = vector_axis, width
        self.pointers: dict[Access, str] = {}
        """Each is a connector of the tasklet."""
        self.given: dict[Expr, str] = {}
        """Code for values that need not be computed."""
        self._registers = registers
        self._reads: list[str] = []
        self._writes: list[str] = []
        self._contiguous: dict[str, None] = {}
        self._loaded: dict[str, None] = {}
        self._names: dict[tuple[Expr, int], str] = {}

    def pointer(self, access: Access) -> str:
        """The code for an element's address. Those at fixed distances, such as a window's, share a connector."""
        for known, name in self.pointers.items():
            distance = sizes.normal(access.index[0] - known.index[0]) if known.array == access.array else None
            if distance == 0 or (
                isinstance(distance, int) and Access(access.array, access.index[:1]) not in self.pointers
            ):
                return f"({name} + {distance})" if distance else name
        return self.pointers.setdefault(Access(access.array, access.index[:1]), f"p{len(self.pointers)}")

    def stride(self, access: Access) -> Size:
        return 0 if self.width == 1 else sizes.slope(access.index[0], self.vector_axis)

    def _varies(self, node: Expr) -> bool:
        return self.width > 1 and self.vector_axis in expr.symbols_used([node])[node]

    def value(self, root: Expr, width: int | None = None) -> str:
        """The name of a vector that holds `root`."""
        width = width or self.width
        used = expr.symbols_used([root])
        # What is the same in all lanes and involves 64-bit positions would need several registers as a vector.
        single: set[Expr] = set()
        for node in used if width > 1 else ():
            is_computed = node.dtype == "int64" and node.op not in ("constant", "index")
            wide = is_computed or (node.op == "cast" and node.args[0].dtype == "int64")
            if self.vector_axis not in used[node] and (wide or not single.isdisjoint(node.args)):
                single.add(node)
        leaves = single.union(self.given if width == self.width else ())
        for node in expr.walk([root], lambda node: () if node in leaves or node.op == "read" else node.args):
            if (node, width) not in self._names:
                if node in leaves and node not in single:
                    code = self.given[node]
                elif node in single:
                    code = f"so::spread<{ctype(node.dtype)}, {width}>({self.value(node, 1)})"
                else:
                    code = self._code(node, width)
                name = self._names[node, width] = f"t{len(self._names)}"
                self._reads.append(f"const auto {name} = {code};")
        return self._names[root, width]

    def _count(self, width: int) -> str:
        return "n" if width == self.width else "so::Full{}"

    def _code(self, node: Expr, width: int) -> str:
        kind = ctype(node.dtype)
        if node.op == "constant":
            return f"so::splat<{kind}, {width}>({literal(node)})"
        if node.op == "index":
            step = sizes.slope(node.detail, self.vector_axis) if width > 1 else 0
            first = size_code(node.detail)
            return (
                f"so::iota<{kind}, {width}>({first}, {size_code(step)})"
                if step
                else f"so::splat<{kind}, {width}>({first})"
            )
        if node.op == "read":
            return self.load(node.detail, width, node.args, node.dtype)
        args = [self._names[arg, width] for arg in node.args]
        if node.op in FAULTS:
            self._check(node.op, args[0], width)
            return args[1]
        return self.primitive(node, args, width)

    def primitive(self, node: Expr, args: list[str], width: int) -> str:
        """The code that applies a primitive to the vectors named `args`."""
        if node.op == "cast":
            return f"so::cast<{ctype(node.dtype)}>({args[0]})"
        if node.op.startswith("round_"):
            return f"so::round_to<{ctype(node.op.removeprefix('round_'))}>({args[0]})"
        return f"so::{node.op}({', '.join(args)})"

    @abc.abstractmethod
    def on_fault(self, fault: str) -> str:
        """The statement that runs if a check fails, or nothing where the target lets it pass."""

    @abc.abstractmethod
    def is_plain(self, remaining: Size | None) -> bool:
        """Whether the lines can stand as they are, without `so::lanes` choosing a variant of them."""

    def _check(self, fault: str, condition: str, width: int) -> None:
        if reaction := self.on_fault(fault):
            self._reads.append(f"if (!so::holds_in_all<{width}>({condition}, {self._count(width)})) {reaction}")

    def _offsets(self, positions: Iterable[Expr]) -> tuple[int, str]:
        (offset,) = positions or [expr.constant(0, "int64")]
        count = self.width if self._varies(offset) else 1
        return count, self.value(offset, count)

    def load(self, access: Access, width: int, positions: tuple[Expr, ...] = (), dtype: str = "") -> str:
        if access.array in self._registers:
            return f"so::spread<{ctype(dtype)}, {width}>(row_{access.array})"
        pointer, stride, n = self.pointer(access), self.stride(access) if width > 1 else 0, self._count(width)
        if positions:
            count, offsets = self._offsets(positions)
            return f"{self.take}<{width}, {count}>({pointer}, {size_code(stride)}, {offsets}, {n})"
        if stride == 0:
            return f"so::broadcast<{width}>({pointer})"
        if stride != 1:
            return f"so::gather<{width}>({pointer}, {size_code(stride)}, {n})"
        self._contiguous[pointer] = None
        self._loaded[pointer] = None
        return f"so::load<{width}>({pointer}, {n})"

    def write(self, line: str) -> None:
        self._writes.append(line)

    def store(self, target: Access, value: str, condition: str = "", function: str = "store") -> None:
        pointer, stride = self.pointer(target), self.stride(target)
        if stride == 1 or self.width == 1:
            self._contiguous[pointer] = None
            # The store checks where it lies from the loads.
            alike = self._loaded if function == "stream" and len(self._loaded) <= _MOST_SOURCES else ()
            line = f"so::{function}({', '.join([pointer, value, 'n', *alike])});"
        else:
            line = f"so::scatter({pointer}, {size_code(stride)}, {value}, n);"
        self.write(f"if ({condition}) {line}" if condition else line)

    def combine_anywhere(self, store: Store, shared: bool) -> None:
        """Combine into an element that other iterations may reach too; with `shared`, from other threads."""
        value, (count, offsets) = self.value(store.value), self._offsets(store.positions)
        function = f"{self.put}<{combiner(store)}, {str(shared).lower()}, {self.width}, {count}>"
        self.write(
            f"{function}({self.pointer(store.target)}, {size_code(self.stride(store.target))}, {offsets}, {value}, n);"
        )

    def code(self, remaining: Size | None = None) -> str:
        """All lines. `remaining` is how many iterations are left, or None if there is always a whole vector."""
        lines = [*self._reads, *self._writes]
        if self.is_plain(remaining):
            return "\n".join(["[[maybe_unused]] const so::Full n{};", *lines])
        opening = f"so::lanes<{self.width}>({size_code(self.width if remaining is None else remaining)}, [&](auto n) {{"
        return "\n".join([opening, *lines, "".join(["}", *(f", {name}" for name in self._contiguous), ");"])])


def vector_type(dtype: str, width: int) -> str:
    return f"so::Vec<{ctype(dtypes.computed_in(dtype))}, {width}>"
