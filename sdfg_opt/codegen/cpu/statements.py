"""What only the CPU's statements do: cheaper special cases of primitives, and faults as return values."""

from sdfg_opt.codegen.statements import FAULT_ADDRESS, Statements, size_code
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import FAULTS


def _is_not_positive(node: Expr) -> bool:
    size = node.args[0] if node.op == "neg" else None
    return size is not None and (size.op == "abs" or (size.op == "mul" and size.args[0] is size.args[1]))


def leave_after_tail(length: Size, axis: Size, width: int) -> str:
    """The last statement of a loop over vectors, if its last vector may be partial.

    The loop would end there anyway. But once the compiler sees that, it can move invariants out of the other turns.
    """
    is_whole = width == 1 or (isinstance(length, int) and length % width == 0)
    return "" if is_whole else f"if ({size_code(length - axis)} < {width}) break;"


class CpuStatements(Statements):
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


class TileStatements(CpuStatements):
    """Neighbouring pairs often share an entry of a table, as with clamped or bucketed distances."""

    take, put = "so::take_alike", "so::put_alike"
