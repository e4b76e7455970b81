"""Traces the first steps of a `scan`, and records all steps as one call once two of them are equal."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.ir.operations import postorder
from sdfg_opt.tracing import cleanup, subtraces
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.trace import SCAN, Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _each(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return torch_private.tree_map_only(Tensor, change, tree)


def joined(join: Callable[[tuple[Tensor, ...]], Tensor], trees: Sequence[Any]) -> Any:
    return torch_private.tree_map(lambda *parts: None if parts[0] is None else join(parts), *trees)


def contents(value: Any, depth: int = 4) -> Hashable:
    """What changes if a step assigns to a variable of its closure, or edits a container or an object there."""
    parts: Sequence[Any] = ()
    if isinstance(value, types.FunctionType):
        parts = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
    elif isinstance(value, types.MethodType):
        parts = (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        parts = (value.func, value.args, value.keywords)
    elif isinstance(value, dict | list | tuple | set):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif not isinstance(value, Tensor | torch.nn.Module | type | types.ModuleType):
        parts = list(getattr(value, "__dict__", {}).values())
    own = repr(value) if type(value) in (int, float) else id(value)
    return own, tuple(contents(part, depth - 1) for part in parts if depth)


def _layout(tree: Any) -> Any:
    leaves, structure = torch_private.tree_flatten(tree)
    return structure, [(leaf.dtype, leaf.shape, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _dependent(calls: Sequence[Call], inputs: Sequence[Value]) -> list[Call]:
    """The calls that need one of the inputs, or a random number."""
    varying, found = {value.name for value in inputs}, []
    for call in calls:
        if call.random or any(value.name in varying for value in values_in(call.arguments)):
            varying.update(value.name for value in values_in(call.results))
            found.append(call)
    return found


def _values(mode: DispatchMode, tree: Any) -> list[Value]:
    with torch_private.without_torch_function():
        return [mode.use(tensor) for tensor in mode.fake_inputs.swap(_tensors(tree))]


class Trial:
    """One step, run and recorded as any other code."""

    def __init__(self, mode: DispatchMode, carry: Any, xs: Any, position: int) -> None:
        self.mode, self.carry, self.start = mode, carry, len(mode.builder.calls)
        self.given = (_each(torch.ops.aten.alias.default, carry), _each(lambda x: x[position], xs))
        """The arguments for the step."""
        self.inputs = _values(mode, self.given)

    def finish(self, following: Any, y: Any) -> None:
        """Take the step's results."""
        builder, self.following, self.y = self.mode.builder, following, y
        outputs = _values(self.mode, (following, y))
        calls = cleanup.live_calls(_dependent(builder.calls[self.start :], self.inputs), outputs)
        calls = cleanup.live_calls(cleanup.join_dropouts(calls, outputs), outputs)
        self.captured = subtraces.captured_by(calls, outputs, self.inputs)
        carriers = (value.name for value in (*self.inputs, *self.captured) if builder.carries_gradient(value))
        self.body: Trace = subtraces.closed(calls, [*self.inputs, *self.captured], outputs, carriers)
        self.sources = _origins(builder.calls[self.start :], self.captured)

    def repeats(self, earlier: "Trial") -> bool:
        """Whether it does what the step before it has done, and leaves the carry as it has found it."""
        flags = ([tensor.requires_grad for tensor in _tensors(tree)] for tree in (self.carry, self.following))
        is_same = (self.body, self.sources) == (earlier.body, earlier.sources)
        return is_same and _layout(self.carry) == _layout(self.following) and next(flags) == next(flags)

    def serves(self, earlier: "Trial") -> bool:
        """Whether its body can run an earlier step. It has no record of detaching a carry that had no gradient."""
        pairs = zip(_tensors(self.carry), _tensors(earlier.carry), strict=True)
        is_alike = _layout(self.carry) == _layout(earlier.carry)
        return is_alike and all(own.requires_grad or not other.requires_grad for own, other in pairs)


def _origins(calls: Sequence[Call], values: Sequence[Value]) -> tuple[Trace, tuple[Value, ...]]:
    """How some values are computed by these calls, and from which earlier ones."""
    producers = {value.name: at for at, call in enumerate(calls) for value in values_in(call.results)}

    def sources(operands: Any) -> list[int]:
        return [producers[value.name] for value in values_in(operands) if value.name in producers]

    needed = [calls[at] for at in sorted(postorder(sources(tuple(values)), lambda at: sources(calls[at].arguments)))]
    inputs = subtraces.captured_by(needed, values, ())
    return subtraces.closed(needed, inputs, values), inputs


def as_one_call(mode: DispatchMode, trials: Sequence[Trial], xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    """Record all steps as one call, but for the first ones if the later ones' body does not serve their carry."""
    last, builder = trials[-1], mode.builder
    peeled = next(at for at in range(len(trials)) if all(map(last.serves, trials[at:])))
    inputs = [value for trial in trials[peeled:] for value in trial.inputs]
    repeated = _dependent(builder.calls[trials[peeled].start :], inputs)
    builder.take_back(trials[peeled].start, {value.name for call in repeated for value in values_in(call.results)})
    steps, bounds = length - peeled, slice(None, length - peeled) if reverse else slice(peeled, None)
    sequences = [x[bounds] if peeled else x for x in _tensors(xs)]
    given = mode.fake_inputs.swap({"initial": _tensors(trials[peeled].carry), "sequences": sequences})
    results = mode.fake_inputs.swap([_tensors(last.following), _tensors(last.y)])

    def run() -> list[Tensor]:
        dense = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        return [*map(Tensor.clone, results[0]), *(dense(y.expand(steps, *y.shape)) for y in results[1])]

    arguments = given | {"captured": last.captured, "body": last.body, "steps": steps, "reverse": reverse}
    with torch_private.without_torch_function():
        found = iter(mode.record_whole(SCAN, arguments, run))
    builder.calls[-1] = dataclasses.replace(builder.calls[-1], random=any(call.random for call in last.body.calls))
    carry, ys = _each(lambda _: next(found), (last.following, last.y))
    pieces = [*(_each(lambda y: y[None], trial.y) for trial in trials[:peeled]), ys]
    return carry, joined(torch.cat, pieces[::-1] if reverse else pieces) if peeled else ys
