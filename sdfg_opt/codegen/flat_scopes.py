"""A tiled scope over flat arrays and without their names, so that equal kernels get equal source."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

from sdfg_opt.codegen.nests import Arguments, flattened, offsets_in
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop, Scope, map_loops
from sdfg_opt.ir.sizes import Size

_ITERATIONS_PER_CYCLE = 8


@dataclasses.dataclass(frozen=True)
class FlatScope:
    scope: Scope
    arrays: Arrays
    arguments: Arguments
    whole: frozenset[str]
    """The local arrays whose readers read only what a loop over the same ranges has written."""
    local_types: Mapping[str, TensorType]
    """The local arrays with their dimensions."""

    @functools.cached_property
    def extents(self) -> dict[Size, Size]:
        """The extents of all its scopes, outermost first."""
        return {name: extent for around, _ in self.scope.placed for name, extent in around.items()}

    @functools.cached_property
    def first_and_last(self) -> tuple[dict[Size, Size], dict[Size, Size]]:
        """The scopes' parameters in their first iteration, and in their last."""
        last: dict[Size, Size] = {}
        for name, extent in self.extents.items():
            last[name] = sizes.substitute(sizes.normal(extent - 1), last)
        return dict.fromkeys(last, 0), last

    def _sizes(self) -> Iterator[Size]:
        yield from (self.arrays[name].span for name in self.scope.all_locals)
        yield from (when.index[0] for when in self.scope.conditions)
        for around, loop in self.scope.placed:
            yield from (*around.values(), *loop.extents.values(), *offsets_in([loop]))

    @functools.cached_property
    def symbols(self) -> tuple[str, ...]:
        params = {name for around, loop in self.scope.placed for name in (*around, *loop.extents)}
        return tuple(sorted({name.name for size in self._sizes() for name in sizes.symbols_in(size) - params}))

    @property
    def work(self) -> Size:
        """Roughly the processor's cycles, as if all tiles were like the first."""
        first, total = self.first_and_last[0], 0
        for around, loop in self.scope.placed:
            extents = (sizes.substitute(extent, first) for extent in (*around.values(), *loop.extents.values()))
            total += sizes.product(extents) * max(1, p.cost(loop.roots))
        return sizes.floor_div(sizes.normal(total), _ITERATIONS_PER_CYCLE)


def _coalesced(loop: Loop) -> Loop:
    if loop.lanes:
        return loop
    extents = indexing.coalesced(loop.extents, set(offsets_in([loop])))
    return loop.substitute({name: 0 for name in loop.extents if name not in extents}, extents)


def _with_locals_renamed(scope: Scope, names: Mapping[str, str]) -> Scope:
    body = tuple(_with_locals_renamed(part, names) if isinstance(part, Scope) else part for part in scope.body)
    states = tuple(state.rename(names) for state in scope.states)
    return dataclasses.replace(scope, body=body, locals=tuple(names[name] for name in scope.locals), states=states)


def _is_read_as_written(name: str, scope: Scope) -> bool:
    """Whether the loops that use a local array agree on the range of each of its dimensions that they walk."""
    ranges: dict[int, set[Size]] = {}
    for loop in scope.loops:
        for access in (access for access in loop.accesses if access.array == name):
            for dimension, at in enumerate(access.index):
                if not isinstance(at, int):
                    ranges.setdefault(dimension, set()).add(loop.extents.get(at))
    return all(len(found) == 1 and None not in found for found in ranges.values())


def flat_scope(scope: Scope, arrays: Arrays, coalesces: bool = True) -> FlatScope:
    flat = map_loops(scope, lambda loop: flattened(loop, arrays))
    flat = map_loops(flat, _coalesced) if coalesces else flat
    assert isinstance(flat, Scope)
    starts: dict[str, list[Size]] = {}
    for around, loop in flat.placed:
        for access in loop.accesses:
            offset, params = access.index[0], (*around, *loop.extents)
            descends = any(typical(sizes.slope(offset, name) or 0) < 0 for name in params)
            start = 0 if descends else sizes.substitute(offset, dict.fromkeys(params, 0))
            starts.setdefault(access.array, []).append(start)
    flat = flat.with_conditions(lambda when: Access(when.array, (arrays.offset(when),)))
    starts.update({when.array: [0] for when in flat.conditions})
    starts.update({name: [0] for name in scope.all_locals if name not in starts})
    own = set(scope.all_locals)
    short = {name: f"{'local' if name in own else 'a'}{position}" for position, name in enumerate(starts)}
    # Slices of one array at different places, such as the steps of a sequence, are the same kernel.
    shift = {
        name: min(found) if name not in own and all(isinstance(start, int) for start in found) else 0
        for name, found in starts.items()
    }

    def moved(access: Access) -> Access:
        return Access(short[access.array], (sizes.normal(access.index[0] - shift[access.array]), *access.index[1:]))

    def renamed(loop: Loop) -> Loop:
        loop = loop.rewrite(lambda n: expr.read(moved(n.detail), n.dtype, n.args) if n.op == "read" else n)
        return loop.with_stores(dataclasses.replace(store, target=moved(store.target)) for store in loop.stores)

    flat = map_loops(flat.with_conditions(moved), renamed)
    assert isinstance(flat, Scope)
    types = Arrays({short[name]: TensorType(arrays[name].dtype, (arrays[name].span,), (1,)) for name in short})
    arguments = {short[name]: (name, shift[name]) for name in short if name not in own}
    whole = frozenset(short[name] for name in own if _is_read_as_written(name, scope))
    shapes = {short[name]: arrays[name] for name in scope.all_locals}
    return FlatScope(_with_locals_renamed(flat, short), types, arguments, whole, shapes)
