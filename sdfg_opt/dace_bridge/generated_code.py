"""Runs DaCe's code generator, and cuts from its output what a kernel without DaCe's runtime can use."""

import re
import textwrap
from typing import Any

from sdfg_opt.dace_bridge.workarounds import count_in_64_bits, dace


def element_type(dtype: str, spelling: str) -> Any:
    """DaCe's type for `dtype`, or an opaque one with our `spelling` where its own needs DaCe's runtime header."""
    own = getattr(dace, dtype)
    if "dace::" not in own.ctype:
        return own
    opaque = dace.opaque(spelling)
    opaque.bytes = own.bytes
    return opaque


def _generated(sdfg: Any, language: str) -> str:
    count_in_64_bits(sdfg)
    objects = dace.codegen.codegen.generate_code(sdfg, validate=False)
    code = next(item for item in objects if item.language == language and item.linkable).clean_code
    code = re.sub(r"\s+DACE_ALIGN\((\d+)\)", r" __attribute__((aligned(\1)))", code)
    return re.sub(r"^\s*(/{10,})?\n", "", code.replace("dace::math::ipow", "so::whole_power"), flags=re.MULTILINE)


def cpu_function(sdfg: Any) -> tuple[str, tuple[str, ...]]:
    """DaCe's code for an SDFG without its entry points, and the parameters of `__program_kernel_internal`."""
    code = _generated(sdfg, "cpp").replace("#pragma unroll ", "#pragma GCC unroll ")
    code = code[code.index("struct kernel_state_t") : code.index("DACE_EXPORTED void __program_kernel(")]
    parameters = re.search(r"void __program_kernel_internal\((.*)\)", code)
    assert parameters is not None
    # Tasklets take the sizes' addresses. Shared by reference, they would be loaded again after each store, and nothing
    # that depends on them would leave a loop.
    if symbols := ", ".join(re.findall(r"\bint64_t (\w+)", parameters[1])):
        body = re.sub(r"#pragma omp parallel.*", rf"\g<0> firstprivate({symbols})", code[parameters.end() :])
        code = code[: parameters.end()] + body
    return code, tuple(re.findall(r"(\w+)(?:,|$)", parameters[1])[1:])


def _keep_in_registers(sdfg: Any) -> None:
    """Hide the shapes of a thread's arrays. DaCe would move those above 16 elements to memory that it allocates."""
    for _, _, description in sdfg.arrays_recursive():
        if type(description) is dace.data.Array and description.transient and description.storage.name == "Register":
            description.shape = (1,) * len(description.shape)


def cuda_body(sdfg: Any) -> str:
    """The body of the one `__global__` function in DaCe's code, with `Index` as the type of positions. DaCe's launcher
    allocates, synchronizes and picks the device, so ours takes its place. Nested SDFGs become lambdas in the body.
    """
    _keep_in_registers(sdfg)
    whole, flags = _generated(sdfg, "cu"), re.MULTILINE | re.DOTALL
    body = re.search(r"^__global__ [^\n]* \{\n(.*?)^\}", whole, flags=flags)
    assert body is not None
    functions = re.findall(r"^DACE_DFI void (\w+)(\([^\n]*\) \{\n.*?^\})", whole, flags=flags)
    code = "".join(textwrap.indent(f"const auto {name} = []{rest};\n", "    ") for name, rest in functions) + body[1]
    return re.sub(r"(?<=[ (])int64_t(?= \w+ = )|(?<=static_cast<)int64_t(?=>\(\w+Idx)", "Index", code)


def runtime_include(code: str) -> str:
    """The line that includes DaCe's runtime, if the code needs it. That takes seconds to compile."""
    return "#include <dace/dace.h>\n" if re.search(r"\bdace::|\bDACE_|\bstd::|\bnew\b", code) else ""
