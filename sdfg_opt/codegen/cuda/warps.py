"""A tiled scope without states as blocks of four warps, which keep its tiles in registers and multiply them there.

The right operand of a product passes through a panel in shared memory. Local arrays that are not fragments lie in
shared memory as far as they fit, and otherwise in global memory.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.fragments import ROWS, THREADS, Dealing, Extents, Fragments, Product, bound
from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.cuda.tiles import TilePrinter, collides, kernel_of
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.schedule import Kernel
from sdfg_opt.codegen.scope_printing import address
from sdfg_opt.codegen.statements import combiner, ctype, literal, neutral, size_code, vector_type
from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Loop, Operation, Scope, Store
from sdfg_opt.ir.sizes import Size

_PANELS, _OPERAND, _SUMS = "panels", "operand", "sums"
_SMALLEST_DIVISOR = 1e-30
_ELEMENT, _OUTER, _INNER = map(sizes.symbol, ("element", "outer", "inner"))


class _PairStatements(CudaStatements):
    """Lines for a thread's pair `j` of columns in its row `h`. The first `n` of the two exist.

    Beside products of halves they are `rough`: exponentials and quotients may be off by a few units in the last place.
    """

    def __init__(self, column: Size | None, fragments: Mapping[str, int], is_rough: bool) -> None:
        super().__init__(column, 1 if column is None else 2)
        self._fragments, self._is_rough = fragments, is_rough

    def load(self, access: Access, width: int, positions: tuple[Expr, ...] = (), dtype: str = "") -> str:
        if access.array not in self._fragments:
            return super().load(access, width, positions, dtype)
        if self._fragments[access.array]:
            return f"{access.array}.get(j, h)"
        return f"so::splat<{ctype(dtype)}, {width}>({access.array}[h].lane[0])"

    def primitive(self, node: Expr, args: list[str], width: int) -> str:
        if node.op.startswith("round_") and width == 2:
            return f"so::round_pair_to<{ctype(node.op.removeprefix('round_'))}>({args[0]})"
        if self._is_rough and (node.op, node.dtype) == ("div", "float32") and node.args[1].op == "constant":
            # As PyTorch divides by a number on a GPU.
            divisor = node.args[1].detail
            if _SMALLEST_DIVISOR < abs(divisor) < 1 / _SMALLEST_DIVISOR:
                return (
                    f"so::mul({args[0]}, so::splat<float, {width}>({literal(expr.constant(1 / divisor, 'float32'))}))"
                )
        if self._is_rough and (node.op, node.dtype) == ("exp", "float32"):
            (power,) = node.args
            if power.op == "neg" and power.args[0].op == "abs":
                return f"so::rough_exp({args[0]})"
        return super().primitive(node, args, width)

    def code(self, remaining: Size | None = None) -> str:
        return "\n".join([*self._reads, *self._writes])


@dataclasses.dataclass(frozen=True)
class _Panel:
    """The right operand of a product, in terms of `outer` and `inner`. Products with equal ones can share it."""

    value: Expr
    dtype: str
    extents: tuple[Size, Size]
    shape: tuple[int, int]
    size: int
    """In bytes."""

    @classmethod
    def of(cls, product: Product) -> "_Panel":
        outer, inner = product.panel_axes
        value = expr.substitute(product.right, {outer: _OUTER, inner: _INNER})
        extents, shape = (product.extents[outer], product.extents[inner]), (product.piece(outer), product.piece(inner))
        return cls(value, product.dtype, extents, shape, product.panel_bytes)


def _arrays_read(roots: Iterable[Expr]) -> list[str]:
    return [node.detail.array for node in expr.walk(roots) if node.op == "read"]


class _WarpPrinter(TilePrinter):
    threads = THREADS

    def __init__(self, flat: FlatScope) -> None:
        super().__init__(flat)
        self._fragments = Fragments(flat)
        self.arrays, self._columns = self._fragments.arrays, dict(self._fragments.columns)
        self._products = self._fragments.products
        self._is_rough = any(product.dtype in dtypes.HALVES for product in self._products.values())
        self._panel_bytes = max(self._panel_sizes(flat.scope), default=0)
        self.in_registers, self.in_shared_memory = set(self._columns), self._fitting_shared_memory()
        self._changing = {_PANELS, *flat.scope.outputs, *flat.scope.all_locals} - self.in_registers
        self._read: set[str] = set()
        self._written: set[str] = set()
        """The arrays in memory that the block has used since its last barrier."""
        self._staged: dict[_Panel, int] = {}

    def _fitting_shared_memory(self) -> set[str]:
        names = (name for name in self.flat.scope.all_locals if name not in self._columns)
        size = {name: self.arrays[name].span * dtypes.itemsize(self.arrays[name].dtype) for name in names}
        found, room = set(), CUDA.static_shared_bytes - self._panel_bytes
        for name in sorted((name for name in size if isinstance(size[name], int)), key=size.__getitem__):
            if (room := room - size[name] - 16) >= 0:
                found.add(name)
        return found

    def _early_panels(self, scope: Scope) -> list[_Panel]:
        """The panels of a scope's products, if all can be filled when it starts. That takes a single barrier."""
        products = [self._products[part] for part in scope.body if part in self._products]
        panels = list(dict.fromkeys(map(_Panel.of, products)))
        are_whole = all(bound(extent) for panel in panels for extent in panel.extents)
        are_given = set(_arrays_read(panel.value for panel in panels)) <= set(self.flat.scope.inputs)
        fit = sum(panel.size for panel in panels) <= CUDA.panel_bytes
        return panels if are_whole and are_given and fit and scope.body == scope.loops else []

    def _panel_sizes(self, scope: Scope) -> Iterator[int]:
        yield sum(panel.size for panel in self._early_panels(scope))
        for part in scope.body:
            if isinstance(part, Scope):
                yield from self._panel_sizes(part)
            elif part in self._products:
                yield self._products[part].panel_bytes

    def _barrier(self) -> None:
        if self._read or self._written:
            self.write("__syncthreads();")
            self._read, self._written = set(), set()

    def _will_use(self, read: Iterable[str] = (), written: Iterable[str] = ()) -> None:
        """Synchronize the block first, if another thread may still be at one of these arrays."""
        read, written = self._changing.intersection(read), self._changing.intersection(written)
        if (read | written) & self._written or written & self._read:
            self._barrier()
        self._read, self._written = self._read | read, self._written | written

    def _wait_for(self, names: Iterable[str]) -> None:
        """Barriers come before the loops that need them."""

    @contextlib.contextmanager
    def _repeated(self, opening: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        """A loop or a condition. No use of memory is pending where its body starts or ends."""
        self._barrier()
        with opening:
            yield
            self._barrier()

    def declare_locals(self) -> None:
        if self._panel_bytes:
            self.write(f"__shared__ uint4 {_PANELS}[{self._panel_bytes // 16}];")
        for name in (name for name in self.flat.scope.all_locals if name not in self._columns):
            self.declare(name)

    def _declare_fragment(self, name: str, start: str = "") -> None:
        dtype, columns = self.arrays[name].dtype, self._columns[name]
        if columns:
            self.write(f"so::Fragment<{ctype(dtype)}, {columns}> {name};{start and f' {name}.fill({start});'}")
        else:
            self._declare_rows(name, dtype, start)

    def _declare_rows(self, name: str, dtype: str, start: str) -> None:
        value = start and f"{{{{{start}}}}}, {{{{{start}}}}}"
        self.write(f"{vector_type(dtype, 1)} {name}[2] = {{{value}}};")

    def start_locals(self, scope: Scope) -> None:
        stores = (store for loop in scope.loops for store in loop.stores)
        starts = {store.array: neutral(store) for store in stores if store.combine and store.array in scope.locals}
        for name in (name for name in scope.locals if name in self._columns):
            self._declare_fragment(name, starts.pop(name, ""))
        self._will_use(written=starts)
        self._assign(starts)

    def body(self, scope: Scope, parts: Iterable[Operation]) -> None:
        self._barrier()
        if panels := self._early_panels(scope):
            self._stage(panels)
        super().body(scope, parts)
        self._staged = {}
        self._barrier()

    def inner_scope(self, scope: Scope) -> None:
        self._barrier()
        super().inner_scope(scope)

    def _stage(self, panels: Sequence[_Panel]) -> None:
        """Fill the panels, one after the other in shared memory, and pad them with zeros."""
        self._will_use(_arrays_read(panel.value for panel in panels), [_PANELS])
        self._staged = {panel: sum(other.size for other in panels[:at]) // 16 for at, panel in enumerate(panels)}
        for panel in panels:
            (rows, columns), (outer, inner), place = panel.shape, map(size_code, panel.extents), self._place_of(panel)
            statements = CudaStatements()
            statements.write(f"value = {statements.value(panel.value)};")
            copy = self._matrix_in(panel)
            call = copy and f"if (!so::copy_panel<{rows}, {columns}>({place}, {copy}, {outer}, {inner}))"
            with self.block(call):
                self.write("#pragma unroll 1" if copy else "#pragma unroll 4")
                with self.counting(_ELEMENT, rows * columns, THREADS, "threadIdx.x"):
                    self.digits(_ELEMENT.name, {_OUTER: rows, _INNER: columns})
                    self.write("so::Vec<float, 1> value;")
                    with self.block(f"if ({_OUTER} < {outer} && {_INNER} < {inner})"):
                        self.statements(statements)
                    pitch = f"so::panel_pitch<{ctype(panel.dtype)}, {columns}>"
                    self.write(f"so::store({place} + {_OUTER} * {pitch} + {_INNER}, value, so::Full{{}});")
        self.write("so::await_panels();")

    def _place_of(self, panel: _Panel) -> str:
        return f"reinterpret_cast<{ctype(panel.dtype)}*>({_PANELS} + {self._staged[panel]})"

    def _matrix_in(self, panel: _Panel) -> str:
        """The address and the stride of the panel's source, if it is a plain copy of contiguous rows of an input."""
        value = panel.value
        if value.op != "read" or value.args or value.detail.array not in self.flat.scope.inputs:
            return ""
        split = indexing.terms(value.detail.index[0], dict(zip((_OUTER, _INNER), panel.extents, strict=True)))
        if not split or split[1].get(_INNER) != 1 or self.arrays[value.detail.array].dtype != panel.dtype:
            return ""
        return f"{address(value.detail, (_OUTER, _INNER))}, Index({size_code(split[1].get(_OUTER, 0))})"

    @contextlib.contextmanager
    def _in_pieces(self, product: Product, name: Size) -> Iterator[Product]:
        """Loop over the pieces of a parameter that is too long for the tile, and give the product of one."""
        extent, piece, number = product.extents[name], product.piece(name), sizes.symbol(f"piece_of_{name}")
        if bound(extent):
            yield product
            return
        moved = {name: piece * number + name}
        is_even = sizes.modulo(extent, piece) == 0
        length = piece if is_even else sizes.minimum(piece, sizes.normal(extent - piece * number))
        left, right = (expr.substitute(operand, moved) for operand in (product.left, product.right))
        target, extents = product.target.substitute(moved), {**product.extents, name: length}
        with self._repeated(self.counting(number, sizes.ceil_div(extent, piece))):
            yield dataclasses.replace(product, target=target, left=left, right=right, extents=extents)
        self._staged = {}

    def _temporary(self, name: str, dtype: str, product: Product, column: Size) -> Access:
        self.arrays[name], self._columns[name] = TensorType(dtype, (1,), (1,)), product.piece(column)
        self._declare_fragment(name)
        return Access(name, (ROWS * column + product.row,))

    def _multiply(self, product: Product, sums: str) -> None:
        row, depth, left, panel = product.row, product.depth, product.left, _Panel.of(product)
        is_early = panel in self._staged
        if not is_early:
            self._stage([panel])
        if left.op == "read" and self._columns.get(left.detail.array) == product.piece(depth):
            operand = left.detail
        else:
            operand = self._temporary(_OPERAND, product.dtype, product, depth)
            self._will_use(_arrays_read([left]))
            extents = {name: product.extents[name] for name in (depth, row)}
            self._dealt([Store(operand, left)], extents, Dealing(row, depth))
        self._will_use([_PANELS])
        arguments = f"{sums}, {operand.array}, {self._place_of(panel)}, {size_code(product.extents[depth])}"
        self.write(f"so::multiply<{str(product.panel_axes[1] == depth).lower()}>({arguments});")
        self._staged = self._staged if is_early else {}

    def _product(self, whole: Product) -> None:
        with self._in_pieces(whole, whole.column) as product, self.block():
            row, column, target = product.row, product.column, product.target
            is_direct = self._columns.get(target.array) == product.piece(column)
            sums = target if is_direct else self._temporary(_SUMS, "float32", product, column)
            with self._in_pieces(product, product.depth) as piece:
                self._multiply(piece, sums.array)
            if not is_direct:
                self._will_use(written=[target.array])
                extents = {name: product.extents[name] for name in (column, row)}
                self._dealt([Store(target, expr.read(sums, "float32"), "add")], extents, Dealing(row, column))

    def _write_pair(self, statements: _PairStatements, store: Store) -> None:
        """Add a store whose elements each belong to one thread, or to one quad if the loop has no columns."""
        value, name, is_fragment = store.value, store.array, store.array in self._columns
        if self._columns.get(name) and value.op == f"round_{self.arrays[name].dtype}":
            (value,) = value.args
        code = statements.value(value)
        if store.combine:
            earlier = statements.load(store.target, statements.width, dtype=value.dtype)
            code = f"{combiner(store)}::apply({earlier}, {code})"
        if not is_fragment:
            statements.store(store.target, code, "threadIdx.x % 4 == 0" if statements.width == 1 else "")
        else:
            statements.write(f"{name}.set(j, h, {code});" if self._columns[name] else f"{name}[h] = {code};")

    def _over_pairs(self, statements: _PairStatements, extents: Extents, dealing: Dealing) -> None:
        """Run the lines for each of a thread's pairs. A whole tile has a version of its own, which checks nothing."""
        row, column = dealing.row, dealing.column
        pairs = -(-(bound(extents[column]) or 0) // 8) if column is not None else 1
        room = {row: ROWS} | ({} if column is None else {column: 8 * pairs})
        short = [name for name in room if extents[name] != room[name]]
        varying = [name for name in short if bound(extents[name]) == room[name]]

        def version(checked: Collection[Size]) -> None:
            with self.block(f"SO_UNROLLED(j, {pairs}) SO_UNROLLED(h, 2)"):
                self.write(f"[[maybe_unused]] const Index {row} = so::tile_row(h);")
                if column is not None:
                    self.write(f"[[maybe_unused]] const Index {column} = so::tile_column(j);")
                for name in checked:
                    self.write(f"if ({name} >= {size_code(extents[name])}) continue;")
                count = (
                    f"{column} + 1 < {size_code(extents[column])} ? 2 : 1" if column in checked else statements.width
                )
                self.write(f"[[maybe_unused]] const int n = {count};")
                self.statements(statements)

        if varying and column is not None:
            is_whole = " && ".join(f"{size_code(extents[name])} == {room[name]}" for name in varying)
            with self.block(f"if ({is_whole})"):
                version([name for name in short if name not in varying])
            with self.block("else"):
                version(short)
        else:
            version(short)

    def _dealt(self, stores: Sequence[Store], extents: Extents, dealing: Dealing) -> None:
        """Print stores as each thread runs them on its part of the tile."""
        statements, totals = _PairStatements(dealing.column, self._columns, self._is_rough), dict[str, Store]()
        for store in stores:
            if dealing.column is None or dealing.column in store.target.symbols:
                self._write_pair(statements, store)
            else:
                totals[name := f"total{len(totals)}"] = store
                statements.write(f"so::include_pair<{combiner(store)}>({name}[h], {statements.value(store.value)}, n);")
        with self.block():
            for name, store in totals.items():
                self._declare_rows(name, store.value.dtype, neutral(store))
            with self.loops({name: n for name, n in extents.items() if name not in (dealing.row, dealing.column)}):
                self._over_pairs(statements, extents, dealing)
            finishing = _PairStatements(None, self._columns | dict.fromkeys(totals, 0), False)
            for name, store in totals.items():
                self.write(f"SO_UNROLLED(h, 2) {name}[h] = so::across_quad<{combiner(store)}>({name}[h]);")
                total = expr.read(Access(name, (dealing.row,)), store.value.dtype)
                self._write_pair(finishing, dataclasses.replace(store, value=total))
            if totals:
                self._over_pairs(finishing, extents, Dealing(dealing.row, None))

    def _reduced_by_all(self, store: Store, extents: Extents) -> None:
        """Print a reduction into a single element."""
        statements, combine, place = CudaStatements(), combiner(store), address(store.target)
        statements.write(f"total = {combine}::apply(total, {statements.value(store.value)});")
        with self.block():
            self.write(f"auto total = so::splat<{ctype(store.value.dtype)}, 1>({neutral(store)});")
            with self._dealt_out(sizes.product(extents.values())):
                self.digits(_ELEMENT.name, extents)
                self.statements(statements)
            self.write(f"total = so::across_row<{combine}, {THREADS}, 1>(total);")
            value = f"{combine}::apply(so::broadcast<1>({place}), total)"
            self.write(f"if (threadIdx.x == 0) so::store({place}, {value}, so::Full{{}});")

    def loop(self, loop: Loop, around: Iterable[Size]) -> None:
        if loop in self._products:
            self._product(self._products[loop])
            return
        alike: dict[Dealing | None, list[Store]] = {}
        for store in loop.stores:
            is_single = store.combine and store.target.symbols.isdisjoint(loop.extents)
            if is_single and loop.extents and not collides(store, loop.extents):
                self._will_use(_arrays_read(store.roots), [store.array])
                self._reduced_by_all(store, loop.extents)
            else:
                alike.setdefault(self._fragments.dealing(store, loop.extents), []).append(store)
        for dealing, stores in alike.items():
            part = loop.with_stores(stores)
            self._will_use(part.inputs, part.outputs)
            if dealing:
                self._dealt(stores, loop.extents, dealing)
            else:
                super().loop(part, around)


def generate_scope(flat: FlatScope) -> tuple[Kernel, dict[str, TensorType]]:
    return kernel_of((TilePrinter if flat.scope.all_states else _WarpPrinter)(flat))
