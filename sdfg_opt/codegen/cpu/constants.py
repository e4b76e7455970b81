"""The numbers that steer CPU schedules. They change speed and the order of sums, never what is computed."""

import dataclasses

from sdfg_opt.transformations.vectorization import WIDEST


@dataclasses.dataclass(frozen=True)
class CpuConstants:
    widest_vector: int = WIDEST["cpu"]
    """In lanes. A tile's columns are a multiple of it, so that only a row's last vector is partial."""

    # Tiles in general.
    tile_columns: int = 1 << 14
    tile_elements: int = 1 << 13
    """Short rows are grouped into tiles of this size."""
    transposed_rows: int = 32
    transposed_columns: int = 128
    """A tile of a transposed operand stays in the first-level cache."""
    rows_for_whole_sums: int = 32
    """From this many rows on there is work for all threads, so the sum of a row is not split."""

    # Tiles that sum columns.
    summed_columns: int = 4096
    """The running totals of so many columns stay in the first-level cache."""
    short_run: int = 64
    long_run: int = 256
    """How many terms a tile adds to one running total. The long run is for sums over several dimensions."""
    terms_for_long_runs: int = 4096
    most_taps: int = 64
    """A tile takes all taps of a window up to this size, since they read the same elements."""
    fewest_tiles: int = 8
    row_kernel_tiles: int = 16
    """A row kernel that also sums columns is cut into at least so many tiles."""

    # Scatters.
    fewest_scatter_tiles: int = 32
    """With fewer tiles that threads can share, they divide the result's rows or its columns among them."""
    shortest_owned_row: int = 32
    """Skipping a shorter row costs about as much as adding it."""
    scalar_scatter_cost: int = 12
    """If each element has a place of its own and a value that costs less, taking the lanes apart outweighs vectors."""

    # Memory.
    streaming_bytes: int = 12 << 20
    """An output of this size would not stay in the cache for its reader, so it bypasses the cache."""
    swept_bytes: int = 2 << 20
    """A matrix of this size that multiplies a vector comes from beyond the second-level cache."""
    swept_columns: int = 8192
    swept_tiles: int = 16
    """Its rows stay whole up to this length, and make so many tiles, so that a thread reads one run of memory."""
    stash_bytes: int = 256 << 10
    """What stays in the second-level cache beside the row itself."""
    least_stash: int = 1024
    """In elements, for a row of symbolic length."""
    stash_from_cost: int = 12
    """A value that costs this much is kept for a row's later passes."""

    # The alternatives that `tune` tries.
    tile_factor: int = 4
    unroll_factors: tuple[int, ...] = (2, 4)


CPU = CpuConstants()
