"""How g++ compiles CUDA source for the host, where fibers take the place of threads.

`explain` counts a kernel's accesses that way, and the tests check its results. It is never a back end.
"""

import re

from sdfg_opt.toolchain.cpu import HEADERS

SOURCES = HEADERS / "emulation"

# Threads are at the same instruction if their chains of calls agree, so each call needs a frame.
_COMMON_FLAGS = ("-std=c++17", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls", "-fcf-protection=none")
HOST_FLAGS = (*_COMMON_FLAGS, "-O1", "-U_FORTIFY_SOURCE", f"-I{SOURCES}")
KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    *("-O0", "-pipe", "-shared", "-fPIC", "-nostdlib", "-fvisibility=hidden", "-fno-exceptions", "-ffp-contract=off"),
    *("-include", str(SOURCES / "cuda_stand_in.h")),
    # With a sanitizer, each access becomes a call.
    "--param=asan-instrumentation-with-call-threshold=0",
    # Shared variables of templates get red zones only as local symbols.
    "-fno-weak",
)

_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(\s*(\w+)[^)]*\)\s*)?(\w+)\s*\(")
_LARGEST_BLOCK = 1024


def with_exports(source: str) -> str:
    """The source as it is, and then an entry point for each of its kernels."""
    entries = [f"EMULATOR_EXPORT({name}, {bound or _LARGEST_BLOCK})\n" for bound, name in _KERNEL.findall(source)]
    return f"{source}\n{''.join(entries)}"
