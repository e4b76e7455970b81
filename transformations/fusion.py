"""Fuses a whole graph at once. `MapFusion` and `TaskletFusion` do the same a step at a time."""

import collections
from collections.abc import Callable, Collection

from sdfg_opt import settings, watching
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.dace_bridge.scopes import without_locals
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.contractions import with_contractions_apart
from sdfg_opt.ir.expr import Expr, rewrite, walk
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Scope, Store, in_order, label_of, map_loops, needed_for
from sdfg_opt.transformations.grouping import Group, group
from sdfg_opt.transformations.inlining import inline
from sdfg_opt.transformations.picking import pick
from sdfg_opt.transformations.splitting import split_readers

PassOn = Callable[[Expr, str], Expr]
"""Forwards a store to a load: from the stored value and the array's name, the value that a reader gets."""


def _members(fused: Group) -> list[Loop]:
    return [loop for loop in in_order(fused.members) if isinstance(loop, Loop)]


def _replacing(values: dict[str, Expr]) -> Callable[[Expr], Expr]:
    return lambda node: values.get(node.detail.array, node) if node.op == "read" else node


def single_pass(fused: Group, pass_on: PassOn) -> Loop:
    """Fuse a group into one loop, forwarding each stored value to the loads of it."""
    values: dict[str, Expr] = {}
    stores: list[Store] = []
    for loop in _members(fused):
        for store in loop.rewrite(_replacing(values)).stores:
            values[store.array] = pass_on(store.value, store.array)
            stores.append(store)
    return Loop(label_of(loop.label for loop in _members(fused)), fused.extents, tuple(stores))


def row_passes(fused: Group, pass_on: PassOn, needed: Collection[str]) -> Scope:
    """Fuse a group into a row kernel, with each store in the earliest pass that can hold it.

    Even steps run once per row, and odd ones over its columns. A pass recomputes what an earlier one did not have to
    store, since its inputs are still in the cache.
    """
    assert fused.rows is not None
    step_of: dict[str, int] = {}
    values: dict[str, Expr] = {}
    steps = collections.defaultdict(list)
    for loop in _members(fused):
        per_element = len(loop.extents) == len(fused.extents)
        for store in loop.stores:
            reads = [node.detail.array for node in walk([store.value]) if node.op == "read"]
            ready = max((step_of.get(name, 0) for name in reads), default=0)
            step = ready | 1 if per_element else ready
            inlined = {name: value for name, value in values.items() if step_of[name] == step or (
                step_of[name] % 2 and name not in needed
            )}  # fmt: skip
            value = rewrite([store.value], _replacing(inlined))[store.value]
            step_of[store.array] = step + bool(store.combine)
            if not store.combine:
                values[store.array] = pass_on(value, store.array)
            steps[step].append(Store(store.target, value, store.combine))
    label = label_of(loop.label for loop in _members(fused))
    columns = {name: extent for name, extent in fused.extents.items() if name not in fused.rows}
    loops = [Loop(label, columns if step % 2 else {}, tuple(steps[step])) for step in sorted(steps)]
    passes = tuple(loop for loop in needed_for(loops, needed) if isinstance(loop, Loop))
    return Scope(label, {name: extent for name, extent in fused.extents.items() if name in fused.rows}, passes)


def _kernels(parts: list[Operation | Group], arrays: Arrays, external: Collection[str]) -> list[Operation]:
    """Turn each group into one operation."""

    def pass_on(value: Expr, name: str) -> Expr:
        return p.cast(value, arrays[name].dtype)

    def inputs(part: Operation | Group) -> set[str]:
        return {name for op in (part.members if isinstance(part, Group) else [part]) for name in op.inputs}

    readers = collections.Counter(name for part in parts for name in inputs(part))
    kernels: list[Operation] = []
    for part in parts:
        if not isinstance(part, Group):
            kernels.append(part)
        elif part.rows is None:
            kernels.append(single_pass(part, pass_on))
        else:
            own = inputs(part)
            written = {name for loop in part.members for name in loop.outputs}
            needed = {name for name in written if name in external or readers[name] > (name in own)}
            kernels.append(row_passes(part, pass_on, needed))
    return kernels


def grouped(
    operations: list[Operation], arrays: Arrays, external: Collection[str], with_rows: bool = False
) -> list[Operation]:
    """Fuse neighbouring loops, among topologically sorted operations."""
    return needed_for(_kernels(group(operations, arrays, with_rows), arrays, external), external)


@editing
def fuse(graph: Graph) -> list[Operation]:
    """Inline producers into their consumers, then fuse neighbouring loops.

    After autodiff, this also fuses across reductions, into kernels that make several passes over each row.
    """
    watching.current().fusing(graph.sdfg)
    operations = [map_loops(operation, lambda loop: loop.rewrite(without_locals)) for operation in graph.operations]
    if settings.current().is_tiling:
        operations = [part for operation in operations for part in with_contractions_apart(operation, graph.arrays)]
    operations = inline(operations, graph.arrays, graph.external)
    if settings.current().differentiated:
        operations = split_readers(pick(operations, graph.arrays), graph.arrays, graph.external)
    return grouped(operations, graph.arrays, graph.external, with_rows=settings.current().differentiated)
