"""Sums of columns on CUDA: a thread stays with one vector of columns, and runs down the rows of its tile."""

import contextlib
from collections.abc import Iterator, Sequence

from sdfg_opt.codegen.cuda import operands
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.schedule import SKEW, TURN, CudaSchedule, X, Y, all_of
from sdfg_opt.codegen.schedule import COLUMN_TILE, ROW_TILE
from sdfg_opt.codegen.statements import Statements, size_code, vector_type
from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size


class ColumnSchedule(CudaSchedule):
    @property
    def columns_in_registers(self) -> bool:
        return True

    def total_type(self, store: Store) -> str:
        terms = sizes.product((self.turns, *(self.nest.extents[name] for name in self.tiling.middle)))
        is_short = store in self.columns and sizes.at_most(terms, CUDA.most_terms_per_thread)
        return self.short_total_type(store) if is_short else super().total_type(store)

    def start_columns(self, store: Store) -> None:
        self.start_total(store)

    def _hoist(self) -> None:
        """Compute once what is the same in all rows."""
        statements, room = self.vectors(), CUDA.hoisted_registers
        names: dict[Expr, str] = {}
        for node in operands.invariants(self.nest.passes[0], {self.tiling.tile_axis, *self.tiling.middle}, ()):
            if (room := room - operands.registers_for(node.dtype, self.nest.width)) >= 0:
                names[node] = name = f"fixed{len(names)}"
                self.build.register(name, vector_type(node.dtype, self.nest.width))
                statements.write(f"{name} = {statements.value(node)};")
        if names:
            with self.over_columns([]):
                self.emit(statements)
        self.given = names

    def _finish_columns(self, store: Store) -> None:
        name = f"column_{store.array}"
        self.build.register(name, vector_type(store.value.dtype, self.nest.width))
        self.build.tasklet(f"{name} = {self.across_column(store)};")
        statements = self.vectors()
        statements.store(self.targets[store.array], name)
        with self.over_columns([]):
            self.emit(statements, "y == 0")

    def tile(self) -> None:
        self._hoist()
        super().tile()
        for store in self.running_columns:
            self._finish_columns(store)


class SkewedColumnSchedule(ColumnSchedule):
    """For rows of odd length. A tile takes every n-th row, for n lanes, since those are misaligned alike.

    Its threads then move to the left by the skew, and so keep both their columns and their wide accesses.
    """

    @property
    def _band(self) -> int:
        """The rows that n tiles in a row share."""
        return self.turns * self.groups * self.nest.width

    def count_tiles(self) -> dict[Size, Size]:
        width = self.nest.width
        return {
            ROW_TILE: sizes.normal(sizes.ceil_div(self.height, self._band) * width),
            COLUMN_TILE: sizes.ceil_div(self.length + width - 1, self.tiling.tile_columns),
        }

    @property
    def row_exists(self) -> str:
        return f"{self.tiling.tile_axis} < {size_code(self.height)}"

    @contextlib.contextmanager
    def over_rows(self, start: Size, stop: Size) -> Iterator[None]:
        width = self.nest.width
        first = sizes.floor_div(ROW_TILE, width) * self._band + sizes.modulo(ROW_TILE, width)
        row = first + (TURN * self.groups + Y) * width
        with self.build.scope({TURN: (0, self.turns, 1)}), self.where({self.tiling.tile_axis: row}):
            yield

    @property
    def _first_column(self) -> Size:
        return COLUMN_TILE * self.tiling.tile_columns + X * self.nest.width - SKEW

    @contextlib.contextmanager
    def over_columns(self, middle: Sequence[Size]) -> Iterator[None]:
        skew = sizes.substitute(self.tiling.skew, {self.tiling.tile_axis: ROW_TILE})
        with self.where({SKEW: skew, self.tiling.vector_axis: sizes.maximum(self._first_column, 0)}):
            yield

    def emit(self, statements: Statements, condition: str = "") -> None:
        if statements.vector_axis is None:
            super().emit(statements, condition)
            return
        axis, stop = self.tiling.vector_axis, size_code(self.length)
        count = f"Min({size_code(self._first_column + self.nest.width)}, {stop}) - {axis}"
        self.emit_counted(statements, count, all_of(condition, f"{axis} < {stop}"))
