"""The default hook that schedules recurrences."""

import dataclasses
from collections.abc import Collection, Sequence

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing, plain_loops
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Scope, in_order, is_recurrence, needed_for, store_counts
from sdfg_opt.ir.recurrences import Equations, statements
from sdfg_opt.transformations.inlining import Definition, definitions_in, inline
from sdfg_opt.transformations.recurrences.kernels import kernel_of
from sdfg_opt.transformations.recurrences.linear import parallel_over_time
from sdfg_opt.transformations.recurrences.products import holds_products
from sdfg_opt.transformations.recurrences.regions import Grower, region_of
from sdfg_opt.transformations.recurrences.tiles import cuts_of


def _inlined(operations: Sequence[Operation], arrays: Arrays, external: Collection[str]) -> list[Operation]:
    """A loop for each store, of which those are gone that are better computed where they are read."""
    parts = (part for op in operations for part in (statements([op]) if _is_scalar(op) else [op]))
    return inline(in_order(list(parts)), arrays, external)


def _is_scalar(operation: Operation) -> bool:
    return isinstance(operation, Loop) and not operation.lanes


def _views_among(operations: Sequence[Operation], arrays: Arrays) -> dict[str, Loop]:
    """The loops that define an array as another, with a parameter for each dimension."""
    counts = store_counts(operations)
    loops = (op for op in operations if isinstance(op, Loop) and not op.lanes and p.cost(op.roots) == 0)
    plain = (loop for loop in loops if all(at in (0, *loop.extents) for at in loop.stores[0].target.index))
    return {name: loop for loop in plain for name in definitions_in(loop, arrays, counts)}


def _without_views(operations: Sequence[Operation], arrays: Arrays, external: Collection[str]) -> list[Operation]:
    """Inline the views in and before each recurrence, which would hide its axes."""
    needed = {name for operation in operations for name in operation.inputs}.union(external)
    views, found = _views_among(operations, arrays), list[Operation]()
    for operation in operations:
        if not is_recurrence(operation):
            found.append(operation)
            continue
        equations = Equations.of(operation, arrays)
        kept = [*(name for name in operation.outputs if name in needed), *(state.next for state in equations.states)]
        before = [views[name] for name in operation.inputs if name in views]
        with settings.using(dataclasses.replace(settings.current(), tiles=False)):
            inlined = inline(in_order([*before, *equations.operations]), arrays, kept)
        own = [part for part in inlined if views.keys().isdisjoint(part.outputs)]
        found += dataclasses.replace(equations, operations=own).solved(arrays)
    return needed_for(found, external)


def scheduled(
    operations: Sequence[Operation], arrays: Arrays, external: Collection[str], fuses: bool
) -> list[Operation]:
    """The operations with a kernel for each recurrence. If it `fuses`, that takes in the neighbours that fit."""
    if not any(map(is_recurrence, operations)):
        return list(operations)
    operations = [part for op in operations for part in (plain_loops([op]) if is_recurrence(op) else [op])]
    if fuses:
        operations = _without_views(_inlined(operations, arrays, external), arrays, external)
        if settings.current().device != "cpu":
            operations = needed_for(parallel_over_time(operations, arrays), external)
        operations = _inlined(operations, arrays, external)
    recurrences = {op: Equations.of(op, arrays).closed(arrays) for op in operations if is_recurrence(op)}
    grower = Grower(operations, {op: e for op, e in recurrences.items() if not holds_products(op)}, arrays, external)

    def size(recurrence: Scope) -> int:
        return max(arrays.typical_bytes(state.current) for state in recurrence.states)

    regions = []
    for recurrence in sorted(recurrences, key=size, reverse=True):
        if recurrence not in grower.taken:
            equations = recurrences[recurrence]
            region = region_of(recurrence, equations, cuts_of(equations, holds_products(recurrence), arrays))
            regions.append(grower.grown(region) if fuses else region)
            grower.taken.add(recurrence)
    # What a loop inside a region reads may never be stored.
    outside = (op for op in operations if fuses and isinstance(op, Loop) and op not in grower.taken)
    cheap: dict[str, Definition] = {}
    for loop in (loop for loop in outside if not loop.lanes and p.cost(loop.roots) == 0):
        cheap |= definitions_in(loop, arrays, grower.counts)
    kernels: list[Operation] = []
    for region in regions:
        inside = set(region.members)
        wanted = {n for n in region.written if n in external or not inside.issuperset(grower.readers.get(n, ()))}
        kernels += kernel_of(region, wanted, cheap, arrays)
    result = [*(operation for operation in operations if operation not in grower.taken), *kernels]
    lost = {n for op in result for n in op.inputs if n in grower.writers} - {n for op in result for n in op.outputs}
    assert not lost, f"nothing stores {sorted(lost)} any more"
    return needed_for(result, external) if fuses else in_order(result)


@editing
def fuse_recurrences(graph: Graph) -> list[Operation]:
    """Make one kernel of each recurrence and the maps around it, in which no array is stored for all steps in vain."""
    return scheduled(graph.operations, graph.arrays, graph.external, fuses=True)
