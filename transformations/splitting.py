"""Index-set splitting: a loop that reads a concatenation becomes a loop for each piece, so that it is never stored."""

import dataclasses
from collections.abc import Collection, Sequence

from sdfg_opt import settings
from sdfg_opt.ir import axes, expr, indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, by_array, label_of, needed_for, store_counts
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.grouping import can_join
from sdfg_opt.transformations.inlining import Definition, as_loaded

_MOST_PIECES = 4
"""Each repeats the reader's code."""
_SHORTEST_RUN = 16
"""Shorter pieces of a row would leave the reader's vectors partly empty."""

Piece = tuple[indexing.Run, Definition]
"""Its place along the joined dimension, and its definition as an array of its own."""


def _moved(access: Access, dimension: int, by: Size) -> Access:
    index = (sizes.normal(at + by) if d == dimension else at for d, at in enumerate(access.index))
    return Access(access.array, tuple(index))


def _pieces(name: str, writers: Sequence[Operation], arrays: Arrays) -> tuple[int, list[Piece]] | None:
    """The dimension along which plain stores fill an array one after the other, and those."""
    tensor, found = arrays[name], {}
    for loop in writers:
        if not isinstance(loop, Loop) or loop.lanes:
            return None
        for store in (store for store in loop.stores if store.array == name):
            runs = indexing.box(store.target, loop.extents) or ()
            cut = [d for d, run in enumerate(runs) if (run.start, run.length) != (0, tensor.shape[d])]
            if store.combine or len(cut) != 1 or not store.target.symbols >= loop.extents.keys():
                return None
            run = runs[cut[0]]
            alone = dataclasses.replace(store, target=_moved(store.target, cut[0], -run.start))
            found[cut[0], run.start] = run, Definition(alone, loop.extents, loop.label)
    (dimension, _), end, pieces = next(iter(found)), 0, []
    while piece := found.pop((dimension, end), None):
        pieces.append(piece)
        end = sizes.normal(end + piece[0].length)
    return (dimension, pieces) if not found and end == tensor.shape[dimension] else None


def _with(loop: Loop, old: Expr, new: Expr) -> Loop:
    return loop.rewrite(lambda node: new if node is old else node)


def _split(reader: Loop, name: str, dimension: int, pieces: Sequence[Piece], arrays: Arrays) -> list[Loop] | None:
    """The reader for each piece, with that in place of its load."""
    tensor, (load, *others) = arrays[name], (node for node in reader.reads if node.detail.array == name)
    along = axes.parameter_along(reader, {name: dimension}, tensor.shape[dimension])
    is_short = any(typical(run.length * tensor.strides[dimension]) < _SHORTEST_RUN for run, _ in pieces)
    if others or load.args or along is None or is_short or reader.typical_size != typical(tensor.elements):
        return None
    loops = []
    for run, definition in pieces:
        extents, shift = {**reader.extents, along: run.length}, {along: sizes.normal(along + run.start)}
        if (value := definition.at(load, extents)) is None:
            return None
        loop = _with(reader.substitute(shift, extents), expr.substitute(load, shift), as_loaded(value, name, arrays))
        loops.append(Loop.over(label_of([definition.label, reader.label]), extents, loop.stores))
    return loops


def split_readers(operations: Sequence[Operation], arrays: Arrays, external: Collection[str]) -> list[Operation]:
    """Inline each concatenation that has one elementwise reader, as in a rotary embedding."""
    counts, writers, readers = store_counts(operations), by_array(operations, "outputs"), by_array(operations, "inputs")
    replaced: dict[Operation, Sequence[Operation]] = {}
    used: set[Operation] = set()
    for name, (reader, *others) in readers.items():
        is_inner = name not in external and name not in settings.current().vertices and not others
        if not is_inner or not 1 < counts[name] <= _MOST_PIECES or not used.isdisjoint([reader, *writers[name]]):
            continue
        is_plain = isinstance(reader, Loop) and not any(store.combine for store in reader.stores)
        if is_plain and can_join(reader, arrays, counts) and (found := _pieces(name, writers[name], arrays)):
            assert isinstance(reader, Loop)
            if len(found[1]) == counts[name] and (loops := _split(reader, name, *found, arrays)):
                replaced[reader] = loops
                used.update([reader, *writers[name]])
    return needed_for([new for op in operations for new in replaced.get(op, [op])], external)
