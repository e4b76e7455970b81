"""Keeps costly values from one pass over a row for the next, on the stack of a CPU thread."""

import dataclasses

from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.codegen.statements import FAULT_ADDRESS, Statements, ctype, size_code
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import OUT_OF_MEMORY


@dataclasses.dataclass(frozen=True)
class Stash:
    makers: dict[Expr, Pass]
    """For each value, the pass that computes it first."""
    elements: Size
    capacity: int
    """The elements that the stack has room for. A longer row goes to the heap."""
    offset: Size

    @classmethod
    def of(cls, nest: Nest) -> "Stash | None":
        if nest.rows is None or not nest.columns:
            return None
        names, (*outer, length) = zip(*nest.columns, strict=True)
        # With room for a whole last vector, no access needs a mask.
        shape = (*outer, sizes.ceil_div(length, nest.width) * nest.width)
        first: dict[Expr, Pass] = {}
        shared: list[Expr] = []
        for step in (step for step in nest.passes if step.per_element):
            roots = [store.value for store in step.stores]
            nodes = expr.walk(roots, lambda node: () if node in first and node.dtype in dtypes.FLOATS else node.args)
            used = expr.symbols_used(roots)
            shared += [n for n in nodes if n in first and n.dtype in dtypes.FLOATS and names[-1] in used[n]]
            first.update({node: step for node in used if node not in first})
        costly = [node for node in dict.fromkeys(shared) if p.cost([node]) >= CPU.stash_from_cost]
        room, makers, elements = CPU.stash_bytes, {}, sizes.product(shape)
        for node in sorted(costly, key=lambda node: -p.cost([node])):
            if (room := room - typical(elements) * dtypes.itemsize(node.dtype)) >= 0:
                makers[node] = first[node]
        capacity = elements if isinstance(elements, int) else max(2 * typical(elements), CPU.least_stash)
        return cls(makers, elements, capacity, sizes.dot(names, sizes.dense_strides(shape))) if makers else None

    def declarations(self) -> dict[str, str]:
        kind = "Stash" if isinstance(self.elements, int) else "GrowingStash"
        return {f"stash{at}": f"so::{kind}<{ctype(n.dtype)}, {self.capacity}>" for at, n in enumerate(self.makers)}

    def reservations(self) -> str:
        """The statements that start a row of symbolic length."""
        failure = f"{{ so::fail({FAULT_ADDRESS}, {OUT_OF_MEMORY}); continue; }}"
        names = () if isinstance(self.elements, int) else self.declarations()
        return "\n".join(f"if (!{name}.reserve({size_code(self.elements)})) {failure}" for name in names)

    def serve(self, statements: Statements, step: Pass) -> None:
        """Have a pass store the values that it computes first, and load the others."""
        places = {node: f"stash{at}.values + {size_code(self.offset)}" for at, node in enumerate(self.makers)}
        for node in (node for node, maker in self.makers.items() if maker is not step):
            statements.given[node] = f"so::load<{statements.width}>({places[node]}, so::Full{{}})"
        for node in (node for node, maker in self.makers.items() if maker is step):
            statements.write(f"so::store({places[node]}, {statements.value(node)}, so::Full{{}});")
