"""What the backward pass gets from the forward pass, and what it computes again."""

from collections.abc import Iterable, Iterator, Mapping

from sdfg_opt.dace_bridge.graph import plain_loops
from sdfg_opt.guards.keys import dtype_name
from sdfg_opt.ir import expr
from sdfg_opt.ir.labels import Origin, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Loop, Operation
from sdfg_opt.ir.primitives import PRIMITIVES
from sdfg_opt.runtime.executor import Layout
from sdfg_opt.tools.explanation.kernels import PassKernels, held_bytes
from sdfg_opt.tools.explanation.observer import BuildNotes, PassNotes, Snapshot
from sdfg_opt.tools.explanation.records import Kernel, Recomputed, Saved
from sdfg_opt.transformations.recomputation import recomputing, value_keys

_REDUCTIONS = {"add": "sum", "mul": "product"}
_PLAIN_NAMES = {"exp_of_non_positive": "exp"}


def saved_tensors(
    build: BuildNotes, kernels: PassKernels, layouts: Mapping[str, Layout], records: Iterable[Kernel]
) -> Iterator[Saved]:
    """An intermediate is named after the work of the kernel among `records` that writes it."""
    artifact, work = build.artifacts["forward"], {record.id: record.work for record in records}
    inputs = dict(zip(artifact.plan.inputs, build.model.inputs, strict=False))
    for array in artifact.interface.saved:
        layout, kernel = layouts[array], kernels.maker_of(array)
        if array in inputs:
            name, kind = inputs[array], "parameter" if inputs[array] in build.model.parameters else "input"
        else:
            name = f"result of {work[kernel]}" if kernel else array
            kind = "intermediate" if array in artifact.interface.intermediates else "output"
        yield Saved(name, kind, f"{dtype_name(layout.dtype)}{list(layout.shape)}", held_bytes(layout), kernel)


def _when_decided(notes: PassNotes) -> Snapshot:
    return [snapshot for snapshot in notes.snapshots if snapshot.decides_saving][-1]


def _is_copy(operation: Operation) -> bool:
    """Whether an operation of the backward graph is a copy of a forward one."""
    return any(not is_gradient for _, is_gradient in origins_of(operation.label))


def recomputed_work(build: BuildNotes) -> list[Recomputed]:
    """List the forward work that the backward pass recomputes: the expressions that both graphs have over the same
    range.
    """
    forward, backward = _when_decided(build.forward), _when_decided(build.backward)
    first, second = plain_loops(forward.operations), plain_loops(backward.operations)
    again = {key for loop in second if isinstance(loop, Loop) for key in value_keys(loop).values()}
    rewritten = {name for operation in second if _is_copy(operation) for name in operation.outputs}
    # With loads in place of the saved values, as the backward graph has them.
    saved = build.artifacts["forward"].interface.saved
    found: dict[frozenset[Origin], Recomputed] = {}
    for operation in recomputing(first, first, saved, Arrays(forward.arrays)):
        work = []
        if isinstance(operation, Loop):
            keys = value_keys(operation)
            nodes = [node for node in expr.walk(operation.roots) if node.op in PRIMITIVES and keys[node] in again]
            work = [_PLAIN_NAMES.get(node.op, node.op) for node in nodes if PRIMITIVES[node.op].cost]
            combines = (store.combine for store in operation.stores if store.combine and store.array in rewritten)
            work += [_REDUCTIONS.get(combine, combine) for combine in combines]
        elif isinstance(operation, Call) and rewritten.intersection(operation.outputs):
            work = [str(operation.label)]
        if work:
            sources = build.sources(operation.label, only_behind_gradients=True)
            found.setdefault(origins_of(operation.label), Recomputed([], sources)).work.extend(work)
    return list(found.values())
