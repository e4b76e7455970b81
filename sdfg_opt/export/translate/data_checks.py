"""Makes sure that the checks on a tensor's contents run, such as that of an index against a size.

A kernel checks an element as it computes it. Dead code is removed, though, and fusion computes only the elements that
are read. So a checked result that may not be read whole is handed to a step that does nothing with it.
"""

from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.export.model import Node, ValueType
from sdfg_opt.export.translate.emitter import Emitter, Ref
from sdfg_opt.export.translate.opaque import call_torch

# These may leave out elements of an operand. The first group does so only with its first.
_SELECTING = ("Gather", "GatherElements", "GatherND")
_PARTIAL = (
    "Slice",
    "Diagonal",
    "Windows",
    "Pad",
    "Interpolate",
    "ScatterElements",
    "ScatterND",
    "Conv",
    "ConvTranspose",
)


def _read_whole(
    node: Node, types: Mapping[str, ValueType], whole: Collection[str], constants: Mapping[str, object]
) -> Sequence[str]:
    """The inputs of a live node whose elements are all computed, given that those of the `whole` values are."""
    outputs = [name for name in node.outputs if name]
    if node.op == "Call":
        return node.inputs
    if any(0 in types[name].shape for name in outputs):
        return ()
    if not all(name in whole for name in outputs):
        # A product is never narrowed to the part that is read, unless it is elementwise.
        return node.inputs[:2] if node.op in ("MatMul", "Gemm") and types[node.inputs[0]].shape[-1] != 1 else ()
    if node.op in _PARTIAL or "Pool" in node.op:
        return ()
    if node.op == "Where" and node.inputs[0] in constants:
        return ()
    if node.op == "Pow" and constants.get(node.inputs[1], [1]) in (None, [0]):
        return ()
    return node.inputs[node.op in _SELECTING :]


def keep_checks(g: Emitter, live: Sequence[Node], outputs: Collection[str], checked: Sequence[tuple[Ref, str]]) -> None:
    """Emits a step for each `checked` value, with its source line, that the `live` nodes may not compute whole."""
    constants: dict[str, object] = {}
    for node in live:
        if node.op != "Call" and all(name in constants for name in node.inputs if name):
            constants.update(dict.fromkeys(node.outputs, node.attributes["value"] if node.op == "Constant" else None))
    whole = set(outputs)
    for node in reversed(live):
        whole.update(node.outputs if node.op == "Call" else ())
        whole.update(_read_whole(node, g.types, whole, constants))
    for ref, g.location in checked:
        if ref.name not in whole:
            call_torch(g, "aten.alias.default", {"self": ref}, [], random=True)
