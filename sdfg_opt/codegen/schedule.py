"""What the schedules of both targets share: the passes over a tile, its running totals and its partial results."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import ClassVar

from sdfg_opt.codegen.nests import Nest, Pass, reach_of
from sdfg_opt.codegen.scaffold import Range, Scaffold
from sdfg_opt.codegen.statements import Statements, combiner, ctype, neutral, vector_type
from sdfg_opt.codegen.tiling import Tiling, extent_of, kept_by, tile_count
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Store, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK

ROW_TILE, COLUMN_TILE = map(sizes.symbol, ("tile_across", "tile_along"))
"""The numbers of a tile on the tile axis and on the vector axis."""
_COST_OF_AN_ACCESS = 4


@dataclasses.dataclass(frozen=True)
class Code:
    """The source of one kernel."""

    text: str
    parameters: tuple[str, ...] = ()
    """On the CPU, what the function in `text` takes."""
    blocks: Size = 0
    """On a GPU, the size of the grid."""
    function: str = ""
    """On the CPU, the name of that function, unless DaCe has generated it."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Code that takes `arrays`, then `symbols`."""

    code: Code
    arrays: tuple[tuple[str, str], ...]
    written: frozenset[str]
    symbols: tuple[str, ...]
    restrict: bool
    reach: tuple[Size, ...]
    """Bounds on the integers that it computes, besides its offsets into arrays."""
    work: Size
    """Roughly the processor's cycles, to tell whether threads pay."""
    block: int = BLOCK
    is_nest: bool = False


@dataclasses.dataclass(frozen=True)
class Partial:
    """The results per tile that a kernel writes in place of `array`, and the nest that reduces `a0` to it as `a1`."""

    array: str
    elements: Size
    finisher: Nest
    shares: Size
    """How many partial results each element has."""
    is_by_element: bool
    """Whether the shares of an element lie together. Otherwise each share is an array like the result."""


class Schedule(abc.ABC):
    """Builds the kernel for a nest. A target supplies the loops or threads around a tile, and over its rows.

    A tile is::

        start the totals of columns
        for each row:
            for each pass:
                start the row's totals; for each vector: the statements; store those totals
    """

    statements: ClassVar[type[Statements]]
    storage: ClassVar[str]
    """DaCe's storage for a kernel's arguments."""
    place_in_group: ClassVar[Size] = 0
    """Where several threads share a row, which of them this is."""
    row_leader: ClassVar[str] = ""
    """The condition under which this thread stores a row's values."""

    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        self.nest, self.tiling = nest, tiling
        self.height, self.length = extent_of(tiling.tile_axis, nest), extent_of(tiling.vector_axis, nest)
        self.tiles = {**{name: nest.extents[name] for name in tiling.outer}, **self.count_tiles()}
        self.partials: list[Partial] = []
        self.targets = {store.array: self._target(store) for store in nest.reductions}
        self.columns = [store for store in nest.reductions if tiling.vector_axis in kept_by(store, nest)]
        per_row = [s for step in nest.passes for s in step.stores if not step.per_element] + [
            store for store in nest.reductions if store not in self.columns
        ]
        reread = {node.detail.array for step in nest.passes for node in step.reads}
        self.registers = {store.array: store.value.dtype for store in per_row if store.array in reread}
        self.arrays = {name: dtype for name, dtype in nest.dtypes if name not in nest.private}
        self.written = {store.array for store in nest.stores}
        # An element that a single pass stores may take the place of an input.
        self.restrict = bool(nest.reductions) and (nest.rows is not None or all(s.combine for s in nest.stores))
        self.build = Scaffold(self.storage, self.arrays, self.written, nest.symbols, self.restrict)

    @abc.abstractmethod
    def code(self) -> Code:
        """Build the kernel's SDFG, as a rule around `tile`, and generate its code."""

    @abc.abstractmethod
    def over_rows(self, start: Size, stop: Size) -> contextlib.AbstractContextManager[None]:
        """Open the scopes in which the tile axis takes this thread's rows of a tile."""

    @abc.abstractmethod
    def element_statements(self, step: Pass) -> Statements:
        """The statements of a pass for one vector."""

    def count_tiles(self) -> dict[Size, Size]:
        return {
            ROW_TILE: tile_count(self.height, self.tiling.tile_rows),
            COLUMN_TILE: tile_count(self.length, self.tiling.tile_columns),
        }

    @property
    def columns_in_registers(self) -> bool:
        """Whether a thread keeps its totals of columns in registers, not in the partial result."""
        return False

    @property
    def column_shares(self) -> list[tuple[Size, Size]]:
        """Which of a tile's partial results of a column is this thread's, and of how many. Nothing for a single one."""
        return []

    @property
    def row_exists(self) -> str:
        """The condition that the current row is inside the arrays. Nothing if it always is."""
        return ""

    def total_type(self, store: Store) -> str:
        return f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {self.nest.width}, {self.nest.width}>"

    def total(self, store: Store) -> str:
        """The code for the running total that the current vector goes into."""
        return f"total_{store.array}"

    def in_partial_result(self, store: Store) -> list[Size]:
        """The parameters that a reduction keeps, in the order in which its partial results lie."""
        return [name for name in self.nest.extents if name in kept_by(store, self.nest)]

    def row_result(self, store: Store) -> str:
        """The code for a row's finished reduction."""
        return f"total_{store.array}.result()"

    def declare_row(self) -> None:
        """Declare what lives from one pass over a row to the next."""
        for name, dtype in self.registers.items():
            self.build.register(f"row_{name}", vector_type(dtype, 1))

    def _target(self, store: Store) -> Access:
        """Where a tile's share of a reduction goes. Where that is not the result itself, it adds a partial one."""
        tiling, kept = self.tiling, kept_by(store, self.nest)
        shares = [(name, self.nest.extents[name]) for name in tiling.outer if name not in kept]
        if tiling.vector_axis not in kept:
            shares += [(tiling.tile_axis, self.height)] * (tiling.tile_axis not in kept)
            shares.append((COLUMN_TILE, self.tiles[COLUMN_TILE]))
        elif tiling.tile_axis not in kept:
            shares += [(ROW_TILE, self.tiles[ROW_TILE]), *self.column_shares]
        share_names, counts = [name for name, n in shares if n != 1], [n for _, n in shares if n != 1]
        if not counts:
            return store.target
        names = self.in_partial_result(store)
        extents = [self.nest.extents[name] for name in names]
        share, reduced = sizes.dot(share_names, sizes.dense_strides(counts)), sizes.symbol("share")
        layout = [(reduced, sizes.product(counts)), *zip(names, extents, strict=True)]
        if tiling.vector_axis not in kept:
            layout = [*layout[1:], layout[0]]
        offset = sizes.dot((name for name, _ in layout), sizes.dense_strides([n for _, n in layout]))
        # The finisher sees the kept parameters as they are, so that it can store where this kernel would have.
        numbers = {name: param(position) for position, (name, _) in enumerate(layout)}
        dtype = dict(self.nest.dtypes)[store.array]
        value = expr.read(Access("a0", (sizes.substitute(offset, numbers),)), dtype)
        target = Access("a1", (sizes.substitute(store.target.index[0], numbers),))
        columns = tuple((numbers[name], n) for name, n in layout)
        passes = (Pass(True, (Store(target, value, store.combine),)),)
        finisher = Nest(None, columns, passes, (("a0", dtype), ("a1", dtype)), self.nest.width)
        elements, is_by_element = sizes.product(n for _, n in layout), tiling.vector_axis not in kept
        self.partials.append(Partial(store.array, elements, finisher, sizes.product(counts), is_by_element))
        return Access(store.array, (sizes.substitute(offset, {reduced: share}),))

    def span(self, tile: Size, size: int | None, extent: Size) -> tuple[Size, Size]:
        if size is None or self.tiles[tile] == 1:
            return 0, extent
        whole = isinstance(extent, int) and extent % size == 0
        return tile * size, (tile + 1) * size if whole else sizes.minimum((tile + 1) * size, extent)

    def emit(self, statements: Statements, condition: str = "") -> None:
        whole = isinstance(self.length, int) and self.length % self.nest.width == 0
        code = statements.code(None if whole else self.length - self.tiling.vector_axis)
        self.build.tasklet(f"if ({condition}) {{\n{code}\n}}" if condition else code, statements.pointers)

    def vectors(self) -> Statements:
        return self.statements(self.tiling.vector_axis, self.nest.width, self.registers)

    @contextlib.contextmanager
    def over_columns(self, middle: Sequence[Size]) -> Iterator[None]:
        start, stop = self.span(COLUMN_TILE, self.tiling.tile_columns, self.length)
        mine = self.place_in_group * self.nest.width
        ranges: dict[Size, Range] = {name: (0, self.nest.extents[name], 1) for name in middle}
        vectors = {self.tiling.vector_axis: (start + mine, stop, self.nest.width * self.tiling.group_size)}
        with self.build.scope(ranges), self.build.scope(vectors, unroll=self.tiling.unroll):
            yield

    @property
    def running_columns(self) -> list[Store]:
        """The sums of columns to which one tile adds several terms."""
        return [store for store in self.columns if self._accumulates(store)]

    def _accumulates(self, store: Store) -> bool:
        return not kept_by(store, self.nest).issuperset(
            {self.tiling.tile_axis, *self.tiling.middle} & self.nest.extents.keys()
        )

    def add_stores(self, statements: Statements, step: Pass, shared: bool) -> None:
        """Add a pass's stores. With `shared`, other threads may scatter into the same elements."""
        for store in step.stores:
            if store.array in self.nest.scattered:
                statements.combine_anywhere(store, shared)
                continue
            value, target = statements.value(store.value), self.targets.get(store.array, store.target)
            if not store.combine or (store in self.columns and not self._accumulates(store)):
                statements.store(target, value, function="stream" if store.array in self.tiling.streamed else "store")
            elif store in self.columns and not self.columns_in_registers:
                statements.store(
                    target, f"{combiner(store)}::apply({statements.load(target, self.nest.width)}, {value})"
                )
            else:
                statements.write(f"{self.total(store)}.include({value}, n);")

    def start_total(self, store: Store) -> None:
        self.build.register(f"total_{store.array}", self.total_type(store))
        self.build.tasklet(f"total_{store.array}.start({neutral(store)});")

    def _store_per_row(self, statements: Statements, array: str, target: Access, value: str, condition: str) -> None:
        if array in self.registers:
            statements.write(f"row_{array} = {value};")
        if array not in self.nest.private:
            statements.store(target, value, " && ".join(filter(None, [self.row_leader, condition])))

    def sweep(self, step: Pass) -> None:
        """Run a pass's statements for each of this thread's vectors of a row."""
        with self.over_columns(self.tiling.middle):
            self.emit(self.element_statements(step), self.row_exists)

    def finish_row(self, store: Store, result: str) -> None:
        statements = self.statements()
        statements.write(f"const auto result = {result};")
        self._store_per_row(statements, store.array, self.targets[store.array], "result", self.row_exists)
        self.emit(statements)

    def element_pass(self, step: Pass) -> None:
        totals = [store for store in step.stores if store.array in self.targets and store not in self.columns]
        for store in totals:
            self.start_total(store)
        self.sweep(step)
        for store in totals:
            self.finish_row(store, self.row_result(store))

    def _row_pass(self, step: Pass) -> None:
        statements = self.statements(registers=self.registers)
        for store in step.stores:
            value = statements.value(p.cast(store.value, dict(self.nest.dtypes)[store.array]))
            self._store_per_row(statements, store.array, store.target, value, "")
        self.emit(statements, self.row_exists)

    def start_columns(self, store: Store) -> None:
        """Set a tile's totals of its columns to the identity."""
        statements = self.vectors()
        fill = f"so::splat<{ctype(store.value.dtype)}, {self.nest.width}>({neutral(store)})"
        statements.store(self.targets[store.array], fill)
        with self.over_columns([name for name in self.tiling.middle if name in kept_by(store, self.nest)]):
            self.emit(statements, self.row_exists if self.tiling.tile_axis in kept_by(store, self.nest) else "")

    def tile(self) -> None:
        """Add the work of one tile to the open scopes."""
        running = self.running_columns
        per_tile = [store for store in running if self.tiling.tile_axis not in kept_by(store, self.nest)]
        for store in per_tile:
            self.start_columns(store)
        with self.over_rows(*self.span(ROW_TILE, self.tiling.tile_rows, self.height)):
            for store in running:
                if store not in per_tile:
                    self.start_columns(store)
            self.declare_row()
            for step in self.nest.passes:
                (self.element_pass if step.per_element else self._row_pass)(step)

    def kernel(self) -> Kernel:
        nest = self.nest
        roots = [root for store in nest.stores for root in store.roots]
        cost = p.cost(roots) + _COST_OF_AN_ACCESS * len(self.arrays)
        size = sizes.product(nest.extents.values())
        return Kernel(
            code=self.code(),
            arrays=tuple(self.arrays.items()),
            written=frozenset(self.written),
            symbols=tuple(nest.symbols),
            restrict=self.restrict,
            reach=(size, *reach_of(roots, nest.extents)),
            work=sizes.normal(size * max(1, cost // max(1, nest.width // 2))),
            block=self.tiling.block,
            is_nest=True,
        )
