"""What all schedules of a nest as CUDA threads share.

With reductions a block takes a tile. Its threads form groups: `y` is a thread's group, which works on one row at a
time, and `x` its place in that group along the vector axis.
"""

import contextlib
from collections.abc import Iterator, Mapping

from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.nests import Pass
from sdfg_opt.codegen.schedule import Code, Schedule
from sdfg_opt.codegen.statements import Statements, combiner, ctype, size_code
from sdfg_opt.dace_bridge.generated_code import cuda_body
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size

BLOCK_INDEX, THREAD_INDEX = map(sizes.symbol, ("block", "thread"))
X, Y, TURN, SKEW = map(sizes.symbol, ("x", "y", "turn", "skew"))


def digits(number: Size, radices: Mapping[Size, Size]) -> dict[Size, Size]:
    """The number's digits in a mixed radix, by name. The first exceeds its radix if the number is too large."""
    values = {}
    for position, (name, radix) in reversed(list(enumerate(radices.items()))):
        values[name] = sizes.modulo(number, radix) if position else number
        number = sizes.floor_div(number, radix) if position else 0
    return dict(reversed(values.items()))


def all_of(*conditions: str) -> str:
    return " && ".join(filter(None, conditions))


class CudaSchedule(Schedule):
    statements, storage = CudaStatements, "GPU_Global"
    place_in_group, row_leader = X, "x == 0"
    given: Mapping[Expr, str] = {}
    """Code for the values that the thread has in registers or shared memory by now."""

    @property
    def groups(self) -> int:
        return self.tiling.block // self.tiling.group_size

    @property
    def turns(self) -> Size:
        """How many rows of a tile each group takes."""
        return sizes.ceil_div(self.tiling.tile_rows or self.height, self.groups)

    @property
    def row_exists(self) -> str:
        """The condition that a group has a row. Those past the last one must still join the block's reductions."""
        exact = isinstance(self.height, int) and self.height % (self.tiling.tile_rows or self.groups) == 0
        return "" if exact else f"{self.tiling.tile_axis} < {size_code(self.height)}"

    @contextlib.contextmanager
    def where(self, values: Mapping[Size, Size]) -> Iterator[None]:
        """Open scopes in which each name has a value, which may use the names before it."""
        with contextlib.ExitStack() as stack:
            for name, at in values.items():
                stack.enter_context(self.build.scope({name: (at, at + 1, 1)}))
            yield

    @contextlib.contextmanager
    def over_rows(self, start: Size, stop: Size) -> Iterator[None]:
        row = start + TURN * self.groups + Y
        with self.build.scope({TURN: (0, self.turns, 1)}), self.where({self.tiling.tile_axis: row}):
            yield

    def vectors(self) -> CudaStatements:
        statements = CudaStatements(self.tiling.vector_axis, self.nest.width, self.registers)
        statements.given.update(self.given)
        return statements

    def element_statements(self, step: Pass) -> CudaStatements:
        statements = self.vectors()
        self.add_stores(statements, step, shared=True)
        return statements

    def emit_counted(self, statements: Statements, count: str, condition: str) -> None:
        assert isinstance(statements, CudaStatements)
        code = statements.counted(count)
        self.build.tasklet(f"if ({condition}) {{\n{code}\n}}" if condition else code, statements.pointers)

    def in_partial_result(self, store: Store) -> list[Size]:
        """The order of the result itself, if that has no gaps. A finisher can then index both alike."""
        runs = indexing.box(store.target, self.nest.extents)
        return list(runs[0].params[::-1]) if runs else super().in_partial_result(store)

    def total_type(self, store: Store) -> str:
        """Each lane is a register, so the total of a row has one."""
        lanes = self.nest.width if store in self.columns else 1
        return f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {self.nest.width}, {lanes}>"

    def short_total_type(self, store: Store) -> str:
        return f"so::ShortTotal<{combiner(store)}, {ctype(store.value.dtype)}, {self.nest.width}>"

    def across_row(self, store: Store, value: str) -> str:
        function = "across_interleaved_row" if self.tiling.interleaved else "across_row"
        return f"so::{function}<{combiner(store)}, {self.tiling.group_size}, {self.groups}>({value})"

    def across_column(self, store: Store) -> str:
        """The code that combines the groups' totals of their columns, for the first group."""
        kind = f"<{combiner(store)}, {self.tiling.group_size}, {self.groups}>"
        return f"so::across_column{kind}({self.total(store)}.lanewise())"

    def row_result(self, store: Store) -> str:
        return self.across_row(store, super().row_result(store))

    @contextlib.contextmanager
    def grid(self, blocks: Size, places: Mapping[Size, Size], threads: Size | None = None) -> Iterator[None]:
        """Open the grid, with each name in `places` set to its value for the thread.

        Threads from number `threads` on return at once, since a loop that may be empty would cost all registers.
        """
        with (
            self.build.scope({BLOCK_INDEX: (0, blocks, 1)}, "GPU_Device"),
            self.build.scope({THREAD_INDEX: (0, self.tiling.block, 1)}, "GPU_ThreadBlock"),
        ):
            if threads is not None and threads != blocks * self.tiling.block:
                self.build.tasklet(f"if ({self.tiling.block} * block + thread >= {size_code(threads)}) return;")
            with self.where(places):
                yield

    def code(self) -> Code:
        """Build the kernel with a block for each tile."""
        blocks, radices = sizes.product(self.tiles.values()), [(Y, self.groups), (X, self.tiling.group_size)]
        coordinates = digits(THREAD_INDEX, dict(reversed(radices) if self.tiling.interleaved else radices))
        # Every thread and block has a place, and must reach the barriers.
        with self.grid(blocks, digits(BLOCK_INDEX, self.tiles) | coordinates):
            self.tile()
        return Code(cuda_body(self.build.sdfg), blocks=blocks)
