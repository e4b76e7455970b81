"""Large CPU tensors without the page faults.

The system allocator gives a large block back at once, and takes a fault per page on the next one: ten times what a
fused kernel costs. So such blocks are kept, up to a bound, and used again once nothing else refers to them.
"""

import ctypes
import mmap
import sys
import threading

import torch
from torch import Tensor

from sdfg_opt import platforms, torch_private

POOLED_FROM = 1 << 18
_HUGE_PAGE = 2 << 20


def _default_limit() -> int:
    """An eighth of the machine's memory, and at most 4 GiB."""
    return min((platforms.physical_memory() or 0) // 8, 4 << 30)


def size_class(size: int) -> int:
    """Eight classes per doubling let sizes that vary from call to call share blocks."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


def _advise_huge_pages(storage: torch.UntypedStorage) -> None:
    start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        # Only a hint, so a refusal does not matter.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class _Block:
    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device="cpu")
        self.size, self.address, self.last_use = size, self.storage.data_ptr(), 0
        self._own_references = sys.getrefcount(self.storage)
        _advise_huge_pages(self.storage)

    def is_free(self) -> bool:
        """No tensor uses the storage, and nobody else holds the storage itself."""
        unused = torch_private.storage_use_count(torch_private.storage_id(self.storage)) == 1
        return unused and sys.getrefcount(self.storage) == self._own_references

    def is_intact(self) -> bool:
        """Resizing it or moving it to shared memory gives it other memory."""
        return (self.storage.data_ptr(), self.storage.nbytes()) == (self.address, self.size)


class _Pool:
    """`limit` bounds the blocks that it knows of, in use or not, and so what it can ever keep from the system."""

    def __init__(self) -> None:
        self.limit = _default_limit()
        self._blocks: dict[int, list[_Block]] = {}
        self._workspaces: set[int] = set()
        self.size = self._clock = 0
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def tensor(self, size: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        with self._lock:
            self._clock += 1
            # The block used last is the likeliest to be in the cache.
            blocks = self._blocks.get(size, ())
            block = next((block for block in reversed(blocks) if block.is_free() and block.is_intact()), None)
            if block is not None:
                self._forget(block)
            else:
                block = _Block(size)
                self._shrink_to(self.limit - size)
            if size <= self.limit:
                self._blocks.setdefault(size, []).append(block)
                self.size += size
            block.last_use = self._clock
            return torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape, strides)

    def workspace(self, size: int) -> Tensor:
        """Nothing outlives a pass in its workspace, so the largest serves all passes, forward and backward."""
        with self._lock:
            free = [block for known in self._workspaces for block in self._blocks.get(known, ()) if block.is_free()]
            fitting = min((block.size for block in free if block.size >= size), default=None)
            while free and fitting is None:
                self._forget(free.pop())
            # The odd byte keeps results from taking the block.
            size = fitting or size_class(size) + 1
            self._workspaces = {size, *(known for known in self._workspaces if self._blocks.get(known))}
        return self.tensor(size, torch.uint8, (size - 1,), (1,))

    def _forget(self, block: _Block) -> None:
        self._blocks[block.size].remove(block)
        self.size -= block.size

    def _shrink_to(self, size: int) -> None:
        if 0 <= size < self.size:
            for block in sorted((b for blocks in self._blocks.values() for b in blocks), key=lambda b: b.last_use):
                if self.size > size:
                    self._forget(block)

    def release(self) -> None:
        with self._lock:
            self._shrink_to(0)


POOL = _Pool()
platforms.after_fork(POOL.reset_lock)


def empty_cache() -> None:
    """Give the system back the CPU memory that is kept for large results. Tensors that are alive keep theirs."""
    POOL.release()
