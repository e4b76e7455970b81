"""Our gradient rules for tasklets and library nodes, in the form that DaCe's engine calls."""

from collections.abc import Collection
from typing import Any

from sdfg_opt.autodiff.activity import Activity
from sdfg_opt.dace_bridge import tasklet_code
from sdfg_opt.dace_bridge.autodiff_engine import Engine, engine
from sdfg_opt.dace_bridge.graph import OperatorNode
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import Assignment
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir.expr import Access, read, walk
from sdfg_opt.ir.operations import Arrays, Call, Operation, Operator
from sdfg_opt.ir.primitives import backpropagate


class Reversal(Operator):
    """Stands for a library node's gradient until the engine is done; then the node's own rule takes its place."""

    @property
    def is_library_call(self) -> bool:
        return False

    def expand(self, call: Call, arrays: Arrays) -> list[Operation]:
        about = self.attributes
        inputs, outputs = map(tuple, about["arrays"])
        forward = Call(Operator.kinds[about["kind"]](self.name, about["encoded"]), inputs, outputs)
        cotangents, needs_gradient = (
            dict(zip(about[key], names, strict=True))
            for key, names in (("cotangents", call.inputs), ("needs_gradient", call.outputs))
        )
        return forward.operator.reverse(forward, cotangents, needs_gradient, arrays)


@dace.registry.autoregister_params(node_type=OperatorNode, name="sdfg_opt")
class OperatorNodeGradient(engine.BackwardImplementation):
    @staticmethod
    def backward(forward_node: Node, context: Any, given_gradients: list[str], required_gradients: list[str]) -> Any:
        state = context.forward_state
        inputs = {int(edge.dst_conn[2:]): edge.data.data for edge in state.in_edges(forward_node)}
        outputs = {int(edge.src_conn[3:]): edge.data.data for edge in state.out_edges(forward_node)}
        cotangents = {name: f"in{position}" for position, name in enumerate(given_gradients)}
        needs_gradient = {name: f"out{position}" for position, name in enumerate(required_gradients)}
        operator = Reversal.of(
            forward_node.name,
            kind=forward_node.kind,
            encoded=forward_node.attributes,
            arrays=[[side[position] for position in sorted(side)] for side in (inputs, outputs)],
            cotangents=[int(name[3:]) for name in cotangents],
            needs_gradient=[int(name[2:]) for name in needs_gradient],
        )
        node = OperatorNode.of(operator, cotangents.values(), needs_gradient.values())
        context.backward_state.add_node(node)
        return node, engine.BackwardResult(required_grad_names=needs_gradient, given_grad_names=cotangents)


class Generator(Engine):
    """Reverses the edges that a gradient flows along, and differentiates tasklets by our primitives' rules."""

    def __init__(
        self,
        activity: Activity,
        arrays: Arrays,
        cotangents: Collection[str],
        needs_gradient: Collection[str],
        cuts: Collection[str],
        backward: Any,
    ) -> None:
        self.activity = activity
        super().__init__(
            activity.state,
            activity.live_edges(cotangents, needs_gradient, cuts),
            arrays,
            cotangents,
            needs_gradient,
            backward,
        )

    def reverse_tasklet(
        self, node: Node, backward_state: Any, given_gradients: list[str], required_gradients: list[str]
    ) -> Any:
        stores, connectors, _ = self.activity.tasklets[node]
        cotangents = {name: f"{name}_gradient" for name in given_gradients}
        needs_gradient = {name: f"{name}_gradient" for name in required_gradients}
        seeds, names = [], dict(connectors)
        for edge in self.view.out_edges(node):
            store = stores[edge]
            seed = read(
                Access(self.array_grad_name(store.array), store.target.index), store.value.dtype, store.positions
            )
            names[seed] = cotangents[edge.src_conn]
            seeds.append((store.value, seed))
        wanted = {value: needs_gradient[name] for value, name in connectors.items() if name in needs_gradient}
        gradients = backpropagate(seeds, wanted)
        outputs = {name: Assignment(gradients[value], value.args) for value, name in wanted.items()}
        used = walk(root for output in outputs.values() for root in (*output.positions, output.value))
        inputs = dict.fromkeys([*cotangents.values(), *(names[value] for value in used if value.op == "read")])
        code = tasklet_code.to_python(outputs, names)
        tasklet = backward_state.add_tasklet(f"{node.label}_gradient", inputs, dict.fromkeys(outputs), code)
        return tasklet, engine.BackwardResult(required_grad_names=needs_gradient, given_grad_names=cotangents)
