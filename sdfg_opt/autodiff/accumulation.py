"""Turns the accumulation of gradients into plain stores. The engine zero-fills each gradient and adds to it.

Each contribution gets an array of its own, and a loop sums them, piece by piece where they are slices. Fusion then
removes those arrays again.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Arrays,
    Call,
    Foreign,
    Loop,
    Operation,
    Store,
    dense_like,
    loops_in,
    param,
    renamed,
    whole_index,
)
from sdfg_opt.ir.sizes import Size

_MOST_TERMS = 32
"""The most terms in one sum. A longer one is made in stages, since a kernel takes only so many arrays."""


@dataclasses.dataclass(frozen=True)
class _Part:
    """An array to be added to a gradient, from the position `starts` on."""

    array: str
    starts: tuple[Size, ...]


class Accumulator:
    """Collects the contributions to each gradient, and makes the loops that sum them."""

    def __init__(self, arrays: Arrays, gradients: Sequence[str]) -> None:
        self.arrays = arrays
        self.parts: dict[str, list[_Part]] = {name: [] for name in gradients}
        self._shared: dict[str, str] = {}
        self._scatters: list[Loop] = []

    def add_whole(self, gradient: str, array: str) -> str:
        self.parts[gradient].append(_Part(array, (0,) * len(self.arrays[gradient].shape)))
        return array

    def _declare(self, gradient: str, shape: Sequence[Size] | None = None, wide: bool = True) -> str:
        tensor = self.arrays[gradient]
        return self.arrays.declare(
            gradient, dense_like(tensor, dtypes.computed_in(tensor.dtype) if wide else None, shape)
        )

    def shared(self, gradient: str) -> str:
        """The one zero-filled array for all contributions that are not to a block."""
        if gradient not in self._shared:
            self._shared[gradient] = self.add_whole(gradient, self._declare(gradient))
        return self._shared[gradient]

    def redirect_foreign(self, graph: Graph) -> bool:
        """Make foreign maps add to the shared arrays, by editing the SDFG itself. Returns whether there were any."""
        foreign = [operation for operation in graph.operations if isinstance(operation, Foreign)]
        nodes: dict[str, Any] = {}
        for operation in foreign:
            for edge in graph.state.out_edges(graph.state.exit_node(graph.nodes[operation][-1])):
                name = self.shared(edge.dst.data)
                graph.declare(name)
                for branch in graph.state.memlet_tree(edge):
                    branch.data.data = name
                nodes[name] = nodes.get(name) or graph.state.add_access(name)
                graph.state.add_edge(edge.src, edge.src_conn, nodes[name], None, edge.data)
                graph.state.remove_edge(edge)
        return bool(foreign)

    def _scattered(self, store: Store, loop: Loop) -> Store:
        """The store as a scatter into the shared array. What is broadcast is summed first, as a proper reduction."""
        target = Access(self.shared(store.array), store.target.index)
        used = store.target.symbols.union(*expr.symbols_used(store.positions).values())
        kept = {name: extent for name, extent in loop.extents.items() if name in used}
        if len(kept) == len(loop.extents) or 0 in self.arrays[store.array].shape:
            return dataclasses.replace(store, target=target)
        shape = tuple(kept.values())
        name = self.arrays.declare(store.array, TensorType(store.value.dtype, shape, sizes.dense_strides(shape)))
        total = Access(name, tuple(kept))
        scatter = Store(target, expr.read(total, store.value.dtype), "add", store.positions)
        self._scatters.append(Loop(loop.label, kept, (scatter,)))
        return Store(total, store.value, "add")

    def _redirect(self, store: Store, loop: Loop) -> Store:
        runs = indexing.box(store.target, loop.extents)
        if runs is None or 0 in self.arrays[store.array].shape:
            return self._scattered(store, loop)
        name = self._declare(store.array, [run.length for run in runs])
        self.parts[store.array].append(_Part(name, tuple(run.start for run in runs)))
        index = tuple(sizes.normal(at - run.start) for at, run in zip(store.target.index, runs, strict=True))
        return Store(Access(name, index), store.value, None if store.target.symbols >= loop.extents.keys() else "add")

    def redirect(self, operation: Operation) -> Operation:
        """The operation with an array of its own for each contribution."""
        if isinstance(operation, Loop):
            return operation.with_stores([self._redirect(store, operation) for store in operation.stores])
        if isinstance(operation, Call):
            outputs = (self.add_whole(name, self._declare(name, wide=False)) for name in operation.outputs)
            return dataclasses.replace(operation, outputs=tuple(outputs))
        return operation

    def _ends(self, part: _Part) -> tuple[Size, ...]:
        return tuple(sizes.normal(a + n) for a, n in zip(part.starts, self.arrays[part.array].shape, strict=True))

    def _borders(self, gradient: str, dimension: int) -> list[Size] | None:
        """Where parts start and end, in order, if that order is the same for all sizes."""
        extent = self.arrays[gradient].shape[dimension]
        ranges = {(part.starts[dimension], self._ends(part)[dimension]) for part in self.parts[gradient]}
        borders = [
            0,
            *sorted({at for pair in ranges for at in pair} - {0, extent}, key=lambda at: (typical(at), str(at))),
            extent,
        ]
        known = all(
            a == 0 or b == extent or (a, b) in ranges or sizes.at_most(a, b) for a, b in itertools.pairwise(borders)
        )
        rank = {at: position for position, at in reversed(list(enumerate(borders)))}
        return borders if known and all(rank[a] <= rank[b] for a, b in ranges) else None

    def _sum(self, target: _Part, starts: Sequence[Size], shape: Sequence[Size], parts: Sequence[_Part]) -> list[Loop]:
        """Loops that set the block of `shape` at `starts` to the sum of parts that cover it."""

        def place(part: _Part) -> Access:
            steps = zip(whole_index(shape), starts, part.starts, strict=True)
            return Access(part.array, tuple(sizes.normal(at + start - origin) for at, start, origin in steps))

        if len(parts) > _MOST_TERMS:
            loops, total = [], parts[0]
            *stages, last = (parts[at : at + _MOST_TERMS - 1] for at in range(1, len(parts), _MOST_TERMS - 1))
            for stage in stages:
                earlier, total = total, _Part(self._declare(target.array, shape), tuple(starts))
                loops += self._sum(total, starts, shape, [earlier, *stage])
            return loops + self._sum(target, starts, shape, [total, *last])
        dtype = self.arrays[target.array].dtype
        terms = [expr.read(place(part), dtype) for part in parts] or [expr.constant(0, dtype)]
        extents = {param(dimension): extent for dimension, extent in enumerate(shape)}
        return [Loop.over("gradient", extents, [Store(place(target), functools.reduce(p.add, terms))])]

    def _assemble(self, gradient: str) -> list[Loop]:
        shape, parts = self.arrays[gradient].shape, self.parts[gradient]
        whole = _Part(gradient, (0,) * len(shape))
        borders = [self._borders(gradient, dimension) for dimension in range(len(shape))]
        if None in borders or sizes.product(len(each or ()) - 1 for each in borders) > 4 * len(parts) + 8:
            total = _Part(self._declare(gradient), whole.starts)
            loops = [
                loop for part in parts for loop in self._sum(total, part.starts, self.arrays[part.array].shape, [part])
            ]
            loops = [loop.with_stores(dataclasses.replace(s, combine="add") for s in loop.stores) for loop in loops]
            return loops + self._sum(whole, whole.starts, shape, [total])
        ranks = [{at: rank for rank, at in enumerate(each or ())} for each in borders]
        covering = collections.defaultdict(list)
        for part in parts:
            spans = (range(rank[a], rank[b]) for rank, a, b in zip(ranks, part.starts, self._ends(part), strict=True))
            for place in itertools.product(*spans):
                covering[place].append(part)
        loops = []
        for cell in itertools.product(*(list(enumerate(itertools.pairwise(each or ()))) for each in borders)):
            block = [sizes.normal(stop - start) for _, (start, stop) in cell]
            loops += self._sum(whole, [start for _, (start, _) in cell], block, covering[tuple(at for at, _ in cell)])
        return loops

    def finish(self, operations: Sequence[Operation], seeds: Mapping[str, str]) -> list[Operation]:
        """Add the sums to the redirected `operations`. `seeds` names the input array of each cotangent."""
        operations = [*operations, *self._scatters]
        pinned = {name for op in operations if isinstance(op, Foreign) for name in (*op.inputs, *op.outputs)}
        summed = {store.array for op in operations for loop in loops_in(op) for store in loop.stores if store.combine}

        def can_stand_in(part: str, tensor: TensorType) -> bool:
            """Whether an only part can be the gradient itself. A sum must not be made in a half-precision array."""
            return self.arrays[part].shape == tensor.shape and not (part in summed and tensor.dtype in dtypes.HALVES)

        same: dict[str, str] = {}
        sums: list[Operation] = []
        for gradient, parts in self.parts.items():
            tensor, only = self.arrays[gradient], parts[0].array if len(parts) == 1 else None
            if 0 in tensor.shape:
                sums.append(self.arrays.assignment("gradient", gradient, expr.constant(0, tensor.dtype)))
            elif only and only == seeds.get(gradient) and gradient not in pinned:
                same[gradient] = only
            elif only and only != seeds.get(gradient) and only not in pinned and can_stand_in(only, tensor):
                same[only] = gradient
            else:
                sums += self._assemble(gradient)
        return [renamed(operation, same) for operation in (*operations, *sums)]
