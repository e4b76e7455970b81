"""Fusion groups: decides which loops share a kernel.

They have one iteration space, and either one feeds the other (vertical fusion) or both read one array (horizontal).
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt import settings, watching
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.contractions import sole_contraction
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop, Operation, by_array, store_counts
from sdfg_opt.ir.rows import is_reduction, loop_order
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import (
    IS_VERTEX,
    MOST_ARRAYS,
    MOST_NODES,
    MOST_RESULTS,
    TOO_LONG,
    TOO_MANY_ARRAYS,
    TOO_MANY_RESULTS,
)
from sdfg_opt.transformations.partition import Partition

_FEWEST_ROWS = {"cpu": 16, "cuda": 128}
"""The fewest rows of a large row kernel, whose rows are its only parallelism."""
_SMALL = 1 << 15
_LONGEST_RUN = 64
DETOUR = "other work needs the first and must run before the second"


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Loops over the same parameters that will be one kernel.

    With `rows` it is a row kernel: some loops use only those parameters, and some read finished reductions of the row.
    """

    extents: Mapping[Size, Size]
    members: tuple[Loop, ...]
    rows: frozenset[Size] | None = None

    @property
    def accesses(self) -> list[Access]:
        return [access for loop in self.members for access in loop.accesses]


def can_join(operation: Operation, arrays: Arrays, counts: Mapping[str, int]) -> bool:
    """Whether an operation can be fused: a scalar loop whose stores neither collide nor depend on another loop's."""
    return (
        isinstance(operation, Loop)
        and operation.lanes is None
        and not (settings.current().is_tiling and sole_contraction(operation, arrays))
        and all(
            counts[store.array] == 1 and is_reduction(store, operation.extents, arrays)
            if store.combine
            else store.target.symbols >= operation.extents.keys()
            and indexing.box(store.target, operation.extents) is not None
            for store in operation.stores
        )
    )


def why_alone(operation: Operation, arrays: Arrays) -> str:
    """The reason why `can_join` refuses an operation, for `explain`."""
    if not isinstance(operation, Loop):
        return "one of them is not a single map, but has tiles, steps or passes of its own"
    if operation.lanes:
        return "one of them is already vectorized"
    if settings.current().is_tiling and sole_contraction(operation, arrays):
        return "one of them is a product, which takes only the first map that reads it as its epilogue"
    return "one of them scatters its results, or combines into an array that it does not fill alone"


def aligned(host: Group, guest: Group, arrays: Arrays) -> tuple[Loop, ...] | None:
    """The guest's loops renamed to the host's parameters, or None if their extents do not match."""
    theirs: dict[str, Access] = {}
    for access in guest.accesses:
        theirs.setdefault(access.array, access)
    names: dict[Size, Size] = {}
    written = {name for group in (host, guest) for loop in group.members for name in loop.outputs}
    shared = [access for access in host.accesses if access.array in theirs]
    for access in sorted(shared, key=lambda a: (a.array not in written, -arrays.typical_bytes(a.array))):
        for name, partner in indexing.correspondence(access, host.extents, theirs[access.array], guest.extents).items():
            if name not in names and partner not in names.values():
                names[name] = partner
    for name, extent in guest.extents.items():
        if name not in names:
            free = [other for other, n in host.extents.items() if n == extent and other not in names.values()]
            if not free:
                return None
            names[name] = free[0]
    loops = []
    for loop in guest.members:
        used = {names[name] for name in loop.extents}
        loops.append(loop.substitute(names, {name: n for name, n in host.extents.items() if name in used}))
    return tuple(loops)


def merged(first: Group, second: Group, arrays: Arrays, counts: Mapping[str, int], with_rows: bool) -> Group | str:
    """Merge two groups, or return the reason why not.

    Every value that passes between their loops must be ready when it is read.
    """
    if sum(loop.node_count for loop in (*first.members, *second.members)) > MOST_NODES:
        return TOO_LONG
    host, guest = (first, second) if len(first.extents) >= len(second.extents) else (second, first)
    visitors = aligned(host, guest, arrays)
    if visitors is None:
        return "they loop over different ranges"
    members, extents = host.members + visitors, host.extents
    stores = {store.array: store for loop in members for store in loop.stores}
    if len({name for loop in members for name in loop.inputs} - stores.keys()) > MOST_ARRAYS:
        return TOO_MANY_ARRAYS
    if len(stores) > MOST_RESULTS:
        return TOO_MANY_RESULTS
    finished = set()
    for node in (node for loop in members for node in loop.reads if node.detail.array in stores):
        store = stores[node.detail.array]
        if store.array in settings.current().vertices:
            return IS_VERTEX
        if counts[store.array] > 1:
            return "an array that passes between them is written in pieces"
        if node.detail != store.target:
            return "an iteration would read an element that another iteration writes"
        if store.combine:
            finished.add(store.target.symbols.intersection(extents))
    partial = {frozenset(loop.extents) for loop in members if len(loop.extents) < len(extents)}
    if not finished:
        return "one loops over more dimensions than the other" if partial else Group(extents, members)
    if not with_rows:
        return "a reduction must finish before its result is read"
    if len(finished | partial) > 1:
        return "a reduction must finish first, and they do not agree on what a row is"
    group = Group(extents, members, finished.pop())
    reason = _why_not_by_rows(group, arrays)
    return f"a reduction must finish first, and {reason}" if reason else group


def _why_not_by_rows(group: Group, arrays: Arrays) -> str:
    """The reason why a group cannot or should not be a row kernel, or ""."""
    assert group.rows is not None
    inner = loop_order(group.members, group.extents, arrays)[-1] if group.extents else None
    if inner is None or inner in group.rows:
        return "it does not run along the dimension that is contiguous in memory"
    for loop in group.members:
        for kept in (store.target.symbols.intersection(group.extents) for store in loop.stores if store.combine):
            if len(loop.extents) < len(group.extents) or not (inner in kept or kept <= group.rows):
                return "another one runs over neither whole rows nor columns"
            # A sum of columns is a single running total within a row.
            terms = (n for name, n in group.extents.items() if inner in kept and name not in kept | group.rows)
            if sizes.product(map(typical, terms)) > _LONGEST_RUN:
                return "a sum of columns would lose accuracy as one running total"
    count = sizes.product(typical(group.extents[name]) for name in group.rows)
    size = sizes.product(map(typical, group.extents.values()))
    sums = (loop for loop in group.members if any(store.combine for store in loop.stores))
    if size > _SMALL and any(loop_order([loop], group.extents, arrays)[-1] != inner for loop in sums):
        return "another one is contiguous along another dimension"
    enough = count >= _FEWEST_ROWS[settings.current().device] or size <= _SMALL
    return "" if enough else "there are too few rows to share among threads"


def have_detour(operations: Sequence[Operation], first: Operation, second: Operation) -> bool:
    return Partition(operations).has_detour(operations.index(first), operations.index(second))


def _neighbours(loops: Mapping[int, Loop], arrays: Arrays) -> Iterable[tuple[int, int]]:
    """The candidate pairs for fusion: first producers with their consumers, then readers of the same array."""
    writers = {name: at for at, loop in loops.items() for name in loop.outputs}
    readers: dict[str, list[int]] = {}
    fellows = []
    for at, loop in loops.items():
        for name in sorted(loop.inputs, key=lambda name: -arrays.typical_bytes(name)):
            if name in writers:
                yield writers[name], at
            if any(node.detail.array == name and node.detail.symbols >= loop.extents.keys() for node in loop.reads):
                fellows += [(other, at) for other in readers.setdefault(name, [])[-8:]]
                readers[name].append(at)
    yield from fellows


def group(operations: Sequence[Operation], arrays: Arrays, with_rows: bool) -> list[Operation | Group]:
    """Partition topologically sorted operations greedily into fusion groups.

    One that joins none is returned as it is.
    """
    counts = store_counts(operations)
    loops = {at: op for at, op in enumerate(operations) if isinstance(op, Loop) and can_join(op, arrays, counts)}
    groups = {at: Group(loop.extents, (loop,)) for at, loop in loops.items()}
    partition = Partition(operations)
    pairs = list(_neighbours(loops, arrays))
    refused: set[tuple[Group, Group]] = set()
    changed = True
    while changed:
        changed = False
        for pair in pairs:
            first, second = sorted(map(partition.find, pair))
            both = groups[first], groups[second]
            if first == second or both in refused:
                continue
            union = DETOUR if partition.has_detour(first, second) else merged(*both, arrays, counts, with_rows)
            if isinstance(union, str):
                refused.add(both)
            else:
                groups[first], changed = union, True
                partition.unite(first, second)
    writers = by_array(operations, "outputs") if watching.is_watched() else {}
    position = {operation: at for at, operation in enumerate(operations)}
    for at, reader in enumerate(operations):
        for writer in (writer for name in reader.inputs for writer in writers.get(name, ())):
            first, second = sorted(map(partition.find, (position[writer], at)))
            readers = groups[partition.find(at)].members if at in loops else [reader]
            if first not in groups or second not in groups:
                watching.current().kept_apart(writer, readers, why_alone(reader if at not in loops else writer, arrays))
            elif first != second:
                union = merged(groups[first], groups[second], arrays, counts, with_rows)
                watching.current().kept_apart(writer, readers, union if isinstance(union, str) else DETOUR)
    leaders = [at for at in range(len(operations)) if partition.find(at) == at]
    return [groups[at] if at in groups and len(groups[at].members) > 1 else operations[at] for at in leaders]
