"""The emulated counterpart of `CudaModule`."""

import ctypes
import os
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sdfg_opt.runtime.cuda_launch import Launch
from tests.support.emulator.build import EmulatorError, build_library
from tests.support.emulator.child import Child

_DESCRIBE, _LAUNCH = 0, 1

# Caches keep hundreds of modules alive, so only those launched last keep their process and its pipes.
MAX_CHILDREN = 16
_children: dict[Path, Child] = {}
_lock = threading.Lock()


@dataclass
class _Buffer:
    """A range of the caller's memory that becomes one allocation in the child, and the arguments that point into it."""

    start: int
    end: int
    written: bool
    arguments: list[int]


class EmulatedModule:
    """The kernels of one CUDA source, run on host memory. A fault raises `EmulatorError` and changes no memory."""

    def __init__(self, source: str) -> None:
        folder = Path(tempfile.mkdtemp(prefix="sdfg-opt-kernels-"))
        weakref.finalize(self, _discard, folder, os.getpid())
        self._library = build_library(source, folder)
        self._descriptions: dict[str, tuple[str, int]] = {}

    def launch(self, launch: Launch, pointers: Sequence[int]) -> None:
        if launch.blocks == 0:
            return
        arguments = launch.pack(pointers)
        with _lock:
            child = _take_child(self._library)
            try:
                self._run(child, launch, arguments)
            except BaseException as error:
                # After an interrupt, too, the pipes are in no known state.
                child.close()
                error.add_note(f"While emulating {launch}")
                raise
            _children[self._library.parent] = child

    def _run(self, child: Child, launch: Launch, arguments: bytes) -> None:
        signature = self._checked_signature(child, launch)
        pointers = struct.unpack_from(f"<{len(launch.extents)}Q", arguments)
        buffers = _plan_buffers(pointers, launch.extents, signature)
        request: list[int | bytes] = [_LAUNCH, launch.kernel.encode(), launch.blocks, launch.threads, arguments]
        request.append(len(buffers))
        places: dict[int, tuple[int, int]] = {}
        for number, buffer in enumerate(buffers):
            request += [buffer.start % 16, buffer.written, ctypes.string_at(buffer.start, buffer.end - buffer.start)]
            places |= {argument: (number, pointers[argument] - buffer.start) for argument in buffer.arguments}
        child.send(*request, len(places), *(word for argument in sorted(places) for word in places[argument]))

        child.receive_word()
        for buffer in buffers:
            if buffer.written:
                result = child.receive_bytes()
                ctypes.memmove(buffer.start, result, len(result))

    def _checked_signature(self, child: Child, launch: Launch) -> str:
        if launch.kernel not in self._descriptions:
            child.send(_DESCRIBE, launch.kernel.encode())
            self._descriptions[launch.kernel] = child.receive_bytes().decode(), child.receive_word()
        signature, max_threads = self._descriptions[launch.kernel]
        if max_threads == 0:
            raise EmulatorError(f"The source has no kernel named {launch.kernel}.")
        if launch.threads > max_threads:
            raise EmulatorError(f"{launch.threads} threads exceed the kernel's launch bounds of {max_threads}.")
        expected = signature.replace("r", "p").replace("w", "p")
        given = "p" * len(launch.extents) + str(launch.index_bits // 8) * len(launch.sizes)
        if given != expected:
            raise EmulatorError(
                f"The kernel's parameters are {expected!r}, but the arguments {given!r} "
                "(p is a pointer, and a digit the bytes of a size)."
            )
        return signature


def _plan_buffers(pointers: Sequence[int], extents: Sequence[int], signature: str) -> list[_Buffer]:
    """Gives each pointer a buffer of its own, except that whatever overlaps a written range shares its buffer."""
    buffers: list[_Buffer] = []
    for argument, (start, extent) in enumerate(zip(pointers, extents, strict=True)):
        if extent and not start:
            raise EmulatorError(f"Argument {argument} is a null pointer to {extent} bytes.")
        new = _Buffer(start, start + extent, signature[argument] == "w", [argument])
        while old := next((buffer for buffer in buffers if _must_share(buffer, new)), None):
            buffers.remove(old)
            new = _Buffer(min(old.start, new.start), max(old.end, new.end), True, old.arguments + new.arguments)
        buffers.append(new)
    return buffers


def _must_share(a: _Buffer, b: _Buffer) -> bool:
    return (a.written or b.written) and max(a.start, b.start) < min(a.end, b.end)


def _take_child(library: Path) -> Child:
    if child := _children.pop(library.parent, None):
        return child
    for folder in list(_children)[: 1 - MAX_CHILDREN]:
        _end_child(folder)
    return Child(library)


def _end_child(folder: Path) -> None:
    # The garbage collector may call this at any point, so it takes no lock.
    if child := _children.pop(folder, None):
        child.close()


def _discard(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        _end_child(folder)
        shutil.rmtree(folder, ignore_errors=True)


# A forked process starts children of its own.
os.register_at_fork(after_in_child=_children.clear)
