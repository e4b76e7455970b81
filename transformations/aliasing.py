"""Turns the copies that fusion leaves, around library calls mostly, into other strides over the same memory."""

import dataclasses

from sdfg_opt.core import indexing, sizes
from sdfg_opt.core.expr import Access
from sdfg_opt.core.graph import Graph, editing
from sdfg_opt.core.operations import (
    Alias,
    Call,
    Foreign,
    Loop,
    Operation,
    Rows,
    Store,
    loops_in,
    map_loops,
    store_counts,
)


class _Aliaser:
    def __init__(self, graph: Graph) -> None:
        self.arrays, self.external = graph.arrays, graph.external
        self.counts = store_counts(graph.operations)
        self.aliases: dict[str, Call] = {}
        # Their strides are relied on: by a caller, by code that we cannot rewrite, or by an alias.
        self.fixed = set(graph.external)
        for operation in graph.operations:
            operator = operation.operator if isinstance(operation, Call) else None
            if isinstance(operation, Foreign) or isinstance(operator, Alias):
                self.fixed.update(operation.inputs, operation.outputs)
            elif operator and operator.runs_as == "torch":
                self.fixed.update(operation.outputs)

    def _restride(self, view: Access, base: Access, extents: indexing.Extents) -> sizes.Size | None:
        """Make `view` walk the memory of `base`, and return where it starts."""
        tensor, offset = self.arrays[view.array], self.arrays.offset(base)
        if view.array in self.fixed or tensor.dtype != self.arrays[base.array].dtype or None in base.index:
            return None
        if not (view.symbols >= extents.keys() and indexing.covers(view, extents, tensor.shape)):
            return None
        strides = indexing.strides_for(view, offset, extents, tensor.strides)
        if strides is None:
            return None
        self.arrays[view.array] = dataclasses.replace(tensor, strides=strides)
        self.fixed.update((view.array, base.array))
        return sizes.substitute(offset, dict.fromkeys(extents, 0))

    def _alias(self, source: str, result: str, offset: sizes.Size) -> None:
        self.aliases[result] = Call(Alias.of("Alias", offset=sizes.to_text(offset)), (source,), (result,))

    def _is_plain(self, store: Store) -> bool:
        return store.combine is None and self.counts[store.array] == 1 and store.array not in self.aliases

    def write_results_in_place(self, loop: Loop) -> None:
        """Where a result is a rearranged copy of a temporary, the temporary's writer can fill it directly."""
        for store in loop.stores:
            if self._is_plain(store) and store.array in self.external and store.value.op == "read":
                if self._restride(store.value.detail, store.target, loop.extents) == 0:
                    self._alias(store.value.detail.array, store.array, 0)

    def view_sources(self, operation: Operation) -> None:
        reread = {name for loop in loops_in(operation) for name in loop.inputs}
        for loop in loops_in(operation):
            extents = {**operation.extents, **loop.extents} if isinstance(operation, Rows) else loop.extents
            stores = [store for store in loop.stores if self._is_plain(store)]
            sources = {node: node.detail for node in loop.reads if node.detail.array not in operation.outputs}
            for store in sorted(stores, key=lambda store: store.array not in self.fixed | reread):
                source = sources.setdefault(store.value, store.target)
                if source is not store.target and store.array not in reread:
                    offset = self._restride(store.target, source, extents)
                    if offset is not None:
                        self._alias(source.array, store.array, offset)


@editing
def alias_copies(graph: Graph) -> list[Operation]:
    """Autodiff has no rule for an alias, so this belongs after it."""
    aliaser = _Aliaser(graph)
    for operation in graph.operations:
        if isinstance(operation, Loop):
            aliaser.write_results_in_place(operation)
    for operation in graph.operations:
        aliaser.view_sources(operation)

    def without_copies(loop: Loop) -> Loop:
        return loop.with_stores(store for store in loop.stores if store.array not in aliaser.aliases)

    operations = []
    for operation in (map_loops(operation, without_copies) for operation in graph.operations):
        if isinstance(operation, Rows) and not all(loop.stores for loop in operation.passes):
            operation = dataclasses.replace(operation, passes=tuple(loop for loop in operation.passes if loop.stores))
        if operation.outputs:
            operations.append(operation)
    return [*operations, *aliaser.aliases.values()]
