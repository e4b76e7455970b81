"""What only the CPU's statements do: cheaper special cases of primitives, and faults as return values."""

from sdfg_opt.codegen.statements import FAULT_ADDRESS, Statements, size_code
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import FAULTS


def _is_not_positive(node: Expr) -> bool:
    size = node.args[0] if node.op == "neg" else None
    return size is not None and (size.op == "abs" or (size.op == "mul" and size.args[0] is size.args[1]))


class CpuStatements(Statements):
    is_loop_body = False
    """Whether the lines are all that a loop over vectors holds, so that they may leave it."""

    def primitive(self, node: Expr, args: list[str], width: int) -> str:
        if node.op == "exp" and _is_not_positive(node.args[0]):
            return f"so::exp({args[0]}, so::NotPositive{{}})"
        if node.op == "neg" and node.args[0].op == "abs" and node.dtype in dtypes.FLOATS:
            return f"so::minus_abs({self.value(node.args[0].args[0], width)})"
        return super().primitive(node, args, width)

    def on_fault(self, fault: str) -> str:
        return f"so::fail({FAULT_ADDRESS}, {FAULTS.index(fault) + 1});"

    def is_plain(self, remaining: Size | None) -> bool:
        return self.width == 1 or remaining is None

    def code(self, remaining: Size | None = None) -> str:
        """A partial vector leaves its loop, so whole ones stand outside any branch, where GCC hoists invariants."""
        if remaining is None or self.width == 1 or not self.is_loop_body:
            return super().code(remaining)
        count = size_code(remaining)
        lines = ["const auto turn = [&](auto n) __attribute__((always_inline, flatten)) {", *self._reads, *self._writes]
        tail = f"if ({count} < {self.width}) {{ turn(int({count})); break; }}"
        return "\n".join([*lines, "};", tail, "turn(so::Full{});"])


class TileStatements(CpuStatements):
    """Neighbouring pairs often share an entry of a table, as with clamped or bucketed distances."""

    take, put = "so::take_alike", "so::put_alike"
