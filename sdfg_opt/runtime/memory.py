"""Large CPU tensors without the page faults.

The system allocator gives a large block back at once, and takes a fault per page on the next one: ten times what a
fused kernel costs. So such blocks are kept, up to a bound, and used again once nothing else refers to them. A result
gets a block only if that cannot be told from a new storage of exactly its size.
"""

import collections
import ctypes
import mmap
import sys
import threading
import weakref

import torch
from torch import Tensor

from sdfg_opt import platforms, torch_private

POOLED_FROM = 1 << 18
_HUGE_PAGE = 2 << 20
_CHECKS_PER_REQUEST = 16
"""How many blocks a request checks for having fallen out of use, on average."""


def _default_limit() -> int:
    """An eighth of the machine's memory, and at most 4 GiB."""
    return min((platforms.physical_memory() or 0) // 8, 4 << 30)


def size_class(size: int) -> int:
    """The size rounded up to one of eight steps per doubling."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


def _advise_huge_pages(storage: torch.UntypedStorage) -> None:
    start = -(-storage.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        # Only a hint, so a refusal does not matter.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


class _Block:
    def __init__(self, size: int, home: "_Bin") -> None:
        self.storage, self.size, self.home = torch.UntypedStorage(size, device="cpu"), size, home
        self._own_references = sys.getrefcount(self.storage)
        _advise_huge_pages(self.storage)

    def is_free(self) -> bool:
        """Whether no tensor uses the storage, and nobody else holds the storage itself."""
        unused = torch_private.storage_use_count(torch_private.storage_id(self.storage)) == 1
        return unused and sys.getrefcount(self.storage) == self._own_references

    def is_like_new(self) -> bool:
        """Whether no user has resized the storage, locked it (as NumPy does), shared it, or attached anything to it."""
        storage = self.storage
        intact = storage.nbytes() == self.size and storage.resizable() and not storage.is_shared()
        return intact and not vars(storage) and not weakref.getweakrefcount(storage)


class _Bin:
    """Blocks of about one size. Nothing reports the death of a block's last tensor, so those in use are polled."""

    def __init__(self) -> None:
        self.in_use: dict[_Block, None] = {}
        self.free: dict[int, dict[_Block, None]] = {}
        """By exact size. The last of each is the likeliest to be in the cache."""
        self._checks = 0

    def poll(self, now: bool = False) -> None:
        """Find the blocks that have become free. The more are in use the rarer it looks, so that its cost is level."""
        self._checks += _CHECKS_PER_REQUEST
        if now or self._checks >= len(self.in_use):
            self._checks = 0
            for block in [block for block in self.in_use if block.is_free()]:
                del self.in_use[block]
                self.free.setdefault(block.size, {})[block] = None

    def newest(self, size: int) -> _Block:
        return next(reversed(self.free[size]))

    def remove(self, block: _Block) -> None:
        if block in self.in_use:
            del self.in_use[block]
            return
        del self.free[block.size][block]
        if not self.free[block.size]:
            del self.free[block.size]


class _Pool:
    """`limit` bounds the blocks that it knows of, in use or not, and so what it can ever keep from the system."""

    def __init__(self) -> None:
        self.limit, self.size = _default_limit(), 0
        self._by_age: collections.OrderedDict[_Block, None] = collections.OrderedDict()
        self._bins: dict[tuple[int, bool], _Bin] = collections.defaultdict(_Bin)
        self._workspaces = _Bin()
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def tensor(
        self, size: int, varies: bool, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        """A tensor on a storage of exactly `size` bytes.

        Where the size `varies` from call to call, a free block of nearly that size is given back just before the new
        one is made. So blocks do not pile up, and the system allocator can hand out the same pages again.
        """
        with self._lock:
            home = self._bins[size_class(size), varies]
            home.poll()
            if varies and home.free and size not in home.free:
                self._forget(home.newest(next(reversed(home.free))))
            return self._lend(home, size, dtype, shape, strides)

    def workspace(self, size: int) -> Tensor:
        """`size` bytes for one pass. Nothing outlives a pass there, so the largest block serves all passes."""
        with self._lock:
            home = self._workspaces
            home.poll(now=True)
            fitting = min((known for known in home.free if known >= size), default=None)
            while home.free and fitting is None:
                self._forget(home.newest(min(home.free)))
            return self._lend(home, fitting or size_class(size), torch.uint8, (size,), (1,))

    def _lend(
        self, home: _Bin, size: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Tensor:
        block = None
        if size in home.free:
            block = home.newest(size)
            self._forget(block)
            if not (block.is_free() and block.is_like_new()):
                block = None
        block = block or _Block(size, home)
        if size <= self.limit:
            self._shrink_to(self.limit - size)
            home.in_use[block] = self._by_age[block] = None
            self.size += size
        return torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape, strides)

    def _forget(self, block: _Block) -> None:
        block.home.remove(block)
        del self._by_age[block]
        self.size -= block.size

    def _shrink_to(self, size: int) -> None:
        while self.size > size:
            self._forget(next(iter(self._by_age)))

    def release(self) -> None:
        with self._lock:
            self._shrink_to(0)


POOL = _Pool()
platforms.after_fork(POOL.reset_lock)


def empty_cache() -> None:
    """Give the system back the CPU memory that is kept for large results. Tensors that are alive keep theirs."""
    POOL.release()
