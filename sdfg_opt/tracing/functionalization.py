"""Turns writes to shared memory into values that are assigned once.

Tensors that share memory form a tree of views. A write goes up to the root as scatters and inverse views, and the
other views are taken again when they are next read.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import schemas
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import Call, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder

_SCATTERED = ("slice", "select", "split", "split_with_sizes", "unbind", "diagonal")
_RESHAPES = ("aten.view.default", "aten._reshape_alias.default")


@dataclasses.dataclass(frozen=True)
class View:
    """How a tensor is taken from the one whose memory it shares."""

    operator: OpOverload
    call: Call | None
    """None if the view shows its parent unchanged."""
    index: int
    """Which of the call's results it is."""
    cuts_gradient: bool
    """Whether it is detached, or was taken with gradients off."""


@dataclasses.dataclass(eq=False)
class Memory:
    """The storage that a tree of views shares, with counts of the writes to it."""

    version: int = 0
    declared_writes: int = 0
    had_history: bool = False
    """Whether autograd has recorded a write."""
    written_views: "list[Alias]" = dataclasses.field(default_factory=list)
    """The views that the last write went through, if autograd recorded it."""


@dataclasses.dataclass(eq=False)
class Alias:
    """One tensor. `value` is what it held when its memory was at `version`."""

    value: Value
    memory: Memory = dataclasses.field(default_factory=Memory)
    version: int = 0
    origin: "tuple[Alias, View] | None" = None

    def viewed(self, view: View, value: Value) -> "Alias":
        return Alias(value, self.memory, self.memory.version, (self, view))

    def views(self) -> Iterator[View]:
        """The views that lead here, last first."""
        alias = self
        while alias.origin:
            alias, view = alias.origin
            yield view

    @property
    def root(self) -> "Alias":
        return self.origin[0].root if self.origin else self

    @property
    def is_scattered(self) -> bool:
        """Whether a write goes straight into a scatter, which takes any layout."""
        view = next((view for view in self.views() if view.call and schemas.name_of(view.operator) != "alias"), None)
        return view is not None and schemas.name_of(view.operator) in _SCATTERED


def read(builder: TraceBuilder, alias: Alias) -> Value:
    if alias.version != alias.memory.version:
        assert alias.origin is not None
        parent, view = alias.origin
        value = read(builder, parent)
        if view.cuts_gradient:
            value = builder.without_gradient(value)
        result = builder.repeat(view.call, value).results[view.index] if view.call else value
        assert result is not None
        alias.value, alias.version = result, alias.memory.version
    return alias.value


def write(builder: TraceBuilder, alias: Alias, value: Value, recorded: bool) -> None:
    """Give a tensor new contents, and update all that it is a view of.

    `recorded` says whether autograd sees the write.

    Where it does not, the new contents carry no gradient although the tensor may still require one. A use that needs
    that gradient is then refused.
    """
    updates = [(alias, value)]
    while alias.origin:
        alias, view = alias.origin
        recorded = recorded and not view.cuts_gradient
        before = read(builder, alias)
        if not recorded:
            before, value = builder.without_gradient(before), builder.without_gradient(value)
        if view.call:
            target, arguments = _inverse(view, before, value)
            value = builder.compute(target, arguments, before.type)
        updates.append((alias, value))
    memory = alias.memory
    memory.version += 1
    memory.had_history |= builder.carries_gradient(value)
    memory.written_views = [view for view, _ in updates[:-1] if recorded]
    for updated, contents in updates:
        # Contents in another layout cannot stand for the view, so that is left to be taken again.
        if updated is alias or contents.type == updated.value.type or not updated.is_scattered:
            updated.value, updated.version = contents, memory.version


def _inverse(view: View, parent: Value, part: Value) -> tuple[str, dict[str, Any]]:
    """The call that gives the new contents of `parent` from those of its view."""
    assert view.call is not None
    name = schemas.name_of(view.operator)
    given = dict(list(view.call.arguments.items())[1:])
    into = {"self": parent, "src": part}
    if name in ("slice", "select", "diagonal"):
        return f"aten.{name}_scatter.default", into | given
    if name == "unbind":
        return "aten.select_scatter.default", into | {"dim": given["dim"], "index": view.index}
    if name in ("split", "split_with_sizes"):
        axis = given["dim"]
        start = sum(piece.type.shape[axis] for piece in view.call.results[: view.index] if piece)
        bounds = {"dim": axis, "start": start, "end": start + part.type.shape[axis], "step": 1}
        return "aten.slice_scatter.default", into | bounds
    if name in ("t", "transpose"):
        return view.call.target, {"self": part} | given
    if name in ("view_as_real", "view_as_complex"):
        return f"aten.view_as_{'complex' if name == 'view_as_real' else 'real'}.default", {"self": part}
    if name == "permute":
        order = [axis % len(given["dims"]) for axis in given["dims"]]
        return view.call.target, {"self": part, "dims": tuple(map(order.index, range(len(order))))}
    keeps_elements = name == "expand" and part.type.elements == parent.type.elements
    if view.call.target in _RESHAPES or name in ("alias", "squeeze", "unsqueeze") or keeps_elements:
        return "aten.view.default", {"self": part, "size": parent.type.shape}
    raise Refusal(f"it writes through a view made by {view.call.target}", "Use the out-of-place operator.")
