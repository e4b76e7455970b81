"""One kernel launch, checked and laid out ahead of time. The driver and the tests' emulator both take it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field

from sdfg_opt.errors import DeviceError

# The limits that every supported architecture and driver share, for a one-dimensional grid and block.
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_ARGUMENT_BYTES = 4096

_SIZE_FORMATS = {32: "i", 64: "q"}


@dataclass(frozen=True)
class Launch:
    """A kernel with its grid and sizes: all but the addresses. It never changes, so threads may share it.

    The kernel takes one pointer for each of `extents`, the bytes that it may touch from there on,
    and then `sizes` as signed integers of `index_bits` bits.
    """

    kernel: str
    blocks: int
    threads: int
    extents: tuple[int, ...]
    sizes: tuple[int, ...]
    index_bits: int
    _format: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not 0 <= self.blocks <= MAX_BLOCKS:
            raise self._error(f"{self.blocks} blocks are outside 0 to {MAX_BLOCKS}", "Split the tensors into parts")
        if not 1 <= self.threads <= MAX_THREADS:
            raise self._error(f"{self.threads} threads are outside 1 to {MAX_THREADS}", "Choose another block size")
        if self.index_bits not in _SIZE_FORMATS:
            raise self._error(f"there are no {self.index_bits}-bit indices", "Use 32 or 64 bits")
        if any(extent < 0 for extent in self.extents):
            raise self._error(f"the extents {self.extents} include a negative one", "Check the sizes of its arrays")
        limit = 2 ** (self.index_bits - 1)
        for size in self.sizes:
            if not -limit <= size < limit:
                raise self._error(
                    f"the size {size} does not fit {self.index_bits}-bit indices", "Compile the module for this shape"
                )
        # Pointers come first, so every argument is aligned without padding. The driver wants none at the end.
        layout = f"<{len(self.extents)}Q{len(self.sizes)}{_SIZE_FORMATS[self.index_bits]}"
        if (length := struct.calcsize(layout)) > MAX_ARGUMENT_BYTES:
            raise self._error(f"its arguments take {length} bytes of {MAX_ARGUMENT_BYTES}", "Fuse fewer operators")
        object.__setattr__(self, "_format", layout)

    def pack(self, pointers: Sequence[int]) -> bytes:
        """The kernel's arguments as they lie in its parameter space."""
        try:
            return struct.pack(self._format, *pointers, *self.sizes)
        except struct.error as error:
            raise self._error(
                f"it takes {len(self.extents)} addresses, not {list(pointers)}", "Pass one for each extent"
            ) from error

    def _error(self, cause: str, remedy: str) -> DeviceError:
        return DeviceError(f"The CUDA kernel {self.kernel} cannot be launched: {cause}. {remedy}.")
