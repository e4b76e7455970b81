"""Divides a forward graph with several results into regions, which end at its inputs and its vertices."""

import collections
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir.expr import walk
from sdfg_opt.ir.operations import Loop, Operation, postorder

Links = Mapping[str, Sequence[str]]
"""For each array, some that it is computed from."""


def sources(links: Links, names: Sequence[str], ends: Collection[str]) -> dict[str, frozenset[str]]:
    """For each of `names`, the `ends` that its gradient reaches without passing another."""
    found: dict[str, frozenset[str]] = {}
    for name in postorder(list(names), lambda name: links.get(name, ())):
        parts = (frozenset([source]) if source in ends else found[source] for source in links.get(name, ()))
        found[name] = frozenset().union(*parts)
    return {name: found[name] for name in names}


def grouped(inputs: Sequence[str], reached: Mapping[str, Collection[str]]) -> list[list[str]]:
    """Partition the inputs by the regions that reach them."""
    groups = collections.defaultdict(list)
    for name in inputs:
        groups[frozenset(region for region, ends in reached.items() if name in ends)].append(name)
    return list(groups.values())


class SavedByRegion:
    """Tells which saved arrays the backward pass of a region may read. It errs on the side of more."""

    def __init__(self, operations: Sequence[Operation], saved: Sequence[str]) -> None:
        self._saved = dict.fromkeys(saved)
        self._operands: dict[str, set[str]] = collections.defaultdict(set)
        self._siblings: dict[str, tuple[str, ...]] = {}
        self._loadable: set[str] = set()
        """The saved arrays that hold an expression's value, and so are loaded wherever that is needed."""
        for operation in operations:
            if isinstance(operation, Loop):
                for store in operation.stores:
                    self._operands[store.array].update(n.detail.array for n in walk(store.roots) if n.op == "read")
                    if store.array in self._saved and store.combine is None:
                        self._loadable.add(store.array)
            else:
                for name in operation.outputs:
                    self._operands[name].update(operation.inputs)
                    self._siblings[name] = operation.outputs

    def needed_by(self, name: str, links: Links, ends: Collection[str]) -> list[str]:
        region = postorder([name], lambda array: [source for source in links.get(array, ()) if source not in ends])
        read = [other for array in region for other in (array, *self._operands[array], *self._siblings.get(array, ()))]
        values = set(postorder(read, lambda array: () if array in self._saved else list(self._operands[array])))
        return [
            array
            for array in self._saved
            if array in values or (array in self._loadable and self._operands[array] <= values)
        ]
