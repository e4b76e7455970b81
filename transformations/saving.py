"""Chooses what the forward pass saves and what the backward pass computes again, by a minimum cut over bytes.

The flow network has a node for each forward array and for each scalar expression. It leads from what cannot be
computed again to what the backward pass reads.
"""

import bisect
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import networkx as nx

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import to_optimize
from sdfg_opt.dace_bridge.scopes import without_locals
from sdfg_opt.ir import dtypes, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr, walk
from sdfg_opt.ir.labels import origins_of
from sdfg_opt.ir.operations import (
    Arrays,
    Call,
    Loop,
    Operation,
    Store,
    dense_like,
    is_recurrence,
    map_loops,
    needed_for,
)
from sdfg_opt.ir.recurrences import Equations, from_states, restacked
from sdfg_opt.ir.rows import memory_order
from sdfg_opt.transformations.inlining import rearranges
from sdfg_opt.transformations.pairwise.hook import arrays_in_tiles
from sdfg_opt.transformations.recomputation import packed, recomputing, stored_type, value_keys
from sdfg_opt.transformations.recurrences.products import holds_products
from sdfg_opt.transformations.ties import tie_breakers

# The price of a saved byte. One that the forward pass would not otherwise write costs time as well.
_STORED, _EXTRA = 4, 5
_REDUCTION = 1.5
"""The price of repeating a reduction, on the scale of `Operator.recomputation`."""
_PRODUCTS_IN_A_LOOP = 10.0


def _stored_anyway(forward: Sequence[Operation]) -> set[str]:
    """The arrays that fusion cannot remove, since a library call reads them or comes between writer and reader."""
    calls_before: dict[str, int] = {}
    stored: set[str] = set()
    for operation in forward:
        is_copy = isinstance(operation, Call) and operation.operator.only_steers_gradients
        takes_maps_in = is_recurrence(operation) and not holds_products(operation)
        is_call = not (isinstance(operation, Loop) or is_copy or takes_maps_in)
        level = is_call + max((calls_before.get(name, 0) for name in operation.inputs), default=0)
        stored.update(name for name in operation.inputs if calls_before.get(name, 0) < level)
        calls_before.update(dict.fromkeys(operation.outputs, level))
    return stored


def _is_view(store: Store, loop: Loop, arrays: Arrays) -> bool:
    """Whether the readers of an array need no copy: tiles read through anything, and libraries take strides."""
    if store.combine or p.cost(store.roots):
        return False
    if settings.current().tiles:
        return True
    value, tensor = store.value, arrays[store.array]
    if value.op != "read" or value.args or arrays[value.detail.array].dtype != tensor.dtype:
        return False
    strides = indexing.strides_for(store.target, arrays.offset(value.detail), loop.extents, tensor.strides)
    return strides is not None and not rearranges(tensor, dataclasses.replace(tensor, strides=strides))


class _Network:
    """The flow network of a forward and a backward graph."""

    def __init__(self, forward: Sequence[Operation], backward: Sequence[Operation], arrays: Arrays) -> None:
        self.arrays = arrays
        self.sources: dict[Hashable, list[Hashable]] = {}
        self.bytes: dict[Hashable, int] = {}
        self.price: dict[str, float] = {}
        self.needed: dict[Hashable, None] = {}
        self.views: dict[str, list[str]] = {}
        self.stored = _stored_anyway(forward)
        for operation in forward:
            self._add_forward(operation)
        in_tiles = arrays_in_tiles(forward, arrays, settings.current().outputs)
        self.price.update(dict.fromkeys(in_tiles & self.price.keys(), 0))
        for operation in (op for op in forward if not settings.current().recomputed.isdisjoint(origins_of(op.label))):
            self.price.update({name: 0 for name in operation.outputs if self.price[name] < float("inf")})
        self.stored.update(name for name, price in self.price.items() if price > 0)
        for view, viewed in reversed(self.views.items()):
            self.stored.update(viewed if view in self.stored else ())
        self.ties = tie_breakers(forward, backward)
        known = self.price.keys() | {name for operation in forward for name in operation.inputs}
        known -= {name for operation in backward for name in operation.outputs}
        for operation in backward:
            if isinstance(operation, Loop):
                self._add_backward(operation, known)
            else:
                self.needed.update((name, None) for name in operation.inputs if name in known)

    def _add_value(self, node: Expr, keys: dict[Expr, Any], savable: bool) -> None:
        key = keys[node]
        self.sources[key] = [*(keys[arg] for arg in node.args), *([node.detail.array] if node.op == "read" else [])]
        if savable:
            count = sizes.product(max(typical(extent), 1) for _, extent in key[1])
            self.bytes[key] = count * dtypes.itemsize(stored_type(node, self.arrays))

    def _add_forward(self, operation: Operation) -> None:
        if isinstance(operation, Loop):
            keys = value_keys(operation)
            for node in keys:
                self._add_value(node, keys, savable=True)
            for store in operation.stores:
                self.sources.setdefault(store.array, []).extend(keys[root] for root in store.roots)
                self.price[store.array] = _REDUCTION if store.combine else 0
                if _is_view(store, operation, self.arrays):
                    self.views[store.array] = [node.detail.array for node in walk(store.roots) if node.op == "read"]
        else:
            price = operation.operator.recomputation(operation, self.arrays) if isinstance(operation, Call) else None
            if is_recurrence(operation):
                price = _PRODUCTS_IN_A_LOOP if holds_products(operation) else 0
            for name in operation.outputs:
                self.sources[name] = list(operation.inputs)
                self.price[name] = float("inf") if price is None else price

    def _add_backward(self, loop: Loop, known: set[str]) -> None:
        keys = value_keys(loop)
        early: set[Expr] = set()
        for node in keys:
            if early.issuperset(node.args) and (node.op != "read" or node.detail.array in known):
                early.add(node)
                # A float that the forward pass does not compute, such as a derivative, is never saved: a
                # second-order gradient would have to flow through it, by way of values that are then gone.
                self._add_value(node, keys, savable=node.dtype not in dtypes.FLOATS)
            else:
                self.needed.update((keys[arg], None) for arg in node.args if arg in early)
        self.needed.update((keys[root], None) for root in loop.roots if root in early)

    def _capacity(self, node: Hashable, barrier: bool) -> int | None:
        """The price of saving a node, or None if it must not be saved."""
        if not isinstance(node, str):
            return self.bytes[node] * _EXTRA + 1 if node in self.bytes else None
        if node in settings.current().parameters:
            return 0
        size = max(self.arrays.typical_bytes(node), 1)
        if node in settings.current().outputs:
            # The caller may edit a result in place, so a copy of it is better. A library call needs the result itself.
            return 4 * _EXTRA * size if barrier else None
        # A tie goes to the array that is viewed.
        return size * (_STORED if barrier or node in self.stored else _EXTRA) + (node in self.views)

    def cut(self, affordable: float) -> tuple[int, list[Any]]:
        """The cheapest set to save if operations up to this price are computed again, and what it costs."""
        redone = {name for name, sums in self.ties.items() if any(self.price[each] <= affordable for each in sums)}

        def is_barrier(node: Hashable) -> bool:
            return isinstance(node, str) and node not in redone and not self.price.get(node, float("inf")) <= affordable

        unsavable: set[Hashable] = set(redone)
        for node, sources in self.sources.items() if redone else ():
            if not (is_barrier(node) or unsavable.isdisjoint(sources)):
                unsavable.add(node)
        number: dict[Hashable, int] = {}
        network = nx.DiGraph()
        network.add_nodes_from(["source", "sink"])
        pending = list(self.needed)
        for node in pending:
            number[node] = 2 * len(number)
            network.add_edge(number[node] + 1, "sink")
        for node in pending:
            barrier = is_barrier(node)
            capacity = None if node in unsavable else self._capacity(node, barrier)
            network.add_edge(number[node], number[node] + 1, **({} if capacity is None else {"capacity": capacity}))
            if barrier:
                network.add_edge("source", number[node])
            for source in () if barrier else self.sources[node]:
                if source not in number:
                    number[source] = 2 * len(number)
                    pending.append(source)
                network.add_edge(number[source] + 1, number[node])
        # Of equal cuts, this gives the one nearest the sink, which leaves the least to compute again.
        cost, (before, _) = nx.minimum_cut(network, "source", "sink", flow_func=nx.flow.boykov_kolmogorov)
        alive = nx.descendants(network, "source")
        return cost, [node for node, at in number.items() if at in alive and at in before and at + 1 not in before]

    def choose(self, budget: float) -> list[Any]:
        """The nodes to save. A budget of 1 takes the fastest cut, 0 the smallest, and others lie in proportion."""
        # Recomputing less or more changes something only if a price lies in between.
        others = [limit for limit in (0, _REDUCTION) if any((x <= limit) != (x <= 1) for x in self.price.values())]
        most, chosen = self.cut(settings.choose("recompute_up_to", 1.0, others) if budget >= 1 else 1)
        prices = sorted({price for price in self.price.values() if 1 < price < float("inf")})
        if budget >= 1 or not prices:
            return chosen
        least, _ = self.cut(prices[-1])
        if least == most:
            return chosen
        allowed = least + budget * (most - least)
        return self.cut(prices[bisect.bisect_left(prices, True, key=lambda price: self.cut(price)[0] <= allowed)])[1]


def _with_masks_packed(values: Sequence[tuple[Expr, Any]]) -> list[tuple[Expr, Any]]:
    """Pack the masks of the same elements, such as the two bounds of a clamp, into one byte."""
    alike: dict[tuple[Any, frozenset[Expr]], list[Expr]] = {}
    result = []
    for node, extents in values:
        if node.dtype == "bool":
            alike.setdefault((extents, frozenset(leaf for leaf in walk([node]) if leaf.op == "read")), []).append(node)
        else:
            result.append((node, extents))
    for (extents, _), masks in alike.items():
        result += [(packed(masks[start : start + 8]), extents) for start in range(0, len(masks), 8)]
    return result


def _saving(node: Expr, extents: dict[Any, Any], arrays: Arrays) -> Loop:
    """The loop that stores a value. Fusion later joins it with the loop that computes the same."""
    shape, draft = tuple(extents.values()), Loop("saved", extents, (Store(Access("", ()), node),))
    order = memory_order((), draft.reads, extents, arrays)
    strides = sizes.dense_strides(shape, [list(extents).index(name) for name in order])
    name = arrays.declare("saved", dense_like(TensorType(stored_type(node, arrays), shape, strides)))
    return Loop("saved", extents, (Store(Access(name, tuple(extents)), node),))


def save_or_recompute(forward_sdfg: Any, backward_sdfg: Any) -> None:
    """Make the forward graph return the minimum cut, and the backward graph compute the rest from it."""
    forward, backward = to_optimize(forward_sdfg), to_optimize(backward_sdfg)
    if forward is None or backward is None:
        return
    arrays = forward.arrays = backward.arrays = Arrays(forward.arrays | backward.arrays)
    first, second = (
        [
            map_loops(op, lambda loop: loop.rewrite(without_locals))
            if isinstance(op, Loop) or is_recurrence(op)
            else op
            for op in graph.operations
        ]
        for graph in (forward, backward)
    )
    first, second = restacked(first, arrays), restacked(second, arrays)
    written, steps = {name for operation in first for name in operation.outputs}, from_states(first, arrays)
    equations = [part for op in second for part in (Equations.of(op, arrays).operations if is_recurrence(op) else [op])]
    chosen = _Network(steps, equations, arrays).choose(settings.current().memory_budget)
    values = _with_masks_packed([choice for choice in chosen if not isinstance(choice, str)])
    extra = [_saving(node, dict(extents), arrays) for node, extents in values]
    saved = {choice for choice in chosen if isinstance(choice, str)}.union(*(loop.outputs for loop in extra))
    first += extra
    own = {name for operation in second for name in operation.outputs}
    forward.external = (forward.external - (written - settings.current().outputs)) | saved
    backward.external = (backward.external - (written - own)) | saved | (forward.external - written)
    backward.update(needed_for(recomputing([*steps, *extra], second, saved, arrays), backward.external & own))
    forward.update(needed_for(first, forward.external))
