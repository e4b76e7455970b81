"""Strip mining: cuts loop parameters into blocks, and gives a tile its local arrays and partial results."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt import settings
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Scope, Store
from sdfg_opt.ir.rows import memory_order
from sdfg_opt.ir.sizes import Size

_CACHE_LINE, _CONFLICTING = 64, 512
"""In bytes. Rows that lie a multiple of the second apart compete for a few sets of the cache."""
_BANKS, _BANKS_PER_QUAD = 32, 4


@dataclasses.dataclass(frozen=True)
class Block:
    """The part of a parameter's range that one tile takes: block `number`, of `size` iterations."""

    extent: Size
    size: Size
    number: Size = 0

    @property
    def count(self) -> Size:
        return 1 if self.size == self.extent else sizes.ceil_div(self.extent, self.size)

    @property
    def length(self) -> Size:
        """The iterations of this block, of which the last may have fewer."""
        if self.size in (1, self.extent) or sizes.modulo(self.extent, self.size) == 0:
            return self.size
        return sizes.minimum(self.size, sizes.normal(self.extent - self.size * self.number))


class Tile:
    """The blocks of one kernel's parameters. Inside it, a parameter counts from the start of its block."""

    def __init__(self, label: str, arrays: Arrays) -> None:
        self.label, self.arrays = label, arrays
        self.blocks: dict[Size, Block] = {}
        self.on_a_gpu = settings.current().device == "cuda"
        self._numbers = 0

    def new_number(self) -> Size:
        self._numbers += 1
        return sizes.symbol(f"b{self._numbers - 1}")

    def cut(self, extents: Mapping[Size, Size], lengths: Mapping[Size, Size]) -> dict[Size, Size]:
        """Cut each parameter in `lengths` into blocks of that size, and return the extents of the loops over blocks."""
        for name, size in lengths.items():
            self.blocks[name] = Block(extents[name], size, 0 if size == extents[name] else self.new_number())
        return self.numbers(lengths)

    def numbers(self, names: Iterable[Size]) -> dict[Size, Size]:
        """The extents of the loops over these parameters' blocks."""
        blocks = (self.blocks[name] for name in names)
        return {block.number: block.count for block in blocks if block.number != 0}

    def moving(self, names: Iterable[Size]) -> list[Size]:
        """Those of the parameters that take several values in a tile."""
        return [name for name in names if self.blocks[name].size != 1]

    @property
    def positions(self) -> dict[Size, Size]:
        """Each parameter's position in its whole range."""
        return {
            name: sizes.normal(block.size * block.number + (0 if block.size == 1 else name))
            for name, block in self.blocks.items()
        }

    def inside(self, value: Expr) -> Expr:
        return expr.substitute(value, self.positions)

    def loop(self, order: Iterable[Size], stores: Iterable[Store], label: str | None = None) -> Loop:
        """A loop over the tile, whose last parameter is its vector axis."""
        return Loop.over(label or self.label, {name: self.blocks[name].length for name in self.moving(order)}, stores)

    def order_for(self, names: Iterable[Size], stores: Iterable[Store], values: Iterable[Expr]) -> list[Size]:
        """The parameters from outermost to innermost, as these accesses lie in memory."""
        reads = [node for node in expr.walk(values) if node.op == "read"]
        return memory_order(stores, reads, {name: self.blocks[name].size for name in self.moving(names)}, self.arrays)

    def layout(self, dtype: str, outer: Sequence[Size], row: Sequence[Size]) -> TensorType:
        """A type with the `outer` extents, around rows that are contiguous and start on a vector."""
        size, length = dtypes.itemsize(dtype), sizes.product(row)
        pitch = length
        if self.on_a_gpu:
            # A quad's threads are two rows apart, and so meet in no bank of shared memory.
            pitch += _BANKS_PER_QUAD * (isinstance(length, int) and length % _BANKS == 0)
        elif isinstance(length, int) and length * size > _CACHE_LINE:
            unit = settings.current().vector_bytes // size
            pitch = sizes.ceil_div(length, unit) * unit
            pitch += _CACHE_LINE // size * (pitch * size % _CONFLICTING == 0)
        strides = [sizes.normal(stride * pitch) for stride in sizes.dense_strides(outer)]
        return TensorType(dtype, (*outer, *row), (*strides, *sizes.dense_strides(row)))

    def local(self, dtype: str, outer: Iterable[Size], row: Iterable[Size]) -> Access:
        """Declare a local array over these parameters, and return its element."""
        outer, row = self.moving(outer), self.moving(row)
        extents = ([self.blocks[name].size for name in names] for names in (outer, row))
        tensor = self.layout(dtype, *extents) if outer or row else TensorType(dtype, (1,), (1,))
        return Access(self.arrays.declare(LOCAL, tensor), (*outer, *row) or (0,))

    def load(self, access: Access) -> Expr:
        return expr.read(access, self.arrays[access.array].dtype)


@dataclasses.dataclass
class Body:
    """The parts and the local arrays of a scope that is being built."""

    tile: Tile
    parts: list[Loop | Scope] = dataclasses.field(default_factory=list)
    locals: list[str] = dataclasses.field(default_factory=list)

    def local(self, dtype: str, outer: Iterable[Size], row: Iterable[Size]) -> Access:
        access = self.tile.local(dtype, outer, row)
        self.locals.append(access.array)
        return access

    def across(self, dtype: str, axis: Size, outer: Iterable[Size], row: Iterable[Size]) -> Access:
        """Declare a local array that holds such a tile for each block of `axis`."""
        tile, block = self.tile, self.tile.blocks[axis]
        outer, row = tile.moving(outer), tile.moving(row)
        extents, length = ([tile.blocks[name].size for name in names] for names in (outer, row))
        self.locals.append(tile.arrays.declare(LOCAL, tile.layout(dtype, [block.count, *extents], length)))
        return Access(self.locals[-1], (block.number, *outer, *row))

    def pack_into(self, target: Access, value: Expr, order: Sequence[Size], label: str = "pack") -> None:
        """Store a value in loops of this order.

        On the CPU, a value that lies the other way round is computed along its own rows first, and then transposed.
        """
        order = self.tile.moving(order)
        natural = self.tile.order_for(order, (), [value])
        if value.op != "read" and natural[-1:] != order[-1:] and not self.tile.on_a_gpu:
            turned = self.local(value.dtype, natural[:-1], natural[-1:])
            self.parts.append(self.tile.loop(natural, [Store(turned, value)], label))
            value = self.tile.load(turned)
        self.parts.append(self.tile.loop(order, [Store(target, value)], label))

    def packed(self, value: Expr, outer: Sequence[Size], row: Sequence[Size], label: str = "pack") -> Expr:
        """Compute a value into a local array with these rows, and return the load that takes its place."""
        target = self.local(value.dtype, outer, row)
        self.pack_into(target, value, [*outer, *row], label)
        return self.tile.load(target)

    def nest(self, extents: Mapping[Size, Size], inner: "Body") -> None:
        """Append another body, inside loops with these extents."""
        if extents:
            self.parts.append(inner.scope(extents))
        else:
            self.parts += inner.parts
            self.locals += inner.locals

    def scope(self, extents: Mapping[Size, Size]) -> Scope:
        if (
            len(self.parts) == 1
            and isinstance(only := self.parts[0], Scope)
            and not (self.locals or only.carries or only.when)
        ):
            return dataclasses.replace(only, extents={**extents, **only.extents})
        return Scope(self.tile.label, extents, tuple(self.parts), tuple(self.locals))


def with_partial_results(
    tile: Tile, store: Store, shares: Mapping[Size, Size], extents: Mapping[Size, Size]
) -> tuple[Access, list[Loop]]:
    """Where a tile puts its share of a reduction, and the loop that finishes it after the kernel, if there are several.

    `shares` are the loops over tiles that reduce into the same elements, and `extents` those of the elements.
    """
    if not shares:
        return store.target.substitute(tile.positions), []
    arrays = tile.arrays
    kept = memory_order([store], (), extents, arrays)
    everything = {**shares, **{name: extents[name] for name in kept}}
    shape = tuple(everything.values())
    partial = arrays.declare("partial", TensorType(arrays[store.array].dtype, shape, sizes.dense_strides(shape)))
    element = Access(partial, tuple(everything))
    finisher = Loop.over(tile.label, everything, [Store(store.target, tile.load(element), store.combine)])
    return element.substitute(tile.positions), [finisher]
