"""The sizes of a CPU kernel's tiles, and the alternatives to them that `tune` tries."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.codegen import choices
from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.tiling import Axes, Tiling, extent_of, kept_by
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.sizes import Size, ceil_div
from sdfg_opt.settings import choose


def _evenly(extent: int, most: int) -> int:
    """The size of as few equal tiles as `most` allows."""
    return ceil_div(extent, ceil_div(extent, most))


def _for_sums_of_columns(axes: Axes, columns: int) -> tuple[int, int]:
    """The rows and the columns of a tile, which has at most `columns` running totals."""
    unit = CPU.widest_vector
    kept = frozenset().union(*(kept_by(store, axes.nest) for store in axes.nest.reductions))
    terms = axes.count(name for name in axes.middle if name not in kept)
    taps = axes.count(name for name in axes.middle if name in kept)
    run = CPU.long_run if axes.middle and axes.all_rows * terms >= CPU.terms_for_long_runs else CPU.short_run
    rows = _evenly(axes.height, max(1, run // terms))
    # Short columns leave few tiles, and threads then share the columns.
    pieces = ceil_div(CPU.fewest_tiles, max(1, axes.count(axes.outer) * ceil_div(axes.height, rows)))
    share = ceil_div(ceil_div(axes.length, pieces), unit) * unit
    most = max(unit, columns // taps // unit * unit)
    return rows, min(ceil_div(_evenly(axes.length, most), unit) * unit, share)


def _streamed(nest: Nest) -> frozenset[str]:
    """The results that are large enough to bypass the cache."""
    elements = sizes.product(map(typical, nest.extents.values()))
    reread = {node.detail.array for step in nest.passes for node in step.reads}
    return frozenset(
        store.array
        for step in nest.passes
        for store in step.stores
        if step.per_element and not store.combine and store.array not in reread
        if elements * dtypes.itemsize(dict(nest.dtypes)[store.array]) >= CPU.streaming_bytes
    )


def _scatters_elements(nest: Nest) -> bool:
    """Whether the places of a scatter are computed anew along the vector axis."""
    positions = [at for store in nest.stores for at in store.positions]
    return bool(nest.columns) and any(nest.columns[-1][0] in used for used in expr.symbols_used(positions).values())


def scatters_rows(nest: Nest) -> bool:
    """Whether the nest does nothing but combine long rows into computed places, as an embedding's gradient does."""
    if nest.rows is not None or len(nest.stores) > 1 or len(nest.columns) < 2 or not nest.stores[0].positions:
        return False
    return not _scatters_elements(nest) and typical(nest.columns[-1][1]) >= CPU.shortest_owned_row


def swept_matrix(nest: Nest) -> Access | None:
    """Of a product of a large matrix with a vector, the matrix, if the loops read it from end to end."""
    steps = [step for step in nest.passes if step.per_element]
    if len(steps) != 1 or nest.scattered or any((s.combine, s.value.op) != ("add", "mul") for s in steps[0].stores):
        return None
    names, extents = list(nest.extents), list(nest.extents.values())
    whole = [node.detail for node in steps[0].reads if node.detail.symbols.issuperset(names) and not node.args]
    if len(whole) != 1 or len(names) < 2:
        return None
    is_dense = tuple(sizes.slope(whole[0].index[0], name) for name in names) == sizes.dense_strides(extents)
    size = sizes.product(map(typical, extents)) * dtypes.itemsize(dict(nest.dtypes)[whole[0].array])
    return whole[0] if is_dense and size >= CPU.swept_bytes else None


def tile(nest: Nest, last: bool) -> Tiling:
    axes = Axes.of(nest, last, CPU.long_run, CPU.most_taps)
    if axes.transposed:
        rows, columns = CPU.transposed_rows, CPU.transposed_columns
    else:
        columns = CPU.summed_columns if axes.sums_columns else CPU.tile_columns
        rows = max(1, CPU.tile_elements // max(min(axes.length, columns) * axes.count(axes.middle), 1))
    if axes.sums_columns and nest.rows is not None:
        rows = min(CPU.short_run, max(1, axes.height // CPU.row_kernel_tiles))
    elif axes.sums_columns and not axes.middle and axes.length <= CPU.swept_columns and swept_matrix(nest):
        rows, columns = min(CPU.short_run, ceil_div(axes.height, CPU.swept_tiles)), CPU.swept_columns
    elif axes.sums_columns:
        rows, columns = _for_sums_of_columns(axes, columns)
    elif axes.vector_axis in nest.disjoint and axes.tile_axis not in nest.disjoint and _scatters_elements(nest):
        columns = min(columns, ceil_div(axes.length, CPU.fewest_scatter_tiles * CPU.widest_vector) * CPU.widest_vector)
    tiling = axes.tiling(rows, columns, last, CPU.rows_for_whole_sums)
    return tiling if axes.transposed else dataclasses.replace(tiling, streamed=_streamed(nest))


def _tile_size(name: str, size: int | None, extent: Size, multiple: int) -> int | None:
    """Choose among `size`, a smaller and a larger one, where those make other tiles."""
    if size is None:
        return None
    whole, factor = typical(extent), CPU.tile_factor
    others = [min(size, whole) // factor // multiple * multiple, size * factor if size < whole else 0]
    return choose(name, size, [other for other in others if other])


def tuned(nest: Nest) -> tuple[Nest, Tiling]:
    """Ask for each choice. The tuner takes them in this order, so the coarse ones come first."""
    floats = settings.current().vector_bytes // dtypes.itemsize("float32")
    if _scatters_elements(nest) and p.cost(store.value for store in nest.stores) < CPU.scalar_scatter_cost:
        nest = dataclasses.replace(nest, width=1)
    nest = choices.with_width(nest, {nest.width * 2, floats, floats * 2}, CPU.widest_vector)
    tiling = tile(nest, last=False)
    height, length = extent_of(tiling.tile_axis, nest), extent_of(tiling.vector_axis, nest)
    tiling = dataclasses.replace(
        tiling,
        tile_rows=_tile_size("tile_rows", tiling.tile_rows, height, 1),
        tile_columns=_tile_size("tile_columns", tiling.tile_columns, length, CPU.widest_vector),
    )
    return nest, choices.with_unrolling(nest, tiling, CPU.unroll_factors)
