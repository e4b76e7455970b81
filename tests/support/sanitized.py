"""Runs CPU kernels under the address sanitizer, each launch in a process of its own with buffers of exact sizes."""

import atexit
import ctypes
import dataclasses
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from sdfg_opt.runtime.targets import CpuTarget
from sdfg_opt.toolchain import cpu

# Takes a kernel's name. It reads the numbers of buffers and of sizes, the sizes, and each buffer after its length.
_MAIN = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int, char** names) {
    int64_t counts[2], arguments[256] = {2}, lengths[256];
    if (!fread(counts, 16, 1, stdin) || fread(arguments + 1 + counts[0], 8, counts[1], stdin) != counts[1]) return 99;
    for (int at = 1; at <= counts[0] && fread(lengths + at, 8, 1, stdin); ++at) {
        arguments[at] = int64_t(malloc(lengths[at]));
        if (fread((void*)arguments[at], 1, lengths[at], stdin) != lengths[at]) return 99;
    }
    const int fault = reinterpret_cast<int (*)(const int64_t*)>(dlsym(RTLD_DEFAULT, names[1]))(arguments);
    for (int at = 1; at <= counts[0]; ++at) fwrite((void*)arguments[at], 1, lengths[at], stdout);
    return fault;
}
"""
_FLAGS = (
    *(flag for flag in cpu.FLAGS if flag not in ("-O2", "-shared", "-fPIC")),
    *("-O0", "-fsanitize=address", "-fno-pie", "-no-pie", "-rdynamic"),
)


class SanitizerError(Exception):
    """The source did not compile, or a kernel touched memory that is not its own."""


def _launch(program, grid, pointers):
    before = [ctypes.string_at(pointer, length) for pointer, length in zip(pointers, grid.extents, strict=True)]
    request = struct.pack(f"{2 + len(grid.sizes)}q", len(before), len(grid.sizes), *grid.sizes)
    request += b"".join(struct.pack("q", len(data)) + data for data in before)
    environment = {"ASAN_OPTIONS": "detect_leaks=0", "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run([program, grid.kernel], input=request, capture_output=True, env=environment)
    if result.returncode:
        raise SanitizerError(f"{grid.label} ended with status {result.returncode}:\n{result.stderr.decode()[:2000]}")
    start = 0
    for pointer, data in filter(lambda pair: pair[1], zip(pointers, before, strict=True)):
        # Buffers may overlap, so only what has changed goes back.
        new, old = np.frombuffer(result.stdout, np.uint8, len(data), start), np.frombuffer(data, np.uint8)
        np.copyto(np.ctypeslib.as_array((ctypes.c_uint8 * len(data)).from_address(pointer)), new, where=new != old)
        start += len(data)


@dataclasses.dataclass(frozen=True)
class SanitizedTarget(CpuTarget):
    """Takes the CPU target's place. The sanitizer does not see masked vector instructions."""

    def identity(self):
        return f"sanitized {super().identity()}"

    def compile(self, source):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.cpp").write_text(source + _MAIN)
            headers = f"-I{cpu.HEADERS}", f"-I{cpu._dace_headers()}"
            command = ["g++", *_FLAGS, *headers, "kernels.cpp", "-ldl", "-o", "kernels"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise SanitizerError(f"g++ failed:\n{result.stderr[:4000]}")
            return {"program": Path(folder, "kernels").read_bytes()}

    def load(self, files):
        program = Path(tempfile.mkdtemp(prefix="sdfg-opt-kernels-"), "kernels")
        atexit.register(shutil.rmtree, program.parent)
        program.write_bytes(files["program"])
        program.chmod(0o700)
        return lambda grid: functools.partial(_launch, program, grid)
