"""The numbers that steer CUDA schedules. They change speed and the order of sums, never what is computed."""

import dataclasses

from sdfg_opt.runtime.plan import BLOCK
from sdfg_opt.transformations.vectorization import WIDEST


@dataclasses.dataclass(frozen=True)
class CudaConstants:
    block: int = BLOCK
    warp: int = 32
    widest_vector: int = WIDEST["cuda"]
    registers: int = 1 << 16
    """Of a multiprocessor."""
    most_registers: int = 128
    """Of a thread, outside tiled scopes."""
    largest_block: int = 512
    smallest_block: int = 64
    """A multiprocessor holds 32 blocks, so smaller ones would leave it short of threads."""
    banks: int = 32

    # Sums of rows.
    vectors_per_thread: int = 4
    """A row gets more than a warp only if each thread still has about so many vectors."""
    most_vectors_per_thread: int = 8
    """Where a row's sum is split, a block's share of it."""
    rows_for_whole_sums: int = 512
    """From this many rows on there are enough blocks, so the sum of a row is not split."""
    held_registers: int = 64
    """What a thread may spend on its part of a row and on its sums of columns."""
    fetched_registers: int = 32
    """What it may spend on a batch of a row that is too long to hold."""
    interleaved_rows: int = 8
    """So many floats are one sector."""

    # Sums of columns.
    terms_per_thread: int = 16
    most_terms_per_thread: int = 64
    """Up to so many terms need no tiers."""
    column_blocks: int = 1024
    """A thread takes more terms than `terms_per_thread` only while so many blocks remain."""
    narrowest_group: int = 8
    """So many vectors are one cache line."""
    hoisted_registers: int = 32
    long_run: int = 256
    """A tile spans two summed dimensions if the inner one has at most half so many terms."""
    row_kernel_blocks: int = 256
    """A row kernel that also sums columns gives a thread several rows only while so many blocks remain."""

    # Transposes.
    square: int = 32
    """The side of a tile. Either axis must have at least half so many elements."""
    square_bytes: int = 40 << 10
    """The shared memory for all of a kernel's transposed operands."""

    # Small maps that run inside another kernel.
    prologue_cost: int = 48
    prologue_loads: int = 8
    """The most that a thread computes and loads for each vector, on behalf of maps over the rows."""
    prologue_ratio: int = 16
    """How many times smaller than its reader such a map is."""
    most_shares: int = 1 << 14
    most_finished: int = 1 << 15
    """One kernel finishes reductions with up to so many partial results for an element, and so many elements."""

    many_loads: int = 12
    """A tiled scope with more loads and running totals than this may take the registers of two blocks."""
    unroll_factors: tuple[int, ...] = (2, 4)
    """The alternatives that `tune` tries."""
    blocks_with_locals: int = 256
    """The most blocks of a tiled scope, each of which has its own local arrays."""
    shared_bytes: int = 24 << 10
    """How much shared memory the local arrays of a recurrence may take."""

    # Tiles in the registers of four warps.
    widest_fragment: int = 128
    piece_of_wide_operands: int = 64
    registers_for_fragments: int = 192
    """Of a thread's 255."""
    panel_bytes: int = 36 << 10
    static_shared_bytes: int = 47 << 10
    """A kernel may declare 48 KiB, of which its reductions need a little."""


CUDA = CudaConstants()
