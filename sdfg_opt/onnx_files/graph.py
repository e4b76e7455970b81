"""ONNX's nodes and graphs in the form that the interpreter steps through."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, helper

from sdfg_opt.onnx_files import arrays, protos
from sdfg_opt.onnx_files.checks import schema_of
from sdfg_opt.onnx_files.operators.registry import NEWEST_OPSET, OPERATORS, Operator
from sdfg_opt.onnx_files.values import Known


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    proto: NodeProto
    opsets: Mapping[str, int]
    op: str
    """Empty for one that we lack."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    used: tuple[bool, ...]
    """For each output, whether anything reads it."""
    attributes: dict[str, Any]

    @property
    def operator(self) -> Operator | None:
        return OPERATORS.get(self.op)

    @property
    def graphs(self) -> list["OnnxGraph"]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]


@dataclasses.dataclass(frozen=True, eq=False)
class OnnxGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    output_types: tuple[TypeProto, ...]
    initializers: dict[str, Known | str]
    """Each is a constant, or the name of the module's parameter or buffer."""
    nodes: tuple[Node, ...]
    """Only those that the outputs need."""

    def graphs(self) -> Iterator["OnnxGraph"]:
        """Itself and all within it."""
        yield self
        for node in self.nodes:
            for inner in node.graphs:
                yield from inner.graphs()

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs() for node in graph.nodes)


Graph = OnnxGraph
"""The name in pickles from version 0.1.0."""


def _op(node: NodeProto, opsets: Mapping[str, int]) -> str:
    schema = schema_of(node, opsets)
    known = schema and not node.domain and schema.since_version <= NEWEST_OPSET and node.op_type in OPERATORS
    return node.op_type if known else ""


def _whole(node: NodeProto, producers: Mapping[str, NodeProto]) -> NodeProto:
    """The logarithm of a sum of exponentials becomes one node, which neither overflows nor loses the small terms."""
    total = producers.get(node.input[0]) if (node.domain, node.op_type) == ("", "Log") else None
    terms = producers.get(total.input[0]) if total and (total.domain, total.op_type) == ("", "ReduceSum") else None
    if not (total and terms and (terms.domain, terms.op_type) == ("", "Exp")):
        return node
    inputs = [terms.input[0], *total.input[1:]]
    return NodeProto(
        name=node.name, op_type="ReduceLogSumExp", input=inputs, output=node.output, attribute=total.attribute
    )


class Parser:
    def __init__(self, opsets: Mapping[str, int], stored: Sequence[Known] = ()) -> None:
        """`stored` has the tensors that were taken out of the model. The rest of each holds its position there."""
        self._opsets, self._stored = opsets, stored

    def _tensor(self, tensor: Any, node: NodeProto | None = None) -> Known:
        if self._stored and node is None:
            return self._stored[int(tensor.doc_string)]
        return Known.of(arrays.read(tensor, f"a tensor of {protos.label(node)}" if node else "an initializer"))

    def _attribute(self, attribute: AttributeProto, node: NodeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._tensor(value, node)
            case AttributeProto.GRAPH:
                return self.graph(value)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
        return value

    def nodes(self, nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[Node, ...]:
        needed, live = set(outputs), []
        producers = {name: node for node in nodes for name in node.output}
        for node in (_whole(node, producers) for node in reversed(nodes)):
            used = tuple(bool(name) and name in needed for name in node.output)
            if any(used):
                needed.update(protos.reads(node))
                op = _op(node, self._opsets)
                attributes = {entry.name: self._attribute(entry, node) for entry in node.attribute} if op else {}
                live.append(Node(node, self._opsets, op, tuple(node.input), tuple(node.output), used, attributes))
        return tuple(reversed(live))

    def graph(self, graph: GraphProto) -> OnnxGraph:
        outputs = tuple(value.name for value in graph.output)
        return OnnxGraph(
            inputs=tuple(value.name for value in graph.input),
            outputs=outputs,
            output_types=tuple(value.type for value in graph.output),
            initializers={tensor.name: self._tensor(tensor) for tensor in graph.initializer},
            nodes=self.nodes(graph.node, outputs),
        )
