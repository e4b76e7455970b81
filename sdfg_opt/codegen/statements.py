"""The C++ inside one tasklet. The same text serves the CPU and CUDA, whose headers define the same functions."""

import math
from collections.abc import Collection, Iterable, Mapping

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Store, identity_of
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import FAULTS

_MOST_SOURCES = 4
FAULT_ADDRESS = "fault"
"""The symbol that holds where a CPU kernel notes a fault."""


def ctype(dtype: str) -> str:
    special = {"bool": "bool", "float16": "so::half", "bfloat16": "so::bfloat", "float32": "float", "float64": "double"}
    return special.get(dtype, f"{dtype}_t")


def size_code(size: Size) -> str:
    """A `Quotient` never has a negative dividend, so C's division is right."""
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


def _is_not_positive(node: Expr) -> bool:
    size = node.args[0] if node.op == "neg" else None
    return size is not None and (size.op == "abs" or (size.op == "mul" and size.args[0] is size.args[1]))


class Statements:
    """Lines that handle `width` iterations of `along` at once. All reads come before all writes, so that an output may
    take the place of an input.
    """

    def __init__(self, device: str, along: Size | None = None, width: int = 1, registers: Collection[str] = ()) -> None:
        self.device, self.along, self.width = device, along, width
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
        """Elements at fixed distances from each other, such as a window's, share a connector."""
        for known, name in self.pointers.items():
            distance = sizes.normal(access.index[0] - known.index[0]) if known.array == access.array else None
            if distance == 0 or (
                isinstance(distance, int) and Access(access.array, access.index[:1]) not in self.pointers
            ):
                return f"({name} + {distance})" if distance else name
        return self.pointers.setdefault(Access(access.array, access.index[:1]), f"p{len(self.pointers)}")

    def stride(self, access: Access) -> Size:
        return 0 if self.width == 1 else sizes.slope(access.index[0], self.along)

    def _varies(self, node: Expr) -> bool:
        return self.width > 1 and self.along in expr.symbols_used([node])[node]

    def value(self, root: Expr, width: int | None = None) -> str:
        """The name of a vector that holds `root`."""
        width = width or self.width
        used = expr.symbols_used([root])
        # What is the same in all lanes and involves 64-bit positions would need several registers as a vector.
        single: set[Expr] = set()
        for node in used if width > 1 else ():
            wide = node.dtype == "int64" and node.op not in ("constant", "index")
            if self.along not in used[node] and (wide or not single.isdisjoint(node.args)):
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
            step = sizes.slope(node.detail, self.along) if width > 1 else 0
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
        if node.op == "exp" and self.device == "cpu" and _is_not_positive(node.args[0]):
            return f"so::exp({args[0]}, so::NotPositive{{}})"
        if node.op == "neg" and node.args[0].op == "abs" and node.dtype in dtypes.FLOATS and self.device == "cpu":
            return f"so::minus_abs({self.value(node.args[0].args[0], width)})"
        if node.op == "cast":
            return f"so::cast<{kind}>({args[0]})"
        if node.op.startswith("round_"):
            return f"so::round_to<{ctype(node.op.removeprefix('round_'))}>({args[0]})"
        return f"so::{node.op}({', '.join(args)})"

    def _check(self, fault: str, condition: str, width: int) -> None:
        failed = f"if (!so::holds_in_all<{width}>({condition}, {self._count(width)}))"
        if self.device == "cpu":
            self._reads.append(f"{failed} so::fail({FAULT_ADDRESS}, {FAULTS.index(fault) + 1});")
        elif fault == "check_index":
            # As in PyTorch, a GPU stops at a bad index and lets a division by zero pass.
            self._reads.append(f"{failed} __trap();")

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
            return f"so::take<{width}, {count}>({pointer}, {size_code(stride)}, {offsets}, {n})"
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
        """For a store that other iterations may make to the same element; with `shared`, from other threads too."""
        value, (count, offsets) = self.value(store.value), self._offsets(store.positions)
        function = f"so::put<{combiner(store)}, {str(shared).lower()}, {self.width}, {count}>"
        self.write(
            f"{function}({self.pointer(store.target)}, {size_code(self.stride(store.target))}, {offsets}, {value}, n);"
        )

    def code(self, remaining: Size | None = None) -> str:
        """`remaining` is how many iterations are left, or None if there is always a whole vector's worth."""
        lines = [*self._reads, *self._writes]
        if self.width == 1 or (remaining is None and self.device == "cpu"):
            return "\n".join(["[[maybe_unused]] const so::Full n{};", *lines])
        opening = f"so::lanes<{self.width}>({size_code(self.width if remaining is None else remaining)}, [&](auto n) {{"
        return "\n".join([opening, *lines, "".join(["}", *(f", {name}" for name in self._contiguous), ");"])])


def vector_type(dtype: str, width: int) -> str:
    return f"so::Vec<{ctype(dtypes.computed_in(dtype))}, {width}>"


def signature(arrays: Mapping[str, str], written: Collection[str], restrict: bool) -> list[str]:
    qualifier = " __restrict__" if restrict else ""
    return [f"{'' if name in written else 'const '}{ctype(dtype)}*{qualifier} {name}" for name, dtype in arrays.items()]
