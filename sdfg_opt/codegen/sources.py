"""Kernels as source files with entry points that the launch plan can call."""

import dataclasses
import re
from collections.abc import Iterable

from sdfg_opt.codegen.statements import FAULT_ADDRESS, ctype, signature
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK
from sdfg_opt.toolchain.cuda import prelude

_LOADS, _MANY_LOADS = re.compile("so::(?:load|gather|Total)<"), 12


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What DaCe generated for one region. It takes `arrays`, then `symbols`."""

    code: str
    parameters: tuple[str, ...]
    """On the CPU, what the function in `code` takes."""
    arrays: tuple[tuple[str, str], ...]
    written: frozenset[str]
    symbols: tuple[str, ...]
    restrict: bool
    reach: tuple[Size, ...]
    """Bounds on the integers that it computes, besides its offsets into arrays."""
    work: Size
    """Roughly the processor's cycles, to tell whether threads pay."""
    blocks: Size
    block: int = BLOCK


def cpu_entry(kernel: Kernel, name: str) -> str:
    """The arguments are 64-bit integers: the number of threads, the addresses and the symbols."""
    values = {FAULT_ADDRESS: "reinterpret_cast<int64_t>(&fault)"}
    for position, (array, dtype) in enumerate(kernel.arrays, 1):
        values[array] = f"reinterpret_cast<{ctype(dtype)}*>(arguments[{position}])"
    for position, symbol in enumerate(kernel.symbols, 1 + len(kernel.arrays)):
        values[symbol] = f"arguments[{position}]"
    arguments = "".join(f",\n        {values.get(parameter, '0')}" for parameter in kernel.parameters)
    return f"""namespace {name}_code {{
{kernel.code}}}

extern "C" int {name}(const int64_t* arguments) {{
    int fault = 0;
    so::Threads threads(arguments[0]);
    {name}_code::kernel_state_t state{{}};
    {name}_code::__program_kernel_internal(&state{arguments});
    return fault;
}}
"""


def cuda_entry(kernel: Kernel, name: str, index_bits: int) -> str:
    """Without a least number of blocks in the launch bounds, ptxas spills registers to fit in one more. A kernel that
    holds a window or many sums needs the registers of two.
    """
    bounds = f"{kernel.block}, {1 if len(_LOADS.findall(kernel.code)) > _MANY_LOADS else 2}"
    index = "int" if index_bits == 32 else "int64_t"
    parameters = signature(dict(kernel.arrays), kernel.written, kernel.restrict)
    parameters += [f"{index} {symbol}" for symbol in kernel.symbols]
    return f"""extern "C" __global__ void __launch_bounds__({bounds}) {name}({", ".join(parameters)}) {{
    using Index = {index};
{kernel.code}}}
"""


def source_file(entries: Iterable[str], device: str) -> str:
    body = "\n".join(entries)
    if device == "cuda":
        return f"{prelude()}\n{body}"
    # DaCe's runtime takes seconds to compile, and only what hooks bring in needs it.
    runtime = "#include <dace/dace.h>\n" if re.search(r"\bdace::|\bDACE_|\bstd::|\bnew\b", body) else ""
    return f'{runtime}#include "cpu.h"\n\n{body}'
