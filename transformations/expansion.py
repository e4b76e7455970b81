"""Replaces library nodes by maps."""

import dataclasses
from collections.abc import Iterable
from typing import TypeGuard

from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.operations import Arrays, Call, Operation, is_recurrence
from sdfg_opt.ir.recurrences import Equations


def _is_due(operation: Operation, arrays: Arrays, pure: bool) -> TypeGuard[Call]:
    return isinstance(operation, Call) and (
        pure or operation.pure or operation.operator.is_generated(operation, arrays)
    )


def expanded(operations: Iterable[Operation], arrays: Arrays, pure: bool = False) -> list[Operation]:
    """The operations with their calls expanded recursively: those that run as generated code, or with `pure` all that
    can be.
    """
    found: list[Operation] = []
    for operation in operations:
        parts = None
        if _is_due(operation, arrays, pure):
            parts = operation.operator.expand(operation, arrays)
        if is_recurrence(operation) and any(_is_due(part, arrays, pure) for part in operation.body):
            equations = Equations.of(operation, arrays)
            inside = expanded(equations.operations, arrays, pure)
            found += dataclasses.replace(equations, operations=inside).solved(arrays)
        elif parts is None:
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
