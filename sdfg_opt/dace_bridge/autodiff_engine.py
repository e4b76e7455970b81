"""DaCe's backward pass generator, with those of its private methods replaced that do not hold for our graphs."""

import abc
import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.scopes import Edge, Node
from sdfg_opt.dace_bridge.workarounds import autodiff, dace
from sdfg_opt.ir.labels import gradient_label
from sdfg_opt.ir.operations import Arrays, dense_like

engine = autodiff()


class _LiveView(dace.sdfg.state.StateSubgraphView):
    """A view of a state that shows only some edges. The engine reverses every edge between the nodes of a view."""

    def __init__(self, state: Any, edges: Collection[Edge]) -> None:
        self._live, self._members = edges, dict.fromkeys(node for edge in edges for node in (edge.src, edge.dst))
        super().__init__(state, [])

    def nodes(self) -> Any:
        return self._members

    def edges(self) -> list[Edge]:
        return list(self._live)

    def in_edges(self, node: Node) -> list[Edge]:
        return [edge for edge in self.graph.in_edges(node) if edge in self._live]

    def out_edges(self, node: Node) -> list[Edge]:
        return [edge for edge in self.graph.out_edges(node) if edge in self._live]

    def memlet_path(self, edge: Edge) -> list[Edge]:
        return self.graph.memlet_path(edge)


class Engine(engine.BackwardPassGenerator, abc.ABC):  # type: ignore[name-defined]
    """Reverses the `live` edges of a state into the SDFG `backward`.

    Every array of the state is assigned once, and each innermost map holds one tasklet.
    """

    def __init__(
        self,
        state: Any,
        live: Collection[Edge],
        arrays: Arrays,
        cotangents: Collection[str],
        needs_gradient: Collection[str],
        backward: Any,
    ) -> None:
        self._forward_state, self.arrays = state, arrays
        self.view = _LiveView(state, live)
        self._values: dict[str, Node] = {}
        nodes = [node for node in self.view.nodes() if isinstance(node, dace.nodes.AccessNode)]
        super().__init__(
            sdfg=state.sdfg,
            given_gradients=[node for node in nodes if node.data in cotangents],
            required_gradients=[node for node in nodes if node.data in needs_gradient],
            backward_sdfg=backward,
        )

    @abc.abstractmethod
    def reverse_tasklet(
        self, node: Node, backward_state: Any, given_gradients: list[str], required_gradients: list[str]
    ) -> Any:
        """Adds the tasklet's gradient to `backward_state`, and returns that node and its `BackwardResult`."""

    def _create_stateviews_mapping(self) -> None:
        """Use the live edges. The engine's own view holds all that feeds an output, with a gradient or not."""
        self.states_view_map[self._forward_state] = self.view

    def _get_node_state(self, node: Node) -> Any:
        return self._forward_state

    def _conditional_tasklet(self, tasklet_node: Node) -> bool:
        """No tasklet is a masked assignment. The engine would take any code with the letters "if" for one."""
        return False

    def _zero_out_gradient(self, *_: Any, **__: Any) -> None:
        """Do nothing, since no array is ever overwritten."""

    def array_grad_name(self, forward_name: str) -> str:
        if forward_name not in self.array_grad_map:
            tensor = dense_like(self.arrays[forward_name])
            self.array_grad_map[forward_name] = self.arrays.declare(f"gradient_{forward_name}", tensor)
        return self.array_grad_map[forward_name]

    def _add_gradient_data_descriptor(self, data_name: str) -> None:
        """Declare a dense gradient. The engine would copy the strides, under which an expanded input overlaps."""
        name = self.array_grad_name(data_name)
        self.backward_sdfg.arrays[name] = scopes.descriptor(self.arrays[name], transient=True)

    def _get_reverse_node(
        self, state: Any, backward_state: Any, node: Node, given_gradients: list[str], required_gradients: list[str]
    ) -> Any:
        if not isinstance(node, dace.nodes.Tasklet):
            return super()._get_reverse_node(state, backward_state, node, given_gradients, required_gradients)
        return self.reverse_tasklet(node, backward_state, given_gradients, required_gradients)

    def _connect_forward_inputs(
        self, state: Any, backward_state: Any, forward_node: Node, backward_node: Node, required_inputs: Collection[str]
    ) -> None:
        """Feed a gradient tasklet from the arrays that the forward one read. What is saved is decided later."""
        if not isinstance(forward_node, dace.nodes.Tasklet):
            return
        for leaf in (edge for edge in state.in_edges(forward_node) if edge.dst_conn in required_inputs):
            name = leaf.data.data
            if name not in self._values:
                self._values[name] = backward_state.add_access(name)
                self.backward_sdfg.arrays[name] = scopes.descriptor(self.arrays[name], transient=False)
            source, port = self._values[name], None
            for edge in state.memlet_path(leaf)[:-1]:
                entry = self.reverse_map[state.exit_node(edge.dst)]
                if entry.add_scope_connectors(f"value_{name}"):
                    backward_state.add_edge(
                        source, port, entry, f"IN_value_{name}", scopes.whole_memlet(name, self.arrays)
                    )
                source, port = entry, f"OUT_value_{name}"
            backward_state.add_edge(source, port, backward_node, leaf.dst_conn, copy.deepcopy(leaf.data))

    def reverse(self) -> None:
        self.backward()
        (state,) = self.backward_sdfg.nodes()
        for node in state.nodes():
            if isinstance(node, dace.nodes.MapEntry):
                node.map.label = gradient_label(node.map.label)
                for name in list(_unused_connectors(state, node)):
                    node.remove_in_connector(f"IN_{name}")
                    node.remove_out_connector(f"OUT_{name}")
            elif isinstance(node, dace.nodes.AccessNode):
                node.setzero = False


def _unused_connectors(state: Any, entry: Node) -> Iterator[str]:
    """A map's connectors without an edge. The engine makes one for each result, with a gradient or not."""
    used: Sequence[str] = [edge.dst_conn for edge in state.in_edges(entry)]
    return (name[3:] for name in entry.in_connectors if name not in used)
