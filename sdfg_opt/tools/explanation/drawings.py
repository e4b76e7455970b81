"""Reduces each stage's graph to its top-level nodes and edges, which the report's page draws."""

from collections.abc import Iterator

from sdfg_opt.ir.operations import Alias, Call, Loop, Operation, Scope, by_array, is_tiled, loops_in, postorder
from sdfg_opt.tools.explanation.observer import BuildNotes, Snapshot
from sdfg_opt.tools.explanation.records import Drawing, GraphNode


def _kind(operation: Operation) -> str:
    if isinstance(operation, Call):
        return "view" if isinstance(operation.operator, Alias) else "library"
    if is_tiled(operation):
        return "tiles"
    return {Loop: "map", Scope: "rows"}.get(type(operation), "other")


def _nodes(build: BuildNotes, snapshot: Snapshot) -> Iterator[GraphNode]:
    writers = by_array(snapshot.operations, "outputs")
    before = {
        operation: list(
            dict.fromkeys(w for name in operation.inputs for w in writers.get(name, ()) if w is not operation)
        )
        for operation in snapshot.operations
    }
    depth: dict[Operation, int] = {}
    for operation in snapshot.operations:
        depth[operation] = 1 + max((depth[other] for other in before[operation]), default=0)
    # Each node comes just before it is needed, which keeps edges short.
    awaited = {other for others in before.values() for other in others}
    ends = sorted((operation for operation in before if operation not in awaited), key=depth.__getitem__)
    order = postorder(ends, lambda operation: sorted(before[operation], key=lambda other: -depth[other]))
    position = {operation: at for at, operation in enumerate(order)}
    for operation in order:
        types = (snapshot.arrays[name] for name in operation.outputs)
        writes = ", ".join(f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]" for tensor in types)
        if widths := [loop.lanes.width for loop in loops_in(operation) if loop.lanes]:
            writes += f" in vectors of {widths[0]}"
        yield GraphNode(
            name=str(operation.label),
            kind=_kind(operation),
            parents=tuple(position[other] for other in before[operation]),
            reads=", ".join(name.rpartition("_")[0] or name for name in operation.inputs if name not in writers),
            writes=writes,
            lines="\n".join(line for line in build.sources(operation.label) if line),
        )


def drawings_of(build: BuildNotes, module: str) -> Iterator[Drawing]:
    for direction, notes in (("forward", build.forward), ("backward", build.backward)):
        for snapshot in notes.snapshots if direction in build.artifacts else ():
            yield Drawing(module, snapshot.stage, direction, tuple(_nodes(build, snapshot)))
