"""Ways around ONNX's messages."""

from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

_LONGEST_NAME = 100


def quoted(name: str | bytes) -> str:
    """A name from a file, fit for a message: of bounded length, and without control characters."""
    return repr(name[:_LONGEST_NAME]) + ("..." if len(name) > _LONGEST_NAME else "")


def label(node: NodeProto) -> str:
    """Many nodes have no name, but their first output has."""
    output = next(filter(None, node.output), "")
    op = quoted(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)[1:].removesuffix("'")
    return f"node {quoted(node.name)} ({op})" if node.name else f"the {op} node that computes {quoted(output)}"


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH and attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in all_nodes(graph.node):
        yield from subgraphs(node)


def given(graph: GraphProto) -> set[str]:
    """The names that a graph defines ahead of its nodes."""
    sparse = (tensor.values.name for tensor in graph.sparse_initializer)
    return {*(value.name for value in graph.input), *(tensor.name for tensor in graph.initializer), *sparse}


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around it."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own = given(graph).union(*(inner.output for inner in graph.node))
        wanted = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in wanted if name not in own]
    return names
