"""Fuses the reductions that a row kernel cannot take with their readers.

A row kernel would take a column, as in a softmax over an image's channels, an element at a time. Here a tile takes a
block of neighbouring columns through all the loops, so that it finds its operands in the cache from the second on::

    for each block of pixels:
        for each channel, for each pixel:  total[pixel] += x[channel, pixel]
        for each channel, for each pixel:  y[channel, pixel] = x[channel, pixel] / total[pixel]

Nor can a row kernel sum parts of a row beside the whole, as a group norm's gradient does for each channel of a group.
Here a tile is then one such row.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import expr, indexing, sizes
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
_SHORTEST_PART = 32
"""The fewest terms of a sum along the vector axis, whose lanes are added up at its end."""
_LARGEST_ROW = 8 << 20
"""In bytes, of all its arrays: what a thread can count on in the last level of the cache."""
_FEWEST_TILES, _FEWEST_ELEMENTS, _MOST_LOOPS = 8, 1 << 16, 16


@dataclasses.dataclass(frozen=True)
class _Result:
    """An array of which each tile finishes a part of its own, so that the tile's later loops may read it."""

    target: Access
    extents: Mapping[Size, Size]
    """Of the parameters in `target`."""

    def iteration(self, node: Expr, reader: Loop) -> Mapping[Size, Size] | None:
        """Which iteration has written the element that `node` loads."""
        return None if node.args else indexing.locate(self.target, self.extents, node.detail, reader.extents)


def _result_of(store: Store, loop: Loop) -> _Result:
    return _Result(store.target, {name: n for name, n in loop.extents.items() if name in store.target.symbols})


class _Group:
    """Loops that are independent along the axes which tell the columns of the first one's reduction apart."""

    def __init__(self, seed: Loop, kept: Sequence[Size], counts: Mapping[str, int], arrays: Arrays) -> None:
        self.counts, self.arrays = counts, arrays
        self.extents = {sizes.symbol(f"axis{at}"): seed.extents[name] for at, name in enumerate(kept)}
        self.members: dict[Loop, dict[Size, Size]] = {}
        """For each loop, the axis of each of its parameters that walks one."""
        self.results: dict[str, tuple[_Result, dict[Size, Size]]] = {}
        """The arrays that a later loop may read, each with the axes of its writer's parameters."""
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
        pairs: set[tuple[Size, Size]] = set()
        for node in (node for node in loop.reads if node.detail.array in self.written):
            if node.detail.array not in self.results:
                return None
            result, names = self.results[node.detail.array]
            if (iteration := result.iteration(node, loop)) is None:
                return None
            pairs.update((iteration[name], axis) for name, axis in names.items())
        found = dict(pairs)
        is_whole = all(loop.extents.get(name) == self.extents[axis] for name, axis in pairs)
        return found if is_whole and len(pairs) == len(found) == len(self.extents) and self.fits(loop, found) else None

    def add(self, loop: Loop, names: dict[Size, Size]) -> None:
        self.members[loop] = names
        self.written.update(loop.outputs)
        for store in loop.stores:
            is_whole = indexing.covers(store.target, loop.extents, self.arrays[store.array].shape)
            if is_whole and self.counts[store.array] == 1 and store.target.symbols >= names.keys():
                self.results[store.array] = _result_of(store, loop), names

    @property
    def count(self) -> int:
        return sizes.product(map(typical, self.extents.values()))

    @property
    def has_several_passes(self) -> bool:
        return sum(loop.typical_size > self.count for loop in self.members) > 1

    @property
    def bytes_used(self) -> int:
        used = {name for loop in self.members for name in (*loop.inputs, *loop.outputs)}
        return max(sum(map(self.arrays.typical_bytes, used)), 1)

    def lengths(self) -> dict[Size, int] | None:
        """The size of a tile along each axis. None if tiles would gain nothing."""
        # The next tile is fetched beside this one.
        fitting = shapes.cache_bytes() // 2 * self.count // self.bytes_used
        lengths = shapes.cut(list(self.extents), self.extents, max(min(fitting, self.count // _FEWEST_TILES), 1), 16)
        run = sizes.product(min(size, typical(self.extents[axis])) for axis, size in lengths.items())
        return lengths if self.has_several_passes and run >= _SHORTEST_RUN else None


class _Rows(_Group):
    """A group whose axes tell rows apart. Its vectors run along each row."""

    def fits(self, loop: Loop, names: Mapping[Size, Size]) -> bool:
        """Whether a loop runs once for a row, or in long runs within it and with few of those in each sum."""
        order = loop_order([loop], loop.extents, self.arrays)
        if len(order) == len(names):
            return True
        if order[-1] in names or any(node.args for node in loop.reads):
            return False
        offsets = {self.arrays.offset(access) for access in loop.accesses}
        offsets.update(node.detail for node in expr.walk(loop.roots) if node.op == "index")
        *outer, (inner, run) = indexing.coalesced(
            {n: loop.extents[n] for n in order if n not in names}, offsets
        ).items()
        return typical(run) >= _SHORTEST_PART and all(
            inner not in kept and sizes.product(typical(n) for name, n in outer if name not in kept) <= _LONGEST_COLUMN
            for kept in (store.target.symbols for store in loop.stores if store.combine)
        )

    def lengths(self) -> dict[Size, int] | None:
        is_cached = self.bytes_used <= _LARGEST_ROW * self.count
        gains = self.has_several_passes and self.count >= _FEWEST_TILES and is_cached
        return dict.fromkeys(self.extents, 1) if gains else None


class _Kernel:
    def __init__(self, group: _Group, lengths: Mapping[Size, int], needed: Collection[str]) -> None:
        self.group, self.needed, self.arrays = group, needed, group.arrays
        self.tile = Tile(label_of(loop.label for loop in group.members), group.arrays)
        self.tasks = self.tile.cut(group.extents, lengths)
        self.body = Body(self.tile)
        self.finishers: list[Loop] = []
        self._held: dict[str, tuple[_Result, Access]] = {}
        """For an array, its element in the local one that holds a tile's part of it."""

    def _loads(self, loop: Loop) -> dict[Access, Expr]:
        """What takes the place of each access to a held array, once the loop is inside the tile."""
        tile, loads = self.tile, {}
        for node in (node for node in loop.reads if node.detail.array in self._held):
            result, local = self._held[node.detail.array]
            iteration = result.iteration(node, loop)
            assert iteration is not None
            own = {
                n: sizes.substitute(at, tile.positions) for n, at in iteration.items() if n not in self.group.extents
            }
            loads[node.detail.substitute(tile.positions)] = tile.load(local.substitute(own))
        return loads

    def _add(self, loop: Loop, is_read: Collection[str]) -> None:
        """Add a loop, whose parameters are the axes and others of its own."""
        tile, walked = self.tile, list(self.group.extents)
        others = [name for name in loop_order([loop], loop.extents, self.arrays) if name not in walked]
        tile.cut(loop.extents, {name: loop.extents[name] for name in others})
        loads, stores, flushes = self._loads(loop), [], []
        inside = loop.substitute(tile.positions, loop.extents)
        inside = inside.rewrite(lambda node: loads.get(node.detail, node) if node.op == "read" else node)
        for store, moved in zip(loop.stores, inside.stores, strict=True):
            kept = [name for name in (*others, *walked) if name in store.target.symbols]
            if store.array in is_read:
                target = self.body.local(self.arrays[store.array].dtype, kept[: -len(walked)], walked)
                self._held[store.array] = _result_of(store, loop), target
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
    """The group that starts with this loop, if it reduces large columns, or rows and their parts."""
    if loop.typical_size < _FEWEST_ELEMENTS:
        return None
    order = loop_order([loop], loop.extents, arrays)
    kept = [[name for name in order if name in store.target.symbols] for store in loop.stores if store.combine]
    columns = [names for names in kept if order[-1] in names]
    rows = sorted((names for names in kept if names and names == order[: len(names)]), key=len)
    if columns:
        group = _Group(loop, columns[0], counts, arrays)
    elif rows and not all(set(names) <= set(rows[0]) for names in kept):
        group = _Rows(loop, rows[0], counts, arrays)
    else:
        return None
    return group if group.fits(loop, group.members[loop]) else None


def tiled_columns(operations: Sequence[Operation], arrays: Arrays, external: set[str]) -> list[Operation]:
    """Replace each such reduction, and the loops that can follow it through a tile, by a tiled scope."""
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
