"""A nest as loops on the CPU. One thread takes a tile, a row at a time."""

import contextlib
from collections.abc import Iterator

from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.cpu.stash import Stash
from sdfg_opt.codegen.cpu.statements import CpuStatements
from sdfg_opt.codegen.cpu.tiling import scatters_rows, swept_matrix
from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.codegen.schedule import COLUMN_TILE, ROW_TILE, Code, Kernel, Partial, Schedule
from sdfg_opt.codegen.statements import THREAD_COUNT, Statements, size_code
from sdfg_opt.codegen.tiling import Tiling
from sdfg_opt.dace_bridge.generated_code import cpu_function
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir import sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.sizes import Size

_OWNER = sizes.symbol("owner")


class CpuSchedule(Schedule):
    statements, storage = CpuStatements, "CPU_Heap"

    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        super().__init__(nest, tiling)
        self.stash = Stash.of(nest)
        is_cut = (tiling.tile_columns or 0) in range(1, typical(self.length))
        self._swept = None if is_cut else swept_matrix(nest)
        axes = {**{name: name for name in tiling.outer}, ROW_TILE: tiling.tile_axis, COLUMN_TILE: tiling.vector_axis}
        self.parallel = [tile for tile, axis in axes.items() if not nest.scattered or axis in nest.disjoint]
        """The loops over tiles that threads share. A scatter takes the others in order, and so needs no atomics."""
        count = sizes.product(typical(self.tiles[tile]) for tile in self.parallel)
        self.has_owners = count < CPU.fewest_scatter_tiles and scatters_rows(nest)
        """Whether every thread walks all rows, and takes those that go to its own part of the result."""
        if self.has_owners:
            self.tiles = {_OWNER: sizes.symbol(THREAD_COUNT), **self.tiles}
            self.parallel = [_OWNER]

    @contextlib.contextmanager
    def over_rows(self, start: Size, stop: Size) -> Iterator[None]:
        with self.build.scope({self.tiling.tile_axis: (start, stop, 1)}):
            if self.has_owners:
                statements = self.statements()
                offset = statements.value(self.nest.stores[0].positions[0])
                statements.write(f"if (so::owner_of(so::lane({offset}, 0), {THREAD_COUNT}) != {_OWNER}) continue;")
                self.emit(statements)
            yield

    def declare_row(self) -> None:
        super().declare_row()
        for name, kind in self.stash.declarations().items() if self.stash else ():
            self.build.register(name, kind)
        if self.stash and (code := self.stash.reservations()):
            self.build.tasklet(code)

    def vectors(self) -> Statements:
        statements = CpuStatements(self.tiling.vector_axis, self.nest.width, self.registers)
        statements.is_loop_body = True
        return statements

    def element_statements(self, step: Pass) -> Statements:
        statements = self.vectors()
        if self.stash:
            self.stash.serve(statements, step)
        self.add_stores(statements, step, shared=False)
        if self._swept and statements.stride(self._swept) == 1:
            statements.write(f"so::fetch_ahead({statements.pointer(self._swept)});")
        elif self.nest.rows and step is self._longest_pass:
            self._fetch_next_row(statements)
        return statements

    @property
    def _longest_pass(self) -> Pass:
        candidates = [step for step in self.nest.passes if step.per_element]
        return max(reversed(candidates), key=lambda step: p.cost(store.value for store in step.stores))

    def _fetch_next_row(self, statements: Statements) -> None:
        """Prefetch the next row's inputs. Otherwise the first pass waits for memory, which idles during the others."""
        reads = (node for step in self.nest.passes if step.per_element for node in step.reads if not node.args)
        for access in dict.fromkeys(node.detail for node in reads if node.detail.array not in self.written):
            step = sizes.slope(access.index[0], self.tiling.tile_axis)
            if step and statements.stride(access) == 1:
                statements.write(f"__builtin_prefetch({statements.pointer(access)} + {size_code(step)}, 0, 2);")

    def code(self) -> Code:
        ranges = {name: (0, count, 1) for name, count in self.tiles.items() if count != 1}
        shared = {name: ranges.pop(name) for name in self.parallel if name in ranges}
        with (
            self.build.scope(shared, "CPU_Multicore"),
            self.build.scope(ranges if ranges or shared else {ROW_TILE: (0, 1, 1)}),
        ):
            self.tile()
            if self.tiling.streamed:
                self.build.tasklet("so::stream_fence();")
        return Code(*cpu_function(self.build.sdfg))


def generate(nest: Nest, tiling: Tiling) -> tuple[Kernel, list[Partial]]:
    schedule = CpuSchedule(nest, tiling)
    return schedule.kernel(), schedule.partials
