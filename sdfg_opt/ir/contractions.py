"""Recognizes a contraction from its accesses: a sum of products that a register tile can compute."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping

from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store
from sdfg_opt.ir.sizes import Size

Params = tuple[Size, ...]
_LEAST_REUSE = 8


@dataclasses.dataclass(frozen=True)
class Contraction:
    """`result[batch, rows, columns] += left[batch, rows, depth] * right[batch, depth, columns]`.

    Each role may have several parameters, and an operand may be any expression. In a convolution the rows are the
    positions, and the depth is the taps and the input channels.
    """

    left: Expr
    right: Expr
    extents: Mapping[Size, Size]
    batch: Params
    rows: Params
    columns: Params
    depth: Params

    @classmethod
    def of(cls, left: Expr, right: Expr, extents: Mapping[Size, Size], kept: Iterable[Size]) -> "Contraction":
        """The roles of the parameters, of which the result has the `kept` ones."""
        used, kept = expr.symbols_used([left, right]), set(kept)

        def those(in_left: bool, in_right: bool) -> Params:
            own = (name for name in extents if name in kept)
            return tuple(name for name in own if (name in used[left], name in used[right]) == (in_left, in_right))

        rows, columns, repeated = those(True, False), those(False, True), those(False, False)
        # A broadcast operand, such as the cotangent of a sum, has parameters that it does not use.
        rows, columns = (rows, repeated) if rows and not columns else (rows + repeated, columns)
        depth = tuple(name for name in extents if name not in kept)
        return cls(left, right, extents, those(True, True), rows, columns, depth)

    def swapped(self) -> "Contraction":
        """The same sum, with the operands' roles exchanged."""
        return dataclasses.replace(self, left=self.right, right=self.left, rows=self.columns, columns=self.rows)

    def count(self, names: Iterable[Size]) -> int:
        """The typical number of iterations of these parameters."""
        return sizes.product(typical(self.extents[name]) for name in names)


def contraction_of(store: Store, extents: Mapping[Size, Size], arrays: Arrays) -> Contraction | None:
    """The store as a contraction of floats with rows, columns and depth, if it is one."""
    value, result = store.value, arrays[store.array]
    if (
        (store.combine, value.op) != ("add", "mul")
        or result.dtype not in ("float32", "float64")
        or 0 in extents.values()
    ):
        return None
    found = Contraction.of(value.args[0], value.args[1], extents, store.target.symbols)
    is_whole = found.rows and found.columns and found.depth and indexing.covers(store.target, extents, result.shape)
    return found if is_whole else None


def half_type_of(value: Expr, arrays: Arrays) -> str | None:
    """The half-precision type that holds the value exactly, if it is loaded from one or rounded to one."""
    if value.op == "where":
        found = {half_type_of(branch, arrays) for branch in value.args[1:] if not branch.is_constant(0)}
        return found.pop() if len(found) == 1 else None
    dtype = arrays[value.detail.array].dtype if value.op == "read" else value.op.removeprefix("round_")
    return dtype if dtype in dtypes.HALVES else None


def sole_contraction(operation: Operation, arrays: Arrays) -> Contraction | None:
    """The contraction that is all of a scalar loop, if it is one."""
    if isinstance(operation, Loop) and len(operation.stores) == 1 and operation.lanes is None:
        return contraction_of(operation.stores[0], operation.extents, arrays)
    return None


def is_large_product(product: Contraction) -> bool:
    """Whether a contraction reuses enough to be worth tiles or a library of its own."""
    return all(product.count(names) >= _LEAST_REUSE for names in (product.rows, product.columns, product.depth))


def with_contractions_apart(operation: Operation, arrays: Arrays) -> list[Operation]:
    """Give each contraction among the stores of a scalar loop a loop of its own (loop fission)."""
    if not isinstance(operation, Loop) or operation.lanes or len(operation.stores) == 1:
        return [operation]
    own = [store for store in operation.stores if contraction_of(store, operation.extents, arrays)]
    rest = [store for store in operation.stores if store not in own]
    return [operation.with_stores(stores) for stores in (rest, *([store] for store in own)) if stores]


def has_windows(value: Expr, extents: Mapping[Size, Size]) -> bool:
    """Whether an operand reads elements more than once, as overlapping windows do."""
    for node in expr.walk([value]):
        for at in node.detail.index if node.op == "read" else ():
            split = None if at is None else indexing.terms(at, extents)
            steps = (
                sorted((abs(typical(step)), typical(extents[name])) for name, step in split[1].items()) if split else []
            )
            if any(step * count > above for (step, count), (above, _) in itertools.pairwise(steps)):
                return True
    return False
