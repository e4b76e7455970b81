"""Fuses two tasklets inside a map."""

from typing import Any

from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir.expr import Expr


@dace.properties.make_properties
class ScalarTaskletFusion(dace.transformation.SingleStateTransformation):
    """Moves a tasklet's code into the tasklets that read its result, and removes the scalar between them.

    Autodiff then derives one expression, with no intermediate to save. It refuses a map that holds anything but Python
    tasklets over the scalar primitives.
    """

    first = dace.transformation.PatternNode(dace.nodes.Tasklet)
    scalar = dace.transformation.PatternNode(dace.nodes.AccessNode)
    second = dace.transformation.PatternNode(dace.nodes.Tasklet)

    @classmethod
    def expressions(cls) -> list[Any]:
        path = dace.sdfg.utils.node_path_graph
        return [path(cls.first, cls.scalar, cls.second), path(cls.first, cls.second)]

    def can_be_applied(self, graph: Any, expr_index: int, sdfg: Any, permissive: bool = False) -> bool:
        entry = graph.entry_node(self.first)
        return entry is not None and scopes.body_of(graph, entry) is not None

    def annotates_memlets(self) -> bool:
        return True

    def apply(self, state: Any, sdfg: Any) -> None:
        name = state.edges_between(self.first, self.second if self.expr_index else self.scalar)[0].data.data

        def rule(node: Expr) -> Expr:
            return scopes.without_locals(node) if node.op == "local" and node.detail[0] == name else node

        scopes.rewrite_body(state, state.entry_node(self.first), rule)


TaskletFusion = ScalarTaskletFusion
