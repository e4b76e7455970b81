"""Replaces the chains of a graph by their kernels, and tells the minimum cut what is inside them."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sdfg_opt import settings, watching
from sdfg_opt.dace_bridge.graph import Graph, editing, plain_loops
from sdfg_opt.ir import dtypes, indexing, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Arrays,
    Call,
    Loop,
    Operation,
    by_array,
    in_order,
    is_row_kernel,
    is_tiled,
    needed_for,
    store_counts,
)
from sdfg_opt.transformations.cleanup import clean, without_gradient_rules
from sdfg_opt.transformations.expansion import expand_default
from sdfg_opt.transformations.inlining import Definition, definitions_in
from sdfg_opt.transformations.pairwise import finding, masks
from sdfg_opt.transformations.pairwise.axes import RefusalError
from sdfg_opt.transformations.pairwise.chains import Chain, chain_of
from sdfg_opt.transformations.pairwise.costs import why_not, why_not_in_kernels
from sdfg_opt.transformations.pairwise.finding import Members
from sdfg_opt.transformations.pairwise.kernels import kernel_for
from sdfg_opt.transformations.pairwise.narrowing import narrowed
from sdfg_opt.transformations.pairwise.stages import Stage, stages_of, with_columns_apart

FEWEST_PAIRS = 1 << 19
"""Fewer stay in the cache anyway."""


def _statements(operation: Operation, arrays: Arrays) -> list[Operation]:
    """The operation as scalar loops with one store each, if it is maps or a matrix product."""
    parts: Sequence[Operation] = [operation]
    if isinstance(operation, Call) and operation.operator.is_product:
        parts = operation.operator.expand(operation, arrays) or parts
    found: list[Operation] = []
    for part in plain_loops(parts):
        if isinstance(part, Loop):
            part = part.rewrite(without_gradient_rules)
            found += [part.with_stores([store]) for store in part.stores]
        else:
            found.append(part)
    return found


class _Fuser:
    """A graph as statements, some of which become kernels."""

    def __init__(self, operations: Sequence[Operation], arrays: Arrays, external: Collection[str]) -> None:
        self.arrays, self.external = arrays, external
        self.parts = {op: [op] if is_tiled(op) else _statements(op, arrays) for op in operations}
        self.statements = in_order([part for parts in self.parts.values() for part in parts])
        self.counts = store_counts(self.statements)
        self.readers = by_array(self.statements, "inputs")
        self.definitions: dict[str, Definition] = {}
        # What a product would compute on the way is not there if it stays a library call.
        for parts in (parts for operation, parts in self.parts.items() if not isinstance(operation, Call)):
            for loop in (part for part in parts if isinstance(part, Loop)):
                self.definitions |= definitions_in(loop, arrays, self.counts)

    def _needed_outside(self, members: Members) -> set[str]:
        own = set(members.loops)
        return {
            name for name in members.arrays if name in self.external or not own.issuperset(self.readers.get(name, ()))
        }

    def chains(self) -> Iterator[tuple[Members, Chain]]:
        """The chains that are large enough."""
        for members in finding.find_members(self.statements, self.arrays, self.counts):
            try:
                chain = chain_of(members, self.definitions, self._needed_outside(members), self.arrays)
            except RefusalError as refusal:
                self.refuse(members, str(refusal))
                continue
            if sizes.product(chain.lengths.values()) >= FEWEST_PAIRS:
                yield members, chain

    def refuse(self, members: Members, reason: str) -> None:
        for name in members.arrays:
            watching.current().not_tiled(name, reason)

    def stages(self, chain: Chain) -> list[Stage]:
        """The stages for the better axis as the rows: the fewest, then with a mask, then with the least to carry."""

        def price(stages: Sequence[Stage]) -> tuple[int, int, int]:
            sinks = ((stage, sink.stores[0]) for stage in stages for sink in stage.sinks)
            carried = sum(self.arrays.typical_bytes(s.array) for stage, s in sinks if stage.row not in s.target.symbols)
            return len(stages), sum(masks.mask_of(stage) is None for stage in stages), carried

        chain = dataclasses.replace(
            chain,
            sources={name: narrowed(loop) for name, loop in chain.sources.items()},
            sinks={member: narrowed(loop) for member, loop in chain.sinks.items()},
        )
        each = (
            stages_of(chain, row, self.statements, self.definitions, self.counts, self.arrays) for row in chain.pair
        )
        stages = min(each, key=price)
        if reason := why_not_in_kernels(chain, len(stages)):
            raise RefusalError(reason)
        if settings.current().device == "cuda":
            return [part for stage in stages for part in with_columns_apart(stage, self.arrays)]
        return stages

    def _through_views(self, sink: Loop, gone: set[Operation], may_round: bool = False) -> Loop:
        """A sink that writes straight to where its result would only be copied. The copies are added to `gone`."""
        (store,) = sink.stores
        match self.readers.get(store.array):
            case [Loop() as copy] if copy not in gone and store.array not in self.external:
                source, view = copy.stores[0].value, self.definitions.get(copy.outputs[0])
            case _:
                return sink
        tensor = self.arrays[store.array]
        if may_round and any(copy in parts and not gone.isdisjoint(parts) for parts in self.parts.values()):
            # The conversion with which a product of the chain ends.
            view = definitions_in(copy, self.arrays, self.counts).get(copy.outputs[0])
        if not view:
            return sink
        dtype = self.arrays[view.store.array].dtype
        source = source.args[0] if source.op == f"round_{dtype}" else source
        if source.op != "read" or tensor.dtype not in (dtype, dtypes.computed_in(dtype) if may_round else dtype):
            return sink
        is_whole = self.counts[store.array] == 1 and indexing.covers(store.target, sink.extents, tensor.shape)
        if not (is_whole and source.detail.symbols >= copy.extents.keys()):
            return sink
        if not indexing.covers(source.detail, copy.extents, tensor.shape):
            return sink
        if (iteration := indexing.locate(source.detail, copy.extents, store.target, sink.extents)) is None:
            return sink
        gone.add(copy)
        moved = dataclasses.replace(store, target=view.store.target.substitute(iteration))
        return self._through_views(sink.with_stores([moved]), gone, may_round)

    def _with_rounded_results(self, stage: Stage, later: Sequence[Stage], gone: set[Operation]) -> Stage:
        """The stage with the last results of its rows stored as the halves that they would be converted to."""
        read = {name for other in later for loop in other.with_sources(other.sinks) for name in loop.inputs}
        rounded: dict[str, Access] = {}
        for sink in stage.sweeps[-1]:
            (store,) = sink.stores
            is_of_rows = store.target.symbols & stage.chain.axes.keys() == {*stage.chain.batch, stage.row}
            if is_of_rows and store.array not in read:
                (moved,) = self._through_views(sink, gone, may_round=True).stores
                rounded |= {store.array: moved.target} if moved.array != store.array else {}
        return dataclasses.replace(stage, rounded=rounded)

    def replace(self, members: Members, chain: Chain) -> None:
        gone: set[Operation] = set(members.loops)
        stages = self.stages(chain)
        # What the last sweep writes, no other reads.
        *earlier, last = stages[-1].sweeps
        last = tuple(self._through_views(sink, gone) for sink in last)
        stages[-1] = dataclasses.replace(stages[-1], sweeps=(*earlier, last))
        if settings.current().device == "cuda":
            stages = [self._with_rounded_results(stage, stages[at + 1 :], gone) for at, stage in enumerate(stages)]
        rest = [statement for statement in self.statements if statement not in gone]
        needed = {name for statement in rest for name in statement.inputs}.union(self.external)
        for stage in reversed(stages):
            rest += kernel_for(stage, needed, self.counts, self.arrays)
            needed.update(name for loop in stage.with_sources(stage.sinks) for name in loop.inputs)
        for name in (name for statement in gone for name in statement.outputs):
            self.definitions.pop(name, None)
        self.statements = in_order(rest)
        self.readers = by_array(self.statements, "inputs")

    def operations(self) -> list[Operation]:
        """The statements, of which those that are all still there are their old operation again."""
        alive = dict.fromkeys(self.statements)
        whole = [op for op, parts in self.parts.items() if all(part in alive for part in parts)]
        covered = {part for op in whole for part in self.parts[op]}
        # A row kernel is written anew, since a chain may now read what it has kept to itself.
        whole = [dataclasses.replace(op) if is_row_kernel(op) else op for op in whole]
        return needed_for([*whole, *(statement for statement in alive if statement not in covered)], self.external)


def _may_hold_pairs(operations: Sequence[Operation], arrays: Arrays) -> bool:
    """A quick test, which spares most graphs the search."""
    shapes = {arrays[name].shape for operation in operations for name in operation.outputs}
    lengths = ([finding.length(extent, shape) for extent in shape] for shape in shapes)
    return any(sum(n >= finding.SHORTEST for n in each) > 1 and sizes.product(each) >= FEWEST_PAIRS for each in lengths)


def arrays_in_tiles(forward: Sequence[Operation], arrays: Arrays, results: Collection[str]) -> set[str]:
    """The arrays of a forward graph that had better never exist, and so be computed again in the backward pass."""
    if not (settings.current().fuses_pairs and _may_hold_pairs(forward, arrays)):
        return set()
    fuser, found = _Fuser(forward, Arrays(arrays), results), set[str]()
    for members, chain in fuser.chains():
        try:
            if not why_not(chain, fuser.arrays, in_training=False) and fuser.stages(chain):
                found.update(members.arrays)
        except RefusalError:
            continue
    return found


@editing
def fuse_chains(graph: Graph) -> list[Operation]:
    """Tile each chain of products, elementwise work and reductions over a pair of long axes."""
    if not (settings.current().fuses_pairs and _may_hold_pairs(graph.operations, graph.arrays)):
        return graph.operations
    watching.current().fusing(graph.sdfg)
    fuser = _Fuser(graph.operations, graph.arrays, graph.external)
    for members, chain in fuser.chains():
        try:
            if reason := why_not(chain, fuser.arrays, in_training=not settings.current().infers):
                raise RefusalError(reason)
            fuser.replace(members, chain)
        except RefusalError as refusal:
            fuser.refuse(members, str(refusal))
    operations = fuser.operations()
    written = {name for operation in operations for name in operation.outputs}
    assert all(name in written or name in graph.external for op in operations for name in op.inputs)
    return operations


def fuse_pairwise(sdfg: Any) -> None:
    """Run chains over a pair of long axes tile by tile, on any device. It belongs after autodiff, and before `fuse`."""
    if not settings.current().differentiated:
        raise ValueError("fuse_pairwise keeps values but not gradients. Call it in a post-autodiff hook.")
    with settings.using(dataclasses.replace(settings.current(), fuses_pairs=True, pairs_must_be_fast=False)):
        for step in (expand_default, clean, fuse_chains):
            step(sdfg)
