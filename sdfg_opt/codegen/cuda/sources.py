"""CUDA kernels as `__global__` functions that the launch plan can call."""

import re
from collections.abc import Collection, Iterable

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.statements import KERNEL_NAME
from sdfg_opt.codegen.schedule import Kernel
from sdfg_opt.codegen.statements import ctype
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.cuda_launch import MAX_THREADS
from sdfg_opt.runtime.plan import NARROW_REACH
from sdfg_opt.toolchain.cuda import prelude

_LOADS = re.compile("so::(?:load|gather|Total)<")


def _entry(kernel: Kernel, name: str, index_bits: int) -> str:
    """The kernel as a function that counts in so many bits.

    Its launch bounds give a least number of blocks, without which ptxas spills registers to fit in one more. For a
    nest that number leaves each thread `most_registers`.
    """
    is_large = len(_LOADS.findall(kernel.code.text)) > CUDA.many_loads or 2 * kernel.block > MAX_THREADS
    fitting = max(1, CUDA.registers // CUDA.most_registers // kernel.block)
    bounds = f"{kernel.block}, {fitting if kernel.is_nest else 1 if is_large else 2}"
    index, qualifier = "int" if index_bits == 32 else "int64_t", " __restrict__" if kernel.restrict else ""
    parameters = [
        f"{'' if array in kernel.written else 'const '}{ctype(dtype)}*{qualifier} {array}"
        for array, dtype in kernel.arrays
    ]
    parameters += [f"{index} {symbol}" for symbol in kernel.symbols]
    named = f'    const char* const {KERNEL_NAME} = "{name}";\n' if KERNEL_NAME in kernel.code.text else ""
    return f"""extern "C" __global__ void __launch_bounds__({bounds}) {name}({", ".join(parameters)}) {{
    using Index = {index};
{named}{kernel.code.text}}}
"""


def entries(kernel: Kernel, name: str, reach: Collection[Size]) -> dict[str, str]:
    """One function with fixed sizes. Otherwise two, between which each launch chooses by its sizes."""
    fixed = all(isinstance(size, int) for size in reach)
    widths = [32 if max(reach) < NARROW_REACH else 64] if fixed else [32, 64]
    return {f"{name}_{bits}": _entry(kernel, f"{name}_{bits}", bits) for bits in widths}


def source_file(functions: Iterable[str]) -> str:
    return "\n".join([prelude(), *functions])
