"""Turns the copies that fusion leaves, around library calls mostly, into other strides over the same memory."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Alias,
    Call,
    Foreign,
    Loop,
    Operation,
    Scope,
    Store,
    by_array,
    is_row_kernel,
    is_tiled,
    loops_in,
    map_loops,
    store_counts,
)
from sdfg_opt.transformations.inlining import is_reused, rearranges


class _Aliaser:
    def __init__(self, graph: Graph) -> None:
        self.arrays, self.external = graph.arrays, graph.external
        self.counts = store_counts(graph.operations)
        self.writers = by_array(graph.operations, "outputs")
        self.aliases: dict[Store, Call] = {}
        # Their strides are relied on: by a caller, by code that we cannot rewrite, or by an alias.
        self.fixed = set(graph.external)
        # Their readers, or the sums into them, count on their layout. These may move, but keep their contiguous
        # dimension, or exactly their strides.
        self.particular: set[str] = set()
        self.exact: set[str] = set()
        for operation in graph.operations:
            operator = operation.operator if isinstance(operation, Call) else None
            if isinstance(operation, Foreign) or isinstance(operator, Alias) or is_tiled(operation):
                self.fixed.update(operation.inputs, operation.outputs)
            elif operator and operator.needs_strides:
                self.fixed.update(operation.outputs)
                self.particular.update(operation.inputs)
                self.exact.update(() if operator.reads_any_strides else operation.inputs)
            for loop in loops_in(operation):
                self.particular.update(name for name in loop.inputs if is_reused(name, loop, self.arrays))
                self.particular.update(store.array for store in loop.stores if store.combine)

    def _restride(self, view: Access, base: Access, extents: indexing.Extents) -> sizes.Size | None:
        """Make `view` walk the memory of `base`, and return where it starts."""
        tensor, offset = self.arrays[view.array], self.arrays.offset(base)
        if view.array in self.fixed or tensor.dtype != self.arrays[base.array].dtype or None in base.index:
            return None
        if not (view.symbols >= extents.keys() and indexing.covers(view, extents, tensor.shape)):
            return None
        strides = indexing.strides_for(view, offset, extents, tensor.strides)
        if strides is None or (view.array in self.particular and not self._is_as_good(view.array, strides)):
            return None
        self.arrays[view.array] = dataclasses.replace(tensor, strides=strides)
        self.fixed.update((view.array, base.array))
        return sizes.substitute(offset, dict.fromkeys(extents, 0))

    def _is_as_good(self, name: str, strides: tuple[sizes.Size, ...]) -> bool:
        tensor = self.arrays[name]
        other = dataclasses.replace(tensor, strides=strides)
        return tensor.lies_as(other) if name in self.exact else not rearranges(tensor, other)

    def _alias(self, store: Store, source: str, offset: sizes.Size, inward: bool) -> None:
        operator = Alias.of("Alias", offset=sizes.to_text(offset), inward=inward)
        self.aliases[store] = Call(operator, (source,), (store.array,))

    def _is_plain(self, store: Store) -> bool:
        return store.combine is None and store not in self.aliases

    def write_in_place(self, loop: Loop) -> None:
        """Have a temporary that is only copied into a result, or a piece of an array, written straight there."""
        for store in loop.stores:
            movable = store.array not in self.external and self.counts[store.array] == 1
            if self._is_plain(store) and store.value.op == "read" and not movable:
                source = store.value.detail
                if store.target.symbols >= loop.extents.keys() and self.counts[source.array] == 1:
                    offset = self._restride(source, store.target, loop.extents)
                    if offset is not None:
                        self._alias(store, source.array, offset, inward=True)

    def _share_a_gradient(self, first: Access, second: Access) -> bool:
        shared = frozenset((first.array, second.array)) in settings.current().shared_gradients
        return shared and (first.index, self.arrays[first.array]) == (second.index, self.arrays[second.array])

    def view_sources(self, operation: Operation) -> None:
        """Make an array that is only a copy of another, or of a value stored beside it, a view of that."""
        reread = {name for loop in loops_in(operation) for name in loop.inputs}
        for loop in loops_in(operation):
            extents = {**operation.extents, **loop.extents} if isinstance(operation, Scope) else loop.extents
            stores = [store for store in loop.stores if self._is_plain(store) and self.counts[store.array] == 1]
            # The interior of a padded array serves those who want the same values without the padding.
            pieces = [s for s in loop.stores if self._is_plain(s) and self.counts[s.array] > 1 and not s.positions]
            # A view waits for all of the array, so no other piece may be made from anything, which could be that view.
            pieces = [s for s in pieces if all(w is operation or not w.inputs for w in self.writers[s.array])]
            sources = {store.value: store.target for store in pieces if store.array not in self.external}
            sources.update({node: node.detail for node in loop.reads if node.detail.array not in operation.outputs})
            for store in sorted(stores, key=lambda store: store.array not in self.fixed | reread):
                source = sources.setdefault(store.value, store.target)
                if source is not store.target and store.array not in reread:
                    shared = self._share_a_gradient(store.target, source) and source.array in operation.outputs
                    offset = 0 if shared else self._restride(store.target, source, extents)
                    if offset is not None:
                        self._alias(store, source.array, offset, inward=False)


@editing
def alias_copies(graph: Graph) -> list[Operation]:
    """Replace copies by aliases. Autodiff has no rule for an alias, so this belongs after it."""
    aliaser = _Aliaser(graph)
    for operation in graph.operations:
        if isinstance(operation, Loop):
            aliaser.write_in_place(operation)
    for operation in graph.operations:
        if not is_tiled(operation):
            aliaser.view_sources(operation)

    def without_copies(loop: Loop) -> Loop:
        return loop.with_stores(store for store in loop.stores if store not in aliaser.aliases)

    operations = []
    for operation in (map_loops(operation, without_copies) for operation in graph.operations):
        if is_row_kernel(operation) and not all(loop.stores for loop in operation.loops):
            operation = dataclasses.replace(operation, body=tuple(loop for loop in operation.loops if loop.stores))
        if operation.outputs or isinstance(operation, Call):
            operations.append(operation)
    return [*operations, *aliaser.aliases.values()]
