"""Saves a GPU the launches of small maps, by computing their results inside the large maps that read them."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.ir import expr
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, label_of, store_counts
from sdfg_opt.transformations.inlining import MOST_ARRAYS, Definition, as_loaded, definitions_in


def _taking(reader: Operation, small: Loop, definitions: Mapping[str, Definition], arrays: Arrays) -> Loop | None:
    """The reader with the small map's values in place of its loads of them, if it is a far larger map."""
    if not isinstance(reader, Loop) or reader.typical_size < CUDA.prologue_ratio * max(small.typical_size, 1):
        return None

    def rule(node: Expr) -> Expr:
        name = node.detail.array if node.op == "read" else ""
        value = definitions[name].at(node, reader.extents) if name in definitions else None
        return node if value is None else as_loaded(value, node.detail.array, arrays)

    loop = dataclasses.replace(reader.rewrite(rule), label=label_of([small.label, reader.label]))
    return loop if definitions.keys().isdisjoint(loop.inputs) and len(loop.inputs) <= MOST_ARRAYS else None


def _is_cheap_in(before: Operation, after: Loop, names: Collection[str]) -> bool:
    """Whether the values are the same in all lanes, and all such values together cost a thread little."""
    assert isinstance(before, Loop)
    axis = after.lanes and after.lanes.param
    if axis is None or any(node.detail.array in names and axis in node.detail.symbols for node in before.reads):
        return False
    uniform = [node for node, used in expr.symbols_used(after.roots).items() if axis not in used]
    return p.cost(uniform) <= CUDA.prologue_cost and sum(n.op == "read" for n in uniform) <= CUDA.prologue_loads


def _keeps(reader: Loop, small: Loop) -> bool:
    """Whether the reader only reduces, to as many values as the small map has, and so can hoist them."""
    extents = collections.Counter(small.extents.values())
    kept = (
        collections.Counter(n for name, n in reader.extents.items() if name in s.target.symbols) for s in reader.stores
    )
    return all(store.combine and not store.positions for store in reader.stores) and all(k == extents for k in kept)


def with_prologues(order: Sequence[Operation], arrays: Arrays, outputs: Collection[str]) -> list[Operation]:
    """The operations, still in an order in which they can run.

    A small map goes away if all of its readers can compute it cheaply. Otherwise, if the first is a reduction, that one
    does, and the map moves behind it, where the reduction's finisher can take it in.
    """
    operations, counts = dict(enumerate(order)), store_counts(order)
    place: dict[int, tuple[int, ...]] = {at: (at,) for at in operations}
    readers: dict[str, set[int]] = collections.defaultdict(set)
    for at, operation in operations.items():
        for name in operation.inputs:
            readers[name].add(at)
    for at in reversed(range(len(order))):
        if not isinstance(small := operations[at], Loop):
            continue
        theirs = sorted({other for name in small.outputs for other in readers[name]}, key=place.__getitem__)
        definitions = definitions_in(small, arrays, counts)
        if not theirs or len(definitions) < len(small.stores) or any(n.op in p.CHECKS for n in expr.walk(small.roots)):
            continue
        taken = {o: new for o in theirs if (new := _taking(operations[o], small, definitions, arrays))}
        is_cheap = all(o in taken and _is_cheap_in(operations[o], taken[o], definitions) for o in theirs)
        if is_cheap and definitions.keys().isdisjoint(outputs):
            del operations[at]
            for name in small.inputs:
                readers[name].remove(at)
        elif (first := theirs[0]) in taken and _keeps(taken[first], small):
            taken, place[at] = {first: taken[first]}, (*place[first], at)
        else:
            continue
        operations.update(taken)
        for name in small.inputs:
            readers[name].update(taken)
    return [operations[at] for at in sorted(operations, key=place.__getitem__)]
