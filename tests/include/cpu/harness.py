"""Builds small C++ kernels for several instruction sets, and runs them on NumPy arrays in a child process."""

import hashlib
import platform
import shutil
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[3]
INCLUDE = ROOT / "sdfg_opt" / "include"
FLAGS = [
    *("-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"),
    *("-fno-strict-aliasing", "-Wall", "-Wextra", f"-I{INCLUDE}", f"-I{Path(__file__).parent}"),
]
MOST_LANES = 64

FLOATS = ["float", "double"]
INTEGERS = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {name: np.dtype(name.removesuffix("_t")) for name in [*INTEGERS, "bool", "double"]} | {
    "float": np.dtype(np.float32),
    "long double": np.dtype(np.longdouble),
    "long long": np.dtype(np.int64),
    "so::half": np.dtype(np.float16),
    "so::bfloat": np.dtype(np.uint16),
}


@dataclass(frozen=True)
class Target:
    command: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    x86_features: tuple[str, ...] = ()

    def skip_unless_available(self) -> None:
        # Clang takes its libraries for Arm from GCC's cross compiler.
        for program in (self.command[0], *self.emulator, *(["aarch64-linux-gnu-g++"] if self.emulator else [])):
            if shutil.which(program) is None:
                pytest.skip(f"{program} is not installed")
        cpuinfo = Path("/proc/cpuinfo")
        present = cpuinfo.read_text().split() if platform.machine() == "x86_64" and cpuinfo.exists() else []
        for feature in self.x86_features:
            if feature not in present:
                pytest.skip(f"this processor lacks {feature}")


TARGETS = {
    "native": Target(("g++", "-march=native")),
    "avx2": Target(("g++", "-march=haswell"), x86_features=("avx2", "fma", "f16c", "bmi2")),
    "sse2": Target(("g++", "-march=x86-64"), x86_features=("sse2",)),
    "neon": Target(("aarch64-linux-gnu-g++", "-static"), emulator=("qemu-aarch64",)),
    "avx": Target(("g++", "-march=sandybridge"), x86_features=("avx",)),
    "sse4": Target(("g++", "-march=nehalem"), x86_features=("sse4_2",)),
    "clang": Target(("clang++", "-march=native")),
    "clang_neon": Target(("clang++", "--target=aarch64-linux-gnu", "-static"), emulator=("qemu-aarch64",)),
    "clang_avx2": Target(("clang++", "-march=haswell"), x86_features=("avx2", "fma", "f16c", "bmi2")),
}
MAIN_TARGETS = ["native", "avx2", "sse2", "neon"]


@dataclass(frozen=True)
class Kernel:
    """C++ statements for the N elements from `i` on, of which `n` exist. They see pointers p0, p1, ... and `stride`."""

    body: str
    types: tuple[str, ...]
    has_tail: bool = False

    def source(self, name: str, lanes: int | None) -> str:
        sizes = [4 if c_type.startswith("so::") else DTYPES[c_type].itemsize for c_type in self.types]
        pointers = "".join(f"auto* p{k} = ({c_type}*)buffers[{k}]; " for k, c_type in enumerate(self.types))
        if self.has_tail:
            step = f"so::lanes<N>(count - i, [&](auto n) {{ {self.body} }}, p0);"
        else:
            step = f"[[maybe_unused]] const so::Full n; {self.body}"
        return f"""
static void {name}(char** buffers, int64_t count, [[maybe_unused]] int64_t stride) {{
    constexpr int N = {lanes or f"so::register_bytes / {max(sizes)}"};
    {pointers}
    for (int64_t i = 0; i < count; i += N) {{ {step} }}
}}"""


def elementwise(inputs: Sequence[str], outputs: Sequence[tuple[str, str]]) -> Kernel:
    """A kernel that loads `a`, `b`, ... of the input types, and stores each (type, expression) of `outputs`."""
    loads = [f"const auto {'abcd'[k]} = so::load<N>(p{k} + i, n);" for k in range(len(inputs))]
    stores = [f"so::store(p{k} + i, {value}, n);" for k, (_, value) in enumerate(outputs, len(inputs))]
    return Kernel(" ".join(loads + stores), (*inputs, *(c_type for c_type, _ in outputs)))


def build(target: Target, source: str, folder: Path, *flags: str) -> Path:
    """Compiles a program that must give no warnings. Parallel test workers share the result."""
    target.skip_unless_available()
    program = folder / hashlib.sha256(repr((target, source, flags)).encode()).hexdigest()[:16]
    with FileLock(program.with_suffix(".lock")):
        if not program.exists():
            program.with_suffix(".cpp").write_text(source)
            command = [*target.command, *FLAGS, "-Werror", *flags, program.with_suffix(".cpp"), "-o", program]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[:4000]
    return program


class Program:
    """Kernels built for one target. `lanes=None` fills a register with each kernel's widest type."""

    def __init__(self, kernels: Sequence[Kernel], target: str, lanes: int | None, folder: Path) -> None:
        self.numbers = {kernel: number for number, kernel in enumerate(kernels)}
        names = [f"kernel_{number}" for number in range(len(kernels))]
        source = "\n".join(
            [
                '#include "cpu.h"\n#include "driver.h"',
                *(kernel.source(name, lanes) for kernel, name in zip(kernels, names, strict=True)),
                f"int main() {{ const Kernel kernels[] = {{{', '.join(names)}}}; return serve(kernels); }}",
            ]
        )
        self.command = [*TARGETS[target].emulator, build(TARGETS[target], source, folder)]
        self.process: subprocess.Popen | None = None

    def close(self) -> None:
        if self.process is not None:
            self.process.communicate()
            self.process = None

    def call(self, kernel: Kernel, arrays: Sequence[np.ndarray], count: int, stride: int = 1) -> list[np.ndarray]:
        """The arrays as the kernel leaves them."""
        assert [array.dtype for array in arrays] == [DTYPES[c_type] for c_type in kernel.types]
        if self.process is None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process.stdin.write(struct.pack("4q", self.numbers[kernel], count, stride, len(arrays)))
        for array in arrays:
            self.process.stdin.write(struct.pack("q", array.nbytes) + array.tobytes())
        self.process.stdin.flush()
        answers = [self.process.stdout.read(array.nbytes) for array in arrays]
        if sum(map(len, answers)) < sum(array.nbytes for array in arrays):
            status = self.process.wait()
            self.close()
            pytest.fail(f"the kernel died with status {status} on {count} elements: {kernel.body}")
        return [np.frombuffer(answer, array.dtype) for answer, array in zip(answers, arrays, strict=True)]

    def apply(self, kernel: Kernel, *inputs: np.ndarray) -> list[np.ndarray]:
        """The outputs of an `elementwise` kernel."""
        size = len(inputs[0])
        padded = -(-size // MOST_LANES) * MOST_LANES
        outputs = [np.zeros(padded, DTYPES[c_type]) for c_type in kernel.types[len(inputs) :]]
        arrays = self.call(kernel, [*(np.resize(array, padded) for array in inputs), *outputs], padded)
        return [array[:size] for array in arrays[len(inputs) :]]


def assert_identical(actual: np.ndarray, expected: np.ndarray, what: str = "") -> None:
    """Equal, with zeros of the same sign; any NaN matches any other."""
    np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)
    if expected.dtype.kind == "f":
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]), f"sign of zero: {what}")
