"""Chooses the axes along which a recurrence is cut into tasks, and the size of a task's tile."""

import dataclasses
from collections.abc import Sequence

from sdfg_opt import settings
from sdfg_opt.ir import axes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Loop
from sdfg_opt.ir.recurrences import Equations
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.tiling.blocks import Block

_BLOCK = 256
"""The threads of a block on CUDA, each of which takes one element."""
_FEWEST_TASKS = 8
_MOST_ROWS = 12
"""Of a product, since each task streams all the weights in each step."""


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis along which the steps are independent. It is this dimension of the stacked `array`."""

    array: str
    dimension: int
    block: Block


def _independent(equations: Equations, array: str, arrays: Arrays) -> list[int]:
    """The dimensions of a state along which all loops are independent, from the innermost in memory outwards."""
    tensor, loops = arrays[array], [op for op in equations.operations if isinstance(op, Loop)]
    inner = sorted(range(1, len(tensor.shape)), key=lambda d: typical(tensor.strides[d]))
    return [
        d for d in inner if tensor.shape[d] != 1 and axes.followed(loops, {array: d}, tensor.shape[d], equations.ties)
    ]


def _even(extent: Size, most: int, multiple: int = 1) -> Size:
    """A block of at most about this size, such that the last is not much shorter than the others."""
    if not isinstance(extent, int):
        return max(most // multiple, 1) * multiple if most >= multiple else most
    size = sizes.ceil_div(extent, sizes.ceil_div(extent, most))
    return min(sizes.ceil_div(size, multiple) * multiple, extent) if most >= multiple else size


def _walks_rows(equations: Equations, total: int, arrays: Arrays) -> bool:
    """Whether time is the contiguous dimension of an operand that is as large as the state."""
    written = {name for operation in equations.operations for name in operation.outputs}
    large = (arrays[n] for op in equations.operations for n in op.inputs if n not in written)
    large = (tensor for tensor in large if typical(tensor.elements) >= total * typical(equations.steps))
    return any((equations.steps, 1) in zip(tensor.shape, tensor.strides, strict=True) for tensor in large)


def _elements(total: int, walks_rows: bool) -> int:
    """How many elements of the state a task takes."""
    context = settings.current()
    if context.device != "cpu":
        return _BLOCK
    lanes = context.vector_bytes // 4
    # Each element then holds a line of the cache.
    most = lanes if walks_rows else settings.choose("recurrence_tile", 256, [64, 128, 512, 1024])
    return min(max(total // _FEWEST_TASKS, lanes), most)


def cuts_of(equations: Equations, has_products: bool, arrays: Arrays) -> Sequence[Cut]:
    """Outermost first. An axis that fits into the tile whole is not cut, so other loops may reduce along it."""
    array = max((state.current for state in equations.states), key=arrays.typical_bytes)
    shape, free = arrays[array].shape, _independent(equations, array, arrays)
    total = typical(sizes.product(shape[1:]))
    if has_products:
        rows = max(typical(sizes.product(shape[d] for d in free)), 1)
        room = (
            sizes.ceil_div(rows, 2 * sizes.ceil_div(rows, 2 * _MOST_ROWS)) if settings.current().device == "cpu" else 1
        )
        multiple = 1
    else:
        room = _elements(total, _walks_rows(equations, total, arrays)) // max(
            typical(sizes.product(n for d, n in enumerate(shape) if d and d not in free)), 1
        )
        multiple = settings.current().vector_bytes // 4
    cuts: list[Cut] = []
    for dimension in free:
        extent = shape[dimension]
        if not cuts and isinstance(extent, int) and extent <= room:
            room //= extent
            continue
        size = 1 if room <= 1 else _even(extent, min(room, max(typical(extent), multiple)), multiple)
        room //= size
        cuts.append(Cut(array, dimension, Block(extent, size, 0 if size == extent else sizes.symbol(f"b{len(cuts)}"))))
    return cuts[::-1]
