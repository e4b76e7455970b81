"""How a CUDA kernel's threads lie over its tiles, and the alternatives that `tune` tries."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.codegen import choices
from sdfg_opt.codegen.cuda import operands
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.tiling import Axes, Tiling, extent_of, kept_by
from sdfg_opt.ir import dtypes, indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.sizes import Size, ceil_div


def _power_of_two(least: int, lowest: int, highest: int) -> int:
    """The first power of two from `least` on, kept within the bounds."""
    return max(lowest, min(highest, 1 << max(least - 1, 0).bit_length()))


def _skew(axes: Axes, streams: list[Expr]) -> Size:
    """Where rows have an odd length, how far past an aligned address each starts in the kernel's main array."""
    nest = axes.nest
    offsets = [store.target.index[0] for store in nest.stores if not store.combine]
    offsets += [node.detail.index[0] for node in streams]
    offset = next((at for at in offsets if sizes.slope(at, axes.vector_axis) == 1), None)
    if offset is None or axes.length < 4 * nest.width:
        return 0
    split = indexing.terms(offset, nest.extents)
    steps = {name: step for name, step in split[1].items() if name != axes.vector_axis} if split else {}
    if all(typical(step) % nest.width == 0 for step in steps.values()):
        return 0
    return sizes.modulo(sizes.dot(steps, steps.values()), nest.width)


def _transposes(axes: Axes) -> bool:
    nest = axes.nest
    if not axes.transposed or not 1 < nest.width <= 8 or 2 * min(axes.length, axes.height) < CUDA.square:
        return False
    reads, stores = operands.transposed(nest, axes.tile_axis, axes.vector_axis)
    values = (*reads, *(store.value for store in stores))
    size = CUDA.square * (CUDA.square + 1) * sum(dtypes.itemsize(value.dtype) for value in values)
    return 0 < size <= CUDA.square_bytes


def _without_reductions(axes: Axes, streams: list[Expr], skew: Size, block: int) -> Tiling:
    nest, tiling = axes.nest, axes.tiling(CUDA.square, CUDA.square, False, 0)
    if _transposes(axes):
        group_size = CUDA.square // nest.width
        return dataclasses.replace(tiling, block=group_size * CUDA.square, group_size=group_size, transposes=True)
    # In a long row, a thread takes several vectors for the work that they share.
    is_long = axes.height > 1 and axes.length >= CUDA.vectors_per_thread * block * nest.width
    if is_long and (skew != 0 or operands.invariants(nest.passes[0], [axes.vector_axis], ())):
        rows = _for_rows(axes, streams, skew, False, block)
        if rows.batch > 1:
            return rows
    return dataclasses.replace(tiling, block=block, skew=skew)


def _for_columns(axes: Axes, skew: Size, last: bool, block: int) -> Tiling:
    """A thread stays with one vector of columns, whose sums it keeps in registers."""
    vectors, terms = ceil_div(axes.length, axes.nest.width), max(axes.count(axes.middle), 1)
    group_size = _power_of_two(vectors, 1, CUDA.warp)
    if last or axes.middle or axes.height < CUDA.long_run:
        skew = 0
    while skew == 0 and vectors % group_size and group_size > CUDA.narrowest_group:
        group_size //= 2
    # A short column is left to fewer groups, down to one, as long as there are threads enough without them.
    fewest = CUDA.column_blocks * block // (axes.count(axes.outer) * vectors or 1)
    groups = _power_of_two(min(axes.height, max(fewest, axes.height * terms // CUDA.terms_per_thread)), 1, block)
    if groups * group_size < block:
        while groups * group_size < block and (vectors % (2 * group_size) == 0 or vectors >= 16 * group_size):
            group_size *= 2
        block = max(groups * group_size, min(block, CUDA.smallest_block))
    spare = axes.all_rows * terms * vectors // (block * CUDA.column_blocks)
    turns = max(1, min(max(spare, CUDA.terms_per_thread), CUDA.most_terms_per_thread) // terms)
    tiling = axes.tiling(block // group_size * turns, group_size * axes.nest.width, last, CUDA.rows_for_whole_sums)
    return dataclasses.replace(tiling, block=block, group_size=group_size, skew=skew)


def _is_interleaved(axes: Axes, streams: list[Expr]) -> bool:
    is_across = all(sizes.slope(node.detail.index[0], axes.tile_axis) == 1 for node in streams)
    return axes.nest.rows is not None and axes.nest.width == 1 and not axes.sums_columns and is_across and bool(streams)


def _holding_group(axes: Axes, streams: list[Expr], vectors: int) -> int:
    """The fewest threads whose registers hold a row and the sums of its columns, or 0 if no block's do."""
    nest = axes.nest
    if nest.rows is None or axes.middle or not isinstance(extent_of(axes.vector_axis, nest), int):
        return 0
    columns = [store.value for store in nest.reductions if axes.vector_axis in kept_by(store, nest)]
    # The compiler keeps what it has computed from a vector, in the type in which it has.
    each = sum(operands.registers_for(value.dtype, nest.width) for value in (*streams, *columns))
    most = min(CUDA.held_registers // max(each, 1), CUDA.most_vectors_per_thread)
    fits = each and most * CUDA.largest_block >= vectors
    return _power_of_two(ceil_div(vectors, most), 1, CUDA.largest_block) if fits else 0


def _for_rows(axes: Axes, streams: list[Expr], skew: Size, last: bool, block: int) -> Tiling:
    """A group of threads sweeps each row, a batch of vectors at a time."""
    nest, types = axes.nest, dict(axes.nest.dtypes)
    vectors, group_size = ceil_div(axes.length + (nest.width - 1) * (skew != 0), nest.width), block
    if interleaved := _is_interleaved(axes, streams):
        bounds = block // CUDA.warp, CUDA.largest_block // CUDA.interleaved_rows
        group_size = _power_of_two(vectors // CUDA.vectors_per_thread, *bounds)
        block = max(block, group_size * CUDA.interleaved_rows)
    elif axes.height > 1:
        group_size = _power_of_two(vectors // CUDA.vectors_per_thread, _power_of_two(vectors, 1, CUDA.warp), block)
    if holding := 0 if interleaved else _holding_group(axes, streams, vectors):
        group_size, block = max(group_size, holding), max(block, holding)
    batch = ceil_div(vectors, group_size)
    if not holding:
        each = sum(operands.registers_for(types[node.detail.array], nest.width) for node in streams)
        batch = max(1, min(batch, CUDA.vectors_per_thread, CUDA.fetched_registers // max(each, 1)))
    turns = 1
    if axes.sums_columns:
        most = CUDA.most_terms_per_thread if holding else CUDA.terms_per_thread
        turns = min(most, max(1, axes.height * group_size // (block * CUDA.row_kernel_blocks)))
    columns = group_size * nest.width * CUDA.most_vectors_per_thread
    tiling = axes.tiling(block // group_size * turns, columns, last, CUDA.rows_for_whole_sums)
    return dataclasses.replace(
        tiling,
        block=block,
        group_size=group_size,
        interleaved=interleaved,
        batch=batch,
        holds_rows=bool(holding),
        skew=skew,
    )


def tile(nest: Nest, last: bool, block: int = CUDA.block) -> Tiling:
    axes = Axes.of(nest, last, CUDA.long_run)
    streams = operands.streams(nest, nest.passes, axes.tile_axis, axes.vector_axis)
    skew = _skew(axes, streams)
    if nest.rows is None and axes.sums_columns:
        return _for_columns(axes, skew, last, block)
    if nest.rows is None and not nest.reductions:
        return _without_reductions(axes, streams, skew, block)
    # A thread that sums columns must meet the same ones in every row.
    return _for_rows(axes, streams, 0 if axes.sums_columns else skew, last, block)


def tuned(nest: Nest) -> tuple[Nest, Tiling]:
    """Ask for each choice. The tuner takes them in this order, so the coarse ones come first."""
    floats = settings.current().vector_bytes // dtypes.itemsize("float32")
    nest = choices.with_width(nest, {nest.width // 2, nest.width * 2, floats}, CUDA.widest_vector)
    tiling = tile(nest, False, settings.choose("block_size", CUDA.block, [CUDA.block // 2, CUDA.block * 2]))
    has_loops = (bool(nest.reductions) or nest.rows is not None) and not tiling.holds_rows
    return nest, choices.with_unrolling(nest, tiling, CUDA.unroll_factors if has_loops else ())
