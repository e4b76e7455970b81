"""Row kernels and sums of rows on CUDA: the threads of a group sweep a row side by side.

    for base in this thread's batches:
        for slot in range(batch):  fetch a vector of each stream
        for slot in range(batch):  the statements

A row that is a single batch is fetched once, for all passes. The sums of its columns are then in registers too.
"""

import contextlib
from collections.abc import Iterator, Sequence

from sdfg_opt.codegen.cuda import online, operands
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.schedule import SKEW, CudaSchedule, X, Y, all_of
from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.codegen.schedule import COLUMN_TILE
from sdfg_opt.codegen.statements import Statements, ctype, neutral, size_code, vector_type
from sdfg_opt.codegen.tiling import Tiling
from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size

BASE, _SLOT = map(sizes.symbol, ("base", "slot"))


class RowSchedule(CudaSchedule):
    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        super().__init__(nest, tiling)
        self.skew = SKEW if tiling.skew != 0 else 0
        self._held: dict[Expr, str] = {}
        self._online = {} if tiling.holds_rows else online.exponential_sums(nest)

    @property
    def columns_in_registers(self) -> bool:
        return self.tiling.holds_rows

    @property
    def column_shares(self) -> list[tuple[Size, Size]]:
        return [] if self.columns_in_registers else [(Y, self.groups)]

    @property
    def columns_of_tile(self) -> tuple[Size, Size]:
        return self.span(COLUMN_TILE, self.tiling.tile_columns, self.length)

    @property
    def _stride(self) -> int:
        """The distance between a thread's vectors."""
        return self.nest.width * self.tiling.group_size

    def total(self, store: Store) -> str:
        return super().total(store) + f"[{_SLOT}]" * (store in self.columns)

    def _register(self, hint: str, kind: str) -> str:
        name = f"{hint}{len(self.build.sdfg.arrays)}"
        self.build.register(name, kind)
        return name

    @contextlib.contextmanager
    def _over_batches(self) -> Iterator[None]:
        (start, stop), tiling = self.columns_of_tile, self.tiling
        first, step = start + X * self.nest.width, tiling.batch * self._stride
        batches = (first, first + 1, 1) if tiling.holds_rows else (first, stop + self.skew, step)
        with (
            self.build.scope({name: (0, self.nest.extents[name], 1) for name in tiling.middle}),
            self.where({SKEW: tiling.skew} if self.skew else {}),
            self.build.scope({BASE: batches}, unroll=1 if tiling.holds_rows else tiling.unroll),
        ):
            yield

    def _over_slots(self) -> contextlib.AbstractContextManager[None]:
        return self.build.scope({_SLOT: (0, self.tiling.batch, 1)}, unroll=self.tiling.batch)

    def _at_slot(self, statements: Statements, condition: str) -> None:
        """Emit statements for the vector in the current slot, if the row reaches so far."""
        (start, stop), axis, width = self.columns_of_tile, self.tiling.vector_axis, self.nest.width
        first, length = BASE + _SLOT * self._stride - self.skew, sizes.normal(stop - start)
        is_even = not self.skew and isinstance(self.length, int) and self.length % width == 0
        is_exact = is_even and isinstance(length, int) and length > 0 == length % (self.tiling.batch * self._stride)
        count = str(width) if is_even else f"Min({size_code(first + width)}, {size_code(stop)}) - {axis}"
        with self.where({axis: sizes.maximum(first, start) if self.skew else first}):
            self.emit_counted(statements, count, all_of(condition, "" if is_exact else f"{axis} < {size_code(stop)}"))

    def for_each_slot(self, statements: Statements, condition: str) -> None:
        with self._over_slots():
            self._at_slot(statements, condition)

    def declare_streams(self, passes: Sequence[Pass]) -> dict[Expr, str]:
        """The registers for as many of these passes' streams as there is room for."""
        names, room = {}, CUDA.held_registers if self.tiling.holds_rows else CUDA.fetched_registers
        for node in operands.streams(self.nest, passes, self.tiling.tile_axis, self.tiling.vector_axis):
            dtype = self.arrays[node.detail.array]
            if (room := room - self.tiling.batch * operands.registers_for(dtype, self.nest.width)) >= 0:
                kind = f"so::Slots<so::Fetched<{ctype(dtype)}, {self.nest.width}>, {self.tiling.batch}>"
                names[node] = f"{self._register('stream', kind)}[{_SLOT}]"
        return names

    def fetch(self, streams: dict[Expr, str], condition: str) -> dict[Expr, str]:
        """Fetch a batch, and return the code for each stream's value."""
        statements = self.vectors()
        for node, name in streams.items():
            statements.write(f"{name}.fetch({statements.pointer(node.detail)}, n);")
        if streams:
            self.for_each_slot(statements, condition)
        return {node: f"{name}.value()" for node, name in streams.items()}

    def declare_row(self) -> None:
        super().declare_row()
        if self.tiling.holds_rows:
            streams = self.declare_streams(self.nest.passes)
            with self._over_batches():
                self._held = self.fetch(streams, self.row_exists)

    def _hoisted(self, step: Pass) -> dict[Expr, str]:
        """Compute once what is the same along a row, and return the code for each such value."""
        statements, values = self.statements(registers=self.registers), {}
        fixed = operands.invariants(step, {self.tiling.vector_axis, *self.tiling.middle}, self.registers)
        for node in fixed[: CUDA.hoisted_registers]:
            name = self._register("fixed", vector_type(node.dtype, 1))
            statements.write(f"{name} = {statements.value(node)};")
            values[node] = f"so::spread<{ctype(node.dtype)}, {self.nest.width}>({name})"
        if values:
            self.emit(statements, self.row_exists)
        return values

    def sweep(self, step: Pass) -> None:
        sums = [total for earlier, found in self._online.values() if earlier is step for total in found]
        for total in sums:
            kind = f"so::ExponentialTotal<{ctype(total.exponent.dtype)}, {self.nest.width}>"
            self.build.register(self.total(total.store), kind)
            self.build.tasklet(f"{self.total(total.store)}.start();")
        hoisted, streams = self._hoisted(step), {} if self.tiling.holds_rows else self.declare_streams([step])
        with self._over_batches():
            self.given = hoisted | self._held | self.fetch(streams, self.row_exists)
            statements = self.element_statements(step)
            for total in sums:
                statements.write(f"{self.total(total.store)}.include({statements.value(total.exponent)}, n);")
            self.for_each_slot(statements, self.row_exists)
        self.given = {}

    def element_pass(self, step: Pass) -> None:
        if step not in self._online:
            super().element_pass(step)
            return
        for total in self._online[step][1]:
            statements = self.statements(registers=self.registers)
            shift = self._register("shift", vector_type(total.shift.dtype, 1))
            statements.write(f"{shift} = {statements.value(total.shift)};")
            self.emit(statements, self.row_exists)
            self.finish_row(total.store, self.across_row(total.store, f"{self.total(total.store)}.result({shift})"))

    def start_columns(self, store: Store) -> None:
        if not self.columns_in_registers:
            super().start_columns(store)
            return
        self.build.register(f"total_{store.array}", f"so::Slots<{self.short_total_type(store)}, {self.tiling.batch}>")
        with self._over_slots():
            self.build.tasklet(f"{self.total(store)}.start({neutral(store)});")

    def tile(self) -> None:
        super().tile()
        for store in self.running_columns if self.columns_in_registers else ():
            name, statements = self._register("column", vector_type(store.value.dtype, self.nest.width)), self.vectors()
            statements.store(self.targets[store.array], name)
            with self._over_batches(), self._over_slots():
                self.build.tasklet(f"{name} = {self.across_column(store)};")
                self._at_slot(statements, "y == 0")
