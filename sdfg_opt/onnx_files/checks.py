"""Refuses a model that is ill-formed or too large, and brings the others into one form."""

import collections
import graphlib
import itertools
import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import Message  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, defs, helper

from sdfg_opt.errors import FormatError
from sdfg_opt.onnx_files import limits
from sdfg_opt.onnx_files.protos import all_graphs, all_nodes, given, label, quoted, reads, subgraphs

OLDEST_OPSET = 7
_BYTES_PER_NODE = 2**13
"""A function's constants are copied for each call, so their bytes count as nodes too."""
_COMMENTS = ("doc_string", "metadata_props", "producer_name", "producer_version", "value_info")
_REMEDY = "Export the model again."
ONNX_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, ValueError)


def ill_formed(node: NodeProto, problem: str, remedy: str = _REMEDY) -> FormatError:
    return FormatError(f"The ONNX model is ill-formed at {label(node)}: {problem.rstrip('.')}. {remedy}")


def too_large(node: NodeProto, problem: object) -> FormatError:
    return FormatError(f"The ONNX model is too large at {label(node)}: {problem}. Split it, or make that part smaller.")


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def schema_of(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    try:
        return defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    except (defs.SchemaError, KeyError, TypeError):
        return None


def check_size(model: ModelProto) -> None:
    """Counts what the calls of functions will become, without making it."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int] | None] = {}
    too_deep = f"graphs and functions nest deeper than the limit of {limits.DEEPEST_NESTING}"

    def called(node: NodeProto, key: tuple[str, str, str], depth: int) -> tuple[int, int]:
        function = functions[key]
        if any(
            attribute.HasField("g") or attribute.graphs for attribute in (*node.attribute, *function.attribute_proto)
        ):
            raise ill_formed(node, "it passes a graph to a function", "Inline that function with onnx.inliner.")
        if key not in measured:
            measured[key] = None
            count, height = measure(function.node, depth)
            measured[key] = count + function.ByteSize() // _BYTES_PER_NODE, height
        if (found := measured[key]) is None:
            raise ill_formed(node, "its function calls itself")
        # Each node of the body may get a copy of the call's attributes.
        return found[0] * (1 + node.ByteSize() // _BYTES_PER_NODE), found[1]

    def measure(nodes: Iterable[NodeProto], depth: int) -> tuple[int, int]:
        """The number of nodes, and the levels of nesting below these."""
        count = height = 0
        for node in nodes:
            key, graphs = (node.domain, node.op_type, node.overload), list(subgraphs(node))
            if (graphs or key in functions) and depth == limits.DEEPEST_NESTING:
                raise too_large(node, too_deep)
            parts = [called(node, key, depth + 1)] if key in functions else [measure(g.node, depth + 1) for g in graphs]
            count += 1 + sum(inner for inner, _ in parts)
            height = max([height, *(below + 1 for _, below in parts)])
            if depth + height > limits.DEEPEST_NESTING:
                raise too_large(node, too_deep)
            if count > limits.MOST_NODES:
                raise too_large(node, f"it has more nodes than the limit of {limits.MOST_NODES:,}")
        return count, height

    measure(model.graph.node, 0)


def check_sparse_tensors(model: ModelProto) -> None:
    """Check how many elements the sparse tensors have together, before any is made dense."""
    nodes = list(all_nodes(itertools.chain(model.graph.node, *(function.node for function in model.functions))))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    attributes = [
        *(attribute for node in nodes for attribute in node.attribute),
        *(attribute for function in model.functions for attribute in function.attribute_proto),
    ]
    tensors = [
        *(tensor for graph in graphs for tensor in graph.sparse_initializer),
        *(attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor")),
        *(tensor for attribute in attributes for tensor in attribute.sparse_tensors),
    ]
    # One that is too large by itself gets a message with its name.
    dense = sum(min(abs(math.prod(tensor.dims)), limits.MOST_TABLE_ELEMENTS) for tensor in tensors)
    stored = sum(tensor.values.ByteSize() for tensor in tensors)
    if dense > (most := limits.most_elements(stored)):
        raise FormatError(
            f"The ONNX model is too large: its sparse tensors have {dense:,} elements, and the limit is {most:,}. "
            "Store them as dense tensors."
        )


def check_text(message: Message, node: NodeProto | None = None) -> None:
    """Protobuf hands out a name that is not UTF-8 as bytes, and takes none back."""
    node = message if isinstance(message, NodeProto) else node
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in _COMMENTS:
            continue
        value = getattr(message, field.name)
        if isinstance(value, Message) and not message.HasField(field.name):
            continue
        for item in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(item, Message):
                check_text(item, node)
            elif isinstance(item, bytes):
                problem = f"the name {quoted(item)} is not UTF-8"
                raise ill_formed(node, problem) if node else FormatError(f"In the ONNX model, {problem}. {_REMEDY}")


def _check_opsets(model: ModelProto) -> None:
    opsets, newest = opsets_of(model.opset_import), defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise FormatError(
            f"The ONNX model has opset {opsets['']}, and onnx {onnx.__version__} knows {newest}. Upgrade it."
        )
    for node in all_nodes(model.graph.node):
        if node.domain not in opsets:
            raise ill_formed(node, "the model imports no opset for it, as when a file is truncated")
        if not node.domain and opsets[""] < OLDEST_OPSET:
            old, oldest = schema_of(node, opsets), schema_of(node, {"": OLDEST_OPSET})
            if not (old and oldest and old.since_version == oldest.since_version):
                problem = f"it is of opset {opsets['']}, and the oldest that we read is {OLDEST_OPSET}"
                raise ill_formed(node, problem, "Convert the model with onnx.version_converter.")


def _sort(graph: GraphProto, outer: collections.ChainMap[str, Any]) -> None:
    """Puts each node after those that it reads."""
    own, producers = given(graph), {}
    for position, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in own:
                raise ill_formed(node, f"it computes {quoted(name)}, which has a value already")
            producers[name] = position
    visible = outer.new_child(dict.fromkeys(own) | producers)
    for value in graph.output:
        if value.name not in visible:
            raise FormatError(
                f"The ONNX model is ill-formed: no node computes its output {quoted(value.name)}. {_REMEDY}"
            )
    sources = {}
    for position, node in enumerate(graph.node):
        for name in filter(None, node.input):
            if name not in visible:
                raise ill_formed(node, f"it reads {quoted(name)}, which no node computes")
        for inner in subgraphs(node):
            _sort(inner, visible)
        sources[position] = [producers[name] for name in reads(node) if name in producers]
    if all(source < position for position, listed in sources.items() for source in listed):
        return
    try:
        ordered = [graph.node[position] for position in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        first, *others = (graph.node[position] for position in error.args[1][:-1])
        through = f", through {', '.join(map(label, others[:3]))}" if others else ""
        raise ill_formed(first, f"it is in a cycle, and so reads its own result{through}") from None
    copies = GraphProto(node=ordered)
    del graph.node[:]
    graph.node.extend(copies.node)


def _pass_defaults(model: ModelProto) -> None:
    """ONNX's inliner ignores the defaults of a function's attributes, so each call gets them explicitly."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}

    def visit(nodes: Iterable[NodeProto], unset: Set[str]) -> None:
        for node in all_nodes(nodes):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                present = {attribute.name for attribute in node.attribute}
                empty = {attribute.name for attribute in node.attribute if attribute.ref_attr_name in unset}
                if any(default.name in empty for default in function.attribute_proto):
                    problem = "it passes on an attribute that is not set, in place of a default"
                    raise ill_formed(node, problem, "Set it in the outer call.")
                node.attribute.extend(default for default in function.attribute_proto if default.name not in present)
                visit(function.node, set(function.attribute) - (present - empty))

    visit(model.graph.node, set())


def normalize(model: ModelProto) -> ModelProto:
    """A model without functions, with its nodes in order, and with one name for the default domain."""
    for node in all_nodes(itertools.chain(model.graph.node, *(function.node for function in model.functions))):
        if node.domain == "ai.onnx":
            node.domain = ""
    for function in model.functions:
        imported = opsets_of(model.opset_import)
        model.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
    if model.functions:
        _pass_defaults(model)
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except ONNX_ERRORS as error:
            raise FormatError(f"The ONNX model has an ill-formed function: {_printable(error)}. {_REMEDY}") from None
    _check_opsets(model)
    _sort(model.graph, collections.ChainMap())
    return model


def _printable(error: object) -> str:
    return "".join(c if c.isprintable() else "?" for c in str(error).strip().partition("\n")[0][:500])


def check_nodes(model: ModelProto) -> None:
    """Check the inputs, outputs and attributes of each node against the operator's schema."""
    context, opsets = onnx.checker.C.CheckerContext(), opsets_of(model.opset_import)
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    for node in all_nodes(model.graph.node):
        schema = schema_of(node, opsets)
        if schema and not schema.deprecated and not any(subgraphs(node)):
            try:
                onnx.checker.check_node(node, context)
            except ONNX_ERRORS as error:
                raise ill_formed(node, _printable(error)) from None


def check_types(model: ModelProto) -> None:
    """Infers all types and shapes from those of the inputs."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.opset_import[:]
    copy.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets_of(model.opset_import).items())
    copy.ir_version = max(copy.ir_version, 4)
    # Tools that edit a model often leave stale shapes behind, and ONNX Runtime takes no offence at those.
    for graph in all_graphs(copy.graph):
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in copy.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.Clear()
    # ONNX's messages give a node's name, which need not be there or be unique.
    originals = list(all_nodes(model.graph.node))
    for position, node in enumerate(all_nodes(copy.graph.node)):
        node.name = f"<node {position}>"
    try:
        inferred = onnx.shape_inference.infer_shapes(copy, check_type=True, strict_mode=True)
    except ONNX_ERRORS as error:
        _, found, rest = str(error).strip().partition("\n")[0].rpartition("<node ")
        number, _, problem = rest.partition(">):")
        if found and number.isdecimal() and int(number) < len(originals):
            raise ill_formed(originals[int(number)], _printable(problem)) from None
        raise FormatError(f"The ONNX model is ill-typed: {_printable(error)}. {_REMEDY}") from None
    _check_constants(model.graph, inferred.graph)


def _check_constants(graph: GraphProto, inferred: GraphProto) -> None:
    shapes = {value.name: value.type.tensor_type.shape.dim for value in (*inferred.value_info, *inferred.output)}
    constants = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if constants.issuperset(reads(node)):
            constants.update(node.output)
            try:
                for name in node.output:
                    limits.check_constant(math.prod(dim.dim_value for dim in shapes.get(name, ())))
            except limits.LimitError as error:
                raise too_large(node, error) from None
