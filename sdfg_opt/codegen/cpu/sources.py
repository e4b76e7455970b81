"""CPU kernels as C++ functions that the launch plan can call."""

from collections.abc import Collection, Iterable

from sdfg_opt.codegen.schedule import Kernel
from sdfg_opt.codegen.statements import FAULT_ADDRESS, THREAD_COUNT, ctype
from sdfg_opt.dace_bridge.generated_code import runtime_include
from sdfg_opt.ir.sizes import Size


def _entry(kernel: Kernel, name: str) -> str:
    """The kernel as a C function of 64-bit integers: the number of threads, the addresses and the symbols."""
    values = {FAULT_ADDRESS: "reinterpret_cast<int64_t>(&fault)", THREAD_COUNT: "arguments[0]"}
    for position, (array, dtype) in enumerate(kernel.arrays, 1):
        values[array] = f"reinterpret_cast<{ctype(dtype)}*>(arguments[{position}])"
    for position, symbol in enumerate(kernel.symbols, 1 + len(kernel.arrays)):
        values[symbol] = f"arguments[{position}]"
    arguments = ",".join(f"\n        {values.get(parameter, '0')}" for parameter in kernel.code.parameters)
    call = f"{name}_code::{kernel.code.function}({arguments});"
    if not kernel.code.function:
        call = f"{name}_code::kernel_state_t state{{}};\n    {name}_code::__program_kernel_internal(&state"
        call += f",{arguments});" if arguments else ");"
    return f"""namespace {name}_code {{
{kernel.code.text}}}

extern "C" int {name}(const int64_t* arguments) {{
    int fault = 0;
    so::Threads threads(arguments[0]);
    {call}
    return fault;
}}
"""


def entries(kernel: Kernel, name: str, reach: Collection[Size]) -> dict[str, str]:
    return {name: _entry(kernel, name)}


def source_file(functions: Iterable[str]) -> str:
    body = "\n".join(functions)
    return f'{runtime_include(body)}#include "cpu.h"\n\n{body}'
