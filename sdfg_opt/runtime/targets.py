"""The places where kernels run: how their source is compiled, loaded and launched."""

import ctypes
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from sdfg_opt import cache
from sdfg_opt.errors import DeviceError
from sdfg_opt.runtime import tile_check
from sdfg_opt.runtime.cuda_driver import CudaModule
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.runtime.cuda_stretch import CudaStep
from sdfg_opt.runtime.native import NativeStep
from sdfg_opt.runtime.plan import BLOCK, NARROW_REACH, THREADED_FROM
from sdfg_opt.toolchain import cpu, cuda


@dataclasses.dataclass(frozen=True)
class Grid:
    """A kernel step with its sizes known."""

    kernel: str
    label: str
    extents: tuple[int, ...]
    sizes: tuple[int, ...]
    work: int
    blocks: int
    reach: int
    block: int = BLOCK
    threaded_from: int = THREADED_FROM


Launcher = Callable[[Sequence[int]], None]
"""Runs a kernel on the addresses of its buffers."""
Files = dict[str, bytes]


class Target(Protocol):
    @property
    def kind(self) -> str:
        """`cpu` or `cuda`."""

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""

    @property
    def vector_bytes(self) -> int: ...

    @property
    def has_fast_tiles(self) -> bool:
        """Whether our own products can keep up with the libraries'."""

    def identity(self) -> str:
        """All that machine code depends on besides its source."""

    def compile(self, source: str) -> Files: ...

    def load(self, files: Files) -> Callable[[Grid], Launcher]: ...


@dataclasses.dataclass(frozen=True)
class CpuTarget:
    kind = "cpu"
    device = torch.device("cpu")
    has_fast_tiles = True

    @property
    def vector_bytes(self) -> int:
        return cpu.vector_bytes()

    def identity(self) -> str:
        return cpu.identity()

    def compile(self, source: str) -> Files:
        return {"library": cpu.compile_library(source)}

    def load(self, files: Files) -> Callable[[Grid], Launcher]:
        return functools.partial(_cpu_launcher, cpu.load_library(files["library"]))


def _cpu_launcher(library: ctypes.CDLL, grid: Grid) -> Launcher:
    return NativeStep(library, grid.kernel, grid.label, grid.work >= grid.threaded_from, len(grid.extents), grid.sizes)


@dataclasses.dataclass(frozen=True)
class CudaTarget:
    architecture: str
    device: torch.device
    kind = "cuda"
    vector_bytes = 16

    @property
    def has_fast_tiles(self) -> bool:
        return int(self.architecture.strip("sm_af")) >= 80

    def identity(self) -> str:
        return f"{self.architecture} {cuda.identity()}"

    def compile(self, source: str) -> Files:
        binary = cuda.compile_cuda(source, self.architecture)
        texts = {"ptx": binary.ptx.encode(), "report": binary.report.encode()}
        if "mma.sync" in binary.ptx:
            texts["source"] = source.encode()
        return {"cubin": binary.cubin, **texts} if binary.cubin else texts

    def load(self, files: Files) -> Callable[[Grid], Launcher]:
        """Kernels that use tensor cores keep their source, for a device that fails the check of the tile."""
        if "source" in files and not _passes_tile_check(self):
            files = _built(tile_check.PLAIN_TILE + files["source"].decode(), self)
        module = CudaModule.of(files, self.device)
        return lambda grid: CudaStep(module, cuda_launch(grid))


def _built(source: str, target: CudaTarget) -> Files:
    return cache.cached(cache.key(source, target.identity()), lambda: target.compile(source))


@functools.cache
def _passes_tile_check(target: CudaTarget) -> bool:
    return tile_check.passes(CudaModule.of(_built(tile_check.source(), target), target.device), target.device)


def cuda_launch(grid: Grid) -> Launch:
    bits = 32 if grid.reach < NARROW_REACH else 64
    return Launch(f"{grid.kernel}_{bits}", grid.blocks, grid.block, grid.extents, grid.sizes, bits)


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return CpuTarget()
    return CudaTarget("sm_{}{}".format(*torch.cuda.get_device_capability(device)), device)


def target_named(name: str) -> Target:
    if name == "cpu":
        return CpuTarget()
    if not (found := re.fullmatch(r"cuda:(sm_\d+[af]?)", name)):
        raise DeviceError(
            f'There is no target {name!r}. Use "cpu", or "cuda:" and an architecture, as in "cuda:sm_90".'
        )
    return CudaTarget(found[1], torch.device("cuda"))
