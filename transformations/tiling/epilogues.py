"""Finds the loop that can read a contraction's result tile by tile, and restates the contraction in its parameters."""

import dataclasses
from collections.abc import Mapping

from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir.contractions import Contraction
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import Definition, split_like_writer

PIECE = sizes.symbol("piece")
"""Counts the places at which one iteration reads a result, such as the four gates of an LSTM."""


@dataclasses.dataclass(frozen=True)
class Term:
    """A contraction over the parameters of the loop that reads it. Its depth has parameters of its own."""

    contraction: Contraction
    places: tuple[Access, ...]
    """Where the loop reads the result: one access for each value of `PIECE`."""

    def swapped(self) -> "Term":
        return Term(self.contraction.swapped(), self.places)

    @property
    def array(self) -> str:
        return self.places[0].array


def copying(writer: Loop, arrays: Arrays) -> Loop:
    """The epilogue that only stores the result."""
    target = writer.stores[0].target
    kept = {name: extent for name, extent in writer.extents.items() if name in target.symbols}
    return Loop.over(writer.label, kept, [Store(target, expr.read(target, arrays[target.array].dtype))])


def aligned(reader: Loop, writer: Loop) -> Loop:
    """The reader with its parameters split wherever the writer has several for one dimension of the result."""
    definition = Definition(writer.stores[0], writer.extents, writer.label)
    while True:
        loads = [node for node in reader.reads if node.detail.array in writer.outputs and not node.args]
        finer = split_like_writer(reader, loads[0], definition) if loads else reader
        if finer is reader:
            return reader
        reader = finer


def _in_steps(places: list[Access], extents: Mapping[Size, Size]) -> tuple[list[Access], Access] | None:
    """Sort accesses that do not overlap and lie at equal steps along one dimension, and index them all by `PIECE`."""
    runs = indexing.box(places[0], extents)
    if runs is None or not places[0].symbols >= extents.keys():
        return None
    if len(places) == 1:
        return places, places[0]
    if any(None in place.index for place in places):
        return None
    gaps = {place: [sizes.normal(a - b) for a, b in zip(place.index, places[0].index, strict=True)] for place in places}
    moved = {d for gap in gaps.values() for d, distance in enumerate(gap) if distance != 0}
    if len(moved) > 1 or not all(isinstance(distance, int) for gap in gaps.values() for distance in gap):
        return None
    (d,), places = moved, sorted(places, key=gaps.__getitem__)
    step = gaps[places[1]][d] - gaps[places[0]][d]
    index = places[0].index
    general = Access(places[0].array, (*index[:d], sizes.normal(index[d] + step * PIECE), *index[d + 1 :]))
    is_even = all(general.substitute({PIECE: at}) == place for at, place in enumerate(places))
    return (places, general) if is_even and sizes.at_most(runs[d].length, step) else None


def term_for(reader: Loop, writer: Loop, whole: bool, arrays: Arrays, number: int) -> Term | None:
    """The writer's contraction as term `number` of the reader, unless some element would be computed twice.

    With `whole`, the reader must also read every element, so that it can store the result for others.
    """
    (store,) = writer.stores
    places = list(dict.fromkeys(node.detail for node in reader.reads if node.detail.array == store.array))
    if (found := _in_steps(places, reader.extents)) is None:
        return None
    places, general = found
    extents = {**({PIECE: len(places)} if len(places) > 1 else {}), **reader.extents}
    iteration = indexing.locate(store.target, writer.extents, general, extents)
    if iteration is None or (whole and sizes.product(extents.values()) != arrays[store.array].elements):
        return None
    depth = {name: sizes.symbol(f"k{number}_{name}") for name in writer.extents if name not in store.target.symbols}
    left, right = (expr.substitute(operand, iteration | depth) for operand in store.value.args)
    extents |= {depth[name]: writer.extents[name] for name in depth}
    contraction = Contraction.of(left, right, extents, reader.extents)
    contraction = dataclasses.replace(contraction, depth=tuple(depth.values()))
    return Term(contraction, tuple(places)) if contraction.rows and contraction.columns else None


def with_roles_of(first: Term, other: Term) -> Term | None:
    """The other term with the same rows and columns as the first, if it has them either way round."""
    roles = set(first.contraction.rows), set(first.contraction.columns)
    for term in (other, other.swapped()):
        if (set(term.contraction.rows), set(term.contraction.columns)) == roles:
            return term
    return None


def storing(reader: Loop, term: Term, arrays: Arrays) -> Loop:
    """The reader, which now also stores the term's result."""
    dtype = arrays[term.array].dtype
    loads: list[Expr] = [expr.read(place, dtype) for place in term.places]
    return reader.with_stores([*reader.stores, *(Store(load.detail, load) for load in loads)])
