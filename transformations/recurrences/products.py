"""Products with weights inside a recurrence. The weights are packed once, before the first step."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.contractions import Contraction
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Scope, Store
from sdfg_opt.ir.recurrences import STEP
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.tiling.blocks import Block

_FEWEST_COLUMNS, _LEAST_DEPTH = 16, 8
_PANEL = sizes.symbol("panel")


def weighted_sum(loop: Loop, varying: set[str]) -> Contraction | None:
    """A step's loop as a product whose right operand is the same in all steps, if it is one of some size."""
    (store, *others), value = loop.stores, loop.stores[0].value
    if others or (store.combine, value.op) != ("add", "mul") or store.positions or value.dtype[:5] != "float":
        return None
    for left, right in (value.args, value.args[::-1]):
        reads = [node for node in expr.walk([right]) if node.op == "read"]
        is_fixed = STEP not in expr.symbols_used([right])[right] and all(n.detail.array not in varying for n in reads)
        product = Contraction.of(left, right, loop.extents, store.target.symbols)
        product = product if product.columns or not product.rows else dataclasses.replace(product, columns=())
        used = expr.symbols_used([right])[right]
        if is_fixed and reads and product.columns and used.issuperset(product.columns):
            widest = max(typical(loop.extents[name]) for name in product.columns)
            if widest >= _FEWEST_COLUMNS and product.count(product.depth) >= _LEAST_DEPTH:
                return product
    return None


def holds_products(recurrence: Scope) -> bool:
    varying = {*recurrence.outputs, *recurrence.locals}
    return any(weighted_sum(loop, varying) for loop in recurrence.loops)


def _dense(arrays: Arrays, hint: str, dtype: str, shape: list[Size]) -> str:
    return arrays.declare(hint, TensorType(dtype, tuple(shape) or (1,), sizes.dense_strides(shape or [1])))


def packed_weights(
    product: Contraction, kept: dict[Size, Size], arrays: Arrays
) -> tuple[Expr, Size, Block, list[Loop]]:
    """Pack the right operand into a panel for each block of columns. `kept` are the extents of free symbols.

    Returns the load of a panel's element, the parameter of the columns, their block, and the loops that pack.
    """
    extents, right = {**kept, **product.extents}, product.right
    column = max(reversed(product.columns), key=lambda name: typical(extents[name]))
    context, length = settings.current(), extents[column]
    widest = 4 * context.vector_bytes // (8 if right.dtype == "float64" else 4)
    is_whole = context.device != "cpu" or (isinstance(length, int) and length <= widest)
    block = Block(length, length) if is_whole else Block(length, widest, _PANEL)
    used = expr.symbols_used([right])[right]
    outer = [name for name in extents if name in used and name != column and name not in product.depth]
    order = [*outer, *(name for name in product.depth if name in used)]
    panels = _dense(arrays, "panels", right.dtype, [block.count, *(extents[name] for name in order), block.size])
    element, loops = Access(panels, (block.number, *order, column)), []
    whole, rest = (1, 0) if is_whole else (sizes.floor_div(length, widest), sizes.modulo(length, widest))
    for count, first, width in ((whole, 0, block.size), (1, whole, rest)):
        if count != 0 and width != 0:
            value = expr.substitute(right, {column: sizes.normal(block.size * (first + _PANEL) + column)})
            store = Store(element.substitute({_PANEL: first + _PANEL}), value)
            loops.append(Loop.over("pack", {_PANEL: count, **{n: extents[n] for n in order}, column: width}, [store]))
    return expr.read(element, right.dtype), column, block, loops


def in_panels(loop: Loop, product: Contraction, column: Size, block: Block, arrays: Arrays) -> list[Operation]:
    """A product whose right operand is packed, as a scope over its panels. A left one that is no load is stored."""
    extents, left, before = product.extents, product.left, []
    if left.op != "read" or left.args or arrays[left.detail.array].dtype != left.dtype:
        used = {name: extent for name, extent in extents.items() if name in expr.symbols_used([left])[left]}
        operand = Access(_dense(arrays, LOCAL, left.dtype, list(used.values())), tuple(used) or (0,))
        before, left = [Loop.over("pack", used, [Store(operand, left)])], expr.read(operand, left.dtype)
    others = [name for name in (*product.batch, *product.columns) if name != column]
    outer = {name: extents[name] for name in (*others, *product.rows)}
    sums = Access(_dense(arrays, LOCAL, left.dtype, [*outer.values(), block.size]), (*outer, column))
    depth = {name: extents[name] for name in product.depth}
    term = Store(sums, Expr("mul", (left, product.right), left.dtype), "add")
    target = loop.stores[0].target.substitute({column: sizes.normal(block.size * block.number + column)})
    body = (
        Loop.over("multiply", {**outer, **depth, column: block.length}, [term]),
        Loop.over(loop.label, {**outer, column: block.length}, [Store(target, expr.read(sums, left.dtype))]),
    )
    return [*before, Scope(loop.label, {_PANEL: block.count} if block.number != 0 else {}, body, (sums.array,))]
