"""Fuses reductions across the contiguous dimension with their readers, as in a softmax over an image's channels.

A row kernel would take such a column an element at a time. Here a tile takes a block of neighbouring columns through
all the loops, so that it finds its operands in the cache from the second loop on::

    for each block of pixels:
        for each channel, for each pixel:  total[pixel] += x[channel, pixel]
        for each channel, for each pixel:  y[channel, pixel] = x[channel, pixel] / total[pixel]
"""

from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import axes, expr, indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store, by_array, in_order, label_of, store_counts
from sdfg_opt.ir.rows import loop_order
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.grouping import can_join
from sdfg_opt.transformations.partition import Partition
from sdfg_opt.transformations.tiling import shapes
from sdfg_opt.transformations.tiling.blocks import Body, Tile, with_partial_results

_LONGEST_COLUMN = 512
"""A column's sum is one running total, which loses accuracy with its length."""
_SHORTEST_RUN = 128
"""The fewest neighbouring columns in a tile. The prefetcher would not follow shorter pieces of a row."""
_FEWEST_TILES, _FEWEST_ELEMENTS, _MOST_LOOPS = 8, 1 << 16, 16


class _Group:
    """Loops that are independent along the axes which tell the columns of the first one's reduction apart."""

    def __init__(self, seed: Loop, kept: Sequence[Size], counts: Mapping[str, int], arrays: Arrays) -> None:
        self.counts, self.arrays = counts, arrays
        self.extents = {sizes.symbol(f"axis{at}"): seed.extents[name] for at, name in enumerate(kept)}
        self.members: dict[Loop, dict[Size, Size]] = {}
        """For each loop, the axis of each of its parameters that walks one."""
        self.dimensions: dict[Size, dict[str, int]] = {axis: {} for axis in self.extents}
        """For each axis, its dimension in each array that a later loop of the tile may read."""
        self.written: set[str] = set()
        self.add(seed, dict(zip(kept, self.extents, strict=True)))

    def fits(self, loop: Loop, names: Mapping[Size, Size]) -> bool:
        """Whether a loop's vectors run along the last axis, and its reductions suit a tile."""
        inner = loop_order([loop], loop.extents, self.arrays)[-1]
        for kept in (store.target.symbols for store in loop.stores if store.combine):
            terms = sizes.product(typical(extent) for name, extent in loop.extents.items() if name not in kept)
            if inner in kept and (not kept >= names.keys() or terms > _LONGEST_COLUMN):
                return False
        return names.get(inner) == list(self.extents)[-1]

    def names_in(self, loop: Loop) -> dict[Size, Size] | None:
        """The axes of a reader's parameters, if all that it reads of the group's results is in its own columns."""
        found = {axes.parameter_along(loop, self.dimensions[axis], n): axis for axis, n in self.extents.items()}
        passed = (node for node in loop.reads if node.detail.array in self.written)
        is_ready = all(
            not node.args and all(node.detail.array in d for d in self.dimensions.values()) for node in passed
        )
        is_whole = None not in found and len(found) == len(self.extents)
        return found if is_ready and is_whole and self.fits(loop, found) else None

    def add(self, loop: Loop, names: dict[Size, Size]) -> None:
        self.members[loop] = names
        self.written.update(loop.outputs)
        for store in loop.stores:
            found = {axis: axes.dimension_of(name, store.target) for name, axis in names.items()}
            is_whole = indexing.covers(store.target, loop.extents, self.arrays[store.array].shape)
            if is_whole and self.counts[store.array] == 1 and None not in found.values():
                for axis, dimension in found.items():
                    self.dimensions[axis][store.array] = dimension or 0

    def lengths(self) -> dict[Size, int] | None:
        """The size of a tile along each axis. None if tiles would gain nothing."""
        columns = sizes.product(map(typical, self.extents.values()))
        large = [loop for loop in self.members if loop.typical_size > columns]
        used = {name for loop in self.members for name in (*loop.inputs, *loop.outputs)}
        # The next tile is fetched beside this one.
        fitting = shapes.cache_bytes() // 2 * columns // max(sum(map(self.arrays.typical_bytes, used)), 1)
        lengths = shapes.cut(list(self.extents), self.extents, max(min(fitting, columns // _FEWEST_TILES), 1), 16)
        run = sizes.product(min(size, typical(self.extents[axis])) for axis, size in lengths.items())
        return lengths if len(large) > 1 and run >= _SHORTEST_RUN else None


class _Kernel:
    def __init__(self, group: _Group, lengths: Mapping[Size, int], needed: Collection[str]) -> None:
        self.group, self.needed, self.arrays = group, needed, group.arrays
        self.tile = Tile(label_of(loop.label for loop in group.members), group.arrays)
        self.tasks = self.tile.cut(group.extents, lengths)
        self.body = Body(self.tile)
        self.finishers: list[Loop] = []
        self._held: dict[str, tuple[str, list[int]]] = {}
        """For an array, the local one with a tile's part of it, and the dimensions that this has besides the axes."""

    def _hold(self, name: str) -> None:
        tile, tensor = self.tile, self.arrays[name]
        along = {dimensions[name] for dimensions in self.group.dimensions.values()}
        others = [d for d, extent in enumerate(tensor.shape) if d not in along and extent != 1]
        row = [tile.blocks[axis].size for axis in tile.moving(self.group.extents)]
        self.body.locals.append(
            self.arrays.declare(LOCAL, tile.layout(tensor.dtype, [tensor.shape[d] for d in others], row))
        )
        self._held[name] = self.body.locals[-1], others

    def _local(self, access: Access) -> Access:
        name, others = self._held[access.array]
        return Access(name, (*(access.index[d] for d in others), *self.tile.moving(self.group.extents)))

    def _load(self, node: Expr) -> Expr:
        is_held = node.op == "read" and node.detail.array in self._held
        return expr.read(self._local(node.detail), node.dtype) if is_held else node

    def _add(self, loop: Loop, is_read: Collection[str]) -> None:
        """Add a loop, whose parameters are the axes and others of its own."""
        tile, walked = self.tile, list(self.group.extents)
        others = [name for name in loop_order([loop], loop.extents, self.arrays) if name not in walked]
        tile.cut(loop.extents, {name: loop.extents[name] for name in others})
        inside, stores, flushes = loop.substitute(tile.positions, loop.extents).rewrite(self._load), [], []
        for store, moved in zip(loop.stores, inside.stores, strict=True):
            kept = [name for name in (*others, *walked) if name in store.target.symbols]
            if store.array in is_read:
                self._hold(store.array)
                target = self._local(store.target)
            elif store.combine:
                target = self.body.local(self.arrays[store.array].dtype, kept[:-1], kept[-1:])
            else:
                stores.append(moved)
                continue
            stores.append(Store(target, moved.value, store.combine))
            if store.array in self.needed:
                shares = tile.numbers(axis for axis in walked if axis not in kept)
                result, finishers = with_partial_results(tile, store, shares, {n: loop.extents[n] for n in kept})
                self.finishers += finishers
                flushes.append(tile.loop(kept, [Store(result, tile.load(target))], "flush"))
        self.body.parts += [tile.loop([*others, *walked], stores, loop.label), *flushes]

    def operations(self) -> list[Operation]:
        is_read = {name for loop in self.group.members for name in loop.inputs}
        for at, (loop, names) in enumerate(self.group.members.items()):
            names = {name: sizes.symbol(f"{name}_{at}") for name in loop.extents} | names
            self._add(loop.substitute(names, {names[name]: extent for name, extent in loop.extents.items()}), is_read)
        return [self.body.scope(self.tasks), *self.finishers]


def _seeded(loop: Loop, counts: Mapping[str, int], arrays: Arrays) -> _Group | None:
    """The group that starts with this loop, if it reduces large columns."""
    order = loop_order([loop], loop.extents, arrays)
    sums = (store for store in loop.stores if store.combine and order and order[-1] in store.target.symbols)
    if loop.typical_size < _FEWEST_ELEMENTS or (store := next(sums, None)) is None:
        return None
    group = _Group(loop, [name for name in order if name in store.target.symbols], counts, arrays)
    return group if group.fits(loop, group.members[loop]) else None


def tiled_columns(operations: Sequence[Operation], arrays: Arrays, external: set[str]) -> list[Operation]:
    """Replace each reduction of columns, and the loops that can follow it through a tile, by a tiled scope."""
    operations = in_order(operations)
    counts, readers = store_counts(operations), by_array(operations, "inputs")
    position, partition = {operation: at for at, operation in enumerate(operations)}, Partition(operations)
    free = {
        op
        for op in operations
        if isinstance(op, Loop) and 0 not in op.extents.values() and can_join(op, arrays, counts)
    }
    replaced: dict[Operation, list[Operation]] = {}
    for seed in operations:
        if not isinstance(seed, Loop) or seed not in free or (group := _seeded(seed, counts, arrays)) is None:
            continue
        pending = {reader for name in seed.outputs for reader in readers.get(name, ())}
        while pending and len(group.members) < _MOST_LOOPS:
            pending.remove(loop := min(pending, key=position.__getitem__))
            if isinstance(loop, Loop) and loop in free and (names := group.names_in(loop)):
                pair = partition.find(position[seed]), partition.find(position[loop])
                if not partition.has_detour(*pair):
                    partition.unite(*pair)
                    group.add(loop, names)
                    pending.update(reader for name in loop.outputs for reader in readers.get(name, ()))
        free.difference_update(group.members)
        if lengths := group.lengths():
            needed = {n for n in group.written if n in external or not group.members.keys() >= set(readers.get(n, ()))}
            replaced.update({loop: [] for loop in group.members})
            replaced[seed] = _Kernel(group, lengths, needed).operations()
    return in_order([new for operation in operations for new in replaced.get(operation, [operation])])
