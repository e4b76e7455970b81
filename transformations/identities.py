"""Identities between primitives that save exponentials."""

from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Operation, map_loops

_TANH_IS_ONE = 19.1
"""From here on tanh rounds to 1, even in float64."""


def _softplus_argument(node: Expr) -> Expr | None:
    """Match `softplus(x)` and return `x`.

    It also matches the form that is `x` itself above a threshold where tanh is 1.
    """
    if node.op == "where" and node.args[0].op == "less" and node.args[2].op == "softplus":
        threshold, x = node.args[0].args
        if threshold.op == "constant" and threshold.detail >= _TANH_IS_ONE and x is node.args[1]:
            return x if x is node.args[2].args[0] else None
    return node.args[0] if node.op == "softplus" else None


def _identities(node: Expr) -> Expr:
    """Rewrite `tanh(softplus(x))` and `exp(-softplus(x))` in terms of `decay(x)`.

    Sigmoid and softplus use that too, so one exponential serves them all.
    """
    if node.op == "tanh" and (x := _softplus_argument(node.args[0])) is not None:
        # With u = exp(x) this is u(u + 2) / (u(u + 2) + 2); for positive x, divided through by u * u.
        e, negative = p.decay(x), p.less(x, 0)
        square = p.mul(e, e)
        top = p.add(p.add(e, e), p.where(negative, square, 1))
        return p.div(top, p.add(top, p.where(negative, 2, p.add(square, square))))
    if node.op == "exp" and node.args[0].op == "neg" and node.args[0].args[0].op == "softplus":
        return p.sigmoid(p.neg(node.args[0].args[0].args[0]))
    return node


@editing
def share_exponentials(graph: Graph) -> list[Operation]:
    """Apply the identities to every loop. It keeps values but not gradients, so it belongs after autodiff."""
    return [map_loops(operation, lambda loop: loop.rewrite(_identities)) for operation in graph.operations]
