"""Replaces library nodes by maps."""

import dataclasses
from collections.abc import Iterable

from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.operations import Arrays, Call, Operation


def expanded(operations: Iterable[Operation], arrays: Arrays, pure: bool = False) -> list[Operation]:
    """The operations with their calls expanded recursively: those that run as generated code, or with `pure` all that
    can be.
    """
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
    """Replace library nodes by maps, except those that a library runs faster.

    A node whose `implementation` is "pure" is always expanded. Until autodiff is done, a node also stays if its
    gradient rule gives better maps than differentiating its own maps would.
    """
    return expanded(graph.operations, graph.arrays)
