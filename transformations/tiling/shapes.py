"""Chooses the shape of a product's tiles by an estimate of cycles. It depends on the sizes, never on the threads."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from sdfg_opt import settings
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.contractions import Contraction, has_windows
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Arrays, Loop
from sdfg_opt.ir.rows import memory_order
from sdfg_opt.ir.sizes import Size, ceil_div
from sdfg_opt.transformations.tiling.epilogues import PIECE, Term
from sdfg_opt.transformations.tiling.frozen import can_be_kept

Lengths = dict[Size, int]
"""The size of each parameter's blocks, from the outermost parameter to the innermost."""

_TILE_ROWS = 6
_ROWS, _VECTORS = (12, 24, 48, 72, 96, 144, 192, 288, 384, 576), (2, 4, 8, 12, 16, 24, 32, 64)
_DEPTH, _SHALLOW = 256, 128
"""The sizes of blocks that are tried."""
_THREADS = {2: 1.0, 8: 0.1, 32: 0.02}
"""A shape is judged on these numbers of threads, with these weights."""
_CARRIED = 0.25
"""The share of its carried sums that a tile needs in the cache. Each is touched once for a whole block of the depth."""
_OTHER_MACHINES = {"larger": (4.0, {2: 1.0}), "smaller": (0.5, {8: 1.0, 32: 1.0})}
"""For tiles that `tune` tries: the cache, as a multiple of the usual one, and the threads that they would suit."""
_FAR_APART = 1024
"""In bytes. An operand whose steps along the depth are longer is packed, since the prefetcher would not follow them."""

# Cycles for one vector, or for what the name says.
_FETCH, _COPY, _TRANSPOSE, _BETWEEN_CORES, _THROUGH_MEMORY = 4, 3, 6, 8, 24
_START_OF_A_ROW, _START_OF_A_TILE, _START_OF_A_KERNEL = 30, 60, 4000
_BRIEF = 100_000
"""In cycles. Below this, the estimate is too rough to tell that a fusion loses."""


def cache_bytes() -> int:
    """What a tile may hold: half of the smallest second-level cache that comes with these vectors."""
    return (576 if settings.current().vector_bytes == 64 else 288) << 10


def cut(names: Sequence[Size], extents: Mapping[Size, Size], wanted: int, unit: int) -> Lengths:
    """Blocks of about `wanted` iterations in all, a multiple of `unit` if that is near.

    The inner parameters are whole, one is cut evenly, and the outer ones take a value at a time. So a tile has a
    fixed size even where the extents are symbols.
    """
    lengths, inner = dict.fromkeys(names, 1), 1
    for name in reversed(names):
        extent, room = extents[name], max(1, wanted // inner)
        if isinstance(extent, int) and 4 * extent * inner <= 5 * wanted:
            lengths[name], inner = extent, inner * extent
            continue
        multiple = unit // math.gcd(unit, inner)
        size = ceil_div(extent, ceil_div(extent, room)) if isinstance(extent, int) else room
        size = ceil_div(size, multiple) * multiple if multiple <= room else size
        lengths[name] = min(size, extent) if isinstance(extent, int) else size
        break
    return lengths


def by_stride(names: Sequence[Size], value: Expr, extents: Mapping[Size, Size], arrays: Arrays) -> list[Size]:
    """The parameters from outermost to innermost, as an operand lies in memory."""
    reads = [node for node in expr.walk([value]) if node.op == "read"]
    return memory_order((), reads, {name: extents[name] for name in names}, arrays)


@dataclasses.dataclass(frozen=True)
class Operands:
    """How a term's operands reach the register tile."""

    term: Term
    depth: list[Size]
    packs_left: bool
    packs_right: bool
    keeps_right: bool
    """Whether the right operand is packed once, for all calls."""
    left_cycles: float
    right_cycles: float
    gathers_left: bool = False
    """Whether each step along the depth packs a short row of the left operand from another place in memory."""

    @classmethod
    def of(cls, term: Term, columns: Sequence[Size], arrays: Arrays) -> "Operands":
        product = term.contraction
        left, right, extents = product.left, product.right, product.extents
        depth = by_stride(product.depth, left, extents, arrays)
        size = dtypes.itemsize(left.dtype)

        def step(value: Expr, name: Size) -> Size:
            return sizes.slope(arrays.offset(value.detail), name)

        def is_plain(value: Expr) -> bool:
            as_stored = value.op == "read" and not value.args and arrays[value.detail.array].dtype == value.dtype
            return as_stored and all(step(value, name) is not None for name in extents)

        def is_near(value: Expr) -> bool:
            return abs(typical(step(value, depth[-1]))) * size < _FAR_APART

        packs_left = not (is_plain(left) and (is_near(left) or has_windows(left, extents)))
        dense = sizes.dense_strides([extents[name] for name in columns])
        in_rows = is_plain(right) and tuple(step(right, name) for name in columns) == dense
        packs_right = not (in_rows and (is_near(right) or product.count(product.rows) <= 2 * _TILE_ROWS))
        keeps_right = is_plain(right) and can_be_kept(right, extents, arrays)
        transposes = by_stride([*depth, *columns], right, extents, arrays)[-1] != columns[-1]
        left_cycles = _FETCH + _COPY + p.cost([left]) / 2 if packs_left else _FETCH / 2
        right_cycles: float = _FETCH + (_COPY + p.cost([right]) / 2 + _TRANSPOSE * transposes) * packs_right
        if has_windows(right, extents):
            # Packing it would copy each element for every tap.
            right_cycles *= 1000
        gathers = packs_left and by_stride([*product.rows, *depth], left, extents, arrays)[-1] != depth[-1]
        if keeps_right:
            return cls(term, depth, packs_left, False, True, left_cycles, _FETCH, gathers)
        return cls(term, depth, packs_left, packs_right, False, left_cycles, right_cycles, gathers)

    def copies(self, value: Expr) -> int:
        """How many versions of an operand a tile uses: one for each piece that differs."""
        return len(self.term.places) if PIECE in expr.symbols_used([value])[value] else 1


@dataclasses.dataclass(frozen=True)
class Shape:
    """How a product is tiled.

    With a `depth` of 0, a whole panel of the right operand is packed once, and blocks of rows pass by it. Otherwise a
    tile's sums are carried over blocks of about that depth, which `splits` tiles share.
    """

    cycles: float
    operands: tuple[Operands, ...]
    rows: Lengths
    columns: Lengths
    depth: int
    splits: int

    @property
    def whole_depth(self) -> bool:
        return not self.depth


def depth_blocks(operands: Operands, depth: int) -> Lengths:
    return cut(operands.depth, operands.term.contraction.extents, depth, 16)


def _blocks(lengths: Lengths, product: Contraction) -> int:
    return math.prod(ceil_div(max(typical(product.extents[name]), 1), size) for name, size in lengths.items())


class _Search:
    """The shapes for terms whose operands have their roles."""

    def __init__(self, terms: Sequence[Term], epilogue: Loop, arrays: Arrays, kind: str = "") -> None:
        self.product = product = terms[0].contraction
        self.size = dtypes.itemsize(product.left.dtype)
        self.lanes = settings.current().vector_bytes // self.size
        reads = [node for node in epilogue.reads if all(node.detail.array != term.array for term in terms)]
        order = memory_order(epilogue.stores, reads, epilogue.extents, arrays)
        self.transposes = order[-1] not in product.columns
        self.rows = by_stride(product.rows, product.left, product.extents, arrays)
        self.columns = [name for name in order if name in product.columns]
        if self.transposes:
            self.columns = by_stride(product.columns, product.right, product.extents, arrays)
        self.operands = tuple(Operands.of(term, self.columns, arrays) for term in terms)
        self.streams = sum(access.symbols >= epilogue.extents.keys() for access in epilogue.accesses) - len(terms)
        self._depths = [each.term.contraction.count(each.depth) for each in self.operands]
        self._depth_blocks = {n: [depth_blocks(each, n) for each in self.operands] for n in (_DEPTH, _SHALLOW)}
        share, self._threads = _OTHER_MACHINES.get(kind, (1.0, _THREADS))
        self._room = share * cache_bytes() / self.size
        self._copies = [
            (each.copies(each.term.contraction.left), each.copies(each.term.contraction.right))
            for each in self.operands
        ]

    def _cuts(self, names: Sequence[Size], wanted: Sequence[int], unit: int) -> list[Lengths]:
        found = (cut(names, self.product.extents, size, unit) for size in wanted)
        return list({tuple(lengths.values()): lengths for lengths in found}.values())

    def shapes(self, may_split: bool) -> Iterator[Shape]:
        rows = self._cuts(self.rows, _ROWS, _TILE_ROWS)
        widths = [count * self.lanes for count in _VECTORS]
        columns = self._cuts(self.columns, widths, 4 * self.lanes) + self._cuts(self.columns, widths, self.lanes)
        fixed = all(isinstance(each.term.contraction.extents[k], int) for each in self.operands for k in each.depth)
        # Where both operands are packed for each block, shallow ones leave room for a larger tile.
        shallow = all(each.gathers_left for each in self.operands) and min(self._depths) > _DEPTH
        forms = [(0, 1)] * fixed + [(_DEPTH, 1)] + [(_SHALLOW, 1)] * shallow
        if may_split:
            lengths = self._depth_blocks[_DEPTH][0]
            counts = [_blocks({name: size}, self.product) for name, size in lengths.items()]
            outermost = next((count for count in counts if count > 1), 1)
            forms += [(_DEPTH, splits) for splits in (2, 4, 8, 16, 32) if splits <= outermost]
        for row, column, form in itertools.product(rows, columns, forms):
            yield Shape(self._cycles(row, column, *form), self.operands, row, column, *form)

    def _cycles(self, rows: Lengths, columns: Lengths, block: int, splits: int) -> float:
        product, whole_depth = self.product, not block
        height = min(math.prod(rows.values()), product.count(rows))
        width = min(math.prod(columns.values()), product.count(columns))
        vectors, tiles = ceil_div(width, self.lanes), ceil_div(height, _TILE_ROWS)
        # Two multiply-adds in a cycle, and fewer in a narrow tile, which is bound by its loads.
        per_term = (max(height, 3) + 0.5) * (vectors + 0.3 * (vectors % 4 > 0)) / 2
        task = right = held = panel = lefts_in_all = 0.0
        for each, depth, blocks, (lefts, rights) in zip(
            self.operands, self._depths, self._depth_blocks[block or _DEPTH], self._copies, strict=True
        ):
            pieces, at_once = len(each.term.places), depth if whole_depth else math.prod(blocks.values())
            calls = pieces * ceil_div(depth, splits * at_once) * tiles * ceil_div(vectors, 4)
            task += depth / splits * (pieces * per_term + lefts * height / self.lanes * each.left_cycles)
            task += depth / splits * lefts * each.gathers_left * _START_OF_A_ROW / 2
            task += calls * _START_OF_A_TILE + pieces * height * vectors * _TRANSPOSE * self.transposes
            right += depth / splits * rights * (vectors * each.right_cycles + _START_OF_A_ROW / 4 * each.packs_right)
            sums = (1 if whole_depth or not each.gathers_left else _CARRIED) + self.transposes
            held += pieces * height * width * sums + at_once * lefts * height * each.packs_left
            # Of a panel that is read in place, only the part that the tiles are at must stay in the cache.
            needed = at_once * rights * width if each.packs_right else min(at_once, 2 * _DEPTH) * width
            held, panel = held + needed, panel + at_once * rights * width - needed
            lefts_in_all += lefts * depth * product.count(rows)
        task += self.streams * (width if self.transposes else height) * _START_OF_A_ROW
        task += height * vectors * _THROUGH_MEMORY * (splits > 1)
        row_blocks, column_blocks, room = _blocks(rows, product), _blocks(columns, product), self._room
        tasks = product.count(product.batch) * column_blocks * row_blocks * splits
        stays = whole_depth and held + panel <= max(room, held)
        total = _START_OF_A_KERNEL * (splits > 1) + 0.0
        for threads, weight in self._threads.items():
            mine = ceil_div(tasks, threads)
            total += weight * threads * (mine * task + right * (ceil_div(mine, row_blocks) if stays else mine))
        total /= sum(self._threads.values())
        if column_blocks > 1 and not product.batch:
            # Threads then share rows, which the kernels before and after this one give to one thread each.
            total += min(lefts_in_all + product.count((*rows, *columns)), 4 * room) / self.lanes * _BETWEEN_CORES
        return total * max(1, held / room)


def _shapes(terms: Sequence[Term], epilogue: Loop, arrays: Arrays, may_split: bool, kind: str = "") -> Iterator[Shape]:
    for each in (terms, [term.swapped() for term in terms]):
        yield from _Search(each, epilogue, arrays, kind).shapes(may_split)


def best_shape(terms: Sequence[Term], epilogue: Loop, arrays: Arrays, may_split: bool = False) -> Shape:
    """The cheapest shape, with either operand on the right. The vectors run along that one's columns."""
    return min(_shapes(terms, epilogue, arrays, may_split), key=lambda shape: shape.cycles)


def signature(shape: Shape, label: str) -> str:
    """The name under which tuning records hold the choices for a product with this default shape."""
    facts = [(each.term.contraction.extents, each.packs_left, each.packs_right) for each in shape.operands]
    return "product-" + hashlib.sha256(repr((str(label), facts)).encode()).hexdigest()[:24]


def tuned(shape: Shape, epilogue: Loop, arrays: Arrays) -> Shape:
    """The estimated shape, or the best of another kind if `tune` has found that faster."""
    kind = settings.choose("tile", "estimated", [*_OTHER_MACHINES, "transposed", "other_depth"])
    if kind == "estimated":
        return shape
    found = _shapes([each.term for each in shape.operands], epilogue, arrays, shape.splits > 1, kind)
    others = (
        other
        for other in found
        if other.splits == shape.splits
        and (kind != "transposed" or other.rows.keys() != shape.rows.keys())
        and (kind != "other_depth" or other.depth != shape.depth)
    )
    return min(others, key=lambda other: other.cycles, default=shape)


def is_worth_fusing(fused: Shape, alone: Sequence[Shape]) -> bool:
    """Whether an epilogue saves more than it costs the products, whose tiles must be narrow to hold many pieces."""
    product, terms = fused.operands[0].term.contraction, (each.term for each in fused.operands)
    size = sum(len(term.places) for term in terms) * product.count((*product.batch, *product.rows, *product.columns))
    vectors = size * dtypes.itemsize(product.left.dtype) / settings.current().vector_bytes
    apart = sum(shape.cycles + _START_OF_A_KERNEL for shape in alone) + vectors * _THROUGH_MEMORY
    return fused.cycles <= max(apart, _BRIEF)


def is_better_stored(shape: Shape, operands: Operands, value: Expr) -> bool:
    """Whether tiles would compute an operand so often that a kernel of its own is faster."""
    product = operands.term.contraction
    if value is product.left:
        repeats = _blocks(shape.columns, product)
    else:
        repeats = 1 if shape.whole_depth else _blocks(shape.rows, product)
    return (repeats - 1) * p.cost([value]) / 2 > _THROUGH_MEMORY
