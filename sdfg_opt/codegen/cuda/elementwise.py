"""Nests without reductions on CUDA: a thread for each vector."""

from sdfg_opt.codegen.cuda import operands
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.rows import BASE, RowSchedule
from sdfg_opt.codegen.cuda.schedule import BLOCK_INDEX, SKEW, THREAD_INDEX, CudaSchedule, X, Y, digits
from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.nests import Pass
from sdfg_opt.codegen.schedule import COLUMN_TILE, ROW_TILE, Code
from sdfg_opt.codegen.statements import ctype, size_code
from sdfg_opt.dace_bridge.generated_code import cuda_body
from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size

_VECTOR = sizes.symbol("vector")


class FlatSchedule(RowSchedule):
    """The threads of the whole grid are numbered through. Each has a batch of one vector."""

    @property
    def columns_of_tile(self) -> tuple[Size, Size]:
        return 0, self.length

    @property
    def _loads_exceed_registers(self) -> bool:
        varying = (node for node in self.nest.passes[0].reads if self.tiling.vector_axis in node.detail.symbols)
        return sum(operands.registers_for(node.dtype, self.nest.width) for node in varying) > CUDA.most_registers

    def code(self) -> Code:
        axis, width, block = self.tiling.vector_axis, self.nest.width, self.tiling.block
        radices = {name: extent for name, extent in self.nest.extents.items() if name != axis}
        radices[_VECTOR] = sizes.ceil_div(self.length + (width - 1 if self.skew else 0), width)
        threads = sizes.product(radices.values())
        blocks, places = sizes.ceil_div(threads, block), digits(BLOCK_INDEX * block + THREAD_INDEX, radices)
        places |= {SKEW: self.tiling.skew, BASE: _VECTOR * width} if self.skew else {axis: _VECTOR * width}
        with self.grid(blocks, places, threads):
            if self.skew:
                self.given = self.fetch(self.declare_streams(self.nest.passes), "")
                self.for_each_slot(self.element_statements(self.nest.passes[0]), "")
            elif self._loads_exceed_registers:
                # Without a branch at each load, ptxas starts them all at once, and spills.
                count = f"Min({width}, {size_code(self.length)} - {axis})"
                self.emit_counted(self.element_statements(self.nest.passes[0]), count, "")
            else:
                self.emit(self.element_statements(self.nest.passes[0]))
        return Code(cuda_body(self.build.sdfg), blocks=blocks)


class TransposingSchedule(CudaSchedule):
    """A block takes a square. Operands that are contiguous along the tile axis pass through shared memory.

    the threads lie along the tile axis:    load the transposed operands into squares
    the threads lie along the vector axis:  the statements, with transposed results going into squares
    the threads lie along the tile axis:    store those
    """

    def _emit_along(self, statements: CudaStatements) -> None:
        """Emit statements with the threads of a group side by side on their vector axis."""
        tiles = {self.tiling.tile_axis: ROW_TILE, self.tiling.vector_axis: COLUMN_TILE}
        along, across = sorted(tiles, key=lambda axis: axis != statements.vector_axis)
        places = {along: X * self.nest.width, across: Y}
        stops = {axis: size_code(self.nest.extents[axis]) for axis in tiles}
        with self.where({axis: tile * CUDA.square + places[axis] for axis, tile in tiles.items()}):
            inside = " && ".join(f"{axis} < {stop}" for axis, stop in stops.items())
            self.emit_counted(statements, f"Min({self.nest.width}, {stops[along]} - {along})", inside)

    def _square(self, dtype: str) -> str:
        name = f"square{len(self._squares)}"
        self._squares.append(f"    __shared__ so::Square<{ctype(dtype)}, {CUDA.square}> {name};\n")
        return name

    def tile(self) -> None:
        width, across = self.nest.width, self.tiling.tile_axis
        reads, stores = operands.transposed(self.nest, across, self.tiling.vector_axis)
        loading, working, storing = CudaStatements(across, width), self.vectors(), CudaStatements(across, width)
        put, get = f"put_row(y, {width} * x", f"column_from<{width}>({width} * x, y)"
        for node in reads:
            square = self._square(node.dtype)
            loading.write(f"{square}.{put}, {loading.value(node)});")
            working.given[node] = f"{square}.{get}"
        for store in stores:
            square = self._square(store.value.dtype)
            working.write(f"{square}.{put}, {working.value(store.value)});")
            storing.store(store.target, f"{square}.{get}")
        self.add_stores(working, Pass(True, tuple(s for s in self.nest.stores if s not in stores)), shared=True)
        if reads:
            self._emit_along(loading)
            self.build.tasklet("__syncthreads();")
        self._emit_along(working)
        if stores:
            self.build.tasklet("__syncthreads();")
            self._emit_along(storing)

    def code(self) -> Code:
        self._squares: list[str] = []
        code = super().code()
        return Code("".join(self._squares) + code.text, blocks=code.blocks)
