"""Builds the kernel for a stage of a chain: its tasks, and the way of each result from a tile to memory."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt import settings
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.labels import label_of
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store, dense_like
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.pairwise import masks
from sdfg_opt.transformations.pairwise.axes import RefusalError
from sdfg_opt.transformations.pairwise.stages import Stage
from sdfg_opt.transformations.pairwise.sweeps import RowBlock
from sdfg_opt.transformations.tiling.blocks import Body, Tile, with_partial_results

_SIDE = 64
"""The rows and the columns of a tile. Wide operands take more rows, since each block of rows reads them whole."""
_WIDTH_PER_SIDE, _MOST_SIDES = 128, 4
_TASKS, _TASKS_ON_A_GPU = 16, 1024
"""Work that threads sum over is cut into at least so many tasks, whatever the number of threads."""
_SMALL, _PARTIAL_BYTES = 64 << 10, 64 << 20
"""In bytes: an array of which each tile may have a copy, and the partial results from which there are fewer tasks."""
_LARGEST_TABLE = 4 << 20


class _Kernel:
    """A kernel is::

    for each task:                       # a value of the batch axes, and a share of the rows if it sums over them
        for each block of rows:
            for each sweep:
                for each block of columns, unless the mask removes it: sources, elementwise work, sinks
            store the results of the rows
        store the sums over the rows
    """

    def __init__(self, stage: Stage, needed: Collection[str], counts: Mapping[str, int], arrays: Arrays) -> None:
        self.stage, self.needed, self.counts, self.arrays = stage, needed, counts, arrays
        self.tile = tile = Tile(label_of(loop.label for loop in stage.with_sources(stage.sinks)), arrays)
        chain, row, column = stage.chain, stage.row, stage.column
        carried = [sink for sink in stage.sinks if self._scatters(sink) or row not in sink.stores[0].target.symbols]
        size = sum(arrays.typical_bytes(sink.outputs[0]) for sink in carried)
        # A batch axis that no large sum keeps is summed over within a task, which spares its partial results.
        kept = frozenset().union(*(sink.stores[0].target.symbols for sink in carried))
        self.fixed = [name for name in chain.batch if size <= _SMALL or name in kept]
        self.tasks = tile.cut(chain.axes, dict.fromkeys(self.fixed, 1))
        sides = 1 if tile.on_a_gpu else min(max(chain.width // _WIDTH_PER_SIDE, 1), _MOST_SIDES)
        # A GPU's registers hold a whole tile of one source, or half a tile of several.
        sources = len(stage.with_sources(stage.sinks)) - len(stage.sinks)
        is_halved = tile.on_a_gpu and (sources > 1 or _SIDE < chain.width <= _WIDTH_PER_SIDE)
        self.blocks = tile.cut(chain.axes, {name: 1 for name in chain.batch if name not in self.fixed})
        others = [] if tile.on_a_gpu else [_SIDE // 2, _SIDE * 2]
        rows, columns = (settings.choose(name, _SIDE, others) for name in ("pair_rows", "pair_columns"))
        self.blocks |= tile.cut(chain.axes, {row: self._side(row, sides * rows)})
        tile.cut(chain.axes, {column: self._side(column, columns // 2 if is_halved else columns)})
        for loop in stage.with_sources(stage.sinks):
            features = {name: loop.extents[name] for name in chain.features(loop)}
            tile.cut(features, features)
        self.beside: list[Operation] = []
        self.wanted = None
        if mask := masks.mask_of(stage.upright):
            noting, self.wanted = masks.summary(stage.upright, mask, tile)
            self.beside.append(noting)
        self.shares = self._shared_rows(size) if carried else {}
        self.task, self.last = Body(tile), Body(tile)
        self.block = RowBlock(stage, tile, self.task, self.fixed, self.wanted)
        self.flushes: list[Loop] = []

    def _side(self, axis: Size, wanted: int) -> int:
        extent = self.stage.chain.axes[axis]
        return min(wanted, extent) if isinstance(extent, int) else wanted

    def _scatters(self, sink: Loop) -> bool:
        (store,) = sink.stores
        return bool(store.combine) and not is_reduction(store, sink.extents, self.arrays)

    def _shared_rows(self, size: int) -> dict[Size, Size]:
        """Deal the blocks of rows out to shares in turn, which balances a triangular mask. Returns their extent."""
        tile, block = self.tile, self.tile.blocks[self.stage.row]
        tasks = _TASKS_ON_A_GPU if tile.on_a_gpu else _TASKS
        wanted = sizes.ceil_div(tasks, max(typical(sizes.product(self.tasks.values())), 1))
        blocks = sizes.ceil_div(self.stage.chain.lengths[self.stage.row], block.size)
        count = min(wanted, blocks, max(_PARTIAL_BYTES // max(size, 1), 2))
        if count == 1:
            return {}
        share, turns = tile.new_number(), sizes.ceil_div(block.count, count)
        if sizes.normal(turns * count) != block.count:
            turns = sizes.ceil_div(block.count - share, count)
        number = share + count * (0 if turns == 1 else block.number)
        tile.blocks[self.stage.row] = dataclasses.replace(block, number=number)
        self.wanted = self.wanted and self.wanted.substitute({block.number: number})
        self.blocks = {name: n for name, n in (self.blocks | {block.number: turns}).items() if n != 1}
        return {share: count}

    def _flush(self, sink: Loop, local: Access, shares: Mapping[Size, Size]) -> Loop:
        """The loop that stores a local result. Where tiles share its elements, a later kernel combines theirs."""
        (store,), tile = sink.stores, self.tile
        kept = {name: extent for name, extent in sink.extents.items() if name in store.target.symbols}
        if store.combine and not shares and self.counts[store.array] > 1:
            shares = {tile.new_number(): 1}
        store = dataclasses.replace(store, target=self.stage.rounded.get(store.array, store.target))
        target, finishers = with_partial_results(tile, store, shares, kept)
        self.beside += finishers
        flush = Store(target.substitute({name: 0 for name, count in shares.items() if count == 1}), tile.load(local))
        return tile.loop(tile.order_for(kept, [flush], ()), [flush], "flush")

    def _missing(self, sink: Loop, names: Sequence[Size]) -> dict[Size, Size]:
        return self.tile.numbers(name for name in names if name not in sink.stores[0].target.symbols)

    def _add_through_tile(self, sink: Loop, total: Access, features: Sequence[Size]) -> None:
        """Reduce along a tile's columns first, so that no sum is one long chain of additions."""
        (store,), sweep, row = sink.stores, self.block.sweep, self.stage.row
        own = sweep.body.local(store.value.dtype, features, [row])
        self.block.reduce(sink, own)
        sweep.flushes.append(
            self.tile.loop([*features, row], [Store(total, self.tile.load(own), store.combine)], "sum")
        )

    def _scatter(self, sink: Loop) -> None:
        """Each task scatters into a table of its own."""
        (store,), tile, sweep = sink.stores, self.tile, self.block.sweep
        tensor, size = dense_like(self.arrays[store.array]), self.arrays.typical_bytes(store.array)
        if size > _LARGEST_TABLE:
            raise RefusalError(f"`{sink.label}` scatters into a large array")
        extents = {tile.new_number(): extent for extent in tensor.shape}
        tile.cut(extents, extents)
        index = tuple(0 if extent == 1 else name for name, extent in extents.items())
        total = own = Access(self.arrays.declare(LOCAL, tensor), index)
        self.task.locals.append(total.array)
        if size <= _SMALL:
            own = Access(self.arrays.declare(LOCAL, tensor), index)
            sweep.body.locals.append(own.array)
            adding = Store(total, tile.load(own), store.combine)
            sweep.flushes.append(tile.loop(tile.order_for(extents, [adding], ()), [adding], "sum"))
        self.block.reduce(sink, Access(own.array, store.target.substitute(tile.positions).index))
        whole = Loop(sink.label, extents, (Store(Access(store.array, index), store.value, store.combine),))
        self.last.parts.append(self._flush(whole, total, self.tasks | self.shares))

    def _add(self, sink: Loop) -> tuple[Loop, Access] | None:
        """Add a sink to the sweep. Returns it with its local array if it is a result of the rows."""
        (store,), tile, block, chain = sink.stores, self.tile, self.block, self.stage.chain
        row, column, symbols, dtype = self.stage.row, self.stage.column, store.target.symbols, store.value.dtype
        features = [name for name in chain.features(sink) if name in symbols]
        if self._scatters(sink):
            self._scatter(sink)
        elif row in symbols and column in symbols:
            if any(at is None or indexing.terms(at, sink.extents) is None for at in store.target.index):
                raise RefusalError(f"`{sink.label}` scatters its results")
            local = block.sweep.body.local(dtype, [column, *features], [row])
            block.reduce(sink, local)
            block.sweep.flushes.append(self._flush(sink, local, self._missing(sink, chain.batch)))
        elif row in symbols:
            local = block.body.local(dtype, features, [row])
            if store.combine == "add" and not block.is_product(sink):
                self._add_through_tile(sink, local, features)
            else:
                block.reduce(sink, local)
            if store.array in self.needed or store.array in self.stage.rounded:
                self.flushes.append(self._flush(sink, local, self._missing(sink, chain.batch)))
            return sink, local
        elif column in symbols:
            local, step = self.task.across(dtype, column, [column] * bool(features), features or [column]), Body(tile)
            block.reduce(sink, local)
            step.parts.append(self._flush(sink, local, self._missing(sink, self.fixed) | self.shares))
            self.last.nest(tile.numbers([column]), step)
        else:
            local = self.task.local(dtype, [], features)
            self._add_through_tile(sink, local, features)
            self.last.parts.append(self._flush(sink, local, self._missing(sink, self.fixed) | self.shares))
        return None

    def operations(self) -> list[Operation]:
        for sweep in self.stage.sweeps:
            results = [result for sink in sweep if (result := self._add(sink))]
            self.block.results.update({sink.outputs[0]: (sink, local) for sink, local in results})
            self.block.end_sweep()
        body = self.block.finished()
        body.parts += self.flushes
        self.task.nest(self.blocks, body)
        self.task.nest({}, self.last)
        return [self.task.scope(self.tasks | self.shares), *self.beside]


def kernel_for(stage: Stage, needed: Collection[str], counts: Mapping[str, int], arrays: Arrays) -> list[Operation]:
    """The scope of a stage, and the operations before and after it. Of the rows' results it stores those `needed`."""
    return _Kernel(stage, needed, counts, arrays).operations()
