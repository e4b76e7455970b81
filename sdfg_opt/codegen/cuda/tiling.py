"""How a CUDA kernel's threads lie over its tiles, and the alternatives that `tune` tries."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.codegen import choices
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.tiling import Axes, Tiling
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.sizes import ceil_div


def _power_of_two(least: int, lowest: int, highest: int) -> int:
    """The first power of two from `least` on, kept within the bounds."""
    return max(lowest, min(highest, 1 << max(least - 1, 0).bit_length()))


def tile(nest: Nest, last: bool, block: int = CUDA.block) -> Tiling:
    axes = Axes.of(nest, last, CUDA.long_run)
    vectors, group_size = ceil_div(axes.length, nest.width), block
    if axes.height > 1:
        group_size = _power_of_two(vectors // CUDA.vectors_per_thread, _power_of_two(vectors, 1, CUDA.warp), block)
    columns, turns = group_size * nest.width * CUDA.most_vectors_per_thread, 1
    if axes.sums_columns and nest.rows is None:
        # A thread stays with one vector of columns, whose sums it keeps in registers.
        group_size = min(group_size, CUDA.warp)
        columns, turns = group_size * nest.width, max(1, CUDA.terms_per_thread // axes.count(axes.middle))
    elif axes.sums_columns:
        turns = min(CUDA.terms_per_thread, max(1, axes.height * group_size // (block * CUDA.row_kernel_blocks)))
    tiling = axes.tiling(block // group_size * turns, columns, last, CUDA.rows_for_whole_sums)
    return dataclasses.replace(tiling, block=block, group_size=group_size)


def tuned(nest: Nest) -> tuple[Nest, Tiling]:
    """Ask for each choice. The tuner takes them in this order, so the coarse ones come first."""
    floats = settings.current().vector_bytes // dtypes.itemsize("float32")
    nest = choices.with_width(nest, {nest.width // 2, nest.width * 2, floats}, CUDA.widest_vector)
    tiling = tile(nest, False, settings.choose("block_size", CUDA.block, [CUDA.block // 2, CUDA.block * 2]))
    has_loops = bool(nest.reductions) or nest.rows is not None
    return nest, choices.with_unrolling(nest, tiling, CUDA.unroll_factors if has_loops else ())
