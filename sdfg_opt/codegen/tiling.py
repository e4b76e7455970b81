"""How a nest is cut into tiles that threads work on alone.

A tile spans two parameters: `across`, and `along`, which the vectors follow. Each value of the `outer` parameters
has its own tiles. A reduction that spans tiles leaves a partial result per tile, and a further kernel reduces those.
So there are no atomics, errors grow with the logarithm of the length, and results are the same for any thread count.
"""

import dataclasses

from sdfg_opt.codegen.nests import Nest
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK

_CPU_TILE = 1 << 14
_FEWEST_TILES = 8
_LONGEST_RUN = 256
"""How many terms a tile adds to one running total, where it sums several dimensions."""
_STREAMING_BYTES = 12 << 20
"""An output of this size would not stay in the cache for its reader, so it bypasses the cache."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    outer: tuple[Size, ...]
    across: Size
    middle: tuple[Size, ...]
    """The further columns of a row."""
    along: Size
    tile_across: int | None
    tile_along: int | None
    """None for the whole extent."""
    team: int = 1
    """On a GPU, the threads side by side along the vectors. The block's other threads lie across."""
    streamed: frozenset[str] = frozenset()
    block: int = BLOCK
    unroll: int = 1
    """How many vectors one turn of the innermost loop takes."""


def kept_by(store: Store, nest: Nest) -> frozenset[Size]:
    return store.target.symbols.intersection(nest.extents)


def extent_of(name: Size, nest: Nest) -> Size:
    return nest.extents.get(name, 1)


def _across(nest: Nest, along: Size) -> tuple[Size, bool]:
    """The second parameter of a tile, and whether it is there because an operand is transposed."""
    if nest.rows is not None:
        return (nest.rows[-1][0] if nest.rows else sizes.symbol("row")), False
    others = [name for name in nest.extents if name != along]
    for store in nest.reductions:
        reduced = [name for name in others if name not in kept_by(store, nest)]
        if along in kept_by(store, nest) and reduced:
            return max(reduced, key=lambda name: typical(nest.extents[name])), False
    for offset in [node.detail.index[0] for node in nest.passes[0].reads] + [s.target.index[0] for s in nest.stores]:
        if abs(typical(sizes.slope(offset, along) or 0)) > 1:
            for name in others:
                if sizes.slope(offset, name) == 1:
                    return name, True
    return (others[-1] if others else sizes.symbol("row")), False


def _summed_in_a_tile(nest: Nest, across: Size, along: Size, device: str) -> tuple[Size, tuple[Size, ...]]:
    """`across` and `middle` for sums of columns, as over an image's pixels. The more that a tile sums, the fewer
    partial results there are. On the CPU a tile also takes a window's taps, which read the same elements.
    """
    (kept, *others) = {kept_by(store, nest) for store in nest.reductions}
    summed = [name for name in nest.extents if name not in kept]
    if others or along not in kept or not summed:
        return across, ()
    across, middle = summed[-1], []
    if len(summed) > 1 and typical(nest.extents[across]) <= _LONGEST_RUN // 2:
        across, middle = summed[-2], summed[-1:]
    reads = [node.detail for node in nest.passes[0].reads if node.detail.symbols.issuperset(summed)]
    taps = [name for name in nest.extents if name in kept and any(name not in access.symbols for access in reads)]
    if device == "cpu" and along not in taps and sizes.product(typical(nest.extents[name]) for name in taps) <= 64:
        middle += taps
    return across, tuple(middle)


def _evenly(extent: int, most: int) -> int:
    """The size of as few equal tiles as `most` allows."""
    return -(-extent // -(-extent // most))


def _power_of_two(least: int, lowest: int, highest: int) -> int:
    return max(lowest, min(highest, 1 << max(least - 1, 0).bit_length()))


def tile(nest: Nest, device: str, last: bool, block: int = BLOCK) -> Tiling:
    """With `last`, no reduction may span tiles."""
    along = nest.columns[-1][0] if nest.columns else sizes.symbol("column")
    across, transposed = _across(nest, along)
    middle = tuple(name for name, _ in nest.columns[:-1]) if nest.rows is not None else ()
    if nest.rows is None and nest.reductions and not last:
        across, middle = _summed_in_a_tile(nest, across, along, device)
    outer = tuple(name for name in nest.extents if name not in (across, *middle, along))
    length, height = (max(typical(extent_of(name, nest)), 1) for name in (along, across))
    lines = height * sizes.product(typical(nest.extents[name]) for name in outer)
    down = any(along in kept_by(store, nest) for store in nest.reductions)
    sideways = any(along not in kept_by(store, nest) for store in nest.reductions)
    kept = frozenset().union(*(kept_by(store, nest) for store in nest.reductions))
    team, streamed = 1, frozenset[str]()
    tile_along: int | None
    tile_across: int | None

    if device == "cpu":
        tile_along = 128 if transposed else 2048 if down else _CPU_TILE
        enough_lines = lines >= 32 and not down
        row_size = min(length, tile_along) * sizes.product(typical(nest.extents[name]) for name in middle)
        tile_across = 32 if transposed else max(1, _CPU_TILE // 2 // max(row_size, 1))
        if down and nest.rows is not None:
            tile_across = min(64, max(1, height // 16))
        elif down:
            terms = sizes.product(typical(nest.extents[name]) for name in middle if name not in kept)
            taps = sizes.product(typical(nest.extents[name]) for name in middle if name in kept)
            tile_along = max(64, tile_along // taps // 64 * 64)
            tile_across = _evenly(height, max(1, (_LONGEST_RUN if middle and lines * terms >= 4096 else 64) // terms))
            # Short columns leave few tiles, and threads then share the columns.
            pieces = -(-_FEWEST_TILES // max(1, lines // height * -(-height // tile_across)))
            tile_along = min(tile_along, max(64, -(-length // pieces // 64) * 64))
        streamed = frozenset() if transposed else _streamed(nest)
    else:
        vectors = -(-length // nest.width)
        team = _power_of_two(vectors // 4, _power_of_two(vectors, 1, 32), block) if height > 1 else block
        tile_along, enough_lines, turns = team * nest.width * 8, lines >= 512 and not down, 1
        if down and nest.rows is None:
            # A thread stays with one vector of columns, whose sums it keeps in registers.
            team = min(team, 32)
            terms = sizes.product(typical(nest.extents[name]) for name in middle)
            tile_along, turns = team * nest.width, max(1, 16 // terms)
        elif down:
            turns = min(16, max(1, height * team // (block * 256)))
        tile_across = block // team * turns

    if nest.rows is not None or (sideways and (enough_lines or last)):
        tile_along = None
    if last and down:
        tile_across = None
    return Tiling(outer, across, middle, along, tile_across, tile_along, team, streamed, block)


def _streamed(nest: Nest) -> frozenset[str]:
    elements = sizes.product(map(typical, nest.extents.values()))
    reread = {node.detail.array for step in nest.passes for node in step.reads}
    return frozenset(
        store.array
        for step in nest.passes
        for store in step.stores
        if step.per_element and not store.combine and store.array not in reread
        if elements * dtypes.itemsize(dict(nest.dtypes)[store.array]) >= _STREAMING_BYTES
    )


def tile_count(extent: Size, size: int | None) -> Size:
    return 1 if size is None else sizes.ceil_div(extent, size)
