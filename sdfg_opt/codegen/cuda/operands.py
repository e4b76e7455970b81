"""Sorts the values of a nest by how a CUDA thread had best get them."""

from collections.abc import Collection, Iterable

from sdfg_opt.codegen.nests import Nest, Pass
from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Store
from sdfg_opt.ir.sizes import Size

_REGISTER_BYTES = 4


def registers_for(dtype: str, lanes: int) -> int:
    return sizes.ceil_div(lanes * dtypes.itemsize(dtype), _REGISTER_BYTES)


def streams(nest: Nest, passes: Iterable[Pass], tile_axis: Size, vector_axis: Size) -> list[Expr]:
    """The loads that run along a row and differ between rows, so that they come from main memory."""
    axes, written = {tile_axis, vector_axis} & nest.extents.keys(), {store.array for store in nest.stores}
    reads = dict.fromkeys(node for step in passes if step.per_element for node in step.reads)
    return [
        node
        for node in reads
        if not node.args
        and node.detail.array not in written
        and axes <= node.detail.symbols
        and (nest.width == 1 or sizes.slope(node.detail.index[0], vector_axis) == 1)
    ]


def transposed(nest: Nest, tile_axis: Size, vector_axis: Size) -> tuple[list[Expr], list[Store]]:
    """The loads and the stores that are contiguous along the tile axis, and strided along the vector axis."""

    def is_transposed(access: Access) -> bool:
        along, across = (sizes.slope(access.index[0], axis) for axis in (vector_axis, tile_axis))
        return len(access.index) == 1 and across == 1 and along not in (0, 1)

    reads = [node for node in nest.passes[0].reads if is_transposed(node.detail)]
    return reads, [store for store in nest.stores if not store.combine and is_transposed(store.target)]


def invariants(step: Pass, moving: Collection[Size], held: Collection[str]) -> list[Expr]:
    """The largest floats in a pass that load something and do not depend on the `moving` parameters.

    The compiler does not move a load out of a loop past the test of a vector's length. `held` arrays need no load.
    """
    roots = [store.value for store in step.stores]
    used = expr.symbols_used(roots)

    def is_fixed(node: Expr) -> bool:
        return node.dtype in dtypes.FLOATS and used[node].isdisjoint(moving)

    def pays(root: Expr) -> bool:
        nodes = expr.walk([root])
        loads = any(node.op == "read" and node.detail.array not in held for node in nodes)
        return loads and not any(node.op in p.CHECKS for node in nodes)

    nodes = expr.walk(roots, lambda node: () if is_fixed(node) else node.args)
    return [node for node in nodes if is_fixed(node) and pays(node)]
