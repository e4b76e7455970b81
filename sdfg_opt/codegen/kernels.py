"""The schedule of a nest: its loops on the CPU or its threads on a GPU, around the same statements."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from sdfg_opt.codegen import scaffold
from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.codegen.scaffold import Range, Scaffold
from sdfg_opt.codegen.sources import Kernel
from sdfg_opt.codegen.stash import Stash
from sdfg_opt.codegen.statements import Statements, combiner, ctype, neutral, size_code, vector_type
from sdfg_opt.codegen.tiling import Tiling, extent_of, kept_by, tile_count
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Store, param
from sdfg_opt.ir.sizes import Size

_TILE_ACROSS, _TILE_ALONG, _TURN = map(sizes.symbol, ("tile_across", "tile_along", "turn"))
BLOCK_INDEX, THREAD_INDEX = map(sizes.symbol, ("block", "thread"))
_X, _Y = map(sizes.symbol, ("x", "y"))


@dataclasses.dataclass(frozen=True)
class Partial:
    """The results per tile that a kernel writes in place of `array`, and the nest that reduces `a0` to it as `a1`."""

    array: str
    elements: Size
    finisher: Nest


def digits(number: Size, radices: Mapping[Size, Size]) -> dict[Size, Size]:
    """The first digit exceeds its radix if the number is too large."""
    values = {}
    for position, (name, radix) in reversed(list(enumerate(radices.items()))):
        values[name] = sizes.modulo(number, radix) if position else number
        number = sizes.floor_div(number, radix) if position else 0
    return dict(reversed(values.items()))


class _Schedule:
    def __init__(self, nest: Nest, tiling: Tiling, device: str) -> None:
        self.nest, self.tiling, self.device = nest, tiling, device
        self.height, self.length = extent_of(tiling.across, nest), extent_of(tiling.along, nest)
        self.teams = tiling.block // tiling.team if device == "cuda" else 1
        self.tiles = {
            **{name: nest.extents[name] for name in tiling.outer},
            _TILE_ACROSS: tile_count(self.height, tiling.tile_across),
            _TILE_ALONG: tile_count(self.length, tiling.tile_along),
        }
        self.in_registers = device == "cuda" and nest.rows is None
        """Whether a thread keeps its sums of columns in registers, not in the partial result."""
        self.partials: list[Partial] = []
        self.targets = {store.array: self._target(store) for store in nest.reductions}
        self.columns = [store for store in nest.reductions if tiling.along in kept_by(store, nest)]
        per_row = [s for step in nest.passes for s in step.stores if not step.per_element] + [
            store for store in nest.reductions if store not in self.columns
        ]
        reread = {node.detail.array for step in nest.passes for node in step.reads}
        self.registers = {store.array: store.value.dtype for store in per_row if store.array in reread}
        self.arrays = {name: dtype for name, dtype in nest.dtypes if name not in nest.private}
        self.stash = Stash.of(nest) if device == "cpu" else None
        self.written = {store.array for store in nest.stores}
        # An element that a single pass stores may take the place of an input.
        self.restrict = bool(nest.reductions) and (nest.rows is not None or all(s.combine for s in nest.stores))
        self.build = Scaffold(device, self.arrays, self.written, nest.symbols, self.restrict)

    def _target(self, store: Store) -> Access:
        """Where a tile's share of a reduction goes."""
        tiling, kept = self.tiling, kept_by(store, self.nest)
        shares = [(name, self.nest.extents[name]) for name in tiling.outer if name not in kept]
        if tiling.along not in kept:
            shares += [(tiling.across, self.height)] * (tiling.across not in kept)
            shares.append((_TILE_ALONG, self.tiles[_TILE_ALONG]))
        elif tiling.across not in kept:
            shares += [(_TILE_ACROSS, self.tiles[_TILE_ACROSS]), (_Y, 1 if self.in_registers else self.teams)]
        share_names, counts = [name for name, n in shares if n != 1], [n for _, n in shares if n != 1]
        if not counts:
            return store.target
        names = [name for name in self.nest.extents if name in kept]
        extents = [self.nest.extents[name] for name in names]
        share, reduced = sizes.dot(share_names, sizes.dense_strides(counts)), sizes.symbol("share")
        layout = [(reduced, sizes.product(counts)), *zip(names, extents, strict=True)]
        if tiling.along not in kept:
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
        self.partials.append(Partial(store.array, sizes.product(n for _, n in layout), finisher))
        return Access(store.array, (sizes.substitute(offset, {reduced: share}),))

    def _span(self, tile: Size, size: int | None, extent: Size) -> tuple[Size, Size]:
        if size is None or self.tiles[tile] == 1:
            return 0, extent
        whole = isinstance(extent, int) and extent % size == 0
        return tile * size, (tile + 1) * size if whole else sizes.minimum((tile + 1) * size, extent)

    def _emit(self, statements: Statements, condition: str = "") -> None:
        whole = isinstance(self.length, int) and self.length % self.nest.width == 0
        code = statements.code(None if whole else self.length - self.tiling.along)
        self.build.tasklet(f"if ({condition}) {{\n{code}\n}}" if condition else code, statements.pointers)

    def _vectors(self) -> Statements:
        return Statements(self.device, self.tiling.along, self.nest.width, self.registers)

    @contextlib.contextmanager
    def _over_columns(self, middle: Sequence[Size]) -> Iterator[None]:
        start, stop = self._span(_TILE_ALONG, self.tiling.tile_along, self.length)
        mine = _X * self.nest.width if self.device == "cuda" else 0
        ranges: dict[Size, Range] = {name: (0, self.nest.extents[name], 1) for name in middle}
        vectors = {self.tiling.along: (start + mine, stop, self.nest.width * self.tiling.team)}
        with self.build.scope(ranges), self.build.scope(vectors, unroll=self.tiling.unroll):
            yield

    @property
    def _row_exists(self) -> str:
        """Threads past the last row do nothing, but must still take part in the block's reductions."""
        exact = self.device == "cpu" or (isinstance(self.height, int) and self.height % self._tile_height == 0)
        return "" if exact else f"{self.tiling.across} < {size_code(self.height)}"

    @property
    def _tile_height(self) -> int:
        return self.tiling.tile_across or self.teams

    def _accumulates(self, store: Store) -> bool:
        return not kept_by(store, self.nest).issuperset(
            {self.tiling.across, *self.tiling.middle} & self.nest.extents.keys()
        )

    def _element_stores(self, step: Pass) -> Statements:
        statements = self._vectors()
        if self.stash:
            self.stash.serve(statements, step)
        for store in step.stores:
            if store.array in self.nest.scattered:
                statements.combine_anywhere(store, shared=self.device == "cuda")
                continue
            value, target = statements.value(store.value), self.targets.get(store.array, store.target)
            if not store.combine or (store in self.columns and not self._accumulates(store)):
                statements.store(target, value, function="stream" if store.array in self.tiling.streamed else "store")
            elif store in self.columns and not self.in_registers:
                statements.store(
                    target, f"{combiner(store)}::apply({statements.load(target, self.nest.width)}, {value})"
                )
            else:
                statements.write(f"total_{store.array}.include({value}, n);")
        return statements

    def _start_total(self, store: Store) -> None:
        # On a GPU each lane is a register.
        kept = 1 if self.device == "cuda" and store not in self.columns else self.nest.width
        kind = f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {self.nest.width}, {kept}>"
        self.build.register(f"total_{store.array}", kind)
        self.build.tasklet(f"total_{store.array}.start({neutral(store)});")

    def _store_per_row(self, statements: Statements, array: str, target: Access, value: str, condition: str) -> None:
        if array in self.registers:
            statements.write(f"row_{array} = {value};")
        if array not in self.nest.private:
            leader = "x == 0" if self.device == "cuda" else ""
            statements.store(target, value, " && ".join(filter(None, [leader, condition])))

    @property
    def _longest_pass(self) -> Pass:
        candidates = [step for step in self.nest.passes if step.per_element]
        return max(reversed(candidates), key=lambda step: p.cost(store.value for store in step.stores))

    def _fetch_next_row(self, statements: Statements) -> None:
        """Otherwise the first pass waits for memory, and memory then idles while the others compute."""
        reads = (node for step in self.nest.passes if step.per_element for node in step.reads if not node.args)
        for access in dict.fromkeys(node.detail for node in reads if node.detail.array not in self.written):
            step = sizes.slope(access.index[0], self.tiling.across)
            if step and statements.stride(access) == 1:
                statements.write(f"__builtin_prefetch({statements.pointer(access)} + {size_code(step)}, 0, 2);")

    def _element_pass(self, step: Pass) -> None:
        totals = [store for store in step.stores if store.array in self.targets and store not in self.columns]
        for store in totals:
            self._start_total(store)
        with self._over_columns(self.tiling.middle):
            statements = self._element_stores(step)
            if self.device == "cpu" and self.nest.rows and step is self._longest_pass:
                self._fetch_next_row(statements)
            self._emit(statements, self._row_exists)
        for store in totals:
            statements, result = Statements(self.device), f"total_{store.array}.result()"
            if self.device == "cuda":
                result = f"so::across_row<{combiner(store)}, {self.tiling.team}, {self.teams}>({result})"
            statements.write(f"const auto result = {result};")
            self._store_per_row(statements, store.array, self.targets[store.array], "result", self._row_exists)
            self._emit(statements)

    def _row_pass(self, step: Pass) -> None:
        statements = Statements(self.device, registers=self.registers)
        for store in step.stores:
            value = statements.value(p.cast(store.value, dict(self.nest.dtypes)[store.array]))
            self._store_per_row(statements, store.array, store.target, value, "")
        self._emit(statements, self._row_exists)

    def _start_columns(self, store: Store) -> None:
        if self.in_registers:
            self._start_total(store)
            return
        statements = self._vectors()
        fill = f"so::splat<{ctype(store.value.dtype)}, {self.nest.width}>({neutral(store)})"
        statements.store(self.targets[store.array], fill)
        with self._over_columns([name for name in self.tiling.middle if name in kept_by(store, self.nest)]):
            self._emit(statements, self._row_exists if self.tiling.across in kept_by(store, self.nest) else "")

    def _finish_columns(self, store: Store) -> None:
        name = f"column_{store.array}"
        self.build.register(name, vector_type(store.value.dtype, self.nest.width))
        shape = f"{combiner(store)}, {self.tiling.team}, {self.teams}"
        self.build.tasklet(f"{name} = so::across_column<{shape}>(total_{store.array}.lanewise());")
        statements = self._vectors()
        statements.store(self.targets[store.array], name)
        with self._over_columns([]):
            self._emit(statements, "y == 0")

    @contextlib.contextmanager
    def _over_rows(self) -> Iterator[None]:
        start, stop = self._span(_TILE_ACROSS, self.tiling.tile_across, self.height)
        if self.device == "cpu":
            ranges = {self.tiling.across: (start, stop, 1)}
        else:
            turns = sizes.ceil_div(self.tiling.tile_across or self.height, self.teams)
            row = start + _TURN * self.teams + _Y
            ranges = {_TURN: (0, turns, 1), self.tiling.across: (row, row + 1, 1)}
        with contextlib.ExitStack() as stack:
            for name, bounds in ranges.items():
                stack.enter_context(self.build.scope({name: bounds}))
            yield

    def _tile(self) -> None:
        running = [store for store in self.columns if self._accumulates(store)]
        per_tile = [store for store in running if self.tiling.across not in kept_by(store, self.nest)]
        for store in per_tile:
            self._start_columns(store)
        with self._over_rows():
            for store in running:
                if store not in per_tile:
                    self._start_columns(store)
            for name, dtype in self.registers.items():
                self.build.register(f"row_{name}", vector_type(dtype, 1))
            for name, kind in self.stash.declarations().items() if self.stash else ():
                self.build.register(name, kind)
            for step in self.nest.passes:
                (self._element_pass if step.per_element else self._row_pass)(step)
        for store in running if self.in_registers else ():
            self._finish_columns(store)
        if self.tiling.streamed:
            self.build.tasklet("so::stream_fence();")

    @contextlib.contextmanager
    def _grid(self, blocks: Size, places: Mapping[Size, Size], threads: Size | None = None) -> Iterator[None]:
        """Threads from number `threads` on return at once. A loop that may be empty would cost them all registers."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.build.scope({BLOCK_INDEX: (0, blocks, 1)}, "GPU_Device"))
            stack.enter_context(self.build.scope({THREAD_INDEX: (0, self.tiling.block, 1)}, "GPU_ThreadBlock"))
            if threads is not None and threads != blocks * self.tiling.block:
                self.build.tasklet(f"if ({self.tiling.block} * block + thread >= {size_code(threads)}) return;")
            for name, at in places.items():
                stack.enter_context(self.build.scope({name: (at, at + 1, 1)}))
            yield

    def on_cuda(self) -> Size:
        """Returns the number of blocks."""
        if self.nest.reductions or self.nest.rows is not None:
            blocks = sizes.product(self.tiles.values())
            seat = digits(THREAD_INDEX, {_Y: self.teams, _X: self.tiling.team})
            # Every thread and block has a place, and must reach the barriers.
            with self._grid(blocks, digits(BLOCK_INDEX, self.tiles) | seat):
                self._tile()
            return blocks
        # Without reductions each thread takes one vector, and the grid is flat.
        along, vector = self.tiling.along, sizes.symbol("vector")
        radices = {name: extent for name, extent in self.nest.extents.items() if name != along}
        radices[vector] = sizes.ceil_div(self.length, self.nest.width)
        block, threads = self.tiling.block, sizes.product(radices.values())
        blocks, places = sizes.ceil_div(threads, block), digits(BLOCK_INDEX * block + THREAD_INDEX, radices)
        with self._grid(blocks, places | {along: vector * self.nest.width}, threads):
            self._emit(self._element_stores(self.nest.passes[0]))
        return blocks

    def on_cpu(self) -> None:
        ranges = {name: (0, count, 1) for name, count in self.tiles.items() if count != 1}
        # Scattered stores on one thread need no atomics, and add up in the same order every time.
        parallel = ranges and not self.nest.scattered
        with self.build.scope(ranges or {_TILE_ACROSS: (0, 1, 1)}, "CPU_Multicore" if parallel else "Sequential"):
            self._tile()


def generate(nest: Nest, tiling: Tiling, device: str) -> tuple[Kernel, list[Partial]]:
    schedule = _Schedule(nest, tiling, device)
    roots = [root for store in nest.stores for root in store.roots]
    cost = p.cost(roots) + 4 * len(schedule.arrays)
    size = sizes.product(nest.extents.values())
    parameters: list[str]
    if device == "cuda":
        blocks, code, parameters = schedule.on_cuda(), scaffold.cuda_body(schedule.build.sdfg), []
    else:
        schedule.on_cpu()
        blocks, (code, parameters) = 0, scaffold.cpu_function(schedule.build.sdfg)
    work = sizes.normal(size * max(1, cost // max(1, nest.width // 2)))
    positions = (node.detail for node in expr.walk(roots) if node.op == "index")
    kernel = Kernel(
        code=code,
        parameters=tuple(parameters),
        arrays=tuple(schedule.arrays.items()),
        written=frozenset(schedule.written),
        symbols=tuple(nest.symbols),
        restrict=schedule.restrict,
        reach=(size, *(sizes.substitute(position, nest.extents) for position in positions)),
        work=work,
        blocks=blocks,
        block=tiling.block,
    )
    return kernel, schedule.partials
