"""Traces a custom function: its `forward` inline, and its `backward` as subtraces of a marker."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from sdfg_opt import torch_private
from sdfg_opt.ir import dtypes
from sdfg_opt.tracing import cleanup, functionalization, refusals, subtraces
from sdfg_opt.tracing.custom_functions import methods, steps
from sdfg_opt.tracing.custom_functions.interception import Application
from sdfg_opt.tracing.custom_functions.marker import CUSTOM_GRADIENT
from sdfg_opt.tracing.custom_functions.methods import Context, as_tuple, is_among
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.functionalization import Alias, Memory
from sdfg_opt.tracing.operand_checks import may_raise
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.state_reader import StateReader
from sdfg_opt.tracing.trace import Call, Value
from sdfg_opt.tracing.trace_builder import type_of
from sdfg_opt.tracing.traversal import values_in

_HIGHEST_ORDER = 3
"""How deep `backward` methods are traced that apply custom functions themselves, which may go on for ever."""
_MOST_OPTIONAL = 3
"""The most results whose cotangents may be None. `backward` is traced for each subset of them."""


@dataclasses.dataclass(frozen=True)
class _Forward:
    """What a run of `forward` has left."""

    application: Application
    context: Context
    results: Sequence[Any]
    outputs: Mapping[int, Alias]
    """The differentiable results with their gradient, by position."""
    own: set[Memory]
    """What it has allocated and not returned."""


@dataclasses.dataclass(frozen=True)
class _Backward:
    """One run of `backward`."""

    calls: list[Call]
    gradients: dict[int, Value]
    """By the position of the argument."""


class FunctionTracer:
    """Handles the applications of one trace."""

    def __init__(self, mode: DispatchMode, reader: StateReader, untraceable: Mapping[Any, Refusal]) -> None:
        """`untraceable` has the functions to make steps of, each with the reason."""
        self._mode, self._reader, self._untraceable = mode, reader, untraceable
        self._fake_inputs, self._builder = mode.fake_inputs, mode.builder
        self._depth = self._order = 0
        self.culprit: Any = None
        """The outermost function in whose methods the trace has first failed."""

    def __call__(self, application: Application) -> Any:
        function = application.function
        if function is CheckpointFunction and application.is_differentiated:
            return self._reentrant_checkpoint(application)
        if self._mode.is_suspended or function.__module__ == CheckpointFunction.__module__:
            return methods.run_forward(application, application.node)
        self._mode.whole_nodes.add(application.node)
        for name in ("forward", "setup_context", "backward", "vjp"):
            self._reader.escape(self._reader.attribute(function, name))
        if function in self._untraceable and not self._depth:
            return self._step(application, self._untraceable[function])
        is_first = not (self._depth or self._mode.failure)
        self._depth += 1
        try:
            result = self._traced(application)
            if is_first and self._mode.failure:
                raise self._mode.failure
        except (Exception, refusals.Abort) as error:
            if is_first:
                self.culprit = function
                self._mode.fail(error.refusal if isinstance(error, refusals.Abort) else error)
            raise
        finally:
            self._depth -= 1
        return result

    def _reentrant_checkpoint(self, application: Application) -> Any:
        """Its gradient is that of the function inside, which is traced with gradients on."""
        (run, _, *args), fake_inputs = application.args, self._fake_inputs
        self._mode.whole_nodes.add(application.node)

        def handed_out(result: Any) -> Any:
            """Autograd would replace the history of the result itself."""
            if not isinstance(result, Tensor):
                return result
            alias, value = self._alias(result), self._mode.use(self._fake(result))
            copied = self._builder.compute("aten.clone.default", {"self": value, "memory_format": None}, value.type)
            twin = fake_inputs.stand_in(result, fake_inputs.new_alias(copied))
            for memory in () if alias.memory in inside.made else (alias.memory, self._alias(twin).memory):
                fake_inputs.freeze(memory, CheckpointFunction.__name__)
            constant.extend([twin] * (not result.requires_grad))
            return twin

        constant: list[Tensor] = []
        with torch.enable_grad(), fake_inputs.tracking() as inside:
            returned = run(*args)
            made = set(inside.made)
            results = tuple(map(handed_out, as_tuple(returned)))
        fake_inputs.superseded |= made
        application.node.mark_non_differentiable(*constant)
        return results if isinstance(returned, tuple) else results[0]

    def _fake(self, value: Any) -> Any:
        with torch_private.without_torch_function():
            return self._fake_inputs.swap(value)

    def _alias(self, tensor: Tensor) -> Alias:
        return self._fake_inputs.alias(self._fake(tensor))

    def _operands(self, application: Application) -> dict[int, Value]:
        """The tensors among the arguments, by position."""
        tensors = {at: arg for at, arg in enumerate(application.args) if isinstance(arg, Tensor)}
        with torch_private.without_torch_function(), torch.set_grad_enabled(application.grad_enabled):
            fakes = self._fake(tensors)
            if any(fakes[at].requires_grad != tensors[at].requires_grad for at in fakes):
                raise Refusal("a custom autograd.Function takes a buffer that has gained a gradient", "Pass a clone.")
            return {at: self._mode.use(fake) for at, fake in fakes.items()}

    def _traced(self, application: Application) -> Any:
        context, fake_inputs = Context(application.args), self._fake_inputs
        operands = self._operands(application) if application.is_differentiated else {}
        with fake_inputs.tracking() as forward:
            returned = methods.run_forward(application, context)
        results = list(as_tuple(returned))
        if any(self._fake(tensor) is not tensor or self._alias(tensor).origin for tensor in context.dirty_tensors):
            raise Refusal("it marks a view, a parameter or a buffer as dirty")
        application.node.mark_dirty(*context.dirty_tensors)
        application.node.mark_non_differentiable(*context.non_differentiable)
        aliases = {at: self._alias(each) for at, each in enumerate(results) if methods.is_differentiable(each, context)}
        if not (operands and aliases):
            return returned
        if context.output_grad_dtypes is not None or len(set(aliases.values())) < len(aliases):
            raise Refusal("it returns a tensor twice, or sets the types of its cotangents")
        dirty = [at for at in aliases if is_among(results[at], context.dirty_tensors)]
        memories = [self._alias(result).memory for result in results if isinstance(result, Tensor)]
        outputs = {
            at: Alias(self._builder.new_value(type_of(results[at]), True), alias.memory, alias.memory.version)
            if at in dirty
            else fake_inputs.new_alias(self._builder.new_value(type_of(results[at]), True))
            for at, alias in aliases.items()
        }
        operands = {at: value for at, value in operands.items() if context.needs_input_grad[at]}
        self._mark(_Forward(application, context, results, outputs, forward.made.difference(memories)), operands)
        for at, alias in aliases.items():
            if at in dirty:
                fake_inputs.give_history(alias, outputs[at].value)
                continue
            # The result is a copy, so an edit would not show through the other.
            results[at] = fake_inputs.stand_in(results[at], outputs[at])
            is_shared = alias.origin or alias.memory not in forward.made or memories.count(alias.memory) > 1
            for memory in (alias.memory, outputs[at].memory) if is_shared else (alias.memory,):
                fake_inputs.freeze(memory, application.function.__name__)
        return tuple(results) if isinstance(returned, tuple) else results[0]

    def _mark(self, forward: _Forward, operands: Mapping[int, Value]) -> None:
        """Add the marker, with a trace of `backward` for each set of cotangents that it must tell apart."""
        builder, positions = self._builder, list(forward.outputs)
        values = tuple(self._mode.use(self._fake(forward.results[at])) for at in positions)
        made = (forward.results[at] for at in positions if not is_among(forward.results[at], forward.application.args))
        self._fake_inputs.superseded.update([self._alias(result) for result in made])
        marked = tuple(alias.value for alias in forward.outputs.values())
        cotangents = [builder.new_value(type_of(self._contiguous(forward.results[at])), True) for at in positions]
        subsets = [tuple(range(len(positions)))]
        if not forward.context.materialize_grads:
            if len(positions) > _MOST_OPTIONAL:
                raise Refusal(f"more than {_MOST_OPTIONAL} of its cotangents may be None")
            subsets = [tuple(bit for bit in subsets[0] if mask >> bit & 1) for mask in range(1, 2 ** len(positions))]
        runs = {
            subset: self._backward(forward, {positions[bit]: cotangents[bit] for bit in subset})
            for subset in (subsets if self._order < _HIGHEST_ORDER else ())
        }
        for subset, run in runs.items() if len(runs) > 1 else ():
            if run.gradients.keys() != {at for bit in subset for at in runs[bit,].gradients}:
                raise Refusal("which of its gradients are None does not follow from each cotangent alone")
        calls = [call for run in runs.values() for call in run.calls]
        gradients = [value for run in runs.values() for value in run.gradients.values()]
        captured = subtraces.captured_by(calls, gradients, [*cotangents, *marked])
        inputs = [*cotangents, *marked, *captured]
        if any(value.type.dtype in dtypes.PARTS for value in (*inputs, *operands.values())):
            raise Refusal("it takes, keeps or returns complex numbers")
        carriers = [value.name for value in inputs if builder.carries_gradient(value)]
        backward = (subtraces.closed(run.calls, inputs, [*run.gradients.values()], carriers) for run in runs.values())
        arguments = {
            "name": forward.application.function.__name__,
            "values": values,
            "operands": tuple(operands.values()),
            "captured": captured,
            "backward": tuple(backward),
            "reaches": tuple(tuple(map(list(operands).index, run.gradients)) for run in runs.values()),
        }
        builder.append(Call(CUSTOM_GRADIENT, arguments, marked, location=refusals.current_line()))

    def _unpacked(self, forward: _Forward) -> Context:
        """The context as `backward` finds it. Only arguments and results have a gradient there."""
        fake_inputs, context, found = self._fake_inputs, forward.context, copy.copy(forward.context)
        outputs = {id(forward.results[at]): alias for at, alias in forward.outputs.items()}
        held = [each for each in (*context.to_save, *vars(context).values()) if isinstance(each, Tensor)]
        memories = [self._alias(tensor).memory for tensor in held if id(tensor) not in outputs]

        def unpacked(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            if output := outputs.get(id(tensor)):
                return fake_inputs.stand_in(tensor, output, requires_grad=True)
            alias = self._alias(tensor)
            value = functionalization.read(self._builder, alias)
            if alias.memory in forward.own and memories.count(alias.memory) == 1:
                # `backward` may overwrite it.
                return fake_inputs.stand_in(tensor, fake_inputs.new_alias(value))
            return tensor if self._builder.carries_gradient(value) or not tensor.requires_grad else tensor.detach()

        vars(found).update({name: unpacked(value) for name, value in vars(context).items()})
        found.to_save = tuple(map(unpacked, context.to_save))
        return found

    def _cotangent(self, result: Any, value: Value | None, context: Context) -> Tensor | None:
        if value is None:
            return torch.zeros_like(result) if isinstance(result, Tensor) and context.materialize_grads else None
        return self._fake_inputs.stand_in(self._contiguous(result), self._fake_inputs.new_alias(value), True)

    def _contiguous(self, like: Tensor) -> Tensor:
        return self._fake_inputs.blank(like.shape, None, like.dtype, like.device)

    def _backward(self, forward: _Forward, cotangents: Mapping[int, Value]) -> _Backward:
        """Trace `backward` for the cotangents of the results at these positions."""
        builder, function = self._builder, forward.application.function
        start, changes = len(builder.calls), self._reader.log.changes()
        branches = len(self._mode.branches.guards)
        self._order += 1
        with self._fake_inputs.tracking() as used:
            given = [
                self._cotangent(each, cotangents.get(at), forward.context) for at, each in enumerate(forward.results)
            ]
            gradients = methods.run_backward(forward.application, self._unpacked(forward), given)
            with torch.enable_grad():
                values = {at: self._mode.use(self._fake(gradient)) for at, gradient in gradients.items()}
        self._order -= 1
        if methods.is_once_differentiable(function) and values:
            values = dict(zip(values, self._final(function, [*values.values()], [*cotangents.values()]), strict=True))
        if self._reader.log.has_changed_since(changes):
            raise Refusal("its `backward` changes an attribute, a variable or a container")
        if len(self._mode.branches.guards) > branches:
            raise Refusal("its `backward` branches on the contents of a tensor")
        for memory, version in used.met.items():
            if memory.version != version:
                raise Refusal("its `backward` edits a tensor that is not its own")
            self._fake_inputs.freeze(memory, function.__name__, is_saved=True)
        calls = builder.calls[start:]
        if any(call.random or not any(call.results) or "assert" in call.target for call in calls):
            raise Refusal("its `backward` draws random numbers, asserts on a tensor, or calls a custom operator")
        builder.take_back(
            start, _dependent(calls, [*cotangents.values(), *(a.value for a in forward.outputs.values())])
        )
        return _Backward(cleanup.live_calls(calls, values.values()), values)

    def _final(self, function: Any, gradients: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        """Gradients that it is an error to differentiate, wherever that would lead on through their cotangents."""
        arguments = {"name": function.__name__, "values": tuple(gradients), "operands": tuple(cotangents)}
        arguments |= {"captured": (), "backward": (), "reaches": ()}
        return list(values_in(self._builder.add(CUSTOM_GRADIENT, arguments, [each.type for each in gradients]).results))

    def _step(self, application: Application, reason: Refusal) -> Any:
        """Add the function as one operator, whose results an eager call has shown."""
        fake_inputs, name = self._fake_inputs, application.function.__name__
        cause = f"the custom autograd.Function {name} cannot be traced, since {reason.cause}"
        try:
            signature = steps.signature_of(application)
            outcome = steps.outcome_of(application.function, signature)
        except Refusal as refusal:
            signature, outcome = "", refusal.cause
        if outcome is None or isinstance(outcome, str):
            kind, more = (
                (refusals.Unobserved, "") if outcome is None else (Refusal, f", nor be one step, since {outcome}")
            )
            remedy = "Change that, register it with torch.library.custom_op, or decorate only the submodules around it."
            self._mode.fail(error := kind(cause + more, remedy, reason.location))
            raise error
        operands = self._operands(application)
        described = {at: each for at, each in enumerate(as_tuple(outcome)) if each is not None}
        device = application.args[next(iter(operands))].device
        blanks = [fake_inputs.blank(each.shape, each.strides, each.dtype, device) for each in described.values()]
        arguments = {"tensors": tuple(operands.values()), "signature": signature, "reason": cause}
        call = self._builder.add(steps.FUNCTION_STEP, arguments, list(map(type_of, blanks)), random=True)
        results: list[Any] = [None] * len(as_tuple(outcome))
        for (at, each), blank, value in zip(described.items(), blanks, values_in(call.results), strict=True):
            results[at] = fake_inputs.stand_in(blank, fake_inputs.new_alias(value))
            for tensor in () if each.viewed is None else (results[at], application.args[each.viewed]):
                fake_inputs.freeze(self._alias(tensor).memory, name)
        application.node.mark_non_differentiable(
            *(results[at] for at in described if not described[at].is_differentiable)
        )
        return tuple(results) if isinstance(outcome, tuple) else results[0]


def _dependent(calls: Sequence[Call], inputs: Sequence[Value]) -> set[str]:
    """The values that only `backward` can compute. The trace around it may use the others, such as a renewed view."""
    inner, ranges = {value.name for value in inputs}, Ranges(calls)
    for call in calls:
        if may_raise(call, ranges) or any(value.name in inner for value in values_in(call.arguments)):
            inner.update(value.name for value in values_in(call.results))
    return inner
