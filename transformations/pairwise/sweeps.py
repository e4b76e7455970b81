"""Computes the values of a chain for one block of rows, a tile at a time. The vectors run along the rows.

So what belongs to a row is a vector, and reducing along the columns needs no horizontal sums.

A GPU holds a tile in registers and has no cache to spare. So it keeps nothing between sweeps and packs no operands.
"""

import collections
import dataclasses
from collections.abc import Sequence

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.contractions import Contraction, contraction_of
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Loop, Scope, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.pairwise.stages import Stage, located
from sdfg_opt.transformations.tiling.blocks import Body, Tile

_WORTH_KEEPING = 8
"""The cost from which a value that needs no scores is kept for later sweeps."""
_MOST_PACKED = 8 << 20
"""In bytes. An operand up to this size is packed once for many blocks of rows."""

Features = tuple[Size, ...]


class Sweep:
    """The loops over one tile. A loop's level is the length of the longest chain of sources before it."""

    def __init__(self, tile: Tile) -> None:
        self.body = Body(tile)
        """The tile's local arrays, and the copies with which it starts."""
        self.stores: dict[tuple[int, Features], list[Store]] = collections.defaultdict(list)
        self.products: dict[int, list[Loop]] = collections.defaultdict(list)
        self.flushes: list[Loop] = []
        self.values: dict[Expr, Expr] = {}
        """The loads of the sources and the data that the tile holds. They are whole before any loop reads them."""
        self.copies: dict[Expr, Expr] = {}
        """The same for values that a loop stores for those after it."""


@dataclasses.dataclass(frozen=True)
class _Computed:
    sweep: Sweep
    level: int
    value: Expr


class RowBlock:
    """The sweeps of a block of rows, and the local arrays that pass between them."""

    def __init__(self, stage: Stage, tile: Tile, task: Body, fixed: Sequence[Size], needed: Access | None) -> None:
        """The batch axes in `fixed` have one value for all of a `task`. `needed` says whether a tile is."""
        self.stage, self.tile, self.task, self.fixed, self.needed = stage, tile, task, fixed, needed
        self.row, self.column = stage.row, stage.column
        self.body = Body(tile)
        self.results: dict[str, tuple[Loop, Access]] = {}
        """For each finished reduction of the rows, its loop and its local array."""
        self._sweeps: list[tuple[int, Sweep]] = []
        self._sweep = Sweep(tile)
        self._computed: dict[Expr, _Computed] = {}
        self._copies: dict[object, Expr] = {}

    def features(self, value: Expr, loop: Loop) -> Features:
        used = expr.symbols_used([value])[value]
        return tuple(name for name in self.stage.chain.features(loop) if name in used)

    def level(self, roots: Sequence[Expr]) -> int:
        sources = self.stage.sources
        names = {node.detail.array for node in expr.walk(roots) if node.op == "read"}.intersection(sources)
        return max((1 + self.level(sources[name].roots) for name in names), default=0)

    def _from_local(self, node: Expr, reader: Loop, writer: Loop, local: Access) -> Expr:
        iteration = located(node, reader, writer, [self.row])
        assert iteration is not None
        return self.tile.load(local.substitute(iteration))

    def _plain(self, value: Expr, loop: Loop) -> Expr:
        """A value that needs no scores, in terms of the tile."""
        inside = expr.substitution(self.tile.positions)

        def rule(node: Expr) -> Expr:
            if node.op == "read" and node.detail.array in self.results:
                return self._from_local(node, loop, *self.results[node.detail.array])
            return inside(node)

        return expr.rewrite([value], rule)[value]

    def of_rows(self, value: Expr, loop: Loop, along_rows: bool = True) -> Expr:
        """The load of a value that is the same for all columns, which is computed once before the sweep."""
        plain, features = self._plain(value, loop), self.features(value, loop)
        is_there = value.op == "read" and value.detail.array in self.results and along_rows and not features
        if not is_there and (value, along_rows) not in self._copies:
            outer, row = (features, [self.row]) if along_rows else ([self.row], features)
            self._copies[value, along_rows] = self.body.packed(plain, outer, row)
        return plain if is_there else self._copies[value, along_rows]

    def _of_columns(self, value: Expr, loop: Loop) -> Expr:
        """A load of an operand that is the same for all rows. It is packed unless it is dense as it lies."""
        tile, plain, features = self.tile, self._plain(value, loop), self.features(value, loop)
        if tile.on_a_gpu:
            return plain
        used, size = expr.symbols_used([value])[value], sizes.product(loop.extents[name] for name in features)
        if value.op == "read" and not value.args and tile.arrays[value.detail.array].dtype == value.dtype:
            offset = tile.arrays.offset(value.detail)
            if sizes.slope(offset, self.column) in (0, size) and all(
                sizes.slope(offset, n) is not None for n in features
            ):
                return plain
        order = tile.order_for(features, (), [plain])
        total = typical(size * loop.extents[self.column]) * dtypes.itemsize(value.dtype)
        if total > _MOST_PACKED or not used.intersection(self.stage.chain.batch) <= set(self.fixed):
            return self._sweep.body.packed(plain, [self.column], order)
        if (value, None) not in self._copies:
            step, whole = Body(tile), self.task.across(value.dtype, self.column, [self.column], order)
            step.pack_into(whole, plain, [self.column, *order])
            self.task.nest(tile.numbers([self.column]), step)
            self._copies[value, None] = tile.load(whole)
        return self._copies[value, None]

    def _for_all_rows(self, value: Expr, loop: Loop) -> Expr:
        """A value that no row has a part in. A GPU's threads each have a few rows, and so share that of a column."""
        used = expr.symbols_used([value])[value]
        is_of_a_column = self.column in used and not self.features(value, loop) and value.dtype in dtypes.FLOATS
        if not (self.tile.on_a_gpu and is_of_a_column):
            return self._plain(value, loop)
        if value not in self._sweep.values:
            self._sweep.values[value] = self._sweep.body.packed(self._plain(value, loop), [], [self.column])
        return self._sweep.values[value]

    def _in_tile(self, value: Expr, loop: Loop) -> Expr:
        """The load of a value of pairs, which a loop before those of its level stores in the tile."""
        if value not in self._sweep.copies:
            features, level = self.features(value, loop), self.level([value])
            lowered = self._lowered(value, loop, level, features)
            if value.op != "read" or value.detail.array not in self.stage.sources:
                local = self._sweep.body.local(value.dtype, [self.column, *features], [self.row])
                self._sweep.stores[level, features].append(Store(local, lowered))
                lowered = self.tile.load(local)
            self._sweep.copies[value] = lowered
        return self._sweep.copies[value]

    def _source(self, node: Expr, reader: Loop) -> Expr:
        writer = self.stage.sources[node.detail.array]
        (store,) = writer.stores
        own = expr.read(store.target, node.dtype)
        if own not in self._sweep.values:
            local = self._sweep.body.local(node.dtype, [self.column, *self.features(own, writer)], [self.row])
            self.reduce(writer, local)
            self._sweep.values[own] = self.tile.load(local)
        return self._from_local(node, reader, writer, self._sweep.values[own].detail)

    def _transposed(self, node: Expr, loop: Loop) -> Expr:
        """The load of data for pairs, from a copy of the tile whose rows are contiguous."""
        if node not in self._sweep.values:
            plain, outer = self._plain(node, loop), [self.column, *self.features(node, loop)]
            copy = self._sweep.body.packed(
                p.cast(plain, "float32") if node.dtype == "bool" else plain, outer, [self.row]
            )
            self._sweep.values[node] = p.not_equal(copy, 0) if node.dtype == "bool" else copy
        return self._sweep.values[node]

    def _kept(self, node: Expr) -> Expr:
        """The load of a value that an earlier sweep computes, and now also stores for all columns."""
        if node not in self._copies:
            earlier = self._computed[node]
            local = self.body.across(node.dtype, self.column, [self.column], [self.row])
            earlier.sweep.stores[earlier.level, ()].append(Store(local, earlier.value))
            self._copies[node] = self.tile.load(local)
        return self._copies[node]

    def _lowered(self, root: Expr, loop: Loop, level: int, features: Features) -> Expr:
        """A value of `loop` as the tile's loop with this level and these features computes it."""
        used, inside = expr.symbols_used([root]), expr.substitution(self.tile.positions)
        own_features, new = set(self.stage.chain.features(loop)), dict[Expr, Expr]()

        def shortcut(node: Expr) -> Expr | None:
            is_read, is_plain = node.op == "read", used[node].isdisjoint(own_features)
            if self.row not in used[node]:
                return self._for_all_rows(node, loop)
            if self.column not in used[node]:
                return self._plain(node, loop) if node.op == "index" else self.of_rows(node, loop)
            earlier = None if self.tile.on_a_gpu else self._computed.get(node)
            if (
                earlier
                and earlier.sweep is not self._sweep
                and (self.level([node]) or p.cost([node]) >= _WORTH_KEEPING)
            ):
                return self._kept(node)
            if is_read and node.detail.array in self.stage.sources:
                return self._source(node, loop)
            is_dense = is_read and not node.args and not self.tile.on_a_gpu
            if is_dense and sizes.slope(self.tile.arrays.offset(node.detail), self.row) != 1:
                return self._transposed(node, loop)
            return self._in_tile(node, loop) if features and is_plain and node.args else None

        def into(node: Expr) -> Sequence[Expr]:
            if (found := shortcut(node)) is not None:
                new[node] = found
            return node.args if found is None else ()

        for node in expr.walk([root], into):
            if node not in new:
                new[node] = inside(node.with_args([new[arg] for arg in node.args]))
            is_plain = {self.row, self.column} <= used[node] and used[node].isdisjoint(own_features)
            if is_plain and not (features and node.args):
                self._computed.setdefault(node, _Computed(self._sweep, level, new[node]))
        return new[root]

    def _product(self, product: Contraction, loop: Loop, target: Access) -> Loop | None:
        """The loop for the register tile. Its columns are the rows of the chain if the result has those."""
        row, column = self.row, self.column
        if row in product.rows or (row in product.depth and column in product.columns):
            product = product.swapped()
        along_rows, used = row in product.columns, expr.symbols_used([product.left, product.right])
        if along_rows:
            of_pairs = column in used[product.right]
            right = self._in_tile(product.right, loop) if of_pairs else self.of_rows(product.right, loop)
            left, vectors = self._of_columns(product.left, loop), [row]
        elif row in product.depth and column in product.rows and row in used[product.right]:
            left, right = self._in_tile(product.left, loop), self.of_rows(product.right, loop, along_rows=False)
            vectors = list(self.features(product.right, loop))
        else:
            return None
        names = [*product.batch, *product.columns, *product.rows, *product.depth]
        order = [*(name for name in names if name not in vectors), *vectors]
        return self.tile.loop(order, [Store(target, Expr("mul", (left, right), left.dtype), "add")], "multiply")

    def is_product(self, loop: Loop) -> bool:
        return contraction_of(loop.stores[0], loop.extents, self.tile.arrays) is not None

    def reduce(self, loop: Loop, target: Access) -> None:
        """Add a loop of the chain to the sweep, with a local array in place of its own."""
        (store,), level = loop.stores, self.level(loop.roots)
        product = contraction_of(store, loop.extents, self.tile.arrays)
        if product and (multiplied := self._product(product, loop, target)):
            self._sweep.products[level].append(multiplied)
            return
        features = tuple(self.stage.chain.features(loop))
        *positions, value = (self._lowered(root, loop, level, features) for root in store.roots)
        self._sweep.stores[level, features].append(Store(target, value, store.combine, tuple(positions)))

    @property
    def sweep(self) -> Sweep:
        return self._sweep

    def end_sweep(self) -> None:
        self._sweeps.append((len(self.body.parts), self._sweep))
        self._sweep = Sweep(self.tile)

    def _scope_of(self, sweep: Sweep) -> Scope:
        tile, body = self.tile, sweep.body
        for level in sorted({*sweep.products, *(level for level, _ in sweep.stores)}):
            for features in sorted((own for at, own in sweep.stores if at == level), key=len):
                body.parts.append(tile.loop([self.column, *features, self.row], sweep.stores[level, features]))
            body.parts += sweep.products[level]
        body.parts += sweep.flushes
        if self.needed is None:
            return body.scope(tile.numbers([self.column]))
        guarded = Scope(tile.label, {}, tuple(body.parts), tuple(body.locals), self.needed)
        return Scope(tile.label, tile.numbers([self.column]), (guarded,))

    def finished(self) -> Body:
        """The body with its sweeps in place. They come last, since a later one may add stores to an earlier one."""
        for at, sweep in reversed(self._sweeps):
            self.body.parts.insert(at, self._scope_of(sweep))
        return self.body
