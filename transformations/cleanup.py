"""Removes dead code and common subexpressions."""

from collections.abc import Hashable

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Call, Foreign, Loop, Operation, map_loops, needed_for, renamed, store_counts


def without_gradient_rules(node: Expr) -> Expr:
    return node.args[0] if node.op in ("stop_gradient", "with_gradient") else node


@editing
def clean(graph: Graph) -> list[Operation]:
    """Eliminate dead code and duplicate operations.

    After autodiff, also strip the markers that only steer gradients.
    """
    operations = graph.operations
    if settings.current().differentiated:
        operations = [map_loops(op, lambda loop: loop.rewrite(without_gradient_rules)) for op in operations]
    operations = needed_for(operations, graph.external)
    writes = store_counts(operations)
    pinned = graph.external.union(*(op.inputs for op in operations if isinstance(op, Foreign)))
    first: dict[Hashable, str] = {}
    same: dict[str, str] = {}

    def note(name: str, definition: Hashable) -> None:
        if writes[name] == 1 and name not in settings.current().vertices:
            original = first.setdefault((definition, graph.arrays[name]), name)
            if original != name and name not in pinned:
                same[name] = original

    result = []
    for operation in operations:
        if not same.keys().isdisjoint(operation.inputs):
            operation = renamed(operation, same)
        if isinstance(operation, Loop):
            for store in operation.stores:
                note(store.array, (tuple(operation.extents.items()), store.target.index, store.roots, store.combine))
        elif isinstance(operation, Call) and not operation.operator.is_random:
            for position, name in enumerate(operation.outputs):
                note(name, (operation.operator, operation.inputs, position))
        result.append(operation)
    return needed_for(result, graph.external)
