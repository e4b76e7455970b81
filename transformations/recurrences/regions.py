"""Grows a recurrence into a region: the loops around it that walk its steps and its tiles too."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import axes, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.contractions import is_large_product, sole_contraction
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Loop, Operation, State, by_array, store_counts
from sdfg_opt.ir.recurrences import STEP, Equations
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import MOST_ARRAYS
from sdfg_opt.transformations.partition import Partition
from sdfg_opt.transformations.recurrences.tiles import Cut
from sdfg_opt.transformations.tiling.blocks import Block

_LARGEST_GROWTH = 4
"""How many times as many iterations a neighbour may have as the largest loop of the recurrence."""
_CHEAP = 4
_FEWEST_CHANNELS = 8
"""With fewer there are no whole vectors, and costly neighbours are faster as kernels of their own."""
_MOST_LOOPS = 4 * MOST_ARRAYS

Dimensions = dict[Size, dict[str, int]]
"""For each axis, the dimension in which each array has it."""


@dataclasses.dataclass
class Region:
    """Loops for one step of one element along each cut axis. `STEP` and the axes are free symbols in them."""

    steps: Size
    blocks: dict[Size, Block]
    dimensions: Dimensions
    """Of the arrays that the region writes and may read again."""
    loops: list[Loop] = dataclasses.field(default_factory=list)
    states: dict[State, bool] = dataclasses.field(default_factory=dict)
    """Each with whether it runs in reverse."""
    members: list[Operation] = dataclasses.field(default_factory=list)

    @property
    def extents(self) -> dict[Size, Size]:
        return {STEP: self.steps, **{axis: block.extent for axis, block in self.blocks.items()}}

    @property
    def written(self) -> set[str]:
        return {name for member in self.members for name in member.outputs}

    def _asked(self, names: Collection[str]) -> Dimensions | None:
        """The dimensions in which its loops read these arrays along each axis, or None unless they all agree."""
        found: Dimensions = {axis: {} for axis in self.extents}
        for access in (node.detail for loop in self.loops for node in loop.reads if node.detail.array in names):
            for axis, dimensions in found.items():
                dimension = axes.dimension_of(axis, access)
                if dimension is None or dimensions.setdefault(access.array, dimension) != dimension:
                    return None
        return None if any(state.initial in names for state in self.states) else found

    def _known(self, member: Operation) -> Dimensions | None:
        asked = self._asked(member.outputs)
        if asked is None or not self.written.intersection(member.inputs) <= self.dimensions[STEP].keys():
            return None
        return {axis: self.dimensions[axis] | asked[axis] for axis in asked}

    def with_recurrence(self, member: Operation, equations: Equations, seeds: Dimensions) -> "Region | None":
        known = self._known(member)
        ends = {name for state in equations.states for name in (state.initial, state.final)}
        if known is None or equations.steps != self.steps or not ends.isdisjoint(known[STEP]):
            return None
        loops = [operation for operation in equations.operations if isinstance(operation, Loop)]
        params: dict[Loop, dict[Size, Size]] = {loop: {} for loop in loops}
        for axis, extent in self.extents.items():
            found = axes.followed(loops, known[axis] | seeds.get(axis, {}), extent, equations.ties)
            if found is None or (axis == STEP and any(found[1][state.current] for state in equations.states)):
                return None
            known[axis] = found[1]
            for loop, name in found[0].items():
                params[loop][name] = axis
        if any(len(names) < len(known) for names in params.values()):
            return None
        placed = [axes.with_symbols(loop, names) for loop, names in params.items()]
        states = self.states | dict.fromkeys(equations.states, equations.reverse)
        return Region(self.steps, self.blocks, known, [*self.loops, *placed], states, [*self.members, member])

    def with_loop(self, loop: Loop, is_sole_writer: bool, arrays: Arrays) -> "Region | None":
        if (known := self._known(loop)) is None:
            return None
        params = {axes.parameter_along(loop, known[axis], extent): axis for axis, extent in self.extents.items()}
        if None in params or len(params) < len(known):
            return None
        (store,) = loop.stores
        own = {axis: axes.dimension_of(name, store.target) for name, axis in params.items()}
        if store.combine:
            is_fit = is_sole_writer and is_reduction(store, loop.extents, arrays)
        else:
            is_fit = store.target.symbols >= loop.extents.keys() and not store.positions
        if not is_fit:
            return None
        if (
            is_sole_writer
            and None not in own.values()
            and indexing.covers(store.target, loop.extents, arrays[store.array].shape)
        ):
            known = {axis: {**known[axis], store.array: own[axis] or 0} for axis in known}
        elif store.array in known[STEP]:
            return None
        placed = axes.with_symbols(loop, params)
        return dataclasses.replace(self, dimensions=known, loops=[*self.loops, placed], members=[*self.members, loop])


def region_of(recurrence: Operation, equations: Equations, cuts: Sequence[Cut]) -> Region:
    named = {sizes.symbol(f"axis{at}"): cut for at, cut in enumerate(cuts)}
    seeds = {axis: {cut.array: cut.dimension} for axis, cut in named.items()}
    seeds[STEP] = {state.current: 0 for state in equations.states}
    empty = Region(equations.steps, {axis: cut.block for axis, cut in named.items()}, {axis: {} for axis in seeds})
    region = empty.with_recurrence(recurrence, equations, seeds)
    assert region is not None
    return region


class Grower:
    """Hands each operation of a graph to at most one region."""

    def __init__(
        self,
        operations: Sequence[Operation],
        joinable: Mapping[Operation, Equations],
        arrays: Arrays,
        external: Collection[str],
    ) -> None:
        """`joinable` are the recurrences that may share a kernel with another."""
        self.arrays, self.external, self.joinable = arrays, external, joinable
        self.readers, self.writers = by_array(operations, "inputs"), by_array(operations, "outputs")
        self.counts, self.partition = store_counts(operations), Partition(operations)
        self.position = {operation: at for at, operation in enumerate(operations)}
        self.taken: set[Operation] = set()

    def _is_welcome(self, loop: Loop, region: Region, largest: int, channels: int) -> bool:
        product = sole_contraction(loop, self.arrays)
        if loop.lanes or (product and is_large_product(product)) or loop.typical_size > _LARGEST_GROWTH * largest:
            return False
        if channels < _FEWEST_CHANNELS and p.cost(loop.roots) > _CHEAP:
            return False
        # A producer that others read too would still have to store its result.
        (name,) = loop.outputs
        is_private = name not in self.external and set(self.readers.get(name, ())) <= set(region.members)
        return is_private or not region.written.isdisjoint(loop.inputs)

    def grown(self, region: Region) -> Region:
        (seed,) = region.members
        self.taken.add(seed)
        span = typical(sizes.product(region.extents.values()))
        largest = span * max(
            (loop.typical_size for loop in region.loops if not any(s.combine for s in loop.stores)), default=1
        )
        largest = max(largest, *(typical(self.arrays[state.current].elements) for state in region.states))
        channels, count = largest // max(typical(region.steps), 1), 0
        while count < (count := len(region.members)) < _MOST_LOOPS:
            near = [op for m in region.members for name in m.outputs for op in self.readers.get(name, ())]
            near += [op for m in region.members for name in m.inputs for op in self.writers.get(name, ())]
            for other in sorted(set(near) - self.taken, key=self.position.__getitem__):
                larger = None
                if isinstance(other, Loop) and self._is_welcome(other, region, largest, channels):
                    larger = region.with_loop(other, self.counts[other.outputs[0]] == 1, self.arrays)
                elif other in self.joinable and seed in self.joinable:
                    larger = region.with_recurrence(other, self.joinable[other], {})
                pair = [self.partition.find(self.position[member]) for member in (seed, other)]
                if larger and not self.partition.has_detour(*pair):
                    self.partition.unite(*pair)
                    self.taken.add(other)
                    region = larger
        return region
