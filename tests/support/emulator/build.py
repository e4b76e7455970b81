"""Builds the host program, once for all test processes, and a library of kernels for each source."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from sdfg_opt.toolchain.emulation import HOST_FLAGS, KERNEL_FLAGS, SOURCES, with_exports

_HERE = Path(__file__).parent

# The scheduler is not instrumented, only linked to the sanitizers. Their older versions may crash in a
# position-independent program, on kernels that randomize many address bits.
_HOST_COMPILE_FLAGS = (*HOST_FLAGS, "-fno-pie", "-r", "-nostdlib")
_HOST_LINK_FLAGS = ("-fsanitize=address,undefined", "-no-pie", "-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl")

_KERNEL_FLAGS = (
    *KERNEL_FLAGS,
    "-g1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    # These cost much compile time, and a wild pointer is caught when it is used.
    "-fno-sanitize=null,pointer-overflow,vptr",
    # The sanitizer does not know the fibers' stacks. Indices of local arrays are checked against their bounds.
    "--param=asan-stack=0",
    "-fno-sanitize-address-use-after-scope",
)


class EmulatorError(Exception):
    """The source did not compile, or a kernel did something that is wrong on a GPU."""


@functools.cache
def host_program() -> Path:
    """The path of the host program, which is kept in the temporary folder under a hash of its ingredients."""
    ingredients = [path.read_text() for path in (_HERE / "host.cpp", *sorted(SOURCES.iterdir()))]
    ingredients += [*_HOST_COMPILE_FLAGS, *_HOST_LINK_FLAGS, _run_compiler("--version")]
    folder = Path(tempfile.gettempdir(), f"sdfg-opt-emulator-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise EmulatorError(f"{folder} belongs to another user. Remove it, or set TMPDIR.")
    program = folder / hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:16]
    with FileLock(program.with_suffix(".lock")):
        if not program.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                objects, linked = Path(scratch, "host.o"), Path(scratch, "host")
                _run_compiler(*_HOST_COMPILE_FLAGS, _HERE / "host.cpp", SOURCES / "scheduler.cpp", "-o", objects)
                _run_compiler(objects, *_HOST_LINK_FLAGS, "-o", linked)
                linked.rename(program)
    return program


def build_library(source: str, folder: Path) -> Path:
    """Compiles the source as it is, after the stand-in for CUDA and before an entry point for each kernel."""
    path, library = folder / "kernels.cu", folder / "kernels.so"
    path.write_text(with_exports(source))
    _run_compiler(*_KERNEL_FLAGS, "-x", "c++", path, "-o", library)
    return library


def _run_compiler(*arguments: str | Path) -> str:
    result = subprocess.run(["g++", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise EmulatorError(f"g++ failed:\n{result.stderr}")
    return result.stdout
