"""Which edges of a graph a gradient flows along."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.graph import OperatorNode
from sdfg_opt.dace_bridge.scopes import Edge
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.operations import Arrays, postorder
from sdfg_opt.ir.primitives import differentiable_reads


def _refusal(label: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"`{label}` cannot be differentiated: {reason}. Make that change in a post-autodiff hook.")


class Activity:
    """For each edge that leaves a tasklet or a library node, the edges into that node which its gradient reaches."""

    def __init__(self, state: Any, arrays: Arrays) -> None:
        self.state = state
        self.sources: dict[Edge, list[Edge]] = {}
        self.tasklets: dict[Any, Any] = {}
        self._obstacles: dict[Edge, UnsupportedError] = {}
        top = state.scope_dict()
        for node in (node for node in state.nodes() if isinstance(node, dace.nodes.CodeNode)):
            floats = [e for e in state.all_edges(node) if e.data.data and arrays[e.data.data].dtype in dtypes.FLOATS]
            entering = [edge for edge in floats if edge.dst is node]
            self.sources.update({edge: entering for edge in floats if edge.src is node})
            try:
                if isinstance(node, OperatorNode):
                    self._add_call(node, [edge for edge in floats if edge.src is node], entering)
                else:
                    self._add_tasklet(node, entering, arrays, top)
            except UnreadableError as error:
                self._obstacles.update({edge: _refusal(node.label, str(error)) for edge in floats if edge.src is node})

    def _add_call(self, node: OperatorNode, leaving: list[Edge], entering: list[Edge]) -> None:
        for edge in leaving:
            if (reached := node.operator.gradient_reaches(int(edge.src_conn[3:]))) is not None:
                self.sources[edge] = [source for source in entering if int(source.dst_conn[2:]) in reached]

    def _add_tasklet(self, node: Any, entering: list[Edge], arrays: Arrays, top: Mapping[Any, Any]) -> None:
        if not isinstance(node, dace.nodes.Tasklet):
            raise UnreadableError(f"it is a {type(node).__name__}")
        paths = (self.state.memlet_path(edge) for edge in self.state.all_edges(node) if edge.data.data)
        if any(top[end] is not None for path in paths for end in {path[0].src, path[-1].dst} - {node}):
            raise UnreadableError("its map holds arrays of its own")
        stores, connectors, _ = self.tasklets[node] = scopes.read_tasklet(self.state, node, arrays)
        for edge, store in stores.items():
            reached = [connectors[read] for read in differentiable_reads(store.value)]
            if reached and store.combine not in (None, "add"):
                raise UnreadableError("it reduces by something other than a sum")
            if len(set(connectors.values())) < len(connectors):
                raise UnreadableError("it reads several elements through one connector")
            self.sources[edge] = [source for source in entering if source.dst_conn in reached]

    def links(self, downstream: bool) -> dict[str, list[str]]:
        """For each array, those that a gradient comes from if `downstream`, and otherwise those that it goes to."""
        links: dict[str, list[str]] = {}
        for edge, sources in self.sources.items():
            for source in sources:
                here, there = (source, edge) if downstream else (edge, source)
                links.setdefault(here.data.data, []).append(there.data.data)
        return links

    def _reachable(self, start: Iterable[str], downstream: bool, ends: Collection[str] = ()) -> set[str]:
        links = self.links(downstream)
        return set(postorder(list(start), lambda name: () if name in ends else links.get(name, ())))

    def influenced_by(self, inputs: Collection[str]) -> set[str]:
        return self._reachable(inputs, downstream=True)

    def live_edges(
        self, cotangents: Collection[str], needs_gradient: Collection[str], cuts: Collection[str]
    ) -> dict[Edge, None]:
        """All edges, through the maps too, from an array that needs a gradient to one that has a cotangent.

        The arrays in `cuts` count as inputs.
        """
        active, useful = self.influenced_by(needs_gradient), self._reachable(cotangents, False, cuts) - set(cuts)
        live: dict[Edge, None] = {}
        for edge, sources in self.sources.items():
            sources = [source for source in sources if source.data.data in active]
            if sources and edge.data.data in useful:
                if edge in self._obstacles:
                    raise self._obstacles[edge]
                live.update((step, None) for leaf in (edge, *sources) for step in self.state.memlet_path(leaf))
        return live
