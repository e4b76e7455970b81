"""Loop ordering, and the legality of row kernels: loops fused into several passes over each row."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Scope, Store, is_row_kernel
from sdfg_opt.ir.sizes import Size


def memory_order(
    stores: Iterable[Store], reads: Iterable[Expr], extents: Mapping[Size, Size], arrays: Arrays
) -> list[Size]:
    """Order the parameters from outermost to innermost by stride, weighing each access by its volume.

    Stores count double.
    """
    accesses = [(store.target, 2.01) for store in stores] + [(node.detail, 1.0) for node in reads]
    outside: dict[Size, float] = collections.defaultdict(float)
    for access, weight in accesses:
        offset = arrays.offset(access)
        steps = {name: abs(typical(sizes.slope(offset, name) or 0)) for name in extents}
        moving = sorted((name for name in extents if steps[name]), key=steps.__getitem__)
        volume = sizes.product(max(typical(extents[name]), 2) for name in moving)
        for name in extents:
            # A parameter that an access ignores is neither good nor bad for it.
            rank = moving.index(name) if name in moving else (len(moving) - 1) / 2
            outside[name] += weight * volume * rank
    return sorted(extents, key=lambda name: -outside[name])


def loop_order(loops: Sequence[Loop], extents: Mapping[Size, Size], arrays: Arrays) -> list[Size]:
    """`memory_order` for whole loops. A parameter that is already vectorized is the innermost."""
    stores, reads = (s for loop in loops for s in loop.stores), (node for loop in loops for node in loop.reads)
    vectorized = {loop.lanes.param for loop in loops if loop.lanes}
    return sorted(memory_order(stores, reads, extents, arrays), key=vectorized.__contains__)


def is_reduction(store: Store, extents: Mapping[Size, Size], arrays: Arrays) -> bool:
    """Whether the store is a plain reduction: its parameters cover the array, and all others are reduced."""
    return store.combine is not None and indexing.covers(store.target, extents, arrays[store.array].shape)


def is_valid(rows: Scope, arrays: Arrays) -> bool:
    """Whether a row kernel has the form that the schedules take.

    All passes with parameters have the same ones. What one pass reads of another belongs to the same element, or is a
    finished reduction of the same row.
    """
    columns = [loop for loop in rows.loops if loop.extents]
    if not columns or any((loop.extents, loop.lanes) != (columns[0].extents, columns[0].lanes) for loop in columns):
        return False
    extents = {**rows.extents, **columns[0].extents}
    inner = loop_order(columns, columns[0].extents, arrays)[-1]
    pending = collections.Counter(store.array for loop in rows.loops for store in loop.stores)
    finished: dict[str, Access] = {}
    for loop in rows.loops:
        for node in loop.reads:
            if node.detail.array in pending and finished.get(node.detail.array) != node.detail:
                return False
        for store in loop.stores:
            kept = store.target.symbols & extents.keys()
            if store.combine is None:
                usable = kept == {*rows.extents, *loop.extents} and indexing.box(store.target, extents) is not None
                if not usable:
                    return False
            elif not (loop.extents and pending[store.array] == 1 and is_reduction(store, extents, arrays)):
                return False
            elif inner in kept or kept <= rows.extents.keys():
                usable = kept == rows.extents.keys()
            else:
                return False
            if usable and pending[store.array] == 1:
                finished[store.array] = store.target
    return True


def separate(operations: Iterable[Operation]) -> list[Operation]:
    """Undo the fusion of each row kernel (loop fission): each of its passes becomes a loop of its own."""
    found: list[Operation] = []
    for operation in operations:
        if is_row_kernel(operation):
            found += [Loop.over(one.label, {**operation.extents, **one.extents}, one.stores) for one in operation.loops]
        else:
            found.append(operation)
    return found
