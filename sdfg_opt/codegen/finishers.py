"""Finishes all reductions of a GPU kernel in one more launch, together with the small maps that follow them.

for channel:                                       # a row kernel
    for share:  s[channel] += partial_s[share, channel];  q[channel] += partial_q[share, channel]
    factor[channel] = f(s[channel], q[channel])    # a map that it has taken in
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.schedule import Partial
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import (
    Alias,
    Arrays,
    Call,
    Loop,
    Operation,
    Scope,
    Store,
    by_array,
    loops_in,
    param,
    predecessors,
    store_counts,
)
from sdfg_opt.transformations.fusion import row_passes
from sdfg_opt.transformations.grouping import Group, aligned, can_join
from sdfg_opt.transformations.inlining import MOST_ARRAYS
from sdfg_opt.transformations.vectorization import vectorized

_SHARE = sizes.symbol("share")


def partial_type(partial: Partial, nest: Nest, result: TensorType) -> TensorType | None:
    """The partial results as an array with one more dimension than the result. None unless one kernel suits them."""
    (store,) = (store for store in nest.reductions if store.array == partial.array)
    if not indexing.covers(store.target, nest.extents, (result.elements,)):
        return None
    if typical(partial.shares) > CUDA.most_shares or typical(result.elements) > CUDA.most_finished:
        return None
    strides = (result.elements, *result.strides)
    if partial.is_by_element:
        strides = (1, *(sizes.normal(stride * partial.shares) for stride in result.strides))
    return TensorType(result.dtype, (partial.shares, *result.shape), strides)


def _sums(operation: Loop | Scope, partials: Mapping[str, str], arrays: Arrays) -> Iterator[tuple[Loop, ...]]:
    """The loops that reduce the partial results, in groups with the same ranges. The share is their last parameter."""
    alike: dict[object, list[Loop]] = {}
    for loop in loops_in(operation):
        for store in (store for store in loop.stores if store.array in partials):
            source = Access(partials[store.array], (_SHARE, *store.target.index))
            tensor, around = arrays[source.array], {**operation.extents, **loop.extents}
            extents = {name: n for name, n in around.items() if name in store.target.symbols}
            extents[_SHARE] = tensor.shape[0]
            total = Store(store.target, expr.read(source, tensor.dtype), store.combine)
            key = tuple(extents.items()), tensor.strides[0] == 1
            label = labelled(f"{operation.label}_total", origins_of(operation.label))
            alike.setdefault(key, []).append(Loop.over(label, extents, [total]))
    return map(tuple, alike.values())


class Agenda:
    """Gives out operations in their order, but for those that a finisher has taken in."""

    def __init__(self, order: Sequence[Operation], arrays: Arrays) -> None:
        self._arrays, self._counts = arrays, store_counts(order)
        self._before, self._readers = predecessors(order), by_array(order, "inputs")
        loops = (op for op in order if isinstance(op, Loop) and self._readers.keys().isdisjoint(op.outputs))
        self._scalars = dict.fromkeys(loop for loop in loops if not loop.extents)
        """Maps of one element that nothing reads, such as a counter's. They wait for a finisher until the end."""
        self._pending = dict.fromkeys([*(op for op in order if op not in self._scalars), *self._scalars])

    def __iter__(self) -> Iterator[Operation]:
        for operation in list(self._pending):
            if operation in self._pending:
                del self._pending[operation]
                yield operation

    def _is_ready(self, operation: Operation) -> bool:
        waiting = (other for other in self._before[operation] if other in self._pending)
        return all(isinstance(op, Call) and isinstance(op.operator, Alias) and self._is_ready(op) for op in waiting)

    def _joining(self, operation: Operation, rows: Group, unfinished: Mapping[str, str]) -> Loop | None:
        """An operation with the parameters of a finisher's rows, or None if it cannot run as a pass over them."""
        if not (isinstance(operation, Loop) and operation in self._pending and self._is_ready(operation)):
            return None
        loop = dataclasses.replace(operation, lanes=None)
        if any(store.combine for store in loop.stores) or not can_join(loop, self._arrays, self._counts):
            return None
        # Every row stores a scalar, so there must be one.
        has_rows = all(isinstance(extent, int) for extent in rows.extents.values())
        if len(loop.extents) != len(rows.extents) and not (operation in self._scalars and has_rows):
            return None
        if not (found := aligned(rows, Group(loop.extents, (loop,)), self._arrays)):
            return None
        stores = {store.array: store.target for member in rows.members for store in member.stores}
        names = {name for member in (*rows.members, loop) for name in (*member.inputs, *member.outputs)}
        for node in found[0].reads:
            if node.detail != stores.get(node.detail.array, node.detail):
                return None
        is_final = all(name in stores for name in loop.inputs if name in unfinished)
        is_seen = not any(self._is_view_of(name, {*stores, *unfinished}) for name in loop.inputs)
        return found[0] if is_final and is_seen and len(names) <= MOST_ARRAYS else None

    def _is_view_of(self, name: str, arrays: set[str]) -> bool:
        """Whether an array is another name for memory of one of these."""
        views = (op for array in arrays for op in self._readers.get(array, ()) if isinstance(op, Call))
        further = {view for op in views if isinstance(op.operator, Alias) for view in op.outputs}
        return name in further or (bool(further) and self._is_view_of(name, further))

    def finishers(self, operation: Loop | Scope, partials: Mapping[str, str]) -> Iterator[tuple[Operation, bool]]:
        """The kernels that reduce an operation's `partials`, which are named by their results.

        Each comes with whether it has taken in other operations.
        """
        unfinished = dict(partials)
        for sums in _sums(operation, partials, self._arrays):
            extents, members = sums[0].extents, sums
            kept = {name: n for name, n in extents.items() if name != param(len(extents) - 1)}
            while True:
                readers = (op for loop in members for name in loop.outputs for op in self._readers.get(name, ()))
                following = [next(iter(self._pending))] if self._pending else []
                candidates = (*following, *readers, *self._scalars)
                joining = ((op, self._joining(op, Group(kept, members), unfinished)) for op in candidates)
                if not (found := next(((op, loop) for op, loop in joining if loop), None)):
                    break
                del self._pending[found[0]]
                members += (found[1],)
            results = {name for loop in members for name in loop.outputs}
            unfinished = {name: partial for name, partial in unfinished.items() if name not in results}
            group = Group(extents, members, frozenset(kept))
            scope = row_passes(group, lambda value, name: p.cast(value, self._arrays[name].dtype), results)
            is_along = self._arrays[sums[0].inputs[0]].strides[0] == 1
            yield vectorized(scope, self._arrays) if is_along else scope, len(members) > len(sums)
