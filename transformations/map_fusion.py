"""Fuses a map into the map that reads its result."""

from typing import Any

from sdfg_opt import settings, watching
from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.dace_bridge.scopes import local
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Loop, Operation, label_of, needed_for, store_counts
from sdfg_opt.transformations import grouping
from sdfg_opt.transformations.fusion import single_pass
from sdfg_opt.transformations.inlining import CHEAP_TO_REPEAT, definitions_in, would_round_terms


@dace.properties.make_properties
class ElementwiseMapFusion(dace.transformation.SingleStateTransformation):
    """Fuses two top-level maps where the second reads what the first writes.

    The tasklets stay apart, joined by a scalar. It refuses a reduction's result, maps with other work between them,
    vectorized maps, and a value that the second map broadcasts if it is costly or its gradient is rounded.
    """

    first_exit = dace.transformation.PatternNode(dace.nodes.MapExit)
    array = dace.transformation.PatternNode(dace.nodes.AccessNode)
    second_entry = dace.transformation.PatternNode(dace.nodes.MapEntry)

    @classmethod
    def expressions(cls) -> list[Any]:
        return [dace.sdfg.utils.node_path_graph(cls.first_exit, cls.array, cls.second_entry)]

    def _fused(self, graph: Graph) -> list[Operation] | None:
        """The graph's operations with the matched maps fused, or None if they cannot be."""
        first, second = map(graph.operation_at, (self.first_exit, self.second_entry))
        arrays, counts, watcher = graph.arrays, store_counts(graph.operations), watching.current()
        watcher.fusing(graph.sdfg)
        loners = [operation for operation in (first, second) if not grouping.can_join(operation, arrays, counts)]
        for loner in loners:
            watcher.kept_apart(first, [second], grouping.why_alone(loner, arrays))
        if not (isinstance(first, Loop) and isinstance(second, Loop)) or first.lanes or second.lanes:
            return None
        others = [operation for operation in graph.operations if operation not in (first, second)]
        if not loners:
            groups = (grouping.Group(loop.extents, (loop,)) for loop in (first, second))
            union = grouping.merged(next(groups), next(groups), arrays, counts, with_rows=False)
            if not isinstance(union, str) and not grouping.have_detour(graph.operations, first, second):
                return [*others, single_pass(union, lambda value, name: local(value, name, arrays))]
            watcher.kept_apart(first, [second], union if isinstance(union, str) else grouping.DETOUR)

        # The maps differ in range or order, as around a view or a broadcast: compute the value where it is read.
        name = self.array.data
        definition = definitions_in(first, arrays, counts).get(name)
        must_stay = name in graph.external or name in settings.current().vertices
        if definition is None or must_stay or any(name in operation.inputs for operation in others):
            return None
        values = {node: definition.at(node, second.extents) for node in second.reads if node.detail.array == name}
        repeats = len(values) * second.typical_size > first.typical_size
        is_kept = p.cost([definition.store.value]) > CHEAP_TO_REPEAT or would_round_terms(definition, arrays)
        if None in values.values() or (repeats and is_kept):
            return None

        def rule(node: Expr) -> Expr:
            value = values.get(node)
            return node if value is None else local(value, name, arrays)

        return [
            *others,
            first,
            Loop(label_of([first.label, second.label]), second.extents, second.rewrite(rule).stores),
        ]

    def can_be_applied(self, graph: Any, expr_index: int, sdfg: Any, permissive: bool = False) -> bool:
        try:
            return graph.entry_node(self.array) is None and self._fused(Graph(sdfg)) is not None
        except UnreadableError:
            return False

    def annotates_memlets(self) -> bool:
        return True

    def apply(self, state: Any, sdfg: Any) -> None:
        graph = Graph(sdfg)
        graph.update(needed_for(self._fused(graph) or graph.operations, graph.external))


# DaCe keys transformations by their bare class name, and has some of these names itself.
MapFusion = ElementwiseMapFusion
