"""Compiles C++ for this processor, and loads the result."""

import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sdfg_opt import platforms
from sdfg_opt.errors import BuildError, ToolchainError
from sdfg_opt.toolchain import processes

HEADERS = Path(__file__).parent.parent / "include"
PROBE = '#include "probe.h"\n'
"""A few lines that a compiler accepts if it can build our kernels."""

# Nothing here may change a value: no fast math, and no contraction of a * b + c, which would make results depend on
# what was fused. Integers wrap as in PyTorch, and the workspace holds one type after another.
FLAGS = (
    "-std=c++20",
    "-O2",
    "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    # A second OpenMP runtime beside PyTorch's would abort on macOS. On Linux, GCC's code shares PyTorch's.
    *(() if sys.platform == "darwin" else ("-fopenmp",)),
)


@functools.cache
def features() -> frozenset[str]:
    """What the processor can do, read without the compiler, which a cache hit does not need."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        if sys.platform != "darwin":
            return frozenset(platform.processor().split())
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return frozenset(subprocess.run(command, capture_output=True, text=True).stdout.split())
    fields = (line.partition(":") for line in lines)
    wanted = ("flags", "Features", "model name", "CPU part")
    return frozenset(word for name, _, value in fields if name.strip() in wanted for word in value.split())


def vector_bytes() -> int:
    if features() >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}:
        return 64
    return 32 if "avx2" in features() else 16


def multiplies_bfloat16() -> bool:
    return not features().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


def identity() -> str:
    return " ".join((sys.platform, platform.machine(), os.environ.get("CXX", ""), *FLAGS, *sorted(features())))


def find_compiler() -> list[str]:
    """The command that runs the C++ compiler."""
    platforms.require_support()
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise ToolchainError(f"CXX is no command: {error}. Set it to a C++ compiler, or unset it.") from None
    for command in [chosen] if chosen else [["g++"], ["c++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = f"CXX names `{chosen[0]}`, which was not found" if chosen else "none of g++, c++ and clang++ is on PATH"
    raise ToolchainError(f"There is no C++ compiler: {cause}. Install GCC 12 or later, or set CXX to a compiler.")


def _dace_headers() -> str:
    package = importlib.util.find_spec("dace")
    assert package is not None and package.origin is not None
    return str(Path(package.origin).parent / "runtime" / "include")


def _compile(compiler: list[str], source: str) -> bytes | str:
    """The shared library, or the text of the failure."""
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-") as folder:
        Path(folder, "kernels.cpp").write_text(source, encoding="utf-8")
        command = [*compiler, *FLAGS, f"-I{HEADERS}", f"-I{_dace_headers()}", "kernels.cpp", "-o", "kernels.so"]
        try:
            result = processes.run(command, folder)
            if result.returncode == 0:
                return Path(folder, "kernels.so").read_bytes()
            return f"exit status {result.returncode}\n{result.stderr[:4000]}"
        except OSError as error:
            return str(error)


def compile_library(source: str) -> bytes:
    """Compile to a shared library. After a failure, the probe tells whether the compiler or the source is at fault."""
    compiler = find_compiler()
    if isinstance(outcome := _compile(compiler, source), bytes):
        return outcome
    if isinstance(probed := outcome if source == PROBE else _compile(compiler, PROBE), str):
        raise ToolchainError(
            f"The C++ compiler `{compiler[0]}` failed on a few lines of test code. It must be GCC 12 or later, or "
            f"Clang with its OpenMP library (libomp); CXX selects another.\n{probed}"
        )
    raise BuildError(
        f"The C++ compiler `{compiler[0]}` failed on the generated code. If a hook wrote the lines below, correct it. "
        f"Otherwise select another compiler with CXX, and please report this as a bug in sdfg-opt.\n{outcome}"
    )


@functools.cache
def load_library(library: bytes) -> ctypes.CDLL:
    """It is loaded from a copy, so that nothing done to the cache can pull the code from under a running process."""
    try:
        with tempfile.NamedTemporaryFile(suffix=".so") as copy:
            copy.write(library)
            copy.flush()
            return ctypes.CDLL(copy.name)
    except OSError as error:
        raise ToolchainError(
            f"The compiled kernels cannot be loaded: {error}. "
            "TMPDIR must allow programs to run, and CXX must name a compiler for this machine."
        ) from error
