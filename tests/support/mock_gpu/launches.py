"""Runs in the emulator what our launcher hands to the mock driver."""

import ctypes
import dataclasses
import functools
import hashlib
import struct
import threading
from pathlib import Path

import torch

from sdfg_opt.runtime.cuda_driver import CudaModule
from sdfg_opt.runtime.cuda_stretch import CudaStretch
from sdfg_opt.runtime.targets import CudaTarget
from tests.support.emulator import EmulatedModule
from tests.support.mock_gpu import device

_SECTION_TABLE_AT = struct.Struct("<40xQ")
_current = threading.local()


def _source_file(image: bytes) -> Path:
    """Other processes of the run may load the same machine code."""
    return device.FOLDER / f"{hashlib.sha256(image).hexdigest()}.cu"


@functools.cache
def _emulated(image: bytes) -> EmulatedModule:
    return EmulatedModule(_source_file(image).read_text())


def _launched(image, image_bytes, name, index, blocks, threads, stream, arguments, argument_bytes):
    # The driver is not told the extents of the buffers, which the emulator checks accesses against.
    launch = next(_current.launches)
    words = struct.unpack(
        f"<{len(launch.extents)}Q{len(launch.sizes)}{'i' if launch.index_bits == 32 else 'q'}",
        ctypes.string_at(arguments, argument_bytes),
    )
    pointers, sizes = words[: len(launch.extents)], words[len(launch.extents) :]
    for position, (pointer, extent) in enumerate(zip(pointers, launch.extents, strict=True)):
        assert not extent or device.owner(pointer) == index, f"Argument {position} is no memory of cuda:{index}."
    assert stream == torch.cuda.current_stream(index).cuda_stream, "The launch is not on PyTorch's current stream."
    launch = dataclasses.replace(launch, kernel=name.decode(), blocks=blocks, threads=threads, sizes=sizes)
    module = _emulated(ctypes.string_at(image, image_bytes))
    device.submit(stream, lambda: module.launch(launch, [pointer + device.DISTANCE for pointer in pointers]))


def install() -> None:
    compile_source, launch_kernel, launch_stretch = CudaTarget.compile, CudaModule.launch, CudaStretch.__call__

    def compile_and_keep(self, source):
        files = compile_source(self, source)
        (end,) = _SECTION_TABLE_AT.unpack_from(files["cubin"])
        partial = device.FOLDER / f"{threading.get_native_id()}.partial"
        partial.write_text(source)
        partial.replace(_source_file(files["cubin"][:end]))
        return files

    def note_and_launch(self, launch, pointers):
        _current.launches = iter([launch])
        launch_kernel(self, launch, pointers)

    def note_and_launch_all(self, addresses):
        _current.launches = (launch for launch, _ in self.launches)
        launch_stretch(self, addresses)

    CudaTarget.compile, CudaModule.launch, CudaStretch.__call__ = compile_and_keep, note_and_launch, note_and_launch_all
    address, count = ctypes.c_size_t, ctypes.c_uint
    types = address, address, ctypes.c_char_p, ctypes.c_int, count, count, address, address, address
    device.answer("launch", _launched, *types)
