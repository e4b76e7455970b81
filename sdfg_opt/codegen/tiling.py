"""How a nest is cut into tiles that threads work on alone. Each target chooses the sizes.

    for outer, row tile, column tile:      # in parallel
        for tile_axis in its rows:
            for middle:
                for vector_axis in its columns, a vector at a time

A reduction that spans tiles leaves a partial result per tile, and a further kernel reduces those. So there are no
atomics, errors grow with the logarithm of the length, and results are the same for any thread count.
"""

import dataclasses
from collections.abc import Iterable

from sdfg_opt.codegen.nests import Nest
from sdfg_opt.ir import sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK


@dataclasses.dataclass(frozen=True)
class Tiling:
    outer: tuple[Size, ...]
    tile_axis: Size
    middle: tuple[Size, ...]
    vector_axis: Size
    tile_rows: int | None
    tile_columns: int | None
    """A tile's extents on the tile axis and the vector axis. None for the whole axis."""
    unroll: int = 1
    """How many vectors one turn of the innermost loop takes."""
    streamed: frozenset[str] = frozenset()
    """On the CPU, the results that bypass the cache."""
    block: int = BLOCK
    group_size: int = 1
    """On a GPU, the threads of a group, which lie side by side on the vector axis. Each group has its own rows."""
    interleaved: bool = False
    """On a GPU, whether neighbouring threads are in different groups, since memory is contiguous across the rows."""
    batch: int = 1
    """On a GPU, how many vectors of a row a thread fetches before it works on the first."""
    holds_rows: bool = False
    """Whether one batch is a thread's whole part of a row, which then stays in registers for all passes."""
    skew: Size = 0
    """On a GPU, how many elements past an aligned address a row starts. Its first vector is shorter by so many."""
    transposes: bool = False
    """On a GPU, whether the operands that are contiguous along the tile axis go through shared memory."""


def kept_by(store: Store, nest: Nest) -> frozenset[Size]:
    """The parameters that a reduction does not sum over."""
    return store.target.symbols.intersection(nest.extents)


def extent_of(name: Size, nest: Nest) -> Size:
    return nest.extents.get(name, 1)


def tile_count(extent: Size, size: int | None) -> Size:
    return 1 if size is None else sizes.ceil_div(extent, size)


@dataclasses.dataclass(frozen=True)
class Axes:
    """The role of each parameter of a nest, and the typical sizes from which a target chooses its tiles."""

    nest: Nest
    tile_axis: Size
    middle: tuple[Size, ...]
    vector_axis: Size
    transposed: bool
    """Whether the tile axis is there because an operand is contiguous along it."""

    @classmethod
    def of(cls, nest: Nest, last: bool, long_run: int, most_taps: int = 0) -> "Axes":
        vector_axis = nest.columns[-1][0] if nest.columns else sizes.symbol("column")
        tile_axis, transposed = _tile_axis(nest, vector_axis)
        middle = tuple(name for name, _ in nest.columns[:-1]) if nest.rows is not None else ()
        if nest.rows is None and nest.reductions and not last:
            tile_axis, middle = _summed_in_a_tile(nest, vector_axis, long_run, most_taps) or (tile_axis, ())
        return cls(nest, tile_axis, middle, vector_axis, transposed)

    def count(self, names: Iterable[Size]) -> int:
        """The typical number of iterations of these parameters."""
        return sizes.product(typical(self.nest.extents[name]) for name in names)

    @property
    def outer(self) -> tuple[Size, ...]:
        return tuple(name for name in self.nest.extents if name not in (self.tile_axis, *self.middle, self.vector_axis))

    @property
    def length(self) -> int:
        return max(typical(extent_of(self.vector_axis, self.nest)), 1)

    @property
    def height(self) -> int:
        return max(typical(extent_of(self.tile_axis, self.nest)), 1)

    @property
    def all_rows(self) -> int:
        return self.height * self.count(self.outer)

    @property
    def sums_columns(self) -> bool:
        return any(self.vector_axis in kept_by(store, self.nest) for store in self.nest.reductions)

    @property
    def sums_rows(self) -> bool:
        return any(self.vector_axis not in kept_by(store, self.nest) for store in self.nest.reductions)

    def tiling(self, rows: int, columns: int, last: bool, rows_for_whole_sums: int) -> Tiling:
        """Tiles of these sizes, but whole along an axis where a reduction must not or need not be split."""
        enough_rows = self.all_rows >= rows_for_whole_sums and not self.sums_columns
        whole_rows = self.nest.rows is not None or (self.sums_rows and (enough_rows or last))
        extents = None if last and self.sums_columns else rows, None if whole_rows else columns
        return Tiling(self.outer, self.tile_axis, self.middle, self.vector_axis, *extents)


def _tile_axis(nest: Nest, vector_axis: Size) -> tuple[Size, bool]:
    """The second parameter of a tile, and whether it is there because an operand is transposed."""
    if nest.rows is not None:
        return (nest.rows[-1][0] if nest.rows else sizes.symbol("row")), False
    others = [name for name in nest.extents if name != vector_axis]
    for store in nest.reductions:
        reduced = [name for name in others if name not in kept_by(store, nest)]
        if vector_axis in kept_by(store, nest) and reduced:
            return max(reduced, key=lambda name: typical(nest.extents[name])), False
    for offset in [node.detail.index[0] for node in nest.passes[0].reads] + [s.target.index[0] for s in nest.stores]:
        if abs(typical(sizes.slope(offset, vector_axis) or 0)) > 1:
            for name in others:
                if sizes.slope(offset, name) == 1:
                    return name, True
    return (others[-1] if others else sizes.symbol("row")), False


def _summed_in_a_tile(
    nest: Nest, vector_axis: Size, long_run: int, most_taps: int
) -> tuple[Size, tuple[Size, ...]] | None:
    """The tile axis and the middle for sums of columns, as over an image's pixels, or None for other reductions.

    The more that a tile sums, the fewer partial results there are. It also takes a window of up to `most_taps` taps.
    """
    (kept, *others) = {kept_by(store, nest) for store in nest.reductions}
    summed = [name for name in nest.extents if name not in kept]
    if others or vector_axis not in kept or not summed:
        return None
    tile_axis, middle = summed[-1], []
    if len(summed) > 1 and typical(nest.extents[tile_axis]) <= long_run // 2:
        tile_axis, middle = summed[-2], summed[-1:]
    reads = [node.detail for node in nest.passes[0].reads if node.detail.symbols.issuperset(summed)]
    taps = [name for name in nest.extents if name in kept and any(name not in access.symbols for access in reads)]
    if vector_axis not in taps and sizes.product(typical(nest.extents[name]) for name in taps) <= most_taps:
        middle += taps
    return tile_axis, tuple(middle)
