"""Turns a one-hot sum, such as the likelihood of a label, into a gather: `sum(where(i == k, x[i], 0))` is `x[k]`."""

from collections.abc import Mapping, Sequence

from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store, store_counts
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size


def _is_placed_by(node: Expr, name: Size) -> bool:
    """Whether a node is a direct load in which the parameter `name` occurs only as a whole index."""
    plain = node.op == "read" and not node.args
    return plain and all(at == name or name not in sizes.symbols_in(at) for at in node.detail.index)


def _only_term(value: Expr, name: Size, extent: Size) -> Expr | None:
    """The sum of `value` over the parameter `name` as its one nonzero term, or None if it is not one-hot."""
    if value.op == "neg":
        term = _only_term(value.args[0], name, extent)
        return None if term is None else p.neg(term)
    if value.op != "where" or value.args[0].op != "equal" or not value.args[2].is_constant(0):
        return None
    (position, chosen), term, used = value.args[0].args, value.args[1], expr.symbols_used([value])
    # A check would fail on the zeros that are read where no term is chosen.
    kinds = ("read", "index", *p.CHECKS)
    leaves = (node for node in expr.walk([term]) if node.op in kinds and name in used[node])
    if (
        (position.op, position.detail) != ("index", name)
        or not position.dtype.startswith("int")
        or name in used[chosen]
    ):
        return None
    if not all(_is_placed_by(node, name) for node in leaves):
        return None
    at = p.cast(chosen, "int64")

    def rule(node: Expr) -> Expr:
        if node.op != "read" or name not in node.detail.index:
            return node
        index = tuple(None if place == name else place for place in node.detail.index)
        return expr.read(Access(node.detail.array, index), node.dtype, [at] * index.count(None))

    inside = p.bit_and(p.less_equal(0, at), p.less(at, expr.index(extent)))
    return p.where(inside, expr.rewrite([term], rule)[term], 0)


def _split(loop: Loop, arrays: Arrays, counts: Mapping[str, int]) -> list[Operation]:
    """Move each one-hot sum of a loop into a loop of its own, without the summed parameter."""
    picked: dict[Store, Loop] = {}
    for store in loop.stores:
        summed = [name for name in loop.extents if name not in store.target.symbols]
        if store.combine != "add" or len(summed) != 1 or counts[store.array] > 1 or loop.extents[summed[0]] == 0:
            continue
        term = _only_term(store.value, summed[0], loop.extents[summed[0]])
        if term is not None and is_reduction(store, loop.extents, arrays):
            kept = {name: extent for name, extent in loop.extents.items() if name not in summed}
            picked[store] = Loop.over(loop.label, kept, [Store(store.target, term)])
    rest = loop.with_stores(store for store in loop.stores if store not in picked)
    return [*([rest] if rest.stores else []), *picked.values()]


def pick(operations: Sequence[Operation], arrays: Arrays) -> list[Operation]:
    """Replace one-hot sums by gathers. It belongs after autodiff, since a gather's gradient would be a scatter."""
    counts = store_counts(operations)
    return [
        part
        for operation in operations
        for part in (
            _split(operation, arrays, counts) if isinstance(operation, Loop) and not operation.lanes else [operation]
        )
    ]
