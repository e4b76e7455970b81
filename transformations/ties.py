"""Finds the extremes that must be computed again together with the sums that they were taken from.

The gradient of `amax` goes where a value equals the maximum. A sum that is computed again may add in another order,
and then no longer equals a maximum that was saved.
"""

from collections.abc import Iterable, Iterator, Sequence

from sdfg_opt.ir.expr import Expr, walk
from sdfg_opt.ir.operations import Loop, Operation


def _read_by(roots: Iterable[Expr]) -> Iterator[str]:
    return (node.detail.array for node in walk(roots) if node.op == "read")


def _compared(roots: Iterable[Expr]) -> Iterator[str]:
    """The arrays that take part in a test for equality, other than with a constant."""
    tests = (node for node in walk(roots) if node.op == "equal" and all(arg.op != "constant" for arg in node.args))
    return _read_by(arg for test in tests for arg in test.args)


def tie_breakers(forward: Sequence[Operation], backward: Sequence[Operation]) -> dict[str, frozenset[str]]:
    """The extremes that `backward` compares with, and the counts of their ties, each with the sums behind it."""
    sums: dict[str, frozenset[str]] = {}
    extremes: dict[str, frozenset[str]] = {}
    behind: dict[str, frozenset[str]] = {}
    counts: dict[str, frozenset[str]] = {}

    def gathered(table: dict[str, frozenset[str]], names: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*(table.get(name, ()) for name in names))

    for operation in forward:
        if not isinstance(operation, Loop):
            sums.update({name: frozenset([name]) for name in operation.outputs})
            continue
        for store in operation.stores:
            name, read = store.array, list(_read_by(store.roots))
            if store.combine is None:
                sums[name], extremes[name] = gathered(sums, [name, *read]), gathered(extremes, [name, *read])
            elif store.combine in ("maximum", "minimum"):
                behind[name], extremes[name] = gathered(sums, read), frozenset([name])
            else:
                sums[name], counts[name] = frozenset([name]), gathered(extremes, _compared(store.roots))
    used = gathered(extremes, _compared(root for op in backward if isinstance(op, Loop) for root in op.roots))
    found = {name: behind[name] for name in used}
    return found | {name: gathered(found, tied) for name, tied in counts.items() if not used.isdisjoint(tied)}
