"""Replaces library nodes by maps."""

import dataclasses
from collections.abc import Iterable

from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.operations import Arrays, Call, Operation


def expanded(operations: Iterable[Operation], arrays: Arrays, pure: bool = False) -> list[Operation]:
    found: list[Operation] = []
    for operation in operations:
        parts = None
        if isinstance(operation, Call) and (
            pure or operation.pure or operation.operator.is_generated(operation, arrays)
        ):
            parts = operation.operator.expand(operation, arrays)
        if parts is None:
            found.append(operation)
        else:
            assert isinstance(operation, Call)
            marked = (dataclasses.replace(p, pure=operation.pure) if isinstance(p, Call) else p for p in parts)
            found += expanded(marked, arrays, pure)
    return found


@editing
def expand_pure(graph: Graph) -> list[Operation]:
    """Replace every library node that has a pure implementation by its maps, matrix products included."""
    return expanded(graph.operations, graph.arrays, pure=True)


@editing
def expand_default(graph: Graph) -> list[Operation]:
    """As `expand_pure`, but a node that a library runs faster stays unless its `implementation` is "pure". Until
    autodiff is done, so does one whose gradient rule gives better maps than its own maps would.
    """
    return expanded(graph.operations, graph.arrays)
