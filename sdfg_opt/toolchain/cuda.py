"""Compiles CUDA source for one architecture, with or without a GPU: by NVRTC, or by nvcc where that is missing."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sdfg_opt.errors import BuildError, ToolchainError

_HEADERS = Path(__file__).parent.parent / "include" / "cuda"
_SOURCE_NAME = "kernels.cu"

# Contracting a * b + c would make results depend on what was fused. The rest are defaults that we rely on.
_FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_REPORT_FLAG = "--ptxas-options=-v"
_EMBEDDED = {53, 62, 72, 87, 101}
"""Jetson's architectures, which share no machine code with the others of their major version."""


@dataclass(frozen=True)
class CudaBinary:
    """Machine code, the PTX it was assembled from, and ptxas' account of registers, spills and shared memory."""

    cubin: bytes
    ptx: str
    report: str


def prelude() -> str:
    """A kernel source is this followed by the kernels."""
    return expanded("prelude.cuh")


@functools.cache
def expanded(header: str) -> str:
    """A header as one text with no includes."""
    seen = set()

    def expand(path: Path) -> str:
        if path.name in seen:
            return ""
        seen.add(path.name)
        text = path.read_text(encoding="utf-8").replace("#pragma once\n", "")
        return re.sub(r'^#include "(.+)"\n', lambda name: expand(path.parent / name[1]), text, flags=re.MULTILINE)

    return expand(_HEADERS / header)


def compile_cuda(source: str, architecture: str) -> CudaBinary:
    """Compiles a self-contained source for an architecture such as "sm_90".

    One that the compiler does not know gets the nearest older one's code. Machine code serves only within a major
    version, so beyond it the cubin is empty, and the driver must assemble the PTX.
    """
    compiler = _compiler()
    # A suffix, as in sm_90a, asks for more instructions of a listed architecture.
    if re.sub(r"[af]$", "", architecture) in compiler.architectures:
        return compiler.compile(source, architecture)
    known = set(map(_number, compiler.architectures)) - _EMBEDDED
    older = [number for number in known if 0 < number < _number(architecture)]
    if not older:
        raise ToolchainError(
            f"{compiler.name} does not know the architecture {architecture!r}. Choose one of "
            f"{', '.join(compiler.architectures)}, or install a CUDA release that supports this GPU."
        )
    binary = compiler.compile(source, f"sm_{max(older)}")
    is_compatible = max(older) // 10 == _number(architecture) // 10 and _number(architecture) not in _EMBEDDED
    return binary if is_compatible else replace(binary, cubin=b"")


def _number(architecture: str) -> int:
    """90 for "sm_90", and 0 for a name of any other form."""
    return int(found[1]) if (found := re.fullmatch(r"sm_(\d+)", architecture)) else 0


def identity() -> str:
    """The compiler, its version and its flags, for cache keys."""
    compiler = _compiler()
    return " ".join((compiler.name, *compiler.flags))


class _Nvrtc:
    def __init__(self) -> None:
        from cuda.bindings import nvrtc

        self._api = nvrtc
        version = tuple(self._call("nvrtcVersion"))
        self.name = "NVRTC {}.{}".format(*version)
        self.architectures = [f"sm_{number}" for number in self._call("nvrtcGetSupportedArchs")[0]]
        # NVRTC 12 otherwise takes a generic lambda in a kernel for a host function.
        self.flags = [*_FLAGS, "--device-as-default-execution-space"]
        if version >= (12, 9):
            # NVRTC's own cache starts the driver, and a hit in it skips ptxas and so the report.
            self.flags.append("--no-cache")

    def compile(self, source: str, architecture: str) -> CudaBinary:
        options = [flag.encode() for flag in (*self.flags, _REPORT_FLAG, f"--gpu-architecture={architecture}")]
        (program,) = self._call("nvrtcCreateProgram", source.encode(), _SOURCE_NAME.encode(), 0, [], [])
        try:
            (status,) = self._api.nvrtcCompileProgram(program, len(options), options)
            log = self._text(program, "ProgramLog")
            if status != self._api.nvrtcResult.NVRTC_SUCCESS:
                raise _rejection(self.name, architecture, f"{status.name}\n{log}")
            return CudaBinary(self._output(program, "CUBIN"), self._text(program, "PTX"), log)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _output(self, program: Any, kind: str) -> bytes:
        (size,) = self._call(f"nvrtcGet{kind}Size", program)
        # The bindings fill a bytes object in place. Python shares those of one byte, which hold just a terminator.
        if size <= 1:
            return b""
        output = bytes(size)
        self._call(f"nvrtcGet{kind}", program, output)
        return output

    def _text(self, program: Any, kind: str) -> str:
        return self._output(program, kind).rstrip(b"\0").decode(errors="replace")

    def _call(self, function: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(self._api, function)(*arguments)
        if status != self._api.nvrtcResult.NVRTC_SUCCESS:
            raise ToolchainError(f"{function} failed with {status.name}. Reinstall NVRTC and cuda-bindings.")
        return results


class _Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        self.flags = list(_FLAGS)
        version = self._query("--version")
        release = re.search(r"\bV(\d[\d.]*)", version)
        self.name = f"nvcc {release[1] if release else version}"
        self.architectures = self._query("--list-gpu-code").split()

    def compile(self, source: str, architecture: str) -> CudaBinary:
        with tempfile.TemporaryDirectory(prefix="sdfg-opt-") as name:
            folder = Path(name)
            (folder / _SOURCE_NAME).write_text(source, encoding="utf-8")
            log = ""
            for step in (("--ptx", _SOURCE_NAME), ("--cubin", _REPORT_FLAG, "kernels.ptx")):
                result = self._run(*self.flags, f"--gpu-architecture={architecture}", *step, folder=folder)
                log += result.stdout
                if result.returncode:
                    raise _rejection(self.name, architecture, log)
            return CudaBinary((folder / "kernels.cubin").read_bytes(), (folder / "kernels.ptx").read_text(), log)

    def _query(self, option: str) -> str:
        result = self._run(option)
        if result.returncode:
            raise ToolchainError(f"`{self._path} {option}` failed. Install CUDA 12 or later.\n{result.stdout}")
        return result.stdout

    def _run(self, *arguments: str, folder: Path | None = None) -> subprocess.CompletedProcess[str]:
        command = [self._path, *arguments]
        try:
            return subprocess.run(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
            )
        except OSError as error:
            raise ToolchainError(f"{self._path} cannot be run: {error}. Reinstall the CUDA toolkit.") from error


@functools.cache
def _compiler() -> _Nvrtc | _Nvcc:
    try:
        return _Nvrtc()
    except (ImportError, OSError, RuntimeError) as error:  # The bindings raise the last for a missing library.
        toolkit = os.environ.get("CUDA_HOME")
        nvcc = shutil.which("nvcc") or (toolkit and shutil.which("nvcc", path=Path(toolkit, "bin")))
        if nvcc:
            return _Nvcc(os.path.abspath(nvcc))
        raise ToolchainError(
            f"There is no CUDA compiler: NVRTC did not load ({error}), and nvcc is neither on PATH nor in CUDA_HOME. "
            "Install a CUDA build of PyTorch, or run `pip install 'sdfg-opt[cuda]'`."
        ) from error


def _rejection(compiler: str, architecture: str, log: str) -> BuildError:
    return BuildError(
        f"{compiler} rejected the generated code for {architecture}. If a hook or a registered operator wrote the "
        f"lines below, correct it; otherwise please report this as a bug in sdfg-opt.\n{log}"
    )
