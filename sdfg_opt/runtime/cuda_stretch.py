"""Steps that are CUDA kernels. A stretch of them is one call from Python, where there is a C++ compiler."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence

from sdfg_opt.errors import BuildError
from sdfg_opt.runtime.cuda_driver import CudaModule, addresses_in_driver
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.runtime.native import Place, compiled_header
from sdfg_opt.toolchain import cpu

_ANOTHER_CONTEXT, _STATUSES = -1, 65536


@dataclasses.dataclass(frozen=True)
class CudaStep:
    module: CudaModule
    launch: Launch

    def __call__(self, pointers: Sequence[int]) -> None:
        self.module.launch(self.launch, pointers)


@functools.cache
def _native_launcher() -> Callable[[bytes, bytes], int] | None:
    """The function in launching.h, or None if it cannot be built. The kernels themselves need only NVRTC."""
    try:
        function = cpu.load_library(compiled_header("launching.h")).launch_kernels
    except BuildError:
        return None
    function.restype = ctypes.c_int64
    return function


class CudaStretch:
    """Queues kernels of one module in order on PyTorch's current stream, given so many addresses."""

    def __init__(self, steps: Sequence[tuple[CudaStep, Sequence[Place]]], addresses: int) -> None:
        self._module, self._native = steps[0][0].module, _native_launcher()
        self.launches = [(step.launch, places) for step, places in steps if step.launch.blocks]
        self._pack = struct.Struct(f"{1 + addresses}q").pack
        functions = addresses_in_driver("cuCtxGetCurrent", "cuLaunchKernel")
        header = struct.pack("4Q", *functions, self._module.context, len(self.launches))
        self._program = b"".join([header, *(self._encoded(*each) for each in self.launches)])

    def _encoded(self, launch: Launch, places: Sequence[Place]) -> bytes:
        sizes = launch.pack([0] * len(places))[8 * len(places) :]
        words = [int(self._module.function(launch.kernel)), launch.blocks, launch.threads, len(places), len(sizes)]
        words += [word for place in places for word in place]
        return struct.pack(f"{len(words)}q", *words) + sizes + bytes(-len(sizes) % 8)

    def __call__(self, addresses: Sequence[int]) -> None:
        if self._native is None:
            for launch, places in self.launches:
                self._module.launch(launch, [addresses[at] + offset for at, offset in places])
            return
        call = self._pack(self._module.stream(), *addresses)
        failure = self._native(self._program, call)
        if failure == _ANOTHER_CONTEXT:
            with self._module.entered():
                failure = self._native(self._program, call)
        if failure:
            position, status = divmod(failure, _STATUSES)
            raise self._module.refusal(self.launches[position][0], status)
