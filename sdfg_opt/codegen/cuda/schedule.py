"""A nest as CUDA threads.

With reductions a block takes a tile. Its threads form groups: `y` is a thread's group, which works on one row at a
time, and `x` its place in that group along the vector axis. Without reductions the grid is flat.
"""

import contextlib
from collections.abc import Iterator, Mapping

from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.codegen.schedule import Code, Kernel, Partial, Schedule
from sdfg_opt.codegen.statements import Statements, combiner, size_code, vector_type
from sdfg_opt.codegen.tiling import Tiling
from sdfg_opt.dace_bridge.generated_code import cuda_body
from sdfg_opt.ir import sizes
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size

BLOCK_INDEX, THREAD_INDEX = map(sizes.symbol, ("block", "thread"))
_X, _Y, _TURN = map(sizes.symbol, ("x", "y", "turn"))


def digits(number: Size, radices: Mapping[Size, Size]) -> dict[Size, Size]:
    """The number's digits in a mixed radix, by name. The first exceeds its radix if the number is too large."""
    values = {}
    for position, (name, radix) in reversed(list(enumerate(radices.items()))):
        values[name] = sizes.modulo(number, radix) if position else number
        number = sizes.floor_div(number, radix) if position else 0
    return dict(reversed(values.items()))


class CudaSchedule(Schedule):
    statements, storage = CudaStatements, "GPU_Global"
    place_in_group, row_leader = _X, "x == 0"

    @property
    def groups(self) -> int:
        return self.tiling.block // self.tiling.group_size

    @property
    def columns_in_registers(self) -> bool:
        return self.nest.rows is None

    @property
    def column_shares(self) -> list[tuple[Size, Size]]:
        return [] if self.columns_in_registers else [(_Y, self.groups)]

    @property
    def row_exists(self) -> str:
        """The condition that a group has a row. Those past the last one must still join the block's reductions."""
        exact = isinstance(self.height, int) and self.height % (self.tiling.tile_rows or self.groups) == 0
        return "" if exact else f"{self.tiling.tile_axis} < {size_code(self.height)}"

    @contextlib.contextmanager
    def over_rows(self, start: Size, stop: Size) -> Iterator[None]:
        turns = sizes.ceil_div(self.tiling.tile_rows or self.height, self.groups)
        row = start + _TURN * self.groups + _Y
        with self.build.scope({_TURN: (0, turns, 1)}), self.build.scope({self.tiling.tile_axis: (row, row + 1, 1)}):
            yield

    def element_statements(self, step: Pass) -> Statements:
        statements = self.vectors()
        self.add_stores(statements, step, shared=True)
        return statements

    def lanes_of_total(self, store: Store) -> int:
        """Each lane is a register, so the total of a row has one."""
        return self.nest.width if store in self.columns else 1

    def _across(self, store: Store) -> str:
        return f"<{combiner(store)}, {self.tiling.group_size}, {self.groups}>"

    def row_result(self, store: Store) -> str:
        return f"so::across_row{self._across(store)}({super().row_result(store)})"

    def start_columns(self, store: Store) -> None:
        (self.start_total if self.columns_in_registers else super().start_columns)(store)

    def _finish_columns(self, store: Store) -> None:
        """Combine the groups' totals of their columns, which the first group stores."""
        name = f"column_{store.array}"
        self.build.register(name, vector_type(store.value.dtype, self.nest.width))
        self.build.tasklet(f"{name} = so::across_column{self._across(store)}(total_{store.array}.lanewise());")
        statements = self.vectors()
        statements.store(self.targets[store.array], name)
        with self.over_columns([]):
            self.emit(statements, "y == 0")

    @contextlib.contextmanager
    def _grid(self, blocks: Size, places: Mapping[Size, Size], threads: Size | None = None) -> Iterator[None]:
        """Open the grid, with each name in `places` set to its value for the thread.

        Threads from number `threads` on return at once, since a loop that may be empty would cost all registers.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.build.scope({BLOCK_INDEX: (0, blocks, 1)}, "GPU_Device"))
            stack.enter_context(self.build.scope({THREAD_INDEX: (0, self.tiling.block, 1)}, "GPU_ThreadBlock"))
            if threads is not None and threads != blocks * self.tiling.block:
                self.build.tasklet(f"if ({self.tiling.block} * block + thread >= {size_code(threads)}) return;")
            for name, at in places.items():
                stack.enter_context(self.build.scope({name: (at, at + 1, 1)}))
            yield

    def _block_per_tile(self) -> Size:
        """Build the kernel with a block for each tile, and return the number of blocks."""
        blocks = sizes.product(self.tiles.values())
        coordinates = digits(THREAD_INDEX, {_Y: self.groups, _X: self.tiling.group_size})
        # Every thread and block has a place, and must reach the barriers.
        with self._grid(blocks, digits(BLOCK_INDEX, self.tiles) | coordinates):
            self.tile()
            for store in self.running_columns if self.columns_in_registers else ():
                self._finish_columns(store)
        return blocks

    def _thread_per_vector(self) -> Size:
        """Build the kernel with a thread for each vector, and return the number of blocks."""
        axis, vector = self.tiling.vector_axis, sizes.symbol("vector")
        radices = {name: extent for name, extent in self.nest.extents.items() if name != axis}
        radices[vector] = sizes.ceil_div(self.length, self.nest.width)
        block, threads = self.tiling.block, sizes.product(radices.values())
        blocks, places = sizes.ceil_div(threads, block), digits(BLOCK_INDEX * block + THREAD_INDEX, radices)
        with self._grid(blocks, places | {axis: vector * self.nest.width}, threads):
            self.emit(self.element_statements(self.nest.passes[0]))
        return blocks

    def code(self) -> Code:
        tiled = self.nest.reductions or self.nest.rows is not None
        blocks = self._block_per_tile() if tiled else self._thread_per_vector()
        return Code(cuda_body(self.build.sdfg), blocks=blocks)


def generate(nest: Nest, tiling: Tiling) -> tuple[Kernel, list[Partial]]:
    schedule = CudaSchedule(nest, tiling)
    return schedule.kernel(), schedule.partials
