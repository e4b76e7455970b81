"""A kernel's work in a form that no longer depends on names or ranks, so that equal kernels are equal values."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from sdfg_opt.codegen import scatters
from sdfg_opt.dace_bridge.scopes import without_locals
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Scope, Store, loops_in, param
from sdfg_opt.ir.rows import is_reduction, loop_order
from sdfg_opt.ir.sizes import Size

Dimensions = tuple[tuple[Size, Size], ...]
"""Parameters and their extents, from outermost to innermost."""


@dataclasses.dataclass(frozen=True)
class Pass:
    per_element: bool
    """Otherwise it runs once per row."""
    stores: tuple[Store, ...]

    @functools.cached_property
    def reads(self) -> list[Expr]:
        return [node for node in expr.walk(r for store in self.stores for r in store.roots) if node.op == "read"]


@dataclasses.dataclass(frozen=True)
class Nest:
    """The loops of one kernel::

        for rows:
            for each pass:
                for columns, if the pass is per element: its stores

    Arrays are flat and named `a0`, `a1`, ... An access has an offset, and perhaps a second one that is computed and
    negative where it is out of bounds.
    """

    rows: Dimensions | None
    """None where there is a single pass, which a schedule may cut up as it likes."""
    columns: Dimensions
    passes: tuple[Pass, ...]
    dtypes: tuple[tuple[str, str], ...]
    width: int
    scattered: frozenset[str] = frozenset()
    """The arrays that are filled beforehand and combined into from anywhere."""
    private: frozenset[str] = frozenset()
    """The values per row that nothing outside needs."""
    disjoint: frozenset[Size] = dataclasses.field(default=frozenset(), repr=False)
    """The parameters that threads can split, although there are scattered arrays."""

    @property
    def extents(self) -> dict[Size, Size]:
        return dict((*(self.rows or ()), *self.columns))

    @property
    def stores(self) -> list[Store]:
        return [store for step in self.passes for store in step.stores]

    @property
    def reductions(self) -> list[Store]:
        return [store for store in self.stores if store.combine and store.array not in self.scattered]

    @property
    def symbols(self) -> list[str]:
        used = expr.symbols_used(root for store in self.stores for root in store.roots).values()
        names = frozenset().union(*used, *(store.target.symbols for store in self.stores))
        names = names.union(*map(sizes.symbols_in, self.extents.values()))
        return sorted(name.name for name in names if name not in self.extents)


Arguments = dict[str, tuple[str, Size]]
"""For each flat array, the real one and the element at which it starts."""


def flat_access(access: Access, positions: tuple[Expr, ...], arrays: Arrays) -> tuple[Access, tuple[Expr, ...]]:
    if not positions:
        return Access(access.array, (arrays.offset(access),)), ()
    tensor = arrays[access.array]
    dimensions = [
        (n, stride) for at, n, stride in zip(access.index, tensor.shape, tensor.strides, strict=True) if at is None
    ]
    pairs = list(zip(positions, dimensions, strict=True))
    inside = (p.bit_and(p.less_equal(0, at), p.less(at, expr.index(n))) for at, (n, _) in pairs)
    offset = functools.reduce(p.add, (p.mul(at, expr.index(stride)) for at, (_, stride) in pairs))
    return Access(access.array, (arrays.offset(access), None)), (
        p.where(functools.reduce(p.bit_and, inside), offset, -1),
    )


def flattened(loop: Loop, arrays: Arrays) -> Loop:
    """The loop over flat arrays, with only the primitives that the headers define."""

    def rule(node: Expr) -> Expr:
        if node.op == "read":
            access, positions = flat_access(node.detail, node.args, arrays)
            return expr.read(access, node.dtype, positions)
        return p.lowered(without_locals(node))

    loop = loop.rewrite(rule)
    targets = (flat_access(store.target, store.positions, arrays) for store in loop.stores)
    return loop.with_stores(
        Store(target, store.value, store.combine, positions)
        for store, (target, positions) in zip(loop.stores, targets, strict=True)
    )


def offsets_in(loops: Collection[Loop]) -> Iterator[Size]:
    for loop in loops:
        yield from (access.index[0] for access in loop.accesses)
        yield from (node.detail for node in expr.walk(loop.roots) if node.op == "index")


def reach_of(roots: Iterable[Expr], last: Mapping[Size, Size]) -> list[Size]:
    """Bounds on the integers that these expressions compute from sizes and from positions up to `last`."""
    values = (node.detail for node in expr.walk(roots) if node.op == "index")
    ends = (sizes.substitute(part, last) for value in values for part in sizes.intermediates(value))
    return list(dict.fromkeys(bound for end in ends for bound in (end, sizes.normal(-end))))


def nest_of(
    operation: Loop | Scope, arrays: Arrays, counts: Mapping[str, int], needed: Collection[str]
) -> tuple[Nest, Arguments]:
    """An operation as a nest, and the arrays that its kernel takes.

    `counts` gives each array's writers in the whole graph, and `needed` the arrays that are used elsewhere.
    """
    loops = loops_in(operation)
    widest = max(loops, key=lambda loop: len(loop.extents))
    row_extents = operation.extents if isinstance(operation, Scope) else {}
    extents = {**row_extents, **widest.extents}
    stores = [(loop, store) for loop in loops for store in loop.stores]
    scattered = {
        s.array for _, s in stores if s.combine and not (counts[s.array] == 1 and is_reduction(s, extents, arrays))
    }
    per_row = {
        store.array
        for loop, store in stores
        if isinstance(operation, Scope) and not store.target.symbols.intersection(widest.extents)
    }

    flat = [flattened(loop, arrays) for loop in loops]
    offsets = set(offsets_in(flat))
    orders = [{name: part[name] for name in loop_order(loops, part, arrays)} for part in (row_extents, widest.extents)]
    rows, columns = (indexing.coalesced(order, offsets) for order in orders)
    apart = scatters.disjoint_parameters([s for _, s in stores if s.array in scattered], extents)
    disjoint = scatters.after_coalescing(apart, list(orders[1]), columns) if scattered and not row_extents else []
    names = dict.fromkeys(extents, 0) | {name: param(position) for position, name in enumerate((*rows, *columns))}
    flat = [loop.substitute(names, loop.extents) for loop in flat]

    # Slices of one array at different places, such as the steps of a sequence, are the same kernel.
    starts: dict[str, list[Size]] = {}
    for access in itertools.chain.from_iterable(loop.accesses for loop in flat):
        starts.setdefault(access.array, []).append(
            sizes.substitute(access.index[0], dict.fromkeys(map(param, range(len(extents))), 0))
        )
    ascending = all(sizes.at_most(0, sizes.slope(at, name) or 0) for at in offsets for name in extents)
    shift = {
        name: min(found) if ascending and all(isinstance(start, int) for start in found) else 0
        for name, found in starts.items()
    }
    short = {name: f"a{position}" for position, name in enumerate(starts)}

    def moved(access: Access) -> Access:
        return Access(short[access.array], (sizes.normal(access.index[0] - shift[access.array]), *access.index[1:]))

    passes = []
    for loop in flat:
        loop = loop.rewrite(lambda n: expr.read(moved(n.detail), n.dtype, n.args) if n.op == "read" else n)
        own = tuple(dataclasses.replace(store, target=moved(store.target)) for store in loop.stores)
        passes.append(Pass(bool(loop.extents) or isinstance(operation, Loop), own))
    private = per_row.intersection(name for loop in loops for name in loop.inputs).difference(needed)
    nest = Nest(
        rows=tuple((names[name], n) for name, n in rows.items()) if isinstance(operation, Scope) else None,
        columns=tuple((names[name], n) for name, n in columns.items()),
        passes=tuple(passes),
        dtypes=tuple((short[name], arrays[name].dtype) for name in short),
        width=widest.lanes.width if widest.lanes else 1,
        scattered=frozenset(short[name] for name in scattered),
        private=frozenset(short[name] for name in private),
        disjoint=frozenset(names[name] for name in disjoint),
    )
    return nest, {short[name]: (name, shift[name]) for name in short if name not in private}
