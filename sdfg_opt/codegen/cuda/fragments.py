"""Finds the local arrays of a tiled scope that can stay in registers, and the products that the tile can compute.

A *fragment* is a local array of at most 64 rows, its last dimension, that is dealt out to four warps as in
`include/cuda/fragments.cuh`. It stays in registers if every loop that uses it can be dealt out in the same way.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import sympy

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.tiles import collides
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir.contractions import half_type_of
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Scope, Store
from sdfg_opt.ir.sizes import Size

ROWS, THREADS = 64, 128
_STEP = 16
"""The instruction's depth, to which all columns are padded."""

Extents = Mapping[Size, Size]


def bound(extent: Size, limit: int = CUDA.widest_fragment) -> int | None:
    """The most that an extent can be, if that is known to be within the limit."""
    parts = extent.args if isinstance(extent, sympy.Min) else [extent]
    most = min((int(part) for part in parts if isinstance(part, int | sympy.Integer)), default=limit + 1)
    return most if most <= limit else None


def padded(columns: int) -> int:
    return -(-columns // _STEP) * _STEP


@dataclasses.dataclass(frozen=True)
class Dealing:
    """The parameters of a loop that are a fragment's rows and its columns. Each thread runs through all others."""

    row: Size
    column: Size | None


@dataclasses.dataclass(frozen=True)
class Product:
    """`target[column, row] += left[depth, row] * right[depth, column]`, with `right` in a panel of type `dtype`."""

    target: Access
    left: Expr
    right: Expr
    row: Size
    column: Size
    depth: Size
    extents: Extents
    dtype: str

    def piece(self, name: Size) -> int:
        """How much of the columns or of the depth the tile takes at once."""
        return padded(bound(self.extents[name]) or CUDA.piece_of_wide_operands)

    @property
    def panel_axes(self) -> tuple[Size, Size]:
        """The panel lies as the operand does."""
        reads = [node.detail.index[0] for node in expr.walk([self.right]) if node.op == "read"]
        steps = {name: [sizes.slope(at, name) for at in reads] for name in (self.column, self.depth)}
        inner = min(steps, key=lambda name: min((abs(typical(s)) for s in steps[name] if s), default=float("inf")))
        return self.depth if inner == self.column else self.column, inner

    @property
    def panel_bytes(self) -> int:
        outer, inner = map(self.piece, self.panel_axes)
        return outer * (inner * dtypes.itemsize(self.dtype) + 16)


def _reads(roots: Iterable[Expr]) -> list[Access]:
    return [node.detail for node in expr.walk(roots) if node.op == "read"]


class Fragments:
    def __init__(self, flat: FlatScope) -> None:
        self._flat = flat
        self.arrays = Arrays(flat.arrays)
        """The kernel's arrays. A local one that holds only halves has their type."""
        self._narrow()
        self.columns: dict[str, int] = {}
        """For each array in registers its padded columns, or 0 if it has one value for each row."""
        for name, tensor in flat.local_types.items():
            *columns, rows = tensor.shape
            if len(columns) < 2 and all(isinstance(n, int) and bound(n) for n in columns) and rows != 1:
                self.columns |= {name: padded(sum(columns))} if isinstance(rows, int) and rows <= ROWS else {}
        self.products = {loop: product for loop in flat.scope.loops if (product := self._product(loop))}
        while spilled := set(self._misfits()) or self._too_many():
            self.columns = {name: columns for name, columns in self.columns.items() if name not in spilled}

    def _narrow(self) -> None:
        stores = [store for loop in self._flat.scope.loops for store in loop.stores]
        for name in dict.fromkeys(store.array for store in stores if store.array in self._flat.local_types):
            own = (store for store in stores if store.array == name)
            first, *others = {None if store.combine else half_type_of(store.value, self.arrays) for store in own}
            if first and not others and self.arrays[name].dtype == "float32":
                self.arrays[name] = dataclasses.replace(self.arrays[name], dtype=first)

    def _product(self, loop: Loop) -> Product | None:
        store, extents = loop.stores[0], loop.extents
        kind = len(loop.stores), len(extents), store.combine, store.value.op, self.arrays[store.array].dtype
        if kind != (1, 3, "add", "mul", "float32") or collides(store, extents):
            return None
        *others, row = extents
        depth, column = sorted(others, key=lambda name: name in store.target.symbols)
        used = expr.symbols_used(store.value.args)
        right, left = sorted(store.value.args, key=lambda operand: row in used[operand])
        if store.target.symbols & extents.keys() != {row, column} or row in used[right] or column in used[left]:
            return None
        first, second = (half_type_of(operand, self.arrays) for operand in (left, right))
        dtype = first if first and first == second else "float32"
        product = Product(store.target, left, right, row, column, depth, extents, dtype)
        return product if bound(extents[row], ROWS) and product.panel_bytes <= CUDA.panel_bytes else None

    def _dealing_of(self, access: Access, extents: Extents) -> Dealing | None:
        """How a loop must be dealt out for each thread to find this element of a fragment in its own registers."""
        split = indexing.terms(access.index[0], extents) if len(access.index) == 1 else None
        strides, columns = self._flat.local_types[access.array].strides, self.columns[access.array]
        if not split or split[0] != 0 or len(split[1]) != len(strides) or set(split[1].values()) != set(strides):
            return None
        *outer, row = (next(name for name, step in split[1].items() if step == stride) for stride in strides)
        fits = bound(extents[row], ROWS) and all(bound(extents[name], columns) and name != row for name in outer)
        return Dealing(row, outer[0] if outer else None) if fits else None

    def dealing(self, store: Store, extents: Extents) -> Dealing | None:
        """How a store is dealt out, if it uses a fragment and each of its results belongs to one thread or quad.

        A sum runs along the columns only if nothing but the row is kept. So a value for each pair is summed in the same
        order, whichever of its axes is the row.
        """
        kept = [name for name in extents if name in store.target.symbols]
        own = [access for access in (store.target, *_reads(store.roots)) if access.array in self.columns]
        own.sort(key=lambda access: (access is not store.target, not self.columns[access.array]))
        wishes = [wish for access in own if (wish := self._dealing_of(access, extents)) and wish.row in kept]
        if not wishes or collides(store, extents) or not (store.combine or len(kept) == len(extents)):
            return None
        row = wishes[0].row
        others = [name for name in (kept if len(kept) > 1 else extents) if name != row]
        short = sorted((name for name in others if bound(extents[name])), key=lambda name: -(bound(extents[name]) or 0))
        wished = (wish.column for wish in wishes if wish.row == row and wish.column in short)
        return Dealing(row, next(wished, short[0] if short else None)) if short or not others else None

    def _misfits(self) -> Iterator[str]:
        """The fragments that some loop cannot find in its registers."""
        for loop in self._flat.scope.loops:
            uses: list[tuple[list[Access], Dealing | None]]
            if product := self.products.get(loop):
                uses = [
                    ([product.target], Dealing(product.row, product.column)),
                    (_reads([product.left]), Dealing(product.row, product.depth)),
                    (_reads([product.right]), None),
                ]
            else:
                uses = [([s.target, *_reads(s.roots)], self.dealing(s, loop.extents)) for s in loop.stores]
            for accesses, dealing in uses:
                for access in (access for access in accesses if access.array in self.columns):
                    found = self._dealing_of(access, loop.extents)
                    if dealing is None or found not in (dealing, Dealing(dealing.row, None)):
                        yield access.array
        yield from (when.array for when in self._flat.scope.conditions if when.array in self.columns)

    def _registers(self, name: str) -> int:
        return self.columns.get(name, 0) * max(dtypes.itemsize(self.arrays[name].dtype), 2) // 8

    def _fullest(self, scope: Scope) -> list[str]:
        """The local arrays that exist at once where they take the most registers, outermost first."""
        inner = (self._fullest(part) for part in scope.body if isinstance(part, Scope))
        return [*scope.locals, *max(inner, key=lambda names: sum(map(self._registers, names)), default=[])]

    def _too_many(self) -> set[str]:
        """A fragment that must leave for the others to fit: a large one, and an operand before a sum."""
        names = self._fullest(self._flat.scope)
        if sum(map(self._registers, names)) <= CUDA.registers_for_fragments:
            return set()
        sums = {store.array for loop in self._flat.scope.loops for store in loop.stores if store.combine}
        return {max(names, key=lambda name: self._registers(name) * (1 if name in sums else 3))}
