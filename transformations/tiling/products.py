"""Schedules each contraction as packing, register tile and epilogue."""

import dataclasses
from collections.abc import Mapping, Sequence

from sdfg_opt import settings, watching
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir.contractions import sole_contraction
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.labels import label_of, labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store, by_array, store_counts
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.grouping import DETOUR
from sdfg_opt.transformations.partition import Partition
from sdfg_opt.transformations.tiling import epilogues, frozen, shapes
from sdfg_opt.transformations.tiling.blocks import Block, Body, Tile, with_partial_results
from sdfg_opt.transformations.tiling.epilogues import PIECE, Term
from sdfg_opt.transformations.tiling.shapes import Operands, Shape

_MOST_TERMS = 8
_SHORTEST_RUN = 16


class _Kernel:
    """Builds the scope of some terms and their epilogue, and the operations before and after it."""

    def __init__(self, label: str, shape: Shape, epilogue: Loop, arrays: Arrays) -> None:
        self.shape, self.epilogue, self.arrays = shape, epilogue, arrays
        self.tile = tile = Tile(label, arrays)
        self.batch = list(shape.operands[0].term.contraction.batch)
        self.outer = tile.cut(epilogue.extents, dict.fromkeys(self.batch, 1) | shape.columns)
        self.inner = tile.cut(epilogue.extents, shape.rows)
        self.panel, self.block = Body(tile), Body(tile)
        self.splits: dict[Size, Size] = {}
        self.beside: list[Operation] = []

    def _stored(self, value: Expr, extents: Mapping[Size, Size]) -> Expr:
        """Compute an operand in a loop of its own."""
        used = expr.symbols_used([value])[value]
        order = shapes.by_stride([name for name in extents if name in used], value, extents, self.arrays)
        shape = tuple(extents[name] for name in order)
        name = self.arrays.declare("operand", TensorType(value.dtype, shape, sizes.dense_strides(shape)))
        target = Access(name, tuple(order))
        self.beside.append(Loop.over(self.tile.label, dict(zip(order, shape, strict=True)), [Store(target, value)]))
        return self.tile.load(target)

    def _with_costly_operands_stored(self, operands: Operands) -> Operands:
        product = operands.term.contraction
        left, right = (
            self._stored(value, product.extents) if shapes.is_better_stored(self.shape, operands, value) else value
            for value in (product.left, product.right)
        )
        if (left, right) == (product.left, product.right):
            return operands
        term = Term(dataclasses.replace(product, left=left, right=right), operands.term.places)
        return Operands.of(term, list(self.shape.columns), self.arrays)

    def _cut_depth(self, operands: Operands) -> dict[Size, Size]:
        """Cut a term's depth, and return the extents of the loops over its blocks that one tile runs."""
        extents, tile = operands.term.contraction.extents, self.tile
        whole = {name: extents[name] for name in operands.depth}
        blocks = tile.cut(extents, whole if self.shape.whole_depth else shapes.depth_blocks(operands, self.shape.depth))
        if self.shape.splits > 1:
            name = next(name for name in operands.depth if tile.blocks[name].number != 0)
            block = tile.blocks[name]
            share = Block(block.count, sizes.ceil_div(typical(block.count), self.shape.splits), tile.new_number())
            self.splits[share.number] = share.count
            own = block.number if share.size > 1 else 0
            tile.blocks[name] = dataclasses.replace(block, number=share.size * share.number + own)
            blocks[block.number] = share.length
        return {number: count for number, count in blocks.items() if count != 1}

    def _multiply(self, operands: Operands) -> Access:
        """Add the packing and the contraction of a term, and return the element of its sums."""
        tile, product = self.tile, operands.term.contraction
        rows, columns, depth = list(self.shape.rows), list(self.shape.columns), operands.depth
        tile.cut({PIECE: len(operands.term.places)}, {PIECE: len(operands.term.places)})
        blocks, step = self._cut_depth(operands), Body(tile)
        left, right = tile.inside(product.left), tile.inside(product.right)
        if operands.keeps_right:
            call, right = frozen.kept_panels(tile, product.right, [*self.batch, PIECE, *depth], columns)
            self.beside.append(call)
        elif operands.packs_right:
            # A transposition is fastest with the depth in its source's order, unless that leaves only short runs.
            is_long = product.count(depth[-1:]) >= _SHORTEST_RUN
            outer = shapes.by_stride(depth, product.right, product.extents, self.arrays) if is_long else depth
            outer = [PIECE] * (operands.copies(product.right) > 1) + outer
            right = (self.panel if self.shape.whole_depth else step).packed(right, outer, columns)
        if operands.packs_left:
            order = tile.order_for([PIECE] * (operands.copies(product.left) > 1) + rows + depth, (), [left])
            left = step.packed(left, order[:-1], order[-1:])
        sums = self.block.local(left.dtype, [PIECE, *rows], columns)
        store = Store(sums, Expr("mul", (left, right), left.dtype), "add")
        step.parts.append(tile.loop([PIECE, *rows, *depth, *columns], [store], "multiply"))
        self.block.nest(blocks, step)
        return sums

    def _finish(self, sums: Mapping[Access, Expr]) -> None:
        """Add the epilogue, in which `sums` gives the load for each place of a result."""
        tile, extents, positions = self.tile, self.epilogue.extents, self.tile.positions
        inside = expr.substitution(positions)
        epilogue = self.epilogue.rewrite(lambda n: sums[n.detail] if n.op == "read" and n.detail in sums else inside(n))
        order, stores, flushes = self._order, [], []
        for store in epilogue.stores:
            kept = {name: extent for name, extent in extents.items() if name in store.target.symbols}
            shares = self.splits | tile.numbers(name for name in extents if name not in kept)
            reduction = dataclasses.replace(store, combine="add") if self.splits else store
            target, finishers = with_partial_results(tile, reduction, shares, kept)
            self.beside += finishers
            if store.combine:
                own = [name for name in order if name in kept]
                total = self.block.local(store.value.dtype, own[:-1], own[-1:])
                flushes.append(tile.loop(own, [Store(target, tile.load(total))], "flush"))
                target = total
            stores.append(Store(target, store.value, store.combine))
        self.block.parts += [tile.loop(order, stores, self.epilogue.label), *flushes]

    @property
    def _order(self) -> list[Size]:
        """The order of the epilogue's loops."""
        results = {each.term.array for each in self.shape.operands}
        others = [node for node in self.epilogue.reads if node.detail.array not in results]
        return self.tile.order_for(self.epilogue.extents, self.epilogue.stores, others)

    def operations(self) -> list[Operation]:
        sums, order = {}, self._order
        for operands in map(self._with_costly_operands_stored, self.shape.operands):
            load = self.tile.load(self._multiply(operands))
            if order[-1] != self.tile.moving(self.shape.columns)[-1]:
                load = self.block.packed(load, [PIECE, *order[:-1]], order[-1:], "transpose")
            sums.update({place: expr.substitute(load, {PIECE: at}) for at, place in enumerate(operands.term.places)})
        self._finish(sums)
        self.panel.nest(self.inner, self.block)
        return [self.panel.scope(self.splits | self.outer), *self.beside]


def _operations(label: str, shape: Shape, epilogue: Loop, arrays: Arrays) -> list[Operation]:
    """The kernel of a product, and what runs beside it."""
    subject = shapes.signature(shape, label)
    with settings.about(subject):
        shape = shapes.tuned(shape, epilogue, arrays)
    return _Kernel(labelled(label, origins_of(label), subject), shape, epilogue, arrays).operations()


def _why_no_epilogue(reader: Operation, arrays: Arrays, counts: Mapping[str, int]) -> str:
    if not isinstance(reader, Loop) or reader.lanes:
        return "its reader is not a single scalar map, so a tile of the product is not enough for it"
    if 0 in reader.extents.values():
        return "its reader is empty"
    if sole_contraction(reader, arrays):
        return "both are products"
    for store in reader.stores:
        if store.combine:
            is_own = counts[store.array] == 1 and is_reduction(store, reader.extents, arrays)
        else:
            is_affine = all(at is not None and indexing.terms(at, reader.extents) for at in store.target.index)
            is_own = is_affine and store.target.symbols >= reader.extents.keys()
        if not is_own:
            return "its reader scatters its results"
    return ""


@dataclasses.dataclass
class _Fusion:
    """An epilogue, and the products that have joined it so far."""

    epilogue: Loop
    writers: list[Loop] = dataclasses.field(default_factory=list)
    terms: list[Term] = dataclasses.field(default_factory=list)

    def join(self, writer: Loop, is_needed: bool, arrays: Arrays) -> str:
        """Take in a product, or return the reason why not. With `is_needed`, others read its result too."""
        epilogue = self.epilogue if self.terms else epilogues.aligned(self.epilogue, writer)
        term = epilogues.term_for(epilogue, writer, is_needed, arrays, len(self.terms))
        if term is None:
            return "its reader does not read each element of the product once"
        if self.terms:
            alike = term.contraction.left.dtype == self.terms[0].contraction.left.dtype
            term = epilogues.with_roles_of(self.terms[0], term) if alike and len(self.terms) < _MOST_TERMS else None
        if term is None:
            return "its reader is the epilogue of products that are tiled otherwise"
        self.epilogue = epilogues.storing(epilogue, term, arrays) if is_needed else epilogue
        self.writers.append(writer)
        self.terms.append(term)
        return ""


def _alone(writer: Loop, arrays: Arrays) -> tuple[Shape, Loop]:
    """The shape of a product that only stores its result, and that epilogue."""
    epilogue = epilogues.copying(writer, arrays)
    term = epilogues.term_for(epilogue, writer, True, arrays, 0)
    assert term is not None
    return shapes.best_shape([term], epilogue, arrays, may_split=True), epilogue


def tiled_products(operations: Sequence[Operation], arrays: Arrays, external: set[str]) -> list[Operation]:
    """Replace each contraction, and the first loop that can be its epilogue, by a tiled scope."""
    counts, readers = store_counts(operations), by_array(operations, "inputs")
    partition, position = Partition(operations), {operation: at for at, operation in enumerate(operations)}
    fusions: dict[Operation, _Fusion] = {}
    alone: dict[Loop, tuple[Shape, Loop]] = {}
    replaced: dict[Operation, list[Operation]] = {}
    for writer in (op for op in operations if isinstance(op, Loop) and sole_contraction(op, arrays)):
        (result,) = writer.outputs
        if counts[result] > 1:
            continue
        shape, _ = alone[writer] = _alone(writer, arrays)
        for reader in readers.get(result, ()):
            first, second = partition.find(position[writer]), partition.find(position[reader])
            reason = _why_no_epilogue(reader, arrays, counts) or DETOUR * partition.has_detour(first, second)
            if shape.splits > 1:
                reason = "threads share the product's long depth, so its sums are not complete in a tile"
            elif writer in replaced:
                reason = "the product has another epilogue"
            if not reason:
                assert isinstance(reader, Loop)
                fusion = fusions.get(reader) or _Fusion(reader)
                reason = fusion.join(writer, result in external or len(readers[result]) > 1, arrays)
            if reason:
                watching.current().kept_apart(writer, [reader], reason)
            else:
                fusions[reader], replaced[writer] = fusion, []
                partition.unite(second, first)
    for reader, fusion in fusions.items():
        shape = shapes.best_shape(fusion.terms, fusion.epilogue, arrays)
        if shapes.is_worth_fusing(shape, [alone[writer][0] for writer in fusion.writers]):
            label = label_of(loop.label for loop in (*fusion.writers, reader))
            replaced[reader] = _operations(label, shape, fusion.epilogue, arrays)
        else:
            for writer in fusion.writers:
                watching.current().kept_apart(writer, [reader], "the product is faster in tiles of another shape")
                del replaced[writer]
    for writer in (writer for writer in alone if writer not in replaced):
        replaced[writer] = _operations(writer.label, *alone[writer], arrays)
    tiled = [new for operation in operations for new in replaced.get(operation, [operation])]
    return frozen.with_folds_joined(tiled, external)
