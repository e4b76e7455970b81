"""Interval analysis of positions: it settles comparisons, and computes in 32 bits, where 64 would halve the vectors."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping

from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Loop
from sdfg_opt.ir.sizes import Size

Bounds = tuple[int, int]
_LIMIT = 2**31 - 1
_AT_THE_CORNERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
}
"""These take their extremes where their arguments do."""
_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


def _bounds(node: Expr, known: Mapping[Expr, Bounds], extents: Mapping[Size, Size]) -> Bounds | None:
    if node.op == "constant":
        return node.detail, node.detail
    if node.op == "index":
        split = indexing.terms(node.detail, extents)
        if not split or not all(isinstance(step, int) for step in split[1].values()):
            return None
        reaches = [step * max(sizes.largest(extents[name]) - 1, 0) for name, step in split[1].items() if step]
        low = -sizes.largest(sizes.normal(-split[0])) + sum(min(reach, 0) for reach in reaches)
        high = sizes.largest(split[0]) + sum(max(reach, 0) for reach in reaches)
        return (math.floor(low), math.ceil(high)) if math.isfinite(high - low) else None
    args = [known.get(arg) for arg in node.args[node.op == "where" :]]
    ends = [bounds for bounds in args if bounds]
    if not args or len(ends) < len(args):
        return None
    if node.op in _AT_THE_CORNERS:
        values = [_AT_THE_CORNERS[node.op](*corner) for corner in itertools.product(*ends)]
    elif node.op in ("cast", "where"):
        values = [end for bounds in ends for end in bounds]
    elif node.op == "abs":
        values = [0, *map(abs, ends[0])]
    else:
        return None
    return min(values), max(values)


def _settled(op: str, left: Bounds, right: Bounds) -> bool | None:
    """The result of a comparison, if it is the same for all values within these bounds."""
    if op in ("equal", "not_equal"):
        return op == "not_equal" if left[1] < right[0] or right[1] < left[0] else None
    compare = operator.lt if op == "less" else operator.le
    always, ever = compare(left[1], right[0]), compare(left[0], right[1])
    return always if always == ever else None


def narrowed(loop: Loop) -> Loop:
    """The loop with the same values, and with its arithmetic on small integers in int32."""
    known: dict[Expr, Bounds] = {}
    narrow: dict[Expr, Expr] = {}

    def rule(node: Expr) -> Expr:
        node = p.folded(node)
        bounds = _bounds(node, known, loop.extents) if node.dtype in ("int32", "int64") else None
        args = [narrow.get(arg, arg) for arg in node.args]
        if node not in known and bounds and max(map(abs, bounds)) <= _LIMIT:
            small = args[0] if node.op == "cast" else Expr(node.op, args, "int32", node.detail)
            node = node if node.op == "constant" else p.cast(small, node.dtype)
            known[node], narrow[node] = bounds, small
        elif node.args and all(arg in narrow for arg in node.args):
            if (
                node.op in _COMPARISONS
                and (result := _settled(node.op, *map(known.__getitem__, node.args))) is not None
            ):
                return expr.constant(result, "bool")
            if node.op in _COMPARISONS or (node.op == "cast" and node.dtype in dtypes.FLOATS):
                return node.with_args(args)
        return node

    return loop.rewrite(rule)
