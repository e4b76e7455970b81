"""A chain in normal form: the sums that span both long axes, and what is made of them, with all else inlined."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import (
    MOST_ARRAYS,
    MOST_RESULTS,
    TOO_MANY_ARRAYS,
    TOO_MANY_RESULTS,
    Definition,
    as_loaded,
)
from sdfg_opt.transformations.pairwise.axes import RefusalError, with_common_axes
from sdfg_opt.transformations.pairwise.finding import Members, length, pair_in

_MOST_FEATURES = 32
"""How many values a tile may hold for each pair."""


@dataclasses.dataclass(frozen=True)
class Chain:
    """Loops over the same `axes`, each with a single store and perhaps further parameters of its own::

    scores[h, i, j] += q[h, i, d] * k[h, j, d]            # a source
    peak[h, i] max= scores[h, i, j]                       # a sink
    y[h, i, d] += exp(scores[h, i, j] - peak[h, i]) * v[h, j, d]  # a sink that needs another
    """

    axes: Mapping[Size, Size]
    pair: tuple[Size, Size]
    """The two long axes. The others are the batch."""
    sources: Mapping[str, Loop]
    """The reductions that keep both, by the arrays that they write, which will not exist."""
    sinks: Mapping[Loop, Loop]
    """The loops whose results are stored, each under the member that it comes from."""

    @property
    def batch(self) -> list[Size]:
        return [name for name in self.axes if name not in self.pair]

    @property
    def loops(self) -> list[Loop]:
        return [*self.sources.values(), *self.sinks.values()]

    @functools.cached_property
    def lengths(self) -> dict[Size, int]:
        return {name: length(extent, self.axes.values()) for name, extent in self.axes.items()}

    @functools.cached_property
    def width(self) -> int:
        """The most terms that any of its loops has for a pair, such as the width of a head."""
        return max(sizes.product(typical(loop.extents[name]) for name in self.features(loop)) for loop in self.loops)

    def features(self, loop: Loop) -> list[Size]:
        return [name for name in loop.extents if name not in self.axes]

    def spans(self, access: Access) -> bool:
        return access.symbols >= set(self.pair)


def inlined(loop: Loop, definition_for: Callable[[Expr], Definition | None], arrays: Arrays) -> Loop:
    """The loop with each load for which there is a definition replaced by it, again and again."""

    def rule(node: Expr) -> Expr:
        definition = definition_for(node) if node.op == "read" and not node.args else None
        value = definition.at(node, loop.extents) if definition else None
        return p.folded(node) if value is None else as_loaded(value, node.detail.array, arrays)

    while (changed := loop.rewrite(rule)) is not loop:
        loop = changed
    return loop


def chain_of(members: Members, definitions: Mapping[str, Definition], needed: Collection[str], arrays: Arrays) -> Chain:
    """Bring a chain into normal form, or raise RefusalError.

    `definitions` are those of all elementwise arrays, and `needed` the arrays that are read outside the chain.
    """
    loops, axes = with_common_axes(members.loops, members.arrays, arrays)
    first = loops[0].stores[0].target
    pair = pair_in(first, members.arrays[first.array], loops[0].extents)
    if pair is None or not axes.keys() >= set(pair):
        raise RefusalError("its readers do not all walk both of its long axes")
    own: dict[str, Definition] = {}

    def definition_for(node: Expr) -> Definition | None:
        """Besides its own arrays, the chain takes in views, and what it would otherwise read for each pair."""
        if node.detail.array in members.arrays:
            return own.get(node.detail.array)
        found = definitions.get(node.detail.array)
        return found if found and (node.detail.symbols >= set(pair) or p.cost([found.store.value]) == 0) else None

    sources, sinks = {}, {}
    for member, loop in zip(members.loops, loops, strict=True):
        loop = inlined(loop, definition_for, arrays)
        (store,) = loop.stores
        # A sum over the batch, as the gradient of a shared bias is, cannot be finished in a tile.
        is_inside = store.array in members.arrays and store.target.symbols >= axes.keys()
        if is_inside:
            kept = {name: extent for name, extent in loop.extents.items() if name in store.target.symbols}
            if store.combine:
                if sizes.product(typical(n) for name, n in kept.items() if name not in axes) > _MOST_FEATURES:
                    raise RefusalError(f"`{loop.label}` sums more than {_MOST_FEATURES} values for each pair")
                # The array's own name stays for a copy, if others need it.
                tensor = arrays[store.array]
                target = Access(arrays.declare("pairs", tensor), store.target.index)
                sources[target.array] = loop.with_stores([dataclasses.replace(store, target=target)])
                store = Store(store.target, expr.read(target, tensor.dtype))
            own[store.array] = Definition(store, kept, loop.label)
            loop = Loop(loop.label, kept, (store,))
        if store.array in needed or not is_inside:
            sinks[member] = loop
    chain = Chain(axes, pair[::-1], sources, sinks)
    _check(chain, members, arrays)
    return chain


def _check(chain: Chain, members: Members, arrays: Arrays) -> None:
    read = {name for loop in chain.loops for name in loop.inputs}
    if not read.isdisjoint(members.arrays):
        raise RefusalError("its readers do not walk it as its writer does")
    if len(read) > MOST_ARRAYS:
        raise RefusalError(TOO_MANY_ARRAYS)
    if len(chain.sinks) > MOST_RESULTS:
        raise RefusalError(TOO_MANY_RESULTS)
    for loop in chain.loops:
        (store,) = loop.stores
        if not (store.combine or store.target.symbols >= loop.extents.keys()):
            raise RefusalError(f"`{loop.label}` writes elements more than once")
        if store.combine and arrays[store.array].dtype in dtypes.HALVES:
            raise RefusalError(f"`{loop.label}` accumulates in half precision")
        for node in (node for node in loop.reads if node.detail.array in chain.sources):
            if node.args or not node.detail.symbols >= chain.axes.keys():
                raise RefusalError("its readers do not walk it as its writer does")
