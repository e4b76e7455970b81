"""Finds the vertices of a call: the tensors that the caller holds afterwards, and that feed one of its results."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from sdfg_opt.tracing import functionalization
from sdfg_opt.tracing.functionalization import Alias
from sdfg_opt.tracing.trace import Value
from sdfg_opt.tracing.trace_builder import TraceBuilder
from sdfg_opt.tracing.traversal import values_in


def _replaced(argument: Any, values: Mapping[str, Value]) -> Any:
    if isinstance(argument, tuple):
        return tuple(_replaced(item, values) for item in argument)
    return values.get(argument.name, argument) if isinstance(argument, Value) else argument


def _read_views_through(builder: TraceBuilder, root: Alias) -> None:
    """Make the readers of a view that was written to take it from `root` again, as autograd does.

    The trace hands them the written value itself, by which their gradient would bypass the root.
    """
    written = (view for view in root.memory.written_views if view.version == root.version)
    views = {view.value.name: view for view in written if view.value != root.value}
    if not views:
        return
    after = next(at + 1 for at, call in enumerate(builder.calls) if root.value in call.results)
    later = builder.calls[after:]
    del builder.calls[after:]
    for view in views.values():
        view.version = -1
    read = dict.fromkeys(value.name for call in later for value in values_in(call.arguments) if value.name in views)
    again = {name: functionalization.read(builder, views[name]) for name in read}
    for call in later:
        arguments = {name: _replaced(argument, again) for name, argument in call.arguments.items()}
        builder.calls.append(dataclasses.replace(call, arguments=arguments))


def find(builder: TraceBuilder, roots: list[Alias], views: Iterable[Alias]) -> list[Alias]:
    """Those of the differentiable outputs and the returned views that a gradient flows through, earliest first."""
    for root in roots:
        _read_views_through(builder, root)
    held = {alias.value.name: alias for alias in (*roots, *views) if alias.version == alias.memory.version}
    outputs, operands, vertices = {root.value.name for root in roots}, set[str](), []
    for call in reversed(builder.calls):
        results = [value.name for value in values_in(call.results)]
        vertices += [held[name] for name in results if name in held and name in operands]
        if any(name in outputs or name in operands for name in results):
            operands.update(value.name for value in values_in(call.arguments) if builder.carries_gradient(value))
    return vertices[::-1]
