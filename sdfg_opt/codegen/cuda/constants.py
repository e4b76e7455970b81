"""The numbers that steer CUDA schedules. They change speed and the order of sums, never what is computed."""

import dataclasses

from sdfg_opt.runtime.plan import BLOCK
from sdfg_opt.transformations.vectorization import WIDEST


@dataclasses.dataclass(frozen=True)
class CudaConstants:
    block: int = BLOCK
    warp: int = 32
    widest_vector: int = WIDEST["cuda"]

    # Sums of rows.
    vectors_per_thread: int = 4
    """A row gets more than a warp only if each thread still has about so many vectors."""
    most_vectors_per_thread: int = 8
    """Where a row's sum is split, a block's share of it."""
    rows_for_whole_sums: int = 512
    """From this many rows on there are enough blocks, so the sum of a row is not split."""

    # Sums of columns.
    terms_per_thread: int = 16
    long_run: int = 256
    """A tile spans two summed dimensions if the inner one has at most half so many terms."""
    row_kernel_blocks: int = 256
    """A row kernel that also sums columns gives a thread several rows only while so many blocks remain."""

    many_loads: int = 12
    """A kernel with more loads and running totals than this may take the registers of two blocks."""
    unroll_factors: tuple[int, ...] = (2, 4)
    """The alternatives that `tune` tries."""
    blocks_with_locals: int = 256
    """The most blocks of a tiled scope, each of which has its own local arrays."""
    shared_bytes: int = 24 << 10
    """How much shared memory the local arrays of a recurrence may take."""


CUDA = CudaConstants()
