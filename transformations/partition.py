"""Merges the operations of a graph into groups, and tells which merges would make a cycle."""

from collections.abc import Mapping, Sequence

from sdfg_opt.ir.operations import Operation, postorder, predecessors

_LONGEST_SEARCH = 512
"""The most edges that one search follows, which keeps the time for all merges linear in the size of the graph."""


class Partition:
    """A union-find of operations, by position.

    It keeps the groups in a topological order, as in Pearce and Kelly's algorithm. A path between two groups can pass
    only through those that rank between them.
    """

    def __init__(self, operations: Sequence[Operation]) -> None:
        position = {operation: at for at, operation in enumerate(operations)}
        before = predecessors(operations)
        rank = {operation: at for at, operation in enumerate(postorder(operations, before.__getitem__))}
        self._leader, self._rank = list(range(len(operations))), [rank[operation] for operation in operations]
        self._parents = {at: {position[other] for other in before[op]} for at, op in enumerate(operations)}
        self._children: dict[int, set[int]] = {at: set() for at in self._leader}
        for at, parents in self._parents.items():
            for parent in parents:
                self._children[parent].add(at)

    def find(self, at: int) -> int:
        while self._leader[at] != at:
            self._leader[at] = self._leader[self._leader[at]]
            at = self._leader[at]
        return at

    def _between(self, start: int, end: int, edges: Mapping[int, set[int]]) -> list[int] | None:
        """The groups that `start` reaches and that rank between the two. None if one may lead on to `end`."""
        low, high = sorted((self._rank[start], self._rank[end]))
        found, pending, steps = {start}, [start], 0
        while pending:
            at = pending.pop()
            steps += len(edges[at]) if at != start else 0
            if at != start and (end in edges[at] or steps > _LONGEST_SEARCH):
                return None
            new = sorted(other for other in edges[at] if low < self._rank[other] < high and other not in found)
            found.update(new)
            pending += new
        return sorted(found - {start}, key=self._rank.__getitem__)

    def _in_the_way(self, first: int, second: int) -> tuple[list[int], list[int]] | None:
        """Of the groups that rank between two, those that must come before their union and those that must follow."""
        early, late = sorted((first, second), key=self._rank.__getitem__)
        after = self._between(early, late, self._children)
        before = None if after is None else self._between(late, early, self._parents)
        return None if before is None or after is None else (before, after)

    def has_detour(self, first: int, second: int) -> bool:
        """Whether a path between two groups may lead through a third, so that fusing them would make a cycle."""
        return self._in_the_way(first, second) is None

    def unite(self, keeper: int, other: int) -> None:
        """Merge two groups that have no detour."""
        moved = self._in_the_way(keeper, other)
        assert moved is not None
        before, after = moved
        ranks = sorted(self._rank[at] for at in (*before, keeper, other, *after))
        # Those before only move down, and those after only up, so all other edges keep their direction.
        del ranks[len(before)]
        for at, rank in zip((*before, keeper, *after), ranks, strict=True):
            self._rank[at] = rank
        self._leader[other] = keeper
        for edges, opposite in ((self._parents, self._children), (self._children, self._parents)):
            for neighbour in edges.pop(other) - {keeper}:
                opposite[neighbour].remove(other)
                opposite[neighbour].add(keeper)
                edges[keeper].add(neighbour)
            edges[keeper].discard(other)
