"""What only CUDA's statements do."""

from sdfg_opt.codegen.statements import Statements
from sdfg_opt.ir.sizes import Size


class CudaStatements(Statements):
    def on_fault(self, fault: str) -> str:
        """As in PyTorch, a GPU stops at a bad index or probability, and lets a division by zero pass."""
        return "__trap();" if fault != "check_divisor" else ""

    def is_plain(self, remaining: Size | None) -> bool:
        """Only a single lane is: a whole vector still needs its alignment checked."""
        return self.width == 1
