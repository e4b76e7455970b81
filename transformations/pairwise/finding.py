"""Finds the loops that belong to a chain: a sum that spans two long axes, and all that reads its results."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size

SHORTEST = 256
"""An axis is long from here on."""
_GROWN = 2048

Pair = tuple[Size, Size]
"""The two parameters of a loop that walk the long axes."""


def length(extent: Size, beside: Iterable[Size]) -> int:
    """The typical length of an axis among others. Two dynamic ones that are equal count as long from the first call."""
    twins = sum(not isinstance(other, int) and typical(other) == typical(extent) for other in beside)
    return max(typical(extent), _GROWN) if twins > 1 and not isinstance(extent, int) else typical(extent)


def is_long(extent: Size, beside: Iterable[Size]) -> bool:
    return length(extent, beside) >= SHORTEST


@dataclasses.dataclass
class Members:
    """The single-store loops of a chain, in topological order, and the arrays over both axes that they write."""

    loops: list[Loop]
    arrays: dict[str, tuple[int, int]]
    """For each of those, the dimensions that hold the two axes."""


def _longest(names: Iterable[Size], extents: Mapping[Size, Size]) -> list[Size]:
    """The parameters from the longest to the shortest. Of equal ones, the later comes first."""
    own = [name for name in reversed(list(extents)) if name in set(names)]
    return sorted(own, key=lambda name: -length(extents[name], extents.values()))


def _dimensions(target: Access, pair: Pair) -> tuple[int, int] | None:
    found = [
        [d for d, at in enumerate(target.index) if at is not None and name in sizes.symbols_in(at)] for name in pair
    ]
    return (found[0][0], found[1][0]) if all(found) and found[0] != found[1] else None


def _spans(node: Expr, pair: Pair) -> bool:
    return node.detail.symbols >= set(pair)


def pair_in(access: Access, dimensions: tuple[int, int], extents: Mapping[Size, Size]) -> Pair | None:
    """The longest parameter in each of two dimensions of an access."""
    places = (access.index[d] for d in dimensions)
    found = [_longest(() if at is None else sizes.symbols_in(at), extents) for at in places]
    return (found[0][0], found[1][0]) if all(found) else None


class _Search:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.free: set[str] = set()
        """The arrays over two long axes that are computed elementwise from smaller ones."""
        self.chain_of: dict[str, Members] = {}

    def _new_pair(self, loop: Loop) -> Pair | None:
        """The two long axes of a loop's result, if none of its operands has both."""
        (store,) = loop.stores
        names = [
            n for n in _longest(store.target.symbols, loop.extents) if is_long(loop.extents[n], loop.extents.values())
        ]
        given = [node for node in loop.reads if node.detail.array not in self.free]
        new = (pair for pair in itertools.combinations(names, 2) if not any(_spans(node, pair) for node in given))
        pair = next(new, None)
        return pair if pair and indexing.covers(store.target, loop.extents, self.arrays[store.array].shape) else None

    def _size(self, name: str) -> int:
        shape = self.arrays[name].shape
        return math.prod(length(extent, shape) for extent in shape)

    def _starts_a_chain(self, loop: Loop, pair: Pair) -> bool:
        """Whether a sum is large for its number of terms, and outgrows what it reads of other chains."""
        (store,) = loop.stores
        width = math.prod(typical(n) for name, n in loop.extents.items() if name not in store.target.symbols)
        shorter, longer = sorted(length(loop.extents[name], loop.extents.values()) for name in pair)
        outgrows = all(self._size(name) < self._size(store.array) for name in loop.inputs if name in self.chain_of)
        return bool(store.combine) and outgrows and (shorter >= 2 * width or longer >= 8 * width)

    def _joined(self, chains: Sequence[Members]) -> Members:
        first, *others = {id(chain): chain for chain in chains}.values()
        for other in others:
            first.loops += other.loops
            first.arrays |= other.arrays
            self.chain_of.update(dict.fromkeys(other.arrays, first))
        return first

    def visit(self, loop: Loop, is_sole_writer: bool) -> None:
        (store,) = loop.stores
        reads = [node for node in loop.reads if node.detail.array in self.chain_of]
        is_whole = is_sole_writer and (not store.combine or is_reduction(store, loop.extents, self.arrays))
        pair = self._new_pair(loop) if is_whole else None
        if pair and self._starts_a_chain(loop, pair) and _dimensions(store.target, pair):
            chain = Members([], {})
        elif reads:
            # An operand, such as the values of attention, may come from a smaller chain. That one ends before it.
            largest = max((node.detail for node in reads), key=lambda access: self._size(access.array))
            walked = pair_in(largest, self.chain_of[largest.array].arrays[largest.array], loop.extents)
            alike = (node.detail.array for node in reads if walked and _spans(node, walked))
            chain = self._joined([self.chain_of[name] for name in (largest.array, *alike)])
            pair = walked if is_whole else None
        else:
            self.free.update(loop.outputs if pair and not store.combine else ())
            return
        chain.loops.append(loop)
        if pair and (dimensions := _dimensions(store.target, pair)):
            chain.arrays[store.array], self.chain_of[store.array] = dimensions, chain


def _cut_after_final_sums(chain: Members) -> Members:
    """End the chain at each sum of pairs from which no reduction along a long axis follows.

    So the gradient of a bias that the batch shares is a result, and what is made of it does not belong to the chain.
    """
    feeding: set[str] = set()
    for loop in reversed(chain.loops):
        if loop.outputs[0] in feeding or loop.outputs[0] not in chain.arrays:
            feeding.update(loop.inputs)
    cut = Members([], {})
    for loop in chain.loops:
        (store,), is_first = loop.stores, chain.arrays.keys().isdisjoint(loop.inputs)
        if is_first or not cut.arrays.keys().isdisjoint(loop.inputs):
            cut.loops.append(loop)
            if store.array in chain.arrays and (is_first or store.array in feeding or not store.combine):
                cut.arrays[store.array] = chain.arrays[store.array]
    return cut


def find_members(statements: Sequence[Operation], arrays: Arrays, counts: Mapping[str, int]) -> list[Members]:
    """The chains that reduce along a long axis, among sorted operations in which each loop has a single store."""
    search = _Search(arrays)
    for loop in statements:
        if isinstance(loop, Loop) and 0 not in loop.extents.values():
            search.visit(loop, counts[loop.outputs[0]] == 1)
    position = {statement: at for at, statement in enumerate(statements)}
    chains = list({id(chain): chain for chain in search.chain_of.values()}.values())
    for chain in chains:
        chain.loops.sort(key=position.__getitem__)
    reducing = (chain for chain in chains if any(loop.outputs[0] not in chain.arrays for loop in chain.loops))
    return list(map(_cut_after_final_sums, reducing))
