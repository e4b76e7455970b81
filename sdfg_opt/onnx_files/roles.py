"""Finds the inputs and initializers that must be known while tracing, and those that are weights."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Set

from sdfg_opt.onnx_files.graph import Node, OnnxGraph
from sdfg_opt.onnx_files.protos import reads

Edges = Mapping[str, list[str]]


def _flows(node: Node) -> Iterator[tuple[str, str]]:
    """Pairs of a result and a value from whose contents it is computed. Steering is no such flow."""
    operator, inputs = node.operator, list(node.inputs)
    if operator is None:
        yield from ((output, name) for output in node.outputs for name in reads(node.proto))
    elif node.op == "If":
        yield from (pair for graph in node.graphs for pair in zip(node.outputs, graph.outputs, strict=False))
    elif node.op in ("Loop", "Scan") and node.graphs:
        body, skipped = node.graphs[0], 2 * (node.op == "Loop")
        given = inputs[len(inputs) - len(body.inputs) + skipped :]
        states = len(given) - node.attributes.get("num_scan_inputs", 0)
        results = body.outputs[skipped // 2 :]
        yield from zip(body.inputs[skipped:], given, strict=False)
        yield from zip(body.inputs[skipped:][:states], results, strict=False)
        yield from zip(node.outputs, results, strict=False)
        yield from zip(node.outputs[:states], given, strict=False)
    elif node.op not in ("Shape", "Size"):
        sources = [name for at, name in enumerate(inputs) if at not in operator.by_value]
        captured = reads(node.proto)[sum(map(bool, inputs)) :]
        yield from itertools.product(node.outputs, sources[:1] if node.op == "CastLike" else [*sources, *captured])


def _reached(starts: Iterable[str], edges: Edges) -> set[str]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found - {""}


class Roles:
    def __init__(self, graph: OnnxGraph) -> None:
        self._sources: dict[str, list[str]] = collections.defaultdict(list)
        self._results: dict[str, list[str]] = collections.defaultdict(list)
        weighted: dict[str, list[str]] = collections.defaultdict(list)
        self._steering: set[str] = set()
        self._lacking: set[str] = set()
        stored = {name for inner in graph.graphs() for name in inner.initializers}
        for node in graph.all_nodes():
            if node.op in ("Identity", "Cast") and node.inputs[0] in stored:
                stored.update(node.outputs)
            operator, listed = node.operator, list(enumerate(node.inputs))
            # A bound or an exponent that is computed has weights behind it like any other value.
            fixed = {name for at, name in listed if operator and at in operator.fixed and name in stored}
            fixed -= {name for at, name in listed if operator and at not in operator.fixed}
            for result, source in _flows(node):
                if result and source:
                    self._sources[result].append(source)
                    self._results[source].append(result)
                    weighted[result] += [] if source in fixed else [source]
            self._steering.update(name for at, name in listed if operator and at in operator.by_value)
            if node.op == "Loop" and any(node.inputs[1:2]):
                self._steering.update(name for body in node.graphs for name in body.outputs[:1])
            if operator is None:
                self._lacking.update(node.outputs)
        self.data = _reached(graph.outputs, self._sources)
        """The values whose contents reach an output other than by steering."""
        self.weights = _reached(graph.outputs, weighted)
        """Those of them that it makes sense to train."""

    def steering(self, unknowable: Set[str]) -> set[str]:
        """What shapes, axes and conditions are computed from, where they follow from nothing in `unknowable`."""
        return _reached(self._steering - _reached({*unknowable, *self._lacking}, self._results), self._sources)
