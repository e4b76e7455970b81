"""Marks a map to run through its contiguous dimension a vector at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt import settings
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.expr import symbols_used
from sdfg_opt.ir.operations import Arrays, Lanes, Loop, Operation, is_row_kernel, is_tiled, loops_in, map_loops
from sdfg_opt.ir.rows import loop_order
from sdfg_opt.ir.sizes import Size

WIDEST = {"cpu": 64, "cuda": 16}


def _natural_width(loops: Sequence[Loop], axis: Size, arrays: Arrays) -> int:
    """The default vector width.

    On a CPU it fills one register with the widest type. On a GPU it is 128 bits of the narrowest float in memory.
    """
    target = settings.current()
    varying = [node for node, used in symbols_used(r for loop in loops for r in loop.roots).items() if axis in used]
    stored = [arrays[store.array].dtype for loop in loops for store in loop.stores]
    if target.device == "cpu":
        computed = [*map(dtypes.computed_in, stored), *(node.dtype for node in varying)]
        return target.vector_bytes // max(map(dtypes.itemsize, computed))
    moved = stored + [arrays[node.detail.array].dtype for node in varying if node.op == "read"]
    return min(8, 16 // min(map(dtypes.itemsize, [dtype for dtype in moved if dtype in dtypes.FLOATS] or moved)))


def _is_affine_in(loops: Sequence[Loop], axis: Size) -> bool:
    indices = [at for loop in loops for access in loop.accesses for at in access.index if at is not None]
    indices += [node.detail for node in symbols_used(r for loop in loops for r in loop.roots) if node.op == "index"]
    return all(sizes.slope(at, axis) is not None for at in indices)


def width_along(loops: Sequence[Loop], axis: Size, arrays: Arrays) -> int:
    """The default vector width along a given axis, which is 1 unless all indices are affine in it."""
    return _natural_width(loops, axis, arrays) if _is_affine_in(loops, axis) else 1


def _lanes_for(loops: Sequence[Loop], stops: Mapping[Size, Size], arrays: Arrays, width: int) -> Lanes | None:
    """Choose the vector axis and width for these loops.

    None if one is vectorized already, or an index is not affine in the axis.
    """
    if not stops or any(loop.lanes for loop in loops):
        return None
    axis = loop_order(loops, stops, arrays)[-1]
    if not _is_affine_in(loops, axis):
        return None
    width = min(width or _natural_width(loops, axis, arrays), WIDEST[settings.current().device])
    return Lanes(axis, width, stops[axis])


def vectorized(operation: Operation, arrays: Arrays, width: int = 0) -> Operation:
    """The operation vectorized along its innermost axis, if it can be. A `width` of 0 suits the target."""
    loops = [loop for loop in loops_in(operation) if loop.extents and not is_tiled(operation)]
    lanes = _lanes_for(loops, loops[0].extents, arrays, width) if loops else None

    def change(loop: Loop) -> Loop:
        return dataclasses.replace(loop.rewrite(scopes.without_locals), lanes=lanes) if loop.extents else loop

    return map_loops(operation, change) if lanes else operation


@editing
def vectorize(graph: Graph) -> list[Operation]:
    """Vectorize every map that can be."""
    return [vectorized(operation, graph.arrays) for operation in graph.operations]


def _is_in_a_tiled_scope(state: Any, entry: Any) -> bool:
    if state.entry_node(entry) is None or not any(name.startswith(LOCAL) for name in state.sdfg.arrays):
        return False
    try:
        return is_tiled(Graph(state.sdfg).operation_at(entry))
    except UnreadableError:
        return False


@dace.properties.make_properties
class LaneVectorization(dace.transformation.SingleStateTransformation):
    """Vectorizes an innermost map along the dimension that is contiguous in memory, and fuses its tasklets.

    The last vector may be partial, and nothing need be aligned. It refuses a map that is already vectorized, as those
    in a tiled scope are, has a single iteration, or holds anything but Python tasklets over the scalar primitives.
    """

    map_entry = dace.transformation.PatternNode(dace.nodes.MapEntry)
    vector_len = dace.properties.Property(dtype=int, default=0, desc="Lanes: a power of two, or 0 to suit the target")

    @classmethod
    def expressions(cls) -> list[Any]:
        return [dace.sdfg.utils.node_path_graph(cls.map_entry)]

    def _lanes(self, state: Any) -> Lanes | None:
        if self.vector_len < 0 or self.vector_len & (self.vector_len - 1):
            raise ValueError(f"vector_len must be a power of two, or 0 to suit the target, not {self.vector_len}.")
        body = scopes.body_of(state, self.map_entry)
        if body is None:
            return None
        ranges = dict(zip(map(sizes.symbol, self.map_entry.map.params), self.map_entry.map.range.ranges, strict=True))
        stops = {name: scopes.from_dace(last) + 1 for name, (first, last, step) in ranges.items()
                 if step == 1 and first != last}  # fmt: skip
        loop = Loop(self.map_entry.label, stops, tuple(body[0]), body[1])
        return _lanes_for([loop], stops, scopes.array_types(state.sdfg), self.vector_len)

    def can_be_applied(self, graph: Any, expr_index: int, sdfg: Any, permissive: bool = False) -> bool:
        try:
            return self._lanes(graph) is not None and not _is_in_a_tiled_scope(graph, self.map_entry)
        except UnreadableError:
            return False

    def annotates_memlets(self) -> bool:
        return True

    def apply(self, state: Any, sdfg: Any) -> None:
        entry, lanes = self.map_entry, self._lanes(state)
        assert lanes is not None
        if state.entry_node(entry) is not None and self._apply_to_rows(sdfg, entry):
            return
        scopes.rewrite_body(state, entry, scopes.without_locals, lanes)

    def _apply_to_rows(self, sdfg: Any, entry: Any) -> bool:
        """Vectorize all passes of the row kernel around `entry`, which must agree in width. False if there is none."""
        try:
            graph = Graph(sdfg)
        except UnreadableError:
            return False
        rows = graph.operation_at(entry)
        if is_row_kernel(rows):
            graph.update(
                [vectorized(op, graph.arrays, self.vector_len) if op is rows else op for op in graph.operations]
            )
        return is_row_kernel(rows)


Vectorization = LaneVectorization
