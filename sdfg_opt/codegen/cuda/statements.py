"""What only CUDA's statements do."""

from sdfg_opt.codegen.statements import Statements
from sdfg_opt.ir.sizes import Size

KERNEL_NAME = "kernel_name"
"""The variable that holds the name under which a kernel reports a failed check."""
_CONDITIONS = {
    "check_index": "index out of bounds: each index must lie within the size of its dimension",
    "check_probability": "all inputs and targets of a binary cross entropy should be between 0 and 1",
}


class CudaStatements(Statements):
    def on_fault(self, fault: str) -> str:
        """As in PyTorch, a GPU stops at a bad index or probability, and lets a division by zero pass."""
        return f'so::stop("{_CONDITIONS[fault]}", {KERNEL_NAME});' if fault in _CONDITIONS else ""

    def is_plain(self, remaining: Size | None) -> bool:
        """Only a single lane is: a whole vector still needs its alignment checked."""
        return self.width == 1

    def counted(self, count: str) -> str:
        """All lines, for so many lanes. Each access checks its own alignment, so there is only one variant of them."""
        return "\n".join([f"[[maybe_unused]] const so::UpTo n{{int({count})}};", *self._reads, *self._writes])
