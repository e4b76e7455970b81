"""Finds sums of exponentials that can be taken in the pass that finds their shift, so that a long row is read once.

m = max(x)                        s, rescaled whenever the thread's largest x grows
s = sum(exp(x - f(m)))    --->    m = max(x)
                                  s *= exp(the thread's largest x - f(m))
"""

import dataclasses
import itertools
import math

from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.ir import expr
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Store


@dataclasses.dataclass(frozen=True)
class ExponentialSum:
    store: Store
    exponent: Expr
    shift: Expr


def _is_at_least(shift: Expr, peak: Expr, nest: Nest) -> bool:
    """Whether the shift is the peak, perhaps with zero in place of minus infinity."""
    stored = {expr.read(s.target, s.value.dtype): s.value for s in nest.stores if not (s.combine or s.positions)}
    is_exact = shift.op == "read" and dict(nest.dtypes)[shift.detail.array] == shift.dtype
    guarded = p.where(p.equal(peak, -math.inf), 0, peak)
    return shift is peak or (stored.get(shift) if is_exact else shift) is guarded


def _as_exponential_sum(store: Store, nest: Nest, earlier: Pass) -> ExponentialSum | None:
    value, columns = store.value, dict(nest.columns).keys()
    if store.combine != "add" or store.array in nest.scattered or not store.target.symbols.isdisjoint(columns):
        return None
    if value.op != "exp":
        return None
    # That is how the exponential of a difference that cannot be positive is lowered.
    is_folded = value.args[0].op == "neg" and value.args[0].args[0].op == "abs"
    difference = value.args[0].args[0].args[0] if is_folded else value.args[0]
    if difference.op != "sub":
        return None
    exponent, shift = difference.args
    peaks = [other.target for other in earlier.stores if other.combine == "maximum" and other.value is exponent]
    if not peaks or (is_folded and not _is_at_least(shift, expr.read(peaks[0], exponent.dtype), nest)):
        return None
    return ExponentialSum(store, exponent, shift) if expr.symbols_used([shift])[shift].isdisjoint(columns) else None


def exponential_sums(nest: Nest) -> dict[Pass, tuple[Pass, list[ExponentialSum]]]:
    """For each pass that holds nothing but such sums: the pass before it, which can take them, and the sums."""
    found = {}
    for earlier, later in itertools.pairwise(step for step in nest.passes if step.per_element):
        sums = [total for store in later.stores if (total := _as_exponential_sum(store, nest, earlier))]
        if len(sums) == len(later.stores):
            found[later] = earlier, sums
    return found
