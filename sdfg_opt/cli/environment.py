"""`sdfg-opt info`: reports what this machine has and lacks. It imports neither DaCe nor ONNX, which may be missing."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate

from sdfg_opt import cache
from sdfg_opt.errors import BuildError, SdfgOptError
from sdfg_opt.toolchain import cpu, cuda

_NEEDED = "Nothing can be compiled without it. Install sdfg-opt again, with its dependencies."


def version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


def builds(usage: cache.Usage) -> str:
    return f"{usage.count} build{'' if usage.count == 1 else 's'} ({usage.bytes / 2**20:.1f} MiB)"


def cache_usage() -> str:
    usage = cache.usage()
    return f"{builds(usage)} in {usage.folder}, which may grow to {usage.limit / 2**20:.0f} MiB"


def _package(name: str, advice: str) -> Callable[[], str]:
    def version() -> str:
        if importlib.util.find_spec(name.replace("-", "_")) is None:
            raise SdfgOptError(f"It is not installed. {advice}")
        return version_of(name)

    return version


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = found[1] if found else name
    return f"{name}; {8 * cpu.vector_bytes()}-bit vectors; threads: {torch.get_num_threads()}"


def _cpp_compiler() -> str:
    """The C++ compiler's version and path.

    It must build a probe with our flags, which finds an old release and a missing OpenMP.
    """
    command = cpu.find_compiler()
    banner = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace", timeout=30)
    name = f"{banner.stdout.partition(chr(10))[0]} at {shutil.which(command[0])}"
    if importlib.util.find_spec("dace") is not None:
        try:
            cpu.load_library(cpu.compile_library(cpu.PROBE))
        except BuildError as error:
            raise BuildError(f"{name.strip()} does not work. {error}") from None
    return name


def _gpus() -> str:
    if not torch.cuda.is_available():
        return "none that PyTorch sees" if torch.version.cuda else "none; this build of PyTorch has no CUDA"
    if torch.version.hip:
        raise SdfgOptError("This build of PyTorch is for AMD's GPUs, for which there are no kernels.")
    if importlib.util.find_spec("cuda") is None or importlib.util.find_spec("cuda.bindings") is None:
        raise SdfgOptError("Kernels are launched through cuda-bindings. Run `pip install cuda-bindings`.")
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "\n".join(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in devices)


def _cuda_compiler() -> str:
    try:
        return cuda.identity().partition(" --")[0]
    except BuildError as error:
        raise BuildError(f"{error} Only GPUs need it.") from None


def describe() -> str:
    """Run all checks, and return a table of them followed by what is missing."""
    checks: dict[str, Callable[[], str]] = {
        "sdfg-opt": lambda: version_of("sdfg-opt"),
        "Python": lambda: f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "PyTorch": lambda: torch.__version__,
        "DaCe": _package("dace", _NEEDED),
        "ONNX": _package("onnx", _NEEDED),
        "ONNX Runtime": _package("onnxruntime", "`verify` and `bench` can use it: `pip install onnxruntime`."),
        "OpenBLAS": _package("scipy-openblas32", "PyTorch multiplies in its place. Install sdfg-opt again."),
        "Processor": _processor,
        "C++ compiler": _cpp_compiler,
        "GPU": _gpus,
        "CUDA compiler": _cuda_compiler,
        "Cache": cache_usage,
    }
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        del checks["OpenBLAS"]
    rows, missing = [], []
    for name, check in checks.items():
        try:
            rows.append((name, check()))
        except (RuntimeError, OSError, ValueError, subprocess.SubprocessError) as error:
            rows.append((name, "see below"))
            missing.append(f"  {name}: {error}")
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    return "\n".join([table, "", "Missing or broken:" if missing else "Nothing is missing.", *missing])
